"""The published training recipes, against NumPy that is written from their descriptions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from ml_dtypes import finfo, float4_e2m1fn, float8_e4m3fn, float8_e5m2

import jaxquant as jq
from examples.training.recipes import RECIPES
from jaxquant.formats import transforms
from tests.formats.common import assert_is_product, normal

X, W, G = normal(128, 256, seed=1), normal(256, 128, seed=2), normal(128, 128, seed=3)
KEY = jax.random.key(0)


def product(w, x):
    return x @ w


def by_blocks(x, height, width, element, stored=lambda scale: scale):
    """`x` rounded in blocks, each with the scale that takes its peak to the largest level."""
    top = float(finfo(element).max)
    tiles = x.astype(np.float64).reshape(len(x) // height, height, -1, width)
    scale = stored(np.abs(tiles).max((1, 3), keepdims=True) / top)
    return (np.clip(tiles / scale, -top, top).astype(element).astype(float) * scale).reshape(
        x.shape
    )


def per_tensor(element):
    return lambda x: by_blocks(x, *x.shape, element)


def fp8(height):
    return functools.partial(by_blocks, height=height, width=128, element=float8_e4m3fn)


def mxfp8(x):
    return by_blocks(x, 1, 32, float8_e4m3fn, lambda scale: 2 ** np.ceil(np.log2(scale)))


def nvfp4(x, height=1):
    outer = np.abs(x).max() / (6 * 448)

    def stored(scale):
        return (scale / outer).astype(float8_e4m3fn).astype(float) * outer

    return by_blocks(x, height, 16, float4_e2m1fn, stored)


def rotated_nvfp4(x):
    # The recipe leaves the signs free.
    signs = np.sign(transforms.rotate(jnp.eye(16), 16)[:, :1])
    return nvfp4((x.reshape(-1, 16) @ (signs * scipy.linalg.hadamard(16) / 4)).reshape(x.shape))


# How the weight, the activation and the gradient are rounded along their rows, and then the
# activation and the gradient for the weight's gradient.
E4M3, E5M2 = per_tensor(float8_e4m3fn), per_tensor(float8_e5m2)
ROUNDINGS = {
    "hybrid FP8": (E4M3, E4M3, E5M2, E4M3, E5M2),
    "DeepSeek's FP8": (fp8(128), *[fp8(1)] * 4),
    "MXFP8": [mxfp8] * 5,
    "NVFP4 with no stochastic rounding": (
        functools.partial(nvfp4, height=16),
        *(nvfp4, nvfp4, rotated_nvfp4, rotated_nvfp4),
    ),
}


def all_three(plan, w=W, x=X, g=G, **key):
    y, pull = jax.vjp(functools.partial(jq.with_precision(plan)(product), **key), w, x)
    return y, *pull(g)


@pytest.mark.parametrize("name", ROUNDINGS)
def test_each_product_of_a_recipe(name):
    w, a, g, a_again, g_again = ROUNDINGS[name]
    y, dw, dx = jax.jit(functools.partial(all_three, RECIPES[name].replace(backend="cpu")))()
    assert_is_product(y, a(X), w(W.T).T)
    assert_is_product(dx, g(G), w(W).T)
    assert_is_product(dw, a_again(X.T), g_again(G.T).T)


def test_nvfp4_draws_for_the_gradients_alone():
    w, x, g = W[:16, :16], X[:16, :16], G[:16, :16]

    def draw(key):
        return all_three(RECIPES["NVFP4"], w, x, g, rounding_key=key)

    ys, _, dxs = jax.jit(functools.partial(jax.lax.map, draw))(jax.random.split(KEY, 400))
    assert (ys == ys[0]).all()
    assert_is_product(ys[0], nvfp4(x), nvfp4(w, 16))
    # A draw is unbiased, but for a peak that a scale which was rounded down clips.
    outer = np.abs(g).max() / (6 * 448)
    peaks = (np.abs(g).max(1, keepdims=True) / 6 / outer).astype(float8_e4m3fn).astype(float)
    mean = np.clip(g, -6 * outer * peaks, 6 * outer * peaks) @ nvfp4(w, 16).T
    # Levels are at most 2 apart, so a draw deviates by at most its scale.
    bound = 5 * outer * peaks * np.linalg.norm(nvfp4(w, 16), axis=1) / 400**0.5
    assert (np.abs(dxs.mean(0) - mean) <= bound).all()
    assert (np.abs(nvfp4(g) @ nvfp4(w, 16).T - mean) > bound).any()


def test_a_stochastic_plan_is_listed_and_calibrated_with_no_key():
    plan = jq.calibrate(product, "int8+stochastic", W, [(X,)])
    for own in (plan, "int8+stochastic"):
        (site,) = jq.contractions(product, own, W, X)
        assert site.precision.stochastic and site.reason is None
    assert jq.quantize_weights(product, plan, W, X).spec == "int8"
    assert jq.error_report(product, plan, W, X)[0].precision.stochastic


def test_a_weight_in_square_blocks_is_rounded_once():
    plan = jq.Plan("w=int3/16x16:stochastic", backward="g=f32")
    eye = np.eye(32, dtype=np.float32)
    drawn, _, dx = all_three(plan, W[:32, :32], eye, eye, rounding_key=KEY)
    assert not np.allclose(drawn, jq.quantize(W[:32, :32], "int3/16x16").dequantize())
    assert_is_product(dx, eye, drawn.T)


def test_each_operand_of_a_backward_product_has_its_own_format():
    def rows(x, bits):
        step = np.abs(x).max(1, keepdims=True).astype(float) / (2 ** (bits - 1) - 1)
        return np.rint(x / step) * step

    plan = jq.Plan("w=int7,a=int6", backward="g=int3,w=int4")
    for f in (product, lambda w, x: (w.T @ x.T).T):
        dw, dx = jax.vjp(jq.with_precision(plan)(f), W, X)[1](G)
        assert_is_product(dx, rows(G, 3), rows(W, 4).T)
        assert_is_product(dw, rows(X.T, 6), rows(G.T, 3).T)
    tangent = jax.jvp(lambda w: jq.with_precision(plan)(product)(w, X), [W], [W[::-1]])[1]
    assert_is_product(tangent, rows(X, 6), rows(W[::-1].T, 3).T)


@pytest.mark.parametrize(
    "spec",
    ["g=fp8_e5m2", "g=nvfp4:stochastic,w=int8,a=fp8+rotate(16)", "w=ternary,a=int8:stochastic"],
)
def test_a_spec_is_spelled_as_it_is_read_and_is_stored(spec, tmp_path):
    assert str(jq.ContractionPrecision.parse(spec)) == spec
    jq.save(tmp_path / "plan", plan := jq.Plan("int8", backward=spec))
    assert jq.load(tmp_path / "plan") == plan


@pytest.mark.parametrize(
    ("spec", "remedy"),
    [
        ("g=fp8", "backward="),
        ("int8+rotate(24)", "power of two"),
        ("int8+rotate(0)", "power of two"),
        ("int8+rotate16", r"mean 'int8\+rotate\(16\)"),
        ("w=int4,g=int8", "in that order"),
    ],
)
def test_a_wrong_spec_is_refused(spec, remedy):
    with pytest.raises(ValueError, match=remedy):
        jq.Plan(spec)


def test_a_prepared_weight_keeps_the_size_of_its_rotation(tmp_path):
    assert jq.Plan("int8+rotate(64)") == jq.Plan("int8+rotate")
    spec = "nvfp4+rotate(16)"
    jq.save(tmp_path / "w", jq.quantize_weights(product, spec, W, X))
    q = jq.load(tmp_path / "w")
    assert q.spec == spec
    assert_is_product(
        jq.with_precision(spec)(product)(q, X), rotated_nvfp4(X), rotated_nvfp4(W.T).T
    )
    error = np.linalg.norm(q.dequantize() - W) / np.linalg.norm(W)
    assert error < 0.125  # Half of E2M1's widest step, relative to the level below it, is 1/4.
