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
from examples.smollm import chat
from jaxquant.models import source

_CONTEXT = 8192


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
    parser.add_argument("--cache", choices=chat.CACHES, default="float32", help="the KV cache")
    parser.add_argument("--model", default=chat.REPOSITORY, help="a SmolLM2: a folder or hub name")
    parser.add_argument("--gguf", help="a file to take the weights from, in their own formats")
    args = parser.parse_args(argv)
    args.plan = args.plan or (chat.STORED if args.gguf else chat.FOUR_BITS)
    if not 1 <= args.tokens < _CONTEXT:
        parser.error(f"--tokens must be from 1 to {_CONTEXT - 1}")
    if not args.prompt.strip():
        parser.error("the prompt is empty")
    if args.prompt.encode(errors="replace").decode() != args.prompt:
        parser.error("the prompt is not valid text in this locale: pass it as UTF-8")
    if args.plan == "native" and args.cache != "float32":
        parser.error("--plan native leaves the model as it is, with a float32 cache")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = _arguments(argv)
    plan = None if args.plan == "native" else chat.plan_of(args.plan, args.cache)
    print(f"Loading {args.gguf or args.model}", file=sys.stderr)
    if args.gguf:
        model = source.Source(args.model)
        config, tokenizer = model.config, model.tokenizer
        params = chat.from_gguf(args.gguf, config)
        params = params if chat.takes_as_stored(plan) else jq.dequantize(params)
    else:
        config, params, tokenizer = source.load(args.model)
    prompt = np.array(tokenizer.encode(chat.template(args.prompt)).ids, np.int32)
    (end,) = tokenizer.encode(chat.END).ids
    if len(prompt) + args.tokens > _CONTEXT:
        raise ValueError(
            f"The prompt's {len(prompt)} tokens and --tokens {args.tokens} pass the model's "
            f"{_CONTEXT}. Shorten one of them."
        )

    print("Preparing the weights, and compiling", file=sys.stderr)
    writer = chat.Writer(config, params, plan, len(prompt) + args.tokens, args.cache)
    del params
    writer.read(prompt)
    next(writer.write(0, len(prompt)))

    began = time.perf_counter()
    tokens = [int(writer.read(prompt).argmax())]
    reading, writing, shown = time.perf_counter() - began, 0.0, ""
    for token in writer.write(tokens[0], len(prompt)):
        writing, tokens = time.perf_counter() - began - reading, [*tokens, token]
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
    except (ValueError, TypeError, OSError) as problem:
        sys.exit(f"error: {problem}")
