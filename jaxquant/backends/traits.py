"""What is known of each kind of device: its memory, its matrix unit, and its speed.

>>> traits("tpu").pairs_float64, traits("cpu").pairs_float64
(True, False)
"""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.backends.base import Target


class Traits(NamedTuple):
    """A platform's bytes of temporaries for one product, and whether its float64 is two float32."""

    workspace: int
    pairs_float64: bool = False


_GPU = Traits(2**32)
TRAITS = {"cpu": Traits(2**28), "cuda": _GPU, "rocm": _GPU, "tpu": Traits(2**30, True)}


def traits(platform: str) -> Traits:
    """A platform's `Traits`. One that is not known is treated as a CPU."""
    return TRAITS.get(platform, TRAITS["cpu"])


class Units(NamedTuple):
    """What a GPU's matrix unit takes, beside int8 and bfloat16.

    Attributes:
        fp8: "ocp" for the types that formats use, "fnuz" for AMD's older ones, or None.
        scales: Whether it multiplies MX and nvfp4 operands with their scales.
    """

    fp8: str | None = None
    scales: bool = False


# By `device_kind`. A device that is not listed gets bfloat16 products, which are as exact.
_UNITS = {
    r"\bG?B\d{2,3}\b|RTX 50[5-9]0|Blackwell": Units("ocp", scales=True),
    r"\bG?H\d{2,3}|\bL(4|20|40S?)\b|RTX 40[5-9]0|\bAda\b|MI35\d": Units("ocp"),
    r"MI3[0-2]\d": Units("fnuz"),
}


def units(target: Target) -> Units:
    """The `Units` of the target's GPU. An exported program may run anywhere, so it has none.

    >>> [units(Target("cuda", f"NVIDIA {name}")).fp8 for name in ("A100-SXM4-80GB", "L4")]
    [None, 'ocp']
    """
    kind = "" if target.portable else target.device_kind
    found = next((units for name, units in _UNITS.items() if re.search(name, kind)), Units())
    return found._replace(scales=found.scales and jax.__version_info__ >= (0, 12, 1))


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

    >>> n, double = 4096, np.dtype("float64")
    >>> for kind in "NVIDIA GeForce RTX 4090", "Tesla V100-SXM2-16GB":
    ...     print(slowdown(Target("cuda", kind), double, 16, 2 * n**3, 3 * n**2) > 1)
    False
    True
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
