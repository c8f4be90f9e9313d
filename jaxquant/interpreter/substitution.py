"""Wraps another program in place of a primitive, such as a blocked LU in place of JAX's own.

That program may have loops that cannot be transposed, and differentiating it would not give the
original's derivative. So a substitute is differentiated and batched by the original's rules, and
what those rules compute is interpreted again. As in any custom rule, it may close over no tracer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxquant.interpreter.custom import RuleScope
from jaxquant.interpreter.handlers import Substitute
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Program
from jaxquant.jaxprs.primitives import ENTERED, SUBSTITUTED
from jaxquant.tracking.access import Value, arrays_of


class Original(RuleScope):
    """The equation that is replaced, with the interpreter's state just before it."""

    answer: Substitute | None = None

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
            return arrays_of(self.walker.run(expansion, list(map(Value, args)), self.origins))

        return self._bind(entered_p, run, operands)

    def substitute(self, answer: Substitute, operands: Sequence[Value]) -> list[Value]:
        """Replaces the equation by the program that a handler gave."""
        self.answer = answer
        return self._bind(substituted_p, functools.partial(answer.compute, self.native), operands)

    def _bind(self, primitive: Any, run: Any, operands: Sequence[Value]) -> list[Value]:
        body = jax.make_jaxpr(run)(*(var.aval for var in self.eqn.invars))
        return list(map(Value, primitive.bind(*arrays_of(operands), jaxpr=body, original=self)))


def _run(*args: Any, jaxpr: Any, original: Original) -> list[Any]:
    return Program.of(jaxpr)(*args)


def _abstract_eval(*avals: Any, jaxpr: Any, original: Original) -> Any:
    return [var.aval for var in original.eqn.outvars], jaxpr.effects


def _jvp(primals: Any, tangents: Any, *, jaxpr: Any, original: Original) -> Any:
    rule = original.rule(ad.primitive_jvps, "Differentiation")
    results = original.call(rule, (list(primals), list(tangents)), original.origins)
    return results if original.eqn.primitive.multiple_results else [[x] for x in results]


def _transpose(cotangents: Any, *args: Any, jaxpr: Any, original: Original) -> Any:
    rule = original.rule(ad.primitive_transposes, "Transpose")
    given = cotangents if original.eqn.primitive.multiple_results else cotangents[0]
    known = [
        o for o, x in zip(original.origins, args, strict=True) if not ad.is_undefined_primal(x)
    ]
    return original.call(lambda args, given: rule(given, *args), (args, given), known)


def _batch(args: Any, axes: Any, *, jaxpr: Any, original: Original) -> Any:
    results = original.call(jax.vmap(original.native, tuple(axes)), args, original.origins)
    return results, [0] * len(results)


entered_p, substituted_p = core.Primitive(ENTERED), core.Primitive(SUBSTITUTED)
for _primitive in entered_p, substituted_p:
    _primitive.multiple_results = True
    _primitive.def_impl(_run)
    _primitive.def_effectful_abstract_eval(_abstract_eval)
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
    batching.primitive_batchers[_primitive] = _batch
    mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=True))
