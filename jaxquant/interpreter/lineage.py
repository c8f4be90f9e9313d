"""Which results of a function are its arguments still: unchanged, moved, or partly overwritten."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxquant.interpreter import compat
from jaxquant.interpreter.compat import Program
from jaxquant.interpreter.following import FORWARDING, MOVING, UNCHANGING
from jaxquant.interpreter.origins import CALLS

UPDATES = frozenset({"dynamic_update_slice", "scatter"})
JOINS = frozenset({"concatenate", "stack", "select_n", "pad"})
# The calls whose bodies can take and give codes.
ENTERED = frozenset({"jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "shard_map"})
_PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general", "jaxquant_dot"})


class Mark(NamedTuple):
    """Says that a value comes from one input.

    Attributes:
        leaf: That input's position.
        same: Whether it is that input, unchanged.
        lost: The equation after which it can no longer be held as codes, if any.
    """

    leaf: int
    same: bool = False
    lost: Any = None


Marks = Sequence[Mark | None]


def is_kept(mark: Mark | None) -> bool:
    return mark is not None and mark.lost is None


class Flow(NamedTuple):
    """What one program does with marked inputs.

    Attributes:
        marks: By variable.
        written: The inputs that it writes other values into.
        busy: The ids of its calls and loops that write to a marked value, or give one.
    """

    marks: dict[Any, Mark]
    written: frozenset[int]
    busy: frozenset[int]

    def read(self, atoms: Sequence[Any]) -> list[Mark | None]:
        return [None if isinstance(a, core.Literal) else self.marks.get(a) for a in atoms]


class Lineage:
    """Propagates marks through programs, remembering what it has worked out.

    Args:
        shapes: Of each input of the outermost program.
        state: The inputs that may be written to. Any other that is becomes floats.
    """

    def __init__(self, shapes: Mapping[int, tuple[int, ...]], state: Collection[int]) -> None:
        self._shapes, self._state = shapes, state
        self._known: dict[tuple[Any, ...], Flow] = {}

    def of(self, program: Program, inputs: Marks) -> Flow:
        key = (program.jaxpr, *(m and (m.leaf, m.same, id(m.lost)) for m in inputs))
        if key not in self._known:
            pairs = zip(program.binders[len(program.consts) :], inputs, strict=True)
            flow = Flow({var: mark for var, mark in pairs if mark}, frozenset(), frozenset())
            written, busy = set[int](), set[int]()
            for eqn in program.jaxpr.eqns:
                if any(operands := flow.read(eqn.invars)):
                    results, writes = self._results(eqn, operands)
                    flow.marks.update(
                        (v, m) for v, m in zip(eqn.outvars, results, strict=True) if m
                    )
                    written |= writes
                    busy.update([id(eqn)] if writes or any(map(is_kept, results)) else [])
            self._known[key] = Flow(flow.marks, frozenset(written), frozenset(busy))
        return self._known[key]

    def outputs(self, program: Program, inputs: Marks) -> list[Mark | None]:
        return self.of(program, inputs).read(program.jaxpr.outvars)

    def loop(self, eqn: Any, operands: Marks) -> tuple[Program, list[Mark | None], slice]:
        """A loop's body, the marks of its inputs over all iterations, and which are carried."""
        inputs = list(operands)
        if eqn.primitive.name == "scan":
            body, (start, count) = Program.of(eqn.params["jaxpr"]), compat.scan_counts(eqn)
        else:
            body, inputs = (
                Program.of(eqn.params["body_jaxpr"]),
                inputs[eqn.params["cond_nconsts"] :],
            )
            start, count = eqn.params["body_nconsts"], len(eqn.outvars)
        carry = slice(start, start + count)
        while True:
            pairs = zip(inputs[carry], self.outputs(body, inputs), strict=False)
            joined = [_either(eqn, pair) for pair in pairs]
            if all(a is b or a == b for a, b in zip(joined, inputs[carry], strict=True)):
                return body, inputs, carry
            inputs[carry] = joined

    def _results(self, eqn: Any, operands: Marks) -> tuple[Marks, frozenset[int]]:
        name, first, count = eqn.primitive.name, operands[0], len(eqn.outvars)
        programs, none = list(compat.programs_in(eqn)), frozenset[int]()
        if name in ("scan", "while"):
            body, inputs, carry = self.loop(eqn, operands)
            stacked = self.outputs(body, inputs)[carry.stop - carry.start :]
            # What a scan takes apart and stacks again, with no change, is the same array.
            xs = {m.leaf for m in inputs[carry.stop :] if m}
            stacked = [m and m._replace(same=m.same and m.leaf in xs) for m in stacked]
            return inputs[carry] + stacked, self.of(body, inputs).written
        if name == "cond":
            each = zip(*(self.outputs(branch, operands[1:]) for branch in programs), strict=True)
            writes = none.union(*(self.of(branch, operands[1:]).written for branch in programs))
            return [_either(eqn, marks) for marks in each], writes
        if name in CALLS and len(programs[0].jaxpr.outvars) == count:
            results = self.outputs(programs[0], operands)
            if name in ENTERED:
                return results, self.of(programs[0], operands).written
            return [m if not m or m.same else _lost(m, eqn) for m in results], none
        if name in FORWARDING:
            return operands, none
        if name in UNCHANGING:
            return [first], none
        if name in MOVING or name == "rev":
            # A lookup in a table gives an activation. Other gathers pick or reorder sequences.
            before, after = eqn.invars[0].aval, eqn.outvars[0].aval
            moves = name != "gather" or after.shape == before.shape or after.ndim >= before.ndim > 2
            return [first._replace(same=False) if first and moves else None] * count, none
        if name in UPDATES and first and first.leaf in self._state:
            return [first._replace(same=False)], frozenset([first.leaf] * is_kept(first))
        if name in JOINS:
            cases = operands[1:] if name == "select_n" else operands
            kept = [m for m in cases if m and is_kept(m)]
            if len(kept) == len(cases) and name != "select_n":
                return [Mark(kept[0].leaf)], none
            if own := next((m for m in kept if m.leaf in self._state), None):
                return [Mark(own.leaf)], frozenset([own.leaf])
        return [self._computed(eqn, operands, var.aval) for var in eqn.outvars], none

    def _computed(self, eqn: Any, operands: Marks, result: Any) -> Mark | None:
        """A result with the shape of a marked operand, or of its input, may be meant for it."""
        if eqn.primitive.name in _PRODUCTS:
            return None
        for mark, atom in zip(operands, eqn.invars, strict=True):
            if mark and getattr(result, "shape", None) in (
                atom.aval.shape,
                self._shapes[mark.leaf],
            ):
                return _lost(mark, eqn)
        return None


def _lost(mark: Mark, eqn: Any) -> Mark:
    return Mark(mark.leaf, False, mark.lost or eqn)


def _either(eqn: Any, marks: Marks) -> Mark | None:
    """The mark of a value that is one of several."""
    known = [mark for mark in marks if mark]
    if not known:
        return None
    if lost := next((mark for mark in known if not is_kept(mark)), None):
        return lost
    if len(known) < len(marks) or len({mark.leaf for mark in known}) > 1:
        return _lost(known[0], eqn)
    return Mark(known[0].leaf, all(mark.same for mark in known))
