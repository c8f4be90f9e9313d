"""A few rows times 4-bit integers that a TPU decodes on chip, in its interpreter."""

import jax
import pytest

import jaxquant as jq
from tests.backends.programs import dense
from tests.formats.common import assert_is_product, normal, same_bits

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("spec", "rows", "k"),
    [
        ("w=uint4/64", 1, 330),
        pytest.param("w=s4/12:half:offset", 2, 30, marks=slow),
        pytest.param("w=u4:offset,a=int8", 20, 70, marks=slow),
    ],
)
def test_the_product_is_that_of_the_rounded_operands(capfd, spec, rows, k):
    weights, activations = jq.ContractionPrecision.parse(spec).formats
    small, x = jq.quantize(normal(k, 72, seed=1), weights, axis=0), normal(rows, k)
    plan = jq.Plan(spec, backend="interpret:tpu")
    result = jq.with_precision(plan)(dense)(small, x)
    assert_is_product(result, jq.quantize(x, activations) if activations else x, small)
    assert "in registers" in jq.contractions(dense, plan, small, x)[0].note
    assert "RACE DETECTED" not in "".join(capfd.readouterr())


@slow
def test_whole_rows_of_int4_by_int8_give_xlas_bits():
    w, x = normal(300, 40, seed=1), normal(3, 300)
    got, expected = (
        jq.with_precision("w=int4,a=int8", backend=name)(dense)(w, x)
        for name in ("interpret:tpu", "xla")
    )
    assert same_bits(got, expected)
