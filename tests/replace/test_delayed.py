"""Delayed scaling, against the config written out in NumPy with ml_dtypes."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from tests.core.oracle import normal

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
HYBRID = jq.Plan("fp8", backward="fp8_e5m2")
W, X, G = normal(0, 8, 4), normal(1, 6, 8), normal(2, 6, 4)


def rounded(x, dtype, maximum):
    top = np.float32(ml_dtypes.finfo(dtype).max)
    scale = np.float32(maximum) / top
    return np.clip(x / scale, -top, top).astype(dtype).astype(np.float64) * scale


def assert_product(actual, a, b):
    # A rounding for each term, and four for the two scales.
    bound = (a.shape[1] + 4) * 2.0**-24 * (np.abs(a) @ np.abs(b))
    assert (np.abs(actual - a @ b) <= bound).all()


def loss(w, x, g):
    y = x @ w
    return (y * g).sum(), y


def test_each_tensor_takes_its_scale_from_the_last_steps():
    scaling = jq.DelayedScaling(loss, HYBRID, length=2, margin=1, argnums=(0, 1), has_aux=True)
    history, seen = scaling.init(W, X, G), []
    # The second step saturates, and by the last its maxima have left the history.
    for size in (1, 9, 0.3, 0.2, 0.1):
        tensors = (np.float32(size) * X, W, G / np.float32(size))
        maxima = [np.abs(t).max() for t in tensors]
        past = 2 * np.max(seen[-2:] or [maxima], 0)
        x, w, g = map(rounded, tensors, (E4M3, E4M3, E5M2), past)
        ((_, y), (dw, dx)), history = scaling.value_and_grad(history, W, *tensors[::2])
        assert_product(y, x, w)
        assert_product(dw, x.T, g)
        assert_product(dx, g, w.T)
        seen.append(maxima)
    np.testing.assert_array_equal(history[""], seen[:-3:-1])

    ((_, y), (dw, _)), after = scaling.value_and_grad(history, W, X, np.where(G > 1, np.inf, G))
    assert np.isfinite(y).all() and np.isnan(dw).all()
    np.testing.assert_array_equal(after[""][:, 2], history[""][:, 2])


def test_layers_have_their_own_history_and_other_loops_share_one():
    ws = np.stack([np.eye(4, dtype=np.float32) * n for n in (2, 4)])
    xs = np.stack([np.full((1, 4), n, np.float32) for n in (1, 7, 3)])

    def total(ws, xs):
        layer = jax.checkpoint(lambda x, w: (x @ w, None))
        return lax.map(lambda x: lax.scan(layer, x, ws)[0], xs).sum()

    scaling = jq.DelayedScaling(total, jq.Plan("int8", backward="int8"), length=1)
    _, history = jax.jit(scaling.value_and_grad)(scaling.init(ws, xs), ws, xs)
    # A few roundings in each scale.
    np.testing.assert_allclose(history[""], [[[7, 2, 4], [14, 4, 1]]], rtol=8 * 2.0**-24)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match=r"one scale and nothing else.*mxfp8"):
        jq.DelayedScaling(loss, "mxfp8").init(W, X, G)
    with pytest.raises(ValueError, match="length"):
        jq.DelayedScaling(loss, "fp8", length=0)
    with pytest.raises(TypeError, match="Expected a history"):
        jq.DelayedScaling(lambda w, x=X: (x @ w).sum(), "fp8").value_and_grad(W, X.T)
    with pytest.raises(ValueError, match="does not fit"):
        jq.DelayedScaling(loss, "fp8").value_and_grad({}, W, X, G)
    custom = jax.custom_jvp(jnp.matmul)
    custom.defjvps(None, None)
    with pytest.warns(UserWarning, match="fit their scales at each step"):
        assert jq.DelayedScaling(lambda w, x: custom(x, w), "fp8").init(W, X) == {}


def test_a_low_rank_update_is_not_rounded():
    a, b = 30 * normal(3, 8, 2), normal(4, 2, 4)
    params = {"w": W, "a": a, "b": b}
    scaling = jq.DelayedScaling(lambda p, x: (x @ (p["w"] + p["a"] @ p["b"]))[0, 0], HYBRID)
    (value, _), _ = scaling.value_and_grad(scaling.init(params, X), params, X)
    x, w = (rounded(y, E4M3, np.abs(y).max()) for y in (X, W))
    assert_product(value, np.hstack([x, X])[:1], np.vstack([w, np.asarray(jnp.dot(a, b))])[:, :1])


@pytest.mark.slow
def test_an_operand_with_no_format_stays_a_float():
    plan = jq.Plan("w=fp8", backward="g=fp8_e5m2")
    scaling = jq.DelayedScaling(loss, plan, argnums=(0, 1), has_aux=True)
    ((_, y), (dw, dx)), _ = scaling.value_and_grad(scaling.init(W, X, G), W, X, G)
    w, g = rounded(W, E4M3, np.abs(W).max()), rounded(G, E5M2, np.abs(G).max())
    assert_product(y, X, w)
    assert_product(dw, X.T, g)
    assert_product(dx, g, w.T)
