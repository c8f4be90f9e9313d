"""SmolLM2 answers a prompt from prepared weights, and prints its tokens a second.

python -m examples.smollm "Why is the sky blue?"
python -m examples.smollm "Why is the sky blue?" --plan int8
python -m examples.smollm "Why is the sky blue?" --gguf SmolLM2-135M-Instruct-Q4_K_M.gguf
"""

import argparse
import sys
import time
from collections.abc import Sequence

import jax
import numpy as np

import jaxquant as jq
from examples.plans import read_plan
from examples.smollm import cached, chat, files, model
from examples.tokens import load_tokenizer

_CONTEXT = 8192
_BURST = 8


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m examples.smollm",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("prompt")
    parser.add_argument(
        "--plan",
        help=f"a spec for the dense layers and the head (default: {chat.FOUR_BITS},\n"
        f"or {chat.STORED} with --gguf),\n"
        "a JSON object from patterns to specs, or the path of a saved plan",
    )
    parser.add_argument("--tokens", type=int, default=200, help="the most to write")
    parser.add_argument("--model", default=model.REPOSITORY, help="a SmolLM2 on the hub")
    parser.add_argument("--gguf", help="a file to take the weights from, in their own formats")
    args = parser.parse_args(argv)
    args.plan = args.plan or (chat.STORED if args.gguf else chat.FOUR_BITS)
    if not 1 <= args.tokens < _CONTEXT:
        parser.error(f"--tokens must be from 1 to {_CONTEXT - 1}")
    if not args.prompt.strip():
        parser.error("the prompt is empty")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = _arguments(argv)
    plan = None if args.plan == "native" else read_plan(args.plan, chat.DENSE)
    print(f"Loading {args.gguf or args.model}", file=sys.stderr)
    if args.gguf:
        params, tokenizer = files.from_gguf(args.gguf), load_tokenizer(args.model)
        params = params if chat.takes_as_stored(plan) else jq.dequantize(params)
    else:
        params, tokenizer = model.load(args.model)
        params = cached.arrange(params)
    prompt = np.array(tokenizer.encode(chat.template(args.prompt)).ids, np.int32)
    (end,) = tokenizer.encode(chat.END).ids
    if len(prompt) + args.tokens > _CONTEXT:
        raise ValueError(
            f"The prompt's {len(prompt)} tokens and --tokens {args.tokens} pass the model's "
            f"{_CONTEXT}. Shorten one of them."
        )

    print("Preparing the weights, and compiling", file=sys.stderr)
    capacity = len(prompt) + -(-args.tokens // _BURST) * _BURST
    writer = chat.Writer(params, plan, capacity, _BURST)
    del params
    writer.read(prompt)
    next(writer.write(0, len(prompt)))

    began = time.perf_counter()
    tokens = [int(np.argmax(np.asarray(writer.read(prompt))))]
    reading, writing, shown = time.perf_counter() - began, 0.0, ""
    for burst in writer.write(tokens[0], len(prompt)):
        writing, tokens = time.perf_counter() - began - reading, tokens + burst
        answer = tokens[: min([*tokens, end].index(end), args.tokens)]
        # A character may be split over tokens: hold back a part of one.
        text = tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")
        print(text[len(shown) :], end="", flush=True)
        shown = text
        if len(answer) < len(tokens):
            break
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(writer.params))
    print(f"\n\n{args.plan}: {size / 1e6:.0f} MB of weights")
    print(f"Read {len(prompt)} tokens at {len(prompt) / reading:.0f} a second.")
    print(f"Wrote {len(answer)} tokens at {(len(tokens) - 1) / writing:.0f} a second.")


if __name__ == "__main__":
    try:
        main()
    except ModuleNotFoundError as problem:
        sys.exit(f'error: {problem}. This example needs an extra: pip install ".[examples]"')
    except (ValueError, OSError) as problem:
        sys.exit(f"error: {problem}")
