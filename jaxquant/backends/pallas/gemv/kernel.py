"""Generates the few-row kernel's PTX from a `GemvConfig`.

A sum may be taken in any order. So each thread loads 16 bytes of a weight row straight into
registers, as they are stored, and the activations are permuted to match. The loop has no barrier
and no shared memory. Each iteration loads the next one's weights before it does its arithmetic.

`mma.m16n8k16` multiplies a tile of 16 weight rows by 8 columns. Thread `4·g + t` of a warp gives it
four terms of rows `g` and `g + 8` and of column `g`, and gets back columns `2t` and `2t + 1` of
those rows. Where the four threads' terms have different scales, each column is zero in all but the
threads that get it back. Every thread then holds the sums of its own block, and scales them in
float32. The price is fewer rows to an instruction, so a bfloat16 model with more rows scales first.
"""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxquant.backends.pallas.gemv import decode
from jaxquant.backends.pallas.gemv.config import LINE, GemvConfig, StoredParameter
from jaxquant.backends.pallas.gemv.ptx import Ptx, twice
from jaxquant.backends.pallas.launch import ceil_div
from jaxquant.formats import Float, Integer, Vectors

_MMA = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
_CACHED = "ld.global.nc"
# Weights are read once, and should not evict the activations from L1.
_STREAMED = "ld.global.nc.L1::no_allocate.L2::128B"
# What a thread holds of one line of one weight row: "codes", and each parameter's pieces.
_Line = dict[str, list[str]]


def assembly(config: GemvConfig, names: Sequence[str]) -> str:
    """The kernel, in which `$i` is the address of the array `names[i]`.

    They are "rows", "codes", the parameters, any "index" and "table", and the "result".
    """
    kernel = _Generator(config, {name: f"${i}" for i, name in enumerate(names)})
    kernel.loop()
    kernel.store()
    return kernel.p.text()


