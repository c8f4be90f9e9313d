"""The kernels read a cache where it lies, in the layouts that models give it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxquant as jq
from tests.core.oracle import assert_close, normal

slow = pytest.mark.slow


def attend(q, keys, values, at):
    """Over (batch, time, head, width), with three queries for each head."""
    scores = jnp.einsum("bhgd,bthd->bhgt", q, keys)
    weights = jax.nn.softmax(jnp.where(jnp.arange(keys.shape[1]) <= at, scores, -jnp.inf))
    return jnp.einsum("bhgt,bthd->bhgd", weights, values)


def layers(cache, q, new, at):
    def layer(cache, i):
        cache = [lax.dynamic_update_slice(x, new, (i, 0, at, 0, 0)) for x in cache]
        return cache, attend(q, cache[0][i], cache[1][i], at)

    return lax.scan(layer, cache, jnp.arange(2))


def by_head(cache, q, new, at):
    """Over (layer, batch, head, time, width), of which only the first positions are read."""
    cache = [lax.dynamic_update_slice(x, new.swapaxes(2, 3), (1, 0, 0, at, 0)) for x in cache]
    return cache, attend(q, *(x[1, :, :, :30].swapaxes(1, 2) for x in cache), at)


def decorated(f, spec="native", backend="cpu"):
    plan = jq.Plan(spec, keep_quantized=True, weights=None, backend=backend)
    return jq.with_precision(plan)(jax.jit(f, donate_argnums=0))


@pytest.mark.parametrize(
    ("f", "format", "spec", "width"),
    [
        (layers, "int8", "native", 40),
        pytest.param(layers, "int4/32", "native", 64, marks=slow),
        pytest.param(by_head, "fp8", "native", 72, marks=slow),
        pytest.param(layers, "int8", "int8", 64, marks=slow),
    ],
)
def test_attention_over_a_cache(f, format, spec, width):
    q, new = normal(0, 2, 2, 3, width) / 8, normal(1, 1, 2, 1, 2, width)

    def cache(filler):
        floats = [normal(seed, 2, 2, 37, 2, width) for seed in (2, 3)]
        for x in floats:
            x[:, :, 21:] = filler
        return [jq.quantize(x.swapaxes(2, 3) if f is by_head else x, format) for x in floats]

    run = decorated(f, spec)
    y = run(cache(0), q, new, 20)[1]
    assert_array_equal(run(cache(np.nan), q, new, 20)[1], y)
    if spec == "native":
        assert_close(y, f(jq.dequantize(cache(0)), q, jq.quantize(new, format).dequantize(), 20)[1])
    else:
        assert_close(y, decorated(f, spec, "xla")(cache(0), q, new, 20)[1], roundings=8)


def test_no_part_of_a_cache_is_copied():
    floats = jax.ShapeDtypeStruct((2, 1, 4096, 2, 128), jnp.float32)
    one = jax.eval_shape(lambda x: jq.quantize(x, "int8"), floats)
    args = [one, one], normal(0, 1, 2, 3, 128), normal(1, 1, 1, 1, 2, 128), 20
    memory = decorated(layers).lower(*args).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2 * one.nbytes
    # Less than one head's codes. Scores and scales take a float for each position.
    assert memory.temp_size_in_bytes < 4096 * 128


@slow
def test_attention_reads_a_bias_whose_keys_are_not_adjacent():
    def f(q, k, v, bias):
        return jax.nn.softmax(q @ k.mT + bias.T) @ v

    args = [normal(0, 2, 5, 32) / 8, normal(1, 2, 37, 32), normal(2, 2, 37, 32), normal(3, 37, 5)]
    plan = jq.Plan("f32", weights=None, backend="cpu")
    assert jq.contractions(f, plan, *args)[0].note.startswith("one kernel")
    assert_close(jq.with_precision(plan)(f)(*args), f(*args))
