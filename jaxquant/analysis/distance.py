"""How far one output is from another, leaf by leaf.

>>> native = {"scores": jnp.array([3.0, 4.0, -jnp.inf]), "best": jnp.array([0, 1])}
>>> distances({"scores": jnp.array([3.0, 5.25, -jnp.inf]), "best": jnp.array([0, 0])}, native)
[0.5, 0.25]
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._util.types import PyTree
from jaxquant.tracking.leaves import is_array

# Shorter rows have too little spread to judge by.
_SHORTEST_ROW = 16


def numeric_leaves(tree: PyTree) -> list[Any]:
    arrays = filter(is_array, jax.tree.leaves(tree))
    return [x for x in arrays if x.size and not jnp.issubdtype(x.dtype, jax.dtypes.extended)]


def wide(x: jax.Array) -> jax.Array:
    """At least float32; complex stays complex."""
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def norm(x: jax.Array) -> jax.Array:
    """The Euclidean norm of the finite entries, without overflow or underflow on the way."""
    size = jnp.abs(wide(x))
    size = jnp.where(size < jnp.inf, size, 0)
    info = jnp.finfo(size.dtype)
    unit = jnp.clip(size.max(initial=0), info.tiny, 1 / info.tiny)
    return jnp.sqrt(jnp.square(size / unit).sum()) * unit


def gap(x: jax.Array, native: jax.Array) -> jax.Array:
    """The norm of the difference. Infinite if they differ in an entry that is not finite."""
    difference = wide(x) - wide(native)
    same = (x == native) | (jnp.isnan(x) & jnp.isnan(native))
    return jnp.where((same | jnp.isfinite(difference)).all(), norm(difference), jnp.inf)


def centred(x: jax.Array) -> jax.Array:
    return wide(x) - wide(x).mean(-1, keepdims=True)


def hidden_spread(x: jax.Array) -> jax.Array:
    """The norm of `centred(x)` if the rows' means dwarf it, and otherwise infinity.

    Logits may lie within 5 of -100. An error of 2 then ruins them, yet is 2% of their norm.
    Rows that are all but constant have no spread to speak of.
    """
    size = norm(x)
    if not x.ndim or x.shape[-1] < _SHORTEST_ROW:
        return jnp.full_like(size, jnp.inf)
    spread = norm(centred(x))
    return jnp.where((size / 1000 < spread) & (spread < size / 4), spread, jnp.inf)


@functools.partial(jax.jit, static_argnums=2)
def _distance(x: jax.Array, native: jax.Array, with_spread: bool) -> jax.Array:
    if not jnp.issubdtype(native.dtype, jnp.inexact):
        return (x != native).mean()
    size = gap(x, native)
    error = jnp.where(size == 0, 0, size / norm(native))
    if with_spread and native.ndim:
        return jnp.hypot(error, norm(centred(wide(x) - wide(native))) / hidden_spread(native))
    return error


def distances(output: PyTree, native: PyTree, with_spread: bool = False) -> list[float]:
    """For each array, the relative Euclidean error; for integers, the share that differ.

    `with_spread` adds, in squares, the relative error of any `hidden_spread`.
    """
    pairs = list(zip(numeric_leaves(output), numeric_leaves(native), strict=True))
    if not pairs:
        raise ValueError("The function returns no numbers, so no error can be measured in them.")
    return [float(_distance(x, y, with_spread)) for x, y in pairs]
