"""Losses between quantized and native outputs, and their curvature along each site's columns.

Near the native output, a loss is `Δᵀ F Δ / 2`. A cotangent drawn with covariance `F` and carried
backward has, at each entry of an operand, a mean square that is the loss's curvature there.
"""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats import transforms
from jaxquant.formats.rounding import widen
from jaxquant.interpreter import Multiply, Product, SiteInfo, Value
from jaxquant.ptq import masks
from jaxquant.ptq.running import Batch, Layer, Model, compiled, gathered, probed, send
from jaxquant.tracking.leaves import is_array

Loss = str | Callable[[Any, Any], Any]
# For each site's name and layer, the sum of the squared gradients in each of its K columns.
Curvatures = dict[str, dict[Layer, Any]]


def is_float(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _check_logits(y: jax.Array) -> None:
    if y.ndim == 0 or y.shape[-1] < 2:
        raise ValueError(
            f"loss='kl' takes logits along the last axis, but an output has the shape {y.shape}. "
            "Use loss='mse'."
        )


def _divergence(y: jax.Array, native: jax.Array, keep: jax.Array) -> tuple[Any, Any]:
    _check_logits(y)
    possible = native > -jnp.inf  # A class that is ruled out would give 0 · ∞.
    log_p, log_q = (jnp.where(possible, jax.nn.log_softmax(x), 0) for x in (native, y))
    return (jnp.exp(log_p) * (log_p - log_q)).sum(), keep.any(-1).sum()


def _squares(y: jax.Array, native: jax.Array, keep: jax.Array) -> tuple[Any, Any]:
    return jnp.square(jnp.where(jnp.isinf(native), 0, y - native)).sum(), keep.sum()


NAMED = {"kl": _divergence, "mse": _squares}


def target(model: Model, params: Any, keep: Any, batch: Batch) -> tuple[Any, list[Any] | None]:
    """Returns a batch's native output, and the masks of its float arrays (None with no mask)."""

    def run(*args: Any) -> Any:
        output = model.native(params, *args)
        floats = filter(is_float, jax.tree.leaves(output))
        return output, None if keep is None else list(map(masks.kept, floats))

    return masks.following(run, keep, batch)


def measure(loss: Loss, output: Any, native: Any, keeps: list[Any] | None) -> jax.Array:
    """The loss of one batch. Where `keeps` are false, both outputs count as zeros."""
    (own, tree), theirs = jax.tree.flatten(output), jax.tree.leaves(native)
    floats = [i for i, leaf in enumerate(own) if is_float(leaf)]
    if not floats:
        raise ValueError(
            "The function returns no float array, so nothing can be trained to match it. Distill "
            "one that returns its logits or features."
        )
    for i, keep in zip(floats, keeps or (), strict=False):
        own[i], theirs[i] = jnp.where(keep, own[i], 0), jnp.where(keep, theirs[i], 0)
    if callable(loss):
        value = jnp.asarray(loss(jax.tree.unflatten(tree, own), jax.tree.unflatten(tree, theirs)))
        if value.size != 1 or not is_float(value):
            raise TypeError(
                "loss(output, native_output) must return one float, but it returned "
                f"{value.dtype}{list(value.shape)}."
            )
        return widen(value.reshape(()))
    keeps = keeps or [jnp.ones_like(own[i], bool) for i in floats]
    pairs = zip(floats, keeps, strict=True)
    sums = [NAMED[loss](widen(own[i]), widen(theirs[i]), keep) for i, keep in pairs]
    total, count = map(sum, zip(*sums, strict=True))
    return total / jnp.maximum(count, 1).astype(jnp.float32)


def _cotangent(loss: str, key: jax.Array, y: jax.Array, keep: Any) -> jax.Array:
    noise = jax.random.normal(key, y.shape, widen(y).dtype)
    if loss == "kl":  # Its covariance is diag(p) − p pᵀ.
        _check_logits(y)
        p = jax.nn.softmax(widen(y))
        noise = jnp.sqrt(p) * noise
        noise -= p * noise.sum(-1, keepdims=True)
    return jnp.where(keep, noise, 0).astype(y.dtype)


def curvatures(model: Model, params: Any, batches: Iterable[Batch], loss: str) -> Curvatures:
    """Estimates the loss's curvature at one-weight sites outside custom rules and `shard_map`."""
    sums: Curvatures = collections.defaultdict(lambda: collections.defaultdict(float))

    def receive(name: str, layer: Layer, norms: np.ndarray) -> None:
        sums[name][layer] += np.square(np.nan_to_num(norms, posinf=0), dtype=np.float64)

    def multiply(probe: jax.Array, info: SiteInfo, product: Product) -> jax.Array:
        side, contraction = info.weights.index(False), product.contraction

        def report(layer: Any, g: jax.Array) -> None:
            g = widen(contraction.matrix(gathered(g), side))
            unit = transforms.column_peaks(g, (0, 1))
            scaled = g / jnp.where(unit > 0, unit, 1)
            norms = unit.ravel() * jnp.sqrt(jnp.square(scaled).sum((0, 1)))
            send(functools.partial(receive, info.name), layer, norms)

        operands = [product.lhs, product.rhs]
        operands[side] = Value(probed(report, product.arrays[side], info.layer, probe))
        return Product(operands[0], operands[1], product.params).native()

    def outputs(params: Any, batch: Batch, probe: jax.Array) -> list[jax.Array]:
        def handler(info: SiteInfo) -> Multiply | None:
            closed = info.obstacle or info.in_custom_rule or info.manual
            plain = not closed and sum(info.weights) == 1
            return functools.partial(multiply, probe, info) if plain else None

        if floats := list(filter(is_float, jax.tree.leaves(model.run(handler, (params, *batch))))):
            return floats
        raise ValueError("The function returns no float array for loss= to judge. Leave that out.")

    @compiled
    def step(params: Any, keep: Any, batch: Batch, key: jax.Array) -> None:
        ys, backward = jax.vjp(functools.partial(outputs, params, batch), jnp.zeros(()))
        keeps: Any = [True] * len(ys) if keep is None else target(model, params, keep, batch)[1]
        keys = jax.random.split(key, len(ys))
        backward(list(map(functools.partial(_cotangent, loss), keys, ys, keeps)))

    for number, call in enumerate(model.calls(batches, "weighing")):
        try:
            step(params, *call, jax.random.key(number))
        except (ValueError, NotImplementedError) as error:
            error.add_note("With loss=, calibrate differentiates the function in reverse mode.")
            raise
        jax.effects_barrier()
    return dict(sums)
