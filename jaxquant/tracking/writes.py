"""Writes floats into a `QArray`: only the new entries are rounded. The rest keep their codes."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats import Grid, QArray, codec, packing
from jaxquant.formats.rows import Rows, by_row
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Equation
from jaxquant.tracking.access import Access, Value
from jaxquant.tracking.codes import View, from_view, held, view_of

Arrays = Mapping[str, jax.Array]


class Refused(ValueError):
    """Says why entries cannot be written, as the rest of a sentence."""


def _writable(access: Access) -> View:
    view = view_of(access)
    if view is None or not view.rows.is_plain:
        raise Refused(
            f"its rows in {access.source.spec} cannot be written one by one here. Quantize it with "
            "jq.quantize, in a scalar format, along an axis that the function keeps whole"
        )
    return view


def _shared(rows: Rows) -> list[str]:
    """The parameters that span several rows."""
    return [name for name, block in rows.like.format.blocks.items() if block[:-1] != (1,)]


def _per_row(rows: Rows) -> list[str]:
    """The codes, and the parameters that each row has to itself."""
    return [name for name in rows.arrays if name not in _shared(rows)]


def _check_rows_are_alone(rows: Rows) -> None:
    like = rows.like
    if fitted := [name for name in _shared(rows) if name not in like.given]:
        raise Refused(
            f"in {like.format}, old and new rows would share one fitted {fitted[0]}. Use a format "
            f"with scales for each row, such as int8, fp8 or int4/32, with axis=-1; or give it "
            f"a static one, by quantize(..., {fitted[0]}=...) or by calibrate"
        )
    if any(n not in (1, None) for name in _shared(rows) for n in like.format.blocks[name][:-1]):
        raise Refused(f"the blocks of {like.format} span rows. Use blocks along one axis, as /32")


def _rounded(
    target: Access, rows: Rows, new: Value, order: Sequence[int], lead: int, given: Arrays
) -> Arrays:
    """The arrays for `new`, whose axes in `order` are `lead` axes of rows, and then K."""
    like, shape = rows.like, [jnp.shape(new.array)[a] for a in order]
    shape[lead:] = [rows.shape[-1]]
    source = new.qarray
    # Entries that are codes already are copied, unless their static scales may be other ones.
    if source and new.access and source.format == like.format:
        own = new.access.transpose(order).reshape(shape)
        view = view_of(own) if own and (own.leaf == target.leaf or not like.given) else None
        if view and view.inner == (lead,) and view.rows.is_plain:
            return {name: view.rows.full(name) for name in view.rows.arrays}
    x = lax.stop_gradient(jnp.transpose(new.array, order).reshape(shape))[None]
    grid = Grid(**{name: value[None] for name, value in given.items()})
    codes, grid = _encode(x, by_row(like.format), grid)
    arrays = {"codes": packing.pack(codes, like.format.bits), **grid.arrays()}
    return {
        name: jnp.broadcast_to(arrays[name][0].astype(x.dtype), (*shape[:-1], x.shape[-1]))
        for name, x in rows.arrays.items()
    }


_encode = jax.jit(codec.fit_and_encode, static_argnums=1)


def _finished(view: View, arrays: Arrays, shape: tuple[int, ...], dtype: np.dtype) -> QArray:
    lead = [n for a, n in enumerate(shape) if a not in view.inner]
    like = dataclasses.replace(view.rows.like, dtype=dtype)
    q = from_view(View(Rows(like, (*lead, view.rows.shape[-1]), arrays), view.inner, shape))
    assert q is not None
    return q


def update(eqn: Equation, operands: Sequence[Value]) -> QArray:
    """The result of a `dynamic_update_slice` or a `scatter` into a value that is held as codes."""
    target, result = operands[0].access, eqn.outvars[0].aval
    assert target is not None
    view, scatters = _writable(target), eqn.primitive.name == "scatter"
    rows, new = view.rows, operands[2 if scatters else 1]
    # For each axis that the update has a window on, that axis of the update.
    windows = dict(enumerate(range(result.ndim)))
    if scatters:
        numbers = eqn.params["dimension_numbers"]
        dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        kept = [a for a in range(result.ndim) if a not in dropped]
        windows = dict(zip(kept, map(int, numbers.update_window_dims), strict=True))
    sizes = jnp.shape(new.array)
    whole = [a for a in windows if sizes[windows[a]] == result.shape[a]]
    if cut := [a for a in view.inner if a not in whole]:
        return _entry_by_entry(eqn, operands, cut[0], whole)
    _check_rows_are_alone(rows)

    order = [a for a in range(len(sizes)) if a not in windows.values()]
    order += [windows[a] for a in view.order if a in windows]
    lead = len(order) - len(view.inner)
    counts = [sizes[a] for a in order[:lead]]
    put, get = _scatter(eqn, operands, view, counts) if scatters else _slice(operands, view, counts)

    def spread(x: jax.Array) -> jax.Array:
        """With as many axes for K as the value has, so that every index keeps its meaning."""
        return lax.expand_dims(x, range(x.ndim - 1, x.ndim - 2 + len(view.inner)))

    given = {}
    for name in rows.like.given:
        x = rows.arrays[name]
        alike = math.prod(x.shape[:-1]) == 1
        x = x if alike else get(spread(rows.full(name)))
        given[name] = x.reshape(*([1] * lead if alike else x.shape[:lead]), x.shape[-1])
    parts = _rounded(target, rows, new, order, lead, given)
    arrays = {
        name: x if name in given else put(spread(x), spread(parts[name])).reshape(x.shape)
        for name, x in rows.arrays.items()
    }
    return _finished(view, arrays, result.shape, result.dtype)


Put = Callable[[jax.Array, jax.Array], jax.Array]
Get = Callable[[jax.Array], jax.Array]


def _slice(operands: Sequence[Value], view: View, lead: list[int]) -> tuple[Put, Get]:
    starts = [operands[2 + a].array for a in view.order]
    return (
        lambda x, part: lax.dynamic_update_slice(x, part, starts, allow_negative_indices=False),
        lambda x: lax.dynamic_slice(
            x, starts, (*lead, *x.shape[len(lead) :]), allow_negative_indices=False
        ),
    )


def _scatter(
    eqn: Equation, operands: Sequence[Value], view: View, lead: list[int]
) -> tuple[Put, Get]:
    old, indices = eqn.params["dimension_numbers"], operands[1].array
    first = jnp.ndim(indices) - 1

    def moved(axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(view.order.index(a) for a in axes)

    fields = (
        tuple(range(first, len(lead) + len(view.inner))),
        moved(old.inserted_window_dims),
        moved(old.scatter_dims_to_operand_dims),
        moved(old.operand_batching_dims),
        old.scatter_indices_batching_dims,
    )

    def put(x: jax.Array, part: jax.Array) -> jax.Array:
        options = {k: eqn.params[k] for k in ("indices_are_sorted", "unique_indices", "mode")}
        return lax.scatter(x, indices, part, lax.ScatterDimensionNumbers(*fields), **options)

    def get(x: jax.Array) -> jax.Array:
        window = iter((*lead[first:], *x.shape[-len(view.inner) :]))
        sizes = [1 if a in fields[1] + fields[3] else next(window) for a in range(x.ndim)]
        return lax.gather(x, indices, lax.GatherDimensionNumbers(*fields), sizes, mode="clip")

    return put, get


def _entry_by_entry(
    eqn: Equation, operands: Sequence[Value], cut: int, whole: Sequence[int]
) -> QArray:
    """Writes a part of each row, which takes unpacked codes and one static grid for all of them."""
    q, result = held(operands[0].access), eqn.outvars[0].aval
    assert q is not None
    format, place = q.format, 2 if eqn.primitive.name == "scatter" else 1
    fixed = all(name in q.given and jnp.size(getattr(q, name)) == 1 for name in format.blocks)
    if not fixed or format.bits not in (8, 16, 32):
        better = max(whole, key=lambda a: (a == result.ndim - 1, result.shape[a]), default=None)
        same = result.shape == operands[0].access.source.shape  # type: ignore[union-attr]
        remedy = f"axis={better}" if same else f"the axis that is axis {better} of {result.shape}"
        raise Refused(
            f"it writes a part of axis {cut} of {result.shape}, whose entries share scales or "
            f"bytes in {format}. Quantize along "
            + (f"{remedy}, which it writes whole" if whole else "an axis that it writes whole")
        )
    arrays = [x.array for x in operands]
    grid = jax.tree.map(lambda x: x.reshape(1, 1), q.grid)
    new = lax.stop_gradient(jnp.reshape(arrays[place], (1, -1)))
    arrays[place] = _encode(new, by_row(format), grid)[0].reshape(jnp.shape(arrays[place]))
    arrays[0] = q.layout.restore(q.codes)
    return dataclasses.replace(q, codes=q.layout.arrange(compat.bind(eqn, arrays)[0]))


def _all_rows(target: Access, view: View, cases: Sequence[Value]) -> list[Arrays]:
    """Values with the axes of `view`, each as its arrays."""
    rows = view.rows
    _check_rows_are_alone(rows)
    given = {name: rows.arrays[name] for name in rows.like.given}
    if any(math.prod(x.shape[:-1]) > 1 for x in given.values()):
        raise Refused("new rows have no static scales of their own. Use dynamic_update_slice")
    return [_rounded(target, rows, x, view.order, len(rows.shape) - 1, given) for x in cases]


def join(eqn: Equation, operands: Sequence[Value], target: Access) -> QArray:
    """The result of a `concatenate` or a `stack`, in the format of the operand with `target`."""
    result = eqn.outvars[0].aval
    if eqn.primitive.name == "stack":
        axis = eqn.params["axis"]
        shape = (*result.shape[:axis], 1, *result.shape[axis + 1 :])
        operands, target = [x.reshape(shape) for x in operands], target.reshape(shape)  # type: ignore[assignment]
    else:
        axis = eqn.params["dimension"]
    view = _writable(target)
    if axis in view.inner:
        raise Refused(f"it joins arrays along axis {axis}, which is the quantized one")
    parts = _all_rows(target, view, [x for x in operands if jnp.shape(x.array)[axis] != 0])
    arrays = dict(view.rows.arrays)
    for name in _per_row(view.rows):
        arrays[name] = jnp.concatenate([part[name] for part in parts], view.order.index(axis))
    return _finished(view, arrays, result.shape, result.dtype)


def select(
    eqn: Equation, operands: Sequence[Value], target: Access, varies: Sequence[int]
) -> QArray:
    """The result of a `select_n` whose choice varies along some axes only."""
    view, result = _writable(target), eqn.outvars[0].aval
    if set(varies) & set(view.inner):
        raise Refused("its mask may vary along the quantized axis. Give the mask length 1 there")
    which = jnp.broadcast_to(operands[0].array, result.shape).transpose(view.order)
    which = which[(..., *[0] * len(view.inner))][..., None]
    parts, arrays = _all_rows(target, view, operands[1:]), dict(view.rows.arrays)
    for name in _per_row(view.rows):
        cases = (part[name] for part in parts)
        arrays[name] = lax.select_n(jnp.broadcast_to(which, arrays[name].shape), *cases)
    return _finished(view, arrays, result.shape, result.dtype)


def rearrange(eqn: Equation, operands: Sequence[Value], target: Access) -> QArray:
    """The result of a `gather`, a `rev` or a `pad` that leaves each row whole.

    The operation is applied to the rows' numbers, with -1 for a row that it fills in.
    """
    name, p, result, view = eqn.primitive.name, eqn.params, eqn.outvars[0].aval, _writable(target)
    rows, inner, filler = view.rows, view.inner, None
    shape = [1 if a in inner else n for a, n in enumerate(view.shape)]
    numbers = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
    if name == "gather":
        dims = p["dimension_numbers"]
        dropped = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
        cut = [a for a in inner if a in dropped or p["slice_sizes"][a] != view.shape[a]]
    elif name == "pad":
        cut = [a for a in inner if any(p["padding_config"][a])]
    else:
        cut = [a for a in inner if a in p["dimensions"]]
    if cut:
        raise Refused(f"it moves entries along axis {cut[0]}, which is the quantized one")
    if name == "gather":
        sizes = tuple(1 if a in inner else n for a, n in enumerate(p["slice_sizes"]))
        if p["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            filler = p["fill_value"]
        numbers = lax.gather(numbers, operands[1].array, dims, sizes, mode=p["mode"], fill_value=-1)
        kept = [a for a in range(len(shape)) if a not in dropped]
        inner = tuple(dims.offset_dims[kept.index(a)] for a in inner)
    elif name == "pad":
        numbers, filler = lax.pad(numbers, jnp.int32(-1), p["padding_config"]), operands[1].array
    else:
        numbers = lax.rev(numbers, p["dimensions"])
    numbers = lax.squeeze(numbers, inner)

    def taken(name: str, x: jax.Array) -> jax.Array:
        if name != "codes" and math.prod(x.shape[:-1]) == 1:
            return x.reshape(*[1] * numbers.ndim, -1)
        return rows.full(name).reshape(-1, x.shape[-1])[numbers]

    arrays = {name: taken(name, x) for name, x in rows.arrays.items()}
    if filler is not None:
        row = jnp.full([1 if a not in view.inner else n for a, n in enumerate(view.shape)], filler)
        (new,) = _all_rows(target, view, [Value(row.astype(result.dtype))])
        for name in _per_row(rows):
            arrays[name] = jnp.where(numbers[..., None] < 0, new[name].reshape(-1), arrays[name])
    return _finished(view._replace(inner=inner), arrays, result.shape, result.dtype)
