"""Finds how each weight is contracted, and so how it must be stored."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.layout import Layout
from jaxquant.formats.prepared import Prepared
from jaxquant.interpreter import Found, Multiply, Product, compat, interpret, trace_only
from jaxquant.interpreter.leaves import is_prepared, key_path
from jaxquant.notices import warn
from jaxquant.plan import Plan
from jaxquant.precision import ContractionPrecision
from jaxquant.replacer import Replacer, decide, some
from jaxquant.schemes import Scheme

Index = tuple[int, ...]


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
    """

    key: str
    layout: Layout
    casts: tuple[np.dtype, ...]
    precision: ContractionPrecision
    scheme: Scheme
    side: int
    uses: list[Use]

    def parts(self, leaf: Any) -> Iterator[tuple[Index, jax.Array]]:
        """Each part of the leaf, as (batch, rows, K), with the values that its product sees."""
        stack = self.layout.arrange(leaf)
        for index in itertools.product(*map(range, self.layout.stored[:-3])):
            part = jnp.asarray(stack[index])
            dtype = part.dtype
            for cast in self.casts:
                part = part.astype(cast)
            yield index, part.astype(dtype)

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

    def assemble(self, parts: Sequence[Prepared]) -> Prepared:
        """Joins the prepared parts, in the order of `parts`, into what stands for the leaf."""
        *stack, batch, rows, k = self.layout.stored
        plain = [part.regroup((rows, k)) for part in parts] if batch == 1 else [None]
        chosen: Any = parts if None in plain else plain

        def stacked(*arrays: jax.Array) -> jax.Array:
            return jnp.stack(arrays).reshape(*stack, *arrays[0].shape) if stack else arrays[0]

        layout = self.layout.reshape((*stack, *chosen[0].layout.stored))
        return dataclasses.replace(jax.tree.map(stacked, *chosen), layout=layout)


def find_weights(
    fn: Callable[..., Any], plan: Plan, params: Any, /, *args: Any, **kwargs: Any
) -> dict[int, Weight]:
    """The leaves of `params` to prepare, by position among its leaves (a `Prepared` is one).

    Warns of weights that the plan rounds but that must stay as they are.
    """
    if 0 not in plan.weights:
        raise ValueError(
            f"The weights to prepare are the function's first argument, but the plan says "
            f"weights={plan.weights}. Wrap the function so that it takes its weights first."
        )
    keys = [key_path(path) for path, _ in jax.tree.flatten_with_path(params, is_prepared)[0]]
    replacer, platform = Replacer(plan), compat.default_platform()
    weights: dict[int, Weight] = {}
    native: set[int] = set()
    conflicts: set[int] = set()
    computed: list[str] = []

    def record(found: Found, product: Product, side: int) -> None:
        recipe, _ = decide(plan, found)
        scheme = recipe.scheme(platform) if recipe else None
        trail, source = product.matrix_trail(side), (product.lhs, product.rhs)[side].trail
        if source is not None and (source.leaf >= len(keys) or is_prepared(source.source)):
            return
        if recipe is None or scheme is None or not scheme.prepares:
            native.update([source.leaf] if source else [])
        elif trail is None:
            computed.extend([found.name] if found.keys[side] else [])
        elif 0 not in trail.layout.stored:
            walked = [[i for i, x in enumerate(trail.indices) if x is at] for at in found.layer]
            picks = tuple(i if isinstance(i, int) else None for i in trail.indices)
            use = Use(found.name, picks, tuple(axes[0] if axes else None for axes in walked))
            how = (trail.layout, trail.casts, recipe.precision(platform))
            first = weights.setdefault(trail.leaf, Weight(keys[trail.leaf], *how, scheme, side, []))
            first.uses.append(use)
            if (first.layout, first.casts, first.precision) != how:
                conflicts.add(trail.leaf)

    def handler(found: Found) -> Multiply:
        replacer(found)

        def multiply(product: Product) -> jax.Array:
            for side in (0, 1):
                record(found, product, side)
            return product.native()

        return multiply

    body = functools.partial(interpret, handler=handler, weights=plan.weights, follow_weights=True)
    trace_only(fn, body, params, *args, **kwargs)
    replacer.warn_of_idle_patterns()
    conflicts |= native & weights.keys()
    if conflicts:
        warn(
            f"The weights {some([keys[i] for i in sorted(conflicts)])} are contracted in several "
            "precisions or along several axes, so they stay as floats and are rounded on each call."
        )
    if computed:
        warn(
            f"The weights of {some(computed)} stay as floats and are rounded on each call: they "
            "are computed, sliced, split by shard_map, or inside custom_vmap or linear_call."
        )
    if not (weights or conflicts or computed):
        warn(
            "No weight was prepared: no replaced site contracts a float leaf of the parameters. "
            "Prepared weights, and sites under an inner with_precision, are left as they are."
        )
    return {leaf: weight for leaf, weight in weights.items() if leaf not in conflicts}
