"""`equalize` keeps any function as it is, and makes those with outliers easier to round."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from jaxquant.models import decoder
from jaxquant.models.config import parse
from jaxquant.ptq import equalize as module
from tests.models.tiny import CONFIGS, random_weights
from tests.ptq.toys import error, normal

K = 16
# One channel is 64 times the others, and the weights that it meets are as much smaller.
LOUD = np.float32([64] + [1] * (K - 1))
X = normal(48, K, seed=7)
PARAMS = {
    "gain": LOUD,
    "bias": LOUD * normal(K, seed=1),
    "rows": LOUD * normal(K, K, seed=2) / 4,
    "a": normal(K, K, seed=3) / LOUD[:, None] / 4,
    "b": normal(K, K, seed=4) / LOUD[:, None] / 4,
}


def normed(p, x):
    return jax.nn.standardize(x) * p["gain"] + p["bias"]


def convolved(p, x):
    y = jax.nn.relu(lax.conv(x.T[None], p["rows"], [1], "SAME"))
    return lax.conv(y, p["a"], [1], "SAME")


def fused(p, x):
    gate, up = jnp.split(x @ p["both"], 2, -1)
    return (jax.nn.silu(gate) * up) @ p["a"]


def stacked(p, x):
    return lax.scan(lambda x, own: (x + normed(own, x) @ own["a"], None), x, p, reverse=True)[0]


def changed(params, result):
    return {name for name in params if not np.array_equal(params[name], result[name])}


def assert_same_function(fn, params, result, x):
    expected = np.asarray(fn(params, x))
    # Each factor rounds twice, and each of a few sums of up to 96 terms rounds anew.
    np.testing.assert_allclose(fn(result, x), expected, atol=200 * 2.0**-24 * abs(expected).max())


KERNELS = {name: np.stack([PARAMS[name].T] * 3, -1) for name in ("rows", "a")}
TWICE = {name: np.stack([x, np.roll(x, 3, 0)]) for name, x in PARAMS.items()}
FOLDED = {
    "norm": (lambda p, x: normed(p, x) @ p["a"], PARAMS, "gain bias a"),
    "siblings": (lambda p, x: (y := normed(p, x)) @ p["a"] + y @ p["b"], PARAMS, "gain bias a b"),
    "relu": (lambda p, x: jax.nn.relu(x @ p["rows"] + p["bias"]) @ p["a"], PARAMS, "rows bias a"),
    "weight first": (lambda p, x: p["a"].T @ normed(p, x).T, PARAMS, "gain bias a"),
    "fused": (fused, PARAMS | {"both": np.hstack([PARAMS["b"], PARAMS["rows"]])}, "both a"),
    "scan": (stacked, TWICE, "gain bias a"),
    "conv": (convolved, KERNELS, "rows a"),
}


def mostly_slow(names, *quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


@pytest.mark.parametrize("name", mostly_slow(FOLDED, "siblings"))
def test_it_keeps_the_function_and_cuts_the_error(name):
    fn, params, expected = FOLDED[name]
    fn = jax.jit(fn)
    result = jq.equalize(fn, "int8", params, iter([(X,)]))

    assert changed(params, result) == set(expected.split())
    assert_same_function(fn, params, result, normal(48, K, seed=8))
    assert error(fn, "int8", result, params, X) < error(fn, "int8", params, params, X) / 4


PINNED = {
    "residual": lambda p, x: (y := normed(p, x)) + y @ p["a"],
    "returned": lambda p, x: ((y := normed(p, x)) @ p["a"], y),
    "gelu": lambda p, x: jax.nn.gelu(x @ p["rows"]) @ p["a"],
    "squared": lambda p, x: ((y := normed(p, x)) * y) @ p["a"],
    "clipped": lambda p, x: jnp.maximum(normed(p, x), 1) @ p["a"],
    "cast to integers": lambda p, x: normed(p, x).astype(int).astype("f4") @ p["a"],
    "tied": lambda p, x: normed(p, x) @ p["a"] + p["a"][jnp.arange(48) % K],
    "gain used again": lambda p, x: normed(p, x) @ p["a"] + p["gain"].sum(),
    "positions": lambda p, x: (x[:8] @ p["rows"] + p["b"][:8]) @ p["a"],
    "in a loop": lambda p, x: lax.fori_loop(0, 2, lambda _, x: normed(p, x) @ p["a"], x),
}


@pytest.mark.parametrize("name", mostly_slow(PINNED, "residual", "positions"))
def test_what_cannot_be_folded_is_left_alone(name):
    with pytest.warns(UserWarning, match="Nothing was equalized"):
        assert not changed(PARAMS, jq.equalize(PINNED[name], "int8", PARAMS, [(X,)]))


@pytest.mark.slow
def test_a_native_sibling_is_compensated_too():
    fn, params, expected = FOLDED["siblings"]
    result = jq.equalize(fn, {"*:a": "int8"}, params, [(X,)])
    assert changed(params, result) == set(expected.split())
    assert_same_function(fn, params, result, X)


@pytest.mark.slow
def test_16_bit_parameters_give_the_same_bits():
    fn, x = FOLDED["relu"][0], X.astype("bfloat16")
    params = {name: jnp.asarray(w, "bfloat16") for name, w in PARAMS.items()}
    result = jq.equalize(fn, "int8", params, [(x,)])
    assert changed(params, result) and {w.dtype for w in result.values()} == {x.dtype}
    np.testing.assert_array_equal(fn(result, x), fn(params, x))


@pytest.mark.slow
def test_a_decoder_is_equalized_through_grouped_attention_and_its_gate():
    record = CONFIGS["qwen3-sliding"] | {"num_hidden_layers": 1, "tie_word_embeddings": True}
    params, tokens = random_weights(record), np.arange(40)
    fn = jax.jit(functools.partial(decoder.logits, parse(record)))
    result = jq.equalize(fn, {"*:*": "int8"}, params, [(tokens,)])

    kept = {
        name.removeprefix("model.").removeprefix("layers.0.")
        for name in params.keys() - changed(params, result)
    }
    vectors = [*(f"{x}_proj.bias" for x in "qko"), "q_norm.weight", "k_norm.weight"]
    assert kept == {"embed_tokens.weight", "norm.weight", *(f"self_attn.{x}" for x in vectors)}
    assert_same_function(fn, params, result, tokens[::-1])


def test_a_wrong_fold_is_caught(monkeypatch):
    monkeypatch.setattr(module.Channels, "_pin", lambda *labels: None)
    with pytest.raises(ValueError, match="outputs changed"):
        jq.equalize(PINNED["returned"], "int8", PARAMS, [(X,)])
