"""Cuts a program into segments that run one at a time, so that a caller can act between layers.

Calls are opened and scans over layers are unrolled. What depends on weights alone belongs to no
segment: each segment that needs such a value computes it again, so no decoded weight is ever kept.
Segments that do the same share one compilation, as those of like layers do.

    >>> graph = Dataflow()
    >>> program = Program.of(jax.make_jaxpr(lambda w, x: jnp.sin(x) * -w)(1.0, 1.0))
    >>> results = graph.call(program, [graph.given(), graph.argument()])
    >>> [(len(p.arguments), len(p.given)) for p in graph.cut([(1, []), (2, results)], {})]
    [(1, 0), (1, 1)]
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir

from jaxquant.jaxprs import compat
from jaxquant.jaxprs.bodies import loop_of
from jaxquant.jaxprs.compat import Equation, Program
from jaxquant.jaxprs.fingerprints import parameters_of
from jaxquant.tracking.leaves import split

# Marks its operands for whoever cuts the program, and computes nothing.
tap_p = core.Primitive("jaxquant_tap")
tap_p.multiple_results = True
tap_p.def_abstract_eval(lambda *avals, label: [])
mlir.register_lowering(tap_p, lambda ctx, *operands, label: [])

# Integer results of up to this size are worked out at once, so that a layer's number is known.
_SMALL = 4096
_COUNTERS = tuple(map(np.dtype, ("bool", "int32", "int64", "uint32")))


class Operation(NamedTuple):
    """One operation on numbered values. Steps with equal keys compute the same function."""

    key: Hashable
    run: Callable[..., Sequence[Any]]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    effectful: bool = False


class Tap(NamedTuple):
    """A `tap_p` that comes after `position` steps."""

    position: int
    label: Any
    values: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """Some steps, as `run(arguments, given, constants)`, which returns the `outputs`.

    Attributes:
        arguments: The values that it takes from the batch and from earlier segments.
        given: Those that the caller holds.
        alive: Those of the batch and of all segments so far that are still needed after it.
    """

    run: Callable[..., list[Any]]
    arguments: list[int]
    given: list[int]
    constants: list[Any]
    outputs: list[int]
    alive: frozenset[int]

    def __call__(self, values: Mapping[int, Any], given: Sequence[Any]) -> dict[int, Any]:
        """The values that are alive after it, from those that were before."""
        results = self.run([values[i] for i in self.arguments], list(given), self.constants)
        known = {**values, **dict(zip(self.outputs, results, strict=True))}
        return {i: known[i] for i in self.alive}


def _stacked(*parts: Any) -> list[Any]:
    return [jnp.stack(parts)]


def _entry(stack: Any, index: Any) -> list[Any]:
    return [lax.dynamic_index_in_dim(stack, index, keepdims=False)]


def _bound(eqn: Equation, literals: Mapping[int, Any], *args: Any) -> list[Any]:
    rest = iter(args)
    operands = [literals[i] if i in literals else next(rest) for i in range(len(eqn.invars))]
    with eqn.ctx.manager:
        return compat.bind(eqn, operands)


def _key(eqn: Equation, literals: Mapping[int, Any]) -> Hashable:
    scalars = ((i, eqn.invars[i].aval, np.asarray(x).tobytes()) for i, x in literals.items())
    return eqn.primitive, parameters_of(eqn), tuple(scalars)


def _is_array(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray)


class Dataflow:
    """A flat program. Its values are numbers.

    Attributes:
        steps: Those that depend on an `argument`, in order.
        constants: The values that are known already.
        weighted: The values that depend on one that was `given` as `watched`.
        sizes: The bytes of each result of a step; infinite where it cannot leave a segment.
    """

    def __init__(self) -> None:
        self.steps: list[Operation] = []
        self.taps: list[Tap] = []
        self.constants: dict[int, Any] = {}
        self.weighted: set[int] = set()
        self.sizes: dict[int, float] = {}
        self._numbers = itertools.count()
        self._active: set[int] = set()
        self._lazy: dict[int, Operation] = {}
        self._stacks: dict[int, Sequence[int]] = {}

    def argument(self) -> int:
        """A value that comes with each batch."""
        self._active.add(value := next(self._numbers))
        return value

    def given(self, watched: bool = False) -> int:
        """A pytree that is the same for all batches. Scans over `watched` ones are unrolled."""
        value = next(self._numbers)
        self.weighted.update([value] * watched)
        return value

    def stack(self, parts: Sequence[int]) -> int:
        """Values joined along a new first axis. What takes one entry depends on that one alone."""
        (value,) = self.apply(_stacked, _stacked, parts)
        self._stacks[value] = parts
        self.sizes[value] = sum(self.sizes.get(i, 0) for i in parts)
        return value

    def apply(
        self, key: Hashable, run: Any, inputs: Sequence[int], count: int = 1, effects: bool = False
    ) -> list[int]:
        """Adds an `Operation` with `count` results."""
        outputs = tuple(itertools.islice(self._numbers, count))
        step = Operation(key, run, tuple(inputs), outputs, effects)
        if effects or self._active.intersection(inputs):
            self._active.update(outputs)
            self.steps.append(step)
        else:
            self._lazy.update(dict.fromkeys(outputs, step))
        if self.weighted.intersection(inputs):
            self.weighted.update(outputs)
        return list(outputs)

    def reads_weights(self, step: Operation) -> bool:
        return any(i in self.weighted and i not in self._active for i in step.inputs)

    def constant(self, x: Any) -> int:
        """A value that is known already."""
        self.constants[value := next(self._numbers)] = x
        return value

    def call(self, program: Program, inputs: Sequence[int]) -> list[int]:
        """Adds a program's steps, and returns its results."""
        values = [*map(self.constant, program.consts), *inputs]
        env = dict(zip(program.binders, values, strict=True))

        def read(atom: Any) -> int:
            aval: Any = atom.aval
            if isinstance(atom, core.Literal):
                return self.constant(np.asarray(atom.val, aval.dtype))
            return env[atom]

        for eqn in program.jaxpr.eqns:
            results = self._equation(eqn, list(map(read, eqn.invars)))
            env.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, program.jaxpr.outvars))

    def _equation(self, eqn: Equation, inputs: list[int]) -> list[int]:
        name = eqn.primitive.name
        if eqn.primitive is tap_p:
            self.taps.append(Tap(len(self.steps), eqn.params["label"], tuple(inputs)))
            return []
        if name == "remat2" or (name == "jit" and compat.is_plain_jit(eqn)):
            return self.call(Program.of(eqn.params["jaxpr"]), inputs)
        if name == "scan" and self._walks_layers(eqn, inputs):
            return self._unrolled(eqn, inputs)
        if inputs and inputs[0] in self._stacks and (results := self._of_stack(eqn, inputs)):
            return results
        avals = [var.aval for var in eqn.outvars]
        small = (_is_array(a) and a.size <= _SMALL and a.dtype in _COUNTERS for a in avals)
        if all(i in self.constants for i in inputs) and all(small) and not eqn.effects:
            known = _bound(eqn, {}, *(self.constants[i] for i in inputs))
            return list(map(self.constant, known))
        literals = {
            i: cast(core.Literal, atom).val
            for i, atom in enumerate(eqn.invars)
            if isinstance(atom, core.Literal) and not np.ndim(atom.val)
        }
        rest = [value for i, value in enumerate(inputs) if i not in literals]
        run = functools.partial(_bound, eqn, literals)
        results = self.apply(_key(eqn, literals), run, rest, len(avals), bool(eqn.effects))
        for value, aval in zip(results, avals, strict=True):
            self.sizes[value] = aval.size * aval.dtype.itemsize if _is_array(aval) else math.inf
        return results

    def _of_stack(self, eqn: Equation, inputs: list[int]) -> list[int] | None:
        """The results of an equation that casts a stack or takes entries, from its parts."""
        name, p, parts = eqn.primitive.name, eqn.params, self._stacks[inputs[0]]
        if name == "convert_element_type":
            cast = functools.partial(_cast, p["new_dtype"])
            return [self.stack([self.apply((_cast, p["new_dtype"]), cast, [i])[0] for i in parts])]
        if name == "unstack" and p["axis"] == 0:
            return list(parts)
        if name not in ("slice", "dynamic_slice"):
            return None
        start = p["start_indices"][0] if name == "slice" else self.constants.get(inputs[1])
        if start is None or eqn.outvars[0].aval.shape != (1, *eqn.invars[0].aval.shape[1:]):
            return None
        return self.apply(_stacked, _stacked, [parts[np.clip(int(start), 0, len(parts) - 1)]])

    def _walks_layers(self, eqn: Equation, inputs: list[int]) -> bool:
        loop, length = loop_of(eqn), eqn.params["length"]
        scanned = any(i in self.weighted and i not in self._active for i in inputs[loop.xs])
        indexed = any(len(self._stacks.get(i, ())) == length for i in inputs[loop.consts])
        return length > 0 and (scanned or indexed)

    def _unrolled(self, eqn: Equation, inputs: list[int]) -> list[int]:
        loop, order = loop_of(eqn), range(eqn.params["length"])
        carry, ys = inputs[loop.carry], {}
        for i in reversed(order) if eqn.params["reverse"] else order:
            xs = [self._entry(x, i) for x in inputs[loop.xs]]
            results = self.call(loop.body, [*inputs[loop.consts], *carry, *xs])
            carry, ys[i] = results[: loop.carried], results[loop.carried :]
        return carry + [self.stack(parts) for parts in zip(*(ys[i] for i in order), strict=True)]

    def _entry(self, stack: int, index: int) -> int:
        if stack in self._stacks:
            return self._stacks[stack][index]
        if stack in self.constants and self.constants[stack].dtype in _COUNTERS:
            return self.constant(self.constants[stack][index])
        return self.apply(_entry, _entry, [stack, self.constant(np.int32(index))])[0]

    def held_bytes(self, results: Sequence[int]) -> np.ndarray:
        """For each position, the bytes of `weighted` values that a cut there would have to keep."""
        last = {i: n for n, step in enumerate(self.steps) for i in step.inputs}
        last |= dict.fromkeys(results, len(self.steps))
        held = np.zeros(len(self.steps) + 1)
        for n, step in enumerate(self.steps):
            for i in step.outputs:
                if i in last and (i in self.weighted or self.sizes.get(i) == math.inf):
                    held[n + 1 : last[i] + 1] += self.sizes.get(i, 0)
        return held

    def cut(
        self, ends: Sequence[tuple[int, Sequence[int]]], compiled: dict[Hashable, Any]
    ) -> list[Segment]:
        """One segment for each rising position, which also gives the values that come with it.

        `compiled` holds the functions of segments, to be shared with those of other graphs.
        """
        segments, needed = [], set[int]()
        starts = [0, *(position for position, _ in ends)]
        for start, (end, wanted) in reversed(list(zip(starts, ends, strict=False))):
            alive = frozenset(needed.union(wanted))
            needed, steps = set(alive), []
            for step in reversed(self.steps[start:end]):
                if step.effectful or needed.intersection(step.outputs):
                    needed.update(step.inputs)
                    steps.append(step)
            made = [i for step in steps for i in step.outputs]
            outputs = sorted(alive.intersection(made) | (alive - self._active))
            needed = needed.intersection(self._active).difference(made)
            segments.append(self._segment(steps[::-1], outputs, alive, compiled))
        return segments[::-1]

    def _segment(
        self,
        own: list[Operation],
        outputs: list[int],
        alive: frozenset[int],
        compiled: dict[Any, Any],
    ) -> Segment:
        steps: list[Operation] = []
        local: dict[int, int] = {}
        arguments, given, constants = groups = list[int](), list[int](), list[int]()

        def add(step: Operation) -> None:
            inputs = tuple(map(number, step.inputs))
            results = tuple(local.setdefault(i, len(local)) for i in step.outputs)
            steps.append(step._replace(inputs=inputs, outputs=results))

        def number(value: int) -> int:
            if value not in local and value in self._lazy:
                add(self._lazy[value])
            elif value not in local:
                local[value] = len(local)
                known = constants if value in self.constants else given
                (arguments if value in self._active else known).append(value)
            return local[value]

        for step in own:
            add(step)
        results = tuple(map(number, outputs))
        inputs = tuple(local[i] for group in groups for i in group)
        key = (inputs, results, *((step.key, step.inputs, step.outputs) for step in steps))
        if key not in compiled:
            compiled[key] = jax.jit(functools.partial(_evaluate, steps, inputs, results))
        known = [self.constants[i] for i in constants]
        return Segment(compiled[key], arguments, given, known, outputs, alive)


