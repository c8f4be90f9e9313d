"""Makes a static `Plan` of a file's parameters, so that a function computes as the device does.

The vendor may order a weight's axes differently, so its scales are tried in each usual arrangement.
"""

import collections
import contextlib
import dataclasses
import glob
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._util.types import PyTree
from jaxquant._util.warnings import explained, some, warn
from jaxquant.formats import Format, Grid, Integer, Offset, Scale
from jaxquant.formats.blocks import counts
from jaxquant.formats.format import ROW
from jaxquant.formats.layout import Layout
from jaxquant.formats.static import Static
from jaxquant.interchange.qnn.matching import NamedOperand, Names, traced
from jaxquant.interchange.qnn.params import QuantizeParams, tensor_of
from jaxquant.interpreter import SiteInfo
from jaxquant.plan import Plan, SiteStatic
from jaxquant.precision import NATIVE, ContractionPrecision, Kind

_UNROUNDED = Format.parse("f32")


class _LayerGrid(NamedTuple):
    """How one operand is rounded in one layer. `ceiling` is as in `Static`."""

    name: str
    format: Format | None
    grid: Grid
    ceiling: float = math.inf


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
    """Yields `p` resolved in each `_Arrangement` of the weight that it fits, likeliest first."""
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
    """The format and grid of resolved parameters, for a weight seen as (batch, rows, K)."""
    format, grid = tensor_of(p, layout.shape).in_layout(layout)
    batch, rows = shape[:2]
    arrays = {}
    for name, values in grid.arrays().items():
        if len(values) > 1 and batch > 1 and rows % (format.blocks[name][0] or 1):
            raise ValueError(f"its blocks cross the {batch} groups of the weight.")
        needed = counts((batch, rows, layout.storage_shape[-1]), format.blocks[name])
        arrays[name] = values.reshape(needed) if len(values) > 1 else values[None]
    return format, Grid(**arrays)


class _WeightReader:
    """Reads the weights of one file, and notes those whose axes it leaves in doubt.

    The file's axis refers to the vendor's array, which may be the transpose of ours. Its length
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


def _activation(p: QuantizeParams) -> tuple[Format, Grid]:
    if p.scales.size != 1 or p.block_scales is not None:
        raise ValueError(f"it has {p.scales.size} scales, but a static activation takes one.")
    format, grid = tensor_of(p.resolve((1, 1)), (1, 1)).in_layout(Layout.identity((1, 1)))
    assert format.scale is not None
    # One static scale serves every row, and the fast paths know formats with a scale to a row.
    offset = format.offset and Offset(format.offset.dtype)
    format = Format(format.element, Scale(ROW, format.scale.dtype), offset)
    return format, jax.tree.map(lambda x: x.reshape(()), grid)


def _layers(
    operand: NamedOperand,
    encodings: Mapping[str, QuantizeParams],
    pairs: Mapping[str, str],
    weights: _WeightReader,
) -> list[_LayerGrid]:
    """An operand's parameters in each layer."""
    parts, remedy = [], " To pair it with another tensor, or with None, pass names=."
    for ours in operand.names:
        p = encodings[pairs[ours]] if ours in pairs else None
        with explained(f"Cannot use tensor {pairs.get(ours)!r} for {ours!r}: ", remedy):
            if p and p.scales.size == 1 and p.block_size is not None and p.block_scales is None:
                p = dataclasses.replace(p, block_size=None, scales=p.scales.ravel())
            if p is None or p.encoding is None:
                format, grid = None if p is None else Format(p.element, None), Grid()
            elif operand.is_weight:
                format, grid = weights.read(pairs[ours], p, operand)
            else:
                format, grid = _activation(p)
        parts.append(_LayerGrid(ours, format, grid))
    return parts


def _on_one_format(site: SiteInfo, parts: list[_LayerGrid], widen: bool) -> list[_LayerGrid]:
    """Converts `parts` to one format with the same levels, or raises `ValueError`.

    A scan's layers must share one, as must two activations or two weights. Signed codes become
    unsigned. With `widen`, narrow codes become wide ones that saturate at a ceiling.
    """
    formats = {part.format: part.name for part in parts}
    if len(formats) == 1:
        return parts
    widest = max(format.bits for format in formats if format)
    result = []
    for name, format, grid, ceiling in parts:
        integer = format and format.integer
        if format and integer and not (integer.mapping or integer.narrow or format.outer):
            zero = np.zeros(grid.scale.shape, np.int64) if grid.offset is None else grid.offset
            grid = Grid(grid.scale, zero - integer.code_range[0])
            if widen and integer.bits < widest:
                ceiling = float(grid.scale) * (2**integer.bits - 1 - int(grid.offset))
            element = Integer(widest if widen else integer.bits, signed=False)
            offset = Offset(format.offset.dtype if format.offset else "code")
            format = Format(element, format.scale, offset)
        result.append(_LayerGrid(name, format, grid, ceiling))
    if len({part.format for part in result}) > 1:
        listed = ", ".join(f"{name!r} is {f or 'not matched'}" for f, name in formats.items())
        raise ValueError(
            f"At site {site.name!r}, {listed}. But the layers of a scan need one format, and so do "
            "two activations or two weights, unless they are activations that differ only in width "
            "and sign. Pair each in names=, with None to leave it unrounded, or unroll the scan."
        )
    return result


