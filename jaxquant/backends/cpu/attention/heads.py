"""Reads attention's queries, keys or values into float32, rounding or decoding them on the way.

A *line* is one position of one head. It is read in place, from floats or a cache's codes. If it is
*factored*, its levels and its scales (*factors*) are returned apart.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.backends.base import Declined, Floats
from jaxquant.backends.common.attention import Heads, gain_of
from jaxquant.backends.cpu.attention.softmax import start_of
from jaxquant.backends.cpu.codes import Codes, levels_of
from jaxquant.backends.cpu.floats import convert
from jaxquant.backends.cpu.ir import F32, I64, U8, Function, IrValue, Pointer, routine
from jaxquant.backends.cpu.launch import LINE
from jaxquant.backends.cpu.matrix import grid_step
from jaxquant.backends.cpu.rounding import Extremes, Rounder, Rounding, rounding_for
from jaxquant.backends.cpu.tracing import traced
from jaxquant.backends.cpu.vectors import across
from jaxquant.backends.cpu.views import ViewKind, kind_of, load, place
from jaxquant.formats import Float, Format, Grid, Vectors, ranges

# Blocks are whole vectors on every instruction set.
_SHORTEST_BLOCK = 16
# How many lines prefetching runs ahead.
_AHEAD = 32
# How floats are rounded: by a quantizer, or by a cast to a 16-bit type and back.
Rounds = Rounding | np.dtype


class LineKind(NamedTuple):
    """The compile-time form of some lines: floats and their `rounding`, or `stored` codes.

    `block` entries share a scale. If `direct`, a line can go from memory to registers in one step.
    """

    views: tuple[tuple[str, ViewKind], ...]
    width: int
    block: int
    rounding: Rounds | None = None
    stored: Format | None = None
    direct: bool = True

    @property
    def is_scaled(self) -> bool:
        return isinstance(self.rounding, Rounding) or bool(self.stored and self.stored.scale)

    @property
    def gain(self) -> float:
        """The power of two that turns its factored levels back into the format's own."""
        return gain_of(self.stored or getattr(self.rounding, "format", None))


def rounding_of(format: Format | None, width: int) -> Rounds | Declined | None:
    """How to round separate runs of `width` floats to a format. None means not at all."""
    if format is None or format == Format.parse("f32"):
        return None
    if isinstance(format.element, Float) and format.element.wide and not format.scale:
        return np.dtype(format.element.wide)
    floats: Any = jax.ShapeDtypeStruct((width,), F32)
    rounding = rounding_for(Floats(format, floats), width)
    if isinstance(rounding, Declined):
        return rounding
    odd = (rounding.block or 1).bit_count() > 1
    if odd or rounding.outside or not format.scale or ranges.least_peak(format, jnp.float32):
        return Declined(f"{format} does not have wide scales of its own for each row")
    if 0 not in levels_of(format.element):  # type: ignore[arg-type]
        return Declined(f"{format} has no level for 0")
    return rounding


def reading_of(x: Heads) -> LineKind | Declined:
    views = tuple((name, kind_of(array.view)) for name, array in x.arrays.items())
    if "floats" in x.arrays:
        if isinstance(rounding := rounding_of(x.format, x.width), Declined):
            return rounding
        direct = rounding is None and x.arrays["floats"].view.terms == ((x.width, 1),)
        block = getattr(rounding, "block", None) or x.width
        return LineKind(views, x.width, block, rounding, None, direct)
    format = x.format
    assert format is not None
    lengths = {name: min(block[-1] or x.width, x.width) for name, block in format.blocks.items()}
    block = lengths.get("scale", x.width)
    even = all(n == (x.width if name == "outer" else block) for name, n in lengths.items())
    even &= block == x.width or not block % _SHORTEST_BLOCK
    plain = not (format.superblocks or format.permuted or isinstance(format.element, Vectors))
    narrow = format.bits <= 8 and all(kind.dtype != jnp.float64 for _, kind in views)
    if even and plain and narrow:
        return LineKind(views, x.width, block, stored=format)
    return Declined(f"it cannot read a cache in {format}")


def _value(levels: jax.Array, grid: Grid, format: Format, factored: bool) -> jax.Array:
    """Dequantizes levels, zero point included. If `factored`, `_factor`'s part is left out."""
    step, offset = grid_step(grid, format), format.offset
    if offset and offset.is_zero_point:
        levels -= grid.offset.astype(levels.dtype) * 2.0**-format.integer.point  # type: ignore[union-attr]
    elif factored and not offset:
        return levels * (1 / gain_of(format))
    x = levels * step.fine * step.coarse
    return x + grid.offset.astype(x.dtype) if offset and not offset.is_zero_point else x


def _factor(grid: Grid, format: Format) -> jax.Array:
    """The scale to fold into the weights. It is 1 or NaN if an offset makes `_value` apply it."""
    step = grid_step(grid, format)
    return step.fine * 0 + 1 if format.offset else step.fine * (step.coarse * gain_of(format))


