"""`error_report`: ranks a function's sites by the error that a precision causes in its output."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._util import progress, tables
from jaxquant._util.extras import optional
from jaxquant._util.types import Json
from jaxquant.analysis import harm
from jaxquant.analysis.harm import INSPECT, Harms, Spot, distances, gap, norm
from jaxquant.analysis.stepwise import quicker
from jaxquant.backends.devices import default_platform
from jaxquant.formats import Format, Grid, QArray, codec, transforms
from jaxquant.formats.rounding import widen
from jaxquant.interpreter import Product, SiteInfo
from jaxquant.plan import Plan, Precision
from jaxquant.precision import ContractionPrecision
from jaxquant.ptq.running import Layer, Model, label, send, unsharded
from jaxquant.replace.diagnostics import warn_if_idle, warn_of_idle_patterns
from jaxquant.replace.operands import prepared_operand
from jaxquant.replace.policy import decide, static_at
from jaxquant.replace.replacer import Replacer
from jaxquant.schemes import family
from jaxquant.schemes.quantized import QuantizedScheme

# The worst estimates are replaced by measurements until the top 3 are measured, in at most 8 runs.
_CONFIRMED = 3
_MAX_CONFIRMATIONS = 8
_PAIRS = ("clipped", "underflow", "outliers")
_LONGEST_LABEL = 48

PerSide = tuple[float | None, float | None]
# One run of a site: the norms of its error and of its result, and its `_sides`.
Run = tuple[Any, Any, Any]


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
        pyplot = optional("matplotlib.pyplot", "plot")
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


@functools.partial(jax.jit, static_argnums=1)
def _statistics(x: jax.Array, format: Format | None, given: Grid | None) -> list[Any]:
    """An operand's outlier ratio, and its counts of nonzero, clipped and underflowing entries.

    The ratio is the largest column's peak over the median nonzero column's.
    """
    peaks = jnp.sort(transforms.column_peaks(jnp.abs(x), (0, 1)).ravel())
    median = peaks[len(peaks) - 1 - jnp.count_nonzero(peaks) // 2]
    outliers = jnp.where(median > 0, peaks[-1] / median, 1)
    if format is None:
        return [outliers, *[jnp.nan] * 3]
    x, k = widen(x), x.shape[-1]
    codes, grid = codec.fit_and_encode(x, format, given)
    rounded = codec.decode(codes, format, grid, k)
    # An entry is clipped if it lies beyond its level, and no level lies further out. The margin
    # allows for the rounding of a scale that was fitted to that very entry.
    beyond = jnp.abs(x) > jnp.abs(rounded) * (1 + 2.0**-20)
    last = codec.decode(codec.encode(4 * x, format, grid), format, grid, k) == rounded
    counted = x != 0, beyond & last & (rounded != 0), (x != 0) & (rounded == 0)
    return [outliers, *(where.sum(dtype=jnp.float32) for where in counted)]


def _sides(plan: Plan, info: SiteInfo, product: Product) -> list[Any]:
    """The `_statistics` of both sides as they are rounded, with NaN where they do not apply."""
    config: Any = decide(plan, info)[0]
    scheme, rounds = config.scheme(default_platform()), family(config.forward).rounds
    static = static_at(plan, info) if rounds else None
    product, missing = unsharded(product.base if rounds else product), [jnp.array(jnp.nan)] * 4
    c, operands = product.contraction, list[Any](product.arrays)
    formats: tuple[Format | None, ...] = (None, None)
    if not all(x.size for x in operands):
        return [missing, missing]
    if isinstance(scheme, QuantizedScheme):
        given: Any = [prepared_operand(product, i, scheme) or x for i, x in enumerate(operands)]
        operands, formats = scheme.transform(c, given[0], given[1], static), scheme.formats
    return [
        missing
        if isinstance(x, QArray)
        else _statistics(c.matrix(x, side), formats[side], static and static.grid(side))
        for side, x in enumerate(operands)
    ]


def _figures(runs: list[Run]) -> dict[str, Any]:
    """The `error`, `clipped`, `underflow` and `outliers` of a `SiteError`, over a site's runs."""
    gaps, norms, sides = zip(*runs or [(0.0, 0.0, np.full((2, 4), np.nan))], strict=True)
    error, size = math.hypot(*gaps), math.hypot(*norms)
    outliers, entries, clipped, underflow = np.array(sides, float).T
    entries = np.maximum(entries.sum(1), 1)
    pairs = clipped.sum(1) / entries, underflow.sum(1) / entries, outliers.max(1)
    return {"error": error and (error / size if size else math.inf)} | {
        name: tuple(None if math.isnan(x) else x for x in pair.tolist())
        for name, pair in zip(_PAIRS, pairs, strict=True)
    }


