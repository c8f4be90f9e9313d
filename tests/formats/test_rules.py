"""Scale rules that read all of a block's values, and `quantize` with a key."""

import jax
import numpy as np
import pytest

import jaxquant as jq
from tests.formats.common import assert_is_product, normal, same_bits

X = normal(6, 200)


def product(w, x):
    return x @ w


def bitnet(w):
    gamma = np.abs(w.astype(float)).mean()
    return np.clip(np.rint(w / gamma), -1, 1) * gamma


@pytest.mark.parametrize("size", [1, 1e-30, 1e35])
def test_absmean_is_each_blocks_mean_magnitude(size):
    x = np.float32(size) * X
    means = [np.abs(x[:, i : i + 128].astype(float)).mean(1) for i in (0, 128)]
    # The sum of 128 terms, and three more roundings.
    np.testing.assert_allclose(jq.quantize(x, "s4/128:absmean").scale.T, means, rtol=131 * 2**-24)


def test_ternary_weights_are_bitnets_and_are_stored_and_run_on_the_kernels(tmp_path):
    w, plan = normal(200, 64, seed=1), jq.Plan("w=ternary,a=int8", backend="cpu")
    jq.save(tmp_path / "w", jq.quantize_weights(product, plan, w, X))
    q = jq.load(tmp_path / "w")
    assert (q.spec, q.nbytes) == ("ternary", w.size // 4 + 4)
    run = jq.with_precision(plan)(product)
    assert_is_product(run(q, X), jq.quantize(X, "int8"), bitnet(w))
    assert_is_product(run(w, X), jq.quantize(X, "int8"), bitnet(w))


@pytest.mark.parametrize("backward", ["g=f32", "w=ternary"])
def test_a_prepared_ternary_weight_does_not_shrink_in_the_backward_pass(backward):
    w, g, plan = (
        normal(200, 8, seed=1),
        normal(6, 8, seed=2),
        jq.Plan("w=ternary", backward=backward),
    )
    q, run = jq.quantize_weights(product, plan, w, X), jq.with_precision(plan)(product)
    assert_is_product(jax.vjp(lambda x: run(q, x), X)[1](g)[0], g, bitnet(w).T)


def test_calibration_keeps_a_rule_that_no_range_gives():
    w = normal(200, 8, seed=1)
    plan = jq.calibrate(product, "w=f32,a=ternary", w, [(X,)])
    assert_is_product(jq.with_precision(plan)(product)(w, X), bitnet(X), w)


@pytest.mark.parametrize("format", ["q4_0:mse", "int4:mse:absmean", "s4:signed:mse"])
def test_a_second_rule_is_refused(format):
    with pytest.raises(ValueError, match="one rule"):
        jq.quantize(X, format)


def test_a_rule_is_spelled_beside_a_named_format_that_it_cannot_join():
    format = jq.Format.parse("s4/32:scale(f16):mse")
    assert jq.Format.parse(str(format)) == format


@pytest.mark.parametrize(
    ("format", "levels"),
    [
        ("int2", np.arange(-1, 2)),
        ("int4:scale(f16)", np.arange(-7, 8)),
        ("int8", np.arange(-127, 128)),
        ("e2m1:scale(bf16)", np.outer([-1, 1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()),
    ],
)
def test_mse_is_as_good_as_a_search_of_all_clippings(format, levels):
    x = np.random.default_rng(0).laplace(size=(3, 512)).astype(np.float32)
    x[2] = 0
    steps = np.abs(x[:2]).max(1)[:, None, None] / levels.max() * np.linspace(0.05, 1, 40)[:, None]
    gaps = np.abs(x[:2, None, :, None] - steps[..., None] * levels).min(-1)
    best = np.square(gaps).sum(-1).min(1)
    error, plain = (
        np.square(jq.quantize(x, f).dequantize() - x).sum(1) for f in (f"{format}:mse", format)
    )
    # Near its minimum the error is flat, and a stored scale is within 2**-9 of the best one.
    assert (error[:2] <= best * 1.01).all() and (error <= plain).all() and error[2] == 0


def test_stochastic_rounding_to_scaled_float16_saturates():
    q = jq.quantize(np.float32([[1e6, -1e6, 1]]), "e5m10", scale=1.0, key=jax.random.key(0))
    assert q.dequantize().tolist() == [[65504, -65504, 1]]


def test_a_key_makes_rounding_unbiased():
    x = np.tile(np.float32([3, 1.25]), (4000, 1))
    first, again, other = (jq.quantize(x, "int3", key=jax.random.key(seed)) for seed in (0, 0, 1))
    assert same_bits(first.codes, again.codes) and not same_bits(first.codes, other.codes)
    drawn = np.asarray(first)[:, 1]
    assert set(drawn) == {1, 2} and abs(drawn.mean() - 1.25) < 5 * (0.25 * 0.75 / len(x)) ** 0.5
    assert jq.quantize(x, "int3:stochastic", key=jax.random.key(0)).format == first.format
    with pytest.raises(TypeError, match="key="):
        jq.quantize(x, "int3:stochastic")


@pytest.mark.parametrize("options", ["", ":offset", ":min(2)"])
def test_a_power_of_two_with_an_offset_clips_nothing(options):
    x = X[:, :192] + 0.5
    q = jq.quantize(x, "uint4/32:scale(e8m0)" + options)
    step = np.repeat(np.asarray(q.scale).astype(float), 32, 1)
    # Half a step, and the float32 roundings of values up to 16 steps.
    assert (np.abs(np.asarray(q) - x) <= step * (0.5 + 32 * 2**-24)).all()
    assert "min" not in options or (step == 2).all()
