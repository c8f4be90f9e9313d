"""What one code stands for: an integer, a small float, or an entry of a codebook.

`encode` rounds to the nearest value, ties to even, and saturates. `decode` is exact. Integer
codes are the integers themselves; all other codes are unsigned bit patterns or indices.

    >>> e2m1 = Float(2, 1)
    >>> e2m1.decode(e2m1.encode(jnp.array([0.75, -2.5, 100.0])), jnp.float32).tolist()
    [1.0, -2.0, 6.0]
"""

import dataclasses
import enum
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxquant.formats.rounding import bits_of, exponent_of, power_of_two


def check_count(name: str, value: object, low: int, high: int) -> None:
    """Raises `ValueError` unless `value` is an int from `low` to `high`."""
    if not isinstance(value, int) or isinstance(value, bool) or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")


def container(bits: int, signed: bool = False) -> np.dtype:
    """The smallest of the 8, 16 and 32-bit integer types that holds `bits`."""
    width = 8 if bits <= 8 else 16 if bits <= 16 else 32
    return np.dtype(f"int{width}" if signed else f"uint{width}")


class Mapping(enum.IntEnum):
    """Which levels an integer's codes stand for, with QNN's names and values."""

    STANDARD_SYMMETRIC = 0
    ASYMMETRIC_PLUS_ONE = 1
    LINEAR_SYMMETRIC_EXCLUDE_ZERO = 2


class _Code:
    """The base of all element types. By default a code is unsigned, and stands for one value."""

    signed: bool = False
    dimension: int = 1

    @property
    def dtype(self: Any) -> np.dtype:
        return container(self.bits, self.signed)


@dataclasses.dataclass(frozen=True)
class Integer(_Code):
    """Evenly spaced levels, `(code + shift) / 2**point`.

    Attributes:
        bits: 1 to 32.
        signed: Whether codes are two's complement.
        narrow: Whether the most negative code goes unused, as in `int8`'s ±127.
        mapping: Moves the levels up by one or by a half.
        point: Bits after the binary point: 6 in MXINT8.
    """

    bits: int
    signed: bool = True
    narrow: bool = False
    mapping: Mapping = Mapping.STANDARD_SYMMETRIC
    point: int = 0

    def __post_init__(self) -> None:
        check_count("An integer's bits", self.bits, 1, 32)
        check_count("An integer's point", self.point, 0, 32)
        object.__setattr__(self, "mapping", Mapping(self.mapping))
        if self.signed not in (True, False) or self.narrow not in (True, False):
            raise ValueError(f"signed and narrow must each be True or False: {self}.")
        if self.narrow and (not self.signed or self.bits == 1):
            raise ValueError("Only a signed integer of two or more bits can be narrow.")

    @property
    def code_range(self) -> tuple[int, int]:
        half = 1 << (self.bits - 1)
        return (-half + self.narrow, half - 1) if self.signed else (0, 2 * half - 1)

    @property
    def shift(self) -> float:
        """What the mapping adds to a code. Mapped unsigned codes take the signed levels."""
        shift = (0, 1, 0.5)[self.mapping]
        return shift if self.signed or not shift else shift - (1 << (self.bits - 1))

    @property
    def range(self) -> tuple[float, float]:
        low, high = ((code + self.shift) / 2**self.point for code in self.code_range)
        return low, high

    def encode(self, y: jax.Array, zero: jax.Array | None = None) -> jax.Array:
        """Rounds `y` to codes. The zero point is added after rounding, as in ONNX. NaN is 0."""
        y = jnp.rint(jnp.where(jnp.isnan(y), 0, y) * 2.0**self.point - self.shift)
        low, high = self.code_range
        y = y if zero is None else y + zero.astype(y.dtype)
        codes = jnp.clip(y, float(low), float(high)).astype(self.dtype)
        # Past 24 bits, float32 rounds the bounds themselves outward.
        return codes if self.bits <= 24 else jnp.clip(codes, *np.array([low, high], self.dtype))

    def decode(
        self, codes: jax.Array, dtype: DTypeLike, zero: jax.Array | None = None
    ) -> jax.Array:
        y = codes.astype(dtype) if zero is None else codes.astype(dtype) - zero.astype(dtype)
        y = y + self.shift if self.shift else y
        return y * 2.0**-self.point if self.point else y


SPECIALS = ("finite", "fn", "fnuz", "ieee")
_WIDE = {(5, 10): jnp.float16, (8, 7): jnp.bfloat16, (8, 23): jnp.float32}


