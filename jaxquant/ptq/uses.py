"""Finds how each weight is used, and so how it must be stored.

Uses other than products show which leaves are lookup tables, and why a weight must stay a float.
"""

import collections
import dataclasses
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import source_info_util

from jaxquant._util import tables
from jaxquant._util.warnings import some, warn
from jaxquant.api.trees import refuse_hidden_arrays
from jaxquant.backends.devices import default_platform
from jaxquant.formats import Format, Grid
from jaxquant.formats.layout import Layout
from jaxquant.formats.static import Static
from jaxquant.interpreter import Access, Product, SiteInfo
from jaxquant.jaxprs.compat import Equation
from jaxquant.jaxprs.primitives import FORWARDING, MOVING
from jaxquant.plan import Plan
from jaxquant.precision import ContractionPrecision
from jaxquant.ptq.losses import is_float
from jaxquant.ptq.running import Model, picks_of
from jaxquant.replace.diagnostics import warn_of_idle_patterns
from jaxquant.replace.policy import MEANT, decide
from jaxquant.schemes import Scheme
from jaxquant.schemes.quantized import QuantizedScheme
from jaxquant.tracking.leaves import is_prepared, key_path

Index = tuple[int, ...]
# Names for the entries of `Weight.how`, for warnings.
_HOW = ("contracted axes", "casts", "precisions")
# A leaf with fewer entries, or with one axis, is not worth a warning.
_LARGE = 2**16


class Use(NamedTuple):
    """One site's use of a weight.

    Attributes:
        name: The site's name. The weight is on its `side`.
        picks: For each stacked axis of the weight, the entry that the site takes, or None if
            that is decided at run time.
        layers: For each scan over layers around the site, the stacked axis that it walks, if any.
    """

    name: str
    side: int
    picks: tuple[int | None, ...]
    layers: tuple[int | None, ...]


@dataclasses.dataclass
class Weight:
    """A leaf of the parameters that can be prepared ahead of time.

    Attributes:
        key: Its key path.
        layout: Rearranges it to (*stack, batch, rows, K). A *part* is one entry of the stack.
        casts: The types that it is cast to on its way to the product.
        precision: The precision of its sites. `scheme` is their scheme.
        side: Whether it is the lhs (0) or the rhs (1) of its first site, and in `statics`.
        uses: The sites that contract it.
        statics: For the index of each part, the plan's static scales and smoothing factors.
        outers: The outer scales that it shares with other weights, as (*stack, batch, 1, 1).
    """

    key: str
    layout: Layout
    casts: tuple[np.dtype, ...]
    precision: ContractionPrecision
    scheme: Scheme
    side: int
    uses: list[Use]
    statics: dict[Index, Static] = dataclasses.field(default_factory=dict)
    outers: Any = None

    @property
    def format(self) -> Format | None:
        """The format that the weight is rounded to, or None if its scheme does not quantize."""
        return self.scheme.formats[self.side] if isinstance(self.scheme, QuantizedScheme) else None

    @property
    def how(self) -> tuple[Any, ...]:
        """What two uses must agree on to share one stored form."""
        return self.layout, self.casts, self.precision

    @property
    def has_grids(self) -> bool:
        """Whether the plan gives the weight static scales."""
        return any(static.grid(self.side) for static in self.statics.values())

    @property
    def lacks_balance(self) -> bool:
        """Whether it is smoothed, and some part has no smoothing factors in the plan."""
        return self.precision.smooth and any(s.balance is None for s in self.statics.values())

    @property
    def has_one_outer(self) -> bool:
        """Whether its rows share only an outer scale, which their largest magnitude decides."""
        format = self.format
        if not format or self.precision.smooth or self.precision.rotate or self.has_grids:
            return False
        shared = {name: block for name, block in format.blocks.items() if block[:-1] != (1,)}
        low, high = format.element.range
        by_mean = format.scale and format.scale.rule == "absmean"
        return shared == {"outer": (None, None)} and low == -high and not (format.offset or by_mean)

    def uses_of(self, index: Index) -> list[Use]:
        """The uses that may multiply the part at `index`."""
        return [
            use
            for use in self.uses
            if all(pick in (None, i) for pick, i in zip(use.picks, index, strict=True))
        ]

    def planned(self, plan: Plan, index: Index) -> Iterator[Static]:
        """The plan's `Static` for each site and layer that may multiply the part at `index`."""
        for use in (use for use in self.uses_of(index) if use.name in plan.statics):
            entry = plan.statics[use.name]
            for at in np.ndindex(*entry.layers):
                if all(a is None or index[a] == i for a, i in zip(use.layers, at, strict=False)):
                    own = jax.tree.map(operator.itemgetter(at), entry.static)
                    balance = None if own.balance is None else 1 / own.balance
                    yield own if use.side == self.side else Static(own.rhs, own.lhs, balance)

    def read_statics(self, plan: Plan) -> None:
        parts = np.ndindex(*self.layout.storage_shape[:-3])
        self.statics = {i: next(self.planned(plan, i), Static()) for i in parts}

    def has_one_balance(self, plan: Plan) -> bool:
        """Whether each part's sites agree on its smoothing factors, to a reciprocal's rounding."""
        parts = self.statics.items() if self.precision.smooth and not self.lacks_balance else ()
        pairs = ((a.balance, b.balance) for i, a in parts for b in self.planned(plan, i))
        return all(b is not None and np.allclose(a, b, 2**-22, 0) for a, b in pairs)

    def given(self, index: Index, batch: slice = slice(None)) -> Static:
        """The `Static` of one part, with any outer scales that it shares."""
        if self.outers is None:
            return self.statics[index]
        grid: Any = {("lhs", "rhs")[self.side]: Grid(outer=self.outers[index][batch])}
        return dataclasses.replace(self.statics[index], **grid)


