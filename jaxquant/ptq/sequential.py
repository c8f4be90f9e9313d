"""Runs the native and the quantized function side by side, and rounds each weight as it is reached.

Both runs advance over all batches to the next product with a weight. Their activations there give
GPTQ's statistics, the weight is rounded, and the quantized run goes on with the rounded weight. So
each layer is computed twice for each batch, whatever the depth.
"""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats import QArray, transforms
from jaxquant.formats.layout import Layout
from jaxquant.formats.rounding import invert, split, widen
from jaxquant.interpreter import Product, SiteInfo
from jaxquant.plan import Plan
from jaxquant.ptq import masks
from jaxquant.ptq.compensation import Inputs
from jaxquant.ptq.running import Batch, Model, label, signature, unsharded, weight_accesses
from jaxquant.ptq.segments import Dataflow, jaxquant_stack, tap_p
from jaxquant.ptq.simulation import (
    Basis,
    entry_of,
    layer_layout,
    part_of,
    simulating,
    without_sharding_rules,
)
from jaxquant.ptq.uses import Index, Weight
from jaxquant.tracking.leaves import is_prepared

# A leaf's position among the parameters, and an entry of its stack.
Part = tuple[int, Index]
# The graph for one shape of batch, and for each part the position and variable of its activations.
Route = tuple[Dataflow, dict[Part, tuple[int, list[Any]]]]


class Relay(list[Batch]):
    """A list of native batches that carries activations from one block's `gptq` to the next.

    A `Sweep` through a block replaces the batches with the block's outputs.

    Attributes:
        drifted: The same batches, as the quantized blocks so far give them.
        compiled: The cache of compiled segments, which like blocks share.
    """

    def __init__(self, batches: Sequence[Batch]) -> None:
        super().__init__(batches)
        self.drifted, self.compiled = list(batches), dict[Any, Any]()


@functools.partial(jax.jit, static_argnums=0)
def _with_part(layout: Layout, floats: jax.Array, index: Index, part: QArray) -> jax.Array:
    def write(floats: jax.Array, index: Index, part: QArray) -> jax.Array:
        return layout.restore(layout.arrange(floats).at[index].set(part.dequantize()))

    return without_sharding_rules(write, floats)(floats, index, part)


class Sweep:
    """One pass through a function, over all batches at once.

    `order` lists the parts of the `weights` that it reaches. It cannot reach one that several
    products share, also through `Weights.ties`, or whose use a loop or a branch decides.
    """

    def __init__(
        self, model: Model, params: Any, weights: dict[int, Weight], ties: Any, batches: Any
    ) -> None:
        self._model, self._weights = model, weights
        self._ties: dict[int, int] = {i: first for i, first in ties.items() if first in weights}
        self._relay = batches if isinstance(batches, Relay) else Relay([])
        self._leaves, self._tree = jax.tree.flatten(params, is_prepared)
        # What is watched: each weight, or for a stack of layers, each of its entries.
        self._watched: dict[Part, Any] = {}
        for leaf, weight in weights.items():
            x, leads = self._leaves[leaf], list[Index]([()])
            if layer_layout(weight.layout, 3):
                leads = [(i,) for i in range(len(x))]
                x = jax.eval_shape(functools.partial(entry_of, index=0), x)
            self._watched |= {(leaf, lead): x for lead in leads}
        self._calls = list(model.calls(batches))
        self._shapes = {signature(call): call for call in self._calls}
        native = model._replace(plan=Plan("native", weights=model.plan.weights))
        self._native = self._routes(native, dict.fromkeys(weights, Basis(None, False)))
        orders = [list(stops) for _, stops in self._native.values()]
        self.order = orders[0] if all(order == orders[0] for order in orders) else []

    def _routes(self, model: Model, bases: dict[int, Basis]) -> dict[Any, Route]:
        return {shape: self._route(model, bases, call) for shape, call in self._shapes.items()}

    def _route(self, model: Model, bases: dict[int, Basis], call: Any) -> Route:
        products, masked = collections.Counter[int](), call[0] is not None

        def see(info: SiteInfo, product: Product) -> None:
            for side, access in weight_accesses(product).items():
                products[leaf := self._ties.get(access.leaf, access.leaf)] += info.repeats
                closed = info.in_custom_rule or info.manual or any(map(jnp.ndim, access.indices))
                if leaf in self._weights and not closed:
                    seen = masks.without_padding(info, product) if masked else product
                    x = product.contraction.matrix(unsharded(seen).arrays[1 - side], 1 - side)
                    tap_p.bind(x, *access.indices, label=leaf)

        def run(leaves: list[Any], watched: dict[Part, Any], *call: Any) -> Any:
            for leaf in self._weights:
                parts = [x for (own, _), x in watched.items() if own == leaf]
                leaves[leaf] = parts[0] if (leaf, ()) in watched else jaxquant_stack(*parts)
            leaves = [leaves[self._ties.get(i, i)] for i in range(len(leaves))]
            params = jax.tree.unflatten(self._tree, leaves)
            tied = {i: bases[first] for i, first in self._ties.items()}
            handler = simulating(model.plan, bases | tied, see, masked)
            result = masks.following(
                lambda *args: model.run(handler, (params, *args), follow_weights=True), *call
            )
            return result if self._relay else None

        graph = Dataflow(run, self._leaves, self._watched, call)
        held = graph.held_bytes()
        stops = {
            (leaf, tuple(int(graph.constants[i]) for i in indices)): (position, [x])
            for position, leaf, (x, *indices) in graph.taps
            if held[position] < math.inf and all(i in graph.constants for i in indices)
        }
        counts = collections.Counter(leaf for leaf, _ in stops)
        return graph, {part: x for part, x in stops.items() if counts[part[0]] == products[part[0]]}

    def _value(self, done: dict[Part, Any], position: int) -> Any:
        """The watched array at `position`, with rounded values for its parts that are `done`."""
        leaf, lead = sorted(self._watched)[position]
        floats, layout = self._leaves[leaf], self._weights[leaf].layout
        if lead:
            floats, layout = entry_of(floats, *lead), layer_layout(layout, 3) or layout
        for index in np.ndindex(*layout.storage_shape[:-3]):
            if (part := done.get((leaf, lead + index))) is not None:
                floats = _with_part(layout, floats, index, part)
        return floats

    def _stream(
        self, routes: dict[Any, Route], done: dict[Part, Any], calls: Sequence[Any]
    ) -> Iterator[list[Any]]:
        """Yields each part's activations in all batches, and finally the batches' outputs."""
        cuts = {
            shape: graph.cut([stops[part] for part in self.order], self._relay.compiled)
            for shape, (graph, stops) in routes.items()
        }
        ways = [cuts[signature(call)] for call in self._calls]
        states = [way[0].graph.start(call) for way, call in zip(ways, calls, strict=True)]
        for segments in zip(*ways, strict=True):
            value = functools.cache(functools.partial(self._value, done))
            for i, segment in enumerate(segments):
                states[i] = segment(states[i], value)
            yield [tuple(states[i][x] for x in own.wanted) for i, own in enumerate(segments)]

    def inputs(
        self, bases: dict[int, Basis], done: dict[Part, Any]
    ) -> Iterator[tuple[Part, Inputs | None]]:
        """Yields each part of `order` with its statistics. Add it to `done` before the next."""
        routes = self._routes(self._model, bases)
        drifted = [(None, batch) for batch in self._relay.drifted] or self._calls
        streams = self._stream(routes, done, drifted), self._stream(self._native, {}, self._calls)
        for part in self.order:
            weight = self._weights[part[0]]
            matrix = part_of(weight, self._leaves[part[0]], part[1])
            name = label(weight.uses_of(part[1])[0].name, part[1])
            yield part, _statistics(name, matrix, *([x for (x,) in next(s)] for s in streams))
        if self._relay:
            self._relay.drifted, self._relay[:] = map(next, streams)


