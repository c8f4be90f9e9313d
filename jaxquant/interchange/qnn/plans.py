"""Makes a static `Plan` of a file's parameters, so that a function computes as the device does."""

import collections
import dataclasses
import glob
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant import tables
from jaxquant.formats import Format, Grid, Offset, Scale
from jaxquant.formats.blocks import counts
from jaxquant.formats.format import ROW
from jaxquant.formats.layout import Layout
from jaxquant.formats.static import Static
from jaxquant.interchange.qnn.conversion import tensor_of
from jaxquant.interchange.qnn.names import SIDES, Names, Renamer, indexed, loosely
from jaxquant.interchange.qnn.params import QuantizeParams
from jaxquant.interchange.qnn.structs import family
from jaxquant.interpreter import Found, Multiply, Product, interpret, trace_only
from jaxquant.notices import warn
from jaxquant.plan import Plan, SiteStatic
from jaxquant.precision import NATIVE, ContractionPrecision, Kind
from jaxquant.replacer import some

_UNROUNDED = Format.parse("f32")


class _Operand(NamedTuple):
    """One side of a site.

    Attributes:
        names: Ours, for each layer of the scans around the site.
        whole: Our name for all layers at once.
        module: What a `_torch` file would call the layer that it enters, for each layer.
        shape: (batch, rows, contracted axes...).
    """

    is_weight: bool
    names: list[str]
    whole: str
    module: list[str]
    shape: tuple[int, ...]


class _Site(NamedTuple):
    name: str
    path: str
    layers: tuple[int, ...]
    operands: list[_Operand]


def _site(found: Found, product: Product) -> _Site:
    c, layers = product.contraction, list(itertools.product(*map(range, found.layers)))

    def weight_names(side: int) -> list[str]:
        trail = (product.lhs, product.rhs)[side].trail
        picks = found.layer if trail is None else trail.indices
        loops = {id(counter): loop for loop, counter in enumerate(found.layer)}
        known = [i for i in picks if isinstance(i, int) or id(i) in loops]
        indices = ([i if isinstance(i, int) else at[loops[id(i)]] for i in known] for at in layers)
        return [indexed(found.keys[side], index) for index in indices]

    operands = []
    for side in (0, 1):
        shape = (*c.matrix_shape(side)[:2], *(c.shape(side)[a] for a in c.contracted(side)))
        if found.keys[side]:
            operands.append(_Operand(True, weight_names(side), found.keys[side], [], shape))
            continue
        whole = found.name + ("" if found.keys[1 - side] else SIDES[side])
        module = weight_names(1 - side) if found.keys[1 - side] else []
        names = [indexed(whole, index) for index in layers]
        operands.append(_Operand(found.weights[side], names, whole, module, shape))
    return _Site(found.name, found.path, found.layers, operands)


def _sites(fn: Callable[..., Any], args: Sequence[Any]) -> list[_Site]:
    sites = []

    def handler(found: Found) -> Multiply | None:
        def multiply(product: Product) -> jax.Array:
            sites.append(_site(found, product))
            return product.native()

        return None if found.obstacle else multiply

    trace_only(fn, lambda *call: interpret(*call, handler, (0,), follow_weights=True), *args)
    return sites


@dataclasses.dataclass(frozen=True, repr=False)
class Match:
    """How the operands of a function met the tensors of a file. Prints as a table.

    Attributes:
        pairs: The file's name for each of our operands that has one.
        missing: Our operands that the file has nothing for. They are not rounded.
        unused: The file's tensors that no contraction takes, such as biases and outputs.
        unknown: Keys of `names` that are no operand of the function.
    """

    pairs: Mapping[str, str]
    missing: tuple[str, ...]
    unused: tuple[str, ...]
    unknown: tuple[str, ...]

    def _table(self) -> tuple[Sequence[str], list[tuple[str, str]]]:
        rows = [*self.pairs.items(), *((name, "(nothing)") for name in self.missing)]
        rows += [(name, "(no such operand)") for name in self.unknown]
        return ("function", "file"), rows + [("(nothing)", name) for name in self.unused]

    def __repr__(self) -> str:
        return tables.as_text(*self._table())

    def _repr_html_(self) -> str:
        return tables.as_html(*self._table())


