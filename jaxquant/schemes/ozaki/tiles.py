"""Computes a large Ozaki product one output tile at a time, to bound its temporary memory.

That memory is mostly *planes*: the operands' int8 slices or residues. K is never cut, and a row's
planes depend on that row alone, so tiling changes no bit of an emulated entry.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._util.types import PyTree
from jaxquant.backends import Target
from jaxquant.backends.common.tiles import zeros_like_all
from jaxquant.backends.traits import traits
from jaxquant.contraction import Contraction, Shape

# Each tile splits its rows into planes anew. With fewer rows, that would outweigh the products.
_FEWEST_ROWS = 256
# The most entries wanted in a tile that is recomputed because it failed the guard's error check.
_SMALL_TILE = 512**2


def _result_axes(c: Contraction, side: int) -> dict[int, int]:
    """The axis of the result that each batch or free axis of one side becomes."""
    start = len(c.batch(0)) + (len(c.free(0)) if side else 0)
    free = {axis: start + i for i, axis in enumerate(c.free(side))}
    return {axis: i for i, axis in enumerate(c.batch(side))} | free


def _narrowed(c: Contraction, tile: Shape | list[int]) -> Contraction:
    lhs, rhs = (
        tuple(tile[axes[a]] if a in axes else size for a, size in enumerate(c.shape(side)))
        for side, axes in ((0, _result_axes(c, 0)), (1, _result_axes(c, 1)))
    )
    return dataclasses.replace(c, lhs_shape=lhs, rhs_shape=rhs)


def choose_tile(c: Contraction, target: Target, planes: int, budget: int) -> Shape:
    """A tile shape whose operands and result fit in `budget` bytes, at `planes` bytes an entry."""
    return _halved(c, target, lambda m, n, k: planes * (m * k + n * k + m * n) / budget)


def small_tile(c: Contraction, target: Target) -> Shape:
    """The tile shape for the guard's retry: small, to redo few good entries and fit in memory."""
    entries = traits(target.platform).workspace / (96 if c.dtype.kind == "c" else 32)
    return _halved(c, target, lambda m, n, k: max(m * n / _SMALL_TILE, (m + n) * k / entries))


def _halved(c: Contraction, target: Target, share: Callable[[int, int, int], float]) -> Shape:
    """Halves the result's shape until `batch * share(M, N, K) <= 1`, or too few rows are left."""
    if target.partitioned or not c.is_concrete:
        return c.out_shape
    tile = list(c.out_shape)
    while True:
        part = _narrowed(c, tile)
        (batch, m, k), n = part.matrix_shape(0), part.matrix_shape(1)[1]
        if batch * share(m, n, k) <= 1 or (batch <= 1 and max(m, n) < 2 * _FEWEST_ROWS):
            return tuple(tile)
        longer = [_result_axes(c, int(n > m))[a] for a in c.free(int(n > m))]
        axes = range(len(c.batch(0))) if batch > 1 else longer
        axis = max(axes, key=lambda a: tile[a])
        tile[axis] = -(-tile[axis] // 2)


def by_tiles(
    product: Callable[..., jax.Array],
    c: Contraction,
    lhs: PyTree,
    rhs: PyTree,
    tile: Shape,
    given: Sequence[jax.Array] = (),
    needed: Callable[[jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """Runs `product(c, lhs, rhs, *given)` on each tile of the result, of the shape `tile`.

    `lhs` and `rhs` are pytrees whose arrays end with that side's axes. `given` are arrays of the
    result's shape. If there are several tiles, those of `given[0]` for which `needed` is false are
    copied to the result, not computed.
    """
    if tile == c.out_shape:
        return product(c, lhs, rhs, *given)
    grid = [-(-size // step) for size, step in zip(c.out_shape, tile, strict=True)]
    # The last tile along an axis overlaps its neighbour rather than the edge.
    corners = np.minimum(
        np.indices(grid).reshape(len(grid), math.prod(grid)).T * tile,
        np.subtract(c.out_shape, tile),
    ).astype(np.int32)

    def cut(operand: PyTree, side: int, corner: jax.Array) -> PyTree:
        def piece(x: jax.Array) -> jax.Array:
            for axis, along in _result_axes(c, side).items():
                axis += x.ndim - len(c.shape(side))
                x = lax.dynamic_slice_in_dim(x, corner[along], tile[along], axis)
            return x

        return jax.tree.map(piece, operand)

    def fill(result: jax.Array, corner: jax.Array) -> tuple[jax.Array, None]:
        parts = [lax.dynamic_slice(x, tuple(corner), tile) for x in given]

        def compute() -> jax.Array:
            return product(_narrowed(c, tile), cut(lhs, 0, corner), cut(rhs, 1, corner), *parts)

        part = lax.cond(needed(parts[0]), compute, lambda: parts[0]) if needed else compute()
        return lax.dynamic_update_slice(result, part, tuple(corner)), None

    arrays = [jax.tree.leaves(x)[0] for x in (lhs, rhs, *given)]
    return lax.scan(fill, zeros_like_all(arrays, c.dtype, c.out_shape), jnp.asarray(corners))[0]
