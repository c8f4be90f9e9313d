"""A vision transformer in plain JAX, for inference. Nothing here knows of jaxquant.

Its sites go by their weights, such as `:layers/intermediate.dense.weight`, in one `scan`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Params = dict[str, Any]

HEAD_WIDTH = 64
_LAYER = "vit.encoder.layer."


def load(repository: str = "google/vit-base-patch16-224") -> Params:
    """Downloads a ViT classifier from the Hugging Face hub, and stacks its layers."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    file = load_file(hf_hub_download(repository, "model.safetensors"))
    names = [name.removeprefix(f"{_LAYER}0.") for name in file if name.startswith(f"{_LAYER}0.")]
    depth = sum(name.startswith(_LAYER) for name in file) // len(names)
    layers = {n: np.stack([file.pop(f"{_LAYER}{i}.{n}") for i in range(depth)]) for n in names}
    rest = {name.removeprefix("vit.").removeprefix("embeddings."): x for name, x in file.items()}
    return jax.tree.map(jnp.asarray, {"layers": layers, **rest})


def _dense(p: Params, name: str, x: jax.Array) -> jax.Array:
    return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]


def _norm(p: Params, name: str, x: jax.Array) -> jax.Array:
    standard = jax.nn.standardize(x, epsilon=1e-12, algorithm="stable")
    return standard * p[f"{name}.weight"] + p[f"{name}.bias"]


def _layer(x: jax.Array, p: Params) -> tuple[jax.Array, None]:
    y = _norm(p, "layernorm_before", x)
    q, k, v = (
        _dense(p, f"attention.attention.{name}", y).reshape(*x.shape[:2], -1, HEAD_WIDTH)
        for name in ("query", "key", "value")
    )
    attention = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) * HEAD_WIDTH**-0.5)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape)
    x = x + _dense(p, "attention.output.dense", mixed)
    y = _dense(p, "intermediate.dense", _norm(p, "layernorm_after", x))
    return x + _dense(p, "output.dense", jax.nn.gelu(y, approximate=False)), None


@jax.jit
def logits(params: Params, images: jax.Array) -> jax.Array:
    """The ImageNet logits of RGB images of shape (batch, 224, 224, 3), from 0 to 255."""
    kernel = params["patch_embeddings.projection.weight"]
    x = lax.conv_general_dilated(
        images.astype(np.float32) / 127.5 - 1,
        kernel,
        kernel.shape[2:],
        "VALID",
        dimension_numbers=("NHWC", "OIHW", "NHWC"),
    )
    x = x.reshape(len(x), -1, len(kernel)) + params["patch_embeddings.projection.bias"]
    x = jnp.concatenate([jnp.repeat(params["cls_token"], len(x), 0), x], 1)
    x, _ = lax.scan(_layer, x + params["position_embeddings"], params["layers"])
    return _dense(params, "classifier", _norm(params, "layernorm", x[:, 0]))
