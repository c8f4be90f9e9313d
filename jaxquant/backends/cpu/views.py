"""Copies the rows of a strided float operand, such as a convolution's windows, into a buffer."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant.backends.cpu.floats import BF16, F16, convert
from jaxquant.backends.cpu.ir import F32, F64, I64, Function, IrValue, Pointer, routine
from jaxquant.backends.cpu.vectors import transpose
from jaxquant.contraction import Contraction
from jaxquant.formats.layout import Digits
from jaxquant.strided import Strided

FLOATS = BF16, F16, F32, F64
_GROUPS = "batch", "row", "run"


class ViewKind(NamedTuple):
    """A view's dtype, its axis counts for batch, row and run, and whether rows have stride 1."""

    dtype: np.dtype
    counts: tuple[int, int, int]
    across: bool

    @property
    def word(self) -> np.dtype:
        """The float type that the view's values are loaded as."""
        return F64 if self.dtype == F64 else F32


def _parts(view: Strided) -> tuple[int, tuple[Digits, Digits, Digits]]:
    """The length of a *run* of contiguous terms, and the (size, stride) pairs that locate runs."""
    if view.terms and view.terms[-1][1] == 1:
        return view.terms[-1][0], (view.batch, view.rows, view.terms[:-1])
    return 1, (view.batch, view.rows, view.terms)


def kind_of(view: Strided) -> ViewKind:
    counts: Any = tuple(max(len(digits), 1) for digits in _parts(view)[1])
    across = len(view.rows) == len(view.terms) == 1 and view.rows[0][1] == 1 != view.terms[0][1]
    return ViewKind(np.dtype(view.array.dtype), counts, across)


def values_of(view: Strided) -> dict[str, Any]:
    """The arguments of `load` for a view: its array, its run length, and its sizes and strides."""
    run, groups = _parts(view)
    values = {"source": view.array, "run": run}
    for name, digits in zip(_GROUPS, groups, strict=True):
        for i, (size, stride) in enumerate(digits or [(1, 0)]):
            values |= {f"{name}_size{i}": size, f"{name}_step{i}": stride * view.array.itemsize}
    return values


def view_of(c: Contraction, x: jax.Array, side: int, source: Strided | None = None) -> Strided:
    """A view of `source`, or else of `x`, copied only if neither rows nor terms are contiguous."""
    view = source or Strided.of(c, x, side)
    if source is None and c.k > 1 == _parts(view)[0] and not kind_of(view).across:
        view = Strided.of(c.as_matrices(), c.matrix(x, side), side)
    return view if x.dtype in FLOATS else dataclasses.replace(view, array=view.array.astype(F32))


def place(f: Function, name: str, count: int, number: IrValue) -> IrValue:
    place = f.constant(0, I64)
    for i in reversed(range(1, count)):
        size = f.size(f"{name}_size{i}")
        place, number = place + number % size * f.size(f"{name}_step{i}"), number // size
    return place + number * f.size(f"{name}_step0")


def row_groups(f: Function) -> Iterator[tuple[IrValue, dict[str, Any]]]:
    """Loops over units of `height` rows. Yields the first's flat index, and `load`'s arguments."""
    m, height = f.size("m"), f.size("height")
    groups = (m + height - 1) // height
    for unit in f.loop(f.size("stop"), start=f.size("start")):
        entry, row = unit // groups, unit % groups * height
        yield entry * m + row, {"entry": entry, "row": row, "count": (m - row).min(height)}


def _load_across(f: Function, kind: ViewKind, source: Pointer) -> None:
    """Loads rows of stride 1, by reading square tiles and transposing them."""
    lanes, size, padded = f.lanes, kind.word.itemsize, f.size("padded")
    tile, step = f.local(size * lanes * lanes), f.size("run_step0")
    for first in f.loop(padded, lanes):
        for i in f.loop(lanes):
            at = source + (first + i) * step
            count = (first + i < f.size("k")).where(f.size("count"), 0)
            for line in range(0, lanes * kind.dtype.itemsize + 1, 64):
                (at + (2 * lanes * step + line)).prefetch()
            found = at.load_first(count, kind.dtype, lanes)
            (tile + size * lanes * i).store(convert(found, kind.word))
        to = f.buffer("floats") + size * first
        if kind.word == F32:
            f.call(transpose, source=tile, source_stride=4 * lanes, to=to, to_stride=4 * padded)
            continue
        for r in f.loop(lanes):
            for j in range(lanes):
                (to + size * (r * padded + j)).store((tile + size * (r + j * lanes)).load(F64))


@routine
def load(f: Function, kind: ViewKind) -> None:
    """Copies `count` rows, from `row` of `entry` on, to `floats`, and pads them with zeros.

    Rows lie `padded` words apart, and a vector may be written past the last. If the source's
    rows have stride 1, a whole group is written.
    """
    lanes, size, k, padded = f.lanes, kind.word.itemsize, f.size("k"), f.size("padded")
    source = f.buffer("source") + place(f, "batch", kind.counts[0], f.size("entry"))
    if kind.across:
        return _load_across(f, kind, source + f.size("row") * kind.dtype.itemsize)
    run = f.size("run")
    runs, whole = k // run, run - run % lanes
    for i in f.loop(f.size("count")):
        row = source + place(f, "row", kind.counts[1], f.size("row") + i)
        to = f.buffer("floats") + size * padded * i
        for j in f.loop(runs):
            start = row + place(f, "run", kind.counts[2], j)
            for term in f.loop(whole, lanes):
                line = (start + kind.dtype.itemsize * term).load(kind.dtype, lanes)
                (to + size * (j * run + term)).store(convert(line, kind.word))
            with f.when(whole < run):
                rest = start + kind.dtype.itemsize * whole
                line = rest.load_first(run - whole, kind.dtype, lanes)
                (to + size * (j * run + whole)).store(convert(line, kind.word))
        for term in f.loop(padded, lanes, start=k):
            (to + size * term).store(f.constant(0, kind.word, lanes))
