"""Moves the rows of a `QArray` without decoding them.

A *row* is one vector along K, with its scales. Slicing, gathering, repeating or reordering rows
commutes with rounding, so each is done to the codes and the scales alike.

    >>> from jaxquant import quantize
    >>> q = quantize(jnp.array([[1.0, -7.0], [14.0, 4.0]]), "int4")
    >>> Rows.of(q).along(0, lambda x: x[::-1], 2).packed().dequantize().tolist()
    [[14.0, 4.0], [1.0, -7.0]]
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._util.types import Index
from jaxquant.formats import blocks
from jaxquant.formats.elements import Vectors
from jaxquant.formats.format import Block, Format, aligned, reblocked
from jaxquant.formats.layout import Layout, by_stride, precedes
from jaxquant.formats.qarray import QArray, blocks_of


def by_row(format: Format) -> Format:
    """`format` with the same blocks along K, and nothing shared between rows."""
    return reblocked(format, lambda block: (1, block[-1]))


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """The codes and parameters of values (..., K), with the format and transforms of `like`.

    In each of `arrays`, every axis but the last has an entry for each row, or has length 1.
    """

    like: QArray
    shape: tuple[int, ...]
    arrays: Mapping[str, jax.Array]

    @classmethod
    def of(cls, q: QArray) -> "Rows | None":
        """The rows of `q` as it is stored. None for vector formats, whose codebooks span tiles."""
        if isinstance(q.format.element, Vectors):
            return None
        shape, arrays = q.layout.storage_shape, {"codes": jnp.asarray(q.codes)}
        for name, block in blocks_of(q).items():
            arrays[name] = blocks.expand(jnp.asarray(getattr(q, name)), (*block[:-1], 1), shape)
        return cls(q, shape, arrays)

    @property
    def is_plain(self) -> bool:
        """Whether its codes stand for the values themselves, with no transform along K."""
        return not (self.like.rotated or self.like.format.permuted or "balance" in self.arrays)

    def full(self, name: str) -> jax.Array:
        """The array `name`, broadcast to have an entry for each row."""
        x = self.arrays[name]
        return jnp.broadcast_to(x, (*self.shape[:-1], x.shape[-1]))

    def along(self, axis: int, fn: Callable[[jax.Array], jax.Array], size: int) -> "Rows":
        """Applies `fn`, which selects `size` entries of `axis`, to each array that varies there."""
        arrays = {
            name: fn(x) if name == "codes" or x.shape[axis] != 1 else x
            for name, x in self.arrays.items()
        }
        return Rows(self.like, (*self.shape[:axis], size, *self.shape[axis + 1 :]), arrays)

    def take(self, index: Index) -> "Rows":
        """Indexes the first axis, and drops it."""
        arrays = {
            name: jax.lax.dynamic_index_in_dim(x, 0 if x.shape[0] == 1 else index, keepdims=False)
            for name, x in self.arrays.items()
        }
        return Rows(self.like, self.shape[1:], arrays)

    def spoiled(self, bad: jax.Array) -> "Rows | None":
        """Sets the scales of the `bad` rows to NaN. None if no scale has a type that holds NaN."""
        for name in ("scale", "outer"):
            if name in self.arrays and jnp.issubdtype(self.arrays[name].dtype, jnp.floating):
                x = self.arrays[name]
                marked = jnp.where(bad, jnp.full((), jnp.nan, x.dtype), x)
                return dataclasses.replace(self, arrays={**self.arrays, name: marked})
        return None

    def shortened(self, k: int) -> "Rows | None":
        """Splits each row into rows of length `k`, on a new axis, if blocks and bytes allow it."""
        count, rest = divmod(self.shape[-1], k)
        if rest or k * self.like.format.bits % 8 or not self.is_plain:
            return None
        arrays = {}
        for name, x in self.arrays.items():
            block = 1 if name == "codes" else self.like.format.blocks[name][-1]
            if block is None or block >= self.shape[-1]:
                arrays[name] = x[..., None]
            elif k % block == 0:
                arrays[name] = x.reshape(*x.shape[:-1], count, -1)
            elif block % k == 0:
                arrays[name] = jnp.repeat(x, block // k, -1)[..., :count, None]
            else:
                return None
        return Rows(self.like, (*self.shape[:-1], count, k), arrays)

    def rearranged(self, layout: Layout) -> "Rows | None":
        """The rows rearranged by `layout`. None unless its last axis is K or K's minor factor."""
        *lead, k = layout.storage_shape
        if layout == Layout.identity(self.shape):
            return self
        if layout.axes[-1] != Layout.identity([k]).axes[0] or 0 in self.shape:
            return None
        rows = self if k == self.shape[-1] else self.shortened(k)
        if rows is None:
            return None
        old = Layout.identity(rows.shape).axes[:-1]
        # Both arrangements are made of the same factors of the rows' index, known by stride.
        digits = [digit for axis in (*old, *layout.axes[:-1]) for digit in axis]
        ends = sorted({k, *(s * n for size, s in digits for n in (1, size))}, key=by_stride)
        if any(high % low != 0 for low, high in itertools.pairwise(ends)):
            return None
        sizes = {low: high // low for low, high in itertools.pairwise(ends)}

        def factors(axis: Sequence[tuple[int, int]]) -> list[int]:
            pairs = itertools.product(axis, reversed(sizes))
            return [s for (n, low), s in pairs if precedes(s, n * low) and not precedes(s, low)]

        before, after = list(map(factors, old)), list(map(factors, layout.axes[:-1]))
        source, target = (list(itertools.chain(*axes)) for axes in (before, after))

        def moved(x: jax.Array) -> jax.Array:
            own = {s: sizes[s] if x.shape[a] != 1 else 1 for a, f in enumerate(before) for s in f}
            x = x.reshape(*(own[s] for s in source), x.shape[-1])
            x = x.transpose(*map(source.index, target), len(source))
            kept = [[sizes[s] if any(own[t] != 1 for t in f) else 1 for s in f] for f in after]
            x = jnp.broadcast_to(x, (*itertools.chain(*kept), x.shape[-1]))
            return x.reshape(*map(math.prod, kept), x.shape[-1])

        return Rows(self.like, (*lead, k), {name: moved(x) for name, x in rows.arrays.items()})

    def packed(self) -> QArray | None:
        """The rows, of rank 2 or more, as a `QArray` in `like`'s format or its `by_row` form.

        None if rows of one matrix were smoothed or ordered differently.
        """
        like, rank = self.like, len(self.shape)

        def fits(name: str, block: Block) -> bool:
            pairs = zip(aligned(block, rank)[:-1], self.arrays[name].shape, strict=False)
            return len(block) <= rank and all(b == 1 or (b is None and n == 1) for b, n in pairs)

        if not all(fits(*each) for each in like.format.blocks.items()):
            like = dataclasses.replace(like, format=by_row(like.format))
        arrays: dict[str, Any] = {"codes": self.full("codes")}
        for name, block in blocks_of(like).items():
            if not fits(name, block):
                return None
            x, lead = self.arrays[name], blocks.counts(self.shape, block)[:-1]
            arrays[name] = jnp.broadcast_to(x, (*lead, x.shape[-1]))
        return dataclasses.replace(like, layout=Layout.identity(self.shape), **arrays)
