"""The two fused primitives: one for attention, and one for *siblings*.

Siblings are products of one input with several prepared weights, such as the query, key and value
layers. A backend may round that input once, and compute them all in one call. That changes no bit.

Each primitive holds the equations that it stands for, as its `jaxpr`, with one product's `call` and
attention's `job`. It is differentiated as those, and lowered to them if no kernel accepts it.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxquant.backends import Selector
from jaxquant.backends.base import Declined
from jaxquant.backends.devices import FAMILIES, lowering_target
from jaxquant.jaxprs.compat import Program, of_some
from jaxquant.jaxprs.primitives import FUSED
from jaxquant.replace.primitive import Call
from jaxquant.replace.primitive.lowering import scheme_settings
from jaxquant.replace.primitive.rules import one_by_one


def _lower_siblings(platform: str, ctx: Any, *operands: Any, jaxpr: Any, call: Call) -> Any:
    backend = Selector(call.config.backend, lowering_target(ctx, platform))

    def run(*inputs: jax.Array) -> list[jax.Array]:
        arrays, stages = dict(zip(jaxpr.invars, inputs, strict=True)), []
        for eqn in jaxpr.eqns:
            own = eqn.params["call"]
            given = own.tree.unflatten([arrays[x] for x in eqn.invars])
            scheme = own.config.nominal.located(given.sources)
            stages.append(scheme.staged(own.contraction, given.lhs, given.rhs, backend))
        if products := backend.matmuls([job for job, _ in stages]):
            return [finish(x) for (_, finish), x in zip(stages, products, strict=True)]
        return Program(jaxpr)(*inputs)

    with scheme_settings(call.config):
        return mlir.lower_fun(run)(ctx, *operands)


def _lower_attention(platform: str, ctx: Any, *args: Any, jaxpr: Any, job: Any, call: Call) -> Any:
    kernel = Selector(call.config.backend, lowering_target(ctx, platform)).attention(job)
    if isinstance(kernel, Declined):
        return mlir.lower_fun(Program(jaxpr))(ctx, *args)

    def run(*inputs: jax.Array) -> list[jax.Array]:
        known: dict[Any, Any] = {}
        arrays = jax.tree.map(lambda x: jnp.asarray(x.evaluate(inputs, known)), job)
        result, *statistics = kernel.run(arrays)
        if call.config.nominal.side == 0:  # type: ignore[union-attr]
            result = result.reshape(call.contraction.matrix_shape(0)[0], -1, job.values.width).mT
        pairs = zip((result, *statistics), ctx.avals_out, strict=True)
        return [x.reshape(aval.shape).astype(aval.dtype) for x, aval in pairs]

    with scheme_settings(call.config):
        return mlir.lower_fun(run)(ctx, *args)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any, **_: Any) -> Any:
    along = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero}
    return jax.jvp(of_some(Program(jaxpr), primals), [{i: primals[i] for i in along}], [along])


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: Any, **_: Any) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    pull = jax.linear_transpose(of_some(Program(jaxpr), operands), linear)
    (found,) = pull(list(map(ad.instantiate_zeros, cotangents)))
    return list(map(found.get, range(len(operands))))


def _batch_siblings(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    results = jax.vmap(Program(params["jaxpr"]), tuple(axes))(*operands)
    return results, [0] * len(results)


def _batch_attention(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    results = one_by_one(functools.partial(attention_p.bind, **params), operands, axes)
    return results, [0] * len(results)


def _pruned(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Leaves out the siblings whose results the caller drops, and so their weights."""
    eqn = rest[-1]  # Newer versions of JAX pass the live references before it.
    if not any(used) or all(used):
        return [any(used)] * len(eqn.invars), eqn if any(used) else None
    jaxpr, read = partial_eval.dce_jaxpr(eqn.params["jaxpr"], used)
    invars, outvars = list(compress(eqn.invars, read)), list(compress(eqn.outvars, used))
    return read, eqn.replace(invars=invars, outvars=outvars, params=eqn.params | {"jaxpr": jaxpr})


def _fused(lower: Callable[..., Any], batch: Callable[..., Any]) -> core.Primitive:
    """Makes one of the two primitives. They share a name, as other passes treat them alike."""
    primitive = core.Primitive(FUSED)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, jaxpr, **__: [x.aval for x in jaxpr.outvars])
    primitive.def_impl(lambda *operands, jaxpr, **_: Program(jaxpr)(*operands))
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = _jvp, _transpose
    batching.primitive_batchers[primitive] = batch
    for platform in None, *FAMILIES:
        mlir.register_lowering(primitive, functools.partial(lower, platform or "other"), platform)
    return primitive


attention_p = _fused(_lower_attention, _batch_attention)
siblings_p = _fused(_lower_siblings, _batch_siblings)
partial_eval.dce_rules[siblings_p] = _pruned
