"""Emulated factorizations beside LAPACK's, and iterative refinement with exact residuals."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax

import jaxquant as jq
from benchmarks.timing import Row

_PROBES, _STEPS = 4, 10


def _backward_error(a: np.ndarray, left: Any, right: Any) -> float:
    """`‖a − left right‖ / ‖a‖` in the Frobenius norm, by random vectors in NumPy's long double."""
    probes = np.random.default_rng(1).normal(size=(len(a), _PROBES)).astype(np.longdouble)

    def times(x: Any, y: np.ndarray) -> np.ndarray:
        return np.dot(np.asarray(x, np.longdouble), y)

    image = times(a, probes)
    return float(np.linalg.norm(image - times(left, times(right, probes))) / np.linalg.norm(image))


def _lu_error(a: np.ndarray, results: Any) -> float:
    x, _, order = map(np.asarray, results)
    return _backward_error(a[order], np.tril(x, -1) + np.eye(len(a)), np.triu(x))


def _once(function: Any, a: np.ndarray) -> tuple[Any, float]:
    compiled, operand = function.lower(a).compile(), jnp.asarray(a).block_until_ready()
    start = time.perf_counter()
    return jax.block_until_ready(compiled(operand)), time.perf_counter() - start


def factorizations(n: int) -> list[Row]:
    """One call of each, on normal entries; for Cholesky, on their Gram matrix."""
    general = np.random.default_rng(0).normal(size=(n, n))
    works: dict[str, tuple[Any, np.ndarray, Callable[[np.ndarray, Any], float]]] = {
        "Cholesky": (
            jnp.linalg.cholesky,
            general @ general.T,
            lambda a, x: _backward_error(a, x, x.T),
        ),
        "LU": (lax.linalg.lu, general, _lu_error),
        "QR": (jnp.linalg.qr, general, lambda a, x: _backward_error(a, *x)),
    }
    rows: list[Row] = []
    for name, (function, a, error) in works.items():
        (site,) = jq.contractions(function, "ozaki", a)
        theirs, native = _once(jax.jit(function), a)
        ours, emulated = _once(jq.with_precision("ozaki")(function), a)
        rows.append(
            {
                "work": f"{name}, n = {n}",
                "FLOPs emulated": 0.0 if site.reason else 1 - site.native_flops / site.flops,
                "backward error": error(a, ours),
                "LAPACK's": error(a, theirs),
                "s": emulated,
                "LAPACK's s": native,
            }
        )
    return rows


def refinement(n: int) -> list[Row]:
    """The forward error after ten steps, at a condition number of about 10¹²."""
    rng = np.random.default_rng(0)
    u, v = np.linalg.qr(rng.normal(size=(2, n, n)))[0]
    # Entries are multiples of 3, so `b` is exact for a solution of thirds, which no float holds.
    whole, thirds = np.round(u * np.logspace(0, -12, n) @ v * 2.0**46), rng.integers(1, 3, n)
    a, b = 3 * whole, (whole.astype(np.int64) @ thirds).astype(float)
    solution, factors = thirds / np.longdouble(3), scipy.linalg.lu_factor(a)
    residuals = {"native": lambda x: a @ x - b, "exact_matmul": lambda x: jq.exact_matmul(a, x, -b)}
    rows: list[Row] = []
    for name, residual in residuals.items():
        x = np.zeros(n)
        for _ in range(_STEPS):
            x = x - scipy.linalg.lu_solve(factors, residual(x))
        error = abs(x - solution).max() / solution.max() / np.finfo(float).eps
        facts = {"work": f"n = {n}", "condition number": float(np.linalg.cond(a))}
        rows.append({**facts, "residuals": name, "forward error, eps": float(error)})
    return rows
