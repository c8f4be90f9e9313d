"""`gptq`: prepares weights with error compensation, from each one's calibration activations."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._util import progress as bars
from jaxquant._util.warnings import explained, some, warn
from jaxquant.formats import Grid, QArray, Vectors, ranges, shards, transforms
from jaxquant.formats.grid import checked
from jaxquant.formats.layout import Layout
from jaxquant.formats.qarray import assemble
from jaxquant.formats.rounding import invert, split, widen
from jaxquant.interpreter import Product, SiteInfo
from jaxquant.plan import Precision
from jaxquant.ptq import pieces
from jaxquant.ptq.compensation import Inputs, Options, compensate
from jaxquant.ptq.fusing import share_outer_scales
from jaxquant.ptq.masks import Mask
from jaxquant.ptq.running import (
    Batch,
    Model,
    each_batch,
    label,
    observing,
    replayable,
    send,
    weight_accesses,
)
from jaxquant.ptq.sequential import Part, Sweep
from jaxquant.ptq.simulation import Basis, part_of
from jaxquant.ptq.smoothing import balancing
from jaxquant.ptq.uses import Index, Weight, Weights, find_weights
from jaxquant.ptq.weights import prepared
from jaxquant.schemes.quantized import QuantizedScheme
from jaxquant.tracking.leaves import is_prepared


def _gathered(
    model: Model, params: Any, batches: Iterable[Batch], weights: Weights, parts: list[Part]
) -> dict[Part, Inputs]:
    """Accumulates the Hessians of `parts` in a native pass, over all sites that use them."""
    inputs: dict[Part, Inputs] = {}
    wanted = {leaf: np.zeros(weights[leaf].layout.storage_shape[:-3], bool) for leaf, _ in parts}
    for leaf, index in parts:
        wanted[leaf][index] = True

    def receive(leaf: int, index: Index, hessian: Any, peak: Any, unit: Any) -> None:
        if (leaf, index) in inputs and peak:
            inputs[leaf, index].add(hessian, float(unit))
        elif peak:
            inputs[leaf, index] = Inputs(hessian.copy(), float(unit))

    def report(leaf: int, seen: tuple[tuple[Any, ...], jax.Array]) -> None:
        def sent() -> None:
            peak = transforms.column_peaks(seen[1]).max()
            unit = split(peak).coarse
            x = widen(seen[1]) * invert(unit)
            hessian = jnp.einsum("bmi,bmj->bij", x, x, precision=lax.Precision.HIGHEST)
            send(functools.partial(receive, leaf), seen[0], hessian, peak, unit)

        if wanted[leaf].all():
            return sent()
        return lax.cond(jnp.asarray(wanted[leaf])[seen[0]], sent, lambda: None)

    def look(info: SiteInfo, product: Product, scheme: QuantizedScheme) -> bool:
        looked = False
        for side, access in weight_accesses(product).items():
            leaf = weights.ties.get(access.leaf, access.leaf)
            if leaf in wanted and access.layout == weights[leaf].layout:
                x, looked = product.contraction.matrix(product.arrays[1 - side], 1 - side), True
                if not any(map(jnp.ndim, access.indices)):
                    report(leaf, (access.indices, x))
                elif access.shape[0] == 1:  # Gathered experts, one for each entry of the batch.
                    each = tuple(jnp.broadcast_to(i, len(x)) for i in access.indices)
                    lax.map(functools.partial(report, leaf), (each, x[:, None]))
        return looked

    observing(model, look, "gathering")(params, batches)
    return inputs


def _passes(weights: dict[int, Weight], parts: Iterable[Part], memory: float) -> list[list[Part]]:
    """Groups the parts so that each group's Hessians fit in `memory` bytes, or it has one part."""
    groups: list[list[Part]] = []
    used = 0
    for leaf, index in parts:
        *_, batch, _, k = weights[leaf].layout.storage_shape
        size = 4 * batch * k * k
        if not groups or used + size > memory:
            groups.append([])
            used = 0
        groups[-1].append((leaf, index))
        used += size
    return groups


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _compensated(
    scheme: QuantizedScheme,
    side: int,
    options: Options,
    matrix: jax.Array,
    hessian: jax.Array,
    drift: jax.Array | None,
    count: int,
    given: Grid,
    balance: jax.Array | None,
) -> QArray:
    """As `scheme.prepare` but with GPTQ's rounding, for a matrix of shape (batch, rows, K)."""
    format, factor, other = scheme.formats[side], None, None
    assert format is not None
    if balance is not None:
        factor, other = (transforms.factor_of(balance, s) for s in (side, 1 - side))
        top = other.max(-1, keepdims=True)
        other, drift = other / top, None if drift is None else drift / top[:, None]
    w = transforms.transformed(matrix, factor, scheme.rotate)
    for _ in range(2 * bool(scheme.smooth or scheme.rotate)):
        hessian = transforms.transformed(hessian, other, scheme.rotate).swapaxes(1, 2)
    if drift is not None:
        halves = None if other is None else other[:, None]
        drift = transforms.transformed(drift, halves, scheme.rotate)
    given = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(w), *x.shape[1:])), given)
    codes, grid = lax.map(
        lambda x: compensate(x[0], x[1], x[2], count, format, x[3], options),
        (w, hessian, drift, given),
    )
    result = assemble(codes, format, grid, Layout.identity(matrix.shape), matrix.dtype)
    return dataclasses.replace(result, balance=factor, rotated=scheme.rotate)


