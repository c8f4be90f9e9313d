"""Runs a function one operation at a time, so that like sites share one compilation.

XLA compiles each site of an unrolled model anew, and does so again for every plan. That takes far
longer than running a few batches does.

    >>> run = stepwise(lambda x, name: {name: jax.jit(jax.nn.relu)(x) + 1})
    >>> run(jax.numpy.array([-1.0, 2.0]), "y")["y"].tolist()
    [1.0, 3.0]
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.interpreters import partial_eval

from jaxquant._util.types import PyTree
from jaxquant.interpreter import SiteInfo
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Equation, Program
from jaxquant.jaxprs.primitives import REPLACEMENT
from jaxquant.ptq.running import compiled, signature
from jaxquant.ptq.segments import program_of
from jaxquant.tracking.leaves import Skeleton, split

# `stepwise` pays if each kind of site occurs 4 times on average, and for up to 8 batches.
_REPEATS = 4
_MAX_BATCHES = 8


def quicker(sites: Sequence[SiteInfo], batches: int) -> Callable[..., Any]:
    """`stepwise` or `compiled`, whichever is likely to be quicker for a program used only once."""
    kinds = {(found.primitive, found.operands) for found in sites if not found.loops}
    unrolled = sum(not found.loops for found in sites)
    pays = 0 < _REPEATS * len(kinds) <= unrolled and batches <= _MAX_BATCHES
    return stepwise if pays else compiled


def _inlined(program: Program, args: Sequence[jax.Array]) -> list[jax.Array]:
    """Evaluates a program, inlining each jit that holds a replaced product or a nested program."""

    def apply(eqn: Equation, operands: list[jax.Array]) -> list[jax.Array]:
        body = Program.of(eqn.params["jaxpr"]) if eqn.primitive.name == "jit" else None
        inner = body.jaxpr.eqns if body else []
        nested = any(e.primitive.name == REPLACEMENT or any(compat.programs_in(e)) for e in inner)
        return _inlined(body, operands) if body and nested else compat.bind(eqn, operands)

    return program.evaluate(args, apply, lambda x: x)


def stepwise(fn: Callable[..., Any]) -> Callable[..., Any]:
    """As `running.compiled`, for positional arguments. Results may differ in their last bits."""
    traces: dict[Hashable, tuple[Program, Skeleton, Skeleton]] = {}

    def run(*args: PyTree) -> PyTree:
        (arrays, skeleton), key = split(args), signature(args)
        if key not in traces:
            nested, result = program_of(fn, *args)
            flat, _ = program_of(functools.partial(_inlined, nested), arrays)
            used = [True] * len(flat.jaxpr.outvars)
            needed, _ = partial_eval.dce_jaxpr(flat.jaxpr, used, instantiate=True)
            # The skeleton keeps the static leaves alive, so the ids in `key` are not reused.
            traces[key] = Program(needed, flat.consts), result, skeleton
        program, result, _ = traces[key]
        return result.fill(program(*map(jax.numpy.asarray, arrays)))

    return run
