"""The three passes of Ozaki emulation, in plain XLA operations.

Planes are multiplied in a loop, so only one int32 product exists at a time and the program does
not grow with the count. A backend may subclass `Passes`, and all give the same bits.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.backends.common.products import Products
from jaxquant.backends.common.tiles import materialize, zeros_like_all
from jaxquant.contraction import Contraction
from jaxquant.multiword import Moduli, OzakiConfig, PowerOfTwo, Slices, exact, guard, rows
from jaxquant.multiword.config import Parts, parts_of, real_parts
from jaxquant.multiword.limbs import limb_count, to_limbs
from jaxquant.multiword.moduli import reduce, reduce_product
from jaxquant.multiword.slices import Tally

# Below this many entries, an operand stays in the cache, and the time to compile a further pass
# outweighs the time that it saves.
_LARGE = 2**16


class Split(NamedTuple):
    """An operand's planes, and what is known of its rows. All end with the operand's axes.

    Attributes:
        planes: One int8 stack, or three for a complex operand: real, imaginary and their sum.
            Those of a row that is not finite may hold anything.
        rows: The scaling of each row.
        bounds: The guard's figures for each row, if guarded.
        magnitudes: The guard's lower bounds on the entries, if guarded.
    """

    planes: tuple[jax.Array, ...]
    rows: rows.RowScaling
    bounds: guard.Bounds | None = None
    magnitudes: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Passes:
    """`split`, `multiply` and `join` for one product. Between them, arrays are as in `inner`.

    `c` has the operands in their own axes. `products` multiply the planes. `note` and `slower` are
    as for a `Kernel`.
    """

    c: Contraction
    config: OzakiConfig
    products: Products
    note: str | None = dataclasses.field(default=None, kw_only=True)
    slower: str | None = dataclasses.field(default=None, kw_only=True)

    @functools.cached_property
    def inner(self) -> Contraction:
        """(batch, M, K) by (batch, N, K). Where axes may be sharded, they are only reordered."""
        c = self.c
        return c.grouped(0).grouped(1) if self.products.target.partitioned else c.as_matrices()

    def whole(
        self, lhs: jax.Array, rhs: jax.Array, second: OzakiConfig | None
    ) -> guard.Attempts | None:
        """The product in one step, if this backend has one that suits it better than the passes.

        `second` is the config of the guard's second attempt, if there is a guard.
        """
        return None

    def split(self, values: jax.Array, side: int) -> Split:
        """Measures one side's rows, writes their planes, and surveys them for the guard."""
        config, parts = self.config, parts_of(self.arranged(values, side), self.config.paired)
        measured, dtype = self.measure(parts, side), parts[0][0].dtype
        inward = measured.inward(config, dtype)
        # Karatsuba's product also needs the sum of a complex array's parts.
        summands = [*parts, parts[0] + parts[1]] if len(parts) == 2 else parts
        planes = tuple(self.planes(words, inward, side) for words in summands)
        if not config.precision:
            return Split(planes, measured)
        terms = guard.survey_terms(parts, measured.unit(config, dtype), config)
        sums = self._sums(terms, side)
        bounds = guard.surveyed(sums, measured, config, len(parts), len(parts[0]), dtype)
        return Split(planes, measured, bounds, guard.magnitudes(terms[0], bounds.step, config))

    def multiply(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """The int8 digits, (code.digits, *inner.out_shape), of two stacks of planes, for any K.

        For `Moduli`, digit `i` is `reduce_product` of the product of the two planes `i`.
        """
        code = self.config.code
        if isinstance(code, Slices):
            return self._multiply_slices(lhs, rhs, code)
        return self._multiply_residues(lhs, rhs, code)

    def join(self, digits: Sequence[jax.Array], lhs: Split, rhs: Split) -> jax.Array:
        """The result of `c`, with NaN where a row is not finite or the guard refuses.

        `digits` are those of the real part, and then of the imaginary part if there is one.
        """
        c, config, real = self.c, self.config, jnp.finfo(self.c.dtype).dtype
        scales = lhs.rows.outward(config), rhs.rows.outward(config)
        parts = []
        for stack in digits:
            high, *low = self.words(stack, *scales)
            parts.append(sum((x.astype(real) for x in low), high.astype(real)))
        if config.precision:
            known = ((scales[side], x.rows.exponent, x.bounds) for side, x in enumerate((lhs, rhs)))
            left, right = map(self._spread, known, (0, 1))
            magnitude = self.magnitude(lhs.magnitudes, rhs.magnitudes)
            parts = guard.checked(parts, left, right, magnitude, config)
        result = lax.complex(*parts) if len(parts) == 2 else parts[0].astype(c.dtype)
        return result.reshape(c.out_shape)

    def arranged(self, values: jax.Array, side: int) -> jax.Array:
        """An operand in the axes of `inner`."""
        order, shape = self.c.order(side), self.inner.shape(side)
        values = values.transpose(order).reshape(shape)
        if order != tuple(sorted(order)) and self._stores(values):
            # Each pass would transpose it again. Flattened, it can lie in only one order.
            return materialize(values.reshape(-1)).reshape(shape)
        return values

    def measure(self, parts: Parts, side: int) -> rows.RowScaling:
        """The scaling of each row."""
        peak = rows.peak_term(parts).max(self.inner.contracted(side), keepdims=True)
        terms = rows.square_terms(parts, rows.peak_scale(peak, self.config), self.config)
        found = rows.measured(peak, self._sums(terms, side), self.config, len(parts), len(parts[0]))
        return found._replace(exponent=lax.optimization_barrier(found.exponent))

    def planes(self, words: Sequence[jax.Array], scale: PowerOfTwo, side: int) -> jax.Array:
        """`code.split` of one, two or four words, stacked as int8."""
        return self.stack(to_limbs(words, scale, limb_count(self.config.code.bits)))

    def stack(self, limbs: Sequence[jax.Array]) -> jax.Array:
        """The planes of integers that are given as limbs."""
        # Reading limbs back for each plane is quicker than working them out again.
        limbs = lax.optimization_barrier(limbs) if self._stores(limbs[0]) else limbs
        return self.config.code.stack(limbs)

    def band(self, values: jax.Array, start: jax.Array, width: int) -> list[jax.Array]:
        """The planes of a window of an arranged operand's bits, from each row's `start` up."""
        limbs = [exact.band_limbs(part, start, width) for part in real_parts(values)]
        if len(limbs) == 2:
            limbs.append([a + b for a, b in zip(*limbs, strict=True)])
        return list(map(self.stack, limbs))

    def accumulate(self, total: Sequence[jax.Array], digits: jax.Array) -> list[jax.Array]:
        """`exact.accumulated`, of one stack of digits."""
        assert isinstance(self.config.code, Moduli)
        return exact.accumulated(total, jnp.unstack(digits), self.config.code)

    def words(self, digits: jax.Array, lhs: PowerOfTwo, rhs: PowerOfTwo) -> tuple[jax.Array, ...]:
        """`code.join` of one stack of digits, given the scales of both sides' rows."""
        scale = self._spread(lhs, 0).times(self._spread(rhs, 1))
        return self.config.code.join(jnp.unstack(digits), scale, self.config.words(self.c.dtype))

    def magnitude(self, lhs: Any, rhs: Any) -> jax.Array:
        """The product of two sides' magnitudes, as float32."""
        if lhs.dtype != jnp.int8:
            return lax.dot_general(lhs, rhs, self.inner.dimension_numbers, lax.Precision.DEFAULT)
        return self.products.float_dot(self.inner, lhs, rhs, jnp.float32)

    def _stores(self, x: jax.Array) -> bool:
        return self.products.target.one_cpu and isinstance(x.size, int) and x.size >= _LARGE

    def _sums(self, terms: Sequence[jax.Array], side: int) -> list[jax.Array]:
        return [x.sum(self.inner.contracted(side), x.dtype, keepdims=True) for x in terms]

    def _spread(self, per_row: Any, side: int) -> Any:
        return jax.tree.map(lambda x: self.inner.spread(x, side), per_row)

    def _multiply_residues(self, lhs: jax.Array, rhs: jax.Array, code: Moduli) -> jax.Array:
        def digit(arguments: tuple[jax.Array, ...]) -> jax.Array:
            lhs_plane, rhs_plane, modulus, radix = arguments
            pieces, axes = self.products.pieces(self.inner, lhs_plane, rhs_plane)
            total = reduce_product(pieces, modulus, radix)
            if axes:
                total = reduce(total.sum(axes, dtype=jnp.int32), modulus)
            return total.astype(jnp.int8)

        constants = np.array([code.moduli, code.radices], np.int32)
        return lax.map(digit, (lhs, rhs, *constants))

    def _multiply_slices(self, lhs: jax.Array, rhs: jax.Array, code: Slices) -> jax.Array:
        def digit(tally: Tally, level: jax.Array) -> tuple[Tally, jax.Array]:
            def add(i: jax.Array, tally: Tally) -> Tally:
                lhs_plane = lax.dynamic_index_in_dim(lhs, i, keepdims=False)
                rhs_plane = lax.dynamic_index_in_dim(rhs, code.count - 1 + level - i, 0, False)
                return self.products.add_dot(self.inner, lhs_plane, rhs_plane, tally)

            # Levels from `count` up have no products: they only empty the tally.
            byte, tally = lax.fori_loop(level, np.int32(code.count), add, tally).pop()
            return tally, byte.astype(jnp.int8)

        zero = zeros_like_all((lhs, rhs), jnp.int32, self.inner.out_shape)
        return lax.scan(digit, Tally(zero, zero), lax.iota(jnp.int32, code.digits))[1]
