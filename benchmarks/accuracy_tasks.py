"""The models of `benchmarks.accuracy`, their data, and how their outputs are scored."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from examples.gpt2 import model as gpt2
from examples.gpt2.measure import read_windows
from examples.resnet import model as resnet
from examples.resnet import photos
from examples.smollm import model as smollm

_TOKENS = 512
_IMAGES = 8


@jax.jit
def divergence(logits: jax.Array, native: jax.Array) -> jax.Array:
    """The mean KL divergence of the predictions from the native ones, in nats."""
    expected = jax.nn.log_softmax(native)
    return (jnp.exp(expected) * (expected - jax.nn.log_softmax(logits))).sum(-1).mean()


@jax.jit
def _surprise(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits[:-1]), tokens[1:, None], 1).mean()


@dataclasses.dataclass(frozen=True)
class Task:
    """A model with its data.

    Attributes:
        dense: The pattern of its sites with weights, but for the first and last layers.
        batches: For calibration.
        is_text: Whether inputs are tokens, which then have a perplexity.
    """

    logits: Callable[..., jax.Array]
    params: Any
    dense: str
    batches: list[tuple[np.ndarray]]
    test: np.ndarray
    is_text: bool

    @property
    def few(self) -> list[tuple[np.ndarray]]:
        """Ranges and the search need less data than GPTQ."""
        return self.batches[:2]

    def score(self, outputs: Sequence[Any], natives: Sequence[Any]) -> dict[str, str]:
        def mean(measure: Callable[..., Any], *columns: Any) -> float:
            return float(np.mean(list(map(measure, *columns))))

        agreement = mean(lambda a, b: (a.argmax(-1) == b.argmax(-1)).mean(), outputs, natives)
        row = {"KL": f"{mean(divergence, outputs, natives):.4f}", "same top 1": f"{agreement:.1%}"}
        if not self.is_text:
            error = mean(lambda a, b: jnp.linalg.norm(a - b) / jnp.linalg.norm(b), outputs, natives)
            return {"logits' error": f"{error:.2%}", **row}
        own, native = (math.exp(mean(_surprise, x, self.test)) for x in (outputs, natives))
        return {"perplexity": f"{own:.2f}", "change": f"{own / native - 1:+.1%}", **row}


def language(name: str, calibration: Path, test: Path, batches: int, windows: int) -> Task:
    model, dense = {"gpt2": (gpt2, "*:h/*"), "smollm": (smollm, "*:layers/*")}[name]
    params, tokenizer = model.load()
    sample = [(window,) for window in read_windows(calibration, tokenizer, _TOKENS, batches)]
    unseen = read_windows(test, tokenizer, _TOKENS, windows)
    return Task(model.logits, params, dense, sample, unseen, is_text=True)


def images(folder: Path | None, batches: int, windows: int) -> Task:
    """Every other photograph calibrates, and the rest test."""
    pictures, shape = photos.read(folder), (-1, _IMAGES, photos.SIZE, photos.SIZE, 3)
    sample = [(x,) for x in photos.crops(pictures[1::2], batches * _IMAGES).reshape(shape)]
    unseen = photos.crops(pictures[::2], windows * _IMAGES).reshape(shape)
    return Task(resnet.logits, resnet.load(), ":layer*", sample, unseen, is_text=False)
