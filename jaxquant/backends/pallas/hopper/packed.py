"""A few rows times 4-bit weights on Hopper, which is bound by reading the weights.

The weights take the 64-row side of wgmma, the only one that may come from registers, so they
are unpacked there and never stored. Low and high nibbles are multiplied apart, by the even and
the odd activations, which spares interleaving them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxquant.backends.pallas.hopper import pipeline
from jaxquant.backends.pallas.hopper.pipeline import GROUP_ROWS, LINE, Product, Ring, Tiles
from jaxquant.backends.pallas.hopper.products import choose_parts, operand_stream, scale_stream
from jaxquant.backends.pallas.launch import Launcher, ceil_div, even_pieces, loop

_HALF_PIECE = 16, 64  # The fewest and the most bytes of weights that share one scale.


def _as_bfloat16_times_16(packed: jax.Array) -> list[jax.Array]:
    """Masks alone, which work on two entries at once, in place of shifts and conversions."""
    words = packed.astype(jnp.uint16)

    def masked(mask: int, pattern: int) -> jax.Array:
        return lax.bitcast_convert_type((words & mask) ^ pattern, jnp.bfloat16)

    # 0x4500 + n is 2048 + 16·n, and flipping a code's sign bit adds 8 to it. 0x4300 + n is
    # 128 + n up to n = 128, which leaves room for a high nibble's sign only by itself.
    return [masked(0x0F, 0x4508) - 2176, masked(0x70, 0x4300) - masked(0x80, 0x4300)]


def _as_int8_times_16(packed: jax.Array) -> list[jax.Array]:
    low = (packed.astype(jnp.uint16) << 4).astype(jnp.int8)  # Bytes cannot be shifted.
    return [low, (packed & 0xF0).astype(jnp.int8)]


def _multiply(launch: Launcher, pairs: list[tuple[jax.Array, Any]], accumulator: Any) -> jax.Array:
    """Sums the products of weights in registers with activations in shared memory."""
    if launch.interpret is not None and jax.__version_info__ < (0, 12):
        # That interpreter's wgmma cannot take registers.
        low, high = (
            jnp.inner(x, rows[...], preferred_element_type=accumulator.dtype) for x, rows in pairs
        )
        return low + high

    def scoped(total: Any) -> jax.Array:
        for x, rows in pairs:
            plgpu.wgmma(total, x, rows.transpose((1, 0)))
        return total[...]

    return pl.run_scoped(scoped, accumulator)


def packed_product(
    launch: Launcher, lhs: jax.Array, packed: jax.Array, scale: jax.Array
) -> jax.Array:
    """The float32 product of int8 or bfloat16 rows with weights scaled in blocks."""
    packed, piece_scale, half = even_pieces(packed, scale, *_HALF_PIECE)
    if half < 64:  # The compiler has no narrower int8 product from registers.
        lhs = lhs.astype(jnp.bfloat16)
    exact = lhs.dtype == jnp.int8
    (batch, m, _), (_, n, size) = lhs.shape, packed.shape
    lhs = even_pieces(lhs, scale, *(2 * bound for bound in _HALF_PIECE))[0]
    lhs = lhs.reshape(batch, m, -1, half, 2).swapaxes(3, 4).reshape(batch, m, -1)

    columns = min(64, max(8, pl.next_power_of_2(m)))
    # Unpacking waits on the last product, so four warpgroups take turns where registers allow.
    groups = min(4 if columns <= 16 else 2, ceil_div(n, GROUP_ROWS))
    tiles = launch.tiles or Tiles(groups * GROUP_ROWS, columns)
    parts = choose_parts(launch, tiles, batch, n, m, ceil_div(size, LINE))
    steps, pieces = ceil_div(size, LINE) // parts, LINE // half
    swizzle = max(half, 32)
    shape = GROUP_ROWS, tiles.columns
    accumulator = plgpu.ACC(shape, jnp.int32 if exact else jnp.float32)
    unpack = _as_int8_times_16 if exact else _as_bfloat16_times_16
    layout = plgpu.Layout.WGMMA_8BIT if exact else plgpu.Layout.WGMMA

    def multiply(ring: Ring, store: Any) -> None:
        def advance(step: Any, total: jax.Array) -> jax.Array:
            weights, rows, scales = ring.acquire(step)
            for i in range(pieces):
                line, start = divmod(i * half, swizzle)
                window = weights.at[ring.rows, pl.ds(line * swizzle, swizzle)]
                low, high = unpack(plgpu.load(window, layout=layout)[:, start : start + half])
                even, odd = (rows.at[:, pl.ds((2 * i + j) * half, half)] for j in (0, 1))
                sums = _multiply(launch, [(low, even), (high, odd)], accumulator)
                sums = sums.astype(jnp.float32) * (1 / 16)
                total += sums * pipeline.per_row(scales.at[i, ring.rows], shape)
            plgpu.commit_smem()  # Our reads must be over before TMA overwrites the stage.
            ring.release(step)
            return total

        store(loop(steps, advance, pipeline.zeros(tiles.columns, jnp.float32)))

    streams = [
        operand_stream(packed, 0, tiles, steps, parts, LINE, swizzle),
        operand_stream(lhs, 1, tiles, steps, parts, 2 * LINE, half * lhs.itemsize),
        scale_stream(piece_scale, 0, tiles, steps, parts, pieces),
    ]
    kernel = Product("int4_product", tiles, (batch, parts, n, m), "f4", steps, streams, multiply)
    return kernel.run(launch).sum(1).swapaxes(1, 2)
