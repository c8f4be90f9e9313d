"""Orders mixed-precision assignments by cost, and writes each as a few glob rules.

Nothing here runs a function. A site's *role* is its path with the layer numbers as wildcards. A
*unit* is a group of sites that get one precision, and its *choice* is that precision's index.

    >>> names = [(f"h{i}/{role}",) * 2 for i in range(3) for role in ("attn", "mlp")]
    >>> rules_for(dict(zip(names, ["int8", "int4"] * 2 + ["int8", "native"])))
    {'h2/mlp': 'native', 'h*/mlp': 'int4', '*': 'int8'}
"""

import collections
import glob
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from jaxquant.plan import matches
from jaxquant.precision import ContractionPrecision
from jaxquant.schemes import family

T = TypeVar("T", bound=Hashable)
# A site's path and name.
Address = tuple[str, str]

# Up to this many sites are each decided alone. More are decided by role, but for a few exceptions.
_FEW = 12
_EXCEPTIONS = 6
# The most points of the knapsack's Pareto front that are kept, evenly spaced along it.
_FRONT = 4096


def price(precision: ContractionPrecision) -> float:
    """The nominal cost of an operation, in units of an int8 one. Native float32 would be 4."""
    return family(precision).price(precision)


def role(path: str) -> str:
    """A glob for a path and its like in other layers: `h3/mlp:h/3/w` gives `h*/mlp:h/*/w`.

    Numbers that end a name, as in `conv1` and `conv2`, stand for layers too.
    """
    return re.sub(r"[0-9]+", "*", glob.escape(path))


def units(sites: Sequence[Address], harms: np.ndarray) -> list[list[int]]:
    """Groups the sites into units: one for each role, and one for each unusually harmful site."""
    if len(sites) <= _FEW:
        return [[i] for i in range(len(sites))]
    roles = collections.defaultdict(list)
    for i, (path, _) in enumerate(sites):
        roles[role(path)].append(i)
    alone: list[list[int]] = []
    for i in np.argsort(-harms, kind="stable").tolist():
        members = roles[role(sites[i][0])]
        if len(alone) < _EXCEPTIONS and harms[i] > 3 * np.median(harms[members]):
            members.remove(i)
            alone.append([i])
    return alone + [members for members in roles.values() if members]


def least_harmful(sizes: np.ndarray, harms: np.ndarray, room: float) -> np.ndarray:
    """A multiple-choice knapsack: the Pareto front of choices within `room`, least harm first.

    `sizes` and `harms` are (units, choices), and add up. Each result is smaller than the last.

    >>> least_harmful(np.array([[1, 3], [1, 2]]), np.array([[5.0, 0], [4, 0]]), 4)[0].tolist()
    [1, 0]
    """
    used, harm, choices = np.zeros(1), np.zeros(1), np.zeros((1, 0), int)
    for unit, (own_sizes, own_harms) in enumerate(zip(sizes, harms, strict=True)):
        used, harm = (used[:, None] + own_sizes).ravel(), (harm[:, None] + own_harms).ravel()
        order = np.lexsort((harm, used))
        order = order[used[order] + sizes[unit + 1 :].min(1).sum() <= room]
        order = order[harm[order] < np.minimum.accumulate([np.inf, *harm[order]])[:-1]]
        order = order[np.linspace(0, len(order) - 1, min(len(order), _FRONT)).astype(int)]
        before, choice = np.divmod(order, len(own_sizes))
        used, harm, choices = used[order], harm[order], np.column_stack([choices[before], choice])
    return choices[::-1]


def rules_for(wanted: Mapping[Address, T]) -> dict[str, T]:
    """A short list of glob rules that gives each site its `wanted` value. The first match wins."""
    by_role = collections.defaultdict(list)
    for site in wanted:
        by_role[role(site[0])].append(site)

    def wrong(rules: list[tuple[str, T]], sites: Sequence[Address]) -> list[Address]:
        given = (next(v for pattern, v in rules if matches(pattern, *site)) for site in sites)
        return [site for site, value in zip(sites, given, strict=True) if value != wanted[site]]

    def above(default: T) -> list[tuple[str, T]]:
        rules = [("*", default)]
        for pattern, sites in by_role.items():
            usual = collections.Counter(wanted[site] for site in sites).most_common(1)[0][0]
            covered = [site for site in wanted if matches(pattern, *site)]
            if len(wrong([(pattern, usual)], covered)) + 1 < len(wrong(rules, covered)):
                rules.insert(0, (pattern, usual))
        # The first site's name is also the path of its repeats, so their rules go above its rule.
        for site in wanted:
            if wrong(rules, [site]):
                rules.insert(0, (glob.escape(site[1]), wanted[site]))
        used = {next(i for i, r in enumerate(rules) if matches(r[0], *site)) for site in wanted}
        return [rules[i] for i in sorted(used)]

    usual_first = collections.Counter(wanted.values()).most_common()
    return dict(min((above(default) for default, _ in usual_first), key=len))
