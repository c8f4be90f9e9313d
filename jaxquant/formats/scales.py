"""Choosing a scale for a range, and keeping it in its storage type.

>>> low, high = jnp.float32(0), jnp.float32(500)
>>> [float(read(choose(Format.parse(f), low, high))) for f in ("mxfp8", "mxfp8:rceil")]
[1.0, 2.0]
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxquant.formats import rounding
from jaxquant.formats.elements import Float, Integer, container
from jaxquant.formats.format import Format, Scale, whole_range
from jaxquant.formats.rounding import Step, bits_of, divide, exponent_of, invert, join, split

FLOAT_TYPES = {
    "f32": jnp.float32,
    "f16": jnp.float16,
    "bf16": jnp.bfloat16,
    "e4m3": jnp.float8_e4m3fn,
    "e5m2": jnp.float8_e5m2,
    "e8m0": jnp.float8_e8m0fnu,
}
FP8 = {Float(4, 3): jnp.float8_e4m3fn, Float(5, 2): jnp.float8_e5m2}


def scale_type_of(dtype: DTypeLike) -> str:
    return next((name for name, known in FLOAT_TYPES.items() if np.dtype(known) == dtype), "f32")


def plain_limit(format: Format) -> float | None:
    """The largest code of a format that `rounding.to_codes` serves: intN or fp8, any block."""
    scale, element = format.scale, format.element
    if scale is None or scale != Scale(scale.block) or len(format.blocks) > 1:
        return None
    small = isinstance(element, Integer) and element.narrow and element.bits <= 8
    if element in FP8 or (small and element == Integer(element.bits, narrow=True)):
        return element.range[1]
    return None


def largest(scale: Scale) -> float:
    """The largest value of a scale's type."""
    whole = whole_range(scale.dtype)
    return float(whole[1] if whole else jnp.finfo(FLOAT_TYPES[scale.dtype]).max)


def is_lopsided(format: Format) -> bool:
    """Whether a scale's sign depends on the data: signed, with uneven levels and no offset."""
    bottom, top = format.element.range
    return bool(format.scale and format.scale.signed and not format.offset and bottom != -top)


def far_level(format: Format) -> float:
    """The level that is furthest from zero, with its sign. The positive one wins a tie."""
    return max(reversed(format.element.range), key=abs)


def is_narrow(format: Format, dtype: DTypeLike) -> bool:
    """Whether values of `dtype` can need a scale beyond the range of the format's scale type.

    A format with a `minimum` is a vendor's, and defines its own clamping.
    """
    scale = format.scale
    if scale is None or scale.minimum or scale.dtype == "f32":
        return False
    if scale.dtype in ("bf16", "e8m0"):
        return dtype == jnp.float64
    return format.superblocks or not format.outer


def read(stored: jax.Array) -> jax.Array:
    """Stored scales as float32, or float64 if they are. Read subnormal ones with `split`."""
    if stored.dtype == jnp.bfloat16:
        bits = lax.bitcast_convert_type(stored, jnp.uint16).astype(jnp.int32) << 16
    elif stored.dtype == jnp.float8_e8m0fnu:
        byte = lax.bitcast_convert_type(stored, jnp.uint8).astype(jnp.int32)
        bits = (byte << 23) | (((byte == 0) | (byte == 255)).astype(jnp.int32) << 22)
    else:
        return rounding.widen(stored)
    return lax.bitcast_convert_type(bits, jnp.float32)


def _e8m0(exponent: jax.Array, finite: jax.Array) -> jax.Array:
    byte = jnp.where(finite, jnp.clip(exponent, -127, 127) + 127, 255).astype(jnp.uint8)
    return lax.bitcast_convert_type(byte, jnp.float8_e8m0fnu)


def _exponent_above(x: jax.Array) -> jax.Array:
    """ceil(log2 x), from the bits of `x`."""
    fraction = bits_of(x) & ((1 << jnp.finfo(x.dtype).nmant) - 1)
    return exponent_of(x) + (fraction != 0).astype(jnp.int32)


