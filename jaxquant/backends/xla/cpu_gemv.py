"""Products of a few vectors with a matrix of codes, which is decoded while it is read.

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

from jaxquant.backends.common.tiles import map_rows, materialize, matrix_dot, unfused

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
        levels = [w.astype(jnp.int32) for w in decode(codes[:, start : start + height])]
        for row in range(m):
            products = (w * v[:, row, None] for w, v in zip(levels, vectors, strict=True))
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
    x: jax.Array,
    codes: jax.Array,
    parameters: Sequence[jax.Array],
    decode: Decode,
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
