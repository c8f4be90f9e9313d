"""Runs every benchmark on the default device, and draws speed against error.

Peers (Qwix, AQT, ozaki-jax, ONNX Runtime, llama.cpp) join where they are installed. Run nothing
else meanwhile. Each study writes NAME.json to the output folder, and NAME.png if it has errors.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks import (
    accelerator,
    attention,
    compiling,
    kquants,
    overhead,
    ozaki_accuracy,
    ozaki_first_call,
    ozaki_speed,
    ozaki_structured,
    prepared,
    products,
)
from benchmarks.plot import draw, draw_sizes
from benchmarks.timing import Row, installed, publish

_SPECS = ("int8", "int4", "uint8", "fp8", "int8/128", "mxfp8", "mxfp4", "nvfp4")
_SPECS += ("ozaki2:4", "ozaki2:6", "ozaki2", "ozaki1:2", "ozaki1:3")
_HUB = ("huggingface_hub", "safetensors", "tokenizers", "tqdm")
_TEXTS, _WINDOWS = ("calibration", "test"), 4

Options = argparse.Namespace


class Study(NamedTuple):
    """A measurement, and the modules and options that it cannot do without."""

    measure: Callable[[Options], Sequence[Row]]
    modules: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    accelerator: bool = False
    downloads: bool = False

    def lacks(self, options: Options) -> str | None:
        if missing := [f"--{name} FILE" for name in self.files if not getattr(options, name)]:
            return " and ".join(missing)
        if self.downloads and not options.only:
            return "to be named, since it downloads a model"
        if not installed(*self.modules):
            return 'an extra: pip install ".[examples]"'
        return "a GPU or TPU" if self.accelerator and jax.default_backend() == "cpu" else None


def _prepared(o: Options) -> list[Row]:
    shapes = [prepared.scaled(shape, o.size) for shape in prepared.SHAPES]
    return [row for shape in shapes for row in prepared.measure(shape, o.rounds, o.qwix)]


def _smollm(o: Options) -> list[Row]:
    from benchmarks import smollm

    return smollm.measure(o.rounds)


def _serving(o: Options) -> list[Row]:
    from benchmarks import serving

    return serving.measure(o.size, o.rounds)


def _serving_accuracy(o: Options) -> list[Row]:
    from benchmarks import serving_accuracy

    return serving_accuracy.measure(o.test)


def _resnet(o: Options) -> list[Row]:
    from benchmarks import resnet

    return resnet.measure(o.rounds)


@jax.enable_x64(True)
def _guarded(o: Options) -> list[Row]:
    return [row for n in (o.size // 4, o.size) for row in ozaki_speed.guarded(n, o.rounds)]


@jax.enable_x64(True)
def _ozaki(o: Options) -> list[Row]:
    rows = ozaki_speed.overhead(o.size, o.rounds) + ozaki_speed.guard(o.size, o.rounds)
    return rows + (ozaki_speed.peer(o.size // 2, o.rounds) if installed("ozaki_jax") else [])


@jax.enable_x64(True)
def _factorizations(o: Options) -> list[Row]:
    from benchmarks import ozaki_linalg

    return ozaki_linalg.factorizations(2 * o.size)


@jax.enable_x64(True)
def _refinement(o: Options) -> list[Row]:
    from benchmarks import ozaki_linalg

    return ozaki_linalg.refinement(o.size // 8)


@jax.enable_x64(True)
def _structured(o: Options) -> list[Row]:
    return ozaki_structured.measure(o.size // 2, o.matrices, o.rounds)


def _training(o: Options) -> list[Row]:
    from benchmarks import training

    return training.measure(o.size // 2, o.rounds)


def _losses(o: Options) -> list[Row]:
    from examples.training import losses

    return losses.measure(o.calibration.read_bytes(), seeds=range(3))


def _gpt2(o: Options) -> list[Row]:
    from benchmarks import gpt2

    return gpt2.measure(o.test, o.rounds)


def _custom(o: Options) -> list[Row]:
    from benchmarks import gpt2

    return gpt2.custom(o.rounds)


def _task(model: str, batches: int, windows: int, o: Options) -> Any:
    from benchmarks import accuracy_tasks

    if model in ("resnet", "vit"):
        return accuracy_tasks.images(model, None, batches, windows)
    return accuracy_tasks.language(model, o.calibration, o.test, batches, windows)


def _accuracy(model: str, batches: int, o: Options) -> list[Row]:
    from benchmarks import accuracy

    figures = [f for f in accuracy.FIGURES if f != "qwix" or installed(f)]
    return accuracy.measure(_task(model, batches, _WINDOWS, o), figures)


def _recipes(model: str, o: Options) -> list[Row]:
    from benchmarks import recipes

    batches, windows, names = recipes.PUBLISHED[model]
    return list(recipes.measure(_task(model, batches, windows, o), names, recipes.STEPS))


def _llama_files(o: Options) -> list[Row]:
    from benchmarks import llama_files

    return list(llama_files.measure(_task("smollm", 16, 16, o), llama_files.PUBLISHED))


STUDIES = {
    "int8": Study(lambda o: products.measure(o.size, o.rounds)),
    "specs": Study(lambda o: products.measure(o.size // 2, o.rounds, _SPECS)),
    "prepared": Study(_prepared),
    "generation": Study(
        lambda o: prepared.formats(prepared.scaled(prepared.ONE_ROW, o.size), o.rounds)
    ),
    "short-rows": Study(lambda o: prepared.short_rows(max(30 * o.size // 2048, 1), o.rounds)),
    "formats": Study(lambda o: prepared.formats([o.size // 2] * 3, o.rounds)),
    "kquants": Study(lambda o: kquants.measure(o.size, o.rounds)),
    "smollm": Study(_smollm, _HUB, downloads=True),
    "attention": Study(lambda o: attention.measure(o.size, o.rounds)),
    "serving": Study(_serving),
    "serving-accuracy": Study(_serving_accuracy, _HUB, ("test",)),
    "resnet": Study(_resnet, (*_HUB, "skimage"), downloads=True),
    "compiling": Study(lambda o: compiling.measure(min(o.rounds, 3), -(-12 * o.size // 2048))),
    "ozaki-guarded": Study(_guarded),
    "ozaki": Study(_ozaki),
    "ozaki-error": Study(jax.enable_x64(True)(lambda o: ozaki_accuracy.measure())),
    "ozaki-scale": Study(jax.enable_x64(True)(lambda o: ozaki_speed.scale(o.size, o.rounds))),
    "ozaki-factorizations": Study(_factorizations, ("scipy",)),
    "ozaki-structured": Study(_structured),
    "ozaki-first-call": Study(lambda o: ozaki_first_call.measure(min(o.rounds, 3))),
    "exact": Study(jax.enable_x64(True)(lambda o: ozaki_speed.exact(o.size // 2, o.rounds))),
    "refinement": Study(_refinement, ("scipy",)),
    "overhead": Study(lambda o: overhead.measure()),
    "training": Study(_training, ("optax", "tqdm")),
    "accelerator": Study(lambda o: list(accelerator.table(1)), accelerator=True),
    "losses": Study(_losses, ("optax", "tqdm"), ("calibration",)),
    "custom": Study(_custom, _HUB, downloads=True),
    "gpt2": Study(_gpt2, _HUB, ("test",)),
    "accuracy-gpt2": Study(functools.partial(_accuracy, "gpt2", 16), _HUB, _TEXTS),
    "accuracy-smollm": Study(functools.partial(_accuracy, "smollm", 8), _HUB, _TEXTS),
    # It reads no text. Asking for some keeps downloads out of the plain command.
    "accuracy-resnet": Study(functools.partial(_accuracy, "resnet", 4), (*_HUB, "skimage"), _TEXTS),
    **{
        f"recipes-{model}": Study(functools.partial(_recipes, model), modules, files, False, True)
        for models, modules, files in (
            (("gpt2", "distilgpt2", "smollm"), _HUB, _TEXTS),
            (("resnet", "vit"), (*_HUB, "skimage"), ()),
        )
        for model in models
    },
    "recipes-llama.cpp": Study(_llama_files, (*_HUB, "gguf"), _TEXTS, downloads=True),
}


def _options() -> Options:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    parser.add_argument("--out", type=Path, default=Path("results"), help="the output folder")
    parser.add_argument("--size", type=int, default=2048, help="of the largest square matrices")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--qwix", action="store_true", help="add its slow rows to prepared")
    parser.add_argument("--calibration", type=Path, help="a text file to calibrate and train on")
    parser.add_argument("--test", type=Path, help="a text file to score GPT-2 on")
    parser.add_argument("--matrices", type=Path, help="a folder of Matrix Market files to square")
    options = parser.parse_args()
    if options.matrices and not any(options.matrices.glob("*.mtx")):
        parser.error(f"there is no .mtx file in {options.matrices}")
    for name in options.only:
        if name not in STUDIES:
            parser.error(f"there is no study {name!r}; choose from {', '.join(STUDIES)}")
        if lack := STUDIES[name].lacks(options):
            parser.error(f"the study {name} needs {lack}")
    if options.size < 64 or options.size % 64 or options.rounds < 1:
        parser.error("--size must be a positive multiple of 64, and --rounds at least 1")
    for path in filter(None, (options.calibration, options.test)):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as problem:
        parser.error(f"--out must be a folder that can be written: {problem}")
    return options


def main() -> None:
    options = _options()
    for name in options.only or STUDIES:
        print(f"\n## {name}", flush=True)
        if lack := STUDIES[name].lacks(options):
            print(f"Left out: it needs {lack}.")
            continue
        rows = STUDIES[name].measure(options)
        publish(rows, str(options.out / f"{name}.json"))
        if not installed("matplotlib"):
            print('Not drawn: that needs an extra, pip install ".[plot]".', file=sys.stderr)
            continue
        draw(rows, options.out / f"{name}.png")
        if name.startswith("recipes-"):
            draw_sizes(options.out, options.out / "sizes.png")
        if name == "specs":
            draw(rows, options.out / "speed-against-error.png")


if __name__ == "__main__":
    main()
