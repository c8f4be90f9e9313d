"""Contractions of operands rounded to a `Format`, perhaps after smoothing and rotation."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.backends.xla.decoding import unpack_on_cpu
from jaxquant.backends.xla.tiles import LONG_BLOCK
from jaxquant.contraction import Backend, Contraction
from jaxquant.formats import Format, Grid, QArray, Vectors, codec, scales, transforms
from jaxquant.formats.floats import join, split
from jaxquant.formats.grid import checked
from jaxquant.formats.layout import Layout
from jaxquant.formats.qarray import assemble
from jaxquant.formats.rounding import Step, step_of
from jaxquant.formats.static import Static
from jaxquant.schemes import quantized_routes as routes
from jaxquant.schemes import quantized_thin as thin
from jaxquant.schemes.quantized_operands import (
    Linear,
    Rounded,
    from_view,
    is_plain_int8,
    linear,
    to_view,
)

Operand = jax.Array | QArray


@dataclasses.dataclass(frozen=True)
class QuantizedScheme:
    """A `Scheme` that rounds each side to its format.

    Attributes:
        formats: Of the lhs and the rhs. None leaves that side as it is.
        smooth: Whether to even out the columns of the two sides first. The balance is a prepared
            weight's own, else the site's static one, else it is fitted to both operands.
        rotate: Whether to rotate both sides first.
    """

    formats: tuple[Format | None, Format | None]
    smooth: bool = False
    rotate: bool = False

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
            if not isinstance(c.k, int) and (self.rotate or format.bits % 8 or _blocked(format)):
                raise ValueError(
                    f"{format}{'+rotate' * self.rotate} needs the contracted length, but it is "
                    f"symbolic ({c.k}). Fix that size, or use int8 or fp8."
                )

    def note(self, c: Contraction) -> str | None:
        return routes.note_on(c, self.formats)

    def prepare(self, matrix: jax.Array, side: int, static: Static | None = None) -> QArray:
        """With `smooth` but no static balance, the other side is taken to have even columns."""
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
            and (prepared.balance is not None, prepared.rotated) == (self.smooth, self.rotate)
        )

    def _static_balance(self, static: Static, shape: tuple[int, ...]) -> jax.Array | None:
        """The given balance, as (..., 1, K) for a matrix of `shape`."""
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
        operands = [lhs, rhs]
        if not (self.smooth or self.rotate):
            return operands
        factors: list[jax.Array | None] = [None, None]
        if self.smooth:
            balance = self._static_balance(static or Static(), c.matrix_shape(0))
            for side, x in enumerate(operands):
                if not isinstance(x, QArray):
                    continue
                # Only one balance can hold, and static grids were measured under the static one.
                if factors[0] is not None or (x.provisional and balance is not None):
                    operands[side] = c.from_matrix(x.dequantize(), side)
                else:
                    factors[side], factors[1 - side] = x.balance, transforms.reciprocal(x.balance)
            if factors[0] is None:
                if balance is None:
                    balance = transforms.balance_for(*_peaks(c, operands))
                factors = [transforms.factor_of(balance, side) for side in (0, 1)]
        for side, (x, factor) in enumerate(zip(operands, factors, strict=True)):
            if not isinstance(x, QArray):
                if factor is not None:
                    batch = [c.shape(side)[a] for a in c.batch(side)]
                    factor = factor.reshape(*batch, *[1] * len(c.free(side)), c.k)
                view = transforms.transformed(to_view(c, x, side), factor, self.rotate)
                operands[side] = from_view(c, view, side)
        return operands

    def multiply(
        self, c: Contraction, lhs: Any, rhs: Any, backend: Backend, static: Static | None = None
    ) -> jax.Array:
        product = functools.partial(self._multiply, c, backend)
        # A product by rows stays inline, so that its rescaling fuses with what follows.
        if routes.choose_route(c, self.formats).kind != "rows":
            return backend.compiled_once(product)(lhs, rhs, static)
        return product(lhs, rhs, static)

    def _multiply(
        self, c: Contraction, backend: Backend, lhs: Any, rhs: Any, static: Static | None
    ) -> jax.Array:
        static, dtype = static or Static(), jnp.promote_types(lhs.dtype, rhs.dtype)
        operands = self.transform(c, lhs, rhs, static)
        for side, x in enumerate(operands):
            # A backend chooses its product by how each side lies in memory.
            c = c.grouped(side) if isinstance(x, QArray) else c
        sides = [
            _Side(c, side, x, self.formats[side], static.grid(side) or Grid(), _plain_cpu(backend))
            for side, x in enumerate(operands)
        ]
        route = routes.choose_route(c, self.formats)
        if route.kind == "rows":
            product = _by_rows(c, sides, route.carrier, backend)
        elif route.kind == "blocks":
            product = _by_blocks(c, [side.rounded() for side in sides], route, backend)
        elif route.kind == "packed":
            weight, other = sides[route.weight], sides[1 - route.weight]
            product = routes.by_nibbles(c, weight.rounded(), other.view(backend), route, backend)
        else:
            product = self._dequantized(c, sides, dtype, backend)
        for operand in sides:
            product = operand.with_nans(product)
        return product

    def _dequantized(
        self, c: Contraction, sides: Sequence["_Side"], dtype: Any, backend: Backend
    ) -> jax.Array:
        exact = any(format is not None and format.bits > 8 for format in self.formats)
        # Accelerators multiply bfloat16 fastest, and a model in that type expects its rounding.
        if dtype != jnp.bfloat16 or exact or backend.target.platform == "cpu":
            dtype = jnp.dtype(jnp.float64 if jnp.float64 in (dtype, c.dtype) else jnp.float32)
        if _plain_cpu(backend):
            for weight, other in (sides, sides[::-1]):
                if thin.applies(c, weight.format, weight.side):
                    vectors = other.values().astype(dtype)
                    return thin.product(c, weight.rounded(), weight.side, vectors)
        lhs, rhs = (side.values().astype(dtype) for side in sides)
        return routes.in_floats(c, lhs, rhs, exact)


def _plain_cpu(backend: Backend) -> bool:
    """Whether this is one CPU, which is not interpreting another device's kernels."""
    target = backend.target
    return target.platform == "cpu" and not target.partitioned and backend.obstacle is not None


