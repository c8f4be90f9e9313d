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

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.backends.common.int8_form import Linear, Rounded, block_length
from jaxquant.backends.common.products import rescaled
from jaxquant.backends.common.routes import SHORTEST_BLOCK, common_steps, has_few_rows
from jaxquant.backends.common.tiles import map_rows, materialize, matrix_dot, unfused
from jaxquant.backends.xla.decoding import levels, phases
from jaxquant.contraction import MAX_EXACT_TERMS, Contraction
from jaxquant.formats import Format, Vectors, blocks, codec, packing, scales
from jaxquant.formats.rounding import invert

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


def suits_blocks(vectors: int, length: int) -> bool:
    """Whether `integer_dot` beats `float_dot`, though it writes out a sum for every block."""
    return vectors <= min(2 * _ROWS_AT_ONCE, length // 16)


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


def float_dot(
    x: jax.Array, codes: jax.Array, parameters: Sequence[jax.Array], decode: Decode
) -> jax.Array:
    """The product with `decode(codes, *parameters)`, in the type of `x`.

    Args:
        x: Float vectors.
        codes: The matrix, in an integer type.
        parameters: Each of shape (batch, N, blocks), for blocks of whole bytes along K.
        decode: Takes codes of shape (..., bytes) and parameters of shape (..., 1).
    """
    (batch, m, k), blocks = x.shape, parameters[0].shape[2] if parameters else 1
    count = len(jax.eval_shape(lambda *xs: decode(*_in_blocks(blocks, *xs)), codes, *parameters))
    tile = _TILE
    if m == 1:  # It leaves behind only a sum for every few entries, so its tiles can be larger.
        blocks, tile = k // count // math.gcd(k // count // blocks, _LANES), tile * _UNROLLED
    product = _one_row if m == 1 else _several_rows
    rows = functools.partial(product, _phases(x, count, blocks), decode)
    return map_rows(rows, [codes, *parameters], tile // (batch * k)).swapaxes(1, 2)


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

    def decode(packed: jax.Array, *own: jax.Array) -> list[jax.Array]:
        return [values(codes, *own) for codes in phases(packed, format.bits, format.element.signed)]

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
        zero = [offsets.pop()] if format.offset and format.offset.is_zero_point else []
        x = levels(format, codes, other.dtype, *zero)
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
    own = levels(other.format, other.codes, jnp.float32).reshape(c.matrix_shape(1 - side))
    block = (1, block_length(other.format, c.k, "floats"))
    vectors = own * blocks.expand(scale[1 - side], block, own.shape)

    def values(codes: jax.Array, scale: jax.Array) -> jax.Array:
        return levels(weight.format, codes, jnp.float32) * scale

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
