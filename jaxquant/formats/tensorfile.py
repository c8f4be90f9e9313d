"""Safetensors files as NumPy arrays of any of JAX's types, parsed by the `safetensors` package."""

import math
import os
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxquant._util import files
from jaxquant._util.types import Shape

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
_READABLE = _NAMES | {
    "C64": "complex64",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
METADATA = "__metadata__"
_CAUSES = {
    "not fully covered": "is truncated, or has bytes after its last tensor. Copy or save it again",
    "header too small": "is truncated, or not a safetensors file",
    "invalid header length": "is truncated, or not a safetensors file",
    "header too large": "is not a safetensors file",
}


def write(path: Path, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    """Writes a safetensors file, not atomically: `path` should come from `files.replacing`."""
    dense = {name: np.require(x, requirements="C") for name, x in tensors.items()}
    try:
        safetensors.numpy.save_file(dense, path, dict(metadata))
    except safetensors.SafetensorError as error:
        if "header too large" in str(error):
            raise ValueError(
                f"The header of {path.name} would pass safetensors' limit. Save it in parts."
            ) from None
        raise OSError(f"Cannot write {path.name}: {error}") from None


class Reader:
    """An open file, whose tensors are read one at a time. `entries` has their starts and types.

    Raises:
        ValueError: With the rest of a sentence that begins with the file's name.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = files.OpenFile(path)
        try:
            with safetensors.safe_open(os.fsdecode(path), "numpy") as file:
                self.metadata: dict[str, str] = file.metadata() or {}
                slices = {name: file.get_slice(name) for name in file.offset_keys()}
                kinds = {name: (x.get_dtype(), tuple(x.get_shape())) for name, x in slices.items()}
        except safetensors.SafetensorError as error:
            cause = next((c for text, c in _CAUSES.items() if text in str(error)), "is damaged")
            raise ValueError(f"{cause} ({error}).") from None
        # The package makes no NumPy arrays of 8-bit floats. But it has checked that the tensors
        # follow each other in this order up to the file's end, which says where each one is.
        self.entries: dict[str, tuple[int, np.dtype, Shape]] = {}
        start = self._file.size
        for name, (code, shape) in reversed(kinds.items()):
            if code not in _READABLE:
                raise ValueError(f"holds the tensor {name!r} as {code}, which is not supported.")
            dtype = jnp.dtype(_READABLE[code])
            start -= math.prod(shape) * dtype.itemsize
            self.entries[name] = start, dtype, shape

    def read(self, name: str) -> np.ndarray:
        return self._file.read(*self.entries[name])
