"""The reference backend: every call, on every platform, in plain XLA operations.

XLA cannot scale inside a product, and a product for each block costs as much as it saves. So only
formats with one scale to a row, and on a CPU a few rows by blocks of integers, are multiplied as
codes. All others are dequantized.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.backends.base import Floats, Kernel, Operand, Quantized, Target
from jaxquant.backends.common import routes
from jaxquant.backends.common.int8_form import Rounded
from jaxquant.backends.common.operands import Side, by_absmax, sides_of
from jaxquant.backends.common.ozaki import Passes
from jaxquant.backends.common.tiles import compiled_once
from jaxquant.backends.xla import dequantized_gemm, few_rows
from jaxquant.backends.xla.decoding import lift_of
from jaxquant.backends.xla.products import XlaProducts
from jaxquant.contraction import Contraction
from jaxquant.formats import codec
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
        if route.kind == "rows" and (route.carrier == "int8" or target.platform != "cpu"):
            # It stays inline, so that its rescaling fuses with what follows.
            return Kernel(functools.partial(_by_rows, products, c, route.carrier))
        for side in (1, 0) if target.one_cpu and route.carrier == "int8" else ():
            if route.length and few_rows.sums_blocks(c, formats, side, route.length):
                run = functools.partial(_by_blocks, products, c, side, route.length)
                return Kernel(compiled_once(run, target))
        kind = "blocks" if route.carrier == "int8" else "fp8"
        reason = route.reason or f"XLA has no faster product for {kind} on a CPU"
        run = functools.partial(_dequantized, products, c)
        return Kernel(compiled_once(run, target), f"dequantized: {reason}")

    def ozaki(self, c: Contraction, config: OzakiConfig, target: Target) -> Passes:
        return Passes(c, config, XlaProducts(target))


def _by_rows(products: XlaProducts, c: Contraction, carrier: str, *operands: Operand) -> jax.Array:
    c, sides = sides_of(c, operands, products)
    lhs, rhs = (x.by_rows(carrier) for x in sides)
    for side, x in enumerate(operands):
        packed = products.target.one_cpu and isinstance(x, Quantized) and x.packed
        if packed and few_rows.sums_packed(c, [each.format for each in sides], side):
            return few_rows.packed_product(c, (lhs, rhs), sides[side].rounded(), side)
    return routes.by_rows(c, lhs, rhs, products)


def _by_blocks(
    products: XlaProducts, c: Contraction, side: int, length: int, *operands: Operand
) -> jax.Array:
    c, sides = sides_of(c, operands, products)
    return few_rows.block_product(c, [x.rounded() for x in sides], side, length)


def _dequantized(products: XlaProducts, c: Contraction, *operands: Operand) -> jax.Array:
    c, sides = sides_of(c, operands, products)
    dtype = jnp.dtype(jnp.float64 if jnp.float64 in (c.operand_dtype, c.dtype) else jnp.float32)
    rounded = {x.side: _rounded(x) for x in sides if x.x.format}
    lifts = {side: lift_of(x) for side, x in rounded.items() if x.format.scale}

    def values(side: int) -> jax.Array:
        if (x := rounded.get(side)) is None:
            return sides[side].values().astype(dtype)
        matrix = codec.decode(x.codes, x.format, x.grid, c.k, lifts.get(side))
        return c.from_matrix(matrix, side).astype(dtype)

    for side, x in rounded.items() if products.target.one_cpu else ():
        if few_rows.applies(c, x.format, side):
            total = few_rows.product(c, x, side, values(1 - side), lifts.get(side, 1))
            break
    else:
        wide = any(x.format.bits > 8 for x in rounded.values())
        highest = lax.Precision.HIGHEST if wide else None
        total = lax.dot_general(values(0), values(1), c.dimension_numbers, highest, dtype)
    for side, lift in lifts.items():
        total *= c.spread(c.from_matrix(1 / lift, side), side)
    return total.astype(c.dtype)


def _rounded(side: Side) -> Rounded:
    """Plain `intN` and fp8 are rounded in their own axes, as codes transpose faster than floats."""
    if side.products.target.one_cpu and by_absmax(side.x, side.c.k):
        side = dataclasses.replace(side, x=side.quantized())
    return side.rounded()
