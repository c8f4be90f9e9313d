"""What a quantized cache costs SmolLM2.

KL is that of each prediction from float32's, in nats, over the first 512 tokens of a text.
"""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxquant as jq
from benchmarks.accuracy_tasks import divergence
from benchmarks.serving import CACHES
from benchmarks.timing import Row
from examples.gpt2.measure import read_windows
from examples.smollm import model as smollm

_TOKENS = 512


def through_cache(params: Any, tokens: jax.Array, cache: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`smollm.logits`, with keys and values read from a cache of (layer, 2, time, head, width)."""
    angles = jnp.arange(len(tokens))[:, None, None] * params["frequencies"]

    def turn(x: jax.Array) -> jax.Array:
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def layer(x: jax.Array, scanned: Any) -> tuple[jax.Array, jax.Array]:
        p, past = scanned
        y = smollm.norm(p["input_layernorm"], x)
        q, k, v = ((y @ p[f"{n}_proj"].T).reshape(len(x), -1, smollm.HEAD_WIDTH) for n in "qkv")
        past = past.at[0].set(turn(k)).at[1].set(v)
        y = jax.nn.dot_product_attention(turn(q), past[0], past[1], is_causal=True)
        x += y.reshape(x.shape) @ p["o_proj"].T
        y = smollm.norm(p["post_attention_layernorm"], x)
        y = jax.nn.silu(y @ p["gate_proj"].T) * (y @ p["up_proj"].T)
        return x + y @ p["down_proj"].T, past

    x, cache = lax.scan(layer, params["embed_tokens"][tokens], (params["layers"], cache))
    return smollm.norm(params["norm"], x) @ params["embed_tokens"].T, cache


def measure(text: Path) -> list[Row]:
    params, tokenizer = smollm.load()
    (window,) = read_windows(text, tokenizer, _TOKENS, 1)
    native = smollm.logits(params, window)
    layers, width, _ = params["layers"]["k_proj"].shape
    empty = jnp.zeros((layers, 2, _TOKENS, width // smollm.HEAD_WIDTH, smollm.HEAD_WIDTH))
    run, rows = jq.with_precision("native")(through_cache), list[Row]()
    for format in CACHES:
        cache = jq.quantize(empty, format)
        kl = float(divergence(run(params, window, cache)[0], native))
        share = {"share of float32's bytes": cache.nbytes / empty.nbytes}
        rows.append({"model": "SmolLM2", "rounded": f"the cache, to {format}", "KL": kl} | share)
    return rows
