"""Calibrates `+smooth`: finds the smoothing factors that leave the least error in each product.

As in AWQ (Lin et al., 2023), the candidates are powers of the sizes of the columns. Each is tried
with the site's own formats and rotation, on a sample of the activations' rows and of the weight's.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats import Format, Offset, Scale, Vectors, codec, transforms
from jaxquant.formats.format import DATA_RULES, TENSOR
from jaxquant.formats.rounding import widen
from jaxquant.formats.static import Static
from jaxquant.interpreter import Product, SiteInfo
from jaxquant.plan import SiteStatic
from jaxquant.ptq.losses import curvatures
from jaxquant.ptq.running import Batch, Layer, Model, observing, picks_of, send
from jaxquant.replace.operands import prepared_operand
from jaxquant.schemes.quantized import QuantizedScheme

_ROWS = 256
# A candidate is (activations' size)**a / (weight's size)**b: by peaks, then by root mean squares.
_BY_PEAKS = ((0.25, 0.75), (0.65, 0.35), (0.8, 0.2), (1, 0), (0.5, 0))
_BY_SQUARES = ((0, 0), (0.25, 0), (0.5, 0), (0.25, 0.25), (0.25, 0.5), (0.5, 0.5), (0.75, 0.25))
# The bounds on a column's importance (`_worth`), relative to the median column's.
_WORTH = (1 / 8, 64)


def has_static_scale(format: Format | None) -> bool:
    """Whether a range can fix the scale. Not for MX, vector codebooks or data-fitted rules."""
    # MX formats are defined by their dynamic scales, and a codebook is fitted with its scale.
    if format is None or format.scale is None or isinstance(format.element, Vectors):
        return False
    if format.scale.rule in DATA_RULES and not format.outer:  # No range gives such a scale.
        return False
    return format.scale.dtype != "e8m0" or format.scale.block[-1] is None


def floored(sizes: Any, other: Any) -> np.ndarray:
    """Raises the sizes of activation columns that calibration may have barely excited.

    Smoothing would magnify a small column, which is ruinous if it later grows. So each is raised to
    the median size, or less where a large column of the `other` operand explains its smallness.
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
class _Columns:
    """Column statistics of one weight and its activations, as (batch, 1, K) or (batch, rows, K).

    Attributes:
        side: The weight's side in `scheme`. `static` is whether activations get static scales.
        weight: The weight's peaks, its root mean squares, and some of its rows.
        sample: Up to `_ROWS` rows of the activations. Like `count`, it leaves out rows of zeros.
        curvature: The loss's curvature along each column of the activations, as (K,), or 0.
    """

    scheme: QuantizedScheme
    side: int
    static: bool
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
        self.count, best = self.count + len(live), np.argsort(ranks)[:_ROWS]
        ranks = np.concatenate([self._ranks, ranks[best]])
        order = np.argsort(ranks)[:_ROWS]
        self.sample = np.concatenate([self.sample, x[:, live[best]]], 1)[:, order]
        self._ranks = ranks[order]

    def balance(self) -> np.ndarray:
        """The factors that multiply the weight."""
        scheme, side, worth = self.scheme, self.side, _worth(self.curvature, self.weight[1])
        w_peaks, w_sizes, w = (x * worth for x in self.weight)
        peaks = floored(self.peaks, w_peaks)
        even = np.asarray(transforms.balance_for(peaks.astype(w.dtype), w_peaks))
        candidates = [even]
        if self.count and not any(f and isinstance(f.element, Vectors) for f in scheme.formats):
            sizes = floored(np.sqrt(self.squares / self.count), w_sizes)
            candidates += [_candidate(peaks, w_peaks, *powers) for powers in _BY_PEAKS]
            candidates += [_candidate(sizes, w_sizes, *powers) for powers in _BY_SQUARES]
        choices = np.stack(candidates).astype(w.dtype)
        x = np.pad(self.sample, [(0, 0), (0, _ROWS - self.sample.shape[1]), (0, 0)])
        formats = scheme.formats[1 - side], scheme.formats[side]
        errors = _errors(formats, scheme.rotate, self.static, choices, x, w, peaks.astype(x.dtype))
        return choices[np.argmin(np.nan_to_num(errors, nan=np.inf))]


