"""Speed on a GPU or TPU against the vendor's own products, with preparation included.

python -m benchmarks.accelerator --json h100.json
"""

import argparse
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxquant as jq
from benchmarks import layers
from benchmarks.comparison import Candidate, backends
from benchmarks.timing import Row, installed, publish, race, spread
from jaxquant.backends.devices import default_target
from jaxquant.backends.tuning.trials import describe

# Calls are queued together until they last about this long, so that waiting is paid once.
_QUEUE_SECONDS, _MOST_CALLS = 0.005, 64

# (precision, dtype, M, K, N, the speedup aimed at on an H100). Weights are prepared for a few rows.
TABLE = [
    *[
        (spec, "bfloat16", m, 8192, 28672, aim)
        for spec, aim in {"w=int4/128": 3.3, "w=q4_0": 3.3, "w=nf4": 2.5, "w=int8": 1.8}.items()
        for m in (1, 16)
    ],
    ("w=int4/128", "bfloat16", 4, 8192, 28672, 3.3),
    ("w=mxfp4", "bfloat16", 1, 8192, 28672, 2.5),
    ("w=fp8", "bfloat16", 1, 8192, 28672, 1.8),
    ("w4a8", "bfloat16", 1, 8192, 28672, 3.3),
    *[(spec, "bfloat16", 8192, 8192, 8192, 1.5) for spec in ("int8", "fp8")],
    *[(spec, "bfloat16", 8192, 8192, 8192, 0.85) for spec in ("w4a16", "int8/128", "mxfp4")],
    ("ozaki", "float64", 8192, 8192, 8192, 1.3),
    ("ozaki", "float32", 8192, 8192, 8192, 2.4),
]


def model(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.matmul(x, w, precision=None if x.dtype == jnp.bfloat16 else "highest")


def queued(run: Callable[[], Any], calls: int) -> Callable[[], Any]:
    def all_calls() -> Any:
        for _ in range(calls):
            result = run()
        return result

    return all_calls


def torch_product(spec: str, m: int, k: int, n: int, calls: int) -> Callable[[], Any] | None:
    """PyTorch's bare product, of operands that are already quantized."""
    if spec not in ("int8", "fp8") or not installed("torch"):
        return None
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        return None
    dtype = torch.int8 if spec == "int8" else torch.float8_e4m3fn
    x, w = ((torch.randn(rows, k, device="cuda") * 20).to(dtype) for rows in (m, n))
    product = torch._int_mm
    if spec == "fp8":
        one = torch.ones((), device="cuda")
        product = functools.partial(
            torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16
        )
    all_calls = queued(functools.partial(product, x, w.t()), calls)

    def run() -> None:
        all_calls()
        torch.cuda.synchronize()

    return run


def compare(
    work: str,
    spec: str,
    target: float,
    function: Callable[[Any, Any], jax.Array],
    arguments: tuple[Any, Any],
    prepared: bool,
    bare: Callable[[int], Callable[[], Any] | None] = lambda _: None,
) -> list[Row]:
    """Races `function(weights, x)` under `spec` against itself. `bare` makes a peer's calls."""
    native = Candidate.compiled(function, *arguments).run
    exact = native().astype(jnp.promote_types(native().dtype, jnp.float32))
    once = race({"native": native}, rounds=1, min_seconds=0)["native"].median
    calls = min(max(round(_QUEUE_SECONDS / once), 1), _MOST_CALLS)
    weights, x = arguments
    weights = jq.quantize_weights(function, spec, weights, x) if prepared else weights
    candidates, facts = {"native": queued(native, calls)}, {}
    for backend in ("auto", "xla"):
        plan, name = jq.Plan(spec, backend=backend), f"jaxquant {backend}"
        own = Candidate.compiled(jq.with_precision(plan)(function), weights, x)
        error = float(jnp.linalg.norm(own.run() - exact) / jnp.linalg.norm(exact))
        candidates[name], used = queued(own.run, calls), backends(function, plan, weights, x)
        facts[name] = {"target": target, "backend": used, "error": error, **own.facts}
    if (peer := bare(calls)) is not None:
        candidates["PyTorch, bare product"] = peer
    timings = race(candidates, rounds=5)
    return [
        {
            "work": work,
            "candidate": name,
            "ms": timing.median / calls * 1e3,
            "spread": spread(timing),
            "speed-up": timing.speedup_over(timings["native"]),
            **facts.get(name, {}),
        }
        for name, timing in timings.items()
    ]


def _product(work: str, spec: str, dtype: str, m: int, k: int, n: int, target: float) -> list[Row]:
    with jax.enable_x64(dtype == "float64"):
        shapes = enumerate([(k, n), (m, k)])
        w, x = (jax.random.normal(jax.random.key(i), shape, dtype) for i, shape in shapes)
        bare = functools.partial(torch_product, spec, m, k, n)
        return compare(work, spec, target, model, (w, x), m < k, bare)


def _generation(work: str, shrink: int) -> list[Row]:
    return compare(work, "w4a16", 2.0, layers.generate, layers.create(shrink), True)


def table(shrink: int, only: Sequence[str] = ("",)) -> Iterator[Row]:
    """The rows of all work whose name contains any of `only`."""
    sizes = f"{layers.TOKENS} tokens in {layers.LAYERS} layers of width {layers.WIDTH // shrink}"
    name = f"w4a16, generating {sizes}"
    works = {name: functools.partial(_generation, name, shrink)}
    for spec, dtype, *shape, target in TABLE:
        m, k, n = (size if size <= 16 else size // shrink for size in shape)
        name = f"{spec}, {dtype}, {m}×{k}×{n}"
        works[name] = functools.partial(_product, name, spec, dtype, m, k, n, target)
    for name, work in works.items():
        if any(text in name for text in only):
            print(f"Timing {name}", file=sys.stderr, flush=True)
            try:
                yield from work()
            except jax.errors.JaxRuntimeError as error:  # A small device may run out of memory.
                yield {"work": name, "candidate": "none", "failure": describe(error)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", metavar="PATH", default="accelerator.json")
    parser.add_argument(
        "--only", default=[""], nargs="+", metavar="TEXT", help="work whose name contains any TEXT"
    )
    parser.add_argument(
        "--shrink", type=int, default=1, choices=[2**i for i in range(7)], help="divide all sizes"
    )
    args = parser.parse_args()
    # Leave PyTorch some of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if default_target().one_cpu and args.shrink == 1:
        sys.exit("There is no GPU or TPU here. To try the benchmark on a CPU, add --shrink 64.")
    rows = list(table(args.shrink, args.only))
    if not rows:
        sys.exit(f"No work has any of {args.only} in its name.")
    publish(rows, args.json)


if __name__ == "__main__":
    main()
