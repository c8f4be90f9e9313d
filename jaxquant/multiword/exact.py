"""Floats as integers, and sums of any width rounded once, for correctly rounded products.

Floats are read and written through their bits, so subnormals count whatever the device does with
them. A sum is given as signed 48-bit *digits* in int64, least significant first, and only its
leading bits are kept, so its width need not be known when the program is compiled.

    >>> with jax.enable_x64(True):
    ...     total = Leading(jnp.int64(0), jnp.int32(0))
    ...     for digit, position in (1, -200), (2**24 + 1, 0):  # Just above a tie.
    ...         total = total.push(jnp.int64(digit), jnp.int32(position))
    ...     int(total.rounded(jnp.float32)) - 2**24
    2
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxquant.multiword.limbs import LIMB_BITS, carry
from jaxquant.multiword.moduli import Moduli

DIGIT_BITS = 48
# Beyond every exponent, and small enough to add.
FAR = 2**20
_KEPT_BITS = 61


class Binary(NamedTuple):
    """The float `±mantissa * 2**exponent`. Infinities and NaN have a mantissa of 0."""

    negative: jax.Array
    mantissa: jax.Array
    exponent: jax.Array

    @classmethod
    def of(cls, x: jax.Array) -> "Binary":
        info = jnp.finfo(x.dtype)
        bits = lax.bitcast_convert_type(x, np.dtype(f"uint{info.bits}"))
        bits = bits.astype(np.dtype(f"uint{max(info.bits, 32)}"))
        field, fraction = (bits >> info.nmant) & (2**info.nexp - 1), bits & (2**info.nmant - 1)
        mantissa = jnp.where(field > 0, fraction | 2**info.nmant, fraction)
        mantissa = jnp.where(field == 2**info.nexp - 1, jnp.zeros_like(mantissa), mantissa)
        exponent = jnp.maximum(field.astype(jnp.int32), 1) + (info.minexp - info.nmant - 1)
        return cls(bits >> (info.bits - 1) > 0, mantissa, exponent)

    @property
    def top(self) -> jax.Array:
        """The position above the highest bit that is set; `-FAR` for zero."""
        length = 8 * self.mantissa.dtype.itemsize - lax.clz(self.mantissa).astype(jnp.int32)
        return jnp.where(self.mantissa > 0, self.exponent + length, np.int32(-FAR))

    @property
    def bottom(self) -> jax.Array:
        """The position of the lowest bit that is set; `FAR` for zero."""
        zeros = lax.population_count(~self.mantissa & (self.mantissa - 1)).astype(jnp.int32)
        return jnp.where(self.mantissa > 0, self.exponent + zeros, np.int32(FAR))

    def window(self, position: jax.Array, bits: int) -> jax.Array:
        """The `bits` bits from `position` up, with the sign: int32, or int64 if over 31."""
        mantissa = self.mantissa.astype(jnp.uint64) if bits > 31 else self.mantissa
        shift = position - self.exponent
        # Clamping the shift is safe: at the limit, no bit of the mantissa is in the window.
        count = jnp.minimum(jnp.abs(shift), 8 * mantissa.dtype.itemsize - 1).astype(mantissa.dtype)
        moved = jnp.where(shift > 0, mantissa >> count, mantissa << count)
        size = (moved & (2**bits - 1)).astype(jnp.int64 if bits > 31 else jnp.int32)
        return jnp.where(self.negative, -size, size)


def band_limbs(x: jax.Array, start: jax.Array, width: int) -> list[jax.Array]:
    """The `width` bits of a real float from position `start` up, as signed 16-bit limbs."""
    binary = Binary.of(x)
    return [binary.window(start + i, LIMB_BITS) for i in range(0, width, LIMB_BITS)]


def accumulated(
    total: Sequence[jax.Array], residues: Sequence[jax.Array], code: Moduli
) -> list[jax.Array]:
    """Adds the product that `residues` encode to the digits `total`, after carrying those."""
    lows, highs = zip(*(carry(x, DIGIT_BITS) for x in total[:-1]), strict=True)
    terms = zip((*lows, total[-1]), (0, *highs), code.widened(residues, DIGIT_BITS), strict=True)
    return [low + high + new for low, high, new in terms]


def _length(x: jax.Array) -> jax.Array:
    return 64 - lax.clz(jnp.abs(x))


class Leading(NamedTuple):
    """A sum as `bits * 2**exponent`, rounded to odd: the last bit is set if any was dropped.

    Unless it is 0, `bits` is at least 59 bits long. That is more than two beyond any float's
    significand, so rounding it to nearest gives the same as rounding the exact sum.
    """

    bits: jax.Array
    exponent: jax.Array

    def push(self, digit: jax.Array, position: jax.Array) -> "Leading":
        """Adds `digit * 2**position`, where the sum so far is at most about `2**(position - 1)`."""
        room = _KEPT_BITS - _length(digit)
        exponent = position - room.astype(jnp.int32)
        drop = jnp.clip(exponent - self.exponent, 0, 63).astype(jnp.int64)
        kept = self.bits >> drop
        bits = (digit << room) + (kept | (kept << drop != self.bits).astype(jnp.int64))
        return Leading(
            jnp.where(digit == 0, self.bits, bits), jnp.where(digit == 0, self.exponent, exponent)
        )

    def rounded(self, dtype: DTypeLike) -> jax.Array:
        """The nearest float, ties to even, with gradual underflow, and infinity on overflow."""
        info, size = jnp.finfo(dtype), jnp.abs(self.bits)
        smallest, infinite = info.minexp - info.nmant, 2**info.nexp - 1
        last = jnp.maximum(self.exponent + _length(size) - (info.nmant + 1), smallest)
        drop = jnp.clip(last - self.exponent, 1, 63)
        mantissa = (size + ((1 << (drop - 1)) - 1) + ((size >> drop) & 1)) >> drop
        # The mantissa's leading bit, and any carry out of it, add to the exponent's field.
        field = jnp.minimum(last - smallest, infinite).astype(jnp.uint64)
        bits = (field << info.nmant) + mantissa.astype(jnp.uint64)
        bits = jnp.where(size == 0, np.uint64(0), jnp.minimum(bits, infinite << info.nmant))
        bits |= (self.bits < 0).astype(jnp.uint64) << (info.bits - 1)
        return lax.bitcast_convert_type(bits.astype(np.dtype(f"uint{info.bits}")), dtype)


def stand_in(x: jax.Array) -> jax.Array:
    """A float32 with the same effect on infinities and NaN: `sign(x)` if finite, else `x`."""
    binary = Binary.of(x)
    size = (binary.mantissa > 0).astype(jnp.float32)
    sign = jnp.where(binary.negative, -size, size)
    return jnp.where(jnp.isfinite(x), sign, x.astype(jnp.float32))
