"""What schemes and the XLA backend need to know of a kind of device.

>>> traits("tpu").pairs_float64, traits("cpu").pairs_float64
(True, False)
"""

import re
from typing import NamedTuple

import jax

from jaxquant.backends.base import Target


class Traits(NamedTuple):
    """A platform's bytes of temporaries for one product, and whether its float64 is two float32."""

    workspace: int
    pairs_float64: bool = False


_GPU = Traits(2**32)
TRAITS = {"cpu": Traits(2**28), "cuda": _GPU, "rocm": _GPU, "tpu": Traits(2**30, True)}


def traits(platform: str) -> Traits:
    """A platform that is not known is treated as a CPU."""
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
    """An exported program may run on any device, so it is given none.

    >>> [units(Target("cuda", f"NVIDIA {name}")).fp8 for name in ("A100-SXM4-80GB", "L4")]
    [None, 'ocp']
    """
    kind = "" if target.portable else target.device_kind
    found = next((units for name, units in _UNITS.items() if re.search(name, kind)), Units())
    return found._replace(scales=found.scales and jax.__version_info__ >= (0, 12, 1))
