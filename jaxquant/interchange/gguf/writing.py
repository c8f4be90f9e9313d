"""Writes a GGUF file, one tensor at a time."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxquant import files, progress
from jaxquant.formats import Float, QArray
from jaxquant.interchange import bits
from jaxquant.interchange.checkpoint import (
    Checkpoint,
    Entry,
    as_array,
    as_matrix,
    blaming,
    check_arguments,
)
from jaxquant.interchange.gguf import metadata as keys
from jaxquant.interchange.gguf.package import import_gguf
from jaxquant.interchange.gguf.types import PLAIN, TYPES, type_for
from jaxquant.notices import warn

# llama.cpp's limits.
_MAX_NAME, _MAX_RANK = 63, 4


def _simplified(x: Any) -> Any:
    """A cast as a plain array, and NVFP4 without an outer scale of 1."""
    if not isinstance(x, QArray):
        return x if hasattr(x, "dtype") else as_array(x)
    element = x.format.element
    if isinstance(element, Float) and element.wide:
        return np.asarray(x).astype(element.wide) if x.format.scale is None else x
    if element == Float(2, 1) and x.outer is not None and (np.asarray(x.outer) == 1).all():
        format = dataclasses.replace(x.format, outer=None, divided=False)
        return dataclasses.replace(x, format=format, outer=None)
    return x


def _type_name(name: str, x: Any) -> str:
    """The type for a tensor or an `Entry`."""
    if len(name.encode()) > _MAX_NAME or len(x.shape) > _MAX_RANK:
        raise ValueError(
            f"GGUF's names have at most {_MAX_NAME} bytes, and shapes {_MAX_RANK} axes."
        )
    if isinstance(x, QArray | Entry) and x.format:
        return type_for(x.format, x.shape[-1] if x.shape else 1).name
    for type_name, dtype in PLAIN.items():
        if dtype.name == x.dtype.name:
            return type_name
    held = ", ".join(dtype.name for dtype in PLAIN.values())
    raise ValueError(f"GGUF has no type for {x.dtype}. Cast it to one of {held}.")


def _size(type_name: str, shape: tuple[int, ...]) -> int:
    if kind := TYPES.get(type_name):
        return math.prod(shape) // kind.length * kind.size
    return math.prod(shape) * PLAIN[type_name].itemsize


def _data(x: Any, type_name: str) -> np.ndarray:
    if type_name in PLAIN:
        return files.as_bytes(as_array(x))
    kind, q = TYPES[type_name], as_matrix(x)
    count = math.prod(q.shape) // kind.length
    if not count:
        return np.zeros(0, np.uint8)
    arrays = {name: getattr(q, name).reshape(count, -1) for name in kind.fields}
    if type_name in ("MXFP4", "NVFP4") and np.isnan(arrays["scale"]).any():
        raise ValueError(f"it holds NaN, which {type_name} would read as a number.")

    def convert(part: slice) -> dict[str, np.ndarray]:
        return {"blocks": kind.encode({name: x[part] for name, x in arrays.items()})}

    return bits.by_rows(convert, count, kind.length)["blocks"]


def _add_metadata(writer: Any, metadata: Mapping[str, Any]) -> None:
    writer.kv_data[0].clear()
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(int(value))
        elif getattr(value, "size", 1) == 0 or (isinstance(value, list | tuple) and not value):
            warn(f"The metadata {key!r} is left out: the gguf package writes no empty list.")
        elif not key.startswith(("GGUF.", "split.")):
            keys.add(writer, key, value)


def write(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    metadata: Mapping[str, Any],
    *,
    max_shard_bytes: float = math.inf,
) -> None:
    """Writes tensors as they are, with no rounding, to a GGUF file. The write is atomic.

    Args:
        path: The file to write or replace.
        tensors: `QArray`s in GGUF's formats and plain arrays, of shape (out, in), by name.
        metadata: Keys and values, such as those that `read` gave. An `int` is written as a uint32
            and a `float` as a float32. NumPy's scalars and arrays keep their types.
        max_shard_bytes: Tensors that pass this size together are split over files named as in
            `model-00001-of-00003.gguf`, for a `path` of `model.gguf`.

    Raises:
        ValueError: If GGUF cannot hold a tensor. It names the nearest format that it can hold.
    """
    check_arguments(path, tensors, metadata, "metadata", max_shard_bytes)
    gguf, types = import_gguf(), {}
    limit = 0 if max_shard_bytes == math.inf else math.ceil(max_shard_bytes)
    with contextlib.ExitStack() as stack:
        draft = stack.enter_context(files.replacing(path))
        writer = gguf.GGUFWriter(draft, "unknown", split_max_size=limit)
        stack.callback(writer.close)
        with blaming("write", path):
            _add_metadata(writer, metadata)
        for name in tensors:
            with blaming("write", path, name):
                x: Any = tensors.entries[name] if isinstance(tensors, Checkpoint) else None
                x = x or _simplified(tensors[name])
                types[name] = _type_name(name, x)
            raw, size = gguf.GGMLQuantizationType[types[name]], _size(types[name], x.shape)
            writer.add_tensor_info(name, x.shape, np.dtype(np.float32), size, raw)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress.bar(f"writing {draft.name}", len(types)) as advance:
            for name, type_name in types.items():
                x = tensors[name]
                with blaming("write", path, name):
                    writer.write_tensor_data(_data(_simplified(x), type_name))
                advance()
