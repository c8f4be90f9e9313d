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
    figure = Figure((11, 2.8 * lines), layout="constrained")
    for i, (model, tools) in enumerate(sorted(panels.items(), key=lambda p: (-len(p[1]), p[0]))):
        axes = figure.add_subplot(lines, 2, i + 1, yscale="log", title=model)
        for tool, rows in tools.items():
            marker, prefix = ("o", "") if tool == "jaxquant" else ("s", f"{tool} ")
            for row in rows:
                name = f"{prefix}{row['recipe']}"
                axes.plot(float(row["bits"]), float(row["KL"]), marker, label=name)
        axes.set(xlabel="bits a weight", ylabel="KL from native, in nats")
        # A least range, so that a hundredth of a bit does not look like a gap.
        axes.update_datalim([(3, 1e-2), (5, 1)])
        axes.autoscale_view()
        axes.grid(alpha=0.3)
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8, frameon=False)
    figure.savefig(path, dpi=90)
