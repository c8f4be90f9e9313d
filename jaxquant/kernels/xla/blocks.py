"""Products of block-scaled and packed operands.

XLA cannot scale inside a product. So long blocks get one 8-bit product each, and short ones, for
which the passes over the result would cost more than that saves, are scaled first and multiplied
in float32. Against a few rows, packed weights are unpacked one cache-sized tile at a time.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.contraction import Contraction
from jaxquant.formats.blocks import FEW_ROWS, LONG_BLOCK, map_row_tiles, map_rows
from jaxquant.formats.packing import unpack
from jaxquant.kernels.xla.rows import RowProducts, as_float32, few_rows_dot

# 8 MiB of int32 stay in a last-level cache.
_PRODUCTS_PER_TILE = 2**21


class BlockProducts(RowProducts):
    """`block_scaled_dot` and `packed_dot` of the `Backend` protocol."""

    def block_scaled_dot(
        self,
        c: Contraction,
        lhs: jax.Array,
        rhs: jax.Array,
        lhs_scale: jax.Array,
        rhs_scale: jax.Array,
    ) -> jax.Array:
        length = c.k // rhs_scale.shape[2]
        # A CPU has no fp8 product, and a loop over K would gather a sharded operand.
        native = lhs.dtype == jnp.int8 or self.target.platform != "cpu"
        if native and length >= LONG_BLOCK and not self.target.partitioned:
            tiled = self.target.platform == "cpu" and c.is_concrete and not self._has_few_rows(c)
            product = self._tile_by_tile if tiled else self._block_by_block
            return product(c, lhs, rhs, lhs_scale, rhs_scale, length).astype(c.dtype)
        if self.target.platform != "cpu" or not self._has_few_rows(c):
            return _float_dot(_scaled(lhs, lhs_scale), _scaled(rhs, rhs_scale)).astype(c.dtype)
        return few_rows_dot(_scaled(lhs, lhs_scale), rhs, _scaled, rhs_scale).astype(c.dtype)

    def _has_few_rows(self, c: Contraction) -> bool:
        return c.is_concrete and c.lhs_shape[1] <= FEW_ROWS and not self.target.partitioned

    def _tile_by_tile(
        self,
        c: Contraction,
        lhs: jax.Array,
        rhs: jax.Array,
        lhs_scale: jax.Array,
        rhs_scale: jax.Array,
        length: int,
    ) -> jax.Array:
        """All the blocks of some rows in one batched product, summed while still in the cache."""
        batch, n, blocks = rhs_scale.shape
        b = rhs.reshape(batch, n, blocks, length).swapaxes(1, 2)
        b_scale = rhs_scale.swapaxes(1, 2)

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
        return map_rows(rows, (lhs, lhs_scale), height)

    def _block_by_block(
        self,
        c: Contraction,
        lhs: jax.Array,
        rhs: jax.Array,
        lhs_scale: jax.Array,
        rhs_scale: jax.Array,
        length: int,
    ) -> jax.Array:
        one = dataclasses.replace(
            c, lhs_shape=(*c.lhs_shape[:2], length), rhs_shape=(*c.rhs_shape[:2], length)
        )

        def add(total: jax.Array, block: list[jax.Array]) -> tuple[jax.Array, None]:
            a, b, a_scale, b_scale = block
            product = self.dot(one, a, b).astype(jnp.float32)
            return total + product * (a_scale[:, :, None] * b_scale[:, None, :]), None

        operands = [x.reshape(*x.shape[:2], -1, length) for x in (lhs, rhs)]
        blocks = [jnp.moveaxis(x, 2, 0) for x in (*operands, lhs_scale, rhs_scale)]
        return lax.scan(add, jnp.zeros(c.out_shape, jnp.float32), blocks)[0]

    def packed_dot(
        self,
        c: Contraction,
        lhs: jax.Array,
        rhs: jax.Array,
        lhs_scale: jax.Array | None,
        rhs_scale: jax.Array,
    ) -> jax.Array:
        if self._has_few_rows(c):
            x = lhs.astype(jnp.float32)
            return self._by_tiles(c, x if lhs_scale is None else x * lhs_scale, rhs, rhs_scale)
        codes = unpack(rhs, 4, c.k, signed=True)
        if lhs_scale is not None:
            lhs_scale = jnp.broadcast_to(lhs_scale, (*lhs.shape[:2], rhs_scale.shape[2]))
            return self.block_scaled_dot(c, lhs, codes, lhs_scale, rhs_scale)
        # Accelerators multiply bfloat16 fastest, and a model in that type expects its rounding.
        half = lhs.dtype == jnp.bfloat16 and self.target.platform != "cpu"
        x, w = (
            y.astype(lhs.dtype if half else jnp.float32) for y in (lhs, _scaled(codes, rhs_scale))
        )
        return _float_dot(x, w, lax.Precision.DEFAULT).astype(c.dtype)

    def _by_tiles(
        self, c: Contraction, x: jax.Array, packed: jax.Array, scale: jax.Array
    ) -> jax.Array:
        """Low nibbles meet the even columns and high ones the odd, so nothing is interleaved."""
        even, odd = lax.optimization_barrier((x[..., ::2], x[..., 1::2]))
        ones = lax.optimization_barrier(jnp.ones((len(x), 1, c.k // 2), jnp.float32))

        def multiply(packed: jax.Array, scale: jax.Array) -> jax.Array:
            pairs = packed.reshape(*scale.shape, -1).astype(jnp.int32)
            low, high = (((pairs << s) >> 28).astype(jnp.float32) for s in (28, 24))
            if x.shape[1] > 1:
                low, high = (_scaled(half, scale).reshape(packed.shape) for half in (low, high))
                return _float_dot(low, even) + _float_dot(high, odd)
            # One row is multiplied while unpacking. A product with ones is the fastest sum.
            a, b = (half.reshape(len(x), 1, *pairs.shape[2:]) for half in (even, odd))
            terms = low * scale[..., None] * a + high * scale[..., None] * b
            return _float_dot(terms.reshape(packed.shape), ones)

        on_cpu = self.target.platform == "cpu"
        total = map_row_tiles(multiply, (packed, scale), c.k, on_cpu)
        return total.swapaxes(1, 2).astype(c.dtype)


def _scaled(x: jax.Array, scale: jax.Array) -> jax.Array:
    blocks = as_float32(x).reshape(*scale.shape, x.size // scale.size)
    return (blocks * scale[..., None]).reshape(x.shape)


def _float_dot(
    lhs: jax.Array, rhs: jax.Array, precision: lax.Precision = lax.Precision.HIGHEST
) -> jax.Array:
    """(batch, M, K) by (batch, N, K), with no batch axis in the operation if there is one."""
    if lhs.shape[0] == 1:
        dims = (((1,), (1,)), ((), ()))
        return lax.dot_general(lhs[0], rhs[0], dims, precision, jnp.float32)[None]
    return lax.dot_general(lhs, rhs, (((2,), (2,)), ((0,), (0,))), precision, jnp.float32)
