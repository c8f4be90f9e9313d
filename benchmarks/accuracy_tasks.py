"""The models of the accuracy studies, their data, and how their outputs are scored."""

import argparse
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from examples.gpt2 import model as gpt2
from examples.gpt2.measure import read_windows
from examples.resnet import model as resnet
from examples.resnet import photos
from examples.vit import model as vit
from jaxquant.models import decoder, source

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
        spare: More, for distillation: eight times as many of a text, and twice as many of images.
        is_text: Whether inputs are tokens, which then have a perplexity.
    """

    logits: Callable[..., jax.Array]
    params: Any
    dense: str
    batches: list[tuple[np.ndarray]]
    spare: list[tuple[np.ndarray]]
    test: np.ndarray
    is_text: bool

    @property
    def few(self) -> list[tuple[np.ndarray]]:
        """Ranges and the search need less data than GPTQ."""
        return self.batches[:2]

    def score(self, outputs: Iterable[Any], natives: Sequence[Any]) -> dict[str, str]:
        """Takes the outputs one at a time, since a language model's are large."""

        def measures(y: Any, native: Any, x: Any) -> list[float]:
            both = [divergence(y, native), (y.argmax(-1) == native.argmax(-1)).mean()]
            if self.is_text:
                return list(map(float, [*both, _surprise(y, x), _surprise(native, x)]))
            return list(map(float, [*both, jnp.linalg.norm(y - native) / jnp.linalg.norm(native)]))

        kl, agreement, *rest = np.mean(list(map(measures, outputs, natives, self.test)), 0)
        row = {"KL": f"{kl:.4f}", "same top 1": f"{agreement:.1%}"}
        if not self.is_text:
            return {"logits' error": f"{rest[0]:.2%}", **row}
        own, native = map(math.exp, rest)
        return {"perplexity": f"{own:.2f}", "change": f"{own / native - 1:+.1%}", **row}


def language(name: str, calibration: Path, test: Path, batches: int, windows: int) -> Task:
    if name == "smollm":
        config, params, tokenizer = source.load(SMOLLM)
        logits, dense = jax.jit(functools.partial(decoder.logits, config)), "*:model.layers.*"
    else:
        params, tokenizer = gpt2.load(*["distilbert/distilgpt2"] * (name == "distilgpt2"))
        logits, dense = gpt2.logits, "*:h/*"
    sample = [(window,) for window in read_windows(calibration, tokenizer, _TOKENS, 9 * batches)]
    unseen = read_windows(test, tokenizer, _TOKENS, windows)
    return Task(logits, params, dense, sample[:batches], sample[batches:], unseen, is_text=True)


def images(name: str, folder: Path | None, batches: int, windows: int) -> Task:
    """Every other photograph calibrates, and the rest test."""
    pictures, shape = photos.read(folder), (-1, _IMAGES, photos.SIZE, photos.SIZE, 3)
    sample = [(x,) for x in photos.crops(pictures[1::2], 3 * batches * _IMAGES).reshape(shape)]
    unseen = photos.crops(pictures[::2], windows * _IMAGES).reshape(shape)
    model = {"resnet": resnet, "vit": vit}[name]
    first, spare = sample[:batches], sample[batches:]
    return Task(model.logits, model.load(), ":layer*", first, spare, unseen, is_text=False)


def parser_for(program: str, about: str | None, windows: int) -> argparse.ArgumentParser:
    """The options that choose a `Task`."""
    parser = argparse.ArgumentParser(
        program, description=about, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", choices=["gpt2", "distilgpt2", "smollm", "resnet", "vit"])
    parser.add_argument("--calibration", type=Path, help="a text file to calibrate on")
    parser.add_argument("--test", type=Path, help="a text file to measure on")
    parser.add_argument("--photos", type=Path, help="a folder of images; else scikit-image's")
    parser.add_argument("--batches", type=int, default=16, help="calibration batches for GPTQ")
    parser.add_argument("--windows", type=int, default=windows, help="test batches")
    parser.add_argument("--json", help="also write the rows to this file")
    return parser


def task_for(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Task:
    if min(args.batches, args.windows) < 1:
        parser.error("--batches and --windows must be at least 1")
    if args.model in ("resnet", "vit"):
        return images(args.model, args.photos, args.batches, args.windows)
    if not (args.calibration and args.test):
        parser.error(f"{args.model} needs --calibration and --test")
    return language(args.model, args.calibration, args.test, args.batches, args.windows)
