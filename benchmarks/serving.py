"""Serving: generating over a long cache, and one token through a few experts of many."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.comparison import Candidate, compare, megabytes, relative_error
from benchmarks.timing import Row, race, spread
from examples.smollm import chat
from jaxquant.models import decoder
from jaxquant.models.config import Config, parse

CACHES = ("int8", "fp8", "int4/32")
_STEPS = 8


def _random_model(share: float) -> tuple[Config, dict[str, jax.Array]]:
    """A share of SmolLM2-135M's layers and words. Speed does not depend on the values."""
    record = {"model_type": "llama", "hidden_size": 576, "intermediate_size": 1536}
    record |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    record |= {"num_hidden_layers": max(int(30 * share), 1), "vocab_size": int(49152 * share)}
    config, normal = parse(record), np.random.default_rng(0).standard_normal
    shapes = config.shapes().items()
    return config, {n: jnp.asarray(normal(s, np.float32) * s[-1] ** -0.5) for n, s in shapes}


class _Generating:
    """Writes the last `_STEPS` slots of a donated cache, again and again."""

    def __init__(self, step: Any, params: Any, cache: Any, length: int) -> None:
        self.args, self.cache, self.length = (params, jnp.zeros(1, "int32")), cache, length
        self.program = step.lower(*self.args, cache, np.int32(0)).compile()

    def __call__(self) -> jax.Array:
        for start in range(self.length - _STEPS, self.length):
            logits, self.cache = self.program(*self.args, self.cache, np.int32(start))
        return logits


def generation(size: int, rounds: int) -> list[Row]:
    """SmolLM2's architecture with `2 * size` tokens cached."""
    (config, floats), length = _random_model(min(size / 2048, 1)), 2 * size
    plan, step = chat.plan_of("w4a8"), chat.step_of(config)
    example = np.zeros(1, np.int32), decoder.empty_cache(config, 1), 0
    params, rng = jq.quantize_weights(step, plan, floats, *example), np.random.default_rng(1)
    one = rng.standard_normal((config.kv_heads, length, config.head_width), np.float32)
    runs = {}
    for format in ("float32", *CACHES):
        kept = jnp.asarray(one) if format == "float32" else jq.quantize(one, format)
        cache = jax.tree.map(jnp.copy, [(kept, kept)] * config.depth)
        runs[format] = _Generating(jq.with_precision(plan)(step), params, cache, length)
    times = race(runs, rounds)
    return [
        {
            "work": f"generating, {length} tokens cached, w4a8",
            "candidate": f"{name} cache",
            "tokens/s": _STEPS / times[name].median,
            "spread": spread(times[name]),
            "speed-up": times[name].speedup_over(times["float32"]),
            "cache MB": megabytes(run.cache),
            "workspace MB": run.program.memory_analysis().temp_size_in_bytes / 1e6,
        }
        for name, run in runs.items()
    ]


def experts(size: int, rounds: int) -> list[Row]:
    """One token through 2 of 64 experts, beside a model that has only those two."""
    rng, chosen = np.random.default_rng(0), np.array([41, 7])
    w = jnp.asarray(rng.standard_normal((64, size // 2, size // 2), np.float32))
    x = jnp.asarray(rng.standard_normal(size // 2, np.float32))
    error = relative_error(np.asarray(x, np.float64) @ np.asarray(w[chosen], np.float64))

    def dense(w: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.einsum("k,ekn->en", x, w)

    def routed(w: jax.Array, x: tuple[jax.Array, jax.Array]) -> jax.Array:
        return dense(w[x[1]], x[0])

    rows: list[Row] = []
    for spec in ("int8", "w4a16"):
        candidates = {
            "two dense experts": Candidate.prepared(dense, spec, w[chosen], x),
            "2 of 64 experts": Candidate.prepared(routed, spec, w, (x, jnp.asarray(chosen))),
        }
        rows += compare(f"one token, {spec}", candidates, error, rounds)
    return rows


def measure(size: int, rounds: int) -> list[Row]:
    return generation(size, rounds) + experts(size, rounds)
