"""Describes each site for `jq.contractions`: how it computes, and how its operands are read."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxquant import linalg
from jaxquant.backends.base import Declined, Kernel
from jaxquant.formats.prepared import Prepared
from jaxquant.interpreter import SUBSTITUTED, Product, SiteInfo
from jaxquant.jaxprs.primitives import REPLACEMENT
from jaxquant.precision import NATIVE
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
        config, note = call.config, "replaced by an inner decorator"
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
