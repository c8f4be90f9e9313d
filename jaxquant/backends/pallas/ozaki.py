"""Ozaki's split, multiply and join passes, as Pallas kernels."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxquant.backends.common.ozaki import Passes
from jaxquant.backends.pallas.kernels import Kernels
from jaxquant.backends.pallas.launch import Epilogue
from jaxquant.backends.pallas.sharded import Arrays
from jaxquant.contraction import MAX_EXACT_TERMS, Contraction
from jaxquant.multiword import PowerOfTwo, Slices
from jaxquant.multiword.moduli import reduce_product


@dataclasses.dataclass(frozen=True)
class KernelPasses(Passes):
    """Ozaki's passes as kernels. XLA keeps the row reductions, and float types that kernels lack.

    Over several devices XLA also splits and joins, and kernels only multiply the int8 planes.
    """

    products: Kernels

    def _has_kernel(self, word: DTypeLike) -> bool:
        return word in self.products.device.FLOATS and not self.products.target.partitioned

    def planes(self, words: Arrays, scale: PowerOfTwo, side: int) -> jax.Array:
        code = self.config.code
        if not self._has_kernel(words[0].dtype):
            return super().planes(words, scale, side)

        def ozaki_split(words: Arrays, rows: Arrays, _: Arrays) -> Arrays:
            return code.split(words, PowerOfTwo(*rows))

        stacks = [word[None] for word in words]
        split = Epilogue(jnp.int8, ozaki_split, ([x[..., 0] for x in scale], ()))
        return self.products.device.elementwise(self.products.launch, stacks, split, code.count)

    def multiply(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        def local(own: Kernels, c: Contraction, lhs: Arrays, rhs: Arrays) -> jax.Array:
            planes = (x.reshape(-1, *c.matrix_shape(side)) for side, x in enumerate((*lhs, *rhs)))
            return KernelPasses(c, self.config, own).multiply(*planes).reshape(-1, *c.out_shape)

        # Where K is split, each product is added up before it is reduced to digits.
        if self.c.k > MAX_EXACT_TERMS or self.products.summed:
            return super().multiply(lhs, rhs)
        if self.products.target.partitioned:
            return self.products.on_each_device(self.inner, local, [lhs], [rhs])
        code, (count, batch, m, k) = self.config.code, lhs.shape
        launch, device = self.products.launch, self.products.device
        if isinstance(code, Slices):
            return device.slice_product(launch, lhs, rhs, code)
        # Planes join the batch, and each row is told its modulus.
        constants = [
            jnp.broadcast_to(jnp.array(x, jnp.int32)[:, None], (count, batch * m)).reshape(-1, m)
            for x in (code.moduli, code.radices)
        ]

        def finish(total: jax.Array, rows: Arrays, _: Arrays) -> jax.Array:
            return reduce_product(total, *rows)

        planes = (x.reshape(count * batch, -1, k) for x in (lhs, rhs))
        digits = device.product(launch, *planes, Epilogue(jnp.int8, finish, (constants, [])))
        return digits.reshape(count, *self.inner.out_shape)

    def words(self, digits: jax.Array, lhs: PowerOfTwo, rhs: PowerOfTwo) -> tuple[jax.Array, ...]:
        code, word, count = self.config.code, self.config.word, self.config.words(self.c.dtype)
        if not self._has_kernel(word):
            return super().words(digits, lhs, rhs)

        def ozaki_join(digits: Arrays, rows: Arrays, columns: Arrays) -> Arrays:
            return code.join(digits, PowerOfTwo(*rows).times(PowerOfTwo(*columns)), count)

        join = Epilogue(word, ozaki_join, ([x[..., 0] for x in lhs], [x[..., 0] for x in rhs]))
        return tuple(self.products.device.elementwise(self.products.launch, [digits], join, count))
