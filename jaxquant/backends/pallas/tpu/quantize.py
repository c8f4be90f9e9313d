"""The TPU quantizer: a block holds whole rows in VMEM, so they are read only once."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxquant.backends.pallas.launch import (
    Launcher,
    ceil_div,
    largest_divisor,
    loop,
    pad_to,
    round_up,
)
from jaxquant.backends.pallas.tpu import grid
from jaxquant.backends.pallas.tpu.grid import BYTE_ROWS, LANES
from jaxquant.formats.rounding import magnitude_bits, to_codes

_BLOCK_ENTRIES = 2**19  # Enough for a transfer to reach full speed.
_RUN_ENTRIES = 2**16  # The entries that one iteration of the loop unrolls.


def can_quantize(k: int, itemsize: int, by_columns: bool) -> bool:
    """Whether two of the narrowest blocks, and their codes, leave room in VMEM."""
    rows = LANES if by_columns else BYTE_ROWS
    return 2 * rows * k * (itemsize + 1) <= grid.VMEM_BYTES * 7 // 8


def quantize(
    launch: Launcher, x: jax.Array, limit: float, dtype: DTypeLike, by_columns: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the codes of (batch, rows, K), and each row's largest magnitude.

    If `by_columns`, `x` was transposed from (batch, K, rows), and is read that way.
    """
    batch, rows, k = x.shape
    axis, unit = (0, LANES) if by_columns else (1, BYTE_ROWS)
    size = round_up(k, LANES)
    height = grid.share(rows, round_up(max(_BLOCK_ENTRIES // size, 1), unit), unit)
    run = LANES * largest_divisor(size // LANES, _RUN_ENTRIES // height // LANES)

    def in_axis_order(row: Any, term: Any) -> tuple[Any, Any]:
        return (term, row) if by_columns else (row, term)

    def turn(array: jax.Array) -> jax.Array:
        return array.swapaxes(1, 2) if by_columns else array

    def body(source: Any, codes: Any, largest: Any) -> None:
        def window(i: Any) -> tuple[Any, Any]:
            return in_axis_order(slice(None), pl.ds(pl.multiple_of(i * run, run), run))

        def raise_top(i: Any, top: jax.Array) -> jax.Array:
            bits = magnitude_bits(source[window(i)].astype(jnp.float32))
            return jnp.maximum(top, bits.max(axis, keepdims=True))

        top = loop(size // run, raise_top, jnp.zeros(largest.shape, jnp.int32))
        largest[...] = amax = lax.bitcast_convert_type(top, jnp.float32)

        def write(i: Any, _: None) -> None:
            codes[window(i)] = to_codes(source[window(i)].astype(jnp.float32), amax, limit, dtype)

        loop(size // run, write)

    def output(terms: int, kind: DTypeLike) -> tuple[jax.ShapeDtypeStruct, pl.BlockSpec]:
        block = pl.BlockSpec(
            (None, *in_axis_order(height, terms)), lambda b, i: (b, *in_axis_order(i, 0))
        )
        return jax.ShapeDtypeStruct((batch, *in_axis_order(rows, terms)), kind), block

    outputs = [output(size, dtype), output(1, jnp.float32)]
    inputs = [(turn(pad_to(x, size)), outputs[0][1])]
    blocks = batch, ceil_div(rows, height)
    codes, amax = grid.run(launch, "quantize_rows", body, blocks, inputs, outputs)
    return turn(codes)[:, :, :k], turn(amax)
