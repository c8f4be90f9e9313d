"""Speed against error, with one panel for each piece of work; and error against size."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax

from benchmarks.timing import Row


def draw(rows: Sequence[Row], path: Path) -> None:
    """Plots the rows that have both figures. Writes nothing if there are none."""
    from matplotlib import ticker
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.get("error") and "speed-up" in row]
    works = list(dict.fromkeys(row["work"] for row in rows))
    if not works:
        return
    styles = zip(itertools.cycle("osD^vPX"), (f"C{i}" for i in itertools.count()))
    style = dict(zip(dict.fromkeys(row["candidate"] for row in rows), styles, strict=False))
    columns = min(len(works), 2)
    lines = -(-len(works) // columns)
    figure = Figure((3.5 + 4.5 * columns, 1 + 3.5 * lines), layout="constrained")
    panels = {work: figure.add_subplot(lines, columns, i + 1) for i, work in enumerate(works)}
    points = {}
    for row in rows:
        (marker, colour), axes = style[row["candidate"]], panels[row["work"]]
        [points[row["candidate"]]] = axes.loglog(
            row["error"], row["speed-up"], marker, color=colour, alpha=0.8
        )
    for work, axes in panels.items():
        axes.set(xlabel="relative error", ylabel="speed-up", title=work)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        axes.yaxis.set_major_formatter("{x:g}×")
        axes.yaxis.set_minor_locator(ticker.NullLocator())
        axes.grid(alpha=0.3)
    figure.suptitle(f"{path.stem}, on {jax.devices()[0].device_kind}")
    figure.legend(points.values(), points, loc="outside right center")
    figure.savefig(path, dpi=90)


def draw_sizes(models: Mapping[str, Sequence[Row]], path: Path) -> None:
    """Plots each model's rows of `benchmarks.recipes`: the loss against the bits of a weight."""
    from matplotlib.figure import Figure

    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.add_subplot(
        yscale="log", xlabel="bits a weight", ylabel="KL from native, in nats"
    )
    for model, rows in models.items():
        points = [(float(row["bits"]), float(row["KL"])) for row in rows]
        axes.plot(*zip(*points, strict=True), "o", label=model)
        for row, point in zip(rows, points, strict=True):
            axes.annotate(row["recipe"], point, (6, -3), textcoords="offset points", fontsize=8)
    axes.margins(x=0.15)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=90)
