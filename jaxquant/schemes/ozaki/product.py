"""One emulated product: split, multiply and join."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxquant.backends.xla.ozaki import Passes
from jaxquant.schemes.ozaki.operands import Operand, reshaped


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
    return [passes.recipe.code.normalize(x) for x in (real - imaginary, mixed - real - imaginary)]


def emulate(passes: Passes, *operands: Operand) -> jax.Array:
    """The emulated product, with NaN where a row is not finite or the guard refuses."""
    lhs, rhs = (
        passes.split(x.values, side) if x.split is None else reshaped(x.split, passes.inner, side)
        for side, x in enumerate(operands)
    )
    return passes.join(digits_of(passes, lhs.planes, rhs.planes), lhs, rhs)
