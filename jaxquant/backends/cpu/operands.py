"""Describes a product's operands to the kernels: static properties, and named arrays and sizes.

An operand that the product cannot round as it goes is rounded here, in a call of its own.
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxquant.backends.base import Declined, Operand, Quantized, Target
from jaxquant.backends.cpu.codes import Codes
from jaxquant.backends.cpu.ir import Function, routine
from jaxquant.backends.cpu.isa import Isa
from jaxquant.backends.cpu.launch import LINE, Phase, Scratch, launch, round_up
from jaxquant.backends.cpu.matrix import TERMS_BYTES, GridParameter, Matrix
from jaxquant.backends.cpu.rounding import Rounding, outside_values, round_rows, rounding_for
from jaxquant.backends.cpu.views import ViewKind, kind_of, load, row_groups, values_of, view_of
from jaxquant.backends.xla import Xla
from jaxquant.contraction import Contraction
from jaxquant.formats import Format, Grid, blocks
from jaxquant.strided import Strided

Values = dict[str, Any]
# The floats that are rounded at a time, to stay in the first cache.
_FLOATS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class FloatRows:
    """Floats that are to be a product's rows, and what rounds them, if anything does.

    `one_grid` says that every entry, of the whole batch, is rounded alike.
    """

    view: Strided
    rounding: Rounding | None
    outside: Values
    one_grid: bool = False

    @property
    def format(self) -> Format | None:
        return self.rounding.format if self.rounding else None


def _parameter(
    name: str, shape: tuple[int, ...], rows: int | None, terms: int | None, dtype: Any
) -> tuple[GridParameter, Values]:
    sizes = {
        "size": math.prod(shape),
        "entry": math.prod(shape[1:]) * (shape[0] > 1),
        "entry_size": math.prod(shape[1:]),
        "row": shape[2],
    }
    described = GridParameter(name, np.dtype(dtype), rows, terms)
    return described, {f"{name}_{key}": size for key, size in sizes.items()}


def _decoded(isa: Isa, block: int | None, k: int, padded: int) -> Values:
    """The room for a group's decoded parameters."""
    size = 4 * round_up(padded // (block or padded), isa.lanes)
    values = {"terms": Scratch(TERMS_BYTES), "block_bytes": size, "blocks": -(-k // (block or k))}
    return values | dict.fromkeys(("scales", "offsets"), Scratch(size * isa.lanes))


def from_codes(
    isa: Isa, x: Quantized, k: int, padded: int, phases: int, *rest: Any
) -> tuple[Matrix, Values]:
    """Codes in memory, with the other fields of `Matrix` in `rest`."""
    format, block = x.format, rest[0]
    width, (_, rows, row_bytes) = format.bits if x.packed else 8, x.codes.shape
    reach = padded * width // 8 + LINE
    values = {"codes": x.codes, "codes_bytes": x.codes.size, "rows": rows, "row_bytes": row_bytes}
    values |= {"reach": reach, "spare": Scratch(row_bytes * isa.lanes + reach)}
    found, dense = [], True
    for name, (height, length) in format.blocks.items():
        array = getattr(x.params, name)
        array = array.reshape((1,) * (3 - array.ndim) + array.shape)
        length = length if array.shape[2] > 1 else None
        if length and (length // block).bit_count() > 1:
            array, length = blocks.refine(array, (1, length), (1, block), (1, 1, k)), block
        height = height if array.shape[1] > 1 else None
        described, sizes = _parameter(name, array.shape, height, length, array.dtype)
        found.append(described)
        values |= sizes | {name: array}
        filled = height == 1 and length and array.shape[2] * length == round_up(k, block)
        dense &= bool(filled or not (height or length))
    values["dense"] = int(dense)
    codes = Codes(format.element, width, phases)  # type: ignore[arg-type]
    return Matrix(format, codes, tuple(found), *rest), values | _decoded(isa, block, k, padded)


def height_for(isa: Isa, view: Strided | None, padded: int) -> int:
    """How many rows to load and round at a time."""
    if view is None or kind_of(view).across:
        return isa.lanes
    return min(max(_FLOATS_AT_ONCE // padded, 1), isa.lanes)


def loaded(isa: Isa, view: Strided, padded: int) -> Values:
    words = padded * height_for(isa, view, padded) + isa.lanes
    return values_of(view) | {"floats": Scratch(kind_of(view).word.itemsize * words)}


def _rounded(isa: Isa, rounding: Rounding, outside: Values, padded: int) -> Values:
    count = isa.lanes * (padded // (rounding.block or padded) + 1)
    values = {name: Scratch(count * dtype.itemsize) for name, dtype in rounding.inside}
    return values | outside | {"codes": Scratch(padded * isa.lanes + LINE), "row_bytes": padded}


def of_rows(
    isa: Isa, x: FloatRows | Quantized, k: int, padded: int, *rest: Any
) -> tuple[Matrix | None, Values]:
    """Codes in memory, floats, or the codes that the kernel makes of those, a group at a time."""
    if isinstance(x, Quantized):
        return from_codes(isa, x, k, padded, 1, *rest)
    rounding, outside, floats = x.rounding, x.outside, loaded(isa, x.view, padded)
    if rounding is None:
        return None, floats
    values, found = _rounded(isa, rounding, outside, padded), []
    for name, dtype in rounding.inside + rounding.outside:
        if name in outside:
            described, sizes = _parameter(name, outside[name].shape, None, None, dtype)
        else:
            shape = 1, isa.lanes, padded // (rounding.block or padded)
            described, sizes = _parameter(name, shape, 1, rounding.block, dtype)
        found.append(described)
        values |= sizes
    codes = Codes(rounding.format.element, 8)  # type: ignore[arg-type]
    matrix = Matrix(rounding.format, codes, tuple(found), *rest)
    return matrix, values | _decoded(isa, rest[0], k, padded) | floats


@routine
def _quantize(f: Function, view: ViewKind, rounding: Rounding) -> None:
    """A phase, whose units are `height` rows of one entry."""
    k, padded, block = f.size("k"), f.size("padded"), rounding.block
    # Each result's name, the bytes of a value, and the values of a row: kept, and made.
    arrays: list[Any] = [("codes", 1, k, padded)]
    counts = ((k + (block - 1)) // block, padded // block) if block else (k // k, k // k)
    arrays += [(name, dtype.itemsize, *counts) for name, dtype in rounding.inside]
    for first, place in row_groups(f):
        f.call(load, view, **place)
        f.call(round_rows, rounding, **place)
        for i in f.loop(place["count"]):
            for name, size, kept, made in arrays:
                to = f.buffer(f"out.{name}") + (first + i) * kept * size
                f.copy(to, f.buffer(name) + i * made * size, kept * size)


def quantized(isa: Isa, c: Contraction, side: int, x: Operand) -> Quantized:
    """One side, rounded as a call of its own, or by XLA if no kernel can."""
    if isinstance(x, Quantized):
        return x
    batch, m, k = c.matrix_shape(side)
    if isinstance(rounding := rounding_for(x, k), Declined):
        return Xla().quantizer(c, side, x, Target("cpu")).run(x)
    view, padded = (
        view_of(c, x.values, side, x.source),
        round_up(k, rounding.block or 4 * isa.lanes),
    )
    outside = outside_values(rounding, c.matrix(x.values, side), x.given)
    height = height_for(isa, view, padded)
    values = loaded(isa, view, padded) | _rounded(isa, rounding, outside, padded)
    values |= {"m": m, "k": k, "padded": padded, "height": height}
    values["out.codes"] = jax.ShapeDtypeStruct((batch, m, k), rounding.format.element.dtype)
    shape = batch, m, padded // (rounding.block or padded)
    values |= {f"out.{name}": jax.ShapeDtypeStruct(shape, dtype) for name, dtype in rounding.inside}
    phase = Phase(_quantize(isa, kind_of(view), rounding), batch * -(-m // height))
    found = launch([phase], values, batch * m * k)
    grid = Grid(**outside, **{name: found[f"out.{name}"] for name, _ in rounding.inside})
    return Quantized(rounding.format, found["out.codes"], grid, packed=False)


def as_rows(isa: Isa, c: Contraction, side: int, x: Operand) -> FloatRows | Quantized:
    """Floats are rounded within the product where that can be."""
    if isinstance(x, Quantized):
        return x
    view = view_of(c, x.values, side, x.source)
    if x.format is None:
        return FloatRows(view, None, {})
    rounding = rounding_for(x, c.k)
    if isinstance(rounding, Declined) or (rounding.block or 1).bit_count() > 1:
        return quantized(isa, c, side, x)
    outside = outside_values(rounding, c.matrix(x.values, side), x.given)
    scalars = {name for name, value in x.given.arrays().items() if np.size(value) == 1}
    alike = c.matrix_shape(side)[0] == 1 or outside.keys() <= scalars
    return FloatRows(view, rounding, outside, alike and not rounding.inside)


def block_of(format: Format, k: int) -> int | None:
    """The largest power of two, up to 256, within which no parameter changes; None for a row."""
    lengths = [block[-1] for block in format.blocks.values() if block[-1] and block[-1] < k]
    floats = format.offset and not format.offset.is_zero_point
    return math.gcd(256, *lengths) if lengths or floats else None
