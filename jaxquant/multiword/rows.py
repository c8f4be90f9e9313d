"""Ozaki's row scaling: the power of two that takes each row to integers.

A row with exponent `e` becomes the integers `rint(x * 2**(code.bits - e))`. The exponent comes
from a maximum and from sums of integers, so it depends on nothing but the row: not on its
neighbours, the order of summation or the mesh. A backend does the two reductions:

    peak = the row's maximum of `peak_term`
    sums = the row's int32 sums of `square_terms`, given `peak_scale(peak)`
    rows = `measured(peak, sums)`
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant.multiword.config import OzakiConfig, Parts
from jaxquant.multiword.limbs import HEADROOM, LIMB_BITS, limb_count
from jaxquant.multiword.moduli import Moduli
from jaxquant.multiword.scales import PowerOfTwo, bit_length, flush, scale_of

# This many complex entries have 16-bit squares that sum within int32, and overshoot by 1/4.
_ONE_SUM_TERMS = 2**13


class RowScaling(NamedTuple):
    """For each row, its int32 exponent and whether it is finite."""

    exponent: jax.Array
    finite: jax.Array

    def inward(self, config: OzakiConfig, dtype: DTypeLike) -> PowerOfTwo:
        """The scale that `code.split` applies to the row, which takes it to its top limb's size."""
        top_bits = config.code.bits - LIMB_BITS * (limb_count(config.code.bits) - 1)
        return scale_of(top_bits - self.exponent, dtype, config.direct)

    def unit(self, config: OzakiConfig, dtype: DTypeLike) -> PowerOfTwo:
        """`2**-exponent`, the scale for the guard's `survey_terms`."""
        return scale_of(-self.exponent, dtype, config.direct)

    def outward(self, config: OzakiConfig) -> PowerOfTwo:
        """This side's factor of the scale for `code.join`."""
        fine, coarse = scale_of(self.exponent - HEADROOM, config.word, config.direct)
        return PowerOfTwo(jnp.where(self.finite, fine, jnp.full_like(fine, np.nan)), coarse)


def peak_term(parts: Parts) -> jax.Array:
    """The size of an entry's larger part, or infinity if it is not finite."""
    size = jnp.abs(flush(parts[0][0]))
    if len(parts) == 2:
        size = jnp.maximum(size, jnp.abs(flush(parts[1][0])))
    # A maximum may drop a NaN, within a vectorized loop or between devices, but not an infinity.
    return jnp.where(jnp.isnan(size), jnp.full_like(size, np.inf), size)


def _usable(peak: jax.Array) -> jax.Array:
    return jnp.where((peak < np.inf) & (peak > 0), peak, jnp.ones_like(peak))


def peak_scale(peak: jax.Array, config: OzakiConfig) -> PowerOfTwo:
    """The power of two that takes a row's entries below 1."""
    return scale_of(-bit_length(_usable(peak), config.direct), peak.dtype, config.direct)


def _square_width(terms: int) -> int:
    return 8 if terms <= _ONE_SUM_TERMS else min(12, 29 - (terms - 1).bit_length())


def square_terms(parts: Parts, scale: PowerOfTwo, config: OzakiConfig) -> tuple[jax.Array, ...]:
    """An entry's scaled square, rounded up to an integer. Slices need none.

    In a long row it comes in two halves, so that their sums fit int32.
    """
    if not isinstance(config.code, Moduli):
        return ()
    width, squares = _square_width(config.terms), []
    for words in parts:
        word = flush(words[0])
        y = scale.apply(word).astype(jnp.float32)
        squares.append((y * y * 4.0**width).astype(jnp.int32) + (word != 0).astype(jnp.int32))
    total = sum(squares[1:], squares[0])
    return (total,) if config.terms <= _ONE_SUM_TERMS else (total >> width, total & (2**width - 1))


def measured(
    peak: jax.Array, sums: Sequence[jax.Array], config: OzakiConfig, parts: int, words: int
) -> RowScaling:
    """Finds each row's least exponent that fits the code. `parts` and `words` count its `Parts`."""
    code, size = config.code, _usable(peak)
    exponent = bit_length(size, config.direct)
    if not isinstance(code, Moduli):
        # Signed bytes stop just short of 2**bits, and the sum of two parts needs a bit more.
        crowded = (peak_scale(peak, config).apply(size) > 0.99).astype(jnp.int32)
        return RowScaling(exponent + crowded + (parts - 1), peak < np.inf)
    width = _square_width(config.terms)
    norm, *low = (x.astype(jnp.float32) * 4.0**-width for x in sums)
    norm = jnp.maximum(norm * 2.0**width + low[0] if low else norm, 0.25)
    # Rounding adds at most 1/2 to each word, and the float32 arithmetic errs by under 2**-18.
    growth = math.sqrt(config.terms * parts) * words / 2
    # It also never more than doubles an entry, which is the better bound for the fewest moduli.
    room = max(code.radius - growth, code.radius / 2) * 2.0**-code.bits
    excess = bit_length(norm * ((1 + 2.0**-18) / room**2), config.direct)
    return RowScaling(exponent + ((excess + 1) >> 1), peak < np.inf)
