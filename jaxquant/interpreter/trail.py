"""Follows an argument through the operations that only move or cast its elements.

This is how a weight prepared ahead of time is recognized at its contraction, however the model
reshapes it, transposes it or picks a layer out of it on the way.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant.formats import QArray
from jaxquant.formats.layout import Layout
from jaxquant.formats.prepared import Prepared


@dataclasses.dataclass(frozen=True, eq=False)
class Trail:
    """Says that a value equals `layout.arrange(source)[indices]`, cast to each of `casts`.

    Attributes:
        leaf: The position of the argument among the flattened arguments.
        source: The argument itself, traced: an array or a `Prepared`.
        indices: Integers or traced scalars, one for each leading axis of `layout`.
    """

    leaf: int
    source: Any
    layout: Layout
    indices: tuple[Any, ...] = ()
    casts: tuple[np.dtype, ...] = ()

    def transpose(self, order: Sequence[int]) -> "Trail":
        n = len(self.indices)
        layout = self.layout.transpose([*range(n), *(n + axis for axis in order)])
        return dataclasses.replace(self, layout=layout)

    def reshape(self, shape: Sequence[int]) -> "Trail | None":
        layout = self.layout.reshape((*self.layout.stored[: len(self.indices)], *shape))
        return dataclasses.replace(self, layout=layout) if layout else None

    def pick(self, axis: int, index: Any) -> "Trail":
        """Takes one entry of an axis, and drops the axis."""
        rank = len(self.layout.axes) - len(self.indices)
        moved = self.transpose([axis, *(a for a in range(rank) if a != axis)])
        return dataclasses.replace(moved, indices=(*self.indices, index))

    def narrowed(self) -> "Trail | None":
        """The trail from only the picked layer of a prepared stack, so that no more is moved."""
        source, shape, n = self.source, self.layout.shape, len(self.indices)
        if not n or not isinstance(source, Prepared):
            return self
        leading = Layout.identity(shape).axes[:n]
        if not source.layout.axes[:-2][:n] == self.layout.axes[:n] == leading:
            return None
        part = source
        for index in self.indices:
            part = part.take(index)
        part = part.with_layout(Layout(shape[n:], source.layout.axes[n:]))
        return Trail(self.leaf, part, Layout(shape[n:], self.layout.axes[n:]), (), self.casts)


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array, with its trail if it has one."""

    array: Any
    trail: Trail | None = None

    @property
    def stored(self) -> QArray | None:
        """The `QArray` whose entries it holds, if any."""
        source = self.trail and self.trail.source
        return source if isinstance(source, QArray) else None

    def transpose(self, order: Sequence[int]) -> "Value":
        return Value(self.array.transpose(order), self.trail and self.trail.transpose(order))

    def reshape(self, shape: Sequence[int]) -> "Value":
        return Value(self.array.reshape(shape), self.trail and self.trail.reshape(shape))


def follow(eqn: Any, operands: Sequence[Value]) -> list[Trail | None]:
    """The trails of an equation's results."""
    name = eqn.primitive.name
    if name in ("optimization_barrier", "device_put"):
        return [operand.trail for operand in operands]
    trail = operands[0].trail if operands else None
    if trail is None:
        return [None] * len(eqn.outvars)
    before = eqn.invars[0].aval.shape
    if name == "unstack":
        return [trail.pick(eqn.params["axis"], i) for i in range(len(eqn.outvars))]
    if len(eqn.outvars) != 1:
        return [None] * len(eqn.outvars)
    result = eqn.outvars[0].aval
    if name in ("copy", "stop_gradient", "name", "sharding_constraint", "reshard", "pvary"):
        return [trail]
    if name == "convert_element_type" and jnp.issubdtype(result.dtype, jnp.floating):
        if eqn.invars[0].aval.dtype.kind == "c":  # It drops the imaginary part.
            return [None]
        return [dataclasses.replace(trail, casts=(*trail.casts, result.dtype))]
    if name == "transpose":
        return [trail.transpose(eqn.params["permutation"])]
    if name in ("reshape", "squeeze", "broadcast_in_dim"):
        if name == "reshape" and eqn.params["dimensions"] is not None:
            trail = trail.transpose(eqn.params["dimensions"])
        return [trail.reshape(result.shape)]
    if name == "slice" and set(eqn.params["strides"] or ()) <= {1}:
        return [_sliced(trail, before, result.shape, eqn.params["start_indices"])]
    if name == "dynamic_slice":
        return [_sliced(trail, before, result.shape, [start.array for start in operands[1:]])]
    return [None]


def clamped(index: Any, size: int) -> Any:
    """The nearest valid index as int32, from one of any integer type."""
    index = jnp.asarray(index)
    return jnp.clip(index, 0, min(size - 1, jnp.iinfo(index.dtype).max)).astype(jnp.int32)


def _sliced(
    trail: Trail, before: Sequence[int], after: Sequence[int], starts: Sequence[Any]
) -> Trail | None:
    """A slice has a trail if it keeps each axis whole or takes one entry of it."""
    cut = [axis for axis in range(len(before)) if before[axis] != after[axis]]
    if any(after[axis] != 1 for axis in cut):
        return None
    for dropped, axis in enumerate(cut):
        start = starts[axis]
        index = start if isinstance(start, int) else clamped(start, before[axis])
        trail = trail.pick(axis - dropped, index)
    return trail.reshape(after)
