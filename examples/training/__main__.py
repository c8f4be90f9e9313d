"""Trains one model in each precision on a text file, and prints the validation losses.

The last tenth of the file is held out. Each model is validated in the precision of its row.
"""

import argparse
import sys
from pathlib import Path

from jaxquant._util import tables

try:
    from examples.training import losses
    from examples.training.loop import Setting
except ModuleNotFoundError as problem:
    sys.exit(f'error: {problem}. This example needs an extra: pip install ".[examples]"')


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.training", description=__doc__)
    parser.add_argument("text", type=Path, help="any file; the model reads its bytes")
    parser.add_argument("--steps", type=int, default=Setting.steps)
    parser.add_argument("--seed", type=int, default=Setting.seed)
    args = parser.parse_args()
    if not args.text.is_file() or args.text.stat().st_size < 1000:
        parser.error(f"{args.text} must be a file of at least 1000 bytes")
    if args.steps < 1 or args.seed < 0:
        parser.error("--steps must be at least 1, and --seed at least 0")
    rows = losses.measure(args.text.read_bytes(), [args.seed], args.steps)
    cells = [[r["precision"], f"{r['nats per byte']:.4f}", f"{r['change']:+.2%}"] for r in rows]
    print(tables.as_text(["precision", "nats per byte", "change"], cells))


if __name__ == "__main__":
    main()
