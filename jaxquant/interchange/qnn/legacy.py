"""Entries of AIMET's encodings up to 1.0.0: `x = scale · (u + offset)`, with `u` unsigned.

Symmetric entries are read as signed codes with no offset, which are the same levels.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxquant._util.types import Json
from jaxquant.formats import Float, Integer, Mapping
from jaxquant.interchange.qnn.params import QuantizeParams, element_fields
from jaxquant.interchange.qnn.records import Record, column, shown
from jaxquant.interchange.qnn.shapes import UNRESOLVED, blocks_along, sharing
from jaxquant.interchange.qnn.structs import TensorType

_DTYPES = {"int": "int", "float": "float"}
_KINDS = {
    "PER_TENSOR": "tensor",
    "PER_CHANNEL": "axis",
    "PER_BLOCK": "block",
    "LPBQ": "expansion",
    "VECTOR": "vector",
}
_ENC_TYPES = {kind: word for word, kind in _KINDS.items()}
_VECTOR_FIELDS = {
    "rows_per_block": "rows_per_block",
    "columns_per_block": "cols_per_block",
    "vector_dimension": "vector_dim",
    "vector_stride": "vector_stride",
    "index_bitwidth": "index_bw",
}
# The arguments of `read` that settle what an entry leaves open, by name.
Readings = dict[str, str | None]


def _floating(bits: int, field: str) -> QuantizeParams:
    if bits not in (16, 32):
        raise ValueError(f"the field {field!r} of a float entry must be 16 or 32, not {bits}.")
    return QuantizeParams(None, TensorType[f"FLOAT_{bits}"])


def _with_sign(offsets: np.ndarray, low: np.ndarray | None, readings: Readings) -> np.ndarray:
    """Negates offsets that an old exporter wrote as zero points, as a negative `min` shows."""
    if not (offsets > 0).any():
        return offsets
    if low is None and readings["positive_offset"] is None:
        raise ValueError(
            "its 'offset' is positive, which is a zero point to some exporters and a range above 0 "
            "to others. Pass positive_offset='zero_point' or positive_offset='offset'."
        )
    flipped = readings["positive_offset"] == "zero_point" if low is None else low < 0
    return np.where((offsets > 0) & flipped, -offsets, offsets)


def _placed(
    bits: int, symmetric: np.ndarray | bool, offsets: np.ndarray, shifted: bool, readings: Readings
) -> tuple[Integer, np.ndarray]:
    """The type of the codes, and their offsets with QNN's meaning."""
    half = 2 ** (bits - 1)
    if (unclear := symmetric & (offsets == 0)).any():
        if readings["symmetric_zero"] is None:
            raise ValueError(
                "it is symmetric with offset 0, which means unsigned codes to AIMET and signed "
                "ones in some scripts. Pass symmetric_zero='unsigned' or symmetric_zero='signed'."
            )
        offsets = np.where(unclear & (readings["symmetric_zero"] == "signed"), -half, offsets)
    if shifted:
        return Integer(bits, mapping=Mapping.LINEAR_SYMMETRIC_EXCLUDE_ZERO), offsets + half
    if np.all(symmetric) and bits > 1 and (offsets == 1 - half).all():
        return Integer(bits, narrow=True), np.zeros(())
    # Signed codes also keep the offset of a 32-bit entry within QNN's int32.
    if (np.all(symmetric) and (offsets == -half).all()) or (bits == 32 and offsets.min() <= -half):
        return Integer(bits), offsets + half
    return Integer(bits, signed=False), offsets


def _scales_of_range(
    bits: int, symmetric: np.ndarray, low: np.ndarray | None, high: np.ndarray | None
) -> np.ndarray:
    """The scales that AIMET's min-max rule gives to the ranges from `low` to `high`."""
    if low is None or high is None:
        raise ValueError("the field 'scale' is missing, and so is 'min' or 'max'.")
    if (low > high).any():
        raise ValueError("its field 'min' is above its field 'max'.")
    low, high, half = np.minimum(low, 0), np.maximum(high, 0), 2 ** (bits - 1)
    even = np.maximum(high / (2 if bits == 2 else max(half - 1, 1)), -low / half)
    scales = np.where(symmetric, even, high / (2**bits - 1) - low / (2**bits - 1))
    return np.maximum(scales, 2.0**-23 if bits <= 16 else np.finfo(np.float32).tiny)


