"""Applies a file's scales and offsets to a weight, whose axes the vendor may order differently."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jaxquant._util.warnings import some
from jaxquant.formats import Format, Grid
from jaxquant.formats.blocks import counts
from jaxquant.formats.layout import Layout
from jaxquant.interchange.qnn.conversion import tensor_of
from jaxquant.interchange.qnn.matching import NamedOperand
from jaxquant.interchange.qnn.params import QuantizeParams


class _Arrangement(NamedTuple):
    """How a vendor may hold a weight, which `layout` takes to (output channels, K).

    The entries of `axis` have scales of their own, and blocks run along `block_axis`.
    """

    layout: Layout
    axis: int
    block_axis: int


def _views(shape: tuple[int, ...], by_input: bool) -> Iterator[_Arrangement]:
    batch, rows, *contracted = shape
    channels, k = batch * rows, math.prod(contracted)
    for *window, inputs in dict.fromkeys([tuple(contracted or [1]), (k,)]):
        n = len(window)
        outputs_first = ((channels, inputs, *window), (0, *range(2, n + 2), 1), (0, 1))
        outputs_last = ((*window, inputs, channels), (n + 1, *range(n + 1)), (n + 1, n))
        for own, order, axes in (outputs_first, outputs_last):
            if layout := Layout.identity(own).transpose(order).reshape((channels, k)):
                yield _Arrangement(layout, *(axes[::-1] if by_input else axes))


def _fits(
    p: QuantizeParams, operand: NamedOperand, by_input: bool
) -> Iterator[tuple[QuantizeParams, _Arrangement]]:
    """The parameters resolved in each view that they fit, the likeliest first."""
    views, sizes = list(_views(operand.shape, by_input)), p.block_size
    if isinstance(sizes, tuple):
        views = [v for v in views if len(v.layout.shape) == len(sizes)]
        views = [v for v in views if sizes[v.axis] in (1, None)]
        views.sort(key=lambda v: (sizes[v.axis] != 1, sizes[v.block_axis] in (1, None)))
    for view in views:
        stated = isinstance(sizes, tuple) and p.block_scales is None
        axes = {} if stated else {"axis": view.axis, "block_axis": view.block_axis}
        with contextlib.suppress(ValueError):
            yield p.resolve(view.layout.shape, **axes), view


def _grid(p: QuantizeParams, layout: Layout, shape: tuple[int, ...]) -> tuple[Format, Grid]:
    """Resolved parameters as those of (batch, rows, K)."""
    format, grid = tensor_of(p, layout.shape).in_layout(layout)
    batch, rows = shape[:2]
    arrays = {}
    for name, values in grid.arrays().items():
        if len(values) > 1 and batch > 1 and rows % (format.blocks[name][0] or 1):
            raise ValueError(f"its blocks cross the {batch} groups of the weight.")
        needed = counts((batch, rows, layout.storage_shape[-1]), format.blocks[name])
        arrays[name] = values.reshape(needed) if len(values) > 1 else values[None]
    return format, Grid(**arrays)


class WeightReader:
    """Reads the weights of one file, and notes those whose axes it leaves in doubt.

    A stated axis is one of the vendor's array, which may be our array's transpose. Its length
    tells output from input channels, unless the weight is square. Then the only evidence is where
    the file's other weights have their output channels.
    """

    def __init__(self, by_input: Collection[str] | None) -> None:
        if isinstance(by_input, str) or not isinstance(by_input, Collection | None):
            raise TypeError(f"by_input is a list of the file's names, but got {by_input!r}.")
        self._by_input = by_input
        self._read: set[str] = set()
        self._output_axes: dict[int, set[int]] = collections.defaultdict(set)  # By rank.
        self._square: dict[str, tuple[int, int]] = {}  # The rank, and the stated axis.

    def read(self, name: str, p: QuantizeParams, operand: NamedOperand) -> tuple[Format, Grid]:
        """The format and grid that the file's tensor `name` gives to an operand."""
        self._read.add(name)
        shape, by_input = operand.shape, name in (self._by_input or ())
        if p.scales.size == 1 and p.block_scales is None and p.block_size is not None:
            p = dataclasses.replace(p, block_size=None, scales=p.scales.ravel())
        if fit := next(_fits(p, operand, by_input), None):
            self._note(name, p, operand, fit[1])
            return _grid(fit[0], fit[1].layout, shape)
        # Only a matrix can be mistaken for its transpose.
        own, sizes = operand.layout, p.block_size
        if own and isinstance(sizes, tuple) and len(sizes) == len(own.shape) > 2:
            return _grid(p.resolve(own.shape), own, shape)
        hint = ""
        if any(_fits(p, operand, not by_input)):
            hint = f" It fits its input channels: if that is meant, pass by_input=[{name!r}]."
            hint = " It fits its output channels: take it out of by_input=." if by_input else hint
        raise ValueError(
            f"{p} does not fit a weight of {shape[0] * shape[1]} output channels that contracts "
            f"{shape[2:]}.{hint}"
        )

    def _note(
        self, name: str, p: QuantizeParams, operand: NamedOperand, view: _Arrangement
    ) -> None:
        stated = isinstance(p.block_size, tuple) or p.scales.ndim > 1
        axis = view.axis if stated else p.axis
        if self._by_input is not None or axis is None or p.scales.size == 1:
            return
        rank = len(view.layout.shape)
        axis += rank * (axis < 0)
        rivals = (other.layout for _, other in _fits(p, operand, by_input=True))
        # Blocks laid out along every axis have only one meaning in any one layout.
        if any(axis < len(x.shape) and not (stated and x == view.layout) for x in rivals):
            self._square[name] = rank, axis
        else:
            self._output_axes[rank].add(axis)

    def finish(self) -> None:
        """Refuses names in `by_input` that were not read, and weights that are in doubt."""
        if unknown := [name for name in self._by_input or () if name not in self._read]:
            raise ValueError(
                f"by_input= names {some(unknown)}, but it takes the file's names of the weights "
                f"that the function contracts: {some(sorted(self._read))}."
            )
        square = self._square.items()
        if doubtful := [name for name, (rank, axis) in square if self._output_axes[rank] != {axis}]:
            raise ValueError(
                f"The weights {some(doubtful)} have as many input as output channels, and the file "
                "does not show which its axis counts. List those whose scales are for input "
                "channels in by_input=, or pass by_input=() if none is."
            )
