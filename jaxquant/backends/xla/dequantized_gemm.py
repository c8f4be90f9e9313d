"""On an accelerator, formats with no 8-bit product are decoded and multiplied once.

XLA cannot scale inside a product, and a product for each block would leave the matrix unit idle.
So scales that vary along K go into the operands, and one that a whole row shares is applied to the
result.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.backends.base import Operand, Target
from jaxquant.backends.common.decoded import (
    Decoded,
    Formats,
    by_exponent,
    confined,
    decoded,
    exact_in_bfloat16,
    finish,
    row_step,
    whole_numbers,
)
from jaxquant.backends.common.int8_form import block_length
from jaxquant.backends.common.operands import Side, sides_of
from jaxquant.backends.traits import units
from jaxquant.backends.xla import gpu_gemv
from jaxquant.backends.xla.products import XlaProducts
from jaxquant.contraction import Contraction
from jaxquant.formats import Float, Format, scales
from jaxquant.formats.rounding import Step

_E2M1 = Float(2, 1)
# From this many rows on both sides, a product no longer waits on memory.
_LONG_SIDE = 256
# A reduction spends one operation on each weight for each row. With more rows than this, that
# takes longer than writing a decoded copy and reading it back.
_MOST_ROWS = 16


def _operand_type(c: Contraction, formats: Formats) -> np.dtype:
    own = c.dtype if c.operand_dtype is None else c.operand_dtype
    if jnp.float64 in (own, c.dtype):
        return np.dtype(np.float64)
    # A model in bfloat16 expects that type's rounding.
    narrow = own == jnp.bfloat16 or all(f and exact_in_bfloat16(f, c.k) for f in formats)
    return np.dtype(jnp.bfloat16 if narrow else jnp.float32)


def _streamed_side(c: Contraction, formats: Formats, target: Target) -> int | None:
    """The weight's side, if a product with few rows should decode it inside a fused reduction."""
    for side in (1, 0) if c.is_concrete and _operand_type(c, formats) != jnp.float64 else ():
        format, rows = formats[side], c.matrix_shape(1 - side)[1]
        if format and rows <= _MOST_ROWS and rows <= c.matrix_shape(side)[1]:
            fp8 = format.element in scales.FP8 and units(target).fp8 == "ocp"
            whole_bytes = format.bits == 8 and (fp8 or format.element == format.integer)
            converts = whole_bytes and not (format.offset or block_length(format, c.k, "floats"))
            return None if converts and exact_in_bfloat16(format, c.k) else side
    return None


def _in_range(
    c: Contraction, side: int, x: Decoded, other: Step | None
) -> tuple[Decoded, Step | None]:
    """Rescales `x` and the other side's step, so that sums leave the range only if results do.

    Levels by levels are small, and values by values are the result's own terms. Only levels by
    values need care.
    """
    if other and not x.step:
        return confined(c, side, x.values), by_exponent(other)
    if x.step and not other:
        fine, power = by_exponent(x.step)
        x = Decoded(x.values * power, Step(fine, jnp.ones_like(fine)))
    return x, other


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
        dtype = scales.FP8.get(x.format.element, jnp.float4_e2m1fn)  # type: ignore[arg-type]
        codes.append(lax.bitcast_convert_type(x.as_bytes(), dtype).reshape(*lead, c.k))
        length = block_length(x.format, c.k, "floats")
        factors.append(x.per_block(x.grid.scale, "scale", length).reshape(*lead, -1))
        steps.append(side.in_own_axes(step))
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
    low = [x - top for x, top in zip(operands, high, strict=True)]
    pairs = [high, *itertools.compress([[low[0], high[1]], [high[0], low[1]]], wide)]
    lhs, rhs = (jnp.stack(terms).astype(jnp.bfloat16) for terms in zip(*pairs, strict=True))
    contracted = [(0, *(axis + 1 for axis in c.contracted(side))) for side in (0, 1)]
    batch = [tuple(axis + 1 for axis in c.batch(side)) for side in (0, 1)]
    dims = (contracted[0], contracted[1]), (batch[0], batch[1])
    return lax.dot_general(lhs, rhs, dims, lax.Precision.DEFAULT, jnp.float32)


def sums_exactly(c: Contraction, formats: Formats, target: Target) -> bool:
    """Whether these are a few rows by integers that the int8 product would first have to recode.

    `gpu_gemv` then gives that product's bits.
    """
    streamed = _streamed_side(c, formats, target) is not None
    return streamed and target.platform != "tpu" and whole_numbers(c, formats)


def multiply(products: XlaProducts, c: Contraction, *operands: Operand) -> jax.Array:
    """Computes the product. This is the `run` of the kernel that `Backend.matmul` returns."""
    c, sides = sides_of(c, operands, products)
    formats, target = [x.format for x in operands], products.target
    dtype = np.dtype(np.int32) if sums_exactly(c, formats, target) else _operand_type(c, formats)
    if (side := _streamed_side(c, formats, target)) is not None:
        (weight, step), other = row_step(sides[side].rounded()), decoded(sides[1 - side], dtype)
        other, step = _in_range(c, 1 - side, other, sides[side].in_own_axes(step))
        total = gpu_gemv.product(c, weight, side, other.values, dtype, target)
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
    # A program that asks for all of float32's bits gets them.
    highest = jax.config.jax_default_matmul_precision in ("highest", "float32")
    precision = None if None in formats or highest else lax.Precision.HIGH
    if dtype == jnp.bfloat16:
        precision = lax.Precision.DEFAULT
        total_type = dtype if c.dtype == dtype and not any(steps) else total_type
    lhs, rhs = (x.values.astype(dtype) for x in both)
    precision = lax.Precision.HIGHEST if any(wide) else precision
    return finish(c, lax.dot_general(lhs, rhs, c.dimension_numbers, precision, total_type), steps)


def note_on(c: Contraction, formats: Formats, target: Target) -> str | None:
    """The listing's note on how `multiply` computes this product."""
    if sums_exactly(c, formats, target):
        return None
    if _streamed_side(c, formats, target) is not None:
        return "weights are dequantized while they are read"
    if _scaled_natively(c, formats, target):
        return "one native product with block scales"
    return f"dequantized: one product in {_operand_type(c, formats)}"
