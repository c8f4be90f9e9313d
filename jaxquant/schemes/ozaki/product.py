"""One emulated product: split, multiply, join, and with a guard, verify or fall back."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.backends.xla.ozaki import Passes
from jaxquant.contraction import Contraction
from jaxquant.schemes.ozaki.operands import Operand, reshaped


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


def mend(c: Contraction, lhs: jax.Array, rhs: jax.Array, emulated: jax.Array) -> jax.Array:
    """Replaces each NaN by the native result, which is computed only if there is one."""

    def fall_back(emulated: jax.Array) -> jax.Array:
        common = np.dtype(jnp.promote_types(lhs.dtype, rhs.dtype))
        native = lax.dot_general(
            lhs.astype(common),
            rhs.astype(common),
            c.dimension_numbers,
            precision=lax.Precision.HIGHEST,
            preferred_element_type=c.dtype if c.dtype.itemsize > common.itemsize else None,
        )
        return jnp.where(jnp.isnan(emulated), native.astype(c.dtype), emulated)

    # Without the barrier, XLA joins the digits twice: for the test and for the result.
    emulated = lax.optimization_barrier(emulated)
    return lax.cond(jnp.isnan(emulated).any(), fall_back, lambda emulated: emulated, emulated)
