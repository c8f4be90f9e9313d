"""Reads and writes a GGUF file's header: its typed metadata, and its list of tensors.

llama.cpp insists on each key's type, so a value carries it. An `int` is a uint32, a `float` a
float32, and a list of `int`s an array of int32, which is what most keys take. A value of any other
type is a NumPy scalar, or a list of them. An empty list is one of strings, so an empty array of
numbers is a NumPy array.
"""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxquant._util.extras import optional
from jaxquant._util.files import OpenFile
from jaxquant._util.types import Shape
from jaxquant._util.warnings import brief
from jaxquant.interchange.gguf.types import size_of

ALIGNMENT, USUAL_ALIGNMENT = "general.alignment", 32
TRUNCATED = "the file is truncated or damaged. Copy or download it again"
# The types of metadata, in the order of their codes.
_KINDS = (
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "bool"),
    *("string", "array", "uint64", "int64", "float64"),
)


class Header:
    """The parsed header of an open GGUF file.

    Attributes:
        tensors: Each one's name, shape, code of its type, and offset among the tensors' data.
        end: Where the header ends, before any padding.
    """

    def __init__(self, file: OpenFile) -> None:
        self.file, self.end = file, 0
        if not b"GGUF".startswith(self._take(min(4, file.size))):
            raise ValueError("it is not a GGUF file. For safetensors, use interchange.hf.read.")
        if (version := self._whole(4)) in (2 << 24, 3 << 24):
            raise ValueError("it is big-endian. Run gguf-convert-endian on it.")
        if version not in (2, 3):
            raise ValueError(f"it has version {version}, and only 2 and 3 can be read.")
        tensors, keys = self._whole(8), self._whole(8)
        self.metadata: dict[str, Any] = {}
        for _ in range(keys):
            if (key := self._text().decode()) in self.metadata:
                raise ValueError(f"it has the metadata {key!r} twice.")
            self.metadata[key] = self._value(key)
        self.tensors = [self._tensor() for _ in range(tensors)]
        self.alignment = alignment_of(self.metadata)

    def _take(self, size: int) -> bytes:
        if self.end + size > self.file.size:
            raise ValueError(TRUNCATED)
        self.end += size
        return self.file.read(self.end - size, np.uint8, (size,)).tobytes()

    def _whole(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _text(self) -> bytes:
        return self._take(self._whole(8))

    def _tensor(self) -> tuple[str, Shape, int, int]:
        name, sizes = self._text().decode(), np.frombuffer(self._take(8 * self._whole(4)), "<u8")
        return name, tuple(sizes[::-1].tolist()), self._whole(4), self._whole(8)

    def _value(self, key: str) -> Any:
        code, count = self._whole(4), 1
        if several := code == _KINDS.index("array"):
            code, count = self._whole(4), self._whole(8)
        if code >= len(_KINDS) or count > self.file.size:
            raise ValueError(TRUNCATED)
        if (kind := _KINDS[code]) == "array" and count:
            raise ValueError(f"the metadata {key!r} is a nested array, which is not supported.")
        if kind in ("string", "array"):
            items: Any = [_decoded(self._text()) for _ in range(count)]
        else:
            array = np.frombuffer(self._take(count * np.dtype(kind).itemsize), kind)
            usual = kind in ("int32" if several else "uint32", "float32", "bool")
            items = (array.tolist() if usual else list(array)) or array
        return items if several else items[0]


def _decoded(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:  # Some vocabularies have tokens that are part of a character.
        return data


def alignment_of(metadata: Mapping[str, Any]) -> int:
    """The file's alignment in bytes: each tensor starts at a multiple of it."""
    alignment = metadata.get(ALIGNMENT, USUAL_ALIGNMENT)
    if not isinstance(alignment, int | np.integer) or alignment < 1 or alignment & (alignment - 1):
        raise ValueError(f"its {ALIGNMENT} must be a power of two, but is {alignment!r}.")
    return int(alignment)


def without_splitting(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that describe the model, and not the files that hold it."""
    return {key: x for key, x in metadata.items() if not key.startswith(("GGUF.", "split."))}


def _kind(items: list[Any], usual: str) -> str | None:
    if all(isinstance(x, str | bytes) for x in items):
        return "string"
    if not all(isinstance(x, int | float | np.number | np.bool_) for x in items):
        return None
    array = np.asarray(items)
    if isinstance(items[0], np.generic) or array.dtype == bool:
        return array.dtype.name
    if array.dtype.kind == "f":
        return "float32"
    limits = (np.iinfo(name) for name in (usual, "int32", "int64", "uint64"))
    fitting = (info for info in limits if info.min <= min(items) and max(items) <= info.max)
    return next((info.dtype.name for info in fitting), None)


def _string(value: str | bytes) -> bytes:
    data = value.encode() if isinstance(value, str) else value
    return struct.pack("<Q", len(data)) + data


def _field(key: str, value: Any) -> bytes:
    value = np.asarray(value)[()] if hasattr(value, "__array__") else value
    several = isinstance(value, list | tuple | np.ndarray)
    items = list(value) if several else [value]
    kind = _kind(items, "int32" if several else "uint32")
    if isinstance(value, np.ndarray) and not items and value.dtype.kind in "biuf":
        kind = value.dtype.name
    if kind is None or kind not in _KINDS:
        raise ValueError(
            f"the metadata {key!r} is {brief(value)}, but GGUF holds only numbers, booleans, "
            "strings, and flat lists of one of these."
        )
    if kind == "string":
        data = b"".join(map(_string, items))
    else:
        data = np.array(items, np.dtype(kind).newbyteorder("<")).tobytes()
        if kind == "float32" and (np.isinf(np.frombuffer(data, "<f4")) != np.isinf(items)).any():
            raise ValueError(f"the metadata {key!r} overflows float32. Pass it as np.float64.")
    if several:
        head = struct.pack("<IIQ", _KINDS.index("array"), _KINDS.index(kind), len(items))
        return _string(key) + head + data
    return _string(key) + struct.pack("<I", _KINDS.index(kind)) + data


def encoded(metadata: Mapping[str, Any], tensors: Mapping[str, tuple[str, Shape]]) -> bytes:
    """The header for tensors of these types and shapes, before any padding."""
    fields = [struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(metadata))]
    fields += [_field(key, value) for key, value in metadata.items()]
    offset, alignment = 0, alignment_of(metadata)
    for name, (kind, shape) in tensors.items():
        rank, code = len(shape), optional("gguf").GGMLQuantizationType[kind]
        fields += [_string(name), struct.pack(f"<I{rank}QIQ", rank, *shape[::-1], code, offset)]
        offset += size_of(kind, shape)
        offset += -offset % alignment
    return b"".join(fields)
