"""`pytest --device`: the numerical tests and the differential test, on the default accelerator.

Without the option, tests run on eight CPU devices. With `JAX_PLATFORMS=cpu` it rehearses on one.
"""

import inspect
import os
import re

import jax
import pytest

# Files whose tests compare values with an oracle, and so hold on any device.
FILES = re.compile(
    r"tests/(backends/test_(differential|gemv)|core/test_products|interpreter/test_convolutions"
    r"|formats/test_(elements|quantize|ranges|superblocks)|multiword/test_arithmetic"
    r"|schemes/test_(integers|quantized)|schemes/ozaki/test_(exact|guard|products))\.py"
)
# What shows that one of their tests reads a CPU's program, or needs several devices.
_OF_THE_HOST = re.compile(r"as_text|memory_analysis|[mM]esh|backend=\"cpu\"")


def configure(wanted):
    if not wanted:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)
        return
    # So that pytest's workers can share a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # The tests' bounds are float32's, and by default an accelerator multiplies with fewer bits.
    jax.config.update("jax_default_matmul_precision", "highest")
    if jax.default_backend() == "cpu" and os.environ.get("JAX_PLATFORMS") != "cpu":
        raise pytest.UsageError(
            '--device needs a GPU or a TPU, but JAX finds only a CPU. Install "jax[cuda13]" or '
            '"jax[tpu]". To rehearse on the CPU, set JAX_PLATFORMS=cpu.'
        )


def suits(item):
    """Whether a test of one of `FILES` can run on the default device."""
    source = inspect.getsource(item.function)
    # A TPU has no true float64.
    wide = "x64" in item.fixturenames or "float64" in item.name or "enable_x64" in source
    return not _OF_THE_HOST.search(source) and not (wide and jax.default_backend() == "tpu")
