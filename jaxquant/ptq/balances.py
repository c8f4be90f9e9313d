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
    """The balance of each smoothed site, but for products of two weights.

    Sites that share a weight share a balance, since it is folded into that weight. Attention's
    scores, the product before one of softmax weights, get one for all heads. Any other product of
    two activations gets ones: its K may vary, and a dynamic balance would couple its rows.
    """
    by_weight: dict[Any, _Columns] = {}
    by_site: dict[str, _Columns] = {}
    unweighted: list[str] = []
    scores: set[str] = set()

    def look(found: Found, product: Product, scheme: QuantizedScheme) -> bool:
        c = product.contraction
        if unweighted and sum(found.softmax) == 1:
            scores.add(unweighted[-1])
        if scheme.smooth and not any(found.weights):
            unweighted.append(found.name)
            both = (transforms.column_peaks(x, c.free(i)) for i, x in enumerate(product.arrays))
            columns = by_site.setdefault(found.name, _Columns(found.layers))
            send(
                columns.add, found.layer, *(c.matrix(x, i).max((0, 1)) for i, x in enumerate(both))
            )
            return True
        if not scheme.smooth or sum(found.weights) != 1:
            return False
        side = found.weights.index(True)
        if settled(product, side, scheme) is not None:
            return False
        key: Any = found.name
        peaks = [
            c.matrix(transforms.column_peaks(x, c.free(i)), i) for i, x in enumerate(product.arrays)
        ]
        if trail := product.weight_trail(side):
            picks = tuple(i if isinstance(i, int) else None for i in trail.indices)
            key = (trail.leaf, trail.layout, picks, side, found.layers)
        # The batch axes of a computed weight, or of gathered experts, may follow the data.
        if not trail or len(peaks[0]) == 1 or product.matrix_trail(side) is None:
            peaks = [x.max((0, 1)) for x in peaks]
        columns = by_site[found.name] = by_weight.setdefault(key, _Columns(found.layers))
        send(columns.add, found.layer, *peaks)
        return True

    observe(fn, plan, params, batches, look, "balancing", shown, warn)
    balances = {name: columns.balance() for name, columns in by_site.items()}
    for name in unweighted:
        if name not in scores or balances[name] is None:
            balances[name] = np.ones((*by_site[name].layers, 1), np.float32)
    return {
        name: SiteStatic(Static(balance=balance), by_site[name].layers)
        for name, balance in balances.items()
        if balance is not None
    }
