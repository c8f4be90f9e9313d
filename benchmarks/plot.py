"""Speed against error, with one panel for each piece of work; and error against size."""

import itertools
import json
from collections.abc import Sequence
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


def draw_sizes(results: Path, path: Path) -> None:
    """Plots the loss against the bits of a weight, for each study of recipes in a folder."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, Sequence[Row]]] = {}
    for file in sorted(results.glob("recipes-*.json"), reverse=True):
        name = file.stem.removeprefix("recipes-")
        model, tool = ("smollm", name) if name == "llama.cpp" else (name, "jaxquant")
        panels.setdefault(model, {})[tool] = json.loads(file.read_text())["rows"]
    lines = -(-len(panels) // 2)
    figure = Figure((10, 3.6 * lines), layout="constrained")
    for i, (model, tools) in enumerate(sorted(panels.items())):
        axes = figure.add_subplot(lines, 2, i + 1, yscale="log", title=model)
        for (tool, rows), marker in zip(tools.items(), "os", strict=False):
            points = [(float(row["bits"]), float(row["KL"])) for row in rows]
            axes.plot(*zip(*points, strict=True), marker, label=tool)
            for row, point in zip(rows, points, strict=True):
                axes.annotate(row["recipe"], point, (6, -3), textcoords="offset points", fontsize=7)
        axes.set(xlabel="bits a weight", ylabel="KL from native, in nats")
        axes.margins(x=0.2, y=0.1)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=90)
