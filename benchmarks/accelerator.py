"""Speed on a GPU or TPU against the vendor's own products, with preparation included.

python -m benchmarks.accelerator --json h100.json
"""

import argparse
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxquant as jq
from benchmarks.comparison import Candidate
from benchmarks.timing import Row, installed, publish, race
from jaxquant.backends.devices import default_target

# Calls in one sample. They are queued together, so that waiting for the device is paid once.
CALLS = 8

# (precision, dtype, M, K, N, whether the weights are prepared, the speedup aimed at on an H100)
TABLE = [
    *[(spec, "bfloat16", 8192, 8192, 8192, False, 1.5) for spec in ("int8", "fp8")],
    *[("w=int4/128", "bfloat16", m, 8192, 28672, True, 3) for m in (1, 4, 16)],
    *[
        (spec, "bfloat16", m, 8192, n, True, aim)
        for spec in ("w=int8", "int8/128", "mxfp4", "w=nf4")
        for m, n, aim in ((1, 28672, 1.5), (8192, 8192, 0.85))
    ],
    ("ozaki", "float64", 8192, 8192, 8192, False, 1.3),
    ("ozaki", "float64", 16384, 16384, 16384, False, 1.5),
    ("ozaki", "float32", 8192, 8192, 8192, False, 2.4),
]


def model(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.matmul(x, w, precision=None if x.dtype == jnp.bfloat16 else "highest")


def queued(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    def run() -> Any:
        for _ in range(CALLS):
            result = function(*arguments)
        return result

    return run


def torch_product(spec: str, m: int, k: int, n: int) -> Callable[[], Any] | None:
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
    calls = queued(product, x, w.t())

    def run() -> None:
        calls()
        torch.cuda.synchronize()

    return run


def compare(
    spec: str, dtype: str, m: int, k: int, n: int, prepared: bool, target: float
) -> list[Row]:
    w, x = (jax.random.normal(jax.random.key(i), s, dtype) for i, s in enumerate([(k, n), (m, k)]))
    weights = jq.quantize_weights(model, spec, w, x) if prepared else w
    native = jax.jit(model)
    exact = native(w, x).astype(jnp.promote_types(dtype, jnp.float32))
    candidates, facts = {"native": queued(native, w, x)}, {}
    for backend in ("auto", "xla"):
        plan = jq.Plan(spec, backend=backend)
        function = jax.jit(jq.with_precision(plan)(model))
        [site] = jq.contractions(model, plan, weights, x)
        name = f"jaxquant {backend}" + (f" ({site.backend})" if backend == "auto" else "")
        difference = jnp.linalg.norm(function(weights, x) - exact) / jnp.linalg.norm(exact)
        candidates[name] = queued(function, weights, x)
        memory = Candidate.compiled(function, weights, x).facts
        facts[name] = {"target": target, "error": float(difference), **memory}
    if (bare := torch_product(spec, m, k, n)) is not None:
        candidates["PyTorch, bare product"] = bare
    timings = race(candidates)
    return [
        {
            "work": f"{spec}, {dtype}, {m}×{k}×{n}",
            "candidate": name,
            "ms": timing.median / CALLS * 1e3,
            "spread": timing.spread,
            "speed-up": timing.speedup_over(timings["native"]),
            **facts.get(name, {}),
        }
        for name, timing in timings.items()
    ]


def table(shrink: int, only: str) -> Iterator[Row]:
    for spec, dtype, *sizes, prepared, target in TABLE:
        if only not in f"{spec}, {dtype}":
            continue
        m, k, n = (size if size <= 16 else size // shrink for size in sizes)
        print(f"Timing {spec} in {dtype} at {m}×{k}×{n}", file=sys.stderr)
        with jax.enable_x64(dtype == "float64"):
            rows = compare(spec, dtype, m, k, n, prepared, target)
        yield from rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", metavar="PATH", default="accelerator.json")
    parser.add_argument("--only", default="", metavar="TEXT", help="work whose name contains TEXT")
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
        sys.exit(f"No work has {args.only!r} in its name.")
    publish(rows, args.json)


if __name__ == "__main__":
    main()
