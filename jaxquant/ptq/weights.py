"""Prepares a function's weights ahead of time."""

from collections.abc import Callable
from typing import Any

import jax

from jaxquant._util.warnings import explained
from jaxquant.formats.prepared import Prepared
from jaxquant.plan import Precision
from jaxquant.ptq import pieces
from jaxquant.ptq.fusing import share_outer_scales
from jaxquant.ptq.running import Model
from jaxquant.ptq.uses import Weights, find_weights
from jaxquant.tracking.leaves import is_prepared


def quantize_weights(
    fn: Callable[..., Any], precision: Precision, params: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Returns `params` with each weight that a replaced site contracts prepared ahead of time.

    The decorated function takes the result in place of `params`, and gives the same products as
    it does on the fly. Other uses of a prepared weight, such as an embedding lookup, see its
    rounded values. Leaves are converted a piece at a time, and `params` is left as it is. Codes and
    scales are sharded as their floats are.

    In `nvfp4`, weights that meet the same input share the largest one's global scale, as servers
    need. The smaller ones then round as accurately as on the fly, but not to the same bits.

    Args:
        fn: The function, decorated or not, called as `fn(params, *args, **kwargs)`.
        precision: What the function will be decorated with.
        params: A pytree of weights.
        *args: Example arguments. Only their shapes and types matter.
        **kwargs: The same.

    Example:
        >>> import jax.numpy as jnp
        >>> params = {"w": jnp.ones((64, 8)), "b": jnp.zeros(8)}
        >>> layer = lambda p, x: x @ p["w"] + p["b"]
        >>> quantize_weights(layer, "int4", params, jnp.ones(64))["w"]
        QArray(float32[64,8], int4, 288 bytes)
    """
    model = Model.of(fn, precision, on=params)
    leaves = jax.tree.leaves(params, is_prepared)
    weights = find_weights(model, (params, *args), kwargs)
    for position, weight in weights.items():
        if isinstance(leaves[position], jax.ShapeDtypeStruct):
            raise TypeError(
                f"Cannot prepare {weight.key!r}: it is only a shape. Pass real weights, or call "
                "quantize_weights under jax.eval_shape to get the result's shapes."
            )
    share_outer_scales(weights, model, (params, *args), kwargs)
    return prepared(model, params, weights, {})


def prepared(model: Model, params: Any, weights: Weights, ready: dict[int, Prepared]) -> Any:
    """`params` with its weights prepared: taken from `ready`, or else rounded to nearest."""
    leaves, tree = jax.tree.flatten(params, is_prepared)
    for i, weight in weights.items():
        with explained(f"Cannot prepare {weight.key!r} in {weight.precision}: "):
            leaves[i] = ready[i] if i in ready else pieces.prepare(weight, leaves[i])
    return jax.tree.unflatten(tree, pieces.completed(leaves, weights, model.plan.lookups))
