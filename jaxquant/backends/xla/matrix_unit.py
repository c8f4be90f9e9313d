"""On an accelerator, formats with no 8-bit product are decoded and multiplied once.

XLA cannot scale inside a product, and a product for each block would leave the matrix unit idle.
So scales that vary along K go into the operands, and one that a whole row shares is applied to the
result. What is left is often exact in bfloat16: any 8-bit code, MX, and nvfp4.

    >>> [exact_in_bfloat16(Format.parse(f), 256) for f in ("int8", "mxfp8", "nvfp4", "int4/128")]
    [True, True, True, False]
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxquant.backends.base import Operand, Target
from jaxquant.backends.int8_form import Rounded, block_length
from jaxquant.backends.traits import units
from jaxquant.backends.xla import fused
from jaxquant.backends.xla.blocks import Products
from jaxquant.backends.xla.operands import Side, sides_of
from jaxquant.backends.xla.routes import MAX_SHIFTED_TERMS, excess_power
from jaxquant.backends.xla.rows import rescaled
from jaxquant.contraction import Contraction
from jaxquant.formats import Codebook, Float, Format, Integer, blocks, codec, packing, scales
from jaxquant.formats.floats import exponent_of, invert, power_of_two
from jaxquant.formats.rounding import Step

_BFLOAT16_BITS = 8
# The significant bits that multiplying by a scale of each type adds.
_SCALE_BITS = {"e8m0": 0, "e5m2": 3, "e4m3": 4}
_E2M1 = Float(2, 1)
# From this many rows on both sides, a product no longer waits on memory.
_LONG_SIDE = 256
Formats = Sequence[Format | None]


def level_bits(format: Format) -> int:
    """At least the significant bits of any level, less its zero point."""
    element, offset = format.element, format.offset
    if isinstance(element, Float):
        return element.mantissa + 1
    if isinstance(element, Codebook):
        levels = np.array(element.levels, np.float32)
        return _BFLOAT16_BITS if (levels.astype(jnp.bfloat16) == levels).all() else 24
    assert format.integer is not None
    return (
        32 if offset and offset.dtype == "s32" else format.integer.bits + bool(format.integer.shift)
    )


def _shared(format: Format, k: int) -> str | None:
    """Which parameter a whole row shares, and can be applied to the result."""
    if format.scale is None or (format.offset and not format.offset.is_zero_point):
        return None
    if not block_length(dataclasses.replace(format, offset=None), k, "floats"):
        return "scale"
    floats = format.scale.dtype in scales.FLOAT_TYPES
    return "outer" if format.outer and not format.outer[-1] and floats else None


def exact_in_bfloat16(format: Format, k: int) -> bool:
    """Whether `decoded` values are."""
    bits, shared = level_bits(format), _shared(format, k)
    if format.scale and shared != "scale":
        biased = format.offset and not format.offset.is_zero_point
        if biased or (format.outer and not shared) or format.scale.dtype not in _SCALE_BITS:
            return False
        bits += _SCALE_BITS[format.scale.dtype]
    return bits <= _BFLOAT16_BITS


def row_step(x: Rounded) -> tuple[Rounded, Step | None]:
    """Takes out of `x` the scale that each whole row shares, as (..., rows, 1), if there is one."""
    format, grid, shared = x.format, x.grid, _shared(x.format, x.shape[-1])
    if shared is None:
        return x, None
    assert format.scale is not None
    one = jnp.ones((1,) * len(x.shape), jnp.float32)
    if shared == "scale":
        step, plain = codec.steps(format, grid, x.shape), type(format.scale)(format.scale.block)
    else:
        step, plain = codec.block_step(format, one, grid.outer), format.scale
    rest = dataclasses.replace(
        x,
        format=dataclasses.replace(format, scale=plain, outer=None, divided=False),
        grid=dataclasses.replace(grid, scale=one if shared == "scale" else grid.scale, outer=None),
    )
    return rest, Step(*(x.per_block(part, shared, None) for part in step))


class Decoded(NamedTuple):
    """An operand in its own axes, and what each of its rows is still to be multiplied by."""

    values: jax.Array
    step: Step | None = None


def decoded(side: Side, dtype: DTypeLike = jnp.float32) -> Decoded:
    """The values are float32, or `dtype` if they are levels alone, and that type holds them."""
    if side.x.format is None:
        return Decoded(side.values())
    x, step = row_step(side.rounded())
    format, integer = x.format, x.format.integer
    # XLA fuses a plain conversion into the product, but no arithmetic on bits.
    bare = _shared(side.format, side.c.k) == "scale" and exact_in_bfloat16(side.format, side.c.k)
    if bare and format.element in scales.FP8:
        values = lax.bitcast_convert_type(x.codes, scales.FP8[format.element]).astype(dtype)  # type: ignore[index]
    elif bare and integer and format.element == integer:
        zero = format.offset_block and blocks.expand(x.grid.offset, format.offset_block, x.shape)
        values = integer.decode(x.codes, dtype, zero)  # type: ignore[arg-type]
    else:
        values = codec.decode(x.codes, format, x.grid, side.c.k)
    own = functools.partial(side.c.from_matrix, side=side.side)
    return Decoded(own(values), jax.tree.map(own, step))


def by_exponent(step: Step) -> Step:
    """The same step, with all of its exponent in `coarse` as far as that stays normal."""
    exponent = exponent_of(jnp.abs(step.fine)) + exponent_of(step.coarse)
    most = jnp.finfo(step.fine.dtype).maxexp - 2
    coarse = power_of_two(jnp.clip(exponent, -most, most), step.fine.dtype)
    return Step(step.fine * (step.coarse * invert(coarse)), coarse)


def confined(c: Contraction, side: int, values: jax.Array) -> Decoded:
    """Takes a power of two out of each row that could not be summed with bare levels."""
    if values.dtype in (jnp.float16, jnp.float64):
        return Decoded(values)
    power = excess_power(values, c.contracted(side))
    return Decoded(values * invert(power).astype(values.dtype), Step(jnp.ones_like(power), power))


def _in_range(
    c: Contraction, side: int, x: Decoded, other: Step | None
) -> tuple[Decoded, Step | None]:
    """`x`, and the other side's step, so that sums leave float32's range only if results do.

    Levels by levels are small, and values by values are the result's own terms. Only levels by
    values need care.
    """
    if other and not x.step:
        return confined(c, side, x.values), by_exponent(other)
    if x.step and not other:
        fine, power = by_exponent(x.step)
        x = Decoded(x.values * power, Step(fine, jnp.ones_like(fine)))
    return x, other


def finish(c: Contraction, total: jax.Array, steps: Sequence[Step | None]) -> jax.Array:
    """Applies each side's `Decoded.step` to a result."""
    if not any(steps):
        return total.astype(c.dtype)
    ones = (jnp.ones((1,) * len(c.shape(side)), total.dtype) for side in (0, 1))
    return rescaled(c, total, *(step or Step(x, x) for step, x in zip(steps, ones, strict=True)))


