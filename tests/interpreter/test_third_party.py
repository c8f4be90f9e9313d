"""Primitives of other libraries: entered where they can be, and else listed."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core
from jax.interpreters import ad, mlir

import jaxquant as jq

W, X = np.float32([1, 0.75]), np.float32([2, 2])


def primitive(impl, lowering):
    """A function of two vectors to a scalar."""
    p = core.Primitive("foreign")
    p.def_abstract_eval(lambda w, x: w.update(shape=()))
    p.def_impl(impl or (lambda *args: jax.jit(p.bind)(*args)))
    mlir.register_lowering(p, mlir.lower_fun(lowering, multiple_results=False))
    return p


def test_an_implementation_in_jax_is_entered_and_keeps_its_derivative():
    p = primitive(jnp.dot, jnp.dot)
    ad.primitive_jvps[p] = lambda primals, tangents: (p.bind(*primals), 7 * tangents[1].sum())
    decorated = jq.with_precision("int2")(lambda w, x: p.bind(w, x))
    value, gradient = jax.value_and_grad(decorated, 1)(W, X)
    assert value == 4 and gradient.tolist() == [7, 7], "0.75 rounds to 1"


@pytest.mark.parametrize("impl", [None, np.dot])
def test_a_product_out_of_reach_is_listed(impl):
    hidden = primitive(impl, jnp.dot)
    sites = jq.contractions(lambda w, x: hidden.bind(w, x) + w @ x, "ozaki2:8", W, X)
    assert "opaque" in sites[0].reason and "beside 1 opaque call" in repr(sites)


def test_a_primitive_with_no_product_is_not():
    harmless = primitive(None, lambda w, x: (w + x).max())
    assert not jq.contractions(lambda w, x: harmless.bind(w, x), "ozaki", W, X)


def test_a_float_that_compiles_again_and_again_is_named_once():
    step = jq.with_precision("native")(lambda x, dt: x * dt)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dt in 0.1, 0.1, 0.2, 0.3, np.float32(0.5):
            step(X, dt)
        assert not caught
        for dt in 0.4, 0.5:
            step(X, dt)
    assert ["now 0.4" in str(warning.message) for warning in caught] == [True]
