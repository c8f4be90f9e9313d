"""What each recipe does to a pretrained model. Every model gets the same calls.

python -m benchmarks.accuracy gpt2 int8 int4 --calibration valid.txt --test test.txt
python -m benchmarks.accuracy resnet int8 search [--photos FOLDER]
"""

import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

import jaxquant as jq
from benchmarks import accuracy_qwix, timing
from benchmarks.accuracy_tasks import Task, divergence, parser_for, task_for

# A row's name, its function of (params, input), and its params.
Rows = Iterator[tuple[str, Callable[..., Any], Any]]

CANDIDATES = ["int8", "int8+smooth", "int8+smooth+rotate"]


def _row(task: Task, name: str, plan: Any, params: Any = None) -> tuple[str, Any, Any]:
    return name, jq.with_precision(plan)(task.logits), task.params if params is None else params


def _prepared(task: Task, name: str, plan: Any) -> tuple[str, Any, Any]:
    return _row(task, name, plan, jq.quantize_weights(task.logits, plan, task.params, task.test[0]))


def int8(task: Task) -> Rows:
    """Every contraction in int8."""
    for spec in ("int8", "int8+smooth+rotate"):
        yield _row(task, f"{spec}, everywhere", spec)


def static(task: Task) -> Rows:
    """Static activation scales in the dense layers, by each method."""
    for method in ("minmax", "percentile", "mse"):
        plan = {task.dense: "int8+smooth"}
        plan = jq.calibrate(task.logits, plan, task.params, task.few, method=method)
        yield _prepared(task, f"int8+smooth, dense, static by {method}", plan)


def _nearest_and_gptq(task: Task, plain: str, best: str) -> Rows:
    yield _prepared(task, f"{plain}, dense", {task.dense: plain})
    start = time.process_time()
    small = jq.gptq(task.logits, {task.dense: best}, task.params, task.batches)
    print(f"gptq took {time.process_time() - start:.0f} core-seconds", file=sys.stderr)
    yield _row(task, f"{best}, dense, GPTQ", {task.dense: best}, small)


def int4(task: Task) -> Rows:
    """4-bit weights in the dense layers."""
    for spec in ("w=nl4", "w=sint4/128"):
        yield _prepared(task, f"{spec}, dense", {task.dense: spec})
    yield from _nearest_and_gptq(task, "w=int4/128", "w=int4/128")


def mxfp4(task: Task) -> Rows:
    """4-bit weights and activations in the dense layers."""
    return _nearest_and_gptq(task, "mxfp4", "mxfp4:even+smooth+rotate")


def qwix(task: Task) -> Rows:
    """Qwix's own rounding and products, at the same sites."""
    yield "Qwix int8, everywhere", accuracy_qwix.wrap(task.logits, "*", "int8", "int8"), task.params
    for name, how in {"w=int4/128": ("int4", None, 128), "mxfp4": ("mxfp4", "mxfp4", 32)}.items():
        if accuracy_qwix.can_tile(task.logits, task.dense, how[2], task.params, task.test[0]):
            yield (
                f"Qwix {name}, dense",
                accuracy_qwix.wrap(task.logits, task.dense, *how),
                task.params,
            )
        else:
            print(f"Qwix cannot run {name}: {how[2]} does not divide every K", file=sys.stderr)


def report(task: Task) -> Rows:
    """Prints the sites at which int8 does most harm."""
    print(jq.error_report(task.logits, "int8", task.params, *task.batches[0])[:6])
    yield from ()


def search(task: Task) -> Rows:
    """Searches for a plan within half a percent of native in KL divergence, and times it."""
    start = time.perf_counter()
    plan = jq.search_precision(
        task.logits,
        task.params,
        task.few,
        candidates=CANDIDATES,
        tolerance=0.005,
        metric=divergence,
    )
    print(f"Found in {time.perf_counter() - start:.0f} s: {plan}")
    print(str(jq.contractions(task.logits, plan, task.params, task.test[0])).splitlines()[-1])
    yield _row(task, "searched plan", plan)
    name, fn, small = _prepared(task, "searched plan, prepared weights", plan)
    yield name, fn, small
    runs = {"native": (task.logits, task.params), "plan": (fn, small)}
    times = timing.race({n: functools.partial(f, p, task.test[0]) for n, (f, p) in runs.items()}, 5)
    print(f"Prepared, it runs {times['plan'].speedup_over(times['native']):.2f}× as fast as native")


FIGURES = {f.__name__: f for f in (report, int8, static, int4, mxfp4, search, qwix)}


def measure(task: Task, figures: Sequence[str]) -> list[timing.Row]:
    natives = [jax.block_until_ready(task.logits(task.params, x)) for x in task.test]
    rows: list[timing.Row] = [{"recipe": "native", **task.score(natives, natives)}]
    for figure in figures:
        for name, fn, params in FIGURES[figure](task):
            rows.append({"recipe": name, **task.score([fn(params, x) for x in task.test], natives)})
            print(*rows[-1].values(), sep="  ", file=sys.stderr)
    return rows


def main() -> None:
    parser = parser_for("python -m benchmarks.accuracy", __doc__, windows=4)
    parser.epilog = "\n".join(f"{name}: {figure.__doc__}" for name, figure in FIGURES.items())
    parser.add_argument("figures", nargs="+", choices=list(FIGURES))
    args = parser.parse_args()
    if "qwix" in args.figures and not timing.installed("qwix"):
        parser.error('qwix needs pip install ".[peers]", and a jax on which Qwix imports')
    timing.publish(measure(task_for(parser, args), args.figures), args.json)


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as problem:
        sys.exit(f"error: {problem}")
