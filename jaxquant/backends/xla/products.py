"""XLA's products of plain int8 and fp8 arrays, in the forms that it runs fastest."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.backends.base import Target
from jaxquant.backends.common.products import Products
from jaxquant.backends.common.tiles import FEW_ROWS, materialize, matrix_dot
from jaxquant.backends.traits import units
from jaxquant.backends.xla import few_rows
from jaxquant.backends.xla.decoding import unpack_on_cpu
from jaxquant.contraction import Contraction

# cuBLAS takes 8-bit operands on tensor cores only with K innermost in both, and aligned sizes.
_ALIGNMENT = 16
# The preset for fp8 fails to compile unless XLA hands the product to cuBLAS, which it does not
# with a vector. Sizes from this one up are taken to leave each device more than that.
_LARGE_IF_SHARDED = 512


class XlaProducts(Products):
    """The products that every route on XLA is made of."""

    def dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        total = jnp.int32 if lhs.dtype == jnp.int8 else jnp.float32
        if self.target.platform in ("cuda", "rocm"):
            return _gpu_dot(c, lhs, rhs, self.target)
        if self.target.one_cpu and c.is_concrete and total == jnp.int32:
            return _cpu_dot(c, lhs, rhs)
        return lax.dot_general(lhs, rhs, c.dimension_numbers, preferred_element_type=total)

    def unpack(self, packed: jax.Array, bits: int, count: int, signed: bool) -> jax.Array:
        unpack = unpack_on_cpu if self.target.one_cpu else super().unpack
        return unpack(packed, bits, count, signed)


def _pad(matrix: jax.Array, rows: int) -> jax.Array:
    return jnp.pad(matrix, ((0, 0), (0, rows), (0, 0)))


def _cpu_dot(c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    matrices = c.matrix(lhs, 0), c.matrix(rhs, 1)
    for side in (1, 0):
        if few_rows.are_few(c, 1 - side, few_rows.MOST_INTEGER_ROWS) and _in_order(c, side):
            sums = few_rows.integer_dot(matrices[1 - side], matrices[side])
            return few_rows.as_result(c, sums[..., 0], side)
    return _library_dot(c, *matrices).reshape(c.out_shape)


def _library_dot(c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    m, n = lhs.shape[1], rhs.shape[1]
    # A single row would take a scalar loop in place of the vectorized library product.
    lhs, rhs = _pad(lhs, int(m == 1)), _pad(rhs, int(n == 1))
    lhs_in_order, rhs_in_order = (_in_order(c, side) for side in (0, 1))
    # Only the rhs is repacked: so it may lie in any order, and a few rows belong there.
    if rhs_in_order and (not lhs_in_order or m <= FEW_ROWS < n):
        return matrix_dot(rhs, lhs, jnp.int32)[:, :n, :m].swapaxes(1, 2)
    if not lhs_in_order:
        # Left alone, XLA folds the transposition into the product, which is then 2 to 4 times
        # slower, and for small shapes fails to compile on jax 0.10. Padding keeps it out; a
        # barrier does not, and a layout constraint cannot be exported.
        lhs = _pad(materialize(lhs), 1)
    return matrix_dot(lhs, rhs, jnp.int32)[:, :m, :n]


def _in_order(c: Contraction, side: int) -> bool:
    """Whether an operand already lies in memory as (batch, rows, K)."""
    axes = [axis for axis in c.order(side) if c.shape(side)[axis] != 1]
    return axes == sorted(axes)


def _gpu_dot(c: Contraction, lhs: jax.Array, rhs: jax.Array, target: Target) -> jax.Array:
    """An 8-bit product in a form that reaches a GPU's matrix unit, and sums in 32 bits."""
    if lhs.dtype == jnp.int8:
        return _aligned_dot(c, lhs, rhs, target, jnp.int32, None)
    kind, types = units(target).fp8, {lhs.dtype.name, rhs.dtype.name}
    least = _LARGE_IF_SHARDED if target.partitioned else FEW_ROWS + 1
    sizes = *c.matrix_shape(0)[1:], c.matrix_shape(1)[1]
    large = c.is_concrete and not c.batch(0) and min(sizes) >= least
    if kind == "fnuz" and large and types == {"float8_e4m3fn"}:
        return 4 * _aligned_dot(c, _halved(lhs), _halved(rhs), target, jnp.float32, None)
    if kind == "ocp" and large and types != {"float8_e5m2"}:
        # By default an NVIDIA GPU sums fp8 products with about 14 bits, and long sums stall.
        preset = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32 if target.platform == "cuda" else None
        return _aligned_dot(c, lhs, rhs, target, jnp.float32, preset)
    # bfloat16 holds every fp8 value, and XLA fuses the conversion into the product.
    lhs, rhs = (x.astype(jnp.bfloat16) for x in (lhs, rhs))
    return lax.dot_general(lhs, rhs, c.dimension_numbers, lax.Precision.DEFAULT, jnp.float32)


def _halved(x: jax.Array) -> jax.Array:
    """e4m3 as FNUZ, in which the same bits are half as large, and NaN has the place of -0."""
    bits = lax.bitcast_convert_type(x, jnp.uint8)
    bits = jnp.where(bits & 0x7F == 0x7F, 0x80, jnp.where(bits == 0x80, 0, bits))
    return lax.bitcast_convert_type(bits, jnp.float8_e4m3fnuz)


def _aligned_dot(
    c: Contraction, lhs: jax.Array, rhs: jax.Array, target: Target, total: Any, precision: Any
) -> jax.Array:
    precision = precision or lax.Precision.DEFAULT
    # Against a few rows, padding or turning the other side would cost more than the product.
    few = c.is_concrete and min(c.matrix_shape(side)[1] for side in (0, 1)) <= FEW_ROWS
    if target.partitioned or not c.is_concrete or few:
        return lax.dot_general(lhs, rhs, c.dimension_numbers, precision, total)
    operands = c.matrix(lhs, 0), c.matrix(rhs, 1)
    padded = [jnp.pad(x, [(0, 0), *((0, -n % _ALIGNMENT) for n in x.shape[1:])]) for x in operands]
    # The barrier keeps XLA from folding the transposes back into the product.
    lhs, rhs = lax.optimization_barrier(padded)
    m, n = (x.shape[1] for x in operands)
    return matrix_dot(lhs, rhs, total, precision)[:, :m, :n].reshape(c.out_shape)
