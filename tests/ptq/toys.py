"""Small models, and data for them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxquant as jq

WIDTH = 32


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def block(x, w):
    return jnp.tanh(x @ w)


def scanned(p, x):
    return lax.scan(lambda x, w: (block(x, w), None), x, p["w"])[0]


def indexed(p, x):
    return lax.fori_loop(0, len(p["w"]), lambda i, x: block(x, jnp.asarray(p["w"])[i]), x)


def unrolled(p, x):
    for i in range(len(p["w"])):
        x = jax.jit(block)(x, p["w"][i])
    return x


def stack(depth):
    return {"w": normal(depth, WIDTH, WIDTH, seed=1) / np.float32(WIDTH**0.5)}


def inputs(count, rows=128, seed=10):
    """Batches with a few strong directions."""
    basis = normal(8, WIDTH, seed=99) / 3
    return [
        (normal(rows, 8, seed=seed + i) @ basis + 0.1 * normal(rows, WIDTH, seed=1000 + seed + i),)
        for i in range(count)
    ]


def error(fn, plan, small, params, x):
    exact = fn(params, x)
    return np.linalg.norm(jq.with_precision(plan)(fn)(small, x) - exact) / np.linalg.norm(exact)


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)
