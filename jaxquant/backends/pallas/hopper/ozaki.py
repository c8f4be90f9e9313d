"""Hopper's passes for Ozaki emulation. Ozaki II's products are `products.product`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxquant.backends.pallas.hopper import pipeline
from jaxquant.backends.pallas.hopper.pipeline import LINE, Ring, Stream, Tile, TiledProduct
from jaxquant.backends.pallas.hopper.products import choose_tiles
from jaxquant.backends.pallas.hopper.quantize import THREADS
from jaxquant.backends.pallas.launch import Launcher, ceil_div, divide, loop, pad_to, slice_pair
from jaxquant.contraction import MAX_EXACT_TERMS
from jaxquant.multiword import Slices
from jaxquant.multiword.slices import Tally


def elementwise(
    launch: Launcher,
    function: Callable[..., Sequence[jax.Array]],
    stacks: Sequence[jax.Array],
    vectors: tuple[Sequence[jax.Array], Sequence[jax.Array]],
    count: int,
    dtype: DTypeLike,
) -> jax.Array:
    """Stacks the `count` results of `function(planes, per row, per column)`, in one pass.

    `stacks` are (planes, batch, rows, columns), and vectors (batch, rows or columns).
    """
    _, batch, rows, columns = stacks[0].shape
    lines = ceil_div(columns, THREADS)
    each = min(lines & -lines, 4)  # Four bytes to a thread fill a warp's 128-byte transaction.
    run = each * THREADS
    layout = plgpu.Layout.WG_STRIDED((run,), vec_size=each)

    def read(ref: Any) -> jax.Array:
        return plgpu.load(ref, layout=layout, optimized=False)

    def body(*refs: Any) -> None:
        sources, per_row, per_column, [result] = jax.tree.unflatten(tree, refs)
        row, start = divide(lax.axis_index("run"), lines // each)
        entry, row = divide(row, rows)
        window = pl.ds(start * run, run)
        planes = [read(s.at[i, entry, row, window]) for s in sources for i in range(s.shape[0])]
        row_values = [plgpu.layout_cast(jnp.full(run, v[entry, row]), layout) for v in per_row]
        column_values = [read(v.at[entry, window]) for v in per_column]
        for i, plane in enumerate(function(planes, row_values, column_values)):
            result[i, entry, row, window] = plane.astype(dtype)

    def build(outputs: Any, interpret: Any) -> Any:
        return plgpu.kernel(
            body,
            out_type=outputs,
            grid=(batch * rows * lines // each,),
            grid_names=("run",),
            kernel_name=function.__name__,
            interpret=interpret,
            # Nothing is both read and written, so stores need no barriers between them.
            compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
        )

    width = lines * THREADS
    output = jax.ShapeDtypeStruct((count, batch, rows, width), dtype)
    padded = [[pad_to(x, width) for x in arrays] for arrays in (stacks, vectors[1])]
    [*inputs, _], tree = jax.tree.flatten((padded[0], vectors[0], padded[1], [output]))
    return launch(build, [output], *inputs)[0][..., :columns]


def slice_product(launch: Launcher, lhs: jax.Array, rhs: jax.Array, code: Slices) -> jax.Array:
    """All of Ozaki I's products, for K up to `MAX_EXACT_TERMS`. Only digits leave registers."""
    (_, batch, m, k), n = lhs.shape, rhs.shape[2]
    tiles = choose_tiles(launch, batch, m, max(n, 32), 128)
    steps, columns = ceil_div(k, LINE), tiles.columns

    def stream(planes: jax.Array, side: int) -> Stream:
        rows = columns if side else tiles.rows

        def window(tile: Tile, step: Any) -> tuple[Any, ...]:
            pair, step = divide(step, steps)
            entry = slice_pair(pair, code.count)[1 + side] * batch + tile.batch
            return entry, pl.ds(tile.column if side else tile.row, rows), pl.ds(step * LINE, LINE)

        planes = pipeline.operand(planes.reshape(-1, *planes.shape[2:]), (rows, LINE), LINE)
        return Stream(planes, (rows, LINE), window, LINE, common=bool(side))

    # This many products of a level share the accumulator before it has to be emptied.
    together = min(MAX_EXACT_TERMS // k, code.count)

    def multiply(ring: Ring, store: Any) -> None:
        def digit(level: Any, state: tuple[Any, Tally]) -> tuple[Any, Tally]:
            done, tally = state
            pairs = jnp.maximum(code.count - level, 0)

            def add(i: Any, tally: Tally) -> Tally:
                start, length = done + i * together, jnp.minimum(together, pairs - i * together)
                return tally.add(ring.multiply(start * steps, length * steps, columns, jnp.int32))

            byte, tally = loop(divide(pairs + together - 1, together)[0], add, tally).pop()
            store(byte, level)
            return done + pairs, tally

        zero = pipeline.zeros(columns, jnp.int32)
        loop(code.digits, digit, (jnp.int32(0), Tally(zero, zero)))

    streams = [stream(lhs, 0), stream(rhs, 1)]
    shape, all_steps = (batch, 1, m, n), code.products * steps
    kernel = TiledProduct(
        "slice_product", tiles, shape, jnp.int8, all_steps, streams, multiply, planes=code.digits
    )
    return kernel.run(launch).reshape(code.digits, batch, m, n)
