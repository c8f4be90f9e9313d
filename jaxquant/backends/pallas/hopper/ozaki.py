"""Hopper's passes for Ozaki emulation. Ozaki II's products are `products.product`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxquant.backends.pallas.hopper.pipeline import LINE, Ring, TiledProduct
from jaxquant.backends.pallas.hopper.products import choose_tiles
from jaxquant.backends.pallas.hopper.quantize import THREADS
from jaxquant.backends.pallas.launch import Epilogue, Launcher, ceil_div, divide, loop, pad_to
from jaxquant.backends.pallas.sharded import Arrays
from jaxquant.contraction import MAX_EXACT_TERMS
from jaxquant.multiword import Slices
from jaxquant.multiword.slices import Tally


def elementwise(launch: Launcher, stacks: Arrays, end: Epilogue, count: int) -> jax.Array:
    """Maps `end` over stacks of (planes, batch, rows, columns), and stacks its `count` results."""
    _, batch, rows, columns = stacks[0].shape
    lines = ceil_div(columns, THREADS)
    each = min(lines & -lines, 4)  # Four bytes to a thread fill a warp's 128-byte transaction.
    run = each * THREADS
    layout = plgpu.Layout.WG_STRIDED((run,), vec_size=each)

    def read(ref: Any) -> jax.Array:
        return plgpu.load(ref, layout=layout, optimized=False)

    def body(*refs: Any) -> None:
        sources, per_row, per_column, [result] = jax.tree.unflatten(tree, refs)
        row, start = divide(lax.axis_index("block"), lines // each)
        entry, row = divide(row, rows)
        window = pl.ds(start * run, run)
        planes = [read(s.at[i, entry, row, window]) for s in sources for i in range(s.shape[0])]
        row_values = [plgpu.layout_cast(jnp.full(run, v[entry, row]), layout) for v in per_row]
        column_values = [read(v.at[entry, window]) for v in per_column]
        for i, plane in enumerate(end.function(planes, row_values, column_values)):
            result[i, entry, row, window] = plane.astype(end.dtype)

    output = jax.ShapeDtypeStruct((count, batch, rows, lines * THREADS), end.dtype)
    padded = [[pad_to(x, lines * THREADS) for x in arrays] for arrays in (stacks, end.vectors[1])]
    [*inputs, _], tree = jax.tree.flatten((padded[0], end.vectors[0], padded[1], [output]))
    # Nothing is both read and written, so stores need no barriers between them.
    params = plgpu.CompilerParams(unsafe_no_auto_barriers=True)
    name, blocks = end.function.__name__, batch * rows * lines // each
    [result] = launch.on_gpu(name, body, blocks, [output], *inputs, compiler_params=params)
    return result[..., :columns]


def slice_product(launch: Launcher, lhs: jax.Array, rhs: jax.Array, code: Slices) -> jax.Array:
    """All of Ozaki I's products, for K up to `MAX_EXACT_TERMS`. Only digits leave registers."""
    (_, batch, m, k), n = lhs.shape, rhs.shape[2]
    tiles, steps = choose_tiles(launch, batch, m, max(n, 32), 128), ceil_div(k, LINE)
    # This many products of a level share the accumulator before it has to be emptied.
    together = min(MAX_EXACT_TERMS // k, code.count)

    def multiply(ring: Ring, store: Any) -> None:
        def digit(level: Any, state: tuple[Any, Tally]) -> tuple[Any, Tally]:
            done, tally = state
            pairs = jnp.maximum(code.count - level, 0)

            def add(i: Any, tally: Tally) -> Tally:
                start, length = done + i * together, jnp.minimum(together, pairs - i * together)
                return tally.add(ring.multiply(start * steps, length * steps))

            byte, tally = loop(divide(pairs + together - 1, together)[0], add, tally).pop()
            store(byte, level)
            return done + pairs, tally

        zero = ring.zeros(jnp.int32)
        loop(code.digits, digit, (jnp.int32(0), Tally(zero, zero)))

    kernel = TiledProduct("slice_product", tiles, lhs, rhs, multiply, Epilogue(jnp.int8), code=code)
    return kernel.run(launch).reshape(code.digits, batch, m, n)
