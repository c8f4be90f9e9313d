"""Wraps another program in place of a primitive, such as a blocked LU in place of JAX's own.

That program may have loops that cannot be transposed, and differentiating it would not give the
original's derivative. So a substitute is differentiated and batched by the original's rules, and
what those rules compute is interpreted again. As in any custom rule, it may close over no tracer.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxquant.interpreter.control import WalkerProtocol
from jaxquant.interpreter.custom import RuleScope
from jaxquant.interpreter.handlers import ENTERED, SUBSTITUTED, Substitute
from jaxquant.interpreter.operand_threading import pack
from jaxquant.interpreter.origins import Origin
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Equation, Program
from jaxquant.tracking.access import Value


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Original:
    """The equation that is replaced, with the interpreter's state just before it."""

    eqn: Equation
    scope: RuleScope
    origins: Sequence[Origin]
    answer: Substitute | None = None

    @classmethod
    def at(cls, walker: WalkerProtocol, eqn: Equation, origins: Sequence[Origin]) -> "Original":
        return cls(eqn, RuleScope(walker, eqn, *pack([])), origins)

    def __repr__(self) -> str:
        return self.eqn.primitive.name

    def native(self, *args: Any) -> list[Any]:
        return compat.bind(self.eqn, args)

    def rule(self, rules: dict[Any, Any], what: str) -> Callable[..., Any]:
        if self.eqn.primitive not in rules:
            raise NotImplementedError(f"{what} rule for '{self}' not implemented")
        return functools.partial(rules[self.eqn.primitive], **self.eqn.params)

    def enter(self, expansion: Program, operands: Sequence[Value]) -> list[Value]:
        """Replaces the equation by its own implementation, whose sites go to the handler."""

        def run(*args: Any) -> list[Any]:
            results = self.scope.walker.run(expansion, list(map(Value, args)), self.origins)
            return [x.array for x in results]

        return self._bind(entered_p, run, operands)

    def substitute(self, answer: Substitute, operands: Sequence[Value]) -> list[Value]:
        """Replaces the equation by the program that a handler gave."""
        run = functools.partial(answer.compute, self.native)
        return dataclasses.replace(self, answer=answer)._bind(substituted_p, run, operands)

    def _bind(self, primitive: Any, run: Any, operands: Sequence[Value]) -> list[Value]:
        body = jax.make_jaxpr(run)(*(var.aval for var in self.eqn.invars))
        results = primitive.bind(*(x.array for x in operands), jaxpr=body, original=self)
        return list(map(Value, results))


def _run(*args: Any, jaxpr: Any, original: Original) -> list[Any]:
    return Program.of(jaxpr)(*args)


def _abstract_eval(*avals: Any, jaxpr: Any, original: Original) -> Any:
    return [var.aval for var in original.eqn.outvars], jaxpr.effects


def _jvp(primals: Any, tangents: Any, *, jaxpr: Any, original: Original) -> Any:
    rule = original.rule(ad.primitive_jvps, "Differentiation")
    results = original.scope.call(rule, (list(primals), list(tangents)), original.origins)
    return results if original.eqn.primitive.multiple_results else [[x] for x in results]


def _transpose(cotangents: Any, *args: Any, jaxpr: Any, original: Original) -> Any:
    rule = original.rule(ad.primitive_transposes, "Transpose")
    given = cotangents if original.eqn.primitive.multiple_results else cotangents[0]
    known = [
        o for o, x in zip(original.origins, args, strict=True) if not ad.is_undefined_primal(x)
    ]
    return original.scope.call(lambda args, given: rule(given, *args), (args, given), known)


def _batch(args: Any, axes: Any, *, jaxpr: Any, original: Original) -> Any:
    results = original.scope.call(jax.vmap(original.native, tuple(axes)), args, original.origins)
    return results, [0] * len(results)


def _primitive(name: str) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_run)
    primitive.def_effectful_abstract_eval(_abstract_eval)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.primitive_batchers[primitive] = _batch
    mlir.register_lowering(primitive, mlir.lower_fun(_run, multiple_results=True))
    return primitive


entered_p, substituted_p = _primitive(ENTERED), _primitive(SUBSTITUTED)
