"""SmolLM2 in plain JAX, with one `scan` over stacked layers. Nothing here knows of jaxquant.

Its sites have paths such as `mlp:layers/down_proj`, `attn/scores` and `head:embed_tokens`.
"""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from examples.tokens import load_tokenizer

Params = dict[str, Any]

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD_WIDTH = 64
EPSILON = 1e-5


def load(repository: str = REPOSITORY) -> tuple[Params, Any]:
    """Downloads a SmolLM2 from the Hugging Face hub: its weights in float32, and its tokenizer."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
    with safe_open(hf_hub_download(repository, "model.safetensors"), "np") as file:

        def read(name: str) -> np.ndarray:
            return file.get_tensor(f"model.{name}.weight").astype(np.float32)

        names = ["input_layernorm", "post_attention_layernorm"]
        names += [f"self_attn.{x}_proj" for x in "qkvo"]
        names += [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
        depth = range(config["num_hidden_layers"])
        layers = {
            n.split(".")[-1]: np.stack([read(f"layers.{i}.{n}") for i in depth]) for n in names
        }
        params = {"embed_tokens": read("embed_tokens"), "layers": layers, "norm": read("norm")}
    params["frequencies"] = config["rope_theta"] ** -(np.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    tokenizer = load_tokenizer(repository)
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), params), tokenizer


def norm(weight: jax.Array, x: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + EPSILON) * weight


def _turn(x: jax.Array, angles: jax.Array) -> jax.Array:
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _attention(p: Params, x: jax.Array, angles: jax.Array) -> jax.Array:
    length = len(x)
    q, k, v = (
        (x @ p[f"{name}_proj"].T).reshape(length, -1, HEAD_WIDTH).swapaxes(0, 1) for name in "qkv"
    )
    # Several query heads share each head of keys and values.
    q, k = _turn(q, angles).reshape(len(k), -1, HEAD_WIDTH), _turn(k, angles)
    with jax.named_scope("scores"):
        scores = (q @ k.swapaxes(1, 2) * HEAD_WIDTH**-0.5).reshape(-1, length, length)
    attention = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
    with jax.named_scope("values"):
        mixed = attention.reshape(len(v), -1, length) @ v
    return mixed.reshape(-1, length, HEAD_WIDTH).swapaxes(0, 1).reshape(x.shape) @ p["o_proj"].T


@jax.jit
def logits(params: Params, tokens: jax.Array) -> jax.Array:
    """The next-token logits at each position of one sequence."""
    angles = jnp.arange(len(tokens))[:, None] * params["frequencies"]

    def layer(x: jax.Array, p: Params) -> tuple[jax.Array, None]:
        with jax.named_scope("attn"):
            x = x + _attention(p, norm(p["input_layernorm"], x), angles)
        with jax.named_scope("mlp"):
            y = norm(p["post_attention_layernorm"], x)
            y = jax.nn.silu(y @ p["gate_proj"].T) * (y @ p["up_proj"].T)
            return x + y @ p["down_proj"].T, None

    x, _ = lax.scan(layer, params["embed_tokens"][tokens], params["layers"])
    with jax.named_scope("head"):
        return norm(params["norm"], x) @ params["embed_tokens"].T
