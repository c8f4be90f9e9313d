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
from jaxquant.formats.static import Static, grid_for_range
from jaxquant.interpreter import Product, SiteInfo
from jaxquant.plan import Plan, Precision, SiteStatic
from jaxquant.ptq import losses, masks
from jaxquant.ptq.caches import Caches
from jaxquant.ptq.ranges import Range, Summary, has_static_scale, summarize
from jaxquant.ptq.running import Batch, Layer, label, observing, replayable, send
from jaxquant.ptq.smoothing import balancing, settled, smooths
from jaxquant.replace.policy import static_at
from jaxquant.schemes.quantized import QuantizedScheme
from jaxquant.transform import plan_for, undecorated

_METHODS = ("minmax", "percentile", "mse", "dynamic")

_grid_for_range = jax.jit(grid_for_range, static_argnums=0)


@dataclasses.dataclass
class _Operand:
    """One activation of one site, in each layer."""

    format: Format
    layers: Layer
    seen: dict[Layer, Summary] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(Summary)
    )

    def add(self, layer: Layer, *summary: np.ndarray) -> None:
        self.seen[layer].add(*summary)

    def grid(self, choose: Callable[[Summary, Format], Range]) -> Grid | None:
        """None if it was always zero. A layer or block that was gets the range of all others."""
        live = {layer: seen for layer, seen in self.seen.items() if seen.absmax}
        if not live:
            return None
        count = max(len(seen.low) for seen in live.values())
        bounds = np.zeros((2, *self.layers, 1, count), np.float32)
        for layer, seen in live.items():
            clipped = np.clip([seen.low, seen.high], *choose(seen, self.format))
            bounds[0][layer], bounds[1][layer] = clipped
        idle = ~bounds.any(0)
        bounds[0][idle], bounds[1][idle] = bounds[0].min(), bounds[1].max()
        return _grid_for_range(self.format, *(bounds if count > 1 else bounds[..., 0, 0]))


def _warn_of_underflow(
    operands: dict[tuple[str, int], _Operand], choose: Callable[[Summary, Format], Range]
) -> None:
    shares: dict[str, float] = {}
    for (name, _), operand in operands.items():
        for layer, seen in operand.seen.items() if not operand.format.outer else ():
            # The histogram is of all blocks together, so only the finest grid says anything sure.
            block = np.argmin(np.maximum(-seen.low, seen.high)) if seen.absmax else None
            if block is not None:
                ends = np.clip([seen.low[block], seen.high[block]], *choose(seen, operand.format))
                if (share := seen.underflow(operand.format, tuple(ends))) > 0.5:
                    shares[label(name, layer)] = share
    if shares:
        worst = sorted(shares, key=shares.__getitem__, reverse=True)
        warn(
            f"The static ranges of {some(worst)} round most entries to zero, up to "
            f"{shares[worst[0]]:.0%} of them, since a few are far larger than the rest. Add "
            "+smooth+rotate to their spec, calibrate with method='mse', or keep their scales "
            "dynamic. If the large ones are padding, leave them out with mask=."
        )


def _measure(
    operands: dict[tuple[str, int], _Operand],
    plan: Plan,
    masked: bool,
    info: SiteInfo,
    product: Product,
    scheme: QuantizedScheme,
) -> bool:
    sides = [s for s in (0, 1) if not info.weights[s] and has_static_scale(scheme.formats[s])]
    if not sides:
        return False
    c = product.contraction
    given: Any = [settled(product, side, scheme) or x for side, x in enumerate(product.arrays)]
    transformed: Any = scheme.transform(c, given[0], given[1], static_at(plan, info))
    for side in sides:
        format: Any = scheme.formats[side]
        # Only a weight fixes the contracted length, and with it the number of blocks.
        block = format.scale.block[-1] if any(info.weights) and not format.outer else None
        block = None if format.offset and format.offset.block else block
        operand = operands.setdefault((info.name, side), _Operand(format, info.layers))
        x = c.matrix(transformed[side], side)
        summary = summarize(x, block, True, masks.kept(x) if masked else True)
        send(operand.add, info.layer, *summary)
    return True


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
    plan, fn = plan_for(fn, precision).with_statics({}), undecorated(fn)
    balanced = smooths(plan) or method == "dynamic"
    if balanced:
        batches = batches if method == "dynamic" and not loss else replayable(batches)
        how: Any = {"warn": True, "mask": mask, "static": method != "dynamic", "loss": loss}
        plan = plan.with_statics(balancing(fn, plan, progress, **how)(params, batches))

    operands: dict[tuple[str, int], _Operand] = {}
    caches = Caches(method != "minmax")
    if method != "dynamic":
        look = functools.partial(_measure, operands, plan, mask is not None)
        observe = observing(fn, plan, look, "calibrating", progress, not balanced, caches, mask)
        observe(params, batches)

    @functools.cache
    def choose(seen: Summary, format: Format) -> Range:
        if method == "mse":
            return seen.least_squares(format)
        return seen.percentile(percentile) if method == "percentile" else seen.extremes

    statics, idle = dict(plan.statics) | caches.statics(choose), []
    for (name, side), operand in operands.items():
        if (grid := operand.grid(choose)) is None:
            idle.append(name)
            continue
        before = statics[name].static if name in statics else Static()
        after = dataclasses.replace(before, **{("lhs", "rhs")[side]: grid})
        statics[name] = SiteStatic(after, operand.layers)
    _warn_of_underflow(operands, choose)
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
    return plan.with_statics(statics)
