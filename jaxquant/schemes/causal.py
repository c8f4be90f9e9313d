"""Quantizes attention's values with a scale for each position, which keeps it causal.

In `softmax(scores) @ values`, K runs over positions. One scale for each column of the values would
let every position, masked or not, change the rounding of every other. So each position has scales
of its own, and since `Σ p·(s·c) = Σ (p·s)·c`, they are folded into the softmax weights before
those are rounded. A masked weight is zero, and so its position adds exactly nothing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.backends import Selector
from jaxquant.backends.base import Floats, Lines, Operand, Quantized
from jaxquant.backends.common.attention import gain_of
from jaxquant.contraction import Contraction
from jaxquant.formats import Format, Grid, QArray, blocks, codec, packing, ranges, stochastic
from jaxquant.formats.elements import Float, Vectors
from jaxquant.formats.layout import Layout
from jaxquant.formats.rounding import widen
from jaxquant.formats.rows import Rows, by_row
from jaxquant.formats.static import Static
from jaxquant.schemes import keys
from jaxquant.schemes.base import Scheme
from jaxquant.schemes.quantized import QuantizedScheme


def is_transposed(q: Any) -> bool:
    """Whether a `QArray` of shape (batch, rows, K) is stored as (batch, K, rows)."""
    return isinstance(q, QArray) and q.layout == Layout.identity(q.shape).transpose((0, 2, 1))


def _is_foldable(format: Format) -> bool:
    return not (isinstance(format.element, Vectors) or format.permuted)


def _couples_rows(format: Format | None) -> bool:
    return bool(format and format.scale and format.scale.block[:-1] != (1,))


@dataclasses.dataclass(frozen=True)
class FoldedScheme(QuantizedScheme):
    """Scales the values, on `side`, by position. Smoothing and rotation would mix positions.

    If it `cancels`, as in attention, a weight of 0 cancels a value that is not finite.
    """

    side: int = 1
    cancels: bool = True

    @classmethod
    def instead_of(cls, scheme: Scheme | None, side: int) -> "FoldedScheme | None":
        """The scheme for softmax weights against `side`, if it has scales for rows or blocks."""
        if not isinstance(scheme, QuantizedScheme):
            return None
        format = scheme.formats[side]
        if format and (_couples_rows(format) or not _is_foldable(format)):
            return None
        return cls(scheme.formats, draws=scheme.draws, side=side)

    @property
    def row_local(self) -> bool:
        """A position's scale spans the rows of its side, so `vmap` must not add to those."""
        return False

    def accepts(self, prepared: Any, side: int) -> bool:
        plain = super().accepts(prepared, side) and _is_foldable(prepared.format)
        return plain and side == self.side and is_transposed(prepared)

    def folds(self, values: Any, static: Static | None) -> bool:
        """Whether to fold the values' scales. Static ones couple no positions, so need not be."""
        grid, format = (static or Static()).grid(self.side), self.formats[self.side]
        fitted = format and format.scale and (grid is None or grid.scale is None)
        return bool(fitted) or isinstance(values, QArray)

    def mask(
        self, c: Contraction, lhs: Any, rhs: Any, static: Static, side: int, tangent: jax.Array
    ) -> jax.Array:
        folds = self.folds((lhs, rhs)[self.side], static)
        return tangent if folds else super().mask(c, lhs, rhs, static, side, tangent)

    def multiply(
        self, c: Contraction, lhs: Any, rhs: Any, backend: Selector, static: Static | None = None
    ) -> jax.Array:
        v, p = self.side, 1 - self.side
        values, weights = (lhs, rhs)[v], (lhs, rhs)[p]
        if not self.folds(values, static):
            multiply = functools.partial(super().multiply, c, backend=backend, static=static)
            if static:
                return multiply(lhs, rhs)
            return _cancelling(multiply, c, lhs, rhs, v, self.formats[v])
        batch, rows, inner = ([c.shape(p)[a] for a in axes] for axes in c.groups(p))
        width = c.matrix_shape(v)[1]
        format, codes, grid = self._rounded(c, values, (*batch, *inner, width), backend)
        own = self.formats[p]
        own = by_row(own) if own and own.outer and not _couples_rows(own) else own
        # Only rounding under a wide scale is blind to a power of two.
        blind = own is None or (own.scale and not ranges.least_peak(own, jnp.float32))
        gain = gain_of(format) if blind else 1
        factor, levels = _parts(format, codes, grid, gain, self.cancels)

        # Each block of columns has scales of its own, and so is an entry of one more batch axis.
        count, rank = factor.shape[-1], len(batch) + 1
        factor = jnp.moveaxis(factor, -1, len(batch)).reshape(
            *batch, count, *[1] * len(rows), *inner
        )
        x = widen(weights).transpose(c.order(p)).reshape(*batch, 1, *rows, *inner)
        x = jnp.where((x == 0) & self.cancels, 0, x * factor.astype(x.dtype))
        length = width if count == 1 else format.blocks["scale"][-1] or width
        levels = blocks.pad_last(levels, length) if count > 1 else levels
        levels = jnp.moveaxis(levels.reshape(*batch, *inner, count, length), -2, len(batch))
        summed = (tuple(range(x.ndim - len(inner), x.ndim)), tuple(range(rank, levels.ndim - 1)))
        folded = Contraction(x.shape, levels.shape, (summed, (tuple(range(rank)),) * 2), c.dtype)  # type: ignore[arg-type]
        folded = dataclasses.replace(folded, operand_dtype=jnp.promote_types(lhs.dtype, rhs.dtype))

        left = self._drawn(folded, 0, Floats(own, x), backend, self.key_for(p))
        stored = isinstance(values, QArray) and self.sources[v]
        right = _operand(folded, format, levels, gain, stored, count)
        result = backend.matmul(folded, left, right)
        result = jnp.moveaxis(result, len(batch), -2).reshape(*batch, *rows, count * length)
        result = jax.lax.slice_in_dim(result, 0, width, axis=-1)
        return (result if v else jnp.moveaxis(result, -1, len(batch))).reshape(c.out_shape)

    def _rounded(
        self, c: Contraction, values: Any, shape: tuple[int, ...], backend: Selector
    ) -> tuple[Format, jax.Array, Grid]:
        """The values' unpacked codes as (batch..., positions..., columns), and their grid."""
        if isinstance(values, QArray) and (rows := Rows.of(values)):
            arrays = {name: rows.full(name) for name in values.format.blocks}
            grid = Grid(**{n: x.reshape(*shape[:-1], x.shape[-1]) for n, x in arrays.items()})
            return by_row(values.format), values.unpacked().reshape(shape), grid
        batch, free, contracted = c.groups(self.side)
        x = widen(values).transpose(batch + contracted + free).reshape(shape)
        format = by_row(self.formats[self.side])  # type: ignore[arg-type]
        if (key := self.key_for(self.side)) is None:
            return format, *_by_position(x, format, backend)
        grid = codec.fit(x, format)
        return format, stochastic.encode(x, format, grid, keys.wrapped(key)), grid


