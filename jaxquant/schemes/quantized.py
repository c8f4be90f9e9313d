"""Contractions of operands rounded to a `Format`, perhaps after smoothing and rotation."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.backends import Selector
from jaxquant.backends.base import Floats, Job, Quantized, Source
from jaxquant.contraction import Contraction
from jaxquant.formats import Format, Grid, QArray, Vectors, codec, packing, ranges, transforms
from jaxquant.formats.grid import checked
from jaxquant.formats.layout import Layout
from jaxquant.formats.qarray import assemble
from jaxquant.formats.rounding import invert, widen
from jaxquant.formats.static import Static
from jaxquant.schemes import keys
from jaxquant.schemes.base import Fields
from jaxquant.schemes.quantized_spec import QuantizedSpec

Operand = jax.Array | QArray


@dataclasses.dataclass(frozen=True)
class QuantizedScheme(QuantizedSpec):
    """A `Scheme` that rounds each side to its format.

    Attributes:
        formats: Of the lhs and the rhs. None leaves that side as it is.
        smooth: Whether to even out the columns of the two sides first. Its factors are a prepared
            weight's own, else the site's static ones, else fitted to both operands.
        rotate: Whether to rotate both sides first, or in blocks of what size.
        draws: Which sides are rounded stochastically, once there is a key.
        key: The data of a random key, if rounding is stochastic and about to be traced.
        sources: Where the lhs and the rhs can be read in place, once they are about to be traced.
    """

    formats: tuple[Format | None, Format | None]
    smooth: bool = False
    rotate: int = False
    draws: tuple[bool, bool] = (False, False)
    key: jax.Array | None = None
    sources: tuple[Source | None, ...] = (None, None)

    @classmethod
    def of(cls, p: Fields, weights: tuple[bool, bool]) -> "QuantizedScheme | None":
        weight, activation = p.formats
        lhs, rhs = (weight if is_weight else activation for is_weight in weights)
        draws = p.draws[not weights[0]], p.draws[not weights[1]]
        return None if lhs is None and rhs is None else cls((lhs, rhs), p.smooth, p.rotate, draws)

    def located(self, sources: Sequence[Source | None]) -> "QuantizedScheme":
        return dataclasses.replace(self, sources=tuple(sources))

    def keyed(self, key: jax.Array | None) -> "QuantizedScheme":
        if key is None:
            raise TypeError("Stochastic rounding needs a random key, but this product has none.")
        return dataclasses.replace(self, key=key)

    def key_for(self, side: int) -> jax.Array | None:
        """The data of the key with which one side is rounded; None if it is rounded to nearest."""
        return keys.fold(self.key, 3 + side) if self.draws[side] else None

    @property
    def row_local(self) -> bool:
        return not self.smooth and all(f is None or f.row_local for f in self.formats)

    def check(self, c: Contraction) -> None:
        for format in filter(None, self.formats):
            if any(len(block) > 2 for block in format.blocks.values()):
                raise ValueError(
                    f"The blocks of {format} have more than two axes, but a contraction sees each "
                    "operand as rows by K. Use blocks such as /32 or /128x128 here."
                )
            blocked = any(block[-1] for block in format.blocks.values())
            if not isinstance(c.k, int) and (self.rotate or format.bits % 8 or blocked):
                raise ValueError(
                    f"{format}{transforms.suffixes(False, self.rotate)} needs the "
                    f"contracted length, but it is symbolic ({c.k}). Fix that size, or use int8 "
                    "or fp8."
                )

    def prepare(self, matrix: jax.Array, side: int, static: Static | None = None) -> QArray:
        """With `smooth` but no static factors, the other side is taken to have even columns."""
        format, static = self.formats[side], static or Static()
        if format is None:
            raise ValueError(f"Side {side} is not rounded, so it cannot be prepared: {self}.")
        given = checked(static.grid(side) or Grid(), format, matrix.shape)
        balance = self._static_balance(static, matrix.shape)
        return _prepare(self, side, matrix, given, balance)

    def accepts(self, prepared: Any, side: int) -> bool:
        return (
            isinstance(prepared, QArray)
            and prepared.format == self.formats[side]
            and all(len(block) <= 2 for block in prepared.format.blocks.values())
            and (prepared.balance is not None, prepared.rotated) == (self.smooth, self.rotate)
        )

    def _static_balance(self, static: Static, shape: tuple[int, ...]) -> jax.Array | None:
        """The static smoothing factors, as (..., 1, K) for a matrix of `shape`."""
        if not self.smooth or static.balance is None:
            return None
        full, given = (*shape[:-2], 1, shape[-1]), jnp.shape(static.balance)
        sizes = (1,) * (len(full) - len(given)) + given
        if len(sizes) > len(full) or any(n not in (1, m) for n, m in zip(sizes, full, strict=True)):
            raise ValueError(
                f"The static balance has shape {given}, but this contraction needs one that "
                f"broadcasts to {full}. Calibrate again with this model and these shapes."
            )
        return jnp.broadcast_to(static.balance, full)

    def transform(
        self, c: Contraction, lhs: Operand, rhs: Operand, static: Static | None = None
    ) -> list[Operand]:
        """Both operands as they are rounded: smoothed and rotated, in their own axes."""
        operands: list[Any] = [lhs, rhs]
        if not (self.smooth or self.rotate):
            return operands
        factors: list[jax.Array | None] = [None, None]
        if self.smooth:
            balance = self._static_balance(static or Static(), c.matrix_shape(0))
            for side, x in enumerate(operands):
                if not isinstance(x, QArray):
                    continue
                # Only one smoothing can hold, and static grids were measured under the static one.
                if factors[0] is not None or (x.provisional and balance is not None):
                    operands[side] = c.from_matrix(x.dequantize(), side)
                else:
                    factors[side], factors[1 - side] = x.balance, transforms.reciprocal(x.balance)
            if factors[0] is None:
                if balance is None:
                    peaks = (transforms.column_peaks(x, c.free(s)) for s, x in enumerate(operands))
                    balance = transforms.balance_for(*map(c.matrix, peaks, (0, 1)))
                factors = [transforms.factor_of(balance, side) for side in (0, 1)]
        for side, (x, factor) in enumerate(zip(operands, factors, strict=True)):
            if not isinstance(x, QArray):
                if factor is not None:
                    batch = [c.shape(side)[a] for a in c.batch(side)]
                    factor = factor.reshape(*batch, *[1] * len(c.free(side)), c.k)
                view = transforms.transformed(c.view(x, side), factor, self.rotate)
                operands[side] = c.from_matrix(view, side)
        return operands

    def multiply(
        self, c: Contraction, lhs: Any, rhs: Any, backend: Selector, static: Static | None = None
    ) -> jax.Array:
        job, finish = self.staged(c, lhs, rhs, backend, static)
        return finish(backend.matmul(*job))

    def staged(
        self, c: Contraction, lhs: Any, rhs: Any, backend: Selector, static: Static | None = None
    ) -> tuple[Job, Callable[[jax.Array], jax.Array]]:
        """What `multiply` asks of the backend, and how it makes the result from that product."""
        c, *given = self._job(c, lhs, rhs, static)
        operands, lifts = zip(*map(_lifted, given), strict=True)
        powers = [power for power in lifts if power is not None]
        wide = dataclasses.replace(c, dtype=jnp.promote_types(c.dtype, jnp.float32))
        own = wide if powers else c
        drawn = (self._drawn(own, s, x, backend, self.key_for(s)) for s, x in enumerate(operands))

        def finish(product: jax.Array) -> jax.Array:
            for side, x in enumerate(operands):
                if isinstance(x, Floats) and _hides_nans(x) and side != backend.finds_nans:
                    bad = jnp.isnan(x.values).any(c.contracted(side), keepdims=True)
                    # On jax 0.10, a following softmax would lose a NaN that is a selected constant.
                    product -= 0 / (~c.spread(bad, side)).astype(product.dtype)
            for power in powers:  # One at a time, since their product may underflow.
                product = lax.optimization_barrier(product * invert(power).astype(product.dtype))
            return product.astype(c.dtype)

        return Job(own, *drawn), finish

    def shares_input(self, like: Any, side: int, weight: Any) -> bool:
        """Whether an input `like` this, on `side`, is rounded the same for all such weights."""
        if type(self) is not QuantizedScheme or self.smooth or any(self.draws):
            return False
        x, stored = Floats(self.formats[side], like), self.accepts(weight, 1 - side)
        return stored and not (weight.format.permuted or _hides_nans(x))

    def _job(self, c: Contraction, lhs: Operand, rhs: Operand, static: Static | None) -> Job:
        """The product and its operands, transformed, as a backend takes them."""
        c = dataclasses.replace(c, operand_dtype=jnp.promote_types(lhs.dtype, rhs.dtype))
        static = static or Static()
        # Of two smoothed QArrays, one is decoded to take the other's factors, and stays so.
        stored = isinstance(lhs, QArray) and isinstance(rhs, QArray) and static.balance is None
        formats = (None, None) if stored else self.formats
        operands: list[Quantized | Floats] = []
        for side, x in enumerate(self.transform(c, lhs, rhs, static)):
            x = x if isinstance(x, QArray) else static.saturated(x, side)
            source: Any = self.sources[side] if x is (lhs, rhs)[side] else None
            if isinstance(x, QArray):
                operands.append(Quantized(x.format, x.codes, x.grid, packed=True, source=source))
            else:
                operands.append(Floats(formats[side], x, static.grid(side) or Grid(), source))
        return Job(c, *_unpermuted(c, operands))

    def _drawn(self, c: Contraction, side: int, x: Any, backend: Selector, key: Any) -> Any:
        """An operand rounded stochastically, if there is a key and it is still to be rounded."""
        if key is None or isinstance(x, Quantized) or x.format is None:
            return x
        return backend.draw(c, side, x, keys.wrapped(key))

    def has_residual(self, c: Contraction) -> bool:
        format, sized = self.formats[1], all(isinstance(n, int) and n for n in c.rhs_shape)
        if format is None or format.bits > 8 or isinstance(format.element, Vectors):
            return False
        # Where the codes cannot be used, they are rounded again, and "absmean" would shrink them.
        shrinks = format.scale and format.scale.rule == "absmean"
        return sized and not (self.smooth or ranges.least_peak(format, jnp.float32) or shrinks)

    def residual(self, c: Contraction, rhs: jax.Array, backend: Selector) -> QArray:
        x = Floats(self.formats[1], rhs)
        if self.rotate:
            turned = transforms.transformed(c.matrix(rhs, 1), None, self.rotate)
            x = Floats(x.format, c.from_matrix(turned, 1))
        drawn = self._drawn(c, 1, x, backend, self.key if self.draws[1] else None)
        q = backend.quantize(c, 1, x) if drawn is x else drawn
        layout = Layout.identity(c.matrix_shape(1))
        result = assemble(q.codes, q.format, q.params, layout, rhs.dtype)
        codes = q.codes if q.packed else result.codes
        return ranges.held(dataclasses.replace(result, codes=codes, rotated=self.rotate), x.values)

    def mask(
        self, c: Contraction, lhs: Any, rhs: Any, static: Static, side: int, tangent: jax.Array
    ) -> jax.Array:
        """A value is masked if it lies over half a step beyond the last level.

        So a range that was fitted to the data masks none of them.
        """
        format, given = self.formats[side], static.grid(side)
        if format is None or given is None or isinstance(format.element, Vectors):
            return tangent
        lhs, rhs = jax.tree.map(lax.stop_gradient, (lhs, rhs))
        operands: Any = self.transform(c, lhs, rhs, static)
        x = widen(c.matrix(operands[side], side))
        y, zero = codec.in_levels(x, format, codec.fit(x, format, given))
        low, high = format.element.range
        slack = 0.5 * 2.0**-format.integer.point if format.integer else high * 2.0**-10
        if zero is not None and format.integer:
            y = y + zero.astype(y.dtype) * 2.0**-format.integer.point
        inside = (low - slack <= y) & (y <= high + slack)
        if static.ceilings is not None:
            inside &= x <= static.ceilings[side] + slack * given.scale
        if not self.rotate:
            return jnp.where(c.from_matrix(inside, side), tangent, 0)
        # Clipping happens among the smoothed and rotated values, so the mask applies there too.
        factor = jnp.ones((), x.dtype)
        if self.smooth and static.balance is not None:
            factor = transforms.factor_of(static.balance, side).astype(x.dtype)
        turned = transforms.rotate(c.matrix(tangent, side) * factor, self.rotate)
        back = transforms.rotate(jnp.where(inside, turned, 0), self.rotate, inverse=True)
        return c.from_matrix(back / factor, side).astype(tangent.dtype)


def _rounded_if_permuted(c: Contraction, side: int, x: Quantized | Floats) -> Quantized | Floats:
    if isinstance(x, Quantized) or x.format is None or not x.format.permuted:
        return x
    if x.given.order is None:
        return dataclasses.replace(x, format=dataclasses.replace(x.format, permuted=False))
    codes, grid = codec.fit_and_encode(c.matrix(x.values, side), x.format, x.given)
    return Quantized(x.format, codes, grid, packed=False)


def _as_floats(c: Contraction, side: int, x: Quantized | Floats) -> Floats:
    if isinstance(x, Floats):
        return x
    codes = packing.codes_of(x.codes, x.format.element, c.k) if x.packed else x.codes
    return Floats(None, c.from_matrix(codec.decode(codes, x.format, x.params, c.k), side))


def _unpermuted(c: Contraction, operands: list[Quantized | Floats]) -> list[Quantized | Floats]:
    """Operands with the same product and no column permutation (act-order), which no backend sees.

    A sum does not depend on the order of its terms. So a weight keeps its stored order, and the
    other operand's columns are gathered into it before they are rounded.
    """
    operands = [_rounded_if_permuted(c, side, x) for side, x in enumerate(operands)]
    for side in (1, 0):
        x = operands[side]
        if isinstance(x, Quantized) and x.format.permuted:
            other = _as_floats(c, 1 - side, operands[1 - side])
            gathered = codec.permute(c.matrix(other.values, 1 - side), x.params.order)
            values = c.from_matrix(gathered, 1 - side)
            operands[1 - side] = dataclasses.replace(other, values=values, source=None)
            format = dataclasses.replace(x.format, permuted=False)
            params = dataclasses.replace(x.params, order=None)
            operands[side] = Quantized(format, x.codes, params, x.packed)
    return operands


def _hides_nans(x: Floats) -> bool:
    """Whether rounding would lose a NaN, as it does when no scale is fitted to the data."""
    given = x.given.scale is not None or x.given.outer is not None
    return x.format is not None and (given or not x.format.scale)


def _lifted(x: Quantized | Floats) -> tuple[Quantized | Floats, jax.Array | None]:
    """Scales an operand by a power of two into its scale type's range. Returns that power too."""
    if not isinstance(x, Floats) or x.format is None or _hides_nans(x):
        return x, None
    if not ranges.least_peak(x.format, x.values.dtype):
        return x, None
    power = ranges.lift(x.values, x.format)
    return Floats(x.format, (x.values * power).astype(x.values.dtype), x.given), power


@functools.partial(jax.jit, static_argnums=(0, 1))
def _prepare(
    scheme: QuantizedScheme, side: int, matrix: jax.Array, given: Grid, balance: jax.Array | None
) -> QArray:
    format, provisional = scheme.formats[side], scheme.smooth and balance is None
    assert format is not None
    if provisional:
        own = transforms.column_peaks(matrix)
        even = jnp.broadcast_to(own.max(-1, keepdims=True, initial=0), own.shape)
        balance = transforms.balance_for(*((even, own) if side else (own, even)))
    factor = None if balance is None else transforms.factor_of(balance, side)
    x = transforms.transformed(lax.stop_gradient(matrix), factor, scheme.rotate)
    codes, grid = codec.fit_and_encode(x, format, given)
    grid = ranges.with_nans(grid, x, format, given)
    result = assemble(codes, format, grid, Layout.identity(matrix.shape), matrix.dtype)
    return dataclasses.replace(
        result, balance=factor, rotated=scheme.rotate, provisional=provisional
    )
