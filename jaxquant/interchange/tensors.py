"""A quantized tensor as other tools see it: in its own axes, with no notion of a contraction.

A `QArray` is stored as (..., rows, K). Every exchange goes through `Tensor`, so this is the one
place that moves parameters between the two arrangements.

    >>> import jaxquant as jq
    >>> q = jq.quantize(np.ones((6, 2), np.float32), "int4/3", axis=0)
    >>> scale = Tensor.of(q).scale
    >>> scale.block, scale.values.shape
    ((3, 1), (2, 2))
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxquant._util.types import Shape
from jaxquant._util.warnings import explained
from jaxquant.formats import QArray, vectors
from jaxquant.formats.blocks import counts
from jaxquant.formats.elements import Codebook, Element, Float, Integer, Vectors
from jaxquant.formats.format import Block, Format, Offset, Scale, aligned
from jaxquant.formats.grid import Grid
from jaxquant.formats.layout import Layout
from jaxquant.formats.qarray import layout_for, quantize_in

Axes = int | Sequence[int] | None


class Blocked(NamedTuple):
    """One value for each block. `block` has a size for every axis; None spans the axis."""

    values: np.ndarray
    block: Block

    @classmethod
    def of(cls, values: ArrayLike, block: Block, shape: Shape) -> "Blocked":
        """Builds one from values in row-major order. A size that spans its axis becomes None."""
        block = tuple(None if b is None or b >= n else b for b, n in zip(block, shape, strict=True))
        return cls(np.asarray(values).reshape(counts(shape, block)), block)

    @property
    def axes(self) -> list[int]:
        """The axes along which the values may differ."""
        return [axis for axis, size in enumerate(self.block) if size is not None]

    def refined(self, block: Block, shape: Shape) -> np.ndarray:
        """The values, repeated to give one for each block of the finer `block`."""
        values = self.values
        for axis, (old, new) in enumerate(zip(self.block, block, strict=True)):
            if new is not None and new != old:
                starts = np.arange(0, shape[axis], new)
                values = values.take(starts // (old or shape[axis]), axis)
        return values


def common_block(*parts: Blocked | None) -> Block:
    """The largest block within which each of the parts is constant."""
    columns = zip(*(part.block for part in parts if part), strict=True)
    return tuple(math.gcd(*filter(None, sizes)) or None for sizes in columns)


def _moved(part: Blocked, layout: Layout, to_stored: bool) -> Blocked:
    """Carries a parameter from a layout's original axes to its stored ones, or back."""
    sides = [
        (layout.shape, Layout.identity(layout.shape).axes),
        (layout.storage_shape, layout.axes),
    ]
    (old, old_axes), (new, new_axes) = sides if to_stored else sides[::-1]
    if all(old_axes[axis] in new_axes for axis in part.axes):
        target = {new_axes.index(old_axes[axis]): axis for axis in part.axes}
        order = [target[axis] for axis in sorted(target)]
        values = part.values.transpose(order + [a for a in range(len(old)) if a not in order])
        block = tuple(part.block[target[a]] if a in target else None for a in range(len(new)))
        return Blocked.of(values, block, new)
    # Axes merge or split. So each entry is labelled with its block's number, the labels are
    # rearranged, and the new blocks are read off where the labels change.
    numbers = np.arange(part.values.size, dtype=np.min_scalar_type(part.values.size))
    finest = tuple(size and 1 for size in part.block)
    numbers = Blocked(numbers.reshape(part.values.shape), part.block).refined(finest, old)
    numbers = (layout.arrange if to_stored else layout.restore)(np.broadcast_to(numbers, old))
    sizes = []
    for axis, length in enumerate(new):
        lines = np.moveaxis(numbers, axis, 0)
        changes = (lines[1:] != lines[:-1]).any(tuple(range(1, len(new))))
        sizes.append(int(np.gcd.reduce(np.flatnonzero(changes) + 1)) or length)
        numbers = numbers.take(np.arange(0, length, sizes[-1]), axis)
    return Blocked.of(part.values.ravel()[numbers], tuple(sizes), new)


