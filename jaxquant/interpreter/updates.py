"""Carries a function's in-place updates of its arguments back to the caller's objects.

A traced function works on copies of its arguments. Without this, a model that updates itself
(batch statistics, a random stream, an optimizer step in Flax NNX) would lose that in silence.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import GetAttrKey, SequenceKey, keystr

from jaxquant.interpreter.leaves import is_prepared, key_path
from jaxquant.notices import warn


def watching(fn: Callable[..., Any]) -> Callable[..., tuple[Any, dict[str, Any]]]:
    """Makes `fn` also return the leaves of its arguments that it replaced, by key path."""

    def watched(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        before = jax.tree.leaves((args, kwargs))
        paths = _paths((args, kwargs))
        result = fn(*args, **kwargs)
        after = dict(zip(_paths((args, kwargs)), jax.tree.leaves((args, kwargs)), strict=True))
        if after.keys() != set(paths):
            changed = sorted(key_path(path[1:]) for path in after.keys() ^ set(paths))
            warn(
                f"The function added or removed entries of its arguments ({', '.join(changed)}). "
                "It works on traced copies, so the caller will not see that: return them instead."
            )
        pairs = zip(paths, before, strict=True)
        return result, {keystr(p): after[p] for p, x in pairs if after.get(p, x) is not x}

    return watched


def _paths(tree: Any) -> list[tuple[Any, ...]]:
    return [path for path, _ in jax.tree.flatten_with_path(tree)[0]]


def write_back(arguments: Any, changes: dict[str, Any]) -> None:
    """Stores the leaves that `watching` reported in the caller's own objects."""
    paths = {keystr(p): p for p, _ in jax.tree.flatten_with_path(arguments, is_prepared)[0]}
    targets: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}
    for name, value in changes.items():
        path, parent = paths[name], arguments
        for key in path[:-1]:
            parent = _child(parent, key)
        if targets.setdefault((id(parent), path[-1]), (parent, path[-1], value))[2] is not value:
            raise ValueError(
                f"The function updates {key_path(path[1:])!r} in place, but its arguments hold "
                "that object in two places, which are traced as two copies. Pass it only once."
            )
    for parent, key, value in targets.values():
        if not isinstance(key, GetAttrKey):
            parent[key.idx if isinstance(key, SequenceKey) else key.key] = value
        elif key.name == "value" and hasattr(parent, "set_raw_value"):  # A variable with hooks.
            parent.set_raw_value(value)
        else:
            setattr(parent, key.name, value)


def _child(parent: Any, key: Any) -> Any:
    """One step of a key path, whichever kind of key the node's library uses."""
    children = jax.tree.flatten_with_path(parent, lambda node: node is not parent)[0]
    return next(child for (step,), child in children if step == key)
