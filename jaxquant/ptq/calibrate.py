"""Measures activations ahead of time, so that a plan needs no scale fitted at run time.

The range of a stream of activations is found in constant memory. A histogram's bins are the upper
16 bits of a float32. They need no range in advance, so the order of the batches does not matter,
and each is at most 2**-7 of its values wide.

    >>> seen = Summary()
    >>> for x in (jnp.arange(1000.0), jnp.array([0.0, 1e6])):
    ...     seen.add(*map(np.asarray, summarize(x[None], None)))
    >>> seen.extremes, seen.percentile(99.9)
    ((0.0, 1000000.0), (0.0, 1000.0))
"""

import collections
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._util.warnings import brief, some, warn
from jaxquant.formats import Format, Grid, Offset, Scale, blocks, codec
from jaxquant.formats.format import DATA_RULES
from jaxquant.formats.static import Static
from jaxquant.interpreter import Product, SiteInfo
from jaxquant.plan import CACHE, Plan, Precision, SiteStatic, is_cache
from jaxquant.ptq import losses, masks
from jaxquant.ptq.running import Batch, Layer, Model, label, observing, replayable, send
from jaxquant.ptq.smoothing import balancing, has_static_scale, settled
from jaxquant.replace.policy import static_at
from jaxquant.schemes.quantized import QuantizedScheme
from jaxquant.tracking.arguments import Argument, Keeping

Range = tuple[float, float]

_METHODS = ("minmax", "percentile", "mse", "dynamic")
_HALF = 2**15  # Bins for each sign.
_FINITE = 0x7F7F  # The number of bins whose upper edge is finite.
# Least squares looks at this many bins below the peak: 24 binades, all that float32 resolves.
_WINDOW = 24 * 128
_SHRINKS = np.exp2(-np.arange(256) / 24).astype(np.float32)

_grid_for_range = jax.jit(codec.grid_for_range, static_argnums=0)


def summarize(x: jax.Array, block: int | None, keep: Any = True) -> tuple[jax.Array, ...]:
    """The least and greatest value in each block of the last axis, and the histogram.

    Entries where `keep` is false are left out of the range, and must be zeros.
    """
    x = x.astype(jnp.float32).reshape(-1, x.shape[-1])
    keep = keep if keep is True else keep.reshape(x.shape)
    low, high = (
        blocks.reduce(f, f(jnp.where(keep, x, end), 0)[None], (1, block))[0]
        for f, end in ((jnp.min, jnp.inf), (jnp.max, -jnp.inf))
    )
    bins = (lax.bitcast_convert_type(x, jnp.uint32) >> 16).astype(jnp.int32).ravel()
    return low, high, jnp.zeros(2 * _HALF, jnp.uint32).at[bins].add(np.uint32(1))


def _edges(bins: np.ndarray) -> np.ndarray:
    """The least magnitude in each bin."""
    return (np.maximum(bins, 0).astype(np.uint32) << 16).view(np.float32).astype(np.float64)


def _middles(bins: np.ndarray) -> np.ndarray:
    """The midpoints of the bins, followed by their negatives."""
    middles = (_edges(bins) + _edges(bins + 1)) / 2
    return np.concatenate([middles, -middles])


class Summary:
    """The running range and histogram of one operand, from `summarize`'s results.

    `low` and `high` have an entry for each block, or just one if the number of blocks varies.
    They are ∞ and −∞ where all was masked. `counts` is by sign and bin. It omits zeros: every range
    holds them, and padding would shrink it.
    """

    def __init__(self) -> None:
        self.low, self.high = np.zeros(0, np.float32), np.zeros(0, np.float32)
        self.counts = np.zeros((2, 1), np.int64)

    def add(self, low: np.ndarray, high: np.ndarray, counts: np.ndarray) -> None:
        if not self.low.size:
            self.low, self.high = low, high
        if self.low.shape != low.shape:
            self.low, low = self.low.min(keepdims=True), low.min()
            self.high, high = self.high.max(keepdims=True), high.max()
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self.counts = self.counts + counts.reshape(2, -1)
        self.counts[:, 0] = 0

    @property
    def extremes(self) -> Range:
        return float(self.low.min()), float(self.high.max())

    @property
    def absmax(self) -> float:
        return float(max(-self.low.min(initial=0), self.high.max(initial=0)))

    def percentile(self, percent: float) -> Range:
        """The range that holds `percent` of the values that are not zero, by magnitude."""
        below = np.cumsum(self.counts.sum(0))
        last = np.searchsorted(below, below[-1] * (percent / 100) * (1 - 1e-12))
        bound, (low, high) = float(_edges(np.array([last + 1]))[0]), self.extremes
        return max(low, -bound), min(high, bound)

    def underflow(self, format: Format, ranges: np.ndarray) -> float:
        """The share of nonzero values that round to zero under every block's range."""
        # The histogram pools all blocks, so only the narrowest range gives a sure lower bound.
        peaks = np.maximum(-self.low, self.high)
        low, high = ranges[:, np.argmin(np.where(peaks > 0, peaks, np.inf)), None]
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
        if format.offset:  # With an offset, each end of the range is searched on its own.
            start, end = best(np.array(start), start + (high - start) * _SHRINKS)
            start, end = best(end - (end - low) * _SHRINKS, np.array(end))
        return start, end


