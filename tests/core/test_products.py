"""`dot_general`: oneDNN's operand, accumulator and output types."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import DataType
from tests.formats.common import MATMUL, assert_is_product, normal, same_bits

X, W = normal(5, 64), normal(64, 40, seed=1)


@pytest.mark.parametrize(
    "types", [("uint8", "int8"), ("uint8", "uint8"), ("int8", "int4"), ("uint4", "uint8")]
)
def test_integer_operands_give_the_exact_s32_sum(types):
    rng = np.random.default_rng(0)
    a, b = (
        rng.integers(int(jnp.iinfo(t).max) // 2, int(jnp.iinfo(t).max) + 1, shape)
        for t, shape in zip(map(jnp.dtype, types), [(3, 30_001), (30_001, 2)], strict=True)
    )
    result = jq.dot_general(a.astype(types[0]), b.astype(types[1]), MATMUL)
    assert same_bits(result, (a @ b).astype(np.int32))


def test_a_sum_that_could_wrap_is_refused_or_widened():
    a = np.full((1, 70_000), 255, np.uint8)
    with pytest.raises(ValueError, match="overflow S32"):
        jq.dot_general(a, a.T, MATMUL)
    assert jq.dot_general(a, a.T, MATMUL, accumulator=DataType.F32) == np.float32(70_000 * 255**2)


@pytest.mark.parametrize("name", ["F16", "BF16", "S8", "U4", "F8_E4M3", "F8_E5M2", "F4_E2M1"])
def test_weights_of_any_type_meet_float_activations(name):
    w = np.clip(np.abs(W), 0, 6).astype(DataType[name].dtype)
    assert_is_product(jq.dot_general(X, w, MATMUL), X, w.astype(np.float32), "uint" in w.dtype.name)


@pytest.mark.parametrize(
    "formats", [("uint8/tensor", "s4/16:zp"), ("mxfp8", "mxfp4"), ("e3m0/16", "nf4")]
)
def test_qarrays_are_used_as_they_are(formats):
    x, w = jq.quantize(X, formats[0]), jq.quantize(W, formats[1], axis=0)
    assert_is_product(jq.dot_general(x, w, MATMUL), x, w)


def test_a_qarray_along_another_axis_is_not_rounded_again():
    x, w = jq.quantize(X, "int3"), jq.quantize(W, "int3", axis=1)
    assert_is_product(jq.dot_general(x, w, MATMUL), x, w)
    with pytest.raises(ValueError, match="S32 accumulator needs integers"):
        jq.dot_general(x, w, MATMUL, accumulator=DataType.S32)


@pytest.mark.parametrize("spec", [None, "int4"])
def test_two_smoothed_qarrays_are_not_rounded_again(spec):
    x = jq.quantize_weights(lambda x, w: x @ w, "int4+smooth", X, W)
    w = jq.quantize_weights(lambda w, x: x @ w, "int4+smooth", W, X)
    expected = np.float64(x.dequantize()) @ np.float64(w.dequantize())
    np.testing.assert_allclose(jq.dot_general(x, w, MATMUL, spec), expected, atol=1e-4)
    if spec:
        np.testing.assert_allclose(jq.with_precision(spec)(jnp.matmul)(x, w), expected, atol=1e-4)


def test_a_precision_rounds_only_the_other_side_of_a_qarray_along_another_axis():
    w = jq.quantize(W, "int8", axis=1)
    assert_is_product(jq.dot_general(X, w, MATMUL, "int8"), jq.quantize(X, "int8"), w.dequantize())


@pytest.mark.parametrize("spec", [None, "w=int2"])
def test_blocks_over_three_axes_are_dequantized_and_not_rounded_again(spec):
    w = jq.quantize(W.reshape(64, 10, 4), "int4/2x2x2")
    assert_is_product(
        jq.dot_general(X, w, MATMUL, spec).reshape(5, 40), X, w.dequantize().reshape(64, 40)
    )


def test_a_custom_product_can_be_differentiated_itself():
    squares = jq.custom(lambda x, w: x**2 @ w, straight_through=False)
    x, w = np.float32([[1, 2]]), np.float32([[3], [5]])
    assert jax.grad(lambda x: jq.dot_general(x, w, MATMUL, squares).sum())(x).tolist() == [[6, 20]]


def test_a_precision_takes_the_rhs_as_the_weight():
    result = jq.dot_general(X, W, MATMUL, "w=int4/32,a=int8", accumulator=DataType.S32)
    assert_is_product(result, jq.quantize(X, "int8"), jq.quantize(W, "int4/32", axis=0))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("S8", [2, -4, 127, -128]),
        ("U8", [2, 0, 255, 0]),
        ("S4", [2, -4, 7, -8]),
        ("U4", [2, 0, 15, 0]),
        ("S32", [2, -4, 1000, -(2**31)]),
        ("F8_E4M3", [2.5, -3.5, 448, -448]),
        ("F4_E2M1", [2, -4, 6, -6]),
        ("F4_E3M0", [2, -4, 16, -16]),
        ("F16", [2.5, -3.5, 1000, -np.inf]),
    ],
)
def test_outputs_round_to_even_and_saturate(name, expected):
    w = np.float32([[2.5, -3.5, 1000, -1e10]])
    result = jq.dot_general(np.float32([[1]]), w, MATMUL, output=DataType[name])
    assert np.asarray(result).astype(float).tolist() == [expected]
    assert name == "F4_E3M0" or result.dtype == DataType[name].dtype


def test_accumulators_set_the_precision_of_the_sum(x64):
    x, w = np.float32([[2**24, 1, 2**12]]), np.ones((3, 1), np.float32)
    assert jq.dot_general(x, w, MATMUL, accumulator=DataType.F64) == 2**24 + 2**12 + 1
    half = jq.dot_general(x[:, 1:], w[1:], MATMUL, accumulator=DataType.F16, output=DataType.F32)
    assert same_bits(half, np.float32([[2**12]]))


def test_a_quantized_result_hands_back_its_scales():
    x, w = np.float32([[1, 2]]), np.float32([[100, 1], [200, 0.25]])
    mx = jq.QuantizationMode.DYNAMIC_MX.format(DataType.F8_E4M3)
    dynamic = jq.dot_general(x, w, MATMUL, output=mx)
    assert np.asarray(dynamic).tolist() == [[448, 1.5]]
    assert same_bits(dynamic.scale, np.ones((1, 1), ml_dtypes.float8_e8m0fnu))
    sazp = jq.QuantizationMode.STATIC_SAZP.format(DataType.U8)
    static = jq.dot_general(x, w, MATMUL, output=sazp, scale=4.0, offset=10)
    assert static.unpacked().tolist() == [[135, 10]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulator": DataType.S8}, "accumulator is one of"),
        ({"accumulator": DataType.S32}, "needs integers"),
        ({"accumulator": DataType.F64}, "jax_enable_x64"),
        ({"output": DataType.E8M0}, "cannot be written"),
        ({"output": DataType.S8, "scale": 2.0}, "name its format"),
    ],
)
def test_what_onednn_does_not_allow_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jq.dot_general(X, W, MATMUL, **options)
