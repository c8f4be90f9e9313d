"""Sequential GPTQ, against NumPy and against the plain kind."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from tests.ptq import toys
from tests.ptq.toys import assert_same, error, inputs, normal, scanned, stack

SPEC, PARAMS, BATCHES = "w=int3", stack(6), inputs(4)
(NEW,) = inputs(1, seed=50)[0]


@pytest.mark.slow
def test_it_makes_up_for_earlier_layers_however_they_are_written():
    small = jq.gptq(scanned, SPEC, PARAMS, iter(BATCHES), sequential=True)
    plain = jq.gptq(scanned, SPEC, PARAMS, BATCHES)
    assert jax.tree.structure(small) == jax.tree.structure(plain)
    # The first layer has no drift, so it differs only by the damping for few rows.
    scarcity = NEW.shape[1] / (len(BATCHES) * len(NEW))
    damped = jq.gptq(scanned, SPEC, PARAMS, BATCHES, damping=0.01 + 0.3 * scarcity)
    np.testing.assert_array_equal(small["w"].codes[0], damped["w"].codes[0])
    errors = [error(scanned, SPEC, tree, PARAMS, NEW) for tree in (small, plain)]
    assert errors[0] < 0.75 * errors[1]
    for model in (toys.indexed, toys.unrolled):
        other = jq.gptq(model, SPEC, PARAMS, BATCHES, sequential=True)
        np.testing.assert_array_equal(other["w"].codes, small["w"].codes)


def test_each_layer_runs_at_most_twice_for_each_batch():
    runs = []

    def counted(p, x):
        def layer(x, w):
            jax.debug.callback(lambda _: runs.append(1), x[0, 0])
            return toys.block(x, w), None

        return lax.scan(layer, x, p["w"])[0]

    jq.gptq(counted, SPEC, PARAMS, BATCHES, sequential=True)
    jax.effects_barrier()
    assert len(runs) == 2 * len(PARAMS["w"]) * len(BATCHES)


@pytest.mark.slow
@pytest.mark.parametrize("suffixes", ["", "+smooth+rotate"])
def test_a_fine_layer_reaches_the_ridge_answer_to_a_coarse_one(suffixes):
    def model(p, x):
        return x @ p["a"] @ p["b"]

    params, x = {"a": normal(8, 4), "b": normal(4, 3, seed=1)}, normal(64, 8, seed=2)
    plan = {":a": "w=int2", ":b": f"w=int16{suffixes}"}
    # With equal halves, none of the correction is taken for noise.
    small = jq.gptq(model, plan, params, [(x,), (x,)], sequential=True, damping=1e-7)
    seen = x @ np.asarray(small["a"], float)
    # With so many rows, the ridge is a third of the inputs' mean square, once they are smoothed.
    balance = np.asarray(small["b"].balance, float).ravel() if suffixes else np.ones(4)
    ridge = np.diag(balance**2) / 3 * np.square(seen / balance).sum(0).mean()
    missing = model(params, x) - seen @ params["b"]
    expected = params["b"] + np.linalg.solve(seen.T @ seen + ridge, seen.T @ missing)
    assert np.abs(expected - params["b"]).max() > 0.1, "inputs are too easy"
    # A few steps of int16, and float32's error times the statistics' condition number.
    bound = np.abs(expected).max() * (2.0**-13 + np.linalg.cond(seen) ** 2 * 2.0**-21)
    np.testing.assert_allclose(np.asarray(small["b"]), expected, atol=bound)


@pytest.mark.slow
def test_shared_weights_and_those_in_loops_are_fitted_to_native_inputs():
    def model(p, x):
        x = toys.block(toys.block(toys.block(x, p["first"]), p["shared"]), p["shared"])
        x = lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] @ p["loop"]), (0, x))[1]
        return x @ p["last"]

    params = dict(zip(["first", "shared", "loop", "last"], PARAMS["w"], strict=False))
    batches = [*BATCHES, (NEW[:40],)]
    small, plain = (jq.gptq(model, SPEC, params, batches, sequential=s) for s in (True, False))
    assert_same(*({name: tree[name] for name in ("shared", "loop")} for tree in (small, plain)))
    assert error(model, SPEC, small, params, NEW) < error(model, SPEC, plain, params, NEW)


def test_a_batch_that_is_not_finite_is_named():
    with pytest.raises(ValueError, match=r"Batch 1 gives NaN .* ':w\[0\]'"):
        jq.gptq(scanned, SPEC, PARAMS, [(NEW,), (NEW * jnp.nan,)], sequential=True)
