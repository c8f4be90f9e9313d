"""Opens any file of encodings as `Encodings`, telling the layouts apart by their structure."""

import dataclasses
import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple, NoReturn

import numpy as np

from jaxquant._util import tables
from jaxquant._util.types import Json
from jaxquant._util.warnings import explained, some, warn
from jaxquant.formats import Format, Integer, QuantizationEncoding, elements
from jaxquant.interchange.qnn import dumps, legacy, modern
from jaxquant.interchange.qnn.params import QuantizeParams, element_fields
from jaxquant.interchange.qnn.records import Record, folded, load, pairs, shown
from jaxquant.interchange.qnn.structs import TensorType, family

SECTIONS = {"activation_encodings": "activation", "param_encodings": "parameter"}
# AIMET's files have no field for QNN's MAPPED encodings. An entry holds such a tensor's levels, so
# that any tool can read it. A note under this key labels it with its encoding and mapping.
NOTE, NOTE_VERSION = "jaxquant", 1
# The values of the arguments of `read` that settle an ambiguity.
CHOICES = {
    "symmetric_zero": ("signed", "unsigned"),
    "positive_offset": ("zero_point", "offset"),
    "duplicates": ("first", "last"),
}
_TENSOR_LISTS = ("graphInputs", "graphOutputs", "updateableTensors")
_HEADER = ("tensor", "role", "encoding", "codes", "axis", "block", "scales", "scale", "offset")


def span(values: np.ndarray | tuple[()]) -> str:
    """One value, or the least and the largest of several."""
    if np.size(values) == 0:
        return ""
    ends = (np.min(values).item(), np.max(values).item())
    return " to ".join(dict.fromkeys(f"{x:.6g}" if isinstance(x, float) else str(x) for x in ends))


def _row(p: QuantizeParams) -> list[object]:
    codes = str(Format(p.element, None)).replace(":unscaled", "")
    if p.encoding is None:
        return ["(float)", codes, *[""] * 5]
    block = p.block_size
    sizes = "x".join(str(n or "all") for n in block) if isinstance(block, tuple) else block
    axis = "?" if p.axis is None and p.scales.size > 1 and not isinstance(block, tuple) else p.axis
    return [p.encoding.name, codes, axis, sizes, p.scales.size, span(p.scales), span(p.offsets)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Encodings(dict[str, QuantizeParams]):
    """The quantized tensors of a file, by name. Prints as a table, and as HTML in a notebook.

    Attributes:
        source: The file's path.
        layout: "encodings", "torch encodings", "bare", "net" or "context binary".
        version: What a file of encodings says that it is.
        roles: "activation" or "parameter", for the tensors of which the file says so.
        unquantized: The names of tensors that the file lists with no quantization.
    """

    source: str
    layout: str
    version: str | None
    roles: Mapping[str, str]
    unquantized: tuple[str, ...]

    def __missing__(self, name: str) -> NoReturn:
        if name in self.unquantized:
            raise KeyError(f"The tensor {name!r} is not quantized in {self.source}.")
        nearest = difflib.get_close_matches(str(name), self, 3)
        raise KeyError(f"{self.source} has no tensor {name!r}. The nearest names are {nearest}.")

    def _table(self) -> tuple[tuple[str, ...], list[list[object]], str]:
        rows = [[name, self.roles.get(name), *_row(p)] for name, p in self.items()]
        rows += [[name, "", "(none)", *[""] * 6] for name in self.unquantized]
        kind = f"{self.layout} {self.version!r}" if self.version else self.layout
        return _HEADER, rows, f"{len(self)} of {len(rows)} tensors have an encoding ({kind})"

    def __repr__(self) -> str:
        return tables.as_text(*self._table())

    def _repr_html_(self) -> str:
        return tables.as_html(*self._table())


class _Mention(NamedTuple):
    """One mention of a tensor. It is `nested` if it is an input or output of a module."""

    name: str
    value: Json
    role: str = ""
    graph: str = ""
    nested: bool = False


def _listed(values: list[Json], key: str, role: str = "", graph: str = "") -> Iterator[_Mention]:
    """The tensors of a list, which hold their own names."""
    for index, value in enumerate(values):
        with explained(f"in entry {index} of {key!r}, "):
            name = (entry := Record(value)).name()
        yield _Mention(name, entry, role, graph)


def _section(section: Json, key: str, role: str) -> Iterator[_Mention]:
    if isinstance(section, list):
        yield from _listed(section, key, role)
        return
    for name, value in pairs(section, repr(key)):
        members = value if isinstance(value, tuple) else ()
        ports = [(k, v) for k, v in members if folded(k) in ("input", "output")]
        is_comment = isinstance(value, str) and name.startswith(("_", "#", "//", "comment"))
        if not (ports or is_comment):
            yield _Mention(name, value, role)
        for port, slots in ports:
            slots = tuple(enumerate(slots)) if isinstance(slots, list) else slots
            for slot, items in pairs(slots, f"{port!r} of {name!r}"):
                if str(slot).strip().isdigit() or isinstance(items, tuple | list):
                    yield _Mention(f"{name}.{folded(port)}.{slot}", items, role, nested=True)


def _context(info: Record, wanted: str | None) -> Iterator[_Mention]:
    def inner(owner: Record, key: str, default: list[Json] | None = None) -> list[Json]:
        return [Record(x, f"each of {key!r}").get("info", x) for x in owner.items(key, default)]

    graphs = [Record(graph, "each graph") for graph in inner(info, "graphs")]
    names = [str(graph.get("graphName", "")) for graph in graphs]
    if wanted not in (None, *names):
        raise ValueError(f"it has no graph {wanted!r}. Its graphs are {some(names)}.")
    yield from _listed(inner(info, "contextTensors", []), "contextTensors")
    for name, graph in zip(names, graphs, strict=True):
        for key in _TENSOR_LISTS if wanted in (None, name) else ():
            yield from _listed(inner(graph, key, []), key, graph=name)


def _has_items(value: Json) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, tuple) and any(folded(k) in ("bitwidth", "scale") for k, _ in first)


