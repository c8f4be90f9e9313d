"""`Static`: one site's static scales and smoothing factors, from calibration or a vendor's file.

>>> static = Static(lhs=Grid(scale=1.0))
>>> {name: float(value) for name, value in static.to_dict().items()}
{'lhs.scale': 1.0}
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxquant.formats.grid import Grid

_SIDES = ("lhs", "rhs")
_PLAIN = ("balance", "ceilings")
_PARAMETERS = tuple(field.name for field in dataclasses.fields(Grid))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    """Arrays given ahead of time for one site. What is missing is fitted to the data.

    Attributes:
        lhs: The grid of the lhs, seen as (batch, rows, K) after smoothing and rotation.
        rhs: The same for the rhs.
        balance: Smoothing factors, (K,) or (batch, 1, K): the lhs is divided by them and the
            rhs multiplied by it.
        ceilings: For the lhs and the rhs, a value at which it saturates before it is rounded, or
            infinity. With one, unsigned codes stand for those of a narrower format.
    """

    lhs: Grid | None = None
    rhs: Grid | None = None
    balance: Any = None
    ceilings: Any = None

    def grid(self, side: int) -> Grid | None:
        return (self.lhs, self.rhs)[side]

    def saturated(self, x: jax.Array, side: int) -> jax.Array:
        return x if self.ceilings is None else jnp.minimum(x, self.ceilings[side])

    def to_dict(self) -> dict[str, jax.Array | np.ndarray]:
        """The arrays, under names such as "lhs.scale" and "balance"."""
        arrays = {name: x for name in _PLAIN if (x := getattr(self, name)) is not None}
        for side, grid in zip(_SIDES, (self.lhs, self.rhs), strict=True):
            arrays |= {f"{side}.{name}": x for name, x in (grid or Grid()).arrays().items()}
        return arrays

    @classmethod
    def from_dict(cls, arrays: Mapping[str, ArrayLike]) -> "Static":
        """The inverse of `to_dict`."""
        known = [*_PLAIN, *(f"{side}.{name}" for side in _SIDES for name in _PARAMETERS)]
        if unknown := [key for key in arrays if key not in known]:
            raise ValueError(f"Static parameters are named {known}, not {unknown}.")
        grids = [Grid(*(arrays.get(f"{side}.{name}") for name in _PARAMETERS)) for side in _SIDES]
        lhs, rhs = (grid if grid.arrays() else None for grid in grids)
        return cls(lhs, rhs, *map(arrays.get, _PLAIN))
