"""Searches for the cheapest plan that keeps a function's output close to native.

Each site's harm under each candidate puts all mixes in one order, from the cheapest to native.
Bisection along that order then runs real plans, so the answer rests on no estimate.
"""

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxquant._util import progress as bars
from jaxquant._util.types import PyTree
from jaxquant._util.warnings import warn
from jaxquant.analysis import budget, mixes
from jaxquant.analysis.harm import Invocation
from jaxquant.analysis.trials import Metric, Mix, Trials
from jaxquant.plan import Plan, Spec
from jaxquant.precision import NATIVE, ContractionPrecision
from jaxquant.ptq.running import Batch, each_batch, replayable
from jaxquant.ptq.smoothing import balancing
from jaxquant.schemes import family
from jaxquant.transform import plan_for, undecorated

# A run is not worth a saving below this share of the cost.
_NEGLIGIBLE = 0.01
_MAX_ROUNDS = 3


def _fewest_counts(
    trials: Trials, candidates: Sequence[ContractionPrecision]
) -> list[ContractionPrecision]:
    """Thins out Ozaki's counts, by bisection: more moduli or slices are never less exact.

    Of each variant, it keeps the least count that serves all sites, and the lower ones tried.
    """
    kept = [c for c in candidates if not (family(c).emulates and c.parameter)]
    for variant in dict.fromkeys(c.variant for c in candidates if c not in kept):
        counts = [c for c in candidates if c.variant is variant and c.parameter]
        low, high = -1, len(counts)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                passed = trials.passes(trials.uniform(counts[middle]))
            except ValueError:
                if middle == len(counts) - 1:
                    raise
                low = middle  # Too few moduli for so long a sum.
                continue
            low, high = (low, middle) if passed else (middle, high)
        kept += [c for c in counts[: high + 1] if trials.uniform(c) in trials.errors]
    return sorted(kept, key=candidates.index)


def _descend(trials: Trials, candidates: Sequence[ContractionPrecision]) -> None:
    """Tries mixes of the candidates and native."""
    options = [*candidates, NATIVE]
    harm = np.pad(trials.squared_harms(candidates), [(0, 0), (0, 1)])
    cost = np.stack([trials.costs(trials.uniform(option)) for option in options], 1)
    units = mixes.units([(found.path, found.name) for found in trials.sites], harm[:, 0])
    cost, harm = (np.array([x[unit].sum(0) for unit in units]) for x in (cost, harm))
    # Emulation is asked for where native is unwanted, so native is no way to save on it.
    for i, candidate in enumerate(candidates):
        if family(candidate).emulates and trials.passes(trials.uniform(candidate)):
            cost, harm = cost[:, : i + 1], harm[:, : i + 1]
            break
    floor, steps = mixes.upgrades(cost, harm)
    unit_of = {site: number for number, unit in enumerate(units) for site in unit}

    def after(count: int) -> np.ndarray:
        choices = floor.copy()
        for unit, choice in steps[:count]:
            choices[unit] = choice
        return choices

    def total(count: int) -> float:
        return cost[np.arange(len(units)), after(count)].sum()

    def passes(count: int) -> bool:
        choices = after(count)
        return trials.passes(tuple(options[choices[unit_of[i]]] for i in range(len(unit_of))))

    for _ in range(_MAX_ROUNDS):
        low, high = -1, len(steps)
        while high - low > 1 and total(max(low, 0)) < (1 - _NEGLIGIBLE) * total(high):
            # The last steps are dear and seldom needed, so the cost is halved, not the count.
            mean = math.sqrt(total(max(low, 0)) * total(high))
            middle = min(range(low + 1, high), key=lambda count: abs(total(count) - mean))
            low, high = (low, middle) if passes(middle) else (middle, high)
        if not high or not passes(high):
            return
        # The step that passed may have made up for earlier ones: keep it, and try without them.
        unit, choice = steps[high - 1]
        floor[unit] = choice
        steps = [step for step in steps[: high - 1] if step[0] != unit]


def _search(trials: Trials, ranked: Sequence[ContractionPrecision]) -> Mix | None:
    """The cheapest mix found that passes as the decorator runs it, if any does but native."""
    uniform = [trials.uniform(precision) for precision in ranked]
    costs = np.array([trials.costs(mix) for mix in uniform])
    if (costs[0] <= costs).all() and trials.passes(uniform[0]) and trials.confirms(uniform[0]):
        return uniform[0]
    _descend(trials, ranked)
    while True:
        # Rounding is not monotonic, so bisection may have passed over a plan of one rule.
        for mix, cost in zip(uniform, costs, strict=True):
            if (best := trials.cheapest()) is None or cost.sum() < trials.costs(best).sum():
                trials.passes(mix)
        if (best := trials.cheapest()) is None or trials.confirms(best):
            return best


