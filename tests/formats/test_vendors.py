"""Our formats against oneDNN itself and AIMET's LPBQ. `.ci/partners` runs these."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import DataType, QuantizationMode
from tests.formats.common import MATMUL, assert_is_product, normal, same_bits
from tests.partners import partner

pytestmark = pytest.mark.vendor

SRC, DST, WEIGHTS, SCALES, ZERO_POINTS = 1, 17, 33, 4096, 8192


class Argument(ctypes.Structure):
    _fields_ = (("arg", ctypes.c_int), ("memory", ctypes.c_void_p))


def dims(*sizes):
    return (ctypes.c_int64 * 12)(*sizes)


class OneDnn:
    """A matmul through oneDNN's C interface."""

    def __init__(self, library):
        self.library = ctypes.CDLL(library)
        # Keeps to the plain kernels: 3.13's AVX2 one for grouped weights dies on an illegal
        # instruction where there is no AVX-512. 3 is dnnl_cpu_isa_avx.
        self.library.dnnl_set_max_cpu_isa(3)
        self.engine = self.create("engine_create", 1, ctypes.c_size_t(0))
        self.stream = self.create("stream_create", self.engine, 1)

    def call(self, name, *args):
        status = getattr(self.library, f"dnnl_{name}")(*args)
        assert status == 0, f"dnnl_{name} returned {status}"

    def create(self, name, *args):
        handle = ctypes.c_void_p()
        self.call(name, ctypes.byref(handle), *args)
        return handle

    def describe(self, x):
        data_type = int(DataType.of(x.dtype))
        return self.create("memory_desc_create_with_strides", 2, dims(*x.shape), data_type, None)

    def matmul(self, tensors, parameters):
        """Fills `tensors[DST]`. Each parameter is (array, mask, groups, mode)."""
        attributes = self.create("primitive_attr_create")
        if tensors[SRC].dtype != tensors[WEIGHTS].dtype and tensors[SRC].dtype == np.float32:
            # Lets float activations meet integer weights.
            self.call("primitive_attr_set_fpmath_mode_v2", attributes, 0, 1)
        for arg, (x, mask, groups, mode) in parameters.items():
            shared = (attributes, arg & 255, mask, len(groups), dims(*groups))
            data_type = int(DataType.of(x.dtype))
            if arg & SCALES:
                self.call("primitive_attr_set_scales_v3", *shared, data_type, 0, int(mode))
            else:
                self.call("primitive_attr_set_zero_points", *shared, data_type)
        src, weights, dst = (self.describe(tensors[arg]) for arg in (SRC, WEIGHTS, DST))
        plan = self.create(
            "matmul_primitive_desc_create", self.engine, src, weights, None, dst, attributes
        )
        arrays = tensors | {arg: parameter[0] for arg, parameter in parameters.items()}
        arguments, buffers = [], []
        for arg, x in arrays.items():
            buffers.append(np.ascontiguousarray(x))
            if x.dtype.name in ("int4", "uint4"):
                nibbles = buffers[-1].view(np.uint8).ravel() & 15
                buffers.append(nibbles[::2] | nibbles[1::2] << 4)
            data = ctypes.c_void_p(buffers[-1].ctypes.data)
            memory = self.create("memory_create", self.describe(x), self.engine, data)
            arguments.append(Argument(arg, memory))
        primitive = self.create("primitive_create", plan)
        array = (Argument * len(arguments))(*arguments)
        self.call("primitive_execute", primitive, self.stream, len(arguments), array)
        self.call("stream_wait", self.stream)
        return tensors[DST]


@pytest.fixture(scope="module")
def onednn():
    try:
        return OneDnn("libdnnl.so.3")
    except OSError as error:
        pytest.skip(f"needs oneDNN on LD_LIBRARY_PATH: {error}")


def static(q, name, mask, groups=(), dtype=None):
    """A QArray's parameter as oneDNN takes it, for K by N weights."""
    values = np.asarray(getattr(q, name)).T
    return values.astype(dtype or values.dtype), mask, groups, QuantizationMode.STATIC_SAZP


def test_static_scales_and_zero_points_with_a_quantized_result(onednn):
    sazp = QuantizationMode.STATIC_SAZP.format
    # Weights of 7 bits, because oneDNN's pair sums saturate at 16 bits on CPUs without VNNI.
    x, w = jq.quantize(normal(8, 64), sazp(DataType.U8)), jq.quantize(normal(64, 32), "int7", 0)
    tensors = {SRC: np.asarray(x.unpacked()), WEIGHTS: np.asarray(w.unpacked()).T}
    parameters = {
        SCALES | SRC: static(x, "scale", 0),
        ZERO_POINTS | SRC: static(x, "offset", 0),
        SCALES | WEIGHTS: static(w, "scale", 2),
    }
    floats = onednn.matmul(tensors | {DST: np.zeros((8, 32), np.float32)}, parameters)
    # The integer sums are equal, and each side then rounds three times.
    np.testing.assert_allclose(jq.dot_general(x, w, MATMUL), floats, rtol=6 * 2**-24)

    ours = jq.dot_general(x, w, MATMUL, output=sazp(DataType.U8), scale=0.25, offset=100)
    parameters[SCALES | DST] = static(ours, "scale", 0)
    parameters[ZERO_POINTS | DST] = static(ours, "offset", 0)
    theirs = onednn.matmul(tensors | {DST: np.zeros((8, 32), np.uint8)}, parameters)
    assert same_bits(ours.unpacked(), theirs) and theirs.min() == 0


