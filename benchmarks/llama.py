"""llama.cpp as a peer: a GGUF file of the example's SmolLM2, and a model that runs it.

Wheels and conda-forge's build leave out the host's vector instructions, so build it yourself:

    CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" \
        pip install --no-binary llama-cpp-python llama-cpp-python
"""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np

from examples.smollm.model import EPSILON, HEAD_WIDTH, Params

_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"{x}_proj": f"attn_{x}" for x in "qkv"},
    "o_proj": "attn_output",
    **{f"{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}


def write_gguf(path: Path, params: Params, kind: str) -> None:
    """Writes the weights of `examples.smollm.model.load`, with no tokenizer.

    Every matrix, the tied embedding too, has the type `kind`, such as "Q4_0".
    """
    layers = {name: np.asarray(stack) for name, stack in params["layers"].items()}
    (words, width), depth = params["embed_tokens"].shape, len(layers["q_proj"])
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(words)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_block_count(depth)
    writer.add_feed_forward_length(layers["up_proj"].shape[1])
    writer.add_head_count(width // HEAD_WIDTH)
    writer.add_head_count_kv(layers["k_proj"].shape[1] // HEAD_WIDTH)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_rope_dimension_count(HEAD_WIDTH)
    writer.add_rope_freq_base(float(params["frequencies"][HEAD_WIDTH // 4]) ** -2)
    writer.add_tokenizer_model("none")

    def add(name: str, x: np.ndarray) -> None:
        stored = gguf.GGMLQuantizationType[kind if x.ndim == 2 else "F32"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(x, stored), raw_dtype=stored)

    add("token_embd", np.asarray(params["embed_tokens"]))
    add("output_norm", np.asarray(params["norm"]))
    for name, stack in layers.items():
        for i, x in enumerate(stack):
            if name in ("q_proj", "k_proj"):  # llama.cpp rotates neighbours, and not halves.
                x = x.reshape(-1, 2, HEAD_WIDTH // 2, width).swapaxes(1, 2).reshape(x.shape)
            add(f"blk.{i}.{_NAMES[name]}", x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Llama:
    """A context of llama.cpp's C interface, at its defaults but for the arguments."""

    def __init__(self, path: Path, capacity: int, threads: int, flash: bool) -> None:
        import llama_cpp
        from llama_cpp._logger import set_verbose

        set_verbose(False)
        self._api = api = llama_cpp
        api.llama_backend_init()
        self._model = api.llama_model_load_from_file(
            os.fsencode(path), api.llama_model_default_params()
        )
        if not self._model:
            raise ValueError(f"llama.cpp cannot load {path}.")
        options = api.llama_context_default_params()
        options.n_ctx, options.flash_attn_type = capacity, int(flash)
        options.n_threads = options.n_threads_batch = threads
        self._context = api.llama_init_from_model(self._model, options)
        self._words = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))

    def feed(self, tokens: Sequence[int], start: int) -> np.ndarray:
        """The logits after `tokens`, which follow the first `start` in the cache."""
        api, ids = self._api, (ctypes.c_int32 * len(tokens))(*tokens)
        api.llama_memory_seq_rm(api.llama_get_memory(self._context), 0, start, -1)
        if status := api.llama_decode(self._context, api.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError(f"llama_decode returned {status}.")
        logits = api.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._words,)).copy()

    def close(self) -> None:
        self._api.llama_free(self._context)
        self._api.llama_model_free(self._model)
