"""A few rows times 4-bit weights on a TPU, which is bound by reading the weights.

Low and high nibbles are multiplied apart, by the even and the odd activations. A register's
128 bytes of a row hold several blocks, and moving lanes is slow, whereas the matrix unit has
rows to spare. So the activations are repeated for each block, with zeros outside it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxquant.backends.pallas.launch import Launcher, ceil_div, even_pieces, pad_to, round_up
from jaxquant.backends.pallas.tpu import grid
from jaxquant.backends.pallas.tpu.grid import BYTE_ROWS, LANES, Tiles
from jaxquant.backends.pallas.tpu.products import column_scales, run_product
from jaxquant.formats.scales import read

_TILES = Tiles(64, 1024, 1024)  # Its terms are bytes of weights.
_SHORTEST_PIECE = 16  # The fewest bytes of weights that share one scale.


def _as_int8(packed: jax.Array, signed: bool) -> list[jax.Array]:
    """Times 16 if signed. It works on words, since the vector unit has no 8-bit arithmetic."""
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
    """The float32 product of int8 or bfloat16 rows with codes, scaled in blocks of `length`."""
    if scale is None or length is None:
        length = 2 * round_up(packed.shape[2], LANES)
        scale = jnp.ones((*packed.shape[:2], 1), jnp.float32)
    scale, size, least = read(scale), length // 2, _SHORTEST_PIECE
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

    def term(rows: Any, weights: Any, scales: Any) -> jax.Array:
        total = jnp.zeros((t.rows, t.columns), jnp.float32)
        for line in range(t.terms // LANES):
            lanes = slice(line * LANES, (line + 1) * LANES)
            codes = jnp.concatenate(_as_int8(weights[:, lanes], signed), 1).astype(rows.dtype)
            sums = grid.dot(jnp.concatenate([rows[0, :, lanes], rows[1, :, lanes]], 1), codes)
            for i in range(pieces):
                own = sums[i * t.rows : (i + 1) * t.rows].astype(jnp.float32) * unit
                total += own * scales[pl.ds(line * pieces + i, 1)]
        return total

    rows = pl.BlockSpec(
        (None, None, 2, pieces * t.rows, t.terms), lambda b, i, j, s: (b, i, 0, 0, s)
    )
    weights = pl.BlockSpec((None, t.columns, t.terms), lambda b, i, j, s: (b, j, s))
    inputs = [
        (lhs, rows),
        (packed, weights),  # What hangs over its end meets zeros.
        column_scales(piece_scale, t, steps, t.terms // half),
    ]
    return run_product(
        launch, "int4_product", term, t, (batch, m, n, steps), inputs, jnp.float32, phases=2
    )
