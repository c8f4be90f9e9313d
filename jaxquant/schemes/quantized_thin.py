"""Products of a few rows with a weight in any format, decoded while it is read."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxquant.arithmetic.rounding import Step, rescale
from jaxquant.arithmetic.thin import MOST_INTEGER_ROWS, float_dot, integer_dot
from jaxquant.contraction import MAX_EXACT_TERMS, Contraction
from jaxquant.formats import Float, Format, Vectors, blocks, codec, packing, scales
from jaxquant.schemes.quantized_operands import Linear, Rounded, block_length
from jaxquant.schemes.quantized_routes import SHORTEST_BLOCK, has_few_rows


def _length(format: Format, k: int) -> int | None:
    """The terms along K that share all parameters, or None if they end within a byte."""
    group = 8 // math.gcd(format.bits, 8)
    length = block_length(format, k, "floats")
    if length is None:
        return k + -k % group
    return length if length % group == 0 and length >= SHORTEST_BLOCK else None


def applies(c: Contraction, format: Format | None, side: int) -> bool:
    """Whether `product` can take this side as its weight, and should."""
    if format is None or isinstance(format.element, Vectors) or not has_few_rows(c, 1 - side):
        return False
    return _length(format, c.k) is not None


def product(c: Contraction, weight: Rounded, side: int, other: jax.Array) -> jax.Array:
    """Multiplies by `other`, which is in its own axes, in its type."""
    format, element, lead = weight.format, weight.format.element, c.matrix_shape(side)[:2]
    length = _length(format, c.k)
    assert length is not None and not isinstance(element, Vectors)

    def per_block(values: jax.Array, name: str) -> jax.Array:
        finer = (1, length if length < c.k else None)
        values = blocks.refine(values, format.blocks[name], finer, weight.shape)
        return jnp.broadcast_to(values, blocks.counts(weight.shape, finer)).reshape(*lead, -1)

    parameters = []
    if format.scale:
        steps = codec.steps(format, weight.grid, weight.shape)
        parameters = [per_block(part, "scale") for part in steps]
    if format.offset:
        parameters.append(per_block(weight.grid.offset, "offset"))

    def decode(packed: jax.Array, *own: jax.Array) -> list[jax.Array]:
        signed = jnp.issubdtype(element.dtype, jnp.signedinteger)
        return [values(codes, *own) for codes in packing.phases(packed, format.bits, signed)]

    def values(codes: jax.Array, *own: jax.Array) -> jax.Array:
        """As `codec.decode`."""
        offsets = [x.astype(other.dtype) for x in own[2:]]
        if format.integer and format.offset and format.offset.is_zero_point:
            x = format.integer.decode(codes, other.dtype, offsets.pop())
        elif isinstance(element, Float):
            x = element.decode_on_cpu(codes)
        else:
            x = element.decode(codes, other.dtype)
        return sum(offsets, math.prod(own[:2], start=x))

    packed = packing.pack(weight.codes, format.bits) if weight.packed is None else weight.packed
    packed = blocks.pad_last(packed.reshape(*lead, -1), packing.packed_length(length, format.bits))
    vectors = blocks.pad_last(c.matrix(other, 1 - side), length)
    total = float_dot(vectors, packed, parameters, decode)
    return (total if side else total.swapaxes(1, 2)).astype(c.dtype).reshape(c.out_shape)


def sums_packed(c: Contraction, formats: Sequence[Format], side: int) -> bool:
    """Whether `packed_product` can take this side as its weight, and should."""
    plain = all(format.integer and scales.plain_limit(format) for format in formats)
    if not (plain and formats[side].bits < 8 and has_few_rows(c, 1 - side)):
        return False
    return c.matrix_shape(1 - side)[1] <= MOST_INTEGER_ROWS and c.k <= MAX_EXACT_TERMS


def packed_product(
    c: Contraction, forms: Sequence[Linear], weight: Rounded, side: int
) -> jax.Array:
    """The bits of `by_rows`, without unpacking a prepared weight first."""
    bits, group = weight.format.bits, 8 // math.gcd(weight.format.bits, 8)
    assert weight.packed is not None
    x = blocks.pad_last(c.matrix(forms[1 - side].planes[0][1], 1 - side), group)
    packed = blocks.pad_last(weight.packed, group * bits // 8)
    total = integer_dot(x, packed, 1, functools.partial(packing.phases, bits=bits, signed=True))
    total = (total if side else total.swapaxes(1, 2)).reshape(c.out_shape)
    wider = jnp.promote_types(*(form.step.fine.dtype for form in forms))
    steps = (Step(*(c.spread(p.astype(wider), i) for p in f.step)) for i, f in enumerate(forms))
    return rescale(total, *steps).astype(c.dtype)
