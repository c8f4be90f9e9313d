"""GPTQ, against the published algorithm in NumPy and against rounding to nearest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from tests.pairs import slow

K, N = 80, 12


def layer(p, x):
    return x @ p["w"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def correlated(rows, seed=0):
    """Inputs with a few strong directions, in which errors can make up for one another."""
    return normal(rows, 8, seed=seed + 1) @ normal(8, K, seed=99) + 0.1 * normal(rows, K, seed=seed)


PARAMS, X = {"w": normal(K, N, seed=7)}, correlated(256)


def error(fn, spec, small, params, x):
    exact = fn(params, x)
    return np.linalg.norm(jq.with_precision(spec)(fn)(small, x) - exact) / np.linalg.norm(exact)


def published(w, x, ordered):
    """Frantar et al.'s update, with the inverse Hessian, for int4 with a scale for each column."""
    w, hessian = w.astype(float), x.T.astype(float) @ x
    scale, codes = np.abs(w).max(0) / 7, np.zeros(w.shape)
    inverse = np.linalg.inv(hessian + 0.01 * np.diag(hessian).mean() * np.eye(len(w)))
    for i in np.argsort(-np.diag(hessian)) if ordered else range(len(w)):
        codes[i] = np.clip(np.rint(w[i] / scale), -7, 7)
        w = w - np.outer(inverse[i], (w[i] - codes[i] * scale) / inverse[i, i])
        inverse = inverse - np.outer(inverse[i], inverse[i]) / inverse[i, i]
    return codes


@pytest.mark.parametrize("ordered", [False, True])
def test_the_codes_are_those_of_the_published_algorithm(ordered):
    batches = iter([(X[:100],), (X[100:],)])
    small = jq.gptq(layer, "w=int4", PARAMS, batches, ordered=ordered, clip=False)
    np.testing.assert_array_equal(small["w"].unpacked().T, published(PARAMS["w"], X, ordered))


@pytest.mark.parametrize(
    "format",
    [
        "uint3/32",
        "nvfp4",
        *slow("int4/8x32", "mxfp4", "nf4", "int4/32+smooth+rotate", "u4/16:offset"),
    ],
)
def test_it_halves_the_error_of_nearest_on_new_inputs_at_the_same_size(format):
    spec, new = f"w={format}", correlated(256, seed=5)
    small, nearest = (
        jq.gptq(layer, spec, PARAMS, [(X,)]),
        jq.quantize_weights(layer, spec, PARAMS, X),
    )
    assert small["w"].nbytes == nearest["w"].nbytes
    assert error(layer, spec, small, PARAMS, new) < error(layer, spec, nearest, PARAMS, new) / 2


def test_under_mse_scales_the_search_also_tries_larger_ones():
    w, x = normal(K, N), np.eye(K, dtype=np.float32)
    rounded = jq.gptq(layer, "w=nvfp4:mse", {"w": w}, [(x,)])["w"].dequantize()
    # With uncorrelated inputs nothing is made up for, and the search holds the rule's five scales.
    assert np.linalg.norm(rounded - w) <= np.linalg.norm(
        jq.quantize(w, "nvfp4:mse", axis=0).dequantize() - w
    )


def test_the_clipping_search_finds_each_blocks_best_scale():
    w, x = normal(K, N), np.eye(K, dtype=np.float32)
    rounded = jq.gptq(layer, "w=int3/40", {"w": w}, [(x,)])["w"].dequantize()
    parts = w.reshape(2, 40, N)
    steps = np.linspace(1, 0.55, 16)[:, None, None, None] * np.abs(parts).max(1, keepdims=True) / 3
    costs = np.square(np.clip(np.rint(parts / steps), -3, 3) * steps - parts).sum(2)
    found = np.square(rounded - w).reshape(2, 40, N).sum(1)
    np.testing.assert_allclose(found, costs.min(0), rtol=1e-4)
    assert costs.min(0).sum() < 0.9 * costs[0].sum(), "inputs are too easy"


def test_a_weight_on_the_left_gets_the_same_codes():
    left = jq.gptq(lambda p, x: p["w"] @ x.T, "w=int4", {"w": PARAMS["w"].T}, [(X,)], clip=False)
    np.testing.assert_array_equal(left["w"].unpacked().T, published(PARAMS["w"], X, True))


@pytest.mark.parametrize(
    ("walk", "memory"), [("scan", 1), ("batched", 2**30), *slow(("index", 2**30), ("unrolled", 1))]
)
def test_each_stacked_layer_is_fitted_to_its_own_inputs(walk, memory):
    def model(p, xs):
        if walk == "scan":
            return lax.map(lambda pair: pair[1] @ pair[0], (p["w"], xs))
        if walk == "index":
            return lax.map(lambda i: xs[i] @ p["w"][i], jnp.arange(2))
        return xs @ p["w"] if walk == "batched" else [xs[i] @ p["w"][i] for i in range(2)]

    w, xs = normal(2, K, N), np.stack([X, X[:, ::-1] * 3])
    small = jq.gptq(model, "w=int4", {"w": w}, iter([(xs,)]), clip=False, memory=memory)
    expected = [published(w[i], xs[i], True).T for i in range(2)]
    np.testing.assert_array_equal(small["w"].unpacked().reshape(2, N, K), expected)


def test_a_shared_weight_serves_all_of_its_sites():
    def twice(p, x):
        return x[:100] @ p["w"], x[100:] @ p["w"]

    small = jq.gptq(twice, "w=int4", PARAMS, [(X,)], clip=False)
    np.testing.assert_array_equal(small["w"].unpacked().T, published(PARAMS["w"], X, True))


