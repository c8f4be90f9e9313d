"""Tells the user what a plan did: a row for each site, and a warning where it had no effect."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxquant import linalg
from jaxquant._util.warnings import some, warn
from jaxquant.backends.base import Declined, Kernel
from jaxquant.formats.prepared import Prepared
from jaxquant.interpreter import Product, SiteInfo
from jaxquant.jaxprs.primitives import REPLACEMENT, SUBSTITUTED
from jaxquant.plan import Plan, is_cache, matches
from jaxquant.precision import NATIVE
from jaxquant.replace.policy import static_globs
from jaxquant.replace.primitive import SiteConfig
from jaxquant.sites import Site


def site_of(info: SiteInfo, config: SiteConfig | None, reason: str | None, platform: str) -> Site:
    """The row for a site, before its backend is known."""
    operands, flops, native, note = info.operands, info.flops, 0, None
    if info.primitive == SUBSTITUTED:
        place: Any = {name: getattr(info, name) for name in ("path", "name", "repeats")}
        inner = info.params["original"].answer.facts
        return dataclasses.replace(inner, **place, note="replaced by an inner decorator")
    if info.primitive == REPLACEMENT:
        call = info.params["call"]
        operands, flops = call.avals(info.operands), call.contraction.flops
        config, note = config or call.config, "replaced by an inner decorator"
        reason = None if call.config.nominal else "an inner decorator keeps it native"
    elif work := linalg.flops_of(info.primitive, operands, info.params):
        flops = work
        if reason is None:
            size = linalg.block_size(info.primitive, operands)
            native = work - linalg.blocked_flops(info.primitive, operands, info.params, size)
            note = f"native panels of {size}, {native / work:.0%} of its FLOPs"
    avals = dict(zip(("lhs", "rhs"), operands, strict=False), out=info.result)
    types: dict[str, Any] = {
        f"{name}_{field}": None if flops is None else getattr(avals.get(name), field, None)
        for name in ("lhs", "rhs", "out")
        for field in ("shape", "dtype")
    }
    return Site(
        path=info.path,
        name=info.name,
        precision=config.precision(platform) if config and not reason else NATIVE,
        reason=reason,
        note=note,
        flops=0 if flops is None else flops,
        repeats=info.repeats,
        primitive=info.primitive,
        **types,
        weights=info.weights,
        source=info.source,
        backend="xla",
        native_flops=native,
    )


def in_attention(site: Site, own: Sequence[str], backend: str, answer: Kernel | Declined) -> Site:
    """The row of one of attention's products. `own` are its notes that hold for any backend."""
    if isinstance(answer, Kernel):
        note = "; ".join(["one kernel with attention's other product", *own])
        return dataclasses.replace(site, backend=backend, note=note)
    apart = f"attention is not one kernel: {answer.reason}"
    return dataclasses.replace(site, note="; ".join(filter(None, [apart, site.note])))


def preparation_notes(
    product: Product, info: SiteInfo, prepared: Sequence[Any], as_stored: Sequence[bool]
) -> list[str]:
    """Says, for each prepared argument that reaches a site, whether it is used as stored."""
    notes = []
    for side, x in enumerate((product.lhs, product.rhs)):
        name = "quantized cache" if info.cached[side] else "prepared weight"
        if prepared[side] is not None:
            dtype = x.access.source.dtype  # type: ignore[union-attr]
            casts = [t for t in x.access.casts if jnp.promote_types(t, dtype) != t]  # type: ignore[union-attr]
            notes += [f"the cast to {t} is not applied to the stored codes" for t in casts[:1]]
            notes.append(name)
        elif as_stored[side]:
            notes.append(f"its {name} is dequantized")
        elif info.prepared[side] or (x.access and isinstance(x.access.source, Prepared)):
            notes.append("its prepared weight is rounded again")
    return notes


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
