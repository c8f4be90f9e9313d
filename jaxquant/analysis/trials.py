"""Runs the plans that a search tries, and keeps their errors and costs."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxquant._util.types import PyTree
from jaxquant.analysis import harm, mixes
from jaxquant.analysis.harm import Harms, distances, numeric_leaves
from jaxquant.analysis.stepwise import quicker
from jaxquant.interpreter import SiteInfo
from jaxquant.plan import Plan
from jaxquant.precision import ContractionPrecision
from jaxquant.ptq.running import Model, compiled, signature

Metric = Callable[[PyTree, PyTree], ArrayLike]
# The precision of each site, in program order.
Mix = tuple[ContractionPrecision, ...]

# A cap on harms, so that an infinite one can be added and subtracted.
_RUIN = 1e100


class Trials:
    """Runs plans on the batches, for the `sites` that some candidate replaces in any of them.

    `errors` has the error of each mix that was run. A failed one may not have seen all batches.
    """

    def __init__(
        self,
        model: Model,
        calls: list[tuple[PyTree, ...]],
        candidates: Sequence[ContractionPrecision],
        metric: Metric | None,
        tolerance: float,
    ) -> None:
        self.model, self.calls, self.metric, self.tolerance = model, calls, metric, tolerance
        self.errors: dict[Mix, float] = {}
        self._confirmed: set[Mix] = set()
        self.advance: Callable[[], object] = lambda: None

        shapes = list(map(signature, calls))
        distinct = dict(zip(shapes, calls, strict=True))
        surveys = {shape: model.survey(call) for shape, call in distinct.items()}
        self.surveys = [[s for s in surveys[shape] if s.flops is not None] for shape in shapes]
        plans = [model.plan.replace(rules=candidate) for candidate in candidates]
        sites: dict[str, SiteInfo] = {}
        flops = collections.Counter[str]()
        for found in (found for survey in self.surveys for found in survey):
            if harm.replaces(found, *plans):
                sites.setdefault(found.name, found)
                flops[found.name] += max(harm.flops_of(found), 1)
        self.sites, self.flops = list(sites.values()), np.array(list(flops.values()), float)
        self.stage = quicker(self.sites, len(calls))
        self.native_price = max([4.0, *(2 * mixes.price(c) for c in candidates)])

        native = compiled(model.native)
        self.natives = [jax.device_get(native(*call)) for call in calls]
        for number, output in enumerate(self.natives):
            if any(np.isnan(x).any() for x in numeric_leaves(output)):
                raise ValueError(
                    f"The native output for batch {number} holds NaN, so nothing can be compared "
                    "with it. Fix the data or the model, or leave that batch out."
                )

    def uniform(self, precision: ContractionPrecision) -> Mix:
        return (precision,) * len(self.sites)

    def plan(self, mix: Mix) -> Plan:
        base = self.model.plan
        if not mix:
            return base
        wanted = {(found.path, found.name): p for found, p in zip(self.sites, mix, strict=True)}
        smoothed = {name for (_, name), precision in wanted.items() if precision.smooth}
        statics = {name: entry for name, entry in base.statics.items() if name in smoothed}
        return base.replace(rules=mixes.rules_for(wanted)).with_statics(statics)

    def costs(self, mix: Mix) -> np.ndarray:
        """Each site's cost under `mix`. A site that stays native has the native price."""
        plan = self.plan(mix)
        prices = [
            mixes.price(precision) if harm.replaces(found, plan) else self.native_price
            for found, precision in zip(self.sites, mix, strict=True)
        ]
        return self.flops * prices

    def replaces_any(self, mix: Mix) -> bool:
        return bool((self.costs(mix) < self.flops * self.native_price).any())

    def score(self, output: PyTree, native: PyTree) -> float:
        if self.metric is None:
            return max(distances(output, native))
        value = np.asarray(self.metric(output, native))
        if value.size != 1 or not jnp.isdtype(value.dtype, ("bool", "integral", "real floating")):
            raise TypeError(
                "metric(output, native_output) must return one real number, but it returned "
                f"{value.dtype}{list(value.shape)}."
            )
        return math.inf if np.isnan(value) else float(value.item())

    def _run(self, mix: Mix, stage: Callable[..., Any]) -> None:
        model, scores = self.model._replace(plan=self.plan(mix)), []
        run = stage(model.replaced)
        for call, native in zip(self.calls, self.natives, strict=True):
            scores.append(self.score(run(*call), native))
            if self.metric is None and scores[-1] > self.tolerance:
                break
        self.errors[mix] = max(scores) if self.metric is None else float(np.mean(scores))
        self._confirmed.update([mix] * (stage is compiled))
        self.advance()

    def passes(self, mix: Mix) -> bool:
        if mix not in self.errors:
            self._run(mix, self.stage)
        return self.errors[mix] <= self.tolerance

    def confirms(self, mix: Mix) -> bool:
        """Whether a mix passes when it is compiled whole, as the decorator compiles it."""
        if mix not in self._confirmed:
            self._run(mix, compiled)
        return self.passes(mix)

    def cheapest(self) -> Mix | None:
        """The cheapest of the mixes that passed and are not all native."""
        passed = (mix for mix, error in self.errors.items() if error <= self.tolerance)
        useful = filter(self.replaces_any, passed)
        return min(useful, key=lambda mix: self.costs(mix).sum(), default=None)

    def squared_harms(self, candidates: Sequence[ContractionPrecision]) -> np.ndarray:
        """Each site's squared harm under each candidate, summed over layers and batches."""
        plans = [self.model.plan.replace(rules=candidate) for candidate in candidates]
        # A metric has no slope at the native output, so estimates use `error_report`'s measure.
        spread = self.metric is not None
        harms = Harms(self.model._replace(plan=plans[0]), plans, spread, self.stage)
        totals = {found.name: np.zeros(len(plans)) for found in self.sites}
        runs = len(totals) * len(plans) * len(self.calls)
        cheap = all(harm.is_cheap(sites, runs) for sites in self.surveys)
        for seed, (sites, args) in enumerate(zip(self.surveys, self.calls, strict=True)):
            call, native = (args, dict[str, PyTree]()), None
            estimates = {} if cheap else harms.estimate(sites, call, seed)
            for found in sites:
                spots = harm.spots_of(found) if found.name in totals else []
                if known := [estimates[spot] for spot in spots if spot in estimates]:
                    totals[found.name] += np.square(known).sum(0)
                elif spots:
                    native = harms.run(sites, call, {}) if native is None else native
                    for i in range(len(plans)):
                        output = harms.run(sites, call, dict.fromkeys(spots, i))
                        # To be comparable with estimates, a measurement must use their measure.
                        if self.metric is None or estimates:
                            error = math.hypot(*distances(output, native, spread))
                        else:
                            error = self.score(output, native) - self.score(native, native)
                        totals[found.name][i] += min(abs(error), _RUIN) ** 2
            self.advance()
        return np.array(list(totals.values()))
