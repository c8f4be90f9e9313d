"""Splits a pytree into its arrays, which are traced, and the rest, which is static."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxquant._util.types import PyTree
from jaxquant.formats.prepared import Prepared
from jaxquant.jaxprs import compat

_ARRAYS = (jax.Array, jax.Ref, jax.ShapeDtypeStruct)


def is_array(leaf: object) -> bool:
    """Whether a leaf is a JAX array or a numeric NumPy array or scalar."""
    if isinstance(leaf, jax.core.Tracer):
        return compat.is_alive(leaf)  # An earlier call under `grad` may have left one in a dict.
    if isinstance(leaf, _ARRAYS):
        return True
    if not hasattr(leaf, "__array__") or not hasattr(leaf, "dtype") or isinstance(leaf, type):
        return False
    return isinstance(leaf.dtype, np.dtype) and (
        leaf.dtype == np.bool_ or jax.dtypes.issubdtype(leaf.dtype, np.number)
    )


def is_prepared(node: object) -> bool:
    return isinstance(node, Prepared)


def key_path(path: Sequence[Any]) -> str:
    """Spells a pytree key path as `layers/1/weight`."""
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree without its arrays. `rest` holds the static leaves, by their flat position."""

    tree: PyTreeDef
    rest: dict[int, object]

    def fill(self, arrays: Sequence[object]) -> PyTree:
        if not self.rest:
            return self.tree.unflatten(arrays)
        given, positions = iter(arrays), range(self.tree.num_leaves)
        return self.tree.unflatten(
            self.rest[i] if i in self.rest else next(given) for i in positions
        )


def split(
    tree: PyTree,
    traced: Callable[[object], bool] = is_array,
    is_leaf: Callable[[object], bool] | None = None,
) -> tuple[list[Any], Skeleton]:
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    # Concrete arrays are skipped by type, since a model has many leaves and this runs on each call.
    doubtful = {kind for kind in set(map(type, leaves)) if kind.__name__ != "ArrayImpl"}
    if not doubtful:
        return leaves, Skeleton(structure, {})
    rest = {i: x for i, x in enumerate(leaves) if type(x) in doubtful and not traced(x)}
    return [x for i, x in enumerate(leaves) if i not in rest], Skeleton(structure, rest)
