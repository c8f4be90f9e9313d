"""Decides what a plan means for one site: its precision, its static scales, or why it stays native.

These are functions of the plan and the site's description alone. They trace nothing, so reports
and calibration can ask them too.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant import linalg
from jaxquant.backends.devices import default_target
from jaxquant.backends.traits import slowdown
from jaxquant.contraction import Contraction
from jaxquant.formats import QArray
from jaxquant.interpreter import Product, SiteInfo
from jaxquant.jaxprs.primitives import REPLACEMENT
from jaxquant.plan import Plan, matches
from jaxquant.precision import NATIVE, ContractionPrecision, Kind
from jaxquant.replace.primitive import SiteConfig
from jaxquant.schemes import family
from jaxquant.schemes.causal import FoldedScheme

_ASKED = "the plan says native"
_ADAPTER = "a low-rank adapter, which stays in floats"
# The reasons for staying native that need no warning.
MEANT = (_ASKED, _ADAPTER)


def where(info: SiteInfo) -> str:
    """Names a site in a message."""
    return f"site {info.name!r} ({info.source})" if info.name else f"the site at {info.source}"


def decide(plan: Plan, info: SiteInfo) -> tuple[SiteConfig | None, str | None]:
    """A site's config (None if nothing about it changes), and why its product stays native."""
    if info.obstacle:
        return None, info.obstacle
    precision, unasked = plan.precision_at(info.path, info.name), None
    dtypes = [aval.dtype for aval in (*info.operands, info.result)]
    if precision is None:
        precision, unasked = NATIVE, "no pattern matches its path"
    elif few := _under_count(plan, info.flops):
        precision, unasked = NATIVE, few
    elif not family(precision).declines(dtypes) and (slow := _slower(plan, precision, info)):
        precision, unasked = NATIVE, slow
    elif info.adapter and family(precision).rounds:
        precision, unasked = NATIVE, _ADAPTER
    weights = info.weights
    if any(own := stored_sides(plan, info)):
        stored = [q if keeps else None for q, keeps in zip(_qarrays(info), own, strict=True)]
        precision, weights = in_own_formats(precision, stored, weights)
    elif unasked:
        return None, unasked
    elif precision.stored and (any(weights) or not precision.activations):
        return None, "w=stored, and no operand is a stored QArray"
    backward = plan.backward_at(info.path, info.name, precision)
    for p in (precision, *backward):
        if reason := family(p).declines(dtypes):
            return None, reason
    if any(p.differentiated for p in backward):
        raise ValueError(
            f"The backward product of {where(info)} takes no straight_through=False. Drop it."
        )
    if precision.differentiated and backward != (NATIVE, NATIVE):
        raise ValueError(
            f"{precision} is differentiated itself, so it takes no backward precision, but the "
            f"plan gives one to {where(info)}. Pass straight_through=True, or leave that site out."
        )
    may_fail = plan.backend not in ("auto", "xla") or any(p.product for p in backward)
    site = where(info) * may_fail
    config = SiteConfig(precision, backward, weights, plan.backend, plan.rescaling, site)
    if (side := _attended(info)) is not None and (
        fold := FoldedScheme.instead_of(config.nominal, side)
    ):
        forward = dataclasses.replace(precision, smooth=False, rotate=False)
        config = dataclasses.replace(config, forward=forward, adapted=fold)
    if config.nominal is not None:
        return config, None
    reason = (
        f"no weight, and {precision} rounds only weights" if family(precision).rounds else _ASKED
    )
    return (None if backward == (NATIVE, NATIVE) else config), reason


def redecide(plan: Plan, info: SiteInfo) -> SiteConfig | None:
    """The config for an inner decorator's product, if that took a `QArray` for floats to round."""
    if info.primitive != REPLACEMENT or any(info.params["call"].stand_ins):
        return None
    config: SiteConfig = info.params["call"].config
    if not any(stored_sides(plan, info)):  # An operand may still be computed from one.
        return config if any(info.prepared[:2]) and family(config.forward).rounds else None
    forward, weights = in_own_formats(config.forward, _qarrays(info), config.weights)
    own, fold = dataclasses.replace(config, forward=forward, weights=weights, adapted=None), None
    if isinstance(config.adapted, FoldedScheme) and not (forward.rotate or forward.smooth):
        fold = FoldedScheme.instead_of(own.nominal, config.adapted.side)
    return dataclasses.replace(own, adapted=fold)


def decide_blocks(plan: Plan, info: SiteInfo) -> tuple[SiteConfig | None, str | None]:
    """As `decide`, for the updates of a factorization or a triangular solve."""
    precision = plan.precision_at(info.path, info.name)
    if precision is None or precision == NATIVE:
        return None, _ASKED if precision else "no pattern matches its path"
    if info.kept or not family(precision).emulates:
        return None, info.obstacle
    call = info.primitive, info.operands, info.params
    reason = linalg.obstacle(*call) or _under_count(plan, linalg.flops_of(*call))
    if reason := reason or _slower(plan, precision, info):
        return None, reason
    site = "" if plan.backend in ("auto", "xla") else where(info)
    options = plan.backend, plan.rescaling, site
    return SiteConfig(precision, (precision, precision), (False, False), *options), None


