"""One tensor's entry in each version of AIMET's encodings that we write."""

import dataclasses
from typing import Any

import numpy as np

from jaxquant._util.types import Json
from jaxquant.formats import Float, Integer, Mapping
from jaxquant.interchange.qnn import labels
from jaxquant.interchange.qnn.legacy import KINDS, VECTOR_FIELDS
from jaxquant.interchange.qnn.modern import TYPES
from jaxquant.interchange.qnn.params import QuantizeParams
from jaxquant.interchange.qnn.structs import family

_TYPE_NAMES = {element: name for name, element in TYPES.items()}
_ENC_TYPES = {kind: word for word, kind in KINDS.items()}
_RESOLVE = "its axes are not known. Call resolve(shape) on its parameters first."


def _kind(p: QuantizeParams) -> str:
    """The family of an encoding; but a block that is the tensor or a channel counts as that."""
    assert p.encoding is not None
    if "FLOAT" in p.encoding.name:
        raise ValueError(f"it is {p.encoding.name}, and no version has float offsets.")
    kind, sizes = family(p.encoding), p.block_size
    if kind not in ("block", "micro"):
        return kind
    if p.scales.size == 1:
        return "tensor"
    if not isinstance(sizes, tuple):
        return "axis" if sizes is None else "block"
    if p.scales.ndim != len(sizes):
        raise ValueError(_RESOLVE)
    return "axis" if [sizes[a] for a, n in enumerate(p.scales.shape) if n > 1] == [1] else "block"


def _unsigned_grid(p: QuantizeParams) -> tuple[Integer, np.ndarray, bool, float]:
    """The element, the offsets of unsigned codes, whether they are symmetric, and their shift."""
    element = p.element
    if isinstance(element, Float):
        raise ValueError(f"its codes are {element.bits}-bit floats. Write version 2.0.0.")
    lowest = labels.lowest(element)
    offsets = p.offsets + int(np.floor(lowest))
    symmetric = bool((offsets == -(2 ** (element.bits - 1))).all())
    return element, offsets, symmetric and (element.signed or bool(element.mapping)), lowest % 1


def v0_6_1(p: QuantizeParams) -> list[dict[str, Json]]:
    if p.encoding is None:
        return [{"bitwidth": p.data_type.bits, "dtype": "float"}]
    kind = _kind(p)
    element, offsets, symmetric, shift = _unsigned_grid(p)
    if shift or kind not in ("tensor", "axis"):
        what = f"has the mapping {element.mapping.name}" if shift else f"is {p.encoding.name}"
        raise ValueError(f"it {what}. Write version 1.0.0.")
    return [
        {
            "bitwidth": element.bits,
            "dtype": "int",
            "is_symmetric": str(symmetric),
            "max": scale * (offset + 2**element.bits - 1),
            "min": scale * offset,
            "offset": offset,
            "scale": scale,
        }
        for scale, offset in zip(p.scales.ravel().tolist(), offsets.ravel().tolist(), strict=True)
    ]


def blocked_axis(p: QuantizeParams) -> int:
    """The one axis that blocks run along, of parameters with a size for each axis."""
    sizes: Any = p.block_size
    if p.block_scales is not None:
        others = [a for a, size in enumerate(sizes) if a != p.axis and size not in (1, None)]
        if len(others) != 1:
            raise ValueError(f"its blocks of {sizes} span several axes. Write a matrix.")
        return others[0]
    blocked = [a for a, n in enumerate(p.scales.shape) if sizes[a] != 1 and n > 1]
    blocked = blocked or [a for a, size in enumerate(sizes) if size not in (1, None)]
    if len(blocked) != 1:
        raise ValueError(f"its blocks of {sizes} run along several axes, and files allow one.")
    return blocked[0]


def _length(p: QuantizeParams) -> int:
    """The length of a block of expansion."""
    if p.block_size is None:
        raise ValueError(_RESOLVE)
    return p.block_size if isinstance(p.block_size, int) else p.block_size[blocked_axis(p)] or 1


