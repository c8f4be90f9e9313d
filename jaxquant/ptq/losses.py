"""The losses between quantized and native outputs, for calibration and distillation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.formats.rounding import widen
from jaxquant.tracking.leaves import is_array

Loss = str | Callable[[Any, Any], Any]


def is_float(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)


def check_logits(y: jax.Array) -> None:
    if y.ndim == 0 or y.shape[-1] < 2:
        raise ValueError(
            f"loss='kl' takes logits along the last axis, but an output has the shape {y.shape}. "
            "Use loss='mse'."
        )


def _divergence(y: jax.Array, native: jax.Array, keep: jax.Array) -> tuple[Any, Any]:
    check_logits(y)
    possible = native > -jnp.inf  # A class that is ruled out would give 0 · ∞.
    log_p, log_q = (jnp.where(possible, jax.nn.log_softmax(x), 0) for x in (native, y))
    return (jnp.exp(log_p) * (log_p - log_q)).sum(), keep.any(-1).sum()


def _squares(y: jax.Array, native: jax.Array, keep: jax.Array) -> tuple[Any, Any]:
    return jnp.square(jnp.where(jnp.isinf(native), 0, y - native)).sum(), keep.sum()


NAMED = {"kl": _divergence, "mse": _squares}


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
