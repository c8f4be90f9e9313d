"""Gives one outer (per-tensor) scale to the weights that multiply one input, as q, k and v do.

Servers such as vLLM join those weights into one matrix, which has room for only one of NVFP4's
global scales. So each takes the scale of the largest. That costs the others nothing but range in
their block scales, since those are floats too.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.interpreter import Multiply, Product, SiteInfo, interpret, trace_only
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.bodies import call_of, loop_of
from jaxquant.jaxprs.compat import Equation, Program
from jaxquant.jaxprs.fingerprints import parameters_of
from jaxquant.ptq import pieces
from jaxquant.ptq.running import Model, picks_of, weight_accesses
from jaxquant.ptq.segments import tap_p
from jaxquant.ptq.uses import Weights
from jaxquant.tracking.leaves import is_prepared

# NVFP4's block scales span a factor of 448 · 2**6. A weight that is more than this many times
# smaller than the largest would have under 224 of that left, so it keeps an outer scale of its own.
_REACH = 128

# A leaf's position, and for each of its stacked axes the entry taken, or None if that varies.
Pick = tuple[int, tuple[int | None, ...]]


def share_outer_scales(weights: Weights, model: Model, args: Any, kwargs: Any = None) -> None:
    """Sets `Weight.outers` on each weight that shares its input with another.

    A smoothed or rotated weight transforms its input for itself, so no server joins it.
    """
    fusable = {leaf for leaf, weight in weights.items() if weight.has_one_outer}
    if not fusable:
        return
    # Number the matrices of all these leaves consecutively.
    numbers, count = {}, itertools.count()
    for leaf in sorted(fusable):
        shape = weights[leaf].layout.storage_shape[:-2]
        numbers[leaf] = np.array([next(count) for _ in np.ndindex(*shape)]).reshape(shape)
    # Stacked weights that one scan runs over are grouped layer by layer.
    alike = collections.defaultdict(list)
    for value, (leaf, picks) in _inputs(model, args, kwargs or {}):
        if (leaf := weights.ties.get(leaf, leaf)) in fusable:
            taken = numbers[leaf][tuple(slice(None) if i is None else i for i in picks)]
            alike[value, weights[leaf].precision, taken.shape].append(taken)
    groups = _components(next(count), [np.stack(each) for each in alike.values()])
    shared = [i for i, own in numbers.items() if (np.bincount(groups)[groups[own]] > 1).any()]
    if not shared:
        return

    leaves = jax.tree.leaves(args[0], is_prepared)
    peaks = {leaf: pieces.peaks(weights[leaf], leaves[leaf]) for leaf in shared}
    labels = groups[np.concatenate([numbers[leaf].ravel() for leaf in shared])]
    every = jnp.concatenate([own.ravel() for own in peaks.values()])
    largest = jax.ops.segment_max(every, labels, len(groups))
    for leaf, own in peaks.items():
        top = largest[groups[numbers[leaf]]].astype(own.dtype)
        chosen = jnp.where((own * _REACH < top) & (own > 0), own, top)
        weights[leaf].outers = pieces.outers_for(weights[leaf], chosen)


def _components(count: int, links: Sequence[np.ndarray]) -> np.ndarray:
    """Labels each node with its connected component's least. Links join along their axis 0."""
    groups = np.arange(count)
    while any((groups[link] != groups[link[0]]).any() for link in links):
        for link in links:
            np.minimum.at(groups, link, np.broadcast_to(groups[link].min(0), link.shape))
    return groups


def _inputs(model: Model, args: Any, kwargs: Any) -> list[tuple[int, Pick]]:
    """For each product with a weight: its activations' value number, and the weight's `Pick`."""

    def multiply(product: Product) -> jax.Array:
        for side, access in weight_accesses(product).items():
            tap_p.bind(product.arrays[1 - side], label=(access.leaf, picks_of(access)))
        return product.native()

    def handler(site: SiteInfo) -> Multiply | None:
        return None if site.primitive == "conv_general_dilated" else multiply

    def body(traced: Callable[..., Any], args: Any, kwargs: Any) -> None:
        interpret(traced, args, kwargs, handler, model.plan.weights, follow_weights=True)

    return _tapped_values(Program.of(trace_only(model.fn, body, *args, **kwargs).jaxpr))


def _tapped_values(program: Program) -> list[tuple[int, Any]]:
    """Value numbering: returns the number of each `tap_p`'s operand, with that tap's label.

    Equal operations on equal values get one number, so repeated casts, reshapes and calls match.
    """
    known: dict[Hashable, int] = {}
    taps = []

    def number(key: Hashable) -> int:
        return known.setdefault(key, len(known))

    def unknown(values: Sequence[Any]) -> list[int]:
        return [number(object()) for _ in values]

    def constant(x: Any) -> int:
        """Numbers a constant. Scalars and indices go by value, as each layer makes its own."""
        aval = jax.typeof(x)
        plain = jnp.issubdtype(aval.dtype, jnp.integer if aval.shape else jnp.number)
        by_value = plain and not isinstance(x, jax.core.Tracer | jax.Ref)
        return number((aval, np.asarray(x).tobytes()) if by_value else id(x))

    def apply(eqn: Equation, operands: list[int]) -> list[int]:
        name, bodies = eqn.primitive.name, list(compat.programs_in(eqn))
        if eqn.primitive is tap_p:
            taps.append((operands[0], eqn.params["label"]))
        elif called := call_of(eqn):
            return called.evaluate(operands, apply, constant)
        elif name == "scan":
            start = loop_of(eqn).carry.start
            steps = [number(("step", x)) for x in operands[start:]]
            bodies[0].evaluate([*operands[:start], *steps], apply, constant)
        elif bodies and not name.startswith("scatter"):
            for body in bodies:
                body.evaluate(unknown(body.in_avals), apply, constant)
        else:
            step = name, parameters_of(eqn), *operands
            return [number((step, i)) for i in range(len(eqn.outvars))]
        return unknown(eqn.outvars)

    program.evaluate(unknown(program.in_avals), apply, constant)
    return taps
