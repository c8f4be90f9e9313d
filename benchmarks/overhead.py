"""What the decorator adds to a warm call, and to the compilation of an unrolled model."""

import argparse
import functools
import time
from typing import Any

import jax
import jax.numpy as jnp

import jaxquant as jq
from benchmarks.timing import Row, Timing, publish, race, spread

_WIDTH = 256


def _layers(depth: int) -> list[dict[str, jax.Array]]:
    shapes = {"up": (_WIDTH, 4 * _WIDTH), "down": (4 * _WIDTH, _WIDTH), "gain": (_WIDTH,)}
    return [{name: jnp.ones(shape) for name, shape in shapes.items()} for _ in range(depth)]


def _model(layers: Any, x: jax.Array) -> jax.Array:
    for layer in layers:
        normed = jax.nn.standardize(x) * layer["gain"]
        x = x + jax.nn.gelu(normed @ layer["up"]) @ layer["down"]
    return x


def warm_calls() -> list[Row]:
    """A tiny product, so that the call itself is all there is to time."""

    def tiny(params: list[jax.Array], x: jax.Array) -> jax.Array:
        return x @ params[0]

    rows, int8, x = [], jq.with_precision("int8"), jnp.ones((2, 2))
    functions = {
        "jit": jax.jit(tiny),
        "decorated jit": int8(jax.jit(tiny)),
        "decorated": int8(tiny),
    }
    for leaves in (1, 150):
        params = [jnp.ones((2, 2)) for _ in range(leaves)]
        times = race({name: functools.partial(f, params, x) for name, f in functions.items()}, 15)
        for name, timing in times.items():
            row: dict[str, Any] = {"work": f"warm call, {leaves} leaves", "candidate": name}
            added = timing.median - times["jit"].median
            row |= {"µs": timing.median * 1e6, "spread": spread(timing), "added µs": added * 1e6}
            rows.append(row)
    return rows


def prepared_trees(weights: int = 211) -> list[Row]:
    """Passing a small language model's weights to a jitted function that does nothing."""
    small = [jq.quantize(jnp.full((32, 2), i + 1.0), "int4/32", axis=0) for i in range(weights)]
    trees = {
        "their codes and scales": [(w.codes, w.scale) for w in small],
        "QArrays": small,
        "float arrays": [jnp.ones((32, 2)) for _ in small],
    }
    idle = jax.jit(lambda tree: jnp.zeros(()), keep_unused=True)
    times = race({name: functools.partial(idle, tree) for name, tree in trees.items()}, 15)
    work = f"passing {weights} weights"
    return [
        {"work": work, "candidate": name, "µs": timing.median * 1e6, "spread": spread(timing)}
        for name, timing in times.items()
    ]


def compilations(depths: tuple[int, ...] = (12, 24, 48)) -> list[Row]:
    """Tracing, lowering and compiling from cold caches."""

    def seconds(wrap: Any, *args: Any) -> float:
        jax.clear_caches()
        start = time.perf_counter()
        wrap(jax.jit(_model)).lower(*args).compile()
        return time.perf_counter() - start

    rows, wraps = [], (lambda f: f, jq.with_precision("int8"))
    for depth in depths:
        args = _layers(depth), jnp.ones((64, _WIDTH))
        turns = [[seconds(wrap, *args) for wrap in wraps] for _ in range(3)]
        native, ours = map(Timing, zip(*turns, strict=True))
        row = {"work": f"compiling {depth} layers", "candidate": "int8", "spread": spread(ours)}
        ratio = native.speedup_over(ours)
        rows.append(row | {"s": ours.median, "native s": native.median, "times native": ratio})
    return rows


def measure() -> list[Row]:
    return warm_calls() + prepared_trees() + compilations()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", help="also write the figures to this file")
    publish(measure(), parser.parse_args().json)
