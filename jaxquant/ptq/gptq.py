"""Prepares weights with error compensation, from the inputs that each one meets."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant import progress as bars
from jaxquant.formats import Grid, QArray, Vectors, transforms
from jaxquant.formats.floats import invert, split
from jaxquant.formats.grid import checked
from jaxquant.formats.layout import Layout
from jaxquant.formats.qarray import assemble
from jaxquant.formats.rounding import widen
from jaxquant.formats.static import Static
from jaxquant.interpreter import Found, Product
from jaxquant.interpreter.leaves import is_prepared
from jaxquant.notices import warn
from jaxquant.plan import Precision
from jaxquant.ptq.compensation import Options, compensate
from jaxquant.ptq.running import Batch, each_batch, label, observe, replayable, send
from jaxquant.ptq.uses import Index, Weight, find_weights
from jaxquant.ptq.weights import completed
from jaxquant.replacer import some
from jaxquant.schemes.quantized import QuantizedScheme
from jaxquant.transform import plan_for, undecorated

# A leaf's position among the parameters, and an entry of its stack.
Part = tuple[int, Index]


@dataclasses.dataclass
class _Inputs:
    """What one part has been multiplied with.

    Attributes:
        hessian: `XᵀX / unit²`, as (batch, K, K). The unit keeps the squares within range.
        peaks: The largest magnitude of each column, as (batch, 1, K).
    """

    hessian: np.ndarray
    peaks: np.ndarray
    unit: float

    def add(self, other: "_Inputs") -> None:
        if other.unit > self.unit:
            self.hessian *= (self.unit / other.unit) ** 2
            self.unit = other.unit
        ratio = (other.unit / self.unit) ** 2
        self.hessian += other.hessian if ratio == 1 else other.hessian * ratio
        self.peaks = np.maximum(self.peaks, other.peaks)


class _Gatherer:
    """A `Look` that sums the inputs of some parts, over all sites that take them."""

    def __init__(self, weights: dict[int, Weight], parts: Sequence[Part]) -> None:
        self.weights, self.inputs = weights, dict[Part, _Inputs]()
        self.wanted = {leaf: np.zeros(weights[leaf].layout.stored[:-3], bool) for leaf, _ in parts}
        for leaf, index in parts:
            self.wanted[leaf][index] = True

    def __call__(self, found: Found, product: Product, scheme: QuantizedScheme) -> bool:
        looked = False
        for side in (0, 1):
            trail = product.weight_trail(side)
            if trail is None or trail.leaf not in self.wanted:
                continue
            if trail.layout != self.weights[trail.leaf].layout:
                continue
            x = product.contraction.matrix(product.arrays[1 - side], 1 - side)
            if not any(map(jnp.ndim, trail.indices)):
                self._report_if_wanted(trail.leaf, (trail.indices, x))
            elif trail.shape[0] == 1:  # Gathered experts, one for each entry of the batch.
                each = tuple(jnp.broadcast_to(i, len(x)) for i in trail.indices)
                lax.map(functools.partial(self._report_if_wanted, trail.leaf), (each, x[:, None]))
            looked = True
        return looked

    def _report_if_wanted(self, leaf: int, seen: tuple[tuple[Any, ...], jax.Array]) -> None:
        report = functools.partial(self._report, leaf, *seen)
        if self.wanted[leaf].all():
            report()
        else:
            lax.cond(jnp.asarray(self.wanted[leaf])[seen[0]], report, lambda: None)

    def _report(self, leaf: int, indices: Sequence[Any], x: jax.Array) -> None:
        peaks = transforms.column_peaks(x)
        unit = split(peaks.max()).coarse
        x = widen(x) * invert(unit)
        hessian = jnp.einsum("bmi,bmj->bij", x, x, precision=lax.Precision.HIGHEST)
        send(functools.partial(self._receive, leaf), indices, hessian, peaks, unit)

    def _receive(self, leaf: int, index: Index, hessian: Any, peaks: Any, unit: Any) -> None:
        if not peaks.any():
            return
        if (leaf, index) in self.inputs:
            self.inputs[leaf, index].add(_Inputs(hessian, peaks, float(unit)))
        else:
            self.inputs[leaf, index] = _Inputs(hessian.copy(), peaks.copy(), float(unit))


def _compensable(weight: Weight) -> bool:
    scheme = weight.scheme
    format = scheme.formats[weight.side] if isinstance(scheme, QuantizedScheme) else None
    return format is not None and not isinstance(format.element, Vectors)


def _passes(weights: dict[int, Weight], memory: float) -> list[list[Part]]:
    """Deals the parts into groups whose statistics fit in `memory` bytes, or hold one part."""
    groups: list[list[Part]] = []
    used = math.inf
    for leaf, weight in weights.items():
        *stack, batch, _, k = weight.layout.stored
        size = 4 * batch * k * k * _compensable(weight)
        for index in np.ndindex(*stack):
            if not groups or (used and used + size > memory):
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
    given: Grid,
    balance: jax.Array | None,
) -> QArray:
    """As `scheme.prepare`, for a matrix of shape (batch, rows, K)."""
    format, factor, other = scheme.formats[side], None, None
    assert format is not None
    if balance is not None:
        balance = jnp.broadcast_to(balance, (len(matrix), 1, matrix.shape[2]))
        factor, other = (transforms.factor_of(balance, s) for s in (side, 1 - side))
        other = other / other.max(-1, keepdims=True)
    w = transforms.transformed(matrix, factor, scheme.rotate)
    for _ in range(2 * (scheme.smooth or scheme.rotate)):
        hessian = transforms.transformed(hessian, other, scheme.rotate).swapaxes(1, 2)
    given = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(w), *x.shape[1:])), given)
    codes, grid = lax.map(
        lambda x: compensate(x[0], x[1], format, x[2], options), (w, hessian, given)
    )
    result = assemble(codes, format, grid, Layout.identity(matrix.shape), matrix.dtype)
    return dataclasses.replace(result, balance=factor, rotated=scheme.rotate)


def _prepare(
    weight: Weight, matrix: jax.Array, static: Static, inputs: _Inputs | None, options: Options
) -> Any:
    scheme: Any = weight.scheme
    if not _compensable(weight):
        return scheme.prepare(matrix, weight.side, static)
    if not np.isfinite(np.asarray(matrix)).all():
        raise ValueError("it holds NaN or infinity.")
    batch, _, k = matrix.shape
    if inputs is None:  # Without statistics, every column counts alike.
        inputs = _Inputs(np.zeros((batch, k, k), np.float32), np.ones((batch, 1, k), np.float32), 1)
    balance = static.balance if scheme.smooth else None
    if scheme.smooth and balance is None:
        peaks: list[Any] = [inputs.peaks, transforms.column_peaks(matrix)]
        balance = transforms.balance_for(peaks[1 - weight.side], peaks[weight.side])
    given = checked(static.grid(weight.side) or Grid(), scheme.formats[weight.side], matrix.shape)
    return _compensated(scheme, weight.side, options, matrix, inputs.hessian, given, balance)


def gptq(
    fn: Callable[..., Any],
    precision: Precision,
    params: Any,
    batches: Iterable[Batch],
    *,
    ordered: bool = True,
    clip: bool = True,
    damping: float = 0.01,
    memory: float = 2**30,
    progress: bool = True,
) -> Any:
    """As `quantize_weights`, but each rounding error is made up for by the weights still unrounded.

    The result has the same formats, size and speed. Under `+smooth`, a weight takes the plan's
    calibrated balance if there is one, and else one calibrated on `batches`.

    Args:
        fn: The function, decorated or not, called as `fn(params, *batch)`.
        precision: What it will be decorated with.
        params: A pytree of weights. It is left as it is.
        batches: Tuples of the other arguments, of any shapes. An iterator is kept in memory only
            if it must be read more than once.
        ordered: Whether to round first the columns whose inputs are largest.
        clip: Whether to search, block by block, for a better scale than the one that clips nothing.
        damping: The share of their mean that is added to the inputs' squares. It grows by itself
            where the statistics are singular.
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
    plan, fn = plan_for(fn, precision), undecorated(fn)
    options = Options(bool(ordered), bool(clip), float(damping))
    stream = each_batch(batches)
    first = next(stream)
    weights = find_weights(fn, plan, params, *first)
    passes = _passes(weights, memory)
    if isinstance(batches, Iterator):
        batches = itertools.chain([first], stream)
        batches = replayable(batches) if len(passes) > 1 else batches

    leaves, tree = jax.tree.flatten(params, is_prepared)
    matrices = {leaf: weight.parts(leaves[leaf]) for leaf, weight in weights.items()}
    done: dict[int, list[Any]] = {leaf: [] for leaf in weights}
    unseen = []
    with bars.bar("rounding", sum(map(len, passes)), progress) as advance:
        for group in passes:
            gatherer = _Gatherer(weights, [p for p in group if _compensable(weights[p[0]])])
            if gatherer.wanted:
                observe(fn, plan, params, batches, gatherer, "gathering", progress)
            for leaf, index in group:
                weight, inputs = weights[leaf], gatherer.inputs.pop((leaf, index), None)
                if inputs is None and _compensable(weight):
                    unseen.append(label(weight.key, index))
                try:
                    static = weight.static(plan, index) or Static()
                    part = _prepare(weight, next(matrices[leaf])[1], static, inputs, options)
                except ValueError as error:
                    raise ValueError(
                        f"Cannot prepare {weight.key!r} in {weight.precision}: {error}"
                    ) from None
                done[leaf].append(jax.block_until_ready(part))
                if len(done[leaf]) == math.prod(weight.layout.stored[:-3]):
                    leaves[leaf] = weight.assemble(done.pop(leaf))
                    del matrices[leaf]
                advance()
    if unseen:
        warn(
            f"No batch brought anything but zeros to the weights {some(unseen)}, so their errors "
            "are not compensated. Add batches that reach them."
        )
    quantized = (w for w in weights.values() if isinstance(w.scheme, QuantizedScheme))
    if vectors := [w.key for w in quantized if not _compensable(w)]:
        warn(f"The weights {some(vectors)} have vector codebooks, so they are rounded to nearest.")
    return jax.tree.unflatten(tree, completed(leaves, weights, plan))
