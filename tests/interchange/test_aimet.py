"""AIMET itself loads what we write, and we read what it writes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxquant as jq
from jaxquant.interchange import qnn

pytestmark = pytest.mark.vendor

RNG = np.random.default_rng(5)
PARAMS = {"w": RNG.normal(size=(64, 64)).astype(np.float32)}
X = RNG.normal(size=(8, 64)).astype(np.float32)
NAMES = {"w": "w", ":w": "x"}
LPBQ = "s4/16:scale(u4):outer(row)"
CASES = [("0.6.1", "int8"), ("0.6.1", "uint4/tensor")] + [
    (version, format) for version in ("1.0.0", "2.0.0") for format in ("int8", "int4/16", LPBQ)
]


def dense(params, x):
    return x @ params["w"]


def simulation(format):
    import aimet_onnx
    from aimet_onnx import quantsim
    from onnx import helper, numpy_helper

    x, y = (helper.make_tensor_value_info(name, 1, X.shape) for name in "xy")
    node = helper.make_node("MatMul", ["x", "w"], ["y"], "mm")
    graph = helper.make_graph([node], "g", [x], [y], [numpy_helper.from_array(PARAMS["w"], "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    sim = aimet_onnx.QuantizationSimModel(model)
    if format == LPBQ:
        quantsim.set_grouped_blockwise_quantization_for_weights(sim, "MatMul", 4, 8, 16)
    elif "/16" in format:
        quantsim.set_blockwise_quantization_for_weights(sim, "MatMul", 4, True, 16)
    sim.qc_quantize_op_dict["y"].enabled = False
    return sim


def assert_same_product(sim, plan, params):
    ours = jq.with_precision(plan)(dense)(params, X)
    # AIMET sums 64 float32 products, each of two rounded operands.
    bound = 66 * 2**-24 * (np.abs(X) @ np.abs(PARAMS["w"])).max()
    assert_allclose(sim.session.run(None, {"x": X})[0], ours, rtol=0, atol=bound)
    assert np.abs(ours - dense(PARAMS, X)).max() > 100 * bound


@pytest.mark.parametrize(("version", "format"), CASES)
def test_aimet_computes_our_product_from_our_file(tmp_path, version, format):
    from aimet_onnx.quantsim import load_encodings_to_sim

    plan = jq.calibrate(dense, f"w={format},a=uint8", PARAMS, [(X,)], progress=False)
    prepared = jq.quantize_weights(dense, plan, PARAMS, X)
    qnn.write(tmp_path / "ours.encodings", prepared, plan, names=NAMES, version=version)
    sim = simulation(format)
    load_encodings_to_sim(sim, str(tmp_path / "ours.encodings"), strict=False)
    assert_same_product(sim, plan, prepared)


@pytest.mark.parametrize(("version", "format"), [case for case in CASES if "uint" not in case[1]])
def test_we_compute_its_product_from_its_file(tmp_path, version, format):
    sim = simulation(format)
    sim.compute_encodings([{"x": X}])
    sim.export(str(tmp_path), "theirs", encoding_version=version)
    theirs = qnn.read(tmp_path / "theirs.encodings")
    plan = qnn.plan(theirs, dense, PARAMS, X, names=NAMES, by_input=())
    assert_same_product(sim, plan, PARAMS)