def _operand_type(c: Contraction, formats: Formats) -> np.dtype:
    own = c.dtype if c.operand_dtype is None else c.operand_dtype
    if jnp.float64 in (own, c.dtype):
        return np.dtype(np.float64)
    # A model in bfloat16 expects that type's rounding.
    narrow = own == jnp.bfloat16 or all(f and exact_in_bfloat16(f, c.k) for f in formats)
    return np.dtype(jnp.bfloat16 if narrow else jnp.float32)


def _scaled_natively(c: Contraction, formats: Formats, target: Target) -> bool:
    """Whether these are MX or nvfp4 operands that the device multiplies with their scales."""

    def kind(f: Format | None) -> tuple[int, str] | None:
        if f is None or f.scale is None or f.offset or f.scale.block[:-1] != (1,):
            return None
        found = f.scale.block[-1], f.scale.dtype
        mx = found == (32, "e8m0") and (f.element in scales.FP8 or f.element == _E2M1)
        nv = found == (16, "e4m3") and f.element == _E2M1 and exact_in_bfloat16(f, c.k)
        return (f.bits, f.scale.dtype) if mx or nv else None

    if not units(target).scales or target.partitioned or not c.is_concrete or c.k % 128:
        return False
    narrow = _operand_type(c, formats) == jnp.bfloat16
    return narrow and kind(formats[0]) is not None and kind(formats[0]) == kind(formats[1])


def _scaled_dot(c: Contraction, sides: Sequence[Side]) -> jax.Array:
    codes, factors, steps = [], [], []
    for side in sides:
        x, step = row_step(side.rounded())
        shape = c.matrix_shape(side.side)
        lead = shape[1:2] if shape[0] == 1 else shape[:2]
        packed = packing.pack(x.codes, x.format.bits) if x.packed is None else x.packed
        dtype = scales.FP8.get(x.format.element, jnp.float4_e2m1fn)  # type: ignore[arg-type]
        codes.append(lax.bitcast_convert_type(packed, dtype).reshape(*lead, c.k))
        length = block_length(x.format, c.k, "floats")
        factors.append(x.per_block(x.grid.scale, "scale", length).reshape(*lead, -1))
        steps.append(jax.tree.map(functools.partial(c.from_matrix, side=side.side), step))
    last = codes[0].ndim - 1
    total = lax.scaled_dot(
        *codes,
        lhs_scale=factors[0],
        rhs_scale=factors[1],
        dimension_numbers=(((last,), (last,)), ((0,) * (last - 1),) * 2),
        preferred_element_type=c.dtype if c.dtype == jnp.bfloat16 and not any(steps) else "float32",
    )
    return finish(c, total.reshape(c.out_shape), steps)


