"""The three steps of quantization: fit a grid, round onto it, decode.

A *grid* is an array's scales, zero points and codebook. Arrays have shape (..., rows, K) and codes
are unpacked. Parameters broadcast, so one column can be rounded alone with its slice of a grid.

    >>> x, format = jnp.array([[-1.0, 0.4, 2.0]]), Format.parse("uint2")
    >>> grid = fit(x, format)
    >>> codes = encode(x, format, grid)
    >>> codes.tolist(), decode(codes, format, grid).tolist()
    ([[0, 1, 3]], [[-1.0, 0.0, 2.0]])
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxquant._util.types import PyTree, Shape
from jaxquant.formats import blocks, rounding, scales, superblocks, vectors
from jaxquant.formats.elements import Mapping, Vectors
from jaxquant.formats.format import Block, Format, Offset, Scale
from jaxquant.formats.grid import Grid, checked
from jaxquant.formats.rounding import Step, divide, invert, join, split, widen

# For E4M3 scales, "mse" tries the codes at these distances from the nearest. The last two map a
# block's peak to about 4, not 6, in E2M1. On Gaussian data, all other codes would gain under 2%.
_RIVALS = (-1, 1, 4, 5)
_LARGEST_E4M3 = 0x7E
# For other scales, "mse" clips to these fractions of the range: dense near 1, and down to 1/16.
_CLIPPINGS = 16.0 ** -(np.linspace(0, 1, 48) ** 1.75)


def _absmax(x: jax.Array, block: Block) -> jax.Array:
    """The largest magnitude of each block, or NaN."""
    bits = blocks.reduce(jnp.max, rounding.magnitude_bits(x), block)
    return lax.bitcast_convert_type(bits, x.dtype)


def _range(x: jax.Array, format: Format, block: Block) -> tuple[jax.Array, jax.Array]:
    """The range that each block's levels must cover. Not finite if the block is not."""
    bottom, top = format.element.range
    if bottom == -top and not format.offset:
        peak = _absmax(x, block)
        return -peak, peak
    # A float maximum may drop a NaN, but not an infinity.
    x = jnp.where(jnp.isnan(x), jnp.inf, x)
    return _widened(format, blocks.reduce(jnp.min, x, block), blocks.reduce(jnp.max, x, block))


