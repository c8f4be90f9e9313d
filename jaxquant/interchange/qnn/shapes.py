"""Infers the channel and block axes that a file leaves out from a shape. Ambiguity is an error."""

import itertools
import math
import numbers
from typing import Any

from jaxquant.formats.blocks import counts
from jaxquant.interchange.qnn.structs import Struct
from jaxquant.interchange.tensors import Shape, check_shape

UNRESOLVED = "its axes are not known. Call resolve(shape) on its parameters first."


def _allowed(name: str, axis: int | None, shape: Shape) -> list[int]:
    if axis is None:
        return list(range(len(shape)))
    if not isinstance(axis, numbers.Integral) or not -len(shape) <= axis < len(shape):
        raise ValueError(f"its {name} is {axis!r}, but the tensor has shape {shape}. Pass {name}=.")
    return [int(axis) % len(shape)]


def _only(name: str, fitting: list[int], shape: Shape, what: str) -> int:
    choices = sorted(set(fitting))
    if len(choices) > 1:
        role = "input" if name == "block_axis" else "output"
        raise ValueError(
            f"its {what} fit a tensor of shape {shape} along the axes {choices}, and the file does "
            f"not say which. Pass {name}= with the axis of {role} channels."
        )
    if not choices:
        raise ValueError(
            f"its {what} do not fit a tensor of shape {shape} along the axes stated or allowed. If "
            f"the tensor is transposed, pass {name}=."
        )
    return choices[0]


def _channels(count: int, shape: Shape, axis: int | None) -> int:
    fitting = [a for a in _allowed("axis", axis, shape) if shape[a] == count]
    return _only("axis", fitting[:1] if count == 1 else fitting, shape, f"{count} scales")


