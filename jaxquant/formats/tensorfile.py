"""The safetensors container: eight bytes of length, a JSON header, then each tensor's bytes.

It is read and written here because the makers' NumPy interface lacks bfloat16 and 8-bit floats.
"""

import json
import math
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

_NAMES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
CODES = {jnp.dtype(name): code for code, name in _NAMES.items()}
METADATA = "__metadata__"
_MAX_HEADER = 100_000_000  # The format's own limit.


def as_bytes(x: np.ndarray) -> np.ndarray:
    """The bytes of an array, in row-major order."""
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def write(path: Path, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    """Writes beside `path` and then renames, so that `path` is never seen half written."""
    # Wider types go first, which keeps every tensor aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    header: dict[str, Any] = {METADATA: dict(metadata)}
    end = 0
    for name in names:
        x = tensors[name]
        offsets = [end, end := end + x.nbytes]
        header[name] = {"dtype": CODES[x.dtype], "shape": x.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER:
        raise ValueError(f"The header of {path} would pass safetensors' limit. Save it in parts.")
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.exists() and not path.is_file():
        raise OSError(f"Cannot write {path}: it exists and is not a file. Give a file's name.")
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in names:
                file.write(as_bytes(tensors[name]).data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


class _Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


class Reader:
    """An open file, whose tensors are read one at a time.

    Raises:
        ValueError: With the rest of a sentence that begins with the file's name.
    """

    def __init__(self, file: BinaryIO) -> None:
        size, first = os.fstat(file.fileno()).st_size, file.read(9)
        length = int.from_bytes(first[:8], "little")
        if len(first) < 9:
            raise ValueError(f"has only {size} bytes: it is truncated, or not a safetensors file.")
        if first[8:] != b"{" or length > _MAX_HEADER:
            raise ValueError("is not a safetensors file.")
        self._file, self._start = file, 8 + length
        if size < self._start:
            raise ValueError("is truncated within its header. Copy or save it again.")
        file.seek(8)
        try:
            header = json.loads(file.read(length))
            self.metadata = dict(header.pop(METADATA, None) or {})
            self._entries = {
                name: _Entry(e["dtype"], tuple(e["shape"]), *map(int, e["data_offsets"]))
                for name, e in header.items()
            }
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise ValueError("is damaged: its safetensors header cannot be read.") from None
        needed = self._start + max((entry.end for entry in self._entries.values()), default=0)
        if size < needed:
            raise ValueError(f"is truncated: {size} of {needed} bytes. Copy or save it again.")

    def read(self, name: str) -> np.ndarray:
        entry = self._entries[name]
        dtype = jnp.dtype(_NAMES[entry.dtype])
        if entry.start < 0 or math.prod(entry.shape) * dtype.itemsize != entry.end - entry.start:
            raise ValueError(f"the tensor {name!r} does not have the size of its shape")
        x = np.empty(entry.shape, dtype)
        self._file.seek(self._start + entry.start)
        self._file.readinto(as_bytes(x).data)  # type: ignore[attr-defined]
        return x
