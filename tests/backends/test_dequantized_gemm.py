"""What XLA is given on accelerators, run on this CPU. The oracle is NumPy's float64."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.backends import Target
from jaxquant.backends.common.decoded import exact_in_bfloat16
from jaxquant.backends.traits import Units, units
from jaxquant.backends.xla import products
from jaxquant.replace.primitive import lowering
from tests.backends.programs import dense
from tests.formats.common import assert_is_product, normal, same_bits

A100, B200 = Target("cuda", "NVIDIA A100-SXM4-80GB"), Target("cuda", "NVIDIA B200")
MI300, TPU = Target("rocm", "AMD Instinct MI300X"), Target("tpu", "TPU v4")
SEVERAL = Target("cuda", "NVIDIA L4", partitioned=True)
slow = pytest.mark.slow


def product(monkeypatch, target, spec, x, w):
    """The result, and both operands as they were rounded."""
    monkeypatch.setattr(lowering, "lowering_target", lambda *_: target)
    weights, activations = jq.ContractionPrecision.parse(spec).formats
    small = jq.quantize(w, weights, axis=0)
    # A function of its own, so that nothing lowered for another target is used again.
    result = jq.with_precision(spec, backend="xla")(lambda w, x: dense(w, x))(small, x)
    return result, jq.quantize(x, activations) if activations else x, small


@pytest.mark.parametrize(
    ("target", "spec", "rows", "k"),
    [
        (A100, "w=uint4/32", 3, 101),
        pytest.param(A100, "nvfp4", 40, 128, marks=slow),
        (TPU, "w=int4/32,a=int8", 2, 96),
        pytest.param(A100, "w=mxfp6", 11, 96, marks=slow),
        pytest.param(A100, "w=vq(2;4;8x32;s8)", 5, 64, marks=slow),
        pytest.param(MI300, "fp8", 40, 72, marks=slow),
        pytest.param(A100, "fp8", 40, 72, marks=slow),
        pytest.param(A100, "w=fp8", 2, 72, marks=slow),
        pytest.param(A100, "w=u3/16:offset", 16, 44, marks=slow),
        pytest.param(A100, "w=vq(2;4;8x32;s8)", 1, 64, marks=slow),
        pytest.param(SEVERAL, "w=nf4", 5, 128, marks=slow),
        pytest.param(SEVERAL, "w=fp8,a=uint8", 5, 128, marks=slow),
        pytest.param(B200, "nvfp4", 40, 128, marks=slow),
    ],
)
def test_the_product_is_that_of_the_rounded_operands(monkeypatch, target, spec, rows, k):
    assert_is_product(*product(monkeypatch, target, spec, normal(rows, k), normal(k, 36, seed=1)))


@pytest.mark.parametrize("spec", ["uint8", pytest.param("w=int4,a=int8", marks=slow)])
def test_a_few_rows_of_integers_have_the_bits_that_a_cpu_gives(monkeypatch, spec):
    x, w = normal(2, 71), normal(71, 36, seed=1)
    results = [product(monkeypatch, target, spec, x, w)[0] for target in (A100, Target("cpu"))]
    assert same_bits(*results)


@pytest.mark.parametrize(("spec", "bits"), [("w=int4/32", 8), ("w=int16", 16)])
def test_a_bfloat16_model_keeps_the_bits_of_its_format(monkeypatch, spec, bits):
    x, w = normal(20, 64).astype(jnp.bfloat16), normal(64, 24, seed=1)
    monkeypatch.setattr(lowering, "lowering_target", lambda *_: A100)
    small = jq.quantize(jnp.asarray(w, jnp.bfloat16), spec[2:], axis=0)
    model = jq.with_precision(spec)(lambda w, x: jnp.dot(x, w, preferred_element_type="float32"))
    a = x.astype(np.float64)
    codes, scale = np.asarray(small.unpacked(), np.float64), np.asarray(small.scale, np.float64)
    b = (codes * np.repeat(scale, 64 // scale.shape[-1], -1)).T
    error = np.abs(model(small, x) - a @ b) / (np.abs(a) @ np.abs(b))
    assert error.max() < 2.0**-bits + 64 * 2.0**-24


def test_every_fp8_value_is_halved_exactly():
    x = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
    halved = np.asarray(products._halved(jnp.asarray(x)))
    assert halved.dtype == ml_dtypes.float8_e4m3fnuz
    np.testing.assert_array_equal(2 * halved.astype(np.float32), x.astype(np.float32))


@pytest.mark.parametrize(
    ("name", "exact"),
    [("uint8", True), ("s8:half", False), ("mxint8", True), ("nf4", False), ("u4:offset", False)],
)
def test_what_is_exact_in_bfloat16(name, exact):
    assert exact_in_bfloat16(jq.Format.parse(name), 256) == exact


@pytest.mark.parametrize(
    ("kind", "fp8"),
    [
        ("NVIDIA RTX A5000", None),
        ("Quadro RTX 5000", None),
        ("NVIDIA RTX 5000 Ada Generation", "ocp"),
        ("NVIDIA L40S", "ocp"),
        ("AMD Instinct MI250X", None),
        ("AMD Instinct MI325X", "fnuz"),
        ("AMD Instinct MI355X", "ocp"),
    ],
)
def test_units_are_told_from_the_name(kind, fp8):
    assert units(Target("cuda", kind)) == Units(fp8)
    assert units(Target("cuda", kind, portable=True)) == Units()
