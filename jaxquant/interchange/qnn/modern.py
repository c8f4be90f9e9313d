"""Entries of AIMET's encodings 2.0.0 and 2.1.0, which have ONNX's meaning and sign."""

import dataclasses
from typing import Any

import numpy as np

from jaxquant._util.types import Json
from jaxquant.formats import Float, Integer, Mapping
from jaxquant.interchange.affine import DTYPES
from jaxquant.interchange.qnn.params import QuantizeParams, element_fields
from jaxquant.interchange.qnn.records import Record
from jaxquant.interchange.qnn.shapes import UNRESOLVED, blocks_along, sharing
from jaxquant.interchange.qnn.structs import MAX_RANK

# ONNX's types under ONNX's names, such as "int4", "float4e2m1" and "float8e4m3fn".
_NAMES = {
    element: np.dtype(dtype).name.replace("_", "").replace("e2m1fn", "e2m1")
    for element, dtype in DTYPES.items()
}
_TYPES = {name: element for element, name in _NAMES.items()}


def _axis(record: Record, rank: int | None = None) -> int | None:
    if "axis" not in record:
        return None
    axis = record.whole("axis", -(rank or MAX_RANK), (rank or MAX_RANK) - 1)
    return axis % rank if rank else axis


def _against(
    values: np.ndarray, shape: tuple[int, ...], field: str, axes: list[int], size: int = 0
) -> np.ndarray:
    """Shapes `values` to broadcast against scales of `shape`. A vector runs along one of `axes`."""
    if values.size == 1:
        return values.reshape((1,) * len(shape))
    if size and len(axes) == 1 and values.ndim == len(shape):
        index = np.arange(shape[axes[0]]) // size
        values = values.take(index, axes[0]) if index[-1] + 1 == values.shape[axes[0]] else values
    elif values.ndim == 1 and len(fitting := [a for a in axes if shape[a] == values.size]) == 1:
        return values.reshape([-1 if a in fitting else 1 for a in range(len(shape))])
    pairs = zip(values.shape, shape, strict=False)
    if values.ndim != len(shape) or any(n not in (1, m) for n, m in pairs):
        raise ValueError(
            f"the field {field!r} has shape {values.shape}, which does not spread over scales of "
            f"shape {shape} in exactly one way."
        )
    return values


def _levels(entry: Record, field: str) -> tuple[np.ndarray, np.ndarray | None]:
    """The scales in `field` and None, or for two levels, the per-block and the outer factors."""
    if field not in entry and "per_block_int_scale" in entry:
        inner = entry.numbers("per_block_int_scale", whole=True)
        others = [a for a in range(inner.ndim) if a != _axis(entry, inner.ndim)]
        outer = entry.numbers("per_channel_float_scale")
        return inner, _against(outer, inner.shape, "per_channel_float_scale", others)
    if not isinstance(entry.need(field), tuple):
        return entry.numbers(field), None
    nested = entry.record(field)
    inner, size = nested.numbers("x"), nested.whole("block_size", 0, default=0)
    axis = _axis(nested, inner.ndim) if inner.ndim else None
    axes = list(range(inner.ndim)) if axis is None else [axis]
    zero = _against(nested.numbers("x_zero_point", 0), inner.shape, "x_zero_point", axes, size)
    outer = _product(*_levels(nested, "x_scale"))
    return inner - zero, _against(outer, inner.shape, "x_scale", axes, size)


def _product(inner: np.ndarray, outer: np.ndarray | None) -> np.ndarray:
    return inner if outer is None else inner.astype(np.float32) * outer.astype(np.float32)


def _offsets(element: Integer | Float, zero: np.ndarray) -> tuple[Integer | Float, np.ndarray]:
    if isinstance(element, Float):
        if zero.any():
            raise ValueError("the field 'y_zero_point' of a float type must be 0.")
        return element, zero
    low, high = element.code_range
    if (outside := zero[(zero < low) | (zero > high)]).size:
        raise ValueError(
            f"the field 'y_zero_point' must lie from {low} to {high}, not at {outside[0]:g}. It "
            "has ONNX's sign, the opposite of an offset's."
        )
    fractions = set(np.unique(zero % 1).tolist())
    if fractions not in ({0}, {0.5}):
        raise ValueError("the field 'y_zero_point' must hold all whole numbers, or all halves.")
    if fractions == {0.5}:
        element = dataclasses.replace(element, mapping=Mapping.LINEAR_SYMMETRIC_EXCLUDE_ZERO)
    return element, -zero - element.shift


