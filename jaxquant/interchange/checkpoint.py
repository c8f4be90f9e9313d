"""What GGUF files and Hugging Face folders have in common: named tensors, read when asked for."""

import contextlib
import dataclasses
import difflib
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxquant._util import progress
from jaxquant._util.warnings import brief
from jaxquant.formats import Float, Format, QArray
from jaxquant.formats.grid import full_shape
from jaxquant.formats.layout import Layout
from jaxquant.formats.packing import packed_length
from jaxquant.formats.qarray import array_names

T = TypeVar("T")
# Seconds of reading after which a progress bar is opened.
_LONG = 0.5


@dataclasses.dataclass(frozen=True)
class Entry:
    """What is known of a tensor before it is read. `nbytes` is its size in the file."""

    file: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    format: Format | None
    nbytes: int
    load: Callable[[], Any]


@contextlib.contextmanager
def blaming(verb: str, file: Any, tensor: str | None = None) -> Iterator[None]:
    """Puts the file and the tensor in front of a `ValueError`'s message."""
    try:
        yield
    except ValueError as error:
        where = file if tensor is None else f"the tensor {tensor!r} of {file}"
        raise ValueError(f"Cannot {verb} {where}: {str(error).rstrip('.')}.") from None


def check_downloaded(path: Path) -> None:
    """Raises `ValueError` for the pointer that a clone without Git LFS has in place of a file."""
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise ValueError("it is a Git LFS pointer, not the file. Run git lfs pull.")


class Checkpoint(Mapping[str, Any]):
    """A mapping from names to `QArray`s and arrays. Each look-up reads its tensor from the file.

    `dict(checkpoint)` reads them all. Used as a pytree, it reads them all once and keeps them.

    Attributes:
        entries: Each tensor's shape, type, format and size, known without reading it.
    """

    def __init__(self, source: Path, entries: Mapping[str, Entry]) -> None:
        self.entries, self._source = dict(entries), source
        self._kept: dict[str, Any] = {}
        self._unread, self._spent = set(entries), 0.0
        self._advance: Callable[[], object] | None = None
        self._bar = contextlib.ExitStack()
        weakref.finalize(self, self._bar.close)

    def __init_subclass__(cls) -> None:
        def as_dict(names: tuple[str, ...], values: Any) -> Any:
            return dict(zip(names, values, strict=True))

        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, as_dict)

    def _flatten(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        with jax.ensure_compile_time_eval():
            self._kept = self._kept or dict(self)
        names = tuple(sorted(self._kept))
        return [(jax.tree_util.DictKey(name), self._kept[name]) for name in names], names

    def __getitem__(self, name: str) -> Any:
        if name in self._kept:
            return self._kept[name]
        if name not in self.entries:
            near = difflib.get_close_matches(str(name), self.entries, 1)
            hint = "".join(f" The nearest is {other!r}." for other in near)
            raise KeyError(f"{self._source} has no tensor {name!r}.{hint}")
        entry, start = self.entries[name], time.monotonic()
        with blaming("read", entry.file, name):
            tensor = jax.tree.map(_on_device, entry.load())
        self._count(name, time.monotonic() - start)
        return tensor

    def _count(self, name: str, seconds: float) -> None:
        if name not in self._unread:
            return
        self._spent += seconds
        if self._advance is None and self._spent > _LONG:
            bar = progress.bar(f"reading {self._source.name}", len(self._unread))
            self._advance = self._bar.enter_context(bar)
        self._unread.discard(name)
        if self._advance:
            self._advance()
        if not self._unread:
            self._bar.close()

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]

    def __repr__(self) -> str:
        quantized = sum(entry.format is not None for entry in self.entries.values())
        size = sum(entry.nbytes for entry in self.entries.values())
        return f"<{self._source}: {len(self)} tensors, {quantized} quantized, {size} bytes>"


def _on_device(x: np.ndarray) -> Any:
    # Without 64-bit types JAX would round it, so it stays in NumPy.
    return jax.device_put(x) if jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype else x


def packed_array(format: Format, layout: Layout, dtype: DTypeLike, **arrays: np.ndarray) -> QArray:
    """A `QArray` of packed codes and parameters that have their storage types and sizes."""
    *lead, k = layout.storage_shape
    codes = arrays["codes"].reshape(*lead, packed_length(k, format.bits))
    fields: dict[str, Any] = dict.fromkeys(array_names(format))
    fields["codes"] = codes.view(format.element.dtype if format.bits == 8 else np.uint8)
    for name in format.blocks:
        fields[name] = arrays[name].reshape(full_shape(name, format, layout.storage_shape))
    return QArray(**fields, format=format, layout=layout, dtype=np.dtype(dtype))


def as_matrix(q: QArray) -> QArray:
    """`q` stored as (rows, K) in NumPy arrays, or `ValueError` if K is not its last axis."""
    if q.balance is not None or q.rotated:
        raise ValueError(
            "it is smoothed or rotated, so its codes are those of another matrix. Quantize it to "
            f"{q.format} without +smooth and +rotate."
        )
    plain = Layout.identity(q.shape).reshape(q.layout.storage_shape) == q.layout
    if not (plain and q.ndim and q.layout.storage_shape[-1] == q.shape[-1]):
        raise ValueError(
            "it is not quantized along its last axis. Files hold weights as (out, in): for one "
            "of shape (in, out), pass its .T, and else quantize it with axis=-1."
        )
    matrix = jax.tree.map(np.asarray, q).regroup((math.prod(q.shape[:-1]), q.shape[-1]))
    if matrix is None:
        raise ValueError(f"it is a stack of matrices in {q.format}. Pass each under its own name.")
    return matrix


def as_tensor(x: object) -> QArray | jax.Array | np.ndarray | np.generic:
    """`x` as a file holds it: in native byte order, and plain if it is an unscaled wide float."""
    if isinstance(x, QArray):
        wide = x.format.element.wide if isinstance(x.format.element, Float) else None
        return np.asarray(x).astype(wide) if wide and not x.format.scale else x
    if not isinstance(x, jax.Array | np.ndarray | np.generic):
        raise ValueError(
            f"it is {brief(x)}, not an array or a QArray. Pass a flat mapping from names to these."
        )
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))


def in_shards(items: Iterable[T], size: Callable[[T], int], limit: float) -> Iterator[list[T]]:
    """Groups items in order into shards of at most `limit` bytes. A larger item is on its own."""
    shard: list[T] = []
    held = 0
    for item in items:
        if shard and held + size(item) > limit:
            yield shard
            shard, held = [], 0
        shard.append(item)
        held += size(item)
    yield shard


def check_arguments(path: Any, tensors: Any, facts: Any, what: str, limit: Any) -> None:
    """Raises for arguments of `write` that have the wrong kind or order."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"write takes the path first, then the tensors, but got {brief(path)}.")
    for name, value in (("tensors", tensors), (what, facts)):
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise TypeError(f"{name} must be a mapping with strings as keys, not {brief(value)}.")
    if not isinstance(limit, int | float | np.integer) or not limit > 0:
        raise ValueError(f"max_shard_bytes must be a number above 0, but got {limit!r}.")
