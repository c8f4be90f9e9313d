"""Answers from the cached SmolLM2 under a plan. This is all that jaxquant adds to the model."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxquant as jq
from examples.smollm import cached
from examples.smollm.model import Params

# The sites with weights: all but attention's two products.
DENSE = ("*_proj*", "head:*")
# For a GGUF file. llama.cpp rounds its inputs in such blocks too.
STORED = "w=stored,a=int8/32"
FOUR_BITS = "w=s4/32:scale(f16),a=int8"
END = "<|im_end|>"
_SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def template(question: str) -> str:
    """One turn in the form that the model was tuned on."""
    turns = (f"system\n{_SYSTEM}{END}\n", f"user\n{question}{END}\n", "assistant\n")
    return "".join(f"<|im_start|>{turn}" for turn in turns)


def takes_as_stored(plan: jq.Plan | None) -> bool:
    """Whether a plan leaves each weight in the format that it comes in."""
    return plan is not None and all(precision.stored for _, precision in plan.rules)


class Writer:
    """The model with its weights prepared, and a cache.

    Args:
        params: From `cached.arrange`.
        plan: None leaves the model as it is.
        capacity: The most tokens, of the prompt and the answer together.
        burst: How many tokens one call writes.
    """

    def __init__(
        self, params: Params, plan: jq.Plan | None, capacity: int, burst: int = 8, dtype: Any = "f4"
    ) -> None:
        self.capacity, self.burst = capacity, burst
        self.params, self.cache = params, cached.empty_cache(params, capacity, dtype)
        self._read, self._generate = cached.read, cached.generate
        if plan is not None:
            if not takes_as_stored(plan):
                token = np.zeros(1, np.int32)
                self.params = jq.quantize_weights(cached.read, plan, params, token, self.cache)
            self._read, self._generate = map(jq.with_precision(plan), (self._read, self._generate))

    def read(self, prompt: np.ndarray) -> jax.Array:
        """Starts again from `prompt`, and returns the logits after it."""
        if not 0 < len(prompt) <= self.capacity:
            raise ValueError(f"A prompt needs 1 to {self.capacity} tokens, not {len(prompt)}.")
        logits, self.cache = self._read(self.params, prompt, self.cache)
        return logits

    def write(self, token: int, position: int) -> Iterator[list[int]]:
        """The tokens after `token` at `position`, in bursts, while a whole one fits the cache."""
        for start in range(position, self.capacity - self.burst + 1, self.burst):
            scalars = np.int32(token), self.cache, np.int32(start)
            tokens, self.cache = self._generate(self.params, *scalars, self.burst)
            *_, token = written = tokens.tolist()
            yield written