def _channel_blocks(
    p: Struct, shape: Shape, axis: int | None, block_axis: int | None
) -> tuple[int, int, tuple[int, ...]]:
    """The channel axis, the blocked axis and the block, for scales ordered (channel, block)."""
    size, expanded = p.block_size, p.block_scales is not None
    total = (p.block_scales if expanded else p.scales).size
    if isinstance(size, tuple):
        stated = {a: n for a, n in enumerate(size) if n is not None and a != p.axis}
        axes = [a for a, n in stated.items() if n != 1 and a < len(shape)] or list(stated)
        if len(size) == len(shape) and axis == p.axis and block_axis is None:
            axes = [a for a in axes if stated[a] != shape[a]] or axes
            block_axis = axes[0] if axes else None
        size = stated[axes[0]] if axes else None
    pairs = []
    allowed = _allowed("axis", axis, shape), _allowed("block_axis", block_axis, shape)
    for c, b in itertools.product(*allowed):
        blocks = total // shape[c]
        fits = -(-shape[b] // size) == blocks if size else blocks and shape[b] % blocks == 0
        channels = shape[c] == p.scales.size if expanded else total % shape[c] == 0
        if c != b and channels and fits:
            pairs.append((c, b))
    what = f"{total} scales" + (f" for blocks of {size}" if size else "")
    # A 1 × 1 kernel's spatial axes are no channels, if any other reading fits.
    pairs = [(c, b) for c, b in pairs if shape[c] > 1 and shape[b] > 1] or pairs
    c = _only("axis", [c for c, _ in pairs], shape, what)
    choices = [b for _, b in pairs]
    b = _only("block_axis", choices[:1] if total == shape[c] else choices, shape, what)
    size = size or shape[b] * shape[c] // total
    return c, b, tuple(1 if a == c else size if a == b else n for a, n in enumerate(shape))


def _stated_blocks(p: Struct, shape: Shape, block_axis: int | None) -> dict[str, Any]:
    """Resolves the block sizes and scales, for scales that are in the tensor's own axis order."""
    sizes, scales, offsets = p.block_size, p.scales, p.offsets
    if isinstance(sizes, int):
        size, allowed = sizes, _allowed("block_axis", block_axis, shape)
        blocks = {b: tuple(size if a == b else 1 for a in range(len(shape))) for b in allowed}
        fitting = [b for b in allowed if counts(shape, blocks[b]) == scales.shape]
        sizes = blocks[_only("block_axis", fitting, shape, f"scales of shape {scales.shape}")]
    assert sizes is not None
    if block_axis is not None and len(sizes) == len(shape):
        (wanted,) = _allowed("block_axis", block_axis, shape)
        blocked = [a for a, n in enumerate(sizes) if n not in (1, None)]
        if blocked == [1 - wanted] and scales.ndim == len(shape) == 2:
            sizes, scales, offsets = sizes[::-1], scales.T, offsets.T
        elif blocked and wanted not in blocked:
            raise ValueError(f"its blocks of {sizes} do not run along axis {wanted}. Transpose it.")
    needed = counts(shape, sizes) if len(sizes) == len(shape) else None
    if needed is None or scales.shape not in (needed, (math.prod(needed),)):
        raise ValueError(
            f"its scales of shape {scales.shape} for blocks of {sizes} do not fit a tensor of "
            f"shape {shape}. If the tensor is a transposed matrix, pass block_axis=."
        )
    sizes = tuple(size or n for size, n in zip(sizes, shape, strict=True))
    return {"block_size": sizes, "scales": scales.reshape(needed), "offsets": offsets}


def resolved(p: Struct, shape: Shape, axis: int | None, block_axis: int | None) -> dict[str, Any]:
    """The fields that `QuantizeParams.resolve` replaces."""
    check_shape(shape)
    if p.kind == "tensor":
        return {}
    given, axis = axis, p.axis if axis is None else axis
    if p.kind in ("axis", "vector"):
        return {"axis": _channels(p.scales.size, shape, axis)}
    if p.kind == "expansion":
        c, _, block = _channel_blocks(p, shape, axis, block_axis)
        return {"axis": c, "block_size": block}
    if p.block_size is None:
        c = _channels(p.scales.size, shape, axis) if p.scales.size > 1 else -1
        block = tuple(1 if a == c else n for a, n in enumerate(shape))
        return {"axis": None, "block_size": block, "scales": p.scales.reshape(counts(shape, block))}
    if isinstance(p.block_size, tuple) or p.scales.ndim > 1:
        if block_axis is None and given is not None and len(shape) == 2:
            block_axis = 1 - _allowed("axis", given, shape)[0]
        return {"axis": None, **_stated_blocks(p, shape, block_axis)}
    c, b, block = _channel_blocks(p, shape, axis, block_axis)
    fields: dict[str, Any] = {"axis": None, "block_size": block}
    for name in ("scales", "offsets"):
        table = getattr(p, name).reshape(shape[c], -1)
        fields[name] = (table if c < b else table.T).reshape(counts(shape, block))
    return fields


def sharing(p: Struct) -> str:
    """As `p.kind`, but blocks that span the tensor or a channel count as "tensor" or "axis"."""
    if p.encoding is not None and "FLOAT" in p.encoding.name:
        raise ValueError(f"it is {p.encoding.name}, and no version has float offsets.")
    if p.kind not in ("block", "micro"):
        return p.kind
    if p.scales.size == 1:
        return "tensor"
    if not isinstance(sizes := p.block_size, tuple):
        return "axis" if sizes is None else "block"
    if p.scales.ndim != len(sizes):
        raise ValueError(UNRESOLVED)
    return "axis" if [sizes[a] for a, n in enumerate(p.scales.shape) if n > 1] == [1] else "block"


def blocks_along(p: Struct) -> tuple[int, int]:
    """The one axis that blocks run along, and their length. It needs a size for each axis."""
    if not isinstance(sizes := p.block_size, tuple):
        raise ValueError(UNRESOLVED)
    blocked = [(a, n) for a, n in enumerate(sizes) if n and n != 1]
    if p.kind == "expansion":
        blocked = [(a, n) for a, n in blocked if a != p.axis]
    else:
        blocked = [(a, n) for a, n in blocked if p.scales.shape[a] > 1] or blocked
    if len(blocked) != 1:
        raise ValueError(
            f"its blocks of {sizes} run along several axes, and files allow one. Write a matrix."
        )
    return blocked[0]
