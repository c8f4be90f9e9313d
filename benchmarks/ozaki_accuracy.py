"""Ozaki's error against its count, beside native and ozaki-jax, measured by exact arithmetic.

    python -m benchmarks.ozaki_accuracy [--dtype float32] [--json FILE]

Each figure is the largest `|C − exact| / (|A||B|)` of a 16 × 1024 × 16 product.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.ozaki_oracle import Exact, sample
from benchmarks.timing import Row, installed, publish

_COUNTS = {
    "float64": {"ozaki1": (4, 6, 7, 8, 9), "ozaki2": (8, 12, 14, 15, 16, 18)},
    "float32": {"ozaki1": (2, 3, 4, 5), "ozaki2": (5, 6, 7, 8, 9)},
}


def _inputs(dtype: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)
    inputs = {
        f"φ = {phi}": (sample(rng, phi, (16, 1024), dtype), sample(rng, phi, (1024, 16), dtype))
        for phi in (0.5, 1, 2, 4)
    }
    lhs, rhs = inputs["φ = 0.5"]
    scales = (2.0 ** rng.integers(-40, 41, 1024)).astype(dtype)
    inputs["A I"] = lhs, np.eye(1024, 16, dtype=dtype)
    inputs["(A D)(D⁻¹ B)"] = lhs * scales, rhs / scales[:, None]
    return inputs


def _methods(dtype: str) -> list[tuple[str, int | str, Callable[..., Any]]]:
    """Each method's name, its number of products, and its function."""
    methods: list[tuple[str, int | str, Callable[..., Any]]] = [
        ("native", "", functools.partial(jnp.matmul, precision="highest"))
    ]
    for variant, counts in _COUNTS[dtype].items():
        for count in counts:
            spec = f"{variant}:{count}"
            products = count * (count + 1) // 2 if variant == "ozaki1" else count
            methods.append((spec, products, jq.with_precision(spec)(jnp.matmul)))
        methods.append((variant, "guarded", jq.with_precision(variant)(jnp.matmul)))
    if dtype == "float64" and installed("ozaki_jax"):
        import ozaki_jax

        methods.append(("ozaki-jax", "", ozaki_jax.matmul))
    return methods


def measure(dtype: str = "float64") -> list[Row]:
    """Needs 64-bit types enabled."""
    inputs = _inputs(dtype)
    exact = {name: Exact(*pair) for name, pair in inputs.items()}
    rows: list[Row] = []
    for method, products, function in _methods(dtype):
        row: dict[str, Any] = {"method": method, "int8 products": products}
        for name, pair in inputs.items():
            try:
                row[name] = float(exact[name].error(function(*pair)).max())
            except ValueError:
                if method != "ozaki-jax":
                    raise
                row[name] = "refuses"
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=list(_COUNTS), default="float64")
    parser.add_argument("--json", help="also write the figures to this file")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    publish(measure(options.dtype), options.json)


if __name__ == "__main__":
    main()