def _mentions(document: Json, graph: str | None) -> tuple[str, Iterable[_Mention]]:
    """The layout of a file, and its tensors."""
    root = Record(document, "the file")
    if any(key in root for key in SECTIONS) or isinstance(root.get("encodings"), list):
        roles = SECTIONS | {"encodings": ""}
        found = [x for key in roles for x in _section(root.get(key, []), key, roles[key])]
        return "torch encodings" if any(x.nested for x in found) else "encodings", found
    if isinstance(root.get("graph"), tuple) and "tensors" in root.record("graph"):
        tensors = pairs(root.record("graph").get("tensors"), "'tensors'")
        return "net", (_Mention(name, tensor) for name, tensor in tensors)
    if isinstance(root.get("info"), tuple) and "graphs" in root.record("info"):
        return "context binary", _context(root.record("info"), graph)
    if not any(_has_items(value) for _, value in document):
        raise ValueError(
            "it has none of 'encodings', 'param_encodings', 'activation_encodings', "
            "'graph.tensors' and 'info.graphs', and no tensor's name with a list of encodings."
        )
    # Beside the tensors there may be notes, but no other list of objects.
    return "bare", (
        _Mention(name, value, "parameter")
        for name, value in document
        if _has_items(value) or (isinstance(value, list) and tuple in map(type, value))
    )


def _heading(root: Record) -> tuple[str, dict[str, Json]]:
    """The stated version, and the label of each tensor that has one.

    The version decides nothing, except that a newer major one is refused.
    """
    version = str(root.get("version", "0.4.0")).strip()
    if (major := re.match(r"[vV]?([0-9]{1,9})", version)) and int(major[1]) > 2:
        raise ValueError(f"its 'version' is {shown(version)}, but the newest known is 2.1.0.")
    if NOTE not in root:
        return version, {}
    if (own := root.record(NOTE).whole("version")) > NOTE_VERSION:
        raise ValueError(f"its {NOTE!r} note has version {own}. Upgrade jaxquant.")
    return version, dict(pairs(root.record(NOTE).need("mapped"), "'mapped'"))