@pytest.mark.parametrize("data_type", [DataType.S4, DataType.U4, DataType.U8])
def test_grouped_weights(onednn, data_type):
    x = normal(8, 128)
    w = jq.quantize(normal(128, 32, seed=1), QuantizationMode.STATIC_SAZP.format(data_type, 32), 0)
    codes = np.asarray(w.unpacked()).T.astype(data_type.dtype)
    parameters = {
        SCALES | WEIGHTS: static(w, "scale", 3, (32, 1)),
        ZERO_POINTS | WEIGHTS: static(w, "offset", 3, (32, 1)),
    }

    def theirs(x):
        result = np.zeros((len(x), 32), np.float32)
        return onednn.matmul({SRC: x, WEIGHTS: codes, DST: result}, parameters)

    weights = theirs(np.eye(128, dtype=np.float32))
    np.testing.assert_array_equal(w, weights)
    assert_is_product(jq.dot_general(x, w, MATMUL), x, weights)


@pytest.mark.parametrize("data_type", [DataType.F8_E4M3, DataType.F8_E5M2, DataType.F4_E2M1])
@pytest.mark.parametrize("mode", [QuantizationMode.DYNAMIC_MX, QuantizationMode.DYNAMIC_FP])
def test_dynamic_modes_choose_the_same_scales_and_codes(onednn, mode, data_type):
    # The products are exact, with few enough bits that oneDNN's way through f16 rounds nothing.
    x = np.diag(np.float32([0, 2**-9, 2**-3, 1, 4, 16, 64, 256]))
    w = normal(8, 64).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    format = mode.format(data_type)
    ours = jq.dot_general(x, w, MATMUL, output=format)
    scales = np.zeros_like(np.asarray(ours.scale))
    tensors = {SRC: x, WEIGHTS: w, DST: np.zeros((8, 64), data_type.dtype)}
    theirs = onednn.matmul(tensors, {SCALES | DST: (scales, 3, format.scale.block, mode)})
    if mode is QuantizationMode.DYNAMIC_FP and not same_bits(ours.scale, scales):
        pytest.xfail("oneDNN 3.13 lacks the floor of 0.125 that 3.14 puts under these scales")
    assert same_bits(ours.scale, scales)
    if data_type is not DataType.F4_E2M1:
        # oneDNN 3.13 lets fp8 overflow here, where the MX rule saturates.
        largest, values = float(ml_dtypes.finfo(theirs.dtype).max), theirs.astype(np.float32)
        theirs = np.where(np.isfinite(values), values, np.copysign(largest, x @ w))
        theirs = theirs.astype(data_type.dtype)
    assert ours.codes.tobytes() == theirs.tobytes()[: ours.codes.size]


@pytest.mark.parametrize("data_type", [DataType.F8_E4M3, DataType.F8_E5M2])
def test_fp8_codes_differ_only_as_onednn_rounds_twice_and_overflows(onednn, data_type):
    x, w, mode = np.eye(8, dtype=np.float32), normal(8, 4096), QuantizationMode.DYNAMIC_MX
    ours = jq.dot_general(x, w, MATMUL, output=mode.format(data_type))
    scales, dtype = np.zeros_like(np.asarray(ours.scale)), data_type.dtype
    tensors = {SRC: x, WEIGHTS: w, DST: np.zeros(w.shape, dtype)}
    theirs = onednn.matmul(tensors, {SCALES | DST: (scales, 3, (1, 32), mode)})
    assert same_bits(ours.scale, scales)
    y, largest = w / scales.astype(np.float32).repeat(32, 1), float(ml_dtypes.finfo(dtype).max)
    once = np.clip(y, -largest, largest).astype(dtype)
    assert ours.codes.tobytes() == once.tobytes()
    inside = np.abs(y) <= largest
    assert same_bits(theirs[inside], y[inside].astype(np.float16).astype(dtype))
    assert not same_bits(theirs[inside], once[inside])


def test_lpbq_matches_aimet():
    quantsim = partner("aimet_onnx.quantsim")
    from onnx import TensorProto, helper, numpy_helper

    w, eye = normal(64, 24), np.eye(64, dtype=np.float32)
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)]
        for name, x in (("x", eye), ("y", w))
    ]
    node = helper.make_node("MatMul", ["x", "w"], ["y"], name="dense")
    graph = helper.make_graph([node], "dense", *ends, [numpy_helper.from_array(w, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    sim = quantsim.QuantizationSimModel(model)
    quantsim.set_lpbq_for_params(sim, 4, 16, op_types={"MatMul"}, strict=True)
    for name, quantizer in sim.qc_quantize_op_dict.items():
        quantizer.enabled = name == "w"
    sim.compute_encodings([{"x": eye}])
    theirs = sim.session.run(None, {"x": eye})[0]

    ours = jq.quantize(w, jq.QuantizationEncoding.BLOCKWISE_EXPANSION.format(block=16), axis=0)
    # A different code or multiplier would differ by a sixteenth at least. AIMET's scales pass
    # through float64 ranges, and so differ by roundings.
    np.testing.assert_allclose(ours, theirs, rtol=2**-21)
    assert not np.allclose(jq.quantize(w, "s4/16", axis=0), theirs, rtol=2**-5)
