"""Extracts the codes and scales of a value that was sliced or rearranged from a `QArray`.

The value's access path (see `access`) is replayed on the stored *rows*, the vectors along the
quantized axis K. `held` returns the result as a `QArray` and `rows_of` as `Rows`, with no decoding.
`look_up` decodes only the rows that a gather takes from a table, such as a tied embedding.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._util.types import Index
from jaxquant.formats import QArray
from jaxquant.formats.layout import Layout, by_stride
from jaxquant.formats.prepared import Prepared
from jaxquant.formats.qarray import layout_for
from jaxquant.formats.rows import Rows
from jaxquant.jaxprs.compat import Equation
from jaxquant.tracking.access import Access, Cut, Value, clamped


class View(NamedTuple):
    """A quantized value of `shape` as `rows`: its `inner` axes merge into K, after the others."""

    rows: Rows
    inner: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def order(self) -> tuple[int, ...]:
        return (*(a for a in range(len(self.shape)) if a not in self.inner), *self.inner)

    def undone(self) -> Layout | None:
        """The layout that rearranges `rows` back into the value's own axes."""
        spread = Layout.identity(self.rows.shape).reshape([self.shape[a] for a in self.order])
        return spread and spread.transpose([self.order.index(a) for a in range(len(self.shape))])


def _located(access: Access) -> tuple[Rows, Layout] | None:
    """The rows that a path starts from, and their layout as the value before it is indexed."""
    if access.cut:
        start = _cut(access.cut)
        rows, undone = (start.rows, start.undone()) if start else (None, None)
    else:
        rows, undone = Rows.of(access.source), access.source.layout.undone()
    layout = undone and undone.then(access.layout)
    return (rows, layout) if rows and layout else None


