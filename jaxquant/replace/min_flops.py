"""Why `Plan.min_flops` leaves a site native."""

import math
from collections.abc import Sequence
from typing import Any

from jaxquant.backends.devices import default_target
from jaxquant.backends.rates import slowdown
from jaxquant.contraction import Contraction
from jaxquant.plan import Plan
from jaxquant.precision import ContractionPrecision
from jaxquant.schemes import family


def under_count(plan: Plan, flops: Any) -> str | None:
    """The reason, if `min_flops` is a number and a site has fewer operations."""
    if isinstance(flops, int) and not isinstance(plan.min_flops, str) and flops < plan.min_flops:
        return f"under min_flops: {flops} < {plan.min_flops}"
    return None


def slower(
    plan: Plan, precision: ContractionPrecision, flops: Any, shapes: Sequence[Any], dtype: Any
) -> str | None:
    """The reason, if `min_flops` is "auto" and emulation would slow a product down.

    `shapes` are those of both operands, and then of the result.
    """
    kind, sizes = family(precision), list(map(math.prod, shapes))
    if plan.min_flops != "auto" or not kind.emulates:
        return None
    if not all(isinstance(x, int) and x for x in (flops, *sizes)):
        return None
    target, terms = default_target(), (max(flops // (2 * sizes[2]), 1),)
    scheme = kind.of(kind.for_target(precision, target.platform, plan.rescaling), (False, False))
    assert scheme is not None
    products = scheme.products(Contraction(terms, terms, (((0,), (0,)), ((), ())), dtype))
    ratio = slowdown(target, dtype, products, flops, sum(sizes))
    if ratio <= 1:
        return None
    return f"min_flops='auto': emulation would take about {ratio:.1f} times as long on this device"
