"""Finds the uses of a weight other than products, such as embedding lookups.

That tells which tables are only looked up, and why a weight has to stay a float.
"""

import collections
from collections.abc import Sequence
from typing import Any

from jax.extend import source_info_util

from jaxquant._util import tables
from jaxquant._util.warnings import some
from jaxquant.interpreter import Access
from jaxquant.jaxprs.compat import Equation
from jaxquant.jaxprs.primitives import FORWARDING, MOVING

# A leaf with fewer entries, or with one axis, is not worth a warning.
_LARGE = 2**16


def is_large(leaf: Any) -> bool:
    shape, dtype = getattr(leaf, "shape", ()), getattr(leaf, "dtype", None)
    return len(shape) > 1 and leaf.size >= _LARGE and "float" in str(dtype)


def _is_looked_up(access: Access) -> bool:
    """Whether a value holds whole rows of its source, which were taken by their indices."""
    cut = access.cut
    while cut and cut.parent.cut:
        cut = cut.parent.cut
    if cut is None or cut.kind != "take" or len(cut.parent.layout.shape) < 2:
        return False
    digits = cut.parent.layout.axes[len(cut.parent.indices) + cut.axis]
    return all(stride >= cut.parent.layout.shape[-1] for _, stride in digits)


class Leftovers:
    """A `Watcher` for one trace. It finds the leaves that are `looked_up`, as embeddings are.

    `others` has, for each leaf, the first computation on it, or on a part that is no lookup.
    """

    def __init__(self) -> None:
        self.looked_up: set[int] = set()
        self.others: dict[int, str] = {}

    def __call__(
        self, eqn: Equation, operands: Sequence[Access | None], results: Sequence[Access | None]
    ) -> None:
        name = eqn.primitive.name
        self.looked_up.update(t.leaf for t in results if t and _is_looked_up(t))
        if name in MOVING | FORWARDING and all(results):
            return
        for access in operands:
            if access and not _is_looked_up(access):
                place = tables.place(source_info_util.summarize(eqn.source_info))
                self.others.setdefault(access.leaf, f"it goes into {name} at {place}")

    def is_table(self, leaf: int) -> bool:
        return leaf in self.looked_up and leaf not in self.others

    def reason(self, leaf: int) -> str:
        """Why a leaf that no site contracts stays a float."""
        if self.is_table(leaf):
            return "it is only looked up, and the plan names no format as lookups="
        return self.others.get(leaf, "no product uses it")


def listed(reasons: dict[str, str]) -> str:
    """The keys that have each reason, for a message."""
    groups = collections.defaultdict(list)
    for key, reason in reasons.items():
        groups[reason].append(key)
    return "; ".join(f"{some(keys)} ({reason})" for reason, keys in groups.items())
