"""The reference backend: every call, on every platform, in plain XLA operations."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.backends.base import Floats, Kernel, Operand, Quantized, Target
from jaxquant.backends.common import routes
from jaxquant.backends.common.int8_form import is_plain_int8, linear
from jaxquant.backends.common.operands import Side, sides_of
from jaxquant.backends.common.ozaki import Passes
from jaxquant.backends.common.products import Scaled
from jaxquant.backends.common.routes import BlockForm, Route, blocked
from jaxquant.backends.common.tiles import LONG_BLOCK, compiled_once
from jaxquant.backends.xla import dequantized_gemm, few_rows
from jaxquant.backends.xla.products import XlaProducts
from jaxquant.contraction import Contraction
from jaxquant.formats import Format, blocks, packing
from jaxquant.formats.rounding import invert
from jaxquant.multiword import OzakiConfig


class Xla:
    """A `Backend` that declines nothing."""

    name = "xla"

    def quantizer(self, c: Contraction, side: int, x: Floats, target: Target) -> Kernel:
        return Kernel(lambda x: Side(c, side, x, XlaProducts(target)).quantized())

    def matmul(self, c: Contraction, lhs: Operand, rhs: Operand, target: Target) -> Kernel:
        products, formats = XlaProducts(target), (lhs.format, rhs.format)
        route = routes.choose_route(c, formats)
        if target.platform != "cpu" and (
            route.kind != "rows" or dequantized_gemm.sums_exactly(c, formats, target)
        ):
            run = functools.partial(dequantized_gemm.multiply, products, c)
            return Kernel(run, dequantized_gemm.note_on(c, formats, target))
        product = functools.partial(_multiply, products, c, route)
        # A product by rows stays inline, so that its rescaling fuses with what follows.
        shared = product if route.kind == "rows" else compiled_once(product, target)
        return Kernel(shared, _note_on(products, c, route, formats))

    def ozaki(self, c: Contraction, config: OzakiConfig, target: Target) -> Passes:
        return Passes(c, config, XlaProducts(target))


def _multiply(products: XlaProducts, c: Contraction, route: Route, *operands: Operand) -> jax.Array:
    c, sides = sides_of(c, operands, products)
    if route.kind == "packed":
        return _by_nibbles(c, sides[route.weight], sides[1 - route.weight], route, products)
    if route.kind == "dequantized":
        return _dequantized(c, sides, products)
    formats, one_cpu = [x.format for x in sides], products.target.one_cpu
    if route.kind == "rows":
        lhs, rhs = (x.by_rows(route.carrier) for x in sides)
        for side, x in enumerate(operands):
            packed = isinstance(x, Quantized) and x.packed
            if one_cpu and packed and few_rows.sums_packed(c, formats, side):
                return few_rows.packed_product(c, (lhs, rhs), sides[side].rounded(), side)
        return routes.by_rows(c, lhs, rhs, products)
    rounded = [x.rounded() for x in sides]
    for side in (0, 1) if one_cpu and (route.length or c.k) < LONG_BLOCK else ():
        if few_rows.takes_blocks(c, formats, side):
            return few_rows.block_product(c, rounded, side)
    return routes.by_blocks(c, rounded, route, products)


def _by_nibbles(
    c: Contraction, weight: Side, other: Side, route: Route, products: XlaProducts
) -> jax.Array:
    """The product with 4-bit integers that stay packed. The other side is int8, or floats."""
    side, length, inner = weight.side, route.length or c.k + c.k % 2, c.as_matrices()
    own, format = weight.rounded(), other.x.format
    # For a few rows, folding a zero point in would cost a second pass over the weights.
    floats = format is None or (not is_plain_int8(format) and routes.has_few_rows(c, other.side))
    w = blocked(inner, linear(own, "int4", route.length), side, length, ranged=not floats)
    if floats:
        rows = blocks.pad_last(c.matrix(other.values(), other.side), length)
        power = None if w.offset is None else routes.excess_power(rows, (2,))  # It meets bare sums.
        x = BlockForm([(1, rows if power is None else rows * invert(power))], None, coarse=power)
    elif other.format.offset or isinstance(other.x, Quantized):
        x = blocked(inner, linear(other.rounded(), "int8", None), other.side, length)
    else:
        form = other.by_rows("int8").moved(lambda part: c.matrix(part, other.side))
        x = blocked(inner, form, other.side, length)
    packed = packing.pack(own.codes, 4) if own.packed is None else own.packed
    if not own.format.element.signed:
        packed ^= jnp.uint8(0x88)  # Subtracts 8 from both nibbles.
    packed = blocks.pad_last(packed.reshape(*inner.shape(side)[:2], -1), length // 2)

    def dot(c: Contraction, lhs: Scaled, rhs: Scaled) -> jax.Array:
        if side:
            return products.packed_dot(c, lhs, Scaled(packed, rhs.scale))
        swapped = dataclasses.replace(c, lhs_shape=c.rhs_shape, rhs_shape=c.lhs_shape)
        return products.packed_dot(swapped, rhs, Scaled(packed, lhs.scale)).swapaxes(1, 2)

    lhs, rhs = (x, w) if side else (w, x)
    return routes.blocked_product(inner, lhs, rhs, length, dot).reshape(c.out_shape)


def _dequantized(c: Contraction, sides: Sequence[Side], products: XlaProducts) -> jax.Array:
    exact = any(side.x.format and side.format.bits > 8 for side in sides)
    dtype = jnp.dtype(jnp.float64 if jnp.float64 in (c.operand_dtype, c.dtype) else jnp.float32)
    for weight, other in (sides, sides[::-1]) if products.target.one_cpu else ():
        if few_rows.applies(c, weight.x.format, weight.side):
            return few_rows.product(c, weight.rounded(), weight.side, other.values().astype(dtype))
    lhs, rhs = (side.values().astype(dtype) for side in sides)
    precision = lax.Precision.HIGHEST if exact else None
    return lax.dot_general(lhs, rhs, c.dimension_numbers, precision, dtype).astype(c.dtype)


def _note_on(
    products: XlaProducts, c: Contraction, route: Route, formats: Sequence[Format | None]
) -> str | None:
    """Says where XLA on a CPU does not compute a contraction by 8-bit products."""
    if route.kind == "dequantized":
        return f"dequantized: {route.reason}"
    if route.kind == "rows":
        return None
    packed, length = route.kind == "packed", route.length or c.k
    sides = [1 - route.weight] if packed else [0, 1]
    plain = all((f := formats[s]) and is_plain_int8(f) and (packed or f.bits == 8) for s in sides)
    if plain and any(products.sums_by_blocks(c, side, length) for side in sides):
        return None
    if packed and products.has_few_rows(c, sides[0]):
        return "4-bit codes are dequantized while they are read"
    if None in formats:
        return "dequantized: only one operand is rounded"
    if length < LONG_BLOCK:
        return f"dequantized on the xla backend: blocks of {length} are short"
    return None
