"""Interprets calls with custom rules (`custom_jvp` and the like), and substituted primitives.

A rule may be traced after the function around it, so nothing inside may close over an outer
tracer. Loop counters therefore stop at these calls. Access paths enter a call with derivative rules
as extra operands, and reach its body and every rule but the backward one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxquant.interpreter.handlers import Substitute
from jaxquant.interpreter.origins import CONSTANT, DERIVATIVE, Origin
from jaxquant.interpreter.visit import Cursor, Unpack, Visit, pack
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Program
from jaxquant.jaxprs.primitives import SUBSTITUTED
from jaxquant.tracking.access import Value, arrays_of
from jaxquant.tracking.leaves import split

Params = dict[str, Any]


class RuleScope:
    """Rewrites one call's body and rules. Each rule numbers its sites as the body does.

    `extras` are the types of the appended operands, from which `unpack` rebuilds access paths.
    `primals` are the origins of the operands that the derivative rules take.
    """

    def __init__(
        self, visit: Visit, extras: Sequence[jax.Array] = (), unpack: Unpack | None = None
    ) -> None:
        self.walker = visit.walker.but(in_custom_rule=True, loops=())
        self.eqn, self.params, self.origins = visit.eqn, visit.eqn.params, visit.origins
        self.primals = visit.origins[self.params.get("num_consts", 0) :]
        self.extras, self._unpack = list(map(jax.typeof, extras)), unpack
        self._seen = visit.walker.seen.copy()

    def _for_rule(self) -> Cursor:
        return self.walker.but(seen=self._seen.copy())

    def rewrite(
        self, walker: Cursor, body: Program, origins: Sequence[Origin], unused: Sequence[Any] = ()
    ) -> Program:
        """Traces `body` again under `walker`, so that its contractions reach the handler.

        `origins` describe its first inputs, which are the call's last operands. The rest are
        (co)tangents. The new body takes the operands, the extras, the (co)tangents, then `unused`.
        """
        count, avals = len(origins), body.in_avals
        origins = [*origins, *[DERIVATIVE] * (len(avals) - count)]
        end = count + len(self.extras)

        def run(*args: Any) -> list[Any]:
            accesses = self._unpack(args[count:end])[0] if self._unpack else [None] * count
            values = [*map(Value, args[:count], accesses[len(accesses) - count :])]
            values += map(Value, args[end : len(args) - len(unused)])
            return arrays_of(walker.run(body, values, origins))

        return compat.stage(run, [*avals[:count], *self.extras, *avals[count:], *unused], body)

    def body(self, name: str) -> Params:
        """The parameter that holds the call's own jaxpr, rewritten."""
        old = self.params[name]
        return {name: self.rewrite(self.walker, Program.of(old), self.origins).as_param(old)}

    def thunk(self, name: str, tangents: bool = False) -> Any:
        """Wraps the thunk `name`, which maps per-operand flags to a rule's (jaxpr, consts, ...).

        With `tangents`, the rule takes a tangent for each operand that is not flagged as zero.
        """

        @functools.cache
        def rewritten(*flags: Any) -> tuple[Any, ...]:
            count = len(self.primals)
            jaxpr, consts, *rest = compat.unwrapped(self.params[name])(*flags[:count])
            pairs = zip(self.extras, flags[count:], strict=True) if tangents else ()
            unused = [aval.to_tangent_aval() for aval, zero in pairs if not zero]
            body = self.rewrite(self._for_rule(), Program(jaxpr, consts), self.primals, unused)
            return (body.jaxpr, body.consts, *rest)

        return compat.rewrapped(self.params[name], rewritten)

    def call(self, rule: Callable[..., Any], args: Sequence[Any], origins: Sequence[Origin]) -> Any:
        """Calls a Python rule with its contractions replaced. Only arrays are traced."""
        arrays, given = split(tuple(args))
        flat = jax.make_jaxpr(lambda *xs: split(rule(*given.fill(xs))), return_shape=True)
        jaxpr, (_, skeleton) = flat(*arrays)
        traced = (i for i in range(given.tree.num_leaves) if i not in given.rest)
        chosen = [origins[i] if i < len(origins) else DERIVATIVE for i in traced]
        results = self._for_rule().run(Program.of(jaxpr), list(map(Value, arrays)), chosen)
        return skeleton.fill(arrays_of(results))


def _custom_jvp(scope: RuleScope) -> Params:
    return scope.body("call_jaxpr") | {"jvp_jaxpr_fun": scope.thunk("jvp_jaxpr_fun", tangents=True)}


