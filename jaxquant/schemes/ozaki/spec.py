"""The specs `ozaki`, `ozaki1[:slices]` and `ozaki2[:moduli]`."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant.backends.traits import traits
from jaxquant.multiword import MAX_MODULI, MAX_SLICES
from jaxquant.multiword.counts import slices_like
from jaxquant.schemes.base import Fields, Kind, OzakiVariant, P, Rescaling, Scheme

_COUNTS = {
    OzakiVariant.SLICING: ("slices", MAX_SLICES),
    OzakiVariant.MODULAR: ("moduli", MAX_MODULI),
}
# Counts with which guarded Ozaki serves float64; it pays for its guard on top.
_GUARDED = {OzakiVariant.MODULAR: 16.5, OzakiVariant.SLICING: 9.5}


class OzakiSpec(Scheme):
    """The class methods of `OzakiScheme`."""

    kind = Kind.OZAKI
    options = ("variant", "parameter", "guard")
    emulates = prepares = True

    @classmethod
    def grammar(cls) -> str:
        return "ozaki | ozaki1[:slices] | ozaki2[:moduli]"

    @classmethod
    def read(cls, text: str) -> dict[str, Any] | None:
        if not text.startswith("ozaki"):
            return None
        text, guard = text.removesuffix("+guard"), text.endswith("+guard")
        if "+" in text:
            raise ValueError("Ozaki rounds to no format, so it takes no suffix but +guard.")
        match = re.fullmatch(r"ozaki(?:([12])(?::([1-9][0-9]{0,8}))?)?", text)
        if not match:
            raise ValueError(
                "A count is positive and follows ozaki1 or ozaki2, with nothing after."
            )
        variant = OzakiVariant.SLICING if match[1] == "1" else OzakiVariant.MODULAR
        return {"variant": variant, "parameter": int(match[2] or 0), "guard": guard}

    @classmethod
    def nearest(cls, text: str) -> str | None:
        match = re.fullmatch(r"ozaki[-_ ]?([12])?(?:[-_:/ ]([0-9]+))?(\+g[a-z]*)?", text)
        if not match:
            return None
        count = f":{match[2]}" if match[2] and match[2] != "0" else ""
        return f"ozaki{match[1] or 2}{count}" + "+guard" * bool(match[3])

    @classmethod
    def settle(cls, p: Fields) -> dict[str, Any]:
        variant = p.variant or OzakiVariant.MODULAR
        unit, most = _COUNTS[variant]
        if not 0 <= p.parameter <= most:
            raise ValueError(
                f"Ozaki takes 1 to {most} {unit}, or 0 to choose, but got {p.parameter}."
            )
        return {"variant": variant, "guard": p.guard and p.parameter > 0}

    @classmethod
    def spell(cls, p: Fields) -> str:
        name = "ozaki1" if p.variant is OzakiVariant.SLICING else "ozaki2"
        return f"{name}:{p.parameter}" + "+guard" * p.guard if p.parameter else name

    @classmethod
    def price(cls, p: Fields) -> float:
        count = p.parameter + p.guard / 2 or _GUARDED[p.variant or OzakiVariant.MODULAR]
        return count if p.variant is OzakiVariant.MODULAR else count * (count + 1) / 2

    @classmethod
    def declines(cls, dtypes: Sequence[np.dtype]) -> str | None:
        narrow = any(t.itemsize == 1 and jnp.issubdtype(t, jnp.floating) for t in dtypes)
        return "8-bit float product: Ozaki has nothing to emulate" if narrow else None

    @classmethod
    def for_target(cls, p: P, platform: str, rescaling: Rescaling | None) -> P:
        default = Rescaling.DIRECT if traits(platform).pairs_float64 else p.rescaling
        rescaling = rescaling or default
        if rescaling is Rescaling.DIRECT and p.variant is OzakiVariant.MODULAR:
            slices = p.parameter and slices_like(p.parameter)
            p = dataclasses.replace(p, variant=OzakiVariant.SLICING, parameter=slices)
        return dataclasses.replace(p, rescaling=rescaling)
