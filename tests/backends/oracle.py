"""What a product must be, by wider floats in NumPy or by fractions, and how near.

Codes come from the quantizer, which the format tests hold to oracles of their own. They are
decoded here, so that nothing is rounded or flushed on the way. Rarely, a K-quant's search breaks
a tie one way here and the other way in a product, which then fails though both fits are right.
"""

import functools
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats import Codebook, Float, Vectors, codec, ranges, vectors

_fit_and_encode = jax.jit(codec.fit_and_encode, static_argnums=1)
_look_up = jax.jit(vectors.look_up, static_argnums=(2, 3))


class Operand(NamedTuple):
    """Values of shape (batch, rows, K), the size of each as it is summed, and its scale."""

    values: np.ndarray
    sizes: np.ndarray
    steps: np.ndarray | float = np.inf


def _wider(x, like):
    """`x` with twice the exponents of `like`, and at least 11 more bits."""
    real = np.longdouble if jnp.finfo(like.dtype).bits == 64 else np.float64
    x = np.asarray(x)
    return x.astype(np.result_type(real, 1j) if x.dtype.kind == "c" else real)


def _levels(element, codes):
    if isinstance(element, Codebook):
        return np.array(element.levels)[codes]
    codes = codes.astype(np.int64)
    if not isinstance(element, Float):
        return (codes + element.shift) / 2**element.point
    negative, size = np.divmod(codes, 2 ** (element.bits - 1))
    field, fraction = np.divmod(size, 2**element.mantissa)
    significand = fraction / 2**element.mantissa + (field > 0)
    level = np.ldexp(significand, np.maximum(field - 1, 0) + element.min_exponent)
    return np.where(level > element.range[1], np.nan, (1 - 2 * negative) * level)


def rounded(x, format, prepared=False):
    """`x` as it stands in `format`, or as it is."""
    if format is None:
        return Operand(_wider(x, x), np.abs(_wider(x, x)))
    if not prepared and ranges.underflows(x, format):
        power = float(ranges.lift(x, format))
        lifted = rounded((_wider(x, x) * power).astype(x.dtype), format, prepared=True)
        return Operand(*(part / power for part in lifted))
    (codes, grid), element = jax.device_get(_fit_and_encode(x, format)), format.element
    if isinstance(element, Vectors):
        codes = np.asarray(_look_up(codes, grid.codebook, element, x.shape[2]))
        element = element.entry

    def each(name, default):
        if name not in format.blocks:
            return default
        rows, terms = (
            np.arange(n) // (size or n)
            for n, size in zip(x.shape[1:], format.blocks[name], strict=True)
        )
        return _wider(getattr(grid, name), x)[:, rows][:, :, terms]

    scale, outer, offset = each("scale", 1), each("outer", 1), each("offset", 0)
    if format.shares_byte:
        offset, scale = np.divmod(scale, 16)
    step = scale / outer if format.divided else scale * outer
    if format.offset:
        offset = offset * (-step if format.offset.is_zero_point else -each("outer_offset", -1))
    values = _wider(_levels(element, codes), x) * step + offset
    if ranges.underflows(x, format):
        values *= np.nan
    # A backend may multiply by the codes, less their middle, and add the offsets' terms apart.
    folds = format.offset or (format.integer and (element.shift or element.bits > 8))
    reach = np.abs(step) * 2**element.bits + np.abs(offset) if folds else 0
    return Operand(values, np.abs(values) + reach, np.abs(step))


def _outer(x, w):
    """Long doubles that are not finite are very slow, so their rows are set apart."""
    good = [np.isfinite(a).all(2, keepdims=True) for a in (x, w)]
    total = np.where(good[0], x, 0) @ np.where(good[1], w, 0).swapaxes(1, 2)
    return np.where(good[0] & good[1].swapaxes(1, 2), total, np.nan)


def product(x, w, dtype, unit, accelerator=False, scaled=True):
    """The product of two `Operand`s, its bound, and where it may overflow.

    Args:
        x: The rows.
        w: The weight.
        dtype: The result's type.
        unit: The relative error of one rounding of a sum.
        accelerator: Whether it multiplies a bfloat16 model's operands in that type, and may flush
            a block's subnormal scale.
        scaled: Whether the operands are levels under scales.
    """
    k, size, exact = x.values.shape[2], _outer(x.sizes, w.sizes), _outer(x.values, w.values)
    info = jnp.finfo(dtype)
    wide = jnp.finfo(jnp.float64 if unit < 2.0**-30 else jnp.float32)
    tiny = float(wide.tiny)
    if scaled:
        # The format tests' bound, and then the rounding to the result's type.
        slack = (accelerator and info.dtype == jnp.bfloat16) * (2.0**-7 + 2.0**-16)
        bound = ((np.sqrt(k) + 8) * unit + slack) * size
        bound += (np.abs(exact) + bound) * float(info.eps) / 2
        # Scales multiply before levels do. Their product can underflow while a term is larger by
        # two levels, each under 2**16. Rows are first scaled towards 1, so that it is at worst
        # half of the exponents' range under the product of the two rows' largest entries or
        # scales. A scale is the larger only if other rows share it.
        largest = (np.maximum(a.sizes, np.nan_to_num(a.steps, posinf=0)) for a in (x, w))
        peaks = _outer(*(a.max(2, keepdims=True) for a in largest))
        bound += k * (tiny * 2**32 + np.sqrt(tiny) * peaks)
    else:
        bound = max(4, np.sqrt(k)) * unit * size + 4 * k * tiny
    # A subnormal result or value may be flushed, except in float16.
    bound += float(info.smallest_subnormal if info.bits == 16 and info.nexp == 5 else info.tiny)
    flushed = [
        np.where((np.abs(a.values) < 2 * tiny) | accelerator & (a.steps < tiny), a.sizes, 0)
        for a in (x, w)
    ]
    bound += _outer(flushed[0], w.sizes) + _outer(x.sizes, flushed[1])
    return exact, bound, size + bound >= min(float(info.max), float(wide.max)) / 2


def errors(result, exact, bound, overflows):
    """Each entry's error over its bound. One of an operand that is not finite must not be."""
    result = _wider(result, result)
    ratio = np.where(np.isfinite(result), np.abs(result - exact) / bound, np.inf)
    ratio = np.where(overflows & ~np.isfinite(result), 0, ratio)
    return np.where(np.isfinite(exact), ratio, np.where(np.isfinite(result), np.inf, 0))


def _nearest(total, dtype):
    """A fraction, rounded to nearest even."""
    info = jnp.finfo(dtype)
    exponent = abs(total.numerator).bit_length() - total.denominator.bit_length()
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    value = round(total / unit) * unit
    return float(value) if abs(value) <= float(info.max) else np.inf * (1 if total > 0 else -1)


def exact_sum(x, w):
    """The sum of the products of two vectors, rounded once to their type."""
    (a, b), (c, d) = (
        [[Fraction(v) for v in part.tolist()] for part in (z.real, z.imag)]
        for z in (x.astype(np.complex128), w.astype(np.complex128))
    )

    def dot(left, right):
        return sum((p * q for p, q in zip(left, right, strict=True) if p and q), Fraction(0))

    nearest = functools.partial(_nearest, dtype=x.dtype)
    return complex(nearest(dot(a, c) - dot(b, d)), nearest(dot(a, d) + dot(b, c)))
