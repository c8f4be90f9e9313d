"""What schemes need to know of a kind of device.

>>> traits("tpu").pairs_float64, traits("cpu").pairs_float64
(True, False)
"""

from typing import NamedTuple


class Traits(NamedTuple):
    """One platform's.

    Attributes:
        workspace: The bytes of temporary arrays that one product may hold.
        pairs_float64: Whether float64 is a pair of float32.
    """

    workspace: int
    pairs_float64: bool = False


_GPU = Traits(2**32)
TRAITS = {"cpu": Traits(2**28), "cuda": _GPU, "rocm": _GPU, "tpu": Traits(2**30, True)}


def traits(platform: str) -> Traits:
    """A platform that is not known is treated as a CPU."""
    return TRAITS.get(platform, TRAITS["cpu"])
