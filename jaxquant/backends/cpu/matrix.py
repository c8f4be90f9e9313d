"""How the CPU kernels address a quantized matrix: its rows of codes, scales and offsets.

An operand is a stack of *entries*, each a matrix. Kernels take its rows a *group* at a time, as
many as a vector has lanes. `parameters` decodes a group's scales and offsets, whatever their
format, into float32 arrays, so that the products know only those.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.backends.cpu.codes import Codes, bytes_of
from jaxquant.backends.cpu.floats import BF16, F16
from jaxquant.backends.cpu.ir import F32, F64, I32, I64, U32, Function, IrValue, Pointer, routine
from jaxquant.backends.cpu.tracing import traced
from jaxquant.backends.cpu.vectors import spread
from jaxquant.formats import Format, Grid, codec, scales
from jaxquant.formats.rounding import Step, exponent_of, power_of_two

# Byte offsets in `terms`, a group's record of per-row values. Each is a vector: the two factors of
# a row's scale (see `Step`), its zero point, and the sum of its bytes.
FINE, COARSE, ZERO, SUM, TERMS_BYTES = 0, 128, 256, 320, 384
# If a row's scales pass 2**±_SAFE, a power of two moves from them to COARSE. Then no product of two
# scales and a block's sum leaves float32's range unless the result does.
_SAFE = 40
# The prefetch distance for parameters, which are read in bursts that hardware does not predict.
_AHEAD = 2048
_WIDE_RANGE = F32, BF16, np.dtype(jnp.float8_e8m0fnu)


class GridParameter(NamedTuple):
    """An array of a `Grid`, and how many rows and terms share each value; None for all."""

    name: str
    dtype: np.dtype
    rows: int | None
    terms: int | None


@dataclasses.dataclass(frozen=True)
class Matrix:
    """The compile-time properties of a quantized operand.

    Attributes:
        block: The terms that a kernel scales alike, a power of two. None scales whole rows.
        integer: Whether its levels are multiplied as bytes, or else as floats.
        real: The float type of the scales in `terms`.
        scattered: Whether `starts` says where each entry's codes begin.
    """

    format: Format
    codes: Codes
    parameters: tuple[GridParameter, ...]
    block: int | None
    integer: bool
    real: np.dtype = F32
    scattered: bool = False

    @property
    def unit(self) -> float:
        """The constant factor, beside the scale, that turns decoded levels into values."""
        if not self.integer:
            return self.codes.float_unit
        point = self.format.integer.point if self.format.integer else 0
        return 2.0**-point / self.bytes.times

    @property
    def bytes(self) -> Any:
        return bytes_of(self.codes.element)

    @property
    def has_offset(self) -> bool:
        return bool(self.format.offset or (self.integer and self.bytes.excess))

    @property
    def has_zero_point(self) -> bool:
        return self.has_offset and (not self.format.offset or self.format.offset.is_zero_point)

    @property
    def scales_in_place(self) -> bool:
        """Whether its only parameter is a float16 for each block, which needs no decoding."""
        only = (GridParameter("scale", F16, 1, self.block),)
        plain = self.integer and self.unit == 1 and not self.has_offset
        return bool(self.block and plain and self.parameters == only)

    def start(self, f: Function, entry: IrValue, size: IrValue) -> IrValue:
        """The offset of an entry's codes, which take `size` bytes unless they are scattered."""
        return (f.buffer("starts") + 8 * entry).load(I64) if self.scattered else entry * size

    def rows(self, f: Function, entry: IrValue, row: IrValue, count: Any, of: str = "") -> Pointer:
        """Points to the codes of `count` rows, each of which may be read for `reach` bytes.

        Such reads overrun a row, so rows near the array's end are first copied to `spare`.
        """
        stride, spare = f.size(of + "row_bytes"), f.buffer(of + "spare")
        offset = self.start(f, entry, f.size(of + "rows") * stride) + row * stride
        codes = f.variable(f.buffer(of + "codes") + offset)
        left = f.size(of + "codes_bytes") - offset
        with f.when(left < stride * (count - 1) + f.size(of + "reach")):
            f.copy(spare, codes.get(), left)
            codes.set(spare)
        return codes.get()

    def floats(
        self, at: Pointer, row: IrValue, term: IrValue, masked: bool, of: str = ""
    ) -> list[IrValue]:
        """Dequantizes the span at `at`, from `term` on, except for its row's scale in `terms`.

        `row` counts within the group whose `parameters` were decoded, under the prefix `of`. If
        `masked`, codes past K might not be finite, and are ignored.
        """
        f, span = at.f, self.codes.span(at.f.lanes)

        def array(name: str, places: list[int]) -> IrValue:
            assert self.block
            start = f.buffer(of + name) + row * f.size(of + "block_bytes")
            return spread(start + 4 * (term // self.block), [p // self.block for p in places])

        def adjust(levels: IrValue, places: list[int]) -> IrValue:
            if not self.block:
                zero = f.buffer(of + "terms") + (ZERO + 4 * row)
                return levels - zero.load(I32).cast(F32) if self.has_offset else levels
            if self.has_zero_point:
                return (levels - array("offsets", places)) * array("scales", places)
            if self.has_offset:
                return levels.fma(array("scales", places), array("offsets", places))
            return levels * array("scales", places)

        valid = f.size("k") - term if masked else None
        return self.codes.floats(at, adjust, min(self.block or span, span), valid)


def grid_step(grid: Grid, format: Format) -> Step:
    one = jnp.ones((), jnp.float32)
    return codec.block_step(format, grid.scale, grid.outer) if format.scale else Step(one, one)


def _scale(grid: Grid, format: Format) -> tuple[jax.Array, list[jax.Array]]:
    """Returns a block's scale, right unless a factor is extreme, and the factors that may be."""
    factors = [x for x in (grid.scale, grid.outer) if x is not None]
    risky = [scales.read(x) for x in factors if x.dtype in _WIDE_RANGE]
    if format.divided:
        return scales.read(grid.scale) / scales.read(grid.outer), risky
    return math.prod(map(scales.read, factors) if risky else grid_step(grid, format)), risky  # type: ignore[return-value]


def _offset(grid: Grid, format: Format) -> jax.Array:
    zero_point = format.offset and format.offset.is_zero_point
    return codec.block_offset(format, grid).astype(jnp.int32 if zero_point else jnp.float32)


def _power(peak: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The power of two to divide `peak` by to bring it within 2**±_SAFE, and its inverse."""
    exponent = jnp.where((peak > 0) & (peak < jnp.inf), exponent_of(peak), 0)
    excess = jnp.clip(exponent - jnp.clip(exponent, -_SAFE, _SAFE), -126, 126)
    return power_of_two(excess, jnp.float32), power_of_two(-excess, jnp.float64)


def _read(f: Function, p: GridParameter, index: IrValue, lanes: int) -> IrValue:
    at = f.buffer(p.name) + p.dtype.itemsize * index
    (at + _AHEAD).prefetch(2)
    return at.load_first(f.size(f"{p.name}_size") - index, p.dtype, lanes)


def _index(f: Function, p: GridParameter, row: IrValue) -> IrValue:
    start = f.size("entry") * f.size(f"{p.name}_entry")
    return start if p.rows is None else start + row // p.rows * f.size(f"{p.name}_row")


def _zero_point(matrix: Matrix, grid: Grid, f: Function) -> IrValue:
    """The zero point, in the units of the decoded levels."""
    zero = f.constant(0, I32, f.lanes)
    if matrix.format.offset:
        zero = traced(_offset, grid, format=matrix.format)
    return zero * matrix.bytes.times - matrix.bytes.excess if matrix.integer else zero


def _whole_rows(f: Function, matrix: Matrix) -> None:
    """Fills `terms` for a matrix without blocks, with one row in each lane."""
    row, terms, arrays = f.size("row"), f.buffer("terms"), {}
    for p in matrix.parameters:
        if p.rows == 1:
            arrays[p.name] = _read(f, p, _index(f, p, row), f.lanes)
            continue
        each = f.local(p.dtype.itemsize * f.lanes)
        for i in f.loop(f.lanes):
            (each + p.dtype.itemsize * i).store(_read(f, p, _index(f, p, row + i), 1))
        arrays[p.name] = each.load(p.dtype, f.lanes)
    one, grid = f.constant(1, F32, f.lanes), Grid(**arrays)
    fine, coarse = traced(grid_step, grid, format=matrix.format) if arrays else (one, one)
    (terms + FINE).store((fine * matrix.unit).cast(matrix.real))
    (terms + COARSE).store(coarse.splat(f.lanes).cast(matrix.real))
    if matrix.has_offset:
        (terms + ZERO).store(_zero_point(matrix, grid, f))


def _blocks(f: Function, matrix: Matrix, i: IrValue) -> Iterator[tuple[IrValue, Grid, IrValue]]:
    """Loops over row `i`'s blocks, one to a lane. Yields a byte offset, a grid and a lane mask."""
    assert matrix.block
    starts = {p.name: _index(f, p, f.size("row") + i) for p in matrix.parameters}
    for at in f.loop(f.size("block_bytes"), 4 * f.lanes):
        first, arrays = at // 4, {}
        for p in matrix.parameters:
            ratio = p.terms // matrix.block if p.terms else 2**40
            found = _read(f, p, starts[p.name] + first // ratio, max(f.lanes // ratio, 1))
            arrays[p.name] = found.shuffle(lane // ratio for lane in range(f.lanes))
        exists = f.constant(range(f.lanes), I32) < (f.size("blocks") - first).cast(I32)
        yield i * f.size("block_bytes") + at, Grid(**arrays), exists


def _store(
    matrix: Matrix, at: IrValue, grid: Grid, exists: IrValue, scale: IrValue, shrink: Any
) -> list[IrValue]:
    f = at.f
    scale = exists.where(scale * matrix.unit, 0)
    (f.buffer("scales") + at).store(scale)
    if matrix.has_zero_point:
        offset = _zero_point(matrix, grid, f).cast(F32)
        offset = (0 - offset) * scale if matrix.integer else offset
    elif matrix.has_offset:
        offset = traced(_offset, grid, format=matrix.format) * shrink
        offset = scale.fma(matrix.bytes.excess, offset) if matrix.integer else offset
    else:
        return [scale]
    (f.buffer("offsets") + at).store(offset := exists.where(offset, 0))
    return [scale, offset]


@routine
def _extreme_blocks(f: Function, matrix: Matrix) -> None:
    """As `parameters`, for scales of any size. float64 holds the product of a step's factors."""

    def wide(grid: Grid) -> IrValue:
        fine, coarse = traced(grid_step, grid, format=matrix.format)
        return fine.cast(F64) * coarse.cast(F64)

    for i in f.loop(f.size("count")):
        peak = f.variable(f.constant(0, I64, f.lanes))
        for _, grid, exists in _blocks(f, matrix, i):
            sizes = [wide(grid)]
            if matrix.has_offset and not matrix.has_zero_point:
                sizes.append(traced(_offset, grid, format=matrix.format).cast(F64))
            for size in sizes:
                peak.set(peak.get().max(exists.where(size.apply("fabs").view(I64), 0)))
        power, shrink = traced(_power, peak.get().reduce("smax").view(F64))
        (f.buffer("terms") + (COARSE + 4 * i)).store(power)
        for at, grid, exists in _blocks(f, matrix, i):
            _store(matrix, at, grid, exists, (wide(grid) * shrink).cast(F32), shrink.cast(F32))


@routine
def _plain_blocks(f: Function, matrix: Matrix) -> None:
    """As `parameters`, unless scales are extreme.

    Bit 0 of the word at `found` is set if they are, and bit 1 if any result is huge or NaN.
    """
    one = f.constant(1, F32, f.lanes)
    for factor in (FINE, COARSE):
        (f.buffer("terms") + factor).store(one)
    bounds = [np.float32(2.0**n).view(np.uint32).item() for n in (-_SAFE, _SAFE, 100)]
    least, most, stored = (f.variable(f.constant(bound, U32, f.lanes)) for bound in bounds)
    for i in f.loop(f.size("count")):
        for at, grid, exists in _blocks(f, matrix, i):
            scale, risky = one, []
            if grid.arrays():
                scale, risky = traced(_scale, grid, format=matrix.format)
            for factor in risky:
                size = exists.where(factor.view(U32) & 0x7FFFFFFF, 0)
                least.set(least.get().min(size - 1))  # 0 wraps, as it is harmless.
                most.set(most.get().max(size))
            for x in _store(matrix, at, grid, exists, scale, 1):
                stored.set(stored.get().max(x.view(U32) & 0x7FFFFFFF))
    extreme = least.get().differs(bounds[0]) | most.get().differs(bounds[1])
    flags = extreme.cast(I32) | stored.get().differs(bounds[2]).cast(I32) << 1
    f.buffer("found").store(flags.reduce("or"))


@routine
def parameters(f: Function, matrix: Matrix) -> None:
    """Decodes the scales and offsets of `count` rows, from `row` of `entry` on.

    It fills `terms`. With blocks it also fills `scales` and `offsets`, whose rows are
    `block_bytes` apart and end in zeros. For bytes, an offset is what a block adds to each scaled
    byte. For floats it is as the format has it.
    """
    if not matrix.block:
        return _whole_rows(f, matrix)
    f.call(_plain_blocks, matrix, found=(found := f.local(4)))
    if any(p.dtype in _WIDE_RANGE for p in matrix.parameters if p.name in ("scale", "outer")):
        with f.when((found.load(I32) & 1).differs(0)):
            f.call(_extreme_blocks, matrix)


def scales_in_place(f: Function, entry: IrValue, row: IrValue) -> Pointer:
    """Points to a group's first stored scale, and sets the scales in `terms` to 1."""
    for factor in (FINE, COARSE):
        (f.buffer("terms") + factor).store(f.constant(1, F32, f.lanes))
    at = f.buffer("scale") + 2 * (entry * f.size("scale_entry") + row * f.size("scale_row"))
    for line in f.loop(2 * f.lanes * f.size("scale_row"), 64):
        (at + _AHEAD + line).prefetch(2)
    return at


def dense_parameters(f: Function, matrix: Matrix, **place: Any) -> IrValue:
    """As `parameters`, but it returns how far apart the rows are, and they may not end in zeros.

    Short rows waste lanes, so if the arrays are `dense` the group is decoded as one long row. A row
    is then padded by the next one's values. Those multiply zeros, which is harmless unless they are
    huge or NaN. In that case `parameters` decodes the group again.
    """
    padded, blocks, found = f.size("block_bytes"), f.size("blocks"), f.local(4)
    found.store(f.constant(1, I32))
    if matrix.block:
        with f.when(f.size("dense").differs(0)):
            size = 4 * blocks * (place["count"] - 1) + padded
            as_one = {"count": 1, "blocks": blocks * place["count"], "block_bytes": size}
            f.call(_plain_blocks, matrix, found=found, **place | as_one)
    with f.when(failed := found.load(I32).differs(0)):
        f.call(parameters, matrix, **place)
    return failed.where(padded, 4 * blocks)
