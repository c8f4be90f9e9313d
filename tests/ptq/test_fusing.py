"""NVFP4 weights that meet one input share the global scale of the largest, as vLLM needs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding

import jaxquant as jq
from jaxquant.ptq import pieces
from tests.pairs import slow
from tests.ptq import toys
from tests.ptq.toys import WIDTH, normal

SPEC, ((X,), _) = "w=nvfp4", toys.inputs(2, 32)
SIZES = {"q": 0.3, "k": 0.5, "v": 0.07, "o": 0.2}
STACK = {name: size * normal(2, WIDTH, WIDTH, seed=ord(name)) for name, size in SIZES.items()}
LAYER = {name: w[0] for name, w in STACK.items()}


def linear(w, x):
    """Each layer casts and reshapes its input for itself, inside a call of its own."""
    return jax.jit(lambda w, x: x.astype(jnp.bfloat16).reshape(2, -1, WIDTH) @ w)(w, x)


def mixing(p, x, dot=linear):
    q, k, v = (dot(p[name], x) for name in "qkv")
    return dot(p["o"], jnp.tanh(q * k) * v).reshape(x.shape)


def scanned(p, x):
    return lax.scan(lambda x, layer: (mixing(layer, x), None), x, p)[0]


def unrolled(p, x):
    return mixing({n: w[1] for n, w in p.items()}, mixing({n: w[0] for n, w in p.items()}, x))


def ragged(p, x):
    return mixing(p, x, lambda w, x: lax.ragged_dot(x, w, jnp.array([12, 20])))


def batched(p, x):
    return mixing(p, x.reshape(2, -1, WIDTH), lambda w, x: x @ w)


def assert_shared(small, params, names="qkvo"):
    """A global scale takes the peak to 2688: E2M1's largest level times E4M3's largest scale."""
    peaks = {name: np.abs(w).max((-2, -1)).ravel() for name, w in params.items()}
    peaks |= dict.fromkeys("qkv", np.max([peaks[name] for name in "qkv"], 0))
    for name in names:
        np.testing.assert_allclose(small[name].outer.ravel(), peaks[name] / 2688, rtol=2.0**-23)
    toys.assert_same([small["q"].outer] * 2, [small[name].outer for name in "kv"])


@pytest.mark.parametrize(
    "model",
    [scanned, *slow(unrolled, ragged, batched)],
)
def test_each_layer_or_expert_shares_its_own_scale(model, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", WIDTH * 24)
    assert_shared(jq.quantize_weights(model, SPEC, STACK, X), STACK)


def test_sharing_changes_only_the_smaller_weights_and_costs_them_nothing():
    params = LAYER | {"v": LAYER["v"] * 1e-5}
    small = jq.quantize_weights(mixing, SPEC, params, X)
    alone = {name: jq.quantize(w, "nvfp4", axis=0) for name, w in params.items()}
    for name in "kvo":  # v is too small for k's scale, so it keeps its own.
        np.testing.assert_array_equal(small[name], alone[name])
    assert small["q"].outer == small["k"].outer
    ours, theirs = (np.linalg.norm(np.asarray(p["q"]) - params["q"]) for p in (small, alone))
    # Each is the root of a sum of 1,024 squares, which varies by about 2%.
    assert ours < 1.1 * theirs


@pytest.mark.slow
@pytest.mark.parametrize("how", ["traced", AxisType.Auto, AxisType.Explicit])
def test_traced_and_sharded_weights_share_too(how):
    def prepare(p):
        return jq.quantize_weights(batched, SPEC, p, X)

    if how == "traced":
        return assert_shared(jax.jit(prepare)(STACK), STACK)
    mesh = jax.make_mesh((2,), ("experts",), axis_types=(how,))
    with jax.set_mesh(mesh):
        placed, x = jax.device_put((STACK, X), NamedSharding(mesh, jax.P("experts")))
        return assert_shared(jq.quantize_weights(batched, SPEC, placed, x), STACK)


@pytest.mark.slow
@pytest.mark.parametrize("sequential", [False, True])
def test_gptq_shares(sequential):
    def model(p, x):
        return [x @ p[name] for name in "qkv"]

    params = {name: LAYER[name] for name in "qkv"}
    small = jq.gptq(model, SPEC, params, [(X,)], sequential=sequential, clip=False)
    assert_shared(small, params, "qkv")


@pytest.mark.slow
def test_distill_trains_a_shared_scale_as_one():
    start = jq.quantize_weights(mixing, SPEC, LAYER, X)
    options = {"steps": 10, "loss": "mse", "start": start, "rounding": False}
    small = jq.distill(mixing, SPEC, LAYER, [(X,)] * 2, **options)
    assert small["q"].outer == small["k"].outer == small["v"].outer != start["q"].outer
