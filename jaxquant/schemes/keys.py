"""Random keys for stochastic rounding, which are passed as raw Threefry key data."""

from typing import Any

import jax


def wrapped(key: jax.Array) -> jax.Array:
    """The JAX key that has this data."""
    return jax.random.wrap_key_data(key, impl="threefry2x32")


def fold(key: jax.Array | None, number: Any) -> jax.Array | None:
    """An independent key for each number."""
    return None if key is None else jax.random.key_data(jax.random.fold_in(wrapped(key), number))
