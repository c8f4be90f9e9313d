"""Saving and loading parameters and plans, as safetensors.

The file's metadata holds a version and, as JSON, the tree with each array replaced by the name
and checksum of its tensor. Nothing is pickled, and a file cannot cause an import or a call.
"""

import dataclasses
import enum
import json
import numbers
import os
import zlib
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxquant._util import files
from jaxquant._util.types import Json, PyTree
from jaxquant._util.warnings import explained, some
from jaxquant.api import sharding
from jaxquant.formats import Format, tensorfile
from jaxquant.formats.layout import Layout
from jaxquant.formats.prepared import Prepared
from jaxquant.interpreter.staging.objects import arrays_in
from jaxquant.plan import Plan
from jaxquant.precision import ContractionPrecision
from jaxquant.tracking.leaves import is_prepared

# The version that is written. All up to it are read.
_VERSION = 3
_VERSION_KEY, _TREE_KEY, _CHECKSUM_KEY = "jaxquant.version", "jaxquant.tree", "jaxquant.crc32"

Key = str | int | float | bool | None
KeyPath = tuple[Key, ...]


def _plain_key(entry: Any) -> Key:
    key = next((getattr(entry, a) for a in ("key", "idx", "name") if hasattr(entry, a)), entry)
    return key if key is None or type(key) in (str, int, float, bool) else str(key)


def _children(node: PyTree) -> list[tuple[Key, PyTree]] | None:
    """The entries of a pytree's top level, or None for a leaf."""
    if type(node) is dict:  # In its own order, which flattening would sort.
        return [(_plain_key(jax.tree_util.DictKey(key)), child) for key, child in node.items()]
    pairs, _ = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    if pairs and not pairs[0][0]:
        return None
    return [(_plain_key(path[0]), child) for path, child in pairs]


def _spell(path: KeyPath) -> str:
    return "/".join(map(str, path)) or "value"


def _tree_checksum(text: str, version: int) -> int:
    return zlib.crc32(text.encode(), version if version > 2 else 0)


def _checksum(x: np.ndarray) -> int:
    kind = f"{tensorfile.CODES[x.dtype]}{list(x.shape)}"
    return zlib.crc32(files.as_bytes(x).data, zlib.crc32(kind.encode()))


def _holds_data(leaf: object) -> bool:
    """Whether a leaf that cannot be stored is more than a function or a setting."""
    if isinstance(leaf, type | enum.Enum):
        return False
    values = isinstance(leaf, numbers.Number | Collection) or hasattr(leaf, "__array__")
    return values or bool(arrays_in(leaf))


class _Writer:
    """Turns a tree into records, and collects its arrays."""

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self.scattered = False
        self.lost: list[KeyPath] = []
        self._seen: dict[int, tuple[object, Json]] = {}

    def array(self, x: Any, path: KeyPath) -> Json:
        """One array under several keys is stored once."""
        if id(x) not in self._seen:
            self._seen[id(x)] = x, self._new_array(x, path)
        return self._seen[id(x)][1]

    def _new_array(self, x: Any, path: KeyPath) -> Json:
        name, record = _spell(path), dict[str, Json](kind="array")
        if isinstance(x, jax.Ref):
            record["ref"], x = True, x[...]
        if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise TypeError(f"Cannot save {name}: it has no values. Call save outside of jit.")
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            record["key"], x = str(jax.random.key_impl(x)), jax.random.key_data(x)
        if isinstance(x, jax.Array) and not x.is_fully_addressable:
            self.scattered, x = True, multihost_utils.process_allgather(x, tiled=True)
        x = np.asarray(x)
        x = x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))
        if x.dtype not in tensorfile.CODES:
            if not jnp.issubdtype(x.dtype, jnp.number) or x.dtype.kind in "mM":
                raise TypeError(f"Cannot save {name}: it holds {x.dtype}, not numbers.")
            record["dtype"] = x.dtype.name
            x = files.as_bytes(x).reshape(*x.shape, x.itemsize)
        while name in self.tensors or name == tensorfile.METADATA:
            name += "'"
        self.tensors[name] = x
        return record | {"tensor": name, "crc32": _checksum(x)}

    def record(self, x: PyTree, path: KeyPath = ()) -> Json:
        if isinstance(x, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | jax.Ref):
            return self.array(x, path)
        if type(x) is complex:
            return {"kind": "complex", "value": [x.real, x.imag]}
        if x is None or type(x) in (bool, int, float, str):
            return {"kind": "value", "value": x}
        if isinstance(x, Prepared):
            names = [field.name for field in dataclasses.fields(x)]  # type: ignore[arg-type]
            fields = {name: self.record(getattr(x, name), (*path, name)) for name in names}
            return {"kind": "prepared", "class": type(x).__name__, "fields": fields}
        if isinstance(x, Plan):
            plan, arrays = x.to_dict()
            tensors = {name: self.array(array, (*path, name)) for name, array in arrays.items()}
            return {"kind": "plan", "plan": plan, "arrays": tensors}
        if isinstance(x, Layout):
            return {"kind": "layout", "shape": x.shape, "axes": x.axes}
        if isinstance(x, ContractionPrecision):
            return {"kind": "precision", "plan": Plan(x).to_dict()[0]}
        if isinstance(x, Format | np.dtype):
            return {"kind": "format" if isinstance(x, Format) else "dtype", "name": str(x)}
        if (children := _children(x)) is None:
            if _holds_data(x):
                self.lost.append(path)
            return {"kind": "omitted", "type": type(x).__name__}
        kind = type(x).__name__ if type(x) in (list, tuple) else "dict"
        items = [[key, self.record(child, (*path, key))] for key, child in children]
        if len(dict(children)) < len(children):
            raise ValueError(f"Cannot save {_spell(path)}: two of its keys read the same.")
        return {"kind": kind, "items": items}


