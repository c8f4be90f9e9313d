"""How far one output is from another, leaf by leaf.

>>> native = {"scores": jnp.array([3.0, 4.0, -jnp.inf]), "best": jnp.array([0, 1])}
>>> distances({"scores": jnp.array([3.0, 5.25, -jnp.inf]), "best": jnp.array([0, 0])}, native)
[0.5, 0.25]
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.interpreter.leaves import is_array


def numeric_leaves(tree: Any) -> list[Any]:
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


@jax.jit
def _distance(x: jax.Array, native: jax.Array) -> jax.Array:
    if not jnp.issubdtype(native.dtype, jnp.inexact):
        return (x != native).mean()
    size = gap(x, native)
    return jnp.where(size == 0, 0, size / norm(native))


def distances(output: Any, native: Any) -> list[float]:
    """For each array, the relative Euclidean error; for integers, the share that differ."""
    pairs = list(zip(numeric_leaves(output), numeric_leaves(native), strict=True))
    if not pairs:
        raise ValueError("The function returns no numbers, so no error can be measured in them.")
    return [float(_distance(x, y)) for x, y in pairs]