@routine
def round_run(f: Function, rounding: Rounds, factored: bool) -> None:
    """Rounds `count` `floats` that share a scale, in place. A last vector is filled with zeros."""
    at, count = f.buffer("floats"), f.size("count")
    if not isinstance(rounding, Rounding):
        for i in f.loop(4 * count, 4 * f.lanes):
            (at + i).store(convert(convert((at + i).load(F32, f.lanes), rounding), F32))
        return
    format, extremes = rounding.format, Extremes(f, rounding.format)
    for i in f.loop(4 * count, 4 * f.lanes):
        extremes.add((at + i).load(F32, f.lanes))
    bits = [across(x, IrValue.max).splat(f.lanes) for x in extremes.bits()]
    rounder, decode = Rounder(rounding, bits, {}), format.scalar.decode
    for i in f.loop(4 * count, 4 * f.lanes):
        level = traced(decode, rounder.code((at + i).load(F32, f.lanes)), dtype=F32)
        (at + i).store(traced(_value, level, rounder.grid, format=format, factored=factored))
    if factored:
        f.buffer("factor").store(traced(_factor, rounder.grid, format=format).lane(0))


class LineReader:
    """Reads the lines of `entry` into registers, for a `LineKind` that is `direct`."""

    def __init__(self, f: Function, reading: LineKind, factored: bool) -> None:
        self.f, self.reading, self.factored, self._views = f, reading, factored, dict(reading.views)
        self._starts = {
            name: start_of(f, f"{name}.", kind)
            + place(f, f"{name}.batch", kind.counts[0], f.size("entry"))
            for name, kind in reading.views
        }

    def _at(self, name: str, key: IrValue) -> Pointer:
        return self._starts[name] + place(self.f, f"{name}.row", self._views[name].counts[1], key)

    def _grids(self, key: IrValue) -> list[Grid]:
        own = {n: (self._at(n, key), kind.dtype) for n, kind in self._views.items() if n != "codes"}
        return [
            Grid(**{n: (at + b * self.f.size(f"{n}.term")).load(t) for n, (at, t) in own.items()})
            for b in range(math.ceil(self.reading.width / self.reading.block))
        ]

    def store_factors(self, key: IrValue, to: Pointer) -> None:
        """Stores the `_factor` of each block of a line, `stride` bytes apart."""
        for b, grid in enumerate(self._grids(key)):
            factor = traced(_factor, grid, format=self.reading.stored)
            (to + b * self.f.size("stride")).store(factor)

    def vectors(self, key: IrValue) -> list[IrValue]:
        """Reads one line as float32 vectors. Lanes past its end hold the value of code 0."""
        f, format, width = self.f, self.reading.stored, self.reading.width
        name, firsts = "codes" if format else "floats", range(0, width, f.lanes)
        at, dtype = self._at(name, key), self._views[name].dtype
        for line in range(0, width * (format.bits if format else 8 * dtype.itemsize) // 8, LINE):
            (self._at(name, key + _AHEAD) + line).prefetch(2)
        if format is None:
            rest = {at + i * dtype.itemsize: f.constant(width - i, I64) for i in firsts}
            return [convert(x.load_first(n, dtype, f.lanes), F32) for x, n in rest.items()]
        codes, span, levels = Codes(format.element, format.bits), 4 * f.lanes, []  # type: ignore[arg-type]
        for first in range(0, width, span):
            source, left = at + first * format.bits // 8, min(span, width - first)
            # A whole vector of bytes is decoded, which may be more than the line has.
            if (size := math.ceil(left * format.bits / 8)) < span:
                order, zeros = (min(i, size) for i in range(span)), f.constant(0, U8, size)
                padded, source = source.load(U8, size).shuffle(order, zeros), f.local(span)
                source.store(padded)
            levels += codes.floats(source)
        grids, options = self._grids(key), {"format": format, "factored": self.factored}
        return [
            traced(_value, x * codes.float_unit, grids[i // self.reading.block], **options)
            for x, i in zip(levels, firsts, strict=False)
        ]


@routine
def read_lines(f: Function, reading: LineKind, factored: bool) -> None:
    """Writes `count` lines, from `key` of `entry` on, to `floats`, where they are `padded` apart.

    If `factored`, it writes levels, and the scales of each block go to a row of `factors`.
    """
    to, key, count, padded = f.buffer("floats"), *map(f.size, ("key", "count", "padded"))
    if reading.stored:
        lines = LineReader(f, reading, factored)
        for i in f.loop(count):
            for n, x in enumerate(lines.vectors(key + i)):
                (to + 4 * (padded * i + f.lanes * n)).store(x)
            if factored:
                lines.store_factors(key + i, f.buffer("factors") + 4 * i)
        return
    kind, sizes = reading.views[0][1], {"entry": f.size("entry"), "padded": padded}
    for i in f.loop(count, f.lanes):
        some = {"row": key + i, "count": (count - i).min(f.lanes), "floats": to + 4 * padded * i}
        source = start_of(f, "floats.", kind)
        f.call(load, kind, of="floats.", source=source, k=reading.width, **some, **sizes)
    for i in f.loop(count) if reading.rounding is not None else ():
        for b, first in enumerate(range(0, reading.width, reading.block)):
            factor = f.buffer("factors") + (4 * i + b * f.size("stride")) if factored else None
            at, size = to + 4 * (padded * i + first), min(reading.block, reading.width - first)
            f.call(round_run, reading.rounding, factored, factor=factor, floats=at, count=size)
