"""Products with both operands prepared on each call, beside float32, bare int8 and the peers."""

import argparse
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxquant as jq
from benchmarks.timing import Row, publish, race

_DIMS = (((1,), (0,)), ((), ()))


def _qwix(a: jax.Array, b: jax.Array) -> jax.Array:
    import qwix

    lhs = qwix.quantize(a, jnp.int8, channelwise_axes=[0])
    return qwix.dot_general(lhs, qwix.quantize(b, jnp.int8, channelwise_axes=[1]), _DIMS)


def _aqt(a: jax.Array, b: jax.Array) -> jax.Array:
    from aqt.jax.v2 import config

    return config.config_v4(fwd_bits=8)(a, b, _DIMS)


def _bare(a: jax.Array, b: jax.Array) -> jax.Array:
    return lax.dot_general(a, b, _DIMS, preferred_element_type=jnp.int32)


def measure(size: int = 2048, rounds: int = 9, specs: Sequence[str] = ("int8",)) -> list[Row]:
    a, b = np.random.default_rng(0).normal(size=(2, size, size)).astype(np.float32)
    exact = a[:64].astype(np.float64) @ b
    functions: dict[str, Callable[..., Any]] = {
        "float32": functools.partial(jnp.matmul, precision="highest"),
        **{spec: jq.with_precision(spec)(jnp.matmul) for spec in specs},
    }
    peers = {"Qwix int8": ("qwix", _qwix), "AQT int8": ("aqt", _aqt)}
    functions |= {
        name: f for name, (module, f) in peers.items() if importlib.util.find_spec(module)
    }
    operands = dict.fromkeys(functions, (jnp.asarray(a), jnp.asarray(b)))
    functions["bare int8 product"] = _bare
    operands["bare int8 product"] = (jnp.asarray(20 * a, jnp.int8), jnp.asarray(20 * b, jnp.int8))

    compiled = {name: jax.jit(f).lower(*operands[name]).compile() for name, f in functions.items()}
    runs = {name: functools.partial(f, *operands[name]) for name, f in compiled.items()}
    times, rows = race(runs, rounds), []
    for name, run in runs.items():
        row = {
            "work": f"{size}³",
            "candidate": name,
            "ms": times[name].median * 1e3,
            "spread": times[name].spread,
            "speed-up": times[name].speedup_over(times["float32"]),
            "workspace MB": compiled[name].memory_analysis().temp_size_in_bytes / 1e6,
        }
        if functions[name] is not _bare:
            row["error"] = float(np.linalg.norm(run()[:64] - exact) / np.linalg.norm(exact))
        rows.append(row)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--json", help="also write the figures to this file")
    args = parser.parse_args()
    publish(measure(args.size), args.json)