def arrays_of(tree: Any) -> list[Any]:
    return split(tree)[0]


def traced(
    graph: Dataflow, fn: Callable[..., Any], leaves: list[Any], given: Mapping[int, int], call: Any
) -> tuple[list[int], list[int]]:
    """Adds `fn(leaves, *call)` to a graph. Returns the values of `call`'s arrays, and its results.

    `given` has the values that stand for some of the leaves, by position. The others are constants.
    """
    arrays, skeleton = split((leaves, call))

    def flat(*arrays: Any) -> list[Any]:
        own, rest = skeleton.fill(arrays)
        return arrays_of(fn(own, *rest))

    inputs = [
        given[i] if i in given else graph.constant(x)
        for i, leaf in enumerate(leaves)
        for x in arrays_of(leaf)
    ]
    arguments = [graph.argument() for _ in arrays_of(call)]
    return arguments, graph.call(Program.of(jax.make_jaxpr(flat)(*arrays)), inputs + arguments)


def _cast(dtype: Any, x: Any) -> list[Any]:
    return [x.astype(dtype)]


def _evaluate(
    steps: Sequence[Operation], inputs: Sequence[int], results: Sequence[int], *groups: list[Any]
) -> list[Any]:
    env = dict(zip(inputs, itertools.chain(*groups), strict=True))
    for step in steps:
        env.update(zip(step.outputs, step.run(*(env[i] for i in step.inputs)), strict=True))
    return [env[i] for i in results]
