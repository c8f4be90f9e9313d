"""Implements `common.products.Products` with the Pallas kernels of one kind of device.

A device is a package, `hopper` or `tpu`. It works on (batch, rows, K) matrices of
any size, and provides:

    FLOATS                      the float types that its kernels load and store
    interpreter, Tiles          how it is simulated, and how a product is cut up
    can_quantize, quantize      the one-pass quantizer
    product                     an 8-bit product with any `Epilogue`
    block_product               an 8-bit product with scales in blocks
    elementwise, slice_product  Ozaki's passes

For a few rows times a weight that is decoded in registers, a TPU has `packed`, and GPUs `gemv`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxquant.backends.common.products import Products, Scaled
from jaxquant.backends.pallas import sharded
from jaxquant.backends.pallas.launch import Epilogue, Launcher
from jaxquant.backends.pallas.sharded import Arrays, merged
from jaxquant.contraction import MAX_EXACT_TERMS, Contraction
from jaxquant.formats.rounding import Step, rescale

# Up to this many rows, a kernel's product takes as long as reading the other side.
MEMORY_BOUND_ROWS = 64
# The quantizers pad rows to whole lines, and the GPU's spends a block on each row.
_LINE, _SHORTEST_ROW = 128, 512


@dataclasses.dataclass(frozen=True)
class Kernels(Products):
    """The products of int8 and fp8 arrays, as kernels. Not uint8, which wgmma would take as signed.

    Where a sum could overflow int32, or a kernel cannot store the result, the base class computes
    the product from calls to this class's `dot`.

    Under a `jit` over several devices, each runs these kernels on its part. XLA then rounds the
    operands, since a row's largest magnitude may lie on another device. Integer sums are added up
    over the mesh's axes `summed` before they are scaled, so splitting K changes none of their bits.
    """

    device: Any
    launch: Launcher
    insist: bool = True
    summed: tuple[str, ...] = ()

    def on_each_device(
        self, c: Contraction, fn: Callable[..., jax.Array], lhs: Arrays, rhs: Arrays
    ) -> jax.Array:
        """Runs `fn(kernels, c, lhs, rhs)` on each device, with its shard of the product."""
        target = dataclasses.replace(self.target, partitioned=False)

        def local(c: Contraction, lhs: Arrays, rhs: Arrays, summed: tuple[str, ...]) -> jax.Array:
            return fn(dataclasses.replace(self, target=target, summed=summed), c, lhs, rhs)

        return sharded.product(c, local, lhs, rhs)

    def inner(self, c: Contraction) -> Contraction:
        """`c` as the products with blocks take it, with K last."""
        return sharded.unmerged(c) if self.target.partitioned else c.as_matrices()

    def cannot_quantize(self, c: Contraction, x: jax.Array, side: int) -> str | None:
        """Why no kernel can round this side, if so."""
        if self.target.partitioned:
            return "its rows may be split over devices"
        if not c.is_concrete:
            return "its shapes are symbolic"
        if x.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
            return f"no kernel rounds {x.dtype}"
        fits = self.device.can_quantize(c.k, self._storable(x.dtype).itemsize, _by_columns(c, side))
        return None if fits else "its rows cannot be read in one pass"

    def slow_to_quantize(self, c: Contraction) -> str | None:
        """Why XLA should round a side faster, if so."""
        awkward = c.k % _LINE or c.k < _SHORTEST_ROW
        return "its rows are short, or would have to be padded" if awkward else None

    def _storable(self, dtype: DTypeLike) -> Any:
        return jnp.dtype(dtype if dtype in self.device.FLOATS else jnp.float32)

    def quantize_rows(
        self, c: Contraction, x: jax.Array, side: int, limit: float, dtype: DTypeLike
    ) -> tuple[jax.Array, jax.Array]:
        if self.cannot_quantize(c, x, side) or (self.slow_to_quantize(c) and not self.insist):
            return super().quantize_rows(c, x, side, limit, dtype)
        rows = c.matrix(x, side).astype(self._storable(x.dtype))
        codes, amax = self.device.quantize(self.launch, rows, limit, dtype, _by_columns(c, side))
        return c.from_matrix(codes, side), c.from_matrix(amax, side)

    def dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        if self.target.partitioned:
            return self.on_each_device(c, lambda own, c, a, b: own.dot(c, *a, *b), [lhs], [rhs])
        dtype = jnp.int32 if lhs.dtype == jnp.int8 else jnp.float32
        return lax.psum(self._product(c, lhs, rhs, Epilogue(dtype)), self.summed)

    def scaled_dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array, *steps: Step) -> jax.Array:
        def local(own: Kernels, c: Contraction, lhs: Arrays, rhs: Arrays) -> jax.Array:
            return own.scaled_dot(c, lhs[0], rhs[0], Step(*lhs[1:]), Step(*rhs[1:]))

        def finish(total: jax.Array, left: Arrays, right: Arrays) -> jax.Array:
            return rescale(total, Step(*left), Step(*right))

        # One kernel must be able to make the whole sum, and to scale it.
        too_long = lhs.dtype == jnp.int8 and c.k > MAX_EXACT_TERMS
        if too_long or self.summed or jnp.float64 in (c.dtype, *(x.fine.dtype for x in steps)):
            return super().scaled_dot(c, lhs, rhs, *steps)
        if self.target.partitioned:
            return self.on_each_device(c, local, [lhs, *steps[0]], [rhs, *steps[1]])
        vectors = _per_row(c, steps[0], 0), _per_row(c, steps[1], 1)
        epilogue = Epilogue(self._storable(c.dtype), finish, vectors)
        return self._product(c, lhs, rhs, epilogue).astype(c.dtype)

    def _product(self, c: Contraction, lhs: jax.Array, rhs: jax.Array, end: Epilogue) -> jax.Array:
        matrices = c.matrix(lhs, 0), c.matrix(rhs, 1)
        result = self.device.product(self.launch, *matrices, end, _by_columns(c, 1))
        return result.reshape(c.out_shape)

    def block_scaled_dot(self, c: Contraction, lhs: Arrays, rhs: Arrays) -> jax.Array:
        """Sums each block's int8 or fp8 product times its two scales, in float32."""
        if self.target.partitioned:
            return self.on_each_device(c, Kernels.block_scaled_dot, lhs, rhs)
        sides = (Scaled(*(merged(c, x, side) for x in own)) for side, own in enumerate((lhs, rhs)))
        total = self.device.block_product(self.launch, *sides)
        return lax.psum(total.reshape(c.out_shape), self.summed)


