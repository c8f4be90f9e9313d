"""Where the calls and loops of a jaxpr keep their bodies, and which operands each body gets.

Every pass over a program has its own rules for `scan`, `while` and `cond`, since each carries
different data through them. All those rules read the operands' positions from here.

    >>> total = lambda w, xs: jax.lax.scan(lambda c, x: (c + w * x, c), 0.0, xs)
    >>> loop = loop_of(jax.make_jaxpr(total)(2.0, jnp.ones(3)).eqns[-1])
    >>> [["w", "c", "xs"][part] for part in (loop.consts, loop.carry, loop.xs)]
    [['w'], ['c'], ['xs']]
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxquant.jaxprs.compat import Equation, Program, programs_in

T = TypeVar("T")

LOOPS = frozenset({"scan", "while"})
# Calls that only run their body.
PLAIN_CALLS = frozenset({"jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "shard_map"})
# The plain calls, and those whose body comes with a name, rules or effects of its own.
_CALLS = PLAIN_CALLS | {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "linear_call"}
_CALLS |= {"composite", "remat_opt", "compute_on", "run_state"}


def call_of(eqn: Equation) -> Program | None:
    """The body of a call, if it takes the equation's operands and gives its results."""
    body = next(programs_in(eqn)) if eqn.primitive.name in _CALLS else None
    counts = body and (len(body.in_avals), len(body.jaxpr.outvars))
    return body if counts == (len(eqn.invars), len(eqn.outvars)) else None


def branches_of(eqn: Equation) -> list[Program]:
    """The branches of a `cond`. Its first operand picks one, which takes the other operands."""
    return list(map(Program.of, eqn.params["branches"]))


class LoopParts(NamedTuple):
    """The parts of a `scan` or a `while`. The slices index its operands, and are in order.

    The body takes `consts`, `carry` and one entry of each of `xs`. It gives the next carry, and
    then the entries that a scan stacks. A while's `test` takes `test_consts` and `carry`.
    """

    body: Program
    test: Program | None
    test_consts: slice
    consts: slice
    carry: slice
    xs: slice

    @property
    def carried(self) -> int:
        """How many values are carried."""
        return self.carry.stop - self.carry.start

    def body_inputs(self, operands: Sequence[T]) -> list[T]:
        return list(operands[self.consts.start :])

    def test_inputs(self, operands: Sequence[T]) -> list[T]:
        return [*operands[self.test_consts], *operands[self.carry]]

    def settled(
        self,
        operands: Sequence[T],
        outputs: Callable[[Program, list[T]], Sequence[T]],
        join: Callable[[T, T], T],
    ) -> list[T]:
        """The fixed point of a dataflow analysis: operand facts that hold in every iteration."""
        facts = list(operands)
        while True:
            joined = list(map(join, facts[self.carry], outputs(self.body, self.body_inputs(facts))))
            if joined == facts[self.carry]:
                return facts
            facts[self.carry] = joined


def loop_of(eqn: Equation) -> LoopParts:
    p, test, skip = eqn.params, None, 0
    if eqn.primitive.name == "while":
        body, test, skip = p["body_jaxpr"], Program.of(p["cond_jaxpr"]), p["cond_nconsts"]
        consts, carried = p["body_nconsts"], len(eqn.outvars)
    elif "ft_in" in p:  # From jax 0.11.
        body, (consts, carried, _) = p["jaxpr"], map(len, p["ft_in"].unpack())
    else:
        body, consts, carried = p["jaxpr"], p["num_consts"], p["num_carry"]
    start, stop = skip + consts, skip + consts + carried
    parts = slice(0, skip), slice(skip, start), slice(start, stop), slice(stop, None)
    return LoopParts(Program.of(body), test, *parts)


def rerun(
    eqn: Equation, step: Callable[..., Any], state: Any, xs: Any, goes_on: Any = None
) -> tuple[Any, list[Any]]:
    """Rebuilds a loop around a new state pytree. Returns the last state and a scan's outputs.

    `step(state, index, entries)` returns the next state and a list of outputs to stack. A scan
    passes it a counter and one entry of `xs`. A while has neither, and runs while `goes_on(state)`.
    """
    if eqn.primitive.name == "while":
        return jax.lax.while_loop(goes_on, lambda state: step(state, None, [])[0], state), []
    options = {name: eqn.params[name] for name in ("reverse", "unroll")}
    counter = jnp.arange(eqn.params["length"], dtype=jnp.int32)
    return jax.lax.scan(lambda state, x: step(state, *x), state, (counter, xs), **options)


def is_batched_while(eqn: Equation) -> bool:
    """Whether `eqn` is a vmapped `while` whose batch entries each have their own trip count."""
    return eqn.primitive.name == "while" and eqn.params["cond_jaxpr"].out_avals[0].ndim > 0
