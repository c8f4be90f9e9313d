"""Where the bits of each of GGUF's types lie in a block, and which `Format` they make.

One description serves both directions. Arrays here have one row for each block.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant.formats import Codebook, Float, Format, Integer, Scale
from jaxquant.interchange import bits

Arrays = dict[str, np.ndarray]
# GGUF's NVFP4 has no outer scale. llama.cpp keeps one as a tensor of its own.
_NVFP4 = "e2m1/16:scale(e4m3)"


class _Plane(NamedTuple):
    """`width` bits of each value. A run of bytes holds `run` values in its lowest bits, the
    next `run` above those, and so on."""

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


@dataclasses.dataclass(frozen=True)
class _Whole:
    """Small integers, stored plus `excess`, in planes from their lowest bits up."""

    planes: tuple[_Plane, ...]
    excess: int = 0

    def read(self, blocks: np.ndarray) -> np.ndarray:
        values = self.planes[0].read(blocks)
        if len(self.planes) > 1:
            values |= self.planes[1].read(blocks) << self.planes[0].width
        return (values - np.uint8(self.excess)).view(np.int8) if self.excess else values

    def write(self, blocks: np.ndarray, values: np.ndarray) -> None:
        values = values.view(np.uint8) + np.uint8(self.excess)
        for plane in self.planes:
            plane.write(blocks, values)
            values = values >> plane.width


@dataclasses.dataclass(frozen=True)
class _Plain:
    """`count` values of a type, side by side."""

    start: int
    dtype: DTypeLike = np.float16
    count: int = 1

    def _bytes(self, blocks: np.ndarray) -> np.ndarray:
        return blocks[:, self.start : self.start + self.count * np.dtype(self.dtype).itemsize]

    def read(self, blocks: np.ndarray) -> np.ndarray:
        return self._bytes(blocks).copy().view(self.dtype)

    def write(self, blocks: np.ndarray, values: np.ndarray) -> None:
        self._bytes(blocks)[:] = np.ascontiguousarray(values).view(np.uint8)


@dataclasses.dataclass(frozen=True)
class _SixBits:
    """Q4_K's and Q5_K's eight scales (`half` 0) or offsets (1), which share twelve bytes.

    The first four fill the low six bits of four bytes. The others have their top two bits above
    those, and their low four in one half of each of the last four bytes.
    """

    half: int

    def read(self, blocks: np.ndarray) -> np.ndarray:
        own, shared = blocks[:, 4 + 4 * self.half :][:, :4], blocks[:, 12:16]
        return np.hstack([own & 63, ((shared >> 4 * self.half) & 15) | ((own >> 6) << 4)])

    def write(self, blocks: np.ndarray, values: np.ndarray) -> None:
        blocks[:, 4 + 4 * self.half :][:, :4] = values[:, :4] | ((values[:, 4:] >> 4) << 6)
        blocks[:, 12:16] |= (values[:, 4:] & 15) << 4 * self.half


def _whole(*planes: tuple[int, ...], excess: int = 0) -> _Whole:
    return _Whole(tuple(_Plane(*plane) for plane in planes), excess)


@dataclasses.dataclass(frozen=True)
class Type:
    """One of GGUF's quantized types: blocks of `length` entries in `size` bytes."""

    name: str
    format: Format
    length: int
    size: int
    fields: Mapping[str, _Whole | _Plain | _SixBits]

    def decode(self, blocks: np.ndarray) -> Arrays:
        """The packed codes and the parameters."""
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
    """TQ2_0's spare code means 2, and ours −2. A block that uses it changes both its signs."""
    spare = (arrays["codes"] == code).any(1, keepdims=True)
    for name, x in arrays.items():
        arrays[name] = np.where(spare, -x, x)


def _unsigned_e4m3(scale: np.ndarray) -> np.ndarray:
    """GGUF ignores the sign bit of NVFP4's scales, and reads E4M3's NaN as zero."""
    if (scale == 0xFF).any():
        raise ValueError("one of its scales is 0xFF, which is no E4M3 number. The file is damaged")
    return np.where(scale == 0x7F, 0, scale & 0x7F).view(jnp.float8_e4m3fn)


def _type(name: str, length: int, size: int, **fields: _Whole | _Plain | _SixBits) -> Type:
    format = _NVFP4 if name == "NVFP4" else name
    return Type(name, Format.parse(format), length, size, fields)


_MINIMA = {"scale": _Plain(0), "offset": _Plain(2)}
_TWO_LEVELS: Mapping[str, _Plain | _SixBits] = {
    "outer": _Plain(0),
    "outer_offset": _Plain(2),
    "scale": _SixBits(0),
    "offset": _SixBits(1),
}
_ALL = [
    _type("Q4_0", 32, 18, scale=_Plain(0), codes=_whole((2, 16, 4, 16), excess=8)),
    _type("Q4_1", 32, 20, **_MINIMA, codes=_whole((4, 16, 4, 16))),
    _type("Q5_0", 32, 22, scale=_Plain(0), codes=_whole((6, 16, 4, 16), (2, 4, 1), excess=16)),
    _type("Q5_1", 32, 24, **_MINIMA, codes=_whole((8, 16, 4, 16), (4, 4, 1))),
    _type("Q8_0", 32, 34, scale=_Plain(0), codes=_Plain(2, np.int8, 32)),
    _type(
        "Q2_K",
        256,
        84,
        scale=_Plain(0, np.uint8, 16),
        codes=_whole((16, 64, 2, 32)),
        outer=_Plain(80),
        outer_offset=_Plain(82),
    ),
    _type(
        "Q3_K",
        256,
        110,
        codes=_whole((32, 64, 2, 32), (0, 32, 1, 32), excess=4),
        scale=_whole((96, 8, 4, 8), (104, 4, 2, 4), excess=32),
        outer=_Plain(108),
    ),
    _type("Q4_K", 256, 144, **_TWO_LEVELS, codes=_whole((16, 128, 4, 32))),
    _type("Q5_K", 256, 176, **_TWO_LEVELS, codes=_whole((48, 128, 4, 32), (16, 32, 1, 32))),
    _type(
        "Q6_K",
        256,
        210,
        codes=_whole((0, 128, 4, 64), (128, 64, 2, 32), excess=32),
        scale=_Plain(192, np.int8, 16),
        outer=_Plain(208),
    ),
    _type("IQ4_NL", 32, 18, scale=_Plain(0), codes=_whole((2, 16, 4, 16))),
    _type(
        "IQ4_XS",
        256,
        136,
        outer=_Plain(0),
        scale=_whole((4, 4, 4), (2, 2, 2), excess=32),
        codes=_whole((8, 128, 4, 16)),
    ),
    _type("TQ2_0", 256, 66, codes=_whole((0, 64, 2, 32), excess=1), scale=_Plain(64)),
    _type("MXFP4", 32, 17, scale=_Plain(0, jnp.float8_e8m0fnu), codes=_whole((1, 16, 4, 16))),
    _type("NVFP4", 64, 36, scale=_Plain(0, jnp.float8_e4m3fn, 4), codes=_whole((4, 32, 4, 8))),
]
TYPES = {kind.name: kind for kind in _ALL}
PLAIN = {
    "BF16": np.dtype(jnp.bfloat16),
    **{f"F{width}": np.dtype(f"float{width}") for width in (16, 32, 64)},
    **{f"I{width}": np.dtype(f"int{width}") for width in (8, 16, 32, 64)},
}


def _storage(format: Format) -> Format:
    """A format without what matters only while it is fitted."""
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
