"""SmolLM2-135M beside llama.cpp on the same cores: reading a prompt, and generating after it.

llama.cpp runs with and without flash attention, and each ratio is over the faster of the two. Its
cache is float16. KL is that of the prediction after the prompt from float32's, in nats.
"""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.accuracy_tasks import divergence
from benchmarks.comparison import megabytes
from benchmarks.timing import Row, cores, installed, race, spread
from examples.smollm import chat
from jaxquant.models import decoder, source
from jaxquant.models.config import Config

PEERS = {"int8": "Q8_0", chat.FOUR_BITS: "Q4_0"}
PROMPTS, GENERATED = (256, 2048), 32
_TEXT = (
    "A matrix product spends most of its time moving numbers, so smaller numbers make it faster. "
    "The price is rounding, which a network survives better than one would expect. "
)

# From some tokens, and how many came before them, to the logits after them.
Feed = Callable[[np.ndarray, int], np.ndarray]


def _generate(feed: Feed, start: int) -> int:
    token = 0
    for position in range(start, start + GENERATED):
        token = int(feed(np.array([token], np.int32), position).argmax())
    return token


def _beside(spec: str, config: Config, params: Any, prompt: np.ndarray, rounds: int) -> list[Row]:
    """Each side's cache has room for the prompt and what follows it."""
    capacity, feeds, facts, peers = len(prompt) + GENERATED, dict[str, Feed](), {}, []
    for cache in chat.CACHES:
        writer = chat.Writer(config, params, chat.plan_of(spec, cache), capacity, cache)
        feeds[name := f"{spec}, {cache} cache"] = writer.read
        facts[name] = {"weights MB": megabytes(writer.params)}

    with contextlib.ExitStack() as stack:
        if installed("gguf", "llama_cpp"):
            from benchmarks.llama import Llama, write_gguf

            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
            write_gguf(path, config, params, PEERS[spec])
            for flash in (False, True):
                llama = Llama(path, capacity, cores(), flash)
                stack.callback(llama.close)
                peers.append(name := f"llama.cpp {PEERS[spec]}" + ", flash attention" * flash)
                feeds[name], facts[name] = llama.feed, {"weights MB": path.stat().st_size / 1e6}

        reading = {name: functools.partial(feed, prompt, 0) for name, feed in feeds.items()}
        writing = {n: functools.partial(_generate, feed, len(prompt)) for n, feed in feeds.items()}
        works = {
            f"reading {len(prompt)} tokens": (reading, len(prompt)),
            f"generating after {len(prompt)}": (writing, GENERATED),
        }
        rows = []
        for work, (runs, count) in works.items():
            times = race(runs, rounds * (4 if runs is writing else 1))  # Its samples are short.
            best = min((times[name] for name in peers), key=lambda t: t.median, default=None)
            for name, time in times.items():
                row = {"work": work, "candidate": name}
                row |= {"tokens/s": count / time.median, "spread": spread(time)}
                row |= {"over llama.cpp": time.speedup_over(best)} if best else {}
                rows.append(row | facts[name])
        if len(prompt) == PROMPTS[0]:
            native = jax.jit(decoder.logits, static_argnums=0)(config, params, prompt)[-1]
            errors = {name: float(divergence(run(), native)) for name, run in reading.items()}
            rows = [row | {"KL": errors[row["candidate"]]} for row in rows]
    return rows


def measure(rounds: int) -> list[Row]:
    config, params, tokenizer = source.load(chat.REPOSITORY)
    text = np.array(tokenizer.encode(_TEXT).ids, np.int32)
    prompts = [np.resize(text, length) for length in PROMPTS]
    return [row for p in prompts for s in PEERS for row in _beside(s, config, params, p, rounds)]