def _cancelling(
    multiply: Callable[..., jax.Array],
    c: Contraction,
    lhs: jax.Array,
    rhs: jax.Array,
    side: int,
    format: Format | None,
) -> jax.Array:
    """`multiply(lhs, rhs)`, but a weight of zero cancels a value on `side` that is not finite."""
    result = multiply(lhs, rhs)

    def mended() -> jax.Array:
        clean, marks = [lhs, rhs], [lhs != 0, rhs != 0]
        wide = format and isinstance(format.element, Float) and format.element.wide
        marks[side] = ~jnp.isfinite(clean[side].astype(wide or clean[side].dtype))
        clean[side] = jnp.where(marks[side], 0, clean[side])
        left, right = (x.astype(jnp.float32) for x in marks)
        met = jax.lax.dot_general(left, right, c.dimension_numbers)
        return jnp.where(met > 0, result, multiply(*clean))

    return jax.lax.cond(jnp.isfinite(result).all(), lambda: result, mended)


def _by_position(x: jax.Array, format: Format, backend: Selector) -> tuple[jax.Array, Grid]:
    """`codec.fit_and_encode`, by the backend wherever the leading axes may be merged for it."""
    last = (x.ndim - 1,)
    c = Contraction(x.shape, x.shape[-1:], ((last, (0,)), ((), ())), x.dtype)
    if backend.target.partitioned or not c.is_concrete or format.bits != 8:
        return codec.fit_and_encode(x, format)
    q = backend.quantize(c, 0, Floats(format, x))
    codes, grid = jax.tree.map(lambda a: a.reshape(*x.shape[:-1], -1), (q.codes, q.params))
    return codes.view(format.element.dtype), grid


