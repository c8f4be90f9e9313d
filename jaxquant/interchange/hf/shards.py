"""A folder's raw tensors, across its safetensors files."""

import functools
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from jaxquant._util.warnings import explained
from jaxquant.formats import tensorfile
from jaxquant.interchange.checkpoint import Entry, blaming, check_downloaded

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


def _open(path: Path) -> dict[str, Entry]:
    with blaming("read", path):
        check_downloaded(path)
        with explained("it "):
            reader = tensorfile.Reader(path)
    entries = {}
    for name, (_, dtype, shape) in reader.entries.items():
        size, load = math.prod(shape) * dtype.itemsize, functools.partial(reader.read, name)
        entries[name] = Entry(path, shape, dtype, None, size, load)
    return entries


def _indexed(index: Path) -> Iterator[tuple[str, Entry]]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(x, str) for x in places.values()):
        raise ValueError(f"Cannot read {index}: it has no weight_map from tensors to files.")
    opened: dict[str, dict[str, Entry]] = {}
    for name, shard in places.items():
        with blaming("read", index, name):
            # Only the name is judged: in a model hub's cache, every file is a link out of it.
            if PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts:
                raise ValueError(f"its shard {shard!r} lies outside the folder")
            if shard.endswith(_PICKLES):
                raise ValueError(f"its shard {shard} {_PICKLED}")
            if shard not in opened:
                if not (index.parent / shard).is_file():
                    raise ValueError(f"its shard {shard} is missing")
                with explained("its shard is unusable. "):
                    opened[shard] = _open(index.parent / shard)
            if name not in opened[shard]:
                raise ValueError(f"its shard {shard} does not hold it")
        yield name, opened[shard][name]
    for entries in opened.values():
        yield from ((name, entry) for name, entry in entries.items() if name not in places)


def _find(folder: Path) -> Iterable[tuple[str, Entry]]:
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    indices = [name for name in names if name.endswith(".safetensors.index.json")]
    found = [name for name in names if name.endswith(".safetensors")]
    if SINGLE not in found and (INDEX in indices or len(indices) == 1):
        return _indexed(folder / (INDEX if INDEX in indices else indices[0]))
    if SINGLE in found or (len(found) == 1 and not PART.fullmatch(found[0])):
        return sorted(_open(folder / (SINGLE if SINGLE in found else found[0])).items())
    fault = "it has no safetensors file"
    if found:
        fault = f"it has {found[0]}, but neither {SINGLE} nor {INDEX}"
    elif pickles := [name for name in names if name.endswith(_PICKLES)]:
        fault = f"{pickles[0]} {_PICKLED}"
    elif any(name.endswith(".gguf") for name in names):
        fault += ". For its GGUF files, use interchange.gguf.read"
    raise ValueError(f"Cannot read {folder}: {fault}.")


class Shards(dict[str, Entry]):
    """Raw tensors by name. `free` holds the names that no quantized weight has taken yet."""

    def __init__(self, folder: Path) -> None:
        if folder.is_file():
            fault = _PICKLED if folder.suffix in _PICKLES else "is a file. Give its folder"
            raise ValueError(f"Cannot read {folder}: it {fault}.")
        super().__init__(_find(folder))
        self.free = dict.fromkeys(self)
