"""Cuts a program into segments that run one at a time, so that a caller can act between layers.

Calls are inlined and scans over layers are unrolled. A value that depends on weights alone belongs
to no segment: each segment that needs it computes it again, so no decoded weight is ever kept.
Identical segments share one compilation, as those of like layers do.

    >>> graph = Dataflow(lambda _, w, x: jnp.sin(x) * -w, None, jnp.ones(2), [jnp.ones(2)])
    >>> [len(segment.inputs) for segment in graph.cut([(1, [])], {})]
    [1, 2]
"""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import Var
from jax.interpreters import mlir

from jaxquant.jaxprs import compat
from jaxquant.jaxprs.bodies import loop_of
from jaxquant.jaxprs.compat import Equation, Program, variables
from jaxquant.jaxprs.fingerprints import fingerprint
from jaxquant.tracking.leaves import Skeleton, split

# Marks its operands for whoever cuts the program, and computes nothing.
tap_p = core.Primitive("jaxquant_tap")
tap_p.multiple_results = True
tap_p.def_abstract_eval(lambda *avals, label: [])
mlir.register_lowering(tap_p, lambda ctx, *operands, label: [])

# Integer results of up to this size are constant-folded, so that a layer's index is known.
_SMALL = 4096
_COUNTERS = tuple(map(np.dtype, ("bool", "int32", "int64", "uint32")))
# A jitted function whose name starts with this returns a weight, and is not inlined.
_CLOSED = "jaxquant_"

# The arrays that are alive between two segments.
State = dict[Var, Any]
# Returns a watched array, given its position in `Dataflow.watched`.
Given = Callable[[int], Any]


@jax.jit
def jaxquant_stack(*parts: jax.Array) -> jax.Array:
    """`jnp.stack`, but in a `Dataflow` a slice of the result depends only on that one part."""
    return jnp.stack(parts)


def program_of(fn: Callable[..., Any], *args: Any) -> tuple[Program, Skeleton]:
    """Traces `fn` over the arrays in `args`. Returns the program and its result's `Skeleton`."""
    arrays, skeleton = split(args)
    trace = jax.make_jaxpr(lambda *xs: split(fn(*skeleton.fill(xs))), return_shape=True)
    jaxpr, (_, result) = trace(*arrays)
    return Program.of(jaxpr), result


def arrays_of(tree: Any) -> list[Any]:
    return split(tree)[0]


def _is_array(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray)


def bytes_of(x: Any) -> float:
    """A variable's size in bytes. Infinite if it is no array, and so cannot cross a cut."""
    return x.aval.size * x.aval.dtype.itemsize if _is_array(x.aval) else math.inf


