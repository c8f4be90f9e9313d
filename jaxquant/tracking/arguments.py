"""Feeds quantized arguments to a traced function, and returns them quantized where it can.

The traced function sees a prepared array as the floats that it stands for. `evaluate` gives back
as a `QArray` each result that is still one of them: unchanged, moved, or with rows overwritten.
"""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import KeyPath

from jaxquant._util.warnings import warn
from jaxquant.formats import QArray
from jaxquant.jaxprs.compat import Program
from jaxquant.tracking.access import Access, Value, arrays_of
from jaxquant.tracking.aliasing import Aliasing, Mark, is_kept
from jaxquant.tracking.keep_quantized import Keeper, line_of
from jaxquant.tracking.leaves import is_prepared, key_path

_CACHE = re.compile(r"cache|/(kv?|v|keys|values)(/[0-9]+)?$")


@dataclasses.dataclass(frozen=True, eq=False)
class Argument:
    """A traced `leaf` of a call's (args, kwargs), at a `position` and a key `path`.

    A `Prepared` is one leaf. `adapter` is whether its library declares it a low-rank adapter.
    """

    position: int
    path: KeyPath
    leaf: Any
    adapter: bool

    @property
    def holder(self) -> str:
        """The position or keyword of the function's argument that contains this leaf."""
        return key_path(self.path[1:2])

    @property
    def key(self) -> str:
        """Its key path as text, beginning with `holder`."""
        return key_path(self.path[1:])

    def __str__(self) -> str:
        within = f"{key_path(self.path[2:])!r} of " * (len(self.path) > 2)
        return f"{within}argument {self.holder}"

    def value(self, followed: bool = False) -> Value:
        """The leaf as floats. It has an access path if it is `Prepared`, or if `followed`."""
        leaf, prepared = self.leaf, is_prepared(self.leaf)
        if not (followed or prepared):
            return Value(leaf)
        return Value(leaf.dequantize() if prepared else leaf, Access.of(self.position, leaf))


class Keeping(NamedTuple):
    """What to do with a `QArray` argument that the function writes to or returns.

    Attributes:
        quantized: As `Plan.keep_quantized`.
        entering: Returns the `QArray` to use for a written argument that stays quantized.
        leaving: Called with a written argument that is returned as floats, and those floats.
    """

    quantized: bool = False
    entering: Callable[[Argument], QArray] = lambda argument: argument.leaf
    leaving: Callable[[Argument, jax.Array], None] | None = None


# Runs a program on values. It also takes the argument that each value belongs to, and the
# positions of the arguments that are held as codes and written to.
Run = Callable[[Program, list[Value], Sequence[Argument], frozenset[int]], list[jax.Array]]


def evaluate(
    run: Run,
    program: Program,
    arguments: Sequence[Argument],
    inputs: list[Value],
    weights: Collection[str],
    written_back: Mapping[KeyPath, int],
    keeping: Keeping,
) -> list[Any]:
    """Has `run` evaluate a program, and gives its results as `QArray`s where they should be.

    `inputs` are the values of `arguments`, and `weights` has the `Argument.holder` of each weight.
    `written_back` maps each leaf that the function replaced in place to the index of its result.
    Such a result is None if it turns out to be the unchanged leaf.
    """
    by_leaf = {a.position: a for a in arguments}
    shapes = {a.position: getattr(a.leaf, "shape", ()) for a in arguments}
    marks = [Mark(a.position, True) if isinstance(a.leaf, QArray) else None for a in arguments]
    caches = {a.position for a in arguments if _may_be_a_cache(a, weights, written_back)}
    # Writes stay quantized in a returned cache, and in any non-weight argument of rank 3 or more.
    leaving = Aliasing(shapes, caches, caches).outputs(program, marks)
    state = {i for i, a in by_leaf.items() if a.holder not in weights and len(shapes[i]) > 2}
    state |= {m.leaf for m in leaving if m and is_kept(m) and not m.same} & caches
    aliasing = Aliasing(shapes, caches, state)
    written, fates = aliasing.of(program, marks).written, aliasing.outputs(program, marks)
    keeper = Keeper(aliasing, {a.position: str(a) for a in arguments})

    def with_codes(floats: list[jax.Array], stored: list[Any]) -> list[Any]:
        accesses = [q and Access.of(a.position, q) for a, q in zip(arguments, stored, strict=True)]
        return keeper.pack(keeper.run(program, list(map(Value, floats, accesses)), marks), fates)

    if keeping.quantized and (written or any(is_kept(m) and not m.same for m in fates if m)):
        inputs = [
            dataclasses.replace(a, leaf=keeping.entering(a)).value() if a.position in written else x
            for a, x in zip(arguments, inputs, strict=True)
        ]
        # The new program takes the arrays of each `QArray` too, after the floats.
        stored = [x.qarray for x in inputs]
        new, types = jax.make_jaxpr(with_codes, return_shape=True)(arrays_of(inputs), stored)
        owners = [a for a, q in zip(arguments, stored, strict=True) for _ in jax.tree.leaves(q)]
        values = [*inputs, *map(Value, jax.tree.leaves(stored))]
        results = run(Program.of(new), values, [*arguments, *owners], written)
        outputs = jax.tree.unflatten(jax.tree.structure(types), results)
    else:
        outputs = run(program, inputs, arguments, frozenset())

    everything = aliasing.outputs(program, [Mark(a.position, True) for a in arguments])
    losses: dict[str, list[str]] = {}
    for i, (mark, origin) in enumerate(zip(fates, everything, strict=True)):
        same = by_leaf[origin.leaf] if origin and origin.same else None
        if same and written_back.get(same.path) == i:
            outputs[i] = None
        elif same and keeping.quantized and is_prepared(same.leaf):
            outputs[i] = same.leaf
        if mark is None or outputs[i] is None or is_prepared(outputs[i]):
            continue
        a = by_leaf[mark.leaf]
        whole = outputs[i].shape == a.leaf.shape
        if keeping.leaving and mark.leaf in written and whole:
            keeping.leaving(a, outputs[i])
        if keeping.quantized and is_kept(mark):
            why = keeper.losses.get(mark.leaf, "its format cannot be rearranged in that way")
            losses.setdefault(why, []).append(str(a))
        elif keeping.quantized and whole and (mark.leaf in written or a.holder not in weights):
            why = f"{line_of(mark.lost)} computes with it, where .at[].set would write rows"
            losses.setdefault(why, []).append(str(a))
    for why, names in losses.items():
        more = f", and {len(set(names)) - 1} more," * (len(set(names)) > 1)
        warn(
            f"The QArray {names[0]}{more} comes out as floats, because {why}. If floats are what "
            "you want, pass keep_quantized=False."
        )
    return outputs


def _may_be_a_cache(a: Argument, weights: Collection[str], updated: Collection[KeyPath]) -> bool:
    """Whether a leaf may be a KV cache and not a weight, by its argument, rank and name."""
    if a.holder not in weights or len(a.path) == 2 or a.path in updated:
        return True
    return len(a.leaf.shape) > 3 or bool(_CACHE.search(a.key.lower()))
