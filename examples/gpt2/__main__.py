"""Prints GPT-2's perplexity and speed under each plan, beside native.

python -m examples.gpt2 book.txt --plan '{"*head*": "native", "*": "int8"}'
python -m examples.gpt2 book.txt --plan '{"*:h/*": "w=int4/128"}' --prepare --generate 40
"""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any

import jax

import jaxquant as jq
from examples.gpt2 import measure, model
from examples.plans import read_plan
from jaxquant._util import tables

_DEFAULT = '{"*head*": "native", "*": "int8"}'
_CONTEXT = 1024
_PROMPT = 32


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m examples.gpt2",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument(
        "--plan",
        action="append",
        help="a spec, a JSON object from patterns to specs, or a saved plan; may be repeated",
    )
    parser.add_argument("--prepare", action="store_true", help="quantize weights ahead of time")
    parser.add_argument("--generate", type=int, default=0, metavar="N", help="also write N tokens")
    parser.add_argument("--windows", type=int, default=4, help="how many windows to score")
    parser.add_argument("--length", type=int, default=512, help="tokens in each window")
    parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2 on the hub")
    args = parser.parse_args()
    if not 2 <= args.length <= _CONTEXT or args.windows < 1:
        parser.error(f"--length must be from 2 to {_CONTEXT}, and --windows at least 1")
    if not 0 <= args.generate <= _CONTEXT - _PROMPT:
        parser.error(f"--generate must be from 0 to {_CONTEXT - _PROMPT}")
    if not args.text.is_file():
        parser.error(f"there is no file {args.text}")
    return args


def main() -> None:
    args = _arguments()
    plans = {text: read_plan(text) for text in args.plan or [_DEFAULT]}
    print(f"Loading {args.model}", file=sys.stderr)
    params, tokenizer = model.load(args.model)
    windows = measure.read_windows(args.text, tokenizer, args.length, args.windows)

    candidates: dict[str, tuple[Any, Any]] = {"native": (lambda fn: fn, params)}
    for name, plan in plans.items():
        own = jq.quantize_weights(model.loss, plan, params, windows[0]) if args.prepare else params
        candidates[name] = (jq.with_precision(plan), own)
    losses = {n: functools.partial(wrap(model.loss), p) for n, (wrap, p) in candidates.items()}
    scores = measure.score(losses, windows)

    header = ["plan", "perplexity", "change", "MB", "tokens/s", "speed-up"]
    header += ["generated/s"] * bool(args.generate)
    rows, texts = [], []
    for name, (wrap, own) in candidates.items():
        (perplexity, rate), (base, base_rate) = scores[name], scores["native"]
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(own))
        rows.append(
            [name, f"{perplexity:.2f}", f"{perplexity / base - 1:+.1%}", f"{size / 1e6:.0f}"]
        )
        rows[-1] += [f"{rate:.0f}", f"{rate / base_rate:.2f}×"]
        if args.generate:
            prompt = windows[0, :_PROMPT]
            tokens, rate = measure.generate(wrap(model.step), own, prompt, args.generate)
            rows[-1].append(f"{rate:.1f}")
            texts.append(f"{name}: {tokenizer.decode(tokens)!r}")
    print(f"{len(windows)} windows of {windows.shape[1]} tokens, jax {jax.__version__}")
    print(tables.as_text(header, rows), *texts, sep="\n")


if __name__ == "__main__":
    try:
        main()
    except ModuleNotFoundError as problem:
        sys.exit(f'error: {problem}. This example needs an extra: pip install ".[examples]"')
    except (ValueError, OSError) as problem:
        sys.exit(f"error: {problem}")
