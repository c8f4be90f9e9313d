"""Adapts the single-device Pallas products to a `jit` over several devices.

XLA rounds the operands, since a row's largest magnitude may lie on another device. Integer sums
are added up over the devices before they are scaled, so splitting K changes none of their bits.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.backends.common.ozaki import Passes
from jaxquant.backends.common.products import Products, rescaled
from jaxquant.backends.pallas import sharded
from jaxquant.backends.pallas.kernels import Kernels
from jaxquant.backends.pallas.ozaki import KernelPasses
from jaxquant.backends.pallas.sharded import Arrays, merged
from jaxquant.contraction import MAX_EXACT_TERMS, Contraction
from jaxquant.formats.rounding import Step


@dataclasses.dataclass(frozen=True)
class ShardedKernels(Kernels):
    """Its `inner` products merge no axes, any of which may be sharded."""

    @property
    def _own(self) -> Kernels:
        target = dataclasses.replace(self.target, partitioned=False)
        return Kernels(target, self.device, self.launch, self.insist)

    def inner(self, c: Contraction) -> Contraction:
        return sharded.unmerged(c)

    def cannot_quantize(self, c: Contraction, x: jax.Array, side: int) -> str | None:
        return "its rows may be split over devices"

    def dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        def local(c: Contraction, lhs: Arrays, rhs: Arrays, add: Any) -> jax.Array:
            total = self._own.dot(c, lhs[0], rhs[0])
            return add(total) if add else total

        return sharded.product(c, local, [lhs], [rhs])

    def scaled_dot(
        self, c: Contraction, lhs: jax.Array, rhs: jax.Array, lhs_step: Step, rhs_step: Step
    ) -> jax.Array:
        if not self.rescales(c, lhs, lhs_step, rhs_step):
            return Products.scaled_dot(self, c, lhs, rhs, lhs_step, rhs_step)

        def local(c: Contraction, lhs: Arrays, rhs: Arrays, add: Any) -> jax.Array:
            steps = Step(*lhs[1:]), Step(*rhs[1:])
            if add:
                return rescaled(c, add(self._own.dot(c, lhs[0], rhs[0])), *steps)
            return self._own.scaled_dot(c, lhs[0], rhs[0], *steps)

        return sharded.product(c, local, [lhs, *lhs_step], [rhs, *rhs_step])

    def block_scaled_dot(
        self,
        c: Contraction,
        lhs: jax.Array,
        rhs: jax.Array,
        lhs_scale: jax.Array,
        rhs_scale: jax.Array,
    ) -> jax.Array:
        def local(c: Contraction, lhs: Arrays, rhs: Arrays, add: Any) -> jax.Array:
            arrays = (merged(c, x[i], side) for i in (0, 1) for side, x in enumerate((lhs, rhs)))
            total = self._own.block_scaled_dot(c.as_matrices(), *arrays).reshape(c.out_shape)
            return add(total) if add else total

        return sharded.product(c, local, [lhs, lhs_scale], [rhs, rhs_scale])


@dataclasses.dataclass(frozen=True)
class ShardedPasses(Passes):
    """XLA splits and joins, and a kernel multiplies the planes."""

    kernels: ShardedKernels

    def multiply(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        if self.c.k > MAX_EXACT_TERMS:
            return super().multiply(lhs, rhs)
        own = self.kernels._own

        def local(c: Contraction, lhs: Arrays, rhs: Arrays, add: Any) -> jax.Array:
            parts = c, self.config, own.target, own
            passes = _SummedPasses(*parts, add) if add else KernelPasses(*parts)
            planes = (x[0].reshape(-1, *c.matrix_shape(side)) for side, x in enumerate((lhs, rhs)))
            return passes.multiply(*planes).reshape(-1, *c.out_shape)

        return sharded.product(self.inner, local, [lhs], [rhs])

    def dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return self.kernels.dot(c, lhs, rhs)


@dataclasses.dataclass(frozen=True)
class _SummedPasses(KernelPasses):
    """For one device's part of K. Each product is added up before it is reduced to digits."""

    add: Any

    def multiply(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return Passes.multiply(self, lhs, rhs)

    def dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return jnp.asarray(self.add(super().dot(c, lhs, rhs)))
