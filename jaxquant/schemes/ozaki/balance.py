"""Equilibrates both operands along K by powers of two, for the guard's second attempt."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.contraction import Contraction
from jaxquant.formats.rounding import widen
from jaxquant.multiword import OzakiConfig, balance
from jaxquant.multiword.config import parts_of
from jaxquant.multiword.rows import peak_term
from jaxquant.schemes.ozaki.product import real_parts


def _levels(c: Contraction, x: jax.Array, side: int, config: OzakiConfig) -> jax.Array:
    """Each term's largest exponent relative to its row, as (batch..., contracted...)."""
    size = peak_term(parts_of(x, config.paired))
    peak = size.max(c.contracted(side), keepdims=True)
    relative = balance.relative(size, peak, config.direct).max(c.free(side))
    return relative.transpose(np.argsort(np.argsort(c.batch(side) + c.contracted(side))).tolist())


def _shifted(
    c: Contraction, x: jax.Array, side: int, shift: jax.Array, config: OzakiConfig
) -> jax.Array:
    order = np.argsort(c.batch(side) + c.contracted(side)).tolist()
    shift = jnp.expand_dims(shift.transpose(order), c.free(side))
    parts = [balance.shifted(widen(part), shift, config) for part in real_parts(x)]
    return lax.complex(*parts) if len(parts) == 2 else parts[0]


def balanced(
    c: Contraction, lhs: jax.Array, rhs: jax.Array, config: OzakiConfig
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Operands with the same product, and whether they differ from the given ones."""
    left, right = _levels(c, lhs, 0, config), _levels(c, rhs, 1, config)
    narrow = config.paired or any(jnp.finfo(x.dtype).bits < 64 for x in (lhs, rhs))
    shift = balance.shift_between(left, right, np.dtype(np.float32 if narrow else np.float64))
    return _shifted(c, lhs, 0, shift, config), _shifted(c, rhs, 1, -shift, config), shift.any()
