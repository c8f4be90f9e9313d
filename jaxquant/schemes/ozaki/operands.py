"""Operands on their way to int8 planes, whether split now or ahead of time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxquant.contraction import Contraction
from jaxquant.formats.layout import Layout
from jaxquant.formats.ozaki import OzakiOperand
from jaxquant.multiword import Moduli, Scale
from jaxquant.multiword.guard import Bounds, survey
from jaxquant.multiword.limbs import limb_count, to_limbs
from jaxquant.multiword.rows import Recipe, Rows, measure, parts_of, summands


class Split(NamedTuple):
    """An operand's planes, and what is known of its rows. All end with the operand's axes.

    Attributes:
        planes: One stack, or three for a complex operand: real, imaginary and their sum.
        rows: The scaling of each row.
        bounds: The guard's figures for each row, if guarded.
        magnitudes: The guard's lower bounds on the entries, if guarded.
    """

    planes: tuple[jax.Array, ...]
    rows: Rows
    bounds: Bounds | None
    magnitudes: jax.Array | None


class Operand(NamedTuple):
    """One side of a product. If it is split already, its axes are in grouped order."""

    values: jax.Array
    split: Split | None


def split(
    x: jax.Array,
    axes: tuple[int, ...],
    recipe: Recipe,
    write: Callable[[tuple[jax.Array, ...], Scale], jax.Array],
) -> Split:
    """Splits the rows along `axes`, with `write` to turn words into a stack of planes."""
    parts = parts_of(x, recipe.paired)
    rows = measure(parts, axes, recipe)
    scale = rows.inward(recipe, parts[0][0].dtype)
    planes = tuple(write(words, scale) for words in summands(parts))
    if not recipe.precision:
        return Split(planes, rows, None, None)
    return Split(planes, rows, *survey(parts, rows, axes, recipe))


def _signature(recipe: Recipe) -> tuple[bool, int, int, bool]:
    return isinstance(recipe.code, Moduli), recipe.code.count, recipe.precision, recipe.paired


def store(matrix: jax.Array, recipe: Recipe) -> OzakiOperand:
    """Splits an array of shape (..., rows, K) ahead of time."""

    def write(words: tuple[jax.Array, ...], scale: Scale) -> jax.Array:
        return recipe.code.stack(to_limbs(words, scale, limb_count(recipe.code.bits)))

    planes, rows, bounds, magnitudes = split(matrix, (matrix.ndim - 1,), recipe, write)
    return OzakiOperand(
        matrix,
        jnp.moveaxis(jnp.concatenate(planes), 0, -3),
        rows.exponent,
        rows.finite,
        None if bounds is None else jnp.concatenate(bounds, -1),
        magnitudes,
        Layout.identity(matrix.shape),
        *_signature(recipe),
    )


def load(stored: OzakiOperand, c: Contraction, side: int, recipe: Recipe) -> Operand:
    """Gives stored matrices the axes of a side of `c` that is in grouped order."""
    shape, contracted = c.shape(side), c.contracted(side)
    values = stored.values.reshape(shape)
    if (stored.modular, stored.count, stored.precision, stored.paired) != _signature(recipe):
        return Operand(values, None)
    per_row = [1 if a in contracted else size for a, size in enumerate(shape)]
    # XLA would copy the planes even to move them past a batch axis of size 1.
    planes = stored.planes if len(stored.planes) == 1 else jnp.moveaxis(stored.planes, -3, 0)
    planes = planes.reshape(-1, stored.count, *shape)
    rows = Rows(stored.exponent.reshape(per_row), stored.finite.reshape(per_row))
    if stored.bounds is None or stored.magnitudes is None:
        return Operand(values, Split(tuple(planes), rows, None, None))
    bounds = Bounds(*(x.reshape(per_row) for x in jnp.unstack(stored.bounds, axis=-1)))
    return Operand(values, Split(tuple(planes), rows, bounds, stored.magnitudes.reshape(shape)))
