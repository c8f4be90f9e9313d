"""Traces one call of a Python function, and evaluates it with a handler."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant.interpreter.handlers import Handler, Watcher
from jaxquant.interpreter.origins import ACTIVATION, Origins, declared_adapters
from jaxquant.interpreter.roles import Weights, roles_of
from jaxquant.interpreter.staging.updates import Watched
from jaxquant.interpreter.walk import Walker
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Program
from jaxquant.tracking.access import Value, arrays_of
from jaxquant.tracking.arguments import Argument, Keeping, evaluate
from jaxquant.tracking.leaves import is_array, is_prepared, split


class _Result(int):
    """The index of one of a program's results, as a placeholder in the result's pytree."""


def _is_traced(leaf: Any) -> bool:
    # A NumPy scalar that has not become a tracer by now was declared static to a jit.
    return is_prepared(leaf) or (is_array(leaf) and not isinstance(leaf, np.generic))


def interpret(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    handler: Handler,
    weights: Weights = (0,),
    follow_weights: bool = False,
    *,
    keeping: Keeping = Keeping(),  # noqa: B008
    watcher: Watcher | None = None,
    inspecting: Callable[[Program, Callable[[], Program]], None] | None = None,
    fusing: Callable[[Callable[[], Any]], Any] | None = None,
) -> Any:
    """Returns `fn(*args, **kwargs)`, with its contractions computed as `handler` says.

    Call it under a trace: see `staged`. Arrays are traced, and other leaves reach `fn` as they are.
    `fn` sees a `Prepared` argument as the array that it stands for, with an access path. With
    `follow_weights`, the floats in the arguments named by `weights` get access paths too.

    Without `keeping`, every result is an array. `inspecting` is given the traced program, and a
    function that traces it again. If the program has prepared arguments or multiplies softmax
    weights, `fusing` is called with a function that evaluates it, and returns the outputs.
    """
    call = (tuple(args), dict(kwargs))
    _, skeleton = split(call, _is_traced, is_prepared)
    declared = declared_adapters(call)
    arguments = [
        Argument(i, path, leaf, declared[i])
        for i, (path, leaf) in enumerate(jax.tree.flatten_with_path(call, is_prepared)[0])
        if i not in skeleton.rest
    ]
    results = []

    def flat(*arrays: Any) -> list[Any]:
        traced_args, traced_kwargs = skeleton.fill(arrays)
        outputs, rest = split(fn(*traced_args, **traced_kwargs), _is_traced)
        results.append(rest)
        return outputs

    inputs = [a.value() for a in arguments]
    compat.name_after(flat, fn, len(args), [a.path for a in arguments])

    def trace() -> Program:
        return Program.of(jax.make_jaxpr(flat)(*arrays_of(inputs)))

    program = trace()
    if inspecting:
        inspecting(program, trace)
    roles = roles_of(fn, weights, len(args), kwargs, arguments, program)
    origins = list(map(roles.origin, arguments))
    for i, a in enumerate(arguments):
        if follow_weights and origins[i].is_leaf_weight and not inputs[i].access:
            inputs[i] = a.value(followed=True)
    walker = Walker(handler, Origins(roles.constants), watcher)
    walker.origins.of(program, origins)
    prepared = any(is_prepared(a.leaf) for a in arguments)
    # The results' numbers stand in for them, to find those that are written back.
    numbered = results[0].fill(list(map(_Result, range(len(program.jaxpr.outvars)))))
    entries = numbered.changes.entries if isinstance(numbered, Watched) and numbered.changes else {}
    written_back = {path: i for path, i in entries.items() if isinstance(i, _Result)}

    def run(
        program: Program, values: list[Value], owners: Sequence[Argument], state: frozenset[int]
    ) -> list[Any]:
        own = [ACTIVATION if a.position in state else roles.origin(a) for a in owners]
        return arrays_of(walker.but(state=state).run(program, values, own))

    def compute() -> list[Any]:
        if not (written_back or prepared):
            return run(program, inputs, arguments, frozenset())
        return evaluate(run, program, arguments, inputs, roles.holders, written_back, keeping)

    outputs = fusing(compute) if fusing and (prepared or walker.origins.attends) else compute()
    result = results[0].fill(outputs)
    for path, i in written_back.items():
        if outputs[i] is None:  # It is the leaf that it would replace.
            del result.changes.entries[path]
    return result
