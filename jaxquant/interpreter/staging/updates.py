"""Carries a function's in-place updates of its arguments back to the caller's objects.

A traced function works on copies of its arguments. Without this, a model that updates itself
(batch statistics, a random stream, an optimizer step in Flax NNX) would lose that in silence.
"""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.tree_util import GetAttrKey, KeyPath, SequenceKey

from jaxquant._util.types import PyTree
from jaxquant.tracking.leaves import key_path

_REMOVED = object()


class Changes(NamedTuple):
    """What a function did to its arguments, by key path.

    Attributes:
        entries: What is now at each place that changed: a leaf, a new subtree, or `_REMOVED`.
        replaced: The containers around them that are new objects, and not updated ones.
    """

    entries: collections.OrderedDict[KeyPath, PyTree]
    replaced: frozenset[KeyPath]


class Watched(NamedTuple):
    """A function's result, and what it did to its arguments."""

    result: PyTree
    changes: Changes | None


def watching(fn: Callable[..., Any]) -> Callable[..., Watched]:
    """Makes `fn` also return what it replaced within its arguments, if anything."""

    @functools.wraps(fn, updated=())
    def watched(*args: Any, **kwargs: Any) -> Watched:
        arguments = (args, kwargs)
        before = dict(_nodes(arguments))
        result = fn(*args, **kwargs)
        entries, replaced = collections.OrderedDict[KeyPath, PyTree](), set()

        def compare(path: KeyPath, node: PyTree) -> None:
            (old, old_keys), children = before.get(path, (_REMOVED, None)), _children(node)[0]
            if node is not old and (children is None or list(children) != old_keys):
                entries[path] = node
            elif children is not None:
                replaced.update([] if node is old else [path])
                if not isinstance(node, dict):  # Dicts keep keys: calls may pop a batch's labels.
                    gone = (key for key in reversed(old_keys or []) if key not in children)
                    entries.update(((*path, key), _REMOVED) for key in gone)
                for key, child in children.items():
                    compare((*path, key), child)

        compare((), arguments)
        return Watched(result, Changes(entries, frozenset(replaced)) if entries else None)

    return watched


def _children(node: PyTree) -> tuple[dict[Any, PyTree] | None, jax.tree_util.PyTreeDef]:
    """One level of a pytree, by whichever kind of key the node's library uses. None for a leaf."""
    pairs, structure = jax.tree.flatten_with_path(node, lambda child: child is not node)
    is_leaf = any(not step for step, _ in pairs)
    return None if is_leaf else {key: child for (key,), child in pairs}, structure


def _nodes(node: PyTree, path: KeyPath = ()) -> Iterator[tuple[KeyPath, tuple[PyTree, Any]]]:
    """Each node by its path, with the keys of its children."""
    children, _ = _children(node)
    yield path, (node, None if children is None else list(children))
    for key, child in (children or {}).items():
        yield from _nodes(child, (*path, key))


def write_back(arguments: PyTree, changes: Changes) -> None:
    """Does to the caller's own objects what `watching` saw done to their copies."""
    touched = collections.defaultdict[KeyPath, list[Any]](list)
    for path in dict.fromkeys(p[: n + 1] for p in changes.entries for n in range(len(p))):
        touched[path[:-1]].append(path[-1])
    writes: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}

    def updated(node: PyTree, path: KeyPath) -> PyTree:
        if path in changes.entries:
            return changes.entries[path]
        children, structure = _children(node)
        assert children is not None
        new = {key: updated(children.get(key), (*path, key)) for key in touched[path]}
        if path in changes.replaced:
            return structure.unflatten((children | new).values())
        for key, value in new.items():
            if key in children and value is children[key]:
                continue
            if writes.setdefault((id(node), key), (node, key, value))[2] is not value:
                raise ValueError(
                    f"The function updates {key_path((*path[1:], key))!r} in place, but its "
                    "arguments hold that object in two places, which are traced as two copies. "
                    "Pass it only once."
                )
        return node

    updated(arguments, ())
    for parent, key, value in writes.values():
        _assign(parent, key, value)


def _assign(parent: Any, key: Any, value: Any) -> None:
    if isinstance(key, SequenceKey) and isinstance(parent, list):
        parent[key.idx : key.idx + 1] = [] if value is _REMOVED else [value]
    elif not isinstance(key, GetAttrKey):
        parent[key.idx if isinstance(key, SequenceKey) else key.key] = value
    elif value is _REMOVED:
        delattr(parent, key.name)
    elif key.name == "value" and hasattr(parent, "set_raw_value"):  # A variable with hooks.
        parent.set_raw_value(value)
    else:
        setattr(parent, key.name, value)
