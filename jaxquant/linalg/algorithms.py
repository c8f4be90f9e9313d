"""Right-looking blocked algorithms for one matrix, with the results of JAX's primitives.

The trailing submatrix shrinks at each step, but a compiled loop has fixed shapes. So matrices are
padded to whole tiles, and loops with traced bounds visit only the tiles that are left. Every update
is then a product of one shape, and the program does not grow with the matrix.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._util.types import Index

Dot = Callable[[jax.Array, jax.Array], jax.Array]

# A panel is factorized at one of this many heights, so that little of it is padding.
_HEIGHTS = 4
_put = lax.dynamic_update_slice_in_dim


def adjoint(x: jax.Array) -> jax.Array:
    return x.T.conj()


def pad(x: jax.Array, *shape: int) -> jax.Array:
    return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])


def from_on(first: Index, axis: int, x: jax.Array, before: jax.Array | None = None) -> jax.Array:
    """`x`, with its entries before index `first` of `axis` replaced by `before` or by zeros."""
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
        """Pads `x` to whole tiles, with zeros or with the identity."""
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
            return _put(x, part, j * width, 1)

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
            return _put(sums, total, start, 1)

        sums = lax.fori_loop(first, both.shape[1] // width, column, jnp.zeros_like(both[:size]))
        scales, triangle, w = taus[:, None], taus[:, None] * sums[:, :size], sums[:, width:]
        if inverse:
            y = self.solve(adjoint(triangle), w, corner[1], lower=True, unit_diagonal=True)
            y *= scales.conj()
        else:
            y = self.solve(triangle, scales * w, corner[1], lower=False, unit_diagonal=True)
        return self.subtract(x, v, y, corner)


def _unless_singular(factors: jax.Array, pivots: jax.Array, sources: jax.Array) -> jax.Array:
    """`factors`, or NaN if a pivot is within rounding of 0, given the `sources` that cancelled."""
    noise = 4 * math.sqrt(len(pivots)) * float(jnp.finfo(factors.dtype).eps)
    return jnp.where((pivots > noise * sources).all(), factors, jnp.full_like(factors, jnp.nan))


def _lift(sizes: jax.Array) -> jax.Array:
    """Scale factors for columns of these `sizes`: a power of four near underflow, and else 1.

    XLA flushes subnormal terms, which in such a column are not negligible. Scaling a column
    changes no pivot and no rounding.
    """
    info = jnp.finfo(sizes.dtype)
    small = sizes < float(info.tiny) / float(info.eps) ** 2
    return jnp.where(small, 2.0 ** (info.maxexp // 2), jnp.ones_like(sizes))


def _lifted(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Scales each column of `x` by its `_lift`. Also returns the inverse factors."""
    lift = _lift(jnp.abs(x).max(0, keepdims=True))
    return x * lift.astype(x.dtype), (1 / lift).astype(x.dtype)


def _upper_times(x: jax.Array, factors: jax.Array) -> jax.Array:
    return jnp.where(jnp.tri(len(x), x.shape[1], -1, bool), x, x * factors)


def cholesky(blocks: Blocks, a: jax.Array) -> list[jax.Array]:
    def step(j: jax.Array, x: jax.Array) -> jax.Array:
        start, end = j * blocks.size, (j + 1) * blocks.size
        panel = blocks.columns(x, start)
        corner = lax.linalg.cholesky(blocks.rows(panel, start), symmetrize_input=False)
        right = blocks.solve(corner, adjoint(panel), end, lower=True)
        x = _put(x, _put(adjoint(right), corner, start, 0), start, 1)
        return blocks.subtract(x, adjoint(right), right, (end, end), lower=True)

    n, lift = len(a), jnp.sqrt(_lift(jnp.diagonal(a).real))[:, None].astype(a.dtype)
    a = a * lift * lift.T
    x = lax.fori_loop(0, blocks.steps(n), step, blocks.padded(a, identity=True))[:n, :n]
    return [_unless_singular(x, jnp.diagonal(x).real ** 2, jnp.diagonal(a).real) * (1 / lift)]


