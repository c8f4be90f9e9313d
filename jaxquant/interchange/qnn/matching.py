"""Lists the operands of a function, and pairs them with the tensors of a file by name."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxquant._util import tables
from jaxquant._util.types import PyTree
from jaxquant.formats.layout import Layout
from jaxquant.interchange.qnn.names import SIDES, Names, Renamer, indexed, loosely
from jaxquant.interchange.qnn.params import QuantizeParams
from jaxquant.interpreter import Multiply, Product, SiteInfo, interpret, trace_only


class NamedOperand(NamedTuple):
    """One side of a site.

    Attributes:
        names: Ours, for each layer of the scans around the site.
        whole: Our name for all layers at once.
        module: What a `_torch` file would call the layer that it enters, for each layer.
        shape: (batch, rows, contracted axes...).
        layout: Takes one layer of a weight, as the function is given it, to (channels, K).
    """

    is_weight: bool
    names: list[str]
    whole: str
    module: list[str]
    shape: tuple[int, ...]
    layout: Layout | None = None


class NamedSite(NamedTuple):
    name: str
    path: str
    layers: tuple[int, ...]
    operands: list[NamedOperand]


def _own_layout(product: Product, side: int) -> Layout | None:
    if (access := product.matrix_access(side)) is None:
        return None
    whole, depth = access.layout, len(access.indices)
    if whole.axes[:depth] != Layout.identity(whole.shape).axes[:depth]:
        return None
    batch, rows, k = whole.storage_shape[depth:]
    return Layout(whole.shape[depth:], whole.axes[depth:]).reshape((batch * rows, k))


def _site(info: SiteInfo, product: Product) -> NamedSite:
    c, layers = product.contraction, info.iterations

    def weight_names(side: int) -> list[str]:
        access = (product.lhs, product.rhs)[side].access
        picks = info.layer if access is None or access.cut else access.indices
        loops = {id(counter): loop for loop, counter in enumerate(info.layer)}
        known = [i for i in picks if isinstance(i, int) or id(i) in loops]
        indices = ([i if isinstance(i, int) else at[loops[id(i)]] for i in known] for at in layers)
        return [indexed(info.keys[side], index) for index in indices]

    operands = []
    for side in (0, 1):
        shape = (*c.matrix_shape(side)[:2], *(c.shape(side)[a] for a in c.contracted(side)))
        if key := info.keys[side]:
            layout = _own_layout(product, side)
            operands.append(NamedOperand(True, weight_names(side), key, [], shape, layout))
            continue
        whole = info.name + ("" if info.keys[1 - side] else SIDES[side])
        module = weight_names(1 - side) if info.keys[1 - side] else []
        names = [indexed(whole, index) for index in layers]
        operands.append(NamedOperand(info.weights[side], names, whole, module, shape))
    return NamedSite(info.name, info.path, info.layers, operands)


def trace_sites(fn: Callable[..., Any], args: Sequence[PyTree]) -> list[NamedSite]:
    sites = []

    def handler(info: SiteInfo) -> Multiply | None:
        def multiply(product: Product) -> jax.Array:
            sites.append(_site(info, product))
            return product.native()

        return None if info.obstacle else multiply

    body = functools.partial(interpret, handler=handler, weights=(0,), follow_weights=True)
    trace_only(fn, body, *args)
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


def check_encodings(encodings: object) -> None:
    entries = encodings.values() if isinstance(encodings, Mapping) else [encodings]
    wrong = [x for x in entries if x is encodings or not isinstance(x, QuantizeParams | None)]
    if wrong:
        raise TypeError(
            f"The first argument maps names to QuantizeParams, but a {type(wrong[0]).__name__} was "
            "given. Pass what qnn.read(path) returns, then the function."
        )


def pair(encodings: Mapping[str, QuantizeParams], sites: list[NamedSite], names: Names) -> Match:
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

    def find(operand: NamedOperand, layer: int) -> str | None:
        own = (operand.names[layer], operand.whole)
        if any(map(rename.covers, own)):
            given = (rename(name) for name in own if rename.covers(name))
            return next((name for name in given if name in encodings), None)
        if exact := [name for name in own if name in encodings]:
            return exact[0]
        module = operand.module[layer] if operand.module else ""
        loose = loosely(own[0] if operand.is_weight else module)
        similar = (weights if operand.is_weight else inputs).get(loose, [])
        return similar[0] if len(similar) == 1 and rivals[loose] == 1 else None

    found = {name: find(x, layer) for x in operands for layer, name in enumerate(x.names)}
    pairs = {name: theirs for name, theirs in found.items() if theirs is not None}
    taken = set(pairs.values())

    def is_declined(*own: str) -> bool:
        return any(rename.covers(name) and rename(name) is None for name in own)

    declined = {name for x in operands for name in x.names if is_declined(name)}
    if not callable(names):  # A dict may decline all layers at once.
        declined |= {name for x in operands if is_declined(x.whole) for name in x.names}
    return Match(
        pairs,
        missing=tuple(name for name in found if name not in pairs and name not in declined),
        unused=tuple(name for name in encodings if name not in taken),
        unknown=tuple(rename.unused()),
    )


def match(
    encodings: Mapping[str, QuantizeParams],
    fn: Callable[..., Any],
    params: PyTree,
    /,
    *args: Any,
    names: Names = None,
) -> Match:
    """Lists which tensor `plan` gives to each operand, and every name that matches nothing.

    The arguments are those of `plan`. With no encodings, it lists our names for all operands.

    Example:
        >>> import numpy as np
        >>> dense = lambda p, x: x @ p["fc"]["kernel"]
        >>> match({}, dense, {"fc": {"kernel": np.ones((4, 2))}}, np.ones(4)).missing
        (':fc/kernel', 'fc/kernel')
    """
    check_encodings(encodings)
    return pair(encodings, trace_sites(fn, (params, *args)), names)
