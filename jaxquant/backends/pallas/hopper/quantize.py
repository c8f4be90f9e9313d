"""The Hopper quantizer: a block holds one row in shared memory, so it is read only once."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxquant.backends.pallas.launch import Launcher, ceil_div, largest_divisor, loop, pad_to
from jaxquant.formats.rounding import to_codes

THREADS = 128
_LONGEST_ROW_BYTES = 216 * 1024
# The most entries that a thread works on at once. More would cost registers, and so blocks.
_AT_ONCE = 16
_TMA_LINES = 256  # The most that one copy moves.


def strided(lines: int, itemsize: int) -> Any:
    """Deals out lines of 128 entries to the threads, in the widest loads that divide them."""
    return plgpu.Layout.WG_STRIDED((lines, THREADS), vec_size=min(lines & -lines, 16 // itemsize))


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
    layout = strided(run, x.itemsize)
    copies = [pl.ds(i, min(_TMA_LINES, lines - i)) for i in range(0, lines, _TMA_LINES)]

    def body(source: Any, codes: Any, largest: Any, held: Any, loaded: Any) -> None:
        row = lax.axis_index("row")
        for window in copies:
            plgpu.copy_gmem_to_smem(source.at[row, window], held.at[window], loaded)
        plgpu.barrier_wait(loaded)

        def read(i: Any) -> jax.Array:
            return plgpu.load(held.at[pl.ds(i * run, run)], layout=layout).astype(jnp.float32)

        def magnitudes(i: Any) -> jax.Array:
            # They order as their bits do, with NaN on top.
            return lax.bitcast_convert_type(read(i), jnp.int32) & 0x7FFFFFFF

        bits = loop(
            lines // run - 1, lambda i, top: jnp.maximum(top, magnitudes(i + 1)), magnitudes(0)
        )
        largest[row] = top = bits.max()
        amax = lax.bitcast_convert_type(jnp.full(bits.shape, top), jnp.float32)

        def write(i: Any, _: None) -> None:
            codes[row, pl.ds(i * run, run)] = to_codes(read(i), amax, limit, dtype)

        loop(lines // run, write)

    def build(outputs: Any, interpret: Any) -> Any:
        return plgpu.kernel(
            body,
            out_type=outputs,
            scratch_types=[
                plgpu.SMEM((lines, THREADS), x.dtype),
                plgpu.Barrier(num_arrivals=len(copies)),
            ],
            grid=(batch * rows,),
            grid_names=("row",),
            kernel_name="quantize_rows",
            interpret=interpret,
        )

    x = pad_to(x, lines * THREADS).reshape(batch * rows, lines, THREADS)
    outputs = jax.ShapeDtypeStruct(x.shape, dtype), jax.ShapeDtypeStruct(x.shape[:1], jnp.int32)
    codes, bits = launch(build, outputs, x)
    amax = lax.bitcast_convert_type(bits, jnp.float32)
    return codes.reshape(batch, rows, -1)[:, :, :k], amax.reshape(batch, rows, 1)
