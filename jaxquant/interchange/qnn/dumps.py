"""Tensors as QNN's own tools print them: in `*_net.json`, and in dumps of context binaries.

Both follow the C structs, in different spellings. Only SCALE_OFFSET has been seen in real files;
the others are read under the headers' field names.
"""

from typing import Any

import numpy as np

from jaxquant._util.types import Json
from jaxquant.formats import Mapping
from jaxquant.formats import QuantizationEncoding as Encoding
from jaxquant.interchange.qnn import structs
from jaxquant.interchange.qnn.params import QuantizeParams
from jaxquant.interchange.qnn.records import Record, column, folded
from jaxquant.interchange.qnn.structs import Definition, TensorType, ValueEncoding

_PAIR_LISTS = ("scale_offsets", "scale_offset", "float_scale_offset", "bw_scale_offset")
_NARROWED = {
    Encoding.SCALE_OFFSET: Encoding.BW_SCALE_OFFSET,
    Encoding.AXIS_SCALE_OFFSET: Encoding.BW_AXIS_SCALE_OFFSET,
}


def _undefined(params: Record, field: str) -> bool:
    text = str(params.get(field, "")).strip().lower().removesuffix(".0")
    return text.endswith("undefined") or text == str(Definition.UNDEFINED)


def _check_count(body: Record, count: int, *fields: str) -> None:
    if (field := body.first(*fields)) in body and body.whole(field) != count:
        raise ValueError(f"the field {field!r} is {body.whole(field)}, but there are {count}.")


def _microscaling(body: Record) -> dict[str, Any]:
    scale_type = body.choice("scale_data_type", TensorType.__members__)
    if scale_type is TensorType.FLOAT_8:
        exponents = body.numbers("block_scales8", whole=True).ravel()
        if exponents.min() < 0 or exponents.max() > 254:
            raise ValueError("the field 'block_scales8' must hold bytes below 255, which is NaN.")
        scales = 2.0 ** (exponents - 127)
    else:
        scales = body.numbers("block_scales_float").ravel()
    _check_count(body, scales.size, "block_count")
    return {
        "data_type": TensorType.FLOAT_8,
        "scales": scales,
        "scale_data_type": scale_type,
        "value_encoding": body.choice("value_encoding", ValueEncoding.__members__),
        "block_size": _sizes(body, "block_dimensions"),
    }


def _sizes(body: Record, field: str) -> tuple[int, ...]:
    return tuple(map(int, body.numbers(field, whole=True).ravel()))


def _pairs(body: Record, whole: bool) -> tuple[np.ndarray, np.ndarray, list[Record]]:
    """The scales, the offsets, and the records that they came from."""
    if "scales" in body:
        return body.numbers("scales").ravel(), body.numbers("offsets", 0, whole).ravel(), [body]
    items = [body]
    if (field := body.first(*_PAIR_LISTS)) in body:
        items = [Record(item, f"each of {field!r}") for item in body.items(field)]
        items = [x.record("bw_scale_offset") if "bw_scale_offset" in x else x for x in items]
    scales, offsets = column(items, "scale"), column(items, "offset", whole)
    if scales is None or offsets is None:
        raise ValueError(f"the field {'scale' if scales is None else 'offset'!r} is missing.")
    return scales, offsets, items


def _on_unsigned_grid(
    items: list[Record], scales: np.ndarray, offsets: np.ndarray, bits: int
) -> bool:
    """Whether a signed tensor's offsets are those of the unsigned codes for the same levels."""
    # Taken literally, such an offset would put every level below zero.
    if (offsets == -(2 ** (bits - 1))).all():
        return True
    if not all("minimum" in item and "maximum" in item for item in items):
        return False
    low: Any = column(items, "minimum")
    spread = low < column(items, "maximum")
    return low.size == scales.size and bool((spread & (np.rint(low / scales) == offsets)).all())


def from_tensor(value: Json) -> tuple[QuantizeParams | None, bool]:
    """A tensor's parameters or None, and whether its offsets were converted from unsigned codes."""
    tensor = value if isinstance(value, Record) else Record(value)
    if (key := tensor.first("quant_params", "quantize_params")) not in tensor:
        return None, False
    params = tensor.record(key)
    field = params.first("encoding", "quantization_encoding")
    if _undefined(params, field) or _undefined(params, "definition"):
        return None, False
    encoding = params.choice(field, Encoding.__members__)
    kind, present = structs.family(encoding), structs.code_fields(encoding)
    # LiteRT prints the BW encodings under the keys of the plain ones.
    names = (encoding.name.lower(), encoding.name.lower().removeprefix("bw_"))
    body = params.record(params.first(*(n + end for n in names for end in ("", "_encoding"))))
    fields: dict[str, Any] = {}
    if "definition" in params:
        fields["definition"] = params.choice("definition", Definition.__members__)
    if kind == "micro":
        return QuantizeParams(encoding, **fields, **_microscaling(body)), False
    if (data_type := _data_type(tensor)).is_float:
        return None, False
    if kind == "vector":
        fields |= {name: body.whole(name) for name in (*structs.VECTOR_SIZES, "index_bitwidth")}
        body = body.record("bw_axis_scale_offset")
    scales, offsets, items = _pairs(body, whole="FLOAT" not in encoding.name)
    _check_count(body, scales.size, "num_scale_offsets", "num_elements")

    sized = [x for x in ([body] if "bitwidth" in body else items) if "bitwidth" in x]
    widths = {x.whole("bitwidth", 0, data_type.bits) or data_type.bits for x in sized}
    if len(widths) > 1 or (not widths and "bitwidth" in present):
        raise ValueError("the field 'bitwidth' is missing, or differs between channels.")
    bits = widths.pop() if widths else data_type.bits
    encoding = _NARROWED.get(encoding, encoding) if bits < data_type.bits else encoding
    if bits < data_type.bits or "bitwidth" in present:
        fields["bitwidth"] = bits
    if "mapping" in present:
        fields["mapping"] = body.choice("mapping", Mapping.__members__)
    if kind in ("axis", "vector", "expansion"):
        fields["axis"] = body.whole("axis")
    if kind == "block":
        fields["block_size"] = _sizes(body, "block_size")
    if kind == "expansion":
        multipliers = body.numbers(body.first("blocks_scale8", "blocks_scale16"), whole=True)
        _check_count(body, multipliers.size // scales.size, "num_blocks_per_axis")
        fields["block_scales"] = multipliers
        fields["block_scale_bitwidth"] = body.whole("block_scale_bitwidth")
    plain = data_type.signed and kind in ("tensor", "axis")
    if moved := plain and _on_unsigned_grid(items, scales, offsets, bits):
        offsets = offsets + 2 ** (bits - 1)
    return QuantizeParams(encoding, data_type, scales, offsets, **fields), moved


def _data_type(tensor: Record) -> TensorType:
    """A tensor's data type. Plain integer types with an encoding count as fixed-point ones."""
    text = folded(str(tensor.need("data_type"))).removeprefix("qnndatatype")
    for member in TensorType:
        name = folded(member.name).replace("sfixedpoint", "int").replace("fixedpoint", "int")
        if not member.is_float and text in (name, str(member - 0x300)):
            return member
    return tensor.choice("data_type", TensorType.__members__)
