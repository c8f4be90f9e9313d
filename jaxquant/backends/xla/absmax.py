"""The largest magnitude along some axes, in forms that XLA vectorizes on a CPU.

A float maximum may drop a NaN, within a vectorized loop or between devices. So these compare
bits, which order as magnitudes do.

    >>> absmax_on_cpu(jax.numpy.array([[1.0, -3.0], [math.nan, 2.0]]), (1,)).tolist()
    [[3.0], [nan]]
"""

import math
from collections.abc import Sequence

import jax
from jax import lax

from jaxquant.backends.common.products import absmax
from jaxquant.formats.rounding import bits_of, magnitude_bits

# XLA fuses a reduction with its operand only if it is short, or has several results.
_SHORT = 16


def absmax_on_cpu(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """`absmax` in forms that a CPU runs as one vectorized pass over `x`."""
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