def v1_0_0(p: QuantizeParams) -> dict[str, Json]:
    if p.encoding is None:
        return {"enc_type": "PER_TENSOR", "dtype": "FLOAT", "bw": p.data_type.bits}
    kind, scales = _kind(p), p.scales
    element, offsets, symmetric, shift = _unsigned_grid(p)
    entry: dict[str, Json] = {"enc_type": _ENC_TYPES[kind], "dtype": "INT", "bw": element.bits}
    if kind == "vector":
        entry |= {theirs: getattr(p, ours) for ours, theirs in VECTOR_FIELDS.items()}
    elif kind == "expansion":
        if not symmetric or shift:
            raise ValueError("its LPBQ has an offset or a mapping, and files have neither.")
        bits = element.bits + (p.block_scale_bitwidth or 0)
        entry |= {"bw": bits, "compressed_bw": element.bits}
        entry |= {"block_size": _length(p), "per_block_int_scale": p.block_scales.ravel().tolist()}
        offsets = np.full(scales.size, -(2 ** (bits - 1)))
    elif kind == "block":
        size = p.block_size
        if isinstance(size, tuple):
            axis = blocked_axis(p)
            channels = [a for a, n in enumerate(scales.shape) if a != axis and n > 1]
            spanned = any(n not in (1, None) for a, n in enumerate(size) if a != axis)
            if len(channels) > 1 or (spanned and not channels):
                raise ValueError(
                    f"its blocks of {size} are not one set for each output channel. Write version "
                    "2.0.0."
                )
            scales, offsets = (np.moveaxis(x, axis, -1) for x in (scales, offsets))
            size = size[axis]
        elif scales.ndim > 1:
            raise ValueError(_RESOLVE)
        entry["block_size"] = size
    entry |= {
        "is_sym": symmetric,
        "scale": scales.ravel().tolist(),
        "offset": offsets.ravel().tolist(),
    }
    return entry | ({"zero_point_shift": [shift] * scales.size} if shift else {})


def v2_0_0(p: QuantizeParams) -> dict[str, Json]:
    if p.encoding is None:
        raise ValueError(f"it is {p.data_type.name}, and has no scale. Write version 1.0.0.")
    kind, element, scales = _kind(p), p.element, p.scales
    zero = -p.offsets
    if isinstance(element, Integer):
        zero = zero - element.shift
        element = dataclasses.replace(element, narrow=False, mapping=Mapping.STANDARD_SYMMETRIC)
        if zero.min() < element.code_range[0] or zero.max() > element.code_range[1]:
            raise ValueError("its zero point lies outside its codes. Write version 1.0.0.")
    if element not in _TYPE_NAMES or kind == "vector":
        what = "it is VECTOR" if kind == "vector" else f"no type has its {element.bits}-bit codes"
        raise ValueError(f"{what}." + " Write version 1.0.0." * isinstance(element, Integer))
    entry: dict[str, Json] = {"output_dtype": _TYPE_NAMES[element]}
    sizes = p.block_size
    if kind == "tensor" or (kind == "axis" and scales.size == 1):
        scales, zero = scales.reshape(()), zero.reshape(())
    elif kind == "axis":
        entry["axis"] = int(np.argmax(scales.shape)) if isinstance(sizes, tuple) else p.axis
        scales, zero = scales.ravel(), zero.ravel()
    elif isinstance(sizes, tuple):
        entry["axis"] = axis = blocked_axis(p)
        entry["block_size"] = sizes[axis]
    if kind != "tensor" and scales.ndim and entry.get("axis") is None:
        raise ValueError(_RESOLVE)
    if kind == "expansion":
        if zero.any():
            raise ValueError("its LPBQ has an offset or a mapping, and files have neither.")
        assert isinstance(sizes, tuple) and p.axis is not None
        table = p.block_scales.reshape(*p.block_scales.shape, *[1] * (len(sizes) - 2))
        table = np.moveaxis(table, (0, 1), (p.axis, axis))
        scales = scales.reshape([-1 if a == p.axis else 1 for a in range(len(sizes))])
        return entry | {
            "per_block_int_scale": table.tolist(),
            "per_channel_float_scale": scales.tolist(),
        }
    entry["y_scale"] = scales.tolist()
    return entry | ({"y_zero_point": zero.tolist()} if zero.any() else {})
