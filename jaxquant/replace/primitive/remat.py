"""Makes `jax.checkpoint`'s policies treat a replaced product as the `dot_general` that it was."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import ad_checkpoint, lax
from jax.extend import core

from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Equation


def split_by_policy(
    policy: Callable[..., Any], unknown: Sequence[bool], available: Sequence[bool], eqn: Equation
) -> tuple[Any, Any, list[bool], list[bool], list[Any]]:
    """The rule by which `jax.checkpoint` deals a replaced contraction to its two passes.

    An operand is `unknown` if it depends on a tangent, and `available` if the backward pass has it
    already. Returns the equations for the forward and the backward pass, if any; those two flags
    for the result; and the variables that the backward pass now needs saved.
    """
    pairs = zip(eqn.invars, available, strict=True)
    needed = [x for x, have in pairs if not have and not isinstance(x, core.Literal)]
    if any(unknown):
        return None, eqn, [True], [True], needed
    call, avals = eqn.params["call"], [x.aval for x in eqn.invars]
    choice = policy(lax.dot_general_p, *call.avals(avals), **dict(call.params))
    if choice is True or choice is ad_checkpoint.Saveable:
        return eqn, None, [False], [False], []
    if not isinstance(choice, ad_checkpoint.Offloadable):
        return eqn, eqn, [False], [True], needed

    def offload(*args: Any) -> tuple[Any, Any]:
        (result,) = compat.bind(eqn, args)
        return result, jax.device_put(result, _space(choice.dst))

    forward = _as_equation(offload, eqn.invars, eqn.outvars)
    saved = forward.outvars[1:]
    backward = _as_equation(lambda x: jax.device_put(x, _space(choice.src)), saved, eqn.outvars)
    return forward, backward, [False], [True], saved


def _space(memory_kind: str) -> Any:
    return jax.memory.Space.Host if memory_kind.endswith("host") else jax.memory.Space.Device


def _as_equation(fn: Callable[..., Any], inputs: Sequence[Any], leading: Sequence[Any]) -> Any:
    """One equation that applies `fn` to these variables, and whose first results are `leading`."""
    (eqn,) = jax.make_jaxpr(jax.jit(fn))(*(x.aval for x in inputs)).eqns
    return eqn.replace(invars=list(inputs), outvars=[*leading, *eqn.outvars[len(leading) :]])
