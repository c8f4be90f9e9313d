"""The peers in the benchmarks run the examples' own networks."""

import numpy as np
import pytest

import jaxquant as jq
from benchmarks import prepared
from benchmarks.comparison import session

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("spec", ["w=int4/128", "w=int4/128,a=int8"])
def test_onnx_runtime_gets_our_codes_when_the_last_block_is_short(spec):
    rng = np.random.default_rng(0)
    x, w = rng.choice(np.float32([-1, 1]), (3, 204)), rng.standard_normal((204, 5), np.float32)
    small = jq.quantize_weights(prepared.dense, spec, w, x)
    rounded = np.asarray(small.dequantize(), np.float64)
    # Rows of ±1 lose nothing to int8, which leaves a float32 sum of 204 terms.
    bound = 204 * 2.0**-24 * np.abs(rounded).sum(0).max()
    np.testing.assert_allclose(prepared.onnx_run(spec, small, x).run(), x @ rounded, 0, bound)


def test_a_missing_qwix_is_refused_before_anything_is_measured(monkeypatch, capsys):
    from benchmarks import accuracy

    monkeypatch.setattr("sys.argv", ["accuracy", "resnet", "int8", "qwix"])
    monkeypatch.setattr(accuracy.timing, "installed", lambda module: False)
    monkeypatch.delattr(accuracy, "task_for")
    with pytest.raises(SystemExit):
        accuracy.main()
    assert "a jax on which Qwix imports" in capsys.readouterr().err


@pytest.mark.model
def test_the_onnx_resnet_is_ours():
    from benchmarks import resnet
    from examples.resnet import model, photos

    params, images = model.load(), photos.crops(photos.read(), 2)
    peer = session(resnet.to_onnx(params).SerializeToString())
    (theirs,) = peer.run(None, {"images": model.normalize(images).transpose(0, 3, 1, 2)})
    # Logits of about 10 pass through 18 float32 sums of at most 4608 terms, or 68².
    np.testing.assert_allclose(theirs, model.logits(params, images), 0, 10 * 18 * 68 * 2.0**-24)