class Weights(dict[int, Weight]):
    """The leaves to prepare for their products, by position (a `Prepared` is one leaf).

    `tables` are the leaves that are only looked up, and get the format `Plan.lookups`. `ties` maps
    a leaf that is the same array as a weight or a table to the position of that one.
    """

    tables: list[int]
    ties: dict[int, int]


def _is_looked_up(access: Access) -> bool:
    """Whether a value holds whole rows of its source, which were taken by their indices."""
    cut = access.cut
    while cut and cut.parent.cut:
        cut = cut.parent.cut
    if cut is None or cut.kind != "take" or len(cut.parent.layout.shape) < 2:
        return False
    digits = cut.parent.layout.axes[len(cut.parent.indices) + cut.axis]
    return all(stride >= cut.parent.layout.shape[-1] for _, stride in digits)


class _Findings:
    """What one trace does with the leaves of the parameters, by position.

    Attributes:
        weights: The leaves that some site can take prepared.
        native: The leaves of sites that stay native, each with the reason.
        conflicts: For a leaf whose sites cannot share one stored form, the reason.
        computed: By key path, why a site cannot take that leaf prepared.
        looked_up: The leaves whose rows are looked up, as an embedding's are.
        others: For a message, the first computation on each leaf, not counting looked-up rows.
    """

    def __init__(self, plan: Plan, keys: list[str]) -> None:
        self.plan, self.keys = plan, keys
        self.weights: dict[int, Weight] = {}
        self.native: dict[int, str | None] = {}
        self.conflicts: dict[int, str] = {}
        self.computed: dict[str, str] = {}
        self.looked_up: set[int] = set()
        self.others: dict[int, str] = {}

    def watch(
        self, eqn: Equation, operands: Sequence[Access | None], results: Sequence[Access | None]
    ) -> None:
        name = eqn.primitive.name
        self.looked_up.update(t.leaf for t in results if t and _is_looked_up(t))
        if name in MOVING | FORWARDING and all(results):
            return
        for access in operands:
            if access and not _is_looked_up(access):
                place = tables.place(source_info_util.summarize(eqn.source_info))
                self.others.setdefault(access.leaf, f"it goes into {name} at {place}")

    def see(self, info: SiteInfo, product: Product) -> None:
        (config, reason), platform = decide(self.plan, info), default_platform()
        scheme = config.scheme(platform) if config else None
        for side, value in enumerate((product.lhs, product.rhs)):
            access, source = product.weight_access(side), value.base.access
            if source and (source.leaf >= len(self.keys) or is_prepared(source.source)):
                continue
            if source and config and config.forward.product and info.weights[side]:
                raise TypeError(
                    f"Cannot prepare {self.keys[source.leaf]!r}: {config.forward} is a function of "
                    "floats. Pass the float weights to the decorated function, or give that site "
                    "a spec."
                )
            if config is None or scheme is None or not scheme.prepares:
                self.native.update({source.leaf: reason} if source else {})
            elif access is None or config.adapted or (value.terms and not scheme.rounds):
                if key := info.keys[side]:
                    step = self.others.get(self.keys.index(key)) if key in self.keys else None
                    self.computed.setdefault(key, _obstacle(info, product, side, scheme, step))
            elif 0 not in access.layout.storage_shape:
                how = access.layout, access.casts, config.precision(platform)
                self._add(info, access, Weight(self.keys[access.leaf], *how, scheme, side, []))

    def _add(self, info: SiteInfo, access: Access, weight: Weight) -> None:
        walked = [[i for i, x in enumerate(access.indices) if x is at] for at in info.layer]
        layers = tuple(axes[0] if axes else None for axes in walked)
        first = self.weights.setdefault(access.leaf, weight)
        first.uses.append(Use(info.name, weight.side, picks_of(access), layers))
        if differing := [n for n, a, b in zip(_HOW, first.how, weight.how, strict=True) if a != b]:
            self.conflicts[access.leaf] = f"its sites differ in their {differing[0]}"

    def reason(self, leaf: int) -> str | None:
        """Why a leaf that no replaced site contracts stays a float."""
        if leaf in self.native:
            return self.native[leaf]
        if leaf in self.looked_up and leaf not in self.others:
            return "it is only looked up, and the plan names no format as lookups="
        return self.others.get(leaf, "no product uses it")


