"""`python -m jaxquant inspect` tells files apart by their content."""

import json

import numpy as np
import onnx
import pytest

import jaxquant as jq
from jaxquant.__main__ import main
from tests.interchange.files import X, item, v061


@pytest.fixture
def inspect(tmp_path, capsys):
    def run(*flags):
        status = main(["inspect", str(tmp_path / "file"), *flags])
        out, err = capsys.readouterr()
        return status, " ".join((out + err).split())

    return run


def test_encodings(tmp_path, inspect):
    (tmp_path / "file").write_text(json.dumps(v061(w=[item(0.25, 0, 4, True)])), "utf-16")
    status, text = inspect()
    assert status != 0 and "'w'" in text and "--symmetric-zero 'signed'" in text
    status, text = inspect("--symmetric-zero", "signed")
    assert status == 0 and "w parameter BW_SCALE_OFFSET s4 1 0.25 0" in text


def test_onnx(tmp_path, inspect):
    q = jq.quantize(X, "uint8/tensor", scale=0.5, offset=3)
    onnx.save(jq.interchange.onnx.from_qarray(q, "<w>").model(), tmp_path / "file")
    assert "<w> 4x6 float32 uint8/tensor 29 1 0.5 3" in inspect()[1]
    assert "&lt;w&gt;" in inspect("--html")[1] and "<w>" not in inspect("--html")[1]


def test_our_own(tmp_path, inspect):
    batches = [(np.full(4, 254, np.float32),)]
    plan = jq.calibrate(lambda p, x: x @ p["w"], "int8", {"w": X}, batches, progress=False)
    jq.save(tmp_path / "file", {"w": jq.quantize(X, "int4", scale=2.0), "b": X[0], "plan": plan})
    status, text = inspect()
    assert status == 0 and "w 4x6 float32 int4 28 4 2" in text and "b 6 float32 24" in text
    assert "plan: rule * int8" in text and "plan: :w lhs static 1 2" in text


@pytest.mark.parametrize("data", [b"", b"name,scale\n", b"\x08\xff\xff", b'{"a": '])
def test_other_files_get_a_message(tmp_path, inspect, data):
    (tmp_path / "file").write_bytes(data)
    status, text = inspect()
    assert status != 0 and str(tmp_path / "file") in text
