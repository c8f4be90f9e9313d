"""Warnings that point at the user's own line, and short names for values in messages."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_LIBRARIES = ("jaxquant", "jax", "jaxlib", "contextlib", "functools")
_LONGEST, _SHOWN = 60, 12


def warn(message: str) -> None:
    """Issues a `UserWarning` from the innermost frame outside jaxquant and JAX."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            break
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@contextlib.contextmanager
def explained(before: str, after: str = "") -> Iterator[None]:
    """Puts text around the message of any `ValueError`: where it arose, and what to do."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{before}{error}{after}") from None


def brief(value: object) -> str:
    """Describes `value` for a message: its repr if that is short, else its shape or type."""
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        return f"an array of shape {shape}"
    text = repr(value)
    return text if len(text) <= _LONGEST and "\n" not in text else f"a {type(value).__name__}"


def some(names: Sequence[Any], spell: Callable[[Any], str] = repr) -> str:
    """Lists the first few of many names."""
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return (", ".join(map(spell, names[:_SHOWN])) or "none") + more
