"""Exact scaling by powers of two, over a wider range than one float can hold.

With `direct`, exponents are found and applied by comparing and multiplying with literal
constants, for targets that cannot build or take apart a float. The values are the same.

    >>> bit_length(jnp.array([0.75, 8.0]), direct=True).tolist()
    [0, 4]
    >>> scale_of(jnp.array(-200), jnp.float32, direct=False).apply(jnp.array(2.0**100)) == 2.0**-100
    Array(True, dtype=bool)
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxquant.formats.rounding import exponent_of, power_of_two


class PowerOfTwo(NamedTuple):
    """The power of two `fine * coarse**3`. A `fine` of NaN marks a row that is not finite."""

    fine: jax.Array
    coarse: jax.Array

    def apply(self, x: jax.Array) -> jax.Array:
        """Scales `x` in steps, none of which overflows or underflows unless the result does."""
        return x * self.fine * self.coarse * self.coarse * self.coarse

    def times(self, other: "PowerOfTwo") -> "PowerOfTwo":
        return PowerOfTwo(self.fine * other.fine, self.coarse * other.coarse)


def flush(x: jax.Array) -> jax.Array:
    """Replaces subnormals by zero, as some devices do unasked."""
    return jnp.where(jnp.abs(x) < jnp.finfo(x.dtype).tiny, jnp.zeros_like(x), x)


def _strides(dtype: DTypeLike) -> list[int]:
    """64, 32, ..., 1 for float32: every normal exponent is a sum of some of them."""
    return [1 << i for i in reversed(range(jnp.finfo(dtype).nexp - 1))]


def bit_length(size: jax.Array, direct: bool) -> jax.Array:
    """The int32 `e` with `2**(e - 1) <= size < 2**e`, for a positive normal `size`."""
    info = jnp.finfo(size.dtype)
    if not direct:
        return exponent_of(size) + 1
    small = size < 1
    size = jnp.where(small, size * 2.0**-info.minexp, size)
    exponent = jnp.where(small, np.int32(1 + info.minexp), np.int32(1))
    for stride in _strides(size.dtype):
        large = size >= 2.0**stride
        size = jnp.where(large, size * 2.0**-stride, size)
        exponent = jnp.where(large, exponent + stride, exponent)
    return exponent


def _by_literals(exponent: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`power_of_two` by multiplying constants. The result and its inverse must be normal."""
    info, number = jnp.finfo(dtype), np.dtype(dtype).type
    result = jnp.where(exponent < 0, number(info.tiny), number(1))
    rest = jnp.where(exponent < 0, exponent - info.minexp, exponent)
    for stride in _strides(dtype):
        result = jnp.where((rest & stride) != 0, result * 2.0**stride, result)
    return result


def scale_of(exponent: jax.Array, dtype: DTypeLike, direct: bool) -> PowerOfTwo:
    """`2**exponent` as a `PowerOfTwo`, for up to 1.4 times the largest exponent of `dtype`."""
    # A third, rounded toward zero, leaves both factors on the same side of 1. XLA would give a
    # true division a kernel of its own, which costs compile time.
    third = (exponent * 21846 + ((exponent >> 31) & 0xFFFF)) >> 16
    rest, number = exponent - 3 * third, np.dtype(dtype).type
    fine = jnp.where(rest < 0, number(0.5), number(2))
    fine = jnp.where(rest == 0, number(1), jnp.where(jnp.abs(rest) == 2, fine * fine, fine))
    coarse = (_by_literals if direct else power_of_two)(third, dtype)
    # The barrier keeps XLA from repeating all those comparisons for each entry of a row.
    return PowerOfTwo(fine, lax.optimization_barrier(coarse) if direct else coarse)
