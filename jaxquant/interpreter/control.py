"""The interpreter's rules for jit, remat, shard_map, scan, while, cond and linear solves.

Their bodies may close over outer tracers (prepared weights, loop counters), which become new
leading operands. Every other parameter, such as shardings and donation, stays as it was.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.interpreter.handlers import Loop
from jaxquant.interpreter.origins import ACTIVATION, Origin
from jaxquant.interpreter.visit import Cursor, Visit, pack
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.bodies import loop_of, rerun
from jaxquant.jaxprs.compat import Program
from jaxquant.jaxprs.fingerprints import fingerprint
from jaxquant.jaxprs.primitives import FUSED
from jaxquant.tracking.access import Access, Value, arrays_of


def _rewrite(
    walker: Cursor, jaxprs: Sequence[Any], operands: list[Value], origins: list[Origin]
) -> tuple[list[Any], list[Any], list[Access | None]]:
    """Rewrites bodies whose first inputs are `operands`. `origins` are those of all inputs.

    Returns the arrays that each body now takes in place of `operands`, the new bodies, and the
    access paths of the last body's results (None for a path that holds an inner tracer).
    """
    outer = set(map(id, jax.tree.leaves([x.access for x in operands])))
    leaving: list[Access | None] = []

    def is_valid(access: Access | None) -> bool:
        return all(isinstance(x, int) or id(x) in outer for x in jax.tree.leaves(access))

    def run(body: Program, *args: Any) -> list[Any]:
        known = [dataclasses.replace(x, array=a) for x, a in zip(operands, args, strict=False)]
        results = walker.run(body, [*known, *map(Value, args[len(known) :])], origins)
        leaving[:] = (x.access if is_valid(x.access) else None for x in results)
        return arrays_of(results)

    def opened(body: Program, *args: Any) -> list[Any]:
        given = dict(zip(map(id, consts), args, strict=False))
        return Program(body.jaxpr, [given[id(x)] for x in body.consts])(*args[len(consts) :])

    bodies = [compat.stage(partial(run, b), b.in_avals, b) for b in map(Program.of, jaxprs)]
    if consts := [const for body in bodies for const in body.consts]:
        avals = [*map(jax.typeof, consts), *bodies[0].in_avals]
        bodies = [compat.stage(partial(opened, b), avals, b) for b in bodies]
    return consts + arrays_of(operands), [b.as_param(jaxprs[0]) for b in bodies], leaving


def _call(visit: Visit) -> list[Value]:
    walker, eqn, operands, origins = visit
    args, (jaxpr,), accesses = _rewrite(walker, [eqn.params["jaxpr"]], operands, origins)
    changes = compat.with_leading_operands(eqn, len(args) - len(operands))
    jaxpr = walker.bodies.setdefault((eqn.params["jaxpr"], fingerprint(Program.of(jaxpr))), jaxpr)
    return list(map(Value, compat.bind(eqn, args, jaxpr=jaxpr, **changes), accesses))


def _inline(visit: Visit) -> list[Value]:
    """Inlines a call. A composite's name would let a compiler put the native product back."""
    return visit.walker.run(next(compat.programs_in(visit.eqn)), visit.operands, visit.origins)


def _cond(visit: Visit) -> list[Value]:
    walker, eqn, (index, *operands), origins = visit
    args, branches, _ = _rewrite(walker, eqn.params["branches"], operands, origins[1:])
    return visit.bind([index.array, *args], branches=tuple(branches))


def _while(visit: Visit) -> list[Value]:
    walker, eqn, operands, origins = visit
    loop, origins = loop_of(eqn), walker.origins.of_loop(eqn, origins)
    args, changes = [], dict[str, Any]()
    for part, own in (("cond", loop.test_consts), ("body", loop.consts)):
        inputs = origins[own] + origins[loop.carry]
        consts, (jaxpr,), _ = _rewrite(walker, [eqn.params[f"{part}_jaxpr"]], operands[own], inputs)
        changes |= {f"{part}_jaxpr": jaxpr, f"{part}_nconsts": len(consts)}
        args += consts
    return visit.bind(args + arrays_of(operands[loop.carry]), **changes)


