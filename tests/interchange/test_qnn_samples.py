"""Real files open, and two descriptions of one model agree."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxquant.interchange import qnn
from tests.interchange.files import X, rounded


@pytest.fixture
def samples(shared):
    return shared / "reference" / "encodings"


def levels(params):
    """The scales, and the lowest and highest level of each in steps."""
    low, high = params.element.code_range
    return params.scales, params.offsets + low, params.offsets + high


@pytest.mark.filterwarnings("error")
def test_every_sample_opens(samples):
    found = {path.name: qnn.read(path) for path in samples.iterdir() if path.suffix != ".md"}
    assert [name for name in found if not found[name]] == ["net_float_blur.json"]
    assert len(found["net_float_blur.json"].unquantized) == 4
    assert found["context_binary_info.json"].unquantized == ("input_ids",)
    assert found["spec_examples_v2.1.0.json"]["lpbq"].block_scales.max() == 16
    assert "conv1.input.0" in found["v0.6.1_w8a16_torch.encodings"]


@pytest.mark.parametrize(
    "name", ["v0.4.0_yolov3.encodings", "override_16bit.encodings", "override_symmetric.json"]
)
def test_scale_and_offset_decide_the_levels(samples, name):
    raw, found = json.loads((samples / name).read_text()), qnn.read(samples / name)
    tensors = raw["activation_encodings"] | raw["param_encodings"]
    assert found.keys() == tensors.keys()
    for tensor, (item,) in tensors.items():
        bounds = item["offset"], item["offset"] + 2 ** item["bitwidth"] - 1
        x = X * np.float32(item["scale"] * 2 ** item["bitwidth"] / 30)
        expected = rounded(x, item["scale"], *bounds)
        assert_array_equal(found[tensor].quantize(x), expected, err_msg=tensor)


def test_the_converter_kept_the_levels_that_it_was_given(samples):
    before = qnn.read(samples / "v0.6.1_resnet18.encodings")
    after = qnn.read(samples / "net_resnet18_int8.json")
    for name, params in before.items():
        sanitized = "_" * name[0].isdigit() + name.replace(".", "_")
        other = after[sanitized.replace("fc_weight", "fc_weight_permute")]
        # The converter derives each scale again from float32 bounds: two roundings.
        np.testing.assert_allclose(params.scales, other.scales, rtol=2**-22)
        assert_array_equal(levels(params)[1:], levels(other)[1:], err_msg=name)


def test_the_torch_and_onnx_exports_agree(samples):
    torch = qnn.read(samples / "v1.0.0_cnn_torch.encodings")
    onnx = qnn.read(samples / "v1.0.0_cnn_per_channel.encodings")
    names = {f"conv{n}.output.0": f"/conv{n}/Conv_output_0" for n in (1, 2, 3)}
    names |= {"conv1.input.0": "t.1", "fc1.output.0": "/fc1/Gemm_output_0", "fc2.output.0": "32"}
    assert len(torch) == 10
    for name, params in torch.items():
        assert params == onnx[names.get(name, name)]


@pytest.mark.parametrize("version", ["0.6.1", "1.0.0", "2.0.0"])
def test_samples_convert_between_versions(samples, tmp_path, version):
    before = qnn.read(samples / "v0.4.0_yolov3.encodings")
    qnn.write(tmp_path / "out", before, version=version)
    after = qnn.read(tmp_path / "out")
    assert after == before
    assert after.roles == (before.roles if version != "2.0.0" else {})
