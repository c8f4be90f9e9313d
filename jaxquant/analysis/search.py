"""Searches for the cheapest plan that keeps a function's output close to native.

Each site has a cost and a harm under each candidate. A *mix* gives each site a candidate. The
search bisects the Pareto front of mixes by running real plans, so the answer rests on no estimate.

With `max_bytes`, each weight's cost is its size, and the answer is the least harmful mix that fits.
Harms only roughly add up, so the best few are run.
"""

import bisect
import collections
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant._util import progress as bars
from jaxquant._util.types import PyTree
from jaxquant._util.warnings import warn
from jaxquant.analysis import mixes
from jaxquant.analysis.trials import Metric, Mix, Trials
from jaxquant.plan import Plan, Spec
from jaxquant.precision import NATIVE, ContractionPrecision
from jaxquant.ptq.running import Batch, Model, each_batch, replayable
from jaxquant.ptq.smoothing import balancing
from jaxquant.ptq.weights import quantize_weights
from jaxquant.schemes import family
from jaxquant.tracking.leaves import is_array, is_prepared, key_path

# A tie-breaker: a squared harm for each unit of cost saved, too small to outweigh a real harm.
_TRACE = 1e-200
# A run is not worth a saving below this share of the cost.
_NEGLIGIBLE = 0.01
_KNAPSACK_RUNS = 4


def _fewest_counts(
    trials: Trials, candidates: Sequence[ContractionPrecision]
) -> list[ContractionPrecision]:
    """Thins out Ozaki's counts, by bisection: more moduli or slices are never less exact.

    For each variant, it keeps the least count that passes at all sites, and the lower ones tried.
    """

    def serves(count: ContractionPrecision) -> bool:
        try:
            return trials.passes(trials.uniform(count))
        except ValueError:  # Too few moduli for so long a sum.
            if count == counts[-1]:
                raise
            return False

    kept = [c for c in candidates if not (family(c).emulates and c.parameter)]
    for variant in dict.fromkeys(c.variant for c in candidates if c not in kept):
        counts = [c for c in candidates if c.variant is variant and c.parameter]
        least = bisect.bisect_left(counts, True, key=serves)
        kept += [c for c in counts[: least + 1] if trials.uniform(c) in trials.errors]
    return sorted(kept, key=candidates.index)


def _descend(trials: Trials, candidates: Sequence[ContractionPrecision]) -> None:
    """Bisects the Pareto front of mixes for the cheapest that passes, recording it in `trials`."""
    options = [*candidates, NATIVE]
    harms = np.pad(trials.squared_harms(candidates), [(0, 0), (0, 1)])
    costs = np.stack([trials.costs(trials.uniform(option)) for option in options], 1)
    units = mixes.units([(found.path, found.name) for found in trials.sites], harms[:, 0])
    unit_of = {site: number for number, unit in enumerate(units) for site in unit}
    costs, harms = (np.array([x[unit].sum(0) for unit in units]) for x in (costs, harms))
    # Whoever asks for emulation does not want native, so drop all options after one that passes.
    for i, candidate in enumerate(candidates):
        if family(candidate).emulates and trials.passes(trials.uniform(candidate)):
            costs, harms = costs[:, : i + 1], harms[:, : i + 1]
            break
    # Sites that do no harm alone may do some together, so no saving counts as quite harmless.
    harms = harms + _TRACE * (costs[:, -1:] - costs)

    def passes(way: np.ndarray) -> bool:
        return trials.passes(tuple(options[way[unit_of[site]]] for site in range(len(unit_of))))

    every, best = np.arange(len(units)), np.full(len(units), costs.shape[1] - 1)
    for again in (False, True):
        room = (1 - _NEGLIGIBLE) * costs[every, best].sum()
        ways = np.vstack([mixes.least_harmful(costs, harms, room)[::-1], best])
        totals, low, high = costs[every, ways].sum(1), -1, len(ways) - 1
        if again and not (high and passes(ways[-2])):
            return
        while high - low > 1 and totals[max(low, 0)] < (1 - _NEGLIGIBLE) * totals[high]:
            # The last mixes are costly and seldom needed, so bisect on log cost, not on the index.
            mean = math.sqrt(totals[max(low, 0)] * totals[high])
            middle = low + 1 + int(np.argmin(np.abs(totals[low + 1 : high] - mean)))
            low, high = (low, middle) if passes(ways[middle]) else (middle, high)
        if low < 0:
            return
        # The upgrades that made it pass may beat their estimates. Fix them, and retry the rest.
        best = ways[high]
        for unit in np.flatnonzero(best > ways[low]):
            harms[unit, : best[unit]] = np.inf


