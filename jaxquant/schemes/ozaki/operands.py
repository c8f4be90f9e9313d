"""Stores and loads the int8 planes of a weight that is split for Ozaki ahead of time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxquant.backends import Target
from jaxquant.backends.common.ozaki import Passes, Split
from jaxquant.contraction import Contraction
from jaxquant.formats.layout import Layout
from jaxquant.formats.ozaki import OzakiOperand
from jaxquant.multiword import Moduli, OzakiConfig
from jaxquant.multiword.guard import Bounds
from jaxquant.multiword.rows import RowScaling


class SplitOperand(NamedTuple):
    """One side of a product. If it is split already, its axes are in grouped order."""

    values: jax.Array
    split: Split | None = None


def _signature(config: OzakiConfig) -> tuple[bool, int, int, bool]:
    return isinstance(config.code, Moduli), config.code.count, config.precision, config.paired


def store(matrix: jax.Array, config: OzakiConfig, platform: str) -> OzakiOperand:
    """Splits an array of shape (..., rows, K) ahead of time. It may be sharded."""
    last = (matrix.ndim - 1,)
    c = Contraction(matrix.shape, matrix.shape, ((last, last), ((), ())), matrix.dtype)
    passes = Passes(c, config, Target(platform, partitioned=True))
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
    """Gives stored matrices the axes of a side of `c` that is in grouped order."""
    values = stored.values.reshape(c.shape(side))
    if (stored.modular, stored.count, stored.precision, stored.paired) != _signature(config):
        return SplitOperand(values)
    # XLA would copy the planes even to move them past a batch axis of size 1.
    planes = stored.planes if len(stored.planes) == 1 else jnp.moveaxis(stored.planes, -3, 0)
    stacks = tuple(planes.reshape(-1, stored.count, *values.shape))
    bounds = None if stored.bounds is None else Bounds(*jnp.unstack(stored.bounds, axis=-1))
    split = Split(stacks, RowScaling(stored.exponent, stored.finite), bounds, stored.magnitudes)
    return SplitOperand(values, reshaped(split, c, side))


def reshaped(split: Split, c: Contraction, side: int) -> Split:
    """`split`, in the axes of a side of `c` that has the same entries in the same order."""
    shape = c.shape(side)
    per_row = [1 if a in c.contracted(side) else size for a, size in enumerate(shape)]
    rows, bounds = jax.tree.map(lambda x: x.reshape(per_row), (split.rows, split.bounds))
    return Split(
        tuple(stack.reshape(len(stack), *shape) for stack in split.planes),
        rows,
        bounds,
        None if split.magnitudes is None else split.magnitudes.reshape(shape),
    )
