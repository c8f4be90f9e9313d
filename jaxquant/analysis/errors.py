"""`error_report`: ranks a function's sites by the error that a precision causes in its output."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxquant._util import progress
from jaxquant._util.types import PyTree
from jaxquant.analysis import harm as harms
from jaxquant.analysis.distance import distances, gap, norm
from jaxquant.analysis.harm import Invocation, Sensitivities, Spot, Switchboard
from jaxquant.analysis.operands import statistics
from jaxquant.analysis.report import ErrorReport, PerSide, SiteError
from jaxquant.analysis.stepwise import pays, stepwise
from jaxquant.backends.devices import default_platform
from jaxquant.interpreter import Product, SiteInfo
from jaxquant.plan import Plan, Precision
from jaxquant.precision import NATIVE
from jaxquant.ptq.running import Layer, compiled, send, unsharded
from jaxquant.replace.diagnostics import warn_if_idle, warn_of_idle_patterns
from jaxquant.replace.policy import decide, static_at
from jaxquant.replace.replacer import Replacer
from jaxquant.schemes import family
from jaxquant.transform import plan_for, undecorated

# Estimates give way to measurements until this many of the worst are measured, or runs are spent.
_CONFIRMED = 3
_MAX_CONFIRMATIONS = 8


@dataclasses.dataclass
class _Totals:
    """The error and operand statistics of one site in one layer, summed over all of its runs."""

    gap: float = 0.0
    norm: float = 0.0
    sides: tuple[dict[str, float], ...] = dataclasses.field(default_factory=lambda: ({}, {}))

    def add(self, gap: float, norm: float, sides: Sequence[dict[str, float]]) -> None:
        self.gap, self.norm = math.hypot(self.gap, gap), math.hypot(self.norm, norm)
        for total, side in zip(self.sides, sides, strict=True):
            for name, value in side.items():
                values = (total.get(name, 0.0), float(value))
                total[name] = max(values) if name == "outliers" else sum(values)

    @property
    def error(self) -> float:
        return self.gap and (self.gap / self.norm if self.norm else math.inf)

    def pair(self, name: str) -> PerSide:
        counts = (1 if name == "outliers" else max(s.get("entries", 0), 1) for s in self.sides)
        lhs, rhs = (
            s[name] / n if name in s else None for s, n in zip(self.sides, counts, strict=True)
        )
        return lhs, rhs


def _inspect(
    plan: Plan,
    tallies: dict[Spot, _Totals],
    info: SiteInfo,
    product: Product,
    result: jax.Array,
    native: jax.Array,
) -> None:
    def receive(layer: Layer, *values: PyTree) -> None:
        tallies[info.name, layer].add(*values)

    config: Any = decide(plan, info)[0]
    rounds = family(config.forward).rounds
    static, product = (static_at(plan, info), product.base) if rounds else (None, product)
    sides = statistics(unsharded(product), config.scheme(default_platform()), static)
    send(receive, info.layer, gap(result, native), norm(native), sides)


def _bytes_of(info: SiteInfo) -> int:
    return info.repeats * sum(x.size * x.dtype.itemsize for x in (*info.operands, info.result))


def error_report(
    fn: Callable[..., Any], precision: Precision, /, *args: Any, **kwargs: Any
) -> ErrorReport:
    """Runs `fn`, and lists its sites by the harm that `precision` does there to its output.

    Errors are Euclidean, and relative to the native run. If the output has several arrays, their
    errors add in squares; that of an integer array is the share of its entries that change. Where
    rows sit on an offset far larger than their spread, as logits may, the spread's error adds too.

    Whatever the number of sites, at most two programs are compiled. A small function is run once
    for each site. In a large one, a backward pass estimates every harm; the worst, and those that
    no gradient reaches, are then measured.

    Args:
        fn: The function, decorated or not.
        precision: What it would be decorated with.
        *args: Its arguments, as real arrays.
        **kwargs: The same.

    Example:
        >>> import jax.numpy as jnp
        >>> model = lambda p, x: x @ p["tame"] + x @ p["wild"]
        >>> params = {"tame": jnp.array([1.0, 1.0]), "wild": jnp.array([1000.0, 3.0])}
        >>> report = error_report(model, "int8", params, jnp.array([0.0, 1.0]))
        >>> [(site.path, site.harm, site.underflow[1]) for site in report]
        [(':wild', 0.75, 0.5), (':tame', 0.0, 0.0)]
    """
    plan, fn = plan_for(fn, precision, args, kwargs), undecorated(fn)
    call = Invocation(args, kwargs)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(call)):
        raise TypeError("error_report runs the function, so it needs real arrays and not shapes.")
    listing = Replacer(plan)
    sites = harms.survey(fn, plan, call, listing)
    warn_of_idle_patterns(listing.plan, listing.sites)
    warn_if_idle(listing.plan, listing.sites, fn, listing.replaced)
    spots = [spot for f in sites if harms.replaces(plan, f) for spot in harms.spots_of(f)]

    tallies: dict[Spot, _Totals] = collections.defaultdict(_Totals)
    board = Switchboard(fn, [plan], functools.partial(_inspect, plan, tallies))
    measured: dict[Spot, float] = {}
    estimated: dict[Spot, float] = {}
    with progress.bar("measuring", None) as advance:
        native = board.inspect(sites, call)

        def measure(*chosen: Spot) -> float:
            output = board.run(sites, call, dict.fromkeys(chosen, 0))
            advance()
            return math.hypot(*distances(output, native, with_spread=True))

        total = measure(*spots)
        if len(spots) > _MAX_CONFIRMATIONS and not harms.is_cheap(sites, len(spots)):
            stage = stepwise if pays(sites, 1) else compiled
            estimates = Sensitivities(fn, [plan], True, stage).estimate(sites, call)
            estimated = {spot: float(harm[0]) for spot, harm in estimates.items()}
        for spot in spots:
            if spot not in estimated:
                measured[spot] = measure(spot) if tallies[spot].gap else 0.0
        for _ in range(_MAX_CONFIRMATIONS):
            known = measured | estimated
            worst = sorted(known, key=known.__getitem__, reverse=True)[:_CONFIRMED]
            if doubtful := [spot for spot in worst if spot in estimated]:
                del estimated[doubtful[0]]
                measured[doubtful[0]] = measure(doubtful[0])

    all_flops, all_bytes = (max(sum(map(f, sites)), 1) for f in (harms.flops_of, _bytes_of))
    rows = []
    for found in sites:
        config, reason = decide(plan, found)
        used = config.precision(listing.platform) if config and not reason else NATIVE
        layers = len(found.iterations)
        rows += [
            SiteError(
                path=found.path,
                name=found.name,
                layer=spot[1],
                precision=used,
                reason=reason,
                source=found.source,
                harm=measured.get(spot, estimated.get(spot, 0.0)),
                estimated=spot in estimated,
                error=tallies[spot].error,
                flops_share=harms.flops_of(found) / layers / all_flops,
                bytes_share=_bytes_of(found) / layers / all_bytes,
                clipped=tallies[spot].pair("clipped"),
                underflow=tallies[spot].pair("underflow"),
                outliers=tallies[spot].pair("outliers"),
            )
            for spot in harms.spots_of(found)
        ]
    rows.sort(key=lambda site: (-site.harm, -site.error, site.reason is not None))
    return ErrorReport(rows, total)
