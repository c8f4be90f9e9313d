"""A wrong argument is refused with its remedy."""

import dataclasses

import numpy as np
import pytest

import jaxquant as jq
from jaxquant.interchange import onednn, onnx, qnn

W = np.ones((4, 2), np.float32)
Q = jq.quantize(W, "int8", axis=0)
CODES, S8 = np.ones((4, 2), np.int8), jq.DataType.S8
SCALE_OFFSET = jq.QuantizationEncoding.SCALE_OFFSET
FOUND = {"w": qnn.QuantizeParams(SCALE_OFFSET, qnn.TensorType.SFIXED_POINT_8, 0.5)}


def dense(params, x):
    return x @ params["w"]


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: qnn.read({"encodings": []}), "path of a file"),
        (lambda: qnn.write({"w": Q}, "out"), "path first"),
        (lambda: qnn.write("out", jq.Plan("int8")), "weights before the plan"),
        (lambda: qnn.plan("model.encodings", dense, {"w": W}, W.T), r"qnn\.read"),
        (lambda: qnn.match({"w": Q}, dense, {"w": W}, W.T), r"qnn\.read"),
        (lambda: qnn.plan(FOUND, jq.with_precision("int8")(dense), {"w": W}, W.T), "__wrapped__"),
        (lambda: qnn.codes(W), r"jq\.quantize"),
        (lambda: qnn.QuantizeParams(SCALE_OFFSET, S8, 0.5), "data_type.*SFIXED_POINT_8"),
        (lambda: dataclasses.replace(FOUND["w"], narrow=None), "narrow must .* True or False"),
        (lambda: FOUND["w"].resolve(W), r"w\.shape"),
        (lambda: FOUND["w"].to_qarray(CODES, dtype=np.int8), "float type"),
        (lambda: onnx.read("model.onnx", contract=0), "maps names to axes"),
        (lambda: onnx.from_qarray(Q, ""), "name"),
        (lambda: onednn.Memory(CODES, S8, np.ones(2)), r"Parameter\(values"),
        (lambda: onednn.Memory(CODES, "s8").to_qarray(), "DataType's S4"),
        (lambda: onednn.Parameter(np.ones(2), 3, 64), "two sizes"),
    ],
)
def test_the_error_gives_the_remedy(call, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        call()


@pytest.mark.parametrize("size", [1e-50, 1e50])
def test_float64_scales_that_float32_cannot_hold_are_not_exported(x64, size):
    q = jq.quantize(np.float64([[size, -size], [0, 0]]), "int8")
    for export in (onednn.from_qarray, qnn.QuantizeParams.from_qarray):
        with pytest.raises(ValueError, match="range of float32"):
            export(q)
    usual = jq.quantize(np.float64([[127, -127], [0, 0]]), "int8")
    assert onednn.from_qarray(usual).scales.values.ravel().tolist() == [1, 0]
