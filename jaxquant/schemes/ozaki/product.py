"""One emulated product: split, multiply and join."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.backends.common.ozaki import Passes, Split
from jaxquant.multiword import OzakiConfig, guard
from jaxquant.schemes.ozaki.operands import SplitOperand, reshaped
from jaxquant.schemes.ozaki.tiles import zeros_like_all

# From this many rows on each side, so many of them are sampled, in so many parts.
_LARGE, _SAMPLED, _PARTS = 512, 64, 4


def real_parts(x: jax.Array) -> list[jax.Array]:
    return [x.real, x.imag] if jnp.iscomplexobj(x) else [x]


def digits_of(
    passes: Passes, lhs: Sequence[jax.Array], rhs: Sequence[jax.Array]
) -> list[jax.Array]:
    """From each side's stacks of planes, the digits of the real and any imaginary part."""
    if len(lhs) != len(rhs) or len(lhs) == 1:
        return [passes.multiply(a, b) for a in lhs[:2] for b in rhs[:2]]
    # Karatsuba's three products cancel in integers, so they cost no accuracy.
    real, imaginary, mixed = (
        passes.multiply(a, b).astype(jnp.int32) for a, b in zip(lhs, rhs, strict=True)
    )
    return [passes.config.code.normalize(x) for x in (real - imaginary, mixed - real - imaginary)]


def _hopeless(lhs: Split, rhs: Split, config: OzakiConfig) -> jax.Array:
    """Whether a sample predicts that most tiles of the result will fail the guard."""

    def sampled(x: jax.Array) -> jax.Array:
        step = x.shape[1] // _SAMPLED
        return lax.slice_in_dim(x, 0, step * _SAMPLED, step, axis=1).astype(jnp.float32)

    (left, a), (right, b) = jax.tree.map(sampled, [(x.bounds, x.magnitudes) for x in (lhs, rhs)])
    right = jax.tree.map(jnp.matrix_transpose, right)
    zero, error, allowed = guard.account(left, right, a @ b.mT, config)
    accepted = (zero | (error <= allowed)).reshape(-1, *(_PARTS, _SAMPLED // _PARTS) * 2)
    return accepted.all((2, 4)).mean(dtype=jnp.float32) < 0.5


def emulate(passes: Passes, *operands: SplitOperand) -> jax.Array:
    """The emulated product, with NaN where a row is not finite or the guard refuses.

    A large first attempt is all NaN, and multiplies nothing, if most tiles would need a second.
    """
    lhs, rhs = (
        passes.split(x.values, side) if x.split is None else reshaped(x.split, passes.inner, side)
        for side, x in enumerate(operands)
    )

    def product() -> jax.Array:
        return passes.join(digits_of(passes, lhs.planes, rhs.planes), lhs, rhs)

    def refused() -> jax.Array:
        return zeros_like_all([x.values for x in operands], c.dtype, c.out_shape) + np.nan

    c, config = passes.c, passes.config
    first = config.precision and not config.sharp and not passes.target.partitioned
    if not (first and c.is_concrete and min(*passes.inner.out_shape[1:], 2 * c.k) >= _LARGE):
        return product()
    return lax.cond(_hopeless(lhs, rhs, config), refused, product)