class _Generator:
    """Emits the kernel. The constructor emits the prologue: thread indices and row addresses."""

    def __init__(self, config: GemvConfig, arrays: dict[str, str]) -> None:
        self.config, self.arrays, self.p = config, arrays, (p := Ptx())
        (_, down, across), (height, lines, warps) = config.grid, config.tiles
        self.thread, block = p("mov.u32", "%tid.x"), p("mov.u32", "%ctaid.x")
        self.warp, self.t = p("shr.u32", self.thread, 5), p("and.b32", self.thread, 3)
        self.g = p("and.b32", p("shr.u32", self.thread, 2), 7)
        self.entry, columns = p.quotient(block, down * across), 2 * config.share
        self.top = p("mul.lo.u32", p.remainder(p.quotient(block, across), down), 16 * height)
        self.left = p("mul.lo.u32", p.remainder(block, across), columns * config.groups)
        self.stride = 4 * config.span * lines * warps  # The terms of one iteration.
        self.ragged = config.k % self.stride > 0
        self.row_bytes = ceil_div(config.k * config.format.bits, 8)

        own = self.entry
        if config.indexed:
            own = p(f"{_CACHED}.u32", f"[{p('mad.wide.u32', own, 4, arrays['index'])}]")
        codes = StoredParameter("codes", np.dtype("u1"), (2, config.n, self.row_bytes), (1, 1, 1))
        self.starts = {x.name: self._starts(x, own) for x in (codes, *config.parameters)}
        self.constants: list[dict[str, str]] = [{} for _ in range(2 * height)]
        for x in (x for x in config.parameters if x.shape[2] == 1):
            for values, (start, offset) in zip(self.constants, self.starts[x.name], strict=True):
                [bits] = p.load(_CACHED, f"{start}+{offset}", x.dtype.itemsize, None, False)
                values |= decode.parameter(p, config.format, x.name, bits, x.dtype)
        # As constants, a table's words would be moved into registers anew for each lookup.
        short = "table" in arrays and config.format.bits == 4
        self.tables = [
            [p.load(_CACHED, f"{arrays['table']}+{32 * i + at}", 16, None, False) for at in (0, 16)]
            for i in range(len(config.tables) if short else 0)
        ]
        self.rows, first = [], p("add.u32", self.left, p.remainder(self.g, columns))
        for group in range(config.groups):
            row = p("min.u32", p("add.u32", first, columns * group), config.m - 1)
            line = p("mad.lo.u32", self.entry, config.m, row)
            self.rows.append(p("mad.wide.u32", line, 2 * config.k, arrays["rows"]))
        self.part = p.quotient(self.t, config.share)
        mine = p("setp.eq.u32", p.quotient(self.g, columns), self.part)
        self.mine = mine if config.share < 4 else None
        places = itertools.product(range(height), range(config.groups))
        self.totals = {place: [p("mov.b32", 0) for _ in range(4)] for place in places}

    def _starts(self, x: StoredParameter, entry: str) -> list[tuple[str, int]]:
        """Where each of this thread's weight rows begins in an array: a register, and an offset."""
        p, config, height = self.p, self.config, self.config.tiles.height
        line = p("mul.lo.u32", p.quotient(entry, x.block[0]), x.shape[1]) if x.shape[0] > 1 else 0
        stride = x.shape[2] * x.dtype.itemsize
        start = p("mad.wide.u32", line, stride, self.arrays[x.name])
        if x.shape[1] == 1:
            return [(start, 0)] * (2 * height)

        def address(down: int) -> str:
            """Rows past the end repeat the last one, and their results are not stored."""
            row = p("min.u32", p("add.u32", p("add.u32", self.top, self.g), down), config.n - 1)
            return p("mad.wide.u32", p.quotient(row, x.block[1]), stride, start)

        downs = range(0, 16 * height, 8)
        if x.block[1] == 1 and config.n % (16 * height) == 0 and stride < 2**24:
            first = address(0)  # One register serves all.
            return [(first, down * stride) for down in downs]
        return [(address(down), 0) for down in downs]

    def loop(self) -> None:
        p, config, lines = self.p, self.config, self.config.tiles.lines
        term = p("mul.lo.u32", p("mad.lo.u32", self.warp, 4 * lines, self.t), config.span)

        def starts(ahead: int) -> list[str]:
            return [p("add.u32", term, ahead + 4 * config.span * i) for i in range(lines)]

        held = [line for start in starts(0) for line in self._fetch(start, None)]
        left = p("mov.u32", ceil_div(config.k, self.stride))
        # Unrolling would only take registers, and with them warps that hide the memory's latency.
        p.lines += ["TURN:", '.pragma "nounroll";']
        p.emit("sub.u32", left, left, 1)
        more = p("setp.ne.u32", left, 0)
        coming = [line for start in starts(self.stride) for line in self._fetch(start, more)]
        for i, start in enumerate(starts(0)):
            self._multiply(start, held[i * len(self.constants) :])
        for old, new in zip(held, coming, strict=True):
            for name in old:
                for pair in zip(old[name], new[name], strict=True):
                    p.emit("mov.b32", *pair)
        p.emit("add.u32", term, term, self.stride)
        p.emit("bra.uni", "TURN", when=more)

    def _fetch(self, term: str, when: str | None) -> list[_Line]:
        """Loads a line of each weight row. What lies past K repeats the row's end."""
        p, config, size = self.p, self.config, math.gcd(self.row_bytes, 16)
        byte = p.quotient(term, 8 // config.format.bits)

        def gather(name: str, places: list[str], last: int, step: int, size: int) -> None:
            places = [p("min.u32", x, last) for x in places] if self.ragged else places
            op = _STREAMED if name == "codes" and size == 16 else _CACHED
            for line, (start, offset) in zip(found, self.starts[name], strict=True):
                addresses = (f"{p('mad.wide.u32', x, step, start)}+{offset}" for x in places)
                words = [word for at in addresses for word in p.load(op, at, size, when, False)]
                line[name] = p.joined(words, size) if name == "codes" else words

        found: list[_Line] = [{} for _ in self.constants]
        places = [p("add.u32", byte, i) for i in range(0, LINE // 4, size)]
        gather("codes", places, self.row_bytes - size, 1, size)
        for x in (x for x in config.parameters if x.shape[2] > 1):
            firsts = range(0, config.span, math.gcd(x.block[2], config.span))
            places = [p.quotient(p("add.u32", term, i), x.block[2]) for i in firsts]
            gather(x.name, places, x.shape[2] - 1, x.dtype.itemsize, x.dtype.itemsize)
        return found

    def _columns(self, start: str, term: str, first: int) -> list[str]:
        """Loads 8 terms of an activation row, as pairs in the weights' order. Past K they are 0."""
        p, config, size = self.p, self.config, math.gcd(2 * self.config.k, 16)
        address, words = p("mad.wide.u32", term, 2, start), []
        for i in range(first, first + 8, size // 2):
            inside = p("setp.lt.s32", term, config.k - i) if self.ragged else None
            words += p.load(_CACHED, f"{address}+{2 * i}", size, p.both(inside, self.mine), True)
        words, pairs = p.joined(words, size), []
        for base in range(0, 8, 32 // config.format.bits):
            for a, b in decode.order(config.format.element):
                low, high = words[(base + a) // 2], words[(base + b) // 2]
                pairs.append(
                    low if low == high else p("prmt.b32", low, high, 0x5410 + a % 2 * 0x2222)
                )
        return pairs

    def _block(self, row: int, line: _Line, first: int) -> tuple[str, str | int, str | None]:
        """The scale, the `bias` of `decode.integers` and the offset of the piece at `first`."""
        p, config, values = self.p, self.config, dict(self.constants[row])
        for x in (x for x in config.parameters if x.shape[2] > 1):
            bits = line[x.name][first * len(line[x.name]) // config.span]
            values |= decode.parameter(p, config.format, x.name, bits, x.dtype)
        scale, zero, offset = decode.block(p, config.format, values)
        bias: str | int = 0
        if integer := config.format.integer:
            unit = config.unit * 2.0**-integer.point
            bias = twice(decode.excess(integer) * -unit)
            if zero:
                bias = p.paired(p("fma.rn.f32", zero, -unit, decode.excess(integer) * -unit))
        if config.rounds_weights:
            scale = p.paired(scale)
            offset = offset and p.paired(p("mul.f32", offset, config.unit))
        return scale, bias, offset

    def _levels(self, word: str, bias: str | int) -> list[list[str]]:
        """Decodes a word to pairs. A table finer than bfloat16 gives several lists to add up."""
        p, element, unit = self.p, self.config.format.element, self.config.unit
        assert not isinstance(element, Vectors)
        if isinstance(element, Integer):
            return [decode.integers(p, word, element, unit * 2.0**-element.point, bias)]
        if isinstance(element, Float) and not decode.by_table(element):
            return [decode.floats(p, word, element, unit)]
        if element.bits == 4:
            return [decode.from_16_levels(p, word, table) for table in self.tables]
        planes = range(len(self.config.tables))
        return [decode.from_256_levels(p, word, self.arrays["table"], i) for i in planes]

    def _multiply(self, term: str, lines: list[_Line]) -> None:
        """Adds one line of each weight row to the totals."""
        p, config, per_word = self.p, self.config, 32 // self.config.format.bits
        early, piece = config.rounds_weights, min(config.piece, config.span)
        columns = [
            [pair for i in range(0, config.span, 8) for pair in self._columns(start, term, i)]
            for start in self.rows
        ]

        def zeros() -> list[list[str]]:
            return [[p("mov.b32", 0) for _ in range(4)] for _ in columns]

        for first in range(0, config.span, piece):
            # Offsets multiply the activations' sums, which come from an mma with a constant.
            bare, ones = zeros(), [p("mov.b32", twice(config.unit))] * 4
            if decode.has_offset(config.format) and not early:
                for b, sums in zip(columns, bare, strict=True):
                    for i in range(first // 2, (first + piece) // 2, 2):
                        p.emit(_MMA, sums, ones, b[i : i + 2], sums)
            for tile in range(config.tiles.height):
                rows = 2 * tile, 2 * tile + 1
                blocks = [self._block(row, lines[row], first) for row in rows]
                totals = [self.totals[tile, group] for group in range(config.groups)]
                partial = totals if early else zeros()
                for at in range(first, first + piece, per_word):
                    words = (lines[row]["codes"][at // per_word] for row in rows)
                    planes = map(self._weights, words, blocks)
                    for upper, lower in zip(*planes, strict=True):
                        for i in range(0, len(upper), 2):
                            a = [upper[i], lower[i], upper[i + 1], lower[i + 1]]
                            for b, sums in zip(columns, partial, strict=True):
                                p.emit(_MMA, sums, a, b[at // 2 + i :][:2], sums)
                for group, i in itertools.product(range(0 if early else config.groups), range(4)):
                    (scale, _, offset), total = blocks[i // 2], totals[group][i]
                    if config.dtype == jnp.int32:
                        p.emit("add.u32", total, total, p("cvt.rni.s32.f32", partial[group][i]))
                    else:
                        p.emit("fma.rn.f32", total, partial[group][i], scale, total)
                    if offset:
                        p.emit("fma.rn.f32", total, bare[group][i], offset, total)

    def _weights(self, word: str, block: tuple[str, str | int, str | None]) -> list[list[str]]:
        scale, bias, offset = block
        planes = self._levels(word, bias)
        if not self.config.rounds_weights:
            return planes
        return [[self.p.fma_pairs(x, scale, offset or decode.NEGATIVE_ZERO) for x in planes[0]]]

    def store(self) -> None:
        """Adds up the threads' totals in shared memory, in a fixed order, and writes the result."""
        p, config, threads = self.p, self.config, 32 * self.config.tiles.warps
        height, columns = 16 * config.tiles.height, 2 * config.share
        count, parts = height * columns * config.groups, config.tiles.warps * 4 // config.share
        p.lines.append(f".shared .align 4 .b32 parts[{parts * count}];")
        shared = p("mov.u32", "parts")
        part = p("mad.lo.u32", self.warp, 4 // config.share, self.part)
        place = p("mad.lo.u32", p.remainder(self.t, config.share), 2 * height, self.g)
        mine = p("mad.lo.u32", p("mad.lo.u32", part, count, place), 4, shared)
        for (tile, group), totals in self.totals.items():
            for i, total in enumerate(totals):
                word = (group * columns + i % 2) * height + 16 * tile + 8 * (i // 2)
                p.emit("st.shared.u32", f"[{mine}+{4 * word}]", total)
        p.emit("bar.sync", 0)
        whole, size = config.dtype == jnp.int32, config.dtype.itemsize
        for first in range(0, count, threads):
            place = p("add.u32", self.thread, first)
            at = p("mad.lo.u32", p("min.u32", place, count - 1), 4, shared)
            total, *others = (p("ld.shared.u32", f"[{at}+{4 * count * i}]") for i in range(parts))
            for other in others:
                total = p("add.u32" if whole else "add.f32", total, other)
            total = total if whole else p("mul.f32", total, 1 / config.unit)
            total = p.paired(total) if size == 2 else total
            row = p("add.u32", self.left, p.quotient(place, height))
            column = p("add.u32", self.top, p.remainder(place, height))
            inside = p.both(p("setp.lt.u32", row, config.m), p("setp.lt.u32", column, config.n))
            inside = p.both(inside, p("setp.lt.u32", place, count))
            line = p("mad.lo.u32", self.entry, config.m, row)
            at = p("mad.wide.u32", line, config.n * size, self.arrays["result"])
            at = p("mad.wide.u32", column, size, at)
            p.emit(f"st.global.u{8 * size}", f"[{at}]", total, when=inside)