def _balance(weight: Weight, index: Index) -> jax.Array:
    """A part's smoothing factors, as (batch, 1, K). They are 1 if calibration gave it none."""
    (*_, batch, _, k), balance = weight.layout.storage_shape, weight.statics[index].balance
    return jnp.broadcast_to(np.float32(1) if balance is None else balance, (batch, 1, k))


def _prepare(
    weight: Weight, index: Index, matrix: jax.Array, inputs: Inputs | None, options: Options
) -> Any:
    scheme: Any = weight.scheme
    static = weight.given(index)
    if not np.isfinite(np.asarray(matrix)).all():
        raise ValueError("it holds NaN or infinity.")
    batch, _, k = matrix.shape
    if inputs is None:  # Without statistics, every column counts alike.
        inputs = Inputs(np.zeros((batch, k, k), np.float32), 1)
    balance = _balance(weight, index) if scheme.smooth else None
    given = checked(static.grid(weight.side) or Grid(), scheme.formats[weight.side], matrix.shape)
    statistics = inputs.hessian, inputs.drift, inputs.count
    return _compensated(scheme, weight.side, options, matrix, *statistics, given, balance)


def _basis(weight: Weight) -> Basis:
    """A weight's rotation and smoothing factors, as its prepared parts hold them."""
    factors = (transforms.factor_of(_balance(weight, i), weight.side) for i in weight.statics)
    smooth, rotate = weight.precision.smooth, weight.precision.rotate
    return Basis(jnp.stack(list(factors)) if smooth else None, rotate)


