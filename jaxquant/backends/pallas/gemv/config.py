"""The compile-time configuration of the few-row kernel, and how its work is tiled."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from jaxquant.backends.pallas.gemv import decode
from jaxquant.backends.pallas.launch import ceil_div
from jaxquant.formats import Format

LINE = 64  # The bytes of a weight row that four threads load together.
# With more `groups` than this, a tile's accumulators would not stay in registers.
_MOST_GROUPS = 4


class GemvTiles(NamedTuple):
    """A warp takes `height` tiles of 16 weight rows, and `lines` lines of them per iteration.

    The `warps` of a block, 4 or 8, take the same rows, and share K between them.
    """

    height: int
    lines: int
    warps: int


class StoredParameter(NamedTuple):
    """An array of a `Grid`. `block` has the entries, rows and terms that share one value."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    block: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class GemvConfig:
    """`batch` products of `m` bfloat16 rows with `n` rows of `k` codes.

    Attributes:
        dtype: The result's: bfloat16, float32, or int32 for the exact sums of whole numbers.
        rounds_table: Whether a table's levels may be rounded to bfloat16.
        indexed: Whether an array says which entry of the weight each product takes.
        rounds_weights: Whether levels are scaled before the product, and so rounded to bfloat16.
    """

    format: Format
    batch: int
    m: int
    n: int
    k: int
    parameters: tuple[StoredParameter, ...]
    dtype: np.dtype
    rounds_table: bool = False
    indexed: bool = False
    rounds_weights: bool = False
    tiles: GemvTiles = GemvTiles(1, 1, 4)  # noqa: RUF009

    @property
    def span(self) -> int:
        """The number of terms that one thread loads of a line."""
        return LINE * 2 // self.format.bits

    @property
    def piece(self) -> int:
        """The length of the runs of terms, within a line, in which no parameter changes."""
        return math.gcd(4 * self.span, *(x.block[2] for x in self.parameters if x.shape[2] > 1))

    @property
    def share(self) -> int:
        """How many of a line's four threads may add their terms together before scaling."""
        return 4 if self.rounds_weights else max(self.piece // self.span, 1)

    @property
    def groups(self) -> int:
        """The groups of `2·share` activation rows that a tile multiplies, one `mma` for each."""
        return min(ceil_div(self.m, 2 * self.share), _MOST_GROUPS)

    @property
    def grid(self) -> tuple[int, int, int]:
        """The block counts along the batch, the weight's rows and the activations (fastest)."""
        down = ceil_div(self.n, 16 * self.tiles.height)
        return self.batch, down, ceil_div(self.m, 2 * self.share * self.groups)

    @property
    def unit(self) -> float:
        """A power of two that levels are multiplied by, so that unscaled sums cannot overflow."""
        integer, (low, high) = self.format.integer, self.format.element.range
        reach = 2.0 ** (integer.bits - integer.point) if integer else max(-low, high)
        bare = self.rounds_weights or self.dtype == np.int32
        bits = 0 if bare else math.ceil(math.log2(max(reach, 1) * self.piece))
        # `decode.integers` needs an even exponent.
        return 2.0 ** -(bits + (bits + (integer.point if integer else 0)) % 2)

    @property
    def tables(self) -> np.ndarray:
        """The array "table", for a format whose levels are looked up."""
        return decode.tables(self.format.element, self.unit, self.rounds_table)

    def tiled(self, cores: int, tiles: GemvTiles | None) -> "GemvConfig":
        """A copy with these tiles or the defaults, shrunk until every multiprocessor has work."""
        # Taller tiles share each load of activations, which matters when they are many. They
        # would spill with more than one value for each line of a row, or an address for each row.
        values = sum(ceil_div(self.span, x.block[2]) for x in self.parameters if x.shape[2] > 1)
        light = values <= 1 and self.groups <= 2 and self.n % 64 == 0
        height, lines, warps = tiles or (4 if self.groups == 2 else 2, 1, 4)
        height, rows = min(height, 4 if light else 2), self.batch * self.n
        while height > 1 and rows < 16 * height * cores:
            height //= 2
        if not tiles:  # With few blocks, each must keep more loads in flight.
            warps = 8 if rows < 64 * height * cores and self.k >= 64 * self.span else 4
            lines = 2 if height == 1 and self.k % (8 * self.span * warps) == 0 else 1
        return dataclasses.replace(self, tiles=GemvTiles(height, lines, warps))