@dataclasses.dataclass(frozen=True)
class Float(_Code):
    """A sign, `exponent` bits and `mantissa` bits, with subnormals.

    float16, bfloat16 and float32 convert as casts do, so they alone overflow to infinity.

    Attributes:
        specials: "finite" (none), "fn" (the top code is NaN), "fnuz" (NaN in place of -0, and
            a bias larger by one) or "ieee". By default that of the standard type of this shape.
    """

    exponent: int
    mantissa: int
    specials: str = ""

    def __post_init__(self) -> None:
        shape = (self.exponent, self.mantissa)
        usual = "ieee" if shape in (*_WIDE, (5, 2)) else "fn" if shape == (4, 3) else "finite"
        object.__setattr__(self, "specials", self.specials or usual)
        if self.specials not in SPECIALS:
            raise ValueError(f"specials must be one of {SPECIALS}, not {self.specials!r}.")
        if self.wide is None:
            check_count("A float's exponent bits", self.exponent, 1, 5)
            check_count("A float's mantissa bits", self.mantissa, 0, 15 - self.exponent)
        if self.specials in ("fn", "ieee") and (self.exponent < 2 or not self.mantissa):
            raise ValueError(f"A float of shape {shape} has no room for {self.specials!r} NaNs.")

    @property
    def wide(self) -> DTypeLike | None:
        """The dtype, if this is float16, bfloat16 or float32."""
        return _WIDE.get((self.exponent, self.mantissa)) if self.specials == "ieee" else None

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.mantissa

    @property
    def min_exponent(self) -> int:
        return 2 - (1 << (self.exponent - 1)) - (self.specials == "fnuz")

    @property
    def _top(self) -> int:
        """The code of the largest finite value."""
        reserved = {"fn": 1, "ieee": 1 << self.mantissa}.get(self.specials, 0)
        return (1 << (self.bits - 1)) - 1 - reserved

    @property
    def range(self) -> tuple[float, float]:
        field, fraction = divmod(self._top, 1 << self.mantissa)
        high = math.ldexp(1 + fraction / 2**self.mantissa, field - 1 + self.min_exponent)
        return -high, high

    def encode(self, y: jax.Array) -> jax.Array:
        """Rounds `y` to bit patterns. NaN becomes 0 in a type that has no NaN."""
        if self.wide:
            return lax.bitcast_convert_type(y.astype(self.wide), self.dtype)
        size = jnp.minimum(jnp.abs(y), self.range[1])
        exponent = jnp.maximum(exponent_of(size), self.min_exponent)
        base = (exponent - self.min_exponent) << self.mantissa
        # Ties go to the even code, which with no mantissa depends on the exponent.
        odd = base & 1
        units = size * power_of_two(self.mantissa - exponent, y.dtype)
        codes = base + odd + jnp.rint(units - odd.astype(y.dtype)).astype(jnp.int32)
        sign = 1 << (self.bits - 1)
        negative = (bits_of(y) < 0) & ((codes != 0) | (self.specials != "fnuz"))
        nan = {"finite": 0, "fnuz": sign}.get(self.specials, sign - 1)
        codes = jnp.where(jnp.isnan(y), nan, jnp.where(negative, codes | sign, codes))
        return codes.astype(self.dtype)

    def decode(self, codes: jax.Array, dtype: DTypeLike) -> jax.Array:
        if self.wide:
            return lax.bitcast_convert_type(codes, self.wide).astype(dtype)
        sign = 1 << (self.bits - 1)
        codes = codes.astype(jnp.int32)
        size = codes & (sign - 1)
        binade = jnp.maximum((size >> self.mantissa) - 1, 0)
        unit = power_of_two(binade + (self.min_exponent - self.mantissa), dtype)
        y = (size - (binade << self.mantissa)).astype(dtype) * unit
        if self.specials == "fnuz":
            y = jnp.where(codes == sign, jnp.nan, y)
        elif self.specials != "finite":
            y = jnp.where(size > self._top, jnp.nan, y)
        if self.specials == "ieee":
            y = jnp.where(size == self._top + 1, jnp.inf, y)
        return jnp.where(codes >= sign, -y, y)


@dataclasses.dataclass(frozen=True)
class Codebook(_Code):
    """A fixed table of 2 to 256 rising float32 levels, such as NF4's. Ties go down."""

    levels: tuple[float, ...]

    def __post_init__(self) -> None:
        levels = tuple(np.asarray(self.levels, np.float32).ravel().tolist())
        object.__setattr__(self, "levels", levels)
        check_count("The number of a codebook's levels", len(levels), 2, 256)
        if not all(-math.inf < a < b < math.inf for a, b in itertools.pairwise(levels)):
            raise ValueError(f"A codebook's levels must be finite and rise strictly: {levels}.")

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def range(self) -> tuple[float, float]:
        return self.levels[0], self.levels[-1]

    def encode(self, y: jax.Array) -> jax.Array:
        codes = jnp.zeros(y.shape, jnp.int32)
        for low, high in itertools.pairwise(self.levels):
            codes += (y > (low + high) / 2).astype(jnp.int32)
        return codes.astype(self.dtype)

    def decode(self, codes: jax.Array, dtype: DTypeLike) -> jax.Array:
        if self.bits > 4:
            return jnp.asarray(self.levels, dtype).at[codes].get(mode="clip")
        # A tree of selections vectorizes, and a gather does not.
        levels = [*self.levels, *self.levels[-1:] * (2**self.bits - len(self.levels))]
        choices = [jnp.asarray(level, dtype) for level in levels]
        codes = codes.astype(jnp.int32)
        for bit in range(self.bits):
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [jnp.where(codes & (1 << bit) != 0, odd, even) for even, odd in pairs]
        return choices[0]


@dataclasses.dataclass(frozen=True)
class Vectors(_Code):
    """Tuples of neighbouring integers along K, from a codebook fitted to each tile.

    Attributes:
        dimension: The integers in a tuple.
        index_bits: A tile holds at most `2**index_bits` distinct tuples.
        tile: Rows and columns that share a codebook.
        entry: The type of a tuple's integers.
    """

    dimension: int = 2
    index_bits: int = 6
    tile: tuple[int, int] = (32, 256)
    entry: Integer = Integer(8)

    def __post_init__(self) -> None:
        object.__setattr__(self, "tile", tuple(self.tile))
        check_count("A vector's dimension", self.dimension, 1, 64)
        check_count("A vector's index bits", self.index_bits, 1, 12)
        if len(self.tile) != 2 or not isinstance(self.entry, Integer):
            raise ValueError(f"Vectors need a tile of two sizes and an Integer entry: {self}.")
        for size in self.tile:
            check_count("A tile's size", size, 1, 2**31)
        if self.tile[1] % self.dimension:
            raise ValueError(f"A tile of {self.tile} does not hold whole {self.dimension}-tuples.")

    @property
    def bits(self) -> int:
        return self.index_bits

    @property
    def range(self) -> tuple[float, float]:
        return self.entry.range


Element = Integer | Float | Codebook | Vectors
