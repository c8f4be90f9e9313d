"""Dense storage for codes that do not fill an integer type.

Codes form a little-endian bit stream along the last axis, so the first code takes the lowest
bits of the first byte. Each row is padded with zero bits to a whole byte, which lets leading axes
be sliced or sharded without unpacking. Codes of 8, 16 and 32 bits are left as they are.

    >>> pack(jnp.array([1, -2, 7], jnp.int8), bits=4).tolist()
    [225, 7]
"""

import math

import jax
import jax.numpy as jnp

from jaxquant.formats.blocks import pad_last
from jaxquant.formats.elements import Element, container


def packed_length(count: int, bits: int) -> int:
    """The length of the last axis once `count` codes are packed."""
    return count if bits in (8, 16, 32) else -(-count * bits // 8)


def _restream(x: jax.Array, old: int, new: int, count: int) -> jax.Array:
    """Cuts a stream of `old`-bit words into `count` uint32 words of `new` bits."""
    period = math.lcm(old, new)
    x = pad_last(x, period // old)
    groups = x.shape[-1] // (period // old)
    x = x.reshape(*x.shape[:-1], groups, period // old).astype(jnp.uint32)
    x &= jnp.uint32((1 << old) - 1)
    if old % new == 0:
        words = x >> jnp.arange(0, old, new, dtype=jnp.uint32).reshape(*[1] * (x.ndim - 1), -1)
    else:
        columns = []
        for start in range(0, period, new):
            word = jnp.zeros(x.shape[:-1], jnp.uint32)
            for i in range(start // old, (start + new - 1) // old + 1):
                shift = i * old - start
                word |= x[..., i] << shift if shift >= 0 else x[..., i] >> -shift
            columns.append(word)
        words = jnp.stack(columns, -1)
    words &= jnp.uint32((1 << new) - 1)
    return words.reshape(*x.shape[:-2], groups * (period // new))[..., :count]


def pack(codes: jax.Array, bits: int) -> jax.Array:
    """Packs the low `bits` bits of each code into uint8."""
    if bits in (8, 16, 32):
        return codes
    return _restream(codes, bits, 8, packed_length(codes.shape[-1], bits)).astype(jnp.uint8)


def unpack(packed: jax.Array, bits: int, count: int, signed: bool = False) -> jax.Array:
    """The first `count` codes of each row, in the smallest integer type that holds them."""
    if bits in (8, 16, 32):
        return packed
    codes = _restream(packed, 8, bits, count).astype(jnp.int32)
    if signed:
        codes = (codes << (32 - bits)) >> (32 - bits)
    return codes.astype(container(bits, signed))


def codes_of(packed: jax.Array, element: Element, k: int) -> jax.Array:
    """Unpacks the codes of rows of `k` values. A vector code stands for several values."""
    return unpack(packed, element.bits, -(-k // element.dimension), element.signed)
