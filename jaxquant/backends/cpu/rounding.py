"""The CPU quantizer, for any format whose scales can be fitted from one row alone.

It traces the format's own definitions, so it gives the bits of `codec.fit_and_encode`. A fit
depends only on a block's two extremes, and is made for as many blocks at once as there are lanes.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.backends.base import Declined, Floats
from jaxquant.backends.cpu.floats import MAGIC
from jaxquant.backends.cpu.ir import F32, I8, I32, U8, U32, Function, IrValue, Pointer, routine
from jaxquant.backends.cpu.tracing import Staged
from jaxquant.backends.cpu.vectors import fold, pieces
from jaxquant.formats import Format, Grid, Vectors, codec, scales
from jaxquant.formats.format import DATA_RULES, ROW, TENSOR
from jaxquant.formats.rounding import join, step_of, to_codes

_SHORTEST_BLOCK = 16
# With a reciprocal rounded once, a quotient of at most 127 is off by under 2**-17.
_SURE = 0.5 - 2.0**-16


class Rounding(NamedTuple):
    """The compile-time properties of a quantizer.

    Attributes:
        block: The terms that share a fitted scale, or None for a row's.
        outside: The parameters that it is given, one for each matrix, and their types.
        inside: The parameters that it fits itself, and their types.
    """

    format: Format
    block: int | None
    outside: tuple[tuple[str, np.dtype], ...]
    inside: tuple[tuple[str, np.dtype], ...]


def rounding_for(x: Floats, k: int) -> Rounding | Declined:
    """The quantizer for rows of `k` terms, or why no kernel can round them."""
    format, given = x.format, x.given.arrays()
    assert format is not None
    if x.values.dtype == jnp.float64 or format.bits > 8 or isinstance(format.element, Vectors):
        return Declined(f"no kernel rounds {x.values.dtype} to {format}")
    offset = format.offset
    if (
        format.superblocks
        or format.permuted
        or (format.scale and format.scale.rule in DATA_RULES)
        or (offset and (offset.block or not offset.is_zero_point))
    ):
        return Declined(f"a block's extremes do not decide the parameters of {format}")
    outside = {n for n, block in format.blocks.items() if block[0] != 1 or n in (*given, "outer")}
    outside = set(format.blocks) if "scale" in outside else outside
    whole = "scale" in given or all(format.blocks[name] == TENSOR for name in outside - set(given))
    whole &= all(set(jnp.shape(value)[-2:]) <= {1} for value in given.values())
    if not whole or outside == {"offset"} or (outside and not given and scales.plain_limit(format)):
        return Declined(f"the rows of {format} share parameters")
    block = format.blocks["scale"][-1] if set(format.blocks) - outside else None
    block = block if block and block < k else None
    if block and block % _SHORTEST_BLOCK:
        return Declined(f"blocks of {block} are no multiple of {_SHORTEST_BLOCK}")
    if any(isinstance(x, jax.Array) and x.dtype == jnp.float64 for x in given.values()):
        return Declined("its static scales are float64")
    types = [(name, np.dtype(_storage_type(format, name))) for name in format.blocks]
    parts = (tuple(t for t in types if (t[0] in outside) == which) for which in (True, False))
    return Rounding(format, block, *parts)


def _storage_type(format: Format, name: str) -> Any:
    assert format.scale is not None
    if name == "offset":
        return jnp.int32 if format.offset and format.offset.dtype == "s32" else format.element.dtype
    bits = format.scale.multiplier_bits
    own = np.min_scalar_type(2**bits) if bits else scales.FLOAT_TYPES[format.scale.dtype]
    return own if name == "scale" else jnp.float32


def round_entry(extremes: jax.Array, given: Grid, x: jax.Array, format: Format) -> tuple[Any, Grid]:
    """The code of `x`, and the grid of a block with these two extremes."""
    limit, scale = scales.plain_limit(format), format.scale and replace(format.scale, block=ROW)
    format = replace(format, scale=scale, outer=format.outer and ROW)
    if limit and not given.arrays():
        dtype = scales.FP8.get(format.element, jnp.int8)  # type: ignore[arg-type]
        peak = jnp.abs(extremes).max()
        code = lax.bitcast_convert_type(to_codes(x, peak, limit, dtype), format.element.dtype)
        return code, Grid(join(step_of(peak, limit)))
    grid = jax.tree.map(lambda value: value.reshape(1, 1), given)
    grid = grid if given.scale is not None else codec.fit(extremes.reshape(1, 2), format, grid)
    return codec.encode(x.reshape(1, 1), format, grid), grid


class Extremes:
    """A running minimum and maximum in each lane, which start at 0 and propagate NaN.

    As signed integers the largest positive float wins, and as unsigned the most negative. So
    `bits` can be combined by `IrValue.max`. A symmetric format needs only the greatest magnitude.
    """

    def __init__(self, f: Function, format: Format) -> None:
        bottom, top = format.element.range
        starts = [(0, I32)] + [(2**31, U32)] * bool(bottom != -top or format.offset)
        self._bests = [f.variable(f.constant(*start, f.lanes)) for start in starts]

    def add(self, x: IrValue) -> None:
        for best in self._bests:
            bits = x.view(best.dtype)
            best.set(best.get().max(bits if len(self._bests) > 1 else bits & 0x7FFFFFFF))

    def bits(self) -> list[IrValue]:
        return [best.get() for best in self._bests]


class Rounder:
    """Fits a grid in each lane from `Extremes.bits`, and rounds to it. `early` holds the fit."""

    def __init__(
        self, rounding: Rounding, bits: Sequence[IrValue], given: dict[str, IrValue]
    ) -> None:
        format, pair = rounding.format, np.array([bits[-1].view(F32), bits[0].view(F32)], object)
        self._staged = Staged(round_entry, (pair, Grid(**given), pair[0]), True, format=format)
        self._limit = scales.plain_limit(format) if format.integer and not given else None
        self.grid: Grid = self._staged(pair[0])[1]
        self.early = list(self._staged.early)
        if self._limit:
            inverse = pair[1].f.constant(self._limit, F32) / pair[1]
            self.early.append((pair[1] < 2.0**100).where(inverse, np.nan))

    def code(self, x: IrValue) -> IrValue:
        """Rounds each lane to its own grid."""
        early = self.early
        if not self._limit:
            return self._staged(x, early)[0]
        estimate, sure = _estimate(x, early[-1])
        code = x.f.variable(estimate)
        with x.f.when(sure ^ 1, rarely=True):
            code.set(self._staged(x, early)[0])
        return code.get()

    def store(self, floats: Pointer, to: Pointer, count: int, early: Sequence[IrValue]) -> None:
        """Rounds `count` floats, a whole number of vectors, to the grid of `early`."""
        f = floats.f

        def exactly() -> None:
            for i in f.loop(count, f.lanes):
                (to + i).store(self._staged((floats + 4 * i).load(F32, f.lanes), early)[0])

        if not self._limit:
            return exactly()
        estimate, sure = _estimate(floats.load(F32, count), early[-1].lane(0))
        to.store(estimate)
        with f.when(sure ^ 1, rarely=True):
            exactly()


def _estimate(x: IrValue, inverse: IrValue) -> tuple[IrValue, IrValue]:
    """Rounds by a reciprocal. Returns the codes, and whether all are safely far from a tie."""
    rounded = x.fma(inverse, MAGIC)
    distances = pieces(x.fma(inverse, MAGIC - rounded).apply("fabs").view(I32), x.f.lanes)
    worst = functools.reduce(IrValue.max, distances).view(F32)  # As an integer, a NaN is greatest.
    return rounded.view(I32).cast(I8), (worst < _SURE).reduce("and")


def _extremes(
    f: Function, format: Format, floats: Pointer, size: IrValue, step: int, count: IrValue
) -> list[IrValue]:
    """The `Extremes.bits` of `count` blocks, with one block in each lane."""
    line, types = 4 * f.lanes, [x.dtype for x in Extremes(f, format).bits()]
    tiles = [f.local(line * f.lanes) for _ in types]
    for i in f.loop(count):
        extremes = Extremes(f, format)
        for term in f.loop(size, step):
            for x in pieces((floats + 4 * (i * size + term)).load(F32, step), f.lanes):
                extremes.add(x)
        for tile, bits in zip(tiles, extremes.bits(), strict=True):
            (tile + line * i).store(bits)
    return [
        fold([(tile + line * i).load(dtype, f.lanes).frozen() for i in range(f.lanes)], IrValue.max)
        for tile, dtype in zip(tiles, types, strict=True)
    ]


@routine
def round_rows(f: Function, rounding: Rounding) -> None:
    """Rounds `count` rows of `padded` floats to `codes`, one to a byte, and writes their grid.

    A row without blocks is a multiple of four vectors long. The arrays are dense, and a vector may
    be written past their ends.
    """
    lanes, fixed, given = f.lanes, rounding.block, {}
    size = f.integer(fixed or f.size("padded"))
    blocks, step = f.size("count") * f.size("padded") // size, math.gcd(fixed or 0, 4 * lanes)
    for name, dtype in rounding.outside:
        given[name] = (f.buffer(name) + dtype.itemsize * f.size("entry")).load(dtype).splat(lanes)
    for first in f.loop(blocks, lanes):
        floats, count = f.buffer("floats") + 4 * first * size, (blocks - first).min(lanes)
        bits = [f.constant(0, I32, lanes)]
        if rounding.inside:
            bits = _extremes(f, rounding.format, floats, size, step, count)
        rounder = Rounder(rounding, bits, given)
        for name, dtype in rounding.inside:
            (f.buffer(name) + dtype.itemsize * first).store(getattr(rounder.grid, name))
        kept = [x.cast(U8) if x.dtype.kind == "b" else x for x in rounder.early]
        slots = [f.local(8 * lanes) for _ in kept]
        for slot, x in zip(slots, kept, strict=True):
            slot.store(x)
        for i in f.loop(count):
            early = [
                (slot + x.dtype.itemsize * i).load(stored.dtype).cast(x.dtype).splat(lanes)
                for slot, stored, x in zip(slots, kept, rounder.early, strict=True)
            ]
            for term in f.loop(size, step):
                to = f.buffer("codes") + ((first + i) * size + term)
                rounder.store(floats + 4 * (i * size + term), to, step, early)
