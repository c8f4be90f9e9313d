"""Names the operands of a function, and pairs them with the tensors of a file.

A weight is named by its key path, `block/kernel`. The activation that meets it is named by the
site, `scope:block/kernel`, and the operands of any other site by `site.lhs` and `site.rhs`. One
layer of a stack has its index appended: `blocks/kernel[3]`.

    >>> loosely("params/layer1/0/conv1/kernel"), loosely("layer1.0.conv1.weight")
    ('layer1_0_conv1', 'layer1_0_conv1')
"""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxquant._util import tables
from jaxquant._util.types import PyTree
from jaxquant.formats.layout import Layout
from jaxquant.interchange.qnn.params import QuantizeParams
from jaxquant.interpreter import Product, SiteInfo
from jaxquant.plan import Plan
from jaxquant.ptq.running import Model

Names = Mapping[str, str | None] | Callable[[str], str | None] | None
SIDES = (".lhs", ".rhs")


def indexed(name: str, index: Sequence[int]) -> str:
    return name + "".join(f"[{i}]" for i in index)


def loosely(name: str) -> str:
    """Normalizes a weight's name: drops case, separators and words like "params" or "kernel"."""
    words = re.findall(r"[^\W_]+", name.lower())
    for endings in (("permute", "value"), ("weight", "kernel", "w")):
        words = words[:-1] if words[1:] and words[-1] in endings else words
    return "_".join(words[1:] if words[1:] and words[0] == "params" else words)


def listed(names: Names) -> Mapping[str, str | None]:
    """The `names` argument as a mapping, which is empty if it is a function or None."""
    if not (names is None or callable(names) or isinstance(names, Mapping)):
        raise TypeError(
            "names is a dict or a function from our names to the file's, but got "
            f"{type(names).__name__}."
        )
    return names if isinstance(names, Mapping) else {}


def renamed(names: Names, ours: str) -> str | None:
    """The file's name for a tensor, or None to leave the tensor out."""
    theirs = names(ours) if callable(names) else listed(names).get(ours, ours)
    if theirs is not None and not isinstance(theirs, str):
        raise TypeError(f"names must give text or None for {ours!r}, not {theirs!r}.")
    return theirs


class NamedOperand(NamedTuple):
    """One operand of a site, with the names that a file may know it by.

    Attributes:
        names: Our name for it in each layer of the scans around the site.
        whole: Our name for all layers at once.
        module: For an activation, its weight's name in each layer, to find it in a `_torch` file.
        shape: (batch, rows, contracted axes...).
        layout: Takes one layer of a weight, as the function is given it, to (channels, K).
    """

    is_weight: bool
    names: list[str]
    whole: str
    module: list[str]
    shape: tuple[int, ...]
    layout: Layout | None = None


def _own_layout(product: Product, side: int) -> Layout | None:
    if (access := product.matrix_access(side)) is None:
        return None
    whole, depth = access.layout, len(access.indices)
    if whole.axes[:depth] != Layout.identity(whole.shape).axes[:depth]:
        return None
    batch, rows, k = whole.storage_shape[depth:]
    return Layout(whole.shape[depth:], whole.axes[depth:]).reshape((batch * rows, k))


def _operands(info: SiteInfo, product: Product) -> list[NamedOperand]:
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
    return operands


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


def _pair(
    encodings: Mapping[str, QuantizeParams], operands: list[NamedOperand], names: Names
) -> Match:
    keys, roles = listed(names), getattr(encodings, "roles", {})
    weights, inputs = collections.defaultdict(list), collections.defaultdict(list)
    for name in encodings:
        if name.endswith(".input.0"):
            inputs[loosely(name.removesuffix(".input.0"))].append(name)
        elif roles.get(name) != "activation":
            weights[loosely(name)].append(name)
    ours = {name for x in operands if x.is_weight for name in x.names}
    rivals = collections.Counter(map(loosely, ours))

    def candidates(operand: NamedOperand, layer: int) -> Iterable[str | None]:
        own = (operand.names[layer], operand.whole)
        if given := [name for name in own if callable(names) or name in keys]:
            return (renamed(names, name) for name in given)
        module = operand.module[layer] if operand.module else ""
        loose = loosely(own[0] if operand.is_weight else module)
        similar = (weights if operand.is_weight else inputs).get(loose, [])
        return (*own, *similar) if len(similar) == 1 and rivals[loose] == 1 else own

    pairs, missing = {}, []
    for operand in operands:
        for layer, name in enumerate(operand.names):
            found = (x for x in candidates(operand, layer) if x is not None and x in encodings)
            if (theirs := next(found, None)) is not None:
                pairs[name] = theirs
            # A dict may decline all layers at once.
            elif None not in (renamed(names, name), renamed(keys, operand.whole)):
                missing.append(name)
    known = {name for x in operands for name in (*x.names, x.whole)}
    taken = set(pairs.values())
    unused = tuple(name for name in encodings if name not in taken)
    unknown = tuple(key for key in keys if key not in known)
    return Match(pairs, tuple(dict.fromkeys(missing)), unused, unknown)


def traced(
    encodings: Mapping[str, QuantizeParams], fn: Callable[..., Any], *args: PyTree, names: Names
) -> tuple[list[tuple[SiteInfo, list[NamedOperand]]], Match]:
    """The sites of `fn(*args)` with their operands, and the `Match` of those with `encodings`."""
    entries = encodings.values() if isinstance(encodings, Mapping) else [encodings]
    wrong = [x for x in entries if x is encodings or not isinstance(x, QuantizeParams | None)]
    if wrong:
        raise TypeError(
            f"The first argument maps names to QuantizeParams, but a {type(wrong[0]).__name__} was "
            "given. Pass what qnn.read(path) returns, then the function."
        )
    sites = []

    def see(info: SiteInfo, product: Product) -> None:
        sites.append((info, _operands(info, product)))

    Model(fn, Plan("native", weights=0)).survey(args, see=see)
    return sites, _pair(encodings, [x for _, operands in sites for x in operands], names)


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
    return traced(encodings, fn, params, *args, names=names)[1]
