"""Calibrates `+smooth`: one balance for each weight, from the activations that it meets."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxquant.formats import transforms
from jaxquant.formats.static import Static
from jaxquant.interpreter import Found, Product
from jaxquant.plan import Plan, SiteStatic
from jaxquant.ptq.running import Batch, Layer, observe, send
from jaxquant.replacer import prepared_operand
from jaxquant.schemes.quantized import QuantizedScheme


def smooths(plan: Plan) -> bool:
    return any(precision.smooth for _, precision in plan.rules)


def settled(product: Product, side: int, scheme: QuantizedScheme) -> Any:
    """One operand as it was prepared, if it brings a balance that calibration cannot change."""
    part: Any = prepared_operand(product, side, scheme)
    return part if part is not None and scheme.smooth and not part.provisional else None


class _Columns:
    """The largest magnitude in each column of both sides, for each layer."""

    def __init__(self, layers: Layer) -> None:
        self.layers = layers
        self.peaks: np.ndarray | None = None
        self.fixed = True

    def add(self, layer: Layer, lhs: np.ndarray, rhs: np.ndarray) -> None:
        if self.peaks is None:
            self.peaks = np.zeros((*self.layers, 2, *lhs.shape), lhs.dtype)
        self.fixed &= self.peaks[layer].shape[1:] == lhs.shape
        if self.fixed:
            self.peaks[layer] = np.maximum(self.peaks[layer], [lhs, rhs])

    def balance(self) -> np.ndarray | None:
        if self.peaks is None or not self.fixed:
            return None
        return np.asarray(_balance_for(*np.moveaxis(self.peaks, len(self.layers), 0)))


_balance_for = jax.jit(transforms.balance_for)


def find_balances(
    fn: Callable[..., Any],
    plan: Plan,
    params: Any,
    batches: Iterable[Batch],
    shown: bool,
    warn: bool = False,
) -> dict[str, SiteStatic]:
    """The balance of each smoothed site that has one weight. Other sites stay dynamic.

    Sites that share a weight share a balance, since it is folded into that weight.
    """
    by_weight: dict[Any, _Columns] = {}
    by_site: dict[str, _Columns] = {}

    def look(found: Found, product: Product, scheme: QuantizedScheme) -> bool:
        if not scheme.smooth or sum(found.weights) != 1:
            return False
        c, side = product.contraction, found.weights.index(True)
        if settled(product, side, scheme) is not None:
            return False
        key: Any = found.name
        peaks = [
            c.matrix(transforms.column_peaks(x, c.free(i)), i) for i, x in enumerate(product.arrays)
        ]
        if trail := product.matrix_trail(side):
            picks = tuple(i if isinstance(i, int) else None for i in trail.indices)
            key = (trail.leaf, trail.layout, picks, side, found.layers)
        if not trail or len(peaks[0]) == 1:  # A computed weight's batch axes may follow the data.
            peaks = [x.max((0, 1)) for x in peaks]
        columns = by_site[found.name] = by_weight.setdefault(key, _Columns(found.layers))
        send(columns.add, found.layer, *peaks)
        return True

    observe(fn, plan, params, batches, look, "balancing", shown, warn)
    return {
        name: SiteStatic(Static(balance=balance), columns.layers)
        for name, columns in by_site.items()
        if (balance := columns.balance()) is not None
    }