def _by_rows(c: Contraction, sides: Sequence["_Side"], carrier: str, backend: Backend) -> jax.Array:
    lhs, rhs = (side.by_rows(carrier, backend) for side in sides)
    formats = [side.format for side in sides if side.format]
    for weight in sides:
        if (
            weight.on_cpu
            and isinstance(weight.x, QArray)
            and thin.sums_packed(c, formats, weight.side)
        ):
            return thin.packed_product(c, (lhs, rhs), weight.rounded(), weight.side)
    return routes.by_rows(c, lhs, rhs, backend)


def _by_blocks(
    c: Contraction, operands: Sequence[Rounded], route: routes.Route, backend: Backend
) -> jax.Array:
    if _plain_cpu(backend) and (route.length or c.k) < LONG_BLOCK:
        for side in (0, 1):
            if thin.takes_blocks(c, [x.format for x in operands], side):
                return thin.block_product(c, operands, side)
    return routes.by_blocks(c, operands, route, backend)


def _blocked(format: Format) -> bool:
    return any(block[-1] for block in format.blocks.values())


def _peaks(c: Contraction, operands: Sequence[Any]) -> list[jax.Array]:
    """Each side's largest magnitudes along K, as (batch, 1, K)."""
    peaks = (transforms.column_peaks(x, c.free(side)) for side, x in enumerate(operands))
    return [c.matrix(x, side) for side, x in enumerate(peaks)]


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
    result = assemble(codes, format, grid, Layout.identity(matrix.shape), matrix.dtype)
    return dataclasses.replace(
        result, balance=factor, rotated=scheme.rotate, provisional=provisional
    )


