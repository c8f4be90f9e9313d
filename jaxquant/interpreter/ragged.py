"""A `ragged_dot_general` as one `dot_general`, in which each group keeps its own scales."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.contraction import Contraction
from jaxquant.interpreter.handlers import Multiply, Product
from jaxquant.jaxprs.compat import Equation
from jaxquant.tracking.access import Value


def ragged_dot(eqn: Equation, operands: Sequence[Value], multiply: Multiply) -> jax.Array:
    """Computes a `ragged_dot_general` equation with one call of `multiply`."""
    lhs, rhs, sizes = operands[0], operands[1], operands[2].array.astype(jnp.int32)
    numbers, result = eqn.params["ragged_dot_dimension_numbers"], eqn.outvars[0].aval
    dims: Any = tuple(tuple(map(tuple, pair)) for pair in numbers.dot_dimension_numbers)
    ragged, group = numbers.lhs_ragged_dimensions[0], tuple(numbers.rhs_group_dimensions)
    c = Contraction(lhs.array.shape, rhs.array.shape, dims, result.dtype)

    def dot(lhs: Value, rhs: Value, dims: Any) -> jax.Array:
        return multiply(Product.within(eqn, lhs, rhs, dims))

    if ragged in c.batch(0):
        return dot(lhs, rhs, dims)
    # Group sizes may vary along the batch axes, and the axes of the same kind before `ragged`.
    kind = c.contracted(0) if ragged in c.contracted(0) else c.free(0)
    axes = c.batch(0) + kind
    ends = jnp.cumsum(sizes, axis=-1, dtype=jnp.int32)[..., None, :]
    position = jnp.arange(c.lhs_shape[ragged], dtype=jnp.int32)
    owner = (position[:, None] >= ends).sum(-1, dtype=jnp.int32)
    owner = owner.reshape(owner.shape + (1,) * (len(axes) - 1 - axes.index(ragged)))
    owner = jnp.broadcast_to(owner, [c.lhs_shape[axis] for axis in axes])
    owner = owner.reshape(c.matrix_shape(0)[0], -1)
    groups, rows = sizes.shape[-1], c.matrix(lhs.array, 0)
    if not group:
        member = (owner == jnp.arange(groups, dtype=jnp.int32)[:, None, None])[:, :, None, :]
        lhs, rhs = (Value(jnp.where(member, x, 0)) for x in (rows, c.matrix(rhs.array, 1)))
        return dot(lhs, rhs, (((3,), (3,)), ((0, 1), (0, 1)))).reshape(result.shape)
    free = tuple(axis for axis in c.free(1) if axis not in group)
    n = math.prod(c.rhs_shape[axis] for axis in free)
    experts = rhs.transpose(c.batch(1) + group + free + c.contracted(1))
    experts = experts.reshape((len(rows) * groups, n, c.k))
    # Rows past the last group belong to none, and give zeros.
    first = groups * jnp.arange(len(rows), dtype=jnp.int32)[:, None]
    owner = jnp.where(owner < groups, owner + first, len(rows) * groups).reshape(-1)
    return _by_tiles(rows.reshape(-1, c.k), experts, owner, dot).reshape(result.shape)


def _by_tiles(rows: jax.Array, experts: Value, owner: jax.Array, dot: Any) -> jax.Array:
    """Multiplies each row by the expert that owns it.

    Rows are dealt into tiles of one owner each. With tiles of ceil(M / G) rows, 2G tiles always
    suffice, so the work is about twice the least possible, whatever the group sizes.
    """
    m, count = len(rows), len(experts.array)
    height, tiles = -(-m // count), min(2 * count, m)
    members = jnp.zeros(count + 1, jnp.int32).at[owner].add(1)
    order = jnp.argsort(owner, stable=True)
    position = jnp.zeros(m, jnp.int32).at[order].set(np.arange(m, dtype=np.int32))
    rank = position - (jnp.cumsum(members) - members)[owner]
    needed = -(-members // height)
    tile_ends = jnp.cumsum(needed)
    slot = jnp.where(owner < count, (tile_ends - needed)[owner] * height + rank, tiles * height)
    tile_owner = jnp.minimum((jnp.arange(tiles)[:, None] >= tile_ends).sum(-1), count - 1)
    dealt = jnp.zeros_like(rows, shape=(tiles * height, rows.shape[1]))
    dealt = dealt.at[slot].set(rows, mode="drop").reshape(tiles, height, -1)

    access = experts.access
    if access is None:
        weights = Value(experts.array[tile_owner])
        products = dot(Value(dealt), weights, (((2,), (2,)), ((0,), (0,))))
    else:  # Taking one expert at a time keeps the access path, and so a prepared weight.

        def one(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
            weight = Value(experts.array[tile[1]], access.pick(0, tile[1]))
            return dot(Value(tile[0]), weight, (((1,), (1,)), ((), ())))

        products = lax.map(one, (dealt, tile_owner))
    return products.reshape(tiles * height, -1).at[slot].get(mode="fill", fill_value=0)
