"""Configs of tiny models, which between them use every setting that the decoder implements."""

import json
from pydoc_data.topics import topics

import numpy as np

from jaxquant.interchange import hf
from jaxquant.models.config import parse

SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"type": "yarn", "factor": 4.0}
_SHORT = {"original_max_position_embeddings": 32}
_SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
CONFIGS = {
    name: SIZES | {"model_type": name.partition("-")[0]} | own
    for name, own in {
        "llama-2": {"num_key_value_heads": 4, "rope_scaling": {"type": "linear", "factor": 2.0}},
        "llama-3": {"rope_theta": 5e5, "rope_scaling": _LLAMA3 | _SHORT, "head_dim": 32},
        "llama-smol": {"tie_word_embeddings": True, "rms_norm_eps": 1e-2},
        "llama-biases": {"attention_bias": True, "mlp_bias": True},
        "mistral": {"sliding_window": None},
        "mistral-sliding": {"sliding_window": 7},
        "qwen2": {"sliding_window": 5},
        "qwen2-sliding": _SLIDING,
        "qwen2-yarn": {"rope_scaling": _YARN | _SHORT},
        "qwen3-yarn": _SHORT | {"rope_scaling": _YARN | dict.fromkeys(_SHORT, 8), "head_dim": 16},
        "qwen3": {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        "qwen3-sliding": _SLIDING | {"attention_bias": True, "head_dim": 16},
    }.items()
}


TEXT = "\n".join(topics[name][:1500] for name in sorted(topics)[:12])
TEMPLATE = "{% for m in messages %}<s>{{ m['role'] }}\n{{ m['content'] }}</s>{% endfor %}"


def byte_tokenizer():
    """A tokenizer.json in SmolLM2's manner, with a few merges."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    merges = [["Ġ", "t"], ["h", "e"], ["Ġt", "he"], ["i", "n"], ["Ġ", "a"], ["1", "2"], ["Ġ", "Ġ"]]
    tokens = ["<s>", "</s>", *map(chr, [*shown, *range(256, 324)]), *map("".join, merges)]
    bytewise = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    steps = [{"type": "Digits", "individual_digits": True}, bytewise]
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": tokens[i], "special": True} | flags for i in (0, 1)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": bytewise,
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": merges},
    }


def random_weights(record, dtype="float32"):
    """Weights whose norms magnify a few channels as trained ones do."""
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in parse(record).shapes().items():
        tensors[name] = rng.normal(size=shape) / shape[-1] ** 0.5
        if "layernorm" in name:
            tensors[name] = np.where(rng.random(shape) < 0.05, 4, 0.3 + tensors[name] / 4)
        elif "norm" in name:
            tensors[name] += 1
    return {name: x.astype(dtype) for name, x in tensors.items()}


def write_model(folder, record, dtype="float32", tokenizer=None):
    tensors = random_weights(record, dtype)
    hf.write(folder, tensors, record | {"dtype": dtype, "bos_token_id": 0, "eos_token_id": 1})
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer or byte_tokenizer()))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
