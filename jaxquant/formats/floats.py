"""Floating-point helpers whose results survive a compiler's rewrites bit for bit.

XLA flushes subnormals and turns some divisions into multiplications. A stored scale may well be
subnormal (1e-37 / 127, or E8M0's smallest), so scales are read and written through their bits.

    >>> scale = join(Step(jnp.float32(2.0**-70), jnp.float32(2.0**-63)))
    >>> float(np.asarray(scale)) == 2.0**-133, float(split(scale).fine) == 2.0**-70
    (True, True)
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxquant.formats.rounding import Step, split_step


def bits_of(x: jax.Array) -> jax.Array:
    """The bits of float32 or float64 values, as signed integers."""
    return lax.bitcast_convert_type(x, jnp.int64 if x.dtype == jnp.float64 else jnp.int32)


def magnitude_bits(x: jax.Array) -> jax.Array:
    """The bits of `abs(x)`. They order as magnitudes do, with NaN on top."""
    bits = bits_of(x)
    return bits & jnp.iinfo(bits.dtype).max


def exponent_of(x: jax.Array) -> jax.Array:
    """floor(log2 x) for normal `x > 0`, and one less than the least such for 0."""
    info = jnp.finfo(x.dtype)
    return ((bits_of(x) >> info.nmant) - (info.maxexp - 1)).astype(jnp.int32)


def power_of_two(exponent: jax.Array, dtype: DTypeLike) -> jax.Array:
    """2**exponent, exactly, within the normal range of `dtype`."""
    info = jnp.finfo(dtype)
    biased = (exponent + (info.maxexp - 1)).astype(f"int{info.bits}")
    return lax.bitcast_convert_type(biased << info.nmant, dtype)


def divide(x: jax.Array, y: jax.Array | float) -> jax.Array:
    """`x / y` as a true division: a divisor that depends on `x` cannot be inverted ahead."""
    return x / jnp.where(jnp.isnan(x), x, y)


def invert(coarse: jax.Array) -> jax.Array:
    """The exact reciprocal of a power of two."""
    return power_of_two(-exponent_of(coarse), coarse.dtype)


def _subnormal_unit(dtype: DTypeLike) -> float:
    """The smallest subnormal, over the `coarse` that `split_step` gives to tiny values."""
    info = np.finfo(dtype)  # type: ignore[arg-type]
    return 2.0 ** (info.minexp - info.nmant + info.maxexp // 2 - 1)


def split(scale: jax.Array) -> Step:
    """As `split_step`, but a subnormal scale keeps its value."""
    step, bits = split_step(scale), bits_of(scale)
    subnormal = (bits >> jnp.finfo(scale.dtype).nmant) == 0
    tiny = bits.astype(scale.dtype) * _subnormal_unit(scale.dtype)
    return Step(jnp.where(subnormal, tiny, step.fine), step.coarse)


def split_signed(scale: jax.Array) -> Step:
    """As `split`, for a scale that may be negative. Its sign goes to `fine`."""
    step = split(lax.bitcast_convert_type(magnitude_bits(scale), scale.dtype))
    return Step(jnp.where(bits_of(scale) < 0, -step.fine, step.fine), step.coarse)


def join(step: Step) -> jax.Array:
    """`fine * coarse`, rounded to a subnormal where need be. The inverse of `split`."""
    dtype = step.fine.dtype
    units = step.fine * (1 / _subnormal_unit(dtype))
    subnormal = (step.coarse < 1) & (units < 2.0 ** jnp.finfo(dtype).nmant)
    bits = bits_of(step.fine * step.coarse)
    bits = jnp.where(subnormal, jnp.rint(units).astype(bits.dtype), bits)
    return lax.bitcast_convert_type(bits, dtype)
