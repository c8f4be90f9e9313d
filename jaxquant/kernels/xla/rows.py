"""Products of operands with one scale per row, in the forms that XLA runs fastest."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxquant.arithmetic.rounding import Step, rescale, to_codes, widen
from jaxquant.contraction import MAX_EXACT_TERMS, Contraction, Target
from jaxquant.formats.blocks import FEW_ROWS, map_row_tiles

# cuBLAS takes 8-bit operands on tensor cores only with K innermost in both, and aligned sizes.
_CUBLAS_ALIGNMENT = 16


@dataclasses.dataclass(frozen=True)
class RowProducts:
    """`compiled_once`, `quantize_rows`, `dot` and `scaled_dot` of the `Backend` protocol."""

    target: Target

    def compiled_once(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        # XLA's passes over inlined copies would be most of a deep model's compilation.
        inline = getattr(jax, "Inline", None)  # From jax 0.11.
        if inline is None or self.target.platform != "cpu" or self.target.partitioned:
            return fn
        return jax.jit(fn, inline=inline.XLA_LATE)

    def quantize_rows(
        self, c: Contraction, x: jax.Array, side: int, limit: float, dtype: DTypeLike
    ) -> tuple[jax.Array, jax.Array]:
        x = widen(x)
        axes = c.contracted(side)
        # A float maximum may drop a NaN, within a vectorized loop or between devices.
        if self.target.platform == "cpu" and x.ndim - 1 in axes:
            # Only floats are reduced quickly along the innermost axis.
            amax = jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)).max(axes, keepdims=True)
        else:  # Magnitudes order as their bits do, with NaN on top.
            integer = jnp.int64 if x.dtype == jnp.float64 else jnp.int32
            bits = lax.bitcast_convert_type(x, integer) & jnp.iinfo(integer).max
            amax = lax.bitcast_convert_type(bits.max(axes, keepdims=True), x.dtype)
        return to_codes(x, amax, limit, dtype), amax

    def dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        total = jnp.int32 if lhs.dtype == jnp.int8 else jnp.float32
        if self.target.partitioned or self.target.platform == "tpu" or not c.is_concrete:
            return lax.dot_general(lhs, rhs, c.dimension_numbers, preferred_element_type=total)
        product = _cpu_dot if self.target.platform == "cpu" else _gpu_dot
        return product(c, lhs, rhs, total).reshape(c.out_shape)

    def scaled_dot(
        self, c: Contraction, lhs: jax.Array, rhs: jax.Array, lhs_step: Step, rhs_step: Step
    ) -> jax.Array:
        if lhs.dtype != jnp.int8 or c.k <= MAX_EXACT_TERMS:
            total = self.dot(c, lhs, rhs)
        else:
            total = self._long_dot(c, lhs, rhs, lhs_step.fine.dtype)
        steps = [
            Step(*(c.spread(factor, side) for factor in step))
            for side, step in enumerate((lhs_step, rhs_step))
        ]
        return rescale(total, *steps).astype(c.dtype)

    def _long_dot(
        self, c: Contraction, lhs: jax.Array, rhs: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        """A product too long for int32: summed exactly in two words, then rounded to `dtype`."""
        pieces = self.dot(*c.chunks(lhs, rhs)).reshape(-1, *c.out_shape)
        # Each low word is below 2**16, so 2**15 pieces (K up to 2**31) cannot wrap.
        low = (pieces & 0xFFFF).sum(0, dtype=jnp.int32)
        high = (pieces >> 16).sum(0, dtype=jnp.int32) + (low >> 16)
        return high.astype(dtype) * 65536 + (low & 0xFFFF).astype(dtype)


def as_float32(codes: jax.Array) -> jax.Array:
    """Converts int8 or fp8 codes. fp8 goes by way of float16, which CPUs convert in hardware."""
    if codes.dtype not in (jnp.float8_e4m3fn, jnp.float8_e5m2):
        return codes.astype(jnp.float32)
    bits = lax.bitcast_convert_type(codes, jnp.int8).astype(jnp.int16)
    if codes.dtype == jnp.float8_e5m2:
        return lax.bitcast_convert_type(bits << 8, jnp.float16).astype(jnp.float32)
    # Shifting by 7 aligns the significands. It leaves a copy of the sign in the exponent's top
    # bit, which is cleared, and the biases differ by 8.
    half = lax.bitcast_convert_type((bits << 7) & ~0x4000, jnp.float16)
    return jnp.where(bits & 0x7F == 0x7F, jnp.nan, half.astype(jnp.float32) * 256)


def _pad(matrix: jax.Array, rows: int, columns: int = 0) -> jax.Array:
    return jnp.pad(matrix, ((0, 0), (0, rows), (0, columns)))


def _matrix_dot(lhs: jax.Array, rhs: jax.Array, total: DTypeLike) -> jax.Array:
    """(batch, M, K) by (batch, N, K), with no batch axis in the operation if there is one."""
    if lhs.shape[0] == 1:
        dims = (((1,), (1,)), ((), ()))
        return lax.dot_general(lhs[0], rhs[0], dims, preferred_element_type=total)[None]
    return lax.dot_general(lhs, rhs, (((2,), (2,)), ((0,), (0,))), preferred_element_type=total)


def few_rows_dot(
    x: jax.Array, codes: jax.Array, decode: Callable[..., jax.Array], *parameters: jax.Array
) -> jax.Array:
    """float32 (batch, M, K) by 8-bit (batch, N, K), decoded one cache-sized tile at a time."""
    m = x.shape[1]
    x = _pad(x, int(m == 1))  # With one row, XLA would fuse the decoding into a scalar loop.

    def tile(bits: jax.Array, *own: jax.Array) -> jax.Array:
        return _matrix_dot(decode(lax.bitcast_convert_type(bits, codes.dtype), *own), x, x.dtype)

    # XLA would widen fp8 in order to slice it.
    arrays = (lax.bitcast_convert_type(codes, jnp.int8), *parameters)
    return map_row_tiles(tile, arrays, x.shape[2])[..., :m].swapaxes(1, 2)


def _cpu_dot(c: Contraction, lhs: jax.Array, rhs: jax.Array, total: DTypeLike) -> jax.Array:
    if lhs.dtype != jnp.int8:
        if c.matrix_shape(0)[1] > FEW_ROWS:
            return lax.dot_general(as_float32(lhs), as_float32(rhs), c.dimension_numbers)
        return few_rows_dot(as_float32(c.matrix(lhs, 0)), c.matrix(rhs, 1), as_float32)
    lhs, rhs = c.matrix(lhs, 0), c.matrix(rhs, 1)
    m, n = lhs.shape[1], rhs.shape[1]
    # A single row would take a scalar loop in place of the vectorized library product.
    lhs, rhs = _pad(lhs, int(m == 1)), _pad(rhs, int(n == 1))
    lhs_in_order, rhs_in_order = (_in_order(c, side) for side in (0, 1))
    # A few rows multiply faster as the rhs: only the rhs is repacked.
    if m <= FEW_ROWS and m < n and rhs_in_order:
        return _matrix_dot(rhs, lhs, total)[:, :n, :m].swapaxes(1, 2)
    if not lhs_in_order:
        # Left alone, XLA folds the transposition into the product, which is then 2 to 4 times
        # slower, and for small shapes fails to compile on jax 0.10. Padding keeps it out; a
        # barrier does not, and a layout constraint cannot be exported.
        lhs = _pad(lhs, 1)
    return _matrix_dot(lhs, rhs, total)[:, :m, :n]


def _in_order(c: Contraction, side: int) -> bool:
    """Whether an operand already lies in memory as (batch, rows, K)."""
    axes = [axis for axis in c.order(side) if c.shape(side)[axis] != 1]
    return axes == sorted(axes)


def _gpu_dot(c: Contraction, lhs: jax.Array, rhs: jax.Array, total: DTypeLike) -> jax.Array:
    lhs, rhs = c.matrix(lhs, 0), c.matrix(rhs, 1)
    m, n = lhs.shape[1], rhs.shape[1]
    lhs, rhs = (
        _pad(x, -x.shape[1] % _CUBLAS_ALIGNMENT, -c.k % _CUBLAS_ALIGNMENT) for x in (lhs, rhs)
    )
    # The barrier keeps XLA from folding the transposes back into the product. At the default
    # precision, a GPU would sum fp8 products with about 14 bits, and long sums would stall.
    lhs, rhs = lax.optimization_barrier((lhs, rhs))
    with jax.default_matmul_precision("default" if lhs.dtype == jnp.int8 else "highest"):
        return _matrix_dot(lhs, rhs, total)[:, :m, :n]
