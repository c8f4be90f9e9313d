"""Writes floats into a `QArray`: only the new entries are rounded. The rest keep their codes."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxquant.formats import Grid, QArray, codec, packing
from jaxquant.formats.rows import Rows, by_row
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Atom, Equation
from jaxquant.jaxprs.primitives import UPDATES
from jaxquant.tracking.access import Access, Value, arrays_of
from jaxquant.tracking.codes import View, from_view, held, view_of

Arrays = Mapping[str, jax.Array]
Put = Callable[[jax.Array, jax.Array], jax.Array]
Get = Callable[[jax.Array], jax.Array]


class Refused(ValueError):
    """Raised if a write cannot be done on codes. Its message completes the caller's sentence."""


def written(
    eqn: Equation, operands: Sequence[Value], target: Access, makers: Mapping[Atom, Equation]
) -> QArray:
    """Applies an update, join or rearrangement to the codes that the path `target` leads to.

    `makers` maps each variable to the equation that defines it.
    """
    name, p = eqn.primitive.name, eqn.params
    if name in UPDATES:
        return _Writer(eqn, operands, target).update()
    if name in ("gather", "rev", "pad"):
        return _Writer(eqn, operands, target).rearrange()
    if name == "select_n":
        return _Writer(eqn, operands, target).select(_varies(eqn.invars[0], makers))
    if len({x.qarray.format for x in operands if x.qarray}) > 1:
        raise Refused("it joins arrays of several formats")
    if name == "stack":
        shape = (*target.shape[: p["axis"]], 1, *target.shape[p["axis"] :])
        operands, target = [x.reshape(shape) for x in operands], target.reshape(shape)  # type: ignore[assignment]
    return _Writer(eqn, operands, target).join(p["axis" if name == "stack" else "dimension"])


def _varies(atom: Atom, makers: Mapping[Atom, Equation]) -> list[int]:
    """The axes along which a value is not known to be constant."""
    maker = None if isinstance(atom, core.Literal) else makers.get(atom)
    if maker and maker.primitive.name == "broadcast_in_dim":
        return [maker.params["broadcast_dimensions"][a] for a in _varies(maker.invars[0], makers)]
    return [axis for axis, size in enumerate(atom.aval.shape) if size != 1]


_encode = jax.jit(codec.fit_and_encode, static_argnums=1)


