"""Searches for the smoothing factors of one weight that leave the least error in its products.

As in AWQ (Lin et al., 2023), the candidates are powers of the sizes of the columns. Each is tried
with the site's own formats and rotation, on a sample of the activations' rows and of the weight's.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats import Format, Offset, Scale, Vectors, codec, transforms
from jaxquant.formats.format import TENSOR
from jaxquant.ptq.ranges import has_static_scale
from jaxquant.schemes.quantized import QuantizedScheme

ROWS = 256
# A candidate is (activations' size)**a / (weight's size)**b: by peaks, then by root mean squares.
_BY_PEAKS = ((0.25, 0.75), (0.65, 0.35), (0.8, 0.2), (1, 0), (0.5, 0))
_BY_SQUARES = ((0, 0), (0.25, 0), (0.5, 0), (0.25, 0.25), (0.25, 0.5), (0.5, 0.5), (0.75, 0.25))
# The least and the most that a column counts for, beside the median one.
_WORTH = (1 / 8, 64)


def floored(sizes: Any, other: Any) -> np.ndarray:
    """The sizes of the activations' columns, with those raised that may have been seen too little.

    Smoothing would magnify a small column, which is ruinous if it later grows. So each is taken to
    be of the median size, unless the `other` side's column is large enough to explain it.
    """
    sizes, other = np.broadcast_arrays(np.asarray(sizes, np.float64), np.asarray(other, np.float64))
    terms = sizes * other
    seen = terms >= terms.max(-1, keepdims=True) * 2.0**-12
    size, term = (
        np.nanmedian(np.where(seen, x, np.nan), -1, keepdims=True) for x in (sizes, terms)
    )
    explained = np.divide(term, other, out=np.full(other.shape, np.inf), where=other > 0)
    return np.maximum(sizes, np.minimum(size, explained))


def _priorities(start: int, count: int) -> np.ndarray:
    """A fixed hash of each row's number, so that the sample ignores how rows are batched."""
    x = (np.arange(start, start + count, dtype=np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    return (x ^ (x >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)


@dataclasses.dataclass
class Columns:
    """What one weight has met, as (batch, 1, K) or (batch, rows, K). Rows of zeros do not count.

    Attributes:
        weight: The weight's peaks, its root mean squares, and some of its rows.
        sample: Up to `ROWS` rows of the activations.
        curvature: That of the loss along each column of the activations, as (K,), if it is known.
    """

    weight: Any = None
    peaks: Any = 0
    squares: Any = 0
    count: int = 0
    sample: Any = None
    curvature: Any = 0
    _ranks: Any = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))

    def add(self, x: np.ndarray, *weight: np.ndarray) -> None:
        if self.weight is None:
            self.weight, self.sample = [w.copy() for w in weight], x[:, :0]
        self.weight[:2] = map(np.maximum, self.weight[:2], weight)
        self.peaks = np.maximum(self.peaks, np.maximum(x.max(1), -x.min(1))[:, None])
        self.squares = self.squares + np.einsum("bmk,bmk->bk", x, x, dtype=np.float64)[:, None]
        live = np.flatnonzero(x.any((0, 2)))
        ranks = _priorities(self.count, len(live))
        self.count, best = self.count + len(live), np.argsort(ranks)[:ROWS]
        ranks = np.concatenate([self._ranks, ranks[best]])
        order = np.argsort(ranks)[:ROWS]
        self.sample = np.concatenate([self.sample, x[:, live[best]]], 1)[:, order]
        self._ranks = ranks[order]

    def balance(self, scheme: QuantizedScheme, side: int, static: bool) -> np.ndarray:
        """For a weight on `side`, whose activations' scales will be `static` or not."""
        worth = _worth(self.curvature, self.weight[1])
        w_peaks, w_sizes, w = (x * worth for x in self.weight)
        peaks = floored(self.peaks, w_peaks)
        even = np.asarray(transforms.balance_for(peaks.astype(w.dtype), w_peaks))
        candidates = [even]
        if self.count and not any(f and isinstance(f.element, Vectors) for f in scheme.formats):
            sizes = floored(np.sqrt(self.squares / self.count), w_sizes)
            candidates += [_candidate(peaks, w_peaks, *powers) for powers in _BY_PEAKS]
            candidates += [_candidate(sizes, w_sizes, *powers) for powers in _BY_SQUARES]
        choices = np.stack(candidates).astype(w.dtype)
        x = np.pad(self.sample, [(0, 0), (0, ROWS - self.sample.shape[1]), (0, 0)])
        formats = scheme.formats[1 - side], scheme.formats[side]
        errors = _errors(formats, scheme.rotate, static, choices, x, w, peaks.astype(x.dtype))
        best = choices[np.argmin(np.nan_to_num(errors, nan=np.inf))]
        return best if side else 1 / best


def _worth(curvature: Any, sizes: np.ndarray) -> np.ndarray:
    """How much more each column of a weight moves the output than its size suggests.

    A column that the gradients barely reached may yet matter, so none is far below the median.
    """
    squares = np.square(sizes, dtype=np.float64).sum((0, 1))
    ratios = np.sqrt(np.divide(curvature, squares, out=np.zeros_like(squares), where=squares > 0))
    if not ratios.any():
        return np.ones((), sizes.dtype)
    return np.clip(ratios / np.median(ratios[ratios > 0]), *_WORTH).astype(sizes.dtype)


def _candidate(sizes: np.ndarray, weights: np.ndarray, a: float, b: float) -> np.ndarray:
    """What the activations are divided by. Its geometric mean is 1."""

    def log(x: np.ndarray) -> np.ndarray:
        top = x.max(-1, keepdims=True).astype(np.float64)
        return np.log(np.maximum(x / np.where(top > 0, top, 1), 2.0**-40))

    logs = a * log(sizes) - b * log(weights)
    return np.exp(logs - logs.mean(-1, keepdims=True))


def _rounded(x: jax.Array, format: Format | None, reach: jax.Array | None = None) -> jax.Array:
    """With `reach`, on one static grid that holds that magnitude too."""
    if format is None:
        return x
    grid = None
    if reach is not None and has_static_scale(format) and format.blocks["scale"][-1] is None:
        format = Format(
            format.element, Scale(TENSOR), format.offset and Offset(format.offset.dtype)
        )
        high = jnp.maximum(reach, jnp.abs(x).max()).reshape(1, 1, 1)
        grid = codec.grid_for_range(format, jnp.where((x < 0).any(), -high, 0), high)
    codes, grid = codec.fit_and_encode(x, format, grid)
    return codec.decode(codes, format, grid, x.shape[-1])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _errors(
    formats: tuple[Format | None, Format | None],
    rotate: int,
    static: bool,
    balances: jax.Array,
    x: jax.Array,
    w: jax.Array,
    peaks: jax.Array,
) -> jax.Array:
    product = functools.partial(jnp.einsum, "bmk,bnk->bmn", precision=lax.Precision.HIGHEST)
    exact = product(x, w)

    def error(balance: jax.Array) -> jax.Array:
        # The sample seldom holds the peaks. A rotation spreads each over a block.
        reach = (peaks / balance).max() / (transforms.block_size(rotate) or 1) ** 0.5
        lhs = transforms.transformed(x, 1 / balance, rotate)
        lhs = _rounded(lhs, formats[0], reach if static else None)
        rhs = _rounded(transforms.transformed(w, balance, rotate), formats[1])
        return jnp.square((product(lhs, rhs) - exact) / jnp.abs(exact).max()).sum()

    return lax.map(error, balances)
