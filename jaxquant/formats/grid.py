"""`Grid`: the scales, zero points and codebook of a quantized array, and checks on given ones."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats import blocks, scales
from jaxquant.formats.elements import Vectors
from jaxquant.formats.format import Format, Scale, whole_range


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """The parameters of an array of shape (..., rows, K), with one entry for each block.

    They broadcast, so a scalar serves any format, and a scale per row has shape (rows, 1).

    Attributes:
        scale: The value of one unit of the element.
        offset: A zero point with ONNX's sign, or a float offset in real units.
        outer: The scale of the scales.
        codebook: For vectors, of shape (..., tile rows, tile columns, entries, dimension).
        outer_offset: What "nK" offsets are multiples of, with the opposite sign.
        order: For a permuted format, of shape (..., 1, K): which column each stored one is.
    """

    scale: Any = None
    offset: Any = None
    outer: Any = None
    codebook: Any = None
    outer_offset: Any = None
    order: Any = None

    def arrays(self) -> dict[str, Any]:
        """The parameters that are present, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}


def full_shape(name: str, format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that a parameter has for an array of `shape`."""
    result = blocks.counts(shape, format.blocks[name])
    if name == "codebook" and isinstance(format.element, Vectors):
        return (*result, 2**format.bits, format.element.dimension)
    return result


def _whole_range(name: str, format: Format) -> tuple[int, int, np.dtype] | None:
    """The bounds and type of a parameter that is an integer."""
    integer, offset = format.integer, format.offset
    if name == "order":
        return 0, 2**31 - 1, np.dtype("int32")
    if name == "scale" and format.shares_byte:
        return 0, 255, np.dtype("uint8")
    part = {"scale": format.scale, "offset": offset}.get(name)
    if part and (whole := whole_range(part.dtype)):
        return *whole, np.min_scalar_type(whole[0] if whole[0] < 0 else whole[1])
    if name == "offset" and offset and offset.dtype == "s32":
        return -(2**31), 2**31 - 1, np.dtype("int32")
    if integer and (name == "codebook" or (name == "offset" and offset and offset.is_zero_point)):
        low, high = integer.code_range
        return low - integer.narrow, high, integer.dtype
    return None


def _check_values(name: str, value: np.ndarray, format: Format) -> None:
    with np.errstate(invalid="ignore"):
        value = value.astype(np.float64)
    good, needed = np.isfinite(value), "finite"
    scale = format.scale if name == "scale" and format.scale else Scale()
    if name == "order":
        value = np.sort(np.atleast_1d(value))
        good, needed = value == np.arange(value.shape[-1]), "a permutation of the columns"
    elif bounds := _whole_range(name, format):
        good &= (value == np.rint(value)) & (bounds[0] <= value) & (value <= bounds[1])
        needed = f"whole numbers from {bounds[0]} to {bounds[1]}"
        if name == "offset" and bounds[2] != np.int32 and not format.superblocks:
            needed += " (the option :zp(s32) allows any, and :offset fractions)"
    elif format.superblocks:
        good, needed = np.abs(value) <= np.finfo(np.float16).max, "within the range of f16"
    elif name != "offset":
        value = np.abs(value) if scale.signed else value
        good &= value >= 0
        needed = needed if scale.signed else "finite and not negative"
        if scale.dtype == "e8m0":
            good &= (np.frexp(value)[0] == 0.5) & (value >= 2.0**-127) & (value <= 2.0**127)
            needed = "powers of two from 2**-127 to 2**127"
        elif scale.dtype != "f32":
            info = jnp.finfo(scales.FLOAT_TYPES[scale.dtype])
            least, most = float(info.smallest_subnormal), float(info.max)
            good &= (value == 0) | ((value > least / 2) & (value <= most))
            needed = f"within the range of {scale.dtype}, {least:g} to {most:g}"
    if not good.all():
        raise ValueError(
            f"The values given as {name} for {format} must be {needed}, but one is "
            f"{value[~good].flat[0]}."
        )


def _in_storage_type(name: str, value: jax.Array, format: Format) -> jax.Array:
    if bounds := _whole_range(name, format):
        return value.astype(bounds[2])
    if format.superblocks:
        return value.astype(jnp.float16)
    if name == "offset" and format.offset and format.offset.dtype != "f32":
        return value.astype(scales.FLOAT_TYPES[format.offset.dtype])
    scale = format.scale if name == "scale" and format.scale else Scale()
    if value.dtype == scales.FLOAT_TYPES[scale.dtype]:
        return value
    return scales.store(scales.read(value), scale)


def _out_of_range(value: jax.Array, stored: jax.Array, format: Format) -> jax.Array:
    low, high, _ = _whole_range("offset", format) or (0, 0, None)
    value, stored = (x.ravel().astype(jnp.float32) for x in (value, stored))
    return jnp.any((value != stored) | (value < float(low)) | (value > float(high)))


def checked(grid: Grid, format: Format, shape: tuple[int, ...]) -> Grid:
    """Validates given parameters, and returns them in their storage types and `shape`'s rank.

    A scale that comes without its offset or outer scale has an offset of 0 and an outer of 1.

    Raises:
        ValueError: If a parameter does not suit the format or the shape. A traced zero point
            that its type cannot hold makes the scales NaN instead.
    """
    given = grid.arrays()
    if "scale" in given:
        neutral = {"offset": np.float32(0), "outer": np.float32(1), "outer_offset": np.float32(1)}
        given = {name: neutral[name] for name in neutral if name in format.blocks} | given
    lost = None
    for name, value in given.items():
        if name not in format.blocks:
            lacking = name == "offset" and not format.offset
            remedy = " Add the option :zp or :offset to the format." * lacking
            raise ValueError(f"A value was given as {name}, but {format} has none.{remedy}")
        if not isinstance(value, jax.core.Tracer):
            _check_values(name, np.asarray(value), format)
        if not isinstance(value, jax.Array) and np.asarray(value).dtype == np.float64:
            # Python's and NumPy's doubles are meant as float32, with or without 64-bit types.
            bounds = _whole_range(name, format)
            value = np.asarray(value).astype(bounds[2] if bounds else np.float32)
        value, full = jnp.asarray(value), full_shape(name, format, shape)
        sizes = (1,) * (len(full) - value.ndim) + value.shape
        pairs = zip(sizes, full, strict=False)
        fits = len(sizes) == len(full) and all(n in (1, m) for n, m in pairs)
        if not fits or (name in ("codebook", "order") and sizes[-2:] != full[-2:]):
            raise ValueError(
                f"The {name} has shape {value.shape}, but an array of (..., rows, K) = {shape} in "
                f"{format} needs one that broadcasts to {full}. If it was calibrated, calibrate "
                "again with this model and format."
            )
        given[name] = _in_storage_type(name, value.reshape(sizes), format)
        if name == "offset" and isinstance(value, jax.core.Tracer) and _whole_range(name, format):
            lost = _out_of_range(value, given[name], format)
    if lost is not None and (name := next((n for n in ("outer", "scale") if n in given), "")):
        given[name] = jnp.where(lost, jnp.full_like(given[name], jnp.nan), given[name])
    return Grid(**given)
