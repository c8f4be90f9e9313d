"""Decodes codes of up to 8 bits in registers, given only the record of their element type.

Codes are read a *span* at a time: as many as one vector of bytes holds once they are unpacked.
Interleaving nibbles would cost shuffles, so 4-bit weights are read in two *phases*, the even codes
and the odd ones, over twice that span. The other operand is put in the same order.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxquant.backends.cpu.floats import as_halves, convert, half_unit
from jaxquant.backends.cpu.ir import BOOL, F32, I8, I16, I32, POINTER, U8, U16, IrValue, Pointer
from jaxquant.backends.cpu.vectors import pieces, zipped
from jaxquant.formats import Codebook, Float, Integer

Element = Integer | Float | Codebook


@functools.cache
def levels_of(element: Element) -> tuple[float, ...]:
    """The level of every bit pattern. An integer's are not yet divided by `2**point`."""
    patterns = range(2**element.bits)
    if isinstance(element, Integer):
        half = len(patterns) // 2 * element.signed
        return tuple((code ^ half) - half + element.shift for code in patterns)
    if isinstance(element, Codebook):
        return tuple(element.levels[min(code, len(element.levels) - 1)] for code in patterns)
    unit, sign, top = element.min_exponent - element.mantissa, len(patterns) // 2, element.range[1]
    binades = np.maximum((np.arange(sign) >> element.mantissa) - 1, 0)
    sizes = np.ldexp(np.arange(sign) - (binades << element.mantissa), binades + unit).tolist()
    special = [np.inf if element.specials == "ieee" else np.nan, *[np.nan] * sign]
    sizes = [*(x for x in sizes if x <= top), *special][:sign]
    return (*sizes, np.nan if element.specials == "fnuz" else -0.0, *(-x for x in sizes[1:]))


class Bytes(NamedTuple):
    """Levels as signed bytes: each is `(table[code] + excess) / times`."""

    table: tuple[int, ...]
    times: int
    excess: int


@functools.cache
def bytes_of(element: Element) -> Bytes | None:
    """The levels as int8, or None, as when no power of two scales them all to such integers."""
    levels = np.array(levels_of(element))
    if not np.isfinite(levels).all() or (element.bits > 6 and not isinstance(element, Integer)):
        return None
    times = next((2**n for n in range(8) if not (levels * 2**n % 1).any()), 0)
    excess = 128 if isinstance(element, Integer) and levels.max() * times == 255 else 0
    table = levels * times - excess
    fits = times and table.min() >= -128 and table.max() <= 127
    return Bytes(tuple(map(int, table)), times, excess) if fits else None


