"""The Hopper quantizer: a block holds one row in shared memory, so it is read only once."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxquant.backends.pallas.launch import Launcher, ceil_div, largest_divisor, loop, pad_to
from jaxquant.formats.rounding import magnitude_bits, to_codes

THREADS = 128
_LONGEST_ROW_BYTES = 216 * 1024
# The most entries that a thread works on at once. More would cost registers, and so blocks.
_AT_ONCE = 16
_TMA_LINES = 256  # The most that one copy moves.


def can_quantize(k: int, itemsize: int, by_columns: bool) -> bool:
    """Whether rows fit in shared memory."""
    return k * itemsize <= _LONGEST_ROW_BYTES


def quantize(
    launch: Launcher, x: jax.Array, limit: float, dtype: DTypeLike, by_columns: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the codes of (batch, rows, K), and each row's largest magnitude.

    Rows stored `by_columns` are first transposed by XLA, as the product needs them to be.
    """
    batch, rows, k = x.shape
    lines = ceil_div(k, THREADS)
    run = largest_divisor(lines, _AT_ONCE)
    # Lines of 128 entries are dealt out to the threads, in the widest loads that divide them.
    layout = plgpu.Layout.WG_STRIDED((run, THREADS), vec_size=min(run & -run, 16 // x.itemsize))
    copies = [pl.ds(i, min(_TMA_LINES, lines - i)) for i in range(0, lines, _TMA_LINES)]

    def body(source: Any, codes: Any, largest: Any, held: Any, loaded: Any) -> None:
        row = lax.axis_index("block")
        for window in copies:
            plgpu.copy_gmem_to_smem(source.at[row, window], held.at[window], loaded)
        plgpu.barrier_wait(loaded)

        def read(i: Any) -> jax.Array:
            return plgpu.load(held.at[pl.ds(i * run, run)], layout=layout).astype(jnp.float32)

        def raise_top(i: Any, top: jax.Array) -> jax.Array:
            return jnp.maximum(top, magnitude_bits(read(i + 1)))

        bits = loop(lines // run - 1, raise_top, magnitude_bits(read(0)))
        largest[row] = top = bits.max()
        amax = lax.bitcast_convert_type(jnp.full(bits.shape, top), jnp.float32)

        def write(i: Any, _: None) -> None:
            codes[row, pl.ds(i * run, run)] = to_codes(read(i), amax, limit, dtype)

        loop(lines // run, write)

    x = pad_to(x, lines * THREADS).reshape(batch * rows, lines, THREADS)
    outputs = jax.ShapeDtypeStruct(x.shape, dtype), jax.ShapeDtypeStruct(x.shape[:1], jnp.int32)
    scratch = [plgpu.SMEM((lines, THREADS), x.dtype), plgpu.Barrier(num_arrivals=len(copies))]
    codes, bits = launch.on_gpu("quantize_rows", body, len(x), outputs, x, scratch_types=scratch)
    amax = lax.bitcast_convert_type(bits, jnp.float32)
    return codes.reshape(batch, rows, -1)[:, :, :k], amax.reshape(batch, rows, 1)
