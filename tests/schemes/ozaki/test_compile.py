"""Float64 products compile for a TPU, which holds them as pairs of float32."""

import jax
import pytest

from tests.backends.offline import compile_for, tpu_devices
from tests.schemes.ozaki.common import matmul

pytestmark = pytest.mark.compile


@pytest.mark.parametrize(("spec", "dtype"), [("ozaki", "float64"), ("ozaki2:6", "complex64")])
def test_xla_compiles_ozaki_for_a_tpu(x64, spec, dtype):
    x = jax.ShapeDtypeStruct((256, 256), dtype)
    compiled = compile_for(tpu_devices("v5e")[0], matmul(spec, backend="xla"), x, x)
    assert "s8[" in compiled.as_text()