def from_items(value: Json, readings: Readings) -> QuantizeParams:
    """An entry of versions 0.4.0 to 0.6.1: one item for the tensor, or one for each channel."""
    items = [Record(item, "each item") for item in (value if isinstance(value, list) else [value])]
    if not items:
        raise ValueError("its list of encodings is empty.")
    types = {(x.whole("bitwidth", 1, 32), x.choice("dtype", _DTYPES, "int")) for x in items}
    if len(types) > 1:
        raise ValueError(f"its channels differ in 'bitwidth' or 'dtype': {shown(sorted(types))}.")
    bits, dtype = types.pop()
    if dtype == "float":
        return _floating(bits, "bitwidth")
    symmetric = np.array([item.flag("is_symmetric") for item in items])
    scales, offsets = column(items, "scale"), column(items, "offset", whole=True)
    # Real files have bounds that contradict their scale, so the bounds only fill gaps.
    low = None
    if scales is None or offsets is None or (offsets > 0).any():
        low = column(items, "min")
    if scales is None:
        scales = _scales_of_range(bits, symmetric, low, column(items, "max"))
    if offsets is None:
        if low is None and not symmetric.all():
            raise ValueError("the field 'offset' is missing, and so is 'min'.")
        nearest = 0 if low is None else np.rint(np.minimum(low, 0) / scales)
        offsets = np.where(symmetric, -(2.0 ** (bits - 1)), nearest)
    element, offsets = _placed(bits, symmetric, _with_sign(offsets, low, readings), False, readings)
    fields = element_fields(element, "axis" if len(items) > 1 else "tensor")
    return QuantizeParams(scales=scales, offsets=offsets, **fields)


def from_entry(entry: Record, readings: Readings) -> QuantizeParams:
    """An entry of version 1.0.0."""
    bits = entry.whole("bw", 1, 32)
    if entry.choice("dtype", _DTYPES, "int") == "float":
        if "scale" in entry and (entry.numbers("scale", 1) != 1).any():
            raise ValueError("it has a field 'scale', but a FLOAT entry names no type to scale.")
        return _floating(bits, "bw")
    scales, symmetric = entry.numbers("scale").ravel(), entry.flag("is_sym")
    evident = "PER_CHANNEL" if scales.size > 1 else "PER_TENSOR"
    hints = {"per_block_int_scale": "LPBQ", "index_bw": "VECTOR", "block_size": "PER_BLOCK"}
    evident = next((word for field, word in hints.items() if field in entry), evident)
    kind = entry.choice("enc_type", _KINDS, evident)
    if kind == "tensor" and scales.size > 1:
        raise ValueError(f"it is PER_TENSOR, but its field 'scale' has {scales.size} values.")
    centre = -(2 ** (bits - 1))
    offsets = entry.numbers("offset", centre if symmetric else None, whole=True).ravel()
    shifts = set(entry.numbers("zero_point_shift", 0).ravel().tolist())
    if shifts not in ({0}, {0.5}):
        raise ValueError(f"the field 'zero_point_shift' must be all 0 or all 0.5: {shown(shifts)}.")
    offsets = _with_sign(offsets, None, readings)
    element, offsets = _placed(bits, symmetric, offsets, shifts == {0.5}, readings)

    fields: dict[str, Any] = {}
    if kind in ("block", "expansion"):
        fields["block_size"] = entry.whole("block_size", 1)
    if kind == "vector":
        fields |= {ours: entry.whole(theirs, 1) for ours, theirs in _VECTOR_FIELDS.items()}
    if kind == "expansion":
        if not element.signed or offsets.any():
            raise ValueError(f"it is LPBQ, so it must be symmetric, with the 'offset' {centre}.")
        element = dataclasses.replace(element, bits=entry.whole("compressed_bw", 2, bits - 1))
        fields["block_scales"] = entry.numbers("per_block_int_scale", whole=True)
        fields["block_scale_bitwidth"] = bits - element.bits
    return QuantizeParams(scales=scales, offsets=offsets, **fields, **element_fields(element, kind))


