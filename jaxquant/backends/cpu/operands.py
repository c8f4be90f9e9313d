"""Describes a product's operands to the kernels: static properties, and named arrays and sizes.

An operand that the product cannot round as it goes is rounded here, in a call of its own.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.backends.base import Declined, Floats, Operand, Quantized, Target
from jaxquant.backends.cpu.codes import Codes
from jaxquant.backends.cpu.ir import Function, routine
from jaxquant.backends.cpu.isa import Isa
from jaxquant.backends.cpu.launch import LINE, Phase, Scratch, launch, round_up
from jaxquant.backends.cpu.matrix import TERMS_BYTES, GridParameter, Matrix
from jaxquant.backends.cpu.rounding import Rounding, round_rows, rounding_for
from jaxquant.backends.cpu.views import ViewKind, kind_of, load, row_groups, values_of, view_of
from jaxquant.backends.xla import Xla
from jaxquant.contraction import Contraction, Shape
from jaxquant.formats import Format, Grid, blocks, codec
from jaxquant.strided import Strided

Values = dict[str, Any]
# The floats that are rounded at a time, so that they stay in L1.
_FLOATS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class FloatRows:
    """A product's activations, still as floats, and the quantizer to apply to them, if any.

    `outside` holds the parameters that the kernel does not fit. `one_grid` says that they are all
    the parameters, and are the same for the whole batch.
    """

    view: Strided
    format: Format | None = None
    rounding: Rounding | None = None
    outside: Values = dataclasses.field(default_factory=dict)
    one_grid: bool = False


def _sizes(isa: Isa, matrix: Matrix, shapes: Iterable[Shape], k: int, padded: int) -> Values:
    """The sizes and strides of a matrix's parameters, and scratch to decode those of one group."""
    size = 4 * round_up(padded // (matrix.block or padded), isa.lanes)
    values = {"terms": Scratch(TERMS_BYTES), "blocks": -(-k // (matrix.block or k))}
    for p, (entries, rows, row) in zip(matrix.parameters, shapes, strict=True):
        values |= {f"{p.name}_size": entries * rows * row, f"{p.name}_entry_size": rows * row}
        values |= {f"{p.name}_entry": rows * row * (entries > 1), f"{p.name}_row": row}
    decoded = Scratch(size * isa.lanes)
    return values | {"block_bytes": size, "scales": decoded, "offsets": decoded}


def from_codes(
    isa: Isa, x: Quantized, k: int, padded: int, phases: int, *rest: Any
) -> tuple[Matrix, Values]:
    """The `Matrix` and arguments for stored codes. `rest` has the other fields of `Matrix`."""
    format, block = x.format, rest[0]
    width, (_, rows, row_bytes) = format.bits if x.packed else 8, x.codes.shape
    reach = padded * width // 8 + LINE
    values = {"codes": x.codes, "codes_bytes": x.codes.size, "rows": rows, "row_bytes": row_bytes}
    values |= {"reach": reach, "spare": Scratch(row_bytes * isa.lanes + reach)}
    shapes, dense = {}, True
    for name, (height, length) in format.blocks.items():
        array = getattr(x.params, name)
        array = array.reshape((1,) * (3 - array.ndim) + array.shape)
        length = length if array.shape[2] > 1 else None
        if length and (length // block).bit_count() > 1:
            array, length = blocks.refine(array, (1, length), (1, block), (1, 1, k)), block
        height = height if array.shape[1] > 1 else None
        shapes[GridParameter(name, np.dtype(array.dtype), height, length)] = array.shape
        values[name] = array
        filled = height == 1 and length and array.shape[2] * length == round_up(k, block)
        dense &= bool(filled or not (height or length))
    matrix = Matrix(format, Codes(format.scalar, width, phases), tuple(shapes), *rest)
    return matrix, values | {"dense": int(dense)} | _sizes(isa, matrix, shapes.values(), k, padded)


def loaded(isa: Isa, x: FloatRows, padded: int) -> Values:
    """The arguments and scratch for loading `height` rows at a time, and for rounding them."""
    kind, lanes = kind_of(x.view), isa.lanes
    height = lanes if kind.across else min(max(_FLOATS_AT_ONCE // padded, 1), lanes)
    values = values_of(x.view) | x.outside | {"height": height, "row_bytes": padded}
    values["floats"] = Scratch(kind.word.itemsize * (padded * height + lanes))
    if x.rounding:
        count = lanes * (padded // (x.rounding.block or padded) + 1)
        values |= {name: Scratch(count * dtype.itemsize) for name, dtype in x.rounding.inside}
    return values | {"codes": Scratch(padded * lanes + LINE)}


def of_rows(
    isa: Isa, x: FloatRows | Quantized, k: int, padded: int, *rest: Any
) -> tuple[Matrix | None, Values]:
    """The `Matrix` (None if unrounded) and arguments for activations, as codes or as floats."""
    if isinstance(x, Quantized):
        return from_codes(isa, x, k, padded, 1, *rest)
    if x.rounding is None:
        return None, loaded(isa, x, padded)
    format, block, outside, inside = x.rounding
    fitted: Shape = 1, isa.lanes, padded // (block or padded)
    shapes = {GridParameter(name, dtype, 1, block): fitted for name, dtype in inside}
    shapes |= {GridParameter(name, t, None, None): x.outside[name].shape for name, t in outside}
    matrix = Matrix(format, Codes(format.scalar, 8), tuple(shapes), *rest)
    return matrix, loaded(isa, x, padded) | _sizes(isa, matrix, shapes.values(), k, padded)


@routine
def _quantize(f: Function, view: ViewKind, rounding: Rounding) -> None:
    """The phase that quantizes an operand. A unit is `height` rows of one entry."""
    k, padded, block = f.size("k"), f.size("padded"), rounding.block
    # Each result's name, the bytes of a value, and the values in a row: stored, and with padding.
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


def _rows(c: Contraction, side: int, x: Floats, rounding: Rounding) -> FloatRows:
    """Describes floats to round. XLA fits the `outside` parameters, and drops the unused rest."""
    view, shape = view_of(c, x.values, side, x.source), (c.matrix_shape(side)[0], 1, 1)
    format, types = rounding.format, rounding.outside
    grid = codec.fit(c.matrix(x.values, side), format, x.given).arrays() if types else {}
    outside = {name: jnp.broadcast_to(grid[name], shape).astype(dtype) for name, dtype in types}
    scalars = {name for name, value in x.given.arrays().items() if np.size(value) == 1}
    alike = shape[0] == 1 or outside.keys() <= scalars
    return FloatRows(view, format, rounding, outside, alike and not rounding.inside)


def quantized(isa: Isa, c: Contraction, side: int, x: Operand) -> Quantized:
    """Quantizes one side in a custom call of its own, or with XLA if no kernel can."""
    if isinstance(x, Quantized):
        return x
    batch, m, k = c.matrix_shape(side)
    if isinstance(rounding := rounding_for(x, k), Declined):
        return Xla().quantizer(c, side, x, Target("cpu")).run(x)
    rows, padded = _rows(c, side, x, rounding), round_up(k, rounding.block or 4 * isa.lanes)
    values = loaded(isa, rows, padded) | {"m": m, "k": k, "padded": padded}
    values["out.codes"] = jax.ShapeDtypeStruct((batch, m, k), rounding.format.element.dtype)
    shape = batch, m, padded // (rounding.block or padded)
    values |= {f"out.{name}": jax.ShapeDtypeStruct(shape, dtype) for name, dtype in rounding.inside}
    phase = Phase(_quantize(isa, kind_of(rows.view), rounding), batch * -(-m // values["height"]))
    found = launch([phase], values, batch * m * k)
    grid = Grid(**rows.outside, **{name: found[f"out.{name}"] for name, _ in rounding.inside})
    return Quantized(rounding.format, found["out.codes"], grid, packed=False)


def as_rows(isa: Isa, c: Contraction, side: int, x: Operand) -> FloatRows | Quantized:
    """Prepares one side as activations. It stays as floats if the product itself can round it."""
    if isinstance(x, Quantized):
        return x
    if x.format is None:
        return FloatRows(view_of(c, x.values, side, x.source))
    rounding = rounding_for(x, c.k)
    if isinstance(rounding, Declined) or (rounding.block or 1).bit_count() > 1:
        return quantized(isa, c, side, x)
    return _rows(c, side, x, rounding)


def block_of(format: Format, k: int) -> int | None:
    """The largest power of two up to 256 that divides all block lengths; None if scaled by rows."""
    lengths = [block[-1] for block in format.blocks.values() if block[-1] and block[-1] < k]
    floats = format.offset and not format.offset.is_zero_point
    return math.gcd(256, *lengths) if lengths or floats else None
