"""The interpreter's rules for `custom_jvp`, `custom_vjp`, `custom_vmap` and similar calls.

A rule may be traced after the function around it, so nothing inside may close over an outer
tracer. Loop counters stop at these calls. Access paths enter those with derivative rules as extra
operands, and reach all but the backward rule.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxquant.interpreter.control import Rule, WalkerProtocol
from jaxquant.interpreter.operand_threading import Unpack, pack
from jaxquant.interpreter.origins import CONSTANT, DERIVATIVE, Origin
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Equation, Program
from jaxquant.tracking.access import Value
from jaxquant.tracking.leaves import is_array


class RuleScope:
    """Rewrites the parts of one call. Each rule numbers its sites as the call itself does.

    `extras` are the types of the operands that are appended to the call's own, for `unpack`.
    """

    def __init__(
        self, walker: WalkerProtocol, eqn: Equation, extras: list[Any], unpack: Unpack
    ) -> None:
        self.walker = walker.but(in_custom_rule=True, loops=())
        self.params = eqn.params
        self.extras, self._unpack = extras, unpack
        self._seen = walker.seen.copy()

    def _for_rule(self) -> WalkerProtocol:
        return self.walker.but(seen=self._seen.copy())

    def _rewrite(
        self,
        walker: WalkerProtocol,
        body: Program,
        origins: Sequence[Origin],
        unused: Sequence[Any] = (),
    ) -> Program:
        """`origins` are those of the last operands. Inputs beyond them are tangents or cotangents.

        The new body takes the operands, the extras, those derivatives, and then `unused`.
        """
        count, avals = len(origins), body.in_avals
        origins = [*origins, *[DERIVATIVE] * (len(avals) - count)]
        end = count + len(self.extras)

        def run(*args: Any) -> list[Any]:
            accesses = self._unpack(args[count:end])[0] if self.extras else [None] * count
            values = [*map(Value, args[:count], accesses[len(accesses) - count :])]
            values += map(Value, args[end : len(args) - len(unused)])
            return [x.array for x in walker.run(body, values, origins)]

        return compat.stage(run, [*avals[:count], *self.extras, *avals[count:], *unused], body)

    def jaxpr(self, param: Any, origins: Sequence[Origin]) -> Any:
        return self._rewrite(self.walker, Program.of(param), origins).as_param(param)

    def thunk(self, name: str, origins: Sequence[Origin], tangents: bool = False) -> Any:
        """A callable that gives (jaxpr, constants, ...) for a rule, from flags for its operands.

        With `tangents`, the rule takes one for each operand that is not flagged as having none.
        """

        @functools.cache
        def rewritten(*flags: Any) -> tuple[Any, ...]:
            jaxpr, consts, *rest = compat.unwrapped(self.params[name])(*flags[: len(origins)])
            pairs = zip(self.extras, flags[len(origins) :], strict=True) if tangents else ()
            unused = [aval.to_tangent_aval() for aval, zero in pairs if not zero]
            body = self._rewrite(self._for_rule(), Program(jaxpr, consts), origins, unused)
            return (body.jaxpr, body.consts, *rest)

        return compat.rewrapped(self.params[name], rewritten)

    def call(self, rule: Callable[..., Any], args: Sequence[Any], origins: Sequence[Origin]) -> Any:
        """Calls a Python rule with its contractions replaced. Only arrays are traced."""
        leaves, tree = jax.tree.flatten(tuple(args))
        traced = [i for i, leaf in enumerate(leaves) if is_array(leaf)]
        outputs: list[Any] = []

        def flat(*arrays: Any) -> list[Any]:
            given = dict(zip(traced, arrays, strict=True))
            result = rule(
                *jax.tree.unflatten(tree, [given.get(i, x) for i, x in enumerate(leaves)])
            )
            outputs.extend(jax.tree.flatten(result, is_leaf=_is_zero))
            return list(filter(is_array, outputs[0]))

        arrays = [leaves[i] for i in traced]
        body = Program.of(jax.make_jaxpr(flat)(*arrays))
        chosen = [origins[i] if i < len(origins) else DERIVATIVE for i in traced]
        results = iter(self._for_rule().run(body, list(map(Value, arrays)), chosen))
        return outputs[1].unflatten(next(results).array if is_array(x) else x for x in outputs[0])


def _is_zero(node: Any) -> bool:
    return isinstance(node, jax.interpreters.ad.Zero)


Changes = Callable[[RuleScope, Any, list[Origin]], dict[str, Any]]


def _rule(changes: Changes, takes_accesses: bool = False) -> Rule:
    """An interpreter rule that binds an equation again, with the parameters from `changes`."""

    def rule(
        walker: WalkerProtocol, eqn: Equation, operands: list[Value], origins: list[Origin]
    ) -> list[Value]:
        extras, unpack = pack([x.access for x in operands] if takes_accesses else [])
        new = changes(RuleScope(walker, eqn, list(map(jax.typeof, extras)), unpack), eqn, origins)
        return list(map(Value, compat.bind(eqn, [x.array for x in operands] + extras, **new)))

    return rule


def _custom_jvp(scope: RuleScope, eqn: Equation, origins: list[Origin]) -> dict[str, Any]:
    primals = origins[eqn.params["num_consts"] :]
    return {
        "call_jaxpr": scope.jaxpr(eqn.params["call_jaxpr"], origins),
        "jvp_jaxpr_fun": scope.thunk("jvp_jaxpr_fun", primals, tangents=True),
    }


def _custom_vjp(scope: RuleScope, eqn: Equation, origins: list[Origin]) -> dict[str, Any]:
    primals = origins[eqn.params["num_consts"] :]
    forward = compat.unwrapped(scope.thunk("fwd_jaxpr_thunk", primals))
    residuals: list[Origin] = []

    def fwd(*flags: Any) -> Any:
        jaxpr, consts = forward(*flags)
        inputs = primals + [CONSTANT] * len(scope.extras)
        computed = iter(scope.walker.origins.outputs(Program(jaxpr, consts), inputs))
        forwarded = compat.forwarded_residuals(eqn)
        residuals[:] = [next(computed) if i is None else origins[i] for i in forwarded]
        return jaxpr, consts

    def bwd(*args: Any) -> Any:
        result = scope.call(compat.unwrapped(eqn.params["bwd"]), args, residuals)
        return compat.with_zero_cotangents(result, scope.extras) if scope.extras else result

    return {
        "call_jaxpr": scope.jaxpr(eqn.params["call_jaxpr"], origins),
        "fwd_jaxpr_thunk": compat.rewrapped(eqn.params["fwd_jaxpr_thunk"], fwd),
        "bwd": compat.rewrapped(eqn.params["bwd"], bwd),
    }


def _remat_opt(scope: RuleScope, eqn: Equation, origins: list[Origin]) -> dict[str, Any]:
    return {
        "fwd_jaxpr": scope.jaxpr(eqn.params["fwd_jaxpr"], origins),
        "fun_jaxpr_thunk": scope.thunk("fun_jaxpr_thunk", origins[eqn.params["num_consts"] :]),
    }


def _custom_vmap(scope: RuleScope, eqn: Equation, origins: list[Origin]) -> dict[str, Any]:
    def rule(size: int, batched: Any, *args: Any) -> Any:
        return scope.call(functools.partial(eqn.params["rule"], size, batched), args, origins)

    return {"call": scope.jaxpr(eqn.params["call"], origins), "rule": rule}


def _linear_call(scope: RuleScope, eqn: Equation, origins: list[Origin]) -> dict[str, Any]:
    start = eqn.params["num_callee_consts"]

    def transpose() -> tuple[Any, Any]:
        jaxpr, consts = eqn.params["transpose_thunk"]()
        known = [CONSTANT] * len(consts) + origins[start : start + eqn.params["num_res"]]
        return scope.jaxpr(jaxpr, known), consts

    callee = scope.jaxpr(eqn.params["callee"], origins)
    return {"callee": callee, "transpose_thunk": functools.cache(transpose)}


def _plain(scope: RuleScope, eqn: Equation, origins: list[Origin]) -> dict[str, Any]:
    return {"jaxpr": scope.jaxpr(eqn.params["jaxpr"], origins)}


CUSTOM_RULES: dict[str, Rule] = {
    "custom_jvp_call": _rule(_custom_jvp, takes_accesses=True),
    "custom_vjp_call": _rule(_custom_vjp, takes_accesses=True),
    "remat_opt": _rule(_remat_opt, takes_accesses=True),
    "custom_vmap_call": _rule(_custom_vmap),
    "linear_call": _rule(_linear_call),
    "run_state": _rule(_plain),
    "compute_on": _rule(_plain),
}
