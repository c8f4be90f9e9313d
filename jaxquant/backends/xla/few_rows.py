"""Products of a few vectors with a weight in any format, which is decoded while it is read.

XLA's library products want whole, decoded operands, and its ordinary reductions first write
every term to memory. These forms compile to one vectorized loop over the codes instead.

Vectors have shape (batch, M, K), codes (batch, N, bytes) and results (batch, M, N). Where a byte
holds several codes, interleaving them would stop the vectorizer. So `decode` returns P *phases*,
of which phase p holds entries p, p + P, ..., and the vectors are split to match.

    >>> x, codes = jnp.array([[[1, 10]]], jnp.int8), jnp.array([[[2, 3], [4, 5]]], jnp.int8)
    >>> integer_dot(x, codes)[..., 0].tolist()
    [[[32, 54]]]
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.backends.common.decoded import Formats
from jaxquant.backends.common.int8_form import Linear, Rounded, block_length, is_plain_int8, linear
from jaxquant.backends.common.products import Scaled, rescaled
from jaxquant.backends.common.routes import SHORTEST_BLOCK, blocked, blocked_product, common_steps
from jaxquant.backends.common.tiles import FEW_ROWS, map_rows, materialize, matrix_dot, unfused
from jaxquant.backends.xla.decoding import levels, phases
from jaxquant.contraction import Contraction
from jaxquant.formats import Format, Integer, Vectors, blocks, codec, packing, scales

Decode = Callable[..., Sequence[jax.Array]]

# Up to this many vectors, `integer_dot` is faster than the library's product.
MOST_INTEGER_ROWS = 4
# Vectors or matrix rows that share each load of the other, and the sums that fit in registers.
_ROWS_AT_ONCE, _SUMS_AT_ONCE = 4, 8
# Floats are only vectorized if their order of summation is written out: `_LANES` sums advance
# together, each over `_UNROLLED` codes, and an ordinary reduction adds what is left.
_LANES, _UNROLLED = 64, 8
# Entries decoded at a time, which stay in the cache.
_TILE = 2**20


def are_few(c: Contraction, side: int, most: int = FEW_ROWS) -> bool:
    """Whether this side is at `most` so many vectors, and the other a matrix."""
    rows = [c.matrix_shape(each)[1] for each in (side, 1 - side)]
    return c.is_concrete and rows[0] <= most and rows[1] > FEW_ROWS


def as_result(c: Contraction, total: jax.Array, side: int) -> jax.Array:
    """(batch, M, N) in the axes of `c`, whose weight is on `side`."""
    return (total if side else total.swapaxes(1, 2)).reshape(c.out_shape)


def _phases(x: jax.Array, count: int, blocks: int) -> list[jax.Array]:
    """The vectors' phases, each (batch, M, blocks, length), made once outside the loop."""
    return materialize(
        [x[..., phase::count].reshape(*x.shape[:2], blocks, -1) for phase in range(count)]
    )


