"""Ozaki II: integers as residues, joined by the Chinese remainder theorem.

>>> reduce(jnp.array([1000, -1000]), 255).tolist()
[-20, 20]
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant.multiword.limbs import (
    HEADROOM,
    LIMB_BITS,
    carry,
    limb_count,
    nearest,
    to_limbs,
    to_words,
)
from jaxquant.multiword.scales import PowerOfTwo

MODULI = (
    256, 255, 253, 251, 247, 241, 239, 233, 229, 227,
    223, 217, 211, 199, 197, 193, 191, 181, 179, 173,
    167, 163, 157, 151, 149, 139, 137, 131, 127, 113,
)  # fmt: skip
# The most that a spec may ask for. The rest serve the guard's second attempt, and `exact`.
MAX_MODULI = 20

# `join` estimates a quotient in fixed point. Thirty residues of at most 2**7, with weights off
# by at most 2**-20, put it within 0.004, so it is right for products up to 0.49 of the range.
_FRACTION_BITS = 19
_USABLE = 0.49


def _signed(value: int, modulus: int) -> int:
    return (value + modulus // 2) % modulus - modulus // 2


def _constant_limbs(value: int, count: int, bits: int) -> list[int]:
    limbs = []
    for _ in range(count - 1):
        limbs.append(_signed(value, 1 << bits))
        value = (value - limbs[-1]) >> bits
    return [*limbs, value]


def _combination(values: Sequence[jax.Array], weights: Sequence[Any]) -> jax.Array:
    terms = [value * weight for value, weight in zip(values, weights, strict=True)]
    return sum(terms[1:], terms[0])


def reduce(x: jax.Array, modulus: Any) -> jax.Array:
    """The residue in `[-(modulus // 2), (modulus - 1) // 2]` of an int32 below 2**27.

    `modulus` is a Python integer or an int32 array.
    """
    size = np.float32(modulus) if isinstance(modulus, int) else modulus.astype(np.float32)
    # The estimate is off by less than 1/4, so the quotient is the nearest or one too small.
    quotient = nearest(x.astype(jnp.float32) * (np.float32(1) / size) - 0.25).astype(jnp.int32)
    rest = x - quotient * modulus
    return jnp.where(rest > (modulus - 1) >> 1, rest - modulus, rest)


def reduce_product(x: jax.Array, modulus: Any, radix: Any) -> jax.Array:
    """`reduce` for any int32. `radix` is 2**16 mod `modulus`, from `Moduli.radices`."""
    return reduce((x >> LIMB_BITS) * radix + (x & 0xFFFF), modulus)


def residue(limbs: Sequence[jax.Array], modulus: Any, weights: Sequence[Any]) -> jax.Array:
    """The residue of the integer in `limbs`. `weights` is the modulus's row of `Moduli.weights`."""
    return reduce(_combination(limbs, weights), modulus)


@dataclasses.dataclass(frozen=True)
class Moduli:
    """Ozaki II's code. Plane `i`, and digit `i` of a product, hold residues mod `MODULI[i]`."""

    count: int

    @property
    def moduli(self) -> tuple[int, ...]:
        return MODULI[: self.count]

    @property
    def digits(self) -> int:
        return self.count

    @property
    def products(self) -> int:
        return self.count

    @property
    def radius(self) -> float:
        """Rows with a 2-norm up to this have products that `join` recovers (Cauchy–Schwarz)."""
        return math.sqrt(_USABLE * math.prod(self.moduli))

    @property
    def bits(self) -> int:
        """Integers are below `2**bits` in magnitude."""
        return math.frexp(self.radius)[1]

    @property
    def radices(self) -> tuple[int, ...]:
        """The signed residue of 2**16 for each modulus."""
        return tuple(_signed(1 << LIMB_BITS, m) for m in self.moduli)

    @property
    def weights(self) -> tuple[tuple[int, ...], ...]:
        """For each modulus, the residue of each limb's place value."""
        places = [1 << (LIMB_BITS * i) for i in range(limb_count(self.bits))]
        return tuple(tuple(_signed(place, m) for place in places) for m in self.moduli)

    def split(self, words: Sequence[jax.Array], scale: PowerOfTwo) -> list[jax.Array]:
        """The residues of the scaled sum of up to four `words`, as int32 values that fit int8."""
        limbs = to_limbs(words, scale, limb_count(self.bits))
        return [residue(limbs, m, w) for m, w in zip(self.moduli, self.weights, strict=True)]

    def stack(self, limbs: Sequence[jax.Array]) -> jax.Array:
        """The residues of `limbs` as one int8 array. The program does not grow with `count`."""
        shape = (self.count,) + (1,) * limbs[0].ndim
        weights = [column.reshape(shape) for column in np.array(self.weights, np.int32).T]
        moduli = np.array(self.moduli, np.int32).reshape(shape)
        weights = weights[: len(limbs)]
        return residue([limb[None] for limb in limbs], moduli, weights).astype(jnp.int8)

    def normalize(self, digits: jax.Array) -> jax.Array:
        """Takes an int32 sum or difference of stacked digits back to int8."""
        moduli = np.array(self.moduli, np.int32).reshape((self.count,) + (1,) * (digits.ndim - 1))
        return reduce(digits, moduli).astype(jnp.int8)

    def _joined(
        self, digits: Sequence[jax.Array], count: int, bits: int, dtype: DTypeLike
    ) -> list[jax.Array]:
        """Reconstructs an integer from its residues, as `count` uncarried limbs of `bits` bits."""
        digits = [digit.astype(jnp.int32) for digit in digits]
        span = math.prod(self.moduli)
        basis = [_signed(span // m * pow(span // m, -1, m), span) for m in self.moduli]
        fractions = [round(b * 2**_FRACTION_BITS / span) for b in basis]
        _, quotient = carry(_combination(digits, fractions), _FRACTION_BITS)
        values = [x.astype(dtype) for x in (*digits, quotient)]
        columns = zip(*(_constant_limbs(x, count, bits) for x in (*basis, -span)), strict=True)
        return [_combination(values, column) for column in columns]

    def wide_digits(self, bits: int) -> int:
        """The number of digits in base `2**bits` that `widened` returns."""
        return math.prod(self.moduli).bit_length() // bits + 1

    def widened(self, digits: Sequence[jax.Array], bits: int) -> list[jax.Array]:
        """The integer with these residues, in base `2**bits`: int64s below `2**(bits + 12)`."""
        return self._joined(digits, self.wide_digits(bits), bits, jnp.int64)

    def join(
        self, digits: Sequence[jax.Array], scale: PowerOfTwo, words: int
    ) -> tuple[jax.Array, ...]:
        """The product that `digits` stand for, times `scale`, as one or two words."""
        limbs = self._joined(digits, self._product_limbs, LIMB_BITS, jnp.int32)
        return self.rounded(limbs, scale, words)

    @property
    def _product_limbs(self) -> int:
        return limb_count(math.prod(self.moduli).bit_length())

    def rounded(self, limbs: Sequence[Any], scale: PowerOfTwo, words: int) -> tuple[jax.Array, ...]:
        """`join`, for a product that is given as limbs which have not carried."""
        limbs = [*limbs, *[0] * (self._product_limbs - len(limbs))]
        for i in range(len(limbs) - 1):
            limbs[i], rest = carry(limbs[i], LIMB_BITS)
            limbs[i + 1] += rest
        return to_words(limbs, 2 * (HEADROOM - self.bits), scale, words)
