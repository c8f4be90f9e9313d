"""Formats that no array can hold are refused before anything is computed."""

import numpy as np
import pytest

import jaxquant as jq
from jaxquant.formats import Grid
from jaxquant.interchange import qnn


def test_a_floor_beyond_float32():
    with pytest.raises(ValueError, match="finite in float32"):
        jq.Format.parse("int8:min(1e39)")


@pytest.mark.parametrize("format", ["vq(64;12;1x64;s8)", "vq(2;6;32768x32768;s8)"])
def test_codebooks_or_tiles_of_a_billion_entries(format):
    with pytest.raises(ValueError, match=f"take {2**30} entries"):
        jq.quantize(np.ones((512, 512), np.float32), format)


def test_a_devices_codebook_of_a_billion_entries():
    sizes = {"rows_per_block": 32, "columns_per_block": 256, "vector_dimension": 2, "bitwidth": 8}
    vector, signed = jq.QuantizationEncoding.VECTOR, qnn.TensorType.SFIXED_POINT_8
    with pytest.raises(ValueError, match="index_bitwidth must be"):
        qnn.QuantizeParams(vector, signed, [1], vector_stride=1, index_bitwidth=30, **sizes)


def test_mx_keeps_subnormal_elements_and_scales_but_the_cpu_flushes_subnormal_floats():
    x = np.zeros((3, 32), np.float32)
    x[:, :2] = [[6, 0.5], [6 * 2.0**-127, 2.0**-126], [6 * 2.0**-127, 2.0**-127]]
    q = jq.quantize(x, "mxfp4")
    assert np.asarray(q.scale).astype(np.float64).ravel().tolist() == [1, 2.0**-127, 2.0**-127]
    assert q.unpacked()[:, :2].tolist() == [[7, 1], [7, 4], [7, 0]]
    x[2, 1] = 0
    np.testing.assert_array_equal(q.dequantize(), x)
    tiny = jq.QArray.from_codes(np.ones((1, 32), np.uint8), "mxfp4", Grid(np.float32(2.0**-127)))
    assert not np.asarray(tiny.dequantize()).any()
