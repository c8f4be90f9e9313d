"""A TPU's passes for Ozaki emulation. Ozaki II's products are `products.product`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxquant.backends.pallas.launch import Epilogue, Launcher, ceil_div, loop, pad_to, slice_pair
from jaxquant.backends.pallas.sharded import Arrays
from jaxquant.backends.pallas.tpu import grid
from jaxquant.backends.pallas.tpu.grid import BYTE_ROWS, LANES, Tiles
from jaxquant.multiword import Slices
from jaxquant.multiword.slices import Tally

_ELEMENTWISE_BLOCK = 256, 512
_SLICE_TILES = Tiles(512, 1024, 2048)


def elementwise(launch: Launcher, stacks: Arrays, end: Epilogue, count: int) -> jax.Array:
    """Maps `end` over stacks of (planes, batch, rows, columns), and stacks its `count` results."""
    _, batch, m, n = stacks[0].shape
    rows = grid.share(m, _ELEMENTWISE_BLOCK[0], BYTE_ROWS)
    columns = grid.share(n, _ELEMENTWISE_BLOCK[1], LANES)
    tree = jax.tree.structure((stacks, *end.vectors, 0))

    def body(*refs: Any) -> None:
        sources, per_row, per_column, result = jax.tree.unflatten(tree, refs)

        def strip(i: Any, _: None) -> None:
            window = pl.ds(pl.multiple_of(i * BYTE_ROWS, BYTE_ROWS), BYTE_ROWS)
            planes = [s[plane, window] for s in sources for plane in range(s.shape[0])]
            values = [v[window] for v in per_row], [v[...] for v in per_column]
            for plane, x in enumerate(end.function(planes, *values)):
                result[plane, window] = x.astype(end.dtype)

        loop(rows // BYTE_ROWS, strip)

    def block(planes: int) -> pl.BlockSpec:
        return pl.BlockSpec((planes, None, rows, columns), lambda b, i, j: (0, b, i, j))

    inputs = [(s, block(len(s))) for s in stacks] + grid.vector_inputs(end, rows, columns)
    output = jax.ShapeDtypeStruct((count, batch, m, n), end.dtype), block(count)
    blocks = batch, ceil_div(m, rows), ceil_div(n, columns)
    return grid.run(launch, end.function.__name__, body, blocks, inputs, [output])[0]


def slice_product(launch: Launcher, lhs: jax.Array, rhs: jax.Array, code: Slices) -> jax.Array:
    """All of Ozaki I's products. Only digits leave VMEM."""
    (_, batch, m, k), n = lhs.shape, rhs.shape[2]
    t = (launch.tiles or _SLICE_TILES).fit(m, n, k)
    steps = ceil_div(k, t.terms)

    def body(left: Any, right: Any, digits: Any, high: Any, low: Any) -> None:
        pair, step = pl.program_id(3), pl.program_id(4)
        level, plane, _ = slice_pair(pair, code.count)

        @pl.when((pair == 0) & (step == 0))
        def start() -> None:
            high[...] = low[...] = jnp.zeros_like(low)

        high[...], low[...] = Tally(high[...], low[...]).add(grid.dot(left[...], right[...]))

        def pop(i: Any, _: None) -> None:
            byte, (high[...], low[...]) = Tally(high[...], low[...]).pop()
            digits[level + i] = byte.astype(jnp.int8)

        # A level ends with the top plane of the lhs. The last level also empties the tally.
        @pl.when((plane == code.count - 1) & (step == steps - 1))
        def end_level() -> None:
            loop(jnp.where(level == code.count - 1, code.digits - level, 1), pop)

    def operand(planes: jax.Array, side: int) -> tuple[jax.Array, pl.BlockSpec]:
        def place(b: Any, i: Any, j: Any, pair: Any, step: Any) -> tuple[Any, ...]:
            return slice_pair(pair, code.count)[1 + side], b, j if side else i, step

        shape = None, None, t.columns if side else t.rows, t.terms
        return pad_to(planes, steps * t.terms), pl.BlockSpec(shape, place)

    block = pl.BlockSpec((code.digits, None, t.rows, t.columns), lambda b, i, j, *_: (0, b, i, j))
    output = jax.ShapeDtypeStruct((code.digits, batch, m, n), jnp.int8), block
    blocks = batch, ceil_div(m, t.rows), ceil_div(n, t.columns), code.products, steps
    tally = [pltpu.VMEM((t.rows, t.columns), jnp.int32)] * 2
    inputs = [operand(lhs, 0), operand(rhs, 1)]
    flops = 2 * code.products * batch * m * n * k
    return grid.run(launch, "slice_product", body, blocks, inputs, [output], tally, flops)[0]
