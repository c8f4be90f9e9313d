"""Backward precisions, stochastic rounding, clipping and residuals."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from jaxquant.formats.static import Grid, Static
from jaxquant.plan import SiteStatic
from tests.core.oracle import assert_close, assert_product, int_dot, int_matmul, normal

W, X, G = normal(0, 8, 8), normal(1, 8, 8), normal(2, 8, 8)
KEY = jax.random.key(0)
DRAWS = 4096


def product(w, x):
    return x @ w


def test_blocks_follow_the_axis_that_the_backward_product_contracts():
    x = np.repeat(np.float32([[1], [100]]), 32, 0) * np.ones((1, 32), np.float32)
    f = jq.with_precision("int4/32", backward="int4/32")(lambda w, x: (x @ w).sum())
    # One scale down a whole column would round the ones to 0, and give 3200.
    assert_close(jax.grad(f)(jnp.ones((32, 3)), x), np.full((32, 3), 3232.0))


def test_backward_by_path():
    def f(p, x):
        return x @ p["a"] + x @ p["b"]

    decorated = jq.with_precision("int8", backward={":a": "int3"})(f)
    gradient = jax.vjp(decorated, {"a": W, "b": W}, X)[1](G)[0]
    assert_product(gradient["a"], int_matmul(X.T, G, 3))
    assert_close(gradient["b"], X.T @ G)


def test_both_activations_of_a_batched_product():
    q, k, g = normal(0, 2, 3, 4), normal(1, 5, 2, 4), normal(2, 2, 3, 5)
    f = jq.with_precision("int8", backward="int3", weights=None)(
        lambda q, k: lax.dot_general(q, k, (((2,), (2,)), ((0,), (1,))))
    )
    dq, dk = jax.vjp(f, q, k)[1](g)
    assert_product(dq, int_dot(g, k, (((2,), (0,)), ((0,), (1,))), 3))
    assert_product(dk, int_dot(g, q, (((1,), (1,)), ((0,), (0,))), 3).transpose(1, 0, 2))


def layers(ws, x):
    return lax.scan(lambda x, w: (x @ w, None), x, ws)[0]


@pytest.mark.parametrize(("backward", "size"), [("native", 4), ("int8", 1), ("fp8", 1)])
def test_residuals_are_kept_as_codes(backward, size):
    ws, x = jnp.ones((3, 8, 8)), jnp.ones((1000, 8))
    f = jq.with_precision("int8", backward=backward)(layers)
    pull = jax.eval_shape(lambda *args: jax.vjp(f, *args)[1], ws, x)
    large = [leaf for leaf in jax.tree.leaves(pull) if leaf.size >= x.size]
    assert [(leaf.size, leaf.dtype == jnp.float32) for leaf in large] == [(3 * x.size, size == 4)]


@pytest.mark.slow
def test_second_derivatives_are_right_or_refused():
    signs = np.sign(X)

    def f(w, x):
        return ((x @ w) * signs).sum()

    def mixed(f):
        return jax.jacfwd(jax.grad(f), 1)(W, X), jax.jacrev(jax.grad(f), 1)(W, X)

    # Both operands of the second-order products are 0 or ±1, which int8 holds exactly.
    decorated = jq.with_precision("int8", backward="int8")(f)
    compiled = jax.jit(jax.grad(decorated))
    compiled(W, X)
    jax.tree.map(assert_close, mixed(decorated), mixed(f))
    with pytest.raises(NotImplementedError, match="kept as codes"):
        jax.jacfwd(compiled, 1)(W, X)


@pytest.mark.slow
def test_per_example_gradients():
    f = jq.with_precision("int8", backward="int4")(lambda w, x, g: ((x @ w) * g).sum())
    xs, gs = X.reshape(2, 4, 8), G.reshape(2, 4, 8)
    expected = np.stack([int_matmul(x.T, g) for x, g in zip(xs, gs, strict=True)])
    assert_product(jax.vmap(jax.grad(f), (None, 0, 0))(W, xs, gs), expected)


@pytest.mark.parametrize(
    ("spec", "value", "neighbours"),
    [
        ("int3", 0.4, (1 / 3, 2 / 3)),
        ("uint2", 0.9, (2 / 3, 1)),
        ("fp8", -0.3, (-144 / 448, -128 / 448)),
        ("mxfp4", 0.6, (0.5, 0.75)),
        ("nf4", 0.8, (0.7229568362236023, 1)),
    ],
)
def test_stochastic_rounding_is_unbiased(spec, value, neighbours):
    x = np.tile(np.float32([1, value]), (DRAWS, 1))
    f = jq.with_precision(f"{spec}+stochastic")(product)
    drawn = np.asarray(f(np.float32([0, 1]), x, rounding_key=KEY), np.float64)
    assert_close(np.unique(drawn), np.array(neighbours), roundings=8)
    # Five deviations of the mean of two-valued draws.
    low, high = neighbours
    assert abs(drawn.mean() - value) < 5 * np.sqrt((value - low) * (high - value) / DRAWS)


@pytest.mark.slow
def test_stochastic_gradients_are_unbiased_and_follow_the_key():
    f = jq.with_precision("native", backward="int3+stochastic")(jax.jit(product))

    def gradients(key):
        return jax.vjp(lambda w, x: f(w, x, rounding_key=key), W, X)[1](G)

    keys = jax.random.split(KEY, DRAWS)
    drawn = jax.jit(lambda keys: lax.map(gradients, keys))(keys)
    for draws, exact in zip(drawn, (X.T @ G, G @ W.T), strict=True):
        assert (np.abs(draws.mean(0) - exact) < 5 * draws.std(0) / np.sqrt(DRAWS)).all()
    assert np.abs(int_matmul(X.T, G, 3) - X.T @ G).max() > 5 * drawn[0].std(0).max() / np.sqrt(
        DRAWS
    )
    np.testing.assert_array_equal(gradients(keys[1])[0], drawn[0][1])


def test_each_site_and_iteration_draws_afresh():
    def f(w, x):
        return jnp.concatenate(
            [lax.map(lambda _: x @ w, jnp.arange(2)), (x @ w)[None], (x @ w)[None]]
        )

    results = jq.with_precision("int3+stochastic")(f)(W, X, rounding_key=KEY)
    assert len({result.tobytes() for result in np.asarray(results)}) == 4


def test_stochastic_rounding_needs_a_key_that_can_reach_the_site():
    decorate = jq.with_precision("int8+stochastic")
    with pytest.raises(TypeError, match="rounding_key"):
        decorate(product)(W, X)
    custom = jax.custom_jvp(product)
    custom.defjvp(lambda primals, tangents: jax.jvp(product, primals, tangents))
    with pytest.raises(ValueError, match="custom rules"):
        decorate(custom)(W, X, rounding_key=KEY)
    with pytest.raises(ValueError, match="scalar codes"):
        jq.with_precision("vq+stochastic")


@pytest.mark.parametrize(
    ("spec", "grid", "x", "mask"),
    [
        ("int8", Grid(1.0), [127, 128, -200, 3], [1, 0, 0, 1]),
        ("uint8", Grid(1.0, 10), [245, 246, -10, -11], [1, 0, 1, 0]),
        ("fp8", Grid(1.0), [900, 448, -1, -500], [0, 1, 1, 0]),
    ],
)
def test_gradients_are_masked_where_a_static_range_clips(spec, grid, x, mask):
    plan = jq.Plan(spec).with_statics({"": SiteStatic(Static(lhs=grid))})
    w = np.float32([1, 2, 3, 4])
    gradient = jax.grad(jq.with_precision(plan)(product), 1)(w, np.float32(x))
    np.testing.assert_array_equal(gradient, w * mask)


def test_the_mask_applies_where_the_rotated_values_clip():
    plan = jq.Plan("int8+rotate").with_statics({"": SiteStatic(Static(lhs=Grid(1.0)))})
    gradient = jax.grad(jq.with_precision(plan)(product), 1)
    w = np.float32([1, 2, 3, 4])
    # Rotation spreads one value over four, at half its size.
    assert_close(gradient(w, np.float32([200, 0, 0, 0])), w)
    np.testing.assert_array_equal(gradient(w, np.float32([300, 0, 0, 0])), np.zeros(4))


def test_data_parallel_gradients_gather_no_floats():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("d",)), jax.P("d"))
    w = jax.ShapeDtypeStruct((32, 8), jnp.float32)
    x = jax.ShapeDtypeStruct((48, 16, 32), jnp.float32, sharding=sharding)
    loss = jq.with_precision("int8", backward="int8")(lambda w, x: jnp.sin(x @ w).sum())
    text = jax.jit(jax.grad(loss)).lower(w, x).compile().as_text()
    assert "all-reduce" in text and "all-gather" not in text


ALONE = """
import jax, jaxquant as jq
from tests.core.oracle import assert_product, int_matmul, normal

assert jax.device_count() == 1
w, x, g = normal(0, 64, 48), normal(1, 40, 64), normal(2, 40, 48)
f = jq.with_precision("int8", backward="int8")(lambda w, x: x @ w)
y, pull = jax.vjp(f, w, x)
assert_product(y, int_matmul(x, w, 8))
assert_product(pull(g)[0], int_matmul(x.T, g, 8))
assert_product(pull(g)[1], int_matmul(g, w.T, 8))
"""


@pytest.mark.slow
def test_training_in_a_process_with_one_device():
    """The other tests have eight, and most users one."""
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    subprocess.run([sys.executable, "-c", ALONE], env=env, check=True)