def _outline(w: jax.Array) -> tuple[jax.Array, ...]:
    """The column peaks, column root mean squares and sample rows of a (batch, rows, K) weight."""
    peaks = transforms.column_peaks(w)
    sizes = peaks * jnp.sqrt(jnp.square(w / jnp.where(peaks > 0, peaks, 1)).mean(1, keepdims=True))
    rows = np.linspace(0, w.shape[1] - 1, min(_ROWS, w.shape[1])).astype(np.int32)
    return peaks, sizes, w[:, rows]


def _worth(curvature: Any, sizes: np.ndarray) -> np.ndarray:
    """Each column's importance: the loss's sensitivity to it, over the weight column's norm.

    A column that the gradients barely reached may yet matter, so none is far below the median.
    """
    squares = np.square(sizes, dtype=np.float64).sum((0, 1))
    ratios = np.sqrt(np.divide(curvature, squares, out=np.zeros_like(squares), where=squares > 0))
    if not ratios.any():
        return np.ones((), sizes.dtype)
    return np.clip(ratios / np.median(ratios[ratios > 0]), *_WORTH).astype(sizes.dtype)


def _candidate(sizes: np.ndarray, weights: np.ndarray, a: float, b: float) -> np.ndarray:
    """The smoothing factors `sizes**a / weights**b`, normalized to a geometric mean of 1."""

    def log(x: np.ndarray) -> np.ndarray:
        top = x.max(-1, keepdims=True).astype(np.float64)
        return np.log(np.maximum(x / np.where(top > 0, top, 1), 2.0**-40))

    logs = a * log(sizes) - b * log(weights)
    return np.exp(logs - logs.mean(-1, keepdims=True))


def _rounded(x: jax.Array, format: Format | None, reach: jax.Array | None = None) -> jax.Array:
    """Fake-quantizes `x`. With `reach`, a per-row scale becomes a static one that covers it."""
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


@dataclasses.dataclass
class _Peaks:
    """The largest magnitude in each column of two activations, each as (1, 1, K)."""

    both: Any = 0

    def add(self, *both: np.ndarray) -> None:
        self.both = np.maximum(self.both, both)

    def balance(self) -> np.ndarray:
        lhs, rhs = self.both
        sizes = (x.astype(lhs.dtype) for x in (floored(lhs, rhs), floored(rhs, lhs)))
        return np.asarray(transforms.balance_for(*sizes))


class _Group:
    """Sites that share smoothing factors. `start()` makes the statistics of each layer."""

    def __init__(self, layers: Layer, start: Callable[[], _Columns | _Peaks]) -> None:
        self.layers, self.shapes = layers, set[tuple[int, int]]()
        self.seen: dict[Layer, Any] = collections.defaultdict(start)

    def add(self, layer: Layer, x: np.ndarray, *rest: np.ndarray) -> None:
        self.shapes.add((len(x), x.shape[2]))
        if len(self.shapes) == 1:
            self.seen[layer].add(x, *rest)

    def balance(self) -> np.ndarray | None:
        """The smoothing factors of all layers. None if no site ran, or if batch or K varied."""
        if len(self.shapes) != 1:
            return None
        found = {layer: seen.balance() for layer, seen in self.seen.items()}
        some = next(iter(found.values()))
        each = [found.get(layer, np.ones_like(some)) for layer in np.ndindex(*self.layers)]
        return np.reshape(each, (*self.layers, *(some.shape if len(some) > 1 else some.shape[2:])))