def _arranged(rows: Rows, layout: Layout, indices: Sequence[Index]) -> Rows | None:
    """`layout.arrange(rows)[indices]`, indexing first if it can, so that less data is moved."""
    n, k = len(indices), rows.shape[-1]
    if n and all(stride >= k for digits in layout.axes[:n] for _, stride in digits):
        rest = [d for digits in layout.axes[n:] for d in digits]
        rest.sort(key=lambda d: by_stride(d[1]), reverse=True)
        lead = [(size, stride) for size, stride in rest if stride >= k]
        lead += [(size * stride // k, k) for size, stride in rest if stride < k < size * stride]
        last = Layout.identity([k]).axes[0]
        lazy = Layout(layout.shape, (*layout.axes[:n], *((d,) for d in lead), last))
        complete = math.prod(lazy.storage_shape) == math.prod(rows.shape)
        if complete and (whole := rows.rearranged(lazy)):
            after = lazy.undone().then(layout)
            part = functools.reduce(Rows.take, indices, whole)
            return part.rearranged(Layout(part.shape, after.axes[n:])) if after else None
    moved = rows.rearranged(layout)
    return moved and functools.reduce(Rows.take, indices, moved)


def rows_of(access: Access) -> Rows | None:
    """The value as `Rows`, if its last axis is the quantized axis K or a minor factor of K."""
    located = _located(access) if isinstance(access.source, QArray) else None
    return located and _arranged(*located, access.indices)


def view_of(access: Access) -> View | None:
    """A part of a `QArray` as a `View`, if some of its axes together make up the quantized axis."""
    source, shape = access.source, access.shape
    if _is_whole(access) and source.layout == access.layout:
        rows = Rows.of(source)
        return View(rows, (len(shape) - 1,), shape) if rows else None
    if (located := _located(access)) is None:
        return None
    (rows, layout), n = located, len(access.indices)
    k, axes = rows.shape[-1], layout.axes[n:]
    inner = [a for a, digits in enumerate(axes) if digits and digits[-1][1] < k]
    inner.sort(key=lambda a: -axes[a][-1][1])
    if not inner or math.prod(shape[a] for a in inner) != k:
        return None
    outer = [a for a in range(len(shape)) if a not in inner]
    moved = layout.transpose([*range(n), *(n + a for a in outer + inner)])
    merged = moved.reshape((*moved.storage_shape[: n + len(outer)], k))
    found = merged and _arranged(rows, merged, access.indices)
    return View(found, tuple(inner), shape) if found else None


def _is_whole(access: Access) -> bool:
    return not (access.cut or access.indices) and access.layout.is_identity


def _cut(cut: Cut) -> View | None:
    view = view_of(cut.parent)
    if view is None or cut.axis in view.inner:
        return None
    axis = view.order.index(cut.axis)

    def select(x: jax.Array) -> jax.Array:
        if cut.kind == "slice":
            return lax.dynamic_slice_in_dim(x, cut.at, cut.size, axis)
        if cut.kind == "take":
            return jnp.take(x, cut.at, axis, mode="clip")
        return jnp.broadcast_to(x, (*x.shape[:axis], cut.size, *x.shape[axis + 1 :]))

    rows: Rows | None = view.rows.along(axis, select, cut.size)
    if rows and cut.missing is not None:
        along = [-1 if a == axis else 1 for a in range(len(rows.shape))]
        rows = rows.spoiled(cut.missing.reshape(along))
    shape = (*view.shape[: cut.axis], cut.size, *view.shape[cut.axis + 1 :])
    return View(rows, view.inner, shape) if rows else None


def from_view(view: View, layout: Layout | None = None) -> QArray | None:
    """Packs a view as a `QArray`, stored as `layout` if possible, else as `quantize` would."""
    like, undone = view.rows.like, view.undone()
    natural = layout_for(view.shape, like.format, view.inner)
    for choice in (layout or like.layout, natural):
        if (choice.shape, choice.axes[-1]) != (view.shape, natural.axes[-1]):
            continue
        same = view.rows.shape == view.shape == choice.storage_shape and choice == undone
        relative = None if same else undone and undone.then(choice)
        rows = view.rows if same else relative and view.rows.rearranged(relative)
        if rows and (q := rows.packed()):
            return q.with_layout(choice)
    return None


def held(access: Access | None, layout: Layout | None = None) -> QArray | None:
    """The value that a path leads to, as a `QArray`. None if that would need decoding."""
    if access is None or not isinstance(access.source, QArray):
        return None
    q: QArray | None = access.source
    if not _is_whole(access) or layout not in (None, access.source.layout):
        view = view_of(access)
        q = view and from_view(view, layout)
    if q is None or not access.casts:
        return q
    ends = (q.dtype, access.casts[-1])
    if any(all(jnp.promote_types(t, end) != t for end in ends) for t in access.casts[:-1]):
        return None  # It passed through a type that is narrower than both ends.
    return dataclasses.replace(q, dtype=access.casts[-1])


def look_up(
    eqn: Equation, operands: Sequence[Value], accesses: Sequence[Access | None]
) -> jax.Array | None:
    """Computes a gather or dynamic slice of a prepared array by decoding only the rows taken."""
    name = eqn.primitive.name
    if name not in ("gather", "dynamic_slice") or eqn.outvars[0].aval.sharding.mesh.explicit_axes:
        return None
    if name == "gather" and (rows := _by_index(eqn, operands)) is not None:
        return rows
    access = accesses[0]
    if not (access and access.cut and (q := held(dataclasses.replace(access, casts=())))):
        return None
    return functools.reduce(lax.convert_element_type, access.casts, q.dequantize())


def _by_index(eqn: Equation, operands: Sequence[Value]) -> jax.Array | None:
    """The result of a `gather` that takes whole rows of a prepared matrix; else None."""
    access, result, p = operands[0].access, eqn.outvars[0].aval, eqn.params
    if access is None or access.cut or not isinstance(access.source, Prepared):
        return None
    table, shape = access.source, eqn.invars[0].aval.shape
    if len(shape) != 2 or not table.layout == access.layout == Layout.identity(shape):
        return None
    by_rows = lax.GatherDimensionNumbers((len(result.shape) - 1,), (0,), (0,))
    if p["dimension_numbers"] != by_rows or tuple(p["slice_sizes"]) != (1, shape[1]):
        return None
    rows = table.regroup((shape[0], 1, shape[1]))
    if rows is None:
        return None
    wanted = jnp.asarray(operands[1].array).reshape(-1)
    taken = clamped(wanted, shape[0])
    found = jax.vmap(lambda i: rows.take(i).dequantize()[0])(taken)
    found = functools.reduce(jnp.astype, access.casts, found)
    if p["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        inside = wanted == taken.astype(wanted.dtype)
        found = jnp.where(inside[:, None], found, p["fill_value"]).astype(result.dtype)
    return found.reshape(result.shape)
