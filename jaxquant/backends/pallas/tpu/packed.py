"""A few rows times 4-bit weights on a TPU, which is bound by reading the weights.

Low and high nibbles are multiplied apart, by the even and the odd activations. A register's
128 bytes of a row hold several blocks, and moving lanes is slow, whereas the matrix unit has
rows to spare. So the activations are repeated for each block, with zeros outside it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxquant.backends.pallas.launch import Launcher, ceil_div, even_pieces, pad_to
from jaxquant.backends.pallas.tpu import grid
from jaxquant.backends.pallas.tpu.grid import LANES, Tiles
from jaxquant.backends.pallas.tpu.products import column_scales, run_product

_TILES = Tiles(64, 1024, 1024)  # Its terms are bytes of weights.
_HALF_PIECE = 16, LANES  # The fewest and the most bytes of weights that share one scale.


def _as_int8_times_16(packed: jax.Array) -> list[jax.Array]:
    """Works on words of four bytes, since the vector unit has no 8-bit arithmetic."""
    words, high = pltpu.bitcast(packed, jnp.int32), -0x0F0F0F10  # 0xF0F0F0F0
    return [pltpu.bitcast(x & high, jnp.int8) for x in (words << 4, words)]


def packed_product(
    launch: Launcher, lhs: jax.Array, packed: jax.Array, scale: jax.Array
) -> jax.Array:
    """The float32 product of int8 or bfloat16 rows with weights scaled in blocks."""
    packed, piece_scale, half = even_pieces(packed, scale, *_HALF_PIECE)
    lhs = even_pieces(lhs, scale, *(2 * bound for bound in _HALF_PIECE))[0]
    (batch, m, _), (_, n, size) = lhs.shape, packed.shape
    t = (launch.tiles or _TILES).fit(m, n, size)
    steps, down, pieces = ceil_div(size, t.terms), ceil_div(m, t.rows), LANES // half

    # (batch, tile of rows, nibble, piece and row, byte)
    lhs = pad_to(lhs, down * t.rows, 2 * steps * t.terms).reshape(batch, down, 1, t.rows, -1, 2)
    owner = jnp.arange(steps * t.terms, dtype=jnp.int32) // half % pieces
    mine = owner == jnp.arange(pieces, dtype=jnp.int32)[:, None, None]
    lhs = jnp.where(mine, jnp.moveaxis(lhs, -1, 2), jnp.zeros((), lhs.dtype))
    lhs = lhs.reshape(batch, down, 2, pieces * t.rows, -1)

    def body(rows: Any, weights: Any, scales: Any, result: Any, total: Any) -> None:
        term = jnp.zeros(total.shape, jnp.float32)
        for line in range(t.terms // LANES):
            lanes = slice(line * LANES, (line + 1) * LANES)
            codes = jnp.concatenate(_as_int8_times_16(weights[:, lanes]), 1).astype(rows.dtype)
            sums = grid.dot(jnp.concatenate([rows[0, :, lanes], rows[1, :, lanes]], 1), codes)
            for i in range(pieces):
                own = sums[i * t.rows : (i + 1) * t.rows].astype(jnp.float32) * (1 / 16)
                term += own * scales[pl.ds(line * pieces + i, 1)]

        def store(sums: jax.Array) -> None:
            result[...] = sums

        grid.accumulate(term, total, store)

    rows = pl.BlockSpec(
        (None, None, 2, pieces * t.rows, t.terms), lambda b, i, j, s: (b, i, 0, 0, s)
    )
    weights = pl.BlockSpec((None, t.columns, t.terms), lambda b, i, j, s: (b, j, s))
    inputs = [
        (lhs, rows),
        (pad_to(packed, steps * t.terms), weights),
        column_scales(piece_scale, t, steps, t.terms // half),
    ]
    return run_product(launch, "int4_product", body, t, (batch, m, n, steps), inputs, jnp.float32)
