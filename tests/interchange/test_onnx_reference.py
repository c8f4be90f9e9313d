"""We read the values that ONNX's reference implementation computes, however a graph spells them."""

import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node
from onnx.reference import ReferenceEvaluator

from jaxquant.interchange.onnx import read

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RNG = np.random.default_rng(5)
W = RNG.normal(size=(64, 16)).astype(np.float32)
CODES = RNG.integers(-128, 128, W.shape, np.int8)
SCALES = RNG.uniform(0.01, 0.03, 16).astype(np.float32)
EYE = np.eye(64, dtype=np.float32)


def model_of(*nodes, opset=25, **constants):
    x = [helper.make_tensor_value_info("x", 1, None)] * any("x" in n.input for n in nodes)
    tensors = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    graph = helper.make_graph(nodes, "g", x, [helper.make_empty_tensor_value_info("y")], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def reference(model, x=EYE):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, {"x": x})[0]


def assert_same(model):
    ((name, q),), expected = read(model).items(), reference(model)
    assert name == "w" and q.dtype == expected.dtype
    assert_array_equal(np.asarray(q, np.float32), expected.astype(np.float32))
    return expected.astype(np.float32)


def pair(x, scale, zero, **options):
    quantize = node("QuantizeLinear", ["w", "s", "z"], ["q"], **options)
    zero = np.full(np.shape(scale), zero, np.asarray(zero).dtype)
    return model_of(
        quantize, node("DequantizeLinear", ["q", "s", "z"], ["y"]), w=x, s=scale, z=zero
    )


