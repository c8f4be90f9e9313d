"""Puts a transformed function under `jax.jit`, keeping the way the original is called.

A jitted function keeps its own static arguments, donation and compiler options. For any other
function, arrays are traced and all other leaves are static. As with `jax.jit`, what a function
reads from its closure is fixed when it is traced.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxquant.interpreter import compat, updates
from jaxquant.interpreter.leaves import Skeleton, split
from jaxquant.notices import warn

# Runs under the trace: (function to interpret, its arguments, its keyword arguments) -> result.
Body = Callable[[Callable[..., Any], Sequence[Any], dict[str, Any]], Any]


def _fingerprint(leaf: Any) -> Any:
    """What must be equal for a static leaf to reuse a trace."""
    kind = type(leaf)
    if kind in (float, complex):
        return kind, repr(leaf)  # -0.0 is not 0.0, and NaN is NaN.
    if kind.__hash__ is object.__hash__ and hasattr(leaf, "__dict__"):
        # An object known only by its identity may have been given new attributes.
        return leaf, tuple(map(_Same, vars(leaf).values()))
    return kind, leaf


class _Same:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


class _Staged:
    """A function that is not jitted, compiled once for each structure of its arguments."""

    def __init__(self, fn: Callable[..., Any], body: Body) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._body = fn, body
        self._compiled: dict[Any, Any] = {}
        self._floats: dict[Any, set[str]] = {}

    def _jit(self, skeleton: Skeleton) -> Any:
        def run(*arrays: Any) -> Any:
            return split(self._body(updates.watching(self._fn), *skeleton.fill(arrays)))

        run.__name__ = run.__qualname__ = getattr(self._fn, "__name__", type(self._fn).__name__)
        return jax.jit(run)

    def compiled_for(self, /, *args: Any, **kwargs: Any) -> tuple[Any, list[Any]]:
        arrays, skeleton = split((args, kwargs))
        key = (skeleton.tree, *((i, _fingerprint(x)) for i, x in skeleton.rest.items()))
        try:
            compiled = self._compiled.get(key)
        except TypeError:  # Nothing tells whether an unhashable leaf has changed.
            return self._jit(skeleton), arrays
        if compiled is None:
            if len(self._compiled) >= _MAX_TRACES:
                self._compiled.pop(next(iter(self._compiled)), None)
            compiled = self._compiled[key] = self._jit(skeleton)
            self._watch_floats(skeleton)
        return compiled, arrays

    def _watch_floats(self, skeleton: Skeleton) -> None:
        """Warns, once, of a Python float that has had the function compiled again and again."""
        for i, x in skeleton.rest.items():
            if type(x) not in (float, complex):
                continue
            seen = self._floats.setdefault((skeleton.tree, i), set())
            if len(seen) == _FEW_VALUES:
                continue
            seen.add(repr(x))
            if len(seen) == _FEW_VALUES:
                warn(
                    f"{getattr(self._fn, '__name__', 'This function')} is compiled again for each "
                    f"value of a Python {type(x).__name__} argument, now {x!r}, as all that is no "
                    "array is static. Pass it as an array, jnp.asarray(x), to compile once."
                )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compiled, arrays = self.compiled_for(*args, **kwargs)
        outputs, skeleton = compiled(*arrays)
        result, changes = skeleton.fill(outputs)
        if changes:
            updates.write_back((args, kwargs), changes)
        return result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """As for a jitted function; every leaf is traced."""
        return jax.jit(self).trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """As for a jitted function; every leaf is traced."""
        return self.trace(*args, **kwargs).lower()


# Bounds the memory held for a function called with ever new static values.
_MAX_TRACES = 256
_FEW_VALUES = 4


def staged(fn: Callable[..., Any], body: Body) -> Any:
    """Returns a compiled function that is called as `fn` is, and runs `body`.

    `body` must interpret the function that it is handed, which stands for `fn`, and return its
    result. To return more, use a function that returns more, or a callback.
    """
    if not callable(fn):
        raise TypeError(f"Expected a function to transform, but got {type(fn).__name__}: {fn!r}.")
    jitted = compat.split_jit(fn)
    if jitted is None:
        return _Staged(fn, body)
    nested, options = jitted

    @functools.wraps(fn, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        return body(nested, args, kwargs)

    return jax.jit(run, **options)


def trace_only(fn: Callable[..., Any], body: Body, /, *args: Any, **kwargs: Any) -> None:
    """Traces `staged(fn, body)` for what `body` records. Arrays may be `ShapeDtypeStruct`s."""
    function = staged(fn, body)
    with jax.disable_jit(False):
        if isinstance(function, _Staged):
            compiled, arrays = function.compiled_for(*args, **kwargs)
            compiled.trace(*arrays)
        else:
            function.trace(*args, **kwargs)
