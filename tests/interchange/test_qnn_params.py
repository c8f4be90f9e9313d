"""QuantizeParams holds each of the 13 encodings, and loses nothing of our formats."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxquant as jq
from jaxquant.formats import Mapping
from jaxquant.formats.layout import Layout
from jaxquant.interchange import qnn
from jaxquant.interchange.qnn import QuantizeParams, TensorType
from jaxquant.interchange.tensors import Blocked, _moved
from tests.interchange.cases import quick
from tests.interchange.files import net, read

Encoding = jq.QuantizationEncoding
W = np.random.default_rng(0).normal(size=(64, 40)).astype(np.float32)


def spread(values, block, shape):
    index = np.indices(shape) // np.reshape(block, (-1,) + (1,) * len(shape))
    return np.asarray(values, np.float32)[np.ravel_multi_index(index, index.max((1, 2)) + 1)]


def evaluate(encoding, payload, codes):
    """A matrix's values, by the formulas of QNN's reference."""
    payload = payload.get("bwAxisScaleOffset", payload)
    by_axis = [1 if a == payload.get("axis") else n for a, n in enumerate(codes.shape)]
    block = payload.get("blockSize", payload.get("blockDimensions", by_axis))
    if encoding is Encoding.MICROSCALING:
        dtype = {1: ml_dtypes.float8_e4m3fn, 4: ml_dtypes.float4_e2m1fn}[payload["valueEncoding"]]
        scales = 2.0 ** (np.array(payload["blockScales8"]) - 127)
        return codes.view(dtype).astype(np.float32) * spread(scales, block, codes.shape)
    lists = [
        payload[k] for k in ("scaleOffset", "scaleOffsets", "floatScaleOffset") if k in payload
    ]
    pairs = lists[0] if lists else [payload]
    s, o = (payload.get(k + "s") or [pair[k] for pair in pairs] for k in ("scale", "offset"))
    s, o = spread(s, block, codes.shape), spread(o, block, codes.shape)
    q = codes.astype(np.float32) + (0, 1, 0.5)[payload.get("mapping", 0)]
    if "blocksScale8" in payload:
        m = np.reshape(payload["blocksScale8"], (-1, payload["numBlocksPerAxis"]))
        m = np.repeat(m, codes.shape[1 - payload["axis"]] // m.shape[1], 1).astype(np.float32)
        s = s * (m.T if payload["axis"] else m)
    return s * q + o if "floatScaleOffset" in payload else s * (q + o)


@pytest.mark.parametrize(
    "encoding",
    quick(
        Encoding,
        Encoding.SCALE_OFFSET,
        Encoding.BW_AXIS_SCALE_OFFSET,
        Encoding.BLOCKWISE_EXPANSION,
        Encoding.MICROSCALING,
    ),
    ids=lambda e: e.name,
)
def test_each_encoding_survives_the_struct(tmp_path, encoding):
    mapped = {"mapping": Mapping(2 - encoding % 2)} if "MAPPED" in encoding.name else {}
    q = jq.quantize(W, encoding.format(**mapped), axis=0)
    params, codes = QuantizeParams.from_qarray(q), qnn.codes(q)
    assert params.encoding is encoding

    # A float offset may be added with or without rounding the product first.
    slack = 2**-23 * np.ptp(W) if "FLOAT" in encoding.name else 0
    np.testing.assert_allclose(evaluate(encoding, params.payload, codes), q, rtol=0, atol=slack)
    document = net(params.data_type, encoding, **{encoding.name.lower(): params.payload})
    back = read(tmp_path, document)["w"].to_qarray(codes, contract=0)
    assert (back.format, back.layout) == (q.format, q.layout)
    assert_array_equal(back, q)
    assert_array_equal(params.quantize(W), q)


@pytest.mark.parametrize(
    "format",
    quick(
        [
            "int8",
            "int3/16",
            "uint4/24",
            "fp8/32x32",
            "nvfp4",
            "mxint8",
            "int4/32:scale(f16)",
            "uint16",
        ],
        "int8",
        "uint4/24",
    ),
)
def test_our_formats_keep_their_values(format):
    w = W.copy()
    w[:, 3] = 0
    q = jq.quantize(w, format, axis=0)
    params = QuantizeParams.from_qarray(q)
    assert (params.scales > 0).all()
    assert_array_equal(params.to_qarray(qnn.codes(q)), q)


def test_an_encoding_can_be_chosen_and_must_fit():
    q = jq.quantize(W, "int8", axis=0)
    params = QuantizeParams.from_qarray(q, Encoding.BLOCK)
    assert params.payload["blockSize"] == [64, 1]
    assert params.to_qarray(qnn.codes(q)).format == q.format
    with pytest.raises(ValueError, match="SCALE_OFFSET does not share"):
        QuantizeParams.from_qarray(q, Encoding.SCALE_OFFSET)


def test_only_the_low_bits_of_a_code_count():
    params = QuantizeParams(Encoding.BW_SCALE_OFFSET, TensorType.SFIXED_POINT_8, 2, bitwidth=4)
    assert params.to_qarray(np.uint8([0xFD, 0x0D, 0x17])).dequantize().tolist() == [-6, -6, 14]


def test_a_nan_spoils_its_channel_and_no_other():
    params = QuantizeParams(Encoding.AXIS_SCALE_OFFSET, TensorType.SFIXED_POINT_8, [1, 2], axis=0)
    assert_array_equal(params.quantize([[np.nan, 1], [4.2, 6]]), [[np.nan, np.nan], [4, 6]])


def test_expansion_adds_its_offset_after_the_multiplier():
    params = QuantizeParams(
        Encoding.BLOCKWISE_EXPANSION,
        TensorType.SFIXED_POINT_4,
        [0.5, 2],
        [1, -3],
        axis=0,
        block_scales=[1, 16, 2, 3],
        block_scale_bitwidth=4,
    )
    q = params.to_qarray(np.full((2, 4), 2))
    assert q.dequantize().tolist() == [[1.5, 1.5, 16.5, 16.5], [2, 2, 6, 6]]
    assert QuantizeParams.from_qarray(q) == params.resolve((2, 4))


def test_what_qnn_lacks_is_refused():
    q = jq.quantize(W, "int8", axis=0)
    with pytest.raises(ValueError, match="rotated"):
        QuantizeParams.from_qarray(dataclasses.replace(q, rotated=True))
    with pytest.raises(ValueError, match="table"):
        QuantizeParams.from_qarray(jq.quantize(W, "nf4"))
    with pytest.raises(ValueError, match="SCALE_OFFSET has no axis"):
        QuantizeParams(Encoding.SCALE_OFFSET, TensorType.UFIXED_POINT_8, 1, axis=0)


@given(data=st.data(), shape=st.lists(st.integers(1, 6), min_size=1, max_size=4).map(tuple))
def test_parameters_follow_their_entries_through_any_layout(data, shape):
    order = data.draw(st.permutations(range(len(shape))))
    rows = int(np.prod([shape[a] for a in order[: data.draw(st.integers(0, len(shape)))]]))
    layout = Layout.identity(shape).transpose(order).reshape((rows, int(np.prod(shape)) // rows))
    block = tuple(data.draw(st.integers(1, n)) for n in shape)
    values = np.arange(np.prod([-(-n // b) for n, b in zip(shape, block, strict=True)]))
    part = Blocked.of(values, block, shape)

    def each(part, shape):
        index = [
            i // (b or n) for i, b, n in zip(np.indices(shape), part.block, shape, strict=True)
        ]
        return part.values[tuple(index)]

    moved = _moved(part, layout, to_stored=True)
    expected = each(part, shape).transpose(order).reshape(layout.storage_shape)
    assert_array_equal(each(moved, layout.storage_shape), expected)
    assert_array_equal(each(_moved(moved, layout, to_stored=False), shape), each(part, shape))
