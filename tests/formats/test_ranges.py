"""Arrays that are too small or too large for a format's narrow scales are right, or refused."""

import jax
import numpy as np
import pytest

import jaxquant as jq

W = np.random.default_rng(0).normal(size=(8, 256)).astype(np.float32)
QUICK = ["nl4", "q8_0"]
MORE = ["q4_0", "q5_1", "q4_k", "q6_k", "int4/32:scale(e4m3)", "u4/32:offset(f16)"]


def dense(w, x):
    return x @ w.T


def relative_error(x, name):
    rounded, x = (np.asarray(a, np.float64) for a in (jq.quantize(x, name), x))
    return np.linalg.norm(rounded - x) / np.linalg.norm(x)


@pytest.mark.parametrize("name", QUICK + [pytest.param(x, marks=pytest.mark.slow) for x in MORE])
def test_at_every_size_an_array_is_refused_or_about_as_accurate(name):
    usual, refused = relative_error(W, name), {}
    for power in range(-40, 41):
        try:
            error = relative_error(np.ldexp(W, power), name)
        except ValueError as refusal:
            refused[power] = str(refusal)
        else:
            # A scale that is rounded by 3% moves no value by more than that.
            assert error <= usual + 0.03, power
    assert "too small" in refused[-40] and "too large" in refused[40]
    assert not refused.keys() & range(-2, 9)


@pytest.mark.parametrize("name", ["mxfp4", "int4/32:scale(bf16)"])
@pytest.mark.parametrize("size", [1e-60, 1e60])
def test_float64_beyond_the_range_of_float32_scales(x64, name, size):
    with pytest.raises(ValueError, match="narrow scales"):
        jq.quantize(W.astype(np.float64) * size, name)


def test_dead_rows_beside_ordinary_ones_become_zeros():
    w = W * np.float32([1e-20] + [1] * 7)[:, None]
    rounded = np.asarray(jq.quantize(w, "q8_0"))
    assert not rounded[0].any() and np.array_equal(
        rounded[1:], jq.quantize(W, "q8_0").dequantize()[1:]
    )


def test_preparing_raises_and_a_compiled_program_gives_nan():
    prepare = jax.jit(lambda w: jq.quantize_weights(dense, "w=q8_0", w, W))
    for size in 1e-7, 1e9:
        with pytest.raises(ValueError, match=r"Cannot prepare.*narrow scales of q8_0"):
            jq.quantize_weights(dense, "w=q8_0", W * size, W)
        assert np.isnan(prepare(W * size).dequantize()).all()
    assert np.isnan(jq.with_precision("w=q8_0")(dense)(W * 1e9, W)).all()


@pytest.mark.parametrize("spec", ["w=nl4", "w=q4_0,a=q8_0"])
def test_tiny_operands_that_are_rounded_on_the_fly_lose_no_more_than_others(spec):
    run = jq.with_precision(spec)(dense)
    usual = np.asarray(run(W, W))
    for w, x in ((-20, 0), (0, -20), (-40, -40)):
        tiny = np.ldexp(run(np.ldexp(W, w), np.ldexp(W, x)), -w - x)
        # nl4's outer scale is subnormal at the lifted size, where it still has ten bits.
        assert np.linalg.norm(tiny - usual) < 0.03 * np.linalg.norm(usual)


@pytest.mark.parametrize("name", ["int8/32", "mxfp4"])
def test_a_static_scale_does_not_hide_a_nan(name):
    x = np.ones((2, 64), np.float32)
    x[1, 40] = np.nan
    expected = np.ones_like(x)
    expected[1, 32:] = np.nan
    np.testing.assert_array_equal(jq.quantize(x, name, scale=0.5), expected)