def _match(encodings: Mapping[str, QuantizeParams], sites: list[_Site], names: Names) -> Match:
    rename, roles = Renamer(names), getattr(encodings, "roles", {})
    operands = [operand for site in sites for operand in site.operands]
    weights, inputs = collections.defaultdict(list), collections.defaultdict(list)
    for name in encodings:
        if name.endswith(".input.0"):
            inputs[loosely(name.removesuffix(".input.0"))].append(name)
        elif roles.get(name) != "activation":
            weights[loosely(name)].append(name)
    ours = {name for x in operands if x.is_weight for name in x.names}
    rivals = collections.Counter(map(loosely, ours))

    def find(operand: _Operand, layer: int) -> str | None:
        own = (operand.names[layer], operand.whole)
        if any(map(rename.covers, own)):
            given = (rename(name) for name in own if rename.covers(name))
            return next((name for name in given if name in encodings), None)
        if exact := [name for name in own if name in encodings]:
            return exact[0]
        loose = loosely(
            own[0] if operand.is_weight else (operand.module or [""] * (layer + 1))[layer]
        )
        similar = (weights if operand.is_weight else inputs).get(loose, [])
        return similar[0] if len(similar) == 1 and rivals[loose] == 1 else None

    found = {name: find(x, layer) for x in operands for layer, name in enumerate(x.names)}
    pairs = {name: theirs for name, theirs in found.items() if theirs is not None}
    taken = set(pairs.values())
    declined = {name for name in found if rename.covers(name) and rename(name) is None}
    return Match(
        pairs,
        missing=tuple(name for name in found if name not in pairs and name not in declined),
        unused=tuple(name for name in encodings if name not in taken),
        unknown=tuple(rename.unused()),
    )


def _views(shape: tuple[int, ...]) -> list[tuple[Layout, int, int]]:
    """How a vendor may hold a weight: its layout to (channels, K), and its two channel axes."""
    batch, rows, *contracted = shape
    channels, k = batch * rows, math.prod(contracted)
    options = []
    for *window, inputs in dict.fromkeys([tuple(contracted or [1]), (k,)]):
        n = len(window)
        options += [
            ((channels, inputs, *window), (0, *range(2, n + 2), 1), 0, 1),
            ((*window, inputs, channels), (n + 1, *range(n + 1)), n + 1, n),
        ]
    layouts = (
        Layout.identity(own).transpose(order).reshape((channels, k)) for own, order, *_ in options
    )
    return [(x, *option[2:]) for x, option in zip(layouts, options, strict=True) if x]  # type: ignore[misc]


def _weight(p: QuantizeParams, shape: tuple[int, ...]) -> tuple[Format, Grid]:
    """A file's channels are output channels and its blocks run along input channels, wherever
    the vendor's framework keeps those axes."""
    assert p.encoding is not None
    for layout, axis, block_axis in _views(shape):
        sizes = p.block_size
        try:
            if isinstance(sizes, tuple) and (
                len(sizes) != len(layout.shape) or sizes[axis] not in (1, None)
            ):
                if p.scales.size > 1:
                    raise ValueError(f"its blocks of {sizes} do not keep output channels apart.")
                p = dataclasses.replace(p, block_size=None, scales=p.scales.ravel())
            stated = isinstance(p.block_size, tuple) and family(p.encoding) != "expansion"
            axes = {} if stated else {"axis": axis, "block_axis": block_axis}
            complete = p.resolve(layout.shape, **axes)
            format, grid = tensor_of(complete, layout.shape).stored(layout)
            break
        except ValueError:
            continue
    else:
        raise ValueError(
            f"{p} does not fit a weight of {shape[0] * shape[1]} output channels that contracts "
            f"{shape[2:]}."
        )
    batch, rows = shape[:2]
    arrays = {}
    for name, values in grid.arrays().items():
        if len(values) > 1 and batch > 1 and rows % (format.blocks[name][0] or 1):
            raise ValueError(f"its blocks cross the {batch} groups of the weight.")
        needed = counts((batch, rows, layout.stored[-1]), format.blocks[name])
        arrays[name] = values.reshape(needed) if len(values) > 1 else values[None]
    return format, Grid(**arrays)


def _activation(p: QuantizeParams) -> tuple[Format, Grid]:
    if p.scales.size != 1 or p.block_scales is not None:
        raise ValueError(f"it has {p.scales.size} scales, but a static activation takes one.")
    whole = dataclasses.replace(p, block_size=None, scales=p.scales.ravel()).resolve((1, 1))
    format, grid = tensor_of(whole, (1, 1)).stored(Layout.identity((1, 1)))
    assert format.scale is not None
    # One static scale serves every row, and the fast paths know formats with a scale to a row.
    offset = format.offset and Offset(format.offset.dtype)
    format = Format(format.element, Scale(ROW, format.scale.dtype), offset)
    return format, jax.tree.map(lambda x: x.reshape(()), grid)