def _scan(visit: Visit) -> list[Value]:
    walker, eqn, operands, origins = visit
    loop, length, origins = loop_of(eqn), eqn.params["length"], walker.origins.of_loop(eqn, origins)
    consts, init, xs = (operands[part] for part in (loop.consts, loop.carry, loop.xs))
    body, count = loop.body, loop.carried
    over_weights = any(origin.is_leaf_weight for origin in origins[loop.xs])

    def run(index: jax.Array, *args: Any) -> list[Any]:
        loops = () if walker.in_custom_rule else (*walker.loops, Loop(length, index, over_weights))
        inner = walker.but(repeats=walker.repeats * length, loops=loops)
        layers = [x.entry(array, index) for x, array in zip(xs, args[count:], strict=True)]
        values = [*consts, *map(Value, args[:count]), *layers]
        return arrays_of(inner.run(body, values, origins))

    # Staged first because lax.scan may trace its body twice, and a site is handed over once.
    avals = [jax.typeof(jnp.zeros((), jnp.int32)), *body.in_avals[len(consts) :]]
    staged = compat.stage(run, avals, body)

    def step(carry: list[Any], index: jax.Array, entries: list[Any]) -> tuple[list[Any], list[Any]]:
        results = staged(index, *carry, *entries)
        return results[:count], results[count:]

    carry, ys = rerun(eqn, step, arrays_of(init), arrays_of(xs))
    return list(map(Value, carry + ys))


def _linear_solve(visit: Visit) -> list[Value]:
    walker, eqn, operands, origins = visit
    jaxprs, lengths = eqn.params["jaxprs"], eqn.params["const_lengths"]
    args, parts, counts, start = [], {}, {}, 0
    for name, param, count in zip(jaxprs._fields, jaxprs, lengths, strict=True):
        own, start = slice(start, start + count), start + count
        if param is not None:
            inputs = origins[own] + [ACTIVATION] * (len(Program.of(param).in_avals) - count)
            # Only a derivative runs the other parts.
            inner = walker if name == "solve" else walker.but(repeats=0)
            consts, (parts[name],), _ = _rewrite(inner, [param], operands[own], inputs)
            counts[name] = len(consts)
            args += consts
    changes = {"jaxprs": jaxprs._replace(**parts), "const_lengths": lengths._replace(**counts)}
    return visit.bind(args + arrays_of(operands[start:]), **changes)


def _shard_map(visit: Visit) -> list[Value]:
    walker, eqn, operands, origins = visit
    p, count = eqn.params, len(operands)
    # A shard of a weight is rounded with scales of its own, which a stored weight does not have.
    whole = [
        x.access.narrowed() if x.access and _is_replicated(x.access, spec) else None
        for x, spec in zip(operands, p["in_specs"], strict=True)
    ]
    extras, unpack = pack(whole, walker.loops)

    def run(*args: Any) -> list[Any]:
        accesses, loops = unpack(args[count:])
        inner, values = walker.but(manual=True, loops=loops), list(map(Value, args, accesses))
        return arrays_of(inner.run(Program.of(p["jaxpr"]), values, origins))

    in_specs = (*p["in_specs"], *[jax.P()] * len(extras))
    mapped = compat.shard_map_like(eqn, run, in_specs, list(p["out_specs"]))
    return list(map(Value, mapped(*arrays_of(operands), *extras)))


def _is_replicated(access: Access, spec: jax.P) -> bool:
    own = [jax.typeof(x).sharding.spec for x in jax.tree.leaves(access.source)]
    return all(each == jax.P(*[None] * len(each)) for each in (spec, *own))


CONTROL_RULES: dict[str, Callable[[Visit], list[Value]]] = {
    **dict.fromkeys(("jit", "remat2"), _call),
    **dict.fromkeys(("closed_call", "core_call", "eval_jaxpr", "composite", FUSED), _inline),
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "custom_linear_solve": _linear_solve,
    "shard_map": _shard_map,
}