def _parts(
    format: Format, codes: jax.Array, grid: Grid, gain: float, cancels: bool
) -> tuple[jax.Array, jax.Array]:
    """A factor for each position and block, and what it multiplies: codes, or else floats.

    If it `cancels`, only the factors carry an infinity or a NaN, so a weight of zero can cancel it.
    """
    if format.offset or not format.scale:
        values = codec.decode(codes, format, grid)
        bad = ~jnp.isfinite(values).all(-1, keepdims=True) & cancels
        factor = jnp.where(bad, jnp.nan, 1).astype(values.dtype)
        return factor, jnp.where(bad, 0, values)
    step = codec.steps(format, grid, codes.shape)
    factor = step.fine * (step.coarse * gain)
    if isinstance(format.element, Float) and format.element.specials != "finite":
        bad = blocks.expand(~jnp.isfinite(factor), format.blocks["scale"], codes.shape)
        codes = jnp.where(bad, jnp.zeros_like(codes), codes)
    return factor, codes


def _operand(
    c: Contraction, format: Format, levels: jax.Array, gain: float, stored: Any, count: int
) -> Operand:
    """The values' codes or floats as a backend's operand, read in place if `stored` allows."""
    if jnp.issubdtype(levels.dtype, jnp.floating):
        return Floats(None, levels)
    batch, rows, k = c.matrix_shape(1)
    unit = Grid(jnp.full((batch, rows, 1), 1 / gain, jnp.float32))
    result = Quantized(Format(format.element), c.matrix(levels, 1), unit, packed=False)
    if format.bits not in (4, 8):
        return result
    size, source = rows * format.bits // 8, None
    if isinstance(stored, Lines) and (count == 1 or count * size == stored.codes.shape[-1]):
        skip = jnp.tile(jnp.arange(count) * size, batch // count)
        source = Lines(stored.codes, jnp.repeat(stored.first, count), stored.step, skip)
    columns = packing.pack(levels.reshape(batch, k, rows), format.bits)
    return dataclasses.replace(result, columns=columns, source=source)


def remarks(
    scheme: Scheme, operands: Sequence[Any], weights: Sequence[bool], static: Static | None
) -> list[str]:
    """What the listing says of folded scales, and of rows that change one another's rounding."""
    if not isinstance(scheme, QuantizedScheme):
        return []
    static = static or Static()
    if isinstance(scheme, FoldedScheme) and scheme.folds(operands[scheme.side], static):
        coupled = _couples_rows(scheme.formats[1 - scheme.side])
        return [_FOLDED, *[_SHARED.format("scale")] * coupled]
    found = []
    for side, format in enumerate(scheme.formats):
        if format and not weights[side] and operands[side] is None:
            given = (static.grid(side) or Grid()).arrays()
            shared = (
                name
                for name, block in format.blocks.items()
                if math.prod(n or 2 for n in block[:-1]) > 1
            )
            fitted = [n for n in shared if n not in given and n != "order" and "scale" not in given]
            found += [_SHARED.format(name.replace("outer", "outer scale")) for name in fitted[:1]]
    if scheme.smooth and static.balance is None and not all(weights) and not any(operands):
        found.append(_SHARED.format("balance"))
    return list(dict.fromkeys(found))


_FOLDED = "a scale for each position along K, folded into the other operand"
_SHARED = "rows are coupled by a dynamic {}, until jq.calibrate makes it static"
