"""Hopper products of 8-bit matrices: lhs (batch, M, K) by rhs (batch, N, K)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxquant.backends.common.products import Scaled
from jaxquant.backends.pallas.hopper import pipeline
from jaxquant.backends.pallas.hopper.pipeline import GROUP_ROWS, LINE, Ring, TiledProduct, Tiles
from jaxquant.backends.pallas.launch import (
    Epilogue,
    Launcher,
    ceil_div,
    even_pieces,
    largest_divisor,
    loop,
)

# The widest tiles that do not spill: an accumulator alone, with a float32 total, and with scales.
_INT8_COLUMNS, _FP8_COLUMNS, _BLOCK_COLUMNS = 256, 192, 128
# A part of a split sum must be long enough to repay filling the ring and adding the parts.
_SHORTEST_PART = 8
# An epilogue takes as long as about four steps. Up to this many, hiding it gains more than the
# narrower tiles of alternating warpgroups lose.
_ALTERNATING_STEPS = 32


def choose_tiles(launch: Launcher, batch: int, m: int, n: int, widest: int) -> Tiles:
    """The widest tiles that the result fills and that leave no multiprocessor idle."""
    rows = GROUP_ROWS if m <= GROUP_ROWS else 2 * GROUP_ROWS
    columns = min(widest, max(8, pl.next_power_of_2(n)))
    if columns > 128 and batch * ceil_div(m, rows) * ceil_div(n, columns) < launch.cores:
        columns = 128
    return launch.tiles or Tiles(rows, columns)


def _run(launch: Launcher, kernel: TiledProduct, total: DTypeLike) -> jax.Array:
    """Runs a product. If its tiles cannot fill the device, K is split into sums of type `total`."""
    (batch, m, n), tiles, end = kernel.shape, kernel.tiles, kernel.end
    idle = launch.cores // (batch * ceil_div(m, tiles.rows) * ceil_div(n, tiles.columns))
    parts = largest_divisor(kernel.steps, min(idle, kernel.steps // _SHORTEST_PART))
    # Residues are reduced as they leave the accumulator, so their sums are never split.
    if parts == 1 or end.dtype == jnp.int8:
        return kernel.run(launch)
    totals = dataclasses.replace(kernel, parts=parts, end=Epilogue(total)).run(launch)
    sums = totals.reshape(batch, parts, m, n).sum(1, dtype=total)
    return end.function(sums, *end.spread()).astype(end.dtype)


def _is_short(lhs: jax.Array, rhs: jax.Array) -> bool:
    """Whether to swap operands: an instruction is always 64 rows high, but may be 8 wide."""
    return lhs.shape[1] < min(GROUP_ROWS, rhs.shape[1])


def product(
    launch: Launcher, lhs: jax.Array, rhs: jax.Array, end: Epilogue, by_columns: bool = False
) -> jax.Array:
    """Returns the epilogue `end` applied to `lhs · rhs`, as (batch, M, N).

    8-bit wgmma needs K innermost in both operands, however `by_columns` says the rhs is stored.
    """
    if _is_short(lhs, rhs):
        swapped = Epilogue(end.dtype, lambda x, a, b: end.function(x, b, a), end.vectors[::-1])
        return product(launch, rhs, lhs, swapped).swapaxes(1, 2)
    (batch, m, k), n = lhs.shape, rhs.shape[1]
    exact = lhs.dtype == jnp.int8
    narrowest = 16 // jnp.dtype(end.dtype).itemsize  # TMA stores at least 16 bytes of a row.
    name, widest = ("int8_product", _INT8_COLUMNS) if exact else ("fp8_product", _FP8_COLUMNS)
    tiles = choose_tiles(launch, batch, m, max(n, narrowest), widest)
    several = batch * ceil_div(m, 128) * ceil_div(n, 128) > launch.cores and min(m, n) >= 128
    if exact and several and k <= _ALTERNATING_STEPS * LINE:
        tiles = launch.tiles or Tiles(128, 128, alternate=True)
    # The widest swizzle that needs no padding of the rows, if there is one.
    swizzle = next((width for width in (LINE, 64, 32) if k % width == 0), LINE)

    def multiply(ring: Ring, store: Any) -> None:
        if exact:
            return store(ring.multiply(0, ring.steps))
        # Hopper sums fp8 products with about 14 bits, so each step moves to a float32 total.
        store(loop(ring.steps, lambda i, total: total + ring.multiply(i, 1), ring.zeros()))

    kernel = TiledProduct(name, tiles, lhs, rhs, multiply, end, swizzle)
    return _run(launch, kernel, jnp.int32 if exact else jnp.float32)


def block_product(launch: Launcher, lhs: Scaled, rhs: Scaled) -> jax.Array:
    """Sums the product of each block times its two scales, in float32."""
    if _is_short(lhs.codes, rhs.codes):
        return block_product(launch, rhs, lhs).swapaxes(1, 2)
    (a, a_scale, piece), (b, b_scale, _) = (even_pieces(*x, 32, LINE) for x in (lhs, rhs))
    # A stage of scales must be a multiple of 128 bytes, and so 32 columns.
    tiles = choose_tiles(launch, len(a), a.shape[1], max(b.shape[1], 32), _BLOCK_COLUMNS)

    def multiply(ring: Ring, store: Any) -> None:
        def advance(step: Any, total: jax.Array) -> jax.Array:
            left, right, left_scale, right_scale = ring.acquire(step)

            def add_piece(i: Any, total: jax.Array) -> jax.Array:
                terms = pl.ds(i * piece, piece)
                windows = left.at[ring.rows, terms], right.at[:, terms].transpose((1, 0))
                sums = ring.accumulate(lambda ref: plgpu.wgmma(ref, *windows)).astype(jnp.float32)
                scale = pipeline.spread(left_scale.at[i, ring.rows], sums.shape, 0)
                return total + sums * (scale * pipeline.spread(right_scale.at[i], sums.shape, 1))

            # Unrolled, several pieces' scales would be loaded at once, and spill.
            total = loop(LINE // piece, add_piece, total) if piece < LINE else add_piece(0, total)
            plgpu.commit_smem()  # The scales must have been read before TMA overwrites them.
            ring.release(step)
            return total

        store(loop(ring.steps, advance, ring.zeros()))

    end = Epilogue(jnp.float32)
    kernel = TiledProduct("block_product", tiles, a, b, multiply, end, piece, (a_scale, b_scale))
    return _run(launch, kernel, jnp.float32)
