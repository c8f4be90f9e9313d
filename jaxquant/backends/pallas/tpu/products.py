"""TPU products of 8-bit matrices: lhs (batch, M, K) by rhs (batch, N, K)."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxquant.backends.common.products import Scaled
from jaxquant.backends.pallas.launch import Epilogue, Launcher, ceil_div, even_pieces, pad_to
from jaxquant.backends.pallas.tpu import grid
from jaxquant.backends.pallas.tpu.grid import LANES, Tiles

# A tile does 2 / (1/rows + 1/columns) operations for each byte read: 1365, where v5e needs
# about 480 to keep its matrix units busy and v6e about 1120.
_TILES = Tiles(1024, 2048, 1024)
_BLOCK_TILES = Tiles(512, 1024, 1024)
_MOST_PIECES = 8  # Each piece of a step is unrolled.
_AS_FLOAT32 = Epilogue(jnp.float32)


def product(
    launch: Launcher, lhs: jax.Array, rhs: jax.Array, end: Epilogue, by_columns: bool = False
) -> jax.Array:
    """Returns the epilogue `end` applied to `lhs · rhs`, as (batch, M, N).

    If `by_columns`, the rhs is read as the (batch, K, N) it came from, so XLA drops the transpose.
    """
    (batch, m, k), n = lhs.shape, rhs.shape[1]
    t = (launch.tiles or _TILES).fit(m, n, k)
    steps = ceil_div(k, t.terms)
    lhs = pad_to(lhs, steps * t.terms)
    rhs = pad_to(rhs, steps * t.terms) if by_columns else rhs

    def weights(block: jax.Array) -> jax.Array:
        """Zeroes fp8 codes past K, which may be NaN. Others are harmless, as they meet zeros."""
        if rhs.dtype == jnp.int8 or rhs.shape[2] == steps * t.terms:
            return block
        words = pltpu.bitcast(block, jnp.int32)
        inside = lax.broadcasted_iota(jnp.int32, words.shape, 1) < k - pl.program_id(3) * t.terms
        return pltpu.bitcast(jnp.where(inside, words, 0), block.dtype)

    def term(left: Any, right: Any) -> jax.Array:
        return grid.dot(left[...], weights(right[...]), int(not by_columns))

    turned = pl.BlockSpec((None, t.terms, t.columns), lambda b, i, j, s: (b, s, j))
    right = (rhs.swapaxes(1, 2), turned) if by_columns else _operand(rhs, 1, t)
    inputs, exact = [_operand(lhs, 0, t), right], lhs.dtype == jnp.int8
    name = "int8_product" if exact else "fp8_product"
    return run_product(launch, name, term, t, (batch, m, n, steps), inputs, end, exact)


def block_product(launch: Launcher, left: Scaled, right: Scaled) -> jax.Array:
    """Sums the product of each block times its two scales, in float32."""
    lhs, lhs_scale, piece = even_pieces(*left, 32, 512)
    rhs, rhs_scale, _ = even_pieces(*right, 32, 512)
    (batch, m, k), n = lhs.shape, rhs.shape[1]
    t = launch.tiles or _BLOCK_TILES
    t = Tiles(t.rows, t.columns, min(t.terms, _MOST_PIECES * piece)).fit(m, n, k, max(piece, LANES))
    steps, pieces = ceil_div(k, t.terms), t.terms // piece

    def term(left: Any, right: Any, left_scale: Any, right_scale: Any) -> jax.Array:
        def one(i: int) -> jax.Array:
            terms = slice(i * piece, (i + 1) * piece)
            sums = grid.dot(left[:, terms], right[:, terms]).astype(jnp.float32)
            return sums * (left_scale[:, i : i + 1] * right_scale[i : i + 1])

        return sum(map(one, range(1, pieces)), one(0))

    lhs_scale = pad_to(lhs_scale, steps * pieces).reshape(batch, m, steps, pieces).swapaxes(1, 2)
    inputs = [
        _operand(pad_to(lhs, steps * t.terms), 0, t),
        _operand(pad_to(rhs, steps * t.terms), 1, t),
        (lhs_scale, pl.BlockSpec((None, None, t.rows, pieces), lambda b, i, j, s: (b, s, i, 0))),
        column_scales(rhs_scale, t, steps, pieces),
    ]
    return run_product(launch, "block_product", term, t, (batch, m, n, steps), inputs)


def _operand(x: jax.Array, side: int, t: Tiles) -> tuple[jax.Array, pl.BlockSpec]:
    shape = None, t.columns if side else t.rows, t.terms
    return x, pl.BlockSpec(shape, lambda b, i, j, s: (b, j if side else i, s))


def column_scales(
    scale: jax.Array, t: Tiles, steps: int, pieces: int
) -> tuple[jax.Array, pl.BlockSpec]:
    """The rhs's scales, (batch, N, all pieces), as an input with one row for each piece."""
    scale = pad_to(scale, steps * pieces).swapaxes(1, 2).reshape(len(scale), steps, pieces, -1)
    return scale, pl.BlockSpec((None, None, pieces, t.columns), lambda b, i, j, s: (b, s, 0, j))


def run_product(
    launch: Launcher,
    name: str,
    term: Callable[..., jax.Array],
    t: Tiles,
    sizes: tuple[int, int, int, int],
    inputs: Sequence[tuple[jax.Array, pl.BlockSpec]],
    end: Epilogue = _AS_FLOAT32,
    exact: bool = False,
    phases: int = 1,
) -> jax.Array:
    """Sums `term(*inputs)` over the steps, in int32 if `exact`, and stores `end` of that.

    `sizes` are (batch, M, N, steps). Each of `t.terms` stands for `phases` terms.
    """
    batch, m, n, steps = sizes
    tree = jax.tree.structure(([0] * len(inputs), *end.vectors, 0, 0))

    def body(*refs: Any) -> None:
        blocks, *vectors, result, total = jax.tree.unflatten(tree, refs)

        def store(sums: jax.Array) -> None:
            values = ([ref[...] for ref in side] for side in vectors)
            result[...] = end.function(sums, *values).astype(end.dtype)

        own, step = term(*blocks), pl.program_id(3)
        if steps == 1:
            return store(own)

        @pl.when(step == 0)
        def _() -> None:
            total[...] = jnp.zeros_like(total)

        total[...] += own
        pl.when(step == steps - 1)(lambda: store(total[...]))

    block = pl.BlockSpec((None, t.rows, t.columns), lambda b, i, j, s: (b, i, j))
    output = jax.ShapeDtypeStruct((batch, m, n), end.dtype), block
    total = pltpu.VMEM((t.rows, t.columns), jnp.int32 if exact else jnp.float32)
    blocks = batch, ceil_div(m, t.rows), ceil_div(n, t.columns), steps
    flops = 2 * batch * m * n * steps * t.terms * phases
    arrays = [*inputs, *grid.vector_inputs(end, t.rows, t.columns)]
    return grid.run(launch, name, body, blocks, arrays, [output], [total], flops)[0]
