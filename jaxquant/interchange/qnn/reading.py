"""Opens any file of encodings, telling the layouts apart by their structure."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np

from jaxquant._util.types import Json
from jaxquant._util.warnings import explained, some, warn
from jaxquant.interchange.qnn import dumps, labels, legacy, modern
from jaxquant.interchange.qnn.encodings import Encodings
from jaxquant.interchange.qnn.params import QuantizeParams
from jaxquant.interchange.qnn.records import Record, folded, load, pairs, shown

_SECTIONS = {"activation_encodings": "activation", "param_encodings": "parameter"}
_TENSOR_LISTS = ("graphInputs", "graphOutputs", "updateableTensors")
_NEWEST = (2, 1)


class _Mention(NamedTuple):
    """One mention of a tensor. `parse` gives None if it is not quantized."""

    name: str
    role: str
    parse: Callable[[], QuantizeParams | None]
    graph: str = ""


@dataclasses.dataclass
class _Parser:
    readings: legacy.Readings
    graph: str | None
    layout: str = ""
    moved: list[str] = dataclasses.field(default_factory=list)

    def entries(self, document: Json) -> Iterator[_Mention]:
        root = Record(document, "the file")
        sections = [key for key in _SECTIONS if key in root]
        if sections or isinstance(root.get("encodings"), list):
            self.layout = "encodings"
            notes = labels.of_file(root)
            for key in (*sections, "encodings"):
                for entry in self._section(root.get(key, []), key, _SECTIONS.get(key, "")):
                    yield _with_label(entry, notes[entry.name]) if entry.name in notes else entry
        elif isinstance(root.get("graph"), tuple) and "tensors" in root.record("graph"):
            self.layout = "net"
            for name, tensor in pairs(root.record("graph").get("tensors"), "'tensors'"):
                yield _Mention(name, "", functools.partial(self._tensor, name, tensor))
        elif isinstance(root.get("info"), tuple) and "graphs" in root.record("info"):
            self.layout = "context binary"
            yield from self._context(root.record("info"))
        elif tensors := [(name, value) for name, value in document if _has_items(value)]:
            self.layout = "bare"
            # Beside the tensors there may be notes, but no other list of objects.
            tensors = [(name, x) for name, x in document if _has_items(x) or _is_list_of_objects(x)]
            yield from self._section(tuple(tensors), "the file", "parameter")
        else:
            raise ValueError(
                "it has none of 'encodings', 'param_encodings', 'activation_encodings', "
                "'graph.tensors' and 'info.graphs', and no tensor's name with a list of encodings."
            )

    def _section(self, section: Json, key: str, role: str) -> Iterator[_Mention]:
        if isinstance(section, list):
            for index, value in enumerate(section):
                with explained(f"in entry {index} of {key!r}, "):
                    name = (entry := Record(value)).name()
                yield _Mention(name, role, functools.partial(self._named, entry))
            return
        for name, value in pairs(section, repr(key)):
            members = value if isinstance(value, tuple) else ()
            ports = [(k, v) for k, v in members if folded(k) in ("input", "output")]
            if isinstance(value, str) and name.startswith(("_", "#", "//", "comment")):
                continue
            if not ports:
                yield self._items(name, role, value)
            for port, slots in ports:
                self.layout = "torch encodings"
                slots = tuple(enumerate(slots)) if isinstance(slots, list) else slots
                for slot, items in pairs(slots, f"{port!r} of {name!r}"):
                    if str(slot).strip().isdigit() or isinstance(items, tuple | list):
                        yield self._items(f"{name}.{folded(port)}.{slot}", role, items)

    def _items(self, name: str, role: str, items: Json) -> _Mention:
        return _Mention(name, role, functools.partial(legacy.from_items, items, self.readings))

    def _named(self, entry: Record) -> QuantizeParams:
        if any(field in entry for field in ("output_dtype", "y_scale", "per_channel_float_scale")):
            return modern.from_entry(entry)
        return legacy.from_entry(entry, self.readings)

    def _tensor(self, name: str, tensor: Json) -> QuantizeParams | None:
        params, moved = dumps.from_tensor(tensor if isinstance(tensor, Record) else Record(tensor))
        self.moved += [name] * moved
        return params

    def _context(self, info: Record) -> Iterator[_Mention]:
        graphs = [_inner(graph, "each graph") for graph in info.items("graphs")]
        names = [str(graph.get("graphName", "")) for graph in graphs]
        if self.graph is not None and self.graph not in names:
            raise ValueError(f"it has no graph {self.graph!r}. Its graphs are {some(names)}.")
        lists = [("", "contextTensors", info)] + [
            (name, key, graph)
            for name, graph in zip(names, graphs, strict=True)
            for key in _TENSOR_LISTS
            if self.graph in (None, name)
        ]
        for graph_name, key, owner in lists:
            for index, value in enumerate(owner.items(key, [])):
                with explained(f"in entry {index} of {key!r}, "):
                    name = (tensor := _inner(value, "each tensor")).name()
                yield _Mention(name, "", functools.partial(self._tensor, name, tensor), graph_name)


def _with_label(entry: _Mention, label: Json) -> _Mention:
    return entry._replace(parse=lambda: (p := entry.parse()) and labels.labelled(p, label))


def _inner(value: Json, what: str) -> Record:
    record = Record(value, what)
    return record.record("info") if "info" in record else record


def _is_list_of_objects(value: Json) -> bool:
    return isinstance(value, list) and any(isinstance(item, tuple) for item in value)


def _has_items(value: Json) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, tuple) and any(folded(k) in ("bitwidth", "scale") for k, _ in first)


def _version(document: Json, layout: str) -> str | None:
    """The stated version. It decides nothing, except that a newer major one is refused."""
    if "encodings" not in layout:
        return None
    version = str(Record(document).get("version", "0.4.0")).strip()
    match = re.match(r"[vV]?([0-9]{1,9})(?:\.([0-9]{1,9}))?", version)
    if match and int(match[1]) > _NEWEST[0]:
        raise ValueError(f"its 'version' is {shown(version)}, but the newest known is 2.1.0.")
    return version


def _check_choice(name: str, value: Json, *choices: str) -> None:
    if value is not None and value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def _collect(
    entries: Iterator[_Mention], duplicates: str | None
) -> Mapping[str, tuple[_Mention, QuantizeParams | None]]:
    found: dict[str, tuple[_Mention, QuantizeParams | None]] = {}
    for entry in entries:
        with explained(f"in tensor {entry.name!r}, "), np.errstate(all="ignore"):
            params = entry.parse()
        if params is not None:
            vars(params)["name"] = entry.name
        earlier, other = found.setdefault(entry.name, (entry, params))
        if other is params or duplicates == "first":
            continue
        if duplicates == "last":
            found[entry.name] = entry, params
        elif other != params:
            remedy = "Pass duplicates='first' or duplicates='last'."
            if earlier.graph != entry.graph and earlier.graph:
                remedy = f"Pass graph={earlier.graph!r} or graph={entry.graph!r}."
            raise ValueError(
                f"tensor {entry.name!r} appears twice with different values, as {other} and as "
                f"{params}. {remedy}"
            )
    return found


def read(
    path: str | os.PathLike[str],
    *,
    symmetric_zero: Literal["signed", "unsigned"] | None = None,
    positive_offset: Literal["zero_point", "offset"] | None = None,
    duplicates: Literal["first", "last"] | None = None,
    graph: str | None = None,
) -> Encodings:
    """Maps the name of each quantized tensor in a file to its `QuantizeParams`.

    It opens AIMET's and QAIRT's encodings from 0.4.0 to 2.1.0, their `_torch` and bare layouts,
    `*_net.json`, and dumps of context binaries, up to 4 GiB. The keywords
    settle ambiguities, and are needed only when an error asks for them.

    Args:
        path: The file.
        symmetric_zero: The codes of a symmetric entry with offset 0.
        positive_offset: What a positive offset is, in an entry that has no `min` to tell by.
        duplicates: Which to keep, of two different entries with one name.
        graph: The one graph of a context binary to read.

    Raises:
        ValueError: If the file is malformed or ambiguous. It names the file, tensor and field.

    Example:
        >>> import pathlib, tempfile
        >>> text = '{"encodings": [{"name": "x", "output_dtype": "uint8", "y_scale": 0.5}]}'
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "model.encodings")
        ...     _ = path.write_text(text)
        ...     read(path)["x"]
        QuantizeParams(SCALE_OFFSET, UFIXED_POINT_8, scale=0.5, offset=0)
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"read takes the path of a file, but got {type(path).__name__}.")
    _check_choice("symmetric_zero", symmetric_zero, "signed", "unsigned")
    _check_choice("positive_offset", positive_offset, "zero_point", "offset")
    _check_choice("duplicates", duplicates, "first", "last")
    source = os.fsdecode(path)
    reader = _Parser(legacy.Readings(symmetric_zero, positive_offset), graph)
    with explained(f"Cannot read {source}: "):
        document = load(path)
        found = _collect(reader.entries(document), duplicates)
        version = _version(document, reader.layout)
        if graph is not None and reader.layout != "context binary":
            raise ValueError("graph= applies only to dumps of context binaries.")
    if reader.moved:
        warn(
            f"In {source}, the signed tensors {some(reader.moved)} have the offsets of unsigned "
            "codes. They were converted, so the levels are those from `minimum` to `maximum`."
        )
    return Encodings(
        {name: params for name, (_, params) in found.items() if params is not None},
        source=source,
        layout=reader.layout,
        version=version,
        roles={name: entry.role for name, (entry, _) in found.items() if entry.role},
        unquantized=tuple(name for name, (_, params) in found.items() if params is None),
    )
