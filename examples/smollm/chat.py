"""Answers from SmolLM2 under a plan. This is all that jaxquant adds to the model.

The model is `jaxquant.models.decoder`, which is plain JAX and is not arranged for speed: a flat
dict of weights, seven products a layer, `einsum` and `softmax`, and one call for each token.
"""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from examples.plans import read_plan
from jaxquant.models import decoder, llama_cpp
from jaxquant.models.config import Config

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The sites with weights, and attention's two products.
DENSE, ATTENTION = ("*_proj*", "head:*"), ("attn/scores*", "attn/values*")
# For a GGUF file. llama.cpp rounds its inputs in such blocks too.
STORED = "w=stored,a=int8/32"
FOUR_BITS = "w=q4_0,a=int8"
CACHES = ("float32", "int8")
END = "<|im_end|>"
_SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def template(question: str) -> str:
    """One turn in the form that the model was tuned on."""
    turns = (f"system\n{_SYSTEM}{END}\n", f"user\n{question}{END}\n", "assistant\n")
    return "".join(f"<|im_start|>{turn}" for turn in turns)


def plan_of(text: str, cache: str = "float32") -> jq.Plan:
    """A command line's plan. Beside a spec, attention is one kernel in the cache's precision."""
    others = dict.fromkeys(ATTENTION, "f32" if cache == "float32" else cache)
    return read_plan(text, DENSE, others)


def takes_as_stored(plan: jq.Plan | None) -> bool:
    """Whether a plan leaves each weight in the format that it comes in."""
    rules = plan.rules if plan else ()
    return bool(rules) and all(p.stored for pattern, p in rules if pattern not in ATTENTION)


def from_gguf(path: str | os.PathLike[str], config: Config) -> dict[str, Any]:
    """The weights of a file that holds this model, in the formats that it has them in."""
    file, names = jq.interchange.gguf.read(path), llama_cpp.names(config)
    if {own: file.entries[own].shape for own in file} != {
        names[name]: shape for name, shape in config.shapes().items()
    }:
        raise ValueError(f"{path} holds other tensors than the model has. Name its own in --model.")
    stored = {name: llama_cpp.reordered(config, name, file[names[name]], True) for name in names}
    return jax.device_put(
        {n: x if isinstance(x, jq.QArray) else np.asarray(x, "float32") for n, x in stored.items()}
    )


def step_of(config: Config) -> Any:
    """From `(params, tokens, cache, start)` to the logits after the tokens, and the cache."""

    def step(params: Any, tokens: jax.Array, cache: Any, start: jax.Array) -> Any:
        return decoder.forward(config, params, tokens, cache, start, last=True)

    return jax.jit(step, donate_argnames="cache")


def empty_cache(config: Config, capacity: int, format: str = "float32") -> Any:
    """A quantized cache has a scale for each token and head."""
    floats = decoder.empty_cache(config, capacity)
    return floats if format == "float32" else jax.tree.map(lambda x: jq.quantize(x, format), floats)


class Writer:
    """The model with its weights prepared, and a cache.

    Args:
        config: The model's sizes.
        params: Its weights.
        plan: None leaves the model as it is.
        capacity: The most tokens, of the prompt and the answer together.
        cache: The cache's format.
    """

    def __init__(
        self,
        config: Config,
        params: Mapping[str, Any],
        plan: jq.Plan | None,
        capacity: int,
        cache: str = "float32",
    ) -> None:
        self.params, self.capacity, self.step = params, capacity, step_of(config)
        self.cache = empty_cache(config, capacity, cache)
        if plan is not None:
            if not takes_as_stored(plan):
                example = jnp.zeros(1, "int32"), self.cache, np.int32(0)
                self.params = jq.quantize_weights(self.step, plan, params, *example)
            self.step = jq.with_precision(plan)(self.step)

    def read(self, tokens: np.ndarray, start: int = 0) -> np.ndarray:
        """The logits after `tokens`, which follow the first `start` in the cache."""
        if not 0 < len(tokens) <= self.capacity - start:
            raise ValueError(
                f"There is room for {self.capacity - start} tokens, not {len(tokens)}."
            )
        logits, self.cache = self.step(self.params, tokens, self.cache, np.int32(start))
        return np.asarray(logits)

    def write(self, token: int, position: int) -> Iterator[int]:
        """The likeliest tokens after `token` at `position`, until the cache is full."""
        for start in range(position, self.capacity):
            token = int(self.read(np.array([token], np.int32), start).argmax())
            yield token
