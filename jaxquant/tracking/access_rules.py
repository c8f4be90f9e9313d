"""What each primitive does to an access path."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._util.types import Index
from jaxquant.jaxprs.compat import Equation
from jaxquant.jaxprs.primitives import FORWARDING, MOVING
from jaxquant.tracking.access import Access, Value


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
    """The nearest valid index as int32, from one of any integer type."""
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
    """A gather has an access path if it takes single entries of one axis, and all of the others."""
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
