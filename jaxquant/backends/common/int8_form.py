"""Writes a quantized operand in the types that hardware multiplies: int8 or fp8, with scales.

Every format with a fast path has the *linear form* `step · (Σ weight · plane − zero) + bias`.
The planes are signed int8 or fp8: one, or two for 16-bit codes. The rest hold one value per block.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.formats import Float, Format, Grid, Vectors, blocks, codec, packing, scales, vectors
from jaxquant.formats.rounding import Step, split


@dataclasses.dataclass(frozen=True)
class Rounded:
    """The codes of a view or matrix of `shape`: unpacked, and packed too if they came so."""

    format: Format
    codes: jax.Array
    grid: Grid
    shape: tuple[int, ...]
    packed: jax.Array | None = None

    def as_bytes(self) -> jax.Array:
        """The packed codes."""
        return packing.pack(self.codes, self.format.bits) if self.packed is None else self.packed

    def per_block(self, values: jax.Array, name: str, length: int | None) -> jax.Array:
        """The parameter of this name, with one value for every `length` entries of a row."""
        block, finer = self.format.blocks.get(name, (None, None)), (1, length)
        values = blocks.refine(values, block, finer, self.shape)
        return jnp.broadcast_to(values, blocks.counts(self.shape, finer))

    def offsets(self, length: int | None) -> jax.Array:
        """The zero point or float offset of each block of `length`."""
        name = "scale" if self.format.shares_byte else "offset"
        return self.per_block(codec.offsets(self.format, self.grid, self.shape), name, length)


def _doubling(format: Format) -> int:
    """2 if levels are odd halves, which run as odd integers at half the step."""
    return 2 if format.integer and format.integer.shift % 1 else 1


def fits_int8(format: Format, times: int = 1) -> bool:
    """Whether an integer's levels, less any zero point and `times` larger, are all int8."""
    integer, offset = format.integer, format.offset
    if integer is None or (offset and offset.dtype == "s32"):
        return False
    low, high = integer.code_range
    low -= integer.narrow
    if offset and offset.is_zero_point:
        low, high = low - high, high - low
    times *= _doubling(format)
    return (low + integer.shift) * times >= -128 and (high + integer.shift) * times <= 127


def is_plain_int8(format: Format) -> bool:
    """Whether an integer's levels are one int8 plane, with no offset."""
    return not format.offset and fits_int8(format)


def _expands(format: Format) -> bool:
    """Whether codes times their whole multipliers are int8 under one scale per row (LPBQ)."""
    bits = format.scale.multiplier_bits if format.scale else 0
    return bool(bits and format.outer and not format.outer[-1] and fits_int8(format, 2**bits))


def _least(element: Float) -> float:
    return 2.0 ** (element.min_exponent - element.mantissa)


def runs_as_int8(format: Format) -> bool:
    """True of integers up to 16 bits, and of floats that are few multiples of their least step."""
    element = format.element
    if isinstance(element, Float):
        return element.specials == "finite" and element.range[1] / _least(element) <= 127
    return format.integer is not None and format.integer.bits <= 16


def fp8_type(format: Format) -> Any:
    """The fp8 type that holds every level exactly, or None."""
    element = format.element
    if not isinstance(element, Float):
        exact = format.integer and format.integer.bits <= 4 and not format.offset
        return jnp.float8_e4m3fn if exact else None
    if element in scales.FP8:
        return scales.FP8[element]
    exact = element.mantissa <= 3 and element.range[1] <= 448 and _least(element) >= 2**-9
    return jnp.float8_e4m3fn if exact and element.specials != "ieee" else None


def block_length(format: Format, k: int, carrier: str) -> int | None:
    """How many terms along K share all parameters of the linear form; None if all do."""
    names = ("offset",) if carrier == "int8" and _expands(format) else ("scale", "offset")
    sizes = [format.blocks[name][-1] for name in names if name in format.blocks]
    short = [size for size in sizes if size and not (isinstance(k, int) and size >= k)]
    return math.gcd(*short) if short else None


