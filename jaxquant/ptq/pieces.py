"""Quantizes a large weight in pieces, so that no second copy of it is ever made.

A piece is a box in the digits of the leaf's layout: some rows of one matrix, or a few small
matrices. Its codes are written into the result in place. A leaf that is traced, or that lies on
several devices, is prepared by one compiled program instead.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats import Format, Grid, quantize, ranges, shards
from jaxquant.formats.layout import Layout
from jaxquant.formats.prepared import Prepared
from jaxquant.formats.rounding import widen
from jaxquant.formats.static import Static
from jaxquant.plan import Plan
from jaxquant.precision import NATIVE
from jaxquant.ptq.uses import Weight
from jaxquant.schemes.quantized import QuantizedScheme

# Entries in a piece. Rounding them takes a few float32 copies.
PIECE = 2**20

Box = tuple[int, ...]


def prepare(weight: Weight, plan: Plan, leaf: Any) -> Prepared:
    """What stands for `leaf` at the sites that contract it."""
    statics = {i: weight.static(plan, i) for i in weight.indices}
    sharding = shards.sharding_of(leaf)
    given = any(static and static.grid(weight.side) for static in statics.values())
    if sharding is None and not isinstance(leaf, jax.core.Tracer):
        result = _in_pieces(weight, leaf, statics)
    else:
        how = weight.scheme, weight.side, weight.layout, weight.casts
        statics = {index: weight.with_outer(static, index) for index, static in statics.items()}
        result = _at_once(how, sharding, leaf, statics if any(statics.values()) else None)
    return result if given or isinstance(leaf, Prepared) else ranges.held(result, leaf)


def peaks(weight: Weight, leaf: Any) -> Any:
    """The largest finite magnitude in each of a leaf's matrices, as (*stack, batch)."""
    layout, sharding = weight.layout, shards.sharding_of(leaf)
    if sharding or isinstance(leaf, jax.core.Tracer):
        return on_host(_peaks_at_once(layout, weight.casts, sharding, leaf))
    extents = _extents(weight, [None])
    found = np.zeros(layout.storage_shape[:-2], jax.eval_shape(widen, leaf).dtype)
    for box, at in _boxes(layout, extents):
        own = np.asarray(_finite_peaks(_cut(leaf, layout, weight.casts, extents, box)))
        window = found[at[:-3]][at[-3] : at[-3] + len(own)]
        np.maximum(window, own, out=window)
    return found


def on_host(x: Any) -> Any:
    """A small array that is bound to no device, unless it is traced."""
    return x if isinstance(x, jax.core.Tracer) else np.asarray(x)


def table(leaf: Any, plan: Plan) -> Prepared:
    """What stands for a leaf whose rows are only looked up."""
    format: Any = plan.lookups
    layout = Layout.identity(leaf.shape).reshape((1, *leaf.shape))
    if layout is None or leaf.ndim != 2 or any(len(b) > 2 for b in format.blocks.values()):
        return jax.block_until_ready(quantize(leaf, format))
    scheme = QuantizedScheme((format, None))
    return prepare(Weight("", layout, (), NATIVE, scheme, 0, []), plan, leaf)


def cast(x: jax.Array, casts: Sequence[np.dtype]) -> jax.Array:
    """The values that the product sees. Without a barrier, XLA may skip a narrower type."""
    dtype = x.dtype
    for each in casts:
        x = lax.optimization_barrier(x.astype(each))
    return x.astype(dtype)


def _whole(layout: Layout, parts: Any) -> Prepared:
    """What stands for the leaf, from all its parts. A batch axis with one entry is dropped."""
    *stack, batch, rows, k = layout.storage_shape
    if batch == 1:
        parts = jax.tree.map(lambda x: x.squeeze(len(stack)), parts)
    stored = (*stack, *[batch] * (batch != 1), rows, k)
    return dataclasses.replace(parts, layout=layout.reshape(stored))


def joined(layout: Layout, parts: Sequence[Prepared]) -> Prepared:
    """As `_whole`, from a list of the parts in the order of `Weight.indices`."""
    stack = layout.storage_shape[:-3]
    stacked = jax.tree.map(lambda *xs: jnp.stack(xs).reshape(*stack, *xs[0].shape), *parts)
    return _whole(layout, stacked)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _at_once(how: Any, sharding: Any, leaf: jax.Array, statics: Any) -> Prepared:
    scheme, side, layout, casts = how

    def one(part: jax.Array, static: Any = None) -> Prepared:
        return scheme.prepare(cast(part, casts), side, static)

    def whole(leaf: jax.Array, sharding: Any, statics: Any) -> Prepared:
        parts, stack = shards.arranged(leaf, layout, sharding), layout.storage_shape[:-3]
        if statics:
            return joined(layout, [one(parts[index], static) for index, static in statics.items()])
        every: Any = one
        for _ in stack:  # A loop would gather a stack that is itself sharded.
            every = jax.vmap(every) if sharding else functools.partial(lax.map, every)
        return _whole(layout, every(parts))

    return shards.prepared_like(whole, sharding, leaf, statics)


def has_one_outer(format: Format) -> bool:
    """Whether its rows share only an outer scale, which the largest magnitude decides."""
    shared = {name: block for name, block in format.blocks.items() if block[:-1] != (1,)}
    low, high = format.element.range
    by_peak = (
        low == -high and not format.offset and not (format.scale and format.scale.rule == "absmean")
    )
    return shared == {"outer": (None, None)} and by_peak


