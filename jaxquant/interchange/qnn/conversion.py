"""Between QNN's fields and a `Tensor`. QNN's offset is minus the zero point."""

import dataclasses
from typing import Any

import numpy as np

from jaxquant.formats import Float, Integer, Mapping, Vectors
from jaxquant.formats import QuantizationEncoding as Encoding
from jaxquant.interchange.qnn.enums import TensorType, ValueEncoding
from jaxquant.interchange.qnn.structs import Struct, code_fields, family
from jaxquant.interchange.tensors import Blocked, Shape, Tensor, common_block

_SCALE_TYPES = {"e8m0": TensorType.FLOAT_8, "f16": TensorType.FLOAT_16}
# For each way to share scales: the encoding for a whole type, for any width, for any mapping.
_CHOICES = {
    "tensor": (Encoding.SCALE_OFFSET, Encoding.BW_SCALE_OFFSET, Encoding.BW_BLOCK_MAPPED),
    "axis": (
        Encoding.AXIS_SCALE_OFFSET,
        Encoding.BW_AXIS_SCALE_OFFSET,
        Encoding.BW_AXIS_SCALE_OFFSET_MAPPED,
    ),
    "block": (Encoding.BLOCK, Encoding.BW_BLOCK_MAPPED, Encoding.BW_BLOCK_MAPPED),
    "expansion": (Encoding.BLOCKWISE_EXPANSION, *[Encoding.BW_BLOCKWISE_EXPANSION_MAPPED] * 2),
    "float": (Encoding.FLOAT_BLOCK, Encoding.BW_FLOAT_BLOCK, Encoding.BW_FLOAT_BLOCK),
    "vector": (Encoding.VECTOR,) * 3,
}


def element_fields(
    element: Integer | Float, kind: str, encoding: Encoding | None = None
) -> dict[str, Any]:
    """The fields that describe the codes, by default in the simplest encoding of a family."""
    if isinstance(element, Float):
        if encoding not in (None, Encoding.MICROSCALING):
            raise ValueError("its codes are floats, which only MICROSCALING holds.")
        value = next((v for v in ValueEncoding if v.element == element), element)
        return {
            "encoding": Encoding.MICROSCALING,
            "data_type": TensorType.FLOAT_8,
            "value_encoding": value,
            "scale_data_type": TensorType.FLOAT_32,
        }
    bits = element.bits
    if encoding is None:
        whole = bits in (8, 16, 32) or (bits in (2, 4) and kind in ("block", "expansion"))
        encoding = _CHOICES[kind][2 if element.mapping else 0 if whole else 1]
    present = code_fields(encoding)
    if encoding is Encoding.MICROSCALING or (element.mapping and "mapping" not in present):
        raise ValueError(f"{encoding.name} has no {element.mapping.name} integers.")
    if "bitwidth" not in present and bits not in (2, 4, 8, 16, 32):
        raise ValueError(f"{encoding.name} has no codes of {bits} bits.")
    width = 8 * element.dtype.itemsize if "bitwidth" in present else bits
    values = {"bitwidth": bits, "mapping": element.mapping}
    return {
        "encoding": encoding,
        "data_type": TensorType[f"{'S' if element.signed else 'U'}FIXED_POINT_{width}"],
        "narrow": element.narrow,
        **{name: values[name] for name in present},
    }


def positive(scales: np.ndarray, element: Integer | Float) -> np.ndarray:
    """QNN has no scale of 0, which ours is for a block of zeros. AIMET's least takes its place."""
    no_zero = getattr(element, "mapping", None) is Mapping.LINEAR_SYMMETRIC_EXCLUDE_ZERO
    least = np.finfo(np.float32).smallest_subnormal if no_zero else np.float32(2.0**-23)
    scales = scales.astype(np.float32)
    return np.where(scales == 0, least, scales)


def _expansion(t: Tensor) -> dict[str, Any] | None:
    """The fields of blockwise expansion, if it can hold the tensor."""
    scale, outer, element = t.scale, t.outer, t.element
    if not (outer and t.scale_type[0] == "u" and isinstance(element, Integer)) or element.point:
        return None
    if [outer.block[a] for a in outer.axes] != [1]:
        return None
    (axis,) = outer.axes
    blocked = [a for a in scale.axes if a != axis]
    if len(blocked) != 1 or t.shape[blocked[0]] % (scale.block[blocked[0]] or 1):
        return None
    scales, offsets = positive(outer.values, element), np.zeros(())
    if t.offset:
        if not t.has_float_offset or t.offset.block != outer.block:
            return None
        offsets = np.rint(t.offset.values.astype(np.float32) / scales)
        if (offsets * scales != t.offset.values).any():
            return None
    return {
        "axis": axis,
        "scales": scales,
        "offsets": offsets,
        "block_size": tuple(size or n for size, n in zip(scale.block, t.shape, strict=True)),
        "block_scales": np.moveaxis(scale.values, axis, 0),
        "block_scale_bitwidth": int(t.scale_type[1:]),
    }


