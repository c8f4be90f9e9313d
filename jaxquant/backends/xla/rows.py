"""Products of operands with one scale per row, in the forms that XLA runs fastest."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxquant.backends.common.products import Products, absmax
from jaxquant.backends.common.tiles import FEW_ROWS, materialize, matrix_dot
from jaxquant.backends.xla import cpu_gemv, gpu
from jaxquant.backends.xla.absmax import absmax_on_cpu
from jaxquant.backends.xla.decoding import decode_through_float16, unpack_on_cpu
from jaxquant.contraction import Contraction
from jaxquant.formats.rounding import widen
from jaxquant.formats.scales import FP8


class RowProducts(Products):
    """XLA's products of operands that have no blocks."""

    def compiled_once(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        # XLA's passes over inlined copies would be most of a deep model's compilation.
        inline = getattr(jax, "Inline", None)  # From jax 0.11.
        if inline is None or not self.target.one_cpu:
            return fn
        return jax.jit(fn, inline=inline.XLA_LATE)

    def absmax(self, c: Contraction, x: jax.Array, side: int) -> jax.Array:
        return (absmax_on_cpu if self.target.one_cpu else absmax)(widen(x), c.contracted(side))

    def dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        total = jnp.int32 if lhs.dtype == jnp.int8 else jnp.float32
        if self.target.platform in ("cuda", "rocm"):
            return gpu.dot(c, lhs, rhs, self.target)
        if not self.target.one_cpu or not c.is_concrete:
            return lax.dot_general(lhs, rhs, c.dimension_numbers, preferred_element_type=total)
        return _cpu_dot(c, lhs, rhs, total).reshape(c.out_shape)

    def stored(self, codes: jax.Array) -> jax.Array:
        return materialize(codes) if self.target.one_cpu else codes

    def unpack(self, packed: jax.Array, bits: int, count: int, signed: bool) -> jax.Array:
        return (unpack_on_cpu if self.target.one_cpu else super().unpack)(
            packed, bits, count, signed
        )


def as_float32(codes: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """Converts int8 or fp8 on a CPU. With `dtype`, `codes` holds the bits of that type."""
    for element, own in FP8.items():
        if own == (dtype or codes.dtype):
            return decode_through_float16(element, lax.bitcast_convert_type(codes, jnp.uint8))
    return lax.bitcast_convert_type(codes, dtype or codes.dtype).astype(jnp.float32)


def few_rows_dot(x: jax.Array, codes: jax.Array, scale: jax.Array | None = None) -> jax.Array:
    """float32 (batch, M, K) by 8-bit (batch, N, K), scaled by blocks, on a CPU."""

    def decode(bits: jax.Array, *scales: jax.Array) -> list[jax.Array]:
        return [math.prod(scales, start=as_float32(bits, codes.dtype))]

    # XLA would widen fp8 in order to slice it.
    bits = codes if codes.dtype == jnp.int8 else lax.bitcast_convert_type(codes, jnp.uint8)
    return cpu_gemv.float_dot(x, bits, [] if scale is None else [scale], decode)


def _pad(matrix: jax.Array, rows: int) -> jax.Array:
    return jnp.pad(matrix, ((0, 0), (0, rows), (0, 0)))


def _cpu_dot(c: Contraction, lhs: jax.Array, rhs: jax.Array, total: DTypeLike) -> jax.Array:
    m, n = (c.matrix_shape(side)[1] for side in (0, 1))
    few, operands = int(n < m), (lhs, rhs)
    x, w = (c.matrix(operands[side], side) for side in (few, 1 - few))
    if lhs.dtype != jnp.int8:
        if min(m, n) > FEW_ROWS:
            return lax.dot_general(as_float32(lhs), as_float32(rhs), c.dimension_numbers)
        result = few_rows_dot(as_float32(x), w)
    elif min(m, n) <= cpu_gemv.MOST_INTEGER_ROWS and max(m, n) > FEW_ROWS and _in_order(c, 1 - few):
        result = cpu_gemv.integer_dot(x, w)[..., 0]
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
