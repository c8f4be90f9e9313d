"""The result of `error_report`: a table, a plot, or plain records."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Self

from jaxquant._util import tables
from jaxquant._util.types import Json
from jaxquant.precision import ContractionPrecision
from jaxquant.ptq.running import label

PerSide = tuple[float | None, float | None]

_PAIRS = ("clipped", "underflow", "outliers")
_LONGEST_LABEL = 48


@dataclasses.dataclass(frozen=True)
class SiteError:
    """One site, in one iteration of any scans over layers. Other loops are summed over.

    Pairs are for the lhs and the rhs after any smoothing and rotation, with None where a figure
    does not apply.

    Attributes:
        path: With `name`, `precision`, `reason` and `source`: as in `contractions`.
        layer: The counters of those scans; empty outside them.
        harm: The relative error of the function's output when only this site is replaced.
        estimated: Whether `harm` is a first-order estimate, and not a measurement.
        error: The relative error of the site's own result, given native operands.
        flops_share: Its part of the operations of all sites.
        bytes_share: Its part of their native operands' and results' bytes.
        clipped: The share of the entries that are not zero that lie beyond the last level.
        underflow: The share of them that round to zero.
        outliers: The largest magnitude, over that of the median position along the contracted axis.
    """

    path: str
    name: str
    layer: tuple[int, ...]
    precision: ContractionPrecision
    reason: str | None
    source: str
    harm: float
    estimated: bool
    error: float
    flops_share: float
    bytes_share: float
    clipped: PerSide
    underflow: PerSide
    outliers: PerSide


def _pair(values: PerSide, template: str) -> str:
    if values == (None, None):
        return ""
    return " / ".join("-" if value is None else template.format(value) for value in values)


class ErrorReport(tables.Table[SiteError]):
    """Sites, most harmful first. Prints as a table, and as HTML in a notebook; so does a slice.

    Attributes:
        total: The relative error of the function's output with all sites replaced.
    """

    _HEADER = ("site", "precision", "harm", "own error", "flops", "bytes", *_PAIRS)
    total: float

    def __new__(cls, sites: Iterable[SiteError], total: float = math.nan) -> Self:
        report = super().__new__(cls, sites)
        report.total = total
        return report

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return ErrorReport(found, self.total) if isinstance(index, slice) else found

    def records(self) -> list[dict[str, Json]]:
        """A flat dict for each site, for JSON, CSV or a data frame."""
        records = []
        for site in self:
            record = vars(site) | {"precision": str(site.precision), "layer": list(site.layer)}
            for name in _PAIRS:
                record[f"lhs_{name}"], record[f"rhs_{name}"] = record.pop(name)
            records.append(record)
        return records

    def _row(self, site: SiteError) -> list[object]:
        return [
            label(site.name, site.layer),
            site.precision,
            f"{site.harm:.1e}{' ~' * site.estimated}" if site.reason is None else "",
            f"{site.error:.1e}" if site.reason is None else "",
            f"{site.flops_share:.1%}",
            f"{site.bytes_share:.1%}",
            _pair(site.clipped, "{:.1%}"),
            _pair(site.underflow, "{:.1%}"),
            _pair(site.outliers, "{:.3g}×"),
        ]

    def _summary(self) -> str:
        notes = "Pairs are lhs / rhs." + " ~ marks an estimate." * any(s.estimated for s in self)
        return f"With all sites replaced, the output's relative error is {self.total:.1e}. {notes}"

    def plot(self, top: int = 20, ax: Any = None) -> Any:
        """Draws the harm and own error of the `top` worst sites. Returns the Matplotlib axes."""
        try:
            from matplotlib import pyplot
        except ImportError:
            raise ImportError("plot needs Matplotlib: pip install 'jaxquant[plot]'.") from None
        if not isinstance(top, int) or top < 1:
            raise ValueError(f"top must be a whole number, 1 or more, but got {top!r}.")
        sites = [site for site in self if site.reason is None][:top]
        if ax is None:
            _, ax = pyplot.subplots(figsize=(9, 1.6 + 0.26 * len(sites)), layout="constrained")
        values = [x for s in sites for x in (s.harm, s.error, self.total) if 0 < x < math.inf]
        low, high = min(values, default=1e-3) / 3, max(values, default=1) * 3
        ax.set(xscale="log", xlim=(low, high), ylim=(max(len(sites), 1) - 0.4, -0.6))
        ax.set_xlabel("relative error")
        for estimated, colour in ((False, "#2b6cb0"), (True, "#a3c4e8")):
            bars = {i: min(s.harm, high) for i, s in enumerate(sites) if s.estimated == estimated}
            if bars:
                text = "harm, estimated" if estimated else "harm to the output"
                ax.barh(list(bars), list(bars.values()), color=colour, label=text)
        own = [min(site.error, high) for site in sites]
        ax.plot(own, range(len(sites)), "o", color="#dd6b20", markersize=5, label="own error")
        if 0 < self.total < math.inf:
            ax.axvline(self.total, color="0.3", linestyle="--", linewidth=1, label="all sites")
        names = [label(site.name, site.layer) for site in sites]
        names = [n if len(n) <= _LONGEST_LABEL else f"…{n[1 - _LONGEST_LABEL :]}" for n in names]
        ax.set_yticks(range(len(sites)), names, parse_math=False)
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False)
        ax.spines[["top", "right"]].set_visible(False)
        return ax