def _vector(t: Tensor, element: Vectors) -> dict[str, Any]:
    rows = [a for a in range(len(t.shape)) if a not in t.contracted and t.shape[a] > 1]
    if len(t.shape) != 2 or len(rows) != 1 or element.entry.point:
        raise ValueError("VECTOR holds only matrices of whole numbers.")
    return {
        "axis": rows[0],
        "rows_per_block": element.tile[0],
        "columns_per_block": element.tile[1],
        "vector_dimension": element.dimension,
        "vector_stride": 1,
        "index_bitwidth": element.index_bits,
    }


def fields_of(t: Tensor, encoding: Encoding | None = None) -> dict[str, Any]:
    """The arguments of the `QuantizeParams` that describes a tensor."""
    wanted = None if encoding is None else family(encoding)
    if isinstance(t.element, Float) and t.element.bits > 8:
        plain = {Float(5, 10): TensorType.FLOAT_16, Float(8, 23): TensorType.FLOAT_32}
        if t.element not in plain or t.offset or (t.scale.values != 1).any():
            raise ValueError("beyond 8 bits, its only floats are unscaled f16 and f32.")
        return {"encoding": None, "data_type": plain[t.element]}
    if wanted in (None, "expansion") and (fields := _expansion(t)):
        return fields | element_fields(t.scalar, "expansion", encoding)
    t = t.flattened()
    block, fields = common_block(t.scale, t.offset), {}
    axes = [a for a, size in enumerate(block) if size]
    kind = "tensor" if not axes else "axis" if [block[a] for a in axes] == [1] else "block"
    if isinstance(t.element, Vectors) and wanted in (None, "vector"):
        kind, fields = "vector", _vector(t, t.element)
    if t.has_float_offset and isinstance(t.element, Float):
        raise ValueError("floating-point codes take no offset.")
    fields |= element_fields(t.scalar, "float" if t.has_float_offset else kind, encoding)
    chosen = fields["encoding"]
    target = family(chosen)
    if target in ("axis", "vector"):
        fields.setdefault("axis", axes[0] if axes else 0)
        block = tuple(1 if a == fields["axis"] else None for a in range(len(t.shape)))
    fits = {
        "tensor": not axes,
        "axis": set(axes) <= {fields.get("axis")},
        "vector": kind == "vector" and set(axes) <= {fields.get("axis")},
        "expansion": False,
    }
    if not fits.get(target, True) or (t.offset and t.has_float_offset != ("FLOAT" in chosen.name)):
        raise ValueError(f"{chosen.name} does not share scales and offsets as it does.")
    if target in ("block", "micro"):
        fields["block_size"] = tuple(size or n for size, n in zip(block, t.shape, strict=True))
    if target == "micro":
        fields["scale_data_type"] = _SCALE_TYPES.get(t.scale_type, TensorType.FLOAT_32)
    fields["scales"] = positive(t.scale.refined(block, t.shape), t.scalar)
    if t.offset:
        offsets = t.offset.refined(block, t.shape).astype(np.float64)
        fields["offsets"] = offsets if t.has_float_offset else -offsets
    return fields


def _banded(part: Blocked, axis: int, rows: int, shape: Shape) -> Blocked:
    """One value for each band of rows, if the rows of a band all repeat it."""
    block = tuple(rows if a == axis else None for a in range(len(shape)))
    bands = Blocked.of(part.values.ravel()[::rows], block, shape)
    return bands if np.array_equal(bands.refined(part.block, shape), part.values) else part


def tensor_of(p: Struct, shape: Shape) -> Tensor:
    """The tensor of `shape` that resolved parameters describe."""
    assert p.encoding is not None
    kind, element = family(p.encoding), p.element
    by_axis = tuple(1 if a == p.axis else None for a in range(len(shape)))
    sizes: Any = p.block_size
    block = sizes if kind in ("block", "micro") else by_axis
    scale, offset = Blocked.of(p.scales, block, shape), None
    if "FLOAT" in p.encoding.name:
        offset = Blocked.of(p.offsets, block, shape)
    elif kind == "expansion":
        if p.offsets.any():
            offset = Blocked.of(p.offsets.astype(np.float32) * p.scales, block, shape)
        first = all(sizes[a] >= shape[a] for a in range(p.axis or 0))
        inner = Blocked.of(p.block_scales if first else p.block_scales.T, sizes, shape)
        return Tensor(shape, element, inner, offset, scale, f"u{p.block_scale_bitwidth}")
    elif p.offsets.any() or not (p.data_type.signed or p.mapping or kind == "micro"):
        offset = Blocked.of(-p.offsets, block, shape)
    stored = next((name for name, t in _SCALE_TYPES.items() if t is p.scale_data_type), "f32")
    tensor = Tensor(shape, element, scale, offset, scale_type=stored)
    if kind != "vector":
        return tensor
    if p.vector_stride != 1:
        raise ValueError(f"QNN does not say what a vector stride of {p.vector_stride} means.")
    facts: Any = (p.vector_dimension, p.index_bitwidth, (p.rows_per_block, p.columns_per_block))
    assert isinstance(element, Integer)
    vectors = Vectors(facts[0], facts[1], facts[2], element)
    return dataclasses.replace(
        tensor,
        element=vectors,
        scale=_banded(scale, p.axis or 0, vectors.tile[0], shape),
        offset=offset and _banded(offset, p.axis or 0, vectors.tile[0], shape),
        contracted=tuple(a for a in range(len(shape)) if a != p.axis),
    )
