"""Caches traces safely for *plain objects*: arguments that are not pytrees, but may hold arrays.

A trace holds those arrays as constants. So it is valid only while the object holds the same ones,
it must not outlive the object, and the function must leave no traced value in the object.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import inspect
import sys
import types
import zlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from jaxquant.formats.prepared import Prepared
from jaxquant.jaxprs.fingerprints import hashable

_EXACT = frozenset({type(None), bool, int, str, bytes})
_ARRAYS = (jax.Array, jax.core.Tracer, jax.Ref, np.ndarray, Prepared)
_SEQUENCES = (list, tuple, collections.deque)
# What these libraries keep in their objects, such as a logger's handlers, is not the model's.
_LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "jaxquant", "numpy"}
_HOLDERS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)


@functools.lru_cache(1024)
def _slots(kind: type) -> tuple[str, ...]:
    members = (pair for base in kind.__mro__ for pair in vars(base).items())
    return tuple(name for name, x in members if isinstance(x, types.MemberDescriptorType))


def _members(node: Any) -> dict[Any, Any] | None:
    """A copy of a container's entries or an object's attributes. None if it is not looked into."""
    kind: Any = type(node)
    if isinstance(node, dict):
        return dict(node)
    if isinstance(node, _SEQUENCES):
        return dict(enumerate(node))
    if kind is types.MethodType:
        return {"__func__": node.__func__, "__self__": node.__self__}
    if kind is functools.partial:
        return {"func": node.func, "args": node.args, "keywords": node.keywords}
    opaque = str(kind.__module__).partition(".")[0] in _LIBRARIES and kind not in _HOLDERS
    if opaque or isinstance(node, (type, types.ModuleType, *_ARRAYS)):
        return None
    members = dict(getattr(node, "__dict__", ()))
    for name in _slots(kind):
        with contextlib.suppress(AttributeError):
            members[name] = object.__getattribute__(node, name)
    return members


def _walk(node: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any, dict[Any, Any]]]:
    """Each container and object that `node` leads to, with its path and its members."""
    waiting = collections.deque([(path, node)])  # A graph of layers is too deep for recursion.
    while waiting:
        path, node = waiting.popleft()
        if id(node) in seen or (members := _members(node)) is None:
            continue
        seen.add(id(node))
        yield path, node, members
        waiting += ((_step(path, node, k), x) for k, x in members.items() if not _is_scalar(x))


def _is_scalar(x: Any) -> bool:
    return type(x) in _EXACT or type(x) in (float, complex)


def _step(path: str, node: Any, key: Any) -> str:
    return f"{path}[{key!r}]" if isinstance(node, (dict, *_SEQUENCES)) else f"{path}.{key}"


def arrays_in(node: Any, *kinds: type) -> list[str]:
    """The paths, such as `.layers[0].w`, at which an object holds arrays (of `kinds`, if any)."""
    return [
        _step(path, holder, key)
        for path, holder, members in _walk(node, "", set())
        for key, x in members.items()
        if isinstance(x, kinds or _ARRAYS)
    ]


class Fingerprint:
    """The part of a trace's cache key that covers the static leaves and everything inside them.

    `key` names the `arrays` and `objects` inside them by their ids, so it is valid only while those
    live. For a writable NumPy array it includes a checksum too.
    """

    def __init__(self, leaves: dict[int, Any]) -> None:
        self.arrays: dict[Hashable, Any] = {}
        self.objects: list[Any] = []
        self.key = tuple((i, self._of_leaf(x)) for i, x in leaves.items())

    def _of_leaf(self, leaf: Any) -> Any:
        if _is_scalar(leaf):
            return _scalar(leaf)
        if type(leaf).__hash__ is object.__hash__ or inspect.ismethod(leaf):
            return self._of_graph(leaf)
        if not dataclasses.is_dataclass(leaf) or not isinstance(leaf, Hashable):
            return type(leaf), leaf
        # Its own equality does not see into the plain objects among its fields.
        count = len(self.objects) + len(self.arrays)
        inside = self._of_graph(leaf)
        return inside if len(self.objects) + len(self.arrays) > count else (type(leaf), leaf)

    def _of_graph(self, root: Any) -> Any:
        nodes, numbers = [root], {id(root): 0}

        def refer(x: Any) -> Any:
            if _is_scalar(x):
                return _scalar(x)
            if id(x) not in numbers:
                numbers[id(x)] = len(nodes)
                nodes.append(x)
            return numbers[id(x)]

        return tuple(self._of_node(node, refer) for node in nodes)  # The list grows meanwhile.

    def _of_node(self, node: Any, refer: Callable[[Any], Any]) -> Any:
        if isinstance(node, _ARRAYS):
            stamp = id(node), 0
            if isinstance(node, np.ndarray) and node.flags.writeable:
                stamp = id(node), zlib.crc32(node.tobytes())
            self.arrays[stamp] = node
            return stamp
        kind, members, identity = type(node), _members(node), None
        if kind.__hash__ is object.__hash__ and kind.__weakrefoffset__:
            self.objects.append(node)
            identity = id(node)
        if members is None:
            return kind, identity or hashable(node)
        if dataclasses.is_dataclass(node) and identity is None:
            compared = {field.name for field in dataclasses.fields(node) if field.compare}
            members = {name: x for name, x in members.items() if name in compared}
        kinds = tuple(map(type, members.values()))
        # A vocabulary has many entries, and this runs on every call.
        values = members.values() if _EXACT.issuperset(kinds) else map(refer, members.values())
        return kind, identity, tuple(members), kinds, tuple(values)


def _scalar(x: Any) -> Any:
    return type(x), x if type(x) in _EXACT else repr(x)  # -0.0 is not 0.0, and NaN is NaN.


def _closed_over(fn: Any) -> dict[str, Any]:
    """The plain objects that a function names in its closure or its module."""
    if not inspect.isfunction(fn):
        return {}
    named = {name: fn.__globals__.get(name) for name in fn.__code__.co_names}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            named[name] = cell.cell_contents
    return {name: x for name, x in named.items() if not isinstance(x, (dict, *_SEQUENCES))}


def _new_tracer(node: Any, path: str, before: dict[Any, Any], seen: set[int]) -> str | None:
    """The path of a member of `node` that changed since `before` and holds a tracer, if any."""
    for key, x in (_members(node) or {}).items():
        if key in before and before[key] is x:
            continue
        inside = (y for _, _, members in _walk(x, "", seen.copy()) for y in members.values())
        if any(isinstance(y, jax.core.Tracer) for y in (x, *inside)):
            return _step(path, node, key)
    return None


def _restore(node: Any, before: dict[Any, Any]) -> None:
    if isinstance(node, dict):
        node.clear()
        node.update(before)
    elif isinstance(node, list | collections.deque):
        node.clear()
        node.extend(before.values())
    else:
        for name in (_members(node) or {}).keys() - before.keys():
            object.__delattr__(node, name)
        for name, x in before.items():
            object.__setattr__(node, name, x)


@contextlib.contextmanager
def no_leaks(fn: Any, arguments: Any) -> Iterator[None]:
    """Around a trace of `fn`: raises if it leaves a traced value in a plain object.

    The object is put back as it was.
    """
    fn = inspect.unwrap(fn, stop=inspect.ismethod)
    roots = [getattr(fn, "__self__", fn), *jax.tree.leaves(arguments)]
    seen: set[int] = set()
    named = [(type(x).__name__, x) for x in roots] + list(_closed_over(fn).items())
    entries = [entry for name, x in named for entry in _walk(x, name, seen)]
    try:
        yield
    finally:
        found = [(_new_tracer(x, path, before, seen), x, before) for path, x, before in entries]
        leaked = [(path, x, before) for path, x, before in found if path]
        for _, node, before in leaked:
            _restore(node, before)
    if leaked:
        raise TypeError(
            f"The function stores an array in {leaked[0][0]}, a plain object. The function is "
            "compiled, so its arrays have no values while it runs. Return the array and assign it "
            "outside, or pass the object as a pytree (jax.tree_util.register_dataclass), whose "
            "updates are written back."
        )
