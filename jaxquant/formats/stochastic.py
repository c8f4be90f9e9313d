"""Stochastic rounding: to either neighbouring level, so that the mean is the value itself.

Values beyond a grid's range saturate, as they do when rounding to nearest.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats import codec
from jaxquant.formats.elements import Float, Integer, Vectors
from jaxquant.formats.format import Format
from jaxquant.formats.grid import Grid
from jaxquant.formats.rounding import exponent_of, power_of_two, widen


def check(format: Format) -> None:
    """Raises `ValueError` unless each value of the format has two neighbours to choose from."""
    if isinstance(format.element, Vectors) or format.bits > 16:
        raise ValueError(
            f"Stochastic rounding needs scalar codes of at most 16 bits, not {format}."
        )


def _mixed(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer, a bijection in which each input bit reaches every output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _uniform(key: jax.Array, shape: tuple[int, ...], order: Sequence[int]) -> jax.Array:
    """Numbers in (0, 1), each exactly uniform over 2**23 values if the key is random.

    They are hashed from the position, which fuses into the rounding pass. `jax.random.uniform`
    would cost several times as much as that whole pass.
    """
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    position = jnp.zeros(shape, jnp.uint32)
    for axis in order:
        position *= jnp.uint32(shape[axis])
        position += lax.broadcasted_iota(jnp.uint32, shape, axis)
    bits = _mixed(position * np.uint32(0x9E3779B1) + first) + second
    return ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23


def encode(
    x: jax.Array, format: Format, grid: Grid, key: jax.Array, order: Sequence[int] | None = None
) -> jax.Array:
    """As `codec.encode`, but each code is drawn from its value's two neighbours.

    With `order`, the draws are those that `x.transpose(order)` would get.
    """
    check(format)
    y, zero = codec.in_levels(widen(x), format, grid)
    element, u = format.scalar, _uniform(key, x.shape, order or range(x.ndim)).astype(y.dtype)
    if isinstance(element, Integer):
        return element.encode(y + (u - 0.5) * 2.0**-element.point, zero)
    if isinstance(element, Float):
        exponent = jnp.maximum(exponent_of(jnp.abs(y)), element.min_exponent) - element.mantissa
        unit = power_of_two(jnp.maximum(exponent, -126), y.dtype)
        drawn = jnp.copysign(jnp.rint(jnp.abs(y) / unit + (u - 0.5)) * unit, y)
        saturates = format.scale and element.wide  # Its own conversion would overflow.
        return element.encode(jnp.clip(drawn, *element.range) if saturates else drawn)
    pairs = zip(element.levels, element.levels[1:], strict=False)
    above = [(y > low + u * (high - low)).astype(jnp.int32) for low, high in pairs]
    return sum(above[1:], above[0]).astype(element.dtype)
