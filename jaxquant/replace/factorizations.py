"""What a plan does with a factorization or a triangular solve, and how it is listed."""

import dataclasses
from typing import Any

from jaxquant import linalg
from jaxquant.interpreter import SiteInfo
from jaxquant.plan import Plan
from jaxquant.precision import ContractionPrecision
from jaxquant.replace import min_flops
from jaxquant.schemes import family
from jaxquant.sites import Site


def obstacle(plan: Plan, precision: ContractionPrecision, info: SiteInfo) -> str | None:
    """Why a factorization stays native under this precision, or None if it can be blocked."""
    call = info.primitive, info.operands, info.params
    if info.kept or not family(precision).emulates:
        return info.obstacle
    if why := linalg.obstacle(*call) or min_flops.under_count(plan, linalg.flops_of(*call)):
        return why
    c = linalg.update_of(*call)
    shapes = c.lhs_shape, c.rhs_shape, c.out_shape
    return min_flops.slower(plan, precision, c.flops, shapes, c.dtype)


def described(site: Site, info: SiteInfo) -> Site:
    """An opaque call's site, with its operands and its work if it is dense linear algebra."""
    call = info.primitive, info.operands, info.params
    if not (flops := linalg.flops_of(*call)):
        return site
    fields: dict[str, Any] = {"flops": flops}
    avals = dict(zip(("lhs", "rhs"), info.operands, strict=False), out=info.result)
    for name, aval in avals.items():
        fields |= {f"{name}_shape": aval.shape, f"{name}_dtype": aval.dtype}
    if site.reason is None:
        size = linalg.block_size(info.primitive, info.operands)
        native = fields["native_flops"] = flops - linalg.blocked_flops(*call, size)
        fields["note"] = f"native panels of {size}, {native / flops:.0%} of its FLOPs"
    return dataclasses.replace(site, **fields)
