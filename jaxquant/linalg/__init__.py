"""JAX's factorizations and triangular solves, as blocked algorithms made of matrix products.

Operations are counted to leading order, and without padding. As for a product, a complex
multiplication and addition count as two. Figures for eigenvalues and singular values are customary
estimates, since those algorithms iterate.

    >>> a = [jax.ShapeDtypeStruct((4096, 4096), "float64")]
    >>> round(blocked_flops("cholesky", a, {}, size=256) / flops_of("cholesky", a, {}), 3)
    0.908
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jaxquant._util.types import Shaped
from jaxquant.contraction import Contraction
from jaxquant.linalg import algorithms

ALGORITHMS: dict[str, Callable[..., list[jax.Array]]] = {
    "cholesky": algorithms.cholesky,
    "lu": algorithms.lu,
    "triangular_solve": algorithms.triangular_solve,
    "geqrf": algorithms.geqrf,
    "householder_product": algorithms.householder_product,
    "ormqr": algorithms.ormqr,
    "qr": algorithms.qr,
}
# With fewer than four of the narrowest panels, a third of the work or more is in the panels.
_NARROWEST, _SMALLEST, _WIDEST = 32, 128, 1024
# Operation counts in units of n³, with eigenvectors or Schur vectors and without.
_CUBIC = {"eig": (25.0, 10.0), "schur": (25.0, 10.0), "eigh": (9.0, 4 / 3)}
_CUBIC |= {"hessenberg": (10 / 3, 10 / 3), "tridiagonal": (4 / 3, 4 / 3)}
_ELIMINATIONS = {"cholesky": 1, "lu": 2, "geqrf": 4, "geqp3": 4, "qr": 4}


def _sweeps(
    name: str, operands: Sequence[Shaped], params: Mapping[str, Any]
) -> list[tuple[int, int, int, int, bool]]:
    """Each elimination pass as (operations per entry, rows, columns, steps, columns shrink)."""
    m, n = operands[0].shape[-2:]
    if name == "triangular_solve":
        return [(2, m, operands[1].shape[-1 if params["left_side"] else -2], m, False)]
    if name == "ormqr":
        columns = operands[2].shape[-1 if params["left"] else -2]
        return [(4, m, columns, operands[1].shape[-1], False)]
    if name == "householder_product":
        return [(4, m, n, operands[1].shape[-1], True)]
    sweeps = [(_ELIMINATIONS[name], m, n, min(m, n), True)]
    if name == "qr":
        sweeps.append((4, m, m if params["full_matrices"] else min(m, n), min(m, n), True))
    return sweeps


def flops_of(name: str, operands: Sequence[Shaped], params: Mapping[str, Any]) -> int:
    """The operations of a primitive on operands of these types; 0 if they are not known."""
    swept = name in ALGORITHMS or name in _ELIMINATIONS
    if not (swept or name in (*_CUBIC, "svd")):
        return 0
    if not all(isinstance(n, int) for x in operands for n in x.shape):
        return 0
    short, long = sorted(operands[0].shape[-2:])
    if swept:
        each = sum(
            cost * (m * n * k - (m * shrinks + n) * k**2 / 2 + shrinks * k**3 / 3)
            for cost, m, n, k, shrinks in _sweeps(name, operands, params)
        )
    elif name == "svd":
        each = short**2 * (6 * long + 20 * short if params["compute_uv"] else 4 * long - short)
    else:
        vectors = [value for key, value in params.items() if key.startswith("compute_")]
        each = _CUBIC[name][bool(vectors) and not any(vectors)] * long**3
    return round(each) * math.prod(operands[0].shape[:-2])


def blocked_flops(
    name: str, operands: Sequence[Shaped], params: Mapping[str, Any], size: int
) -> int:
    """How many of a primitive's operations are in matrix products, with panels `size` wide."""
    each = 0
    for cost, m, n, k, shrinks in _sweeps(name, operands, params):
        for start in range(0, k, size):
            end = min(start + size, k)
            # Reflectors also reach the rows of their own panel, through a triangle.
            rows = m - end + (end - start) // 2 * (cost == 4)
            each += cost * (end - start) * rows * (n - end * shrinks)
    return each * math.prod(operands[0].shape[:-2])


def _order(name: str, operands: Sequence[Shaped]) -> int:
    """The number of columns that a primitive eliminates, or of reflectors that it applies."""
    given_reflectors = name in ("householder_product", "ormqr")
    return operands[1].shape[-1] if given_reflectors else min(operands[0].shape[-2:])


def block_size(name: str, operands: Sequence[Shaped]) -> int:
    """The panels' width. Sixteen or more of them leave over 90% of the work to the updates."""
    return min(max(_order(name, operands) // 256 * 16, _NARROWEST), _WIDEST)


def update_of(name: str, operands: Sequence[Shaped], params: Mapping[str, Any]) -> Contraction:
    """The product that updates one tile."""
    size, (_, m, n, *_) = block_size(name, operands), _sweeps(name, operands, params)[0]
    lhs, rhs = (min(m, 2 * size), size), (size, min(n, 2 * size))
    return Contraction(lhs, rhs, (((1,), (0,)), ((), ())), operands[0].dtype)


def obstacle(name: str, operands: Sequence[ShapedArray], params: Mapping[str, Any]) -> str | None:
    """Why a primitive in `ALGORITHMS` is not blocked for operands of these types, if so."""
    if not all(isinstance(n, int) for x in operands for n in x.shape):
        return "its shapes are symbolic, so it cannot be cut into blocks"
    if params.get("pivoting"):
        return "QR with column pivoting has no blocked form here"
    if any(x.size == 0 for x in operands):
        return "it is empty"
    if (order := _order(name, operands)) < _SMALLEST:
        return f"too small to cut into blocks: its order is {order} < {_SMALLEST}"
    if any(any(x.sharding.spec) for x in operands):
        return "it is sharded over explicit axes: put it inside a shard_map"
    return None


def blocked(
    name: str,
    operands: Sequence[jax.Array],
    params: Mapping[str, Any],
    dot: algorithms.Dot,
    native: Callable[..., list[jax.Array]],
) -> list[jax.Array]:
    """The primitive's results, with `dot` for the updates.

    A matrix that is singular, indefinite or not finite gets the results of `native(*operands)`.
    `native` runs only if the batch has such a matrix.
    """
    batch, blocks = operands[0].shape[:-2], algorithms.Blocks(block_size(name, operands), dot)
    run = functools.partial(ALGORITHMS[name], blocks, **params)
    for _ in batch:
        run = jax.vmap(run)  # type: ignore[assignment]
    results = run(*operands)
    each = (jnp.isfinite(x).reshape(*batch, -1).all(-1) for x in results)
    sound = functools.reduce(jnp.logical_and, each)

    def redone() -> list[jax.Array]:
        return [
            jnp.where(sound.reshape(batch + (1,) * (ours.ndim - len(batch))), ours, theirs)
            for ours, theirs in zip(results, native(*operands), strict=True)
        ]

    return lax.cond(sound.all(), lambda: results, redone)
