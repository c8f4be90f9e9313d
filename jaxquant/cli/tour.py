"""Prints each spec's error and speed beside native, on this machine."""

import argparse
import functools
from collections.abc import Sequence
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.interpreter import compat
from jaxquant.precision import ContractionPrecision
from jaxquant.timing import race
from jaxquant.transform import with_precision

_SPECS = {
    "float32": [
        *(f"int{bits}" for bits in range(8, 1, -1)),
        *("uint8", "fp8", "mxfp8", "mxfp4", "nvfp4", "nf4", "ozaki1", "ozaki2"),
    ],
    "float64": ["ozaki1", "ozaki2", "ozaki2:16"],
}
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


def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


def _compare(dtype: str, size: int, specs: Sequence[str]) -> None:
    a, b = np.random.default_rng(0).normal(size=(2, size, size)).astype(dtype)
    exact, operands = _exact(a, b), (jnp.asarray(a), jnp.asarray(b))
    native = functools.partial(jax.jit(_matmul), *operands)
    width = max(map(len, ["native", *specs]))
    print(f"\n{dtype}, {size} × {size} × {size}")
    print(f"{'spec':{width}}  relative error  milliseconds  speed-up")
    for spec in ["native", *specs]:
        stochastic = ContractionPrecision.parse(spec).stochastic
        key = {"rounding_key": jax.random.key(0)} if stochastic else {}
        ours = functools.partial(with_precision(spec)(_matmul), *operands, **key)
        times = race({"native": native, spec: ours}, rounds=3)
        speedup = times[spec].speedup_over(times["native"])
        cells = f"{_error(ours(), exact):14.1e}  {times[spec].median * 1e3:12.2f}  {speedup:7.2f}×"
        print(f"{spec:{width}}  {cells}", flush=True)


def run(args: argparse.Namespace) -> int:
    platform = compat.default_platform()
    size = (1024 if platform == "cpu" else 4096) if args.size is None else args.size
    if size < 1:
        raise ValueError(f"--size must be at least 1, but is {size}.")
    for spec in args.spec or ():
        ContractionPrecision.parse(spec)
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}.")
    print("Normal data. Operands are prepared on each call; errors are against exact sums.")
    print("Each speed-up is over a native product timed in turns with that spec.")
    for dtype, specs in _SPECS.items():
        with jax.enable_x64(dtype == "float64"):
            _compare(dtype, size, args.spec or specs)
    return 0
