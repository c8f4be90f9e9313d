"""The passes of Ozaki emulation, in plain XLA operations.

Planes are multiplied in a loop, so only one int32 product exists at a time and the program does
not grow with the count.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.backends.xla.rows import RowProducts
from jaxquant.contraction import MAX_EXACT_TERMS, Contraction
from jaxquant.multiword import Code, Moduli, Scale, Slices
from jaxquant.multiword.limbs import limb_count, to_limbs
from jaxquant.multiword.moduli import reduce, reduce_product
from jaxquant.multiword.slices import Tally

# Below this many entries, the time to compile a pass outweighs the time to run it.
_LARGE = 2**16


class OzakiProducts(RowProducts):
    """The calls of the `OzakiBackend` protocol."""

    def ozaki_split(
        self, c: Contraction, words: Sequence[jax.Array], side: int, scale: Scale, code: Code
    ) -> jax.Array:
        limbs, size = to_limbs(words, scale, limb_count(code.bits)), words[0].size
        if self.target.platform == "cpu" and isinstance(size, int) and size >= _LARGE:
            # Reading limbs back for each plane is quicker there than working them out again.
            limbs = lax.optimization_barrier(limbs)
        return code.stack(limbs)

    def ozaki_multiply(
        self, c: Contraction, lhs: jax.Array, rhs: jax.Array, code: Code
    ) -> jax.Array:
        if isinstance(code, Slices):
            return self._multiply_slices(c, lhs, rhs, code)
        return self._multiply_residues(c, lhs, rhs, code)

    def ozaki_join(
        self,
        c: Contraction,
        digits: jax.Array,
        lhs_scale: Scale,
        rhs_scale: Scale,
        code: Code,
        words: int,
    ) -> tuple[jax.Array, ...]:
        lhs, rhs = (
            Scale(*(c.spread(factor, side) for factor in scale))
            for side, scale in enumerate((lhs_scale, rhs_scale))
        )
        return code.join(jnp.unstack(digits), lhs.times(rhs), words)

    def _pieces(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> tuple[jax.Array, range]:
        """An int8 product of any length, and its leading axes that are still to be summed."""
        pieces = self.dot(c, lhs, rhs) if c.k <= MAX_EXACT_TERMS else self.dot(*c.chunks(lhs, rhs))
        return pieces, range(pieces.ndim - len(c.out_shape))

    def _multiply_residues(
        self, c: Contraction, lhs: jax.Array, rhs: jax.Array, code: Moduli
    ) -> jax.Array:
        def digit(arguments: tuple[jax.Array, ...]) -> jax.Array:
            lhs_plane, rhs_plane, modulus, radix = arguments
            pieces, axes = self._pieces(c, lhs_plane, rhs_plane)
            total = reduce_product(pieces, modulus, radix)
            if axes:
                total = reduce(total.sum(axes, dtype=jnp.int32), modulus)
            return total.astype(jnp.int8)

        constants = np.array([code.moduli, code.radices], np.int32)
        return lax.map(digit, (lhs, rhs, *constants))

    def _multiply_slices(
        self, c: Contraction, lhs: jax.Array, rhs: jax.Array, code: Slices
    ) -> jax.Array:
        def digit(tally: Tally, level: jax.Array) -> tuple[Tally, jax.Array]:
            def add(i: jax.Array, tally: Tally) -> Tally:
                lhs_plane = lax.dynamic_index_in_dim(lhs, i, keepdims=False)
                rhs_plane = lax.dynamic_index_in_dim(rhs, code.count - 1 + level - i, 0, False)
                pieces, axes = self._pieces(c, lhs_plane, rhs_plane)
                if not axes:
                    return tally.add(pieces)
                high, low = (x.sum(axes, dtype=jnp.int32) for x in (pieces >> 16, pieces & 0xFFFF))
                return Tally(tally.high + high, tally.low).add(low)

            # Levels from `count` up have no products: they only empty the tally.
            byte, tally = lax.fori_loop(level, np.int32(code.count), add, tally).pop()
            return tally, byte.astype(jnp.int8)

        # Inside a shard_map, a loop's carry must start out varying as its operands do.
        zero = jnp.add(*(lax.full_like(x, 0, jnp.int32, c.out_shape) for x in (lhs, rhs)))
        return lax.scan(digit, Tally(zero, zero), lax.iota(jnp.int32, code.digits))[1]
