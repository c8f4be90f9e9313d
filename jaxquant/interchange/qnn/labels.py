"""Keeps QNN's MAPPED encodings in AIMET's files, which have no field for them.

An entry holds such a tensor's levels, so that any tool can read it. A note under a key of our own,
beside the sections, says which encoding and mapping they came from.
"""

import dataclasses

from jaxquant._util.types import Json
from jaxquant.formats import Integer, Mapping
from jaxquant.formats import QuantizationEncoding as Encoding
from jaxquant.interchange.qnn.conversion import element_fields
from jaxquant.interchange.qnn.enums import TensorType
from jaxquant.interchange.qnn.params import QuantizeParams
from jaxquant.interchange.qnn.records import Record, pairs
from jaxquant.interchange.qnn.structs import family

KEY = "jaxquant"
_VERSION = 1


def lowest(element: Integer) -> float:
    """The level of the lowest code, even if rounding avoids it."""
    return dataclasses.replace(element, narrow=False).code_range[0] + element.shift


def note(tensors: dict[str, QuantizeParams]) -> dict[str, Json]:
    """What to add to a file of these tensors; nothing, if none is MAPPED."""
    mapped = {
        name: {
            "encoding": p.encoding.name,
            "mapping": Mapping(p.mapping or 0).name,
            "data_type": p.data_type.name,
            "narrow": p.narrow,
        }
        for name, p in tensors.items()
        if p.encoding is not None and "MAPPED" in p.encoding.name
    }
    return {KEY: {"version": _VERSION, "mapped": mapped}} if mapped else {}


def of_file(root: Record) -> dict[str, Json]:
    """The label of each tensor that has one."""
    if KEY not in root:
        return {}
    if (version := root.record(KEY).whole("version")) > _VERSION:
        raise ValueError(f"its {KEY!r} note has version {version}. Upgrade jaxquant.")
    return dict(pairs(root.record(KEY).need("mapped"), "'mapped'"))


def labelled(p: QuantizeParams, label: Json) -> QuantizeParams:
    """The same levels in a label's encoding. An entry edited out of it stays as it is."""
    record, old = Record(label, "its label"), p.element
    encoding, mapping = record.member("encoding", Encoding), record.member("mapping", Mapping)
    data_type = record.member("data_type", TensorType)
    if p.encoding is None or not isinstance(old, Integer) or old.bits > data_type.bits:
        return p
    new = Integer(old.bits, data_type.signed, mapping=mapping)
    kind, moved = family(encoding), lowest(old) - lowest(new)
    fits = {"axis": ("tensor", "axis"), "block": ("tensor", "axis", "block")}.get(kind, (kind,))
    if moved % 1 or family(p.encoding) not in fits:
        return p
    fields = element_fields(new, kind, encoding)
    fields |= {"data_type": data_type, "narrow": record.flag("narrow")}
    return dataclasses.replace(p, offsets=p.offsets + int(moved), **fields)
