"""Which formats each backend takes, and why it declines the rest. Their products are drawn."""

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import transform
from jaxquant.backends import Target
from tests.backends.differential import backends
from tests.backends.programs import arguments, dense
from tests.formats.common import assert_is_product

NO_PRODUCT = "no 8-bit product"
# For the CPU's kernels, an H100's and a TPU's: the reason for declining, or None.
REASONS = {
    "int8": (None, None, None),
    "w=uint4/64": (None, None, None),
    "w=int8": (None, None, NO_PRODUCT),
    "w=nf4": (None, None, NO_PRODUCT),
    "w=int3/20": ("no multiple of 8", NO_PRODUCT, NO_PRODUCT),
    "w=int16,a=int8": ("of up to 8 bits", None, None),
    "w=s4/64:scale(u4):outer(row),a=int8": ("more than one int8 product", None, None),
    "w=vq(2;4;8x32;s8)": ("no scalar format", NO_PRODUCT, NO_PRODUCT),
}


@pytest.mark.parametrize("spec", REASONS)
@pytest.mark.parametrize(("column", "backend"), list(enumerate(["cpu", "pallas", "interpret:tpu"])))
def test_what_each_backend_accepts(monkeypatch, column, backend, spec):
    wanted = {"pallas": "interpret:gpu"}.get(backend, backend)
    if backend == "pallas":
        monkeypatch.setattr(transform, "default_target", lambda *_: Target("cuda", "NVIDIA H100"))
    if not any(name.startswith(wanted) for name in backends()):
        pytest.skip(f"{backend} does not run on this machine, or on jax {jax.__version__}")
    plan, shapes = jq.Plan(spec, backend=backend), arguments(spec, 6, 256, 40, np.float32)
    if reason := REASONS[spec][column]:
        with pytest.raises(ValueError, match=f"no kernel computes.*{reason}"):
            jq.contractions(dense, plan, *shapes)
    else:
        assert [site.backend for site in jq.contractions(dense, plan, *shapes)] == [wanted[-3:]]


def test_the_bound_sees_one_wrong_code_in_a_long_sum():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-127, 128, shape).astype(np.float32) for shape in [(2, 1024), (1024, 2)])
    b[0, 0] = 127
    right = (a.astype(np.float64) @ b).astype(np.float32)
    assert_is_product(right, a, b)
    a[0, 0] += 1
    with pytest.raises(AssertionError):
        assert_is_product(right, a, b)