def save(path: str | os.PathLike[str], tree: PyTree) -> None:
    """Writes parameters, prepared or not, and plans to one safetensors file, atomically.

    One array under several keys is stored once. If arrays span several processes, call it in all
    of them: the first one writes.

    Args:
        path: The file to write or replace.
        tree: Any pytree. Leaves that are not data, such as an Equinox model's activation
            functions, are left out, and `load` takes them from its `like`.

    Raises:
        TypeError: Before anything is written, if a leaf holds data and is no pytree.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(f"{folder}/plan.safetensors", Plan("int8", min_flops=100))
        ...     load(f"{folder}/plan.safetensors")
        Plan('int8', min_flops=100)
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the path first, then the tree, not a {type(path).__name__}.")
    writer = _Writer()
    record = writer.record(tree)
    if writer.lost:
        raise TypeError(
            f"Cannot save {some(writer.lost, _spell)}: save stores arrays, Python's numbers and "
            "strings, and pytrees of them, and would lose the data in any other object. Convert "
            "each to one of those, or register its class with jax.tree_util.register_dataclass."
        )
    if record["kind"] == "omitted":
        raise TypeError(f"Cannot save a {record['type']}: it is no array, Plan or pytree.")
    text = json.dumps(record, separators=(",", ":"))
    checksum = _tree_checksum(text, _VERSION)
    metadata = {_VERSION_KEY: str(_VERSION), _TREE_KEY: text, _CHECKSUM_KEY: str(checksum)}

    def write() -> None:
        with files.replacing(path) as draft:
            tensorfile.write(draft, writer.tensors, metadata)

    sharding.once(write) if writer.scattered else write()


def _array(record: Json, reader: tensorfile.Reader) -> np.ndarray | jax.Array:
    x = reader.read(record["tensor"])
    if _checksum(x) != record["crc32"]:
        raise ValueError(f"the tensor {record['tensor']!r} does not match its checksum")
    if "dtype" in record:
        x = x.reshape(-1).view(jnp.dtype(record["dtype"])).reshape(x.shape[:-1])
    if "key" in record:
        return jax.random.wrap_key_data(jnp.asarray(x), impl=record["key"])
    return x


def _restore(record: Json, reader: tensorfile.Reader) -> PyTree:
    """Reads a leaf, or a field of one, to the host."""
    match record["kind"]:
        case "array":
            return _array(record, reader)
        case "value":
            return record["value"]
        case "complex":
            return complex(*record["value"])
        case "prepared":
            fields = {name: _restore(field, reader) for name, field in record["fields"].items()}
            classes: dict[str, type] = {cls.__name__: cls for cls in Prepared.__subclasses__()}
            return classes[record["class"]](**fields)
        case "plan":
            arrays = {name: _array(array, reader) for name, array in record["arrays"].items()}
            return Plan.from_dict(record["plan"], arrays)
        case "precision":
            return Plan.from_dict(record["plan"], {}).rules[0][1]
        case "layout":
            axes = tuple(tuple((size, stride) for size, stride in axis) for axis in record["axes"])
            return Layout(tuple(record["shape"]), axes)
        case "format":
            return Format.parse(record["name"])
        case "dtype":
            return jnp.dtype(record["name"])
        case "tuple":
            return tuple(_restore(child, reader) for _, child in record["items"])
    raise KeyError(record["kind"])


class _Loader:
    """Reads one leaf at a time, and puts it where the model at its path lies.

    Attributes:
        leaves: Those that it has read, by path. As in any pytree, None is no leaf.
        omitted: The paths of those that were not data.
    """

    def __init__(self, reader: tensorfile.Reader, models: Mapping[KeyPath, PyTree]) -> None:
        self._reader, self._models = reader, models
        self._placed: dict[Hashable, PyTree] = {}
        self.leaves: dict[KeyPath, PyTree] = {}
        self.omitted: list[KeyPath] = []

    def tree(self, record: Json, path: KeyPath = ()) -> PyTree:
        kind = record["kind"]
        if kind in ("dict", "list", "tuple"):
            items = {key: self.tree(child, (*path, key)) for key, child in record["items"]}
            return {"dict": items, "list": [*items.values()], "tuple": (*items.values(),)}[kind]
        if kind == "omitted":
            self.omitted.append(path)
        elif kind in ("array", "prepared"):
            self.leaves[path] = self._place(record, self._models.get(path))
        elif (leaf := _restore(record, self._reader)) is not None:
            self.leaves[path] = leaf
        return self.leaves.get(path)

    def _place(self, record: Json, model: PyTree) -> PyTree:
        tie = json.dumps(record), sharding.shardings_of(model)
        if tie not in self._placed:
            x = sharding.placed(_restore(record, self._reader), model)
            # An array that stayed in NumPy has 64 bits, which no reference could hold here.
            as_ref = record.get("ref") and isinstance(x, jax.Array)
            self._placed[tie] = jax.new_ref(x) if as_ref else x
        return self._placed[tie]

    def matched(self) -> list[PyTree]:
        """The leaf for each model in turn. Where none was stored, that is the model itself."""
        stored = {*self.leaves, *self.omitted}
        missing = [path for path in self._models if path not in stored]
        extra = [path for path in self.leaves if path not in self._models]
        if missing or extra:
            faults = [f"it lacks {some(missing, _spell)}"] * bool(missing)
            faults += [f"it also has {some(extra, _spell)}"] * bool(extra)
            raise ValueError(f"does not match like: {'; '.join(faults)}.")
        for path, x in self.leaves.items():
            shape, needed = getattr(x, "shape", ()), getattr(self._models[path], "shape", None)
            if needed is not None and shape != needed:
                raise ValueError(f"has {_spell(path)} of shape {shape}, but like has {needed}.")
        return [self.leaves.get(path, model) for path, model in self._models.items()]


def _read(reader: tensorfile.Reader, like: PyTree) -> PyTree:
    version = str(reader.metadata.get(_VERSION_KEY, ""))
    if not version.isdecimal() or int(version) < 1:
        raise ValueError(
            "is a safetensors file that jaxquant did not write. Read it with the safetensors "
            "package, and pass its weights to quantize_weights."
        )
    if int(version) > _VERSION:
        raise ValueError(
            f"has format version {version}, newer than the {_VERSION} that this jaxquant reads. "
            "Upgrade jaxquant."
        )
    pairs, structure = jax.tree.flatten_with_path(like, is_prepared)
    loader = _Loader(reader, {tuple(map(_plain_key, path)): leaf for path, leaf in pairs})
    try:
        text = reader.metadata[_TREE_KEY]
        if str(_tree_checksum(text, int(version))) != reader.metadata[_CHECKSUM_KEY]:
            raise ValueError("its description does not match its checksum")
        tree = loader.tree(json.loads(text))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(f"is damaged or cannot be used here: {cause}.") from None
    if like is not None:
        return jax.tree.unflatten(structure, loader.matched())
    if loader.omitted:
        omitted = some(loader.omitted, _spell)
        raise ValueError(
            f"was saved without {omitted}, which are not data. Pass the model as like."
        )
    return tree


def load(path: str | os.PathLike[str], like: PyTree = None) -> PyTree:
    """Reads what `save` wrote, bit for bit.

    Args:
        path: The file.
        like: A tree with the same key paths and shapes, such as the float model. It gives the
            result its classes, its shardings, and the leaves that were not data. Arrays may be
            `jax.ShapeDtypeStruct`s. Without it, containers other than lists and tuples come
            back as dicts.

    Raises:
        ValueError: If the file is truncated, damaged, foreign or newer, or does not match `like`.

    Example:
        >>> import collections, tempfile
        >>> Layer = collections.namedtuple("Layer", "bias")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(file := f"{folder}/layer.safetensors", Layer(jnp.ones(1)))
        ...     load(file), load(file, like=Layer(jnp.zeros(1)))
        ({'bias': Array([1.], dtype=float32)}, Layer(bias=Array([1.], dtype=float32)))
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"load takes the path first, then like, not a {type(path).__name__}.")
    with explained(f"{os.fspath(path)} "):
        return _read(tensorfile.Reader(path), like)
