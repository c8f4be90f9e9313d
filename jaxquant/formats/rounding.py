"""Rounding, rescaling and the bits of floats, with the same results on every device.

Compilers turn divisions into multiplications by a reciprocal, fuse multiplications with
additions, and flush subnormals, each in its own way and depending on shapes. Nothing here
depends on any of that: a quotient is only estimated, and exact products then settle it.

    >>> x = jnp.array([1.0, 3.0, -254.0])
    >>> to_codes(x, jnp.abs(x).max(), 127, jnp.int8).tolist()   # 0.5 and 1.5 go to even
    [0, 2, -127]

A stored scale may well be subnormal (1e-37 / 127, or E8M0's smallest), so scales are read and
written through their bits.

    >>> scale = join(Step(jnp.float32(2.0**-70), jnp.float32(2.0**-63)))
    >>> float(np.asarray(scale)) == 2.0**-133, float(split(scale).fine) == 2.0**-70
    (True, True)
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike


class Step(NamedTuple):
    """A scale, `fine * coarse`, held in two factors so that neither underflows.

    `coarse` is a power of two. `fine` is NaN for a row that is not finite.
    """

    fine: jax.Array
    coarse: jax.Array


def widen(x: jax.Array) -> jax.Array:
    """Returns `x` as float32, or unchanged if it is float64."""
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def bits_of(x: jax.Array) -> jax.Array:
    """The bits of float32 or float64 values, as signed integers."""
    return lax.bitcast_convert_type(x, jnp.int64 if x.dtype == jnp.float64 else jnp.int32)


def magnitude_bits(x: jax.Array) -> jax.Array:
    """The bits of `abs(x)`. They order as magnitudes do, with NaN on top."""
    bits = bits_of(x)
    return bits & jnp.iinfo(bits.dtype).max


def exponent_of(x: jax.Array) -> jax.Array:
    """floor(log2 x) for normal `x > 0`. For 0 it is one below the least normal exponent."""
    info = jnp.finfo(x.dtype)
    return ((bits_of(x) >> info.nmant) - (info.maxexp - 1)).astype(jnp.int32)


def power_of_two(exponent: jax.Array, dtype: DTypeLike) -> jax.Array:
    """2**exponent, exactly, within the normal range of `dtype`."""
    info = jnp.finfo(dtype)
    biased = (exponent + (info.maxexp - 1)).astype(f"int{info.bits}")
    return lax.bitcast_convert_type(biased << info.nmant, dtype)


def divide(x: jax.Array, y: jax.Array | float) -> jax.Array:
    """`x / y` as a true division. The divisor depends on `x`, so XLA cannot use a reciprocal."""
    return x / jnp.where(jnp.isnan(x), x, y)


def invert(coarse: jax.Array) -> jax.Array:
    """The exact reciprocal of a power of two."""
    return power_of_two(-exponent_of(coarse), coarse.dtype)


def _upper_half(x: jax.Array) -> jax.Array:
    """Clears the lower half of the significand, so that products with a code are exact."""
    integer, cleared = (jnp.int64, 27) if x.dtype == jnp.float64 else (jnp.int32, 12)
    return lax.bitcast_convert_type(bits_of(x) & integer(-(1 << cleared)), x.dtype)


def _by_size(size: jax.Array, sign: int) -> jax.Array:
    """A power of two that takes `size` toward 1 (`sign` -1), or its inverse (`sign` +1)."""
    # With H half the largest exponent, sizes land within 2**±(H + 1), and so any two of
    # them, or of these factors, multiply without overflow once a step's divisor is applied.
    half = jnp.finfo(size.dtype).maxexp // 2 - 1
    large, one, small = (lax.full_like(size, 2.0 ** (n * half)) for n in (sign, 0, -sign))
    factor = lax.select(size > 2.0 ** (half // 2), large, one)
    return lax.select(size < 2.0 ** -(half // 2), small, factor)


def to_codes(x: jax.Array, amax: jax.Array, limit: float, dtype: DTypeLike) -> jax.Array:
    """Rounds `limit * x / amax` to `dtype`, an integer or small float type, ties to even.

    For an integer type the result is that of exact arithmetic, given that `limit` is one less than
    a power of two up to 2**10. `x` is float32 or float64, and no larger in magnitude than `amax`,
    which broadcasts against it. Where `amax` is 0 the codes are 0. Where it is not finite they mean
    nothing, and `step_of` gives NaN.
    """
    shrink = _by_size(amax, -1)
    size = lax.select(amax == 0, lax.full_like(amax, 1), amax * shrink)
    y = x * shrink
    if not jnp.issubdtype(dtype, jnp.integer):
        return jnp.clip(y * limit / size, -limit, limit).astype(dtype)
    # The code is `below` or the next integer. `excess` is limit * y - tie * size: each product
    # in it is exact, and so is each difference whenever the two are close enough to matter.
    below = jnp.rint(y * (limit / size) - 0.5)
    tie, size_upper = below + 0.5, _upper_half(size)
    excess = (((limit + 1) * y - tie * size_upper) - y) - tie * (size - size_upper)
    # Adding 1.5 * 2**nmant leaves an integer in the low bits, faster than a conversion does.
    magic = np.array(1.5 * 2.0 ** jnp.finfo(y.dtype).nmant, y.dtype)
    code = bits_of(below + magic) - magic.view(f"i{magic.itemsize}").item()
    # The bits of `excess` have its sign. An exact tie is +0, and rounds up only from an odd code.
    return lax.select(bits_of(excess) + (code & 1) > 0, code + 1, code).astype(dtype)


def step_of(amax: jax.Array, limit: float) -> Step:
    """Returns `amax / limit`, correctly rounded when `limit` has at most 11 significant bits."""
    size = amax * _by_size(amax, -1)
    estimate = _upper_half(size * (1 / limit))
    fine = estimate + (size - estimate * limit) * (1 / limit)
    fine = lax.select(lax.is_finite(amax), fine, lax.full_like(fine, np.nan))
    return Step(fine, _by_size(amax, 1))


def split_step(scale: jax.Array) -> Step:
    """Returns a stored, non-negative scale as a `Step`."""
    fine = scale * _by_size(scale, -1)
    return Step(jnp.where(jnp.isfinite(scale), fine, jnp.nan), _by_size(scale, 1))


def _subnormal_unit(dtype: DTypeLike) -> float:
    """The smallest subnormal, over the `coarse` that `split_step` gives to tiny values."""
    info = np.finfo(dtype)  # type: ignore[arg-type]
    return 2.0 ** (info.minexp - info.nmant + info.maxexp // 2 - 1)


def split(scale: jax.Array, signed: bool = False) -> Step:
    """As `split_step`, but a subnormal scale keeps its value. Any sign goes to `fine`."""
    if signed:
        step = split(lax.bitcast_convert_type(magnitude_bits(scale), scale.dtype))
        return Step(jnp.where(bits_of(scale) < 0, -step.fine, step.fine), step.coarse)
    step, bits = split_step(scale), bits_of(scale)
    subnormal = (bits >> jnp.finfo(scale.dtype).nmant) == 0
    tiny = bits.astype(scale.dtype) * _subnormal_unit(scale.dtype)
    return Step(jnp.where(subnormal, tiny, step.fine), step.coarse)


def join(step: Step) -> jax.Array:
    """`fine * coarse`, rounded to a subnormal where need be. The inverse of `split`."""
    dtype = step.fine.dtype
    units = step.fine * (1 / _subnormal_unit(dtype))
    subnormal = (step.coarse < 1) & (units < 2.0 ** jnp.finfo(dtype).nmant)
    bits = bits_of(step.fine * step.coarse)
    bits = jnp.where(subnormal, jnp.rint(units).astype(bits.dtype), bits)
    return lax.bitcast_convert_type(bits, dtype)


def rescale(total: jax.Array, lhs: Step, rhs: Step) -> jax.Array:
    """Multiplies a sum of products of codes by both steps, which broadcast against it.

    The last factor is a power of two, so fusing it with a later addition changes no bit.
    """
    return (total.astype(lhs.fine.dtype) * (lhs.fine * rhs.fine)) * (lhs.coarse * rhs.coarse)
