"""Products of a few rows with a weight in any format, decoded while it is read."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxquant.backends.common.int8_form import Linear, Rounded, block_length
from jaxquant.backends.common.products import rescaled
from jaxquant.backends.common.routes import SHORTEST_BLOCK, common_steps, has_few_rows
from jaxquant.backends.xla.cpu_gemv import MOST_INTEGER_ROWS, float_dot, integer_dot
from jaxquant.backends.xla.decoding import decode_through_float16, phases
from jaxquant.contraction import MAX_EXACT_TERMS, Contraction
from jaxquant.formats import Float, Format, Vectors, blocks, codec, packing, scales
from jaxquant.formats.rounding import invert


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


def _steps(c: Contraction, x: Rounded, side: int) -> list[jax.Array]:
    """Both factors of the scales as (batch, rows, blocks), for blocks that share all parameters."""
    parts, length = codec.steps(x.format, x.grid, x.shape), block_length(x.format, c.k, "floats")
    lead = c.matrix_shape(side)[:2]
    return [x.per_block(part, "scale", length).reshape(*lead, -1) for part in parts]


def _levels(format: Format, codes: jax.Array, dtype: DTypeLike) -> jax.Array:
    if isinstance(format.scalar, Float):
        return decode_through_float16(format.scalar, codes)
    return format.scalar.decode(codes, dtype)


def _multiply(
    c: Contraction,
    vectors: jax.Array,
    weight: Rounded,
    parameters: Sequence[jax.Array],
    values: Callable[..., jax.Array],
) -> jax.Array:
    """(batch, M, K) by the `values` of a weight's codes and parameters, as (batch, M, N)."""
    format, length = weight.format, _length(weight.format, c.k)
    assert length is not None
    signed = jnp.issubdtype(format.element.dtype, jnp.signedinteger)

    def decode(packed: jax.Array, *own: jax.Array) -> list[jax.Array]:
        return [values(codes, *own) for codes in phases(packed, format.bits, signed)]

    packed = packing.pack(weight.codes, format.bits) if weight.packed is None else weight.packed
    packed = packed.reshape(len(vectors), -1, packed.shape[-1])
    packed = blocks.pad_last(packed, packing.packed_length(length, format.bits))
    return float_dot(blocks.pad_last(vectors, length), packed, parameters, decode)


def _as_result(c: Contraction, total: jax.Array, side: int) -> jax.Array:
    return (total if side else total.swapaxes(1, 2)).reshape(c.out_shape)


def product(c: Contraction, weight: Rounded, side: int, other: jax.Array) -> jax.Array:
    """Multiplies by `other`, which is in its own axes, in its type."""
    format = weight.format
    parameters = _steps(c, weight, side) if format.scale else []
    if format.offset:
        offsets = weight.offsets(block_length(format, c.k, "floats"))
        parameters.append(offsets.reshape(parameters[0].shape))

    def values(codes: jax.Array, *own: jax.Array) -> jax.Array:
        """As `codec.decode`."""
        offsets = [x.astype(other.dtype) for x in own[2:]]
        if format.integer and format.offset and format.offset.is_zero_point:
            x = format.integer.decode(codes, other.dtype, offsets.pop())
        else:
            x = _levels(format, codes, other.dtype)
        return sum(offsets, math.prod(own[:2], start=x))

    total = _multiply(c, c.matrix(other, 1 - side), weight, parameters, values)
    return _as_result(c, total, side).astype(c.dtype)


def takes_blocks(c: Contraction, formats: Sequence[Format], side: int) -> bool:
    """Whether `block_product` can take this side as its weight, and should."""
    plain = not any(format.offset or isinstance(format.element, Vectors) for format in formats)
    return plain and formats[side].bits < 8 and applies(c, formats[side], side)


def block_product(c: Contraction, operands: Sequence[Rounded], side: int) -> jax.Array:
    """As `by_blocks`, without making 8-bit planes of packed codes.

    A power of two for each row is applied last, which keeps products of scales in range.
    """
    scale, row = [], []
    for index, x in enumerate(operands):
        fine, coarse = _steps(c, x, index)
        row.append(coarse.max(2, keepdims=True))
        scale.append((fine * (coarse * invert(row[index]))).astype(jnp.float32))
    weight, other = operands[side], operands[1 - side]
    levels = _levels(other.format, other.codes, jnp.float32).reshape(c.matrix_shape(1 - side))
    block = (1, block_length(other.format, c.k, "floats"))
    vectors = levels * blocks.expand(scale[1 - side], block, levels.shape)

    def values(codes: jax.Array, scale: jax.Array) -> jax.Array:
        return _levels(weight.format, codes, jnp.float32) * scale

    total = _multiply(c, vectors, weight, [scale[side]], values)
    return _as_result(c, total * (row[1 - side] * row[side].swapaxes(1, 2)), side).astype(c.dtype)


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
    total = integer_dot(x, packed, 1, functools.partial(phases, bits=bits, signed=True))
    return rescaled(c, _as_result(c, total, side), *common_steps(*forms))
