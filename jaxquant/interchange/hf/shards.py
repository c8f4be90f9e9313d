"""A folder's raw tensors, across its safetensors files."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from jaxquant.formats import tensorfile
from jaxquant.interchange.checkpoint import blaming, check_downloaded

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PART = re.compile(r".*-\d{5}-of-\d{5}\.safetensors")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_PICKLED = "is pickled, and opening it could run any code. Convert it to safetensors"


def read_json(path: Path) -> dict[str, Any]:
    with blaming("read", path):
        try:
            record = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON: {error}") from None
        if not isinstance(record, dict):
            raise ValueError("it is not a JSON object")
    return record


def _open(path: Path) -> tensorfile.Reader:
    with blaming("read", path):
        check_downloaded(path)
        try:
            return tensorfile.Reader(path)
        except ValueError as error:
            raise ValueError(f"it {error}") from None


def _indexed(index: Path) -> Iterator[tuple[str, Path, tensorfile.Reader]]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(x, str) for x in places.values()):
        raise ValueError(f"Cannot read {index}: it has no weight_map from tensors to files.")
    readers: dict[str, tensorfile.Reader] = {}
    for name, shard in places.items():
        with blaming("read", index, name):
            # Only the name is judged: in a model hub's cache, every file is a link out of it.
            if PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts:
                raise ValueError(f"its shard {shard!r} lies outside the folder")
            if shard.endswith(_PICKLES):
                raise ValueError(f"its shard {shard} {_PICKLED}")
            if shard not in readers:
                if not (index.parent / shard).is_file():
                    raise ValueError(f"its shard {shard} is missing")
                try:
                    readers[shard] = _open(index.parent / shard)
                except ValueError as error:
                    raise ValueError(f"its shard is unusable. {error}") from None
            if name not in readers[shard].entries:
                raise ValueError(f"its shard {shard} does not hold it")
        yield name, index.parent / shard, readers[shard]
    for shard, reader in readers.items():
        yield from ((n, index.parent / shard, reader) for n in reader.entries if n not in places)


def _find(folder: Path) -> Iterator[tuple[str, Path, tensorfile.Reader]]:
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    indices = [name for name in names if name.endswith(".safetensors.index.json")]
    found = [name for name in names if name.endswith(".safetensors")]
    if SINGLE not in found and (INDEX in indices or len(indices) == 1):
        return _indexed(folder / (INDEX if INDEX in indices else indices[0]))
    if SINGLE in found or (len(found) == 1 and not PART.fullmatch(found[0])):
        path = folder / (SINGLE if SINGLE in found else found[0])
        reader = _open(path)
        return ((name, path, reader) for name in sorted(reader.entries))
    fault = "it has no safetensors file"
    if found:
        fault = f"it has {found[0]}, but neither {SINGLE} nor {INDEX}"
    elif pickles := [name for name in names if name.endswith(_PICKLES)]:
        fault = f"{pickles[0]} {_PICKLED}"
    elif any(name.endswith(".gguf") for name in names):
        fault += ". For its GGUF files, use interchange.gguf.read"
    raise ValueError(f"Cannot read {folder}: {fault}.")


class Shards:
    """Raw tensors by name. `free` holds the names that no quantized weight has taken yet."""

    def __init__(self, folder: Path) -> None:
        if folder.is_file():
            fault = _PICKLED if folder.suffix in _PICKLES else "is a file. Give its folder"
            raise ValueError(f"Cannot read {folder}: it {fault}.")
        self._places = {name: (path, reader) for name, path, reader in _find(folder)}
        self.free = dict.fromkeys(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def file(self, name: str) -> Path:
        return self._places[name][0]

    def entry(self, name: str) -> tensorfile.TensorInfo:
        return self._places[name][1].entries[name]

    def nbytes(self, name: str) -> int:
        return math.prod(self.entry(name).shape) * self.entry(name).dtype.itemsize

    def read(self, name: str) -> np.ndarray:
        return self._places[name][1].read(name)
