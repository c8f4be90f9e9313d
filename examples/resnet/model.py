"""ResNet-18 in plain JAX, for inference. Nothing here knows of jaxquant.

It has no name scopes, so its sites go by their weights: `:layer2/0/conv1/weight`, `:fc/weight`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Params = dict[str, Any]

EPSILON = 1e-5
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def load(repository: str = "timm/resnet18.a1_in1k") -> Params:
    """Downloads a ResNet of basic blocks from the Hugging Face hub."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    params: Params = {}
    for name, value in load_file(hf_hub_download(repository, "model.safetensors")).items():
        *parents, last = name.split(".")
        if last != "num_batches_tracked":
            node = params
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = jnp.asarray(value)
    return params


def normalize(images: Any) -> Any:
    return (images.astype(np.float32) / 255 - _MEAN) / _DEVIATION


def convolution(weight: jax.Array, x: jax.Array, stride: int) -> jax.Array:
    padding = [(size // 2, size // 2) for size in weight.shape[2:]]
    return lax.conv_general_dilated(
        x, weight, (stride, stride), padding, dimension_numbers=("NHWC", "OIHW", "NHWC")
    )


def _convolve(p: Params, norm: Params, x: jax.Array, stride: int = 1) -> jax.Array:
    x = convolution(p["weight"], x, stride)
    gain = norm["weight"] * lax.rsqrt(norm["running_var"] + EPSILON)
    return (x - norm["running_mean"]) * gain + norm["bias"]


def _block(p: Params, x: jax.Array) -> jax.Array:
    stride = 2 if "downsample" in p else 1
    y = jax.nn.relu(_convolve(p["conv1"], p["bn1"], x, stride))
    if "downsample" in p:
        x = _convolve(p["downsample"]["0"], p["downsample"]["1"], x, stride)
    return jax.nn.relu(x + _convolve(p["conv2"], p["bn2"], y))


@jax.jit
def logits(params: Params, images: jax.Array) -> jax.Array:
    """The ImageNet logits of RGB images of shape (batch, height, width, 3), from 0 to 255."""
    x = jax.nn.relu(_convolve(params["conv1"], params["bn1"], normalize(images), 2))
    edges = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), edges)
    for stage in (params[f"layer{i}"] for i in (1, 2, 3, 4)):
        for i in range(len(stage)):
            x = _block(stage[str(i)], x)
    return x.mean((1, 2)) @ params["fc"]["weight"].T + params["fc"]["bias"]
