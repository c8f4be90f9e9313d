"""What a new user gets wrong is named, with its remedy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from tests.core.oracle import assert_product, int_matmul, normal

W, X = jnp.asarray(normal(0, 8, 8)), jnp.asarray(normal(1, 8, 8))
PARAMS, MATMUL = {"w": W}, (((1,), (0,)), ((), ()))


def layer(params, x):
    return x @ params["w"]


ERRORS = {
    "options are backward": lambda: jq.with_precision("int8", static_argnums=1),
    "spec such as 'int8'": lambda: jq.with_precision(jnp.int8),
    "go in a dict": lambda: jq.with_precision(["int8", "int4"]),
    "Decorate first": lambda: jq.with_precision("int8")(W),
    "function comes first": lambda: jq.contractions("int8", layer, PARAMS, X),
    "but got arrays": lambda: jq.quantize_weights(layer, PARAMS, "int8", X),
    "only a shape": lambda: jq.quantize_weights(layer, "int8", jax.eval_shape(lambda: PARAMS), X),
    "for batch 0": lambda: jq.calibrate(layer, "int8", PARAMS, [(PARAMS, X)]),
    "not an array of shape (8, 8)": lambda: jq.Format.parse(W),
    "and then its format": lambda: jq.quantize("int8", W),
    "use quantize_weights": lambda: jq.quantize(PARAMS, "int8"),
    "Call its format()": lambda: jq.quantize(W, jq.QuantizationMode.DYNAMIC_MX),
    "number of bits": lambda: jq.QuantizationEncoding.BLOCK.format(jq.DataType.S8),
    "Expected a DataType": lambda: jq.QuantizationMode.DYNAMIC_MX.format("mxfp4"),
    "Grid(scale, offset)": lambda: jq.QArray.from_codes([[1]], "int8", 0.5),
    "Decorate the function": lambda: layer({"w": jq.quantize(W, "int8")}, X),
    "with jq.with_precision": lambda: jnp.einsum("ij,jk", X, jq.quantize(W, "int8")),
    "pass rounding_key=": lambda: traced(layer, "int8+stochastic", PARAMS, X, rounding_key=None),
    "and no key": lambda: jq.dot_general(X, W, MATMUL, "int8+stochastic"),
    "and a key": lambda: jq.dot_general(X, W, MATMUL, "int8", key=jax.random.key(0)),
    "for two matrices": lambda: jq.dot_general(X, W, MATMUL[0]),
    "path first": lambda: jq.load(PARAMS, "model.safetensors"),
}


@pytest.mark.parametrize("remedy", ERRORS)
def test_an_error_is_short_and_has_a_remedy(remedy):
    with pytest.raises(TypeError, match=re.escape(remedy)) as error:
        ERRORS[remedy]()
    assert len(str(error.value)) < 200


def traced(fn, precision, *args, **kwargs):
    jax.eval_shape(jq.with_precision(precision)(fn), *args, **kwargs)


@pytest.mark.parametrize("stage", [lambda fn: fn, jax.jit])
def test_workflows_see_through_the_decorator(stage):
    decorated = jq.with_precision("int4")(stage(layer))
    small = jq.quantize_weights(decorated, "int4", PARAMS, X)
    assert isinstance(small["w"], jq.QArray)
    assert_product(decorated(small, X), int_matmul(X, W))
    scale = jq.calibrate(decorated, "int4", PARAMS, [(X,)]).statics[":w"].static.lhs.scale
    np.testing.assert_allclose(scale, np.abs(X).max() / 7, rtol=1e-6)


def test_workflows_keep_what_is_around_the_decorator():
    decorated = jq.with_precision("int4")(layer)

    @functools.wraps(decorated)
    def outer(params, x):
        return decorated(params, x) @ params["head"]

    small = jq.quantize_weights(outer, "int4", {"w": W, "head": W}, X)
    assert isinstance(small["head"], jq.QArray)