@functools.partial(jax.jit, static_argnums=0)
def _rounded(format: Format, values: jax.Array, lows: jax.Array, highs: jax.Array) -> jax.Array:
    """Rounds `values` to the format's elements once for each range, as (ranges, values)."""
    plain = Format(format.element, Scale(), format.offset and Offset(format.offset.dtype))
    grid = codec.grid_for_range(plain, lows[:, None], highs[:, None])
    x = jnp.broadcast_to(values.astype(jnp.float32), (len(lows), len(values)))
    return codec.decode(codec.encode(x, plain, grid), plain, grid)


@functools.partial(jax.jit, static_argnums=0)
def _squared_errors(format: Format, weights: jax.Array, values: jax.Array, *ends: Any) -> jax.Array:
    rounded = _rounded(format, values, *ends).astype(values.dtype)
    return (jnp.square(rounded - values[None]) * weights[None]).sum(1)


class _Operand:
    """The statistics of one site's activation operand in each layer, or of one KV cache."""

    def __init__(self, format: Format, layers: Layer = ()) -> None:
        self.format, self.layers = format, layers
        self.seen: dict[Layer, Summary] = collections.defaultdict(Summary)

    def add(self, layer: Layer, *summary: np.ndarray) -> None:
        self.seen[layer].add(*summary)

    def ranges(self, method: str, percentile: float) -> dict[Layer, np.ndarray]:
        """The two ends of each block's range, for the layers that saw more than zeros."""

        def chosen(seen: Summary) -> np.ndarray:
            ends = seen.percentile(percentile) if method == "percentile" else seen.extremes
            ends = seen.least_squares(self.format) if method == "mse" else ends
            return np.where(seen.low > seen.high, 0, np.clip([seen.low, seen.high], *ends))

        return {layer: chosen(seen) for layer, seen in self.seen.items() if seen.absmax}

    def grid(self, ranges: dict[Layer, np.ndarray]) -> Grid:
        """Static scales and offsets for `ranges`. A zero or masked layer or block spans others."""
        count = max(ends.shape[1] for ends in ranges.values())
        bounds = np.zeros((2, *self.layers, 1, count), np.float32)
        for layer, ends in ranges.items():
            bounds[0][layer], bounds[1][layer] = ends
        idle = ~bounds.any(0)
        bounds[0][idle], bounds[1][idle] = bounds[0].min(), bounds[1].max()
        return _grid_for_range(self.format, *(bounds if count > 1 else bounds[..., 0, 0]))


# Keyed by (site name, side). A KV cache has the key (`CACHE` + its key path, 0).
_Operands = dict[tuple[str, int], _Operand]


def _look(
    operands: _Operands, model: Model, info: SiteInfo, product: Product, scheme: QuantizedScheme
) -> bool:
    sides = [s for s in (0, 1) if not info.weights[s] and has_static_scale(scheme.formats[s])]
    if not sides:
        return False
    c = product.contraction
    lhs, rhs = (settled(product, side, scheme) or x for side, x in enumerate(product.arrays))
    transformed: Any = scheme.transform(c, lhs, rhs, static_at(model.plan, info))
    for side in sides:
        format: Any = scheme.formats[side]
        # Only a weight fixes the contracted length, and with it the number of blocks.
        block = format.scale.block[-1] if any(info.weights) and not format.outer else None
        block = None if format.offset and format.offset.block else block
        operand = operands.setdefault((info.name, side), _Operand(format, info.layers))
        x = c.matrix(transformed[side], side)
        summary = summarize(x, block, masks.kept(x) if model.mask else True)
        send(operand.add, info.layer, *summary)
    return True


def _look_at_cache(operands: _Operands, cache: Argument, x: jax.Array) -> None:
    """Records the range of a KV cache whose rows share a scale, to make that scale static.

    Refitting it as entries arrive would change all earlier codes. A cache with scales for each row
    is skipped: fitting those at run time is more accurate in the same bytes.
    """
    format = cache.leaf.format
    if format.row_local or cache.leaf.given or x.size == 0:
        return
    if format.scale.rule in DATA_RULES and not format.outer:
        raise ValueError(
            f"The cache {cache.key} is {format}, whose rule for scales cannot be "
            f"calibrated. Drop :{format.scale.rule}, or give each row a scale of its own."
        )
    operand = operands.setdefault((CACHE + cache.key, 0), _Operand(format))
    send(operand.add, (), *summarize(x, None))


