"""XLA's 8-bit products on a GPU, in the forms that reach its matrix unit and sum in 32 bits."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.backends.base import Target
from jaxquant.backends.common.tiles import FEW_ROWS, matrix_dot
from jaxquant.backends.traits import units
from jaxquant.contraction import Contraction

# cuBLAS takes 8-bit operands on tensor cores only with K innermost in both, and aligned sizes.
_ALIGNMENT = 16
# The preset for fp8 fails to compile unless XLA hands the product to cuBLAS, which it does not
# with a vector. Sizes from this one up are taken to leave each device more than that.
_LARGE_IF_SHARDED = 512


def dot(c: Contraction, lhs: jax.Array, rhs: jax.Array, target: Target) -> jax.Array:
    """As `XlaProducts.dot`."""
    if lhs.dtype == jnp.int8:
        return _product(c, lhs, rhs, target, jnp.int32, None)
    kind, types = units(target).fp8, {lhs.dtype.name, rhs.dtype.name}
    least = _LARGE_IF_SHARDED if target.partitioned else FEW_ROWS + 1
    large = (
        c.is_concrete
        and not c.batch(0)
        and min(*c.matrix_shape(0)[1:], c.matrix_shape(1)[1]) >= least
    )
    if kind == "fnuz" and large and types == {"float8_e4m3fn"}:
        return 4 * _product(c, _halved(lhs), _halved(rhs), target, jnp.float32, None)
    if kind == "ocp" and large and types != {"float8_e5m2"}:
        # By default an NVIDIA GPU sums fp8 products with about 14 bits, and long sums stall.
        preset = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32 if target.platform == "cuda" else None
        return _product(c, lhs, rhs, target, jnp.float32, preset)
    # bfloat16 holds every fp8 value, and XLA fuses the conversion into the product.
    lhs, rhs = (x.astype(jnp.bfloat16) for x in (lhs, rhs))
    return lax.dot_general(lhs, rhs, c.dimension_numbers, lax.Precision.DEFAULT, jnp.float32)


def _halved(x: jax.Array) -> jax.Array:
    """e4m3 as FNUZ, in which the same bits are half as large, and NaN has the place of -0."""
    bits = lax.bitcast_convert_type(x, jnp.uint8)
    bits = jnp.where(bits & 0x7F == 0x7F, 0x80, jnp.where(bits == 0x80, 0, bits))
    return lax.bitcast_convert_type(bits, jnp.float8_e4m3fnuz)


def _product(
    c: Contraction, lhs: jax.Array, rhs: jax.Array, target: Target, total: Any, precision: Any
) -> jax.Array:
    precision = precision or lax.Precision.DEFAULT
    # Against a few rows, padding or turning the other side would cost more than the product.
    few = c.is_concrete and min(c.matrix_shape(side)[1] for side in (0, 1)) <= FEW_ROWS
    if target.partitioned or not c.is_concrete or few:
        return lax.dot_general(lhs, rhs, c.dimension_numbers, precision, total)
    lhs, rhs = c.matrix(lhs, 0), c.matrix(rhs, 1)
    m, n = lhs.shape[1], rhs.shape[1]
    lhs, rhs = (
        jnp.pad(x, [(0, 0), *((0, -n % _ALIGNMENT) for n in x.shape[1:])]) for x in (lhs, rhs)
    )
    # The barrier keeps XLA from folding the transposes back into the product.
    lhs, rhs = lax.optimization_barrier((lhs, rhs))
    return matrix_dot(lhs, rhs, total, precision)[:, :m, :n].reshape(c.out_shape)
