"""Llama 2 and 3, Mistral, Qwen 2 and 3 and SmolLM2, as one plain JAX function.

It knows nothing of quantization. Weights are a flat dict under their Hugging Face names, with
matrices as (out, in). Bind the config, and the rest is a function that takes its weights first:
`functools.partial(logits, config)`. Its sites have paths such as `attn/scores`,
`mlp:model.layers.3.mlp.down_proj.weight` and `head:lm_head.weight`.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxquant.models.config import EMBEDDING, NORM, Config

Params = Mapping[str, jax.Array]
# One layer's keys and values, each as (heads, capacity, head width).
Past = tuple[jax.Array, jax.Array]


def empty_cache(config: Config, capacity: int) -> list[Past]:
    """Room for the keys and values of `capacity` tokens, in float32."""
    shape = (config.kv_heads, capacity, config.head_width)
    return [(jnp.zeros(shape, "float32"), jnp.zeros(shape, "float32")) for _ in config.windows]


def layer_params(config: Config, params: Params, index: int) -> dict[str, jax.Array]:
    """One layer's tensors, by their names within it."""
    return {name: params[f"model.layers.{index}.{name}"] for name in config.layer_shapes()}


def _norm(config: Config, gain: jax.Array, x: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.epsilon) * gain


def _dense(p: Params, module: str, x: jax.Array) -> jax.Array:
    y = x @ p[f"{module}.weight"].T
    return y + p[f"{module}.bias"] if f"{module}.bias" in p else y


def _rotated(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    """Applies rotary position embeddings (RoPE), pairing entries that lie half a head apart."""
    rope, width = config.rope, config.head_width
    frequencies = rope.base ** (-np.arange(0, width, 2) / width) / rope.stretch(width)
    angles = positions[:, None] * frequencies.astype(x.dtype)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1) * rope.gain


def _attention(
    config: Config, window: int | None, p: Params, x: jax.Array, past: Past | None, start: ArrayLike
) -> tuple[jax.Array, Past]:
    length, positions = len(x), jnp.arange(len(x)) + start
    q, k, v = (
        _dense(p, f"self_attn.{name}_proj", x).reshape(length, -1, config.head_width).swapaxes(0, 1)
        for name in "qkv"
    )
    if config.family == "qwen3":
        q = _norm(config, p["self_attn.q_norm.weight"], q)
        k = _norm(config, p["self_attn.k_norm.weight"], k)
    q, k = _rotated(config, q, positions), _rotated(config, k, positions)
    if past is not None:
        k = lax.dynamic_update_slice_in_dim(past[0], k, start, 1)
        v = lax.dynamic_update_slice_in_dim(past[1], v, start, 1)
    age = positions[:, None] - jnp.arange(k.shape[1])
    visible = (age >= 0) & (age < window) if window else age >= 0
    # A group of query heads shares each head of keys and values.
    q = q.reshape(config.kv_heads, -1, length, config.head_width)
    with jax.named_scope("scores"):
        scores = jnp.einsum("hgtd,hsd->hgts", q, k) * config.head_width**-0.5
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    with jax.named_scope("values"):
        mixed = jnp.einsum("hgts,hsd->thgd", weights, v)
    return _dense(p, "self_attn.o_proj", mixed.reshape(length, -1)), (k, v)


def layer(
    config: Config,
    window: int | None,
    p: Params,
    x: jax.Array,
    past: Past | None = None,
    start: ArrayLike = 0,
) -> tuple[jax.Array, Past]:
    """One layer's output, and its keys and values. `p` is from `layer_params`."""
    with jax.named_scope("attn"):
        y = _norm(config, p["input_layernorm.weight"], x)
        y, past = _attention(config, window, p, y, past, start)
        x = x + y
    with jax.named_scope("mlp"):
        y = _norm(config, p["post_attention_layernorm.weight"], x)
        y = jax.nn.silu(_dense(p, "mlp.gate_proj", y)) * _dense(p, "mlp.up_proj", y)
        return x + _dense(p, "mlp.down_proj", y), past


def head(config: Config, params: Params, x: jax.Array) -> jax.Array:
    """The logits, from the last layer's output."""
    with jax.named_scope("head"):
        return _norm(config, params[NORM], x) @ params[config.head].T


def forward(
    config: Config,
    params: Params,
    tokens: jax.Array,
    cache: list[Past] | None = None,
    start: ArrayLike = 0,
    *,
    last: bool = False,
) -> tuple[jax.Array, list[Past]]:
    """The next-token logits at each position of one sequence, and the cache with its tokens.

    Args:
        config: The model's sizes.
        params: Its weights.
        tokens: Of shape (length,).
        cache: From `empty_cache`, or from an earlier call. The tokens must fit in it.
        start: With a cache, how many tokens came before these.
        last: Whether to give only the last position's logits, as a vector.
    """
    x, updated = params[EMBEDDING][tokens], []
    for i, window in enumerate(config.windows):
        p = layer_params(config, params, i)
        x, past = layer(config, window, p, x, cache[i] if cache else None, start)
        updated.append(past)
    return head(config, params, x[-1] if last else x), updated


def logits(config: Config, params: Params, tokens: jax.Array) -> jax.Array:
    """`forward`'s logits, with no cache."""
    return forward(config, params, tokens)[0]