def _expansion(
    inner: np.ndarray, outer: np.ndarray, blocked: int, bits: int
) -> dict[str, Any] | None:
    """The fields of blockwise expansion (LPBQ), if `inner` is whole and `outer` per channel."""
    others = [a for a, n in enumerate(inner.shape) if a != blocked and n > 1]
    if len(others) != 1 or [a for a, n in enumerate(outer.shape) if n > 1] != others:
        return None
    if (inner != np.rint(inner)).any() or not 1 <= inner.min() <= inner.max() <= 2**16:
        return None
    usual = (8 if bits < 8 else 16) - bits
    return {
        "scales": outer,
        "axis": others[0],
        "block_scales": np.moveaxis(inner, others[0], 0),
        "block_scale_bitwidth": max(usual, (int(inner.max()) - 1).bit_length(), 1),
    }


def from_entry(entry: Record) -> QuantizeParams:
    element = entry.choice("output_dtype", _TYPES)
    inner, outer = _levels(entry, "y_scale")
    scales, zero = _product(inner, outer), entry.numbers("y_zero_point", 0)
    if zero.size != 1 and zero.shape != scales.shape:
        raise ValueError(
            f"the field 'y_zero_point' has shape {zero.shape}, but the scales have {scales.shape}."
        )
    element, offsets = _offsets(element, zero)
    fields: dict[str, Any] = {"scales": scales, "offsets": offsets}
    size = entry.whole("block_size", 0, default=0)  # 0, as in ONNX, means no blocks.
    if scales.size == 1 and not (size and scales.ndim):
        kind, fields["scales"] = "tensor", scales.ravel()
    elif not size:
        if scales.ndim > 1:
            raise ValueError("its scales are nested, but the field 'block_size' is missing.")
        kind, fields["axis"] = "axis", _axis(entry)
    elif scales.ndim > 1 and "axis" not in entry:
        kind, fields["block_size"] = "block", size
    else:
        axis = _axis(entry, scales.ndim) or 0
        sizes = (size if a == axis else 1 if n > 1 else None for a, n in enumerate(scales.shape))
        kind, fields["block_size"] = "block", tuple(sizes)
        plain = isinstance(element, Integer) and not offsets.any()
        if plain and outer is not None and (lpbq := _expansion(inner, outer, axis, element.bits)):
            kind, fields = "expansion", fields | lpbq | {"offsets": 0}
    return QuantizeParams(**fields, **element_fields(element, kind))


def to_entry(p: QuantizeParams) -> dict[str, Json]:
    """The inverse of `from_entry`, in version 2.0.0."""
    if p.encoding is None:
        raise ValueError(f"it is {p.data_type.name}, and has no scale. Write version 1.0.0.")
    kind, element, scales = sharing(p), p.element, p.scales
    zero = -p.offsets
    if isinstance(element, Integer):
        zero = zero - element.shift
        element = dataclasses.replace(element, narrow=False, mapping=Mapping.STANDARD_SYMMETRIC)
        if zero.min() < element.code_range[0] or zero.max() > element.code_range[1]:
            raise ValueError("its zero point lies outside its codes. Write version 1.0.0.")
    if element not in _NAMES or kind == "vector":
        what = "it is VECTOR" if kind == "vector" else f"no type has its {element.bits}-bit codes"
        raise ValueError(f"{what}." + " Write version 1.0.0." * isinstance(element, Integer))
    entry: dict[str, Json] = {"output_dtype": _NAMES[element]}
    if kind in ("tensor", "axis"):
        if scales.size > 1:
            entry["axis"] = int(np.argmax(scales.shape)) if p.block_size else p.axis
        scales, zero = scales.squeeze(), zero.squeeze()
    else:
        entry["axis"], entry["block_size"] = blocks_along(p)
    if entry.get("axis", 0) is None or (kind == "expansion" and p.axis is None):
        raise ValueError(UNRESOLVED)
    if kind != "expansion":
        entry["y_scale"] = scales.tolist()
        return entry | ({"y_zero_point": zero.tolist()} if zero.any() else {})
    if zero.any():
        raise ValueError("its LPBQ has an offset or a mapping, and files have neither.")
    # Both factors take the tensor's rank, with channels and blocks on their own axes.
    factors = {"per_block_int_scale": p.block_scales, "per_channel_float_scale": scales[:, None]}
    assert isinstance(p.block_size, tuple) and p.axis is not None
    for field, table in factors.items():
        table = table.reshape(*table.shape, *[1] * (len(p.block_size) - 2))
        entry[field] = np.moveaxis(table, (0, 1), (p.axis, entry["axis"])).tolist()
    return entry
