"""A decoder as llama.cpp expects it in a GGUF file: its tensors' names, row order and metadata."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxquant.interchange.gguf.package import import_gguf
from jaxquant.models.config import Config


def _architecture(config: Config) -> str:
    return "llama" if config.family == "mistral" else config.family


def names(config: Config) -> dict[str, str]:
    """Each tensor's name in the file, by its Hugging Face name."""
    gguf = import_gguf()
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[_architecture(config).upper()], config.depth)
    return {name: table.get_name(name, (".weight", ".bias")) for name in config.shapes()}


def reordered(config: Config, name: str, x: Any, back: bool = False) -> Any:
    """An array or `QArray` with its rows in the file's order, or `back` in the decoder's.

    llama.cpp's Llama rotates neighbouring rows of a head, and the decoder those half a head apart.
    """
    if _architecture(config) != "llama" or not (".q_proj." in name or ".k_proj." in name):
        return x
    pairs = (config.head_width // 2, 2) if back else (2, config.head_width // 2)
    rows = np.arange(x.shape[0]).reshape(-1, *pairs).swapaxes(1, 2).ravel()
    return jax.tree.map(lambda part: np.asarray(part)[rows], x)


def tensors(config: Config, params: Mapping[str, Any]) -> dict[str, Any]:
    """The decoder's weights, quantized or not, for `interchange.gguf.write`."""
    own = {new: reordered(config, name, params[name]) for name, new in names(config).items()}
    if config.rope.kind == "llama3":
        own["rope_freqs.weight"] = config.rope.stretch(config.head_width).astype(np.float32)
    return own


def context(config: Config) -> int:
    """llama.cpp slides no window in these architectures, so it is right only within the first."""
    return min([config.context, *filter(None, config.windows)])


def metadata(config: Config) -> dict[str, Any]:
    """The model's sizes, with no tokenizer. Raises for what llama.cpp would compute differently."""
    rope, architecture = config.rope, _architecture(config)
    lacking = {
        "attention_bias": architecture == "qwen3" and config.biased,
        "head_dim": architecture == "qwen2" and config.heads * config.head_width != config.width,
        "beta_fast or beta_slow": (rope.beta_fast, rope.beta_slow) != (32, 1),
    }
    for key in filter(lacking.get, lacking):
        raise ValueError(f"llama.cpp's {architecture} has no such {key}. Write a folder instead.")
    sizes: dict[str, Any] = {
        "vocab_size": config.vocabulary,
        "context_length": context(config),
        "embedding_length": config.width,
        "block_count": config.depth,
        "feed_forward_length": config.inner,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_width,
        "attention.value_length": config.head_width,
        "attention.layer_norm_rms_epsilon": config.epsilon,
        "rope.dimension_count": config.head_width,
        "rope.freq_base": rope.base,
    }
    if rope.kind in ("linear", "yarn"):
        sizes |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": float(rope.factor)}
        sizes["rope.scaling.original_context_length"] = rope.original
    general = {"general.architecture": architecture, "general.quantization_version": 2}
    own = {f"{architecture}.{key}": value for key, value in sizes.items()}
    return general | own | {"tokenizer.ggml.model": "none"}
