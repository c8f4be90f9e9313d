"""Runs the native and the quantized function side by side, and rounds each weight as it is reached.

Both advance over all batches to the next product with a weight. Its inputs in the two runs give
the statistics, it is rounded, and the quantized run goes on with the result. So each layer is
computed twice for each batch, whatever the depth.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats import QArray, transforms
from jaxquant.formats.layout import Layout
from jaxquant.formats.rounding import invert, split, widen
from jaxquant.interpreter import Product, SiteInfo, interpret
from jaxquant.plan import Plan
from jaxquant.ptq import masks
from jaxquant.ptq.compensation import Inputs
from jaxquant.ptq.running import Batch, each_batch, label, signature, unsharded
from jaxquant.ptq.segments import Dataflow, Segment, arrays_of, tap_p, traced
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


class Relay(list[Batch]):
    """The batches of a model that `gptq` prepares one block at a time, as a list of native ones.

    A sweep through a block replaces them with its outputs, which the next block takes.

    Attributes:
        drifted: The same batches, as the quantized blocks so far give them.
        compiled: The segments so far, which like blocks share.
    """

    def __init__(self, batches: Sequence[Batch]) -> None:
        super().__init__(batches)
        self.drifted, self.compiled = list(batches), dict[Any, Any]()


class _Route(NamedTuple):
    """One function for one shape of batch.

    Attributes:
        arguments: The values that a batch's arrays are.
        results: Those that the function returns, under a `Relay`.
        sources: For each given value, its leaf and the entry of that leaf's first axis, if any.
        stops: For each part in turn, where its inputs are ready and the value that they are.
    """

    graph: Dataflow
    arguments: list[int]
    results: list[int]
    sources: dict[int, tuple[int, int | None]]
    stops: dict[Part, tuple[int, int]]


@functools.partial(jax.jit, static_argnums=0)
def _with_part(layout: Layout, floats: jax.Array, index: Index, part: QArray) -> jax.Array:
    def write(floats: jax.Array, index: Index, part: QArray) -> jax.Array:
        return layout.restore(layout.arrange(floats).at[index].set(part.dequantize()))

    return without_sharding_rules(write, floats)(floats, index, part)


class Sweep:
    """One pass through a function, over all batches at once.

    `order` lists the parts of the `wanted` leaves that it reaches. It cannot reach a weight that
    several products share, or whose use a loop or a branch decides.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        plan: Plan,
        params: Any,
        weights: dict[int, Weight],
        wanted: Sequence[int],
        batches: Iterable[Batch],
        mask: masks.Mask | None,
    ) -> None:
        self._fn, self._plan, self._weights, self._wanted = fn, plan, weights, wanted
        self._relay = batches if isinstance(batches, Relay) else Relay([])
        self._leaves, self._tree = jax.tree.flatten(params, is_prepared)
        self._calls = [(masks.mask_of(mask, batch), batch) for batch in each_batch(batches)]
        self._shapes = {signature(call): call for call in self._calls}
        self._native = {shape: self._route(call, None) for shape, call in self._shapes.items()}
        orders = [list(route.stops) for route in self._native.values()]
        self.order = orders[0] if all(order == orders[0] for order in orders) else []

    def _route(self, call: Any, bases: dict[int, Basis] | None) -> _Route:
        """The quantized function's, or without `bases` the native one's."""
        products = collections.Counter[int]()

        def see(info: SiteInfo, product: Product) -> None:
            for side in (0, 1):
                if (access := product.weight_access(side)) and access.leaf in self._wanted:
                    products[access.leaf] += info.repeats
                    if not (
                        info.in_custom_rule or info.manual or any(map(jnp.ndim, access.indices))
                    ):
                        seen = masks.without_padding(info, product) if masked else product
                        x = product.contraction.matrix(unsharded(seen).arrays[1 - side], 1 - side)
                        tap_p.bind(x, *access.indices, label=access.leaf)

        def run(leaves: list[Any], keep: Any, batch: Batch) -> Any:
            plan = Plan("native") if bases is None else self._plan
            own = bases or dict.fromkeys(self._weights, Basis(None, False))
            handler = simulating(plan, own, see, masked)
            params, weights = jax.tree.unflatten(self._tree, leaves), self._plan.weights
            result = masks.following(
                lambda *args: interpret(self._fn, (params, *args), {}, handler, weights, True),
                keep,
                batch,
            )
            return result if self._relay else None

        graph, sources, masked = Dataflow(), {}, call[0] is not None

        def given(leaf: int, entry: int | None = None) -> int:
            sources[value := graph.given(watched=True)] = leaf, entry
            return value

        inputs = {
            leaf: graph.stack([given(leaf, i) for i in range(weight.layout.shape[0])])
            if layer_layout(weight.layout, 3)
            else given(leaf)
            for leaf, weight in self._weights.items()
        }
        arguments, results = traced(graph, run, self._leaves, inputs, call)
        held = graph.held_bytes([])
        stops = {
            (tap.label, tuple(int(graph.constants[i]) for i in tap.values[1:])): (
                tap.position,
                tap.values[0],
            )
            for tap in graph.taps
            if held[tap.position] < math.inf and all(i in graph.constants for i in tap.values[1:])
        }
        counts = collections.Counter(leaf for leaf, _ in stops)
        stops = {part: stop for part, stop in stops.items() if counts[part[0]] == products[part[0]]}
        return _Route(graph, arguments, results, sources, stops)

    def _value(self, source: tuple[int, int | None], done: dict[Part, Any]) -> Any:
        """A leaf or an entry of it, with the rounded values of the parts that are `done`."""
        leaf, entry = source
        floats, layout = self._leaves[leaf], self._weights[leaf].layout
        lead: Index = ()
        if entry is not None:
            floats, lead = entry_of(floats, entry), (entry,)
            layout = layer_layout(layout, 3) or layout
        for index in np.ndindex(*layout.storage_shape[:-3]):
            if (part := done.get((leaf, lead + index))) is not None:
                floats = _with_part(layout, floats, index, part)
        return floats

    def _stream(
        self, routes: dict[Any, _Route], done: dict[Part, Any], calls: Sequence[Any]
    ) -> Iterator[list[Any]]:
        """For each part in turn, its inputs in all batches, and at last the results of each."""
        segments: dict[Any, list[Segment]] = {}
        for shape, route in routes.items():
            ends = [(at, [x]) for at, x in map(route.stops.__getitem__, self.order)]
            ends.append((len(route.graph.steps), route.results))
            segments[shape] = route.graph.cut(ends, self._relay.compiled)
        shapes = list(map(signature, self._calls))
        states = [
            dict(zip(routes[shape].arguments, arrays_of(call), strict=True))
            for shape, call in zip(shapes, calls, strict=True)
        ]
        for number, part in enumerate([*self.order, None]):
            value = functools.cache(functools.partial(self._value, done=done))
            for i, shape in enumerate(shapes):
                segment, sources = segments[shape][number], routes[shape].sources
                states[i] = segment(states[i], [value(sources[v]) for v in segment.given])
            yield [
                own[route.stops[part][1]] if part else tuple(own[i] for i in route.results)
                for own, route in zip(states, map(routes.__getitem__, shapes), strict=True)
            ]

    def inputs(
        self, bases: dict[int, Basis], done: dict[Part, Any]
    ) -> Iterator[tuple[Part, Inputs | None]]:
        """Each part of `order`, and what it meets. Put it into `done` before taking the next."""
        if not self.order:
            return
        routes = {shape: self._route(call, bases) for shape, call in self._shapes.items()}
        drifted = [(None, batch) for batch in self._relay.drifted] or self._calls
        streams = self._stream(routes, done, drifted), self._stream(self._native, {}, self._calls)
        for part in self.order:
            weight = self._weights[part[0]]
            matrix = part_of(weight, self._leaves[part[0]], part[1])
            name = label(weight.uses_of(part[1])[0].name, part[1])
            yield part, _statistics(next(streams[0]), next(streams[1]), matrix, name)
        if self._relay:
            self._relay.drifted, self._relay[:] = map(next, streams)


