"""A jaxpr as a graph, with its plain calls inlined, for passes that read it from the results back.

>>> import jax.numpy as jnp
>>> program = Program.of(jax.make_jaxpr(lambda x: jnp.where(x > 0, x, 0.0))(1.0))
>>> (result,) = graph_of(program)
>>> result.op, float(result.evaluate([-2.0], {}))
('select_n', 0.0)
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jaxquant.jaxprs import compat
from jaxquant.jaxprs.bodies import call_of
from jaxquant.jaxprs.compat import Equation, Program

_INLINED = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"})


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """Result number `value` of an equation, "input" number `value`, or a "constant" `value`."""

    op: str
    aval: jax.core.ShapedArray
    value: Any
    eqn: Equation | None = None
    operands: tuple["Node", ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params if self.eqn else {}

    def evaluate(self, inputs: Sequence[Any], known: dict["Node", Any]) -> Any:
        """Computes only what this node needs. `known` keeps that for other nodes."""
        if self.eqn is None:
            return inputs[self.value] if self.op == "input" else self.value
        if self not in known:
            operands = [x.evaluate(inputs, known) for x in self.operands]
            known[self] = compat.bind(self.eqn, operands)[self.value]
        return known[self]


def body_of(eqn: Equation) -> Program | None:
    """The body of a call that means nothing else, once derivatives are set aside."""
    return call_of(eqn) if eqn.primitive.name in _INLINED else None


def graph_of(program: Program, inputs: Sequence[Node] | None = None) -> list[Node]:
    """The nodes of a program's results."""
    if inputs is None:
        inputs = [Node("input", aval, i) for i, aval in enumerate(program.in_avals)]

    def apply(eqn: Equation, operands: list[Node]) -> list[Node]:
        if body := body_of(eqn):
            return graph_of(body, operands)
        name = eqn.primitive.name
        return [Node(name, x.aval, i, eqn, tuple(operands)) for i, x in enumerate(eqn.outvars)]

    read = program.propagate(inputs, apply, lambda x, atom: Node("constant", atom.aval, x))
    return list(map(read, program.jaxpr.outvars))
