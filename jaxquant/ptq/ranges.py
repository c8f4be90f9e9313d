"""Calibration observers: the range of a stream of activations, in constant memory.

A histogram's bins are the upper 16 bits of a float32. They need no range in advance, so the order
of the batches does not matter, and each is at most 2**-7 of its values wide.

    >>> seen = Summary()
    >>> for x in (jnp.arange(1000.0), jnp.array([0.0, 1e6])):
    ...     seen.add(*map(np.asarray, summarize(x[None], None, True)))
    >>> seen.extremes, seen.percentile(99.9)
    ((0.0, 1000000.0), (0.0, 1000.0))
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats import Format, Offset, Scale, Vectors, blocks, codec
from jaxquant.formats.format import DATA_RULES

Range = tuple[float, float]

_HALF = 2**15  # Bins for each sign.
_FINITE = 0x7F7F  # Bins whose upper edge is.
# Least squares looks at this many bins below the peak: 24 binades, all that float32 resolves.
_WINDOW = 24 * 128
_SHRINKS = np.exp2(-np.arange(256) / 24).astype(np.float32)


def has_static_scale(format: Format | None) -> bool:
    """MX formats are defined by their dynamic scales, and a codebook is fitted with its scale."""
    if format is None or format.scale is None or isinstance(format.element, Vectors):
        return False
    if format.scale.rule in DATA_RULES and not format.outer:  # No range gives such a scale.
        return False
    return format.scale.dtype != "e8m0" or format.scale.block[-1] is None


def summarize(
    x: jax.Array, block: int | None, histogram: bool, keep: Any = True
) -> tuple[jax.Array, ...]:
    """The least and greatest value in each block of the last axis, and perhaps the histogram.

    Entries that are not to `keep` must be zeros.
    """
    x = x.astype(jnp.float32).reshape(-1, x.shape[-1])
    keep = keep if keep is True else keep.reshape(x.shape)
    low, high = (
        blocks.reduce(f, f(jnp.where(keep, x, end), 0)[None], (1, block))[0]
        for f, end in ((jnp.min, jnp.inf), (jnp.max, -jnp.inf))
    )
    if not histogram:
        return low, high
    bins = (lax.bitcast_convert_type(x, jnp.uint32) >> 16).astype(jnp.int32).ravel()
    return low, high, jnp.zeros(2 * _HALF, jnp.uint32).at[bins].add(np.uint32(1))


def _edges(bins: np.ndarray) -> np.ndarray:
    """The least magnitude in each bin."""
    return (np.maximum(bins, 0).astype(np.uint32) << 16).view(np.float32).astype(np.float64)


def _middles(bins: np.ndarray) -> np.ndarray:
    """The middle of each bin, and then of each with the negative sign."""
    middles = (_edges(bins) + _edges(bins + 1)) / 2
    return np.concatenate([middles, -middles])


class Summary:
    """The running range and histogram of one operand, from `summarize`'s results.

    `low` and `high` are by block, or of all together if the number of blocks varies. `counts` is by
    sign and bin. It leaves out zeros: every range holds them, and padding would shrink it.
    """

    def __init__(self) -> None:
        self.low, self.high = np.zeros(0, np.float32), np.zeros(0, np.float32)
        self.counts = np.zeros((2, 1), np.int64)

    def add(self, low: np.ndarray, high: np.ndarray, counts: np.ndarray | None = None) -> None:
        if (low > high).all():  # Nothing was kept.
            return
        if not self.low.size:
            self.low, self.high = low, high
        if self.low.shape != low.shape:
            self.low, low = self.low.min(keepdims=True), low.min()
            self.high, high = self.high.max(keepdims=True), high.max()
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        if counts is not None:
            self.counts = self.counts + counts.reshape(2, -1)
            self.counts[:, 0] = 0

    @property
    def extremes(self) -> Range:
        return float(self.low.min()), float(self.high.max())

    @property
    def absmax(self) -> float:
        return max(map(abs, self.extremes)) if self.low.size else 0.0

    def percentile(self, percent: float) -> Range:
        """The range that holds `percent` of the values that are not zero, by magnitude."""
        below = np.cumsum(self.counts.sum(0))
        last = np.searchsorted(below, below[-1] * (percent / 100) * (1 - 1e-12))
        bound, (low, high) = float(_edges(np.array([last + 1]))[0]), self.extremes
        return max(low, -bound), min(high, bound)

    def underflow(self, format: Format, ranges: np.ndarray) -> float:
        """The share of the values that are not zero which all `ranges`, by block, round to zero."""
        # The histogram is of all blocks together, so only the finest grid says anything sure.
        low, high = ranges[:, np.argmin(np.maximum(-self.low, self.high)), None]
        values = np.append(_middles(np.arange(_FINITE)), 0)
        (rounded,) = np.asarray(_rounded(format, values, low, high))
        lost = self.counts[:, :_FINITE].ravel()[rounded[:-1] == rounded[-1]]
        return float(lost.sum() / max(self.counts.sum(), 1))

    def least_squares(self, format: Format) -> Range:
        """The range with the least squared error, of rounding and clipping together."""
        (low, high), peak = self.extremes, self.absmax
        bins = (int(np.float32(peak).view(np.uint32)) >> 16) - np.arange(_WINDOW)
        values = np.clip(_middles(bins), low, high) / peak
        weights = (self.counts[:, np.maximum(bins, 0)] / max(int(self.counts.sum()), 1)).ravel()

        def best(lows: np.ndarray, highs: np.ndarray) -> Range:
            lows, highs = np.broadcast_arrays(lows, highs)
            choice = np.argmin(_squared_errors(format, weights, values, lows / peak, highs / peak))
            return float(lows[choice]), float(highs[choice])

        bounds = peak * _SHRINKS.astype(np.float64)
        start, end = best(np.clip(-bounds, low, high), np.clip(bounds, low, high))
        if format.offset:  # Its two ends are free of each other.
            start, end = best(np.array(start), start + (high - start) * _SHRINKS)
            start, end = best(end - (end - low) * _SHRINKS, np.array(end))
        return start, end


@functools.partial(jax.jit, static_argnums=0)
def _rounded(format: Format, values: jax.Array, lows: jax.Array, highs: jax.Array) -> jax.Array:
    """One row for each range: the values, on a grid of the format's elements for that range."""
    plain = Format(format.element, Scale(), format.offset and Offset(format.offset.dtype))
    grid = codec.grid_for_range(plain, lows[:, None], highs[:, None])
    x = jnp.broadcast_to(values.astype(jnp.float32), (len(lows), len(values)))
    return codec.decode(codec.encode(x, plain, grid), plain, grid)


@functools.partial(jax.jit, static_argnums=0)
def _squared_errors(format: Format, weights: jax.Array, values: jax.Array, *ends: Any) -> jax.Array:
    rounded = _rounded(format, values, *ends).astype(values.dtype)
    return (jnp.square(rounded - values[None]) * weights[None]).sum(1)