class Linear(NamedTuple):
    """The linear form. `step`, `zero` and `bias` have the shape (..., rows, blocks)."""

    planes: list[tuple[int, jax.Array]]
    step: Step
    zero: jax.Array | None = None
    bias: jax.Array | None = None
    # Whether `Σ weight · plane − zero` is known to lie within ±255.
    small: bool = True

    def moved(self, move: Callable[[jax.Array], jax.Array]) -> "Linear":
        """The same form in other axes. It must have one block to a row."""
        step, zero = jax.tree.map(move, (self.step, self.zero))
        return Linear([(w, move(plane)) for w, plane in self.planes], step, zero, None, self.small)


def _integer_planes(
    x: Rounded, codes: jax.Array, carrier: str
) -> tuple[list[tuple[int, jax.Array]], float | None, float]:
    """An integer format's planes, how far their sum exceeds its levels, and their unit.

    The excess is None if the zero point is in the planes already.
    """
    format, integer = x.format, x.format.integer
    assert integer is not None
    times, unit = _doubling(format), 2.0**-integer.point
    codes = codes.astype(jnp.int32)
    if carrier == "fp8":
        levels = codes.astype(jnp.float32) + integer.shift
        return [(1, levels.astype(jnp.float8_e4m3fn))], None, unit
    if carrier == "int8" and fits_int8(format):
        if format.offset and format.offset.is_zero_point:
            codes -= blocks.expand(x.grid.offset, format.blocks["offset"], x.shape)
        codes = codes * times + int(integer.shift * times)
        if _expands(format):
            codes *= blocks.expand(x.grid.scale, format.blocks["scale"], x.shape)
        return [(1, codes.astype(jnp.int8))], None, unit / times
    middle = 0 if integer.signed else 1 << (integer.bits - 1)
    codes -= middle
    planes, excess = [(times, codes)], -middle - integer.shift
    if integer.bits > 8:
        planes, excess = [(256 * times, codes >> 8), (times, (codes & 255) - 128)], excess - 128
    return [(w, plane.astype(jnp.int8)) for w, plane in planes], excess * times, unit / times


def linear(x: Rounded, carrier: str, length: int | None) -> Linear:
    """The linear form, with parameters for blocks of `length` along K.

    The carrier is "int8", "fp8", or "codes" for integers that are only made signed.
    """
    format, element = x.format, x.format.element
    per_block = functools.partial(x.per_block, length=length)
    excess, unit, codes = None, 1.0, x.codes
    if isinstance(element, Vectors):
        codes = vectors.look_up(codes, x.grid.codebook, element, x.shape[-1])
    if not isinstance(element, Float):
        planes, excess, unit = _integer_planes(x, codes, carrier)
    elif carrier == "int8":
        unit = _least(element)
        planes = [(1, (element.decode(codes, jnp.float32) * (1 / unit)).astype(jnp.int8))]
    elif element in scales.FP8:
        planes = [(1, lax.bitcast_convert_type(codes, scales.FP8[element]))]
    else:
        # Fused with the decoding, the unpacking would keep it from being vectorized.
        values = element.decode(lax.optimization_barrier(codes), jnp.float32)
        planes = [(1, values.astype(fp8_type(format)))]

    if carrier == "int8" and _expands(format):
        step = Step(*(per_block(part, "outer") for part in split(x.grid.outer)))
    else:
        step = Step(*(per_block(part, "scale") for part in codec.steps(format, x.grid, x.shape)))
    step = step if unit == 1 else Step(step.fine * unit, step.coarse)

    zero, bias, offset = None, None, format.offset
    if offset and not offset.is_zero_point:
        bias = x.offsets(length).astype(step.fine.dtype)
    wide = offset is not None and offset.dtype == "s32"
    if excess is not None and offset and offset.is_zero_point:
        zero = per_block(x.grid.offset, "offset").astype(jnp.int64 if wide else jnp.int32)
        zero = zero * _doubling(format) + int(excess)
    elif excess:
        zero = jnp.full(step.fine.shape, int(excess), jnp.int32)
    mapped = zero is not None and format.integer is not None and format.integer.shift != 0
    return Linear(planes, step, zero, bias, not (wide or mapped or len(planes) > 1))
