"""One emulated product: split, multiply and join. A weight may be split ahead of time."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.backends import Target
from jaxquant.backends.common.ozaki import Passes, Split
from jaxquant.backends.common.products import Products
from jaxquant.backends.common.tiles import zeros_like_all
from jaxquant.contraction import Contraction
from jaxquant.formats.layout import Layout
from jaxquant.formats.ozaki import OzakiOperand
from jaxquant.multiword import Moduli, OzakiConfig, guard
from jaxquant.multiword.rows import RowScaling

# With 512 or more rows on each side, `_hopeless` samples 64 of each, as 4 × 4 tiles.
_LARGE, _SAMPLED, _PARTS = 512, 64, 4


class SplitOperand(NamedTuple):
    """An operand, and its int8 planes if prepared. Its axes then go batch, free, contracted."""

    values: jax.Array
    split: Split | None = None


def _signature(config: OzakiConfig) -> tuple[bool, int, int, bool]:
    return isinstance(config.code, Moduli), config.code.count, config.precision, config.paired


def store(matrix: jax.Array, config: OzakiConfig, platform: str) -> OzakiOperand:
    """Splits an array of shape (..., rows, K) ahead of time. It may be sharded."""
    last = (matrix.ndim - 1,)
    c = Contraction(matrix.shape, matrix.shape, ((last, last), ((), ())), matrix.dtype)
    passes = Passes(c, config, Products(Target(platform, partitioned=True)))
    planes, rows, bounds, magnitudes = passes.split(matrix, 0)
    return OzakiOperand(
        matrix,
        jnp.moveaxis(jnp.concatenate(planes), 0, -3),
        rows.exponent,
        rows.finite,
        None if bounds is None else jnp.concatenate(bounds, -1),
        magnitudes,
        Layout.identity(matrix.shape),
        *_signature(config),
    )


def load(stored: OzakiOperand, c: Contraction, side: int, config: OzakiConfig) -> SplitOperand:
    """Reshapes a prepared operand for `c`. Its planes are dropped if `config` needs others."""
    values = stored.values.reshape(c.shape(side))
    if (stored.modular, stored.count, stored.precision, stored.paired) != _signature(config):
        return SplitOperand(values)
    # XLA would copy the planes even to move them past a batch axis of size 1.
    planes = stored.planes if len(stored.planes) == 1 else jnp.moveaxis(stored.planes, -3, 0)
    stacks = tuple(planes.reshape(-1, stored.count, *values.shape))
    bounds = None if stored.bounds is None else guard.Bounds(*jnp.unstack(stored.bounds, axis=-1))
    split = Split(stacks, RowScaling(stored.exponent, stored.finite), bounds, stored.magnitudes)
    return SplitOperand(values, _reshaped(split, c, side))


def _reshaped(split: Split, c: Contraction, side: int) -> Split:
    """Reshapes `split` to the shape of one side of `c`, which has its entries in the same order."""
    shape = c.shape(side)
    per_row = [1 if a in c.contracted(side) else size for a, size in enumerate(shape)]
    rows, bounds = jax.tree.map(lambda x: x.reshape(per_row), (split.rows, split.bounds))
    return Split(
        tuple(stack.reshape(len(stack), *shape) for stack in split.planes),
        rows,
        bounds,
        None if split.magnitudes is None else split.magnitudes.reshape(shape),
    )


def digits_of(
    passes: Passes, lhs: Sequence[jax.Array], rhs: Sequence[jax.Array]
) -> list[jax.Array]:
    """Multiplies the two sides' planes, giving the digits of the real and any imaginary part."""
    if len(lhs) != len(rhs) or len(lhs) == 1:
        return [passes.multiply(a, b) for a in lhs[:2] for b in rhs[:2]]
    # Karatsuba's three products cancel in integers, so they cost no accuracy.
    real, imaginary, mixed = (
        passes.multiply(a, b).astype(jnp.int32) for a, b in zip(lhs, rhs, strict=True)
    )
    return [passes.config.code.normalize(x) for x in (real - imaginary, mixed - real - imaginary)]


def _hopeless(lhs: Split, rhs: Split, config: OzakiConfig) -> jax.Array:
    """Whether a sample predicts that most tiles of the result will fail the guard."""

    def sampled(x: jax.Array) -> jax.Array:
        step = x.shape[1] // _SAMPLED
        return lax.slice_in_dim(x, 0, step * _SAMPLED, step, axis=1).astype(jnp.float32)

    (left, a), (right, b) = jax.tree.map(sampled, [(x.bounds, x.magnitudes) for x in (lhs, rhs)])
    right = jax.tree.map(jnp.matrix_transpose, right)
    zero, error, allowed = guard.account(left, right, a @ b.mT, config)
    accepted = (zero | (error <= allowed)).reshape(-1, *(_PARTS, _SAMPLED // _PARTS) * 2)
    return accepted.all((2, 4)).mean(dtype=jnp.float32) < 0.5


def emulate(passes: Passes, *operands: SplitOperand) -> jax.Array:
    """The emulated product, with NaN where a row is not finite or the guard refuses.

    If a sample predicts that most tiles of a large first attempt would fail, it just returns NaN.
    """
    lhs, rhs = (
        passes.split(x.values, side) if x.split is None else _reshaped(x.split, passes.inner, side)
        for side, x in enumerate(operands)
    )

    def product() -> jax.Array:
        return passes.join(digits_of(passes, lhs.planes, rhs.planes), lhs, rhs)

    def refused() -> jax.Array:
        return zeros_like_all([x.values for x in operands], c.dtype, c.out_shape) + np.nan

    c, config = passes.c, passes.config
    first = config.precision and not config.sharp and not passes.products.target.partitioned
    if not (first and c.is_concrete and min(*passes.inner.out_shape[1:], 2 * c.k) >= _LARGE):
        return product()
    return lax.cond(_hopeless(lhs, rhs, config), refused, product)
