"""A few rows times a weight of 4 or 8 bits, on any NVIDIA GPU from the A100 on.

This is the product of token generation, bound by reading the weight. `kernel` generates PTX for
the weight's format, which reads codes and parameters where they are stored. This module gives it
its operands. It multiplies bfloat16 rows, so XLA first rounds or splits any others.
"""

import dataclasses
import importlib
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxquant.backends.base import Operand, Target
from jaxquant.backends.common.decoded import (
    Decoded,
    Formats,
    by_exponent,
    decoded,
    exact_in_bfloat16,
    finish,
    level_bits,
    row_step,
    whole_numbers,
)
from jaxquant.backends.common.operands import Side, sides_of
from jaxquant.backends.common.products import Products, absmax
from jaxquant.backends.common.routes import Route
from jaxquant.backends.pallas import sharded
from jaxquant.backends.pallas.gemv import decode
from jaxquant.backends.pallas.gemv.config import GemvConfig, GemvTiles
from jaxquant.backends.pallas.gemv.weight import StoredWeight
from jaxquant.backends.pallas.kernels import bfloat16_terms
from jaxquant.contraction import Contraction
from jaxquant.formats import Float, Vectors
from jaxquant.formats.rounding import Step, exponent_of, invert, power_of_two

# The rows that share one pass over the weight. More rows take further passes.
GEMV_ROWS = 32
# Tiny rows are scaled up to this exponent, so what underflows is under 2**-63 of their largest.
_LEAST_EXPONENT = -40


def side_for(c: Contraction, formats: Formats, route: Route) -> int | None:
    """Which side the kernel can take as its weight, if either."""
    m, n = (c.matrix_shape(side)[1] for side in (0, 1))
    side = formats.index(None) ^ 1 if None in formats else int(m <= n)
    format = formats[side]
    if format is None or format.bits not in (4, 8) or isinstance(format.element, Vectors):
        return None
    if any(size and size < c.k and size * format.bits % 32 for *_, size in format.blocks.values()):
        return None  # Its blocks end within the 32-bit words that the kernel decodes.
    # The kernel sums bare levels in float32, and counts terms and rows in 32 bits.
    usual = 2.0**-32 <= max(map(abs, format.element.range)) <= 2.0**17
    if jnp.float64 in (c.dtype, c.operand_dtype) or not usual or max(c.k, m, n) >= 2**28:
        return None
    # An int8 product by rows has the same bits on every backend.
    exact = route.kind == "rows" and route.carrier == "int8"
    return side if not exact or whole_numbers(c, formats) else None


def _rows(side: Side) -> tuple[Decoded, bool]:
    """The activations, as bfloat16 where allowed, and whether that type holds them exactly."""
    x, format = decoded(side), side.x.format
    exact = exact_in_bfloat16(format, side.c.k) if format else x.values.dtype == jnp.bfloat16
    if exact or (format and format.bits <= 8 and side.c.operand_dtype == jnp.bfloat16):
        x = x._replace(values=x.values.astype(jnp.bfloat16))
    return x, exact


@dataclasses.dataclass(frozen=True)
class Gemv:
    """The product `c`, whose `side` is the weight, on a GPU with `cores` multiprocessors."""

    c: Contraction
    side: int
    formats: Formats
    target: Target
    cores: int
    tiles: GemvTiles | None = None

    def __call__(self, *operands: Operand) -> jax.Array:
        """Computes the product. This is the `run` of the kernel that `Backend.matmul` returns."""
        c, sides = sides_of(self.c, operands, Products(self.target))
        side, split = self.side, self.target.partitioned
        w, (x, exact) = sides[side].rounded(), _rows(sides[1 - side])
        names, step = [*w.format.blocks], None
        if whole_numbers(c, self.formats):  # They are summed exactly, and only then scaled.
            step = jax.tree.map(lambda part: c.from_matrix(part, side), row_step(w)[1])
            names = [name for name in names if name == "offset"]
        elif x.step:  # With its exponent in the rows, sums leave the range only if results do.
            fine, power = by_exponent(x.step)
            x = Decoded((x.values * power).astype(x.values.dtype), Step(fine, jnp.ones_like(fine)))
        inner = sharded.unmerged(c) if split else c.as_matrices()
        rows = x.values.transpose(c.order(1 - side)).reshape(inner.shape(1 - side))
        weight = StoredWeight.of(w, names, inner.shape(side)[:-1])
        if not split and w.shape == inner.shape(side):
            weight = weight.in_place(w, operands[side].source)

        def local(rows: jax.Array, *arrays: jax.Array) -> jax.Array:
            own = dataclasses.replace(weight, arrays=dict(zip(weight.arrays, arrays, strict=True)))
            return self._product(own, rows, exact)

        unit = math.lcm(8 // w.format.bits, *weight.lengths) if split else None
        total = sharded.by_weight(inner, side, local, [rows, *weight.arrays.values()], unit)
        return finish(c, total.reshape(c.out_shape), (x.step, step) if side else (step, x.step))

    def _product(self, w: StoredWeight, rows: jax.Array, exact: bool) -> jax.Array:
        """One device's (batch, m, n) sums. `exact` says that bfloat16 holds the rows exactly."""
        if whole_numbers(self.c, self.formats):
            return self._kernel(w, rows, jnp.int32, False)
        if exact and None in self.formats:
            last = self.c.dtype == jnp.bfloat16 and not self.target.partitioned
            return self._kernel(w, rows, jnp.bfloat16 if last else jnp.float32, True)
        exponent = exponent_of(absmax(rows.astype(jnp.float32), (2,)))
        power = power_of_two(jnp.minimum(exponent - _LEAST_EXPONENT, 0), jnp.float32)
        raised = rows if rows.dtype == jnp.float16 else (rows * invert(power)).astype(rows.dtype)
        terms = bfloat16_terms(raised)
        total = self._kernel(w, jnp.concatenate(terms, 1), jnp.float32, exact)
        return total.reshape(len(rows), len(terms), rows.shape[1], -1).sum(1) * power

    def _kernel(self, w: StoredWeight, rows: jax.Array, dtype: DTypeLike, exact: bool) -> jax.Array:
        (batch, m, k), n, format = rows.shape, w.arrays["codes"].shape[1], w.format
        narrow = self.c.operand_dtype == jnp.bfloat16
        sizes, indexed = (batch, m, n, k), "index" in w.arrays
        config = GemvConfig(format, *sizes, w.parameters(), jnp.dtype(dtype), narrow, indexed)
        # A bfloat16 model allows a term two roundings. If rows and levels are exact, the scale and
        # the scaled weight may be rounded, which fits more rows to an mma and suits fp8's range.
        spare = narrow and exact and (format.integer or level_bits(format) <= 8)
        wide = isinstance(format.element, Float) and format.bits == 8
        if spare and (wide or (config.share < 4 and config.groups > 1)):
            config = dataclasses.replace(config, rounds_weights=True)
        arrays = w.arrays | {"rows": rows}
        if decode.by_table(format.element):
            arrays["table"] = jnp.asarray(config.tables)
        # Importing Pallas takes a while, and most programs on a CPU never need it.
        call = importlib.import_module(f"{__name__}.call")
        return call.run(config.tiled(self.cores, self.tiles), arrays)
