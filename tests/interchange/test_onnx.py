"""ONNX Runtime computes our values, and we read what its quantizers write."""

import sys

import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper
from onnxruntime import quantization

import jaxquant as jq
from tests.interchange.cases import quick

interchange = jq.interchange.onnx
W = np.random.default_rng(2).normal(size=(72, 5)).astype(np.float32)
EYE = np.eye(72, dtype=np.float32)


def run(model, **inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)[0]


def model_of(nodes, inputs, **constants):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, 1, x.shape) for name, x in inputs.items()],
        [helper.make_tensor_value_info("y", 1, None)],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def matmul():
    return model_of([helper.make_node("MatMul", ["x", "w"], ["y"], "mm")], {"x": EYE}, w=W)


SAME = ["int8", "int8/tensor", "uint8", "int4", "int4/32", "uint4/32", "fp8", "fp8_e5m2/16", "int2"]
WIDENED = [
    "int3",
    "s4:half",
    "s4:plus1",
    "mxfp4",
    "mxfp6",
    "nvfp4",
    "mxint8",
    "int8/4x32",
    "uint16",
]


@pytest.mark.parametrize(
    "format",
    quick(
        [*SAME, *WIDENED, "s4/8:scale(u4):outer(row)", "vq"],
        "int8",
        "uint4/32",
        "fp8",
        "s4:half",
        "nvfp4",
    ),
)
def test_onnx_runtime_computes_our_values(format):
    q = jq.quantize(W, format, axis=0)
    model = interchange.from_qarray(q, "w").model()
    onnx.checker.check_model(model, full_check=True)
    assert_array_equal(run(model), q)
    back = interchange.read(model, contract={"w": 0})["w"]
    assert_array_equal(back, q)
    if format in SAME:
        assert (back.format, back.layout) == (q.format, q.layout)


@pytest.mark.parametrize(
    ("shape", "axis", "format", "dtype"),
    quick(
        [
            ((3, 3, 8, 5), (0, 1, 2), "int8", jnp.float32),
            ((3, 3, 8, 5), (0, 1, 2), "uint4/4", jnp.float32),
            ((3, 24, 5), 1, "int4", jnp.float16),
            ((360,), 0, "int4/7", jnp.float32),
        ],
        (3, 24, 5),
    ),
)
def test_tensors_of_any_rank_keep_their_axes(shape, axis, format, dtype):
    q = jq.quantize(W.reshape(shape).astype(dtype), format, axis)
    model = interchange.from_qarray(q, "w").model()
    assert_array_equal(run(model), np.asarray(q), strict=True)
    assert_array_equal(np.asarray(interchange.read(model)["w"]), np.asarray(q), strict=True)


def test_codes_are_packed_over_the_flattened_tensor():
    q = jq.quantize(np.float32([[1], [-2], [7]]), "int4/tensor")
    assert interchange.from_qarray(q, "w").initializers[0].raw_data == b"\xe1\x07"


class Batches(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": EYE}])

    def get_next(self):
        return next(self.batches, None)


def weight_in(model):
    """What ONNX Runtime gives the product as its weight."""
    product = next(node for node in model.graph.node if node.op_type == "MatMul")
    del model.graph.output[:]
    model.graph.output.append(helper.make_tensor_value_info(product.input[1], 1, None))
    return run(model, x=EYE)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True},
        {
            "weight_type": quantization.QuantType.QUInt8,
            "activation_type": quantization.QuantType.QUInt8,
        },
        {"weight_type": quantization.QuantType.QInt4, "per_channel": True},
        {"extra_options": {"AddQDQPairToWeight": True}, "per_channel": True},
    ],
    ids=str,
)
def test_we_read_the_qdq_models_of_onnx_runtime(tmp_path, options):
    quantization.quantize_static(matmul(), tmp_path / "q.onnx", Batches(), **options)
    weights = interchange.read(tmp_path / "q.onnx")
    assert list(weights) == ["w"] and weights["w"].layout.storage_shape == (5, 72)
    assert_array_equal(weights["w"], weight_in(onnx.load(tmp_path / "q.onnx")))


def test_we_read_its_integer_operators(tmp_path):
    operators = {"quant_format": quantization.QuantFormat.QOperator, "per_channel": True}
    quantization.quantize_static(matmul(), tmp_path / "static", Batches(), **operators)
    quantization.quantize_dynamic(matmul(), tmp_path / "dynamic", per_channel=True)
    for name in ("static", "dynamic"):
        error = np.abs(np.asarray(interchange.read(tmp_path / name)["w"]) - W)
        assert error.max() > 0 and (error <= np.abs(W).max(0) / 253).all()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("bits", "layout"), [(4, "QOperator"), (8, "QOperator"), (4, "QDQ")])
def test_we_read_its_block_quantizer(symmetric, bits, layout):
    pytest.importorskip("onnx_ir", reason="ONNX Runtime's block quantizer needs onnx-ir")
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    config = nbits.DefaultWeightOnlyQuantConfig(
        32, symmetric, quant_format=quantization.QuantFormat[layout], bits=bits
    )
    quantizer = nbits.MatMulNBitsQuantizer(matmul(), algo_config=config)
    quantizer.process()
    model = quantizer.model.model
    # Its kernels may subtract the zero point after scaling, which rounds twice more.
    slack = 0 if layout == "QDQ" else 2**-22 * np.ptp(W)
    q = interchange.read(model)["w"]
    assert q.format.bits == bits and q.format.scale.block == (1, 32)
    np.testing.assert_allclose(q, run(model, x=EYE), rtol=0, atol=slack)


