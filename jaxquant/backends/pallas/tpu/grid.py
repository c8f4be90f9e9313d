"""The skeleton of every TPU kernel: a grid of blocks that Pallas double-buffers through VMEM.

A block may hang over the end of the rows or columns of a result. What it reads there is
arbitrary and what it writes is dropped, so only contracted axes need padding.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxquant.backends.pallas.launch import Epilogue, Launcher, ceil_div, largest_divisor, round_up

LANES = 128
BYTE_ROWS = 32  # The rows of int8 in one vector register.
# Three quarters of the smallest VMEM since v5e, the 64 MiB of v5p.
VMEM_BYTES = 48 * 2**20


@dataclasses.dataclass(frozen=True)
class Tiles:
    """The largest block of a product, in multiples of 128."""

    rows: int
    columns: int
    terms: int

    def fit(self, m: int, n: int, k: int, unit: int = LANES) -> "Tiles":
        """Shrinks the tiles to cut a product evenly. `terms` becomes a multiple of `unit`."""
        units = ceil_div(k, unit)
        most = max(self.terms // unit, 1)
        # Padding K copies both operands, so prefer a somewhat shorter block that divides it.
        exact = largest_divisor(units, most)
        terms = exact if 4 * exact > min(most, units) else share(units, most, 1)
        return Tiles(share(m, self.rows, BYTE_ROWS), share(n, self.columns, LANES), terms * unit)


def share(size: int, most: int, unit: int) -> int:
    """The length of the fewest equal blocks up to `most` that cover `size`, rounded to `unit`."""
    return round_up(ceil_div(size, ceil_div(size, most)), unit)


def dot(lhs: jax.Array, rhs: jax.Array, rhs_axis: int = 1) -> jax.Array:
    """The product of two blocks on the matrix unit, as int32 or float32."""
    total = jnp.int32 if lhs.dtype == jnp.int8 else jnp.float32
    dims = ((1,), (rhs_axis,)), ((), ())
    # Naming the precision keeps a caller's `default_matmul_precision` out of the kernel.
    return lax.dot_general(lhs, rhs, dims, lax.Precision.DEFAULT, preferred_element_type=total)


def run(
    launch: Launcher,
    name: str,
    body: Callable[..., None],
    grid: tuple[int, ...],
    inputs: Sequence[tuple[jax.Array, pl.BlockSpec]],
    outputs: Sequence[tuple[jax.ShapeDtypeStruct, pl.BlockSpec]],
    scratch: Sequence[Any] = (),
    flops: int = 0,
) -> list[jax.Array]:
    """Runs `body` on each block. The first three grid axes are independent; others run in order."""

    # XLA schedules transfers around a kernel by this cost estimate.
    arrays: list[Any] = [x for x, _ in (*inputs, *outputs)]
    moved = sum(x.size * x.dtype.itemsize for x in arrays)
    cost = pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=moved)
    order: Any = ["parallel" if axis < 3 else "arbitrary" for axis in range(len(grid))]
    params = pltpu.CompilerParams(dimension_semantics=order, vmem_limit_bytes=VMEM_BYTES)
    build = functools.partial(
        pl.pallas_call,
        body,
        grid=grid,
        in_specs=[spec for _, spec in inputs],
        out_specs=[spec for _, spec in outputs],
        scratch_shapes=scratch,
        name=name,
        cost_estimate=cost,
        interpret=launch.interpret or False,
        compiler_params=params,
    )
    return launch(build, [kind for kind, _ in outputs], *(x for x, _ in inputs))


def vector_inputs(end: Epilogue, rows: int, columns: int) -> list[tuple[jax.Array, pl.BlockSpec]]:
    """Inputs of one value per row and per column, for a grid that begins (batch, row, column)."""
    per_row = pl.BlockSpec((None, rows, 1), lambda b, i, *_: (b, i, 0))
    per_column = pl.BlockSpec((None, 1, columns), lambda b, _, j, *__: (b, 0, j))
    down, across = end.spread()
    return [(v, per_row) for v in down] + [(v, per_column) for v in across]
