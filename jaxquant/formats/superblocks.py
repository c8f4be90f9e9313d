"""Fits formats whose scales and offsets are small multiples of a float16 value, as K-quants' are.

These formats have few bits, where a range that clips nothing wastes many levels. So each block
tries several ranges, refits its scale and offset to the resulting codes by least squares, and
keeps the best. Both are then rounded to multiples of a unit that a *superblock* of blocks shares.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats import blocks, scales
from jaxquant.formats.format import Format, whole_range
from jaxquant.formats.grid import Grid

# How far each trial stretches a block's values, in levels. The first clips nothing, and wins ties.
_STRETCHES = np.array([0, -1, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1])


def _over(x: jax.Array, y: jax.Array) -> jax.Array:
    return x / jnp.where(y == 0, jnp.inf, y)


def _spanning(format: Format, low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The scale and offset whose levels span a range. An offset is never positive."""
    bottom, top = format.element.range
    low = jnp.minimum(low, 0)
    if format.offset:
        scale = (high - low) / (top - bottom)
        return scale, jnp.minimum(low - bottom * scale, 0)
    high = jnp.maximum(high, 0)
    if scales.is_lopsided(format):
        scale = jnp.where(high > -low, high, low) / scales.far_level(format)
    else:
        ends = [end / level for end, level in ((low, bottom), (high, top)) if level]
        scale = jnp.stack(ends).max(0)
    return scale, jnp.zeros_like(scale)


def _searched(
    x: jax.Array, format: Format, scale: jax.Array, offset: jax.Array
) -> tuple[jax.Array, jax.Array]:
    element, block = format.scalar, format.blocks["scale"]
    bottom, top = element.range
    count = 2**element.bits / (1 if format.offset else 2)

    def mean(y: jax.Array) -> jax.Array:
        return blocks.reduce(jnp.sum, y, block) / blocks.reduce(jnp.sum, jnp.ones_like(y), block)

    def spread(y: jax.Array) -> jax.Array:
        return blocks.expand(y, block, x.shape)

    def attempt(best: tuple[jax.Array, ...], stretch: jax.Array) -> tuple[object, None]:
        y = _over(x - spread(offset), spread(scale)) * (1 + stretch / count)
        level = element.decode(element.encode(jnp.clip(y, bottom, top)), x.dtype)
        square, cross, new_offset = mean(level * level), mean(level * x), offset
        if format.offset:
            middle, centre = mean(level), mean(x)
            slope = _over(cross - middle * centre, square - middle * middle)
            new_offset = jnp.minimum(centre - slope * middle, 0)
            cross -= new_offset * middle
        new_scale = _over(cross, square)
        cost = mean(jnp.square(level * spread(new_scale) + spread(new_offset) - x))
        trial = (cost, new_scale, new_offset)
        return jax.tree.map(lambda new, old: jnp.where(cost < best[0], new, old), trial, best), None

    start = (jnp.full_like(scale, jnp.inf), scale, offset)
    return lax.scan(attempt, start, jnp.asarray(_STRETCHES, x.dtype))[0][1:]  # type: ignore[arg-type,return-value]


def _unit(largest: jax.Array, dtype: str) -> jax.Array:
    """The float16 unit that puts `largest` at the far end of the integer type `dtype`, or NaN."""
    ideal = largest / max(whole_range(dtype) or (), key=abs)
    limit = float(np.finfo(np.float16).max)
    ideal = jnp.where(jnp.abs(ideal) <= limit, ideal, jnp.nan)
    # Outer scales are often subnormal in float16, where rounding down would clip a great deal.
    bits = lax.bitcast_convert_type(ideal.astype(jnp.float16), jnp.uint16)
    short = jnp.abs(lax.bitcast_convert_type(bits, jnp.float16)) < jnp.abs(ideal) * (1 - 2.0**-10)
    return lax.bitcast_convert_type(bits + short.astype(jnp.uint16), jnp.float16)


def outer_for_range(format: Format, low: jax.Array, high: jax.Array) -> jax.Array:
    """The outer scale at which a block with the largest multiplier spans `low` to `high`."""
    assert format.scale is not None
    return _unit(_spanning(format, low, high)[0], format.scale.dtype)


def _multiples(
    values: jax.Array, unit: jax.Array | None, dtype: str, format: Format, shape: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """Each block's value as a whole multiple of its superblock's unit, and those units."""
    outer, block = format.blocks["outer"], format.blocks["scale"]
    if unit is None:
        ratio = blocks.ratio(outer, block, len(shape))
        low, high = (blocks.reduce(extreme, values, ratio) for extreme in (jnp.min, jnp.max))
        unit = _unit(jnp.where(high >= -low, high, low), dtype)
    units = blocks.refine(unit, outer, block, shape).astype(values.dtype)
    least, most = whole_range(dtype) or (0, 0)
    multiple = jnp.clip(jnp.nan_to_num(jnp.rint(_over(values, units))), least, most)
    return multiple.astype(jnp.int8 if least < 0 else jnp.uint8), unit


def fit(x: jax.Array, format: Format, given: Grid) -> Grid:
    """Fits what `given` lacks. Under a given outer scale, blocks span their whole ranges."""
    assert format.scale is not None
    if given.offset is not None:
        raise ValueError(f"The offsets of {format} can only be given together with its scales.")
    # A float maximum may drop a NaN, but not an infinity.
    x = jnp.where(jnp.isnan(x), jnp.inf, x).astype(jnp.float32)
    low, high = (blocks.reduce(extreme, x, format.scale.block) for extreme in (jnp.min, jnp.max))
    scale, offset = _spanning(format, low, high)
    if given.outer is None and x.size:
        scale, offset = _searched(x, format, scale, offset)
    scale = jnp.where(jnp.isfinite(low) & jnp.isfinite(high), scale, jnp.inf)
    scale, outer = _multiples(scale, given.outer, format.scale.dtype, format, x.shape)
    if not format.offset:
        return Grid(scale, outer=outer)
    offset, below = _multiples(-offset, given.outer_offset, format.offset.dtype, format, x.shape)
    if format.shares_byte:
        return Grid(scale | (offset << 4), outer=outer, outer_offset=below)
    return Grid(scale, offset, outer, outer_offset=below)
