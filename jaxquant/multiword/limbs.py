"""Wide integers as lists of int32 *limbs* in base 2**16, least significant first.

A value may be given as several float *words* that add up to it, as where float64 is a pair.

    >>> one = jnp.float32(1)
    >>> limbs = to_limbs([jnp.float32(2.5)], PowerOfTwo(one, one), count=2)
    >>> [int(limb) for limb in limbs]       # 2.5 * 2**16
    [32768, 2]
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.multiword.scales import PowerOfTwo, flush

LIMB_BITS = 16
# Products are joined at 2**HEADROOM times their size for each operand, which keeps their
# lowest limbs normal in float32. The operands' scales take it out again.
HEADROOM = 32


def nearest(x: jax.Array) -> jax.Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def limb_count(bits: int) -> int:
    return -(-bits // LIMB_BITS)


def to_limbs(words: Sequence[jax.Array], scale: PowerOfTwo, count: int) -> list[jax.Array]:
    """Rounds each word to `count` limbs and adds them up.

    `scale` takes a word to the size of the top limb, at most 2**16. The other limbs are at most
    2**15 for each word.
    """
    total: list[jax.Array] = []
    for word in words:
        rest, limbs = scale.apply(flush(word)), []
        for _ in range(count):
            limb = nearest(rest)
            limbs.append(limb.astype(jnp.int32))
            rest = (rest - limb) * 2.0**LIMB_BITS
        total = [a + b for a, b in zip(total, limbs, strict=True)] if total else limbs
    return total[::-1]


def carry(x: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    """Returns `digit` and `rest` with `x = digit + rest * 2**bits`, the digit a signed one."""
    rest = (x + (1 << (bits - 1))) >> bits
    return x - rest * (1 << bits), rest


def to_words(
    limbs: Sequence[jax.Array], exponent: int, scale: PowerOfTwo, words: int
) -> tuple[jax.Array, ...]:
    """Rounds `limbs * 2**exponent * scale` to one or two words of the type of `scale`.

    All limbs but the top one must be below about 2**15 in magnitude.
    """
    dtype = scale.fine.dtype
    terms = [limb.astype(dtype) * 2.0 ** (exponent + LIMB_BITS * i) for i, limb in enumerate(limbs)]
    # `high` is zero or larger than the next term, so each rounding error is found exactly.
    high, low = terms[-1], jnp.zeros_like(terms[-1])
    for term in terms[-2::-1]:
        total = high + term
        low = low + (term - (total - high))
        high = total
    return tuple(flush(scale.apply(word)) for word in ((high, low) if words == 2 else [high + low]))
