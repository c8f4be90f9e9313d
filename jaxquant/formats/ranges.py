"""Handles values outside a format's range, and NaN, so that none turns into a wrong number.

A narrow scale, such as float16, becomes NaN if it overflows and 0 if it underflows. Zero is right
for a block that is tiny beside the others, as the dead rows of real models are. So an array is
refused only if even its largest scale underflows: by an error, or under `jit` by NaN scales. A
product that rounds on the fly stores nothing, so it rescales such an array by `lift` instead.

    >>> from jaxquant.formats.format import Format
    >>> [bool(underflows(jnp.array([1e-9, x]), Format.parse("q4_0"))) for x in (1e-7, 1e-3)]
    [True, False]
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxquant.formats import blocks, scales
from jaxquant.formats.elements import Float
from jaxquant.formats.format import Format
from jaxquant.formats.grid import Grid
from jaxquant.formats.rounding import exponent_of, power_of_two, widen


def _peak(x: jax.Array) -> jax.Array:
    return widen(lax.stop_gradient(jnp.maximum(x.max(initial=0), -x.min(initial=0))))


def _least(dtype: DTypeLike) -> float:
    """The smallest usable scale: a normal one, or 16 subnormal units (3% rounding error)."""
    info = jnp.finfo(dtype)
    return min(float(info.tiny), 16 * float(info.smallest_subnormal))


def least_peak(format: Format, dtype: DTypeLike) -> float:
    """The least absmax at which an array's largest scale does not underflow; 0 if none can."""
    if format.scale and scales.is_narrow(format, dtype):
        own = scales.FLOAT_TYPES["f16" if format.superblocks else format.scale.dtype]
        return _least(own) * abs(scales.far_level(format))
    return _least(jnp.float16) if format.offset and format.offset.dtype == "f16" else 0


def underflows(x: jax.Array, format: Format) -> jax.Array:
    """Whether `x` is nonzero, but so small that even its largest scale or offset underflows."""
    return (_peak(x) > 0) & (_peak(x) < least_peak(format, x.dtype))


def lift(x: jax.Array, format: Format) -> jax.Array:
    """A power of two that brings `x` well into range if it `underflows`, and else 1."""
    peak = _peak(x)
    exponent = math.frexp(least_peak(format, x.dtype))[1] + 6 - exponent_of(peak)
    exponent = jnp.minimum(exponent, -jnp.finfo(peak.dtype).minexp)
    return power_of_two(jnp.where(underflows(x, format), exponent, 0), peak.dtype)


def with_nans(grid: Grid, x: jax.Array, format: Format, given: Grid) -> Grid:
    """Sets a block's static scale to NaN if the block has a NaN that no code can hold."""
    has_nan = isinstance(format.element, Float) and format.element.specials != "finite"
    if has_nan or given.scale is None or not jnp.issubdtype(grid.scale.dtype, jnp.floating):
        return grid
    bad = blocks.reduce(jnp.max, jnp.isnan(x), format.blocks["scale"])
    return dataclasses.replace(grid, scale=jnp.where(bad, jnp.nan, grid.scale))


def held(q: Any, x: jax.Array) -> Any:
    """Returns `q`, after checking that scales which were fitted to `x` are within their range.

    Raises:
        ValueError: If they are not. Under `jit` they become NaN instead.
    """
    format = getattr(q, "format", None)
    if format is None or not least_peak(format, q.dtype):
        return q
    name, small = "outer" if format.superblocks else "scale", underflows(x, format)
    if isinstance(q.codes, jax.core.Tracer):
        return dataclasses.replace(q, **{name: jnp.where(small, jnp.nan, getattr(q, name))})
    large = not all(jnp.isfinite(widen(a)).all() for a in q.grid.arrays().values())
    if small or (large and jnp.isfinite(_peak(x))):
        raise ValueError(
            f"Values of up to {float(_peak(x)):.3g} are too {'small' if small else 'large'} for "
            f"the narrow scales of {format}. Multiply them by a power of two first, or use a "
            "format with float32 scales, such as int8, int4/128 or nf4."
        )
    return q