def gptq(
    fn: Callable[..., Any],
    precision: Precision,
    params: Any,
    batches: Iterable[Batch],
    *,
    sequential: bool = False,
    mask: Mask | None = None,
    ordered: bool = True,
    clip: bool = True,
    damping: float = 0.01,
    memory: float = 2**30,
    progress: bool = True,
) -> Any:
    """As `quantize_weights`, but each rounding error is made up for by the weights still unrounded.

    The result has the same formats, size and speed. Under `+smooth`, a weight takes the plan's
    smoothing factors if it has them, and else ones calibrated on `batches`.

    Args:
        fn: The function, decorated or not, called as `fn(params, *batch)`.
        precision: What it will be decorated with.
        params: A pytree of weights. It is left as it is.
        batches: Tuples of the other arguments, of any shapes. An iterator is kept in memory only
            if it must be read more than once.
        sequential: Whether each layer sees the inputs of the quantized layers before it, and makes
            up for their error too. One layer's values are then held for all batches at once.
        mask: As in `calibrate`.
        ordered: Whether to round first the columns whose inputs are largest.
        clip: Whether to search, block by block, for a better scale than the one that clips nothing.
        damping: The share of their mean that is added to the inputs' squares. It grows by itself
            where the statistics are singular, and with `sequential`, where the rows are few.
        memory: The bytes of statistics to hold at once, at 4K² for each weight. More weights
            than fit take more passes over the batches, with the same result.
        progress: Whether to show a progress bar, where tqdm is installed.

    Raises:
        ValueError: If a batch brings NaN or infinity to a site, which it names.

    Example:
        >>> layer = lambda p, x: x @ p["w"]
        >>> params, x = {"w": jnp.array([1.4, 1.4, 7.0])}, jnp.array([[1.0, 1.0, 0.0]])
        >>> gptq(layer, "w=int4", params, [(x,)], clip=False)["w"].dequantize().tolist()
        [1.0, 2.0, 7.0]
    """
    for name, value in {"damping": damping, "memory": memory}.items():
        if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
            raise ValueError(f"{name} must be a finite number above 0, but got {value!r}.")
    model = Model.of(fn, precision, mask, progress)
    options = Options(bool(ordered), bool(clip), float(damping))
    stream = each_batch(batches)
    first = next(stream)
    weights = find_weights(model, (params, *first))
    share_outer_scales(weights, model, (params, *first))
    formats = {leaf: weight.format for leaf, weight in weights.items() if weight.format}
    scalar = {i: weights[i] for i, f in formats.items() if not isinstance(f.element, Vectors)}
    parts = [(leaf, index) for leaf, weight in scalar.items() for index in weight.statics]
    unbalanced = [weight for weight in weights.values() if weight.lacks_balance]
    if isinstance(batches, Iterator):
        batches = itertools.chain([first], stream)
        again = sequential or unbalanced or len(_passes(weights, parts, memory)) > 1
        batches = replayable(batches) if again else batches
    # The weights keep these factors, so the function needs only its own plan afterwards.
    if unbalanced:
        found = balancing(model, ties=weights.ties)(params, batches)
        own = found.keys() & {use.name for weight in unbalanced for use in weight.uses}
        model = model.with_statics({name: found[name] for name in own} | {**model.plan.statics})
        for weight in unbalanced:
            weight.read_statics(model.plan)

    leaves = jax.tree.leaves(params, is_prepared)
    done: dict[Part, Any] = {}
    unseen = []

    def finish(part: Part, inputs: Inputs | None) -> None:
        weight, index = weights[part[0]], part[1]
        if inputs is None:
            unseen.append(label(weight.key, index))
        matrix = part_of(weight, leaves[part[0]], index)
        with explained(f"Cannot prepare {weight.key!r} in {weight.precision}: "):
            result = _prepare(weight, index, matrix, inputs, options)
            if not weight.given(index).grid(weight.side):
                result = ranges.held(result, matrix)
        done[part] = jax.block_until_ready(result)
        advance()

    with bars.bar("rounding", len(parts), progress) as advance:
        sweep = Sweep(model, params, scalar, weights.ties, batches) if sequential else None
        reached = set(sweep.order if sweep else ())
        for group in _passes(weights, (part for part in parts if part not in reached), memory):
            gathered = _gathered(model, params, batches, weights, group)
            for part in group:
                finish(part, gathered.pop(part, None))
        if sweep:
            bases = {leaf: _basis(weight) for leaf, weight in scalar.items()}
            for part, inputs in sweep.inputs(bases, done):
                finish(part, inputs)
    ready = {}
    for leaf, weight in scalar.items():
        whole = pieces.joined(weight.layout, [done.pop((leaf, i)) for i in weight.statics])
        if sharding := shards.sharding_of(leaves[leaf]):
            whole = jax.device_put(whole, shards.stored_shardings(whole, sharding))
        ready[leaf] = whole
    if unseen:
        warn(
            f"No batch brought anything but zeros to the weights {some(unseen)}, so their errors "
            "are not compensated. Add batches that reach them."
        )
    if vectors := [weights[leaf].key for leaf in formats if leaf not in scalar]:
        warn(f"The weights {some(vectors)} have vector codebooks, so they are rounded to nearest.")
    return prepared(model, params, weights, ready)
