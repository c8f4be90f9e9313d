"""Dequantizes operands for an accelerator's float matmul, leaving per-row scales to the end.

Without that scale, the values are often exact in bfloat16: any 8-bit code, MX, and nvfp4.

    >>> [exact_in_bfloat16(Format.parse(f), 256) for f in ("int8", "mxfp8", "nvfp4", "int4/128")]
    [True, True, True, False]
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxquant.backends.common.int8_form import Rounded, block_length
from jaxquant.backends.common.operands import Side
from jaxquant.backends.common.products import rescaled
from jaxquant.backends.common.routes import MAX_SHIFTED_TERMS
from jaxquant.contraction import Contraction
from jaxquant.formats import Codebook, Float, Format, Integer, blocks, codec, scales
from jaxquant.formats.rounding import Step, exponent_of, invert, power_of_two

_BFLOAT16_BITS = 8
# Values within 2**±_SAFE times levels within 2**±16 are normal in float32, as are sums of 2**20.
_SAFE = 90
# The significant bits that multiplying by a scale of each type adds.
_SCALE_BITS = {"e8m0": 0, "e5m2": 3, "e4m3": 4}
Formats = Sequence[Format | None]


def level_bits(format: Format) -> int:
    """An upper bound on the significant bits of any level, less its zero point."""
    element, offset = format.element, format.offset
    if isinstance(element, Float):
        return element.mantissa + 1
    if isinstance(element, Codebook):
        levels = np.array(element.levels, np.float32)
        return _BFLOAT16_BITS if (levels.astype(jnp.bfloat16) == levels).all() else 24
    assert format.integer is not None
    wide = offset and offset.dtype == "s32"
    return 32 if wide else format.integer.bits + bool(format.integer.shift)


def shared_parameter(format: Format, k: int) -> str | None:
    """Which parameter a whole row shares, and can be applied to the result."""
    if format.scale is None or (format.offset and not format.offset.is_zero_point):
        return None
    if not block_length(dataclasses.replace(format, offset=None), k, "floats"):
        return "scale"
    floats = format.scale.dtype in scales.FLOAT_TYPES
    return "outer" if format.outer and not format.outer[-1] and floats else None


def exact_in_bfloat16(format: Format, k: int) -> bool:
    """Whether bfloat16 holds the values that `decoded` gives for this format exactly."""
    bits, shared = level_bits(format), shared_parameter(format, k)
    if format.scale and shared != "scale":
        biased = format.offset and not format.offset.is_zero_point
        if biased or (format.outer and not shared) or format.scale.dtype not in _SCALE_BITS:
            return False
        bits += _SCALE_BITS[format.scale.dtype]
    return bits <= _BFLOAT16_BITS


def whole_numbers(c: Contraction, formats: Formats) -> bool:
    """Whether both sides are integers with one scale a row, that bfloat16 and int32 sums hold."""

    def small(f: Format | None) -> bool:
        if f is None or not isinstance(f.element, Integer) or f.element.shift or f.element.point:
            return False
        whole_rows = shared_parameter(f, c.k) == "scale" and not block_length(f, c.k, "floats")
        return whole_rows and exact_in_bfloat16(f, c.k)

    return c.is_concrete and c.k <= MAX_SHIFTED_TERMS and all(map(small, formats))


def row_step(x: Rounded) -> tuple[Rounded, Step | None]:
    """Takes out of `x` the scale that each whole row shares, as (..., rows, 1), if there is one."""
    format, grid, shared = x.format, x.grid, shared_parameter(x.format, x.shape[-1])
    if shared is None:
        return x, None
    assert format.scale is not None
    one = jnp.ones((1,) * len(x.shape), jnp.float32)
    if shared == "scale":
        step, plain = codec.steps(format, grid, x.shape), type(format.scale)(format.scale.block)
    else:
        step, plain = codec.block_step(format, one, grid.outer), format.scale
    rest = dataclasses.replace(
        x,
        format=dataclasses.replace(format, scale=plain, outer=None, divided=False),
        grid=dataclasses.replace(grid, scale=one if shared == "scale" else grid.scale, outer=None),
    )
    return rest, Step(*(x.per_block(part, shared, None) for part in step))


class Decoded(NamedTuple):
    """An operand in its own axes, and what each of its rows is still to be multiplied by."""

    values: jax.Array
    step: Step | None = None


def decoded(side: Side, dtype: DTypeLike = jnp.float32) -> Decoded:
    """Dequantizes one side: to `dtype` if it has no scales left to apply, else to float32."""
    if side.x.format is None:
        return Decoded(side.values())
    x, step = row_step(side.rounded())
    format, integer = x.format, x.format.integer
    # XLA fuses a plain conversion into the product, but no arithmetic on bits.
    own, k = side.format, side.c.k
    bare = shared_parameter(own, k) == "scale" and exact_in_bfloat16(own, k)
    if bare and format.element in scales.FP8:
        values = lax.bitcast_convert_type(x.codes, scales.FP8[format.element]).astype(dtype)  # type: ignore[index]
    elif bare and integer and format.element == integer:
        zero = format.offset_block and blocks.expand(x.grid.offset, format.offset_block, x.shape)
        values = integer.decode(x.codes, dtype, zero)  # type: ignore[arg-type]
    else:
        values = codec.decode(x.codes, format, x.grid, side.c.k)
    return side.in_own_axes(Decoded(values, step))


def by_exponent(step: Step) -> Step:
    """The same step, with all of its exponent in `coarse` as far as that stays normal."""
    exponent = exponent_of(jnp.abs(step.fine)) + exponent_of(step.coarse)
    most = jnp.finfo(step.fine.dtype).maxexp - 2
    coarse = power_of_two(jnp.clip(exponent, -most, most), step.fine.dtype)
    return Step(step.fine * (step.coarse * invert(coarse)), coarse)


def confined(c: Contraction, side: int, values: jax.Array) -> Decoded:
    """Factors a power of two out of each row whose unscaled sum could overflow or underflow."""
    if values.dtype in (jnp.float16, jnp.float64):
        return Decoded(values)
    peak = jnp.abs(values).max(c.contracted(side), keepdims=True)
    exponent = exponent_of(peak.astype(jnp.float32))
    power = power_of_two(exponent - jnp.clip(exponent, -_SAFE, _SAFE), jnp.float32)
    return Decoded(values * invert(power).astype(values.dtype), Step(jnp.ones_like(power), power))


def finish(c: Contraction, total: jax.Array, steps: Sequence[Step | None]) -> jax.Array:
    """Applies each side's `Decoded.step` to a result."""
    if not any(steps):
        return total.astype(c.dtype)
    ones = (jnp.ones((1,) * len(c.shape(side)), total.dtype) for side in (0, 1))
    return rescaled(c, total, *(step or Step(x, x) for step, x in zip(steps, ones, strict=True)))


def block_scales(x: Rounded, length: int | None) -> jax.Array:
    """The scale of each block of `length`, for `scales.read`: as it is stored, if it can be."""
    if x.format.scale and not x.format.outer:
        return x.per_block(x.grid.scale, "scale", length)
    fine, coarse = codec.steps(x.format, x.grid, x.shape)
    return x.per_block(fine * coarse, "scale", length)
