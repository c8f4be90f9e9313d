"""Traces one call of a Python function, and evaluates it with a handler."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant.formats.layout import Layout
from jaxquant.interpreter.compat import Program
from jaxquant.interpreter.found import Handler
from jaxquant.interpreter.leaves import is_array, is_prepared, key_path, split
from jaxquant.interpreter.origins import ACTIVATION, CONSTANT, Origin
from jaxquant.interpreter.trail import Trail, Value
from jaxquant.interpreter.walk import Walker

# Positions or keyword names of the arguments that hold weights.
Weights = tuple[int | str, ...]


def _is_traced(leaf: Any) -> bool:
    # A NumPy scalar that is still one here was declared static to a jit.
    return is_prepared(leaf) or (is_array(leaf) and not isinstance(leaf, np.generic))


def _origin(path: Sequence[Any], leaf: Any, weights: Weights, positional: int) -> Origin:
    argument = key_path(path[1:2])
    named = {str(w % max(positional, 1) if isinstance(w, int) and w < 0 else w) for w in weights}
    if argument in named or is_prepared(leaf):
        size = math.prod(n if isinstance(n, int) else 1 for n in leaf.shape)
        inner = key_path(path[1:] if len(weights) > 1 else path[2:])
        return Origin(size, inner, is_prepared(leaf))
    # A Python scalar is a constant, also where a jit has made it a tracer.
    aval = jax.typeof(leaf)
    return CONSTANT if getattr(aval, "weak_type", False) and not aval.shape else ACTIVATION


def interpret(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    handler: Handler,
    weights: Weights = (0,),
    follow_weights: bool = False,
) -> Any:
    """Returns `fn(*args, **kwargs)`, with its contractions computed as `handler` says.

    Call it under a trace: see `staged`. `fn` sees a `Prepared` argument as the array that it
    stands for.

    Args:
        fn: Any function that JAX can trace.
        args: Arrays are traced; other leaves reach `fn` as they are.
        kwargs: The same.
        handler: See `Handler`.
        weights: The arguments that hold weights.
        follow_weights: Whether every weight gets a trail. A `Prepared` always does.
    """
    call = (tuple(args), dict(kwargs))
    leaves, skeleton = split(call, _is_traced, is_prepared)
    paths = [path for path, _ in jax.tree.flatten_with_path(call, is_prepared)[0]]
    positions = [i for i in range(len(paths)) if i not in skeleton.rest]

    inputs, origins = [], []
    for position, leaf in zip(positions, leaves, strict=True):
        origin = _origin(paths[position], leaf, weights, len(args))
        followed = is_prepared(leaf) or (follow_weights and CONSTANT < origin < ACTIVATION)
        trail = Trail(position, leaf, Layout.identity(leaf.shape)) if followed else None
        inputs.append(Value(leaf.dequantize() if is_prepared(leaf) else leaf, trail))
        origins.append(origin)

    results = []

    def flat(*arrays: Any) -> list[Any]:
        traced_args, traced_kwargs = skeleton.fill(arrays)
        outputs, rest = split(fn(*traced_args, **traced_kwargs), _is_traced)
        results.append(rest)
        return outputs

    program = Program.of(jax.make_jaxpr(flat)(*(value.array for value in inputs)))
    return results[0].fill([x.array for x in Walker(handler).run(program, inputs, origins)])
