"""Products of block-scaled and packed operands on a CPU.

XLA cannot scale inside a product. So long blocks get one 8-bit product each, and short ones, for
which the passes over the result would cost more than that saves, are scaled first and multiplied
in float32. Against a few rows, the other side is decoded while it is read.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.backends.common.tiles import FEW_ROWS, LONG_BLOCK, map_rows, materialize, matrix_dot
from jaxquant.backends.xla import cpu_gemv
from jaxquant.backends.xla.decoding import phases
from jaxquant.backends.xla.rows import RowProducts, as_float32, few_rows_dot
from jaxquant.contraction import Contraction

# 8 MiB of int32 stay in a last-level cache.
_PRODUCTS_PER_TILE = 2**21
_nibbles = functools.partial(phases, bits=4, signed=True)


class XlaProducts(RowProducts):
    """All of XLA's products: those of its base, and those with blocks."""

    def block_scaled_dot(
        self,
        c: Contraction,
        lhs: jax.Array,
        rhs: jax.Array,
        lhs_scale: jax.Array,
        rhs_scale: jax.Array,
    ) -> jax.Array:
        if self.has_few_rows(c, 1) and c.rhs_shape[1] < c.lhs_shape[1]:
            swapped = dataclasses.replace(c, lhs_shape=c.rhs_shape, rhs_shape=c.lhs_shape)
            return self.block_scaled_dot(swapped, rhs, lhs, rhs_scale, lhs_scale).swapaxes(1, 2)
        length = c.k // rhs_scale.shape[2]
        if lhs.dtype == jnp.int8 and self.sums_by_blocks(c, 0, length):
            sums = cpu_gemv.integer_dot(lhs, rhs, rhs_scale.shape[2])
            return _scale_and_add(sums, lhs_scale, rhs_scale).astype(c.dtype)
        # A CPU has no fp8 product, and a loop over K would gather a sharded operand.
        if lhs.dtype == jnp.int8 and length >= LONG_BLOCK and not self.target.partitioned:
            tiled = c.is_concrete and not self.has_few_rows(c)
            product = self._tile_by_tile if tiled else self._block_by_block
            return product(c, (lhs, rhs), (lhs_scale, rhs_scale)).astype(c.dtype)
        x = self._scaled(lhs, lhs_scale)
        if self.has_few_rows(c):
            return few_rows_dot(x, rhs, rhs_scale).astype(c.dtype)
        w = self._scaled(rhs, rhs_scale)
        return matrix_dot(x, w, jnp.float32, lax.Precision.HIGHEST).astype(c.dtype)

    def has_few_rows(self, c: Contraction, side: int = 0) -> bool:
        return c.is_concrete and c.matrix_shape(side)[1] <= FEW_ROWS and not self.target.partitioned

    def sums_by_blocks(self, c: Contraction, side: int, length: int) -> bool:
        """Whether this side's int8 rows are so few that each block gets an integer sum."""
        return self.has_few_rows(c, side) and cpu_gemv.suits_blocks(c.matrix_shape(side)[1], length)

    def _scaled(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        blocks = as_float32(x).reshape(*scale.shape, x.size // scale.size)
        return (blocks * scale[..., None]).reshape(x.shape)

    def _tile_by_tile(
        self, c: Contraction, codes: Sequence[jax.Array], scales: Sequence[jax.Array]
    ) -> jax.Array:
        """All the blocks of some rows in one batched product, summed while still in the cache."""
        (batch, n, blocks), length = scales[1].shape, c.k // scales[1].shape[2]
        b = codes[1].reshape(batch, n, blocks, length).swapaxes(1, 2)
        b_scale = scales[1].swapaxes(1, 2)

        def rows(a: jax.Array, a_scale: jax.Array) -> jax.Array:
            a = a.reshape(batch, -1, blocks, length).swapaxes(1, 2)
            dims = (((3,), (3,)), ((0, 1), (0, 1)))
            products = self.dot(Contraction(a.shape, b.shape, dims, c.dtype), a, b)
            # Written out, the sum is one vectorized loop; as a reduction it is many times slower.
            terms = (
                products[:, i].astype(jnp.float32) * (a_scale[:, :, i, None] * b_scale[:, i, None])
                for i in range(blocks)
            )
            return functools.reduce(jnp.add, terms)

        height = max(_PRODUCTS_PER_TILE // (batch * blocks * n), 2 * FEW_ROWS)
        return map_rows(rows, (codes[0], scales[0]), height)

    def _block_by_block(
        self, c: Contraction, codes: Sequence[jax.Array], scales: Sequence[jax.Array]
    ) -> jax.Array:
        length = c.k // scales[1].shape[2]
        one = dataclasses.replace(
            c, lhs_shape=(*c.lhs_shape[:2], length), rhs_shape=(*c.rhs_shape[:2], length)
        )

        def add(total: jax.Array, block: list[jax.Array]) -> tuple[jax.Array, None]:
            a, b, a_scale, b_scale = block
            product = self.dot(one, a, b).astype(jnp.float32)
            return total + product * (a_scale[:, :, None] * b_scale[:, None, :]), None

        operands = [x.reshape(*x.shape[:2], -1, length) for x in codes]
        blocks = [jnp.moveaxis(x, 2, 0) for x in (*operands, *scales)]
        return lax.scan(add, jnp.zeros(c.out_shape, jnp.float32), blocks)[0]

    def packed_dot(
        self,
        c: Contraction,
        lhs: jax.Array,
        rhs: jax.Array,
        lhs_scale: jax.Array | None,
        rhs_scale: jax.Array,
    ) -> jax.Array:
        if lhs_scale is not None and self.sums_by_blocks(c, 0, c.k // rhs_scale.shape[2]):
            sums = cpu_gemv.integer_dot(lhs, rhs, rhs_scale.shape[2], _nibbles)
            return _scale_and_add(sums, lhs_scale, rhs_scale).astype(c.dtype)
        if self.has_few_rows(c):
            x = lhs.astype(jnp.float32) * (1 if lhs_scale is None else lhs_scale)
            return cpu_gemv.float_dot(x, rhs, [rhs_scale], _scaled_nibbles).astype(c.dtype)
        codes = self.unpack(rhs, 4, c.k, signed=True)
        if lhs_scale is not None:
            lhs_scale = jnp.broadcast_to(lhs_scale, (*lhs.shape[:2], rhs_scale.shape[2]))
            return self.block_scaled_dot(c, lhs, codes, lhs_scale, rhs_scale)
        x, w = lhs.astype(jnp.float32), self._scaled(codes, rhs_scale)
        return matrix_dot(x, w, jnp.float32, lax.Precision.DEFAULT).astype(c.dtype)


def _scaled_nibbles(packed: jax.Array, scale: jax.Array) -> list[jax.Array]:
    return [half.astype(jnp.float32) * scale for half in _nibbles(packed)]


def _scale_and_add(sums: jax.Array, lhs_scale: jax.Array, rhs_scale: jax.Array) -> jax.Array:
    """From one sum for each block, (batch, M, N, blocks), to the product."""
    terms = sums.astype(jnp.float32) * (lhs_scale[:, :, None] * rhs_scale[:, None])
    return materialize(terms).sum(3)
