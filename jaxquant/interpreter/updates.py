"""Carries a function's in-place updates of its arguments back to the caller's objects.

A traced function works on copies of its arguments. Without this, a model that updates itself
(batch statistics, a random stream, an optimizer step in Flax NNX) would lose that in silence.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
from jax.tree_util import GetAttrKey, SequenceKey, keystr

from jaxquant.interpreter.leaves import is_prepared, key_path
from jaxquant.notices import warn

Path = tuple[Any, ...]


class Changes(NamedTuple):
    """What a function did to its arguments. Paths are spelled by `keystr`.

    Attributes:
        leaves: The new leaves.
        replaced: The containers around them that are new objects, and not updated ones.
    """

    leaves: dict[str, Any]
    replaced: frozenset[str]


class Watched(NamedTuple):
    """A function's result, and what it did to its arguments."""

    result: Any
    changes: Changes | None

    def without(self, paths: Collection[str]) -> "Watched":
        """Less some leaves, which turned out to be what they were."""
        assert self.changes is not None
        leaves = {path: x for path, x in self.changes.leaves.items() if path not in paths}
        return Watched(self.result, self.changes._replace(leaves=leaves) if leaves else None)


def watching(fn: Callable[..., Any]) -> Callable[..., Watched]:
    """Makes `fn` also return what it replaced within its arguments, if anything."""

    @functools.wraps(fn, updated=())
    def watched(*args: Any, **kwargs: Any) -> Watched:
        arguments = (args, kwargs)
        before, containers = dict(jax.tree.flatten_with_path(arguments)[0]), dict(_nodes(arguments))
        result = fn(*args, **kwargs)
        after = dict(jax.tree.flatten_with_path(arguments)[0])
        if after.keys() != before.keys():
            changed = sorted(key_path(path[1:]) for path in after.keys() ^ before.keys())
            warn(
                f"The function added or removed entries of its arguments ({', '.join(changed)}). "
                "It works on traced copies, so the caller will not see that: return them instead."
            )
        leaves = {keystr(p): after[p] for p, x in before.items() if after.get(p, x) is not x}
        if not leaves:
            return Watched(result, None)
        replaced = (keystr(p) for p, node in _nodes(arguments) if containers.get(p) is not node)
        return Watched(result, Changes(leaves, frozenset(replaced)))

    return watched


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
    paths = (path for path, _ in jax.tree.flatten_with_path(arguments, is_prepared)[0])
    touched = {p[:n] for p in paths if keystr(p) in changes.leaves for n in range(len(p) + 1)}
    writes: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}

    def updated(node: Any, path: Path) -> Any:
        if path not in touched:
            return node
        if (name := keystr(path)) in changes.leaves:
            return changes.leaves[name]
        children, structure = _children(node)
        values = [updated(child, path + step) for step, child in children]
        if name in changes.replaced:
            return structure.unflatten(values)
        for ((key,), child), value in zip(children, values, strict=True):
            if value is child:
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
        if not isinstance(key, GetAttrKey):
            parent[key.idx if isinstance(key, SequenceKey) else key.key] = value
        elif key.name == "value" and hasattr(parent, "set_raw_value"):  # A variable with hooks.
            parent.set_raw_value(value)
        else:
            setattr(parent, key.name, value)