_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


@jax.jit
def _extent(x: jax.Array, native: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The columns' peaks, the number of rows that are not zero, and whether all is finite."""
    finite = jnp.isfinite(x).all() & jnp.isfinite(native).all()
    return transforms.column_peaks(x), x.any((0, 2)).sum(), finite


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
    """The first and the last half of the rows that are not zero, with zeros for the others."""
    rank = jnp.cumsum(x.any((0, 2)))[None, :, None]
    return [jnp.where(2 * rank <= rank.max(), x, 0), jnp.where(2 * rank > rank.max(), x, 0)]


def _statistics(xs: list[Any], natives: list[Any], matrix: Any, name: str) -> Inputs | None:
    peaks, counts, finite = zip(*map(_extent, xs, natives), strict=True)
    if not all(finite):
        raise ValueError(
            f"Batch {list(map(bool, finite)).index(False)} gives NaN or infinity in the inputs of "
            f"site {name!r}. Statistics need finite values: fix the data or the model, or leave "
            "that batch out."
        )
    peak = np.max(peaks, 0)
    if not peak.any():
        return None
    xs, natives = (_halves(xs[0]), natives * 2) if len(xs) == 1 else (xs, natives)
    w, unit = widen(matrix), split(jnp.asarray(peak.max())).coarse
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
    return Inputs(hessian, peak, float(unit), drift, sum(map(int, counts)))
