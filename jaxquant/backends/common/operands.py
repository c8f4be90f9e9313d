"""Quantizes, unpacks or decodes one operand, into whichever form its product's route needs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.backends.base import Floats, Operand, Quantized
from jaxquant.backends.common.int8_form import Linear, Rounded, block_length, is_plain_int8, linear
from jaxquant.backends.common.products import Products
from jaxquant.backends.common.routes import has_few_rows
from jaxquant.contraction import Contraction
from jaxquant.formats import Format, Grid, Vectors, codec, packing, scales, stochastic
from jaxquant.formats.rounding import Step, join, split, step_of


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
        """What `Backend.quantizer` returns."""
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
            grid = codec.fit(c.matrix(self.products.absmax(c, x.values, side), side), format)
            own = Grid(c.from_matrix(grid.scale, side))
            codes = self.matrix(stochastic.encode(x.values, format, own, key, c.order(side)))
        else:
            grid = codec.fit(c.matrix(x.values, side), format, x.given)
            codes = stochastic.encode(c.matrix(x.values, side), format, grid, key)
        return Quantized(format, codes, grid, False)

    def matrix(self, codes: jax.Array) -> jax.Array:
        """Codes in their operand's axes as a matrix. They transpose far faster than floats."""
        return self.c.matrix(self.products.stored(codes), self.side)

    def rounded(self) -> Rounded:
        c, side, x, format = self.c, self.side, self.x, self.format
        if isinstance(x, Quantized):
            if not x.packed:
                return Rounded(format, x.codes, x.params, c.matrix_shape(side))
            element, count = format.element, c.k
            unpack: Callable[..., jax.Array] = self.products.unpack
            if isinstance(element, Vectors):
                unpack, count = packing.unpack, -(-c.k // element.dimension)
            signed = jnp.issubdtype(element.dtype, jnp.signedinteger)
            codes = unpack(x.codes, format.bits, count, signed)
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
            return _moved(linear(self.rounded(), carrier, None), lambda x: c.from_matrix(x, side))

        def rounded(x: Floats) -> tuple[jax.Array, Step]:
            codes, absmax = self.products.quantize_rows(c, x.values, side, *plain)
            # The step passes through its stored form, as that of a prepared weight has.
            return codes, split(join(step_of(absmax, plain[0])))

        codes, step = self.products.compiled_once(rounded)(self.x)
        return Linear([(1, codes)], step)

    def view(self) -> Linear | jax.Array:
        """The operand for a product with packed weights: its int8 linear form, or its floats."""
        c, side, format = self.c, self.side, self.x.format
        # For a few rows, folding a zero point in would cost a second pass over the weights.
        if format is None or (not is_plain_int8(format) and has_few_rows(c, side)):
            return c.view(self.values(), side)
        if format.offset or isinstance(self.x, Quantized):
            return linear(self.rounded(), "int8", None)
        return _moved(self.by_rows("int8"), lambda x: c.matrix(x, side))

    def values(self) -> jax.Array:
        """The rounded values, in the operand's own axes."""
        if isinstance(self.x, Floats) and self.x.format is None:
            return self.x.values
        x = self.rounded()
        return self.c.from_matrix(codec.decode(x.codes, x.format, x.grid, self.c.k), self.side)


def sides_of(
    c: Contraction, operands: Sequence[Operand], products: Products
) -> tuple[Contraction, list[Side]]:
    """Both sides, and `c` with its axes in the order in which they are stored."""
    for side, x in enumerate(operands):
        c = c.grouped(side) if isinstance(x, Quantized) else c
    return c, [Side(c, side, x, products) for side, x in enumerate(operands)]


def _moved(x: Linear, move: Any) -> Linear:
    """A linear form with one block to a row, in other axes."""
    planes = [(weight, move(plane)) for weight, plane in x.planes]
    step, zero = jax.tree.map(move, (x.step, x.zero))
    return Linear(planes, step, zero, None, x.small)


def _scalar(value: Any) -> Any:
    return value.reshape(()) if hasattr(value, "reshape") else value
