"""Opens a GGUF file, or the parts of a split one."""

import functools
import glob
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant._util.files import OpenFile
from jaxquant._util.warnings import brief
from jaxquant.formats import QArray
from jaxquant.interchange import bits
from jaxquant.interchange.checkpoint import (
    Checkpoint,
    Entry,
    blaming,
    check_downloaded,
    matrix_layout,
    packed_array,
)
from jaxquant.interchange.gguf.metadata import value_of
from jaxquant.interchange.gguf.package import import_gguf
from jaxquant.interchange.gguf.types import PLAIN, TYPES, Type

_TRUNCATED = "the file is truncated or damaged. Copy or download it again"
ALIGNMENT, USUAL_ALIGNMENT = "general.alignment", 32


class File(Checkpoint):
    """A GGUF file's tensors. `metadata` holds its keys and values, but for those of splitting."""

    def __init__(self, path: Path, entries: Mapping[str, Entry], metadata: dict[str, Any]) -> None:
        super().__init__(path, entries)
        self.metadata = metadata


@functools.cache
def _reader_class() -> type:
    class Reader(import_gguf().GGUFReader):  # type: ignore[misc]
        """The package's parser, stopped at the file's end, with errors that name their tensor."""

        def _get(self, offset: int, dtype: Any, count: int = 1, *args: Any, **kwargs: Any) -> Any:
            if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
                raise ValueError(_TRUNCATED)
            # Slices of a plain array cost a fraction of a memmap's, and a vocabulary has many.
            self.data: np.ndarray = np.asarray(self.data)
            return super()._get(offset, dtype, count, *args, **kwargs)

        def _get_field_parts(self, offset: int, raw_type: int) -> Any:
            array = raw_type == self._array
            if array and self._get(offset + 4, np.uint64)[0] > len(self.data) - offset:
                raise ValueError(_TRUNCATED)
            return super()._get_field_parts(offset, raw_type)

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            tensors = []
            for field in fields:
                self.faults["tensor"] = field.name
                super()._build_tensors(int(start), [field])
                tensors += self.tensors
            self.tensors: list[Any] = tensors

        def __init__(self, path: Path, faults: dict[str, str]) -> None:
            self.faults, self._array = faults, int(import_gguf().GGUFValueType.ARRAY)
            super().__init__(path)

    return Reader


def _parse(path: Path) -> Any:
    with blaming("read", path), path.open("rb") as file:
        check_downloaded(path)
        if not b"GGUF".startswith(head := file.read(4)):
            raise ValueError("it is not a GGUF file. For safetensors, use interchange.hf.read.")
        if len(head) < 4:
            raise ValueError(_TRUNCATED)
    faults: dict[str, str] = {}
    try:
        with np.errstate(over="ignore"):
            reader = _reader_class()(path, faults)
    except (ValueError, LookupError, OverflowError, RecursionError) as error:
        cause = str(error)
        if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", cause):
            cause = f"its type, {unknown[1]}, is unknown. A newer gguf package may know it"
        with blaming("read", path, faults.get("tensor")):
            raise ValueError(cause) from None
    if reader.byte_order != "I":
        raise ValueError(f"Cannot read {path}: it is big-endian. Run gguf-convert-endian on it.")
    return reader


def _quantized(file: OpenFile, start: int, kind: Type, shape: tuple[int, ...]) -> QArray:
    def convert(part: slice) -> dict[str, np.ndarray]:
        count = part.stop - part.start
        return kind.decode(file.read(start + part.start * kind.size, np.uint8, (count, kind.size)))

    arrays = bits.by_rows(convert, math.prod(shape) // kind.length, kind.length)
    return packed_array(kind.format, matrix_layout(shape), np.float32, **arrays)


def _shift(reader: Any, alignment: int) -> int:
    """How much later a part's tensors lie than its own header says.

    The `gguf` package aligns all parts as the first, but says so only in the first. Such a part is
    longer than the usual alignment would make it.
    """
    end = max((int(t.data_offset) + int(t.n_bytes) for t in reader.tensors), default=0)
    longer = ALIGNMENT not in reader.fields and len(reader.data) >= end + USUAL_ALIGNMENT
    return -int(reader.data_offset) % alignment if longer else 0


def _entry(path: Path, file: OpenFile, tensor: Any, shift: int) -> Entry:
    name, start = tensor.tensor_type.name, tensor.data_offset + shift
    shape = tuple(reversed(tensor.shape.tolist()))
    if name in PLAIN:
        load = functools.partial(file.read, start, PLAIN[name], shape)
        return Entry(path, shape, PLAIN[name], None, tensor.n_bytes, load)
    if name not in TYPES:
        raise ValueError(
            f"its type, {name}, is not supported. Use a file whose types are among "
            f"{', '.join(TYPES)} and the float types."
        )
    decode = functools.partial(_quantized, file, start, TYPES[name], shape)
    return Entry(path, shape, np.dtype(np.float32), TYPES[name].format, tensor.n_bytes, decode)


def _number(reader: Any, key: str, default: int) -> Any:
    return value_of(reader.fields[key]) if key in reader.fields else default


def parts_of(path: Path) -> list[Path]:
    """The existing parts that are named after a file, as `write` names them."""
    number = "[0-9]" * 5
    return sorted(path.parent.glob(f"{glob.escape(path.stem)}-{number}-of-{number}.gguf"))


def _parts(path: Path, reader: Any) -> dict[Path, Any]:
    """The readers of all the files that `path` is one of."""
    count = _number(reader, "split.count", 1)
    if count in (0, 1):
        return {path: reader}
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
        parts[part] = reader if part == path else _parse(part)
        place = [_number(parts[part], key, -1) for key in ("split.no", "split.count")]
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
    parts, entries = _parts(path, _parse(path)), dict[str, Entry]()
    first = next(iter(parts.values()))
    for part, reader in parts.items():
        file, shift = OpenFile(part), _shift(reader, int(first.alignment))
        for tensor in reader.tensors:
            with blaming("read", part, tensor.name):
                if tensor.name in entries:
                    raise ValueError("there are two tensors of that name.")
                entries[tensor.name] = _entry(part, file, tensor, shift)
    with blaming("read", path):
        if (listed := _number(first, "split.tensors.count", len(entries))) != len(entries):
            raise ValueError(f"its parts hold {len(entries)} tensors, but should hold {listed}.")
        own = (key for key in first.fields if not key.startswith(("GGUF.", "split.")))
        return File(path, entries, {key: value_of(first.fields[key]) for key in own})
