"""Attention's keys and values as tiles, and the product of some rows with a tile.

Where several bands of queries share them, a first phase makes all tiles once: of bytes if the
formats are plain integers, and else of float32. Otherwise each is made when it is needed.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxquant.backends.common.attention import gain_of
from jaxquant.backends.cpu.attention.heads import LineKind, Rounds, read_lines
from jaxquant.backends.cpu.attention.softmax import Softmax
from jaxquant.backends.cpu.ir import F32, I8, I32, Function, IrValue, Pointer, routine
from jaxquant.backends.cpu.isa import Isa, Range
from jaxquant.backends.cpu.launch import round_up
from jaxquant.backends.cpu.vectors import across, transpose

# The keys of a tile, the queries of a band, and the queries that are multiplied at once.
TILE, BAND, HEIGHT = 64, 24, 6
LEVELS = Range(-128, 127, 127)


class Form(NamedTuple):
    """The compile-time configuration of an attention kernel.

    Attributes:
        rounding: How the softmax weights are rounded, if they are.
        height: The queries that are multiplied at once.
        few: Whether at most `HEIGHT` queries share their keys.
        shared: Whether a first phase makes the tiles.
        integer: Whether the tiles hold int8, or else float32.
    """

    queries: LineKind
    keys: LineKind
    values: LineKind
    rounding: Rounds | None
    softmax: Softmax
    height: int
    few: bool
    shared: bool
    integer: bool

    @property
    def factored(self) -> bool:
        """Whether the values' scales are folded into the weights before those are rounded."""
        return self.rounding is not None and self.values.is_scaled

    @property
    def gain(self) -> float:
        """The `gain_of` the softmax weights' format."""
        return gain_of(getattr(self.rounding, "format", None))

    def columns(self, isa: Isa) -> tuple[int, int, int]:
        """The values' vectors at once, columns in a *fold* (one scale), and padded width."""
        most, width, block = isa.registers // 8, self.values.width, self.values.block
        if self.factored and block < width:
            return math.gcd(block // isa.lanes, most), block, round_up(width, block)
        vectors = min(range(most, 1, -1), key=lambda n: round_up(width, n * isa.lanes))
        padded = round_up(width, vectors * isa.lanes)
        return vectors, padded, padded


@routine
def multiply(f: Function, height: int, vectors: int, adds: bool, kind: str) -> None:
    """Writes `a @ b` to `c`, or `adds` it. `a` is `rows` by `terms`, and `b` has `columns`.

    Its `kind` is "floats", "bytes", or "careful": floats, where a 0 in `a` cancels even a NaN.
    """
    dtype, terms = (I32, (f.size("terms") + 3) // 4) if kind == "bytes" else (F32, f.size("terms"))
    line, zero = 4 * f.lanes, f.constant(0, dtype, f.lanes)
    a, b, c = map(f.buffer, "abc")
    a_stride, b_stride, c_stride = (f.size(f"{name}_stride") for name in "abc")
    for column in f.loop(4 * f.size("columns"), line * vectors):
        for row in f.loop(f.size("rows"), height):
            sums = {}
            for r, v in np.ndindex(height, vectors):
                at = c + ((row + r) * c_stride + column + line * v)
                sums[r, v] = at, f.variable(at.load(dtype, f.lanes) if adds else zero)
            for k in f.loop(terms):
                for (r, v), (_, total) in sums.items():
                    x = (a + (row + r) * a_stride + 4 * k).load(dtype).splat(f.lanes)
                    y = (b + (k * b_stride + column) + line * v).load(dtype, f.lanes)
                    if kind == "bytes":
                        total.set(f.isa.dot(total.get(), y.view(I8), x.view(I8), LEVELS))
                    else:
                        y = x.equals(0).where(zero, y) if kind == "careful" else y
                        total.set(x.fma(y, total.get()))
            for at, total in sums.values():
                at.store(total.get())


@routine
def to_bytes(f: Function, biased: bool, gain: float) -> None:
    """Converts `count` float `levels`, times `gain`, to int8 in place.

    Keys are `biased` by `Isa.bias`. Otherwise it writes the `excess` that this bias adds to a sum.
    """
    at, bias = f.buffer("levels"), f.isa.bias(LEVELS)
    total = f.variable(f.constant(0, I32, f.lanes))
    for i in f.loop(f.size("count"), f.lanes):
        levels = ((at + 4 * i).load(F32, f.lanes) * gain).cast(I32)
        total.set(total.get() + levels)
        (at + i).store((levels + bias * biased).cast(I8))
    if not biased:
        f.buffer("excess").store(total.get().reduce("add") * bias)


def positions(f: Function, key: IrValue) -> dict[str, IrValue]:
    """The arguments of `heads.read_lines` for the tile that starts at `key`."""
    count = (f.size("length") - key).min(TILE)
    return {"entry": f.size("entry") * f.size("group"), "key": key, "count": count}


def tile_of(f: Function, form: Form, name: str, key: IrValue) -> Pointer:
    """Points to the tile that holds `key`, in the buffer of this name."""
    number = f.size("entry") * f.size("tiles") + key // TILE if form.shared else 0
    return f.buffer(name) + number * f.size(f"{name}_bytes")


def scales_of(f: Function, form: Form, name: str) -> Pointer:
    """Points to `entry`'s rows of scales, one scale for each key, in the buffer of this name."""
    return f.buffer(name) + (f.size("entry") * f.size(f"{name}_bytes") if form.shared else 0)


@routine
def make_keys(f: Function, form: Form) -> None:
    """Writes the key tile at `key`, transposed, and if shared, its largest magnitude or scale."""
    tile, lines = positions(f, f.size("key")), f.buffer("lines")
    padded, peak = round_up(form.keys.width, f.lanes), f.variable(f.constant(0, I32, f.lanes))
    for i in f.loop(tile["count"], f.lanes):
        key, count = tile["key"] + i, (tile["count"] - i).min(f.lanes)
        scales = scales_of(f, form, "key_scales") + 4 * key if form.integer else None
        some = tile | {"key": key, "count": count, "floats": lines, "factors": scales}
        f.call(read_lines, form.keys, form.integer, of="keys.", **some)
        sizes, total = (lines, count * padded) if scales is None else (scales, count)
        for at in f.loop(total, f.lanes) if form.shared else ():
            bits = (sizes + 4 * at).load_first(total - at, I32, f.lanes)
            peak.set(peak.get().max(bits & 0x7FFFFFFF))
        for line in f.loop(count) if form.integer else ():
            f.call(to_bytes, True, form.keys.gain, levels=lines + 4 * padded * line, count=padded)
        for column in f.loop(padded if form.integer else 4 * padded, 4 * f.lanes):
            to = tile_of(f, form, "key_tiles", key) + (column * TILE + 4 * i)
            source = lines + column
            f.call(transpose, source=source, source_stride=4 * padded, to=to, to_stride=4 * TILE)
    if form.shared:
        tile_of(f, form, "peaks", tile["key"]).store(across(peak.get(), IrValue.max))


@routine
def make_values(f: Function, form: Form) -> None:
    """Writes the value tile at `key`. As int8, four consecutive positions fill a 32-bit word."""
    key, line = f.size("key"), 4 * form.columns(f.isa)[2]
    tile = tile_of(f, form, "value_tiles", key)
    scales = scales_of(f, form, "value_scales") + 4 * key if form.factored else None
    given = {"floats": tile, "factors": scales, **positions(f, key)}
    f.call(read_lines, form.values, form.factored, of="values.", **given)
    for quad in f.loop(TILE // 4) if form.integer else ():
        for column in f.loop(line, 4 * f.lanes):
            word = f.constant(0, I32, f.lanes)
            for i in range(4):
                levels = (tile + ((4 * quad + i) * line + column)).load(F32, f.lanes)
                biased = (levels * form.values.gain).cast(I32) + f.isa.bias(LEVELS)
                word |= (biased & 255) << 8 * i
            (tile + (quad * line + column)).store(word)


@routine
def make_all(f: Function, form: Form) -> None:
    """The phase that writes all key and value tiles. A unit is one tile of each."""
    for unit in f.loop(f.size("stop"), start=f.size("start")):
        for make in (make_keys, make_values):
            f.call(make, form, entry=unit // f.size("tiles"), key=unit % f.size("tiles") * TILE)
