"""The low-level products that each backend implements, and from which `routes` builds the rest."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxquant.backends.base import Target
from jaxquant.contraction import Contraction
from jaxquant.formats import packing
from jaxquant.formats.rounding import Step, magnitude_bits, rescale, to_codes, widen


@dataclasses.dataclass(frozen=True)
class Products:
    """The products of plain arrays that every route is made of. Each backend has a subclass.

    Blocked operands are (batch, rows, K) matrices, with scales of shape (batch, rows, blocks).
    """

    target: Target

    def compiled_once(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, with the hint that all sites of one shape may share its compiled code."""
        return fn

    def stored(self, codes: jax.Array) -> jax.Array:
        """A hook to write codes to memory before they are transposed."""
        return codes

    def unpack(self, packed: jax.Array, bits: int, count: int, signed: bool) -> jax.Array:
        """As `packing.unpack`."""
        return packing.unpack(packed, bits, count, signed)

    def absmax(self, c: Contraction, x: jax.Array, side: int) -> jax.Array:
        """Each row's largest magnitude, in the axes of `x`, as float32 or wider."""
        return absmax(widen(x), c.contracted(side))

    def quantize_rows(
        self, c: Contraction, x: jax.Array, side: int, limit: float, dtype: DTypeLike
    ) -> tuple[jax.Array, jax.Array]:
        """Returns `to_codes` of each row, in the axes of `x`, and its `absmax`."""
        x = widen(x)
        amax = self.absmax(c, x, side)
        return to_codes(x, amax, limit, dtype), amax

    def dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """The exact int32 product of int8 arrays, if `c.fits_int32`; or fp8's in float32."""
        raise NotImplementedError

    def scaled_dot(
        self, c: Contraction, lhs: jax.Array, rhs: jax.Array, lhs_step: Step, rhs_step: Step
    ) -> jax.Array:
        """`rescaled` of the product of two int8 or two fp8 operands, for any K."""
        if lhs.dtype != jnp.int8 or c.fits_int32:
            total = self.dot(c, lhs, rhs)
        else:
            total = self._long_dot(c, lhs, rhs, lhs_step.fine.dtype)
        return rescaled(c, total, lhs_step, rhs_step)

    def _long_dot(
        self, c: Contraction, lhs: jax.Array, rhs: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        """A product too long for int32: summed exactly in two words, then rounded to `dtype`."""
        pieces = self.dot(*c.chunks(lhs, rhs)).reshape(-1, *c.out_shape)
        # Each low word is below 2**16, so 2**15 pieces (K up to 2**31) cannot wrap.
        low = (pieces & 0xFFFF).sum(0, dtype=jnp.int32)
        high = (pieces >> 16).sum(0, dtype=jnp.int32) + (low >> 16)
        return high.astype(dtype) * 65536 + (low & 0xFFFF).astype(dtype)

    def inner(self, c: Contraction) -> Contraction:
        """`c` as the products with blocks take it, with K last."""
        return c.as_matrices()

    def block_scaled_dot(
        self,
        c: Contraction,
        lhs: jax.Array,
        rhs: jax.Array,
        lhs_scale: jax.Array,
        rhs_scale: jax.Array,
    ) -> jax.Array:
        """Sums each block's product times its two float32 scales, as (batch, M, N) of `c.dtype`.

        Both operands are int8 or both fp8, with K a whole number of blocks.
        """
        raise NotImplementedError

    def packed_dot(
        self,
        c: Contraction,
        lhs: jax.Array,
        rhs: jax.Array,
        lhs_scale: jax.Array | None,
        rhs_scale: jax.Array,
    ) -> jax.Array:
        """The product with signed 4-bit weights, as (batch, M, N) of `c.dtype`.

        `rhs` is uint8 of shape (batch, N, K / 2), with K a whole number of blocks of even length.
        `lhs` is float with no scale, or int8 with a float32 scale of shape (batch, M, 1).
        """
        raise NotImplementedError


def rescaled(c: Contraction, total: jax.Array, *steps: Step) -> jax.Array:
    """`rescale` to `c.dtype`. Each side's step has one value per row, in that side's axes."""
    spread = (Step(*(c.spread(part, side) for part in step)) for side, step in enumerate(steps))
    return rescale(total, *spread).astype(c.dtype)


def absmax(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The largest magnitudes, with the axes kept. Bits are compared, so a NaN is never dropped."""
    return lax.bitcast_convert_type(magnitude_bits(x).max(tuple(axes), keepdims=True), x.dtype)
