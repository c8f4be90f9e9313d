"""Ozaki on real work, with nothing added but the decorator.

    python examples/ozaki_solvers.py [MATRIX.mtx ...]

Solves each Matrix Market system with `cg` if it is symmetric and with `gmres` otherwise, then
takes a matrix exponential and contracts a complex tensor network. Errors are measured in NumPy's
long double, which has 64 bits on x86 and at least as many as float64 elsewhere.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.io
from jax.scipy.linalg import expm
from jax.scipy.sparse.linalg import cg, gmres

import jaxquant as jq


class Job(NamedTuple):
    """A function, its arguments, and how far a result is from right."""

    name: str
    function: Callable[..., jax.Array]
    args: tuple[np.ndarray, ...]
    error: Callable[[np.ndarray], Any]


def solve_symmetric(a: jax.Array, b: jax.Array) -> jax.Array:
    return cg(a, b, tol=1e-13, maxiter=5000, M=lambda r: r / jnp.diag(a))[0]


def solve_general(a: jax.Array, b: jax.Array) -> jax.Array:
    return gmres(a, b, tol=1e-13, restart=len(b), maxiter=2, solve_method="incremental")[0]


def ring(*tensors: jax.Array) -> jax.Array:
    """The state of a periodic matrix product of four sites."""
    return jnp.einsum("aib,bjc,ckd,dla->ijkl", *tensors)


def _distance(result: np.ndarray, expected: np.ndarray) -> Any:
    return abs(result - expected).max() / abs(expected).max()


def linear_system(path: Path) -> Job:
    a = scipy.io.mmread(path, spmatrix=False).toarray()
    b = a @ np.random.default_rng(0).normal(size=len(a))
    name, solve = ("cg", solve_symmetric) if np.array_equal(a, a.T) else ("gmres", solve_general)
    wide = a.astype(np.longdouble)
    return Job(f"{name}, {path.stem}", solve, (a, b), lambda x: _distance(wide @ x, b))


def exponential() -> Job:
    a = np.random.default_rng(0).normal(size=(64, 64))
    # Taylor's series at a norm below 1/2, and then eight squarings.
    term = expected = np.eye(64, dtype=np.longdouble)
    for order in range(1, 24):
        term = term @ a / (256 * order)
        expected = expected + term
    return Job("expm", expm, (a,), lambda x: _distance(x, np.linalg.matrix_power(expected, 256)))


def tensor_network() -> Job:
    real, imaginary = np.random.default_rng(0).normal(size=(2, 4, 32, 4, 32))
    tensors = tuple(real + 1j * imaginary)
    a, b, c, d = (tensor.astype(np.clongdouble) for tensor in tensors)
    expected = np.tensordot(np.tensordot(a, b, 1), np.tensordot(c, d, 1), ((0, 3), (3, 0)))
    return Job("complex einsum", ring, tensors, lambda x: _distance(x, expected))


def report(job: Job) -> Iterator[str]:
    yield job.name
    for function in (jax.jit(job.function), jq.with_precision("ozaki")(job.function)):
        yield f"{float(job.error(np.asarray(function(*job.args)))):.1e}"
    sites = jq.fallbacks(job.function, "ozaki", *job.args)
    yield f"{sum(s.fell_back for s in sites)} of {sum(s.products for s in sites)}"
    yield f"{sites.native / sum(s.entries for s in sites):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("matrices", nargs="*", type=Path, help="square Matrix Market files")
    paths = parser.parse_args().matrices
    if missing := [path for path in paths if not path.is_file()]:
        parser.error(f"no such file: {missing[0]}")
    jax.config.update("jax_enable_x64", True)
    print("| work | native | ozaki | products that fell back | native entries |")
    print("|---" * 5 + "|")
    for job in (*map(linear_system, paths), exponential(), tensor_network()):
        print("| " + " | ".join(report(job)) + " |", flush=True)


if __name__ == "__main__":
    main()
