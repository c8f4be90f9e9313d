"""Runs every speed benchmark on the default device, and draws speed against error.

Peers (Qwix, AQT, ozaki-jax, ONNX Runtime) join where they are installed. Run nothing else
meanwhile. Each study writes NAME.json to the output folder.
"""

import argparse
import importlib.util
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from benchmarks import accelerator, overhead, ozaki_speed, prepared, products
from benchmarks.timing import Row, publish

_SPECS = ("int8", "int4", "uint8", "fp8", "int8/128", "mxfp8", "mxfp4", "nvfp4")
_SPECS += ("ozaki2:4", "ozaki2:6", "ozaki2", "ozaki1:2", "ozaki1:3")


def _ozaki(size: int, rounds: int) -> list[Row]:
    with jax.enable_x64(True):
        rows = ozaki_speed.overhead(size, rounds) + ozaki_speed.guard(size, rounds)
        if importlib.util.find_spec("ozaki_jax"):
            rows += ozaki_speed.peer(size // 2, rounds)
        return rows


def _training(size: int, rounds: int) -> list[Row]:
    from benchmarks import training  # It needs Optax.

    return training.measure(size // 2, rounds)


def _studies(size: int, rounds: int) -> dict[str, Callable[[], Sequence[Row]]]:
    studies: dict[str, Callable[[], Sequence[Row]]] = {
        "int8": lambda: products.measure(size, rounds),
        "specs": lambda: products.measure(size // 2, rounds, _SPECS),
        "prepared": lambda: [row for s in prepared.SHAPES for row in prepared.measure(s, rounds)],
        "ozaki": lambda: _ozaki(size, rounds),
        "overhead": overhead.measure,
    }
    if all(map(importlib.util.find_spec, ("optax", "tqdm"))):
        studies["training"] = lambda: _training(size, rounds)
    if jax.default_backend() != "cpu":
        studies["accelerator"] = lambda: list(accelerator.table(1, ""))
    return studies


def draw(rows: Sequence[Row], path: Path) -> None:
    """Plots each candidate's speed-up against its error."""
    from matplotlib.figure import Figure

    figure = Figure((8, 4.5), layout="constrained")
    axes, markers = figure.subplots(), itertools.cycle("osD^vPX")
    for row in (row for row in rows if "error" in row):
        axes.loglog(row["error"], row["speed-up"], next(markers), label=row["candidate"])
    axes.set(xlabel="relative error", ylabel="speed-up over float32")
    axes.set_title(f"{rows[0]['work']} on {jax.devices()[0].device_kind}")
    axes.grid(which="both", alpha=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="STUDY", help=", ".join(_studies(0, 0)))
    parser.add_argument("--out", type=Path, default=Path("results"), help="the output folder")
    parser.add_argument("--size", type=int, default=2048, help="of the largest square matrices")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    studies = _studies(args.size, args.rounds)
    if unknown := [name for name in args.only if name not in studies]:
        parser.error(f"there is no study {unknown[0]!r} here; choose from {', '.join(studies)}")
    if args.size < 64 or args.size % 64 or args.rounds < 1:
        parser.error("--size must be a positive multiple of 64, and --rounds at least 1")
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.only or studies:
        print(f"\n## {name}", flush=True)
        rows = studies[name]()
        publish(rows, str(args.out / f"{name}.json"))
        if name == "specs" and importlib.util.find_spec("matplotlib"):
            draw(rows, args.out / "speed-against-error.png")


if __name__ == "__main__":
    main()