def _bytes_of(info: SiteInfo) -> int:
    return info.repeats * sum(x.size * x.dtype.itemsize for x in (*info.operands, info.result))


def error_report(
    fn: Callable[..., Any], precision: Precision, /, *args: Any, **kwargs: Any
) -> ErrorReport:
    """Runs `fn`, and lists its sites by the harm that `precision` does there to its output.

    Errors are Euclidean, and relative to the native run. If the output has several arrays, their
    errors add in squares; that of an integer array is the share of its entries that change. Where
    rows sit on an offset far larger than their spread, as logits may, the spread's error adds too.

    Whatever the number of sites, at most two programs are compiled. A small function is run once
    for each site. In a large one, a backward pass estimates every harm; the worst, and those that
    no gradient reaches, are then measured.

    Args:
        fn: The function, decorated or not.
        precision: What it would be decorated with.
        *args: Its arguments, as real arrays.
        **kwargs: The same.

    Example:
        >>> import jax.numpy as jnp
        >>> model = lambda p, x: x @ p["tame"] + x @ p["wild"]
        >>> params = {"tame": jnp.array([1.0, 1.0]), "wild": jnp.array([1000.0, 3.0])}
        >>> report = error_report(model, "int8", params, jnp.array([0.0, 1.0]))
        >>> [(site.path, site.harm, site.underflow[1]) for site in report]
        [(':wild', 0.75, 0.5), (':tame', 0.0, 0.0)]
    """
    model, call = Model.of(fn, precision, on=(args, kwargs)), (args, kwargs)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(call)):
        raise TypeError("error_report runs the function, so it needs real arrays and not shapes.")
    plan, listing = model.plan, Replacer(model.plan)
    every = model.survey(*call)
    for info in every:
        listing(info)
    warn_of_idle_patterns(plan, listing.sites)
    warn_if_idle(plan, listing.sites, model.fn, listing.replaced)
    listed = {i: site for i, site in zip(every, listing.sites, strict=True) if i.flops is not None}
    sites = list(listed)
    spots = [spot for info in sites if not listed[info].reason for spot in harm.spots_of(info)]
    runs: dict[Spot, list[Run]] = collections.defaultdict(list)

    def inspect(info: SiteInfo, product: Product, result: jax.Array, native: jax.Array) -> None:
        def receive(layer: Layer, *run: Any) -> None:
            runs[info.name, layer].append(jax.tree.map(float, run))

        send(receive, info.layer, gap(result, native), norm(native), _sides(plan, info, product))

    harms = Harms(model, [plan], True, quicker(sites, 1), inspect)
    measured: dict[Spot, float] = {}
    estimated: dict[Spot, float] = {}
    with progress.bar("measuring", None) as advance:
        native = harms.run(sites, call, {}, INSPECT)

        def measure(*chosen: Spot) -> float:
            output = harms.run(sites, call, dict.fromkeys(chosen, 0))
            advance()
            return math.hypot(*distances(output, native, with_spread=True))

        total = measure(*spots)
        if len(spots) > _MAX_CONFIRMATIONS and not harm.is_cheap(sites, len(spots)):
            estimated = {spot: float(x[0]) for spot, x in harms.estimate(sites, call).items()}
        for spot in spots:
            if spot not in estimated:
                measured[spot] = measure(spot) if any(run[0] for run in runs[spot]) else 0.0
        for _ in range(_MAX_CONFIRMATIONS):
            known = measured | estimated
            worst = sorted(known, key=known.__getitem__, reverse=True)[:_CONFIRMED]
            if doubtful := [spot for spot in worst if spot in estimated]:
                del estimated[doubtful[0]]
                measured[doubtful[0]] = measure(doubtful[0])

    all_flops, all_bytes = (max(sum(map(f, sites)), 1) for f in (harm.flops_of, _bytes_of))
    rows = [
        SiteError(
            **{key: vars(site)[key] for key in ("path", "name", "precision", "reason", "source")},
            layer=spot[1],
            harm=measured.get(spot, estimated.get(spot, 0.0)),
            estimated=spot in estimated,
            flops_share=harm.flops_of(info) / len(info.iterations) / all_flops,
            bytes_share=_bytes_of(info) / len(info.iterations) / all_bytes,
            **_figures(runs[spot]),
        )
        for info, site in listed.items()
        for spot in harm.spots_of(info)
    ]
    rows.sort(key=lambda site: (-site.harm, -site.error, site.reason is not None))
    return ErrorReport(rows, total)