class _Writer:
    """Computes one equation on the codes and scales of `target`, and keeps its format."""

    def __init__(self, eqn: Equation, operands: Sequence[Value], target: Access) -> None:
        view = view_of(target)
        if view is None or not view.rows.is_plain:
            raise Refused(
                f"its rows in {target.source.spec} cannot be written one by one here. Quantize it "
                "with jq.quantize, in a scalar format, along an axis that the function keeps whole"
            )
        self.eqn, self.operands, self.result = eqn, operands, eqn.outvars[0].aval
        self.target, self.view, self.rows, self.like = target, view, view.rows, view.rows.like
        # `shared` names the parameters that span several rows, and `per_row` all other arrays.
        self.shared = [name for name, b in self.like.format.blocks.items() if b[:-1] != (1,)]
        self.per_row = [name for name in self.rows.arrays if name not in self.shared]

    def _check_rows_are_alone(self) -> None:
        format = self.like.format
        if fitted := [name for name in self.shared if name not in self.like.given]:
            raise Refused(
                f"in {format}, old and new rows would share one fitted {fitted[0]}. Use a format "
                f"with scales for each row, such as int8, fp8 or int4/32, with axis=-1; or give it "
                f"a static one, by quantize(..., {fitted[0]}=...) or by calibrate"
            )
        if any(n not in (1, None) for name in self.shared for n in format.blocks[name][:-1]):
            raise Refused(f"the blocks of {format} span rows. Use blocks along one axis, as /32")

    def _rounded(self, new: Value, order: Sequence[int], given: Arrays) -> Arrays:
        """Quantizes `new` to codes and parameters. `order` lists its row axes, then K's axes."""
        like, lead = self.like, order[: len(order) - len(self.view.inner)]
        shape = [*(jnp.shape(new.array)[a] for a in lead), self.rows.shape[-1]]
        # Entries that are codes already are copied, unless their static scales may be other ones.
        if new.qarray and new.access and new.qarray.format == like.format:
            own = new.access.transpose(order).reshape(shape)
            view = own and (own.leaf == self.target.leaf or not like.given) and view_of(own)
            if view and view.inner == (len(lead),) and view.rows.is_plain:
                return {name: view.rows.full(name) for name in view.rows.arrays}
        x = lax.stop_gradient(jnp.transpose(new.array, order).reshape(shape))[None]
        grid = Grid(**{name: value[None] for name, value in given.items()})
        codes, grid = _encode(x, by_row(like.format), grid)
        arrays = {"codes": packing.pack(codes, like.format.bits), **grid.arrays()}
        return {
            name: jnp.broadcast_to(arrays[name][0].astype(x.dtype), (*shape[:-1], x.shape[-1]))
            for name, x in self.rows.arrays.items()
        }

    def _all_rows(self, cases: Sequence[Value]) -> dict[str, list[jax.Array]]:
        """Quantizes each of `cases`, and lists their codes and per-row parameters by name."""
        self._check_rows_are_alone()
        given = {name: self.rows.arrays[name] for name in self.like.given}
        if any(math.prod(x.shape[:-1]) > 1 for x in given.values()):
            raise Refused("new rows have no static scales of their own. Use dynamic_update_slice")
        parts = [self._rounded(x, self.view.order, given) for x in cases]
        return {name: [part[name] for part in parts] for name in self.per_row}

    def _finished(self, changed: Arrays, inner: tuple[int, ...] | None = None) -> QArray:
        """The resulting `QArray`, with the `changed` arrays. `inner` are its quantized axes."""
        shape, inner = self.result.shape, inner or self.view.inner
        lead = [n for a, n in enumerate(shape) if a not in inner]
        like = dataclasses.replace(self.like, dtype=self.result.dtype)
        rows = Rows(like, (*lead, self.rows.shape[-1]), {**self.rows.arrays, **changed})
        q = from_view(View(rows, inner, shape))
        assert q is not None
        return q

    def update(self) -> QArray:
        """Computes a `dynamic_update_slice` or a `scatter`, rounding only the update."""
        view, rows, result = self.view, self.rows, self.result
        scatters = self.eqn.primitive.name == "scatter"
        new = self.operands[2 if scatters else 1]
        # For each axis that the update has a window on, that axis of the update.
        windows = dict(enumerate(range(result.ndim)))
        if scatters:
            numbers = self.eqn.params["dimension_numbers"]
            dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
            kept = [a for a in range(result.ndim) if a not in dropped]
            windows = dict(zip(kept, map(int, numbers.update_window_dims), strict=True))
        sizes = jnp.shape(new.array)
        whole = [a for a in windows if sizes[windows[a]] == result.shape[a]]
        if cut := [a for a in view.inner if a not in whole]:
            return self._entry_by_entry(2 if scatters else 1, cut[0], whole)
        self._check_rows_are_alone()

        order = [a for a in range(len(sizes)) if a not in windows.values()]
        order += [windows[a] for a in view.order if a in windows]
        lead = [sizes[a] for a in order[: -len(view.inner)]]
        put, get = (self._scatter if scatters else self._slice)(lead)

        def spread(x: jax.Array) -> jax.Array:
            """Gives `x` as many axes for K as the value has, so that the indices still apply."""
            return lax.expand_dims(x, range(x.ndim - 1, x.ndim - 2 + len(view.inner)))

        given = {}
        for name in self.like.given:
            alike = math.prod(rows.arrays[name].shape[:-1]) == 1
            x = rows.arrays[name] if alike else get(spread(rows.full(name)))
            given[name] = x.reshape(*([1] * len(lead) if alike else lead), x.shape[-1])
        parts = self._rounded(new, order, given)
        old = {name: x for name, x in rows.arrays.items() if name not in given}
        return self._finished(
            {name: put(spread(x), spread(parts[name])).reshape(x.shape) for name, x in old.items()}
        )

    def _slice(self, lead: list[int]) -> tuple[Put, Get]:
        starts = [self.operands[2 + a].array for a in self.view.order]
        return (
            lambda x, new: lax.dynamic_update_slice(x, new, starts, allow_negative_indices=False),
            lambda x: lax.dynamic_slice(
                x, starts, (*lead, *x.shape[len(lead) :]), allow_negative_indices=False
            ),
        )

    def _scatter(self, lead: list[int]) -> tuple[Put, Get]:
        p, indices, inner = self.eqn.params, self.operands[1].array, self.view.inner
        _, *on_operand, on_indices = p["dimension_numbers"]
        first = jnp.ndim(indices) - 1
        moved = (tuple(map(self.view.order.index, axes)) for axes in on_operand)
        fields = [tuple(range(first, len(lead) + len(inner))), *moved, on_indices]
        numbers = lax.ScatterDimensionNumbers(*fields)
        options = {name: p[name] for name in ("indices_are_sorted", "unique_indices", "mode")}

        def get(x: jax.Array) -> jax.Array:
            window = iter((*lead[first:], *x.shape[-len(inner) :]))
            dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
            sizes = [1 if a in dropped else next(window) for a in range(x.ndim)]
            return lax.gather(x, indices, lax.GatherDimensionNumbers(*fields), sizes, mode="clip")

        return lambda x, new: lax.scatter(x, indices, new, numbers, **options), get

    def _entry_by_entry(self, place: int, cut: int, whole: Sequence[int]) -> QArray:
        """Writes operand `place` into parts of rows. Needs unpacked codes and one static scale."""
        q, shape = held(self.target), self.result.shape
        assert q is not None
        fixed = all(name in q.given and jnp.size(getattr(q, name)) == 1 for name in q.format.blocks)
        if not fixed or q.format.bits not in (8, 16, 32):
            better = max(whole, key=lambda a: (a == len(shape) - 1, shape[a]), default=None)
            same = shape == self.target.source.shape
            remedy = f"axis={better}" if same else f"the axis that is axis {better} of {shape}"
            raise Refused(
                f"it writes a part of axis {cut} of {shape}, whose entries share scales or "
                f"bytes in {q.format}. Quantize along "
                + (f"{remedy}, which it writes whole" if whole else "an axis that it writes whole")
            )
        arrays = arrays_of(self.operands)
        grid = jax.tree.map(lambda x: x.reshape(1, 1), q.grid)
        new = lax.stop_gradient(jnp.reshape(arrays[place], (1, -1)))
        arrays[place] = _encode(new, by_row(q.format), grid)[0].reshape(jnp.shape(arrays[place]))
        arrays[0] = q.layout.restore(q.codes)
        return dataclasses.replace(q, codes=q.layout.arrange(compat.bind(self.eqn, arrays)[0]))

    def join(self, axis: int) -> QArray:
        """Computes a `concatenate` or a `stack` along an axis that is not the quantized one."""
        if axis in self.view.inner:
            raise Refused(f"it joins arrays along axis {axis}, which is the quantized one")
        parts = self._all_rows([x for x in self.operands if jnp.shape(x.array)[axis] != 0])
        along = self.view.order.index(axis)
        return self._finished({name: jnp.concatenate(xs, along) for name, xs in parts.items()})

    def select(self, varies: Sequence[int]) -> QArray:
        """Computes a `select_n` of whole rows. Its mask varies only along the axes `varies`."""
        view, arrays = self.view, {}
        if set(varies) & set(view.inner):
            raise Refused(
                "its mask may vary along the quantized axis. Give the mask length 1 there"
            )
        which = jnp.broadcast_to(self.operands[0].array, view.shape).transpose(view.order)
        which = which[(..., *[0] * len(view.inner))][..., None]
        for name, cases in self._all_rows(self.operands[1:]).items():
            arrays[name] = lax.select_n(jnp.broadcast_to(which, cases[0].shape), *cases)
        return self._finished(arrays)

    def rearrange(self) -> QArray:
        """Computes a `gather`, a `rev` or a `pad` that leaves each row whole.

        The operation is applied to the rows' numbers, with -1 for a row that it fills in.
        """
        name, p, view, rows = self.eqn.primitive.name, self.eqn.params, self.view, self.rows
        inner, filler = view.inner, None
        shape = [1 if a in inner else n for a, n in enumerate(view.shape)]
        numbers = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)

        def check_whole(cuts: Callable[[int], bool]) -> None:
            for axis in filter(cuts, inner):
                raise Refused(f"it moves entries along axis {axis}, which is the quantized one")

        if name == "gather":
            dims, indices = p["dimension_numbers"], self.operands[1].array
            dropped = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
            check_whole(lambda a: a in dropped or p["slice_sizes"][a] != view.shape[a])
            sizes = tuple(1 if a in inner else n for a, n in enumerate(p["slice_sizes"]))
            filler = p["fill_value"] if p["mode"] == lax.GatherScatterMode.FILL_OR_DROP else None
            numbers = lax.gather(numbers, indices, dims, sizes, mode=p["mode"], fill_value=-1)
            kept = [a for a in range(len(shape)) if a not in dropped]
            inner = tuple(dims.offset_dims[kept.index(a)] for a in inner)
        elif name == "pad":
            check_whole(lambda a: any(p["padding_config"][a]))
            numbers = lax.pad(numbers, jnp.int32(-1), p["padding_config"])
            filler = self.operands[1].array
        else:
            check_whole(lambda a: a in p["dimensions"])
            numbers = lax.rev(numbers, p["dimensions"])
        numbers = lax.squeeze(numbers, inner)

        def taken(name: str, x: jax.Array) -> jax.Array:
            if name != "codes" and math.prod(x.shape[:-1]) == 1:
                return x.reshape(*[1] * numbers.ndim, -1)
            return rows.full(name).reshape(-1, x.shape[-1])[numbers]

        arrays = {name: taken(name, x) for name, x in rows.arrays.items()}
        if filler is not None:
            row = jnp.full([n if a in view.inner else 1 for a, n in enumerate(view.shape)], filler)
            for name, (new,) in self._all_rows([Value(row.astype(self.result.dtype))]).items():
                arrays[name] = jnp.where(numbers[..., None] < 0, new.reshape(-1), arrays[name])
        return self._finished(arrays, inner)
