"""Rules for single layers of a scanned stack, such as `"*up_proj@29"`.

A layer that a rule singles out becomes a site of its own, whose name ends in `@` and its number.
The scan's counter then picks between the sites, so no handler needs to know of such rules.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.interpreter import Handler, Product, SiteInfo
from jaxquant.plan import Plan, matches


def _sites(plan: Plan, info: SiteInfo) -> list[SiteInfo]:
    """`info`, split into one site for each layer that a rule names and one for the rest."""
    lists = [[pattern for pattern, _ in rules] for rules in (plan.rules, plan.backward)]
    numbered = any("@" in pattern for own in lists for pattern in own)
    if info.obstacle or not (info.layers and numbered):
        return [info]

    def first_rules(name: str) -> list[str | None]:
        return [next((p for p in own if matches(p, info.path, name)), None) for own in lists]

    groups: dict[str, list[tuple[int, ...]]] = {}
    for layer in np.ndindex(*info.layers):
        name = f"{info.name}@{','.join(map(str, layer))}"
        own = first_rules(name) != first_rules(info.name)
        groups.setdefault(name if own else info.name, []).append(layer)
    if not groups.keys() - {info.name}:
        return [info]
    each = info.repeats // math.prod(info.layers)
    return [
        dataclasses.replace(info, name=name, repeats=each * len(own), only=tuple(own))
        for name, own in groups.items()
    ]


def by_layer(plan: Plan, handler: Handler) -> Handler:
    """A handler that hands over each layer that the plan singles out as a site of its own."""

    def handle(info: SiteInfo) -> Any:
        sites = _sites(plan, info)
        answers: list[Any] = list(map(handler, sites))
        if len(sites) == 1 or not any(answers):
            return answers[0]
        choices = np.zeros(info.layers, np.int32)
        for number, site in enumerate(sites):
            choices[tuple(np.transpose(site.iterations))] = number

        def multiply(product: Product) -> jax.Array:
            branches = [functools.partial(f or Product.native, product) for f in answers]
            return lax.switch(jnp.asarray(choices)[info.layer], branches)

        return multiply

    return handle