@pytest.mark.slow
@pytest.mark.parametrize("sequential", [False, True])
def test_one_array_under_two_keys_serves_the_sites_of_both(sequential):
    def twice(p, x):
        return x[:100] @ p["a"], x[100:] @ p["b"]

    params = dict.fromkeys("ab", PARAMS["w"])
    small = jq.gptq(twice, "w=int4", params, [(X,)], clip=False, sequential=sequential)
    assert small["a"] is small["b"]
    np.testing.assert_array_equal(small["a"].unpacked().T, published(PARAMS["w"], X, True))


@pytest.mark.slow
def test_one_array_under_two_keys_is_smoothed_for_both():
    def twice(p, x):
        return x[:100] @ p["a"], x[100:] @ p.get("b", p["a"])

    x = X * np.where(np.arange(256)[:, None] < 100, 1, np.float32([100] + [1] * (K - 1)))
    tied, shared = (
        jq.gptq(twice, "int8+smooth", dict.fromkeys(keys, PARAMS["w"]), [(x,)])["a"]
        for keys in ("ab", "a")
    )
    np.testing.assert_array_equal(tied.balance, shared.balance)


@pytest.mark.slow
def test_each_gathered_expert_is_fitted_to_its_own_tokens():
    def experts(p, x, chosen):
        return jnp.einsum("tk,tkn->tn", x, p["w"][chosen])

    w, chosen = normal(2, K, N), np.arange(256) % 2
    small = jq.gptq(experts, "w=int4", {"w": jnp.asarray(w)}, [(X, chosen)], clip=False)
    expected = [published(w[i], X[i::2], True).T for i in range(2)]
    np.testing.assert_array_equal(small["w"].unpacked(), expected)


def test_a_later_batch_that_needs_a_larger_unit():
    x = np.vstack([X[:100] * np.float32(2.0**-80), X[100:]])
    small = jq.gptq(layer, "w=int4", PARAMS, [(x[:100],), (x[100:],)], clip=False)
    np.testing.assert_array_equal(small["w"].unpacked().T, published(PARAMS["w"], x, True))


@pytest.mark.parametrize("size", [2.0**-80, 2.0**80])
def test_inputs_whose_squares_leave_the_range_of_float32(size):
    small = jq.gptq(layer, "w=int4", PARAMS, [(X * np.float32(size),)], clip=False)
    np.testing.assert_array_equal(small["w"].unpacked().T, published(PARAMS["w"], X, True))


def test_singular_statistics():
    x = np.repeat(X[:1], 256, 0) * (np.arange(K) < 60)
    small = jq.gptq(layer, "w=int4", PARAMS, [(x,)], clip=False, damping=1e-12)
    nearest = jq.quantize_weights(layer, "w=int4", PARAMS, x)
    assert error(layer, "w=int4", small, PARAMS, x) < error(layer, "w=int4", nearest, PARAMS, x) / 2
    # Weights that no input reached may matter later, so they are rounded and not dropped.
    np.testing.assert_array_equal(small["w"].unpacked()[:, 60:], nearest["w"].unpacked()[:, 60:])


def test_inputs_of_zeros_warn_and_round_to_nearest():
    with pytest.warns(UserWarning, match="weights 'w', so their errors are not compensated"):
        small = jq.gptq(layer, "w=int4", PARAMS, [(0 * X,)], clip=False)
    expected = np.rint(7 * PARAMS["w"] / np.abs(PARAMS["w"]).max(0))
    np.testing.assert_array_equal(small["w"].unpacked().T, expected)


def test_a_grouped_convolution_in_bfloat16():
    def model(p, x):
        return lax.conv_general_dilated(x, p["w"], (1,), "SAME", feature_group_count=2)

    params = {"w": jnp.asarray(normal(8, 8, 3), jnp.bfloat16)}
    x = jnp.asarray(normal(4, 1, 32) + 0.1 * normal(4, 16, 32, seed=1), jnp.bfloat16)
    small = jq.gptq(model, "w=int3", params, [(x,)])
    assert jax.tree.structure(small) == jax.tree.structure(
        nearest := jq.quantize_weights(model, "w=int3", params, x)
    )

    def wide(p, x):
        return model(p, x).astype(jnp.float32)

    assert error(wide, "w=int3", small, params, x) < error(wide, "w=int3", nearest, params, x) / 2


@pytest.mark.slow
def test_it_takes_the_balance_of_a_calibrated_plan():
    plan = jq.calibrate(layer, "w=int4,a=int8+smooth", PARAMS, [(X,)])
    small, nearest = (
        jq.gptq(layer, plan, PARAMS, [(X[:200],)]),
        jq.quantize_weights(layer, plan, PARAMS, X),
    )
    np.testing.assert_array_equal(small["w"].balance, nearest["w"].balance)
    assert error(layer, plan, small, PARAMS, X) < error(layer, plan, nearest, PARAMS, X) / 2


def test_ozaki_and_vector_weights_are_prepared_as_usual():
    def model(p, x):
        return x @ p["w"], x @ p["v"]

    params, plan = {"w": PARAMS["w"], "v": PARAMS["w"]}, {":w": "ozaki2:4", ":v": "w=vq"}
    with pytest.warns(UserWarning, match="'v' have vector codebooks"):
        small = jq.gptq(model, plan, params, [(X,)])
    jax.tree.map(np.testing.assert_array_equal, small, jq.quantize_weights(model, plan, params, X))


def test_bad_input():
    with pytest.raises(ValueError, match=r"Batch 1 gives NaN .* site ':w'"):
        jq.gptq(layer, "w=int4", PARAMS, [(X,), (X * np.nan,)])
    with pytest.raises(ValueError, match="no batches"):
        jq.gptq(layer, "w=int4", PARAMS, iter([]))
    with pytest.raises(ValueError, match="damping must be"):
        jq.gptq(layer, "w=int4", PARAMS, [(X,)], damping=0)
