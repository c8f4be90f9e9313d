"""Trains one model in each precision on a text file, and prints the validation losses.

The last tenth of the file is held out. Each model is validated in the precision of its row.
"""

import argparse
from pathlib import Path

import jaxquant as jq
from examples.training.loop import Setting, train, validate
from jaxquant import tables

NATIVE, FOUR_BITS = jq.Plan("native"), jq.Plan({":layers/*": "int4"})
# The name of a row, what it is trained in, and what it is validated in.
RUNS = [
    ("float32", NATIVE, NATIVE),
    ("int8, forward and backward", jq.Plan("int8", backward="int8"), jq.Plan("int8")),
    ("fp8, forward and backward", jq.Plan("fp8", backward="fp8"), jq.Plan("fp8")),
    ("int4 dense layers, rounded afterwards", NATIVE, FOUR_BITS),
    ("int4 dense layers, trained so", FOUR_BITS, FOUR_BITS),
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.training", description=__doc__)
    parser.add_argument("text", type=Path, help="any file; the model reads its bytes")
    parser.add_argument("--steps", type=int, default=Setting.steps)
    parser.add_argument("--seed", type=int, default=Setting.seed)
    args = parser.parse_args()
    if not args.text.is_file() or args.text.stat().st_size < 1000:
        parser.error(f"{args.text} must be a file of at least 1000 bytes")
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    text, setting = args.text.read_bytes(), Setting(steps=args.steps, seed=args.seed)
    cut = len(text) * 9 // 10
    trained = {plan: train(plan, text[:cut], setting)[0] for plan in {run[1]: 0 for run in RUNS}}
    losses = [validate(used, trained[plan], text[cut:], setting) for _, plan, used in RUNS]
    rows = [
        [name, f"{loss:.4f}", f"{loss / losses[0] - 1:+.2%}"]
        for (name, _, _), loss in zip(RUNS, losses, strict=True)
    ]
    print(tables.as_text(["precision", "nats per byte", "change"], rows))


if __name__ == "__main__":
    main()
