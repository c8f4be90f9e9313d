"""Quantizes, unpacks or decodes one operand, into whichever form its product's route needs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.backends.base import Floats, Operand, Quantized
from jaxquant.backends.common.int8_form import Linear, Rounded, block_length, linear
from jaxquant.backends.common.products import Products, absmax
from jaxquant.backends.common.tiles import compiled_once, materialize
from jaxquant.contraction import Contraction
from jaxquant.formats import Format, Grid, Vectors, codec, packing, scales, stochastic
from jaxquant.formats.rounding import Step, join, split, step_of, widen


def by_absmax(x: Operand, k: int) -> tuple[float, Any] | None:
    """The largest code and the codes' dtype, if `x` takes plain per-row absmax quantization."""
    if isinstance(x, Quantized) or x.format is None or x.given.arrays():
        return None
    limit, dtype = scales.plain_limit(x.format), scales.FP8.get(x.format.element, jnp.int8)  # type: ignore[arg-type]
    whole_rows = x.format.row_local and not block_length(x.format, k, "floats")
    return (limit, dtype) if limit and whole_rows else None


@dataclasses.dataclass(frozen=True)
class Side:
    """One operand of the contraction `c`, with its conversions."""

    c: Contraction
    side: int
    x: Operand
    products: Products

    @property
    def format(self) -> Format:
        assert self.x.format is not None
        return self.x.format

    def quantized(self) -> Quantized:
        """The operand rounded to its format, as `Backend.quantizer` returns it."""
        c, side, x, format = self.c, self.side, self.x, self.format
        assert isinstance(x, Floats)
        if plain := by_absmax(x, c.k):
            codes, absmax = self.products.quantize_rows(c, x.values, side, *plain)
            grid = Grid(join(step_of(c.matrix(absmax, side), plain[0])))
            return Quantized(format, self.matrix(codes.view(format.element.dtype)), grid, False)
        codes, grid = codec.fit_and_encode(c.matrix(x.values, side), format, x.given)
        return Quantized(format, codes, grid, False)

    def drawn(self, key: jax.Array) -> Quantized:
        """As `quantized`, but stochastically."""
        c, side, x, format = self.c, self.side, self.x, self.format
        assert isinstance(x, Floats)
        if by_absmax(x, c.k):
            amax = absmax(widen(x.values), c.contracted(side))
            grid = codec.fit(c.matrix(amax, side), format)
            own = Grid(c.from_matrix(grid.scale, side))
            codes = self.matrix(stochastic.encode(x.values, format, own, key, c.order(side)))
        else:
            grid = codec.fit(c.matrix(x.values, side), format, x.given)
            codes = stochastic.encode(c.matrix(x.values, side), format, grid, key)
        return Quantized(format, codes, grid, False)

    def matrix(self, codes: jax.Array) -> jax.Array:
        """Codes in their operand's axes as a matrix. They transpose far faster than floats."""
        return self.c.matrix(
            materialize(codes) if self.products.target.one_cpu else codes, self.side
        )

    def rounded(self) -> Rounded:
        c, side, x, format = self.c, self.side, self.x, self.format
        if isinstance(x, Quantized):
            if not x.packed:
                return Rounded(format, x.codes, x.params, c.matrix_shape(side))
            if isinstance(format.element, Vectors):
                codes = packing.codes_of(x.codes, format.element, c.k)
            else:
                codes = self.products.unpack(x.codes, format.bits, c.k, format.element.signed)
            return Rounded(format, codes, x.params, c.matrix_shape(side), x.codes)
        arrays = x.given.arrays()
        if format.row_local and all(jnp.size(value) == 1 for value in arrays.values()):
            values, given = c.view(x.values, side), jax.tree.map(_scalar, x.given)
        else:
            values, given = c.matrix(x.values, side), x.given
        return Rounded(format, *codec.fit_and_encode(values, format, given), values.shape)

    def by_rows(self, carrier: str) -> Linear:
        """The linear form of a format with one block to a row, in the operand's own axes."""
        c, side, plain = self.c, self.side, by_absmax(self.x, self.c.k)
        if plain is None or (plain[1] == jnp.int8) != (carrier == "int8"):
            return linear(self.rounded(), carrier, None).moved(self.in_own_axes)

        def rounded(x: Floats) -> tuple[jax.Array, Step]:
            codes, absmax = self.products.quantize_rows(c, x.values, side, *plain)
            # The step passes through its stored form, as that of a prepared weight has.
            return codes, split(join(step_of(absmax, plain[0])))

        codes, step = compiled_once(rounded, self.products.target)(self.x)
        return Linear([(1, codes)], step)

    def in_own_axes(self, matrices: Any) -> Any:
        """Reshapes a pytree of views, matrices or per-row values into the operand's axes."""
        return jax.tree.map(lambda x: self.c.from_matrix(x, self.side), matrices)

    def values(self) -> jax.Array:
        """The rounded values, in the operand's own axes."""
        if isinstance(self.x, Floats) and self.x.format is None:
            return self.x.values
        x = self.rounded()
        return self.in_own_axes(codec.decode(x.codes, x.format, x.grid, self.c.k))


def sides_of(
    c: Contraction, operands: Sequence[Operand], products: Products
) -> tuple[Contraction, list[Side]]:
    """Both sides, and `c` with its axes in the order in which they are stored."""
    for side, x in enumerate(operands):
        c = c.grouped(side) if isinstance(x, Quantized) else c
    return c, [Side(c, side, x, products) for side, x in enumerate(operands)]


def _scalar(value: Any) -> Any:
    return value.reshape(()) if hasattr(value, "reshape") else value
