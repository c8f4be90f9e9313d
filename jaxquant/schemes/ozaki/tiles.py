"""Cuts a large product into tiles of its result, so that the planes' memory stays bounded.

Rows are never cut, and a row's planes depend on that row alone, so tiling changes no bit of an
emulated entry.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.contraction import Contraction, Shape

# Each tile splits its rows again. With fewer rows than this, that would outweigh the products.
_FEWEST_ROWS = 256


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


def choose_tile(c: Contraction, planes: int, budget: int) -> Shape:
    """A tile of the result whose operands and result fit `budget` at `planes` bytes an entry."""
    tile = list(c.out_shape)
    while True:
        part = _narrowed(c, tile)
        (batch, m, k), n = part.matrix_shape(0), part.matrix_shape(1)[1]
        if planes * batch * (m * k + n * k + m * n) <= budget:
            return tuple(tile)
        if batch > 1:
            axes = list(range(len(c.batch(0))))
        elif max(m, n) >= 2 * _FEWEST_ROWS:
            axes = [_result_axes(c, int(n > m))[a] for a in c.free(int(n > m))]
        else:
            return tuple(tile)
        axis = max(axes, key=lambda a: tile[a])
        tile[axis] = -(-tile[axis] // 2)


def by_tiles(
    product: Callable[[Contraction, Any, Any], jax.Array],
    c: Contraction,
    lhs: Any,
    rhs: Any,
    tile: Shape,
) -> jax.Array:
    """Runs `product` on each tile. Operands are pytrees whose arrays end with the side's axes."""
    if tile == c.out_shape:
        return product(c, lhs, rhs)
    grid = [-(-size // step) for size, step in zip(c.out_shape, tile, strict=True)]
    # The last tile along an axis overlaps its neighbour rather than the edge.
    corners = np.minimum(
        np.indices(grid).reshape(len(grid), math.prod(grid)).T * tile,
        np.subtract(c.out_shape, tile),
    ).astype(np.int32)

    def cut(operand: Any, side: int, corner: jax.Array) -> Any:
        def piece(x: jax.Array) -> jax.Array:
            for axis, along in _result_axes(c, side).items():
                axis += x.ndim - len(c.shape(side))
                x = lax.dynamic_slice_in_dim(x, corner[along], tile[along], axis)
            return x

        return jax.tree.map(piece, operand)

    def fill(result: jax.Array, corner: jax.Array) -> tuple[jax.Array, None]:
        part = product(_narrowed(c, tile), cut(lhs, 0, corner), cut(rhs, 1, corner))
        return lax.dynamic_update_slice(result, part, tuple(corner)), None

    # Inside a shard_map, a loop's carry must start out varying as its operands do.
    zeros = (lax.full_like(jax.tree.leaves(x)[0], 0, c.dtype, c.out_shape) for x in (lhs, rhs))
    return lax.scan(fill, jnp.add(*zeros), corners)[0]
