"""SmolLM2's weights under the names and in the order that llama.cpp and transformers expect."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from examples.smollm.cached import JOINED
from examples.smollm.model import EPSILON, HEAD_WIDTH, Params

# Each weight of a layer: its name in a GGUF file, and its module in transformers.
_LAYER = {
    "input_layernorm": ("attn_norm", ""),
    "post_attention_layernorm": ("ffn_norm", ""),
    **{f"{x}_proj": (f"attn_{x}", "self_attn.") for x in "qkv"},
    "o_proj": ("attn_output", "self_attn."),
    **{f"{x}_proj": (f"ffn_{x}", "mlp.") for x in ("gate", "up", "down")},
}


def _layers(params: Params) -> Iterator[tuple[int, str, Any]]:
    for name, stack in params["layers"].items():
        for i in range(stack.shape[0]):
            yield i, name, jax.tree.map(lambda x, i=i: np.asarray(x)[i], stack)


def _reordered(name: str, weight: Any, halves: bool) -> Any:
    """llama.cpp rotates neighbouring rows of a head, and this model those half a head apart."""
    if name not in ("q_proj", "k_proj"):
        return weight
    pairs = (HEAD_WIDTH // 2, 2) if halves else (2, HEAD_WIDTH // 2)
    rows = np.arange(weight.shape[0]).reshape(-1, *pairs).swapaxes(1, 2).ravel()
    return jax.tree.map(lambda x: np.asarray(x)[..., rows, :], weight)


def hf_tensors(params: Params) -> dict[str, Any]:
    """The weights of `model.load`, quantized or not, for `interchange.hf.write`."""
    tensors = {f"model.{name}.weight": params[name] for name in ("embed_tokens", "norm")}
    for i, name, weight in _layers(params):
        tensors[f"model.layers.{i}.{_LAYER[name][1]}{name}.weight"] = weight
    return tensors


def gguf_tensors(params: Params) -> dict[str, Any]:
    """The same for `interchange.gguf.write`."""
    tensors = {"token_embd.weight": params["embed_tokens"], "output_norm.weight": params["norm"]}
    for i, name, weight in _layers(params):
        tensors[f"blk.{i}.{_LAYER[name][0]}.weight"] = _reordered(name, weight, halves=False)
    return tensors


def gguf_layer(read: Callable[[str], Any], i: int) -> Params:
    """The weights of layer `i`, from a function that reads a GGUF file's tensor by its name."""
    return {n: _reordered(n, read(f"blk.{i}.{own}.weight"), True) for n, (own, _) in _LAYER.items()}


def gguf_metadata(params: Params, tokenizer: dict[str, Any] | None = None) -> dict[str, Any]:
    """The model's sizes, and the contents of its tokenizer.json if they are given."""
    (words, width), (depth, inner, _) = (
        params["embed_tokens"].shape,
        params["layers"]["up_proj"].shape,
    )
    sizes = {
        "vocab_size": words,
        "context_length": 8192,
        "embedding_length": width,
        "block_count": depth,
        "feed_forward_length": inner,
        "attention.head_count": width // HEAD_WIDTH,
        "attention.head_count_kv": params["layers"]["k_proj"].shape[1] // HEAD_WIDTH,
        "attention.layer_norm_rms_epsilon": EPSILON,
        "rope.dimension_count": HEAD_WIDTH,
        "rope.freq_base": float(params["frequencies"][HEAD_WIDTH // 4]) ** -2,
    }
    words_of: dict[str, Any] = {"model": "none"}
    if tokenizer:
        vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
        special = {token["id"] for token in tokenizer["added_tokens"]}
        words_of = {
            "model": "gpt2",
            "pre": "smollm",
            "tokens": sorted(vocabulary, key=vocabulary.get),
            "token_type": [3 if i in special else 1 for i in range(words)],  # Control, or normal.
            "merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in merges],
            "bos_token_id": vocabulary["<|im_start|>"],
            "eos_token_id": vocabulary["<|im_end|>"],
            "add_bos_token": False,
        }
    return (
        {"general.architecture": "llama", "general.quantization_version": 2}
        | {f"llama.{key}": value for key, value in sizes.items()}
        | {f"tokenizer.ggml.{key}": value for key, value in words_of.items()}
    )


def _joined(weights: Sequence[Any]) -> Any:
    """One matrix with the rows of all, or a tuple of them if their formats differ."""
    if not any(isinstance(w, jq.QArray) for w in weights):
        return np.concatenate(weights)
    if len({w.format if isinstance(w, jq.QArray) else None for w in weights}) > 1:
        return tuple(weights)
    grid = jax.tree.map(lambda *parts: np.concatenate(parts), *(w.grid for w in weights))
    codes = np.concatenate([w.unpacked() for w in weights])
    return jq.QArray.from_codes(codes, weights[0].format, grid)


def from_gguf(path: str | os.PathLike[str]) -> Params:
    """A file's weights in the formats that it has them in, as `cached.arrange` gives them."""
    file = jq.interchange.gguf.read(path)
    sizes = {key.removeprefix("llama."): value for key, value in file.metadata.items()}
    llama = sizes.get("general.architecture") == "llama" and "block_count" in sizes
    names = [own for own, _ in _LAYER.values()]
    depth = range(sizes["block_count"] if llama else 0)
    needed = ["token_embd", "output_norm", *(f"blk.{i}.{name}" for i in depth for name in names)]
    if not llama or set(file) != {f"{name}.weight" for name in needed}:
        raise ValueError(f"{path} is no SmolLM2: a llama with tied embeddings and no biases.")
    if sizes["embedding_length"] != HEAD_WIDTH * sizes["attention.head_count"]:
        raise ValueError(f"{path} is no SmolLM2: its heads are not {HEAD_WIDTH} wide.")

    def read(name: str) -> Any:
        x = file[name]
        return x if isinstance(x, jq.QArray) else np.asarray(x, np.float32)

    layers = []
    for i in depth:
        layer = gguf_layer(read, i)
        joined = {name: _joined([layer.pop(n) for n in parts]) for name, parts in JOINED.items()}
        layers.append(layer | joined)
    base = sizes.get("rope.freq_base", 10000.0)
    frequencies = np.float32(base ** -(np.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH))
    params = {"embed_tokens": read("token_embd.weight"), "norm": read("output_norm.weight")}
    return jax.tree.map(jnp.asarray, params | {"layers": layers, "frequencies": frequencies})