def lu(blocks: Blocks, a: jax.Array) -> list[jax.Array]:
    def step(j: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (x, pivots), start, end = state, j * blocks.size, (j + 1) * blocks.size
        panel, swaps = blocks.factorize(lax.linalg.lu, x, start)
        offset, rows = jnp.asarray(start, jnp.int32), jnp.arange(len(x), dtype=jnp.int32)
        order = jnp.roll(lax.linalg.lu_pivots_to_permutation(swaps, len(x)), start) + offset
        x = _put(x[from_on(start, 0, order, rows)], panel, start, 1)
        old, corner = blocks.rows(x, start), blocks.rows(panel, start)
        right = blocks.solve(corner, old, end, lower=True, unit_diagonal=True)
        x = _put(x, from_on(end, 1, right, old), start, 0)
        x = blocks.subtract(x, from_on(end, 0, panel), right, (end, end))
        return x, _put(pivots, swaps + offset, start, 0)

    a, undo = _lifted(a)
    (m, n), k, x = a.shape, min(a.shape), blocks.padded(a)
    pivots = lax.full_like(a, 0, jnp.int32, (min(x.shape),))
    x, pivots = lax.fori_loop(0, blocks.steps(k), step, (x, pivots))
    sizes = jnp.abs(x[:k, :k])
    x = _unless_singular(x[:m, :n], jnp.diagonal(sizes), (jnp.tril(sizes, -1) * sizes.T).sum(1))
    return [_upper_times(x, undo), pivots[:k], lax.linalg.lu_pivots_to_permutation(pivots[:k], m)]


def triangular_solve(
    blocks: Blocks,
    a: jax.Array,
    b: jax.Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> list[jax.Array]:
    # Every case is a lower triangle on the left, once transposed and reversed.
    a, b = a.conj() if conjugate_a else a, b if left_side else b.T
    a, lower = (a.T, not lower) if transpose_a == left_side else (a, lower)
    a, b = (a, b) if lower else (a[::-1, ::-1], b[::-1])
    triangle, (b, undo) = blocks.padded(a, identity=True), _lifted(b)

    def step(j: jax.Array, x: jax.Array) -> jax.Array:
        start, end = j * blocks.size, (j + 1) * blocks.size
        panel, options = blocks.columns(triangle, start), {"unit_diagonal": unit_diagonal}
        part = blocks.rows(x, start)
        part = blocks.solve(blocks.rows(panel, start), part, 0, lower=True, **options)
        return blocks.subtract(_put(x, part, start, 0), from_on(end, 0, panel), part, (end, 0))

    x = lax.fori_loop(0, blocks.steps(len(a)), step, blocks.padded(b))[: len(b), : b.shape[1]]
    x = (x if lower else x[::-1]) * undo
    return [x if left_side else x.T]


def _native_geqrf(panel: jax.Array) -> tuple[jax.Array, jax.Array]:
    transposed, taus = jnp.linalg.qr(panel, mode="raw")
    return transposed.T, taus


def geqrf(blocks: Blocks, a: jax.Array) -> list[jax.Array]:
    def step(j: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (x, taus), start = state, j * blocks.size
        panel, new = blocks.factorize(_native_geqrf, x, start)
        x = blocks.reflect(x, panel, new, (start, start + blocks.size), inverse=True)
        return _put(x, panel, start, 1), _put(taus, new, start, 0)

    a, undo = _lifted(a)
    (m, n), k, x = a.shape, min(a.shape), blocks.padded(a)
    x, taus = lax.fori_loop(0, blocks.steps(k), step, (x, jnp.zeros_like(jnp.diagonal(x))))
    return [_upper_times(x[:m, :n], undo), taus[:k]]


def _times_q(
    blocks: Blocks, a: jax.Array, taus: jax.Array, c: jax.Array, inverse: bool, identity: bool
) -> jax.Array:
    """`Q c` or `Qᴴ c`. If `c` is the `identity`, no panel reaches the columns before its own."""
    steps, vectors = blocks.steps(len(taus)), blocks.padded(a[:, : len(taus)])
    scalars = pad(taus, vectors.shape[1])

    def step(j: jax.Array, x: jax.Array) -> jax.Array:
        start = (j if inverse else steps - 1 - j) * blocks.size
        panel, own = blocks.columns(vectors, start), blocks.rows(scalars, start)
        return blocks.reflect(x, panel, own, (start, start * identity), inverse)

    x = blocks.padded(pad(c, len(c), max(c.shape[1], blocks.size)))
    return lax.fori_loop(0, steps, step, x)[: len(c), : c.shape[1]]


def householder_product(blocks: Blocks, a: jax.Array, taus: jax.Array) -> list[jax.Array]:
    identity = jnp.zeros_like(a) + jnp.eye(len(a), a.shape[1], dtype=a.dtype)
    return [_times_q(blocks, a, taus, identity, inverse=False, identity=True)]


def ormqr(
    blocks: Blocks, a: jax.Array, taus: jax.Array, c: jax.Array, *, left: bool, transpose: bool
) -> list[jax.Array]:
    c, undo = _lifted(c if left else adjoint(c))
    x = _times_q(blocks, a, taus, c, transpose == left, identity=False) * undo
    return [x if left else adjoint(x)]


def qr(blocks: Blocks, a: jax.Array, *, full_matrices: bool, **_: object) -> list[jax.Array]:
    (m, n), (x, taus) = a.shape, geqrf(blocks, a)
    k = m if full_matrices else min(m, n)
    return [*householder_product(blocks, pad(x[:, :k], m, k), taus), jnp.triu(x[:k])]