def test_matmul_nbits_with_float_zero_points_and_reordered_inputs():
    rng = np.random.default_rng(3)
    attributes = {"K": 64, "N": 8, "bits": 4, "block_size": 16, "domain": "com.microsoft"}
    model = model_of(
        [helper.make_node("MatMulNBits", ["x", "b", "s", "z", "g"], ["y"], **attributes)],
        {"x": EYE[:64, :64]},
        b=rng.integers(0, 256, (8, 4, 8), np.uint8),
        s=(rng.integers(1, 9, (8, 4)) * rng.choice([-0.25, 0.5], (8, 4))).astype("f4"),
        z=(rng.integers(0, 60, (8, 4)) / 4).astype("f4"),
        g=rng.permutation(np.arange(64, dtype=np.int32) // 16),
    )
    assert_array_equal(interchange.read(model)["b"], run(model, x=EYE[:64, :64]))


def test_prepacked_codes_are_refused():
    sizes = {"K": 16, "N": 1, "block_size": 16, "weight_prepacked": 1}
    node = helper.make_node("MatMulNBits", ["x", "b", "s"], ["y"], domain="com.microsoft", **sizes)
    model = model_of([node], {"x": EYE[:1, :16]}, b=np.ones((1, 1, 8), "u1"), s=np.ones(1, "f4"))
    with pytest.raises(ValueError, match=r"'b'.*weight_prepacked"):
        interchange.read(model)


def test_one_name_for_two_tensors_in_two_branches_is_refused():
    def choice(*scales):
        parts = [jq.quantize(np.ones(2, "f4"), "int8/tensor", scale=s) for s in scales]
        first, second = (interchange.from_qarray(q, "w").model().graph for q in parts)
        node = helper.make_node("If", ["x"], ["y"], then_branch=first, else_branch=second)
        return model_of([node], {"x": np.array(True)})

    assert_array_equal(interchange.read(choice(0.5, 0.5))["w"], [1, 1])
    with pytest.raises(ValueError, match="differs between subgraphs"):
        interchange.read(choice(0.5, 0.25))


def test_quantized_scales_and_the_default_axis():
    nodes = [
        helper.make_node("DequantizeLinear", ["m", "channel"], ["s"]),
        helper.make_node("DequantizeLinear", ["w", "s"], ["y"], block_size=2),
    ]
    w, m = np.int8([[1, 2, 3, 4], [5, 6, 7, -8]]), np.uint8([[1, 16], [3, 5]])
    model = model_of(nodes, {}, w=w, m=m, channel=np.float32([0.5, 0.25]))
    weights = interchange.read(model)
    assert list(weights) == ["w"]
    assert_array_equal(weights["w"], run(model))


def test_external_data_is_followed(tmp_path):
    q = jq.quantize(W, "int8", axis=0)
    options = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    onnx.save(interchange.from_qarray(q, "w").model(), tmp_path / "m.onnx", **options)
    assert_array_equal(interchange.read(tmp_path / "m.onnx")["w"], q)
    (tmp_path / "data").unlink()
    with pytest.raises(ValueError, match=r"m\.onnx.*external data"):
        interchange.read(tmp_path / "m.onnx")


def test_what_cannot_be_read_or_written_is_named():
    node = helper.make_node("DequantizeLinear", ["w", "s"], ["y"], axis=0)
    with pytest.raises(ValueError, match=r"tensor 'w'.*'scale' has shape \(3,\)"):
        interchange.read(model_of([node], {}, w=np.ones((2, 3), np.int8), s=np.ones(3, "f4")))
    with pytest.raises(ValueError, match=r"'w' may be quantized.*skip="):
        interchange.read(unknown := model_of([], {}, w=np.ones((2, 3), np.int8)))
    assert interchange.read(unknown, skip=["w"]) == {}
    with pytest.raises(ValueError, match=r"cannot express 'w'.*float offset"):
        interchange.from_qarray(jq.quantize(W, "u4:offset"), "w")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"jaxquant\[onnx\]"):
        interchange.read("m")


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2fnuz])
def test_float_codes_under_negative_scales(dtype):
    w, scales = np.vstack([W[:3], 0 * W[:1]]).astype(dtype), np.float32([-0.5, 2, -1, 1, -3])
    model = model_of([helper.make_node("DequantizeLinear", ["w", "s"], ["y"])], {}, w=w, s=scales)
    assert_array_equal(interchange.read(model)["w"], w.astype(np.float32) * scales)


@pytest.mark.parametrize(
    ("op", "flags", "shape", "stored"),
    [
        ("Gemm", {}, (4, 6), (6, 4)),
        ("Gemm", {"transB": 1}, (4, 6), (4, 6)),
        ("Conv", {}, (4, 3, 2), (4, 6)),
    ],
)
def test_a_weight_is_stored_along_the_axes_that_its_operator_contracts(op, flags, shape, stored):
    w, scales = np.arange(24, dtype=np.int8).reshape(shape), np.float32([1, 2, 3, 4])
    nodes = [
        helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(w)),
        helper.make_node("DequantizeLinear", ["w", "s"], ["floats"], axis=0),
        helper.make_node(op, ["x", "floats"], ["y"], **flags),
    ]
    q = interchange.read(model_of(nodes, {"x": w}, s=scales))["w"]
    assert q.layout.storage_shape == stored
    assert_array_equal(q, (w.T * scales).T)
