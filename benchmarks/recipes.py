"""What the manual's recipes do to a pretrained model, at what size, and in how much time.

python -m benchmarks.recipes gpt2 4-bit 3-bit --calibration valid.txt --test test.txt
python -m benchmarks.recipes resnet 4-bit --steps 100 [--photos FOLDER]
"""

import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

import jaxquant as jq
from benchmarks import timing
from benchmarks.accuracy_tasks import Task, parser_for, task_for


class Recipe(NamedTuple):
    """A spec, and how to prepare for it.

    Attributes:
        method: That of `calibrate`; None for no calibration.
        gptq: Whether weights are rounded by sequential GPTQ, and not to nearest.
        everywhere: Whether the spec is for all sites, and not only the dense ones.
        rate: That of `distill`.
    """

    spec: str
    method: str | None = "dynamic"
    gptq: bool = True
    everywhere: bool = False
    rate: float = 1.0


RECIPES = {
    "4-bit": Recipe("w=nl4+smooth+rotate"),
    "4.3-bit": Recipe("w=nl4/32+smooth+rotate"),
    "3-bit": Recipe("w=nl3+smooth+rotate"),
    "mxfp4": Recipe("mxfp4:even+smooth+rotate", rate=3),
    "nvfp4": Recipe("nvfp4:mse+smooth+rotate", rate=3),
    "static-int8": Recipe("int8+smooth+rotate", "minmax", gptq=False),
    "8-bit": Recipe("int8+smooth+rotate", everywhere=True),
    **{
        f"nearest-{f}": Recipe(f"w={f}", None, False)
        for f in ("int4/128", "sint4/128", "nl4", "nl3")
    },
}
# For each model's study, the calibration batches, the test batches, and the recipes.
PUBLISHED = {
    "gpt2": (
        16,
        16,
        ["static-int8", "4-bit", "3-bit", "mxfp4", "nvfp4", "nearest-nl4", "nearest-nl3"],
    ),
    "distilgpt2": (16, 16, ["4-bit", "nearest-nl4"]),
    "smollm": (16, 16, ["4.3-bit", "nearest-nl4"]),
    "resnet": (4, 4, ["8-bit", "4-bit", "nearest-nl4"]),
    "vit": (4, 4, ["4-bit", "nearest-nl4"]),
}
# The steps of `distill` that follow a recipe in those studies.
STEPS = {"mxfp4": 180, "nvfp4": 80}
# Balances and ranges need less data than GPTQ.
_FEW = 4


def prepare(task: Task, recipe: Recipe) -> tuple[jq.Plan, Any]:
    """The same lines for every model."""
    fn, params, batches = task.logits, task.params, task.batches
    plan = jq.Plan({"*" if recipe.everywhere else task.dense: recipe.spec})
    if recipe.method:
        plan = jq.calibrate(fn, plan, params, batches[:_FEW], method=recipe.method, loss="kl")
    if not recipe.gptq:
        return plan, jq.quantize_weights(fn, plan, params, *batches[0])
    return plan, jq.gptq(fn, plan, params, batches, sequential=True)


def row(task: Task, name: str, plan: jq.Plan, small: Any, natives: Any, took: float) -> timing.Row:
    """Bits count all that the prepared weights hold: codes, scales and balances."""
    leaves = jax.tree.leaves(small, lambda x: isinstance(x, jq.QArray))
    weights = [q for q in leaves if isinstance(q, jq.QArray)]
    bits = 8 * sum(q.nbytes for q in weights) / sum(math.prod(q.shape) for q in weights)
    fn = jq.with_precision(plan)(task.logits)
    scores = task.score((fn(small, x) for x in task.test), natives)
    return {"recipe": name, "bits": f"{bits:.3f}", **scores, "core-seconds": f"{took:.0f}"}


def measure(task: Task, names: Sequence[str], steps: Mapping[str, int]) -> Iterator[timing.Row]:
    natives = [jax.block_until_ready(task.logits(task.params, x)) for x in task.test]
    for name in names:
        start = time.process_time()
        plan, small = prepare(task, RECIPES[name])
        took = time.process_time() - start
        yield row(task, name, plan, small, natives, took)
        if count := steps.get(name):
            start = time.process_time()
            fn, params, rate = task.logits, task.params, RECIPES[name].rate
            small = jq.distill(fn, plan, params, task.spare, steps=count, start=small, rate=rate)
            took += time.process_time() - start
            yield row(task, f"{name}, {count} steps", plan, small, natives, took)


def main() -> None:
    parser = parser_for("python -m benchmarks.recipes", __doc__, windows=16)
    parser.add_argument("recipes", nargs="+", choices=list(RECIPES))
    parser.add_argument("--steps", type=int, default=0, help="of distill, after each recipe")
    args = parser.parse_args()
    steps = dict.fromkeys(args.recipes, args.steps)
    timing.publish(list(measure(task_for(parser, args), args.recipes, steps)), args.json)


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as problem:
        sys.exit(f"error: {problem}")