def _widened(format: Format, low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The range, widened to include 0 unless the format has a float offset."""
    if format.offset and not format.offset.is_zero_point:
        return low, high
    return jnp.minimum(low, 0), jnp.maximum(high, 0)


def block_step(format: Format, scale: jax.Array, outer: jax.Array | None = None) -> Step:
    """A block's scale times its outer scale, as a `Step`, elementwise. `fine` holds the sign."""
    value = scales.read(scale & 15 if format.shares_byte else scale)
    if format.superblocks or (outer is None and scale.dtype == jnp.float16):
        # float16's range needs no second factor.
        fine = value if outer is None else value * widen(outer)
        return Step(fine, lax.full_like(fine, 1))
    if outer is None:
        return split(value, signed=bool(format.scale and format.scale.signed))
    outer = widen(outer)  # A tree that was cast to bfloat16 has had this cast too.
    above = split(outer)
    if format.divided:
        return Step(divide(value.astype(outer.dtype), above.fine), invert(above.coarse))
    return Step(value.astype(outer.dtype) * above.fine, above.coarse)


def block_offset(format: Format, grid: Grid) -> jax.Array:
    """The zero point or float offset, elementwise from stored parameters."""
    if not format.superblocks:
        return grid.offset
    multiple = grid.scale >> 4 if format.shares_byte else grid.offset
    return -(widen(multiple) * widen(grid.outer_offset))


def entry_value(
    format: Format, codes: jax.Array, step: Step, offset: jax.Array | None = None
) -> jax.Array:
    """Dequantizes scalar codes elementwise, given their `block_step` and `block_offset`."""
    dtype, element = step.fine.dtype, format.scalar
    zero = offset if format.offset and format.offset.is_zero_point else None
    if format.integer:
        levels = format.integer.decode(codes, dtype, zero)
    else:
        levels = element.decode(codes, dtype)
    x = (levels * step.fine) * step.coarse
    return x if offset is None or zero is not None else x + offset.astype(dtype)


def steps(format: Format, grid: Grid, shape: Shape) -> Step:
    """The product of both scales, for each block of an array of `shape`."""
    if format.scale is None:
        one = jnp.ones((1,) * len(shape), jnp.float32)
        return Step(one, one)
    outer = format.outer and blocks.refine(grid.outer, format.outer, format.scale.block, shape)
    step = block_step(format, grid.scale, outer)  # type: ignore[arg-type]
    return Step(*jnp.broadcast_arrays(*step))


def offsets(format: Format, grid: Grid, shape: Shape) -> jax.Array:
    """The zero point or float offset of each `offset_block` of an array of `shape`."""
    if format.superblocks:
        outer, block = format.blocks["outer"], format.blocks["scale"]
        above = blocks.refine(grid.outer_offset, outer, block, shape)
        grid = dataclasses.replace(grid, outer_offset=above)
    return block_offset(format, grid)


def _quotient(x: jax.Array, step: Step) -> jax.Array:
    fine = jnp.where(step.fine == 0, jnp.inf, step.fine).astype(x.dtype)
    return divide(x * invert(step.coarse).astype(x.dtype), fine)


def _offset(format: Format, low: jax.Array, step: Step) -> jax.Array:
    """The offset that puts the lowest level at `low`."""
    assert format.offset is not None
    bottom = format.element.range[0]
    if format.offset.is_zero_point and (integer := format.integer):
        unmapped = dataclasses.replace(integer, mapping=Mapping.STANDARD_SYMMETRIC)
        zero = unmapped.encode(bottom - _quotient(low, step))
        return zero.astype(jnp.int32) if format.offset.dtype == "s32" else zero
    offset = low - (bottom * step.fine * step.coarse).astype(low.dtype)
    dtype = format.offset.dtype
    return offset if dtype == "f32" else offset.astype(scales.FLOAT_TYPES[dtype])


def _outer(format: Format, low: jax.Array, high: jax.Array) -> jax.Array:
    assert format.scale is not None
    if format.superblocks:
        return superblocks.outer_for_range(format, low, high)
    outer = join(scales.ideal(format, low, high, scales.largest(format.scale)))
    return 1 / jnp.maximum(outer, 2.0**-126) if format.divided else outer


def grid_for_range(format: Format | str, low: ArrayLike, high: ArrayLike) -> Grid:
    """The grid whose levels cover `low` to `high`, such as a range seen in calibration.

    The bounds are scalars, or hold one value per block. A format with two levels of scale gets
    only its outer scale, and goes on fitting the inner ones to the data.

        >>> grid = grid_for_range("uint8", -1.0, 254.0)
        >>> float(grid.scale), int(grid.offset)
        (1.0, 1)
    """
    format = Format.parse(format)
    low, high = jnp.broadcast_arrays(jnp.asarray(low, jnp.float32), jnp.asarray(high, jnp.float32))
    low, high = _widened(format, low, high)
    if format.scale is None:
        return Grid()
    if format.outer:
        return Grid(outer=_outer(format, low, high))
    scale = scales.choose(format, low, high)
    return Grid(scale, format.offset and _offset(format, low, block_step(format, scale)))


def _centred(x: jax.Array, format: Format, offset: jax.Array) -> tuple[jax.Array, Format]:
    """Reduces fitting under a given `offset` to symmetric fitting: returns new data and format."""
    assert format.offset is not None
    offset = blocks.expand(offset, format.blocks["offset"], x.shape).astype(x.dtype)
    symmetric = dataclasses.replace(format, offset=None)
    if not format.offset.is_zero_point or format.integer is None:
        return x - offset, symmetric
    bottom, top = format.element.range
    zero = offset * 2.0**-format.integer.point
    room = jnp.where(x > 0, top - zero, zero - bottom)
    needed = jnp.abs(x) / jnp.where(room > 0, room, jnp.inf)
    return needed * (top if top > 0 else bottom), symmetric


def _fit_scales(x: jax.Array, format: Format, given: Grid) -> Grid:
    assert format.scale is not None
    block, offset, outer = format.scale.block, given.offset, given.outer
    if format.scale.rule == "absmean":  # The scale that just covers these values is the mean.
        x = jnp.broadcast_to(blocks.expand(_mean(x, block), block, x.shape), x.shape)
        x *= scales.far_level(format)
    if format.offset and format.offset.block and offset is None:
        alone = Format(format.element, Scale(format.offset.block), Offset(format.offset.dtype))
        offset = _fit_scales(x, alone, Grid()).offset
    if offset is not None:
        x, format = _centred(x, format, offset)
    if format.outer and outer is None:
        # One bad value spoils only its own block, if that block's scale can be NaN.
        whole = format.scale and format.scale.multiplier_bits
        sane = x if whole else jnp.where(jnp.isfinite(x), x, 0)
        outer = _outer(format, *_range(sane, format, format.outer))
    above = blocks.refine(outer, format.outer, block, x.shape) if format.outer else None
    low, high = _range(x, format, block)
    factor = 1 / above if format.divided and above is not None else above
    scale = scales.choose(format, low, high, factor)
    if format.offset:
        offset = _offset(format, low, block_step(format, scale, above))
    grid = Grid(scale, offset, outer, given.codebook)
    if format.scale is None or format.scale.rule != "mse":
        return grid
    return (_least_error if format.scale.dtype == "e4m3" else _best_clipping)(x, format, grid)


def _mean(x: jax.Array, block: Block) -> jax.Array:
    """The mean magnitude of each block. Scaling by a power of two keeps the sum in range."""
    power = split(_absmax(x, block)).coarse
    total = blocks.reduce(jnp.sum, jnp.abs(x) * blocks.expand(invert(power), block, x.shape), block)
    return total / blocks.reduce(jnp.sum, jnp.ones_like(x), block) * power


def _best_clipping(x: jax.Array, format: Format, grid: Grid) -> Grid:
    """`grid`, with each scale shrunk by the factor that leaves the least squared error.

    The data is rounded at each of `_CLIPPINGS`, and the factor is refitted by least squares.
    """
    scale, element = format.scale, format.scalar
    assert scale is not None
    y, _ = in_levels(x, format, grid)

    def total(values: jax.Array) -> jax.Array:
        return blocks.reduce(jnp.sum, values, scale.block)

    def attempt(clipping: jax.Array) -> tuple[jax.Array, jax.Array]:
        levels = element.decode(element.encode(jnp.clip(y / clipping, *element.range)), y.dtype)
        factor = total(y * levels) / total(levels * levels)
        return total(jnp.square(y - levels * blocks.expand(factor, scale.block, y.shape))), factor

    def better(best: PyTree, clipping: jax.Array) -> tuple[PyTree, None]:
        new = attempt(clipping)
        return jax.tree.map(functools.partial(jnp.where, new[0] < best[0]), new, best), None

    start = tuple(jnp.full_like(total(y), value) for value in (jnp.inf, 1))
    (_, factor), _ = lax.scan(better, start, jnp.asarray(_CLIPPINGS, y.dtype))
    value = jnp.maximum(scales.read(grid.scale) * factor, scale.minimum)
    stored = jnp.where(factor == 1, grid.scale, scales.store(value, scale))
    return dataclasses.replace(grid, scale=stored)


def _least_error(x: jax.Array, format: Format, grid: Grid) -> Grid:
    """`grid`, with the scale of each block replaced by one of its `_RIVALS` that does better."""
    scale, element = format.scale, format.scalar
    assert scale is not None
    unit = max(map(abs, element.range)) / 2048

    def cost(stored: jax.Array) -> jax.Array:
        y, _ = in_levels(x, format, dataclasses.replace(grid, scale=stored))
        error = y - element.decode(element.encode(jnp.clip(y, *element.range)), y.dtype)
        # Whole numbers add exactly, so that the choice does not depend on the order of the sum.
        total = blocks.reduce(jnp.sum, jnp.square(jnp.rint(error * (1 / unit))), scale.block)
        return total * jnp.square(scales.read(stored))

    best = nearest = lax.bitcast_convert_type(grid.scale, jnp.int8)
    least = cost(grid.scale)
    for distance in _RIVALS:
        code = jnp.clip(nearest.astype(jnp.int32) + distance, 1, _LARGEST_E4M3).astype(jnp.int8)
        stored = lax.bitcast_convert_type(code, grid.scale.dtype)
        own = jnp.where(scales.read(stored) < scale.minimum, jnp.inf, cost(stored))
        best, least = jnp.where(own < least, code, best), jnp.minimum(own, least)
    return dataclasses.replace(grid, scale=lax.bitcast_convert_type(best, grid.scale.dtype))


def permute(x: jax.Array, order: jax.Array) -> jax.Array:
    """Moves column `order[j]` of each matrix to position j. `order` broadcasts to (..., 1, K)."""
    if order.size == order.shape[-1]:
        return x.at[..., order.reshape(-1)].get(mode="clip")
    return jnp.take_along_axis(x, order, -1, mode="clip")


def fit(x: jax.Array, format: Format, given: Grid | None = None) -> Grid:
    """Fits to `x` the parameters that `given` lacks."""
    x, grid = widen(x), checked(given or Grid(), format, x.shape)
    if format.permuted:
        order = grid.order
        if order is None:
            order = lax.broadcasted_iota(jnp.int32, (*[1] * (x.ndim - 1), x.shape[-1]), x.ndim - 1)
        plain = dataclasses.replace(format, permuted=False)
        grid = fit(permute(x, order), plain, dataclasses.replace(grid, order=None))
        return dataclasses.replace(grid, order=order)
    if format.scale and grid.scale is None:
        grid = (superblocks.fit if format.superblocks else _fit_scales)(x, format, grid)
    if isinstance(format.element, Vectors) and grid.codebook is None:
        codebook = vectors.fit(_scalar_codes(x, format, grid), format.element)
        grid = dataclasses.replace(grid, codebook=codebook)
    return grid


def _per_entry(format: Format, grid: Grid, shape: Shape) -> tuple[Step, jax.Array | None]:
    """The step of each entry, and its zero point or float offset."""
    block = format.blocks["scale"]
    step = Step(*(blocks.expand(part, block, shape) for part in steps(format, grid, shape)))
    if format.offset_block is None:
        return step, None
    return step, blocks.expand(offsets(format, grid, shape), format.offset_block, shape)


def in_levels(x: jax.Array, format: Format, grid: Grid) -> tuple[jax.Array, jax.Array | None]:
    """`x` in the element's units, not yet rounded, and the zero point of each entry."""
    if not format.scale:
        return x, None
    x = permute(x, grid.order) if format.permuted else x
    step, offset = _per_entry(format, grid, x.shape)
    if offset is None or (format.offset and format.offset.is_zero_point):
        return _quotient(x, step), offset
    return _quotient(x - offset.astype(x.dtype), step), None


def _scalar_codes(x: jax.Array, format: Format, grid: Grid) -> jax.Array:
    x, zero = in_levels(x, format, grid)
    if format.integer:
        return format.integer.encode(x, zero)
    return format.scalar.encode(jnp.clip(x, *format.element.range) if format.scale else x)


def encode(x: jax.Array, format: Format, grid: Grid) -> jax.Array:
    """The nearest codes on a grid that `fit` returned: `x / scale` in float32, ties to even."""
    codes = _scalar_codes(widen(x), format, grid)
    if isinstance(format.element, Vectors):
        return vectors.assign(codes, grid.codebook, format.element)
    return codes


def decode(
    codes: jax.Array, format: Format, grid: Grid, k: int | None = None, lift: Any = None
) -> jax.Array:
    """The values of codes, as float32, or float64 if the scales are.

    `k` is the length of the last axis, needed only if vectors do not divide it. `lift` is a power
    of two for each row, which multiplies its scales and any float offsets first.
    """
    if isinstance(format.element, Vectors):
        k = codes.shape[-1] * format.element.dimension if k is None else k
        codes = vectors.look_up(codes, grid.codebook, format.element, k)
    if format.scale is None:
        return format.scalar.decode(codes, jnp.float32)
    step, offset = _per_entry(format, grid, codes.shape)
    if lift is not None:
        step = Step(step.fine, step.coarse * lift)
        offset = offset * lift if format.offset and not format.offset.is_zero_point else offset
    x = entry_value(format, codes, step, offset)
    return permute(x, jnp.argsort(grid.order)) if format.permuted else x


def fit_and_encode(
    x: jax.Array, format: Format, given: Grid | None = None
) -> tuple[jax.Array, Grid]:
    """`fit`, then `encode`. Plain intN and fp8 go through `to_codes`, to match the kernels."""
    x, limit = widen(x), scales.plain_limit(format)
    if limit is None or (given and given.arrays()):
        grid = fit(x, format, given)
        return encode(x, format, grid), grid
    block = format.blocks["scale"]
    peak = _absmax(x, block)
    dtype = scales.FP8.get(format.element, jnp.int8)  # type: ignore[arg-type]
    codes = rounding.to_codes(x, blocks.expand(peak, block, x.shape), limit, dtype)
    codes = lax.bitcast_convert_type(codes, format.element.dtype)
    return codes, Grid(join(rounding.step_of(peak, limit)))
