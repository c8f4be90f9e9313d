"""An operand split once gives the bits that it gives on the fly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from jaxquant.formats.ozaki import OzakiOperand
from tests.schemes.ozaki.common import assert_bounded, assert_same_bits, matmul, operands


@pytest.mark.slow
@pytest.mark.parametrize(("spec", "dtype"), [("ozaki", "float32"), ("ozaki1:3", "complex64")])
def test_a_prepared_operand_gives_the_same_bits_and_is_not_split_again(spec, dtype):
    weight, x = operands("normal", 70, 150, 9, dtype)
    weight[0], x[:3, 0] = 0, [0, 5, 2.0**40]
    weight[0, :2] = 2.0**60, 3
    prepared = jq.quantize_weights(jnp.matmul, spec, weight, x)
    assert isinstance(prepared, OzakiOperand) and prepared.shape == weight.shape
    assert_same_bits(prepared.dequantize(), weight)
    result = matmul(spec)(prepared, x)
    assert_same_bits(result, matmul(spec)(weight, x))
    assert (result[0, 0] == 15) == (spec == "ozaki"), "the guard still has the array"
    xla = matmul(spec, backend="xla")
    rounds = [
        [line for line in xla.lower(w, x).as_text().splitlines() if "round_near" in line]
        for w in (weight, prepared)
    ]
    fresh, again = (sum("70x150" in line for line in lines) for lines in rounds)
    assert again < fresh and bool(again) == (spec == "ozaki"), "only a second attempt splits it"


def test_stacked_and_reshaped_weights_are_prepared():
    def model(weights, x):
        return lax.scan(lambda x, w: (x @ w.reshape(8, 8), None), x, weights)[0]

    rng = np.random.default_rng(0)
    weights, x = (rng.normal(size=s).astype(np.float32) for s in ((3, 8, 2, 4), (5, 8)))
    prepared = jq.quantize_weights(model, "ozaki2:5", weights, x)
    assert "prepared weight" in jq.contractions(model, "ozaki2:5", prepared, x)[0].note
    run = jq.with_precision("ozaki2:5")(model)
    assert_same_bits(run(prepared, x), run(weights, x))


def test_planes_of_another_count_are_not_used():
    weight, x = operands("normal", 70, 150, 9, np.float32)
    coarse = jq.quantize_weights(jnp.matmul, "ozaki2:3", weight, x)
    assert_bounded(matmul("ozaki")(coarse, x)[:4], weight[:4], x)


def test_gradients_pass_a_prepared_operand():
    weight = np.array([[2.0**24, 1], [1, 1], [-(2.0**24), 1]], np.float32)
    prepared = jq.quantize_weights(jnp.matmul, "ozaki2:8", weight, weight[0])
    gradient = jax.jit(jax.grad(lambda x: matmul("ozaki2:8")(prepared, x).sum()))(weight[0])
    assert gradient.tolist() == [1, 3]


def test_a_stack_of_prepared_operands_may_be_scanned_from_outside():
    def layers(layer):
        return lambda stack, x: lax.scan(lambda _, w: (None, layer(w, x)), None, stack)[1]

    stack, x = np.arange(18, dtype=np.float32).reshape(2, 3, 3), np.float32([1, -2, 3])
    prepared = jq.quantize_weights(layers(jnp.matmul), "ozaki2:5", stack, x)
    assert_same_bits(layers(matmul("ozaki2:5"))(prepared, x), stack @ x)


@pytest.mark.filterwarnings("ignore:Casting")
def test_dropping_the_imaginary_part_is_not_overlooked():
    z = np.complex64([[1 + 2j, 3 - 1j]])
    prepared = jq.quantize_weights(jnp.matmul, "ozaki2:5", z, z.T)
    real_part = jq.with_precision("ozaki2:5")(lambda w, x: lax.convert_element_type(w, "f4") @ x)
    assert_same_bits(real_part(prepared, z.real.T), z.real @ z.real.T)
    (site,) = jq.contractions(
        lambda a, b: lax.dot(a, b, preferred_element_type="f4"), "ozaki", z, z.T
    )
    assert site.reason == "complex product with a real result"
