"""GGUF's typed metadata as Python values.

llama.cpp insists on each key's type, so a value carries it. An `int` is a uint32, a `float` a
float32, and a list of `int`s an array of int32, which is what most keys take. A value of any other
type is a NumPy scalar, or a list of them. An empty list is one of strings, so an empty array of
numbers is a NumPy array.
"""

import struct
from typing import Any

import numpy as np

from jaxquant._util.warnings import brief
from jaxquant.interchange.gguf.package import import_gguf


def _value(part: np.ndarray, kind: str, usual: str) -> Any:
    if kind != "STRING":
        return part[0].item() if kind in (usual, "FLOAT32", "BOOL") else part[0]
    try:
        return part.tobytes().decode()
    except UnicodeDecodeError:  # Some vocabularies have tokens that are part of a character.
        return part.tobytes()


def value_of(field: Any) -> Any:
    """The value of one of a `GGUFReader`'s fields."""
    kinds = [kind.name for kind in field.types]
    if kinds[0] != "ARRAY":
        return _value(field.parts[-1], kinds[0], "UINT32")
    if "ARRAY" in kinds[1:]:
        raise ValueError(f"the metadata {field.name!r} is a nested array, which is not supported.")
    if not field.data:  # Its parts end with the type of its items and their count.
        kind = import_gguf().GGUFValueType(field.parts[-2][0]).name
        return [] if kind in ("STRING", "ARRAY") else np.zeros(0, kind.lower())
    return [_value(field.parts[index], kinds[-1], "INT32") for index in field.data]


def _kind(items: list[Any], usual: str) -> str | None:
    if all(isinstance(x, str | bytes) for x in items):
        return "STRING"
    if not all(isinstance(x, int | float | np.number | np.bool_) for x in items):
        return None
    array = np.asarray(items)
    if isinstance(items[0], np.generic) or array.dtype == bool:
        return array.dtype.name.upper()
    if array.dtype.kind == "f":
        return "FLOAT32"
    limits = (np.iinfo(name) for name in (usual, "int32", "int64", "uint64"))
    fitting = (info for info in limits if info.min <= min(items) and max(items) <= info.max)
    return next((info.dtype.name.upper() for info in fitting), None)


def text(value: str | bytes) -> bytes:
    """A string as a file holds it."""
    data = value.encode() if isinstance(value, str) else value
    return struct.pack("<Q", len(data)) + data


def encoded(key: str, value: Any) -> bytes:
    """A key and its value as a file holds them."""
    kinds = import_gguf().GGUFValueType
    value = np.asarray(value)[()] if hasattr(value, "__array__") else value
    several = isinstance(value, list | tuple | np.ndarray)
    items = list(value) if several else [value]
    name = _kind(items, "int32" if several else "uint32")
    if isinstance(value, np.ndarray) and not items and value.dtype.kind in "biuf":
        name = value.dtype.name.upper()
    if name is None or name not in kinds.__members__:
        raise ValueError(
            f"the metadata {key!r} is {brief(value)}, but GGUF holds only numbers, booleans, "
            "strings, and flat lists of one of these."
        )
    if name == "STRING":
        data = b"".join(map(text, items))
    else:
        data = np.array(items, np.dtype(name.lower()).newbyteorder("<")).tobytes()
        if name == "FLOAT32" and (np.isinf(np.frombuffer(data, "<f4")) != np.isinf(items)).any():
            raise ValueError(f"the metadata {key!r} overflows float32. Pass it as np.float64.")
    if several:
        return text(key) + struct.pack("<IIQ", kinds.ARRAY, kinds[name], len(items)) + data
    return text(key) + struct.pack("<I", kinds[name]) + data
