"""Hopper products of 8-bit matrices: lhs (batch, M, K) by rhs (batch, N, K)."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxquant.backends.pallas.hopper import pipeline
from jaxquant.backends.pallas.hopper.pipeline import (
    GROUP_ROWS,
    LINE,
    Ring,
    Stream,
    Tile,
    TiledProduct,
    Tiles,
)
from jaxquant.backends.pallas.launch import (
    Launcher,
    ceil_div,
    even_pieces,
    largest_divisor,
    loop,
    pad_to,
    round_up,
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


def choose_parts(launch: Launcher, tiles: Tiles, batch: int, m: int, n: int, steps: int) -> int:
    """Into how many equal parts to split each sum, where tiles are too few to fill the device."""
    count = batch * ceil_div(m, tiles.rows) * ceil_div(n, tiles.columns)
    return largest_divisor(steps, min(launch.cores // count, steps // _SHORTEST_PART))


def operand_stream(x: jax.Array, side: int, tiles: Tiles, steps: int, swizzle: int) -> Stream:
    """Streams a line of each row of a tile's operand, for `steps` steps in each part."""
    shape = tiles.columns if side else tiles.rows, LINE

    def window(tile: Tile, step: Any) -> tuple[Any, ...]:
        terms = pl.ds((tile.part * steps + step) * LINE, LINE)
        return tile.batch, pl.ds(tile.column if side else tile.row, shape[0]), terms

    return Stream(pipeline.operand(x, shape, swizzle), shape, window, swizzle, common=bool(side))


def scale_stream(
    scale: jax.Array, side: int, tiles: Tiles, steps: int, parts: int, pieces: int
) -> Stream:
    """Streams the scales of the `pieces` pieces in each step, from (batch, rows, all pieces)."""
    rows = tiles.columns if side else tiles.rows
    scale = pad_to(scale, round_up(scale.shape[1], rows), parts * steps * pieces).swapaxes(1, 2)

    def window(tile: Tile, step: Any) -> tuple[Any, ...]:
        which = pl.ds((tile.part * steps + step) * pieces, pieces)
        return tile.batch, which, pl.ds(tile.column if side else tile.row, rows)

    return Stream(scale, (pieces, rows), window)


def vector_finish(
    finish: Callable[..., jax.Array],
    vectors: tuple[Sequence[jax.Array], Sequence[jax.Array]],
    tiles: Tiles,
) -> tuple[Callable[..., jax.Array], list[jax.Array]]:
    """The `finish` and `extras` of a `TiledProduct` that calls `finish(totals, lhs's, rhs's)`."""
    count = len(vectors[0])

    def in_kernel(totals: Any, place: Tile, *refs: Any) -> jax.Array:
        shape = totals.shape
        rows = place.batch, pl.ds(place.row, shape[0])
        columns = place.batch, pl.ds(place.column, shape[1])
        per_row = [pipeline.per_row(ref.at[rows], shape) for ref in refs[:count]]
        per_column = [pipeline.per_column(ref.at[columns], shape) for ref in refs[count:]]
        return finish(totals, per_row, per_column)

    units = zip(vectors, (tiles.rows * tiles.cluster, tiles.columns), strict=True)
    return in_kernel, [pad_to(v, round_up(v.shape[1], unit)) for side, unit in units for v in side]


def _is_short(lhs: jax.Array, rhs: jax.Array) -> bool:
    """Whether to swap operands: an instruction is always 64 rows high, but may be 8 wide."""
    return lhs.shape[1] < min(GROUP_ROWS, rhs.shape[1])


