"""Products with both operands prepared on each call, beside float32, bare int8 and the peers."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxquant as jq
from benchmarks.comparison import Candidate, compare, product_error
from benchmarks.timing import Row, installed, publish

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
    a, b = jnp.asarray(np.random.default_rng(0).normal(size=(2, size, size)), jnp.float32)
    functions: dict[str, Callable[..., Any]] = {
        "float32": functools.partial(jnp.matmul, precision="highest"),
        **{spec: jq.with_precision(spec)(jnp.matmul) for spec in specs},
    }
    peers = {"Qwix int8": ("qwix", _qwix), "AQT int8": ("aqt", _aqt)}
    functions |= {name: f for name, (module, f) in peers.items() if installed(module)}
    candidates = {name: Candidate.compiled(f, a, b) for name, f in functions.items()}
    codes = [(20 * x).astype(jnp.int8) for x in (a, b)]
    candidates["bare int8 product"] = Candidate.compiled(_bare, *codes, comparable=False)
    return compare(f"{size}³", candidates, product_error(a, b), rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--json", help="also write the figures to this file")
    args = parser.parse_args()
    publish(measure(args.size), args.json)
