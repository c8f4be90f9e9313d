"""An operand described where it lies in memory, so that a kernel need not copy it into a matrix.

An index is written in *digits*: (size, stride) pairs, most significant first. That describes any
transposition, and the overlapping windows of a convolution too.

    >>> import jax.numpy as jnp
    >>> c = Contraction((5, 3), (3, 2), (((1,), (0,)), ((), ())), jnp.dtype("float32"))
    >>> rhs = Strided.of(c, jnp.ones((3, 2)), 1)
    >>> rhs.rows, rhs.terms
    (((2, 1),), ((3, 2),))
"""

import dataclasses
import math
from collections.abc import Sequence

import jax

from jaxquant.contraction import Contraction
from jaxquant.formats.layout import Digits, merged

_STATIC = {"static": True}


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Strided:
    """`array` seen as (batch, rows, K). Strides count its entries."""

    array: jax.Array
    batch: Digits = dataclasses.field(metadata=_STATIC)
    rows: Digits = dataclasses.field(metadata=_STATIC)
    terms: Digits = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, c: Contraction, x: jax.Array, side: int) -> "Strided":
        """One side of `c`, in its own axes."""
        strides = strides_of(x.shape)
        return cls(x, *(merged((x.shape[a], strides[a]) for a in axes) for axes in c.groups(side)))
