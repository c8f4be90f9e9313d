"""Perplexity and generation, for any decorated or undecorated GPT-2."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from examples.gpt2 import model

# Far more characters than any token has, so that only the start of a large file is tokenized.
_CHARACTERS_PER_TOKEN = 64


def _with_bar(steps: Iterable[Any], title: str) -> Iterable[Any]:
    from tqdm import tqdm

    return tqdm(steps, title, leave=False)


def read_windows(path: str | Path, tokenizer: Any, length: int, count: int) -> np.ndarray:
    """The first `count` windows of `length` tokens; fewer or shorter if the text is short."""
    raw = Path(path).read_bytes()
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    ids = tokenizer.encode(text[: length * count * _CHARACTERS_PER_TOKEN]).ids
    if len(ids) < 2:
        raise ValueError(f"{path} holds {len(ids)} tokens, but perplexity needs at least 2.")
    length = min(length, len(ids))
    count = min(count, len(ids) // length)
    return np.array(ids[: length * count], np.int32).reshape(count, length)


def score(
    losses: Mapping[str, Callable[[np.ndarray], jax.Array]], windows: np.ndarray
) -> dict[str, tuple[float, float]]:
    """Each candidate's perplexity and tokens per second. They take turns on each window."""
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in losses}
    for loss in _with_bar(losses.values(), "compiling"):
        jax.block_until_ready(loss(windows[0]))
    for window in _with_bar(windows, "windows"):
        for name, loss in losses.items():
            start = time.perf_counter()
            runs[name].append((float(loss(window)), time.perf_counter() - start))
    return {
        name: (math.exp(np.mean(values)), windows.shape[1] / float(np.median(seconds)))
        for name, (values, seconds) in ((n, zip(*r, strict=True)) for n, r in runs.items())
    }


def generate(
    step: Callable[..., Any], params: Any, prompt: np.ndarray, count: int
) -> tuple[list[int], float]:
    """Greedy continuation with a key-value cache: the tokens, and tokens per second."""
    cache = model.empty_cache(params, len(prompt) + count)
    tokens, seconds, start, feed = [], [], 0, jax.numpy.asarray(prompt)
    for _ in _with_bar(range(count), "generating"):
        began = time.perf_counter()
        (feed, cache), start = step(params, feed, cache, start), start + len(feed)
        tokens.append(int(feed[0]))
        seconds.append(time.perf_counter() - began)
    # The first two steps compile.
    return tokens, 1 / float(np.median(seconds[2:] or seconds[-1:]))
