"""The steps that blocked factorizations share.

What is left of a matrix shrinks at each step, but a compiled loop has fixed shapes. So matrices
are padded to whole tiles, and loops with traced bounds visit only the tiles that are left. Every
update is then a product of one shape, and the program does not grow with the matrix.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._util.types import Index

Dot = Callable[[jax.Array, jax.Array], jax.Array]

# A panel is factorized at one of this many heights, so that little of it is padding.
_HEIGHTS = 4


def adjoint(x: jax.Array) -> jax.Array:
    return x.T.conj()


def pad(x: jax.Array, *shape: int) -> jax.Array:
    return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])


def from_on(first: Index, axis: int, x: jax.Array, before: jax.Array | None = None) -> jax.Array:
    """`x` from index `first` of an axis on, and `before` or zeros up to there."""
    index = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    return jnp.where(index >= first, x, jnp.zeros_like(x) if before is None else before)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Panels of `size` columns, and tiles of twice that on each side, which `dot` multiplies."""

    size: int
    dot: Dot

    def tile(self, length: int) -> int:
        return min(length, 2 * self.size)

    def steps(self, length: int) -> int:
        return -(-length // self.size)

    def padded(self, x: jax.Array, identity: bool = False) -> jax.Array:
        """`x` in whole tiles, continued with zeros or with the identity."""
        whole = pad(x, *(n + -n % self.tile(n) for n in x.shape))
        if not identity:
            return whole
        return from_on(len(x), 0, jnp.eye(len(whole), dtype=x.dtype), whole)

    def columns(self, x: jax.Array, start: Index) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, start, self.size, 1)

    def rows(self, x: jax.Array, start: Index) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, start, self.size, 0)

    def solve(self, triangle: jax.Array, x: jax.Array, first: Index, **options: bool) -> jax.Array:
        """Solves natively for the columns of `x` from `first` on. The others become zero."""
        width = self.tile(x.shape[1])

        def step(j: jax.Array, x: jax.Array) -> jax.Array:
            part = lax.dynamic_slice_in_dim(x, j * width, width, 1)
            part = lax.linalg.triangular_solve(triangle, part, left_side=True, **options)
            return lax.dynamic_update_slice_in_dim(x, part, j * width, 1)

        return from_on(first, 1, lax.fori_loop(first // width, x.shape[1] // width, step, x))

    def factorize(
        self, native: Callable[[jax.Array], Sequence[jax.Array]], x: jax.Array, start: Index
    ) -> tuple[jax.Array, jax.Array]:
        """Applies a native LU or QR to the panel at `start`, from the diagonal down.

        Returns the panel's whole columns, and its pivots or its reflectors' scalars.
        """
        panel, height = self.columns(x, start), len(x)
        lifted = lax.dynamic_slice_in_dim(pad(panel, 2 * height, self.size), start, height)

        def top(rows: int, lifted: jax.Array) -> tuple[jax.Array, jax.Array]:
            factors, vector, *_ = native(lifted[:rows])
            return jnp.pad(factors, ((height, height - rows), (0, 0))), vector

        unit = -(-height // _HEIGHTS)
        tops = [functools.partial(top, min(unit * (i + 1), height)) for i in range(_HEIGHTS)]
        factors, vector = lax.switch((height - start - 1) // unit, tops, lifted)
        lowered = lax.dynamic_slice_in_dim(factors, height - start, height)
        return from_on(start, 0, lowered, panel), vector

    def subtract(
        self,
        x: jax.Array,
        lhs: jax.Array,
        rhs: jax.Array,
        corner: tuple[Index, Index],
        lower: bool = False,
    ) -> jax.Array:
        """`x - lhs @ rhs`, where the product is zero above and to the left of `corner`.

        With `lower`, tiles above the diagonal are left as they are.
        """
        height, width = map(self.tile, x.shape)

        def row(i: jax.Array, x: jax.Array) -> jax.Array:
            left = lax.dynamic_slice_in_dim(lhs, i * height, height)

            def tile(j: jax.Array, x: jax.Array) -> jax.Array:
                right = lax.dynamic_slice_in_dim(rhs, j * width, width, 1)
                place = i * height, j * width
                old = lax.dynamic_slice(x, place, (height, width))
                return lax.dynamic_update_slice(x, old - self.dot(left, right), place)

            end = i + 1 if lower else x.shape[1] // width
            return lax.fori_loop(corner[1] // width, end, tile, x)

        return lax.fori_loop(corner[0] // height, len(x) // height, row, x)

    def reflect(
        self,
        x: jax.Array,
        panel: jax.Array,
        taus: jax.Array,
        corner: tuple[Index, Index],
        inverse: bool,
    ) -> jax.Array:
        """Applies a panel's Householder reflectors, or their inverse, to `x` from `corner` on.

        Together they are `I - V T Vᴴ`, where `T = (I + diag(τ) S)⁻¹ diag(τ)` and `S` is the part
        of `Vᴴ V` above its diagonal. `x` has at least `size` columns.
        """
        (height, width), size = map(self.tile, x.shape), self.size
        depth = jnp.arange(len(x))[:, None] - jnp.arange(size)[None] - corner[0]
        v = jnp.where(depth > 0, panel, (depth == 0).astype(x.dtype))
        # `V` goes in front of `x`, so that one product in the program gives both `Vᴴ V` and `Vᴴ x`.
        both, first = jnp.concatenate([pad(v, len(v), width), x], 1), corner[1] // width

        def column(j: jax.Array, sums: jax.Array) -> jax.Array:
            start = jnp.where(j == first, 0, j) * width

            def add(i: jax.Array, total: jax.Array) -> jax.Array:
                left = adjoint(lax.dynamic_slice_in_dim(v, i * height, height))
                right = lax.dynamic_slice(both, (i * height, start), (height, width))
                return total + self.dot(left, right)

            zero = jnp.zeros_like(sums[:, :width])
            total = lax.fori_loop(corner[0] // height, len(x) // height, add, zero)
            return lax.dynamic_update_slice_in_dim(sums, total, start, 1)

        sums = lax.fori_loop(first, both.shape[1] // width, column, jnp.zeros_like(both[:size]))
        scales, triangle, w = taus[:, None], taus[:, None] * sums[:, :size], sums[:, width:]
        if inverse:
            y = self.solve(adjoint(triangle), w, corner[1], lower=True, unit_diagonal=True)
            y *= scales.conj()
        else:
            y = self.solve(triangle, scales * w, corner[1], lower=False, unit_diagonal=True)
        return self.subtract(x, v, y, corner)
