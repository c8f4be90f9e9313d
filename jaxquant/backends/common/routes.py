"""The three *routes* of a quantized product: by rows, by blocks, or dequantized.

The choice depends on formats and shapes alone, never on whether a weight was prepared, so that
preparing one changes no bit of the result.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.backends.common.int8_form import (
    Linear,
    block_length,
    fp8_type,
    runs_as_int8,
)
from jaxquant.backends.common.products import Products, Scaled, rescaled
from jaxquant.contraction import MAX_EXACT_TERMS, Contraction
from jaxquant.formats import Format
from jaxquant.formats.blocks import pad_last
from jaxquant.formats.rounding import Step, invert, split_step

# Below this, scaling each block's product costs more than dequantizing.
SHORTEST_BLOCK = 8
# Invariant: a sum of products of two values within ±255 fits in int32. Its parts may wrap, and
# still add up to it.
MAX_SHIFTED_TERMS = (2**31 - 1) // 255**2


class Route(NamedTuple):
    """How a contraction runs.

    Attributes:
        kind: "rows", "blocks" or "dequantized".
        carrier: "int8" or "fp8".
        length: The terms that share a scale, or None for all.
        reason: Why it is dequantized.
    """

    kind: str
    carrier: str = "int8"
    length: int | None = None
    reason: str = ""


def choose_route(c: Contraction, formats: Sequence[Format | None]) -> Route:
    """The fastest route that computes exactly what the formats stand for."""
    both = [format for format in formats if format is not None]
    if len(both) < 2:
        return Route("dequantized", reason="only one operand is rounded")
    if all(runs_as_int8(format) for format in both):
        carrier = "int8"
    elif all(fp8_type(format) for format in both):
        carrier = "fp8"
    else:
        names = " by ".join(dict.fromkeys(map(str, both)))
        return Route("dequantized", reason=f"no 8-bit product holds {names}")
    lengths = [length for f in both if (length := block_length(f, c.k, carrier))]
    length = math.gcd(*lengths) or None
    if length is None and not any(f.offset and not f.offset.is_zero_point for f in both):
        return Route("rows", carrier)
    if not isinstance(c.k, int) or c.dtype == jnp.float64:
        return Route("dequantized", reason="block products are float32, with a known K")
    if (length and length < SHORTEST_BLOCK) or (length or c.k) > MAX_EXACT_TERMS:
        return Route("dequantized", reason=f"no block product takes blocks of {length or c.k}")
    return Route("blocks", carrier, length)


def common_steps(*forms: Linear) -> list[Step]:
    """The steps of both sides, in the wider of their types."""
    wider = jnp.result_type(*(x.step.fine.dtype for x in forms))
    return [Step(*(part.astype(wider) for part in x.step)) for x in forms]


def by_rows(c: Contraction, lhs: Linear, rhs: Linear, products: Products) -> jax.Array:
    """One exact integer sum for each result, then rescaled. Operands are in their own axes."""
    steps = common_steps(lhs, rhs)
    if lhs.zero is None and rhs.zero is None:
        return products.scaled_dot(c, lhs.planes[0][1], rhs.planes[0][1], *steps)
    narrow = lhs.small and rhs.small and isinstance(c.k, int) and c.k <= MAX_SHIFTED_TERMS
    dtype = jnp.int32 if narrow else jnp.int64

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        if not (c.fits_int32 or isinstance(c.k, int)):
            return lax.dot_general(a, b, c.dimension_numbers, preferred_element_type=dtype)
        pieces, axes = products.pieces(c, a, b)
        return pieces.sum(axes, dtype) if axes else pieces.astype(dtype)

    def row_sums(x: Linear, side: int) -> jax.Array:
        short = jnp.int32 if isinstance(c.k, int) and c.k < 2**24 else dtype
        if products.target.one_cpu and narrow:
            # A product with one row of ones is several times faster there than a reduction.
            free = c.free(1 - side)
            shape = tuple(1 if a in free else n for a, n in enumerate(c.shape(1 - side)))
            (weight, plane), ones = x.planes[0], jnp.ones(shape, jnp.int8)
            a, b = (ones, plane) if side else (plane, ones)
            one = dataclasses.replace(c, lhs_shape=a.shape, rhs_shape=b.shape)
            return weight * products.dot(one, a, b)
        sums = [(w, p.sum(c.contracted(side), short, keepdims=True)) for w, p in x.planes]
        return c.spread(jnp.asarray(sum(w * s.astype(dtype) for w, s in sums)), side)

    # Σ (a − y)(b − z) = Σ ab − z Σ a − y (Σ b − K z)
    total = jnp.asarray(sum(v * w * product(a, b) for v, a in lhs.planes for w, b in rhs.planes))
    z = 0 if rhs.zero is None else c.spread(rhs.zero.astype(dtype), 1)
    if rhs.zero is not None:
        total -= z * row_sums(lhs, 0)
    if lhs.zero is not None:
        total -= c.spread(lhs.zero.astype(dtype), 0) * (row_sums(rhs, 1) - c.k * z)
    return rescaled(c, total, *steps)


class BlockForm(NamedTuple):
    """A matrix `coarse · (scale · Σ weight · plane + offset)`, padded to whole blocks.

    `coarse` is a power of two for each row, which keeps products of scales in range.
    """

    planes: list[tuple[int, jax.Array]]
    scale: jax.Array
    offset: jax.Array | None
    coarse: jax.Array

    def terms(self) -> list[Scaled]:
        """Each plane, with its weight in the scales."""
        return [Scaled(x, w * self.scale) for w, x in self.planes]

    def block_sums(self, length: int) -> jax.Array:
        """The sum over each block, less offsets and `coarse`."""
        total = sum(
            weight * plane.reshape(*plane.shape[:-1], -1, length).sum(-1, dtype=jnp.float32)
            for weight, plane in self.planes
        )
        return total * self.scale


def blocked(c: Contraction, x: Linear, side: int, length: int) -> BlockForm:
    def matrix(values: jax.Array) -> jax.Array:
        return values.reshape(*c.shape(side)[:-1], values.shape[-1])

    fine, coarse = map(matrix, x.step)
    bias = None if x.bias is None else matrix(x.bias)
    row = coarse if bias is None else jnp.maximum(coarse, split_step(jnp.abs(bias)).coarse)
    row = row.max(-1, keepdims=True)
    coarse, bias = coarse * invert(row), None if bias is None else bias * invert(row)
    scale = (fine * coarse).astype(jnp.float32)
    offset = None if bias is None else bias.astype(jnp.float32)
    if x.zero is not None:
        offset = (0 if offset is None else offset) - scale * matrix(x.zero).astype(jnp.float32)
    planes = [(weight, pad_last(matrix(plane), length)) for weight, plane in x.planes]
    return BlockForm(planes, scale, offset, row)


def blocked_product(
    c: Contraction, lhs: BlockForm, rhs: BlockForm, length: int, dot: Callable[..., jax.Array]
) -> jax.Array:
    """Sums the planes' products by `dot`, and applies offsets and `coarse`.

    `dot(c, lhs, rhs)` sums each block's product times its two scales. Offsets cost a product with
    one term for each block.
    """

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = (jnp.broadcast_to(x, (*x.shape[:-1], len(sizes))) for x in (a, b))
        return lax.dot_general(a, b, c.dimension_numbers, lax.Precision.HIGHEST)

    left, right = (x.planes[0][1].shape for x in (lhs, rhs))
    padded = Contraction(left, right, c.dimension_numbers, jnp.dtype(jnp.float32))
    total = sum(dot(padded, a, b) for a in lhs.terms() for b in rhs.terms())
    sizes = jnp.minimum(c.k - jnp.arange(0, c.k, length), length).astype(jnp.float32)
    if rhs.offset is not None:
        total += product(lhs.block_sums(length), rhs.offset)
    if lhs.offset is not None:
        sums = rhs.block_sums(length)
        total += product(lhs.offset, sums if rhs.offset is None else sums + sizes * rhs.offset)
    powers = c.spread(lhs.coarse, 0) * c.spread(rhs.coarse, 1)
    return (total * powers).astype(c.dtype)
