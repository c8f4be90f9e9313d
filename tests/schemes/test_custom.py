"""`jq.custom`: a user's own product, wherever a spec may stand."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import jaxquant as jq
from tests.core.oracle import assert_close, normal
from tests.interpreter.test_nesting import PLACES, product

W, X, G = normal(0, 8, 8), normal(1, 8, 8), normal(2, 8, 8)


def binary(x, w):
    """It treats its operands differently, so a swap shows."""
    assert x.ndim == w.ndim == 2 and x.dtype == w.dtype == jnp.zeros(1).dtype
    return jnp.rint(x) @ jnp.sign(w)


both_ways = pytest.mark.parametrize("straight_through", [True, False])
MODELS = {
    "weight on the left": (lambda w, x: w @ x, (5, 8), (8, 3)),
    "einsum": (lambda w, x: jnp.einsum("abk,nkb->na", x, w), (5, 8, 2), (3, 2, 8)),
    "batched": (lambda w, x: jnp.einsum("mek,ekn->nem", x, w), (2, 8, 5), (3, 2, 8)),
    "vector": (product, (8,), (8,)),
    "convolution": (
        lambda w, x: lax.conv_general_dilated(x, w, (2,), "SAME", feature_group_count=2),
        (4, 3, 3),
        (2, 6, 7),
    ),
    "ragged": (lambda w, x: lax.ragged_dot(x, w, jnp.array([4, 0, 2])), (3, 8, 5), (7, 8)),
    **{name: (PLACES[name], (8, 8), (8, 8)) for name in ("scan", "while", "remat", "shard_map")},
}


@both_ways
@pytest.mark.parametrize("name", MODELS)
def test_the_function_gets_the_input_and_the_weight(name, straight_through):
    f, w, x = MODELS[name][0], normal(3, *MODELS[name][1]), normal(4, *MODELS[name][2])
    run = jq.with_precision(jq.custom(binary, straight_through=straight_through))(f)
    np.testing.assert_array_equal(run(w, x), f(jnp.sign(w), jnp.rint(x)))


@both_ways
def test_vmap_and_an_outer_decorator(straight_through):
    run = jq.with_precision(jq.custom(binary, straight_through=straight_through))(product)
    mapped = jax.vmap(jq.with_precision("int2")(run), (0, None))(jnp.stack([W, G]), X)
    np.testing.assert_array_equal(mapped, np.rint(X) @ np.sign([W, G]))


@both_ways
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharding(kind, straight_through):
    run = jq.with_precision(jq.custom(binary, straight_through=straight_through))(product)
    with jax.set_mesh(jax.make_mesh((2, 2), ("i", "j"), (kind, kind))):
        y = run(jax.device_put(W, jax.P(None, "j")), jax.device_put(X.reshape(2, 4, 8), jax.P("i")))
    assert y.sharding.shard_shape(y.shape) == (1, 4, 4)
    np.testing.assert_array_equal(y.reshape(8, 8), np.rint(X) @ np.sign(W))


def test_derivatives_are_straight_through_or_the_backward_function():
    dw, dx = jax.vjp(jq.with_precision(jq.custom(binary))(product), W, X)[1](G)
    assert_close(np.stack([dw, dx]), np.stack([X.T @ G, G @ W.T]))
    for f in (product, lambda w, x: (w.T @ x.T).T):
        dw, dx = jax.vjp(jq.with_precision("int8", backward=jq.custom(binary))(f), W, X)[1](G)
        np.testing.assert_array_equal(
            [dw, dx], [np.sign(X.T) @ np.rint(G), np.rint(G) @ np.sign(W.T)]
        )


def test_a_value_that_the_function_closes_over_is_learned():
    def loss(step, **options):
        scaled = jq.custom(lambda x, w: x @ (step * jnp.sign(w)), **options)
        return jq.with_precision(scaled)(PLACES["scan"])(W, X).sum()

    slope = jax.jit(jax.grad(lambda step: loss(step, straight_through=False)))(2.0)
    assert_close(slope, (X @ np.sign(W)).sum())
    with pytest.raises(ValueError, match="straight_through=False"):
        jax.grad(loss)(2.0)


@both_ways
def test_it_is_listed_and_reported_under_its_name(straight_through):
    precision = jq.custom(binary, straight_through=straight_through)
    assert "custom(binary)" in repr(jq.contractions(product, precision, W, X))
    report = jq.error_report(product, precision, W, X)
    error = np.linalg.norm(binary(X, W) - X @ W) / np.linalg.norm(X @ W)
    assert "custom(binary)" in repr(report)
    assert_close(report[0].error, error)


@pytest.mark.parametrize(
    "wrong", [lambda x, w: x, lambda x, w: (x @ w).astype("bfloat16"), lambda x, w: (x @ w, 0)]
)
def test_a_wrong_result_names_the_site(wrong):
    def head(p, x):
        return (x @ p["head"]).sum()

    for plan in (jq.Plan(jq.custom(wrong)), jq.Plan("int8", backward=jq.custom(wrong))):
        with pytest.raises(ValueError, match=r":head.*custom\(<lambda>\).*must return float32"):
            jax.grad(jq.with_precision(plan)(head))({"head": W[:, :3]}, X[:5])


def test_an_error_of_the_function_names_the_site():
    with pytest.raises(TypeError, match=r"(?s)cannot reshape.*While computing.*custom"):
        jq.with_precision(jq.custom(lambda x, w: x.reshape(7)))(product)(W, X)


def test_dot_general_reads_the_closure_on_each_call():
    @dataclasses.dataclass(frozen=True)
    class Scaled:
        gains: list

        def __call__(self, x, w):
            return self.gains[-1] * binary(x, w)

    gains = [1]
    precision = jq.custom(Scaled(gains))
    for gain in (2, 3):
        gains.append(gain)
        result = jq.dot_general(X, W, (((1,), (0,)), ((), ())), precision)
        np.testing.assert_array_equal(result, gain * np.rint(X) @ np.sign(W))


def test_it_cannot_be_prepared_or_saved(tmp_path):
    plan = jq.Plan(jq.custom(binary))
    assert plan == jq.Plan(jq.custom(binary)) != jq.Plan(jq.custom(jnp.matmul))
    with pytest.raises(TypeError, match=r"Cannot prepare.*custom\(binary\)"):
        jq.quantize_weights(product, plan, W, X)
    for store in (pickle.dumps, lambda plan: jq.save(tmp_path / "plan", plan)):
        with pytest.raises(TypeError, match="cannot be saved"):
            store(plan)
    assert not list(tmp_path.iterdir())
