"""Traces one call of a Python function, and evaluates it with a handler."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant.formats import QArray
from jaxquant.formats.layout import Layout
from jaxquant.interpreter import adapters, compat
from jaxquant.interpreter.access import Access, Value
from jaxquant.interpreter.compat import Program
from jaxquant.interpreter.found import Handler, Watcher
from jaxquant.interpreter.keeping import Keeper, line_of
from jaxquant.interpreter.leaves import is_array, is_prepared, split
from jaxquant.interpreter.lineage import Lineage, Mark, is_kept
from jaxquant.interpreter.origins import ACTIVATION, Origin, Origins
from jaxquant.interpreter.roles import Argument, Weights, roles_of
from jaxquant.interpreter.updates import Watched
from jaxquant.interpreter.walk import Walker
from jaxquant.notices import warn


def _is_traced(leaf: Any) -> bool:
    # A NumPy scalar that is still one here was declared static to a jit.
    return is_prepared(leaf) or (is_array(leaf) and not isinstance(leaf, np.generic))


# Is given a `QArray` argument that the function writes to, and returns what is to take its place.
Entering = Callable[[Argument], QArray]
# Is given such an argument, and the floats that the function returns for it.
Leaving = Callable[[Argument, jax.Array], None]


def interpret(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    handler: Handler,
    weights: Weights = (0,),
    follow_weights: bool = False,
    *,
    keep_quantized: bool = False,
    watcher: Watcher | None = None,
    entering: Entering = lambda argument: argument.leaf,
    leaving: Leaving | None = None,
    inspecting: Callable[[Program, Callable[[], Program]], None] | None = None,
) -> Any:
    """Returns `fn(*args, **kwargs)`, with its contractions computed as `handler` says.

    Call it under a trace: see `staged`. `fn` sees a `Prepared` argument as the array that it
    stands for.

    Args:
        fn: Any function that JAX can trace.
        args: Arrays are traced; other leaves reach `fn` as they are.
        kwargs: The same.
        handler: See `Handler`.
        weights: The arguments that hold weights.
        follow_weights: Whether every weight gets an access path. A `Prepared` always does.
        keep_quantized: As in `Plan`.
        watcher: See `Watcher`.
        entering: See `Entering`; called under `keep_quantized`.
        leaving: See `Leaving`; called without `keep_quantized`.
        inspecting: Is given the traced program, and a function that traces it again.
    """
    call = (tuple(args), dict(kwargs))
    _, skeleton = split(call, _is_traced, is_prepared)
    declared = adapters.declared(call)
    arguments = [
        Argument(i, path, leaf, declared[i])
        for i, (path, leaf) in enumerate(jax.tree.flatten_with_path(call, is_prepared)[0])
        if i not in skeleton.rest
    ]

    def value(argument: Argument, followed: bool = False) -> Value:
        leaf = argument.leaf
        followed |= is_prepared(leaf)
        access = Access(argument.position, leaf, Layout.identity(leaf.shape)) if followed else None
        return Value(leaf.dequantize() if is_prepared(leaf) else leaf, access)

    results = []

    def flat(*arrays: Any) -> list[Any]:
        traced_args, traced_kwargs = skeleton.fill(arrays)
        outputs, rest = split(fn(*traced_args, **traced_kwargs), _is_traced)
        results.append(rest)
        return outputs

    inputs = list(map(value, arguments))
    compat.name_after(flat, fn, len(args), [a.path for a in arguments])

    def trace() -> Program:
        return Program.of(jax.make_jaxpr(flat)(*(x.array for x in inputs)))

    program = trace()
    if inspecting:
        inspecting(program, trace)
    roles = roles_of(fn, weights, len(args), kwargs, arguments, program)
    origins = list(map(roles.origin, arguments))
    for i, a in enumerate(arguments):
        if follow_weights and origins[i].is_leaf_weight and not inputs[i].access:
            inputs[i] = value(a, followed=True)
    walker = Walker(handler, watcher=watcher, origins=Origins(roles.constants))
    # The outputs' numbers stand in for them, to find those that are written back.
    numbered = results[0].fill(range(len(program.jaxpr.outvars)))
    changes = numbered.changes if isinstance(numbered, Watched) else None
    if not changes and not any(is_prepared(a.leaf) for a in arguments):
        return results[0].fill([x.array for x in walker.run(program, inputs, origins)])

    by_leaf = {a.position: a for a in arguments}
    shapes = {a.position: getattr(a.leaf, "shape", ()) for a in arguments}
    marks = [Mark(a.position, True) if isinstance(a.leaf, QArray) else None for a in arguments]
    # A weight that is written to is state only if it leaves the function, as a cache does.
    leaves = Lineage(shapes, shapes.keys()).outputs(program, marks)
    state = {a.position for a in arguments if a.holder not in roles.holders}
    state |= {m.leaf for m in leaves if m and is_kept(m) and not m.same}
    lineage = Lineage(shapes, state)
    flow = lineage.of(program, marks)
    fates = flow.read(program.jaxpr.outvars)
    keeper = Keeper(lineage, {a.position: str(a) for a in arguments})
    if keep_quantized and (flow.written or any(is_kept(m) and not m.same for m in fates if m)):
        for i, a in enumerate(arguments):
            if a.position in flow.written:
                origins[i] = ACTIVATION
                inputs[i] = value(dataclasses.replace(a, leaf=entering(a)))
        outputs = _kept(walker.but(state=flow.written), keeper, program, inputs, origins, marks)
    else:
        outputs = [x.array for x in walker.run(program, inputs, origins)]

    everything = [Mark(a.position, True) for a in arguments]
    sames = [
        by_leaf[m.leaf] if m and m.same else None for m in lineage.outputs(program, everything)
    ]
    unchanged = {
        name: i
        for name, i in (changes.leaves if changes else {}).items()
        if type(i) is int and (was := sames[i]) and jax.tree_util.keystr(was.path) == name
    }
    told: dict[str, list[str]] = {}
    for i, (mark, same) in enumerate(zip(fates, sames, strict=True)):
        if keep_quantized and same and is_prepared(same.leaf):
            outputs[i] = same.leaf
        if mark is None or i in unchanged.values() or is_prepared(outputs[i]):
            continue
        a, written = by_leaf[mark.leaf], mark.leaf in flow.written
        whole = outputs[i].shape == a.leaf.shape
        if leaving and written and whole:
            leaving(a, outputs[i])
        if keep_quantized and is_kept(mark):
            why = keeper.losses.get(mark.leaf, "its format cannot be rearranged in that way")
            told.setdefault(f"because {why}.", []).append(str(a))
        elif keep_quantized and whole and (written or a.holder not in roles.holders):
            told.setdefault(_COMPUTED.format(line_of(mark.lost)), []).append(str(a))
    for why, names in told.items():
        more = f", and {len(set(names)) - 1} more," * (len(set(names)) > 1)
        warn(f"The QArray {names[0]}{more} comes out as floats, {why} {_MEANT}")
    result = results[0].fill(outputs)
    return result.without(unchanged) if unchanged else result


_MEANT = "If floats are what you want, pass keep_quantized=False."
_COMPUTED = (
    "because {} computes new values from it. To keep it quantized, write entries with "
    "dynamic_update_slice or .at[].set."
)


def _kept(
    walker: Walker,
    keeper: Keeper,
    program: Program,
    inputs: Sequence[Value],
    origins: Sequence[Origin],
    marks: Sequence[Mark | None],
) -> list[Any]:
    """Walks a program that has been rewritten to take and give the codes of its `QArray`s."""
    stored = [x.qarray for x in inputs]
    arrays, tree = jax.tree.flatten(stored)
    structures = []

    def rewritten(*flat: Any) -> list[Any]:
        values = [
            Value(floats, x.access and q and dataclasses.replace(x.access, source=q))
            for x, floats, q in zip(
                inputs, flat, jax.tree.unflatten(tree, flat[len(inputs) :]), strict=False
            )
        ]
        fates = keeper.lineage.outputs(program, marks)
        leaves, structure = jax.tree.flatten(keeper.pack(keeper.run(program, values, marks), fates))
        structures.append(structure)
        return leaves

    new = compat.stage(rewritten, [*program.in_avals, *map(jax.typeof, arrays)], program)
    own = [origin for origin, q in zip(origins, stored, strict=True) for _ in jax.tree.leaves(q)]
    results = walker.run(new, [*inputs, *map(Value, arrays)], [*origins, *own])
    return jax.tree.unflatten(structures[0], [x.array for x in results])