def _extents(weight: Weight, statics: Sequence[Any]) -> Box:
    """A piece's length in each digit of the layout, in their stored order."""
    scheme, axes = weight.scheme, weight.layout.axes
    by_batch = by_rows = False
    if isinstance(scheme, QuantizedScheme) and (format := scheme.formats[weight.side]):
        given = [static for static in statics if static]
        alone = not any(s.grid(weight.side) or np.ndim(s.balance) > 1 for s in given)
        balanced = all(static and static.balance is not None for static in statics)
        outer = has_one_outer(format) and not (scheme.smooth or scheme.rotate)
        outer &= weight.layout.storage_shape[-3] == 1
        by_batch = alone
        by_rows = alone and (outer or format.row_local) and (balanced or not scheme.smooth)
    cuts = {len(axes) - 3: by_batch, len(axes) - 2: by_rows, len(axes) - 1: False}
    extents, room = [], PIECE
    for axis in reversed(range(len(axes))):
        for size, _ in reversed(axes[axis]):
            extent = 1 if axis not in cuts else min(size, max(room, 1)) if cuts[axis] else size
            room = room // extent if extent == size else 0
            extents.append(extent)
    return tuple(reversed(extents))


def _boxes(layout: Layout, extents: Box) -> Iterator[tuple[Box, Box]]:
    """Each piece's start, by digit and by stored axis. The last may overlap the one before."""
    sizes = [size for digits in layout.axes for size, _ in digits]
    pairs = zip(sizes, extents, strict=True)
    for box in itertools.product(*([min(i, n - e) for i in range(0, n, e)] for n, e in pairs)):
        starts = iter(box)
        at = [functools.reduce(lambda i, d: i * d[0] + next(starts), a, 0) for a in layout.axes]
        yield box, tuple(at)


def _cut(leaf: Any, layout: Layout, casts: Any, extents: Box, box: Box) -> jax.Array:
    """One piece, as (batch, rows, K). Of a NumPy array, only that piece goes to the device."""
    digits = [digit for axis in layout.axes for digit in axis]
    order = sorted(range(len(digits)), key=lambda i: -digits[i][1])
    sizes = tuple(size for size, _ in digits)
    shape, lengths, starts = (tuple(x[i] for i in order) for x in (sizes, extents, box))
    if not isinstance(leaf, jax.Array):
        window = tuple(slice(i, i + n) for i, n in zip(starts, lengths, strict=True))
        leaf, shape, starts = np.reshape(leaf, shape)[window], lengths, (0,) * len(starts)
    each = iter(extents)
    matrix = tuple(math.prod(next(each) for _ in axis) for axis in layout.axes)[-3:]
    how = shape, lengths, tuple(np.argsort(order).tolist()), matrix, casts
    return _window(how, leaf, np.array(starts, np.int32))


@functools.partial(jax.jit, static_argnums=0)
def _window(how: Any, leaf: jax.Array, starts: jax.Array) -> jax.Array:
    shape, lengths, order, matrix, casts = how
    x = lax.dynamic_slice(leaf.reshape(shape), list(starts), lengths)
    return cast(x.transpose(order).reshape(matrix), casts)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _written(skip: int, whole: list[jax.Array], piece: list[jax.Array], at: jax.Array) -> Any:
    """Starts are clamped, so an array with one entry for all rows is written where it is."""

    def write(x: jax.Array, part: jax.Array) -> jax.Array:
        part = part.reshape(part.shape[skip:])
        part = lax.expand_dims(part, range(x.ndim - part.ndim))
        starts = [*at, *[np.int32(0)] * x.ndim][: x.ndim]
        return lax.dynamic_update_slice(x, part, starts)

    return list(map(write, whole, piece))


@jax.jit
def _finite_peaks(x: jax.Array) -> jax.Array:
    return widen(jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max((-2, -1)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _peaks_at_once(layout: Layout, casts: Any, sharding: Any, leaf: jax.Array) -> jax.Array:
    def each(leaf: jax.Array) -> jax.Array:
        return _finite_peaks(cast(layout.arrange(leaf), casts))

    return shards.computed(each, sharding.update(spec=jax.P()), leaf) if sharding else each(leaf)


def _in_pieces(weight: Weight, leaf: Any, statics: dict[Box, Any]) -> Prepared:
    layout, side, scheme = weight.layout, weight.side, weight.scheme
    extents, skip = _extents(weight, list(statics.values())), int(layout.storage_shape[-3] == 1)
    cut = functools.partial(_cut, leaf, layout, weight.casts, extents)
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)

    def outline(part: jax.Array) -> Prepared:
        one = scheme.prepare(part, side, statics[min(statics)])
        return _whole(
            layout, jax.tree.map(lambda x: lax.broadcast(x, layout.storage_shape[:-3]), one)
        )

    shapes = jax.eval_shape(outline, jax.ShapeDtypeStruct(layout.storage_shape[-3:], dtype))
    arrays, tree = jax.tree.flatten(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))
    for index, group in itertools.groupby(_boxes(layout, extents), lambda box: box[1][:-3]):
        boxes, static, format = list(group), statics[index], weight.format
        by_rows = any(at[-2] for _, at in boxes)
        if by_rows and format and not format.row_local and weight.outers is None:
            largest = max((box for box, _ in boxes), key=lambda b: _finite_peaks(cut(b)).item())
            grid = Grid(outer=scheme.prepare(cut(largest), side).outer)  # type: ignore[attr-defined]
            static = Static(grid, grid)
        for box, at in boxes:
            x = cut(box)
            given = weight.with_outer(static, (*index, slice(at[-3], at[-3] + len(x))))
            piece = jax.tree.leaves(scheme.prepare(x, side, given))
            starts = np.array([*index, *at[-3:][skip:]], np.int32)
            # Waiting keeps the float copies of many pieces from being alive at once.
            arrays = jax.block_until_ready(_written(skip, arrays, piece, starts))
    return jax.tree.unflatten(tree, arrays)
