"""Finds the arrays from which the few-row kernel reads a weight, with no copy."""

import dataclasses
from collections.abc import Collection

import jax

from jaxquant.backends.base import Source, Stacked
from jaxquant.backends.common.int8_form import Rounded
from jaxquant.backends.pallas.gemv.config import StoredParameter
from jaxquant.formats import Format, Grid
from jaxquant.formats.format import Block, aligned


def _parameter(grid: Grid, name: str) -> jax.Array:
    x: jax.Array = getattr(grid, name)
    return x.astype("float32") if x.dtype == "float64" else x


@dataclasses.dataclass(frozen=True)
class StoredWeight:
    """A weight's `arrays`: its "codes", each parameter of `sharing`, and a stack's "index"."""

    format: Format
    k: int
    arrays: dict[str, jax.Array]
    sharing: dict[str, Block]

    @classmethod
    def of(cls, w: Rounded, names: Collection[str], lead: tuple[int, ...]) -> "StoredWeight":
        """Takes the codes and the named parameters, per row, with leading axes of shape `lead`."""
        sharing: dict[str, Block] = {name: (1, w.format.blocks[name][-1]) for name in names}
        arrays = {x: w.per_block(_parameter(w.grid, x), x, sharing[x][-1]) for x in names}
        arrays["codes"] = w.as_bytes()
        arrays = {name: x.reshape(*lead, -1) for name, x in arrays.items()}
        return cls(w.format, w.shape[-1], arrays, sharing)

    def in_place(self, w: Rounded, source: Source | None) -> "StoredWeight":
        """The same weight, with shared parameters not repeated, and any stack read by its index."""
        arrays, grid = dict(self.arrays), w.grid
        if isinstance(source, Stacked):
            arrays |= {"codes": source.whole.codes, "index": source.index}
            grid = source.whole.params
        for name in self.sharing:
            x = _parameter(grid, name)
            arrays[name] = x.reshape(aligned(x.shape, 3))
        sharing = {name: w.format.blocks[name] for name in self.sharing}
        return dataclasses.replace(self, arrays=arrays, sharing=sharing)

    @property
    def lengths(self) -> list[int]:
        """The lengths along K of the parameters' blocks that are shorter than a row."""
        return [size for *_, size in self.sharing.values() if size and size < self.k]

    def parameters(self) -> tuple[StoredParameter, ...]:
        return tuple(
            StoredParameter(name, x.dtype, x.shape, tuple(size or 0 for size in aligned(block, 3)))
            for name, block in self.sharing.items()
            for x in [self.arrays[name]]
        )
