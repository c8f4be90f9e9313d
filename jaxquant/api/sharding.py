"""Puts loaded arrays on a mesh, and saves from one, which may span several processes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding

from jaxquant._util.types import PyTree
from jaxquant.formats import shards
from jaxquant.formats.prepared import Prepared


def shardings_of(model: PyTree) -> tuple[Sharding | None, ...]:
    """The sharding of each of a leaf's arrays, or None for one that nobody placed."""
    return tuple(
        getattr(x, "sharding", None) if getattr(x, "committed", True) else None
        for x in jax.tree.leaves(model)
    )


def _put(x: jax.Array | np.ndarray, sharding: Sharding | None) -> jax.Array | np.ndarray:
    if isinstance(x, jax.Array):
        return jax.device_put(x, sharding) if sharding else x
    if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
        return x  # Without 64-bit types JAX would round it, so it stays in NumPy.
    if sharding is None:
        return jnp.asarray(x)
    return jax.make_array_from_callback(x.shape, sharding, lambda at: np.array(x[at]), x.dtype)


def placed(x: PyTree, model: PyTree) -> PyTree:
    """An array or a `Prepared` on the host, put where `model` lies. Devices get only their shards.

    `model` has the same arrays, or is the float array that `x` stands for.
    """
    (arrays, tree), own = jax.tree.flatten(x), list(shardings_of(model))
    if getattr(model, "shape", None) != x.shape:
        own = [None] * len(arrays)
    elif len({tree, jax.tree.structure(model)}) > 1:
        sharding = own[0]
        if isinstance(model, Prepared) and isinstance(sharding, jax.NamedSharding):
            sharding = shards.original_sharding(model.layout, sharding)
        if isinstance(x, Prepared) and isinstance(sharding, jax.NamedSharding):
            own = jax.tree.leaves(shards.stored_shardings(x, sharding))
        else:
            own = [sharding] * len(arrays)
    return jax.tree.unflatten(tree, map(_put, arrays, map(_on_devices, own)))


def _on_devices(sharding: Any) -> Sharding | None:
    """Binds a sharding that names no devices, as from `jax.eval_shape`, to the mesh in use."""
    if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return sharding
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else sharding.update(mesh=mesh)


def once(write: Callable[[], None]) -> None:
    """The first process writes, and the others wait for it, and fail if it does."""
    done: Any = np.False_
    try:
        if jax.process_index() == 0:
            write()
            done = np.True_
    finally:
        done = multihost_utils.broadcast_one_to_all(done)
    if not done:
        raise OSError("Process 0 could not write the file. Its error says why.")
