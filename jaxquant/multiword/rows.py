"""The power of two that takes each row to integers.

A row with exponent `e` becomes the integers `rint(x * 2**(code.bits - e))`. The exponent comes
from a maximum and from sums of integers, so it depends on nothing but the row: not on its
neighbours, the order of summation or the mesh.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxquant.formats.rounding import widen
from jaxquant.multiword.backend import Code
from jaxquant.multiword.limbs import HEADROOM, LIMB_BITS, limb_count
from jaxquant.multiword.moduli import Moduli
from jaxquant.multiword.scales import Scale, exponent_of, flush, scale_of

# The real part, and for a complex array the imaginary part, each as one or two words.
Parts = Sequence[tuple[jax.Array, ...]]

# A pair of float32 has 48 bits at best. Products are stated to 45, which covers joining them.
PAIR_PRECISION = 45
# This many complex entries have 16-bit squares that sum within int32, and overshoot by 1/4.
_ONE_SUM_TERMS = 2**13


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything that decides how a row is split.

    Attributes:
        code: The slices or moduli.
        terms: K, or a bound on it if it is symbolic.
        precision: The bits that the guard defends, or 0 if there is no guard.
        direct: Whether to avoid building floats from bits.
        paired: Whether float64 is a pair of float32, as on a TPU.
    """

    code: Code
    terms: int
    precision: int
    direct: bool
    paired: bool


class Rows(NamedTuple):
    """For each row, its int32 exponent and whether it is finite."""

    exponent: jax.Array
    finite: jax.Array

    def inward(self, recipe: Recipe, dtype: DTypeLike) -> Scale:
        """The scale for `code.split`."""
        top_bits = recipe.code.bits - LIMB_BITS * (limb_count(recipe.code.bits) - 1)
        return scale_of(top_bits - self.exponent, dtype, recipe.direct)

    def outward(self, recipe: Recipe, dtype: DTypeLike) -> Scale:
        """This side's factor of the scale for `code.join`."""
        fine, coarse = scale_of(self.exponent - HEADROOM, dtype, recipe.direct)
        return Scale(jnp.where(self.finite, fine, jnp.full_like(fine, np.nan)), coarse)


def parts_of(x: jax.Array, paired: bool) -> Parts:
    """Takes any float or complex array apart into float32 or float64 words."""

    def words(part: jax.Array) -> tuple[jax.Array, ...]:
        if not (paired and part.dtype == jnp.float64):
            return (widen(part),)
        # Without the barrier, XLA may drop the rounding as a needless loss of precision.
        high = lax.optimization_barrier(part.astype(jnp.float32))
        return high, (part - high.astype(jnp.float64)).astype(jnp.float32)

    return [words(part) for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]


def summands(parts: Parts) -> list[tuple[jax.Array, ...]]:
    """What is split: the parts, and for a complex array their sum, for Karatsuba's product."""
    return [*parts, parts[0] + parts[1]] if len(parts) == 2 else list(parts)


def _squared_norm(
    leading: Sequence[jax.Array], scale: Scale, axes: tuple[int, ...], terms: int
) -> jax.Array:
    """An upper bound on the sum of squares of scaled rows, whose entries are below 1."""
    # Squares are rounded up to 2 * width bits. Long rows sum their halves apart, to fit int32.
    short = terms <= _ONE_SUM_TERMS
    width = 8 if short else min(12, 29 - (terms - 1).bit_length())
    squares = []
    for word in leading:
        y = scale.apply(word).astype(jnp.float32)
        squares.append((y * y * 4.0**width).astype(jnp.int32) + (word != 0).astype(jnp.int32))
    total = sum(squares[1:], squares[0])

    def summed(x: jax.Array) -> jax.Array:
        return x.sum(axes, dtype=jnp.int32, keepdims=True).astype(jnp.float32) * 4.0**-width

    if short:
        return summed(total)
    return summed(total >> width) * 2.0**width + summed(total & (2**width - 1))


def measure(parts: Parts, axes: tuple[int, ...], recipe: Recipe) -> Rows:
    """Finds the smallest exponent with which the code can hold each row along `axes`."""
    code, direct = recipe.code, recipe.direct
    leading = [flush(words[0]) for words in parts]
    size = jnp.abs(leading[0])
    if len(leading) == 2:
        size = jnp.maximum(size, jnp.abs(leading[1]))
    # A maximum may drop a NaN, within a vectorized loop or between devices, but not an infinity.
    size = jnp.where(jnp.isnan(size), jnp.full_like(size, np.inf), size).max(axes, keepdims=True)
    finite = size < np.inf
    size = jnp.where(finite & (size > 0), size, jnp.ones_like(size))
    exponent = exponent_of(size, direct)
    scale = scale_of(-exponent, size.dtype, direct)
    if not isinstance(code, Moduli):
        # Signed bytes stop just short of 2**bits, and the sum of two parts needs a bit more.
        crowded = (scale.apply(size) > 0.99).astype(jnp.int32)
        return Rows(lax.optimization_barrier(exponent + crowded + (len(parts) - 1)), finite)
    # Rounding adds at most 1/2 to each word, and the float32 arithmetic errs by under 2**-18.
    growth = math.sqrt(recipe.terms * len(parts)) * len(parts[0]) / 2
    # It also never more than doubles an entry, which is the better bound for the fewest moduli.
    room = max(code.radius - growth, code.radius / 2) * 2.0**-code.bits
    norm = jnp.maximum(_squared_norm(leading, scale, axes, recipe.terms), 0.25)
    excess = exponent_of(norm * ((1 + 2.0**-18) / room**2), direct)
    return Rows(lax.optimization_barrier(exponent + ((excess + 1) >> 1)), finite)
