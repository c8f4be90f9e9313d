"""Carries a function's in-place updates of its arguments back to the caller's objects.

A traced function works on copies of its arguments. Without this, a model that updates itself
(batch statistics, a random stream, an optimizer step in Flax NNX) would lose that in silence.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
from jax.tree_util import GetAttrKey, SequenceKey, keystr

from jaxquant.tracking.leaves import is_prepared, key_path

Path = tuple[Any, ...]
_REMOVED = object()


@dataclasses.dataclass(frozen=True)
class Place:
    """A place in the arguments that is given a new subtree, or is `removed`."""

    path: Path
    removed: bool = False


class Changes(NamedTuple):
    """What a function did to its arguments. Paths are spelled by `keystr`.

    Attributes:
        leaves: The new leaves.
        replaced: The containers around them that are new objects, and not updated ones.
        entries: Where the structure itself changed, each with what is there now.
    """

    leaves: dict[str, Any]
    replaced: frozenset[str]
    entries: list[tuple[Place, Any]]


class Watched(NamedTuple):
    """A function's result, and what it did to its arguments."""

    result: Any
    changes: Changes | None

    def without(self, paths: Collection[str]) -> "Watched":
        """A copy without the updates at these paths, which turned out to change nothing."""
        assert self.changes is not None
        leaves = {path: x for path, x in self.changes.leaves.items() if path not in paths}
        return Watched(self.result, self.changes._replace(leaves=leaves))


def watching(fn: Callable[..., Any]) -> Callable[..., Watched]:
    """Makes `fn` also return what it replaced within its arguments, if anything."""

    @functools.wraps(fn, updated=())
    def watched(*args: Any, **kwargs: Any) -> Watched:
        arguments = (args, kwargs)
        before = {path: (node, _keys(node)) for path, node in _nodes(arguments)}
        result = fn(*args, **kwargs)
        leaves, replaced, entries = {}, set(), []

        def compare(path: Path, node: Any) -> None:
            (old, old_keys), keys = before.get(path, (None, None)), _keys(node)
            if path not in before or (node is not old and keys != old_keys):
                entries.append((Place(path), node))
            elif keys is None:
                leaves.update({} if node is old else {keystr(path): node})
            else:
                replaced.update([] if node is old else [keystr(path)])
                gone = [key for key in reversed(old_keys or []) if key not in keys]
                if not isinstance(node, dict):  # A batch's labels are popped on every call.
                    entries.extend((Place((*path, key), removed=True), None) for key in gone)
                for step, child in _children(node)[0]:
                    compare(path + step, child)

        compare((), arguments)
        changes = Changes(leaves, frozenset(replaced), entries)
        return Watched(result, changes if leaves or entries else None)

    return watched


def _keys(node: Any) -> list[Any] | None:
    """The keys of a node's children, or None for a leaf."""
    steps = [step for step, _ in _children(node)[0]]
    return None if steps == [()] else [key for (key,) in steps]


def _children(node: Any) -> tuple[list[tuple[Path, Any]], Any]:
    """One level of a pytree, whichever kind of key the node's library uses."""
    return jax.tree.flatten_with_path(node, lambda child: child is not node)


def _nodes(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, node
    for step, child in _children(node)[0]:
        if step:
            yield from _nodes(child, path + step)


def write_back(arguments: Any, changes: Changes) -> None:
    """Does to the caller's own objects what `watching` saw done to their copies."""
    entries = {entry.path: _REMOVED if entry.removed else x for entry, x in changes.entries}
    paths = (path for path, _ in jax.tree.flatten_with_path(arguments, is_prepared)[0])
    changed = [*entries, *(path for path in paths if keystr(path) in changes.leaves)]
    touched = {p[:n] for p in changed for n in range(len(p) + 1)}
    writes: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}

    def updated(node: Any, path: Path) -> Any:
        if path not in touched:
            return node
        if path in entries:
            return entries[path]
        if (name := keystr(path)) in changes.leaves:
            return changes.leaves[name]
        children, structure = _children(node)
        values = [updated(child, path + step) for step, child in children]
        if name in changes.replaced:
            return structure.unflatten(values)
        pairs = zip(children, values, strict=True)
        own = {p[-1]: x for p, x in entries.items() if p[:-1] == path}
        for key, value in (own | {key: x for ((key,), old), x in pairs if x is not old}).items():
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
