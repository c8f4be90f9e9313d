"""The thirteen payloads of `Qnn_QuantizeParams_t`, as the C headers lay them out."""

import dataclasses
from typing import Any

import numpy as np

from jaxquant.formats import Float, Integer, Mapping
from jaxquant.formats import QuantizationEncoding as Encoding
from jaxquant.interchange.qnn.enums import Definition, TensorType, ValueEncoding

MAX_RANK = 32
VECTOR_SIZES = ("rows_per_block", "columns_per_block", "vector_dimension", "vector_stride")
_FAMILIES = {
    "MICROSCALING": "micro",
    "VECTOR": "vector",
    "EXPANSION": "expansion",
    "BLOCK": "block",
    "AXIS": "axis",
}


def family(encoding: Encoding) -> str:
    """How an encoding shares its scales: by "tensor", "axis", "block", and so on."""
    return next((kind for word, kind in _FAMILIES.items() if word in encoding.name), "tensor")


def code_fields(encoding: Encoding) -> tuple[str, ...]:
    """Which of `bitwidth` and `mapping` an encoding has."""
    sized = encoding.name.startswith("BW") or encoding is Encoding.VECTOR
    return ("bitwidth",) * sized + ("mapping",) * ("MAPPED" in encoding.name)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Struct:
    """The data of a `QuantizeParams`, which describes them."""

    encoding: Encoding | None
    data_type: TensorType
    scales: Any = ()
    offsets: Any = 0
    _: dataclasses.KW_ONLY
    definition: Definition = Definition.DEFINED
    bitwidth: int | None = None
    mapping: Mapping | None = None
    axis: int | None = None
    block_size: tuple[int | None, ...] | int | None = None
    block_scales: Any = None
    block_scale_bitwidth: int | None = None
    rows_per_block: int | None = None
    columns_per_block: int | None = None
    vector_dimension: int | None = None
    vector_stride: int | None = None
    index_bitwidth: int | None = None
    value_encoding: ValueEncoding | Float | None = None
    scale_data_type: TensorType | None = None
    narrow: bool = False
    name: str = ""

    @property
    def element(self) -> Integer | Float:
        """What a code stands for."""
        if self.encoding is None:
            return Float(5, 10) if self.data_type is TensorType.FLOAT_16 else Float(8, 23)
        if self.value_encoding is not None:
            value = self.value_encoding
            return value if isinstance(value, Float) else value.element
        mapping = self.mapping or Mapping.STANDARD_SYMMETRIC
        bits = self.bitwidth or self.data_type.bits
        return Integer(bits, self.data_type.signed, self.narrow, mapping)


def payload(p: Struct) -> dict[str, Any]:
    """See `QuantizeParams.payload`."""
    if p.encoding is None:
        return {}
    kind, sizes = family(p.encoding), p.block_size
    if kind in ("block", "micro"):
        complete = isinstance(sizes, tuple) and None not in sizes
    else:
        complete = kind == "tensor" or (p.axis is not None and p.axis >= 0)
    if not complete:
        raise ValueError("its axes depend on the tensor's shape. Call resolve(shape) first.")
    head = {name: int(getattr(p, name)) for name in code_fields(p.encoding)}
    scales, offsets = p.scales.ravel().tolist(), p.offsets.ravel().tolist()
    pairs = [{"scale": s, "offset": o} for s, o in zip(scales, offsets, strict=True)]
    if kind == "tensor":
        return head | pairs[0]
    if p.encoding is Encoding.AXIS_SCALE_OFFSET:
        return {"axis": p.axis, "numScaleOffsets": len(pairs), "scaleOffset": pairs}
    arrays = {"axis": p.axis, "numElements": len(pairs), "scales": scales, "offsets": offsets}
    if kind == "axis":
        return head | arrays
    if kind == "vector":
        return {
            "bwAxisScaleOffset": head | arrays,
            "rowsPerBlock": p.rows_per_block,
            "columnsPerBlock": p.columns_per_block,
            "vectorDimension": p.vector_dimension,
            "vectorStride": p.vector_stride,
            "indexBitwidth": p.index_bitwidth,
        }
    if kind == "expansion":
        wide = bool(2 ** (p.block_scale_bitwidth or 0) > 255)
        return head | {
            "axis": p.axis,
            "scaleOffsets": pairs,
            "numBlocksPerAxis": p.block_scales.shape[1],
            "blockScaleBitwidth": p.block_scale_bitwidth,
            "blockScaleStorageType": int(wide),
            "blocksScale16" if wide else "blocksScale8": p.block_scales.ravel().tolist(),
        }
    assert isinstance(sizes, tuple)
    if kind == "block":
        key = "floatScaleOffset" if "FLOAT" in p.encoding.name else "scaleOffset"
        return head | {"blockSize": list(sizes), key: pairs}
    if not isinstance(p.value_encoding, ValueEncoding):
        raise ValueError(f"QNN has no value encoding for {p.value_encoding}.")
    stored = {"blockScalesFloat": scales}
    if p.scale_data_type is TensorType.FLOAT_8:
        stored = {"blockScales8": (np.frexp(p.scales.ravel())[1] + 126).tolist()}
    return {
        "valueEncoding": int(p.value_encoding),
        "blockDimensions": list(sizes),
        "blockCount": len(scales),
        "scaleDataType": int(p.scale_data_type or 0),
    } | stored
