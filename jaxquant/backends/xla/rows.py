"""Products of operands with one scale per row, in the forms that XLA runs fastest."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxquant.backends.base import Target
from jaxquant.backends.xla import gpu, streaming
from jaxquant.backends.xla.absmax import absmax, absmax_on_cpu
from jaxquant.backends.xla.decoding import decode_through_float16
from jaxquant.backends.xla.tiles import FEW_ROWS, materialize, matrix_dot
from jaxquant.contraction import Contraction
from jaxquant.formats.rounding import Step, rescale, to_codes, widen
from jaxquant.formats.scales import FP8


@dataclasses.dataclass(frozen=True)
class RowProducts:
    """Products of plain arrays. A device's kernels override those that they can make."""

    target: Target

    def compiled_once(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, with the hint that all sites of one shape may share its compiled code."""
        # XLA's passes over inlined copies would be most of a deep model's compilation.
        inline = getattr(jax, "Inline", None)  # From jax 0.11.
        if inline is None or not self.target.one_cpu:
            return fn
        return jax.jit(fn, inline=inline.XLA_LATE)

    def absmax(self, c: Contraction, x: jax.Array, side: int) -> jax.Array:
        """Each row's largest magnitude, in the axes of `x`, as float32 or wider."""
        return (absmax_on_cpu if self.target.one_cpu else absmax)(widen(x), c.contracted(side))

    def quantize_rows(
        self, c: Contraction, x: jax.Array, side: int, limit: float, dtype: DTypeLike
    ) -> tuple[jax.Array, jax.Array]:
        """Returns `to_codes` of each row, in the axes of `x`, and its `absmax`."""
        x = widen(x)
        amax = self.absmax(c, x, side)
        return to_codes(x, amax, limit, dtype), amax

    def dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """Of int8, the exact int32 product, if `c.fits_int32`. Of fp8, float32."""
        total = jnp.int32 if lhs.dtype == jnp.int8 else jnp.float32
        if self.target.platform in ("cuda", "rocm"):
            return gpu.dot(c, lhs, rhs, self.target)
        if not self.target.one_cpu or not c.is_concrete:
            return lax.dot_general(lhs, rhs, c.dimension_numbers, preferred_element_type=total)
        return _cpu_dot(c, lhs, rhs, total).reshape(c.out_shape)

    def scaled_dot(
        self, c: Contraction, lhs: jax.Array, rhs: jax.Array, lhs_step: Step, rhs_step: Step
    ) -> jax.Array:
        """`rescaled` of the product of two int8 or two fp8 operands, for any K."""
        if lhs.dtype != jnp.int8 or c.fits_int32:
            total = self.dot(c, lhs, rhs)
        else:
            total = self._long_dot(c, lhs, rhs, lhs_step.fine.dtype)
        return rescaled(c, total, lhs_step, rhs_step)

    def _long_dot(
        self, c: Contraction, lhs: jax.Array, rhs: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        """A product too long for int32: summed exactly in two words, then rounded to `dtype`."""
        pieces = self.dot(*c.chunks(lhs, rhs)).reshape(-1, *c.out_shape)
        # Each low word is below 2**16, so 2**15 pieces (K up to 2**31) cannot wrap.
        low = (pieces & 0xFFFF).sum(0, dtype=jnp.int32)
        high = (pieces >> 16).sum(0, dtype=jnp.int32) + (low >> 16)
        return high.astype(dtype) * 65536 + (low & 0xFFFF).astype(dtype)


def rescaled(c: Contraction, total: jax.Array, *steps: Step) -> jax.Array:
    """`rescale` to `c.dtype`. Each side's step has one value per row, in that side's axes."""
    spread = (Step(*(c.spread(part, side) for part in step)) for side, step in enumerate(steps))
    return rescale(total, *spread).astype(c.dtype)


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
    return streaming.float_dot(x, bits, [] if scale is None else [scale], decode)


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
    elif (
        min(m, n) <= streaming.MOST_INTEGER_ROWS and max(m, n) > FEW_ROWS and _in_order(c, 1 - few)
    ):
        result = streaming.integer_dot(x, w)[..., 0]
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
