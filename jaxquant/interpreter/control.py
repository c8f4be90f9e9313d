"""The interpreter's rules for jit, remat, shard_map, scan, while, cond and linear solves.

Their bodies may close over outer tracers (prepared weights, loop counters), which become new
leading operands. Every other parameter, such as shardings and donation, stays as it was.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxquant.interpreter.handlers import Loop
from jaxquant.interpreter.operand_threading import pack
from jaxquant.interpreter.origins import ACTIVATION, Origin, Origins
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.bodies import loop_of
from jaxquant.jaxprs.compat import Equation, Program
from jaxquant.jaxprs.fingerprints import fingerprint
from jaxquant.jaxprs.primitives import FUSED
from jaxquant.tracking.access import Access, Value


@dataclasses.dataclass(frozen=True, match_args=False)
class WalkerProtocol(Protocol):
    """What a rule needs of `walk.Walker`, which calls it."""

    origins: Origins
    seen: Any
    bodies: dict[Any, Any]
    loops: tuple[Loop, ...]
    repeats: int
    in_custom_rule: bool

    def but(self, **changes: Any) -> Self: ...

    def run(
        self, program: Program, args: Sequence[Value], origins: Sequence[Origin]
    ) -> list[Value]: ...


Rule = Callable[[WalkerProtocol, Any, list[Value], list[Origin]], list[Value]]


def _arrays(values: Sequence[Value]) -> list[Any]:
    return [value.array for value in values]


def _accesses(values: Sequence[Value]) -> list[Access | None]:
    return [value.access for value in values]


def _rewrite(
    walker: WalkerProtocol,
    param: Any,
    accesses: Sequence[Access | None],
    origins: Sequence[Origin],
    terms: Sequence[Any] = (),
) -> tuple[Program, list[Access | None]]:
    """The rewritten body, and those access paths of its results that are still valid outside."""
    body, leaving = Program.of(param), []
    outer = set(map(id, jax.tree.leaves(accesses)))

    def run(*args: Any) -> list[Any]:
        results = walker.run(
            body, list(map(Value, args, accesses, terms or [None] * len(args))), origins
        )
        for access in _accesses(results):
            valid = all(isinstance(x, int) or id(x) in outer for x in jax.tree.leaves(access))
            leaving.append(access if valid else None)
        return _arrays(results)

    return compat.stage(run, body.in_avals, body), leaving


def _open(bodies: Sequence[Program], like: Any) -> tuple[list[Any], list[Any]]:
    """Turns all the bodies' constants into leading inputs of each: (constants, parameters)."""
    consts = [const for body in bodies for const in body.consts]
    opened, start = [], 0
    for body in bodies:
        mine = slice(start, start + len(body.consts))
        start = mine.stop

        def run(*args: Any, body: Program = body, mine: slice = mine) -> list[Any]:
            return Program(body.jaxpr, args[mine])(*args[len(consts) :])

        avals = [*map(jax.typeof, consts), *body.in_avals]
        opened.append((compat.stage(run, avals, body) if consts else body).as_param(like))
    return consts, opened


def _jit(
    walker: WalkerProtocol, eqn: Equation, operands: list[Value], origins: list[Origin]
) -> list[Value]:
    terms = [x.terms for x in operands]
    body, accesses = _rewrite(walker, eqn.params["jaxpr"], _accesses(operands), origins, terms)
    consts, (jaxpr,) = _open([body], eqn.params["jaxpr"])
    changes = compat.jit_with_leading_operands(eqn, len(consts)) if consts else {}
    key = eqn.params["jaxpr"], fingerprint(Program.of(jaxpr))
    changes |= {"jaxpr": walker.bodies.setdefault(key, jaxpr)}
    return list(map(Value, compat.bind(eqn, consts + _arrays(operands), **changes), accesses))


def _remat(
    walker: WalkerProtocol, eqn: Equation, operands: list[Value], origins: list[Origin]
) -> list[Value]:
    terms = [x.terms for x in operands]
    body, accesses = _rewrite(walker, eqn.params["jaxpr"], _accesses(operands), origins, terms)
    consts, (jaxpr,) = _open([body], eqn.params["jaxpr"])
    prevent_cse = eqn.params["prevent_cse"]
    if isinstance(prevent_cse, tuple):
        prevent_cse = (False,) * len(consts) + prevent_cse
    changes = {"jaxpr": jaxpr, "prevent_cse": prevent_cse}
    return list(map(Value, compat.bind(eqn, consts + _arrays(operands), **changes), accesses))


def _inline(
    walker: WalkerProtocol, eqn: Equation, operands: list[Value], origins: list[Origin]
) -> list[Value]:
    """A composite's name would let a compiler put the native product back, so it is dropped."""
    return walker.run(next(compat.programs_in(eqn)), operands, origins)


def _cond(
    walker: WalkerProtocol, eqn: Equation, operands: list[Value], origins: list[Origin]
) -> list[Value]:
    branches = eqn.params["branches"]
    bodies = [_rewrite(walker, b, _accesses(operands[1:]), origins[1:])[0] for b in branches]
    consts, opened = _open(bodies, branches[0])
    index, *args = _arrays(operands)
    return list(map(Value, compat.bind(eqn, [index, *consts, *args], branches=tuple(opened))))