def settled(product: Product, side: int, scheme: QuantizedScheme) -> Any:
    """Returns an operand's prepared form if its smoothing factors are final, and else None."""
    part: Any = prepared_operand(product, side, scheme)
    return part if part is not None and scheme.smooth and not part.provisional else None


def balancing(
    model: Model, warn: bool = False, static: bool = False, loss: str | None = None, ties: Any = ()
) -> Callable[[Any, Iterable[Batch]], dict[str, SiteStatic]]:
    """Returns `find(params, batches)`, which gives the smoothing factors of each smoothed site.

    Products of two weights get none. Further calls with the same shapes compile nothing.

    A weight's factors are searched for the least error, with `static` or dynamic activation scales.
    With a `loss`, each column's error counts as much as it would at the function's output. Sites
    and layers that share a weight, or have `Weights.ties`, share the factors folded into it.
    Attention's QKᵀ (the product before that of softmax weights) gets one set for all heads. Other
    products of two activations get ones: K may vary, and dynamic factors would couple their rows.
    """
    by_weight: dict[object, _Group] = {}
    by_site: dict[str, _Group] = {}
    sites: dict[str, tuple[Layer, bool]] = {}  # The layers, and whether the lhs is the weight.
    unweighted: list[str] = []
    scores: set[str] = set()

    def look(info: SiteInfo, product: Product, scheme: QuantizedScheme) -> bool:
        c, sites[info.name] = product.contraction, (info.layers, info.weights[0])
        if unweighted and sum(info.softmax) == 1:
            scores.add(unweighted[-1])
        if not scheme.smooth or all(info.weights):
            return False
        if not any(info.weights):
            unweighted.append(info.name)
            both = (transforms.column_peaks(x, c.free(i)) for i, x in enumerate(product.arrays))
            peaks = (c.matrix(x, i).max((0, 1), keepdims=True) for i, x in enumerate(both))
            send(by_site.setdefault(info.name, _Group(info.layers, _Peaks)).add, info.layer, *peaks)
            return True
        side = info.weights.index(True)
        if settled(product, side, scheme) is not None:
            return False
        access = product.weight_access(side)
        layers = () if access and None not in picks_of(access) else info.layers
        leaf = access and dict(ties).get(access.leaf, access.leaf)
        key = access and (leaf, access.layout, picks_of(access), layers)
        w, x = (widen(c.matrix(product.arrays[i], i)) for i in (side, 1 - side))
        # The batch axes of a computed weight, or of gathered experts, may follow the data.
        if not access or product.matrix_access(side) is None:
            w, x = w.reshape(1, -1, c.k), x.reshape(1, -1, c.k)
        group = _Group(layers, functools.partial(_Columns, scheme, side, static))
        by_site[info.name] = by_weight.setdefault(key or info.name, group)
        send(by_site[info.name].add, info.layer[: len(layers)], x, *_outline(w))
        return True

    observe = observing(model, look, "smoothing", warn)

    def find(params: Any, batches: Iterable[Batch]) -> dict[str, SiteStatic]:
        for group in by_site.values():
            group.seen.clear()
            group.shapes.clear()
        observe(params, batches)
        weighed = curvatures(model, params, batches, loss) if loss and by_weight else {}
        for name in filter(by_site.__contains__, weighed):
            for layer, seen in by_site[name].seen.items():
                own = (x for at, x in weighed[name].items() if at[: len(layer)] == layer)
                seen.curvature = sum(own, seen.curvature)
        statics, balance_of = {}, functools.cache(_Group.balance)
        for name, group in by_site.items():
            balance = None if name in unweighted and name not in scores else balance_of(group)
            if balance is None and name in unweighted:
                balance = np.ones((*group.layers, 1), np.float32)
            if balance is not None:
                layers, on_left = sites[name]
                balance = np.broadcast_to(balance, layers + balance.shape[len(group.layers) :])
                balance = 1 / balance if on_left else balance
                statics[name] = SiteStatic(Static(balance=balance), layers)
        return statics

    return find
