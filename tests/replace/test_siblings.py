"""Products that share an input are one call, and have the bits that each has alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.backends.base import Declined
from jaxquant.backends.cpu import compiler
from tests.backends.cpu import cases
from tests.formats.common import assert_is_product, normal

pytestmark = pytest.mark.skipif(isinstance(compiler.host_isas(), Declined), reason="no CPU kernels")
slow = pytest.mark.slow
WEIGHTS = [jq.quantize(normal(64, 64, seed=i), "int8", axis=0) for i in range(6)]
X = normal(3, 64)


def calls(fn, *args):
    return jax.jit(fn).lower(*args).compile().as_text().count('custom_call_target="jaxquant')


def alone(w, x):
    return cases.on("xla", "int8")(w, x)


@pytest.mark.parametrize(
    ("spec", "rows", "expected"),
    [
        ("w=s4/32:scale(f16),a=int8", 1, 1),
        ("int8", 14, 1),
        pytest.param("w=nf4", 2, 1, marks=slow),
        pytest.param("uint8", 2, 1, marks=slow),
        pytest.param("w=q4_1,a=int8/32", 15, 1, marks=slow),
        # Many rows are rounded a band at a time, while it is in the cache.
        pytest.param("int8", 90, 3, marks=slow),
        pytest.param("w=q4_0,a=q8_0", 1, 1, marks=slow),
    ],
)
def test_calls_and_values(spec, rows, expected):
    weights, x = cases.check_siblings(spec, rows)
    assert calls(cases.on("cpu", spec, cases.each), weights, x) == expected


@slow
def test_an_input_too_small_for_float16_scales_is_lifted_for_all():
    weights = [jq.quantize(normal(64, 64, seed=i), "q4_0", axis=0) for i in range(2)]
    spec, tiny = "w=q4_0,a=q8_0", X * 2.0**-40
    for w, result in zip(weights, cases.on("cpu", spec, cases.each)(weights, tiny), strict=True):
        assert result.all()
        np.testing.assert_array_equal(result, cases.on("cpu", spec)(w, tiny))


@slow
def test_only_products_with_one_rotation_share_it():
    def layers(ws, x):
        with jax.named_scope("last"):
            last = x @ ws[2]
        return x @ ws[0], x @ ws[1], last

    def run(backend):
        return jq.with_precision(jq.Plan(rules, backend=backend))(layers)

    rules = {"last*": "int8+rotate(16)", "*": "int8+rotate"}
    floats = [normal(64, 64, seed=i) for i in range(3)]
    weights = jq.quantize_weights(layers, rules, floats, X)
    assert calls(run("cpu"), weights, X) == 2
    np.testing.assert_array_equal(run("cpu")(weights, X), run("xla")(weights, X))


@slow
def test_weights_of_other_formats_round_apart():
    weights = [*WEIGHTS[:2], jq.quantize(normal(64, 20), "int4/32", axis=0)]
    run = cases.on("cpu", "int8", cases.each)
    assert calls(run, weights, X) == 2
    for w, found in zip(weights, run(weights, X), strict=True):
        np.testing.assert_array_equal(found, cases.on("cpu", "int8")(w, X))


@slow
def test_at_most_four_results_are_made_at_once():
    assert calls(cases.on("cpu", "int8", cases.each), WEIGHTS, X) == 2


@slow
def test_a_weight_that_a_sibling_picks_waits_for_it():
    def routed(ws, x):
        return x @ ws[1][(x @ ws[0])[0, :4].argmax()]

    experts = jq.quantize(normal(4, 64, 64), "int8", axis=1)
    found, expected = (
        cases.on(b, "int8", routed)([WEIGHTS[0], experts], X) for b in ("cpu", "xla")
    )
    np.testing.assert_array_equal(found, expected)


def test_a_sibling_that_the_caller_drops_is_not_computed():
    run = cases.on("cpu", "int8", cases.each)
    second = jax.jit(lambda ws, x: run(ws, x)[1])
    (kept, _), _ = second.lower(WEIGHTS[:3], X).compile().input_shardings
    assert [bool(jax.tree.leaves(w)) for w in kept] == [False, True, False]
    assert_is_product(second(WEIGHTS[:3], X), jq.quantize(X, "int8"), WEIGHTS[1])


@slow
def test_the_layers_of_stacks_in_a_scan():
    def layers(stacks, x):
        return jax.lax.map(lambda ws: cases.each(ws, x), stacks)

    stacks = [jq.quantize(normal(3, 64, n, seed=n), "int8", axis=1) for n in (20, 64)]
    run = cases.on("cpu", "int8", layers)
    assert calls(run, stacks, X) == 1
    for stack, found in zip(stacks, run(stacks, X), strict=True):
        assert_is_product(found, jq.quantize(X, "int8"), stack)


@slow
def test_under_transformations_and_on_the_left():
    def gated(ws, x):
        return (ws[0].T @ x) * (ws[1].T @ x)

    ours, theirs = (cases.on(b, "int8", gated) for b in ("cpu", "xla"))
    expected = alone(WEIGHTS[0], X) * alone(WEIGHTS[1], X)
    np.testing.assert_array_equal(jax.vmap(ours, (None, 0))(WEIGHTS[:2], X), expected)
    assert calls(ours, WEIGHTS[:2], X[0]) == 1
    slopes = [jax.grad(lambda x, f=f: jnp.sum(f(WEIGHTS[:2], x)))(X[0]) for f in (ours, theirs)]
    np.testing.assert_array_equal(*slopes)