def _entry(value: Json, readings: legacy.Readings) -> QuantizeParams:
    """One tensor of AIMET's encodings, in any version."""
    if not isinstance(value, Record):
        return legacy.from_items(value, readings)
    if any(field in value for field in ("output_dtype", "y_scale", "per_channel_float_scale")):
        return modern.from_entry(value)
    return legacy.from_entry(value, readings)


def _labelled(p: QuantizeParams, label: Json) -> QuantizeParams:
    """Restores the MAPPED encoding in a tensor's `NOTE` label, unless the entry no longer fits."""
    if label is None:
        return p
    record, old = Record(label, "its label"), p.element
    encoding = record.choice("encoding", QuantizationEncoding.__members__)
    data_type = record.choice("data_type", TensorType.__members__)
    if p.encoding is None or not isinstance(old, Integer) or old.bits > data_type.bits:
        return p
    mapping = record.choice("mapping", elements.Mapping.__members__)
    new = Integer(old.bits, data_type.signed, mapping=mapping)
    kind, moved = family(encoding), legacy.lowest(old) - legacy.lowest(new)
    fits = {"axis": ("tensor", "axis"), "block": ("tensor", "axis", "block")}.get(kind, (kind,))
    if moved % 1 or p.kind not in fits:
        return p
    fields = element_fields(new, kind, encoding)
    fields |= {"data_type": data_type, "narrow": record.flag("narrow")}
    return dataclasses.replace(p, offsets=p.offsets + int(moved), **fields)


def _add(found: dict[str, _Mention], new: _Mention, duplicates: str | None) -> None:
    """Adds a parsed mention to `found`. `duplicates` says which of two with one name is kept."""
    earlier = found.setdefault(new.name, new)
    if duplicates == "last":
        found[new.name] = new
    elif duplicates is None and earlier is not new and earlier.value != new.value:
        remedy = "Pass duplicates='first' or duplicates='last'."
        if earlier.graph not in ("", new.graph):
            remedy = f"Pass graph={earlier.graph!r} or graph={new.graph!r}."
        raise ValueError(
            f"tensor {new.name!r} appears twice with different values, as {earlier.value} and as "
            f"{new.value}. {remedy}"
        )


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
    given = (symmetric_zero, positive_offset, duplicates)
    readings: legacy.Readings = dict(zip(CHOICES, given, strict=True))
    for name, value in readings.items():
        if value not in (None, *CHOICES[name]):
            raise ValueError(f"{name} must be one of {CHOICES[name]}, not {value!r}.")
    source = os.fsdecode(path)
    found: dict[str, _Mention] = {}
    moved: list[str] = []
    with explained(f"Cannot read {source}: "), np.errstate(all="ignore"):
        layout, mentions = _mentions(document := load(path), graph)
        if graph is not None and layout != "context binary":
            raise ValueError("graph= applies only to dumps of context binaries.")
        version, labels = _heading(Record(document)) if "encodings" in layout else (None, {})
        for mention in mentions:
            with explained(f"in tensor {mention.name!r}, "):
                if layout in ("net", "context binary"):
                    p, was_moved = dumps.from_tensor(mention.value)
                    moved += [mention.name] * was_moved
                else:
                    p = _labelled(_entry(mention.value, readings), labels.get(mention.name))
            if p is not None:
                vars(p)["name"] = mention.name
            _add(found, mention._replace(value=p), duplicates)
    if moved:
        warn(
            f"In {source}, the signed tensors {some(moved)} have the offsets of unsigned codes. "
            "They were converted, so the levels are those from `minimum` to `maximum`."
        )
    roles = {name: x.role for name, x in found.items() if x.role}
    unquantized = tuple(name for name, x in found.items() if x.value is None)
    encodings = Encodings(source, layout, version, roles, unquantized)
    encodings.update((name, x.value) for name, x in found.items() if x.value is not None)
    return encodings
