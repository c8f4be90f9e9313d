"""Writes a GGUF file, one tensor at a time.

The `gguf` package's writer is not used: it misses a full disk in a small tensor, holds no empty
list, and states a split file's alignment only in the first part.
"""

import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant._util import files, progress
from jaxquant._util.types import Shape
from jaxquant.formats import QArray
from jaxquant.interchange import bits, checkpoint
from jaxquant.interchange.checkpoint import Checkpoint, Entry, as_matrix, as_tensor, blaming
from jaxquant.interchange.gguf import header
from jaxquant.interchange.gguf.reading import parts_of
from jaxquant.interchange.gguf.types import PLAIN, TYPES, size_of, type_for

# The type's name and the shape of each tensor in one file.
_Part = dict[str, tuple[str, Shape]]
# llama.cpp's limits.
_MAX_NAME, _MAX_RANK = 63, 4
# llama.cpp aborts unless the tensors that it adds, scales by or convolves with are float32: all
# vectors, and these.
_ELEMENTWISE = re.compile(
    r"(norm\w*|token_types|ssm_conv1d\w*|shortconv\.conv|mix_(first|lerp\w*))\.weight$"
    r"|\.(bias|ssm_a|ssm_d)$"
)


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

    def convert(part: slice) -> np.ndarray:
        return kind.encode({name: x[part] for name, x in arrays.items()})

    return bits.by_rows(convert, count, kind.length)


def _headers(metadata: Mapping[str, Any], parts: list[_Part]) -> Iterator[bytes]:
    own = header.without_splitting(metadata)
    # Each part is parsed by itself, so each must state the alignment.
    shared: dict[str, Any] = {}
    if header.ALIGNMENT in own:
        shared[header.ALIGNMENT] = header.alignment_of(own)
    for index, part in enumerate(parts):
        if len(parts) > 1:
            shared["split.no"], shared["split.count"] = np.uint16([index, len(parts)])
            shared["split.tensors.count"] = np.int32(sum(map(len, parts)))
        yield header.encoded(shared if index else own | shared, part)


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
    checkpoint.check_arguments(path, tensors, metadata, "metadata", max_shard_bytes)
    path, infos = Path(path), _Part()
    if max_shard_bytes == math.inf and (old := parts_of(path)):
        raise FileExistsError(
            f"Cannot write {path}: a split model of that name exists, in {old[0].name} and its "
            "like. Remove it, choose another name, or pass max_shard_bytes= to replace it."
        )
    for name in tensors:
        with blaming("write", path, name):
            x: Any = tensors.entries[name] if isinstance(tensors, Checkpoint) else None
            x = x or as_tensor(tensors[name])
            infos[name] = _type_name(name, x), x.shape
    shards = checkpoint.in_shards(infos.items(), lambda item: size_of(*item[1]), max_shard_bytes)
    parts = [dict(shard) for shard in shards]
    with blaming("write", path):
        headers, alignment = list(_headers(metadata, parts)), header.alignment_of(metadata)
    names = [f"{path.stem}-{i + 1:05}-of-{len(parts):05}.gguf" for i in range(len(parts))]
    stale = {path.name, *(part.name for part in parts_of(path))}
    with (
        files.replacing(path, stale.__contains__ if max_shard_bytes < math.inf else None) as draft,
        progress.bar(f"writing {path.name}", len(infos)) as advance,
    ):
        for own, head, part in zip(names, headers, parts, strict=True):
            with (draft.with_name(own) if len(parts) > 1 else draft).open("wb") as file:
                file.write(head + bytes(-len(head) % alignment))
                for name, (kind, shape) in part.items():
                    x = tensors[name]
                    with blaming("write", path, name):
                        file.write(_data(as_tensor(x), kind).data)
                    file.write(bytes(-size_of(kind, shape) % alignment))
                    advance()
