"""Every workflow treats `x @ (W + A @ B)` as it treats `x @ W + x @ (A @ B)`."""

import numpy as np
import pytest

import jaxquant as jq
from tests.ptq import toys
from tests.ptq.toys import WIDTH, normal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
# The update dwarfs the weight, so rounding their sum would lose the weight.
PARAMS = {
    "w": normal(WIDTH, WIDTH),
    "a": 3 * normal(WIDTH, 2, seed=1),
    "b": normal(2, WIDTH, seed=2),
}
BATCHES = toys.inputs(2)


def adapted(p, x):
    return x @ (p["w"] + p["a"] @ p["b"])


def plain(p, x):
    return x @ p["w"]


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("w=int4", {}),
        pytest.param("int4", {"sequential": True}, marks=pytest.mark.slow),
        pytest.param("w=int4", {"mask": lambda x: x[:, 0] > 0}, marks=pytest.mark.slow),
    ],
)
def test_gptq_compensates_the_weight(spec, options):
    found, expected = (jq.gptq(f, spec, PARAMS, BATCHES, **options) for f in (adapted, plain))
    toys.assert_same(found, expected)


@pytest.mark.slow
def test_calibration_balances_the_weight():
    found, expected = (jq.calibrate(f, "int4+smooth", PARAMS, BATCHES) for f in (adapted, plain))
    toys.assert_same(found.statics[":w"].static, expected.statics[":w"].static)


def test_the_report_and_the_search_measure_the_prepared_function():
    ((x,), _), spec = BATCHES, "w=int4"
    small = jq.quantize_weights(adapted, spec, PARAMS, x)
    exact = adapted(PARAMS, x.astype(np.float64))
    error = np.linalg.norm(x @ (np.asarray(small["w"]) - PARAMS["w"])) / np.linalg.norm(exact)
    report, alone = (jq.error_report(f, spec, PARAMS, x) for f in (adapted, plain))
    # Two float32 sums of WIDTH terms are subtracted.
    assert report.total == pytest.approx(error, abs=2 * WIDTH * 2.0**-24)
    assert report[0].underflow == alone[0].underflow
    plan = jq.search_precision(adapted, PARAMS, [(x,)], candidates=[spec], tolerance=1.01 * error)
    assert plan == jq.Plan(spec)
