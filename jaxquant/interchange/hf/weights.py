"""A folder's raw tensors, across its safetensors files, and weights that are made of several."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant._util.types import Shape
from jaxquant._util.warnings import explained
from jaxquant.formats import Format, Grid, QArray, Scale, blocks, tensorfile
from jaxquant.formats.format import Block
from jaxquant.formats.layout import Layout
from jaxquant.formats.scales import scale_type_of
from jaxquant.interchange.checkpoint import Entry, blaming, check_downloaded, packed_array
from jaxquant.interchange.hf.settings import FLOATS, read_json

Arrays = dict[str, np.ndarray]
Read = Callable[[], np.ndarray]
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PART = re.compile(r".*-\d{5}-of-\d{5}\.safetensors")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_PICKLED = "is pickled, and opening it could run any code. Convert it to safetensors"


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


def raw_tensors(folder: Path) -> dict[str, Entry]:
    if folder.is_file():
        fault = _PICKLED if folder.suffix in _PICKLES else "is a file. Give its folder"
        raise ValueError(f"Cannot read {folder}: it {fault}.")
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    indices = [name for name in names if name.endswith(".safetensors.index.json")]
    found = [name for name in names if name.endswith(".safetensors")]
    if SINGLE not in found and (INDEX in indices or len(indices) == 1):
        return dict(_indexed(folder / (INDEX if INDEX in indices else indices[0])))
    if SINGLE in found or (len(found) == 1 and not PART.fullmatch(found[0])):
        return _open(folder / (SINGLE if SINGLE in found else found[0]))
    fault = "it has no safetensors file"
    if found:
        fault = f"it has {found[0]}, but neither {SINGLE} nor {INDEX}"
    elif pickles := [name for name in names if name.endswith(_PICKLES)]:
        fault = f"{pickles[0]} {_PICKLED}"
    elif any(name.endswith(".gguf") for name in names):
        fault += ". For its GGUF files, use interchange.gguf.read"
    raise ValueError(f"Cannot read {folder}: {fault}.")


@dataclasses.dataclass
class PackedWeight:
    """Collects the parts of one quantized weight from a folder's `raw` tensors.

    Attributes:
        name: Its name in the float checkpoint.
        model_dtype: The type that the config gives to the model.
        transposed: Whether the float checkpoint holds it as (in, out), unlike its codes.
        activations: The format that its inputs are rounded to, if any.
        static: Their static parameters, if any.
        taken: The names of its raw tensors.
    """

    raw: Mapping[str, Entry]
    name: str
    model_dtype: np.dtype
    transposed: bool
    activations: Format | None = None
    static: Grid | None = None
    taken: list[str] = dataclasses.field(default_factory=list)

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def ending(self) -> str:
        """What follows the module in the weight's name: ".weight", or "" for stacked experts."""
        return self.name.removeprefix(self.module)

    def has(self, suffix: str) -> bool:
        return self.module + suffix in self.raw

    def take(self, suffix: str, dtypes: tuple[str, ...], *shapes: Shape) -> Entry:
        """The tensor named by the module and a suffix, which must have a given type and shape."""
        name = self.module + suffix
        if name not in self.raw:
            raise ValueError(f"the config calls for the tensor {name!r}, which is missing")
        raw = self.raw[name]
        if dtypes and raw.dtype.name not in dtypes:
            raise ValueError(f"the config calls for {name!r} in {dtypes[0]}, but it is {raw.dtype}")
        if shapes and raw.shape not in shapes:
            raise ValueError(
                f"the config calls for {name!r} of shape {shapes[0]}, but it has {raw.shape}"
            )
        self.taken.append(name)
        return raw

    def take_matrix(self, suffix: str, dtypes: tuple[str, ...], most: int = 2) -> Entry:
        raw = self.take(suffix, dtypes)
        if not 2 <= len(raw.shape) <= most or 0 in raw.shape:
            raise ValueError(f"{self.module + suffix!r} has shape {raw.shape}, and is no matrix")
        return raw

    def take_blocks(
        self, suffix: str, dtypes: tuple[str, ...], shape: Shape, block: Block
    ) -> Entry:
        """Takes a tensor with one value per block. Trailing axes of size 1 may be missing."""
        full = blocks.counts(shape, block)
        shorter = [full[:n] for n in range(len(full)) if set(full[n:]) == {1}]
        return self.take(suffix, dtypes, full, *shorter)

    def take_scales(
        self, suffix: str, dtypes: tuple[str, ...], shape: Shape, block: Block
    ) -> tuple[Scale, Read]:
        """Takes block scales, and returns their `Scale` and a reader. uint8 is read as E8M0."""
        raw = self.take_blocks(suffix, dtypes, shape, block)
        dtype = jnp.float8_e8m0fnu if raw.dtype == np.uint8 else raw.dtype
        return Scale(block, scale_type_of(dtype)), lambda: raw.load().view(dtype)

    def take_scalar(self, suffix: str, dtypes: tuple[str, ...] = FLOATS) -> np.ndarray:
        """Takes and loads a tensor of one value: a static scale or zero point of the inputs."""
        value = self.take(suffix, dtypes, (1,), (), (1, 1)).load().reshape(())
        if dtypes == FLOATS and not 0 < float(value) < np.inf:
            raise ValueError(f"{self.module + suffix!r} is {value}, which is no scale")
        return value.astype(np.float32) if dtypes == FLOATS else value

    def entry(
        self, format: Format, shape: Shape, dtype: DTypeLike | None = None, **parts: Read | None
    ) -> Entry:
        """The `Entry` that loads this weight, whose codes have the shape (..., out, in).

        `parts` read its `QArray`'s arrays, by name. `dtype` is what the method's own tool decodes
        to, if not the model's type. A float32 model keeps float32.
        """
        dtype = self.model_dtype if dtype is None or self.model_dtype == np.float32 else dtype
        layout = Layout.identity(shape)
        if self.transposed:
            *lead, n, k = shape
            layout = Layout.identity((*lead, k, n)).transpose((*range(len(lead)), -1, -2))

        def load() -> QArray:
            arrays, own = {name: read() for name, read in parts.items() if read}, format
            if (arrays["scale"].astype(np.float32) < 0).any():
                own = rescaled(format, rule="signed")
            return packed_array(own, layout, dtype, **arrays)

        file, size = self.raw[self.taken[0]].file, sum(self.raw[name].nbytes for name in self.taken)
        return Entry(file, layout.shape, np.dtype(dtype), format, size, load)


def rescaled(format: Format, **changes: Any) -> Format:
    assert format.scale is not None
    return dataclasses.replace(format, scale=dataclasses.replace(format.scale, **changes))
