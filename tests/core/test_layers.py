"""Rules for single layers of a scanned stack, against rounding each layer in NumPy."""

import numpy as np
import pytest
from jax import lax

import jaxquant as jq

W = np.random.default_rng(0).standard_normal((4, 8, 8)).astype(np.float32)
PARAMS, EYE = {"up_proj": W}, np.eye(8, dtype=np.float32)
PLAN = {"*up_proj@3": "native", "*@[01]": "w=int8", "*": "w=int3"}


def each(p, x):
    return lax.map(lambda w: x @ w, p["up_proj"])


def rounded(w, limit):
    step = np.abs(w).max(0) / limit
    return np.rint(w / step) * step


def test_each_layer_takes_its_own_rule():
    expected = [rounded(W[0], 127), rounded(W[1], 127), rounded(W[2], 3), W[3]]
    np.testing.assert_allclose(jq.with_precision(PLAN)(each)(PARAMS, EYE), expected, rtol=2.0**-21)
    sites = {
        s.name: (str(s.precision), s.repeats) for s in jq.contractions(each, PLAN, PARAMS, EYE)
    }
    assert sites == {
        ":up_proj@0": ("w=int8", 1),
        ":up_proj@1": ("w=int8", 1),
        ":up_proj": ("w=int3", 1),
        ":up_proj@3": ("native", 1),
    }


def test_a_layer_that_does_not_exist_and_a_stack_of_several_formats_warn():
    with pytest.warns(UserWarning, match="'\\*@4' matches no site"):
        jq.contractions(each, {"*@4": "native", "*": "int8"}, PARAMS, EYE)
    with pytest.warns(UserWarning, match="'up_proj' .one of its sites stays native"):
        assert jq.quantize_weights(each, PLAN, PARAMS, EYE)["up_proj"] is W


@pytest.mark.slow
def test_reports_and_calibration_follow_the_rules():
    plan = {"*@1": "native", "*@2": "uint8", "*": "int8"}
    report = jq.error_report(each, plan, PARAMS, EYE)
    assert {site.layer: site.harm > 0 for site in report} == {(i,): i != 1 for i in range(4)}
    statics = jq.calibrate(each, plan, PARAMS, [(EYE,)]).statics
    scales = {name: entry.static.lhs.scale[2] for name, entry in statics.items()}
    assert scales == pytest.approx({":up_proj": 1 / 127, ":up_proj@2": 1 / 255})
