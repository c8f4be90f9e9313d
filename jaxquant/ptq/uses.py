"""Finds how each weight is contracted, and so how it must be stored."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._util.warnings import warn
from jaxquant.api.trees import refuse_hidden_arrays
from jaxquant.backends.devices import default_platform
from jaxquant.formats import Format, Grid
from jaxquant.formats.layout import Layout
from jaxquant.formats.static import Static
from jaxquant.interpreter import Multiply, Product, SiteInfo, interpret, trace_only
from jaxquant.plan import Plan
from jaxquant.precision import ContractionPrecision
from jaxquant.ptq.leftovers import Leftovers, is_large, listed
from jaxquant.replace.diagnostics import warn_of_idle_patterns
from jaxquant.replace.layers import by_layer
from jaxquant.replace.policy import MEANT, decide
from jaxquant.replace.replacer import Replacer
from jaxquant.schemes import Scheme
from jaxquant.schemes.quantized import QuantizedScheme
from jaxquant.tracking.leaves import is_array, is_prepared, key_path

Index = tuple[int, ...]
# What the entries of `Weight.how` are.
_HOW = ("contracted axes", "casts", "precisions")


class Use(NamedTuple):
    """One site's use of a weight.

    Attributes:
        name: The site's name.
        picks: For each stacked axis of the weight, the entry that the site takes, or None if
            that is decided at run time.
        layers: For each scan over layers around the site, the stacked axis that it walks, if any.
    """

    name: str
    picks: tuple[int | None, ...]
    layers: tuple[int | None, ...]


@dataclasses.dataclass
class Weight:
    """A leaf of the parameters that can be prepared ahead of time.

    Attributes:
        key: Its key path.
        layout: Takes it to (*stack, batch, rows, K). Each *part* is one entry of the stack.
        casts: The types that it is cast to on its way to the product.
        precision: That of its sites, and `scheme` their scheme.
        side: Whether it is the lhs (0) or the rhs (1).
        uses: The sites that contract it.
        outers: The outer scales that it shares with other weights, as (*stack, batch, 1, 1).
    """

    key: str
    layout: Layout
    casts: tuple[np.dtype, ...]
    precision: ContractionPrecision
    scheme: Scheme
    side: int
    uses: list[Use]
    outers: Any = None

    @property
    def format(self) -> Format | None:
        """None unless its scheme rounds it to one."""
        return self.scheme.formats[self.side] if isinstance(self.scheme, QuantizedScheme) else None

    @property
    def how(self) -> tuple[Any, ...]:
        """What two uses must agree on to share one stored form."""
        return self.layout, self.casts, self.precision

    @property
    def indices(self) -> list[Index]:
        """The index of each part in the stack."""
        return list(itertools.product(*map(range, self.layout.storage_shape[:-3])))

    def uses_of(self, index: Index) -> list[Use]:
        """The sites that may take one part."""
        return [
            use
            for use in self.uses
            if all(pick in (None, i) for pick, i in zip(use.picks, index, strict=True))
        ]

    def static(self, plan: Plan, index: Index) -> Any:
        """The plan's `Static` for one part, or None."""
        for use in self.uses_of(index):
            if (entry := plan.statics.get(use.name)) is not None and None not in use.layers:
                layer = tuple(index[axis or 0] for axis in use.layers) if entry.layers else ()
                return jax.tree.map(lambda x, layer=layer: x[layer], entry.static)
        return None

    def with_outer(self, static: Any, index: tuple[int | slice, ...]) -> Any:
        """A `Static` or None, with the outer scales that `index` picks, if it shares those."""
        if self.outers is None:
            return static
        grid: Any = {("lhs", "rhs")[self.side]: Grid(outer=self.outers[index])}
        return dataclasses.replace(static or Static(), **grid)


class Weights(dict[int, Weight]):
    """The leaves to prepare for their products, by position (a `Prepared` is one leaf).

    `tables` are the leaves that are only looked up, and take the plan's format for those. `ties`
    maps a leaf that is the same array as one of these to that one's position.
    """

    tables: list[int]
    ties: dict[int, int]


