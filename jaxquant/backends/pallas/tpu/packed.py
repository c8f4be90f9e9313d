"""A few rows times 4-bit weights on a TPU, which is bound by reading the weights.

The kernel reads codes as they are stored, and multiplies by their levels and by one scale for each
block. What else a format has is folded into the result: a scale that a whole row shares, and
offsets, which cost a product with one term for each block.

Low and high nibbles are multiplied apart, by the even and the odd activations. A register's
128 bytes of a row hold several blocks, and moving lanes is slow, whereas the matrix unit has
rows to spare. So the activations are repeated for each block, with zeros outside it.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxquant.backends.base import Operand
from jaxquant.backends.common.decoded import (
    Formats,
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
from jaxquant.backends.pallas.kernels import Kernels, bfloat16_terms
from jaxquant.backends.pallas.launch import Launcher, ceil_div, even_pieces, pad_to, round_up
from jaxquant.backends.pallas.tpu import grid
from jaxquant.backends.pallas.tpu.grid import BYTE_ROWS, LANES, Tiles
from jaxquant.backends.pallas.tpu.products import column_scales, run_product
from jaxquant.contraction import Contraction
from jaxquant.formats import Integer, blocks, scales

_TILES = Tiles(64, 1024, 1024)  # `terms` counts bytes of packed weights.
_SHORTEST_PIECE = 16  # The fewest bytes of weights that share one scale.
# Invariant: float32 holds every partial sum of int8 by 4-bit codes, which are at most 2**10 each.
_EXACT_TERMS = 2**14


def side_for(c: Contraction, formats: Formats, route: Route) -> int | None:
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
    """Computes the product. This is the `run` of the kernel that `Backend.matmul` returns."""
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
    arrays = [rows, lead(w.as_bytes())]
    arrays += [lead(block_scales(w, length))] if length else []
    dot = functools.partial(weight_product, kernels.launch, element.signed, length)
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


def _as_int8(packed: jax.Array, signed: bool) -> list[jax.Array]:
    """Both nibbles as int8, times 16 if signed. It uses int32, as vectors have no 8-bit math."""
    words = pltpu.bitcast(packed, jnp.int32)
    if signed:
        return [pltpu.bitcast(x & -0x0F0F0F10, jnp.int8) for x in (words << 4, words)]  # 0xF0F0F0F0
    return [pltpu.bitcast(x & 0x0F0F0F0F, jnp.int8) for x in (words, words >> 4)]


def weight_product(
    launch: Launcher,
    signed: bool,
    length: int | None,
    lhs: jax.Array,
    packed: jax.Array,
    scale: jax.Array | None = None,
) -> jax.Array:
    """The float32 (batch, M, N) product of int8 or float rows with codes.

    If there is a `length`, each block of that many terms has a stored `scale`.
    """
    count = lhs.shape[1]
    lhs = lhs if lhs.dtype == jnp.int8 else jnp.concatenate(bfloat16_terms(lhs), 1)
    if scale is None or length is None:
        length = 2 * round_up(packed.shape[2], LANES)
        scale = jnp.ones((*packed.shape[:2], 1), jnp.float32)
    scale, size, least = scales.read(scale), length // 2, _SHORTEST_PIECE
    if size % least:  # Blocks are padded to whole pieces, which copies the codes.
        lhs, packed = pad_to(lhs, scale.shape[2] * length), pad_to(packed, scale.shape[2] * size)
        lhs = even_pieces(lhs, scale, 2 * least, 2 * least)[0]
        packed, scale, size = even_pieces(packed, scale, least, least)
    block = size & -size
    scale = scale if block == size else jnp.repeat(scale, size // block, 2)
    (batch, m, _), (_, n, size), half = lhs.shape, packed.shape, min(block, LANES)
    t, pieces = (launch.tiles or _TILES).fit(m, n, size), LANES // half
    # The copies of the rows fill a register between them.
    t = dataclasses.replace(t, rows=min(t.rows, round_up(m, max(BYTE_ROWS // pieces, 8))))
    steps, down = ceil_div(size, t.terms), ceil_div(m, t.rows)
    piece_scale = jnp.repeat(scale, block // half, 2)[:, :, : steps * t.terms // half]
    unit = 1 / 16 if signed else 1

    # (batch, tile of rows, nibble, piece and row, byte)
    lhs = pad_to(lhs, down * t.rows, 2 * steps * t.terms).reshape(batch, down, 1, t.rows, -1, 2)
    owner = jnp.arange(steps * t.terms, dtype=jnp.int32) // half % pieces
    mine = owner == jnp.arange(pieces, dtype=jnp.int32)[:, None, None]
    lhs = jnp.where(mine, jnp.moveaxis(lhs, -1, 2), jnp.zeros((), lhs.dtype))
    lhs = lhs.reshape(batch, down, 2, pieces * t.rows, -1)

    def term(rows: Any, weights: Any, factors: Any) -> jax.Array:
        total = jnp.zeros((t.rows, t.columns), jnp.float32)
        for line in range(t.terms // LANES):
            lanes = slice(line * LANES, (line + 1) * LANES)
            codes = jnp.concatenate(_as_int8(weights[:, lanes], signed), 1).astype(rows.dtype)
            sums = grid.dot(jnp.concatenate([rows[0, :, lanes], rows[1, :, lanes]], 1), codes)
            for i in range(pieces):
                own = sums[i * t.rows : (i + 1) * t.rows].astype(jnp.float32) * unit
                total += own * factors[pl.ds(line * pieces + i, 1)]
        return total

    rows = pl.BlockSpec(
        (None, None, 2, pieces * t.rows, t.terms), lambda b, i, j, s: (b, i, 0, 0, s)
    )
    weights = pl.BlockSpec((None, t.columns, t.terms), lambda b, i, j, s: (b, j, s))
    inputs = [
        (lhs, rows),
        (packed, weights),  # Whatever is read past K is multiplied by zeros.
        column_scales(piece_scale, t, steps, t.terms // half),
    ]
    total = run_product(launch, "int4_product", term, t, (batch, m, n, steps), inputs, phases=2)
    return total.reshape(batch, -1, count, n).sum(1)
