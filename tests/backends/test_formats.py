"""One suite over format × rows × backend, through the decorator. The oracle is NumPy's float64."""

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.backends import choices
from tests.formats.common import assert_is_product, normal, same_bits

# Those that only pick one of the others are left out.
BACKENDS = [name for name in choices() if name not in ("auto", "pallas")]
# One of each route, and whether both devices have a kernel for it.
SPECS = {
    "int8": True,
    "uint8": True,
    "fp8": True,
    "mxfp4": True,
    "int8/128": True,
    "w=int4/32,a=int8": True,
    "w=uint4/64": True,
    "w=int3,a=int8": True,
    "w=nf4": False,
    "w=fp8,a=int8": False,
    "w=vq(2;4;8x32;s8)": False,
}
K, N = 256, 40
W = normal(K, N, seed=1)


def dense(w, x):
    return x @ w


def cases():
    """The default tests take a diagonal of the table, and the slow ones the rest of it."""
    for i, spec in enumerate(SPECS):
        for j, rows in enumerate((1, 6, 70)):
            for k, backend in enumerate(BACKENDS):
                simulated = backend.startswith("interpret")
                if simulated and (i + j + k) % 3:
                    continue
                quick = not simulated and (i + j + k) % 3 == 0
                yield pytest.param(spec, rows, backend, marks=() if quick else pytest.mark.slow)


@pytest.mark.sampled
@pytest.mark.parametrize(("spec", "rows", "backend"), list(cases()))
def test_the_product_is_that_of_the_rounded_operands(spec, rows, backend):
    plan, x = jq.Plan(spec, backend=backend), normal(rows, K, seed=2)
    weights, activations = jq.ContractionPrecision.parse(spec).formats
    small = jq.quantize(W, weights, axis=0)
    try:
        [site] = jq.contractions(dense, plan, small, x)
    except ValueError as error:
        old = backend == "interpret:gpu" and jax.__version_info__ < (0, 11, 2)
        assert backend != "xla" and "no kernel computes" in str(error)
        assert old or not (backend.startswith("interpret") and SPECS[spec])
        return
    assert site.backend == backend.removeprefix("interpret:")
    model = jq.with_precision(plan)(dense)
    result = model(small, x)
    assert_is_product(result, jq.quantize(x, activations) if activations else x, small)
    if rows == 6 and not backend.startswith("interpret"):
        assert same_bits(model(W, x), result), "preparing a weight changes no bit"


def test_the_bound_sees_one_wrong_code_in_a_long_sum():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-127, 128, shape).astype(np.float32) for shape in [(2, 1024), (1024, 2)])
    b[0, 0] = 127
    right = (a.astype(np.float64) @ b).astype(np.float32)
    assert_is_product(right, a, b)
    a[0, 0] += 1
    with pytest.raises(AssertionError):
        assert_is_product(right, a, b)