def _under_count(plan: Plan, flops: int | None) -> str | None:
    """Why a site stays native, if it has fewer operations than a numeric `min_flops`."""
    if isinstance(flops, int) and not isinstance(plan.min_flops, str) and flops < plan.min_flops:
        return f"under min_flops: {flops} < {plan.min_flops}"
    return None


def _slower(plan: Plan, precision: ContractionPrecision, info: SiteInfo) -> str | None:
    """Why a site stays native, if `min_flops` is "auto" and emulation would be slower."""
    kind = family(precision)
    if plan.min_flops != "auto" or not kind.emulates:
        return None
    flops, dtype = info.flops, info.result.dtype
    sizes = [aval.size for aval in (*info.operands, info.result)]
    if flops is None:  # A factorization is judged by one of its updates.
        c = linalg.update_of(info.primitive, info.operands, info.params)
        flops, dtype = c.flops, c.dtype
        sizes = [math.prod(shape) for shape in (c.lhs_shape, c.rhs_shape, c.out_shape)]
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


def _qarrays(info: SiteInfo) -> list[QArray | None]:
    return [x if isinstance(x, QArray) else None for x in info.sources[:2]]


def _attended(info: SiteInfo) -> int | None:
    """The side that holds attention's values: the one multiplied by a softmax, if any."""
    if sum(info.softmax) != 1:
        return None
    side = info.softmax.index(False)
    q = _qarrays(info)[side]
    if q is not None:
        return None if q.rotated or q.balance is not None else side
    return None if info.named[side] and not info.weights[1 - side] else side


def stored_sides(plan: Plan, info: SiteInfo) -> tuple[bool, bool]:
    """The sides that keep their own format: a cache, and any `QArray` at a site that rounds."""
    precision = plan.precision_at(info.path, info.name) or NATIVE
    if info.primitive == REPLACEMENT:
        precision = info.params["call"].config.forward
    rounds = family(precision).rounds
    if precision != NATIVE and not rounds:
        return False, False
    every = rounds and not _under_count(plan, info.flops) and not info.adapter
    lhs, rhs = (
        q is not None and (every or c) for q, c in zip(_qarrays(info), info.cached, strict=True)
    )
    return lhs, rhs


def unrounded_sides(plan: Plan, info: SiteInfo, product: Product) -> tuple[bool, bool]:
    """The sides not to round again: `stored_sides`, and any computed from a prepared weight."""
    values = product.lhs, product.rhs
    lhs, rhs = (
        kept or (info.prepared[side] and not info.weights[1 - side] and not values[side].access)
        for side, kept in enumerate(stored_sides(plan, info))
    )
    return lhs, rhs


def in_own_formats(
    precision: ContractionPrecision, stored: Sequence[Any], weights: tuple[bool, bool]
) -> tuple[ContractionPrecision, tuple[bool, bool]]:
    """The precision of a site with a `QArray` among `stored`, and which side is then the weight."""
    side = 0 if stored[1] is None or (stored[0] is not None and weights == (True, False)) else 1
    weight, other = stored[side], stored[1 - side]
    rounds_weight = weights[1 - side] and not precision.stored
    result = ContractionPrecision(
        Kind.QUANTIZE,
        weights=weight.format,
        activations=precision.formats[not rounds_weight] if other is None else other.format,
        smooth=weight.balance is not None,
        rotate=weight.rotated,
        stochastic=precision.draws[not rounds_weight] and other is None,
    )
    return result, (side == 0, side == 1)


def static_globs(plan: Plan) -> list[str]:
    """The names in `plan.statics` that are globs. Checkpoints use those, as they have no scopes."""
    return [name for name in plan.statics if name.startswith("*")]


def transforms_of(x: Any) -> tuple[bool, int]:
    return getattr(x, "smooth", False), getattr(x, "rotate", False)


def static_at(plan: Plan, info: SiteInfo) -> Any:
    """A site's static scales for the current layer, or None."""
    globs = (glob for glob in static_globs(plan) if matches(glob, info.path, info.name))
    name = info.name if info.name in plan.statics else next(globs, None)
    if name is None:
        return None
    static, layers = plan.statics[name]
    if name != info.name and info.weights == (True, False):  # A glob's are written for `x @ w`.
        static = dataclasses.replace(static, lhs=static.rhs, rhs=static.lhs)
    # A stored or folded operand overrides the plan's transforms, under which scales are measured.
    asked, (config, _) = plan.precision_at(info.path, info.name) or NATIVE, decide(plan, info)
    used = config.forward if config and not asked.stored else asked
    if transforms_of(asked) != transforms_of(used):
        return None
    if layers and layers != info.layers:
        raise ValueError(
            f"its static scales are for scans over {layers} layers, but it is inside scans "
            f"over {info.layers}. Calibrate again with this model."
        )
    index = info.layer if layers else ()
    return jax.tree.map(lambda x: jnp.asarray(x)[index], static)
