"""Alias analysis: which results of a function are its arguments, perhaps moved or overwritten."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.core import ShapedArray

from jaxquant.jaxprs import bodies, primitives
from jaxquant.jaxprs.compat import Atom, Equation, Program


class Mark(NamedTuple):
    """Says that a value aliases the input at position `leaf`. `same` means that it is unchanged.

    `lost` is the equation after which it can no longer be held as codes, if any.
    """

    leaf: int
    same: bool = False
    lost: Any = None


Marks = Sequence[Mark | None]


def is_kept(mark: Mark | None) -> bool:
    return mark is not None and mark.lost is None


class Flow(NamedTuple):
    """The result of alias analysis for one program.

    Attributes:
        mark_of: Returns the mark of a variable, if it has one.
        written: The positions of the inputs that the program writes other values into.
        busy: The ids of the equations that write to a marked value, or return one still as codes.
    """

    mark_of: Callable[[Atom], Mark | None]
    written: frozenset[int]
    busy: frozenset[int]

    def read(self, atoms: Sequence[Atom]) -> list[Mark | None]:
        return list(map(self.mark_of, atoms))


class Aliasing:
    """Propagates marks through programs, with a cache. `shapes` are the outermost inputs'.

    A slice of an input in `caches` keeps its mark, and a slice of any other input becomes floats.
    Inputs in `state` stay as codes when they are written to, and the others become floats.
    """

    def __init__(
        self, shapes: Mapping[int, tuple[int, ...]], caches: Collection[int], state: Collection[int]
    ) -> None:
        self._shapes, self._caches, self._state = shapes, caches, state
        self._known: dict[Hashable, Flow] = {}

    def of(self, program: Program, inputs: Marks) -> Flow:
        key = (program.jaxpr, *(m and (m.leaf, m.same, id(m.lost)) for m in inputs))
        written, busy = set[int](), set[int]()

        def apply(eqn: Equation, operands: Marks) -> Marks:
            if not any(operands):
                return [None] * len(eqn.outvars)
            results, writes = self._results(eqn, operands)
            written.update(writes)
            busy.update([id(eqn)] if writes or any(map(is_kept, results)) else [])
            return results

        if key not in self._known:
            mark_of = program.propagate(inputs, apply, lambda *_: None)
            self._known[key] = Flow(mark_of, frozenset(written), frozenset(busy))
        return self._known[key]

    def outputs(self, program: Program, inputs: Marks) -> list[Mark | None]:
        return self.of(program, inputs).read(program.jaxpr.outvars)

    def of_loop(self, eqn: Equation, operands: Marks) -> list[Mark | None]:
        """The marks of a loop's operands that hold in every iteration."""
        return bodies.loop_of(eqn).settled(operands, self.outputs, lambda *pair: _either(eqn, pair))

    def _results(self, eqn: Equation, operands: Marks) -> tuple[Marks, frozenset[int]]:
        name, first, count = eqn.primitive.name, operands[0], len(eqn.outvars)
        none = frozenset[int]()
        if name in bodies.LOOPS:
            loop, marks = bodies.loop_of(eqn), self.of_loop(eqn, operands)
            if bodies.is_batched_while(eqn):  # It picks between old and new floats after each trip.
                return [m if not m or m.same else _lost(m, eqn) for m in marks[loop.carry]], none
            flow = self.of(loop.body, loop.body_inputs(marks))
            stacked = flow.read(loop.body.jaxpr.outvars)[loop.carried :]
            # What a scan takes apart and stacks again, with no change, is the same array.
            xs = {m.leaf for m in marks[loop.xs] if m}
            stacked = [m and m._replace(same=m.same and m.leaf in xs) for m in stacked]
            return marks[loop.carry] + stacked, flow.written
        if name == "cond":
            branches = bodies.branches_of(eqn)
            each = zip(*(self.outputs(branch, operands[1:]) for branch in branches), strict=True)
            writes = none.union(*(self.of(branch, operands[1:]).written for branch in branches))
            return [_either(eqn, marks) for marks in each], writes
        if body := bodies.call_of(eqn):
            results = self.outputs(body, operands)
            if name in bodies.PLAIN_CALLS:  # Only these can be rewritten to take and give codes.
                return results, self.of(body, operands).written
            return [m if not m or m.same else _lost(m, eqn) for m in results], none
        if name in primitives.FORWARDING:
            return operands, none
        if name in primitives.UNCHANGING:
            return [first], none
        if name in primitives.MOVING:
            moves = first and _only_moves(eqn, first.leaf in self._caches)
            return [first._replace(same=False) if first and moves else None] * count, none
        if name in primitives.UPDATES and first and first.leaf in self._state:
            return [first._replace(same=False)], frozenset([first.leaf] * is_kept(first))
        if name in primitives.JOINS:
            cases = operands[primitives.data_operands(name) or slice(0)]
            kept = [m for m in cases if m and is_kept(m)]
            if len(kept) == len(cases) and name != "select_n":
                return [Mark(kept[0].leaf)], none
            if own := next((m for m in kept if m.leaf in self._state), None):
                return [Mark(own.leaf)], frozenset([own.leaf])
        return [self._computed(eqn, operands, var.aval) for var in eqn.outvars], none

    def _computed(self, eqn: Equation, operands: Marks, result: ShapedArray) -> Mark | None:
        """The mark of an arithmetic result: `lost`, if it has a marked operand's shape."""
        if eqn.primitive.name in primitives.CONTRACTIONS | {primitives.REPLACEMENT}:
            return None
        shape = getattr(result, "shape", None)
        for mark, atom in zip(operands, eqn.invars, strict=True):
            if mark and shape in (atom.aval.shape, self._shapes[mark.leaf]):
                return _lost(mark, eqn)
        return None


def _only_moves(eqn: Equation, is_cache: bool) -> bool:
    """Whether a `MOVING` equation rearranges an array or slices a cache, and is no lookup."""
    name, before, after = eqn.primitive.name, eqn.invars[0].aval, eqn.outvars[0].aval
    if name == "gather":
        return is_cache and (after.shape == before.shape or after.ndim >= before.ndim > 2)
    one_row = name == "dynamic_slice" and before.ndim == 2 and after.shape[0] == 1
    return math.prod(after.shape) == math.prod(before.shape) or (is_cache and not one_row)


def _lost(mark: Mark, eqn: Equation) -> Mark:
    return Mark(mark.leaf, False, mark.lost or eqn)


def _either(eqn: Equation, marks: Marks) -> Mark | None:
    """Joins the marks of a value that may be any of several, as after a `cond`."""
    known = [mark for mark in marks if mark]
    if not known:
        return None
    if lost := next((mark for mark in known if not is_kept(mark)), None):
        return lost
    if len(known) < len(marks) or len({mark.leaf for mark in known}) > 1:
        return _lost(known[0], eqn)
    return Mark(known[0].leaf, all(mark.same for mark in known))