def _by_columns(c: Contraction, side: int) -> bool:
    """Whether an operand's innermost axis is a free one, so that its rows are strided."""
    axes = [axis for axis, size in enumerate(c.shape(side)) if size > 1]
    return c.k > 1 and axes[-1] in c.free(side)


def _per_row(c: Contraction, factors: Arrays, side: int) -> list[jax.Array]:
    """Broadcasts factors that are in an operand's own axes to shape (batch, rows)."""
    shape = [1 if axis in c.contracted(side) else n for axis, n in enumerate(c.shape(side))]
    return [c.matrix(jnp.broadcast_to(x, shape), side)[:, :, 0] for x in factors]


def bfloat16_terms(x: jax.Array) -> list[jax.Array]:
    """Arrays of bfloat16 that add up to `x` exactly, eight significant bits to each."""
    rest, terms = x.astype(jnp.float32), []
    for _ in range(jnp.finfo(x.dtype).nmant // 8):
        # Masking, unlike a cast, cannot round up to infinity or be optimized away.
        bits = lax.bitcast_convert_type(rest, jnp.int32) & -0x10000
        terms.append(lax.bitcast_convert_type(bits, jnp.float32))
        rest -= terms[-1]
    return [term.astype(jnp.bfloat16) for term in (*terms, rest)]
