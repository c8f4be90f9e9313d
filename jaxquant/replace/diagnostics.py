"""Warns where a plan, or a part of it, had no effect on a function."""

from collections.abc import Sequence
from typing import Any

from jaxquant._util.warnings import some, warn
from jaxquant.plan import Plan, is_cache, matches
from jaxquant.precision import NATIVE
from jaxquant.replace.policy import static_globs
from jaxquant.sites import Site


def warn_of_idle_patterns(plan: Plan, sites: Sequence[Site]) -> None:
    """Warns of each pattern, and of static scales, that had no effect."""
    names = [site.name for site in sites]
    for rules in (plan.rules, plan.backward):
        open_sites = sites
        for pattern, _ in rules:
            rest = [s for s in open_sites if not matches(pattern, s.path, s.name)]
            if pattern != "*" and len(rest) == len(open_sites):
                why = f"matches no site. The paths are: {some(names)}"
                if any(matches(pattern, s.path, s.name) for s in sites):
                    why = "has no effect: earlier patterns take all of its sites. Move it up"
                warn(f"The pattern {pattern!r} {why}.")
            open_sites = rest
    used = (g for g in static_globs(plan) if any(matches(g, s.path, s.name) for s in sites))
    known = {*names, *used, *filter(is_cache, plan.statics)}
    if unused := [name for name in plan.statics if name not in known]:
        warn(
            f"The static scales for {some(unused)} match no site, so they are not used. The "
            f"paths are: {some(names)}. Calibrate again with this function."
        )


def warn_if_idle(plan: Plan, sites: Sequence[Site], fn: Any, replaced: bool) -> None:
    """Warns if the plan asks for something and nothing was replaced."""
    only_native = plan.rules and not plan.backward and all(p == NATIVE for _, p in plan.rules)
    if not (replaced or only_native):
        reasons = dict.fromkeys(filter(None, (s.reason or s.note for s in sites)))
        why = "; ".join(reasons) or "it has no dot_general, convolution or ragged dot"
        name = getattr(fn, "__name__", type(fn).__name__)
        warn(f"Nothing was replaced in {name}: {why}. jq.contractions lists every site.")
