"""Quantizes a large weight in pieces, so that no second copy of it is ever made.

A *piece* is some rows of one matrix, or a few small matrices: a box in the digits of the leaf's
`Layout`. Its codes are written into the result in place. A leaf that is traced, or that lies on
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

from jaxquant.formats import Format, quantize, ranges, shards
from jaxquant.formats.layout import Layout
from jaxquant.formats.prepared import Prepared
from jaxquant.formats.rounding import widen
from jaxquant.formats.static import Static
from jaxquant.precision import NATIVE
from jaxquant.ptq.uses import Weight, Weights
from jaxquant.schemes.quantized import QuantizedScheme

# Entries in a piece. Rounding them takes a few float32 copies.
PIECE = 2**20

Box = tuple[int, ...]


def prepare(weight: Weight, leaf: Any) -> Prepared:
    """Quantizes `leaf`, or splits it for Ozaki, into the form that its sites multiply."""
    sharding = shards.sharding_of(leaf)
    if sharding is None and not isinstance(leaf, jax.core.Tracer):
        result = _in_pieces(weight, leaf)
    else:
        how = weight.scheme, weight.side, weight.layout, weight.casts
        result = _at_once(how, sharding, leaf, {i: weight.given(i) for i in weight.statics})
    return result if weight.has_grids else ranges.held(result, leaf)


def peaks(weight: Weight, leaf: Any) -> Any:
    """The largest finite magnitude in each of a leaf's matrices, as (*stack, batch)."""
    layout, sharding = weight.layout, shards.sharding_of(leaf)
    if sharding or isinstance(leaf, jax.core.Tracer):
        return _on_host(_peaks_at_once(layout, weight.casts, sharding, leaf))
    found = np.zeros(layout.storage_shape[:-2], jax.eval_shape(widen, leaf).dtype)
    for at, x in _pieces(weight, leaf):
        window = found[at[:-3]][at[-3] : at[-3] + len(x)]
        np.maximum(window, _finite_peaks(x), out=window)
    return found


def outers_for(weight: Weight, peaks: Any) -> Any:
    """The value of `Weight.outers`: outer scales for matrices with these largest magnitudes."""
    outer = weight.scheme.prepare(peaks.reshape(-1, 1, 1), weight.side).outer
    return _on_host(outer).reshape(*peaks.shape, 1, 1)


def _on_host(x: Any) -> Any:
    """Copies a small array to NumPy, so that it is bound to no device. A tracer is kept."""
    return x if isinstance(x, jax.core.Tracer) else np.asarray(x)


def completed(leaves: list[Any], weights: Weights, lookups: Any) -> list[Any]:
    """Quantizes the lookup tables among `leaves`, and gives tied leaves one shared result."""
    leaves = [_table(x, lookups) if i in weights.tables else x for i, x in enumerate(leaves)]
    return [leaves[weights.ties.get(i, i)] for i in range(len(leaves))]


def _table(leaf: Any, format: Format) -> Prepared:
    """Quantizes a lookup table, such as an embedding, that no product uses."""
    layout = Layout.identity(leaf.shape).reshape((1, *leaf.shape))
    if layout is None or leaf.ndim != 2 or any(len(b) > 2 for b in format.blocks.values()):
        return jax.block_until_ready(quantize(leaf, format))
    scheme = QuantizedScheme((format, None))
    return prepare(Weight("", layout, (), NATIVE, scheme, 0, [], {(): Static()}), leaf)


def cast(x: jax.Array, casts: Sequence[np.dtype]) -> jax.Array:
    """Rounds `x` through each of `casts`. Without a barrier, XLA may skip a narrower type."""
    dtype = x.dtype
    for each in casts:
        x = lax.optimization_barrier(x.astype(each))
    return x.astype(dtype)


def _whole(layout: Layout, parts: Any) -> Prepared:
    """Gives a weight's stacked, prepared parts their layout. Drops a batch axis of size 1."""
    *stack, batch, rows, k = layout.storage_shape
    if batch == 1:
        parts = jax.tree.map(lambda x: x.squeeze(len(stack)), parts)
    stored = (*stack, *[batch] * (batch != 1), rows, k)
    return dataclasses.replace(parts, layout=layout.reshape(stored))


def joined(layout: Layout, parts: Sequence[Prepared]) -> Prepared:
    """Stacks a weight's prepared parts, in the order of `Weight.statics`, into one leaf."""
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
        if jax.tree.leaves(statics):
            return joined(layout, [one(parts[index], static) for index, static in statics.items()])
        every: Any = one
        for _ in stack:  # A loop would gather a stack that is itself sharded.
            every = jax.vmap(every) if sharding else functools.partial(lax.map, every)
        return _whole(layout, every(parts))

    return shards.prepared_like(whole, sharding, leaf, statics)