@dataclasses.dataclass(frozen=True)
class _Side:
    """One operand, after any transforms, in each form that a route may ask for."""

    c: Contraction
    side: int
    x: Operand
    format: Format | None
    given: Grid
    on_cpu: bool

    def rounded(self) -> Rounded:
        c, x, format, given = self.c, self.x, self.format, self.given
        assert format is not None
        if isinstance(x, QArray):
            if self.on_cpu and not isinstance(format.element, Vectors):
                signed = jnp.issubdtype(format.element.dtype, jnp.signedinteger)
                codes = unpack_on_cpu(x.codes, format.bits, c.k, signed)
            else:
                codes = x.unpacked()
            return Rounded(format, codes, x.grid, x.layout.stored, x.codes)
        arrays = given.arrays()
        if format.row_local and all(jnp.size(value) == 1 for value in arrays.values()):
            x, given = to_view(c, x, self.side), Grid(**{n: _scalar(v) for n, v in arrays.items()})
        else:
            x = c.matrix(x, self.side)
        return Rounded(format, *codec.fit_and_encode(x, format, given), x.shape)

    def by_rows(self, carrier: str, backend: Backend) -> Linear:
        """The linear form of a format with one block to a row, in the operand's own axes."""
        format = self.format
        assert format is not None
        limit, dtype = scales.plain_limit(format), scales.FP8.get(format.element, jnp.int8)  # type: ignore[arg-type]
        plain = limit and format.row_local and (dtype == jnp.int8) == (carrier == "int8")
        if not limit or not plain or isinstance(self.x, QArray) or self.given.arrays():
            return routes.in_own_axes(self.c, linear(self.rounded(), carrier, None), self.side)

        def rounded(x: jax.Array) -> tuple[jax.Array, Step]:
            codes, peak = backend.quantize_rows(self.c, x, self.side, limit, dtype)
            # The step passes through its stored form, as that of a prepared weight has.
            return codes, split(join(step_of(peak, limit)))

        codes, step = backend.compiled_once(rounded)(self.x)
        return Linear([(1, codes)], step)

    def view(self, backend: Backend) -> Linear | jax.Array:
        """What meets packed weights: the int8 linear form, or the floats, as a view."""
        c, side, format = self.c, self.side, self.format
        # For a few rows, folding a zero point in would cost a second pass over the weights.
        if format is None or (not is_plain_int8(format) and routes.has_few_rows(c, side)):
            return to_view(c, self.values(), side)
        if format.offset or isinstance(self.x, QArray):
            return linear(self.rounded(), "int8", None)
        form = self.by_rows("int8", backend)
        return Linear(
            [(weight, c.matrix(plane, side)) for weight, plane in form.planes],
            Step(*(c.matrix(part, side) for part in form.step)),
            None if form.zero is None else c.matrix(form.zero, side),
        )

    def values(self) -> jax.Array:
        """The rounded values, in the operand's own axes."""
        if self.format is None:
            assert not isinstance(self.x, QArray)
            return self.x
        x = self.rounded()
        return from_view(self.c, codec.decode(x.codes, x.format, x.grid, self.c.k), self.side)

    def with_nans(self, product: jax.Array) -> jax.Array:
        """Puts back the NaNs that a fitted scale would have carried."""
        if self.format is None or isinstance(self.x, QArray):
            return product
        if self.format.scale and self.given.scale is None and self.given.outer is None:
            return product
        bad = jnp.isnan(self.x).any(self.c.contracted(self.side), keepdims=True)
        return jnp.where(self.c.spread(bad, self.side), jnp.nan, product)


def _scalar(value: Any) -> Any:
    return value.reshape(()) if hasattr(value, "reshape") else value
