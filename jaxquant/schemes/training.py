"""What training adds to a quantized scheme: stochastic rounding, and masks for clipped values."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.backends.xla import peaks
from jaxquant.backends.xla.tiles import stored
from jaxquant.contraction import Contraction
from jaxquant.formats import Format, Grid, QArray, Vectors, codec, scales, stochastic, transforms
from jaxquant.formats.floats import join
from jaxquant.formats.layout import Layout
from jaxquant.formats.qarray import assemble
from jaxquant.formats.rounding import step_of, to_codes, widen
from jaxquant.formats.static import Static
from jaxquant.schemes.quantized import QuantizedScheme


def fold(key: jax.Array | None, number: Any) -> jax.Array | None:
    """An independent key for each number. Keys travel as Threefry's plain integers."""
    if key is None:
        return None
    return jax.random.key_data(jax.random.fold_in(_wrapped(key), number))


def _wrapped(key: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(key, impl="threefry2x32")


def _by_peak(format: Format) -> bool:
    """Whether a format is intN or fp8 with one scale to a row, which a row's peak decides."""
    return scales.plain_limit(format) is not None and format.blocks["scale"] == (1, None)


def _peak(c: Contraction, x: jax.Array, side: int) -> jax.Array:
    def on(peak: Callable[..., jax.Array]) -> Callable[[jax.Array], jax.Array]:
        return lambda x: peak(x, c.contracted(side))

    # A residual is rounded before it is known whether the compiler will split it over devices.
    if jax.device_count() > 1:
        return on(peaks.peak)(widen(x))
    return lax.platform_dependent(widen(x), cpu=on(peaks.peak_on_cpu), default=on(peaks.peak))


def _assembled(codes: jax.Array, format: Format, grid: Grid, dtype: Any) -> QArray:
    return assemble(codes, format, grid, Layout.identity(codes.shape), dtype)


def _transposed(c: Contraction, codes: jax.Array, side: int) -> jax.Array:
    """The matrix of codes made in their operand's own axes: floats are far slower to transpose."""
    return c.matrix(lax.platform_dependent(codes, cpu=stored, default=lambda x: x), side)


def _drawn(
    c: Contraction, x: jax.Array, side: int, format: Format, given: Grid | None, key: Any
) -> QArray:
    if _by_peak(format) and not (given and given.arrays()):
        grid = codec.fit(c.matrix(_peak(c, x, side), side), format)
        own = Grid(c.from_matrix(grid.scale, side))
        codes = _transposed(
            c, stochastic.encode(x, format, own, _wrapped(key), c.order(side)), side
        )
    else:
        grid = codec.fit(c.matrix(x, side), format, given)
        codes = stochastic.encode(c.matrix(x, side), format, grid, _wrapped(key))
    return _assembled(codes, format, grid, x.dtype)


def round_both(
    scheme: Any, c: Contraction, lhs: Any, rhs: Any, static: Static | None, key: Any
) -> tuple[QuantizedScheme, Any, Any]:
    """Rounds the float operands stochastically. Returns the scheme for them, and them."""
    # Only a measurement of errors comes here with no key: the decorator insists on one.
    key = jnp.zeros(2, jnp.uint32) if key is None else key
    operands = scheme.transform(c, lhs, rhs, static)
    for side, (x, format) in enumerate(zip(operands, scheme.formats, strict=True)):
        if format is not None and not isinstance(x, QArray):
            given, own = static.grid(side) if static else None, fold(key, 3 + side)
            operands[side] = _drawn(c, x, side, format, given, own)
    return QuantizedScheme(scheme.formats), operands[0], operands[1]


def rounds_alone(scheme: Any, c: Contraction) -> bool:
    """Whether the rhs can be rounded, to a byte or less for each value, before the lhs is known."""
    if not isinstance(scheme, QuantizedScheme) or scheme.smooth:
        return False
    format, sized = scheme.formats[1], all(isinstance(n, int) and n for n in c.rhs_shape)
    return (
        sized
        and format is not None
        and format.bits <= 8
        and not isinstance(format.element, Vectors)
    )


def round_rhs(scheme: Any, c: Contraction, rhs: jax.Array, key: jax.Array | None) -> QArray:
    """Prepares the rhs of a scheme that `rounds_alone`: stochastically, if there is a key."""
    format = scheme.formats[1]
    if key is not None:
        x = c.from_matrix(transforms.rotate(widen(c.matrix(rhs, 1))), 1) if scheme.rotate else rhs
        rounded = _drawn(c, x, 1, format, None, key)
        return dataclasses.replace(rounded, dtype=rhs.dtype, rotated=scheme.rotate)
    if scheme.rotate or not _by_peak(format):
        return scheme.prepare(c.matrix(rhs, 1), 1)
    amax, limit = _peak(c, rhs, 1), format.element.range[1]
    codes = to_codes(widen(rhs), amax, limit, scales.FP8.get(format.element, jnp.int8))
    grid = Grid(join(step_of(c.matrix(amax, 1), limit)))
    codes = _transposed(c, lax.bitcast_convert_type(codes, format.element.dtype), 1)
    return _assembled(codes, format, grid, rhs.dtype)


def unless_clipped(
    scheme: Any, c: Contraction, lhs: Any, rhs: Any, static: Static, side: int, tangent: jax.Array
) -> jax.Array:
    """One side's tangent, with zeros where a static grid clips that side.

    A value is clipped if it lies over half a step beyond the last level, so that a range which
    was fitted to the data clips none of them.
    """
    format, given = scheme.formats[side], static.grid(side)
    if format is None or given is None or isinstance(format.element, Vectors):
        return tangent
    operands = jax.tree.map(jax.lax.stop_gradient, (lhs, rhs))
    x = widen(c.matrix(scheme.transform(c, *operands, static)[side], side))
    y, zero = codec.in_levels(x, format, codec.fit(x, format, given))
    low, high = format.element.range
    slack = 0.5 * 2.0**-format.integer.point if format.integer else high * 2.0**-10
    if zero is not None and format.integer:
        y = y + zero.astype(y.dtype) * 2.0**-format.integer.point
    inside = (low - slack <= y) & (y <= high + slack)
    if not scheme.rotate:
        return jnp.where(c.from_matrix(inside, side), tangent, 0)
    # Clipping happens among the smoothed and rotated values, so the mask applies there too.
    factor = jnp.ones((), x.dtype)
    if scheme.smooth and static.balance is not None:
        factor = transforms.factor_of(static.balance, side).astype(x.dtype)
    turned = jnp.where(inside, transforms.rotate(c.matrix(tangent, side) * factor), 0)
    return c.from_matrix(transforms.rotate(turned, inverse=True) / factor, side).astype(
        tangent.dtype
    )