def lowest(element: Integer) -> float:
    """The level of the lowest code, even if rounding avoids it."""
    return dataclasses.replace(element, narrow=False).code_range[0] + element.shift


def to_entry(p: QuantizeParams) -> dict[str, Json]:
    """The inverse of `from_entry`."""
    if p.encoding is None:
        return {"enc_type": "PER_TENSOR", "dtype": "FLOAT", "bw": p.data_type.bits}
    kind, element, scales, size = sharing(p), p.element, p.scales, p.block_size
    if isinstance(element, Float):
        raise ValueError(f"its codes are {element.bits}-bit floats. Write version 2.0.0.")
    floor, shift = divmod(lowest(element), 1)
    offsets = p.offsets + int(floor)
    centred = bool((offsets == -(2 ** (element.bits - 1))).all())
    symmetric = centred and (element.signed or bool(element.mapping))
    entry: dict[str, Json] = {"enc_type": _ENC_TYPES[kind], "dtype": "INT", "bw": element.bits}
    if kind == "vector":
        entry |= {theirs: getattr(p, ours) for ours, theirs in _VECTOR_FIELDS.items()}
    elif kind == "expansion":
        if not symmetric or shift:
            raise ValueError("its LPBQ has an offset or a mapping, and files have neither.")
        bits = element.bits + (p.block_scale_bitwidth or 0)
        entry |= {"bw": bits, "compressed_bw": element.bits}
        entry["block_size"] = size if isinstance(size, int) else blocks_along(p)[1]
        entry["per_block_int_scale"] = p.block_scales.ravel().tolist()
        offsets = np.full(scales.size, -(2 ** (bits - 1)))
    elif kind == "block" and isinstance(size, tuple):
        axis, entry["block_size"] = blocks_along(p)
        channels = [a for a, n in enumerate(scales.shape) if a != axis and n > 1]
        spanned = any(n not in (1, None) for a, n in enumerate(size) if a != axis)
        if len(channels) > 1 or (spanned and not channels):
            raise ValueError(
                f"its blocks of {size} are not one set for each output channel. Write version "
                "2.0.0."
            )
        scales, offsets = np.moveaxis(scales, axis, -1), np.moveaxis(offsets, axis, -1)
    elif kind == "block":
        if scales.ndim > 1:
            raise ValueError(UNRESOLVED)
        entry["block_size"] = size
    entry["is_sym"] = symmetric
    entry |= {"scale": scales.ravel().tolist(), "offset": offsets.ravel().tolist()}
    return entry | ({"zero_point_shift": [shift] * scales.size} if shift else {})


def to_items(p: QuantizeParams) -> list[dict[str, Json]]:
    """The inverse of `from_items`."""
    if p.encoding is None:
        return [{"bitwidth": p.data_type.bits, "dtype": "float"}]
    if sharing(p) not in ("tensor", "axis") and isinstance(p.element, Integer):
        raise ValueError(f"it is {p.encoding.name}. Write version 1.0.0.")
    if "zero_point_shift" in (entry := to_entry(p)):
        raise ValueError("it has the mapping LINEAR_SYMMETRIC_EXCLUDE_ZERO. Write version 1.0.0.")
    common = {"bitwidth": entry["bw"], "dtype": "int", "is_symmetric": str(entry["is_sym"])}
    top = 2 ** entry["bw"] - 1
    return [
        common | {"max": s * (offset + top), "min": s * offset, "offset": offset, "scale": s}
        for s, offset in zip(entry["scale"], entry["offset"], strict=True)
    ]
