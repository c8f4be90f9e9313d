"""Entries of AIMET's encodings 2.0.0 and 2.1.0, which have ONNX's meaning and sign."""

import dataclasses
from typing import Any

import numpy as np

from jaxquant.formats import Float, Integer, Mapping
from jaxquant.interchange.affine import DTYPES
from jaxquant.interchange.qnn.conversion import element_fields
from jaxquant.interchange.qnn.params import QuantizeParams
from jaxquant.interchange.qnn.records import Record
from jaxquant.interchange.qnn.structs import MAX_RANK

# ONNX's types under ONNX's names, such as "int4", "float4e2m1" and "float8e4m3fn".
TYPES: dict[str, Integer | Float] = {
    np.dtype(dtype).name.replace("_", "").replace("e2m1fn", "e2m1"): element
    for element, dtype in DTYPES.items()
}


def _axis(record: Record, rank: int | None = None) -> int | None:
    if "axis" not in record:
        return None
    axis = record.whole("axis", -(rank or MAX_RANK), (rank or MAX_RANK) - 1)
    return axis % rank if rank else axis


def _block_size(record: Record) -> int:
    """0, as in ONNX, means no blocks."""
    return record.whole("block_size", 0) if "block_size" in record else 0


def _against(
    values: np.ndarray, shape: tuple[int, ...], field: str, axes: list[int], size: int = 0
) -> np.ndarray:
    """Shapes a parameter of the scales so that it broadcasts. A vector runs along one of `axes`."""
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
    """The scales, or their two factors: one for each block, and one that broadcasts."""
    if field not in entry and "per_block_int_scale" in entry:
        inner = entry.numbers("per_block_int_scale", whole=True)
        others = [a for a in range(inner.ndim) if a != _axis(entry, inner.ndim)]
        outer = entry.numbers("per_channel_float_scale")
        return inner, _against(outer, inner.shape, "per_channel_float_scale", others)
    if not isinstance(entry.need(field), tuple):
        return entry.numbers(field), None
    nested = entry.record(field)
    inner, size = nested.numbers("x"), _block_size(nested)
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
    """The fields of LPBQ, if these are whole multipliers under one scale per channel."""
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
    element = TYPES[entry.word("output_dtype", tuple(TYPES))]
    inner, outer = _levels(entry, "y_scale")
    scales, size = _product(inner, outer), _block_size(entry)
    zero = entry.numbers("y_zero_point", 0)
    if zero.size != 1 and zero.shape != scales.shape:
        raise ValueError(
            f"the field 'y_zero_point' has shape {zero.shape}, but the scales have {scales.shape}."
        )
    element, offsets = _offsets(element, zero)
    fields: dict[str, Any] = {"scales": scales, "offsets": offsets}
    if scales.size == 1 and not (size and scales.ndim):
        fields["scales"] = scales.ravel()
        return QuantizeParams(**fields, **element_fields(element, "tensor"))
    if not size:
        if scales.ndim > 1:
            raise ValueError("its scales are nested, but the field 'block_size' is missing.")
        return QuantizeParams(**fields, axis=_axis(entry), **element_fields(element, "axis"))
    axis = 0 if scales.ndim == 1 and "axis" not in entry else _axis(entry, scales.ndim)
    if axis is None:
        return QuantizeParams(**fields, block_size=size, **element_fields(element, "block"))
    sizes = (size if a == axis else 1 if n > 1 else None for a, n in enumerate(scales.shape))
    kind, fields["block_size"] = "block", tuple(sizes)
    plain = isinstance(element, Integer) and not offsets.any()
    if plain and outer is not None and (lpbq := _expansion(inner, outer, axis, element.bits)):
        kind, fields = "expansion", fields | lpbq | {"offsets": 0}
    return QuantizeParams(**fields, **element_fields(element, kind))
