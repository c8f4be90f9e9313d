"""Puts a transformed function under `jax.jit`, keeping the way the original is called.

A jitted function keeps its own static arguments, donation and compiler options. For any other
function, arrays are traced and all other leaves are static. As with `jax.jit`, what a function
reads from its closure is fixed when it is traced.
"""

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxquant._util.warnings import warn
from jaxquant.interpreter.staging import objects, updates
from jaxquant.jaxprs import compat
from jaxquant.tracking.leaves import Skeleton, split

# Runs under the trace: (function to interpret, its arguments, its keyword arguments) -> result.
Body = Callable[[Callable[..., Any], Sequence[Any], dict[str, Any]], Any]


class _Trace:
    """The compiled function for one structure of arguments. It keeps no plain object alive.

    Attributes:
        calls: The skeletons of the calls that are running. Any of them serves to trace with.
        watches: Weak references that evict this trace when one of its plain objects is freed.
        arrays: The arrays inside plain objects, which the trace holds as constants.
        owners: The arguments' pytree structure, and the ids of the plain objects in it.
    """

    def __init__(self, fn: Callable[..., Any], body: Body, arrays: Any, owners: Any) -> None:
        self.calls = calls = weakref.WeakSet[Skeleton]()
        self.watches: list[weakref.ref[Any]] = []
        self.arrays, self.owners = arrays, owners

        def run(*arrays: Any) -> Any:
            args, kwargs = next(iter(calls)).fill(arrays)
            with objects.no_leaks(fn, (args, kwargs)):
                return split(body(updates.watching(fn), args, kwargs))

        run.__name__ = run.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
        self.jitted = jax.jit(run)


class _Staged:
    """A function that is not jitted, compiled once for each structure of its arguments."""

    def __init__(self, fn: Callable[..., Any], body: Body) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._body = fn, body
        self._traces: dict[Any, _Trace] = {}
        self._floats: dict[Any, set[str]] = {}

    def compiled_for(self, /, *args: Any, **kwargs: Any) -> tuple[Any, list[Any], Skeleton]:
        """The jitted function, its arguments, and what to keep alive while it is called."""
        arrays, skeleton = split((args, kwargs))
        leaves = objects.Fingerprint(skeleton.rest)
        key, traces = (skeleton.tree, leaves.key), self._traces
        try:
            trace = traces.get(key)
        except TypeError:  # Nothing tells whether an unhashable leaf has changed.
            trace = key = None  # type: ignore[assignment]
        if trace is None:
            owners = skeleton.tree, *map(id, leaves.objects)
            trace = _Trace(self._fn, self._body, leaves.arrays, owners)
            if key is not None:
                self._make_room(trace)
                traces[key] = trace
                for x in leaves.objects:
                    trace.watches.append(weakref.ref(x, lambda _: traces.pop(key, None)))
                self._watch_floats(skeleton)
        trace.calls.add(skeleton)
        return trace.jitted, arrays, skeleton

    def _make_room(self, new: _Trace) -> None:
        """Evicts traces whose captured arrays were replaced, and the oldest of a full cache."""
        for key, old in list(self._traces.items()):
            replaced = old.owners == new.owners and old.arrays.keys() - new.arrays.keys()
            if replaced or len(self._traces) >= _MAX_TRACES:
                self._traces.pop(key, None)

    def _watch_floats(self, skeleton: Skeleton) -> None:
        """Warns, once, if changing values of a Python float argument keep forcing compilation."""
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
        compiled, arrays, _alive = self.compiled_for(*args, **kwargs)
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

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As for a jitted function; every leaf is traced."""
        return jax.jit(self).eval_shape(*args, **kwargs)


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
        with objects.no_leaks(fn, (args, kwargs)):
            return body(nested, args, kwargs)

    return jax.jit(run, **options)


def trace_only(fn: Callable[..., Any], body: Body, /, *args: Any, **kwargs: Any) -> Any:
    """Traces `staged(fn, body)`, as `jax.jit(f).trace` does. Arrays may be `ShapeDtypeStruct`s."""
    function = staged(fn, body)
    with jax.disable_jit(False):
        if isinstance(function, _Staged):
            compiled, arrays, _alive = function.compiled_for(*args, **kwargs)
            return compiled.trace(*arrays)
        return function.trace(*args, **kwargs)
