"""Products of block-scaled and packed operands."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.contraction import Contraction
from jaxquant.formats.packing import unpack
from jaxquant.kernels.xla.rows import RowProducts


class BlockProducts(RowProducts):
    """`block_scaled_dot` and `packed_dot` of the `Backend` protocol."""

    def block_scaled_dot(
        self,
        c: Contraction,
        lhs: jax.Array,
        rhs: jax.Array,
        lhs_scale: jax.Array,
        rhs_scale: jax.Array,
    ) -> jax.Array:
        a, b = _scaled(lhs, lhs_scale), _scaled(rhs, rhs_scale)
        return lax.dot_general(a, b, c.dimension_numbers, lax.Precision.HIGHEST).astype(c.dtype)

    def packed_dot(
        self,
        c: Contraction,
        lhs: jax.Array,
        rhs: jax.Array,
        lhs_scale: jax.Array | None,
        rhs_scale: jax.Array,
    ) -> jax.Array:
        if lhs_scale is None:
            lhs_scale = jnp.ones((*lhs.shape[:2], 1), jnp.float32)
        return self.block_scaled_dot(c, lhs, unpack(rhs, 4, c.k, True), lhs_scale, rhs_scale)


def _scaled(x: jax.Array, scale: jax.Array) -> jax.Array:
    blocks = x.astype(jnp.float32).reshape(*scale.shape, -1)
    return (blocks * scale[..., None]).reshape(x.shape)
