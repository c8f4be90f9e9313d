"""Serving: generating over a long cache, and one token through a few experts of many."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.comparison import Candidate, compare, megabytes, relative_error
from benchmarks.timing import Row, race
from examples.smollm import cached, model

CACHES = ("int8", "fp8", "int4/32")
# SmolLM2-135M's sizes.
_LAYERS, _WIDTH, _HIDDEN, _KV_WIDTH, _VOCABULARY = 30, 576, 1536, 192, 49152
_STEPS = 8


def quantized(cache: cached.Cache, format: str) -> Any:
    """A scale for each token and head. This model keeps its keys transposed."""
    return [(jq.quantize(k, format, axis=1), jq.quantize(v, format, axis=2)) for k, v in cache]


def _random_model(layers: int, vocabulary: int) -> model.Params:
    """Speed does not depend on the values, so nothing is downloaded."""
    rng = np.random.default_rng(0)

    def matrix(rows: int, k: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal((rows, k), np.float32) * k**-0.5)

    def layer() -> model.Params:
        norms = {f"{name}_layernorm": jnp.ones(_WIDTH) for name in ("input", "post_attention")}
        attention = {"qkv_proj": (_WIDTH + 2 * _KV_WIDTH, _WIDTH), "o_proj": (_WIDTH, _WIDTH)}
        mlp = {"gate_up_proj": (2 * _HIDDEN, _WIDTH), "down_proj": (_WIDTH, _HIDDEN)}
        return norms | {name: matrix(*shape) for name, shape in (attention | mlp).items()}

    return {
        "embed_tokens": matrix(vocabulary, _WIDTH),
        "layers": [layer() for _ in range(layers)],
        "norm": jnp.ones(_WIDTH),
        "frequencies": jnp.asarray(1e5 ** -np.linspace(0, 1, 32, endpoint=False), jnp.float32),
    }


class _Generating:
    """Writes the last `_STEPS` slots of a donated cache, again and again."""

    def __init__(self, plan: jq.Plan, params: Any, cache: Any, length: int) -> None:
        self.args, self.cache, self.start = (params, jnp.int32(0)), cache, length - _STEPS
        generate = jq.with_precision(plan)(cached.generate)
        self.program = generate.lower(*self.args, cache, self.start, _STEPS).compile()

    def __call__(self) -> jax.Array:
        tokens, self.cache = self.program(*self.args, self.cache, self.start)
        return tokens


def generation(size: int, rounds: int) -> list[Row]:
    """SmolLM2's architecture with `2 * size` tokens cached, and then with a quarter of them."""
    share = min(size / 2048, 1)
    floats = _random_model(max(int(_LAYERS * share), 1), int(_VOCABULARY * share))
    plan = jq.Plan({"*_proj": "w4a8", "head*": "w4a8"})
    example = np.zeros(1, np.int32), cached.empty_cache(floats, _STEPS), 0
    params, rng, rows = jq.quantize_weights(cached.step, plan, floats, *example), np.random, []
    for length, formats in ((2 * size, CACHES), (size // 2, CACHES[:1])):
        one = [
            rng.default_rng(1).normal(size=x.shape) for x in cached.empty_cache(floats, length)[0]
        ]
        full = [tuple(jnp.array(x, jnp.float32) for x in one) for _ in floats["layers"]]
        caches = {"float32": full} | {format: quantized(full, format) for format in formats}
        runs = {name: _Generating(plan, params, cache, length) for name, cache in caches.items()}
        times = race(runs, rounds)
        rows += [
            {
                "work": f"generating, {length} tokens cached, w4a8",
                "candidate": f"{name} cache",
                "tokens/s": _STEPS / times[name].median,
                "spread": times[name].spread,
                "speed-up": times[name].speedup_over(times["float32"]),
                "cache MB": megabytes(run.cache),
                "workspace MB": run.program.memory_analysis().temp_size_in_bytes / 1e6,
            }
            for name, run in runs.items()
        ]
    return rows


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
