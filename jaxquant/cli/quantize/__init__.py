"""Quantizes a language model, and writes it for llama.cpp, transformers or vLLM.

It takes Llama 2 and 3, Mistral, Qwen 2 and 3, and SmolLM2. With --text, weights are rounded by
sequential GPTQ, and else to nearest. It needs the extra: pip install 'jaxquant[hub]'.
"""

import argparse
import math
import warnings
from pathlib import Path

import numpy as np

from jaxquant._util import tables
from jaxquant.cli.quantize import layers
from jaxquant.cli.quantize.outputs import output_for
from jaxquant.models.source import Source

WINDOW, _FEWEST = 512, 32
# Calibration reads up to this many characters of the text for each token that it samples.
_REACH = 256
# Replaces `calibrate`'s warning for each layer, whose remedies this command does not offer.
_UNDERFLOW = (
    "Static scales round most entries of some layers' inputs to zero, since a few are far larger "
    "than the rest. Give a --format with dynamic scales, such as W8A8, or with float inputs."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on the Hugging Face hub")
    add("output", metavar="OUTPUT", type=Path, help="a .gguf file, or a compressed-tensors folder")
    add("--format", required=True, help="as iq4_nl or q4_k for a file, W8A8 or W4A16 for a folder")
    add("--text", metavar="FILE", type=Path, help="UTF-8 text to calibrate on")
    add("--test", metavar="FILE", type=Path, help="other text, to measure KL and perplexity on")
    add("--tokens", metavar="N", type=int, default=8192, help="how much of --text to use (8192)")
    add("--test-tokens", metavar="N", type=int, default=4096, help="how much of --test (4096)")


def windows(source: Source, path: Path, count: int, spread: bool) -> np.ndarray:
    """Up to `count` tokens of a text, as (windows, length): its first, or `spread` over it."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(count * (_REACH if spread else _FEWEST))
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f"{path} is not plain text in UTF-8. Unpack it, or save it as UTF-8.")
    ids = np.array(source.tokenizer.encode(text, add_special_tokens=False).ids, np.int32)
    if len(ids) < _FEWEST:
        raise ValueError(f"{path} has {len(ids)} tokens, and at least {_FEWEST} are needed.")
    if ids.max() >= source.config.vocabulary:
        raise ValueError(f"The tokenizer gives token {ids.max()}, which the embedding lacks.")
    # Each window starts with the tokens that start a prompt, such as BOS.
    opening = np.array(source.opening, np.int32)
    length = min(min(WINDOW, source.config.context, count) - len(opening), len(ids))
    rows = ids[: len(ids) // length * length].reshape(-1, length)
    taken = np.arange(min(len(rows), count // (length + len(opening))))
    rows = rows[taken * len(rows) // len(taken) if spread else taken]
    return np.hstack([np.tile(opening, (len(rows), 1)), rows])


def run(args: argparse.Namespace) -> int:
    if min(args.tokens, args.test_tokens) < _FEWEST:
        raise ValueError(f"--tokens and --test-tokens must be at least {_FEWEST}.")
    source = Source(args.model)
    output = output_for(source, args.output, args.format, calibrated=bool(args.text))
    text = args.text and windows(source, args.text, args.tokens, spread=True)
    test = args.test and windows(source, args.test, args.test_tokens, spread=False)
    if args.text and args.test and args.text.samefile(args.test):
        output.notes.append("--test is the calibration text, so other text will lose more.")
    replaced = args.output.is_file() or (args.output / "config.json").exists()
    with output.draft as draft:
        inputs = f"inputs in {output.inputs}" if output.inputs else "float inputs"
        method = "to nearest" if text is None else f"by sequential GPTQ on {text.size} tokens"
        method += ", after equalizing" * (output.equalized and text is not None)
        print(f"Rounding {source.name} to {output.weights}, with {inputs}, {method}.", flush=True)
        if replaced:
            print(f"The result will replace the model in {args.output}.", flush=True)
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            output.write(draft, *layers.quantized(source, output, text))
    said = (str(warning.message) for warning in caught)
    output.notes += dict.fromkeys(_UNDERFLOW if "static ranges" in x else x for x in said)

    stored, shapes = output.read(), source.config.shapes()
    inner = [name for name in shapes if ".layers." in name and name.endswith("_proj.weight")]
    bits = 8 * sum(stored[n].nbytes for n in inner) / sum(math.prod(shapes[n]) for n in inner)
    size = sum(entry.file.stat().st_size for entry in {e.file: e for e in stored.values()}.values())
    print(*output.notes, sep="\n", end="\n" * bool(output.notes))
    print(
        f"Wrote {args.output}: {size / 1e6:.1f} MB. That is {bits:.2f} bits a weight in the "
        f"layers, and {8 * size / sum(map(math.prod, shapes.values())):.2f} over all.",
        flush=True,
    )
    if test is None:
        print("To measure its KL and perplexity, pass --test FILE.")
        return 0
    scores = layers.scores(source, output, stored, test, beside_nearest=text is not None)
    rows = [(name, f"{kl:.4f}", f"{perplexity:.2f}") for name, (kl, perplexity) in scores.items()]
    print(tables.as_text([f"on {test.size} tokens", "KL", "perplexity"], rows))
    return 0
