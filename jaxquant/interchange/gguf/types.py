"""Where the bits of each of GGUF's types lie in a block, and which `Format` they make.

One description serves both directions. Arrays here have one row for each block.
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant._util.types import Shape
from jaxquant.formats import Codebook, Float, Format, Integer, Scale
from jaxquant.interchange import bits

Arrays = dict[str, np.ndarray]
# GGUF's NVFP4 has no outer scale. llama.cpp keeps one as a tensor of its own.
_NVFP4 = "e2m1/16:scale(e4m3)"


class _Plane(NamedTuple):
    """A bit plane in `size` bytes from `start`, with `width` bits of each value. Each `run` bytes
    hold `run` values in their lowest bits, the next `run` above those, and so on.
    """

    start: int
    size: int
    width: int
    run: int = 1

    def read(self, blocks: np.ndarray) -> np.ndarray:
        runs = blocks[:, self.start : self.start + self.size]
        runs = runs.reshape(len(blocks), self.size // self.run, 1, self.run)
        digits = (runs >> self._shifts()) & (2**self.width - 1)
        return digits.reshape(len(blocks), self.size * 8 // self.width)

    def write(self, blocks: np.ndarray, values: np.ndarray) -> None:
        digits = values.reshape(len(blocks), self.size // self.run, 8 // self.width, self.run)
        runs = np.bitwise_or.reduce((digits & (2**self.width - 1)) << self._shifts(), 2)
        blocks[:, self.start : self.start + self.size] = runs.reshape(len(blocks), self.size)

    def _shifts(self) -> np.ndarray:
        return np.arange(0, 8, self.width, dtype=np.uint8)[:, None]


class _Field:
    """An array of `dtype` in a block: its bytes plus `excess`, in bit planes, the lowest first."""

    def __init__(self, *planes: tuple[int, ...], excess: int = 0, dtype: DTypeLike = "u1") -> None:
        self.planes, self.excess = [_Plane(*plane) for plane in planes], np.uint8(excess)
        self.dtype = np.int8 if excess else dtype
        self.size = sum(plane.size for plane in self.planes)

    def read(self, blocks: np.ndarray) -> np.ndarray:
        values = self.planes[0].read(blocks)
        if len(self.planes) > 1:
            values |= self.planes[1].read(blocks) << self.planes[0].width
        return (values - self.excess if self.excess else values).view(self.dtype)

    def write(self, blocks: np.ndarray, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values).view(np.uint8) + self.excess
        for plane in self.planes:
            plane.write(blocks, values)
            values = values >> plane.width


def _plain(start: int, dtype: DTypeLike = np.float16, count: int = 1) -> _Field:
    """`count` values of a type, side by side."""
    size = count * np.dtype(dtype).itemsize
    return _Field((start, size, 8, size), dtype=dtype)


@dataclasses.dataclass(frozen=True)
class _SixBits:
    """Q4_K's and Q5_K's eight scales (`half` 0) or offsets (1), which share twelve bytes.

    The first four fill the low six bits of four bytes. The others have their top two bits above
    those, and their low four in one half of each of the last four bytes.
    """

    half: int
    size = 6

    def read(self, blocks: np.ndarray) -> np.ndarray:
        own, shared = blocks[:, 4 + 4 * self.half :][:, :4], blocks[:, 12:16]
        return np.hstack([own & 63, ((shared >> 4 * self.half) & 15) | ((own >> 6) << 4)])

    def write(self, blocks: np.ndarray, values: np.ndarray) -> None:
        blocks[:, 4 + 4 * self.half :][:, :4] = values[:, :4] | ((values[:, 4:] >> 4) << 6)
        blocks[:, 12:16] |= (values[:, 4:] & 15) << 4 * self.half


class Type:
    """One of GGUF's quantized types: blocks of `length` entries in `size` bytes."""

    def __init__(self, name: str, codes: _Field, **parameters: _Field | _SixBits) -> None:
        self.name, self.fields = name, {"codes": codes, **parameters}
        self.length = 8 * codes.size // sum(plane.width for plane in codes.planes)
        self.size = codes.size + sum(field.size for field in parameters.values())
        self.format = Format.parse(_NVFP4 if name == "NVFP4" else name)

    def decode(self, blocks: np.ndarray) -> Arrays:
        """Splits raw blocks into our packed codes and parameters, by their names in a `QArray`."""
        arrays = {name: field.read(blocks) for name, field in self.fields.items()}
        if self.name == "TQ2_0":
            _negate_where(arrays, 2)
        if self.name == "NVFP4":
            arrays["scale"] = _unsigned_e4m3(arrays["scale"].view(np.uint8))
        return arrays | {"codes": bits.pack(arrays["codes"], self.format.bits)}

    def encode(self, arrays: Arrays) -> np.ndarray:
        """The inverse of `decode`."""
        arrays = arrays | {"codes": bits.unpack(arrays["codes"], self.format.bits, self.length)}
        if self.name == "TQ2_0":
            arrays["codes"] = (arrays["codes"].view(np.int8) << 6) >> 6
            _negate_where(arrays, -2)
        blocks = np.zeros((len(arrays["codes"]), self.size), np.uint8)
        for name, field in self.fields.items():
            field.write(blocks, arrays[name])
        return blocks


