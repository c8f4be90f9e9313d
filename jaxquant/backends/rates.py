"""Estimates whether emulation is slower than a device's own floats.

>>> n, double = 4096, np.dtype("float64")
>>> for kind in "NVIDIA GeForce RTX 4090", "Tesla V100-SXM2-16GB":
...     print(slowdown(Target("cuda", kind), double, 16, 2 * n**3, 3 * n**2) > 1)
False
True
"""

import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxquant.backends.base import Target


class _Rates(NamedTuple):
    """Operations and bytes a second, and the seconds that starting a kernel takes."""

    int8: float
    half: float
    single: float
    double: float
    bandwidth: float
    launch: float


# Round figures for a typical member of each class, of which only ratios matter. None is measured.
# A device is in the first class whose pattern matches its platform and its kind.
_CLASSES = {
    r"cuda .*\b(A100|A30|A800)\b": _Rates(6e14, 3e14, 2e13, 2e13, 2e12, 5e-6),
    r"cuda .*\b[PV]100": _Rates(6e13, 1e14, 1.5e13, 7e12, 9e11, 5e-6),
    r"cuda ($|.*\bG?(H[128]00|B[12]00)\b)": _Rates(1.5e15, 8e14, 6e13, 6e13, 3e12, 5e-6),
    r"rocm ($|.*MI\d)": _Rates(2e15, 1e15, 1.3e14, 1.3e14, 5e12, 5e-6),
    r"cuda|rocm": _Rates(6e14, 2e14, 8e13, 1.2e12, 1e12, 5e-6),
    r"tpu": _Rates(4e14, 2e14, 3e13, 1e12, 8e11, 1e-6),
    r"": _Rates(8e11, 2e11, 2e11, 1e11, 2e10, 1e-6),
}
_KERNELS = 20


def slowdown(target: Target, dtype: np.dtype, products: int, flops: int, entries: int) -> float:
    """An estimate of an emulated product's time, over the native one's.

    Args:
        target: The device.
        dtype: The result's type.
        products: The int8 products that emulate a real one.
        flops: As a listing counts them.
        entries: Those of both operands and the result.
    """
    device = f"{target.platform} {target.device_kind}"
    rates = next(rates for pattern, rates in _CLASSES.items() if re.match(pattern, device))
    rate = {16: rates.half, 32: rates.single, 64: rates.double}[jnp.finfo(dtype).bits]
    theirs, ours = (4, 3) if dtype.kind == "c" else (1, 1)
    native = max(theirs * flops / rate, entries * dtype.itemsize / rates.bandwidth)
    # Floats are read to be measured and to be split. Each plane is written, and then read.
    traffic = 2 * entries * (dtype.itemsize + ours * products)
    emulated = ours * products * flops / rates.int8 + traffic / rates.bandwidth
    return (emulated + _KERNELS * rates.launch) / (native + rates.launch)
