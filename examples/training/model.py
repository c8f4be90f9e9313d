"""A small transformer over bytes, with its layers stacked for `scan`.

Its dense sites have paths such as `:layers/up`; the others are `attention` and `:head`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Params = dict[str, Any]

_BYTES = 256
_HEAD_WIDTH = 32


def init(key: jax.Array, width: int, depth: int, length: int) -> Params:
    keys = iter(jax.random.split(key, 7))

    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape) * shape[-2] ** -0.5

    sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    return {
        "layers": {name: normal(depth, k * width, n * width) for name, (k, n) in sizes.items()},
        "bytes": normal(_BYTES, width) * _BYTES**0.5,
        "positions": normal(length, width) * length**0.5,
        "head": normal(width, _BYTES),
    }


def _layer(x: jax.Array, p: Params) -> tuple[jax.Array, None]:
    qkv = jax.nn.standardize(x) @ p["qkv"]
    q, k, v = qkv.reshape(*x.shape[:2], 3, -1, _HEAD_WIDTH).transpose(2, 0, 3, 1, 4)
    with jax.named_scope("attention"):
        scores = q @ k.swapaxes(2, 3) * _HEAD_WIDTH**-0.5
        mixed = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -jnp.inf)) @ v
    x = x + mixed.swapaxes(1, 2).reshape(x.shape) @ p["out"]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ p["up"]) @ p["down"], None


def loss(params: Params, batch: jax.Array) -> jax.Array:
    """Nats per byte, for windows of shape (batch, length + 1)."""
    x = params["bytes"][batch[:, :-1]] + params["positions"]
    x, _ = lax.scan(_layer, x, params["layers"])
    log_p = jax.nn.log_softmax(jax.nn.standardize(x) @ params["head"])
    return -jnp.take_along_axis(log_p, batch[:, 1:, None], -1).mean()