@pytest.mark.parametrize(
    ("x", "scale", "precision"),
    [
        ("float16", "float32", 0),
        ("float32", "float16", 0),
        ("float16", "float16", 0),
        ("bfloat16", "bfloat16", 0),
        ("float32", "float32", TensorProto.FLOAT16),
        ("float32", "float16", TensorProto.BFLOAT16),
        ("float16", "float16", TensorProto.FLOAT),
    ],
)
def test_the_division_has_the_references_precision(x, scale, precision):
    assert_same(pair(W.astype(x), SCALES.astype(scale), np.int8(3), precision=precision))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("dtype", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_float8_overflows_unless_it_saturates(dtype, saturate):
    zero = np.zeros((), f"float8_{dtype}")
    scale = np.float32(1 / float(ml_dtypes.finfo(zero.dtype).max))
    assert np.isfinite(assert_same(pair(W, scale, zero, saturate=saturate))).all() == saturate


@pytest.mark.parametrize("dtype", ["float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "uint2"])
def test_the_narrowest_types(dtype):
    if "float6" in dtype and not hasattr(TensorProto, "FLOAT6E2M3"):
        pytest.skip(f"onnx {onnx.__version__} has no 6-bit floats")
    assert_same(pair(W, 4 * SCALES, np.zeros((), dtype), saturate=0))
    assert_same(
        model_of(node("DequantizeLinear", ["w", "s"], ["y"]), w=abs(W).astype(dtype), s=SCALES)
    )


BETWEEN = {
    "Identity": lambda a, b: node("Identity", [a], [b]),
    "Transpose": lambda a, b: node("Transpose", [a], [b], perm=[1, 0]),
    "Clip": lambda a, b: node("Clip", [a, "", "top"], [b]),
    "Reshape": lambda a, b: node("Reshape", [a, "shape"], [b]),
}


@pytest.mark.parametrize("op", BETWEEN)
@pytest.mark.parametrize("place", ["before", "inside", "codes"])
def test_weights_behind_other_operators(op, place):
    last, between = node("DequantizeLinear", ["b", "s", "z"], ["y"]), BETWEEN[op]
    nodes = {
        "before": [between("w", "a"), node("QuantizeLinear", ["a", "s", "z"], ["b"])],
        "inside": [node("QuantizeLinear", ["w", "s", "z"], ["a"]), between("a", "b")],
        "codes": [between("w", "b")],
    }[place]
    top, w = np.array(1, "f4" if place == "before" else "i1"), CODES if place == "codes" else W
    assert_same(model_of(*nodes, last, w=w, s=SCALES[0], z=np.int8(0), top=top, shape=[16, 64]))


def test_a_weight_that_is_computed_is_refused_unless_skipped():
    nodes = node("Neg", ["v"], ["w"]), *pair(W, SCALES, np.int8(0)).graph.node
    model = model_of(*nodes, v=W, s=SCALES, z=np.zeros(16, "i1"))
    with pytest.raises(ValueError, match=r"'w'.*computed by Neg.*skip="):
        read(model)
    assert read(model, skip=["w"]) == {}


@pytest.mark.parametrize("scale", [{"value_float": 0.3}, {"value_floats": SCALES.tolist()}])
def test_literal_constants_and_a_zero_point_through_cast(scale):
    nodes = [node("Constant", [], ["s"], **scale), node("Constant", [], ["n"], value_int=-5)]
    nodes += [node("Cast", ["n"], ["z"], to=TensorProto.INT8)]
    assert_same(model_of(*nodes, node("DequantizeLinear", ["w", "s", "z"], ["y"]), w=CODES))


def integer_product(*after, quantize=None, w=CODES, **constants):
    quantize = quantize or node("QuantizeLinear", ["x", "step"], ["a"])
    product = node("MatMulInteger", ["a", "w", "", "z"], ["i"]), node("Cast", ["i"], ["f"], to=1)
    constants = {"step": np.float32(0.25), "z": np.int8(2), "k": SCALES} | constants
    return model_of(quantize, *product, *after, w=w, **constants)


@pytest.mark.parametrize(
    "model",
    [
        integer_product(node("Mul", ["step", "k"], ["b"]), node("Mul", ["b", "f"], ["y"])),
        integer_product(node("Mul", ["f", "step"], ["b"]), node("Mul", ["b", "k"], ["y"])),
        integer_product(node("Mul", ["f", "k"], ["y"]), k=SCALES[0]),
        integer_product(
            node("Mul", ["found", "k"], ["b"]),
            node("Mul", ["f", "b"], ["y"]),
            quantize=node("DynamicQuantizeLinear", ["x"], ["a", "found", "unused"]),
        ),
        integer_product(
            node("Mul", ["f", "k"], ["y"]),
            w=CODES.reshape(2, 64, 8),
            z=CODES[0].reshape(2, 1, 8),
            k=SCALES.reshape(2, 1, 8),
        ),
    ],
    ids=["joined", "in turn", "folded", "dynamic", "stack"],
)
def test_the_scale_of_matmul_integer_is_found_by_its_use(model):
    # Our value rounds once, and the graph's at most three times.
    np.testing.assert_allclose(read(model)["w"], reference(model), rtol=4 * 2**-24)


def test_matmul_integer_with_no_scale_or_with_two():
    with pytest.raises(ValueError, match=r"scale is unknown.*'w_scale'"):
        read(integer_product())
    assert_array_equal(read(integer_product(w_scale=np.float32(1)))["w"], CODES.astype(int) - 2)
    both = node("Mul", ["j", "k"], ["b"]), node("Mul", ["b", "f"], ["y"])
    with pytest.raises(ValueError, match=r"any of \['j', 'k'\]. Name it 'w_scale'"):
        read(integer_product(*both, j=SCALES[0], k=SCALES[1]))


def save_apart(path, location="data"):
    model = model_of(node("DequantizeLinear", ["w", "s"], ["y"]), w=CODES, s=SCALES)
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    for tensor in model.graph.initializer:
        next(e for e in tensor.external_data if e.key == "location").value = location
    path.write_bytes(model.SerializeToString())


def test_external_data_behind_links_as_in_a_hubs_cache(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    save_apart(tmp_path / "blobs/model", "m.data")
    (tmp_path / "snapshot/m.onnx").symlink_to("../blobs/model")
    (tmp_path / "snapshot/m.data").symlink_to("../blobs/data")
    assert_array_equal(read(tmp_path / "snapshot/m.onnx")["w"], CODES * SCALES)


def test_a_model_cannot_name_data_outside_its_folder(tmp_path):
    (tmp_path / "inner").mkdir()
    for location in ("../data", str(tmp_path / "data")):
        save_apart(tmp_path / "m.onnx", location)
        with pytest.raises(ValueError, match="outside the model's folder"):
            read((tmp_path / "m.onnx").rename(tmp_path / "inner/m.onnx"))


SMALL = {"w": CODES[:2, :2], "s": SCALES[:2], "z": CODES[0, :2]}
DAMAGED = {
    "pair": lambda: pair(W[:2, :2], SCALES[:2], np.int8(1), precision=1, output_dtype=3),
    "cast": lambda: model_of(
        node("Transpose", ["w"], ["t"]),
        node("DequantizeLinear", ["t", "s", "z"], ["d"], axis=1, output_dtype=1),
        node("Cast", ["d"], ["y"], to=10),
        **SMALL,
    ),
    "integer": lambda: integer_product(node("Mul", ["f", "s"], ["y"]), **SMALL, k=SCALES[0]),
    "blocks": lambda: model_of(
        node("MatMulNBits", ["x", "w", "s", "z"], ["y"], K=16, N=1, block_size=16, bits=4),
        w=np.ones((1, 1, 8), "u1"),
        s=SCALES[:1],
        z=np.ones(1, "u1"),
    ),
    "external": None,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", DAMAGED)
def test_with_any_bit_flipped_a_model_is_read_or_refused_by_name(tmp_path, kind):
    path = tmp_path / "m.onnx"
    onnx.save(DAMAGED[kind](), path) if DAMAGED[kind] else save_apart(path)
    assert list(read(path)) == ["w"]
    data, refused = np.frombuffer(path.read_bytes(), np.uint8), 0
    for flip in np.packbits(np.eye(8 * len(data), dtype=bool), 1):
        path.write_bytes(data ^ flip)
        with warnings.catch_warnings(action="ignore"):
            try:
                read(path)
            except ValueError as error:
                assert "m.onnx" in str(error)
                refused += 1
    assert refused
