"""Runs a function one operation at a time, so that like sites share one compilation.

XLA compiles each site of an unrolled model anew, and does so again for every plan. That takes far
longer than running a few batches does.

    >>> run = stepwise(lambda x, name: {name: jax.jit(jax.nn.relu)(x) + 1})
    >>> run(jax.numpy.array([-1.0, 2.0]), "y")["y"].tolist()
    [1.0, 3.0]
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.interpreters import partial_eval

from jaxquant._util.types import PyTree
from jaxquant.interpreter import SiteInfo
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Equation, Program
from jaxquant.jaxprs.primitives import REPLACEMENT
from jaxquant.ptq.running import signature
from jaxquant.tracking.leaves import Skeleton, split

# Sharing pays where each kind of site occurs this often, and until runs outweigh compilation.
_REPEATS = 4
_MAX_BATCHES = 8


def pays(sites: Sequence[SiteInfo], batches: int) -> bool:
    """Whether `stepwise` is likely to be quicker than compiling, for a program used only once."""
    kinds = {(found.primitive, found.operands) for found in sites if not found.loops}
    unrolled = sum(not found.loops for found in sites)
    return 0 < _REPEATS * len(kinds) <= unrolled and batches <= _MAX_BATCHES


def _inlined(program: Program, args: Sequence[jax.Array]) -> list[jax.Array]:
    """Evaluates a program, and opens each jit in it that is more than a few plain operations."""

    def apply(eqn: Equation, operands: list[jax.Array]) -> list[jax.Array]:
        body = Program.of(eqn.params["jaxpr"]) if eqn.primitive.name == "jit" else None
        inner = body.jaxpr.eqns if body else []
        nested = any(e.primitive.name == REPLACEMENT or any(compat.programs_in(e)) for e in inner)
        return _inlined(body, operands) if body and nested else compat.bind(eqn, operands)

    return program.evaluate(args, apply, lambda x: x)


def stepwise(fn: Callable[..., Any]) -> Callable[..., Any]:
    """As `running.compiled`, for positional arguments. Results may differ in their last bits."""
    traces: dict[Hashable, tuple[Program, Skeleton, Skeleton]] = {}

    def trace(arrays: list[jax.Array], skeleton: Skeleton) -> tuple[Program, Skeleton]:
        flat = jax.make_jaxpr(lambda *xs: split(fn(*skeleton.fill(xs))), return_shape=True)
        nested, (_, result) = flat(*arrays)
        program = Program.of(jax.make_jaxpr(lambda *xs: _inlined(Program.of(nested), xs))(*arrays))
        used = [True] * len(program.jaxpr.outvars)
        needed, _ = partial_eval.dce_jaxpr(program.jaxpr, used, instantiate=True)
        return Program(needed, program.consts), result

    def run(*args: PyTree) -> PyTree:
        (arrays, skeleton), key = split(args), signature(args)
        if key not in traces:
            # The skeleton keeps the static leaves alive, so that their identities stay theirs.
            traces[key] = (*trace(arrays, skeleton), skeleton)
        program, result, _ = traces[key]
        return result.fill(program(*map(jax.numpy.asarray, arrays)))

    return run