def product(
    launch: Launcher,
    lhs: jax.Array,
    rhs: jax.Array,
    finish: Callable[..., jax.Array],
    vectors: tuple[Sequence[jax.Array], Sequence[jax.Array]],
    dtype: DTypeLike,
    by_columns: bool = False,
) -> jax.Array:
    """Returns `finish(lhs · rhs, lhs's vectors, rhs's vectors)`, as (batch, M, N) of `dtype`.

    Each vector has one value for each row of its operand, and reaches `finish` spread.
    8-bit wgmma needs K innermost in both operands, however `by_columns` says the rhs is stored.
    """
    if _is_short(lhs, rhs):
        swapped = lambda total, rows, columns: finish(total, columns, rows)  # noqa: E731
        return product(launch, rhs, lhs, swapped, vectors[::-1], dtype).swapaxes(1, 2)
    (batch, m, k), n = lhs.shape, rhs.shape[1]
    exact = lhs.dtype == jnp.int8
    narrowest = 16 // jnp.dtype(dtype).itemsize  # TMA stores at least 16 bytes of a row.
    tiles = choose_tiles(
        launch, batch, m, max(n, narrowest), _INT8_COLUMNS if exact else _FP8_COLUMNS
    )
    several = batch * ceil_div(m, 128) * ceil_div(n, 128) > launch.cores and min(m, n) >= 128
    if exact and several and k <= _ALTERNATING_STEPS * LINE:
        tiles = launch.tiles or Tiles(128, 128, alternate=True)
    # Residues are reduced as they leave the accumulator, so their sums are never split.
    parts = 1 if dtype == jnp.int8 else choose_parts(launch, tiles, batch, m, n, ceil_div(k, LINE))
    steps, columns = ceil_div(k, LINE) // parts, tiles.columns

    def multiply(ring: Ring, store: Any) -> None:
        if exact:
            return store(ring.multiply(0, steps, columns, jnp.int32))

        # Hopper sums fp8 products with about 14 bits, so each step moves to a float32 total.
        def promote(step: Any, total: jax.Array) -> jax.Array:
            return total + ring.multiply(step, 1, columns, jnp.float32)

        store(loop(steps, promote, pipeline.zeros(columns, jnp.float32)))

    kernel = functools.partial(
        TiledProduct,
        name="int8_product" if exact else "fp8_product",
        tiles=tiles,
        shape=(batch, parts, m, n),
        steps=steps,
        streams=[
            operand_stream(x, side, tiles, steps, pipeline.swizzle_for(k))
            for side, x in enumerate((lhs, rhs))
        ],
        multiply=multiply,
        alternates=exact,
    )
    if parts == 1:
        fused, extras = vector_finish(finish, vectors, tiles)
        return kernel(dtype=dtype, finish=fused, extras=extras).run(launch)[:, 0]
    totals = kernel(dtype=jnp.int32 if exact else jnp.float32).run(launch)
    spread = [v[:, :, None] for v in vectors[0]], [v[:, None, :] for v in vectors[1]]
    return finish(totals.sum(1, dtype=totals.dtype), *spread).astype(dtype)


def block_product(
    launch: Launcher,
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_scale: jax.Array,
    rhs_scale: jax.Array,
    dtype: DTypeLike,
) -> jax.Array:
    """Sums the product of each block times its two scales, which are (batch, rows, blocks)."""
    if _is_short(lhs, rhs):
        return block_product(launch, rhs, lhs, rhs_scale, lhs_scale, dtype).swapaxes(1, 2)
    lhs, lhs_scale, piece = even_pieces(lhs, lhs_scale, 32, LINE)
    rhs, rhs_scale, _ = even_pieces(rhs, rhs_scale, 32, LINE)
    (batch, m, k), n = lhs.shape, rhs.shape[1]
    # A stage of scales must be a multiple of 128 bytes, and so 32 columns.
    tiles = choose_tiles(launch, batch, m, max(n, 32), _BLOCK_COLUMNS)
    parts = choose_parts(launch, tiles, batch, m, n, ceil_div(k, LINE))
    steps, pieces = ceil_div(k, LINE) // parts, LINE // piece
    shape = GROUP_ROWS, tiles.columns
    accumulator = plgpu.ACC(shape, jnp.int32 if lhs.dtype == jnp.int8 else jnp.float32)

    def multiply(ring: Ring, store: Any) -> None:
        def advance(step: Any, total: jax.Array) -> jax.Array:
            left, right, left_scale, right_scale = ring.acquire(step)

            def add_piece(i: Any, total: jax.Array) -> jax.Array:
                terms = pl.ds(i * piece, piece)

                def scoped(ref: Any) -> jax.Array:
                    plgpu.wgmma(
                        ref, left.at[ring.rows, terms], right.at[:, terms].transpose((1, 0))
                    )
                    return ref[...]

                sums = pl.run_scoped(scoped, accumulator).astype(jnp.float32)
                scale = pipeline.per_row(left_scale.at[i, ring.rows], shape)
                return total + sums * (scale * pipeline.per_column(right_scale.at[i], shape))

            # Unrolled, several pieces' scales would be loaded at once, and spill.
            total = loop(pieces, add_piece, total) if pieces > 1 else add_piece(0, total)
            plgpu.commit_smem()  # The scales must have been read before TMA overwrites them.
            ring.release(step)
            return total

        store(loop(steps, advance, pipeline.zeros(tiles.columns, jnp.float32)))

    streams = [
        operand_stream(lhs, 0, tiles, steps, piece),
        operand_stream(rhs, 1, tiles, steps, piece),
        scale_stream(lhs_scale, 0, tiles, steps, parts, pieces),
        scale_stream(rhs_scale, 1, tiles, steps, parts, pieces),
    ]
    stored = dtype if parts == 1 else jnp.float32
    kernel = TiledProduct(
        "block_product", tiles, (batch, parts, m, n), stored, steps, streams, multiply
    )
    return kernel.run(launch).sum(1).astype(dtype)
