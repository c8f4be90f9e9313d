"""An operand of Ozaki products, split ahead of time into *planes*: int8 slices or residues."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.layout import Layout
from jaxquant.formats.prepared import Prepared

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class OzakiOperand(Prepared):
    """The int8 planes of an array stored as (..., rows, K), with the array itself.

    The array is kept because the accuracy guard may fall back to it, and because a product that
    needs other planes (another count, result type or target) splits it again.

    Attributes:
        values: The array, (..., rows, K).
        planes: int8 of shape (..., count, rows, K), with three times as many if it is complex.
        exponent: Each row's int32 exponent, (..., rows, 1).
        finite: Whether each row is finite, (..., rows, 1).
        bounds: The guard's five float32 figures for each row, (..., rows, 5), if guarded.
        magnitudes: The guard's lower bounds on the entries, (..., rows, K), if guarded.
        layout: How the array it stands for was rearranged.
        modular: Whether the planes are residues, or else slices.
        count: The number of moduli or slices.
        precision: The bits that the guard defends, or 0 with a fixed count.
        paired: Whether float64 was read as a pair of float32.
    """

    values: jax.Array
    planes: jax.Array
    exponent: jax.Array
    finite: jax.Array
    bounds: jax.Array | None
    magnitudes: jax.Array | None
    layout: Layout = dataclasses.field(metadata=_STATIC)
    modular: bool = dataclasses.field(metadata=_STATIC)
    count: int = dataclasses.field(metadata=_STATIC)
    precision: int = dataclasses.field(metadata=_STATIC)
    paired: bool = dataclasses.field(metadata=_STATIC)

    def __post_init__(self) -> None:
        layout = self.layout.following(getattr(self.values, "shape", None))
        object.__setattr__(self, "layout", layout)

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.values.dtype

    def dequantize(self) -> jax.Array:
        return self.layout.restore(self.values)

    def regroup(self, stored: tuple[int, ...]) -> Self:
        rows, layout = self.values.ndim - 1, Layout.identity(stored)
        if stored[-2] == self.values.shape[-2]:
            # Reshapes are free, whereas XLA copies the planes for any transposition.
            new = jax.tree.map(lambda x: x.reshape(*stored[:-2], *x.shape[rows - 1 :]), self)
            return dataclasses.replace(new, layout=layout)
        stacked = dataclasses.replace(self, planes=jnp.moveaxis(self.planes, -3, -2))
        new = jax.tree.map(lambda x: x.reshape(*stored[:-1], *x.shape[rows:]), stacked)
        return dataclasses.replace(new, planes=jnp.moveaxis(new.planes, -2, -3), layout=layout)

    def take(self, index: int | jax.Array) -> Self:
        taken = jax.tree.map(lambda x: jnp.asarray(x)[index], self)
        return dataclasses.replace(taken, layout=Layout.identity(taken.values.shape))

    def __repr__(self) -> str:
        planes = f"{self.count} {'moduli' if self.modular else 'slices'}"
        dtype = getattr(self.values, "dtype", "?")
        return f"OzakiOperand({dtype}{list(self.shape)}, {planes})"
