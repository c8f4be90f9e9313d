"""Moves powers of two between the operands along K, which changes no term of any sum.

Each row is first taken relative to its own largest entry. If term `k` is then at most `p` in the
lhs and `q` in the rhs, both become about `√(pq)`. So no row's largest entry grows, and
`(A D)(D⁻¹ B)` is as easy as `A B`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.contraction import Contraction
from jaxquant.formats.rounding import widen
from jaxquant.multiword import Recipe
from jaxquant.multiword.exact import FAR
from jaxquant.multiword.guard import present
from jaxquant.multiword.recipe import parts_of
from jaxquant.multiword.rows import peak_term
from jaxquant.multiword.scales import bit_length, scale_of
from jaxquant.schemes.ozaki.product import real_parts

# A term that would move by fewer bits stays as it is.
_LEAST_SHIFT = 4


def _levels(c: Contraction, x: jax.Array, side: int, recipe: Recipe) -> jax.Array:
    """Each term's largest exponent relative to its row, as (batch..., contracted...)."""
    size = peak_term(parts_of(x, recipe.paired))
    peak = size.max(c.contracted(side), keepdims=True)
    relative = bit_length(size, recipe.direct) - bit_length(peak, recipe.direct)
    relative = jnp.where(size > 0, relative, np.int32(-FAR)).max(c.free(side))
    return relative.transpose(np.argsort(np.argsort(c.batch(side) + c.contracted(side))).tolist())


def _shifted(
    c: Contraction, x: jax.Array, side: int, shift: jax.Array, recipe: Recipe
) -> jax.Array:
    """`x * 2**shift`, with NaN where that loses a bit, so that the guard refuses the row."""
    order = np.argsort(c.batch(side) + c.contracted(side)).tolist()
    shift = jnp.expand_dims(shift.transpose(order), c.free(side))
    parts = []
    for part in map(widen, real_parts(x)):
        pair = recipe.paired and part.dtype == jnp.float64
        word = np.dtype(np.float32) if pair else part.dtype
        moved = scale_of(shift, word, recipe.direct).apply(part)
        least = float(jnp.finfo(word).tiny) * (2.0**53 if pair else 1)
        lost = jnp.minimum(jnp.abs(part), jnp.abs(moved)) < least
        lost &= present(part, recipe.direct or pair)
        parts.append(jnp.where(shift == 0, part, jnp.where(lost, np.float32(np.nan), moved)))
    return lax.complex(*parts) if len(parts) == 2 else parts[0]


def balanced(
    c: Contraction, lhs: jax.Array, rhs: jax.Array, recipe: Recipe
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Operands with the same product, and whether they differ from the given ones."""
    left, right = _levels(c, lhs, 0, recipe), _levels(c, rhs, 1, recipe)
    narrow = recipe.paired or any(jnp.finfo(x.dtype).bits < 64 for x in (lhs, rhs))
    most = jnp.finfo(np.float32 if narrow else np.float64).maxexp
    shift = jnp.clip((right - left) >> 1, -most, most)
    moves = (jnp.minimum(left, right) > -FAR) & (jnp.abs(shift) >= _LEAST_SHIFT)
    shift = jnp.where(moves, shift, np.int32(0))
    return _shifted(c, lhs, 0, shift, recipe), _shifted(c, rhs, 1, -shift, recipe), moves.any()
