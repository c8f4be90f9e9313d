"""The README's plot: `python -m benchmarks.headline results docs/speed.png`.

It reads what the studies `smollm` and `prepared` wrote to that folder.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.timing import Row

_OURS, _PEER = "#1f6fb2", "#a9a9a9"
_MODELS = {"8-bit": ("int8,", "llama.cpp Q8_0"), "4-bit": ("w=q4_0", "llama.cpp Q4_0")}
_PRODUCTS = {"W8A8": "int8", "W4A8": "w=int4/128,a=int8", "W4A16": "w=int4/128"}

Bar = tuple[str, float, str]


def _model_bars(rows: Sequence[Row]) -> list[Bar]:
    """Each side in its fastest setting."""

    def best(prefix: str) -> float:
        return max((r["tokens/s"] for r in rows if r["candidate"].startswith(prefix)), default=0)

    bars = []
    for name, (ours, peer) in _MODELS.items():
        bars += [(f"{name} llama.cpp", best(peer), _PEER), (f"{name} jaxquant", best(ours), _OURS)]
    return bars


def _product_bars(rows: Sequence[Row]) -> list[Bar]:
    speed, bars = {row["candidate"]: row["speed-up"] for row in rows}, []
    for name, spec in _PRODUCTS.items():
        bars.append((f"{name} ONNX Runtime", speed.get(f"ONNX Runtime {spec}", 0), _PEER))
        bars.append((f"{name} jaxquant", speed[spec], _OURS))
    return bars


def _panel(axes: Any, title: str, bars: Sequence[Bar], label: str) -> None:
    names, values, colours = zip(*(bar for bar in bars if bar[1]), strict=True)
    axes.bar_label(axes.barh(names, values, color=colours), fmt=label, padding=3)
    axes.set(title=title, xticks=[], xlim=(0, 1.18 * max(values)))
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(folder: Path, path: Path) -> None:
    from matplotlib.figure import Figure

    def works(study: str) -> list[tuple[str, list[Row]]]:
        rows = json.loads((folder / f"{study}.json").read_text())["rows"]
        names = dict.fromkeys(row["work"] for row in rows)
        return [(name, [row for row in rows if row["work"] == name]) for name in names]

    figure = Figure((10, 4.8), layout="constrained")
    (top, bottom), model = figure.subplots(2, 2), dict(works("smollm"))
    for axes, work in zip(top, ("reading 2048 tokens", "generating after 256"), strict=True):
        _panel(axes, f"SmolLM2, {work}\n(tokens a second)", _model_bars(model[work]), "{:.0f}")
    products = works("prepared")
    for axes, (work, rows) in zip(bottom, (products[1], products[3]), strict=True):
        _panel(axes, f"{work}: speed over float32", _product_bars(rows), "{:.1f}×")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    draw(options.folder, options.picture)
