"""Prints each spec's error, speed and backend beside native, on this machine."""

import argparse
import functools
from collections.abc import Sequence
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._util.timing import race
from jaxquant._util.types import PyTree
from jaxquant.backends.devices import default_target
from jaxquant.backends.tuning.cases import usual_size
from jaxquant.precision import NATIVE, ContractionPrecision
from jaxquant.ptq.weights import quantize_weights
from jaxquant.transform import contractions, with_precision

_SPECS = {
    "float32": [
        *(f"int{bits}" for bits in range(8, 1, -1)),
        *("uint8", "fp8", "mxfp8", "mxfp4", "nvfp4", "nf4", "ozaki1", "ozaki2"),
    ],
    "float64": ["ozaki1", "ozaki2", "ozaki2:16"],
}
_PREPARED = ["int8", "w=int4/128,a=int8", "w=int4/128", "fp8", "mxfp4", "nf4"]
# One row is bound by memory, so its weight should not fit in a processor's cache.
_WIDEST = 4096
# Errors are measured on a corner of the result, where exact arithmetic is affordable.
_CORNER = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--size", type=int, help="of the square matrices (1024 on a CPU, else 4096)"
    )
    parser.add_argument("--spec", action="append", help="a spec to try instead; may be repeated")


def _exact(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    fraction = np.vectorize(lambda x: Fraction(float(x)), [object])
    return fraction(a[:_CORNER]) @ fraction(b[:, :_CORNER])


def _error(result: jax.Array, exact: np.ndarray) -> float:
    corner = np.asarray(result[:_CORNER, :_CORNER])
    wrong = [float(Fraction(float(x)) - y) for x, y in zip(corner.flat, exact.flat, strict=True)]
    return float(np.linalg.norm(wrong) / np.linalg.norm(exact.astype(float)))


def _dense(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.matmul(x, w, precision="highest")


def _row(spec: str, params: PyTree, w: jax.Array, x: jax.Array, exact: np.ndarray) -> str:
    """One table row: the error, time and backend of `x @ params`, against the native `x @ w`."""
    stochastic = ContractionPrecision.parse(spec).random
    key = {"rounding_key": jax.random.key(0)} if stochastic else {}
    ours = functools.partial(with_precision(spec)(_dense), params, x, **key)
    times = race({"native": functools.partial(jax.jit(_dense), w, x), "ours": ours}, rounds=3)
    speedup = times["ours"].speedup_over(times["native"])
    (site,) = contractions(_dense, spec, params, x)
    cells = f"{_error(ours(), exact):14.1e}  {times['ours'].median * 1e3:12.2f}  {speedup:7.2f}×"
    return f"{cells}  {site.backend}"


def _compare(dtype: str, shape: tuple[int, int, int], specs: Sequence[str], prepare: bool) -> None:
    (m, k, n), rng = shape, np.random.default_rng(0)
    a, b = (rng.normal(size=size).astype(dtype) for size in ((m, k), (k, n)))
    exact, x, w = _exact(a, b), jnp.asarray(a), jnp.asarray(b)
    width = max(map(len, ["spec", *specs]))
    how = "weights prepared ahead of time" if prepare else "operands prepared on each call"
    print(f"\n{dtype}, {m} × {k} × {n}, {how}")
    print(f"{'spec':{width}}  relative error  milliseconds  speed-up  backend")
    for spec in specs:
        params = quantize_weights(_dense, spec, w, x) if prepare else w
        print(f"{spec:{width}}  {_row(spec, params, w, x, exact)}", flush=True)


def run(args: argparse.Namespace) -> int:
    size = usual_size(default_target()) // 2 if args.size is None else args.size
    if size < 1:
        raise ValueError(f"--size must be at least 1, but is {size}.")
    parsed = {spec: ContractionPrecision.parse(spec) for spec in args.spec or _PREPARED}
    ahead = [spec for spec, p in parsed.items() if p != NATIVE and not p.random]
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}.")
    print("Normal data. Errors are against exact sums.")
    print("Each speed-up is over a native product timed in turns with that spec.")
    for dtype, specs in _SPECS.items():
        with jax.enable_x64(dtype == "float64"):
            _compare(dtype, (size, size, size), ["native", *(args.spec or specs)], prepare=False)
    wide = max(size, min(4 * size, _WIDEST))
    for shape in ((1, wide, wide), (size, size, size)) if ahead else ():
        _compare("float32", shape, ahead, prepare=True)
    return 0
