"""GPT-2 in plain JAX. Nothing here knows of jaxquant.

Its sites have paths such as `h3/mlp:h/3/mlp/c_fc/weight`, `h3/attn/scores` and `head:wte`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from examples.tokens import load_tokenizer

Params = dict[str, Any]
# For each layer, the keys and the values so far: each (heads, capacity, HEAD_WIDTH).
Cache = list[tuple[jax.Array, jax.Array]]

HEAD_WIDTH = 64


def load(repository: str = "openai-community/gpt2") -> tuple[Params, Any]:
    """Downloads a GPT-2 from the Hugging Face hub, and returns its weights and its tokenizer."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    params: Params = {}
    with safe_open(hf_hub_download(repository, "model.safetensors"), "np") as file:
        for name in file.keys():  # noqa: SIM118 (a safetensors file is not iterable)
            *parents, last = name.removeprefix("transformer.").split(".")
            if parents[-1] == "attn":  # The stored causal mask.
                continue
            node = params
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = jnp.asarray(file.get_tensor(name))
    params["h"] = [params["h"][str(i)] for i in range(len(params["h"]))]
    params |= {name: params[name]["weight"] for name in ("wte", "wpe")}
    return params, load_tokenizer(repository)


def _dense(p: Params, x: jax.Array) -> jax.Array:
    return x @ p["weight"] + p["bias"]


def _norm(p: Params, x: jax.Array) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True)
    return centred * lax.rsqrt(variance + 1e-5) * p["weight"] + p["bias"]


def _attention(p: Params, x: jax.Array, past: Any, start: Any) -> tuple[jax.Array, Any]:
    q, k, v = _dense(p["c_attn"], x).reshape(len(x), 3, -1, HEAD_WIDTH).transpose(1, 2, 0, 3)
    if past is not None:
        k = lax.dynamic_update_slice_in_dim(past[0], k, start, 1)
        v = lax.dynamic_update_slice_in_dim(past[1], v, start, 1)
    with jax.named_scope("scores"):
        scores = q @ k.swapaxes(1, 2) * HEAD_WIDTH**-0.5
    visible = jnp.arange(k.shape[1]) <= start + jnp.arange(len(x))[:, None]
    attention = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    with jax.named_scope("values"):
        mixed = attention @ v
    return _dense(p["c_proj"], mixed.swapaxes(0, 1).reshape(x.shape)), (k, v)


def _hidden(params: Params, tokens: jax.Array, cache: Any, start: Any) -> tuple[jax.Array, Cache]:
    x = params["wte"][tokens] + lax.dynamic_slice_in_dim(params["wpe"], start, len(tokens))
    updated = []
    for i, p in enumerate(params["h"]):
        with jax.named_scope(f"h{i}/attn"):
            y, past = _attention(p["attn"], _norm(p["ln_1"], x), cache and cache[i], start)
        x = x + y
        with jax.named_scope(f"h{i}/mlp"):
            y = jax.nn.gelu(_dense(p["mlp"]["c_fc"], _norm(p["ln_2"], x)))
            x = x + _dense(p["mlp"]["c_proj"], y)
        updated.append(past)
    return _norm(params["ln_f"], x), updated


def _head(params: Params, x: jax.Array) -> jax.Array:
    with jax.named_scope("head"):
        return x @ params["wte"].T


@jax.jit
def logits(params: Params, tokens: jax.Array) -> jax.Array:
    """The next-token logits at each position of one sequence."""
    return _head(params, _hidden(params, tokens, None, 0)[0])


@jax.jit
def loss(params: Params, tokens: jax.Array) -> jax.Array:
    """The mean negative log-likelihood of each token after the first."""
    scores = logits(params, tokens)
    chosen = jnp.take_along_axis(scores, jnp.roll(tokens, -1)[:, None], 1)[:, 0]
    return (jax.nn.logsumexp(scores, 1) - chosen)[:-1].mean()


def empty_cache(params: Params, capacity: int) -> Cache:
    shape = (params["wpe"].shape[1] // HEAD_WIDTH, capacity, HEAD_WIDTH)
    return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in params["h"]]


@jax.jit(donate_argnames="cache")
def step(params: Params, tokens: jax.Array, cache: Cache, start: int) -> tuple[jax.Array, Cache]:
    """Feeds tokens from position `start`. Returns the likeliest next one, and the new cache."""
    x, cache = _hidden(params, tokens, cache, start)
    return _head(params, x[-1:]).argmax(-1).astype(tokens.dtype), cache
