"""Configs of tiny models, which between them use every setting that the decoder implements."""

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
        "qwen2-yarn": {"rope_scaling": {"type": "yarn", "factor": 4.0} | _SHORT},
        "qwen3": {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        "qwen3-sliding": _SLIDING | {"attention_bias": True, "head_dim": 16},
    }.items()
}
