"""XLA's products of plain arrays, in the forms that it runs fastest.

XLA cannot scale inside a product. So on a CPU long blocks get one 8-bit product each, and short
ones, for which the passes over the result would cost more than that saves, are scaled first and
multiplied in float32. Against a few rows, the other side is decoded while it is read.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxquant.backends.base import Target
from jaxquant.backends.common.products import Products, Scaled, absmax
from jaxquant.backends.common.tiles import FEW_ROWS, LONG_BLOCK, map_rows, materialize, matrix_dot
from jaxquant.backends.traits import units
from jaxquant.backends.xla import few_rows
from jaxquant.backends.xla.decoding import decode_through_float16, phases, unpack_on_cpu
from jaxquant.contraction import Contraction
from jaxquant.formats.rounding import bits_of, magnitude_bits, widen
from jaxquant.formats.scales import FP8

# XLA fuses a reduction with its operand only if it is short, or has several results.
_SHORT = 16
# 8 MiB of int32 stay in a last-level cache.
_PRODUCTS_PER_TILE = 2**21
# cuBLAS takes 8-bit operands on tensor cores only with K innermost in both, and aligned sizes.
_ALIGNMENT = 16
# The preset for fp8 fails to compile unless XLA hands the product to cuBLAS, which it does not
# with a vector. Sizes from this one up are taken to leave each device more than that.
_LARGE_IF_SHARDED = 512


class XlaProducts(Products):
    """The products that every route on XLA is made of."""

    def absmax(self, c: Contraction, x: jax.Array, side: int) -> jax.Array:
        return (_absmax_on_cpu if self.target.one_cpu else absmax)(widen(x), c.contracted(side))

    def dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        total = jnp.int32 if lhs.dtype == jnp.int8 else jnp.float32
        if self.target.platform in ("cuda", "rocm"):
            return _gpu_dot(c, lhs, rhs, self.target)
        if not self.target.one_cpu or not c.is_concrete:
            return lax.dot_general(lhs, rhs, c.dimension_numbers, preferred_element_type=total)
        return _cpu_dot(c, lhs, rhs, total).reshape(c.out_shape)

    def unpack(self, packed: jax.Array, bits: int, count: int, signed: bool) -> jax.Array:
        unpack = unpack_on_cpu if self.target.one_cpu else super().unpack
        return unpack(packed, bits, count, signed)

    def block_scaled_dot(self, c: Contraction, lhs: Scaled, rhs: Scaled) -> jax.Array:
        if self.has_few_rows(c, 1) and c.rhs_shape[1] < c.lhs_shape[1]:
            swapped = dataclasses.replace(c, lhs_shape=c.rhs_shape, rhs_shape=c.lhs_shape)
            return self.block_scaled_dot(swapped, rhs, lhs).swapaxes(1, 2)
        length, integers = c.k // rhs.scale.shape[2], lhs.codes.dtype == jnp.int8
        if integers and self.sums_by_blocks(c, 0, length):
            return _by_block_sums(lhs, rhs)
        # A CPU has no fp8 product, and a loop over K would gather a sharded operand.
        if integers and length >= LONG_BLOCK and not self.target.partitioned:
            tiled = c.is_concrete and not self.has_few_rows(c)
            return (self._tile_by_tile if tiled else self._block_by_block)(c, lhs, rhs)
        if self.has_few_rows(c):
            return _few_rows_dot(_values(lhs), *rhs)
        return matrix_dot(_values(lhs), _values(rhs), jnp.float32, lax.Precision.HIGHEST)

    def has_few_rows(self, c: Contraction, side: int = 0) -> bool:
        return c.is_concrete and c.matrix_shape(side)[1] <= FEW_ROWS and not self.target.partitioned

    def sums_by_blocks(self, c: Contraction, side: int, length: int) -> bool:
        """Whether this side's int8 rows are so few that each block gets an integer sum."""
        return self.has_few_rows(c, side) and few_rows.suits_blocks(c.matrix_shape(side)[1], length)

    def _tile_by_tile(self, c: Contraction, lhs: Scaled, rhs: Scaled) -> jax.Array:
        """All the blocks of some rows in one batched product, summed while still in the cache."""
        (batch, n, blocks), length = rhs.scale.shape, c.k // rhs.scale.shape[2]
        b = rhs.codes.reshape(batch, n, blocks, length).swapaxes(1, 2)
        b_scale = rhs.scale.swapaxes(1, 2)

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
        return map_rows(rows, lhs, height)

    def _block_by_block(self, c: Contraction, lhs: Scaled, rhs: Scaled) -> jax.Array:
        """One block's product at a time, which holds least where the rows cannot be tiled."""
        length = c.k // rhs.scale.shape[2]

        def add(total: jax.Array, block: list[jax.Array]) -> tuple[jax.Array, None]:
            a, b, a_scale, b_scale = block
            one = dataclasses.replace(c, lhs_shape=a.shape, rhs_shape=b.shape)
            product = self.dot(one, a, b).astype(jnp.float32)
            return total + product * (a_scale[:, :, None] * b_scale[:, None, :]), None

        operands = [x.reshape(*x.shape[:2], -1, length) for x in (lhs.codes, rhs.codes)]
        blocks = [jnp.moveaxis(x, 2, 0) for x in (*operands, lhs.scale, rhs.scale)]
        return lax.scan(add, jnp.zeros(c.out_shape, jnp.float32), blocks)[0]

    def packed_dot(self, c: Contraction, lhs: Scaled, rhs: Scaled) -> jax.Array:
        """As `block_scaled_dot`, by signed 4-bit codes that are packed in blocks of even length.

        `lhs` is floats with a scale of None, or int8 with one scale to a row.
        """
        (x, scale), blocks = lhs, rhs.scale.shape[2]
        if scale is not None and self.sums_by_blocks(c, 0, c.k // blocks):
            return _by_block_sums(lhs, rhs)
        if self.has_few_rows(c):
            x = x.astype(jnp.float32) * (1 if scale is None else scale)
            return few_rows.float_dot(x, rhs.codes, [rhs.scale], _scaled_nibbles)
        w = Scaled(self.unpack(rhs.codes, 4, c.k, signed=True), rhs.scale)
        if scale is None:
            return matrix_dot(x.astype(jnp.float32), _values(w), jnp.float32, lax.Precision.DEFAULT)
        scale = jnp.broadcast_to(scale, (*x.shape[:2], blocks))
        return self.block_scaled_dot(c, Scaled(x, scale), w)


def _values(x: Scaled) -> jax.Array:
    blocks = as_float32(x.codes).reshape(*x.scale.shape, x.codes.size // x.scale.size)
    return (blocks * x.scale[..., None]).reshape(x.codes.shape)


def _scaled_nibbles(packed: jax.Array, scale: jax.Array) -> list[jax.Array]:
    return [half.astype(jnp.float32) * scale for half in phases(packed, 4, signed=True)]


def _by_block_sums(x: Scaled, w: Scaled) -> jax.Array:
    """A few int8 rows by int8, or by nibbles in uint8, from one integer sum for each block."""
    decode = functools.partial(phases, bits=4 if w.codes.dtype == jnp.uint8 else 8, signed=True)
    sums = few_rows.integer_dot(x.codes, w.codes, w.scale.shape[2], decode)
    terms = sums.astype(jnp.float32) * (x.scale[:, :, None] * w.scale[:, None])
    return materialize(terms).sum(3)


def as_float32(codes: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """Converts int8 or fp8 on a CPU. With `dtype`, `codes` holds the bits of that type."""
    for element, own in FP8.items():
        if own == (dtype or codes.dtype):
            return decode_through_float16(element, lax.bitcast_convert_type(codes, jnp.uint8))
    return lax.bitcast_convert_type(codes, dtype or codes.dtype).astype(jnp.float32)


def _few_rows_dot(x: jax.Array, codes: jax.Array, *scale: jax.Array) -> jax.Array:
    """float32 (batch, M, K) by 8-bit (batch, N, K), with any scales of its blocks, on a CPU."""

    def decode(bits: jax.Array, *scales: jax.Array) -> list[jax.Array]:
        return [math.prod(scales, start=as_float32(bits, codes.dtype))]

    # XLA would widen fp8 in order to slice it.
    bits = codes if codes.dtype == jnp.int8 else lax.bitcast_convert_type(codes, jnp.uint8)
    return few_rows.float_dot(x, bits, scale, decode)


def _pad(matrix: jax.Array, rows: int) -> jax.Array:
    return jnp.pad(matrix, ((0, 0), (0, rows), (0, 0)))


def _cpu_dot(c: Contraction, lhs: jax.Array, rhs: jax.Array, total: DTypeLike) -> jax.Array:
    m, n = (c.matrix_shape(side)[1] for side in (0, 1))
    few, operands = int(n < m), (lhs, rhs)
    x, w = (c.matrix(operands[side], side) for side in (few, 1 - few))
    if lhs.dtype != jnp.int8:
        if min(m, n) > FEW_ROWS:
            return lax.dot_general(as_float32(lhs), as_float32(rhs), c.dimension_numbers)
        result = _few_rows_dot(as_float32(x), w)
    elif min(m, n) <= few_rows.MOST_INTEGER_ROWS and max(m, n) > FEW_ROWS and _in_order(c, 1 - few):
        result = few_rows.integer_dot(x, w)[..., 0]
    else:
        return _library_dot(c, c.matrix(lhs, 0), c.matrix(rhs, 1), total)
    return result.swapaxes(1, 2) if few else result


def _library_dot(c: Contraction, lhs: jax.Array, rhs: jax.Array, total: DTypeLike) -> jax.Array:
    m, n = lhs.shape[1], rhs.shape[1]
    # A single row would take a scalar loop in place of the vectorized library product.
    lhs, rhs = _pad(lhs, int(m == 1)), _pad(rhs, int(n == 1))
    lhs_in_order, rhs_in_order = (_in_order(c, side) for side in (0, 1))
    # Only the rhs is repacked: so it may lie in any order, and a few rows belong there.
    if rhs_in_order and (not lhs_in_order or m <= FEW_ROWS < n):
        return matrix_dot(rhs, lhs, total)[:, :n, :m].swapaxes(1, 2)
    if not lhs_in_order:
        # Left alone, XLA folds the transposition into the product, which is then 2 to 4 times
        # slower, and for small shapes fails to compile on jax 0.10. Padding keeps it out; a
        # barrier does not, and a layout constraint cannot be exported.
        lhs = _pad(materialize(lhs), 1)
    return matrix_dot(lhs, rhs, total)[:, :m, :n]


def _in_order(c: Contraction, side: int) -> bool:
    """Whether an operand already lies in memory as (batch, rows, K)."""
    axes = [axis for axis in c.order(side) if c.shape(side)[axis] != 1]
    return axes == sorted(axes)


def _gpu_dot(c: Contraction, lhs: jax.Array, rhs: jax.Array, target: Target) -> jax.Array:
    """In the forms that reach a GPU's matrix unit, and sum in 32 bits."""
    if lhs.dtype == jnp.int8:
        return _aligned_dot(c, lhs, rhs, target, jnp.int32, None)
    kind, types = units(target).fp8, {lhs.dtype.name, rhs.dtype.name}
    least = _LARGE_IF_SHARDED if target.partitioned else FEW_ROWS + 1
    sizes = *c.matrix_shape(0)[1:], c.matrix_shape(1)[1]
    large = c.is_concrete and not c.batch(0) and min(sizes) >= least
    if kind == "fnuz" and large and types == {"float8_e4m3fn"}:
        return 4 * _aligned_dot(c, _halved(lhs), _halved(rhs), target, jnp.float32, None)
    if kind == "ocp" and large and types != {"float8_e5m2"}:
        # By default an NVIDIA GPU sums fp8 products with about 14 bits, and long sums stall.
        preset = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32 if target.platform == "cuda" else None
        return _aligned_dot(c, lhs, rhs, target, jnp.float32, preset)
    # bfloat16 holds every fp8 value, and XLA fuses the conversion into the product.
    lhs, rhs = (x.astype(jnp.bfloat16) for x in (lhs, rhs))
    return lax.dot_general(lhs, rhs, c.dimension_numbers, lax.Precision.DEFAULT, jnp.float32)


def _halved(x: jax.Array) -> jax.Array:
    """e4m3 as FNUZ, in which the same bits are half as large, and NaN has the place of -0."""
    bits = lax.bitcast_convert_type(x, jnp.uint8)
    bits = jnp.where(bits & 0x7F == 0x7F, 0x80, jnp.where(bits == 0x80, 0, bits))
    return lax.bitcast_convert_type(bits, jnp.float8_e4m3fnuz)


def _aligned_dot(
    c: Contraction, lhs: jax.Array, rhs: jax.Array, target: Target, total: Any, precision: Any
) -> jax.Array:
    precision = precision or lax.Precision.DEFAULT
    # Against a few rows, padding or turning the other side would cost more than the product.
    few = c.is_concrete and min(c.matrix_shape(side)[1] for side in (0, 1)) <= FEW_ROWS
    if target.partitioned or not c.is_concrete or few:
        return lax.dot_general(lhs, rhs, c.dimension_numbers, precision, total)
    operands = c.matrix(lhs, 0), c.matrix(rhs, 1)
    padded = [jnp.pad(x, [(0, 0), *((0, -n % _ALIGNMENT) for n in x.shape[1:])]) for x in operands]
    # The barrier keeps XLA from folding the transposes back into the product.
    lhs, rhs = lax.optimization_barrier(padded)
    m, n = (x.shape[1] for x in operands)
    return matrix_dot(lhs, rhs, total, precision)[:, :m, :n].reshape(c.out_shape)


def _absmax_on_cpu(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """`absmax` in forms that a CPU runs as one vectorized pass over `x`.

    A float maximum may drop a NaN, within a vectorized loop or between devices. So these compare
    bits, which order as magnitudes do.

    >>> _absmax_on_cpu(jnp.array([[1.0, -3.0], [math.nan, 2.0]]), (1,)).tolist()
    [[3.0], [nan]]
    """
    if not axes or not all(isinstance(size, int) for size in x.shape):
        return absmax(x, axes)
    if math.prod(x.shape[max(axes) + 1 :]) == 1:
        # As signed integers the largest positive value wins, and as unsigned the most negative.
        views = bits_of(x), x.view(f"uint{8 * x.itemsize}")
        zeros = tuple(view.dtype.type(0) for view in views)
        high, low = lax.reduce(views, zeros, lambda a, b: tuple(map(lax.max, a, b)), sorted(axes))
        bits = lax.expand_dims(lax.max(high, magnitude_bits(low.view(x.dtype))), axes)
        return lax.bitcast_convert_type(bits, x.dtype)
    axis = max(axes, key=lambda a: math.gcd(x.shape[a], _SHORT))
    group = math.gcd(x.shape[axis], _SHORT)
    grouped = x.reshape(*x.shape[:axis], x.shape[axis] // group, group, *x.shape[axis + 1 :])
    bits = lax.optimization_barrier(magnitude_bits(grouped).max(axis + 1))
    return lax.bitcast_convert_type(bits.max(tuple(axes), keepdims=True), x.dtype)
