"""GPT-2 with one format in its dense layers: its speed at reading and at writing.

The error is that of its perplexity.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.comparison import megabytes
from benchmarks.prepared import FORMATS
from benchmarks.timing import Row, race, spread
from examples.gpt2 import measure as gpt2
from examples.gpt2 import model

_WINDOWS, _TOKENS, _CACHED = 4, 512, 64


def _next_token(step: Callable[..., Any], params: Any) -> Callable[[], Any]:
    """One step of generation, always at the last position of a short cache."""
    cache, token = model.empty_cache(params, _CACHED), np.zeros(1, np.int32)

    def run() -> Any:
        nonlocal cache
        result, cache = step(params, token, cache, _CACHED - 1)
        return result

    return run


def measure(text: Path, rounds: int) -> list[Row]:
    params, tokenizer = model.load()
    windows = gpt2.read_windows(text, tokenizer, _TOKENS, _WINDOWS)
    models = {"native": (lambda fn: fn, params)}
    everywhere = jq.with_precision({"*head*": "native", "*": "int8"})
    models["int8 but for the head, rounded on each call"] = everywhere, params
    for spec in FORMATS:
        plan = {"*:h/*": spec}
        small = jq.quantize_weights(model.loss, plan, params, windows[0])
        models[spec] = jq.with_precision(plan), small

    losses = {name: functools.partial(wrap(model.loss), p) for name, (wrap, p) in models.items()}
    perplexity = {n: math.exp(np.mean(list(map(loss, windows)))) for n, loss in losses.items()}
    reading = race({name: functools.partial(f, windows[0]) for name, f in losses.items()}, rounds)
    steps = {name: _next_token(wrap(model.step), p) for name, (wrap, p) in models.items()}
    writing = race(steps, rounds, 0.2)
    return [
        {
            "work": f"GPT-2, {windows.shape[1]} tokens",
            "candidate": name,
            "perplexity": perplexity[name],
            "error": abs(perplexity[name] / perplexity["native"] - 1),
            "weights MB": megabytes(own),
            "ms": reading[name].median * 1e3,
            "spread": spread(reading[name]),
            "speed-up": reading[name].speedup_over(reading["native"]),
            "generating, ms": writing[name].median * 1e3,
            "generating, spread": spread(writing[name]),
            "generating, speed-up": writing[name].speedup_over(writing["native"]),
        }
        for name, (_, own) in models.items()
    ]


def custom(rounds: int) -> list[Row]:
    """What it costs to hand every product to a user's function, which here changes nothing."""
    params, _ = model.load()
    tokens = np.random.default_rng(0).integers(50_000, size=_TOKENS, dtype=np.int32)
    losses = {
        "native": jax.jit(model.loss),
        "custom(jnp.matmul)": jq.with_precision(jq.custom(jnp.matmul))(jax.jit(model.loss)),
    }
    times = race({name: functools.partial(f, params, tokens) for name, f in losses.items()}, rounds)
    return [
        {
            "work": f"GPT-2, {_TOKENS} tokens",
            "candidate": name,
            "ms": own.median * 1e3,
            "spread": spread(own),
            "speed-up": own.speedup_over(times["native"]),
        }
        for name, own in times.items()
    ]