def search_precision(
    fn: Callable[..., Any],
    params: PyTree,
    batches: Iterable[Batch],
    *,
    candidates: Iterable[Spec],
    tolerance: float | None = None,
    max_bytes: float | None = None,
    metric: Metric | None = None,
    progress: bool = True,
    **options: Any,
) -> Plan:
    """Returns the cheapest plan it finds that, when run on `batches`, meets `tolerance`.

    Cost is operations times the operands' bits, or times Ozaki's int8 products. Native is always
    a candidate, and counts as the dearest. If no other plan passes, this warns and returns
    `Plan("native")`. The plan holds smoothing factors for the sites that it smooths.

    With `max_bytes`, it returns the most accurate plan under which `quantize_weights` brings
    `params` within that size, and warns if that plan misses a `tolerance`.

    Args:
        fn: The function, decorated or not, called as `fn(params, *batch)`.
        params: Its first argument.
        batches: Tuples of its other arguments. They and their native outputs are kept in memory.
        candidates: Specs, in any order, such as `["int8", "int8+smooth+rotate"]`, or
            `[f"ozaki2:{n}" for n in range(2, 21)]` to find the fewest moduli.
        tolerance: The largest relative Euclidean error of any output array in any batch; for an
            integer array, the share of its entries that may change.
        max_bytes: The most that the prepared `params` may take, with their scales and float leaves.
        metric: `metric(output, native_output)` gives a batch's error instead, lower being better.
            `tolerance` then bounds its mean over the batches.
        progress: Whether to show a progress bar, where tqdm is installed.
        **options: Those of `Plan`.

    Example:
        >>> import jax.numpy as jnp
        >>> model = lambda p, x: x @ p["tame"] + x @ p["wild"]
        >>> params = {"tame": jnp.array([1.0, 1.0]), "wild": jnp.array([1000.0, 3.0])}
        >>> batches = [(jnp.array([0.0, 1.0]),)]
        >>> search_precision(model, params, batches, candidates=["int8"], tolerance=0.01)
        Plan({':wild': 'native', '*': 'int8'})
    """
    if tolerance is None and max_bytes is None:
        raise TypeError("search_precision needs a tolerance=, a max_bytes=, or both.")
    for name, value in {"tolerance": tolerance, "max_bytes": max_bytes}.items():
        valid = isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
        if not (valid or value is None):
            raise ValueError(f"{name} must be a finite number, 0 or more, but got {value!r}.")
    if metric is not None and not callable(metric):
        raise TypeError(f"metric must be a function (output, native_output), but got {metric!r}.")
    single = isinstance(candidates, str) or not isinstance(candidates, Iterable)
    specs: Any = [candidates] if single else candidates
    parsed = dict.fromkeys(map(ContractionPrecision.parse, specs))
    if not parsed:
        raise ValueError("There are no candidates. Pass specs, such as ['int8', 'int8+smooth'].")
    ranked = sorted((p for p in parsed if str(p) != str(NATIVE)), key=mixes.price)
    base, fn = plan_for(fn, NATIVE).replace(**options), undecorated(fn)
    kept = list(each_batch(replayable(batches)))
    calls = [Invocation((params, *batch), {}) for batch in kept]
    bound = math.inf if tolerance is None or max_bytes is not None else float(tolerance)
    trials = None
    if ranked or max_bytes is not None:
        trials = Trials(fn, calls, base, ranked or [NATIVE], metric, bound)
    if trials is None or (not trials.sites and max_bytes is None):
        warn("No candidate replaces any site, so the plan is native. jq.contractions says why.")
        return base
    if trials.sites and (smoothing := [p for p in ranked if p.smooth]):
        balances = balancing(fn, base.replace(rules=smoothing[0]), progress)(params, kept)
        trials.base = base.with_statics(balances)

    with bars.bar("searching", None, progress) as trials.advance:
        if max_bytes is None:
            best = _search(trials, _fewest_counts(trials, ranked))
        else:
            best = budget.most_accurate(trials, ranked, max_bytes)
    if best is not None:
        if tolerance is not None and trials.errors.get(best, 0) > tolerance:
            warn(
                f"The best plan within {max_bytes} bytes has an error of "
                f"{trials.errors[best]:.3g}, above the tolerance of {tolerance:g}. "
                "gptq and distill may close that gap."
            )
        return trials.plan(best)
    closest = min(filter(trials.replaces_any, trials.errors), key=trials.errors.__getitem__)
    warn(
        f"Nothing but native meets the tolerance of {tolerance:g}, so the plan is native. The "
        f"closest was {trials.plan(closest)}, with an error of {trials.errors[closest]:.3g}. "
        "Raise the tolerance, or add more exact candidates."
    )
    return base
