"""Which of JAX's primitives have a blocked algorithm, and that algorithm for a batch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jaxquant._util.types import Shaped
from jaxquant.contraction import Contraction
from jaxquant.linalg import algorithms
from jaxquant.linalg.blocks import Blocks, Dot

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


def _order(name: str, operands: Sequence[Shaped]) -> int:
    """How many columns are eliminated."""
    given_reflectors = name in ("householder_product", "ormqr")
    return operands[1].shape[-1] if given_reflectors else min(operands[0].shape[-2:])


def block_size(name: str, operands: Sequence[Shaped]) -> int:
    """The panels' width. Sixteen or more of them leave over 90% of the work to the updates."""
    return min(max(_order(name, operands) // 256 * 16, _NARROWEST), _WIDEST)


def update_of(name: str, operands: Sequence[Shaped], params: Mapping[str, Any]) -> Contraction:
    """The product that updates one tile."""
    size, (m, n) = block_size(name, operands), operands[0].shape[-2:]
    if name in ("triangular_solve", "ormqr"):
        n = operands[-1].shape[-1 if params.get("left_side", params.get("left")) else -2]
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
    dot: Dot,
    native: Callable[..., list[jax.Array]],
) -> list[jax.Array]:
    """The primitive's results, with `dot` for the updates.

    A matrix that is singular, indefinite or not finite gets the results of `native(*operands)`.
    That is only run if there is one.
    """
    batch = operands[0].shape[:-2]
    run = functools.partial(ALGORITHMS[name], Blocks(block_size(name, operands), dot), **params)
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