def check_shape(shape: Shape) -> None:
    if not all(n > 0 for n in shape):
        raise ValueError(f"a tensor of shape {shape} has no entries to describe.")


def _check_qarray(q: object) -> None:
    if not isinstance(q, QArray):
        raise TypeError(f"Expected a QArray, but got {type(q).__name__}. Call jq.quantize.")


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """The parameters of a tensor of `shape`, with the meanings and signs of a `Format`.

    Attributes:
        scale_type: As `Scale.dtype`.
        offset: A zero point if its values are integers, else a float offset.
        contracted: The axes that are known to be contracted.
    """

    shape: Shape
    element: Element
    scale: Blocked
    offset: Blocked | None = None
    outer: Blocked | None = None
    scale_type: str = "f32"
    contracted: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_shape(self.shape)
        if isinstance(self.element, Codebook):
            raise ValueError("its levels come from a table. Use an integer or float format.")

    @classmethod
    def of(cls, q: QArray) -> "Tensor":
        """The parameters of `q` in its own axes. `ValueError` if no other tool can express them."""
        _check_qarray(q)
        if q.balance is not None or q.rotated:
            raise ValueError(
                "it is smoothed or rotated, so its codes are those of another matrix. Quantize it "
                "without +smooth and +rotate."
            )
        signed = q.format.scale and q.format.scale.signed
        if signed or q.format.superblocks or q.format.permuted or q.format.divided:
            raise ValueError(
                f"{q.format} has signed or divided scales, superblocks or permuted columns. "
                "Quantize it to a format such as int4/32."
            )
        check_shape(q.shape)
        stored = q.layout.storage_shape
        parts = {"scale": Blocked.of(np.float32(1), (None,) * q.ndim, q.shape)}
        for name, block in q.format.blocks.items():
            if name != "codebook":
                part = Blocked.of(getattr(q, name), aligned(block, len(stored)), stored)
                parts[name] = _moved(part, q.layout, to_stored=False)
        steps, info = parts["scale"].values, np.finfo(np.float32)
        if steps.dtype == np.float64 and steps[(steps > info.max) | (steps < info.tiny)].any():
            raise ValueError("its scales are beyond the range of float32. Rescale its values.")
        contracted = tuple(
            axis
            for axis, digits in enumerate(Layout.identity(q.shape).axes)
            for _, stride in digits
            if any(low <= stride < low * size for size, low in q.layout.axes[-1])
        )
        scale_type = q.format.scale.dtype if q.format.scale else "f32"
        return cls(q.shape, q.format.element, **parts, scale_type=scale_type, contracted=contracted)

    @property
    def scalar(self) -> Integer | Float:
        """The type of one entry."""
        element = self.element.entry if isinstance(self.element, Vectors) else self.element
        assert not isinstance(element, Codebook)
        return element

    @property
    def has_float_offset(self) -> bool:
        return self.offset is not None and self.offset.values.dtype.kind not in "iu"

    def take(self, index: int) -> "Tensor":
        """The parameters of the slice at `index` of the first axis."""
        parts: dict[str, Any] = {
            name: Blocked(part.values[index // (part.block[0] or self.shape[0])], part.block[1:])
            for name, part in self._parts().items()
        }
        contracted = tuple(axis - 1 for axis in self.contracted if axis)
        return dataclasses.replace(self, shape=self.shape[1:], contracted=contracted, **parts)

    def flattened(self) -> "Tensor":
        """The same tensor with its outer scale and any binary point folded into one scale."""
        element, scale = self.element, self.scale
        point = element.point if isinstance(element, Integer) else 0
        if self.outer is None and not point:
            return self
        values = scale.values.astype(np.float32) * np.float32(2.0**-point)
        if self.outer:
            values = values * self.outer.refined(scale.block, self.shape).astype(np.float32)
        if isinstance(element, Integer):
            element = dataclasses.replace(element, point=0)
        scale = Blocked(np.asarray(values), scale.block)
        return dataclasses.replace(self, element=element, scale=scale, outer=None, scale_type="f32")

    def _parts(self) -> dict[str, Blocked]:
        parts = {"scale": self.scale, "offset": self.offset, "outer": self.outer}
        return {name: part for name, part in parts.items() if part}

    def layout(self, contract: Axes) -> Layout:
        """The layout as (..., rows, K). Without `contract`, K is inferred from the blocks."""
        block = common_block(self.scale, self.offset)
        if contract is None:
            blocked = [axis for axis, size in enumerate(block) if size not in (1, None)]
            whole = [axis for axis, size in enumerate(block) if size is None]
            contract = self.contracted or (blocked[-1:] if not whole else whole + blocked[-1:])
            contract = -1 if len(whole) == len(block) and not self.contracted else contract
        with explained(f"contract={contract!r} does not suit it: "):
            layout = layout_for(self.shape, Format(Integer(8)), contract)
        *rows, k = layout.storage_shape
        varies = any(size is not None for size in block)
        return layout if varies else layout.reshape((math.prod(rows), k)) or layout

    def in_layout(self, layout: Layout) -> tuple[Format, Grid]:
        """The format and grid of this tensor when it is stored as `layout`."""
        parts = {name: _moved(part, layout, to_stored=True) for name, part in self._parts().items()}
        blocks = {}
        for name, part in parts.items():
            # An axis of length 1 may be called whole or split: choose as `quantize` would.
            lead = zip(part.block[:-1], layout.storage_shape, strict=False)
            split = (1 if n == 1 and part.axes else size for size, n in lead)
            blocks[name] = (*split, part.block[-1])
        offset = None
        if self.offset and self.has_float_offset:
            offset = Offset("f32", blocks["offset"])
        elif self.offset:
            assert isinstance(self.scalar, Integer)
            low, high = dataclasses.replace(self.scalar, narrow=False).code_range
            inside = low <= int(self.offset.values.min()) and int(self.offset.values.max()) <= high
            offset = Offset("code" if inside else "s32", blocks["offset"])
        scale = Scale(blocks["scale"], self.scale_type)
        grid = Grid(**{name: part.values for name, part in parts.items()})
        return Format(self.element, scale, offset, blocks.get("outer")), grid

    def quantize(self, x: jax.Array, contract: Axes = None) -> QArray:
        layout = self.layout(contract)
        return quantize_in(layout, x, *self.in_layout(layout))

    def with_codes(
        self, codes: np.ndarray, contract: Axes = None, dtype: DTypeLike = jnp.float32
    ) -> QArray:
        """The `QArray` with these parameters and `codes`: the inverse of `of` and `codes_of`."""
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"dtype is that of the dequantized values, so it must be a float type, not "
                f"{np.dtype(dtype)}. Leave it out for float32."
            )
        layout = self.layout(contract)
        format, grid = self.in_layout(layout)
        codes = layout.arrange(codes)
        if isinstance(self.element, Vectors):
            entries = jnp.asarray(codes.astype(self.element.entry.dtype))
            codebook = vectors.fit(entries, self.element)
            index = vectors.assign(entries, codebook, self.element)
            if (vectors.look_up(index, codebook, self.element, codes.shape[-1]) != entries).any():
                raise ValueError(
                    f"a tile of its codes holds more than {2**self.element.index_bits} distinct "
                    "vectors. To fit a codebook to them, call quantize."
                )
            codes, grid = np.asarray(index), dataclasses.replace(grid, codebook=codebook)
        return QArray.from_codes(codes, format, grid, layout=layout, dtype=dtype)


def codes_of(q: QArray) -> np.ndarray:
    """One code to an entry, in the array's own axes. Floats are bit patterns.

    Example:
        >>> import jaxquant as jq
        >>> codes_of(jq.quantize(np.float32([[14, -4, 0.9]]), "int4")).tolist()
        [[7, -2, 0]]
    """
    _check_qarray(q)
    codes, element = q.unpacked(), q.format.element
    if isinstance(element, Vectors):
        codes = vectors.look_up(codes, q.codebook, element, q.layout.storage_shape[-1])
    return q.layout.restore(np.asarray(codes))
