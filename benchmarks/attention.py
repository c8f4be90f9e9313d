"""Attention alone, as `jax.nn.dot_product_attention` writes it: a prompt, and one step after it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.timing import Row, race, spread

_HEADS, _WIDTH = 8, 64


def _causal(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def _step(q: jax.Array, k: jax.Array, v: jax.Array, written: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=written)


def _rows(work: str, fn: Any, args: list[jax.Array], rounds: int) -> list[Row]:
    runs = {"native": jax.jit(fn)}
    runs |= {spec: jq.with_precision(spec, weights=None)(fn) for spec in ("f32", "int8")}
    programs = {name: run.lower(*args).compile() for name, run in runs.items()}
    times = race({name: functools.partial(p, *args) for name, p in programs.items()}, rounds)
    native = programs["native"](*args)
    return [
        {
            "work": work,
            "candidate": name,
            "ms": 1e3 * times[name].median,
            "spread": spread(times[name]),
            "speed-up": times[name].speedup_over(times["native"]),
            "error": float(jnp.linalg.norm(program(*args) - native) / jnp.linalg.norm(native)),
            "workspace MB": program.memory_analysis().temp_size_in_bytes / 1e6,
        }
        for name, program in programs.items()
    ]


def measure(size: int, rounds: int) -> list[Row]:
    """With `2 * size` tokens, and then one query in a cache of that many, full and nearly empty."""
    shape = 3, 2 * size, _HEADS, _WIDTH
    q, k, v = jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))[:, None]
    rows = _rows(f"causal, {2 * size} tokens", _causal, [q, k, v], rounds)
    for written in (2 * size, size // 8):
        work = f"one query, {written} of {2 * size} slots written"
        rows += _rows(work, _step, [q[:, :1], k, v, jnp.array([written])], rounds)
    return rows