def _negate_where(arrays: Arrays, code: int) -> None:
    """Negates the codes and scale of blocks with `code`: TQ2_0's spare code is 2, and ours −2."""
    spare = (arrays["codes"] == code).any(1, keepdims=True)
    for name, x in arrays.items():
        arrays[name] = np.where(spare, -x, x)


def _unsigned_e4m3(scale: np.ndarray) -> np.ndarray:
    """Reads NVFP4's scale bytes as GGUF does: the sign bit is ignored, and E4M3's NaN is zero."""
    if (scale == 0xFF).any():
        raise ValueError("one of its scales is 0xFF, which is no E4M3 number. The file is damaged")
    return np.where(scale == 0x7F, 0, scale & 0x7F).view(jnp.float8_e4m3fn)


_MINIMA = {"scale": _plain(0), "offset": _plain(2)}
_TWO_LEVELS: dict[str, _Field | _SixBits] = {"outer": _plain(0), "outer_offset": _plain(2)}
_TWO_LEVELS |= {"scale": _SixBits(0), "offset": _SixBits(1)}
_Q2_K = {"scale": _plain(0, np.uint8, 16), "outer": _plain(80), "outer_offset": _plain(82)}
_Q3_K = {"scale": _Field((96, 8, 4, 8), (104, 4, 2, 4), excess=32), "outer": _plain(108)}
_Q6_K = {"scale": _plain(192, np.int8, 16), "outer": _plain(208)}
_IQ4_XS = {"outer": _plain(0), "scale": _Field((4, 4, 4), (2, 2, 2), excess=32)}
# Each type's name, its codes, and its parameters.
_ALL = [
    Type("Q4_0", _Field((2, 16, 4, 16), excess=8), scale=_plain(0)),
    Type("Q4_1", _Field((4, 16, 4, 16)), **_MINIMA),
    Type("Q5_0", _Field((6, 16, 4, 16), (2, 4, 1), excess=16), scale=_plain(0)),
    Type("Q5_1", _Field((8, 16, 4, 16), (4, 4, 1)), **_MINIMA),
    Type("Q8_0", _plain(2, np.int8, 32), scale=_plain(0)),
    Type("Q2_K", _Field((16, 64, 2, 32)), **_Q2_K),
    Type("Q3_K", _Field((32, 64, 2, 32), (0, 32, 1, 32), excess=4), **_Q3_K),
    Type("Q4_K", _Field((16, 128, 4, 32)), **_TWO_LEVELS),
    Type("Q5_K", _Field((48, 128, 4, 32), (16, 32, 1, 32)), **_TWO_LEVELS),
    Type("Q6_K", _Field((0, 128, 4, 64), (128, 64, 2, 32), excess=32), **_Q6_K),
    Type("IQ4_NL", _Field((2, 16, 4, 16)), scale=_plain(0)),
    Type("IQ4_XS", _Field((8, 128, 4, 16)), **_IQ4_XS),
    Type("TQ2_0", _Field((0, 64, 2, 32), excess=1), scale=_plain(64)),
    Type("MXFP4", _Field((1, 16, 4, 16)), scale=_plain(0, jnp.float8_e8m0fnu)),
    Type("NVFP4", _Field((4, 32, 4, 8)), scale=_plain(0, jnp.float8_e4m3fn, 4)),
]
TYPES = {kind.name: kind for kind in _ALL}
PLAIN = {
    "BF16": np.dtype(jnp.bfloat16),
    **{f"F{width}": np.dtype(f"float{width}") for width in (16, 32, 64)},
    **{f"I{width}": np.dtype(f"int{width}") for width in (8, 16, 32, 64)},
}


def size_of(name: str, shape: Shape) -> int:
    """The bytes of a tensor whose type has this name."""
    if name in PLAIN:
        return math.prod(shape) * PLAIN[name].itemsize
    return math.prod(shape) // TYPES[name].length * TYPES[name].size


def _storage(format: Format) -> Format:
    """`format` without the settings that affect only fitting, and not the stored bits."""
    element, scale = format.element, format.scale
    if isinstance(element, Integer):
        element = dataclasses.replace(element, narrow=False)
    scale = scale and Scale(scale.block, scale.dtype)
    return dataclasses.replace(format, element=element, scale=scale)


def _nearest(format: Format, k: int) -> str:
    element, width = format.element, format.bits
    if element == Float(2, 1):
        fine = format.blocks.get("scale") == (1, 16) and k % 64 == 0
        name = _NVFP4 if fine else "mxfp4"
    elif isinstance(element, Codebook) and width <= 4:
        name = "iq4_nl"
    elif width in (2, 3, 6) and k % 256 == 0:
        name = f"q{width}_k"
    else:
        name = "q8_0" if width > 5 else f"q{max(width, 4)}_{int(format.offset is not None)}"
    return "f16, as a plain array" if k % 32 or width > 8 else name


def type_for(format: Format, k: int) -> Type:
    """The type that holds rows of `k` entries exactly, or `ValueError` with the nearest one."""
    kind = next((kind for kind in _ALL if _storage(kind.format) == _storage(format)), None)
    if kind and k % kind.length == 0:
        return kind
    fault = f"GGUF has no type for {format}"
    if kind:
        fault = f"{kind.name} needs rows of a multiple of {kind.length} entries, but it has {k}"
    raise ValueError(f"{fault}. The nearest format that GGUF can hold is {_nearest(format, k)}.")
