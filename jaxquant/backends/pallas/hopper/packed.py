"""A few rows times weights of 4 or 8 bits on Hopper, which is bound by reading the weights.

The weights take the 64-row side of wgmma, the only one that may come from registers, so they
are decoded there and never stored. Low and high nibbles are multiplied apart, by the even and
the odd activations, which spares interleaving them. Codes and scales are read as they are stored.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxquant.backends.pallas.hopper import levels, pipeline
from jaxquant.backends.pallas.hopper.pipeline import (
    GROUP_ROWS,
    LINE,
    Ring,
    Stream,
    Tile,
    TiledProduct,
    Tiles,
)
from jaxquant.backends.pallas.hopper.products import choose_parts, operand_stream
from jaxquant.backends.pallas.launch import (
    Launcher,
    ceil_div,
    divide,
    loop,
    pad_to,
    regular_blocks,
    round_up,
)
from jaxquant.formats import Float
from jaxquant.formats.elements import Element

# The bytes of a row that one product takes: wgmma has at least 16 terms, and more than 64 bytes
# would not leave registers for four warpgroups.
_SHORTEST_PIECE, _LONGEST_PIECE = 16, 64
_TMA_BYTES = 16  # The least that it reads of a row.


def _multiply(launch: Launcher, pairs: list[tuple[jax.Array, Any]], accumulator: Any) -> jax.Array:
    """Sums the products of weights in registers with activations in shared memory."""
    if launch.interpret is not None and jax.__version_info__ < (0, 12):
        # That interpreter's wgmma cannot take registers.
        each = [jnp.inner(x, rows[...], preferred_element_type=jnp.float32) for x, rows in pairs]
        return sum(each[1:], each[0])

    def scoped(total: Any) -> jax.Array:
        for x, rows in pairs:
            plgpu.wgmma(total, x, rows.transpose((1, 0)))
        return total[...]

    return pl.run_scoped(scoped, accumulator)


def _read(scales: jax.Array, dtype: Any) -> jax.Array:
    """Stored scales as float32. Those of one byte come as uint8."""
    if dtype == jnp.float8_e4m3fn:
        return Float(4, 3).decode(scales, jnp.float32)
    if dtype == jnp.float8_e8m0fnu:
        # The least is subnormal, and the greatest is NaN.
        byte = scales.astype(jnp.int32)
        bits = jnp.maximum(byte << 23, 1 << 22) | ((byte + 1) >> 8)
        return lax.bitcast_convert_type(bits, jnp.float32)
    return scales.astype(jnp.float32)


def _scale_stream(scale: jax.Array, size: int, tiles: Tiles, steps: int) -> Stream:
    """Streams the aligned window of each row's scales that holds those of a step."""
    scale = lax.bitcast_convert_type(scale, jnp.uint8) if scale.itemsize == 1 else scale
    least = _TMA_BYTES // scale.itemsize
    width = max(least, LINE // size)

    def window(tile: Tile, step: Any) -> tuple[Any, ...]:
        start = divide((tile.part * steps + step) * LINE, size * width)[0] * width
        return tile.batch, pl.ds(tile.row, tiles.rows), pl.ds(start, width)

    rows, count = max(scale.shape[1], tiles.rows), max(round_up(scale.shape[2], least), width)
    return Stream(pad_to(scale, rows, count), (tiles.rows, width), window)


def weight_product(
    launch: Launcher,
    lhs: jax.Array,
    codes: jax.Array,
    element: Element,
    scale: jax.Array | None,
    length: int | None,
) -> jax.Array:
    """The float32 product of int8 or bfloat16 rows with levels, scaled in blocks of `length`."""
    phases, size, simulated = 8 // element.bits, LINE, launch.interpret is not None
    if scale is not None and length is not None:
        lhs, codes, scale, size = regular_blocks(lhs, codes, scale, length, phases, 8)
    (batch, m, _), (_, n, width) = lhs.shape, codes.shape
    swizzle = min(pipeline.swizzle_for(width), _LONGEST_PIECE)
    piece = max(min(size, swizzle), _SHORTEST_PIECE)
    # Where two blocks share a piece, each has its own copy of the activations, zero in the other.
    shares = ceil_div(piece, size)

    columns = min(64 // shares, max(8, pl.next_power_of_2(m)))
    # Decoding waits on the last product, so four warpgroups take turns where registers allow.
    groups = min(4 if columns <= 16 else 2, ceil_div(n, GROUP_ROWS))
    tiles = launch.tiles or Tiles(groups * GROUP_ROWS, columns)
    parts = choose_parts(launch, tiles, batch, n, m, ceil_div(width, LINE))
    steps, shape = ceil_div(width, LINE) // parts, (GROUP_ROWS, tiles.columns)
    accumulator = plgpu.ACC(shape, jnp.float32)

    lhs = pad_to(lhs.astype(jnp.bfloat16), parts * steps * LINE * phases)
    lhs = lhs.reshape(batch, m, -1, 1, piece, phases).swapaxes(4, 5)
    owner = jnp.arange(piece, dtype=jnp.int32) * shares // piece
    mine = owner == jnp.arange(shares, dtype=jnp.int32)[:, None, None]
    lhs = jnp.where(mine, lhs, jnp.zeros((), lhs.dtype)).reshape(batch, m, -1)
    codes = lax.bitcast_convert_type(codes, jnp.uint8)
    streams = [
        operand_stream(codes, 0, tiles, steps, parts, LINE, swizzle),
        operand_stream(lhs, 1, tiles, steps, parts, LINE * phases * shares, 2 * piece),
        *([] if scale is None else [_scale_stream(scale, size, tiles, steps)]),
    ]

    def scale_of(ring: Ring, ref: Any, step: Any, byte: Any) -> jax.Array:
        assert scale is not None
        block = divide((ring.tile.part * steps + step) * LINE + byte, size)[0]
        values = levels.column(ref.at[ring.rows], divide(block, ref.shape[1])[1], simulated)
        return lax.broadcast_in_dim(_read(values, scale.dtype), shape, (0,))

    def multiply(ring: Ring, store: Any) -> None:
        def advance(step: Any, total: jax.Array) -> jax.Array:
            weights, rows, *scales = ring.acquire(step)

            def add_line(line: Any, total: jax.Array) -> jax.Array:
                window = weights.at[ring.rows, pl.ds(line * swizzle, swizzle)]
                loaded = plgpu.load(window, layout=plgpu.Layout.WGMMA)
                for start in range(0, swizzle, piece):
                    own = loaded[:, start : start + piece]
                    planes, unit = levels.decode(element, own, simulated)
                    for share in range(shares):
                        first = (
                            (line * (swizzle // piece) + start // piece) * shares + share
                        ) * phases
                        terms = (
                            rows.at[:, pl.ds((first + i) * piece, piece)] for i in range(phases)
                        )
                        sums = _multiply(launch, list(zip(planes, terms, strict=True)), accumulator)
                        sums = sums if unit == 1 else sums * unit
                        for ref in scales:
                            sums *= scale_of(ring, ref, step, line * swizzle + start + share * size)
                        total += sums
                return total

            total = loop(LINE // swizzle, add_line, total)
            plgpu.commit_smem()  # Our reads must be over before TMA overwrites the stage.
            ring.release(step)
            return total

        store(loop(steps, advance, pipeline.zeros(tiles.columns, jnp.float32)))

    kernel = TiledProduct(
        "weight_product", tiles, (batch, parts, n, m), "f4", steps, streams, multiply
    )
    return kernel.run(launch).sum(1).swapaxes(1, 2)
