"""Equilibrates Ozaki's operands along K by powers of two, which changes no term of any sum.

Each row is first taken relative to its own largest entry. If term `k` is then at most `p` in the
lhs and `q` in the rhs, both become about `√(pq)`. So no row's largest entry grows, and
`(A D)(D⁻¹ B)` is as easy as `A B`. The caller takes the maximum of `relative` over the rows.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.multiword.config import OzakiConfig
from jaxquant.multiword.exact import FAR
from jaxquant.multiword.guard import present
from jaxquant.multiword.scales import bit_length, scale_of

# A term that would move by fewer bits stays as it is.
_LEAST_SHIFT = 4


def relative(size: jax.Array, peak: jax.Array, direct: bool) -> jax.Array:
    """An entry's exponent minus that of its row's largest entry; `-FAR` for zero."""
    return jnp.where(size > 0, bit_length(size, direct) - bit_length(peak, direct), np.int32(-FAR))


def shift_between(left: jax.Array, right: jax.Array, word: np.dtype) -> jax.Array:
    """For each index along K, the exponent to add to the lhs and subtract from the rhs."""
    most = jnp.finfo(word).maxexp
    shift = jnp.clip((right - left) >> 1, -most, most)
    moves = (jnp.minimum(left, right) > -FAR) & (jnp.abs(shift) >= _LEAST_SHIFT)
    return jnp.where(moves, shift, np.int32(0))


def shifted(part: jax.Array, shift: jax.Array, config: OzakiConfig) -> jax.Array:
    """`part * 2**shift`, with NaN where that loses a bit, so that the guard refuses the row."""
    pair = config.paired and part.dtype == jnp.float64
    word = np.dtype(np.float32) if pair else part.dtype
    moved = scale_of(shift, word, config.direct).apply(part)
    least = float(jnp.finfo(word).tiny) * (2.0**53 if pair else 1)
    lost = jnp.minimum(jnp.abs(part), jnp.abs(moved)) < least
    lost &= present(part, config.direct or pair)
    return jnp.where(shift == 0, part, jnp.where(lost, np.float32(np.nan), moved))
