"""Describes a product's operands to the kernels: static properties, and named arrays and sizes."""

import math
from typing import Any

import jax
import numpy as np

from jaxquant.backends.base import Floats, Quantized
from jaxquant.backends.cpu import rounding as quantizer
from jaxquant.backends.cpu.codes import Codes
from jaxquant.backends.cpu.ir import Function, routine
from jaxquant.backends.cpu.isa import Isa
from jaxquant.backends.cpu.launch import LINE, Phase, Scratch, launch, round_up
from jaxquant.backends.cpu.matrix import TERMS_BYTES, GridParameter, Matrix
from jaxquant.backends.cpu.rounding import Rounding, round_rows
from jaxquant.backends.cpu.views import ViewKind, kind_of, load, values_of
from jaxquant.formats import Format, Grid, blocks
from jaxquant.strided import Strided

Values = dict[str, Any]
# The floats that are rounded at a time, to stay in the first cache.
_FLOATS_AT_ONCE = 4096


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


def fresh(
    isa: Isa, rounding: Rounding, outside: Values, k: int, padded: int, *rest: Any
) -> tuple[Matrix, Values]:
    """Codes that the kernel has just made, a group at a time."""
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
    return matrix, values | _decoded(isa, rest[0], k, padded)


@routine
def _quantize(f: Function, view: ViewKind, rounding: Rounding) -> None:
    """A phase, whose units are `height` rows of one entry."""
    m, k, padded, height = (f.size(name) for name in ("m", "k", "padded", "height"))
    groups, block = (m + height - 1) // height, rounding.block
    # Each result's name, the bytes of a value, and the values of a row: kept, and made.
    arrays: list[Any] = [("codes", 1, k, padded)]
    counts = ((k + (block - 1)) // block, padded // block) if block else (k // k, k // k)
    arrays += [(name, dtype.itemsize, *counts) for name, dtype in rounding.inside]
    for unit in f.loop(f.size("stop"), start=f.size("start")):
        entry, row = unit // groups, unit % groups * height
        place = {"entry": entry, "row": row, "count": (m - row).min(height)}
        f.call(load, view, **place)
        f.call(round_rows, rounding, **place)
        for i in f.loop(place["count"]):
            for name, size, kept, made in arrays:
                to = f.buffer(f"out.{name}") + (entry * m + row + i) * kept * size
                f.copy(to, f.buffer(name) + i * made * size, kept * size)


def quantize(
    isa: Isa, rounding: Rounding, view: Strided, x: Floats, matrix: jax.Array
) -> Quantized:
    """Rounds `x`, which is `matrix`, as a call of its own."""
    (batch, m, k), format = matrix.shape, rounding.format
    padded = round_up(k, rounding.block or 4 * isa.lanes)
    outside = quantizer.outside_values(rounding, matrix, x.given)
    height = height_for(isa, view, padded)
    values = loaded(isa, view, padded) | _rounded(isa, rounding, outside, padded)
    values |= {"m": m, "k": k, "padded": padded, "height": height}
    values["out.codes"] = jax.ShapeDtypeStruct(matrix.shape, format.element.dtype)
    shape = batch, m, padded // (rounding.block or padded)
    values |= {f"out.{name}": jax.ShapeDtypeStruct(shape, dtype) for name, dtype in rounding.inside}
    phase = Phase(_quantize(isa, kind_of(view), rounding), batch * -(-m // height))
    found = launch([phase], values, matrix.size)
    grid = Grid(**outside, **{name: found[f"out.{name}"] for name, _ in rounding.inside})
    return Quantized(format, found["out.codes"], grid, packed=False)


def block_of(format: Format, k: int) -> int | None:
    """The largest power of two, up to 256, within which no parameter changes; None for a row."""
    lengths = [block[-1] for block in format.blocks.values() if block[-1] and block[-1] < k]
    floats = format.offset and not format.offset.is_zero_point
    return math.gcd(256, *lengths) if lengths or floats else None
