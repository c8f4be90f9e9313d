"""llama.cpp as a peer: a GGUF file of the decoder, and a model that runs it.

Wheels and conda-forge's build leave out the host's vector instructions, so build it yourself:

    CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" \
        pip install --no-binary llama-cpp-python llama-cpp-python
"""

import ctypes
import os
from pathlib import Path

import jax
import numpy as np

import jaxquant as jq
from jaxquant.models import llama_cpp as layout
from jaxquant.models.config import Config
from jaxquant.models.decoder import Params


def write_gguf(path: Path, config: Config, params: Params, kind: str) -> None:
    """Writes the decoder's weights, with no tokenizer.

    Every matrix, the tied embedding too, has the type `kind`, such as "Q4_0".
    """
    tensors = layout.tensors(config, params)
    rounded = jax.tree.map(lambda x: jq.quantize(x, kind) if x.ndim == 2 else x, tensors)
    jq.interchange.gguf.write(path, rounded, layout.metadata(config))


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
        options.n_ctx = options.n_batch = capacity
        options.flash_attn_type = int(flash)
        options.n_threads = options.n_threads_batch = threads
        self._context = api.llama_init_from_model(self._model, options)
        self._words = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))

    def feed(self, tokens: np.ndarray, start: int) -> np.ndarray:
        """The logits after `tokens`, which follow the first `start` in the cache."""
        api, ids = self._api, (ctypes.c_int32 * len(tokens))(*tokens.tolist())
        api.llama_memory_seq_rm(api.llama_get_memory(self._context), 0, start, -1)
        if status := api.llama_decode(self._context, api.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError(f"llama_decode returned {status}.")
        logits = api.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._words,)).copy()

    def close(self) -> None:
        self._api.llama_free(self._context)
        self._api.llama_model_free(self._model)