def _side(
    site: _Site,
    operand: _Operand,
    encodings: Mapping[str, QuantizeParams],
    pairs: Mapping[str, str],
) -> tuple[Format | None, Grid | None]:
    """An operand's format, and its grids stacked over the layers."""
    parts = []
    for ours in operand.names:
        p = encodings[pairs[ours]] if ours in pairs else None
        try:
            if p is None or p.encoding is None:
                parts.append((p and Format(p.element, None), Grid()))
            else:
                parts.append(_weight(p, operand.shape) if operand.is_weight else _activation(p))
        except ValueError as error:
            raise ValueError(
                f"Cannot use tensor {pairs[ours]!r} for {ours!r}: {error} To pair it with another "
                "tensor, or with None, pass names=."
            ) from None
    formats = dict(zip((format for format, _ in parts), operand.names, strict=True))
    if len(formats) > 1:
        listed = ", ".join(
            f"{name!r} is {format or 'not matched'}" for format, name in formats.items()
        )
        raise ValueError(
            f"The layers of site {site.name!r} run in one scan, so they need one format, but "
            f"{listed}. Pair each layer in names=, or unroll the scan."
        )
    format, grids = parts[0][0], [grid for _, grid in parts]
    if not grids[0].arrays():
        return format, None
    return format, jax.tree.map(lambda *x: np.stack(x).reshape(site.layers + x[0].shape), *grids)


def _on_one_format(site: _Site, sides: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Two activations, or two weights, share a format. Unsigned codes can stand for signed."""
    formats = [format for format, _ in sides]
    if formats[0] == formats[1]:
        return sides
    result = []
    for format, grid in sides:
        integer = format and format.integer
        if integer and not (integer.mapping or integer.narrow or format.outer):
            zero = np.zeros(grid.scale.shape, np.int64) if grid.offset is None else grid.offset
            zero = zero - integer.code_range[0]
            format = Format(dataclasses.replace(integer, signed=False), format.scale, Offset())
            grid = Grid(grid.scale, zero)
        result.append((format, grid))
    if result[0][0] != result[1][0]:
        raise ValueError(
            f"The operands of site {site.name!r} are {formats[0]} and {formats[1]}, but a plan "
            "gives two activations, or two weights, one format. Pair both with None in names= to "
            "keep the site native."
        )
    return result


def match(
    encodings: Mapping[str, QuantizeParams],
    fn: Callable[..., Any],
    params: Any,
    /,
    *args: Any,
    names: Names = None,
) -> Match:
    """Lists which tensor `plan` gives to each operand, and every name that matches nothing."""
    return _match(encodings, _sites(fn, (params, *args)), names)


def plan(
    encodings: Mapping[str, QuantizeParams],
    fn: Callable[..., Any],
    params: Any,
    /,
    *args: Any,
    names: Names = None,
) -> Plan:
    """A `Plan` that rounds the operands of each contraction with a file's own parameters.

    A weight is paired with the tensor of the same name, letter case, separators and a final
    "weight" or "kernel" aside; its activation with that module's input in a `_torch` file. What
    matches nothing, on either side, is reported in a warning and is not rounded.

    Args:
        encodings: What `read` returned.
        fn: The undecorated function, called as `fn(params, *args)`.
        params: Its weights. Only shapes and types matter, here and in `args`.
        *args: Example arguments.
        names: A dict or a function from our names, which `match` lists, to the file's, or to None
            for no rounding. A dict needs only the names that do not pair up by themselves.

    Raises:
        ValueError: If nothing matches, or a tensor does not fit its operand.
    """
    sites = _sites(fn, (params, *args))
    matched = _match(encodings, sites, names)
    rules, statics, halves = {}, {}, []
    # A pattern also matches the sites that repeat its path, so those must come first.
    for site in sorted(sites, key=lambda site: site.name == site.path):
        sides = [_side(site, x, encodings, matched.pairs) for x in site.operands]
        formats = {x.is_weight: format for x, (format, _) in zip(site.operands, sides, strict=True)}
        given = [format is not None for format, _ in sides]
        rules[glob.escape(site.name)] = NATIVE
        if len(formats) == 1 and any(given) and not all(given):
            halves.append(site.name)
        elif any(given):
            if len(formats) == 1:
                sides = _on_one_format(site, sides)
                formats = dict.fromkeys((False, True), sides[0][0])
            weights, activations = formats[True] or _UNROUNDED, formats[False]
            precision = ContractionPrecision(
                Kind.QUANTIZE, weights=weights, activations=activations
            )
            rules[glob.escape(site.name)] = precision
            if any(grid for _, grid in sides):
                statics[site.name] = SiteStatic(Static(*(grid for _, grid in sides)), site.layers)

    problems = {
        "These operands match nothing in the file, and are not rounded": matched.missing,
        "These tensors of the file match no operand": matched.unused,
        "These keys of names= are no operand of the function": matched.unknown,
        "These sites stay native, since only one of their two operands matches": halves,
    }
    report = "".join(f"{text}: {some(found)}. " for text, found in problems.items() if found)
    report += "Pair them with names=; qnn.match lists them all."
    if not matched.pairs:
        raise ValueError(f"No name in the file matches an operand of the function. {report}")
    if any(problems.values()):
        warn(report)
    return Plan(rules).with_statics(statics)