def _extents(weight: Weight) -> Box:
    """A piece's length in each digit of the layout, in their stored order."""
    format, axes = weight.format, weight.layout.axes
    by_batch = by_rows = False
    if format and not weight.has_grids:
        by_batch = all(np.ndim(static.balance) <= 1 for static in weight.statics.values())
        outer = weight.has_one_outer and weight.layout.storage_shape[-3] == 1
        by_rows = by_batch and (outer or format.row_local) and not weight.lacks_balance
    cuts = {len(axes) - 3: by_batch, len(axes) - 2: by_rows, len(axes) - 1: False}
    extents, room = [], PIECE
    for axis in reversed(range(len(axes))):
        for size, _ in reversed(axes[axis]):
            extent = 1 if axis not in cuts else min(size, max(room, 1)) if cuts[axis] else size
            room = room // extent if extent == size else 0
            extents.append(extent)
    return tuple(reversed(extents))


def _pieces(weight: Weight, leaf: Any) -> Iterator[tuple[Box, jax.Array]]:
    """Yields each piece's start along the stored axes, and its values as (batch, rows, K).

    The last piece may overlap the one before. A NumPy leaf goes to the device a piece at a time.
    """
    axes, extents = weight.layout.axes, _extents(weight)
    sizes, strides = ([digit[i] for axis in axes for digit in axis] for i in (0, 1))
    order = sorted(range(len(sizes)), key=lambda i: -strides[i])
    shape, lengths = (tuple(x[i] for i in order) for x in (sizes, extents))
    each = iter(extents)
    matrix = tuple(math.prod(next(each) for _ in axis) for axis in axes)[-3:]
    how = lengths, tuple(np.argsort(order).tolist()), matrix, weight.casts
    pairs = zip(sizes, extents, strict=True)
    for box in itertools.product(*([min(i, n - e) for i in range(0, n, e)] for n, e in pairs)):
        digits = iter(box)
        at = tuple(functools.reduce(lambda i, d: i * d[0] + next(digits), a, 0) for a in axes)
        whole, starts = leaf, np.array([box[i] for i in order], np.int32)
        if not isinstance(leaf, jax.Array):
            window = tuple(map(slice, starts, starts + lengths))
            whole, starts = np.reshape(leaf, shape)[window], 0 * starts
        yield at, _window(shape if whole is leaf else lengths, how, whole, starts)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _window(shape: Box, how: Any, leaf: jax.Array, starts: jax.Array) -> jax.Array:
    lengths, order, matrix, casts = how
    x = lax.dynamic_slice(leaf.reshape(shape), list(starts), lengths)
    return cast(x.transpose(order).reshape(matrix), casts)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _written(skip: int, whole: list[jax.Array], piece: list[jax.Array], at: jax.Array) -> Any:
    """Writes `piece` into `whole`. `at` is clamped, so a scale shared by all rows lands at 0."""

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


def _in_pieces(weight: Weight, leaf: Any) -> Prepared:
    layout, side, scheme = weight.layout, weight.side, weight.scheme
    *stack, batch, rows, k = layout.storage_shape
    if weight.has_one_outer and weight.outers is None and math.prod(_extents(weight)) < rows * k:
        weight = dataclasses.replace(weight, outers=outers_for(weight, peaks(weight, leaf)))

    def outline(part: jax.Array) -> Prepared:
        one = scheme.prepare(part, side, weight.statics[min(weight.statics)])
        return _whole(layout, jax.tree.map(lambda x: lax.broadcast(x, stack), one))

    dtype, skip = jax.dtypes.canonicalize_dtype(leaf.dtype), int(batch == 1)
    shapes = jax.eval_shape(outline, jax.ShapeDtypeStruct((batch, rows, k), dtype))
    arrays, tree = jax.tree.flatten(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))
    for at, x in _pieces(weight, leaf):
        piece = scheme.prepare(x, side, weight.given(at[:-3], slice(at[-3], at[-3] + len(x))))
        starts = np.array([*at[:-3], *at[-3:][skip:]], np.int32)
        # Waiting keeps the float copies of many pieces from being alive at once.
        arrays = jax.block_until_ready(_written(skip, arrays, jax.tree.leaves(piece), starts))
    return jax.tree.unflatten(tree, arrays)
