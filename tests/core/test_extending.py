"""The scheme and the backend of docs/extending.md work as that page says."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import schemes
from jaxquant.backends import select
from tests.core.test_manual import blocks
from tests.formats.common import assert_is_product, normal

W, X = normal(48, 8, seed=1), normal(5, 48, seed=2)


def dense(w, x):
    return x @ w


@pytest.fixture(autouse=True)
def extended(monkeypatch):
    monkeypatch.setattr(schemes, "SCHEMES", schemes.SCHEMES)
    monkeypatch.setattr(select, "BACKENDS", select.BACKENDS)
    for block in blocks("docs/extending.md"):
        exec(block, {"__name__": __name__})


def test_the_scheme_keeps_sixteen_bits():
    model = jq.with_precision("bf16x3")(dense)
    result = jax.vmap(model, (None, 0))(W, X)
    error = np.abs(result - X.astype(np.float64) @ W) / (np.abs(X) @ np.abs(W))
    # Each operand loses 2**-16 of itself at most, and so does the product that is left out.
    assert 2.0**-23 < error.max() < 3 * 2.0**-16 + 48 * 2.0**-24
    assert_is_product(jax.grad(lambda w: model(w, X).sum())(W), X.T, np.ones((5, 8)))


def test_the_scheme_is_planned_listed_and_stored():
    plan = jq.Plan({"*": "bf16x3"})
    assert pickle.loads(pickle.dumps(plan)) == plan
    assert str(jq.contractions(dense, plan, W, X)[0].precision) == "bf16x3"
    half = [jnp.asarray(x, jnp.float16) for x in (W, X)]
    assert jq.contractions(dense, plan, *half)[0].reason == "bf16x3 is for float32"
    with pytest.raises(ValueError, match="bf16x3 takes no parameter"):
        jq.ContractionPrecision("bf16x3", parameter=2)


def test_the_backend_is_chosen_or_says_why_not():
    small = jq.quantize(W, "int8", axis=0)
    [site] = jq.contractions(dense, "w=int8", small, X)
    assert site.backend == "toy" and "scaled last" in site.note
    assert_is_product(jq.with_precision("w=int8", backend="toy")(dense)(small, X), X, small)
    [site] = jq.contractions(dense, "int8", small, X)
    assert site.backend != "toy" and "no toy kernel: it takes only float rows" in site.note
    with pytest.raises(ValueError, match="only float rows"):
        jq.with_precision("int8", backend="toy")(dense)(small, X)