def _while(
    walker: WalkerProtocol, eqn: Equation, operands: list[Value], origins: list[Origin]
) -> list[Value]:
    loop, origins = loop_of(eqn), walker.origins.of_loop(eqn, origins)
    args, changes = [], {}
    for part, own in (("cond", loop.test_consts), ("body", loop.consts)):
        param = eqn.params[f"{part}_jaxpr"]
        accesses = _accesses(operands[own]) + [None] * len(eqn.outvars)
        body, _ = _rewrite(walker, param, accesses, origins[own] + origins[loop.carry])
        consts, (changes[f"{part}_jaxpr"],) = _open([body], param)
        changes[f"{part}_nconsts"] = len(consts) + len(operands[own])
        args += consts + _arrays(operands[own])
    return list(map(Value, compat.bind(eqn, args + _arrays(operands[loop.carry]), **changes)))


def _scan(
    walker: WalkerProtocol, eqn: Equation, operands: list[Value], origins: list[Origin]
) -> list[Value]:
    loop, length, origins = loop_of(eqn), eqn.params["length"], walker.origins.of_loop(eqn, origins)
    consts, init, xs = (operands[part] for part in (loop.consts, loop.carry, loop.xs))
    body, count = loop.body, loop.carried
    over_weights = any(origin.is_leaf_weight for origin in origins[loop.xs])

    def run(index: jax.Array, *args: Any) -> list[Any]:
        inner = walker.but(repeats=walker.repeats * length)
        if not walker.in_custom_rule:
            inner = inner.but(loops=(*walker.loops, Loop(length, index, over_weights)))
        accesses = [None] * count + [
            x.access.pick(0, index) if x.access and length else None for x in xs
        ]
        return _arrays(inner.run(body, consts + list(map(Value, args, accesses)), origins))

    # Staged first because lax.scan may trace its body twice, and a site is handed over once.
    counter = jnp.arange(length, dtype=jnp.int32)
    avals = [jax.typeof(jnp.zeros((), jnp.int32)), *body.in_avals[len(consts) :]]
    staged = compat.stage(run, avals, body)

    def step(carry: list[Any], x: tuple[jax.Array, list[Any]]) -> tuple[list[Any], list[Any]]:
        results = staged(x[0], *carry, *x[1])
        return results[:count], results[count:]

    options = {name: eqn.params[name] for name in ("reverse", "unroll")}
    carry, ys = lax.scan(step, _arrays(init), (counter, _arrays(xs)), **options)
    return list(map(Value, carry + ys))


def _linear_solve(
    walker: WalkerProtocol, eqn: Equation, operands: list[Value], origins: list[Origin]
) -> list[Value]:
    jaxprs, lengths = eqn.params["jaxprs"], eqn.params["const_lengths"]
    args, parts, counts, start = [], {}, {}, 0
    for name, param, count in zip(jaxprs._fields, jaxprs, lengths, strict=True):
        own, start = slice(start, start + count), start + count
        if param is not None:
            vectors = len(Program.of(param).in_avals) - count
            accesses = _accesses(operands[own]) + [None] * vectors
            # Only a derivative runs the other parts.
            inner = walker if name == "solve" else walker.but(repeats=0)
            body, _ = _rewrite(inner, param, accesses, origins[own] + [ACTIVATION] * vectors)
            consts, (parts[name],) = _open([body], param)
            counts[name] = len(consts) + count
            args += consts
        args += _arrays(operands[own])
    changes = {"jaxprs": jaxprs._replace(**parts), "const_lengths": lengths._replace(**counts)}
    return list(map(Value, compat.bind(eqn, args + _arrays(operands[start:]), **changes)))


def _shard_map(
    walker: WalkerProtocol, eqn: Equation, operands: list[Value], origins: list[Origin]
) -> list[Value]:
    p, count = eqn.params, len(operands)
    # A shard of a weight is rounded with scales of its own, which a stored weight does not have.
    whole = [
        x.access.narrowed() if x.access and _is_replicated(x.access, spec) else None
        for x, spec in zip(operands, p["in_specs"], strict=True)
    ]
    extras, unpack = pack(whole, walker.loops)

    def run(*args: Any) -> tuple[Any, ...]:
        accesses, loops = unpack(args[count:])
        inner, values = walker.but(manual=True, loops=loops), list(map(Value, args, accesses))
        return tuple(_arrays(inner.run(Program.of(p["jaxpr"]), values, origins)))

    mapped = jax.shard_map(
        run,
        mesh=p["mesh"],
        in_specs=(*p["in_specs"], *[PartitionSpec()] * len(extras)),
        out_specs=tuple(p["out_specs"]),
        axis_names=p["newly_manual_axes"],
        check_vma=p["check_vma"],
    )
    return list(map(Value, mapped(*_arrays(operands), *extras)))


def _is_replicated(access: Access, spec: PartitionSpec) -> bool:
    own = [jax.typeof(x).sharding.spec for x in jax.tree.leaves(access.source)]
    return all(each == PartitionSpec(*[None] * len(each)) for each in (spec, *own))


CONTROL_RULES: dict[str, Rule] = {
    "jit": _jit,
    "remat2": _remat,
    "closed_call": _inline,
    "core_call": _inline,
    "eval_jaxpr": _inline,
    "composite": _inline,
    FUSED: _inline,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "custom_linear_solve": _linear_solve,
    "shard_map": _shard_map,
}
