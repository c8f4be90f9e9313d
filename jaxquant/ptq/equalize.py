"""Folds smoothing factors into a function's own parameters, so that any runtime gets SmoothQuant.

`+smooth` divides a site's input by its factors at run time, which no checkpoint can record. Here
the division is folded into the parameters that produce that input, which `ptq.channels` finds.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxquant._util.warnings import warn
from jaxquant.jaxprs.compat import Program
from jaxquant.plan import Plan, Precision
from jaxquant.ptq.channels import Channels
from jaxquant.ptq.losses import is_float
from jaxquant.ptq.masks import Mask
from jaxquant.ptq.running import Batch, Model, compiled, each_batch, replayable
from jaxquant.ptq.smoothing import balancing
from jaxquant.ptq.uses import Weight, find_weights
from jaxquant.schemes import family
from jaxquant.tracking.leaves import is_array, is_prepared
from jaxquant.transform import plan_for, undecorated


def _wishes(weight: Weight) -> np.ndarray:
    """log₂ of the smoothing factor that its sites give each entry of a weight, or NaN if none."""
    *stack, batch, _, k = shape = weight.layout.storage_shape
    logs = np.full((*stack, batch, 1, k), np.nan, np.float32)
    for index, static in weight.statics.items():
        if static.balance is not None:
            logs[index] = np.log2(static.balance) * (1 if weight.side else -1)
    return np.asarray(weight.layout.restore(np.broadcast_to(logs, shape)))


def _exponents(channels: Channels, weights: dict[int, Weight], plan: Plan) -> np.ndarray:
    """log₂ of each channel's factor: the mean of `_wishes` over the weight columns it feeds."""
    sums, counts = np.zeros((2, len(channels.pinned)))
    for leaf, weight in weights.items():
        ends = [fold for fold in channels.folds if fold.power > 0 and fold.entries.leaf == leaf]
        weight.read_statics(plan)
        wishes = _wishes(weight) if ends else np.zeros(0)
        for entries, numbers, _ in ends:
            own = wishes[entries.at]
            own = own.mean(tuple(np.flatnonzero(np.less(numbers.shape, own.shape))), keepdims=True)
            np.add.at(sums, numbers, np.nan_to_num(own))
            np.add.at(counts, numbers, ~np.isnan(own))
    exponents = np.where(channels.pinned, 0, sums / np.maximum(counts, 1))
    return exponents.round() if channels.narrow else exponents


def _folded(x: Any, leaf: int, channels: Channels, exponents: np.ndarray) -> Any:
    folds = [f for f in channels.folds if f.entries.leaf == leaf and exponents[f.channels].any()]
    if not folds:
        return x
    factors = np.ones(x.shape, np.promote_types(x.dtype, np.float32))
    for entries, numbers, power in folds:
        factors[entries.at] *= np.exp2(power * exponents[numbers])
    return (x * factors).astype(x.dtype)


def _check(before: list[Any], after: list[Any], narrow: bool) -> None:
    """Raises if folding changed an output by more than rounding could explain."""
    for x, y in zip(filter(is_float, before), filter(is_float, after), strict=True):
        x, y = (np.asarray(z, np.float64)[np.isfinite(x)] for z in (x, y))
        if not np.linalg.norm(y - x) <= (1e-2 if narrow else 1e-3) * np.linalg.norm(x):
            raise ValueError(
                "The function's outputs changed when its parameters were equalized. It may be "
                "random, or its values may leave their type's range. Pass float32 parameters and "
                "turn dropout off, or keep the factors in the plan, with +smooth and calibrate."
            )


def equalizing(
    fn: Callable[..., Any], plan: Plan, like: Any, batch: Batch, mask: Mask | None, shown: bool
) -> Callable[[Any, Iterable[Batch]], Any]:
    """Returns `equalize` as a function of (params, batches), compiled once for like layers."""
    rules = {
        pattern: dataclasses.replace(p, smooth=True) if p.formats[0] and family(p).rounds else p
        for pattern, p in plan.rules
    }
    plan = plan.replace(rules=rules).with_statics({})
    model = Model(fn, plan, mask, shown)
    weights, find = find_weights(model, (like, *batch)), balancing(model)
    leaves, tree = jax.tree.flatten(like, is_prepared)
    places = [i for i, leaf in enumerate(leaves) if not is_prepared(leaf) and is_float(leaf)]

    def outputs(floats: list[Any], batch: Batch = batch) -> list[Any]:
        own = dict(enumerate(leaves)) | dict(zip(places, floats, strict=True))
        found = fn(jax.tree.unflatten(tree, own.values()), *batch)
        return [x for x in jax.tree.leaves(found) if is_array(x)]

    channels = Channels(Program.of(jax.make_jaxpr(outputs)([leaves[i] for i in places])), places)
    if weights and all(channels.pinned[f.channels].all() for f in channels.folds if f.power > 0):
        warn("Nothing was equalized: no site's input comes straight from a gain or a weight.")
    run = compiled(outputs)

    def equalized(params: Any, batches: Iterable[Batch]) -> Any:
        exponents = _exponents(channels, weights, plan.with_statics(find(params, batches)))
        old = jax.tree.leaves(params, is_prepared)
        new = [_folded(leaf, i, channels, exponents) for i, leaf in enumerate(old)]
        with jax.default_matmul_precision("highest"):
            first = next(each_batch(batches))
            before, after = (run([x[i] for i in places], first) for x in (old, new))
        _check(before, after, channels.narrow)
        return jax.tree.unflatten(tree, new)

    return equalized


def equalize(
    fn: Callable[..., Any],
    precision: Precision,
    params: Any,
    batches: Iterable[Batch],
    *,
    mask: Mask | None = None,
    progress: bool = True,
) -> Any:
    """Returns float `params` that compute the same function, and are easier to quantize.

    Each site's smoothing factors multiply its weight's columns, and divide the parameters that made
    its input: a norm's gain and bias, or the rows of the weight before. Sites that share an input
    share factors. An input that no parameter scales alone, as after a GELU or a residual sum, is
    left as it is. With 16-bit floats the factors are powers of two, which round nothing.

    Args:
        fn: The function, decorated or not, called as `fn(params, *batch)`.
        precision: What the result will be quantized to, with no need for `+smooth`.
        params: A pytree of weights. It is left as it is.
        batches: Tuples of the other arguments.
        mask: As in `calibrate`.
        progress: Whether to show a progress bar, where tqdm is installed.

    Raises:
        ValueError: If the outputs for the first batch do not stay the same.

    Example:
        >>> import jax.numpy as jnp
        >>> layer = lambda p, x: (x * p["gain"]) @ p["w"]
        >>> params = {"gain": jnp.array([1.0, 1.0, 99.0]), "w": jnp.ones((3, 2)).at[2].set(0.01)}
        >>> x = jax.random.normal(jax.random.key(0), (64, 3))
        >>> gain = equalize(layer, "int4", params, [(x,)])["gain"]
        >>> bool(gain[2] < 9 * gain[0])
        True
    """
    plan, batches = plan_for(fn, precision), replayable(batches)
    first = next(each_batch(batches))
    return equalizing(undecorated(fn), plan, params, first, mask, progress)(params, batches)
