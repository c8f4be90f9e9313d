"""Opens a GGUF file, or the parts of a split one."""

import functools
import glob
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant._util.extras import optional
from jaxquant._util.files import OpenFile
from jaxquant._util.types import Shape
from jaxquant._util.warnings import brief
from jaxquant.formats import QArray
from jaxquant.formats.layout import Layout
from jaxquant.interchange import bits
from jaxquant.interchange.checkpoint import (
    Checkpoint,
    Entry,
    blaming,
    check_downloaded,
    packed_array,
)
from jaxquant.interchange.gguf import header
from jaxquant.interchange.gguf.header import Header
from jaxquant.interchange.gguf.types import PLAIN, TYPES, Type, size_of


class File(Checkpoint):
    """A GGUF file's tensors. `metadata` holds its keys and values, but for those of splitting."""

    def __init__(self, path: Path, entries: Mapping[str, Entry], metadata: dict[str, Any]) -> None:
        super().__init__(path, entries)
        self.metadata = metadata


def _parse(path: Path) -> Header:
    with blaming("read", path):
        check_downloaded(path)
        return Header(OpenFile(path))


def _quantized(file: OpenFile, start: int, kind: Type, shape: Shape) -> QArray:
    def convert(part: slice) -> dict[str, np.ndarray]:
        count = part.stop - part.start
        return kind.decode(file.read(start + part.start * kind.size, np.uint8, (count, kind.size)))

    arrays = bits.by_rows(convert, math.prod(shape) // kind.length, kind.length)
    layout = Layout.identity(shape)
    if len(shape) == 1:  # A vector is stored as one row.
        layout = Layout(shape, ((), *layout.axes))
    return packed_array(kind.format, layout, np.float32, **arrays)


def _type_name(code: int, shape: Shape) -> str:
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
    """A part's tensors. `alignment` is that of the first part."""
    start, end, found = part.end + -part.end % part.alignment, 0, []
    for name, shape, code, offset in part.tensors:
        with blaming("read", path, name):
            kind = _type_name(code, shape)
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


def parts_of(path: Path) -> list[Path]:
    """The existing parts that are named after a file, as `write` names them."""
    number = "[0-9]" * 5
    return sorted(path.parent.glob(f"{glob.escape(path.stem)}-{number}-of-{number}.gguf"))


def _parts(path: Path) -> dict[Path, Header]:
    """The headers of all the files that `path` is one of."""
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
        firsts = [part for part in parts_of(path) if part.name.startswith(f"{path.stem}-00001")]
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
