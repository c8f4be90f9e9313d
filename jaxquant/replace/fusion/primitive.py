"""The primitive that stands for attention or for siblings, and holds their equations.

It is lowered to a backend's kernel if one accepts it, and otherwise to those equations.
Derivatives are always theirs.
"""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxquant.backends import Selector
from jaxquant.backends.base import Declined
from jaxquant.backends.devices import FAMILIES, lowering_target
from jaxquant.jaxprs.compat import Program
from jaxquant.jaxprs.primitives import FUSED
from jaxquant.replace.fusion import siblings
from jaxquant.replace.primitive import Call
from jaxquant.replace.primitive.lowering import scheme_settings

# Its parameters are the `jaxpr`, one product's `call`, and for attention the `job` that it is.
fused_p = core.Primitive(FUSED)
fused_p.multiple_results = True
fused_p.def_abstract_eval(lambda *_, jaxpr, **__: [x.aval for x in jaxpr.outvars])
fused_p.def_impl(lambda *operands, jaxpr, **_: Program(jaxpr)(*operands))


def _lower(platform: str, ctx: Any, *operands: Any, jaxpr: Any, job: Any, call: Call) -> Any:
    backend, apart = Selector(call.config.backend, lowering_target(ctx, platform)), Program(jaxpr)

    def joined(*inputs: jax.Array) -> Sequence[jax.Array]:
        return siblings.together(jaxpr, backend, *inputs) or apart(*inputs)

    if job is None:
        with scheme_settings(call.config):
            return mlir.lower_fun(joined)(ctx, *operands)
    if isinstance(kernel := backend.attention(job), Declined):
        return mlir.lower_fun(apart)(ctx, *operands)

    def run(*inputs: jax.Array) -> list[jax.Array]:
        known: dict[Any, Any] = {}
        arrays = jax.tree.map(lambda x: jnp.asarray(x.evaluate(inputs, known)), job)
        result, *statistics = kernel.run(arrays)
        if call.config.nominal.side == 0:  # type: ignore[union-attr]
            result = result.reshape(call.contraction.matrix_shape(0)[0], -1, job.values.width).mT
        pairs = zip((result, *statistics), ctx.avals_out, strict=True)
        return [x.reshape(aval.shape).astype(aval.dtype) for x, aval in pairs]

    with scheme_settings(call.config):
        return mlir.lower_fun(run)(ctx, *operands)


def _of_some(jaxpr: Any, operands: Sequence[Any]) -> Any:
    """The equations as a function of a dict, which overrides some operands by position."""
    return lambda some: Program(jaxpr)(*(some.get(i, x) for i, x in enumerate(operands)))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any, **_: Any) -> Any:
    along = {i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero}
    return jax.jvp(_of_some(jaxpr, primals), [{i: primals[i] for i in along}], [along])


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: Any, **_: Any) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    pull = jax.linear_transpose(_of_some(jaxpr, operands), linear)
    (found,) = pull(list(map(ad.instantiate_zeros, cotangents)))
    return list(map(found.get, range(len(operands))))


def _batch(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    """In attention, each entry of the batch gets what it would get alone."""
    if params["job"] is None:
        results = jax.vmap(Program(params["jaxpr"]), tuple(axes))(*operands)
        return results, [0] * len(results)

    def one(mapped: dict[int, Any]) -> list[jax.Array]:
        return fused_p.bind(*(mapped.get(i, x) for i, x in enumerate(operands)), **params)

    moved = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    results = lax.map(one, moved)
    return results, [0] * len(results)


def _pruned(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Leaves out the siblings whose results the caller drops, and so their weights."""
    eqn = rest[-1]  # Newer versions of JAX pass the live references before it.
    if eqn.params["job"] is not None or not any(used) or all(used):
        return [any(used)] * len(eqn.invars), eqn if any(used) else None
    jaxpr, read = partial_eval.dce_jaxpr(eqn.params["jaxpr"], used)
    invars, outvars = list(compress(eqn.invars, read)), list(compress(eqn.outvars, used))
    return read, eqn.replace(invars=invars, outvars=outvars, params=eqn.params | {"jaxpr": jaxpr})


partial_eval.dce_rules[fused_p] = _pruned
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
batching.primitive_batchers[fused_p] = _batch
mlir.register_lowering(fused_p, functools.partial(_lower, "other"))
for _platform in FAMILIES:
    mlir.register_lowering(fused_p, functools.partial(_lower, _platform), platform=_platform)
