"""Rewrites a program so that a `QArray` stays one through updates, calls and loops.

This runs before the contractions are replaced. Wherever new codes appear, the primitive
`jaxquant_decode` gives their floats, and the interpreter starts an access path there. The floats
are dead code unless something other than a product reads them.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util

from jaxquant._util.types import PyTree
from jaxquant.formats import QArray
from jaxquant.formats.rows import Rows
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.bodies import PLAIN_CALLS, branches_of, is_batched_while, loop_of, rerun
from jaxquant.jaxprs.compat import Atom, Equation, Program
from jaxquant.jaxprs.primitives import JOINS, UPDATES
from jaxquant.tracking import writes
from jaxquant.tracking.access import Access, Value, arrays_of, follow
from jaxquant.tracking.aliasing import Aliasing, Mark, Marks, is_kept
from jaxquant.tracking.codes import View, from_view, held, view_of

decode_p = core.Primitive("jaxquant_decode")
decode_p.def_abstract_eval(lambda *arrays, tree, leaf, aval: aval)
# A value as it crosses into a loop or a call: as codes, or as floats.
Packed = QArray | jax.Array
Values = list[Value]


def decoded(q: QArray, leaf: int) -> Value:
    """The floats of `q`, bound through `decode_p` so that the interpreter can find its codes."""
    arrays, tree = jax.tree.flatten(q)
    (aval,) = jax.make_jaxpr(QArray.dequantize)(q).out_avals
    array = decode_p.bind(*arrays, tree=tree, leaf=leaf, aval=aval)
    return Value(array, Access.of(leaf, q))


def value_of_codes(eqn: Equation, operands: Sequence[Value]) -> Value:
    """The result of a `decode_p` equation, with an access path that leads to its operands."""
    q = eqn.params["tree"].unflatten(x.array for x in operands)
    return Value(q.dequantize(), Access.of(eqn.params["leaf"], q))


def line_of(eqn: Equation) -> str:
    return f"{eqn.primitive.name} at {source_info_util.summarize(eqn.source_info)}"


@dataclasses.dataclass(frozen=True)
class Keeper:
    """Evaluates a program on values whose access paths lead to their codes.

    Both maps go by leaf position: `names` is for messages, and `losses` says why one was decoded.
    """

    aliasing: Aliasing
    names: Mapping[int, str]
    losses: dict[int, str] = dataclasses.field(default_factory=dict)

    def run(self, program: Program, args: Values, marks: Marks) -> Values:
        flow = self.aliasing.of(program, marks)
        makers = {var: eqn for eqn in program.jaxpr.eqns for var in eqn.outvars}

        def apply(eqn: Equation, operands: Values) -> Values:
            name, given, wanted = eqn.primitive.name, flow.read(eqn.invars), flow.read(eqn.outvars)
            if id(eqn) not in flow.busy:  # No result is kept.
                return list(map(Value, compat.bind(eqn, arrays_of(operands))))
            rule = _RULES.get(name, _inline if name in PLAIN_CALLS else None)
            if rule and not is_batched_while(eqn):
                return rule(self, eqn, operands, given, wanted)
            accesses = follow(eqn, operands)
            writing = name in UPDATES | JOINS or (name in ("gather", "rev") and not accesses[0])
            if writing and (result := self._write(eqn, operands, wanted[0], makers)):
                return [result]
            for i, mark in enumerate(wanted):
                if mark and mark.same and not accesses[i]:  # It passed through a call with rules.
                    pairs = zip(operands, given, strict=True)
                    accesses[i] = next((x.access for x, m in pairs if m == mark), None)
                if mark and is_kept(mark) and _is_cut_through(accesses[i]):
                    why = f"{line_of(eqn)} cuts through its quantized axis"
                    self.losses.setdefault(mark.leaf, why)
            return list(map(Value, compat.bind(eqn, arrays_of(operands)), accesses))

        return program.evaluate(args, apply, Value)

    def _write(
        self, eqn: Equation, operands: Values, mark: Mark | None, makers: Mapping[Atom, Equation]
    ) -> Value | None:
        updates = eqn.primitive.name in UPDATES
        candidates = operands[:1] if updates else operands
        targets = [x.access for x in candidates if x.access and mark and x.access.leaf == mark.leaf]
        if not targets or mark is None or not is_kept(mark):
            return None
        try:
            return decoded(writes.written(eqn, operands, targets[0], makers), mark.leaf)
        except writes.Refused as why:
            if updates:
                raise ValueError(
                    f"Cannot keep {self.names[mark.leaf]} quantized through {line_of(eqn)}: {why}."
                ) from None
            self.losses.setdefault(mark.leaf, f"of {line_of(eqn)}: {why}")
            return None

    def pack(self, values: Sequence[Value], marks: Marks) -> list[Packed]:
        """Each value as a `QArray` if its mark is kept and its codes are found, else as floats."""
        pairs = zip(values, marks, strict=True)
        return [(is_kept(mark) and held(x.access)) or x.array for x, mark in pairs]

    def pack_like(
        self, eqn: Equation, values: Sequence[Value], like: Sequence[Packed], marks: Marks
    ) -> Any:
        """As `pack`, but in the forms of `like`: a loop's carry, or another branch's results."""
        results = []
        for x, model, mark in zip(values, like, marks, strict=True):
            q = held(x.access, model.layout) if isinstance(model, QArray) else x.array
            if mark and len({jax.tree.structure(q), jax.tree.structure(model)}) > 1:
                why = self.losses.get(mark.leaf, "its format or its quantized axis changes")
                raise ValueError(
                    f"Cannot keep {self.names[mark.leaf]} quantized through {line_of(eqn)}, "
                    f"because {why}. Pass it as floats, or quantize it along another axis."
                )
            results.append(q)
        return results


def _is_cut_through(access: Access | None) -> bool:
    """Whether a value lacks an access path, or has only a part of each row."""
    if access is None:
        return True
    cut = access.cut
    if cut is None or cut.parent.cut or cut.kind == "repeat":
        return False
    digits = cut.parent.layout.axes[len(cut.parent.indices) + cut.axis]
    inner = access.source.layout.axes[-1]
    return any(s < m * t and t < n * s for n, s in digits for m, t in inner)


def _unpack(packed: Sequence[Packed], marks: Marks) -> list[Value]:
    pairs = zip(packed, marks, strict=True)
    return [decoded(x, m.leaf) if m and isinstance(x, QArray) else Value(x) for x, m in pairs]


def _inline(keeper: Keeper, eqn: Equation, operands: Values, given: Marks, _: Marks) -> Values:
    def constrained(values: Sequence[Value], name: str) -> list[Value]:
        shardings = eqn.params.get(name) or [None] * len(values)
        return [
            Value(lax.with_sharding_constraint(x.array, s), x.access)
            if isinstance(s, jax.sharding.Sharding)
            else x
            for x, s in zip(values, shardings, strict=True)
        ]

    body = next(compat.programs_in(eqn))
    results = keeper.run(body, constrained(operands, "in_shardings"), given)
    return constrained(results, "out_shardings")


def _remat(keeper: Keeper, eqn: Equation, operands: Values, given: Marks, wanted: Marks) -> Values:
    def body(*arrays: jax.Array) -> list[Packed]:
        values = [x if x.access else Value(a) for x, a in zip(operands, arrays, strict=True)]
        return keeper.pack(keeper.run(Program.of(eqn.params["jaxpr"]), values, given), wanted)

    options = {name: eqn.params[name] for name in ("policy", "prevent_cse")}
    return _unpack(jax.checkpoint(body, **options)(*arrays_of(operands)), wanted)


def _cond(keeper: Keeper, eqn: Equation, operands: Values, given: Marks, wanted: Marks) -> Values:
    first: list[list[Packed]] = []

    def run(body: Program) -> list[Packed]:
        results = keeper.run(body, operands[1:], given[1:])
        if first:
            return keeper.pack_like(eqn, results, first[0], wanted)
        first.append(keeper.pack(results, wanted))
        return first[0]

    branches = [partial(run, body) for body in branches_of(eqn)]
    return _unpack(lax.switch(operands[0].array, branches), wanted)


def _loop(keeper: Keeper, eqn: Equation, operands: Values, given: Marks, wanted: Marks) -> Values:
    loop, marks = loop_of(eqn), keeper.aliasing.of_loop(eqn, given)
    own, count = marks[loop.carry], loop.carried

    def goes_on(state: list[Packed]) -> jax.Array:
        assert loop.test is not None
        values = operands[loop.test_consts] + _unpack(state, own)
        return keeper.run(loop.test, values, loop.test_inputs(marks))[0].array

    def step(state: list[Packed], index: jax.Array, entries: list[jax.Array]) -> PyTree:
        layers = [x.entry(array, index) for x, array in zip(xs, entries, strict=True)]
        values = operands[loop.consts] + _unpack(state, own) + layers
        results = keeper.run(loop.body, values, loop.body_inputs(marks))
        stacked = keeper.pack(results[count:], wanted[count:])
        return keeper.pack_like(eqn, results[:count], state, own), stacked

    init, xs = keeper.pack(operands[loop.carry], own), operands[loop.xs]
    state, ys = rerun(eqn, step, init, arrays_of(xs), goes_on)
    return _unpack(state + ys, wanted)


def _sharded(
    keeper: Keeper, eqn: Equation, operands: Values, given: Marks, wanted: Marks
) -> Values:
    """Passes codes through a `shard_map`. That needs each row to lie whole on one device."""
    p, leaving = eqn.params, list[View | None]()

    def rows_spec(view: View, spec: jax.P) -> jax.P | None:
        names = [*spec, *[None] * len(view.shape)]
        if any(names[a] for a in view.inner) or not view.rows.like.format.row_local:
            return None
        return jax.P(*(names[a] for a in view.order[: -len(view.inner)]))

    def viewed(x: Value, mark: Mark | None, spec: jax.P) -> View | None:
        view = view_of(x.access) if x.access and is_kept(mark) else None
        if view and view.rows.is_plain and rows_spec(view, spec) is not None:
            return view
        if mark and is_kept(mark):
            keeper.losses.setdefault(mark.leaf, f"{line_of(eqn)} splits entries that share scales")
        return None

    def rebuilt(
        view: View | None, arrays: writes.Arrays, floats: jax.Array, mark: Mark | None
    ) -> Value:
        if view is None or mark is None:
            return Value(floats)
        rows = Rows(view.rows.like, (*arrays["codes"].shape[:-1], view.rows.shape[-1]), arrays)
        q = from_view(View(rows, view.inner, floats.shape))
        return decoded(q, mark.leaf) if q else Value(floats)

    def rows_in(views: Sequence[View | None]) -> PyTree:
        return [view and {n: view.rows.full(n) for n in view.rows.arrays} for view in views]

    def run(floats: list[jax.Array], arrays: PyTree) -> tuple[list[jax.Array], PyTree]:
        values = list(map(rebuilt, entering, arrays, floats, given))
        results = keeper.run(Program.of(p["jaxpr"]), values, given)
        leaving[:] = map(viewed, results, wanted, p["out_specs"])
        return arrays_of(results), rows_in(leaving)

    def call(out_rows: PyTree) -> PyTree:
        in_rows = [v and rows_spec(v, s) for v, s in zip(entering, p["in_specs"], strict=True)]
        fn = run if out_rows else lambda *args: (run(*args)[0], None)
        specs = (list(p["in_specs"]), in_rows), (list(p["out_specs"]), out_rows)
        return compat.shard_map_like(eqn, fn, *specs)(arrays_of(operands), rows_in(entering))

    entering = list(map(viewed, operands, given, p["in_specs"]))
    jax.eval_shape(lambda: call(None))  # Finds which results are codes, and their axes.
    out_rows = [v and rows_spec(v, s) for v, s in zip(leaving, p["out_specs"], strict=True)]
    floats, arrays = call(out_rows)
    return list(map(rebuilt, leaving, arrays, floats, wanted))


_RULES: dict[str, Callable[[Keeper, Equation, Values, Marks, Marks], Values]] = {
    "remat2": _remat,
    "cond": _cond,
    "while": _loop,
    "scan": _loop,
    "shard_map": _sharded,
}
