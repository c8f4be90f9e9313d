"""The low-level products that each backend implements, and from which `routes` builds the rest."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxquant.backends.base import Target
from jaxquant.contraction import Contraction
from jaxquant.formats import packing
from jaxquant.formats.rounding import Step, magnitude_bits, rescale, to_codes, widen
from jaxquant.multiword.slices import Tally


class Scaled(NamedTuple):
    """A (batch, rows, K) matrix of whole blocks, and their float32 (batch, rows, blocks) scales."""

    codes: jax.Array
    scale: jax.Array


@dataclasses.dataclass(frozen=True)
class Products:
    """The products of plain arrays that every route is made of. Each backend has a subclass."""

    target: Target

    def unpack(self, packed: jax.Array, bits: int, count: int, signed: bool) -> jax.Array:
        """As `packing.unpack`."""
        return packing.unpack(packed, bits, count, signed)

    def quantize_rows(
        self, c: Contraction, x: jax.Array, side: int, limit: float, dtype: DTypeLike
    ) -> tuple[jax.Array, jax.Array]:
        """Returns `to_codes` of each row, in the axes of `x`, and its `absmax`."""
        x = widen(x)
        amax = absmax(x, c.contracted(side))
        return to_codes(x, amax, limit, dtype), amax

    def dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """The exact int32 product of int8 arrays, if `c.fits_int32`; or fp8's in float32."""
        raise NotImplementedError

    def pieces(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> tuple[jax.Array, range]:
        """An int8 `dot` of any length, and its leading axes that are still to be summed."""
        pieces = self.dot(c, lhs, rhs) if c.fits_int32 else self.dot(*c.chunks(lhs, rhs))
        return pieces, range(pieces.ndim - len(c.out_shape))

    def add_dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array, tally: Tally) -> Tally:
        """Adds an int8 `dot` of any length, exactly."""
        pieces, axes = self.pieces(c, lhs, rhs)
        if not axes:
            return tally.add(pieces)
        # Each low word is below 2**16, so 2**15 pieces (K up to 2**31) cannot wrap.
        high, low = (x.sum(axes, dtype=jnp.int32) for x in (pieces >> 16, pieces & 0xFFFF))
        return Tally(tally.high + high, tally.low).add(low)

    def float_dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array, dtype: Any) -> jax.Array:
        """A `dot` of any length, rounded to `dtype` once it is summed."""
        if lhs.dtype != jnp.int8 or c.fits_int32:
            return self.dot(c, lhs, rhs).astype(dtype)
        high, low = self.add_dot(c, lhs, rhs, Tally(jnp.int32(0), jnp.int32(0)))
        return high.astype(dtype) * 65536 + low.astype(dtype)

    def scaled_dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array, *steps: Step) -> jax.Array:
        """`rescaled` of the product of two int8 or two fp8 operands, for any K."""
        return rescaled(c, self.float_dot(c, lhs, rhs, steps[0].fine.dtype), *steps)


def rescaled(c: Contraction, total: jax.Array, *steps: Step) -> jax.Array:
    """`rescale` to `c.dtype`. Each side's step has one value per row, in that side's axes."""
    spread = (Step(*(c.spread(part, side) for part in step)) for side, step in enumerate(steps))
    return rescale(total, *spread).astype(c.dtype)


def absmax(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The largest magnitudes, with the axes kept. Bits are compared, so a NaN is never dropped."""
    return lax.bitcast_convert_type(magnitude_bits(x).max(tuple(axes), keepdims=True), x.dtype)
