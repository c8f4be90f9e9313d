"""Warns where JAX cuts 64-bit NumPy inputs to 32 bits before a precise product sees them."""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxquant.notices import warn


def warn_of_narrowing(arguments: Any, name: str) -> None:
    """Looks through a pytree of the arguments that a function of this name was given."""
    if jax.config.read("jax_enable_x64"):
        return
    for x in jax.tree.leaves(arguments):
        if isinstance(x, np.ndarray) and x.dtype in (np.float64, np.complex128):
            warn(
                f"{name} was given a {x.dtype} NumPy array, but 64-bit types are off, so JAX cuts "
                f"it to {jax.dtypes.canonicalize_dtype(x.dtype)} before any product. Call "
                "jax.config.update('jax_enable_x64', True) first, or cast the array yourself."
            )
            return


class Watched:
    """A compiled function, whose arguments are looked at before JAX converts them."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn: Any = fn

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        warn_of_narrowing((args, kwargs), getattr(self._fn, "__name__", "An emulated function"))
        return self._fn(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_fn"), name)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._fn.trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._fn.lower(*args, **kwargs)
