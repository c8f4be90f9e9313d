"""Measures activations ahead of time, so that a plan needs no scale fitted at run time."""

import collections
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxquant._util.warnings import brief, some, warn
from jaxquant.formats import Format, Grid
from jaxquant.formats.codec import grid_for_range
from jaxquant.formats.format import DATA_RULES
from jaxquant.formats.static import Static
from jaxquant.interpreter import Product, SiteInfo
from jaxquant.plan import CACHE, Plan, Precision, SiteStatic
from jaxquant.ptq import losses, masks
from jaxquant.ptq.ranges import Summary, has_static_scale, summarize
from jaxquant.ptq.running import Batch, Layer, Model, label, observing, replayable, send
from jaxquant.ptq.smoothing import balancing, settled
from jaxquant.replace.policy import static_at
from jaxquant.schemes.quantized import QuantizedScheme
from jaxquant.tracking.arguments import Argument, Keeping

_METHODS = ("minmax", "percentile", "mse", "dynamic")

_grid_for_range = jax.jit(grid_for_range, static_argnums=0)


class _Operand:
    """One activation of one site in each layer, or one cache."""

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
            return np.clip([seen.low, seen.high], *ends)

        return {layer: chosen(seen) for layer, seen in self.seen.items() if seen.absmax}

    def grid(self, ranges: dict[Layer, np.ndarray]) -> Grid:
        """A layer or block that was always zero gets the range of all others."""
        count = max(ends.shape[1] for ends in ranges.values())
        bounds = np.zeros((2, *self.layers, 1, count), np.float32)
        for layer, ends in ranges.items():
            bounds[0][layer], bounds[1][layer] = ends
        idle = ~bounds.any(0)
        bounds[0][idle], bounds[1][idle] = bounds[0].min(), bounds[1].max()
        return _grid_for_range(self.format, *(bounds if count > 1 else bounds[..., 0, 0]))


def _look(
    operands: dict[tuple[str, int], _Operand],
    model: Model,
    info: SiteInfo,
    product: Product,
    scheme: QuantizedScheme,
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
        summary = summarize(x, block, True, masks.kept(x) if model.mask else True)
        send(operand.add, info.layer, *summary)
    return True


def _look_at_cache(caches: dict[str, _Operand], method: str, cache: Argument, x: jax.Array) -> None:
    """A scale that a KV cache's rows share cannot be fitted as entries arrive.

    Each would change the codes before it. A cache with scales for each row keeps fitting them,
    which is more accurate in the same bytes.
    """
    format = cache.leaf.format
    if format.row_local or cache.leaf.given or x.size == 0:
        return
    if format.scale.rule in DATA_RULES and not format.outer:
        raise ValueError(
            f"The cache {cache.key} is {format}, whose rule for scales cannot be "
            f"calibrated. Drop :{format.scale.rule}, or give each row a scale of its own."
        )
    operand = caches.setdefault(CACHE + cache.key, _Operand(format))
    send(operand.add, (), *summarize(x, None, method != "minmax"))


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

    operands: dict[tuple[str, int], _Operand] = {}
    caches: dict[str, _Operand] = {}
    if static:
        look = functools.partial(_look, operands, model)
        keeping = Keeping(leaving=functools.partial(_look_at_cache, caches, method))
        observing(model, look, "calibrating", not balanced, keeping=keeping)(params, batches)

    statics, idle, lost = dict(model.plan.statics), [], dict[str, float]()
    for name, cache in caches.items():
        if ranges := cache.ranges(method, percentile):
            statics[name] = SiteStatic(Static(cache.grid(ranges)))
    for (name, side), operand in operands.items():
        if not (ranges := operand.ranges(method, percentile)):
            idle.append(name)
            continue
        before = statics[name].static if name in statics else Static()
        after = dataclasses.replace(before, **{("lhs", "rhs")[side]: operand.grid(ranges)})
        statics[name] = SiteStatic(after, operand.layers)
        for layer, ends in ranges.items() if not operand.format.outer else ():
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