def find_weights(
    fn: Callable[..., Any], plan: Plan, params: Any, /, *args: Any, **kwargs: Any
) -> Weights:
    """Finds the weights to prepare, and warns of rounded or large ones that must stay floats.

    Raises `TypeError` if the weights are in a plain object, out of reach.
    """
    if 0 not in plan.weights:
        raise ValueError(
            f"The weights to prepare are the function's first argument, but the plan says "
            f"weights={plan.weights}. Wrap the function so that it takes its weights first."
        )
    paths = jax.tree.flatten_with_path(params, is_prepared)[0]
    keys, leaves = [key_path(path) for path, _ in paths], [leaf for _, leaf in paths]
    replacer, platform, leftovers = Replacer(plan), default_platform(), Leftovers()
    weights: dict[int, Weight] = {}
    native: dict[int, str | None] = {}
    # Why a leaf that is contracted cannot be prepared, by position and by key path.
    conflicts: dict[int, str] = {}
    computed: dict[str, str] = {}
    sites: list[SiteInfo] = []

    def record(info: SiteInfo, product: Product, side: int) -> None:
        config, reason = decide(plan, info)
        scheme = config.scheme(platform) if config else None
        value = (product.lhs, product.rhs)[side]
        access, source = product.weight_access(side), value.base.access
        if source is not None and (source.leaf >= len(keys) or is_prepared(source.source)):
            return
        if source is not None and config and config.forward.product and info.weights[side]:
            raise TypeError(
                f"Cannot prepare {keys[source.leaf]!r}: {config.forward} is a function of floats. "
                "Pass the float weights to the decorated function, or give that site a spec."
            )
        if config is None or scheme is None or not scheme.prepares:
            native.update({source.leaf: reason} if source else {})
        elif access is None or config.adapted or (value.terms and not scheme.rounds):
            if key := info.keys[side]:
                step = leftovers.others.get(keys.index(key)) if key in keys else None
                computed.setdefault(key, _obstacle(info, product, side, scheme, step))
        elif 0 not in access.layout.storage_shape:
            walked = [[i for i, x in enumerate(access.indices) if x is at] for at in info.layer]
            picks = tuple(i if isinstance(i, int) else None for i in access.indices)
            use = Use(info.name, picks, tuple(axes[0] if axes else None for axes in walked))
            how = (access.layout, access.casts, config.precision(platform))
            first = weights.setdefault(
                access.leaf, Weight(keys[access.leaf], *how, scheme, side, [])
            )
            first.uses.append(use)
            if first.how != how:
                differing = next(i for i, x in enumerate(how) if x != first.how[i])
                conflicts[access.leaf] = f"its sites differ in their {_HOW[differing]}"

    def handler(info: SiteInfo) -> Multiply:
        replacer(info)
        sites.append(info)

        def multiply(product: Product) -> jax.Array:
            for side in (0, 1):
                record(info, product, side)
            return product.native()

        return multiply

    options: dict[str, Any] = {"follow_weights": True, "watcher": leftovers}
    body = functools.partial(interpret, handler=by_layer(plan, handler), weights=plan.weights)
    trace_only(fn, functools.partial(body, **options), params, *args, **kwargs)
    warn_of_idle_patterns(replacer.plan, replacer.sites)
    # JAX takes the arrays in a plain object for constants.
    constant = any(site.weights != site.named for site in sites)
    if constant:
        reached = any(any(site.named) and not all(site.weights) for site in sites)
        refuse_hidden_arrays(params if reached else (params, fn), "prepare the weights")
    conflicts |= dict.fromkeys(native.keys() & weights.keys(), "one of its sites stays native")
    result = Weights((leaf, weight) for leaf, weight in weights.items() if leaf not in conflicts)
    rest = [
        i
        for i, leaf in enumerate(leaves)
        if i not in weights and i not in native and is_array(leaf)
        if jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    _tie(result, plan, leaves, [i for i in rest if i not in leftovers.others], leftovers)

    if unprepared := {keys[i]: why for i, why in sorted(conflicts.items())} | computed:
        warn(f"These weights stay as floats, and are rounded on each call: {listed(unprepared)}.")
    elif not (weights or result.tables):
        why = "no product takes a float leaf of the first argument"
        if whys := dict.fromkeys(filter(None, native.values())):
            why = f"their sites stay native ({'; '.join(whys)})"
        elif any(map(is_prepared, leaves)):
            why = "they are prepared already"
        elif constant:
            why = "the function closes over them. Pass them in its first argument"
        warn(f"No weight was prepared: {why}.")
        return result
    reasons = {i: leftovers.reason(i) for i in rest if i not in (*result.tables, *result.ties)}
    reasons |= {
        i: why for i, why in native.items() if why and why not in MEANT and i not in weights
    }
    large = {keys[i]: why for i, why in reasons.items() if is_large(leaves[i])}
    if large := {key: why for key, why in large.items() if key not in computed}:
        warn(f"These large weights stay as floats: {listed(large)}.")
    return result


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
    return "it is a loop's state, or the result of a loop or a branch"


def _tie(
    weights: Weights, plan: Plan, leaves: Sequence[Any], idle: Sequence[int], leftovers: Leftovers
) -> None:
    """Finds the tables, and has one array that is under several keys prepared once.

    `idle` are the float leaves that are at most looked up.
    """
    weights.tables, weights.ties = [], {}
    owners: dict[int, int] = {}
    for i, weight in list(weights.items()):
        first = owners.setdefault(id(leaves[i]), i)
        calibrated = any(use.name in plan.statics for use in weight.uses)
        if (
            first != i
            and weights[first].how == weight.how
            and not (calibrated and weight.precision.smooth)
        ):
            weights.ties[i] = first
            del weights[i]
    for i in idle:
        if plan.lookups and leftovers.is_table(i) and owners.setdefault(id(leaves[i]), i) == i:
            weights.tables.append(i)
    for i in idle:
        # One shape may describe many arrays.
        if owners.get(id(leaves[i]), i) != i and not isinstance(leaves[i], jax.ShapeDtypeStruct):
            weights.ties[i] = owners[id(leaves[i])]
