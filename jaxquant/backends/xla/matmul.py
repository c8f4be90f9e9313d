"""XLA's product of two operands in any formats: picks a route, and runs it on `XlaProducts`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.backends.base import Operand, Quantized
from jaxquant.backends.common import routes
from jaxquant.backends.common.int8_form import is_plain_int8
from jaxquant.backends.common.operands import Side, sides_of
from jaxquant.backends.common.routes import Route
from jaxquant.backends.common.tiles import LONG_BLOCK
from jaxquant.backends.xla import few_rows
from jaxquant.backends.xla.products import XlaProducts
from jaxquant.contraction import Contraction
from jaxquant.formats import Format


def multiply(products: XlaProducts, c: Contraction, route: Route, *operands: Operand) -> jax.Array:
    """What a kernel of `Backend.matmul` runs."""
    product = functools.partial(_multiply, products, c, route)
    # A product by rows stays inline, so that its rescaling fuses with what follows.
    return (product if route.kind == "rows" else products.compiled_once(product))(*operands)


def _multiply(products: XlaProducts, c: Contraction, route: Route, *operands: Operand) -> jax.Array:
    c, sides = sides_of(c, operands, products)
    if route.kind == "packed":
        weight, other = sides[route.weight], sides[1 - route.weight]
        return routes.by_nibbles(c, weight.rounded(), other.view(), route, products)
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


def _dequantized(c: Contraction, sides: Sequence[Side], products: XlaProducts) -> jax.Array:
    exact = any(side.x.format and side.format.bits > 8 for side in sides)
    dtype = c.dtype if c.operand_dtype is None else c.operand_dtype
    dtype = jnp.dtype(jnp.float64 if jnp.float64 in (dtype, c.dtype) else jnp.float32)
    for weight, other in (sides, sides[::-1]) if products.target.one_cpu else ():
        if few_rows.applies(c, weight.x.format, weight.side):
            return few_rows.product(c, weight.rounded(), weight.side, other.values().astype(dtype))
    lhs, rhs = (side.values().astype(dtype) for side in sides)
    precision = lax.Precision.HIGHEST if exact else None
    return lax.dot_general(lhs, rhs, c.dimension_numbers, precision, dtype).astype(c.dtype)


def note_on(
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
