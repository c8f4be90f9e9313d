"""A few decoder layers of Llama-3-8B's shape, with random weights, for timing generation.

There is no embedding and no head: each token's input is given, as it is to a model that
has just sampled it.
"""

import jax
import jax.numpy as jnp
from jax import lax

WIDTH, HIDDEN, HEADS, KEY_HEADS = 4096, 14336, 32, 8
LAYERS, CONTEXT, TOKENS = 4, 1024, 16

Layer = dict[str, jax.Array]
# The keys and the values of one layer, each as (key heads, time, head width).
Cache = tuple[jax.Array, jax.Array]


def create(shrink: int) -> tuple[list[Layer], tuple[jax.Array, list[Cache]]]:
    """The weights, and the inputs with full caches. `shrink` divides the widths and the time."""
    width, hidden = WIDTH // shrink, HIDDEN // shrink
    narrow = width * KEY_HEADS // HEADS
    outputs = {"q": width, "k": narrow, "v": narrow, "o": width, "gate": hidden, "up": hidden}
    shapes = {name: (width, n) for name, n in outputs.items()} | {"down": (hidden, width)}
    keys = iter(jax.random.split(jax.random.key(0), 10 * LAYERS))

    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape, jnp.bfloat16)

    layers = [{n: normal(*s) * s[0] ** -0.5 for n, s in shapes.items()} for _ in range(LAYERS)]
    past = KEY_HEADS, CONTEXT // shrink + TOKENS, width // HEADS
    return layers, (normal(TOKENS, 1, width), [(normal(*past), normal(*past)) for _ in layers])


def _norm(x: jax.Array) -> jax.Array:
    return (x * lax.rsqrt(jnp.mean(jnp.square(x.astype(jnp.float32))) + 1e-5)).astype(x.dtype)


def _rotated(x: jax.Array, position: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, -1)
    angles = position * 5e5 ** -jnp.linspace(0, 1, a.shape[-1], endpoint=False)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def _layer(w: Layer, x: jax.Array, cache: Cache, position: jax.Array) -> tuple[jax.Array, Cache]:
    y, width = _norm(x), cache[0].shape[2]
    q, k, v = ((y @ w[name]).reshape(KEY_HEADS, -1, width) for name in "qkv")
    keys = lax.dynamic_update_slice_in_dim(cache[0], _rotated(k, position), position, 1)
    values = lax.dynamic_update_slice_in_dim(cache[1], v, position, 1)
    scores = jnp.einsum("hqd,htd->hqt", _rotated(q, position), keys) * width**-0.5
    weights = jax.nn.softmax(scores, where=jnp.arange(keys.shape[1]) <= position)
    x += (weights @ values).reshape(x.shape) @ w["o"]
    y = _norm(x)
    return x + (jax.nn.silu(y @ w["gate"]) * (y @ w["up"])) @ w["down"], (keys, values)


def generate(params: list[Layer], state: tuple[jax.Array, list[Cache]]) -> jax.Array:
    """The outputs for the last `TOKENS` places of one sequence, one after the other."""

    def advance(old: list[Cache], token: tuple[jax.Array, ...]) -> tuple[list[Cache], jax.Array]:
        (x, position), caches = token, []
        for w, cache in zip(params, old, strict=True):
            x, cache = _layer(w, x, cache, position)
            caches.append(cache)
        return caches, x

    inputs, caches = state
    end = caches[0][0].shape[1]
    return lax.scan(advance, caches, (inputs, jnp.arange(end - TOKENS, end)))[1]