def _search(trials: Trials, ranked: Sequence[ContractionPrecision]) -> Mix | None:
    """The cheapest mix found that passes as the decorator runs it; None if only native does."""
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


def _sizes(trials: Trials, mix: Mix) -> collections.Counter[int]:
    """The bytes that `quantize_weights` would leave of each array, by its id."""
    (params, *batch), sizes = trials.calls[0], collections.Counter[int]()
    leaves, tree = jax.tree.flatten(params, is_prepared)

    def count(arrays: dict[int, PyTree]) -> None:
        traced = jax.tree.unflatten(tree, [arrays.get(id(leaf), leaf) for leaf in leaves])
        small = quantize_weights(trials.model.fn, trials.plan(mix), traced, *batch)
        pairs = zip(leaves, jax.tree.leaves(small, is_prepared), strict=True)
        distinct = {id(x): (leaf, x) for leaf, x in pairs if id(leaf) in arrays}
        for leaf, x in distinct.values():
            sizes[id(leaf)] += x.nbytes if is_prepared(x) else leaf.nbytes

    with warnings.catch_warnings(action="ignore"):
        jax.eval_shape(count, {id(x): x for x in leaves if is_array(x) or is_prepared(x)})
    return sizes


def _most_accurate(
    trials: Trials, candidates: Sequence[ContractionPrecision], max_bytes: float
) -> Mix:
    """The best mix that fits, or `ValueError`. Sites with no weight stay native."""
    paths = jax.tree.flatten_with_path(trials.calls[0][0], is_prepared)[0]
    arrays = {key_path(path): id(leaf) for path, leaf in paths}
    owners = [arrays.get(f.keys[f.weights[1]]) if any(f.named) else None for f in trials.sites]
    units, options = list(dict.fromkeys(filter(None, owners))), [NATIVE, *candidates]

    def mix_of(choices: Sequence[int]) -> Mix:
        chosen = dict(zip(units, choices, strict=True))
        return tuple(options[chosen.get(owner, 0)] for owner in owners)  # type: ignore[arg-type]

    uniform = [mix_of([i] * len(units)) for i in range(len(options))]
    each = [_sizes(trials, mix) for mix in uniform]
    if each[0].total() <= max_bytes:
        return uniform[0]
    sizes = np.array([[own[unit] for own in each] for unit in units]).reshape(-1, len(options))
    rest = each[0].total() - sizes[:, 0].sum()
    least = rest + sizes.min(1).sum()
    fitting = [mix for mix, own in zip(uniform, each, strict=True) if own.total() <= max_bytes]
    if least <= max_bytes:
        by_site = np.pad(trials.squared_harms(candidates), [(0, 0), (1, 0)])
        harms = np.array([by_site[[owner == unit for owner in owners]].sum(0) for unit in units])
        best = mixes.least_harmful(sizes, harms, max_bytes - rest)[:_KNAPSACK_RUNS].tolist()
        fitting += [mix for mix in map(mix_of, best) if _sizes(trials, mix).total() <= max_bytes]
    if not fitting:
        raise ValueError(
            f"No plan fits in max_bytes={max_bytes}: with these candidates the parameters take at "
            f"least {least:.0f} bytes, of which {rest:.0f} are in leaves that no site contracts. "
            "Add a smaller candidate, or give tables a format with lookups=."
        )
    for mix in fitting:
        trials.passes(mix)
    return min(fitting, key=trials.errors.__getitem__)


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
    base = Plan(NATIVE).replace(**options)
    model = Model.of(fn, base, None, progress)
    kept = list(each_batch(replayable(batches)))
    calls = [(params, *batch) for batch in kept]
    bound = math.inf if tolerance is None or max_bytes is not None else float(tolerance)
    trials = Trials(model, calls, ranked, metric, bound)
    if not trials.sites and max_bytes is None:
        warn("No candidate replaces any site, so the plan is native. jq.contractions says why.")
        return base
    if trials.sites and (smoothing := [p for p in ranked if p.smooth]):
        balances = balancing(model._replace(plan=base.replace(rules=smoothing[0])))(params, kept)
        trials.model = model.with_statics(balances)

    with bars.bar("searching", None, progress) as trials.advance:
        if max_bytes is None:
            best = _search(trials, _fewest_counts(trials, ranked))
        else:
            best = _most_accurate(trials, ranked, max_bytes)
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