_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


@jax.jit
def _extent(x: jax.Array, native: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The largest magnitude, the count of nonzero rows, and whether all is finite."""
    finite = jnp.isfinite(x).all() & jnp.isfinite(native).all()
    return transforms.column_peaks(x).max(), x.any((0, 2)).sum(), finite


@functools.partial(jax.jit, donate_argnums=(0, 1))
def _added(
    hessian: jax.Array, drift: jax.Array, x: Any, native: Any, unit: Any, w: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    x = widen(x) * invert(unit)
    gap = widen(native) * invert(unit) - x
    gap = gap if w is None else _einsum("bmk,bnk->bmn", gap, w)
    return hessian + _einsum("bmi,bmj->bij", x, x), drift + _einsum("bmi,bmj->bij", x, gap)


@jax.jit
def _halves(x: jax.Array) -> list[jax.Array]:
    """Two copies of `x`: one keeps the first half of its nonzero rows, and one the second."""
    rank = jnp.cumsum(x.any((0, 2)))[None, :, None]
    return [jnp.where(2 * rank <= rank.max(), x, 0), jnp.where(2 * rank > rank.max(), x, 0)]


def _statistics(name: str, matrix: Any, xs: list[Any], natives: list[Any]) -> Inputs | None:
    peaks, counts, finite = zip(*map(_extent, xs, natives), strict=True)
    if not all(finite):
        raise ValueError(
            f"Batch {list(map(bool, finite)).index(False)} gives NaN or infinity in the inputs of "
            f"site {name!r}. Statistics need finite values: fix the data or the model, or leave "
            "that batch out."
        )
    if not (peak := np.max(peaks)):
        return None
    xs, natives = (_halves(xs[0]), natives * 2) if len(xs) == 1 else (xs, natives)
    w, unit = widen(matrix), split(jnp.asarray(peak)).coarse
    batch, rows, k = w.shape
    early = 2 * rows < k  # Whether it is cheaper to apply the weight to each batch.
    hessian = jnp.zeros((batch, k, k), peak.dtype)
    drifts = [jnp.zeros((batch, k, rows if early else k), peak.dtype) for _ in range(2)]
    for i, (x, native) in enumerate(zip(xs, natives, strict=True)):
        hessian, drifts[i % 2] = _added(
            hessian, drifts[i % 2], x, native, unit, w if early else None
        )
    drift = jnp.stack(drifts, 1)
    drift = drift.swapaxes(2, 3) if early else _einsum("bfij,bnj->bfni", drift, w)
    return Inputs(hessian, float(unit), drift, sum(map(int, counts)))