def calibrate(
    fn: Callable[..., Any],
    precision: Precision,
    params: Any,
    batches: Iterable[Batch],
    *,
    method: str = "minmax",
    percentile: float = 99.99,
    loss: str | None = None,
    mask: masks.Mask | None = None,
    progress: bool = True,
) -> Plan:
    """Returns a plan with a static scale for each rounded activation, and `+smooth`'s factors.

    The function runs natively. Each iteration of a scan over layers gets its own scales, and
    values beyond a static range saturate. Scales already in `precision` are replaced.
    A `QArray` cache whose rows share a scale, as in "fp8/tensor", gets a static one too.

    Args:
        fn: The function, decorated or not, called as `fn(params, *batch)`.
        precision: What it will be decorated with.
        params: Its first argument.
        batches: Tuples of its other arguments, of any shapes. They are streamed, except that
            `+smooth` with static ranges or a `loss` takes more passes, so an iterator is kept.
        method: "minmax" clips nothing that was seen; "percentile" clips the largest magnitudes;
            "mse" minimizes the squared error; "dynamic" calibrates only the smoothing factors.
        percentile: How much of the values that are not zero "percentile" keeps, up to 100.
        loss: "kl" for logits, or "mse". Smoothing then spares the channels that matter most to it.
            That takes a backward pass for each batch.
        mask: `mask(*batch)` gives booleans, false at the positions to leave out, such as padding.
            They apply to each array of the batch that begins with their axes.
        progress: Whether to show a progress bar, where tqdm is installed.

    Raises:
        ValueError: If a batch brings NaN or infinity to a site, which it names.

    Example:
        >>> import jax.numpy as jnp
        >>> layer = lambda p, x: x @ p["w"]
        >>> batches = [(jnp.ones((3, 4)),), (jnp.full((11, 4), -254.0),)]
        >>> plan = calibrate(layer, "int8", {"w": jnp.ones((4, 2))}, batches)
        >>> float(plan.statics[":w"].static.lhs.scale)
        2.0
    """
    if method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}, but got {method!r}.")
    if not isinstance(percentile, numbers.Real) or not 1 < float(percentile) <= 100:
        raise ValueError(
            f"percentile must be above 1 and at most 100, but got {percentile!r}. It is in "
            "percent, as 99.9 is."
        )
    if loss not in (None, *losses.NAMED):
        raise ValueError(f"loss must be 'kl', 'mse' or None, but got {brief(loss)}.")
    model, static = Model.of(fn, precision, mask, progress).with_statics({}), method != "dynamic"
    balanced = not static or any(precision.smooth for _, precision in model.plan.rules)
    if balanced:
        batches = replayable(batches) if static or loss else batches
        model = model.with_statics(balancing(model, True, static, loss)(params, batches))

    operands: _Operands = {}
    if static:
        look = functools.partial(_look, operands, model)
        keeping = Keeping(leaving=functools.partial(_look_at_cache, operands))
        observing(model, look, "calibrating", not balanced, keeping=keeping)(params, batches)

    statics, idle, lost = dict(model.plan.statics), [], dict[str, float]()
    for (name, side), operand in operands.items():
        if not (ranges := operand.ranges(method, percentile)):
            idle += [] if is_cache(name) else [name]
            continue
        before = statics[name].static if name in statics else Static()
        after = dataclasses.replace(before, **{("lhs", "rhs")[side]: operand.grid(ranges)})
        statics[name] = SiteStatic(after, operand.layers)
        for layer, ends in ranges.items() if not (operand.format.outer or is_cache(name)) else ():
            if (share := operand.seen[layer].underflow(operand.format, ends)) > 0.5:
                lost[label(name, layer)] = share
    if worst := sorted(lost, key=lost.__getitem__, reverse=True):
        warn(
            f"The static ranges of {some(worst)} round most entries to zero, up to "
            f"{lost[worst[0]]:.0%} of them, since a few are far larger than the rest. Add "
            "+smooth+rotate to their spec, calibrate with method='mse', or keep their scales "
            "dynamic. If the large ones are padding, leave them out with mask=."
        )
    if idle:
        warn(
            f"The sites {some(list(dict.fromkeys(idle)))} never ran, or saw only zeros, so their "
            "scales stay dynamic. Add batches that reach them."
        )
    elif not statics:
        warn(
            "Nothing was calibrated: no site smooths a weight, or rounds an activation to a format "
            "that takes a static scale (MX formats do not). jq.contractions lists every site."
        )
    return model.plan.with_statics(statics)
