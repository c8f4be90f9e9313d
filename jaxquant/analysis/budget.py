"""Searches for the most accurate plan whose prepared parameters fit in a number of bytes.

Under each candidate, a weight has a size and a *harm*: the output's error when it alone is rounded.
So this is a knapsack problem. Harms only roughly add up, so the best few answers are then run.
"""

import collections
import math
import warnings
from collections.abc import Sequence

import jax
import numpy as np

from jaxquant.analysis.trials import Mix, Trials
from jaxquant.formats import quantize
from jaxquant.precision import NATIVE, ContractionPrecision
from jaxquant.ptq.uses import Weight, find_weights
from jaxquant.tracking.leaves import is_array, is_prepared, key_path

_RUNS = 4
# The most partial answers that are kept, evenly spread over their sizes.
_FRONT = 4096


def _prepared_bytes(weight: Weight, leaf: jax.Array) -> int:
    part = jax.ShapeDtypeStruct(weight.layout.storage_shape[-3:], jax.typeof(leaf).dtype)
    one = jax.eval_shape(lambda x: weight.scheme.prepare(x, weight.side), part)
    return one.nbytes * math.prod(weight.layout.storage_shape[:-3])


def _sizes(trials: Trials, mix: Mix) -> collections.Counter[int]:
    """The bytes that `quantize_weights` would leave of each array, by its id."""
    args, plan = trials.calls[0].args, trials.plan(mix)
    leaves = jax.tree.leaves(args[0], is_prepared)
    with warnings.catch_warnings(action="ignore"):
        weights = find_weights(trials.fn, plan, *args)
    sizes, floats = collections.Counter[int](), {}
    for i, leaf in enumerate(leaves):
        if i in weights:
            sizes[id(leaf)] += _prepared_bytes(weights[i], leaf)
        elif i in weights.tables:
            sizes[id(leaf)] += jax.eval_shape(lambda x: quantize(x, plan.lookups), leaf).nbytes  # type: ignore[arg-type]
        elif i not in weights.ties and (is_array(leaf) or is_prepared(leaf)):
            floats[id(leaf)] = leaf.nbytes
    return sizes + collections.Counter(floats)


def least_harmful(sizes: np.ndarray, harms: np.ndarray, room: float) -> np.ndarray:
    """Ways to take one choice for each unit within `room`, the least harmful first.

    >>> least_harmful(np.array([[1, 3], [1, 2]]), np.array([[5.0, 0], [4, 0]]), 4)[0].tolist()
    [1, 0]
    """
    used, harm, choices = np.zeros(1), np.zeros(1), np.zeros((1, 0), int)
    for unit, (own_sizes, own_harms) in enumerate(zip(sizes, harms, strict=True)):
        used, harm = (used[:, None] + own_sizes).ravel(), (harm[:, None] + own_harms).ravel()
        order = np.lexsort((harm, used))
        order = order[used[order] + sizes[unit + 1 :].min(1).sum() <= room]
        order = order[harm[order] < np.minimum.accumulate([np.inf, *harm[order]])[:-1]]
        order = order[np.linspace(0, len(order) - 1, min(len(order), _FRONT)).astype(int)]
        before, choice = np.divmod(order, len(own_sizes))
        used, harm, choices = used[order], harm[order], np.column_stack([choices[before], choice])
    return choices[::-1]


def most_accurate(
    trials: Trials, candidates: Sequence[ContractionPrecision], max_bytes: float
) -> Mix:
    """The best mix that fits, or `ValueError`. Sites with no weight stay native."""
    paths = jax.tree.flatten_with_path(trials.calls[0].args[0], is_prepared)[0]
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
    mixes = [mix for mix, own in zip(uniform, each, strict=True) if own.total() <= max_bytes]
    if least <= max_bytes:
        by_site = np.pad(trials.squared_harms(candidates), [(0, 0), (1, 0)])
        harms = np.array([by_site[[owner == unit for owner in owners]].sum(0) for unit in units])
        found = map(mix_of, least_harmful(sizes, harms, max_bytes - rest)[:_RUNS].tolist())
        mixes += [mix for mix in found if _sizes(trials, mix).total() <= max_bytes]
    if not mixes:
        raise ValueError(
            f"No plan fits in max_bytes={max_bytes}: with these candidates the parameters take at "
            f"least {least} bytes, of which {rest} are in leaves that no site contracts. Add a "
            "smaller candidate, or give tables a format with lookups=."
        )
    for mix in mixes:
        trials.passes(mix)
    return min(mixes, key=trials.errors.__getitem__)