def _custom_vjp(scope: RuleScope) -> Params:
    forward, p = compat.unwrapped(scope.thunk("fwd_jaxpr_thunk")), scope.params
    residuals: list[Origin] = []

    def fwd(*flags: Any) -> Any:
        jaxpr, consts = forward(*flags)
        inputs = scope.primals + [CONSTANT] * len(scope.extras)
        computed = iter(scope.walker.origins.outputs(Program(jaxpr, consts), inputs))
        forwarded = p["out_trees"]()[2]  # For each residual, the operand that it is, if any.
        residuals[:] = [next(computed) if i is None else scope.origins[i] for i in forwarded]
        return jaxpr, consts

    def bwd(*args: Any) -> Any:
        result = scope.call(compat.unwrapped(p["bwd"]), args, residuals)
        return compat.with_zero_cotangents(result, scope.extras) if scope.extras else result

    rules = {"fwd_jaxpr_thunk": fwd, "bwd": bwd}
    return scope.body("call_jaxpr") | {k: compat.rewrapped(p[k], fn) for k, fn in rules.items()}


def _remat_opt(scope: RuleScope) -> Params:
    return scope.body("fwd_jaxpr") | {"fun_jaxpr_thunk": scope.thunk("fun_jaxpr_thunk")}


def _custom_vmap(scope: RuleScope) -> Params:
    def rule(size: int, batched: Any, *args: Any) -> Any:
        original = functools.partial(scope.params["rule"], size, batched)
        return scope.call(original, args, scope.origins)

    return scope.body("call") | {"rule": rule}


def _linear_call(scope: RuleScope) -> Params:
    residuals = scope.origins[scope.params["num_callee_consts"] :][: scope.params["num_res"]]

    def transpose() -> tuple[Any, Any]:
        jaxpr, consts = scope.params["transpose_thunk"]()
        known = [CONSTANT] * len(consts) + residuals
        return scope.rewrite(scope.walker, Program.of(jaxpr), known).as_param(jaxpr), consts

    return scope.body("callee") | {"transpose_thunk": functools.cache(transpose)}


# For each primitive, the function that returns its rewritten parameters.
CUSTOM_CALLS: dict[str, Callable[[RuleScope], Params]] = {
    "custom_jvp_call": _custom_jvp,
    "custom_vjp_call": _custom_vjp,
    "remat_opt": _remat_opt,
    "custom_vmap_call": _custom_vmap,
    "linear_call": _linear_call,
    **dict.fromkeys(("run_state", "compute_on"), lambda scope: scope.body("jaxpr")),
}
_TAKE_ACCESSES = ("custom_jvp_call", "custom_vjp_call", "remat_opt")


def enter_custom(visit: Visit) -> list[Value]:
    """Binds one of `CUSTOM_CALLS` again, with its body and its rules rewritten."""
    name = visit.eqn.primitive.name
    extras, unpack = pack([x.access for x in visit.operands if name in _TAKE_ACCESSES])
    changes = CUSTOM_CALLS[name](RuleScope(visit, extras, unpack if extras else None))
    return visit.bind(arrays_of(visit.operands) + extras, **changes)


class Original(RuleScope):
    """An equation that is replaced by a program, with the interpreter's state just before it.

    That program, such as a blocked LU in place of JAX's own, may have loops that cannot be
    transposed, and differentiating it would not give the original's derivative. So it is
    differentiated and batched by the original's rules, and what those compute is interpreted again.
    """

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

        return self._bind(run, operands)

    def substitute(self, answer: Substitute, operands: Sequence[Value]) -> list[Value]:
        """Replaces the equation by the program that a handler gave."""
        self.answer = answer
        return self._bind(functools.partial(answer.compute, self.native), operands)

    def _bind(self, run: Callable[..., list[Any]], operands: Sequence[Value]) -> list[Value]:
        body = jax.make_jaxpr(run)(*(var.aval for var in self.eqn.invars))
        return list(map(Value, substituted_p.bind(*arrays_of(operands), jaxpr=body, original=self)))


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


substituted_p = core.Primitive(SUBSTITUTED)
substituted_p.multiple_results = True
substituted_p.def_impl(_run)
substituted_p.def_effectful_abstract_eval(_abstract_eval)
ad.primitive_jvps[substituted_p] = _jvp
ad.primitive_transposes[substituted_p] = _transpose
batching.primitive_batchers[substituted_p] = _batch
mlir.register_lowering(substituted_p, mlir.lower_fun(_run, multiple_results=True))
