"""A few rows times 4-bit integers that a TPU's kernel reads as they are stored.

The kernel multiplies by the codes' levels, and by one scale for each block. What else a format
has is folded into the result: a scale that a whole row shares, and offsets, which cost a product
with one term for each block.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.backends.base import Operand
from jaxquant.backends.common.decoded import (
    block_scales,
    by_exponent,
    confined,
    decoded,
    exact_in_bfloat16,
    finish,
    row_step,
)
from jaxquant.backends.common.int8_form import block_length, is_plain_int8
from jaxquant.backends.common.operands import sides_of
from jaxquant.backends.common.routes import SHORTEST_BLOCK, Route
from jaxquant.backends.pallas import sharded
from jaxquant.backends.pallas.kernels import Kernels
from jaxquant.contraction import Contraction
from jaxquant.formats import Format, Integer, blocks, packing, scales

# Invariant: float32 holds every partial sum of int8 by 4-bit codes, which are at most 2**10 each.
_EXACT_TERMS = 2**14


def side_for(c: Contraction, formats: Sequence[Format | None], route: Route) -> int | None:
    """Which side the kernel can take as its weight, if either."""
    m, n = (c.matrix_shape(side)[1] for side in (0, 1))
    side = formats.index(None) ^ 1 if None in formats else int(m <= n)
    format, other = formats[side], formats[1 - side]
    if format is None or jnp.float64 in (c.dtype, c.operand_dtype):
        return None
    if not isinstance(format.element, Integer) or format.bits != 4:
        return None
    if route.kind == "rows":  # It must give the bits of the exact integer product.
        plain = all(f and f.integer and scales.plain_limit(f) for f in (format, other))
        return side if plain and c.k <= _EXACT_TERMS else None
    length = block_length(format, c.k, "floats") or SHORTEST_BLOCK
    return side if length % 2 == 0 and length >= SHORTEST_BLOCK else None


def multiply(kernels: Kernels, c: Contraction, side: int, *operands: Operand) -> jax.Array:
    """What a kernel of `Backend.matmul` runs."""
    c, sides = sides_of(c, operands, kernels)
    inner, other = kernels.inner(c), sides[1 - side]
    (w, step), x = row_step(sides[side].rounded()), decoded(other)
    # The kernel multiplies by bare levels, whatever scales they have.
    if not (levels := x.step is not None):
        x, step = confined(c, 1 - side, x.values), step and by_exponent(step)
    elif not step:
        x = x._replace(step=by_exponent(x.step))
    format, element, own = w.format, w.format.element, other.x.format
    rows = x.values.transpose(c.order(1 - side)).reshape(inner.shape(1 - side))
    if own and is_plain_int8(own) and levels and own.element == Integer(own.bits, narrow=True):
        rows = rows if block_length(own, c.k, "floats") else rows.astype(jnp.int8)
    if rows.dtype != jnp.int8 and (
        c.operand_dtype == jnp.bfloat16 or (own and exact_in_bfloat16(own, c.k))
    ):
        rows = rows.astype(jnp.bfloat16)

    def lead(values: jax.Array) -> jax.Array:
        return values.reshape(*inner.shape(side)[:-1], -1)

    # The kernel takes integers as their codes.
    assert isinstance(element, Integer)
    shift, unit = element.shift, 2.0**-element.point
    length = block_length(dataclasses.replace(format, offset=None), c.k, "floats")
    arrays = [rows, lead(packing.pack(w.codes, format.bits) if w.packed is None else w.packed)]
    arrays += [lead(block_scales(w, length))] if length else []
    dot = functools.partial(kernels.weight_dot, element.signed, length)
    block = (length or 2) if kernels.target.partitioned else None
    total = sharded.by_weight(inner, side, dot, arrays, block)
    if not length and not step and format.scale:  # With a float offset, it stays in `w`.
        total *= inner.spread(lead(scales.read(block_scales(w, None))), side)
    total = total if unit == 1 else total * unit

    if format.offset or shift:
        length = block_length(format, c.k, "floats")
        is_zero = not format.offset or format.offset.is_zero_point
        given = w.offsets(length).astype(jnp.float32) if format.offset else 0
        offset = scales.read(block_scales(w, length)) * ((shift - (given if is_zero else 0)) * unit)
        offset = lead(offset if is_zero else offset + given)
        sums = blocks.pad_last(rows.astype(jnp.float32), length or c.k)
        sums = sums.reshape(*sums.shape[:-1], offset.shape[-1], -1).sum(-1)
        pair = (sums, offset) if side else (offset, sums)
        total += lax.dot_general(*pair, inner.dimension_numbers, lax.Precision.HIGHEST)
    steps = sides[side].in_own_axes(step), x.step
    return finish(c, total.reshape(c.out_shape), steps[::-1] if side else steps)
