"""Warnings that point at the user's own line."""

import inspect
import warnings

_LIBRARIES = ("jaxquant", "jax", "jaxlib", "contextlib", "functools")


def warn(message: str) -> None:
    """Issues a `UserWarning` from the innermost frame outside jaxquant and JAX."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            break
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
