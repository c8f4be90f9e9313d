"""Makes a static `Plan` of a file's parameters, so that a function computes as the device does."""

import dataclasses
import glob
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._util.types import PyTree
from jaxquant._util.warnings import explained, some, warn
from jaxquant.formats import Format, Grid, Integer, Offset, Scale
from jaxquant.formats.format import ROW
from jaxquant.formats.layout import Layout
from jaxquant.formats.static import Static
from jaxquant.interchange.qnn import matching
from jaxquant.interchange.qnn.conversion import tensor_of
from jaxquant.interchange.qnn.matching import NamedOperand, NamedSite
from jaxquant.interchange.qnn.names import Names
from jaxquant.interchange.qnn.params import QuantizeParams
from jaxquant.interchange.qnn.weights import WeightReader
from jaxquant.plan import Plan, SiteStatic
from jaxquant.precision import NATIVE, ContractionPrecision, Kind

_UNROUNDED = Format.parse("f32")


class _LayerGrid(NamedTuple):
    """How one operand is rounded in one layer. `ceiling` is as in `Static`."""

    name: str
    format: Format | None
    grid: Grid
    ceiling: float = math.inf


def _activation(p: QuantizeParams) -> tuple[Format, Grid]:
    if p.scales.size != 1 or p.block_scales is not None:
        raise ValueError(f"it has {p.scales.size} scales, but a static activation takes one.")
    whole = dataclasses.replace(p, block_size=None, scales=p.scales.ravel()).resolve((1, 1))
    format, grid = tensor_of(whole, (1, 1)).in_layout(Layout.identity((1, 1)))
    assert format.scale is not None
    # One static scale serves every row, and the fast paths know formats with a scale to a row.
    offset = format.offset and Offset(format.offset.dtype)
    format = Format(format.element, Scale(ROW, format.scale.dtype), offset)
    return format, jax.tree.map(lambda x: x.reshape(()), grid)


def _layers(
    operand: NamedOperand,
    encodings: Mapping[str, QuantizeParams],
    pairs: Mapping[str, str],
    weights: WeightReader,
) -> list[_LayerGrid]:
    """An operand's parameters in each layer."""
    parts, remedy = [], " To pair it with another tensor, or with None, pass names=."
    for ours in operand.names:
        p = encodings[pairs[ours]] if ours in pairs else None
        with explained(f"Cannot use tensor {pairs.get(ours)!r} for {ours!r}: ", remedy):
            if p is None or p.encoding is None:
                parts.append(
                    _LayerGrid(ours, None if p is None else Format(p.element, None), Grid())
                )
            elif operand.is_weight:
                parts.append(_LayerGrid(ours, *weights.read(pairs[ours], p, operand)))
            else:
                parts.append(_LayerGrid(ours, *_activation(p)))
    return parts


def _on_one_format(site: NamedSite, parts: list[_LayerGrid], widen: bool) -> list[_LayerGrid]:
    """The same levels in one format, which a scan's layers, or two of a kind, must share.

    Unsigned codes can stand for signed ones. With `widen`, wider codes stand for narrower ones,
    under a ceiling where those end.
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


def _static(site: NamedSite, sides: list[list[_LayerGrid]]) -> Static:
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
    matching.check_encodings(encodings)
    sites = matching.trace_sites(fn, (params, *args))
    if not sites:
        raise ValueError(
            "The function has no contraction to replace: jq.contractions lists its sites. If it is "
            "decorated already, pass its `__wrapped__`."
        )
    matched = matching.pair(encodings, sites, names)
    reader = WeightReader(by_input)
    rules, statics, halves = {}, {}, []
    # A pattern also matches the sites that repeat its path, so those must come first.
    for site in sorted(sites, key=lambda site: site.name == site.path):
        sides = [_layers(x, encodings, matched.pairs, reader) for x in site.operands]
        given = [any(part.format for part in parts) for parts in sides]
        kinds = [x.is_weight for x in site.operands]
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
