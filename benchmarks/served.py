"""What SmolLM2 loses in the files of `python -m jaxquant quantize`, when their own tools run them.

python -m benchmarks.served iq4_nl q4_0 W8A8 W4A16 NVFP4A16 --calibration valid.txt --test test.txt

A GGUF file is run by `llama-perplexity`, beside llama.cpp's own file of that type with an
importance matrix from the same windows. A folder is run by transformers in float32, beside one that
is rounded to nearest. It needs llama.cpp's programs on the PATH, PyTorch and compressed-tensors.
"""

import argparse
import dataclasses
import functools
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxquant as jq
from benchmarks import timing
from benchmarks.accuracy_tasks import SMOLLM, divergence
from jaxquant.__main__ import main as command
from jaxquant.cli.quantize import WINDOW, windows
from jaxquant.interchange.gguf.types import TYPES
from jaxquant.models import decoder
from jaxquant.models.source import Source

_MEASURED = 4096


def llama(program: str, *arguments: object) -> str:
    """Runs one of llama.cpp's programs, and returns what it prints."""
    if not shutil.which(f"llama-{program}"):
        raise ValueError(f"llama-{program} is not on the PATH. Install llama.cpp.")
    line = [f"llama-{program}", *map(str, arguments)]
    result = subprocess.run(line, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise ValueError(f"llama-{program} failed:\n{result.stderr[-1000:]}")
    return result.stdout + result.stderr


def made(path: Path, format: str, args: argparse.Namespace | None = None) -> Path:
    """The command's output, unless it is there already. With `args`, it is calibrated."""
    line = ["quantize", SMOLLM, str(path), "--format", format]
    line += ["--text", str(args.calibration), "--tokens", str(args.tokens)] if args else []
    if not path.exists() and command(line):
        raise ValueError(f"Could not write {path}.")
    return path


def importance(folder: Path, calibration: np.ndarray, threads: int = -1) -> tuple[Path, Path]:
    """The model in float16, and llama.cpp's importance matrix from these windows."""
    floats, matrix = made(folder / "f16.gguf", "f16"), folder / "importance.gguf"
    if not matrix.exists():
        text = Source(SMOLLM).tokenizer.decode(calibration.ravel().tolist())
        (sample := folder / "sample.txt").write_text(text, encoding="utf-8")
        options = "-c", WINDOW, "-t", threads, "--no-ppl"
        llama("imatrix", "-m", floats, "-f", sample, "-o", matrix, *options)
    return floats, matrix


def by_llama_cpp(folder: Path, kind: str, args: argparse.Namespace) -> Iterator[timing.Row]:
    calibration = windows(Source(SMOLLM), args.calibration, args.tokens, spread=True)
    (floats, matrix), base = importance(folder, calibration, args.threads), folder / "logits.bin"
    # It scores the second half of each window.
    options = "-c", WINDOW, "-b", WINDOW, "--chunks", 2 * _MEASURED // WINDOW, "-t", args.threads
    run = functools.partial(llama, "perplexity", *options, "--kl-divergence-base", base, "-m")
    if not base.exists():
        run(floats, "-f", args.test)
    llama("quantize", "--imatrix", matrix, floats, theirs := folder / f"their-{kind}.gguf", kind)
    ours = made(folder / f"{kind}.gguf", kind, args)
    for maker, path in (("jaxquant", ours), ("llama.cpp", theirs)):
        text = run(path, "--kl-divergence")
        kl, perplexity = (
            re.findall(rf"Mean +{x} *: *(\S+)", text)[0] for x in ("KLD", r"PPL\(Q\)")
        )
        size = f"{path.stat().st_size / 1e6:.1f}"
        yield {"format": kind, "made by": maker, "MB": size, "KL": kl, "perplexity": perplexity}


def transformers_logits(path: Path, tokens: np.ndarray) -> Iterator[np.ndarray]:
    """Each window's logits, in float32."""
    import torch
    import transformers

    fp4 = "fp4" in (path / "config.json").read_text()  # It can be decoded only to bfloat16.
    dtype = torch.bfloat16 if fp4 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype).requires_grad_(
        False
    )
    model(torch.zeros(1, 1).long())  # The first call decodes the weights.
    torch.nn.Module.float(model)
    return (model(torch.tensor(w)[None].long()).logits[0].detach().numpy() for w in tokens)


def as_transformers_decodes(x: Any) -> np.ndarray:
    """In float32, unless it is a 4-bit float."""
    wide = isinstance(x, jq.QArray) and x.format.integer
    return np.asarray(dataclasses.replace(x, dtype=np.dtype("f4")) if wide else x).astype("f4")


@functools.cache
def _native(test: Path) -> tuple[np.ndarray, list[np.ndarray]]:
    source = Source(SMOLLM)
    tokens = windows(source, test, _MEASURED, spread=False)
    source.tensors  # noqa: B018 (This fetches them.)
    return tokens, list(transformers_logits(source.folder, tokens))


def by_transformers(folder: Path, spec: str, args: argparse.Namespace) -> Iterator[timing.Row]:
    tokens, native = _native(args.test)
    for maker, text in (("jaxquant", args), ("nearest", None)):
        path = made(folder / f"{spec}-{maker}", spec, text)
        theirs = list(transformers_logits(path, tokens))
        kl = np.mean(list(map(divergence, theirs, native)))
        size = f"{(path / 'model.safetensors').stat().st_size / 1e6:.1f}"
        row = {"format": spec, "made by": maker, "MB": size, "KL": f"{kl:.4f}"}
        if text and jq.ContractionPrecision.parse(spec).formats[1] is None:
            params = {
                n: as_transformers_decodes(x) for n, x in jq.interchange.hf.read(path).items()
            }
            ours = decoder.logits(Source(SMOLLM).config, params, tokens[0])
            row["gap to our logits"] = f"{np.abs(ours - theirs[0]).max():.1e}"
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.served",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("formats", nargs="+", help="GGUF's types, or specs for folders")
    parser.add_argument("--calibration", type=Path, required=True, help="a text to calibrate on")
    parser.add_argument("--test", type=Path, required=True, help="a text to measure on")
    parser.add_argument("--tokens", type=int, default=8192, help="how many to calibrate on")
    parser.add_argument("--keep", type=Path, help="a folder to keep the files in, and reuse them")
    parser.add_argument("--threads", type=int, default=-1, help="for llama.cpp")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for format in args.formats:
            single = format.upper() in TYPES and "FP4" not in format.upper()
            measure = by_llama_cpp if single else by_transformers
            for row in measure(args.keep or Path(scratch), format, args):
                print(", ".join(f"{key}: {value}" for key, value in row.items()), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as problem:
        sys.exit(f"error: {problem}")
