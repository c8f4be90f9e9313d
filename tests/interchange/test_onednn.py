"""Masks and groups mean what oneDNN's manual says."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxquant as jq
from jaxquant.interchange.onednn import Memory, Parameter, from_qarray
from tests.interchange.cases import quick

W = np.random.default_rng(4).normal(size=(96, 6)).astype(np.float32)


def evaluate(memory):
    shape = memory.codes.shape

    def each(parameter):
        sizes = [1] * (len(shape) - len(parameter.groups)) + list(parameter.groups)
        assert all(n % size == 0 for n, size in zip(shape, sizes, strict=True))
        flat = np.zeros(shape, int)
        for d, index in enumerate(np.indices(shape)):
            if parameter.mask >> d & 1:
                flat = flat * (shape[d] // sizes[d]) + index // sizes[d]
        assert flat.max() + 1 == parameter.values.size
        return parameter.values.ravel()[flat].astype(np.float32)

    floats = memory.data_type.name.startswith("F")
    codes = memory.codes.view(memory.data_type.dtype) if floats else memory.codes
    zero = each(memory.zero_points) if memory.zero_points else 0
    return each(memory.scales) * (codes.astype(np.float32) - zero)


@pytest.mark.parametrize(
    ("format", "types", "mask", "groups"),
    quick(
        [
            ("int8", "S8 F32", 2, ()),
            ("uint8/tensor", "U8 F32", 0, ()),
            ("uint4/32", "U4 F32", 3, (32, 1)),
            ("int4/64", "S4 F32", 3, (32, 1)),
            ("int3/allx32:scale(bf16)", "S4 BF16", 3, (32, 6)),
            ("u4/32:zp(code;tensor)", "U4 F32", 3, (32, 1)),
            ("fp8/2x32", "F8_E4M3 F32", 3, (32, 2)),
            ("mxfp4", "F4_E2M1 E8M0", 3, (32, 1)),
            ("nvfp4", "F4_E2M1 F32", 3, (16, 1)),
        ],
        "int8",
        "uint4/32",
        "mxfp4",
    ),
)
def test_weights_go_there_and_back(format, types, mask, groups):
    q = jq.quantize(W, format, axis=0)
    memory = from_qarray(q)
    assert f"{memory.data_type.name} {memory.scales.data_type.name}" == types
    assert (memory.scales.mask, memory.scales.groups) == (mask, groups)
    assert_array_equal(evaluate(memory), q)
    assert_array_equal(memory.to_qarray(), q)


def test_scales_and_zero_points_have_their_own_masks():
    codes = np.arange(48).reshape(2, 4, 6) % 16
    scales = Parameter(np.arange(-3, 9, dtype=np.float16), mask=7, groups=(2, 2))
    memory = Memory(codes, jq.DataType.U4, scales, Parameter(np.int8([1, 2, 3, 99]), mask=2))
    assert_array_equal(memory.to_qarray(), evaluate(memory))
    assert_array_equal(evaluate(from_qarray(memory.to_qarray())), evaluate(memory))


def test_four_bit_codes_are_packed_low_nibble_first():
    assert Memory(np.array([1, -2, 7], ml_dtypes.int4), jq.DataType.S4).tobytes() == b"\xe1\x07"


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (Parameter(np.ones(6), mask=4), "2 dimensions"),
        (Parameter(np.ones(6), mask=1), r"need \(4, 1\)"),
        (Parameter(np.ones((6, 2)), mask=3, groups=(2, 1)), r"need \(2, 6\)"),
        (Parameter(np.ones(2), mask=1, groups=(2, 1)), "both of their mask bits"),
        (Parameter(np.ones(12), mask=3, groups=(3, 1)), "do not divide"),
        (Parameter(np.nan), "finite"),
    ],
)
def test_attributes_that_onednn_would_refuse_are_refused(scales, message):
    with pytest.raises(ValueError, match=message):
        Memory(np.ones((4, 6), np.int8), jq.DataType.S8, scales).to_qarray()


@pytest.mark.parametrize("data_type", [jq.DataType.BF16, jq.DataType.F32])
def test_plain_floats_are_refused_as_such(data_type):
    for call in (
        lambda: jq.QuantizationMode.STATIC_SAZP.format(data_type),
        lambda: Memory(W.astype(data_type.dtype), data_type).to_qarray(),
        lambda: from_qarray(jq.quantize(W, data_type.format())),
    ):
        with pytest.raises(ValueError, match=f"{data_type.name} is a plain float type"):
            call()
