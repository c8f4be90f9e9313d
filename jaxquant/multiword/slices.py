"""Ozaki I: integers as signed bytes, in a schoolbook product that leaves out the low half.

Planes and digits come least significant first. *Level* `t` is the sum of the products of planes
`i` and `j` with `i + j = count - 1 + t`. To get the digits, start with an empty `Tally`. For each
level from 0 up, `add` its products and `pop` a digit. Then `pop` the remaining digits.

    >>> tally = Tally(jnp.int32(0), jnp.int32(0)).add(jnp.int32(1000))
    >>> digit, tally = tally.pop()
    >>> int(digit), int(tally.pop()[0])     # 1000 = -24 + 4 * 256
    (-24, 4)
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.multiword.limbs import HEADROOM, LIMB_BITS, carry, limb_count, to_limbs, to_words
from jaxquant.multiword.scales import PowerOfTwo

# More would put the lowest limb below float32's normal range.
MAX_SLICES = 16


class Tally(NamedTuple):
    """An exact sum of int32 products, `high * 2**16 + low`."""

    high: jax.Array
    low: jax.Array

    def add(self, product: jax.Array) -> "Tally":
        low = self.low + (product & 0xFFFF)
        return Tally(self.high + (product >> LIMB_BITS) + (low >> LIMB_BITS), low & 0xFFFF)

    def pop(self) -> tuple[jax.Array, "Tally"]:
        """The lowest signed byte, and what is left divided by 256."""
        digit, rest = carry(self.low, 8)
        return digit, Tally(self.high >> 8, rest + (self.high & 0xFF) * 256)


def to_bytes(limbs: Sequence[jax.Array], count: int) -> list[jax.Array]:
    """The `count` signed bytes of an integer, as int32."""
    planes, rest = [], jnp.zeros_like(limbs[0])
    for i in range(count):
        plane, rest = carry(rest if i % 2 else rest + limbs[i // 2], 8)
        planes.append(plane)
    return planes


@dataclasses.dataclass(frozen=True)
class Slices:
    """Ozaki I's code: `count` planes of signed bytes, for sums of at most `terms` terms."""

    count: int
    terms: int

    @property
    def digits(self) -> int:
        # The top level is at most terms * 2**14. Three more bits hold the sign, the carries
        # from below and the combinations that make a complex product.
        return self.count - 1 + -(-(self.terms.bit_length() + 17) // 8)

    @property
    def products(self) -> int:
        return self.count * (self.count + 1) // 2

    @property
    def bits(self) -> int:
        """Integers are below `0.99 * 2**bits` in magnitude: signed bytes reach 127/128 of it."""
        return 8 * self.count - 1

    def split(self, words: Sequence[jax.Array], scale: PowerOfTwo) -> list[jax.Array]:
        """The bytes of the scaled sum of up to four `words`, as int32 values that fit int8."""
        return to_bytes(to_limbs(words, scale, limb_count(self.bits)), self.count)

    def stack(self, limbs: Sequence[jax.Array]) -> jax.Array:
        """The bytes of the integer in `limbs`, stacked in one int8 array."""
        return jnp.stack([plane.astype(jnp.int8) for plane in to_bytes(limbs, self.count)])

    def normalize(self, digits: jax.Array) -> jax.Array:
        """Takes an int32 sum or difference of stacked digits back to int8."""

        def step(rest: jax.Array, digit: jax.Array) -> tuple[jax.Array, jax.Array]:
            byte, rest = carry(rest + digit, 8)
            return rest, byte.astype(jnp.int8)

        return lax.scan(step, jnp.zeros_like(digits[0]), digits)[1]

    def join(
        self, digits: Sequence[jax.Array], scale: PowerOfTwo, words: int
    ) -> tuple[jax.Array, ...]:
        """The product that `digits` stand for, times `scale`, as one or two words."""
        digits = [digit.astype(jnp.int32) for digit in digits]
        limbs = digits[::2]
        for i, digit in enumerate(digits[1::2]):
            limbs[i] += digit * 256
        return to_words(limbs, 8 * (self.count - 1) + 2 * (HEADROOM - self.bits), scale, words)
