"""How long the first call of a solver with many small products takes, beside native.

Each sample is a fresh process, so that no cache of JAX's, XLA's or ours helps.
"""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import expm
from jax.scipy.sparse.linalg import gmres

import jaxquant as jq
from benchmarks.timing import Row, Timing


def arnoldi(a: jax.Array, b: jax.Array) -> jax.Array:
    """Seven steps, unrolled. The basis grows, so most of the 21 products have their own shape."""
    basis = b[None] / jnp.linalg.norm(b)
    for _ in range(7):
        w = a @ basis[-1]
        w -= (basis @ w) @ basis
        basis = jnp.vstack([basis, w / jnp.linalg.norm(w)])
    return basis


def runge_kutta(a: jax.Array, b: jax.Array) -> jax.Array:
    """Five steps of y' = tanh(A y), unrolled: 20 products of one shape."""
    for _ in range(5):
        slopes = [jnp.tanh(a @ b)]
        for share in 0.5, 0.5, 1:
            slopes.append(jnp.tanh(a @ (b + 0.1 * share * slopes[-1])))
        b += 0.1 / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
    return b


_SOLVERS: dict[str, Any] = {
    "Arnoldi": arnoldi,
    "Runge–Kutta": runge_kutta,
    "gmres": lambda a, b: gmres(a, b)[0],
    "expm": lambda a, b: expm(a) @ b,
}


def first_call(solver: str, spec: str) -> float:
    """In seconds, in this process."""
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_enable_x64", True)
    jax.jit(jnp.negative)(1.0)  # XLA starts once for any program.
    rng = np.random.default_rng(0)
    a, b = np.eye(48) + rng.normal(size=(48, 48)) / 20, rng.normal(size=48)
    decorator: Any = jax.jit if spec == "native" else jq.with_precision(spec)
    start = time.perf_counter()
    decorator(_SOLVERS[solver])(a, b).block_until_ready()
    return time.perf_counter() - start


def measure(rounds: int) -> list[Row]:
    def sample(solver: str, spec: str) -> float:
        command = [sys.executable, "-m", __name__, solver, spec]
        return float(subprocess.check_output(command, cwd=Path(__file__).parents[1]))

    rows: list[Row] = []
    for solver in _SOLVERS:
        turns = [(sample(solver, "native"), sample(solver, "ozaki")) for _ in range(rounds)]
        native, ours = map(Timing, zip(*turns, strict=True))
        times = {"native s": native.median, "ozaki s": ours.median}
        rows.append({"work": solver, **times, "times native": native.speedup_over(ours)})
    return rows


if __name__ == "__main__":
    print(first_call(*sys.argv[1:]))
