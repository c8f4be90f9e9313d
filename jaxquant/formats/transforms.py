"""Changes of basis along K that leave a product as it is but make its operands easier to round.

Smoothing divides each column of the lhs by a factor (`balance`), and multiplies the rhs by it.
Rotation multiplies both by one orthogonal matrix, which spreads outliers over their neighbours.
Smoothing comes first.

    >>> x = jnp.array([[8.0, 0.0, 0.0, 0.0]])
    >>> rotate(x).tolist(), rotate(rotate(x), inverse=True).tolist()
    ([[4.0, 4.0, 4.0, 4.0]], [[8.0, 0.0, 0.0, 0.0]])
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxquant.formats.rounding import divide, widen

# Stored weights depend on this size and on `_hadamard`'s signs: neither may change.
ROTATION_BLOCK = 64


def _hadamard(size: int) -> np.ndarray:
    """Sylvester's orthogonal matrix, with the signs of its rows flipped by a bent function.

    Without the signs, a row's mean would pile up in one entry. With them it spreads evenly.
    """
    index, half = np.arange(size), (size.bit_length() - 1) // 2
    parity = np.bitwise_count(index[:, None] & index)
    parity += np.bitwise_count(index & (index >> half) & ((1 << half) - 1))[:, None]
    return np.where(parity % 2, -1.0, 1.0) / np.sqrt(size)


def block_size(rotated: int) -> int:
    """The size of a rotation's blocks: `ROTATION_BLOCK` if `rotated` is True, else `rotated`."""
    return ROTATION_BLOCK if rotated is True else rotated


def rotate(x: jax.Array, block: int = True, inverse: bool = False) -> jax.Array:
    """Hadamard-rotates the last axis in blocks, and any remainder in smaller powers of two."""
    *lead, k = x.shape
    pieces, start, size = [], 0, block_size(block)
    while size and start < k:
        if count := (k - start) // size:
            matrix = jnp.asarray(_hadamard(size).T if inverse else _hadamard(size), x.dtype)
            piece = x[..., start : start + count * size].reshape(*lead, count, size)
            piece = jnp.matmul(piece, matrix, precision=lax.Precision.HIGHEST)
            pieces.append(piece.reshape(*lead, count * size))
            start += count * size
        size //= 2
    return jnp.concatenate(pieces, -1) if pieces else x


def suffixes(smooth: bool, rotated: int) -> str:
    """The transforms as a spec spells them."""
    rotation = "+rotate" + f"({rotated})" * (rotated is not True)
    return "+smooth" * smooth + rotation * bool(rotated)


def column_peaks(x: jax.Array, axes: int | tuple[int, ...] = -2) -> jax.Array:
    """The largest finite magnitude of each column. The row `axes` are kept with size 1."""
    size = jnp.abs(widen(x))
    return jnp.where(size < jnp.inf, size, 0).max(axes, keepdims=True, initial=0)


def balance_for(lhs_peaks: ArrayLike, rhs_peaks: ArrayLike) -> jax.Array:
    """The smoothing factors that give each column the same largest magnitude on both sides.

    If a column is all zeros on one side, the other side's is shrunk to at most the largest peak.
    """
    lhs, rhs = (jnp.sqrt(widen(jnp.asarray(peaks))) for peaks in (lhs_peaks, rhs_peaks))
    lhs, rhs = jnp.broadcast_arrays(lhs, rhs)
    level = (lhs * rhs).max(-1, keepdims=True, initial=0)
    level = jnp.where(level > 0, level, jnp.inf)
    alone = jnp.where(
        lhs > 0, jnp.maximum(lhs * lhs / level, 1), 1 / jnp.maximum(rhs * rhs / level, 1)
    )
    balance = jnp.where((lhs > 0) & (rhs > 0), divide(lhs, jnp.where(rhs > 0, rhs, 1)), alone)
    # The bounds keep the factors and their reciprocals normal.
    return jnp.clip(balance, 2.0**-125, 2.0**125)


def reciprocal(factor: jax.Array) -> jax.Array:
    """`1 / factor`, between barriers that keep XLA from merging it into nearby operations."""
    return lax.optimization_barrier(1 / lax.optimization_barrier(factor))


def factor_of(balance: ArrayLike, side: int) -> jax.Array:
    """The smoothing multiplier of the lhs (0) or rhs (1). Each is the other's `reciprocal`."""
    # Rounding makes 1 / (1 / b) differ from b, but a third reciprocal restores the first.
    factor = reciprocal(widen(jnp.asarray(balance)))
    return reciprocal(factor) if side else factor


def transformed(x: jax.Array, factor: jax.Array | None, rotated: int) -> jax.Array:
    """An operand of shape (..., K) as it is rounded: widened, times its factor, then rotated."""
    x = widen(x)
    x = x if factor is None else x * factor.astype(x.dtype)
    return rotate(x, rotated)