def integer_dot(
    x: jax.Array, codes: jax.Array, blocks: int = 1, decode: Decode = lambda codes: [codes]
) -> jax.Array:
    """The exact int32 sum over each of the blocks along K, as (batch, M, N, blocks)."""
    (batch, n, _), m = codes.shape, x.shape[1]
    if m > _ROWS_AT_ONCE:
        halves = jnp.split(x, [m // 2], 1)
        return jnp.concatenate([integer_dot(half, codes, blocks, decode) for half in halves], 1)
    codes = codes.reshape(batch, n, blocks, -1)
    vectors = _phases(x.astype(jnp.int32), len(jax.eval_shape(decode, codes)), blocks)
    parts = min(_ROWS_AT_ONCE, _SUMS_AT_ONCE // m)
    height = -(-n // parts)
    starts = [min(part * height, n - height) for part in range(parts)]  # The last may overlap.
    terms = []
    for start in starts:
        weights = [w.astype(jnp.int32) for w in decode(codes[:, start : start + height])]
        for row in range(m):
            products = (w * v[:, row, None] for w, v in zip(weights, vectors, strict=True))
            terms.append(functools.reduce(jnp.add, products))
    # XLA fuses a reduction with its terms only if it has several results.
    sums = lax.reduce(terms, [jnp.int32(0)] * len(terms), add_each, (3,))
    pieces = (
        jnp.stack(sums[part * m : (part + 1) * m], 1)[:, :, min(part * height, n) - start :]
        for part, start in enumerate(starts)
    )
    return jnp.concatenate(list(pieces), 2)


def add_each(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> list[jax.Array]:
    return [p + q for p, q in zip(a, b, strict=True)]


def _in_blocks(blocks: int, codes: jax.Array, *parameters: jax.Array) -> list[jax.Array]:
    """Cuts K into blocks, which may be shorter than those of the parameters."""
    own = (jnp.repeat(p, blocks // p.shape[2], 2)[..., None] for p in parameters)
    return [codes.reshape(*codes.shape[:2], blocks, -1), *own]


def _several_rows(vectors: Sequence[jax.Array], decode: Decode, *arrays: jax.Array) -> jax.Array:
    def product(w: jax.Array, v: jax.Array) -> jax.Array:
        w, v = (y.reshape(*y.shape[:2], -1).astype(v.dtype) for y in (w, v))
        return matrix_dot(w, v, v.dtype, lax.Precision.HIGHEST)

    values = decode(*_in_blocks(vectors[0].shape[2], *arrays))
    return functools.reduce(jnp.add, map(product, values, vectors))


def _one_row(vectors: Sequence[jax.Array], decode: Decode, *arrays: jax.Array) -> jax.Array:
    blocks = vectors[0].shape[2]

    def lanes(starts: range, vectors: Sequence[jax.Array], *arrays: jax.Array) -> jax.Array:
        terms, blocked = [], _in_blocks(blocks, *arrays)
        for piece in (slice(start, start + starts.step) for start in starts):
            values = zip(decode(*(y[:, :, piece] for y in blocked)), vectors, strict=True)
            terms += [w.astype(v.dtype) * v[:, :, piece] for w, v in values]
        return functools.reduce(jnp.add, terms)

    def total(starts: range) -> jax.Array:
        # Fused with a dynamic slice of its operands, this loop would not be vectorized.
        sums = unfused(functools.partial(lanes, starts), vectors, *arrays)
        return sums.reshape(*sums.shape[:2], -1).sum(2, keepdims=True)

    pieces = min(max(_UNROLLED // len(vectors), 2), blocks)
    whole = blocks - blocks % pieces
    result = total(range(0, whole, whole // pieces))
    return result if whole == blocks else result + total(range(whole, blocks))


def byte_group(format: Format) -> int:
    """The fewest codes that fill whole bytes."""
    return 8 // math.gcd(format.bits, 8)


def _packed(c: Contraction, weight: Rounded, side: int, length: int) -> jax.Array:
    """A weight's codes as (batch, N, bytes), padded to whole blocks of `length`."""
    packed = weight.as_bytes().reshape(*c.matrix_shape(side)[:2], -1)
    return blocks.pad_last(packed, packing.packed_length(length, weight.format.bits))


def applies(c: Contraction, format: Format | None, side: int) -> bool:
    """Whether `product` can take this side as its weight, and should."""
    if format is None or isinstance(format.element, Vectors) or not are_few(c, 1 - side):
        return False
    length = block_length(format, c.k, "floats")
    return length is None or (length % byte_group(format) == 0 and length >= SHORTEST_BLOCK)


def product(c: Contraction, weight: Rounded, side: int, other: jax.Array, lift: Any) -> jax.Array:
    """Multiplies the weight, times `lift`, by the floats `other`, which are in their own axes."""
    format, length = weight.format, block_length(weight.format, c.k, "floats")
    fine, coarse = codec.steps(format, weight.grid, weight.shape)
    parameters = [weight.per_block(part, "scale", length) for part in (fine, coarse)]
    parameters[1] *= lift
    if format.offset:
        parameters.append(weight.offsets(length) * (1 if format.offset.is_zero_point else lift))
    parameters = [x.reshape(*c.matrix_shape(side)[:2], -1) for x in parameters]

    def decode(packed: jax.Array, *own: jax.Array) -> list[jax.Array]:
        """Each phase's values, as `codec.decode` gives them, times `lift`."""
        offsets = [x.astype(other.dtype) for x in own[2:]]
        zero = [offsets.pop()] if format.offset and format.offset.is_zero_point else []
        each = phases(packed, format.bits, format.element.signed)
        found = (levels(format, codes, other.dtype, *zero) for codes in each)
        return [sum(offsets, math.prod(own[:2], start=x)) for x in found]

    length = length or c.k + -c.k % byte_group(format)
    x = blocks.pad_last(c.matrix(other, 1 - side), length)
    (batch, m, k), count = x.shape, byte_group(format)
    tile, pieces = _TILE, k // length
    if m == 1:  # It leaves behind only a sum for every few entries, so its tiles can be larger.
        tile, pieces = tile * _UNROLLED, k // count // math.gcd(length // count, _LANES)
    multiply = _one_row if m == 1 else _several_rows
    rows = functools.partial(multiply, _phases(x, count, pieces), decode)
    total = map_rows(rows, [_packed(c, weight, side, length), *parameters], tile // (batch * k))
    return as_result(c, total.swapaxes(1, 2), side)


def sums_blocks(c: Contraction, formats: Formats, side: int, length: int) -> bool:
    """Whether `block_product` can take this side as its weight, and beats `product`.

    It writes out a sum for each block of each vector, so it needs long blocks or very few vectors.
    """
    weight, other = formats[side], formats[1 - side]
    if not (weight and other and isinstance(weight.element, Integer) and is_plain_int8(other)):
        return False
    whole = weight.bits <= 8 and not length % byte_group(weight)
    whole &= not (block_length(weight, c.k, "codes") or length) % length
    return whole and are_few(c, 1 - side, min(2 * _ROWS_AT_ONCE, length // 16))


def block_product(c: Contraction, operands: Sequence[Rounded], side: int, length: int) -> jax.Array:
    """One integer sum for each block of a weight that stays packed, scaled and added in float32."""
    element, inner = operands[side].format.element, c.as_matrices()
    packed = _packed(c, operands[side], side, length)

    def decode(packed: jax.Array) -> list[jax.Array]:
        middle = 0 if element.signed else 1 << (element.bits - 1)
        return [x.astype(jnp.int32) - middle for x in phases(packed, element.bits, element.signed)]

    def dot(c: Contraction, *sides: Scaled) -> jax.Array:
        (x, own), scale = sides[1 - side], sides[side].scale
        sums = integer_dot(x, packed, scale.shape[2], decode).astype(jnp.float32)
        return as_result(c, materialize(sums * (own[:, :, None] * scale[:, None])).sum(3), side)

    lhs, rhs = (
        blocked(inner, linear(x, "codes" if each == side else "int8", length), each, length)
        for each, x in enumerate(operands)
    )
    return blocked_product(inner, lhs, rhs, length, dot).reshape(c.out_shape)


def sums_packed(c: Contraction, formats: Sequence[Format], side: int) -> bool:
    """Whether `packed_product` can take this side as its weight, and should."""
    plain = all(format.integer and scales.plain_limit(format) for format in formats)
    few = are_few(c, 1 - side, MOST_INTEGER_ROWS)
    return plain and few and formats[side].bits < 8 and c.fits_int32


def packed_product(
    c: Contraction, forms: Sequence[Linear], weight: Rounded, side: int
) -> jax.Array:
    """The bits of `routes.by_rows`, without unpacking a prepared weight first."""
    group = byte_group(weight.format)
    x = blocks.pad_last(c.matrix(forms[1 - side].planes[0][1], 1 - side), group)
    decode = functools.partial(phases, bits=weight.format.bits, signed=True)
    total = integer_dot(x, _packed(c, weight, side, group), 1, decode)
    return rescaled(c, as_result(c, total, side), *common_steps(*forms))
