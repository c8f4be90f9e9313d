"""Enters calls that carry rules of their own, and rewrites those rules when JAX traces them.

A rule's signature is fixed, so nothing inside may close over an outer tracer: these calls are
*sealed*. Trails and loop counters stop at them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax

from jaxquant.interpreter import compat
from jaxquant.interpreter.compat import Program
from jaxquant.interpreter.control import Rule
from jaxquant.interpreter.origins import CONSTANT, DERIVATIVE, Origin
from jaxquant.interpreter.trail import Value

if TYPE_CHECKING:
    from jaxquant.interpreter.walk import Walker


class _Sealed:
    """Rewrites the parts of one call. Each rule numbers its sites as the call itself does."""

    def __init__(self, walker: "Walker", eqn: Any) -> None:
        self.walker = walker.but(sealed=True, loops=())
        self.params = eqn.params
        self._seen = walker.seen.copy()

    def _for_rule(self) -> "Walker":
        return self.walker.but(seen=self._seen.copy())

    @staticmethod
    def _rewrite(walker: "Walker", body: Program, origins: Sequence[Origin]) -> Program:
        """Inputs beyond `origins` are tangents or cotangents."""
        origins = [*origins, *[DERIVATIVE] * (len(body.in_avals) - len(origins))]

        def run(*args: Any) -> list[Any]:
            return [x.array for x in walker.run(body, list(map(Value, args)), origins)]

        return compat.stage(run, body.in_avals, body)

    def jaxpr(self, param: Any, origins: Sequence[Origin]) -> Any:
        return self._rewrite(self.walker, Program.of(param), origins).as_param(param)

    def thunk(self, name: str, origins: Sequence[Origin]) -> Any:
        """A callable that gives (jaxpr, constants, ...) for a rule."""

        @functools.cache
        def rewritten(*flags: Any) -> tuple[Any, ...]:
            jaxpr, consts, *rest = compat.unwrapped(self.params[name])(*flags)
            body = self._rewrite(self._for_rule(), Program(jaxpr, consts), origins)
            return (body.jaxpr, body.consts, *rest)

        return compat.rewrapped(self.params[name], rewritten)

    def call(self, rule: Callable[..., Any], args: Sequence[Any], origins: Sequence[Origin]) -> Any:
        """Calls a Python rule with its contractions replaced. Only arrays are traced."""
        leaves, tree = jax.tree.flatten(tuple(args))
        traced = [i for i, leaf in enumerate(leaves) if _is_array(leaf)]
        outputs: list[Any] = []

        def flat(*arrays: Any) -> list[Any]:
            given = dict(zip(traced, arrays, strict=True))
            result = rule(
                *jax.tree.unflatten(tree, [given.get(i, x) for i, x in enumerate(leaves)])
            )
            outputs.extend(jax.tree.flatten(result, is_leaf=_is_zero))
            return list(filter(_is_array, outputs[0]))

        arrays = [leaves[i] for i in traced]
        body = Program.of(jax.make_jaxpr(flat)(*arrays))
        chosen = [origins[i] if i < len(origins) else DERIVATIVE for i in traced]
        results = iter(self._for_rule().run(body, list(map(Value, arrays)), chosen))
        return outputs[1].unflatten(next(results).array if _is_array(x) else x for x in outputs[0])


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (
        hasattr(leaf, "__array__") and leaf.dtype != jax.dtypes.float0
    )


def _is_zero(node: Any) -> bool:
    return isinstance(node, jax.interpreters.ad.Zero)


Changes = Callable[[_Sealed, Any, list[Origin]], dict[str, Any]]


def _rule(changes: Changes) -> Rule:
    """Makes a rule of a function that gives the equation's new parameters."""

    def rule(
        walker: "Walker", eqn: Any, operands: list[Value], origins: list[Origin]
    ) -> list[Value]:
        new = changes(_Sealed(walker, eqn), eqn, origins)
        return list(map(Value, compat.bind(eqn, [x.array for x in operands], **new)))

    return rule


def _custom_jvp(sealed: _Sealed, eqn: Any, origins: list[Origin]) -> dict[str, Any]:
    return {
        "call_jaxpr": sealed.jaxpr(eqn.params["call_jaxpr"], origins),
        "jvp_jaxpr_fun": sealed.thunk("jvp_jaxpr_fun", origins[eqn.params["num_consts"] :]),
    }


def _custom_vjp(sealed: _Sealed, eqn: Any, origins: list[Origin]) -> dict[str, Any]:
    primals = origins[eqn.params["num_consts"] :]
    forward = compat.unwrapped(sealed.thunk("fwd_jaxpr_thunk", primals))
    residuals: list[Origin] = []

    def fwd(*flags: Any) -> Any:
        jaxpr, consts = forward(*flags)
        computed = iter(sealed.walker.origins.outputs(Program(jaxpr, consts), primals))
        forwarded = compat.forwarded_residuals(eqn)
        residuals[:] = [next(computed) if i is None else origins[i] for i in forwarded]
        return jaxpr, consts

    def bwd(*args: Any) -> Any:
        return sealed.call(compat.unwrapped(eqn.params["bwd"]), args, residuals)

    return {
        "call_jaxpr": sealed.jaxpr(eqn.params["call_jaxpr"], origins),
        "fwd_jaxpr_thunk": compat.rewrapped(eqn.params["fwd_jaxpr_thunk"], fwd),
        "bwd": compat.rewrapped(eqn.params["bwd"], bwd),
    }


def _remat_opt(sealed: _Sealed, eqn: Any, origins: list[Origin]) -> dict[str, Any]:
    return {
        "fwd_jaxpr": sealed.jaxpr(eqn.params["fwd_jaxpr"], origins),
        "fun_jaxpr_thunk": sealed.thunk("fun_jaxpr_thunk", origins[eqn.params["num_consts"] :]),
    }


def _custom_vmap(sealed: _Sealed, eqn: Any, origins: list[Origin]) -> dict[str, Any]:
    def rule(size: int, batched: Any, *args: Any) -> Any:
        return sealed.call(functools.partial(eqn.params["rule"], size, batched), args, origins)

    return {"call": sealed.jaxpr(eqn.params["call"], origins), "rule": rule}


def _linear_call(sealed: _Sealed, eqn: Any, origins: list[Origin]) -> dict[str, Any]:
    start = eqn.params["num_callee_consts"]

    def transpose() -> tuple[Any, Any]:
        jaxpr, consts = eqn.params["transpose_thunk"]()
        known = [CONSTANT] * len(consts) + origins[start : start + eqn.params["num_res"]]
        return sealed.jaxpr(jaxpr, known), consts

    callee = sealed.jaxpr(eqn.params["callee"], origins)
    return {"callee": callee, "transpose_thunk": functools.cache(transpose)}


def _plain(sealed: _Sealed, eqn: Any, origins: list[Origin]) -> dict[str, Any]:
    return {"jaxpr": sealed.jaxpr(eqn.params["jaxpr"], origins)}


CUSTOM_RULES: dict[str, Rule] = {
    "custom_jvp_call": _rule(_custom_jvp),
    "custom_vjp_call": _rule(_custom_vjp),
    "remat_opt": _rule(_remat_opt),
    "custom_vmap_call": _rule(_custom_vmap),
    "linear_call": _rule(_linear_call),
    "run_state": _rule(_plain),
    "compute_on": _rule(_plain),
}