def _two_terms(c: Contraction, operands: Sequence[jax.Array], wide: Sequence[bool]) -> jax.Array:
    """Keeps 16 bits of the `wide` operands, in one bfloat16 product that is 2 or 3 times longer."""
    high = [lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7) for x in operands]
    pairs = [high] + [
        [
            x - top if own == side else top
            for own, (x, top) in enumerate(zip(operands, high, strict=True))
        ]
        for side in (0, 1)
        if wide[side]
    ]
    lhs, rhs = (jnp.stack(terms).astype(jnp.bfloat16) for terms in zip(*pairs, strict=True))
    contracted = [(0, *(axis + 1 for axis in c.contracted(side))) for side in (0, 1)]
    batch = [tuple(axis + 1 for axis in c.batch(side)) for side in (0, 1)]
    dims = (contracted[0], contracted[1]), (batch[0], batch[1])
    return lax.dot_general(lhs, rhs, dims, lax.Precision.DEFAULT, jnp.float32)


def streamed_side(c: Contraction, formats: Formats, target: Target) -> int | None:
    """The side that a few rows meet, if `fused` must decode it for XLA to write no copy."""
    for side in (1, 0) if c.is_concrete and _operand_type(c, formats) != jnp.float64 else ():
        format, rows = formats[side], c.matrix_shape(1 - side)[1]
        if format and rows <= fused.MOST_ROWS and rows <= c.matrix_shape(side)[1]:
            fp8 = format.element in scales.FP8 and units(target).fp8 == "ocp"
            whole_bytes = format.bits == 8 and (fp8 or format.element == format.integer)
            converts = whole_bytes and not (format.offset or block_length(format, c.k, "floats"))
            return None if converts and exact_in_bfloat16(format, c.k) else side
    return None


def sums_exactly(c: Contraction, formats: Formats, target: Target) -> bool:
    """Whether these are a few rows by integers that the int8 product would first have to recode.

    `fused` then gives that product's bits.
    """

    def small(f: Format | None) -> bool:
        if f is None or not isinstance(f.element, Integer) or f.element.shift or f.element.point:
            return False
        whole_rows = _shared(f, c.k) == "scale" and not block_length(f, c.k, "floats")
        return whole_rows and exact_in_bfloat16(f, c.k)

    fits = c.is_concrete and c.k <= MAX_SHIFTED_TERMS and all(map(small, formats))
    return fits and target.platform != "tpu" and streamed_side(c, formats, target) is not None


def multiply(products: Products, c: Contraction, *operands: Operand) -> jax.Array:
    """What a kernel of `Backend.matmul` runs."""
    c, sides = sides_of(c, operands, products)
    formats, target = [x.format for x in operands], products.target
    dtype = np.dtype(np.int32) if sums_exactly(c, formats, target) else _operand_type(c, formats)
    if (side := streamed_side(c, formats, target)) is not None:
        (weight, step), other = row_step(sides[side].rounded()), decoded(sides[1 - side], dtype)
        step = jax.tree.map(functools.partial(c.from_matrix, side=side), step)
        other, step = _in_range(c, 1 - side, other, step)
        total = fused.product(c, weight, side, other.values, dtype, target)
        return finish(c, total, (other.step, step) if side else (step, other.step))
    if _scaled_natively(c, formats, target):
        return _scaled_dot(c, sides)
    wide = [bool(f and f.bits > 8 and not exact_in_bfloat16(f, c.k)) for f in formats]
    # Against many rows, a pass over the result costs more than one over an operand.
    many = c.is_concrete and min(c.matrix_shape(side)[1] for side in (0, 1)) > _LONG_SIDE
    whole = dtype == jnp.float64 or (many and c.operand_dtype == jnp.bfloat16)
    both = [
        Decoded(x.values()) if whole and not (f and f.outer) else decoded(x, dtype)
        for x, f in zip(sides, formats, strict=True)
    ]
    # Floats are changed rather than a weight's codes, whose conversion XLA would no longer fuse.
    side = formats.index(None) if None in formats else int(both[1].step is not None)
    both[side], step = _in_range(c, side, both[side], both[1 - side].step)
    both[1 - side] = both[1 - side]._replace(step=step)
    steps, total_type = [x.step for x in both], jnp.promote_types(dtype, jnp.float32)
    if dtype == jnp.bfloat16 and any(wide):
        return finish(c, _two_terms(c, [x.values.astype(total_type) for x in both], wide), steps)
    precision = None if None in formats else lax.Precision.HIGH
    if dtype == jnp.bfloat16:
        precision = lax.Precision.DEFAULT
        total_type = dtype if c.dtype == dtype and not any(steps) else total_type
    lhs, rhs = (x.values.astype(dtype) for x in both)
    precision = lax.Precision.HIGHEST if any(wide) else precision
    return finish(c, lax.dot_general(lhs, rhs, c.dimension_numbers, precision, total_type), steps)


def note_on(c: Contraction, formats: Formats, target: Target) -> str | None:
    """What the listing says."""
    if sums_exactly(c, formats, target):
        return None
    if streamed_side(c, formats, target) is not None:
        return "weights are dequantized while they are read"
    if _scaled_natively(c, formats, target):
        return "one native product with block scales"
    return f"dequantized: one product in {_operand_type(c, formats)}"