@dataclasses.dataclass(frozen=True)
class Codes:
    """How one operand's codes are read from memory.

    Each code takes `width` bits: its own if packed, else 8. `phases` is 2 to read the low and the
    high nibbles in turn, and otherwise 1.
    """

    element: Element
    width: int
    phases: int = 1

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(levels_of(self.element)).all())

    def span(self, lanes: int) -> int:
        return 4 * lanes * self.phases

    def order(self, lanes: int) -> list[int]:
        """For each byte that `integers` returns, in order, its code's index in the span."""
        return [i * self.phases + phase for phase in range(self.phases) for i in range(4 * lanes)]

    def float_order(self, lanes: int) -> list[list[int]]:
        """For each lane of each vector that `floats` returns, its code's index in the span."""
        n = self.phases
        return [[(v * lanes + i) * n + p for i in range(lanes)] for v in range(4) for p in range(n)]

    @property
    def float_unit(self) -> float:
        """The factor that turns the results of `floats` into true levels."""
        element = self.element
        if isinstance(element, Integer):
            return 2.0**-element.point
        return (isinstance(element, Float) and element.bits > 4 and half_unit(element)) or 1.0

    def _bytes(self, at: Pointer, valid: IrValue | None) -> Callable[[int], list[IrValue]]:
        """Returns a function that reads a span as byte vectors, zeroed from code `valid` on."""
        f, size = at.f, 4 * at.f.lanes
        direct = self.width * self.phases == 8
        if direct and valid is None:
            return lambda lanes: [(at + i).load(U8, lanes) for i in range(0, size, lanes)]
        whole = at.load(U8, size) if direct else self._unpacked(at.load(U8, size))
        if valid is not None:
            count = (valid.max(0).min(size * self.phases) + (self.phases - 1)) // self.phases
            whole = (f.constant(range(size), U8) < count.cast(U8)).where(whole, 0)
        return lambda lanes: pieces(whole, lanes)

    def _unpacked(self, stream: IrValue) -> IrValue:
        """Unpacks a bit stream to one code per byte, shifting each out of a 16-bit word."""
        f, bits, pairs = stream.f, self.width, range(stream.lanes // 2)
        halves = []
        for odd in (0, 1):
            starts = [(2 * pair + odd) * bits for pair in pairs]
            firsts = [(start - odd * bits * (bits < 7)) // 8 for start in starts]
            words = stream.shuffle(first + i for first in firsts for i in (0, 1)).view(U16)
            shifts = [start - 8 * first for start, first in zip(starts, firsts, strict=True)]
            if odd and max(shifts) <= 8:
                words <<= f.constant([8 - shift for shift in shifts], U16)
            else:
                words = (words >> f.constant(shifts, U16)) << 8 * odd
            halves.append(words & ((2**bits - 1) << 8 * odd))
        return (halves[0] | halves[1]).view(U8)

    def integers(self, at: Pointer, bias: int = 0) -> list[IrValue]:
        """Decodes a span to the bytes of `bytes_of` plus `bias`: one vector for each phase."""
        form, bits = bytes_of(self.element), self.element.bits
        assert form is not None
        [raw], table = self._bytes(at, None)(4 * at.f.lanes), [x + bias for x in form.table]
        if self.phases == 2 and table == [code ^ 8 for code in range(16)]:
            raw, table = raw ^ 0x88, list(range(16))  # Both signs at once.
        raw = raw & (2**bits - 1) if bits < self.width else raw
        parts = _nibbles(raw) if self.phases == 2 else [raw]
        for flip in (0, 2 ** (bits - 1), table[0] % 256):
            if all((level - (code ^ flip)) % 256 == 0 for code, level in enumerate(table)):
                return [(part ^ flip).view(I8) for part in parts]
        if bits <= 4 or not isinstance(self.element, Integer):
            whole = table * max(16 // len(table), 1)
            return [at.f.isa.look_up_bytes(whole, part.view(I8)) for part in parts]
        flip = 2 ** (bits - 1) * self.element.signed
        return [((part ^ flip) * form.times + table[flip]).view(I8) for part in parts]

    def by_words(self, at: Pointer) -> list[IrValue]:
        """Decodes a span of 4-bit codes to floats. Lane `i` of vector `j` has code `8i + j`.

        Each byte of the floats is looked up apart, so that no shuffle leaves its 128 bits. Joining
        the bytes transposes squares of 4 × 4, and so the codes are transposed first.
        """
        f, size, found = at.f, 4 * at.f.lanes, []
        planes = np.array(levels_of(self.element), F32).view(I8).reshape(16, 4).T.tolist()
        raw = at.load(U8, size).shuffle(i // 16 * 16 + i % 4 * 4 + i % 16 // 4 for i in range(size))
        for codes in _nibbles(raw):
            a, b, c, d = (
                f.isa.look_up_bytes(x, codes.view(I8)) if any(x) else f.constant(0, I8, size)
                for x in planes
            )
            halves = zip(zipped(a, b), zipped(c, d), strict=True)
            found += [x for low, high in halves for x in zipped(low.view(I16), high.view(I16))]
        return [found[j % 2 * 4 + j // 2].view(F32) for j in range(8)]

    def floats(
        self,
        at: Pointer,
        adjust: Callable[[IrValue, list[int]], IrValue] = lambda levels, _: levels,
        block: int = 1,
        valid: IrValue | None = None,
    ) -> list[IrValue]:
        """Decodes the span at `at` to float32 levels. Codes from index `valid` on are read as 0.

        Each vector goes through `adjust(levels, places)`, which treats `block` neighbours alike.
        """
        f, element, read = at.f, self.element, self._bytes(at, valid)
        order, levels = self.float_order(f.lanes), levels_of(element)
        if isinstance(element, Float) and element.bits > 4 and half_unit(element):
            halves = (as_halves(part, element) for part in read(2 * f.lanes))
            found = [convert(piece, F32) for half in halves for piece in pieces(half, f.lanes)]
        elif isinstance(element, Integer) and (element.bits > 4 or f.lanes < 16):
            found = [x for part in read(f.lanes) for x in self._integer_floats(part, element)]
        elif element.bits > 4:
            found = [_gathered(levels, part) for part in read(f.lanes)]
        else:
            whole = list(levels) * (16 // len(levels))
            table = [f.constant(whole[i : i + f.lanes], F32) for i in range(0, 16, f.lanes)]
            words = (part.cast(I32) for part in read(f.lanes))
            indices = [word >> 4 * phase for word in words for phase in range(self.phases)]
            if block >= 32:  # Adjusting the table once is cheaper.
                starts = [places[0] // block * block for places in order]
                tables = {s: [adjust(part, [s] * f.lanes) for part in table] for s in starts}
                return list(map(f.isa.look_up_floats, (tables[s] for s in starts), indices))
            found = [f.isa.look_up_floats(table, index) for index in indices]
        return [adjust(x, places) for x, places in zip(found, order, strict=True)]

    def _integer_floats(self, codes: IrValue, element: Integer) -> list[IrValue]:
        words = codes.view(I8 if element.signed else U8).cast(I32)
        if self.phases == 2:
            parts = [(words << 28) >> 28 if element.signed else words & 15, words >> 4]
        elif element.signed and self.width < 8:
            parts = [(words << (32 - self.width)) >> (32 - self.width)]
        else:
            parts = [words]
        levels = (part.cast(F32) for part in parts)
        return [x + element.shift if element.shift else x for x in levels]


def _nibbles(raw: IrValue) -> list[IrValue]:
    return [raw & 15, (raw.view(U16) >> 4).view(U8) & 15]


def _gathered(levels: Sequence[float], codes: IrValue) -> IrValue:
    """Looks up the codes' levels with a gather. The table has 256, so no code is out of bounds."""
    f, whole = codes.f, list(levels) * (256 // len(levels))
    table = f.declare("levels", f"constant {f.constant(whole, F32)}")
    places = f.emit(f"getelementptr float, {table}, {codes.cast(I32)}", POINTER, f.lanes)
    every, name = f.constant(1, BOOL, f.lanes), f"llvm.masked.gather.v{f.lanes}f32.v{f.lanes}p0"
    return f.extern(name, F32, f.lanes, places, every, IrValue(f, "poison", F32, f.lanes))