def find_weights(model: Model, args: Sequence[Any], kwargs: Any = None) -> Weights:
    """Finds the weights to prepare, and warns of rounded or large ones that must stay floats.

    Raises `TypeError` if the weights are in a plain object, out of reach.
    """
    plan, params = model.plan, args[0]
    if 0 not in plan.weights:
        raise ValueError(
            f"The weights to prepare are the function's first argument, but the plan says "
            f"weights={plan.weights}. Wrap the function so that it takes its weights first."
        )
    paths = jax.tree.flatten_with_path(params, is_prepared)[0]
    keys, leaves = [key_path(path) for path, _ in paths], [leaf for _, leaf in paths]
    found = _Findings(plan, keys)
    sites: list[Any] = model.survey(args, kwargs, found.see, watcher=found.watch)
    warn_of_idle_patterns(plan, sites)
    # JAX takes the arrays in a plain object for constants.
    constant = any(site.weights != site.named for site in sites)
    if constant:
        reached = any(any(site.named) and not all(site.weights) for site in sites)
        refuse_hidden_arrays(params if reached else (params, model.fn), "prepare the weights")
    partly_native = found.native.keys() & found.weights.keys()
    conflicts = found.conflicts | dict.fromkeys(partly_native, "one of its sites stays native")
    for i, weight in found.weights.items():
        weight.read_statics(plan)
        if i not in conflicts and not weight.has_one_balance(plan):
            conflicts[i] = "its sites differ in their smoothing factors"
    result = Weights((i, weight) for i, weight in found.weights.items() if i not in conflicts)
    rest = [i for i, leaf in enumerate(leaves) if i not in found.weights and is_float(leaf)]
    idle = [i for i in rest if i not in found.native and i not in found.others]
    _tie(result, plan, leaves, idle, found.looked_up)

    if unprepared := {keys[i]: why for i, why in sorted(conflicts.items())} | found.computed:
        warn(f"These weights stay as floats, and are rounded on each call: {_listed(unprepared)}.")
    elif not (found.weights or result.tables):
        why = "no product outside an inner decorator takes a float leaf of the first argument"
        if whys := dict.fromkeys(filter(None, found.native.values())):
            why = f"their sites stay native ({'; '.join(whys)})"
        elif any(map(is_prepared, leaves)):
            why = "they are prepared already"
        elif constant:
            why = "the function closes over them. Pass them in its first argument"
        warn(f"No weight was prepared: {why}.")
        return result
    large = {
        keys[i]: reason
        for i in rest
        if leaves[i].ndim > 1 and math.prod(leaves[i].shape) >= _LARGE
        if i not in (*result.tables, *result.ties) and keys[i] not in found.computed
        if (reason := found.reason(i)) and reason not in MEANT
    }
    if large:
        warn(f"These large weights stay as floats: {_listed(large)}.")
    return result


def _listed(reasons: dict[str, str]) -> str:
    """Formats the keys for a warning, grouped by their reasons."""
    groups = collections.defaultdict(list)
    for key, reason in reasons.items():
        groups[reason].append(key)
    return "; ".join(f"{some(keys)} ({reason})" for reason, keys in groups.items())


def _obstacle(info: SiteInfo, product: Product, side: int, scheme: Scheme, step: str | None) -> str:
    """Why a site cannot take a weight prepared. `step` is the first computation on that weight."""
    value = (product.lhs, product.rhs)[side]
    if value.terms and not scheme.rounds:
        return "a low-rank update is added to it, and Ozaki multiplies their sum"
    if product.weight_access(side):
        return "it meets softmax weights, which need it rounded along another axis"
    if product.base.part_access(side):
        return "it is sliced along the contracted axis, or unevenly across heads"
    if value.base.access:
        return "it is reshaped across its stored axes"
    if step:
        return step
    if info.manual:
        return "shard_map splits it"
    if info.in_custom_rule:
        return "it enters a custom_vmap or a linear_call"
    return "it is a loop's state, or the result of a loop, a branch or a product"


def _tie(
    weights: Weights, plan: Plan, leaves: Sequence[Any], idle: Sequence[int], looked_up: set[int]
) -> None:
    """Sets `weights.tables` and `weights.ties`, so an array under several keys is prepared once.

    `idle` are the float leaves that are unused, or only looked up.
    """
    weights.tables, weights.ties = [], {}
    owners: dict[int, int] = {}
    for i, weight in list(weights.items()):
        first = owners.setdefault(id(leaves[i]), i)
        balanced = weight.precision.smooth and any(use.name in plan.statics for use in weight.uses)
        fixed = balanced or weight.has_grids or weights[first].has_grids
        if first != i and weights[first].how == weight.how and not fixed:
            weights.ties[i] = first
            weights[first].uses += weights.pop(i).uses
    for i in idle:
        if plan.lookups and i in looked_up and owners.setdefault(id(leaves[i]), i) == i:
            weights.tables.append(i)
    for i in idle:
        # One shape may describe many arrays.
        if owners.get(id(leaves[i]), i) != i and not isinstance(leaves[i], jax.ShapeDtypeStruct):
            weights.ties[i] = owners[id(leaves[i])]
