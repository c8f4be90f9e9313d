"""Reads and writes llama.cpp's files, whole or split, one tensor at a time.

This needs the `gguf` package, for the numbers of the tensor types. Its writer is not used: that
misses a full disk when a tensor is small, cannot store an empty list, and states a split file's
alignment only in the first part.
"""

import functools
import glob
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant._util import files, progress
from jaxquant._util.extras import optional
from jaxquant._util.types import Shape
from jaxquant._util.warnings import brief
from jaxquant.formats.qarray import QArray, layout_for
from jaxquant.interchange import bits, checkpoint
from jaxquant.interchange.checkpoint import Checkpoint, Entry, as_matrix, as_tensor, blaming
from jaxquant.interchange.gguf import header
from jaxquant.interchange.gguf.header import Header
from jaxquant.interchange.gguf.types import PLAIN, TYPES, Type, size_of, type_for

__all__ = ["read", "write"]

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


class File(Checkpoint):
    """A GGUF file's tensors. `metadata` holds its keys and values, but for those of splitting."""

    def __init__(self, path: Path, entries: Mapping[str, Entry], metadata: dict[str, Any]) -> None:
        super().__init__(path, entries)
        self.metadata = metadata


def _parse(path: Path) -> Header:
    with blaming("read", path):
        checkpoint.check_downloaded(path)
        return Header(files.OpenFile(path))


def _quantized(file: files.OpenFile, start: int, kind: Type, shape: Shape) -> QArray:
    def convert(part: slice) -> dict[str, np.ndarray]:
        count = part.stop - part.start
        return kind.decode(file.read(start + part.start * kind.size, np.uint8, (count, kind.size)))

    arrays = bits.by_rows(convert, math.prod(shape) // kind.length, kind.length)
    layout = layout_for(shape, kind.format, -1)
    return checkpoint.packed_array(kind.format, layout, np.float32, **arrays)


def _type_in_file(code: int, shape: Shape) -> str:
    name = {kind.value: kind.name for kind in optional("gguf").GGMLQuantizationType}.get(code)
    if name is None:
        raise ValueError(f"its type, {code}, is unknown. A newer gguf package may know it")
    if name not in TYPES | PLAIN:
        raise ValueError(
            f"its type, {name}, is not supported. Use a file whose types are among "
            f"{', '.join(TYPES)} and the float types."
        )
    if name in TYPES and math.prod(shape[-1:]) % TYPES[name].length:
        raise ValueError(f"its shape is {shape}, and {name} has blocks of {TYPES[name].length}.")
    return name


def _entries(path: Path, part: Header, alignment: int) -> Iterator[tuple[str, Entry]]:
    """Yields the name and `Entry` of each tensor in one file. `alignment` is the first file's."""
    start, end, found = part.end + -part.end % part.alignment, 0, []
    for name, shape, code, offset in part.tensors:
        with blaming("read", path, name):
            kind = _type_in_file(code, shape)
            end = max(end, start + offset + size_of(kind, shape))
            if end > part.file.size:
                raise ValueError(header.TRUNCATED)
        found.append((name, shape, kind, offset))
    # The `gguf` package aligns all parts as the first, but says so only in the first. Such a part
    # is longer than the usual alignment would make it.
    if header.ALIGNMENT not in part.metadata and part.file.size >= end + part.alignment:
        start += -start % alignment
    for name, shape, kind, offset in found:
        if kind in PLAIN:
            dtype, format = PLAIN[kind], None
            load: Any = functools.partial(part.file.read, start + offset, dtype, shape)
        else:
            dtype, format = np.dtype(np.float32), TYPES[kind].format
            load = functools.partial(_quantized, part.file, start + offset, TYPES[kind], shape)
        yield name, Entry(path, shape, dtype, format, size_of(kind, shape), load)


def _named_parts(path: Path) -> list[Path]:
    """The existing files `STEM-00001-of-00003.gguf` and so on, for a `path` of `STEM.gguf`."""
    number = "[0-9]" * 5
    return sorted(path.parent.glob(f"{glob.escape(path.stem)}-{number}-of-{number}.gguf"))


def _parts(path: Path) -> dict[Path, Header]:
    """The header of each file of the split model that `path` belongs to, or of `path` alone."""
    own = _parse(path)
    if (count := own.metadata.get("split.count", 1)) in (0, 1):
        return {path: own}
    named = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", path.name, re.IGNORECASE)
    if not named or int(named[2]) != count:
        raise ValueError(
            f"Cannot read {path}: it is one of {count} parts, but has been renamed. The parts' "
            "names must end as in -00001-of-00003.gguf."
        )
    parts = {}
    for index in range(count):
        part = path.with_name(f"{named[1]}-{index + 1:05}-of-{named[2]}{named[3]}")
        if not part.is_file():
            raise ValueError(f"Cannot read {path}: its part {part.name} is missing.")
        parts[part] = own if part == path else _parse(part)
        place = [parts[part].metadata.get(key) for key in ("split.no", "split.count")]
        if place != [index, count]:
            raise ValueError(f"Cannot read {part}: it is not part {index + 1} of {count}.")
    return parts


def read(path: str | os.PathLike[str]) -> File:
    """Opens a GGUF file as a mapping from its tensors' names to `QArray`s and arrays.

    A tensor is read each time that it is looked up. Its shape is (out, in), and its values are
    those of the `gguf` package's `dequantize`. The result's `metadata` is a dict.

    Args:
        path: The file, any part of a split one, or the path that `write` was given for the parts.

    Raises:
        ValueError: If the file is truncated or lacks a part, or a tensor's type is not supported.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"read takes the path of a file, but got {brief(path)}.")
    path = Path(path)
    if not path.exists():
        firsts = [part for part in _named_parts(path) if part.name.startswith(f"{path.stem}-00001")]
        path = firsts[0] if len(firsts) == 1 else path
    parts, entries = _parts(path), dict[str, Entry]()
    first = next(iter(parts.values()))
    for file, part in parts.items():
        for name, entry in _entries(file, part, first.alignment):
            if entries.setdefault(name, entry) is not entry:
                raise ValueError(f"Cannot read {file}: there are two tensors named {name!r}.")
    if (listed := first.metadata.get("split.tensors.count", len(entries))) != len(entries):
        raise ValueError(
            f"Cannot read {path}: its parts hold {len(entries)} tensors, but should hold {listed}."
        )
    return File(path, entries, header.without_splitting(first.metadata))


def _type_to_write(name: str, x: Any) -> str:
    """The name of the GGUF type in which to write `x`, a tensor or an `Entry`."""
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
    if max_shard_bytes == math.inf and (old := _named_parts(path)):
        raise FileExistsError(
            f"Cannot write {path}: a split model of that name exists, in {old[0].name} and its "
            "like. Remove it, choose another name, or pass max_shard_bytes= to replace it."
        )
    for name in tensors:
        with blaming("write", path, name):
            x: Any = tensors.entries[name] if isinstance(tensors, Checkpoint) else None
            x = x or as_tensor(tensors[name])
            infos[name] = _type_to_write(name, x), x.shape
    shards = checkpoint.in_shards(infos.items(), lambda item: size_of(*item[1]), max_shard_bytes)
    parts = [dict(shard) for shard in shards]
    with blaming("write", path):
        headers, alignment = list(_headers(metadata, parts)), header.alignment_of(metadata)
    names = [f"{path.stem}-{i + 1:05}-of-{len(parts):05}.gguf" for i in range(len(parts))]
    stale = {path.name, *(part.name for part in _named_parts(path))}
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