def store(value: jax.Array, scale: Scale) -> jax.Array:
    """Rounds float32 or float64 scales to their storage type, saturating. E8M0 rounds down."""
    if scale.dtype == "f32":
        return value
    if scale.dtype == "e8m0":
        return _e8m0(exponent_of(jnp.abs(value)), jnp.isfinite(value))
    value = jnp.where(jnp.isfinite(value), jnp.minimum(value, largest(scale)), jnp.nan)
    value = jnp.maximum(value, -largest(scale)) if scale.signed else value
    if bits := scale.multiplier_bits:
        return jnp.rint(jnp.where(value > 1, value, 1)).astype(container(bits + 1))
    dtype = FLOAT_TYPES[scale.dtype]
    info = jnp.finfo(dtype)
    return lax.bitcast_convert_type(Float(info.nexp, info.nmant).encode(value), dtype)


def ideal(format: Format, low: jax.Array, high: jax.Array, headroom: float = 1) -> Step:
    """The smallest scale at which nothing from `low` to `high` clips, divided by `headroom`.

    For a signed scale it is the magnitude that takes the largest value to the `far_level`.
    """
    size = jnp.maximum(jnp.abs(low), jnp.abs(high))
    if limit := plain_limit(format):
        return rounding.step_of(size, limit)
    coarse = split(size).coarse
    low, high = low * invert(coarse), high * invert(coarse)
    bottom, top = (bound * headroom for bound in format.element.range)
    if format.offset:
        fine = divide(high - low, top - bottom)
    elif is_lopsided(format):
        fine = divide(size * invert(coarse), max(-bottom, top))
    else:
        fine = jnp.zeros_like(size)
        for value, bound, useful in ((high, top, top > 0), (low, bottom, bottom < 0)):
            fine = jnp.maximum(fine, jnp.abs(divide(value, bound))) if useful else fine
    return Step(jnp.where(jnp.isfinite(size), fine, jnp.nan), coarse)


def _power(format: Format, rule: str, size: jax.Array) -> jax.Array:
    """The exponent that an MX rule gives to a block whose largest magnitude is `size`."""
    element = format.element
    limit = max(abs(bound) for bound in element.range)
    limit = element.range[1] if element.range[1] > 0 else limit
    if rule == "rceil":
        return _exponent_above(size * np.asarray(1 / limit, size.dtype))
    if rule == "even":
        kept = element.mantissa if isinstance(element, Float) else max(element.bits - 2, 0)
        half = 1 << max(jnp.finfo(size.dtype).nmant - kept - 1, 0)
        size = lax.bitcast_convert_type(bits_of(size) + half, size.dtype)
    exponent = _exponent_above(size) if rule == "ceil" else exponent_of(size)
    return jnp.where(size == 0, -127, exponent - (math.frexp(limit)[1] - 1))


def choose(
    format: Format, low: jax.Array, high: jax.Array, outer: jax.Array | None = None
) -> jax.Array:
    """The stored scale of blocks that range from `low` to `high`.

    It is NaN if either is not finite, or if its type cannot hold it.
    """
    scale = format.scale
    assert scale is not None
    if scale.dtype == "e8m0":
        size = jnp.maximum(jnp.abs(low), jnp.abs(high))
        if format.offset:
            # An offset places the range exactly, so the scale must not round down.
            exponent = _exponent_above(join(ideal(format, low, high)))
        else:
            exponent = _power(format, scale.rule, size)
        if scale.minimum:
            exponent = jnp.maximum(exponent, math.ceil(math.log2(scale.minimum)))
        fits = exponent <= 127 if is_narrow(format, size.dtype) else True
        return _e8m0(exponent, jnp.isfinite(size) & fits)
    step = ideal(format, low, high)
    if outer is None:
        value = join(step)
    else:
        above = split(outer.astype(low.dtype))
        value = divide(step.fine, jnp.where(above.fine == 0, 1, above.fine))
        value *= step.coarse * invert(above.coarse)
    value = jnp.maximum(value, scale.minimum) if scale.minimum else value
    if outer is None and is_narrow(format, value.dtype):
        value = jnp.where(value > largest(scale), jnp.nan, value)
    if is_lopsided(format):
        value = jnp.where((high > -low) == (far_level(format) < 0), -value, value)
    return store(value, scale)
