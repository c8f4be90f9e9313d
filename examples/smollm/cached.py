"""SmolLM2 with a key-value cache, in plain JAX. Nothing here knows of jaxquant.

It computes what `model.logits` does, arranged for speed. In a model this small, what surrounds the
products takes as long as they do, so:

- Layers are unrolled, and each has its own cache arrays. XLA then updates them in place, where a
  `scan` copies each layer's cache out of its stack.
- Projections that share an input are joined, which makes four products a layer instead of seven.
- `generate` writes many tokens in one call, so that hundreds of arrays are not passed for each.

Its sites have paths such as `mlp:layers/3/down_proj`, `attn/scores` and `head:embed_tokens`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from examples.smollm.model import HEAD_WIDTH, Params, norm

# For each layer, the keys as (heads, HEAD_WIDTH, capacity) and the values as (heads, capacity,
# HEAD_WIDTH): XLA's product is fastest when it contracts the rows of its right operand.
Cache = list[tuple[jax.Array, jax.Array]]

JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# A prompt attends in runs of this many tokens. Each skips the keys after it, and its scores stay
# in the processor's cache.
_RUN = 64


def arrange(params: Params) -> Params:
    """The weights of `model.load`, as this module takes them."""
    stacks = {name: np.asarray(stack) for name, stack in params["layers"].items()}
    for name, parts in JOINED.items():
        stacks[name] = np.concatenate([stacks.pop(part) for part in parts], 1)
    depth = range(len(stacks["o_proj"]))
    return params | {"layers": [{n: jnp.asarray(x[i]) for n, x in stacks.items()} for i in depth]}


def empty_cache(params: Params, capacity: int, dtype: Any = jnp.float32) -> Cache:
    """Room for `capacity` tokens. Attention multiplies in `dtype`, and adds in float32."""
    parts = _parts(params["layers"][0]["qkv_proj"])
    rows, width = sum(part.shape[0] for part in parts), parts[0].shape[1]
    heads = (rows - width) // (2 * HEAD_WIDTH)
    keys, values = (heads, HEAD_WIDTH, capacity), (heads, capacity, HEAD_WIDTH)
    return [(jnp.zeros(keys, dtype), jnp.zeros(values, dtype)) for _ in params["layers"]]


def _parts(weight: Any) -> tuple[jax.Array, ...]:
    """Projections that a file holds in different types cannot be joined, and come as a tuple."""
    return weight if isinstance(weight, tuple) else (weight,)


def _dense(weight: Any, x: jax.Array) -> jax.Array:
    return jnp.concatenate([x @ part.T for part in _parts(weight)], -1)


def _rotations(params: Params, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Both columns of each position's 2 × 2 rotations."""
    angles = positions[:, None, None] * params["frequencies"]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([cos, sin], 1), jnp.concatenate([-sin, cos], 1)


def _turn(x: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    """Rotates the pairs that lie half a head apart, with no shuffle that XLA cannot vectorize."""
    halves = x.reshape(*x.shape[:-1], 2, -1)
    return (halves[..., :1, :] * first + halves[..., 1:, :] * second).reshape(x.shape)


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array) -> jax.Array:
    """The query heads that share a head of keys are rows of one product, which reads it once."""
    product = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)
    rows = (q * HEAD_WIDTH**-0.5).reshape(len(k), -1, HEAD_WIDTH)
    with jax.named_scope("scores"):
        scores = product(rows.astype(k.dtype), k)
    visible = jnp.arange(k.shape[2]) <= jnp.tile(positions, len(q) // len(k))[:, None]
    scores += jnp.where(visible, 0, -jnp.inf)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    with jax.named_scope("values"):
        mixed = product(weights.astype(v.dtype), v)
    return (mixed / weights.sum(-1, keepdims=True)).reshape(q.shape)


def _forward(
    params: Params, tokens: jax.Array, cache: Cache, start: Any, attend: Callable[..., jax.Array]
) -> tuple[jax.Array, Cache]:
    """The logits after the last token, and the cache with all of them."""
    positions = start + jnp.arange(len(tokens))
    rotations = _rotations(params, positions)
    x, updated = params["embed_tokens"][tokens], []
    for p, past in zip(params["layers"], cache, strict=True):
        with jax.named_scope("attn"):
            y = _dense(p["qkv_proj"], norm(p["input_layernorm"], x))
            heads = x.shape[1] // HEAD_WIDTH
            y = y.reshape(len(x), -1, HEAD_WIDTH).swapaxes(0, 1)
            q, k, v = jnp.split(y, [heads, heads + past[0].shape[0]])
            q, k = _turn(q, *rotations), _turn(k, *rotations)
            k = lax.dynamic_update_slice_in_dim(
                past[0], k.swapaxes(1, 2).astype(past[0].dtype), start, 2
            )
            v = lax.dynamic_update_slice_in_dim(past[1], v.astype(past[0].dtype), start, 1)
            updated.append((k, v))
            if len(updated) == len(cache):  # No layer follows that needs the earlier tokens.
                x, y = x[-1:], _attend(q[:, -1:], k, v, positions[-1:])
            else:
                y = attend(q, k, v, positions)
            x += _dense(p["o_proj"], y.swapaxes(0, 1).reshape(x.shape))
        with jax.named_scope("mlp"):
            y = _dense(p["gate_up_proj"], norm(p["post_attention_layernorm"], x))
            gate, up = jnp.split(y, 2, -1)
            x += _dense(p["down_proj"], jax.nn.silu(gate) * up)
    with jax.named_scope("head"):
        return _dense(params["embed_tokens"], norm(params["norm"], x))[0], updated


@jax.jit(donate_argnames="cache")
def read(params: Params, prompt: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
    """Fills the cache from position 0. Returns the logits after the prompt, and the cache."""

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array) -> jax.Array:
        runs = [slice(i, min(i + _RUN, len(prompt))) for i in range(0, len(prompt), _RUN)]
        parts = [_attend(q[:, r], k[..., : r.stop], v[:, : r.stop], positions[r]) for r in runs]
        return jnp.concatenate(parts, 1)

    return _forward(params, prompt, cache, 0, attend)


@jax.jit(donate_argnames="cache")
def step(params: Params, tokens: jax.Array, cache: Cache, start: Any) -> tuple[jax.Array, Cache]:
    """As `read`, for tokens that follow `start` earlier ones. They must fit in the cache."""
    return _forward(params, tokens, cache, start, _attend)


def likeliest(logits: jax.Array) -> jax.Array:
    """`argmax`, as two reductions that XLA vectorizes."""
    return jnp.where(logits == logits.max(), jnp.arange(len(logits)), len(logits)).min()


@jax.jit(static_argnames="count", donate_argnames="cache")
def generate(
    params: Params, token: jax.Array, cache: Cache, start: Any, count: int
) -> tuple[jax.Array, Cache]:
    """The `count` likeliest tokens after `token`, which stands at position `start`."""

    def advance(state: tuple[jax.Array, Cache], position: jax.Array) -> tuple[Any, jax.Array]:
        logits, cache = _forward(params, state[0][None], state[1], position, _attend)
        chosen = likeliest(logits).astype(token.dtype)
        return (chosen, cache), chosen

    (_, cache), tokens = lax.scan(advance, (token, cache), start + jnp.arange(count))
    return tokens, cache