def _entry(stack: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


class Segment(NamedTuple):
    """Consecutive steps of a `graph`, compiled as `run`, from the `inputs` to the `outputs`.

    Attributes:
        wanted: The values that the caller of `Dataflow.cut` asked for at this segment's end.
        alive: The values, from the batch or any segment so far, that are needed after this one.
    """

    graph: "Dataflow"
    run: Callable[[list[Any]], list[Any]]
    inputs: list[Var]
    outputs: list[Var]
    wanted: Sequence[Var]
    alive: set[Var]

    def arrays(self, state: State, given: Given) -> list[Any]:
        """Looks up the array of each of `inputs`: a watched one, a live value or a constant."""
        watched, known = self.graph.watched, collections.ChainMap(state, self.graph.constants)
        return [given(watched[x]) if x in watched else known[x] for x in self.inputs]

    def __call__(self, state: State, given: Given) -> State:
        """Runs the segment on the live values in `state`, and returns those live after it."""
        known = state | dict(zip(self.outputs, self.run(self.arrays(state, given)), strict=True))
        return {x: known[x] for x in self.alive}


class Dataflow:
    """`fn(constants, watched, *call)` as a flat program, where `call` changes with each batch.

    The `watched` arrays are weights, fetched as each segment runs. Scans over them are unrolled.

    Attributes:
        steps: The equations that depend on the batch, in order.
        taps: For each `tap_p`, how many steps come before it, its label and its operands.
        constants: The values that are known already.
        watched: The position of each watched array.
        weighted: The values that depend on a watched array.
    """

    def __init__(self, fn: Callable[..., Any], constants: Any, watched: Any, call: Any) -> None:
        self.steps: list[Equation] = []
        self.taps: list[tuple[int, Any, list[Var]]] = []
        self.constants: State = {}
        self._lazy: dict[Var, Equation] = {}
        self._stacks: dict[Var, list[Var]] = {}
        self._program, _ = program_of(fn, constants, watched, *call)
        known, count = list(map(self._constant, arrays_of(constants))), len(arrays_of(watched))
        inputs = list(map(Var, self._program.in_avals[len(known) :]))
        self.watched, self._arguments = {x: i for i, x in enumerate(inputs[:count])}, inputs[count:]
        self.weighted, self._active = set(self.watched), set(self._arguments)
        self.results = self._call(self._program, known + inputs)

    def start(self, call: Any) -> State:
        """The state before the first segment."""
        return dict(zip(self._arguments, arrays_of(call), strict=True))

    def has_weights(self, values: Sequence[Any]) -> bool:
        """Whether any of `values` depends on a watched array but not on the batch."""
        return any(x in self.weighted and x not in self._active for x in variables(values))

    def _constant(self, x: Any) -> Var:
        value = Var(jax.typeof(x))
        self.constants[value] = np.asarray(x, jax.typeof(x).dtype) if np.isscalar(x) else x
        return value

    def _call(self, program: Program, inputs: Sequence[Var]) -> list[Var]:
        return program.evaluate(inputs, self._equation, self._constant)

    def _apply(self, fn: Callable[..., jax.Array], *inputs: Var) -> Var:
        return self._call(Program.of(jax.make_jaxpr(fn)(*(x.aval for x in inputs))), inputs)[0]

    def _equation(self, eqn: Equation, inputs: list[Var]) -> list[Var]:
        name, p = eqn.primitive.name, eqn.params
        closed = name == "jit" and p["name"].startswith(_CLOSED)
        if eqn.primitive is tap_p:
            self.taps.append((len(self.steps), p["label"], inputs))
            return []
        if name == "remat2" or (name == "jit" and compat.is_plain_jit(eqn) and not closed):
            return self._call(Program.of(p["jaxpr"]), inputs)
        if name == "scan" and self._walks_layers(eqn, inputs):
            return self._unrolled(eqn, inputs)
        if inputs and inputs[0] in self._stacks and (results := self._of_stack(eqn, inputs)):
            return results
        avals = [x.aval for x in eqn.outvars]
        small = (_is_array(a) and a.size <= _SMALL and a.dtype in _COUNTERS for a in avals)
        if all(x in self.constants for x in inputs) and all(small) and not eqn.effects:
            return list(map(self._constant, compat.bind(eqn, [self.constants[x] for x in inputs])))
        results, pairs = list(map(Var, avals)), zip(eqn.invars, inputs, strict=True)
        atoms = [a if isinstance(a, core.Literal) and not a.aval.shape else x for a, x in pairs]
        step = eqn.replace(invars=atoms, outvars=results)
        if eqn.effects or self._active.intersection(inputs):
            self._active.update(results)
            self.steps.append(step)
        else:
            self._lazy.update(dict.fromkeys(results, step))
        if closed or self.weighted.intersection(inputs):
            self.weighted.update(results)
        if closed and p["name"] == "jaxquant_stack":
            self._stacks[results[0]] = inputs
        return results

    def _of_stack(self, eqn: Equation, inputs: list[Var]) -> list[Var] | None:
        """Rewrites a cast or slice of a `jaxquant_stack` to act on its parts, or gives None."""
        name, p, parts = eqn.primitive.name, eqn.params, self._stacks[inputs[0]]
        if name == "convert_element_type":
            cast = functools.partial(lax.convert_element_type, new_dtype=p["new_dtype"])
            return [self._apply(jaxquant_stack, *(self._apply(cast, x) for x in parts))]
        if name == "unstack" and p["axis"] == 0:
            return parts
        if name not in ("slice", "dynamic_slice"):
            return None
        start = p["start_indices"][0] if name == "slice" else self.constants.get(inputs[1])
        if start is None or eqn.outvars[0].aval.shape != (1, *eqn.invars[0].aval.shape[1:]):
            return None
        return [self._apply(jaxquant_stack, parts[np.clip(int(start), 0, len(parts) - 1)])]

    def _walks_layers(self, eqn: Equation, inputs: list[Var]) -> bool:
        loop, length = loop_of(eqn), eqn.params["length"]
        indexed = any(len(self._stacks.get(x, ())) == length for x in inputs[loop.consts])
        return length > 0 and (indexed or self.has_weights(inputs[loop.xs]))

    def _unrolled(self, eqn: Equation, inputs: list[Var]) -> list[Var]:
        loop, order = loop_of(eqn), range(eqn.params["length"])
        carry, ys = inputs[loop.carry], {}
        for i in reversed(order) if eqn.params["reverse"] else order:
            at = self._constant(np.int32(i))
            xs = [
                self._stacks[x][i] if x in self._stacks else self._apply(_entry, x, at)
                for x in inputs[loop.xs]
            ]
            results = self._call(loop.body, [*inputs[loop.consts], *carry, *xs])
            carry, ys[i] = results[: loop.carried], results[loop.carried :]
        columns = zip(*(ys[i] for i in order), strict=True)
        return carry + [self._apply(jaxquant_stack, *parts) for parts in columns]

    def held_bytes(self) -> np.ndarray:
        """For each position, the bytes of `weighted` values that a cut there would have to keep."""
        last = {x: n for n, step in enumerate(self.steps) for x in variables(step.invars)}
        last |= dict.fromkeys(self.results, len(self.steps))
        held = np.zeros(len(self.steps) + 1)
        for n, step in enumerate(self.steps):
            for x in step.outvars:
                if x in last and (x in self.weighted or bytes_of(x) == math.inf):
                    held[n + 1 : last[x] + 1] += bytes_of(x)
        return held

    def cut(
        self, ends: Sequence[tuple[int, Sequence[Var]]], compiled: dict[Hashable, Any]
    ) -> list[Segment]:
        """Cuts the steps into segments at `ends`: (position, values wanted there), in order.

        A last segment gives the results. `compiled` caches the segments' functions across graphs.
        """
        segments, needed, ends = [], set[Var](), [*ends, (len(self.steps), self.results)]
        starts = [0, *(position for position, _ in ends)]
        for start, (end, wanted) in reversed(list(zip(starts, ends, strict=False))):
            alive = needed.union(wanted)
            steps = compat.live(self.steps[start:end], alive)
            made: list[Any] = [x for step in steps for x in step.outvars]
            outputs = [x for x in made if x in alive] + [x for x in wanted if x not in self._active]
            program = self._completed(steps, outputs)
            needed = alive.union(program.binders).intersection(self._active).difference(made)
            run = jax.jit(lambda inputs, program=program: program(*inputs))
            run = compiled.setdefault(fingerprint(program, scopes=False), run)
            segments.append(Segment(self, run, program.binders, outputs, wanted, alive))
        return segments[::-1]

    def _completed(self, steps: list[Equation], outputs: list[Var]) -> Program:
        """A program of `steps`, with the batch-independent equations that they need."""
        eqns: dict[Equation, None] = {}

        def need(values: Sequence[Any]) -> None:
            for x in variables(values):
                if (lazy := self._lazy.get(x)) and lazy not in eqns:
                    need(lazy.invars)
                    eqns[lazy] = None

        for step in steps:
            need(step.invars)
            eqns[step] = None
        need(outputs)
        return Program(compat.excerpt(list(eqns), outputs, like=self._program.jaxpr))
