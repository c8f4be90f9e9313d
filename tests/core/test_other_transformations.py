"""checkify, jet, sparsify, and JAX's own errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet, sparse

import jaxquant as jq
from tests.core.oracle import assert_product, int_matmul, normal

W, X = normal(0, 8, 8), normal(1, 8, 8)
int4 = jq.with_precision("int4")


def product(w, x):
    return x @ w


def gradient(spec):
    f = jq.with_precision(spec, backward=spec)(lambda w, x: (x @ w).sum())
    return jax.grad(f, (0, 1))


def prepared(spec):
    return lambda w, x: jq.with_precision(spec)(product)(
        jq.quantize_weights(product, spec, w, x), x
    )


def ragged(w, x):
    return lax.ragged_dot(x, jnp.stack([w, w]), jnp.array([0, 5]))


CHECKED = {
    "gradient": gradient("int8"),
    "vectors": lambda w, x: jq.quantize(x[:3], "vq(2;2;4x8;s8)").dequantize(),
    "fp8 gradient": gradient("fp8"),
    "zero point": prepared("uint4+smooth"),
    "two levels": prepared("nvfp4"),
    "superblocks": lambda w, x: jq.quantize(jnp.tile(x, 32), "q4_k").dequantize(),
    "ozaki": prepared("ozaki"),
    "ragged": int4(ragged),
    "dot_general": lambda w, x: jq.dot_general(
        jq.quantize(x, "mxfp4"), jq.quantize(w, "uint8", 0), (((1,), (0,)), ((), ()))
    ),
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (i > 1)) for i, c in enumerate(CHECKED)]
)
def test_checkify_finds_no_nan_in_finite_data(case):
    w, x = W * (np.arange(8) > 0), X * (np.arange(8) > 0)[:, None]
    error, _ = jax.jit(checkify.checkify(CHECKED[case], checkify.nan_checks))(w, x)
    assert error.get() is None


def test_checkify_still_finds_a_nan_of_the_users():
    f = checkify.checkify(int4(lambda w, x: jnp.log(x @ w)), checkify.nan_checks)
    assert "log" in f(W, X)[0].get()


def test_jet_and_sparsify_say_what_to_do_and_that_works():
    with pytest.raises(NotImplementedError, match=r"jet.*int4.*decorator outside"):
        jet.jet(lambda x: int4(product)(W, x), (X,), ((X,),))
    small, twice = jq.quantize(W, "int4", axis=0), int4(lambda w, x: (x @ w, x @ w))
    with pytest.raises(NotImplementedError, match=r"jet.*int4.*decorator outside"):
        jet.jet(lambda x: twice(small, x), (X,), ((X,),))
    _, (term,) = int4(lambda w, x: jet.jet(lambda x: x @ w, (x,), ((-x,),)))(W, X)
    assert_product(term, -int_matmul(X, W))
    matrix = sparse.BCOO.fromdense(X)
    with pytest.raises(NotImplementedError, match=r"sparsify.*int4.*todense"):
        sparse.sparsify(int4(product))(W, matrix)
    both = int4(sparse.sparsify(lambda w, s, x: (s @ w, x @ w)))
    assert_product(both(W, matrix, X)[1], int_matmul(X, W))


def test_a_tracer_error_names_the_users_function_and_argument():
    def branching(params, x, *, gate):
        return x @ params["w"] if params["w"].sum() > gate else x

    words = r"function branching at .*test_other.*arguments params\['w'\] and gate"
    with pytest.raises(jax.errors.TracerBoolConversionError, match=words):
        int4(branching)({"w": W}, X, gate=X[0, :1])
    with pytest.raises(jax.errors.TracerBoolConversionError, match=words):
        jq.contractions(branching, "int8", {"w": W}, X, gate=X[0, :1])
