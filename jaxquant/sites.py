"""The listing of a function's contractions."""

import dataclasses
from typing import Any

from jaxquant import tables
from jaxquant.precision import ContractionPrecision


@dataclasses.dataclass(frozen=True)
class Site:
    """One contraction, or one opaque call that may hide some.

    Attributes:
        path: The name scopes joined by "/", then ":" and the key path of its weight.
        name: The path, with "#2", "#3" and so on where it repeats. Patterns match either.
        precision: How it computes on the default device.
        reason: Why it stayed native, else None.
        note: Anything else worth knowing, such as that its operands are dequantized.
        flops: The operations in one run of it; 0 for an opaque call.
        repeats: How often the scans around it run it.
        primitive: The JAX primitive's name.
        lhs_shape: With `rhs_shape`, `out_shape` and the dtypes: None for an opaque call.
        weights: Whether the lhs and the rhs are weights.
        source: The user's file and line.
        backend: "xla", "gpu" or "tpu".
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


def _operands(site: Site) -> str:
    if site.lhs_shape is None or site.rhs_shape is None:
        return site.primitive
    sides = ((site.lhs_dtype, site.lhs_shape), (site.rhs_dtype, site.rhs_shape))
    text = " · ".join(f"{dtype}[{','.join(map(str, shape))}]" for dtype, shape in sides)
    kind = {"conv_general_dilated": "conv ", "ragged_dot_general": "ragged "}
    return kind.get(site.primitive, "") + text


def _flops(site: Site) -> str:
    if site.lhs_shape is None:
        return "?"
    text = f"{site.flops:.3g}" if isinstance(site.flops, int) else str(site.flops)
    return text if site.repeats == 1 else f"{site.repeats} × {text}"


class Sites(tuple[Site, ...]):
    """Sites in program order. Prints as a table, and as HTML in a notebook; so does a slice."""

    _HEADER = ("path", "precision", "backend", "operands", "flops", "source", "remark")

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Sites(found) if isinstance(index, slice) else found

    def _rows(self) -> list[list[Any]]:
        return [
            [
                site.name or "(unnamed)",
                site.precision,
                site.backend,
                _operands(site),
                _flops(site),
                tables.place(site.source),
                site.reason or site.note,
            ]
            for site in self
        ]

    def _summary(self) -> str:
        replaced = [site for site in self if site.reason is None]
        text = f"{len(replaced)} of {len(self)} sites replaced"
        part, total = (sum(s.flops * s.repeats for s in sites) for sites in (replaced, self))
        return f"{text}, {part / total:.1%} of FLOPs" if isinstance(total, int) and total else text

    def __repr__(self) -> str:
        return f"{tables.as_text(self._HEADER, self._rows())}\n{self._summary()}"

    def _repr_html_(self) -> str:
        return tables.as_html(self._HEADER, self._rows(), self._summary())
