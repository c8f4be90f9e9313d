"""Writes a GGUF file, one tensor at a time.

The `gguf` package's writer is not used: it misses a full disk in a small tensor, holds no empty
list, and states a split file's alignment only in the first part.
"""

import dataclasses
import math
import os
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxquant._util import files, progress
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
from jaxquant.interchange.gguf.reading import ALIGNMENT, USUAL_ALIGNMENT, parts_of
from jaxquant.interchange.gguf.types import PLAIN, TYPES, type_for

# llama.cpp's limits.
_MAX_NAME, _MAX_RANK = 63, 4
# llama.cpp aborts unless the tensors that it adds, scales by or convolves with are float32: all
# vectors, and these.
_ELEMENTWISE = re.compile(
    r"(norm\w*|token_types|ssm_conv1d\w*|shortconv\.conv|mix_(first|lerp\w*))\.weight$"
    r"|\.(bias|ssm_a|ssm_d)$"
)


class _Info(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: str

    @property
    def size(self) -> int:
        if kind := TYPES.get(self.type):
            return math.prod(self.shape) // kind.length * kind.size
        return math.prod(self.shape) * PLAIN[self.type].itemsize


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
        if _ELEMENTWISE.search(name):
            return "F32"
        return type_for(x.format, x.shape[-1] if x.shape else 1).name
    if x.dtype.name.endswith("float16") and (len(x.shape) < 2 or _ELEMENTWISE.search(name)):
        return "F32"
    for type_name, dtype in PLAIN.items():
        if dtype.name == x.dtype.name:
            return type_name
    held = ", ".join(dtype.name for dtype in PLAIN.values())
    raise ValueError(f"GGUF has no type for {x.dtype}. Cast it to one of {held}.")


def _data(x: Any, type_name: str) -> np.ndarray:
    if type_name in PLAIN:
        return files.as_bytes(np.asarray(x).astype(PLAIN[type_name], copy=False))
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


def _split(infos: list[_Info], limit: float) -> list[list[_Info]]:
    parts: list[list[_Info]] = [[]]
    size = 0
    for info in infos:
        if parts[-1] and size + info.size > limit:
            parts.append([])
            size = 0
        parts[-1].append(info)
        size += info.size
    return parts


def _header(metadata: Mapping[str, Any], infos: list[_Info], alignment: int) -> bytes:
    fields = [struct.pack("<4sIQQ", b"GGUF", 3, len(infos), len(metadata))]
    fields += [keys.encoded(key, value) for key, value in metadata.items()]
    offset = 0
    for info in infos:
        rank, code = len(info.shape), import_gguf().GGMLQuantizationType[info.type]
        place = struct.pack(f"<I{rank}QIQ", rank, *reversed(info.shape), code, offset)
        fields += [keys.text(info.name), place]
        offset += info.size + -info.size % alignment
    return b"".join(fields)


def _headers(metadata: Mapping[str, Any], parts: list[list[_Info]]) -> tuple[list[bytes], int]:
    """Each part's header, and the alignment."""
    own = {key: x for key, x in metadata.items() if not key.startswith(("GGUF.", "split."))}
    alignment = own.get(ALIGNMENT, USUAL_ALIGNMENT)
    if not isinstance(alignment, int | np.integer) or alignment < 1 or alignment & (alignment - 1):
        raise ValueError(f"its {ALIGNMENT} must be a power of two, but is {alignment!r}.")
    alignment = int(alignment)
    # Each part is parsed by itself, so each must state the alignment.
    shared: dict[str, Any] = {ALIGNMENT: alignment} if ALIGNMENT in own else {}
    headers = []
    for index, infos in enumerate(parts):
        if len(parts) > 1:
            shared["split.no"], shared["split.count"] = np.uint16([index, len(parts)])
            shared["split.tensors.count"] = np.int32(sum(map(len, parts)))
        headers.append(_header(shared if index else own | shared, infos, alignment))
    return headers, alignment


def write(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    metadata: Mapping[str, Any],
    *,
    max_shard_bytes: float = math.inf,
) -> None:
    """Writes tensors as they are, with no rounding, to a GGUF file.

    Norms, biases and other vectors are widened to float32, which llama.cpp needs. If the write
    fails, the old files are as they were.

    Args:
        path: The file to write or replace.
        tensors: `QArray`s in GGUF's formats and plain arrays, of shape (out, in), by name.
        metadata: Keys and values, such as those that `read` gave. An `int` is written as a uint32
            and a `float` as a float32. NumPy's scalars and arrays keep their types.
        max_shard_bytes: Tensors that pass this size together are split over files named as in
            `model-00001-of-00003.gguf`, for a `path` of `model.gguf`. They replace that file and
            any earlier parts.

    Raises:
        ValueError: If GGUF cannot hold a tensor. It names the nearest format that it can hold.
        FileExistsError: If parts of that name exist, and `max_shard_bytes` is not given.
    """
    check_arguments(path, tensors, metadata, "metadata", max_shard_bytes)
    path, infos = Path(path), []
    if max_shard_bytes == math.inf and (old := parts_of(path)):
        raise FileExistsError(
            f"Cannot write {path}: a split model of that name exists, in {old[0].name} and its "
            "like. Remove it, choose another name, or pass max_shard_bytes= to replace it."
        )
    for name in tensors:
        with blaming("write", path, name):
            x: Any = tensors.entries[name] if isinstance(tensors, Checkpoint) else None
            x = x or _simplified(tensors[name])
            infos.append(_Info(name, x.shape, _type_name(name, x)))
    parts = _split(infos, max_shard_bytes)
    with blaming("write", path):
        headers, alignment = _headers(metadata, parts)
    names = [f"{path.stem}-{i + 1:05}-of-{len(parts):05}.gguf" for i in range(len(parts))]
    stale = {path.name, *(part.name for part in parts_of(path))}
    with (
        files.replacing(path, stale.__contains__ if max_shard_bytes < math.inf else None) as draft,
        progress.bar(f"writing {path.name}", len(infos)) as advance,
    ):
        for name, header, part in zip(names, headers, parts, strict=True):
            with (draft.with_name(name) if len(parts) > 1 else draft).open("wb") as file:
                file.write(header + bytes(-len(header) % alignment))
                for info in part:
                    x = tensors[info.name]
                    with blaming("write", path, info.name):
                        file.write(_data(_simplified(x), info.type).data)
                    file.write(bytes(-info.size % alignment))
                    advance()
