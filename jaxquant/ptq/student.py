"""A quantized function whose weights can be trained, beside the native one that it is to match."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats import QArray
from jaxquant.formats.format import TENSOR
from jaxquant.interpreter import Product, interpret, trace_only
from jaxquant.plan import Plan
from jaxquant.ptq import adjustments, losses, masks
from jaxquant.ptq.adjustments import Latents, Start
from jaxquant.ptq.gradients import Gradient
from jaxquant.ptq.running import Batch, compiled, seeded_replacer, signature
from jaxquant.ptq.segments import Dataflow, arrays_of, traced
from jaxquant.ptq.simulation import (
    Basis,
    entry_of,
    layer_layout,
    simulating,
    without_sharding_rules,
)
from jaxquant.replace.layers import by_layer
from jaxquant.tracking.leaves import is_array, is_prepared

# The shares of the parameters' bytes that native outputs, and values between layers, may take.
_OUTPUTS, _BETWEEN = 1 / 8, 1 / 8

# For each unit, the arrays of its `QArray` that differ from the start's, by name.
Changes = list[dict[str, Any]]


class Unit(NamedTuple):
    """A weight that is trained, at the positions `leaves`, or one `entry` of such a stack.

    `like` is the type of its floats.
    """

    leaves: tuple[int, ...]
    entry: int | None
    start: Start
    like: Any


def _values(like: Any, start: Start, latents: Latents) -> list[jax.Array]:
    return [without_sharding_rules(adjustments.values, like)(start, latents)]


def _stacks(fn: Callable[..., Any], plan: Plan, params: Any, batch: Batch) -> set[int]:
    """The leaves of which a product takes one entry at a time."""
    found = set()

    def multiply(product: Product) -> jax.Array:
        for access in filter(None, map(product.weight_access, (0, 1))):
            if access.indices and not any(map(jnp.ndim, access.indices)):
                found.add(access.leaf)
        return product.native()

    options: Any = {"handler": lambda _: multiply, "weights": plan.weights, "follow_weights": True}
    trace_only(fn, functools.partial(interpret, **options), params, *batch)
    return found


def _layers(q: QArray, floats: Any, stacked: bool) -> Any:
    """The entries of a stack, each with its floats; or the whole, with None for an entry."""
    flat = all(len(block) == 2 for block in q.format.blocks.values())
    if not (stacked and flat and layer_layout(q.layout, 2)):
        return [(None, q, floats)]
    # A QArray's layout follows its arrays when they lose their first axis.
    entries = (functools.partial(entry_of, index=i) for i in range(len(floats)))
    return ((i, jax.tree.map(take, q), take(floats)) for i, take in enumerate(entries))


def _shared_outers(units: Sequence[Unit]) -> dict[int, np.ndarray]:
    """For each unit with an outer scale that is equal to another, a number for each of its own."""
    outers = {
        i: np.asarray(unit.start.q.outer)
        for i, unit in enumerate(units)
        if unit.start.q.format.outer == TENSOR
    }
    every = [x for own in outers.values() for x in own.flat]
    values, counts = np.unique(every, return_counts=True)
    numbers = {i: np.searchsorted(values, own) for i, own in outers.items()}
    return {i: own for i, own in numbers.items() if (counts[own] > 1).any()}


class Student:
    """The model that `distill` trains. `latents` are the starting values of its `units`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        plan: Plan,
        params: Any,
        start: Any,
        batches: Sequence[Batch],
        loss: losses.Loss,
        mask: masks.Mask | None,
        rounding: bool | None,
    ) -> None:
        self._fn, self._plan, self._params, self._loss = fn, plan, params, loss
        self._calls = [(masks.mask_of(mask, batch), batch) for batch in batches]
        self._leaves, self._tree = jax.tree.flatten(start, is_prepared)
        floats = jax.tree.leaves(params, is_prepared)
        self._bytes = sum(x.nbytes for x in floats if is_array(x) or is_prepared(x))
        ties: dict[int, list[int]] = {}
        for i, (q, w) in enumerate(zip(self._leaves, floats, strict=True)):
            if isinstance(q, QArray) and is_array(w) and w.size:
                ties.setdefault(id(q), []).append(i)
        # Activations are rounded after smoothing, and static scales suit only the old factors.
        balance = not any(own.static.grid(side) for own in plan.statics.values() for side in (0, 1))
        self.units: list[Unit] = []
        self.latents: list[Latents] = []
        stacks = _stacks(fn, plan, params, batches[0])
        for leaves in ties.values():
            q = self._leaves[leaves[0]]
            fine = adjustments.has_fine_scales(q.format) or (balance and q.balance is not None)
            codes = not fine if rounding is None else rounding
            for entry, part, w in _layers(q, floats[leaves[0]], leaves[0] in stacks):
                begun, latents = adjustments.begin(part, w, balance, codes)
                like = jax.ShapeDtypeStruct(w.shape, q.dtype, sharding=jax.typeof(w).sharding)
                self.units.append(Unit(tuple(leaves), entry, begun, like))
                self.latents.append(latents)
        self._shared = _shared_outers(self.units)
        self._natives: dict[int, Any] = {}
        self._routes: dict[Any, Any] = {}
        self._compiled: dict[Any, Any] = {}
        self._teach, self._score = compiled(self._taught), compiled(self._scored)

    def _taught(self, params: Any, keep: Any, batch: Batch) -> Any:
        def run(*args: Any) -> Any:
            output = interpret(self._fn, (params, *args), {}, lambda _: None, self._plan.weights)
            floats = filter(losses.is_float, jax.tree.leaves(output))
            return output, None if keep is None else list(map(masks.kept, floats))

        return masks.following(run, keep, batch)

    def _scored(self, tree: Any, batch: Batch, target: Any) -> jax.Array:
        handler = by_layer(self._plan, seeded_replacer(self._plan))
        output = interpret(self._fn, (tree, *batch), {}, handler, self._plan.weights)
        return losses.measure(self._loss, output, *target)

    def _target(self, number: int) -> Any:
        """A batch's native output, and which of its entries count."""
        if number in self._natives:
            return self._natives[number]
        target = jax.block_until_ready(self._teach(self._params, *self._calls[number]))
        if sum(x.nbytes for x in arrays_of(target)) * len(self._calls) <= _OUTPUTS * self._bytes:
            self._natives[number] = target
        return target

    def tree(self, changes: Changes) -> Any:
        """The start, with these changes."""
        leaves, groups = list(self._leaves), dict[tuple[int, ...], list[Any]]()
        for unit, own in zip(self.units, changes, strict=True):
            groups.setdefault(unit.leaves, []).append((unit.entry, own))
        for positions, parts in groups.items():
            q, (entry, arrays) = leaves[positions[0]], parts[0]
            if entry is not None:
                arrays = {name: jnp.stack([own[name] for _, own in parts]) for name in arrays}
            placed = {n: jax.device_put(x, _sharding(getattr(q, n))) for n, x in arrays.items()}
            q = dataclasses.replace(q, **placed)
            for position in positions:
                leaves[position] = q
        return jax.tree.unflatten(self._tree, leaves)

    def losses(self, candidates: Sequence[Changes], numbers: Sequence[int]) -> list[float]:
        """The mean loss of each on some batches, as the decorated function computes it."""
        trees, totals = list(map(self.tree, candidates)), [0.0] * len(candidates)
        for number in numbers:
            target = self._target(number)
            for i, tree in enumerate(trees):
                totals[i] += float(self._score(tree, self._calls[number][1], target))
        return [math.inf if math.isnan(total) else total / len(numbers) for total in totals]

    def _route(self, call: Any) -> Any:
        graph, bases, leaves = Dataflow(), {}, list(self._leaves)
        parts: dict[tuple[int, ...], list[int]] = {}
        numbers = [(graph.given(), graph.given(watched=True)) for _ in self.units]
        for unit, inputs in zip(self.units, numbers, strict=True):
            decoded = graph.apply(
                (_values, unit.like), functools.partial(_values, unit.like), inputs
            )
            parts.setdefault(unit.leaves, []).extend(decoded)
        floats, given = jax.tree.leaves(self._params, is_prepared), {}
        for unit in self.units:
            for leaf in unit.leaves if not unit.entry else ():
                own, q = parts[unit.leaves], self._leaves[leaf]
                given[leaf] = own[0] if unit.entry is None else graph.stack(own)
                bases[leaf], leaves[leaf] = Basis(q.balance, q.rotated), floats[leaf]

        def run(leaves: list[Any], batch: Batch, target: Any) -> jax.Array:
            handler = simulating(self._plan, bases)
            args = (jax.tree.unflatten(self._tree, leaves), *batch)
            output = interpret(self._fn, args, {}, handler, self._plan.weights, True)
            return losses.measure(self._loss, output, *target)

        arguments, (result,) = traced(graph, run, leaves, given, call)
        gradient = Gradient(graph, result, _BETWEEN * self._bytes, self._compiled)
        return gradient, arguments, numbers

    def gradients(self, latents: list[Latents], number: int) -> list[Latents | None]:
        """Those of one batch's loss; None for a unit that it does not depend on."""
        call = self._calls[number][1], self._target(number)
        if (shape := signature(call)) not in self._routes:
            self._routes[shape] = self._route(call)
        gradient, arguments, numbers = self._routes[shape]
        given: dict[int, Any] = {}
        for (fixed, trained), unit, own in zip(numbers, self.units, latents, strict=True):
            given[fixed], given[trained] = unit.start, own
        found = gradient(dict(zip(arguments, arrays_of(call), strict=True)), given.__getitem__)
        return self._pooled([found.get(trained) for _, trained in numbers], latents)

    def _pooled(self, gradients: list[Any], latents: list[Latents]) -> list[Latents | None]:
        """Outer scales that are shared get the sum of their gradients, so they stay equal."""
        totals = np.zeros(max((own.max() + 1 for own in self._shared.values()), default=0), "f4")
        for i, own in self._shared.items():
            gradients[i] = gradients[i] or jax.tree.map(jnp.zeros_like, latents[i])
            np.add.at(totals, own, np.asarray(gradients[i]["outer"]))
        for i, own in self._shared.items():
            gradients[i] = gradients[i] | {"outer": totals[own]}
        return gradients


def _sharding(x: Any) -> Any:
    return x.sharding if getattr(x, "committed", False) else None
