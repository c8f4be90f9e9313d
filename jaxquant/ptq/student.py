"""A quantized function whose weights can be trained, beside the native one that it is to match."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.api.sharding import placed
from jaxquant.formats import QArray
from jaxquant.formats.format import TENSOR
from jaxquant.interpreter import Product, SiteInfo
from jaxquant.ptq import adjustments, losses
from jaxquant.ptq.adjustments import Latents, Start
from jaxquant.ptq.gradients import Gradient
from jaxquant.ptq.running import Batch, Model, compiled, signature, weight_accesses
from jaxquant.ptq.segments import Dataflow, jaxquant_stack
from jaxquant.ptq.simulation import (
    Basis,
    entry_of,
    layer_layout,
    simulating,
    without_sharding_rules,
)
from jaxquant.tracking.leaves import is_array, is_prepared

# Memory for values between layers, as a share of the params' bytes.
_BETWEEN = 1 / 8

# For each unit, the arrays of its `QArray` that differ from the start's, by name.
Changes = list[dict[str, Any]]


class _Trained(NamedTuple):
    """A trained weight: its positions in the tree (several if tied), and its units' indices.

    If `stacked`, each layer is a unit of its own. `like` is the type of one unit's floats.
    """

    leaves: list[int]
    units: range
    stacked: bool
    like: jax.ShapeDtypeStruct


@functools.partial(jax.jit, static_argnums=0)
def jaxquant_values(like: jax.ShapeDtypeStruct, start: Start, latents: Latents) -> jax.Array:
    return without_sharding_rules(adjustments.values, like)(start, latents)


def _stacks(model: Model, args: Sequence[Any]) -> set[int]:
    """The positions of the stacked leaves, which products index one layer at a time."""
    found = set()

    def see(info: SiteInfo, product: Product) -> None:
        for access in weight_accesses(product).values():
            if access.indices and not any(map(jnp.ndim, access.indices)):
                found.add(access.leaf)

    model.survey(args, see=see)
    return found


def _shared_outers(starts: Sequence[Start]) -> dict[int, np.ndarray]:
    """Numbers the outer scales by value, for each unit that has one equal to another."""
    outers = {i: np.asarray(q.outer) for i, (q, _) in enumerate(starts) if q.format.outer == TENSOR}
    every = [x for own in outers.values() for x in own.flat]
    values, counts = np.unique(every, return_counts=True)
    numbers = {i: np.searchsorted(values, own) for i, own in outers.items()}
    return {i: own for i, own in numbers.items() if (counts[own] > 1).any()}


class Student:
    """The model that `distill` trains. A *unit* is a weight, or one layer of a stacked one.

    `starts` and `latents` have the starting values of each unit.
    """

    def __init__(
        self,
        model: Model,
        params: Any,
        start: Any,
        batches: Sequence[Batch],
        loss: losses.Loss,
        rounding: bool | None,
    ) -> None:
        self._model, self._params, self._loss = model, params, loss
        self._calls = list(model.calls(batches))
        self._leaves, self._tree = jax.tree.flatten(start, is_prepared)
        floats = jax.tree.leaves(params, is_prepared)
        self._bytes = sum(x.nbytes for x in floats if is_array(x) or is_prepared(x))
        ties: dict[int, list[int]] = {}
        for i, (q, w) in enumerate(zip(self._leaves, floats, strict=True)):
            if isinstance(q, QArray) and is_array(w) and w.size:
                ties.setdefault(id(q), []).append(i)
        # Activations are rounded after smoothing, and static scales suit only the old factors.
        statics = model.plan.statics.values()
        balance = not any(own.static.grid(side) for own in statics for side in (0, 1))
        self._weights, self.starts, self.latents = list[_Trained](), list[Start](), list[Latents]()
        stacks = _stacks(model, (params, *batches[0]))
        for leaves in ties.values():
            q, w, first = self._leaves[leaves[0]], floats[leaves[0]], len(self.starts)
            fine = adjustments.has_fine_scales(q.format) or (balance and q.balance is not None)
            codes = not fine if rounding is None else rounding
            flat = all(len(block) == 2 for block in q.format.blocks.values())
            stacked = bool(leaves[0] in stacks and flat and layer_layout(q.layout, 2))
            for i in range(len(w) if stacked else 1):
                # A QArray's layout follows its arrays when they lose their first axis.
                take = functools.partial(entry_of, index=i)
                part, own = jax.tree.map(take, (q, w)) if stacked else (q, w)
                begun, latents = adjustments.begin(part, own, balance, codes)
                self.starts.append(begun)
                self.latents.append(latents)
            like = jax.ShapeDtypeStruct(own.shape, q.dtype, sharding=jax.typeof(own).sharding)
            self._weights.append(_Trained(leaves, range(first, len(self.starts)), stacked, like))
        self._shared = _shared_outers(self.starts)
        self._routes: dict[Any, Gradient] = {}
        self._compiled: dict[Any, Any] = {}
        self._teach = compiled(functools.partial(losses.target, model))
        self._score = compiled(self._scored)

    def _scored(self, tree: Any, batch: Batch, target: Any) -> jax.Array:
        return losses.measure(self._loss, self._model.replaced(tree, *batch), *target)

    def _target(self, number: int) -> Any:
        """A batch's native output, and which of its entries count."""
        return jax.block_until_ready(self._teach(self._params, *self._calls[number]))

    def tree(self, changes: Changes) -> Any:
        """The starting tree of quantized weights, with `changes` applied."""
        leaves = list(self._leaves)
        for weight in self._weights:
            q, parts = leaves[weight.leaves[0]], [changes[unit] for unit in weight.units]
            arrays = jax.tree.map(lambda *x: jnp.stack(x), *parts) if weight.stacked else parts[0]
            q = dataclasses.replace(q, **{n: placed(x, getattr(q, n)) for n, x in arrays.items()})
            for position in weight.leaves:
                leaves[position] = q
        return jax.tree.unflatten(self._tree, leaves)

    def losses(self, candidates: Sequence[Changes], numbers: Sequence[int]) -> list[float]:
        """Each candidate's mean loss on the batches `numbers`, as the decorator computes it."""
        trees, totals = list(map(self.tree, candidates)), [0.0] * len(candidates)
        for number in numbers:
            target = self._target(number)
            for i, tree in enumerate(trees):
                totals[i] += float(self._score(tree, self._calls[number][1], target))
        return [math.inf if math.isnan(total) else total / len(numbers) for total in totals]

    def _simulated(self, fixed: Any, latents: list[Latents], batch: Batch, target: Any) -> Any:
        """The loss under fake quantization, which is differentiable in `latents`."""
        (leaves, starts), bases = fixed, {}
        for weight in self._weights:
            parts = [jaxquant_values(weight.like, starts[i], latents[i]) for i in weight.units]
            for leaf in weight.leaves:
                bases[leaf] = Basis(self._leaves[leaf].balance, self._leaves[leaf].rotated)
                leaves[leaf] = jaxquant_stack(*parts) if weight.stacked else parts[0]
        args = (jax.tree.unflatten(self._tree, leaves), *batch)
        output = self._model.run(simulating(self._model.plan, bases), args, follow_weights=True)
        return losses.measure(self._loss, output, *target)

    def gradients(self, latents: list[Latents], number: int) -> list[Latents]:
        """Each unit's gradients of the loss on batch `number`; empty for an unused unit."""
        call = self._calls[number][1], self._target(number)
        if (shape := signature(call)) not in self._routes:
            graph = Dataflow(self._simulated, (self._leaves, self.starts), latents, call)
            self._routes[shape] = Gradient(graph, _BETWEEN * self._bytes, self._compiled)
        found = self._routes[shape](latents, call)
        return self._pooled([own if jax.tree.leaves(own) else {} for own in found], latents)

    def _pooled(self, gradients: list[Any], latents: list[Latents]) -> list[Latents]:
        """Gives shared outer scales the sum of their gradients, so that they stay equal."""
        totals = np.zeros(max((own.max() + 1 for own in self._shared.values()), default=0), "f4")
        for i, own in self._shared.items():
            gradients[i] = gradients[i] or jax.tree.map(jnp.zeros_like, latents[i])
            np.add.at(totals, own, np.asarray(gradients[i]["outer"]))
        for i, own in self._shared.items():
            gradients[i] = gradients[i] | {"outer": totals[own]}
        return gradients
