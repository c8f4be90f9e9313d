"""Access paths: how a value is made from an argument by only moving, selecting or casting.

This is how a weight prepared ahead of time is recognized at its contraction, however the model
reshapes it, transposes it, or picks a layer, some experts or some outputs out of it on the way.
`follow` says what each primitive does to a path. A *cut* is a step that slices, gathers or repeats
along one axis. *Digits* are the (size, stride) factors of an index, as in `formats.layout`.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._util.types import Index
from jaxquant.formats import QArray
from jaxquant.formats.layout import Digits, Layout
from jaxquant.formats.prepared import Prepared
from jaxquant.jaxprs.compat import Equation
from jaxquant.jaxprs.primitives import FORWARDING, MOVING

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Cut:
    """A selection of `size` entries along one axis of the value that `parent` leads to.

    Attributes:
        kind: A "slice" from the index `at`, a "take" of the indices `at`, or a "repeat" of the
            axis's only entry.
        missing: For a take, true where the index was out of range, so that the entry is NaN.
    """

    parent: "Access"
    axis: int = dataclasses.field(metadata=_STATIC)
    size: int = dataclasses.field(metadata=_STATIC)
    kind: Literal["slice", "take", "repeat"] = dataclasses.field(metadata=_STATIC)
    at: Any = None
    missing: jax.Array | None = None

    @property
    def stride(self) -> int:
        return math.prod(self.parent.shape[self.axis + 1 :])

    def owns(self, digit: tuple[int, int]) -> bool:
        """Whether a (size, stride) digit of the cut result's flat index belongs to the cut axis."""
        return self.stride <= digit[1] and digit[0] * digit[1] <= self.stride * self.size

    def separated(self, digits: Digits) -> Digits | None:
        """`digits`, split at both ends of the cut axis. None if one does not divide evenly."""
        result = []
        for size, stride in digits:
            for edge in (self.stride * self.size, self.stride):
                if stride < edge < size * stride:
                    if edge % stride or size * stride % edge:
                        return None
                    result.append((size * stride // edge, edge))
                    size = edge // stride
            result.append((size, stride))
        return tuple(result)

    def per_entry(self, values: jax.Array, digits: Digits) -> jax.Array:
        """Broadcasts one value per entry of the cut along an axis made of `separated` digits."""
        own = (((size, stride // self.stride),) for size, stride in filter(self.owns, digits))
        values = Layout((self.size,), tuple(own)).arrange(values)
        values = values.reshape([digit[0] if self.owns(digit) else 1 for digit in digits])
        return jnp.broadcast_to(values, [size for size, _ in digits]).reshape(-1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Access:
    """Says that a value equals `layout.arrange(start)[indices]`, cast to each of `casts`.

    `start` is the result of `cut` if there is one, and else the source.

    Attributes:
        leaf: The position of the argument among the flattened arguments.
        source: The argument itself, traced: an array or a `Prepared`.
        indices: Integers or traced scalars, one for each leading axis of `layout`.
    """

    leaf: int = dataclasses.field(metadata=_STATIC)
    source: Any
    layout: Layout = dataclasses.field(metadata=_STATIC)
    indices: tuple[Index, ...] = ()
    casts: tuple[np.dtype, ...] = dataclasses.field(default=(), metadata=_STATIC)
    cut: Cut | None = None

    @classmethod
    def of(cls, leaf: int, source: Any) -> "Access":
        """The path of an argument itself."""
        return cls(leaf, source, Layout.identity(source.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.storage_shape[len(self.indices) :]

    def transpose(self, order: Sequence[int]) -> "Access":
        n = len(self.indices)
        layout = self.layout.transpose([*range(n), *(n + axis for axis in order)])
        return dataclasses.replace(self, layout=layout)

    def reshape(self, shape: Sequence[int]) -> "Access | None":
        layout = self.layout.reshape((*self.layout.storage_shape[: len(self.indices)], *shape))
        return dataclasses.replace(self, layout=layout) if layout else None

    def pick(self, axis: int, index: Index) -> "Access":
        """Takes one entry of an axis, and drops the axis."""
        moved = self.transpose([axis, *(a for a in range(len(self.shape)) if a != axis)])
        return dataclasses.replace(moved, indices=(*self.indices, index))

    def select(self, axis: int, size: int, *how: Any) -> "Access | None":
        """Takes some entries of an axis. The arguments are those of `Cut`."""
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        if not all(isinstance(n, int) and n for n in (*shape, self.shape[axis])):
            return None
        cut = Cut(self, axis, size, *how)
        return Access(self.leaf, self.source, Layout.identity(shape), (), self.casts, cut)

    def narrowed(self) -> "Access | None":
        """Takes the picked layer out of a prepared stack, and gives the path from it, or None."""
        source, shape, n = self.source, self.layout.shape, len(self.indices)
        if not n or not isinstance(source, Prepared) or self.cut:
            return self
        leading = Layout.identity(shape).axes[:n]
        if not source.layout.axes[:-2][:n] == self.layout.axes[:n] == leading:
            return None
        part = source
        for index in self.indices:
            part = part.take(index)
        part = part.with_layout(Layout(shape[n:], source.layout.axes[n:]))
        return Access(self.leaf, part, Layout(shape[n:], self.layout.axes[n:]), (), self.casts)

    def uncut(self) -> "Access | None":
        """The path without its last cut, for a value (..., rows, K). None if the cut splits K.

        A gather along the axis before the rows, as of experts, becomes a vector in `indices`, with
        one index for each entry of that axis. Other entries that the cut dropped return as rows.
        """
        cut, n = self.cut, len(self.indices)
        assert cut is not None
        parent, indices = cut.parent, list(self.indices)
        length, axes = parent.shape[cut.axis], []
        for digits in self.layout.axes:
            if (separated := cut.separated(digits)) is None:
                return None
            axes.append(separated)
        holders = [a for a, digits in enumerate(axes) if any(map(cut.owns, digits))]
        if cut.size == 1 and cut.kind == "take":  # Its one entry has no digit.
            holders = [len(axes) - 3]
        home = len(axes) - 2
        if holders and holders[0] < n:
            if [axes[a] for a in holders] != [((cut.size, cut.stride),)]:
                return None
            home, picked = holders[0], indices[holders[0]]
            if cut.kind == "take":
                indices[home] = cut.at[picked]
            else:
                indices[home] = cut.at + picked if cut.kind == "slice" else 0
        elif len(axes) - 1 in holders:
            return None
        elif cut.kind == "take" and holders == [len(axes) - 3]:
            indices.append(cut.per_entry(cut.at, axes[-3]))
            axes.insert(n, ())
            home = n

        def lifted(digits: Digits, is_home: bool) -> Digits:
            result: list[tuple[int, int]] = []
            whole = [(length, cut.stride)] * (is_home and length > 1)
            for size, stride in digits:
                if cut.owns((size, stride)):
                    result, whole = result + whole, []
                else:
                    above = stride >= cut.stride * cut.size
                    result.append((size, stride // cut.size * length if above else stride))
            return (*whole, *result)

        stack = Layout.identity(parent.layout.storage_shape).axes[: len(parent.indices)]
        own = (lifted(digits, a == home) for a, digits in enumerate(axes))
        layout = parent.layout.then(Layout(parent.layout.storage_shape, (*stack, *own)))
        joined = (*parent.indices, *indices)
        if layout is None:
            return None
        return Access(self.leaf, self.source, layout, joined, self.casts, parent.cut)

    def rooted(self) -> "Access | None":
        """The path with every cut undone, which shows how the source must be stored, or None."""
        access: Access | None = self
        while access and access.cut:
            access = access.uncut()
        return access


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array and its access path, if any. For LoRA's `W + A @ B`, `terms` are the addends."""

    array: Any
    access: Access | None = None
    terms: "tuple[Value, Value] | None" = None

    @property
    def base(self) -> "Value":
        """This value without any low-rank update."""
        return self.terms[0] if self.terms else self

    @property
    def source(self) -> object:
        """The argument whose entries it holds, if that is known."""
        return self.access and self.access.source

    @property
    def qarray(self) -> QArray | None:
        """The `QArray` whose entries it holds, if any."""
        return self.source if isinstance(self.source, QArray) else None

    def entry(self, array: jax.Array, index: Index) -> "Value":
        """Wraps `array`, the slice that a scan over this value sees at `index`, with its path."""
        access = self.access
        return Value(array, access.pick(0, index) if access and access.shape[0] else None)

    def transpose(self, order: Sequence[int]) -> "Value":
        return Value(self.array.transpose(order), self.access and self.access.transpose(order))

    def reshape(self, shape: Sequence[int]) -> "Value":
        return Value(self.array.reshape(shape), self.access and self.access.reshape(shape))


def arrays_of(values: Sequence[Value]) -> list[Any]:
    return [x.array for x in values]


def follow(eqn: Equation, operands: Sequence[Value]) -> list[Access | None]:
    """The access paths of an equation's results."""
    name, p = eqn.primitive.name, eqn.params
    if name in FORWARDING:
        return [operand.access for operand in operands]
    access = operands[0].access if operands else None
    if access is None or name not in MOVING or name == "rev":
        return [None] * len(eqn.outvars)
    result = eqn.outvars[0].aval
    if name == "unstack":
        return [access.pick(p["axis"], i) for i in range(len(eqn.outvars))]
    if name == "split":
        starts = np.zeros((len(eqn.outvars), result.ndim), int)
        if not all(isinstance(size, int | np.integer) for size in p["sizes"]):
            return [None] * len(eqn.outvars)
        starts[1:, p["axis"]] = np.cumsum(p["sizes"])[:-1]
        pairs = zip(eqn.outvars, starts.tolist(), strict=True)
        return [_sliced(access, var.aval.shape, at) for var, at in pairs]
    if name == "convert_element_type":
        # A cast from a complex type drops the imaginary part.
        if not jnp.issubdtype(result.dtype, jnp.floating) or eqn.invars[0].aval.dtype.kind == "c":
            return [None]
        return [dataclasses.replace(access, casts=(*access.casts, result.dtype))]
    if name == "transpose":
        return [access.transpose(p["permutation"])]
    if name == "broadcast_in_dim":
        kept = dict(zip(p["broadcast_dimensions"], access.shape, strict=True))
        return [_repeated(access, [kept.get(a, 1) for a in range(result.ndim)], result.shape)]
    if name == "tile":
        before = [n for size in access.shape for n in (1, size)]
        tiled = _repeated(access, before, [n for x in zip(p["reps"], access.shape) for n in x])  # noqa: B905
        return [tiled and tiled.reshape(result.shape)]
    if name in ("reshape", "squeeze"):
        if name == "reshape" and p["dimensions"] is not None:
            access = access.transpose(p["dimensions"])
        return [access.reshape(result.shape)]
    if name == "slice":
        return [_sliced(access, result.shape, p["start_indices"], p["strides"])]
    if name == "dynamic_slice":
        return [_sliced(access, result.shape, [start.array for start in operands[1:]])]
    if name == "gather":
        return [_gathered(access, p, operands[1].array, result.shape)]
    return [access]


def clamped(index: Index, size: int) -> jax.Array:
    """Clamps an index of any integer type to [0, size − 1], and returns it as int32."""
    index = jnp.asarray(index)
    last = min(size - 1, jnp.iinfo(index.dtype).max) if isinstance(size, int) else size - 1
    return jnp.clip(index, 0, last).astype(jnp.int32)


def _repeated(start: Access, before: Sequence[int], after: Sequence[int]) -> Access | None:
    access = start.reshape(before)
    for axis, (old, new) in enumerate(zip(before, after, strict=True)):
        if access and old != new:
            access = access.select(axis, new, "repeat")
    return access


def _sliced(
    start: Access,
    after: Sequence[int],
    starts: Sequence[Index],
    strides: Sequence[int] | None = None,
) -> Access | None:
    """The path after a slice. Single entries are picked first, so a cut moves only one layer."""
    before, access = start.shape, start
    changed = [axis for axis in range(len(before)) if before[axis] != after[axis]]
    first = {
        a: starts[a] if isinstance(starts[a], int) else clamped(starts[a], before[a] - after[a] + 1)
        for a in changed
    }
    for dropped, axis in enumerate(a for a in changed if after[a] == 1):
        access = access.pick(axis - dropped, first[axis])
    sizes = zip(before, after, strict=True)
    result = access.reshape([1 if new == 1 else old for old, new in sizes])
    for axis in (a for a in changed if after[a] != 1):
        if result and strides and strides[axis] != 1 and isinstance(after[axis], int):
            at = jnp.arange(after[axis], dtype=jnp.int32) * strides[axis] + first[axis]
            result = result.select(axis, after[axis], "take", at)
        elif result:
            result = result.select(axis, after[axis], "slice", first[axis])
    return result


def _gathered(
    access: Access, p: Mapping[str, Any], indices: jax.Array, shape: Sequence[int]
) -> Access | None:
    """The path after a gather that takes single entries of one axis and all of the others."""
    numbers, before = p["dimension_numbers"], access.shape
    cut = [axis for axis, size in enumerate(p["slice_sizes"]) if size != before[axis]]
    if len(cut) != 1 or numbers.operand_batching_dims or cut[0] not in numbers.start_index_map:
        return None
    (axis,), fills = cut, p["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if p["slice_sizes"][axis] != 1 or p["mode"] == lax.GatherScatterMode.ONE_HOT:
        return None
    if fills and (len(numbers.start_index_map) > 1 or not np.isnan(p["fill_value"])):
        return None
    *batch, _ = jnp.shape(indices)
    wanted = jnp.asarray(indices)[..., numbers.start_index_map.index(axis)].reshape(-1)
    at = clamped(wanted, before[axis])
    missing = wanted != at.astype(wanted.dtype) if fills else None
    taken = access.select(axis, math.prod(batch), "take", at, missing)
    # The axes of the indices go first, and then to their places among those of the slices.
    taken = taken and taken.transpose([axis, *(a for a in range(len(before)) if a != axis)])
    places = [a for a in range(len(shape)) if a not in numbers.offset_dims]
    places += numbers.offset_dims
    taken = taken and taken.reshape([shape[a] for a in places])
    return taken and taken.transpose(np.argsort(places).tolist())