def _static(site: SiteInfo, sides: list[list[_LayerGrid]]) -> Static:
    def stacked(*arrays: np.ndarray) -> np.ndarray:
        return np.stack(arrays).reshape(site.layers + np.shape(arrays[0]))

    lhs, rhs = (
        jax.tree.map(stacked, *(part.grid for part in parts)) if parts[0].grid.arrays() else None
        for parts in sides
    )
    pairs = zip(*sides, strict=True)
    ceilings = stacked(*(np.array([a.ceiling, b.ceiling], "f4") for a, b in pairs))
    return Static(lhs, rhs, ceilings=ceilings if np.isfinite(ceilings).any() else None)


def plan(
    encodings: Mapping[str, QuantizeParams],
    fn: Callable[..., Any],
    params: PyTree,
    /,
    *args: Any,
    names: Names = None,
    by_input: Collection[str] | None = None,
) -> Plan:
    """A `Plan` that rounds the operands of each contraction with a file's own parameters.

    A weight is paired with the tensor of the same name, letter case, separators and a final
    "weight" or "kernel" aside; its activation with that module's input in a `_torch` file. An
    operand that matches nothing is not rounded, provided that no tensor of the file is left over
    that could be its own. What matches nothing is listed in a warning.

    Args:
        encodings: What `read` returned.
        fn: The undecorated function, called as `fn(params, *args)`.
        params: Its weights. Only shapes and types matter, here and in `args`.
        *args: Example arguments.
        names: A dict or a function from our names, which `match` lists, to the file's, or to None
            for no rounding. A dict needs only the names that do not pair up by themselves.
        by_input: The file's names of the weights that have scales for each input channel. All
            others have them for each output channel. Without it, a square weight that the file
            leaves in doubt is refused; `()` says that there are none.

    Raises:
        ValueError: If operands and tensors are both left over, a key of `names` is no operand, or
            a tensor does not fit its operand.

    Example:
        >>> import jaxquant as jq
        >>> from jaxquant.interchange.qnn import TensorType
        >>> halves = QuantizeParams(
        ...     jq.QuantizationEncoding.SCALE_OFFSET, TensorType.SFIXED_POINT_8, scales=0.5
        ... )
        >>> dense = lambda p, x: x @ p["fc"]["kernel"]
        >>> params, x = {"fc": {"kernel": np.float32([0.4, 1.1])}}, np.float32([1.2, 1.9])
        >>> device = plan({"fc.weight": halves, "fc.input.0": halves}, dense, params, x)
        >>> float(jq.with_precision(device)(dense)(params, x))  # 1 · 0.5 + 2 · 1
        2.5
    """
    sites, matched = traced(encodings, fn, params, *args, names=names)
    if not sites:
        raise ValueError(
            "The function has no contraction to replace: jq.contractions lists its sites. If it is "
            "decorated already, pass its `__wrapped__`."
        )
    reader = _WeightReader(by_input)
    rules, statics, halves = {}, {}, []
    # A pattern also matches the sites that repeat its path, so those must come first.
    for site, operands in sorted(sites, key=lambda pair: pair[0].name == pair[0].path):
        sides = [_layers(x, encodings, matched.pairs, reader) for x in operands]
        given = [any(part.format for part in parts) for parts in sides]
        kinds = [x.is_weight for x in operands]
        rules[glob.escape(site.name)] = NATIVE
        if kinds[0] == kinds[1] and given[0] != given[1]:
            halves.append(site.name)
        elif any(given):
            if kinds[0] == kinds[1]:
                both = _on_one_format(site, sides[0] + sides[1], not kinds[0])
                sides = [both[: len(sides[0])], both[len(sides[0]) :]]
            sides = [_on_one_format(site, sides[i], not kinds[i]) for i in (0, 1)]
            w, a = (sides[kinds[1] == is_weight][0].format for is_weight in (True, False))
            precision = ContractionPrecision(Kind.QUANTIZE, weights=w or _UNROUNDED, activations=a)
            rules[glob.escape(site.name)] = precision
            if (static := _static(site, sides)).to_dict():
                statics[site.name] = SiteStatic(static, site.layers)

    problems = {
        "These operands match nothing in the file, and are not rounded": matched.missing,
        "These tensors of the file match no operand": matched.unused,
        "These keys of names= are no operand of the function": matched.unknown,
        "These sites need both of their operands paired, or neither": halves,
    }
    report = "".join(f"{text}: {some(found)}. " for text, found in problems.items() if found)
    report += "Pair them with names=, or with None for no rounding; qnn.match lists them all."
    if not matched.pairs:
        raise ValueError(f"No name in the file matches an operand of the function. {report}")
    if (matched.missing and matched.unused) or matched.unknown or halves:
        raise ValueError(f"The plan might not compute as the device does. {report}")
    reader.finish()
    if any(problems.values()):
        warn(report)
    return Plan(rules).with_statics(statics)
