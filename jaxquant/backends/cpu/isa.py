"""The supported instruction sets, and the few vector operations in which they differ.

Every kernel is written once above these. A vector has `lanes` 32-bit lanes.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxquant.backends.cpu.ir import BOOL, F32, I8, I16, I32, U8, Function, IrValue


class Range(NamedTuple):
    """Bounds on a product's bytes: the weight's `low` and `high`, and the rows' magnitude."""

    low: int
    high: int
    other: int


@dataclasses.dataclass(frozen=True)
class Isa:
    """An instruction set. This base class is Arm with `sdot`, and subclasses give the others.

    It needs the LLVM `features`. `tuning` is the processor, if known, with its further features.
    """

    name: str
    features: tuple[str, ...]
    tuning: tuple[str, str] = ("generic", "")

    architecture, lanes, registers, attributes = "aarch64", 4, 32, ""
    # The unroll factor of an inner loop, in steps of four terms.
    unroll = 2

    def bias(self, range: Range) -> int:
        """What to add to the weights' levels. The sums then exceed the truth by `bias · Σx`."""
        return 0

    def dot(self, total: IrValue, w: IrValue, x: IrValue, range: Range) -> IrValue:
        """Adds four products of bytes to each lane. `w` has its `bias`, and `x` is signed."""
        return total.f.extern("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, 4, total, w, x)

    def terms_in_16_bits(self, range: Range) -> int:
        """How many of AVX2's `pairs` can be summed in int16 without overflow; 0 to use `dot`."""
        return 0

    def look_up_bytes(self, table: Sequence[int], index: IrValue) -> IrValue:
        """`table[index]`, for indices within a table of 16, 32 or 64 bytes."""
        parts = [index.f.constant(table[i : i + 16], I8) for i in range(0, len(table), 16)]
        return self._table(parts, index)

    def look_up_floats(self, table: Sequence[IrValue], index: IrValue) -> IrValue:
        """Indexes a table of 16 floats, held in vectors, by the low four bits of each lane."""
        bytes_ = ((index & 15) * 0x04040404 + 0x03020100).view(I8)
        return self._table([part.view(I8) for part in table], bytes_).view(F32)

    def _table(self, parts: Sequence[IrValue], index: IrValue) -> IrValue:
        return index.f.extern(f"llvm.aarch64.neon.tbl{len(parts)}.v16i8", I8, 16, *parts, index)

    def pause(self, f: Function) -> None:
        """Waits for some tens of cycles, in a loop that spins."""
        f.extern("llvm.aarch64.isb", None, 0, f.constant(15, I32))


class _PlainNeon(Isa):
    def dot(self, total: IrValue, w: IrValue, x: IrValue, range: Range) -> IrValue:
        f, halves = total.f, []
        for half in ([0, 1, 2, 3, 4, 5, 6, 7], [8, 9, 10, 11, 12, 13, 14, 15]):
            a, b = (y.view(I8).shuffle(half).cast(I16) for y in (w, x))
            halves.append(f.extern("llvm.aarch64.neon.saddlp.v4i32.v8i16", I32, 4, a * b))
        return total + f.extern("llvm.aarch64.neon.addp.v4i32", I32, 4, *halves)


class _AvxVnni(Isa):
    """x86 multiplies unsigned bytes by signed ones."""

    architecture, lanes, registers = "x86_64", 8, 16
    _shuffle = "llvm.x86.avx2.pshuf.b"

    def bias(self, range: Range) -> int:
        return -range.low

    def dot(self, total: IrValue, w: IrValue, x: IrValue, range: Range) -> IrValue:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return total.f.extern(name, I32, self.lanes, total, w, x)

    def look_up_bytes(self, table: Sequence[int], index: IrValue) -> IrValue:
        f, half = index.f, len(table) // 2
        if len(table) > 16:
            low, high = (self.look_up_bytes(part, index) for part in (table[:half], table[half:]))
            return (index & half).equals(0).where(low, high)
        repeated = f.constant(list(table) * (self.lanes // 4), I8)
        return f.extern(self._shuffle, I8, index.lanes, repeated, index)

    def look_up_floats(self, table: Sequence[IrValue], index: IrValue) -> IrValue:
        low, high = (index.f.extern("llvm.x86.avx2.permps", F32, 8, part, index) for part in table)
        return ((index.view(I32) << 28) < 0).where(high, low)

    def pause(self, f: Function) -> None:
        f.extern("llvm.x86.sse2.pause", None, 0)


class _Avx512(_AvxVnni):
    lanes, registers = 16, 32
    attributes = '"prefer-vector-width"="512" "min-legal-vector-width"="512"'
    _shuffle = "llvm.x86.avx512.pshuf.b.512"

    def look_up_bytes(self, table: Sequence[int], index: IrValue) -> IrValue:
        if len(table) == 16 or "+avx512vbmi," not in self.tuning[1]:
            return super().look_up_bytes(table, index)
        whole = index.f.constant(list(table) * (64 // len(table)), I8)
        return index.f.extern("llvm.x86.avx512.permvar.qi.512", I8, 64, whole, index)

    def look_up_floats(self, table: Sequence[IrValue], index: IrValue) -> IrValue:
        return index.f.extern("llvm.x86.avx512.permvar.sf.512", F32, 16, table[0], index)


class _Avx2(_AvxVnni):
    """AVX2's byte product adds pairs in int16 and saturates, so large bytes need a slower path."""

    unroll = 8

    def terms_in_16_bits(self, range: Range) -> int:
        return (2**15 - 1) // (2 * max(range.high - range.low, 1) * range.other)

    def bias(self, range: Range) -> int:
        return -range.low if self.terms_in_16_bits(range) else 0

    def pairs(self, w: IrValue, x: IrValue) -> IrValue:
        return w.f.extern("llvm.x86.avx2.pmadd.ub.sw", I16, 16, w, x)

    def widened(self, pairs: IrValue) -> IrValue:
        return self._words(pairs, pairs.f.constant(1, I16, 16))

    def _words(self, a: IrValue, b: IrValue) -> IrValue:
        return a.f.extern("llvm.x86.avx2.pmadd.wd", I32, 8, a, b)

    def dot(self, total: IrValue, w: IrValue, x: IrValue, range: Range) -> IrValue:
        f = total.f
        if range.other < 128:  # The weight's sign can move to the row, and 2·128·127 fits.
            size = f.extern("llvm.abs.v32i8", U8, 32, w, f.constant(0, BOOL))
            signed = f.extern("llvm.x86.avx2.psign.b", I8, 32, x, w)
            return total + self.widened(self.pairs(size, signed))
        w, x = w.view(I16), x.view(I16)
        return total + self._words((w << 8) >> 8, (x << 8) >> 8) + self._words(w >> 8, x >> 8)


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
AVX512 = _Avx512("avx512vnni", _AVX2 + _AVX512)
AVX_VNNI = _AvxVnni("avxvnni", (*_AVX2, "avxvnni"))
AVX2 = _Avx2("avx2", _AVX2)
NEON_DOT = Isa("dotprod", ("neon", "dotprod"))
NEON = _PlainNeon("neon", ("neon",))
# The fastest first.
ISAS = {isa.name: isa for isa in (AVX512, AVX_VNNI, AVX2, NEON_DOT, NEON)}

# Arm's features by Linux's names, and by LLVM's, which does not detect these itself.
_LINUX_NAMES = {"asimddp": "dotprod", "i8mm": "i8mm"}


def undetected_features(cpuinfo: str = "/proc/cpuinfo") -> dict[str, bool]:
    """The features that Linux lists for this processor and that LLVM overlooks."""
    listed: list[str] = []
    with contextlib.suppress(OSError), open(cpuinfo, encoding="utf-8") as lines:
        listed = next((line for line in lines if line.startswith("Features")), "").split()
    return {name: True for own, name in _LINUX_NAMES.items() if own in listed}


class Sum:
    """A running sum of products of bytes, within straight-line code."""

    def __init__(self, start: IrValue, range: Range) -> None:
        self._total, self._range, self._isa = start, range, start.f.isa
        self._pending: IrValue | None = None
        self._count = 0

    def add(self, w: IrValue, x: IrValue) -> None:
        room = self._isa.terms_in_16_bits(self._range)
        if not room:
            self._total = self._isa.dot(self._total, w, x, self._range)
            return
        pairs = self._isa.pairs(w, x)
        self._pending = pairs if self._pending is None else self._pending + pairs
        self._count += 1
        if self._count == room:
            self.total()

    def total(self) -> IrValue:
        if self._pending is not None:
            self._total += self._isa.widened(self._pending)
            self._pending, self._count = None, 0
        return self._total


def sums_of_four(x: IrValue) -> IrValue:
    """Adds the four signed bytes of each lane."""
    f = x.f
    total = Sum(f.constant(0, I32, f.lanes), Range(0, 1, 128))
    total.add(f.constant(1, U8, x.lanes), x)
    return total.total()
