"""How many slices or moduli a product needs.

>>> automatic(modular=True, precision=53, terms=2048).count
15
>>> automatic(modular=True, precision=24, terms=2048).count
8
"""

import math

from jaxquant.multiword.config import Code
from jaxquant.multiword.moduli import MODULI, Moduli
from jaxquant.multiword.slices import Slices

# Row norms and tallies are summed in int32.
MAX_TERMS = 2**28

# Slices are scaled by a row's largest entry, and the guard must assume the worst of the products
# left out. This many bits beyond the result's let it accept rows with a heavy tail.
_SLICE_MARGIN = 12
# Among many short rows, some pair has a tiny |a|·|b| by chance. Up to each K, moduli take this
# many bits beyond the result's, with which the guard accepts all of a million ordinary entries.
_SHORT_MARGINS = ((1, 5), (2, 15), (3, 11), (7, 9), (63, 7))
# The extra bits of the guard's second attempt: entries about 2**38 apart in a row stay exact.
_SECOND_MARGIN = 38


def moduli_for(radius: float) -> Moduli:
    """The fewest moduli that multiply rows of integers with this 2-norm."""
    codes = (Moduli(count) for count in range(1, len(MODULI) + 1))
    return next(code for code in codes if code.radius >= radius)


def _slices_for(bits: float) -> int:
    return math.ceil((bits + 1) / 8)


def slices_like(moduli: int) -> int:
    """The number of slices that is at least as accurate as `moduli` moduli."""
    # The two bits cover the products of low slices that are left out.
    return _slices_for(math.log2(Moduli(moduli).radius) + 2)


def automatic(modular: bool, precision: int, terms: int) -> Code:
    """The code for a result with `precision` significant bits, with room for the guard."""
    if not modular:
        return Slices(_slices_for(precision + _SLICE_MARGIN), terms)
    # A typical entry is 1/√K of its row's norm, so long rows need more bits to match native.
    # Native half types are summed in float32 and rounded once, which is harder to match.
    long = math.log2(terms) / 2 + (2 if precision < 24 else -1.5)
    short = next((bits for most, bits in _SHORT_MARGINS if terms <= most), 5)
    return moduli_for(2 ** (precision + max(long, short)))


def widened(first: Code, precision: int, terms: int, direct: bool) -> Code:
    """The code of the guard's second attempt: moduli, which cost less, wherever they can run."""
    if direct and isinstance(first, Slices):
        return Slices(max(first.count, _slices_for(precision + _SECOND_MARGIN + 2)), terms)
    return moduli_for(max(2.0 ** (precision + _SECOND_MARGIN), 2.0 ** min(first.bits - 1, 91)))
