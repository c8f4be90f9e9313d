"""Calibrates `+smooth`: each weight's smoothing factors, from the activations that it meets."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats import transforms
from jaxquant.formats.rounding import widen
from jaxquant.formats.static import Static
from jaxquant.interpreter import Product, SiteInfo
from jaxquant.plan import Plan, SiteStatic
from jaxquant.ptq.columns import ROWS, Columns, floored
from jaxquant.ptq.masks import Mask
from jaxquant.ptq.running import Batch, Layer, observing, send
from jaxquant.ptq.sensitivity import curvatures
from jaxquant.replace.operands import prepared_operand
from jaxquant.schemes.quantized import QuantizedScheme


def smooths(plan: Plan) -> bool:
    return any(precision.smooth for _, precision in plan.rules)


def settled(product: Product, side: int, scheme: QuantizedScheme) -> Any:
    """One operand as it was prepared, if calibration cannot change its smoothing factors."""
    part: Any = prepared_operand(product, side, scheme)
    return part if part is not None and scheme.smooth and not part.provisional else None


class _Peaks:
    """The largest magnitude in each column of both sides, for each layer."""

    def __init__(self, layers: Layer) -> None:
        self.layers = layers
        self.clear()

    def clear(self) -> None:
        self.peaks: np.ndarray | None = None
        self.fixed = True

    def add(self, layer: Layer, lhs: np.ndarray, rhs: np.ndarray) -> None:
        if self.peaks is None:
            self.peaks = np.zeros((*self.layers, 2, *lhs.shape), lhs.dtype)
        self.fixed &= self.peaks[layer].shape[1:] == lhs.shape
        if self.fixed:
            self.peaks[layer] = np.maximum(self.peaks[layer], [lhs, rhs])

    @property
    def balance(self) -> np.ndarray | None:
        if self.peaks is None or not self.fixed:
            return None
        lhs, rhs = np.moveaxis(self.peaks, len(self.layers), 0)
        both = (x.astype(lhs.dtype) for x in (floored(lhs, rhs), floored(rhs, lhs)))
        return np.asarray(_balance_for(*both))


class _Search:
    """What one weight has met, in each layer."""

    def __init__(self, layers: Layer, scheme: QuantizedScheme, side: int, static: bool) -> None:
        self.layers, self._how = layers, (scheme, side, static)
        self.clear()

    def clear(self) -> None:
        vars(self).pop("balance", None)
        self._seen: dict[Layer, Columns] = collections.defaultdict(Columns)
        self._shapes: set[tuple[int, int]] = set()

    def add(self, layer: Layer, x: np.ndarray, *weight: np.ndarray) -> None:
        self._shapes.add((len(x), x.shape[2]))
        if len(self._shapes) == 1:
            self._seen[layer].add(x, *weight)

    def weigh(self, curvatures: dict[Layer, np.ndarray]) -> None:
        for layer, seen in self._seen.items():
            seen.curvature = seen.curvature + curvatures.get(layer, 0)

    @functools.cached_property
    def balance(self) -> np.ndarray | None:
        if len(self._shapes) != 1:
            return None
        found = {layer: seen.balance(*self._how) for layer, seen in self._seen.items()}
        some = next(iter(found.values()))
        each = [found.get(layer, np.ones_like(some)) for layer in np.ndindex(*self.layers)]
        return np.reshape(each, (*self.layers, *(some.shape if len(some) > 1 else some.shape[2:])))


def _outline(w: jax.Array) -> tuple[jax.Array, ...]:
    """As `Columns.weight`, from (batch, rows, K)."""
    peaks = transforms.column_peaks(w)
    sizes = peaks * jnp.sqrt(jnp.square(w / jnp.where(peaks > 0, peaks, 1)).mean(1, keepdims=True))
    rows = np.linspace(0, w.shape[1] - 1, min(ROWS, w.shape[1])).astype(np.int32)
    return peaks, sizes, w[:, rows]


_balance_for = jax.jit(transforms.balance_for)


def balancing(
    fn: Callable[..., Any],
    plan: Plan,
    shown: bool,
    warn: bool = False,
    *,
    mask: Mask | None = None,
    static: bool = False,
    loss: str | None = None,
) -> Callable[[Any, Iterable[Batch]], dict[str, SiteStatic]]:
    """Gives a function of params and batches that finds each smoothed site's smoothing factors.

    Products of two weights get none. Further calls with the same shapes compile nothing.

    A weight's is searched for the least error, with `static` or dynamic scales for its activations.
    With a `loss`, each column's error counts as much as it would at the function's output.
    Sites that share a weight share factors, since those are folded into that weight. Attention's
    scores, the product before one of softmax weights, get one for all heads. Any other product of
    two activations gets ones: its K may vary, and dynamic factors would couple its rows.
    """
    by_weight: dict[Any, _Search] = {}
    by_site: dict[str, Any] = {}
    unweighted: list[str] = []
    scores: set[str] = set()

    def look(info: SiteInfo, product: Product, scheme: QuantizedScheme) -> bool:
        c = product.contraction
        if unweighted and sum(info.softmax) == 1:
            scores.add(unweighted[-1])
        if scheme.smooth and not any(info.weights):
            unweighted.append(info.name)
            both = (transforms.column_peaks(x, c.free(i)) for i, x in enumerate(product.arrays))
            columns = by_site.setdefault(info.name, _Peaks(info.layers))
            send(columns.add, info.layer, *(c.matrix(x, i).max((0, 1)) for i, x in enumerate(both)))
            return True
        if not scheme.smooth or sum(info.weights) != 1:
            return False
        side = info.weights.index(True)
        if settled(product, side, scheme) is not None:
            return False
        key: Any = info.name
        w, x = (widen(c.matrix(product.arrays[i], i)) for i in (side, 1 - side))
        if access := product.weight_access(side):
            picks = tuple(i if isinstance(i, int) else None for i in access.indices)
            key = (access.leaf, access.layout, picks, side, info.layers)
        # The batch axes of a computed weight, or of gathered experts, may follow the data.
        if not access or product.matrix_access(side) is None:
            w, x = w.reshape(1, -1, c.k), x.reshape(1, -1, c.k)
        search = by_weight.setdefault(key, _Search(info.layers, scheme, side, static))
        by_site[info.name] = search
        send(search.add, info.layer, x, *_outline(w))
        return True

    observe = observing(fn, plan, look, "balancing", shown, warn, mask=mask)

    def find(params: Any, batches: Iterable[Batch]) -> dict[str, SiteStatic]:
        for statistics in by_site.values():
            statistics.clear()
        observe(params, batches)
        if loss and by_weight:
            for name, each in curvatures(fn, plan, params, batches, loss, shown, mask).items():
                if isinstance(by_site.get(name), _Search):
                    by_site[name].weigh(each)
        balances = {name: columns.balance for name, columns in by_site.items()}
        for name in unweighted:
            if name not in scores or balances[name] is None:
                balances[name] = np.ones((*by_site[name].layers, 1), np.float32)
        return {
            name: SiteStatic(Static(balance=balance), by_site[name].layers)
            for name, balance in balances.items()
            if balance is not None
        }

    return find
