"""Ozaki's split, multiply and join passes, as Pallas kernels on one device."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxquant.backends.common.ozaki import Passes
from jaxquant.backends.pallas.kernels import Kernels
from jaxquant.contraction import MAX_EXACT_TERMS, Contraction
from jaxquant.multiword import PowerOfTwo, Slices
from jaxquant.multiword.moduli import reduce_product

_Vectors = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class KernelPasses(Passes):
    """XLA still does the reductions over rows, and steps in a float type that kernels lack."""

    kernels: Kernels

    def planes(self, words: _Vectors, scale: PowerOfTwo, side: int) -> jax.Array:
        code = self.config.code
        if words[0].dtype not in self.kernels.device.FLOATS:
            return super().planes(words, scale, side)

        def ozaki_split(words: _Vectors, rows: _Vectors, _: _Vectors) -> _Vectors:
            return code.split(words, PowerOfTwo(*rows))

        stacks, vectors = [word[None] for word in words], ([x[..., 0] for x in scale], ())
        launch, elementwise = self.kernels.launch, self.kernels.device.elementwise
        return elementwise(launch, ozaki_split, stacks, vectors, code.count, jnp.int8)

    def multiply(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        code, (count, batch, m, k) = self.config.code, lhs.shape
        launch, device = self.kernels.launch, self.kernels.device
        if k > MAX_EXACT_TERMS:
            return super().multiply(lhs, rhs)
        if isinstance(code, Slices):
            return device.slice_product(launch, lhs, rhs, code)
        # Planes join the batch, and each row is told its modulus.
        constants = [
            jnp.broadcast_to(jnp.array(x, jnp.int32)[:, None], (count, batch * m)).reshape(-1, m)
            for x in (code.moduli, code.radices)
        ]

        def finish(total: jax.Array, rows: _Vectors, _: _Vectors) -> jax.Array:
            return reduce_product(total, *rows)

        planes = (x.reshape(count * batch, -1, k) for x in (lhs, rhs))
        digits = device.product(launch, *planes, finish, (constants, []), jnp.int8)
        return digits.reshape(count, *self.inner.out_shape)

    def words(self, digits: jax.Array, lhs: PowerOfTwo, rhs: PowerOfTwo) -> tuple[jax.Array, ...]:
        code, word, count = self.config.code, self.config.word, self.config.words(self.c.dtype)
        if word not in self.kernels.device.FLOATS:
            return super().words(digits, lhs, rhs)

        def ozaki_join(digits: _Vectors, rows: _Vectors, columns: _Vectors) -> _Vectors:
            return code.join(digits, PowerOfTwo(*rows).times(PowerOfTwo(*columns)), count)

        scales = tuple([x[..., 0] for x in scale] for scale in (lhs, rhs))
        launch, elementwise = self.kernels.launch, self.kernels.device.elementwise
        return tuple(elementwise(launch, ozaki_join, [digits], scales, count, word))

    def dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return self.kernels.dot(c, lhs, rhs)
