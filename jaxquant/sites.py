"""The table that `contractions` returns: a row for each *site*, a contraction in a function."""

import dataclasses
from typing import Any

from jaxquant._util import tables
from jaxquant.jaxprs.primitives import REPLACEMENT
from jaxquant.precision import ContractionPrecision


@dataclasses.dataclass(frozen=True)
class Site:
    """One contraction, one factorization or solve, or one opaque call that may hide products.

    Attributes:
        path: The name scopes joined by "/", then ":" and the key path of its weight.
        name: The path, with "#2", "#3" and so on where it repeats. Patterns match either.
        precision: How it computes on the default device.
        reason: Why it stayed native, else None.
        note: Anything else worth knowing, such as that its operands are dequantized.
        flops: The operations in one run of it; 0 where they are not known.
        repeats: How often the scans around it run it; 0 if only a derivative does.
        primitive: The JAX primitive's name.
        lhs_shape: With `rhs_shape`, `out_shape` and the dtypes: None where there is no such
            array, or the work is not known.
        weights: Whether the lhs and the rhs are weights.
        source: The user's file and line.
        backend: "xla", "cpu", "gpu" or "tpu".
        native_flops: Those of `flops` that stay native although it is replaced.
    """

    path: str
    name: str
    precision: ContractionPrecision
    reason: str | None
    note: str | None
    flops: int
    repeats: int
    primitive: str
    lhs_shape: tuple[int, ...] | None
    rhs_shape: tuple[int, ...] | None
    out_shape: tuple[int, ...] | None
    lhs_dtype: Any
    rhs_dtype: Any
    out_dtype: Any
    weights: tuple[bool, bool]
    source: str
    backend: str
    native_flops: int = 0


def _operands(site: Site) -> str:
    if site.lhs_shape is None:
        return site.primitive
    sides = ((site.lhs_dtype, site.lhs_shape), (site.rhs_dtype, site.rhs_shape))
    texts = [f"{t}[{','.join(map(str, shape))}]" for t, shape in sides if shape is not None]
    kind = {"conv_general_dilated": "conv ", "ragged_dot_general": "ragged "}
    if site.primitive in (*kind, "dot_general", REPLACEMENT):
        return kind.get(site.primitive, "") + " · ".join(texts)
    return f"{site.primitive} {', '.join(texts)}"


def _flops(site: Site) -> str:
    if site.lhs_shape is None:
        return "?"
    text = f"{site.flops:.3g}" if isinstance(site.flops, int) else str(site.flops)
    return text if site.repeats == 1 else f"{site.repeats} × {text}"


class Sites(tables.Table[Site]):
    """Sites in program order. Prints as a table, and as HTML in a notebook; so does a slice."""

    _HEADER = ("path", "precision", "backend", "operands", "flops", "source", "remark")

    def _row(self, site: Site) -> list[Any]:
        return [
            site.name or "(unnamed)",
            site.precision,
            site.backend,
            _operands(site),
            _flops(site),
            tables.place(site.source),
            site.reason or site.note,
        ]

    def _summary(self) -> str:
        replaced = [site for site in self if site.reason is None]
        text = f"{len(replaced)} of {len(self)} sites replaced"
        part = sum((site.flops - site.native_flops) * site.repeats for site in replaced)
        total = sum(site.flops * site.repeats for site in self)
        if not (isinstance(total, int) and total):
            return text
        unknown = sum(site.lhs_shape is None and site.repeats != 0 for site in self)
        beside = f", beside {unknown} opaque call{'s' * (unknown > 1)} of unknown work"
        return f"{text}, {part / total:.1%} of FLOPs" + beside * bool(unknown)
