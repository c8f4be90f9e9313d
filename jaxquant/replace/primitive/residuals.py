"""Saves activations for the backward pass in quantized form, where that pass would round them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxquant.backends import Selector, Target
from jaxquant.backends.devices import lowering_target
from jaxquant.contraction import Contraction
from jaxquant.formats.layout import Layout
from jaxquant.formats.qarray import QArray, assemble
from jaxquant.replace.primitive.call import Call, Operands, SiteConfig
from jaxquant.replace.primitive.lowering import scheme_settings
from jaxquant.schemes import keys

# Rounds the rhs of a backward product. Like `dot_p`, it is expanded once its target is known.
round_p = core.Primitive("jaxquant_round")
round_p.multiple_results = True
_ANYWHERE = Target("", partitioned=True, portable=True)


def _expand(target: Target, x: jax.Array, *key: Any, c: Contraction, config: SiteConfig) -> QArray:
    scheme: Any = config.scheme(target.platform)
    scheme = scheme.keyed(*key) if key else scheme
    return scheme.residual(c, x, Selector(config.backend if target.platform else "xla", target))


def _leaves(target: Target, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    return jax.tree.leaves(_expand(target, *operands, **params))


@functools.lru_cache(256)
def _result(c: Contraction, config: SiteConfig, dtype: Any) -> Any:
    x = jax.ShapeDtypeStruct(c.rhs_shape, dtype)
    return jax.eval_shape(functools.partial(_expand, _ANYWHERE, c=c, config=config), x)


@round_p.def_abstract_eval
def _abstract_eval(x: Any, *key: Any, c: Contraction, config: SiteConfig) -> list[Any]:
    leaves = jax.tree.leaves(_result(c, config, x.dtype))
    return [jax.core.ShapedArray(leaf.shape, leaf.dtype) for leaf in leaves]


def lower(platform: str, ctx: Any, *operands: Any, **params: Any) -> Any:
    expand = functools.partial(_leaves, lowering_target(ctx, platform), **params)
    with scheme_settings(params["config"]):
        return mlir.lower_fun(expand)(ctx, *operands)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple[Any, Any]:
    results = jax.vmap(functools.partial(_leaves, _ANYWHERE, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


def _no_second_derivative(primals: Any, tangents: Any, **params: Any) -> Any:
    raise NotImplementedError(
        "This gradient was traced with its activations kept as codes, so it cannot be "
        "differentiated again. Take both derivatives with no jit, scan or other staging between "
        "them and the decorated function, or use backward='native'."
    )


batching.primitive_batchers[round_p] = _batch
ad.primitive_jvps[round_p] = _no_second_derivative


def rounded(x: jax.Array, key: Any, c: Contraction, config: SiteConfig) -> QArray | None:
    """The codes of `x`, if reverse mode may save those in its place.

    `c` and `config` are those of the backward product, of which `x` is the rhs. `key` is for
    stochastic rounding.
    """
    scheme, mesh = config.nominal, jax.typeof(x).sharding.mesh
    # Merging axes into a matrix has no rule under explicit or manual sharding.
    plain = not (mesh.explicit_axes or mesh.manual_axes)
    if not (config.keeps_codes and plain and scheme and scheme.has_residual(c)):
        return None
    own_key = [keys.fold(key, 0)] if config.forward.random and key is not None else []
    leaves = round_p.bind(x, *own_key, c=c, config=config)
    return jax.tree.unflatten(jax.tree.structure(_result(c, config, x.dtype)), leaves)


def for_both_passes(call: Call, given: Operands) -> tuple[QArray, QArray] | None:
    """The rhs rounded once, and then transposed, if it is a weight in square blocks.

    Such blocks are the same along either axis, so the input gradient can use the forward codes.
    """
    c, config, w = call.contraction, call.config, given.rhs
    passes = config.forward, config.derivative(0).forward
    format = passes[0].formats[0]
    if not format or config.weights != (False, True) or config.adapted or any(call.stand_ins):
        return None
    alike = all(p.formats[0] == format and not (p.smooth or p.rotate) for p in passes)
    square = format.blocks and all(len(b) == 2 and b[0] == b[1] for b in format.blocks.values())
    in_order = list(c.contracted(1)) == sorted(c.contracted(1))
    fits = alike and square and in_order and given.static is None
    if not fits or (q := rounded(w, given.key, c, config)) is None:
        return None
    codes, grid = jax.tree.map(lambda x: x.swapaxes(1, 2), (q.unpacked(), q.grid))
    return q, assemble(codes, format, grid, Layout.identity(codes.shape), q.dtype)
