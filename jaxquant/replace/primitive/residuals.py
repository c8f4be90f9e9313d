"""Keeps an activation for the backward pass as codes, where the backward product rounds it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxquant.backends import Selector, Target
from jaxquant.backends.devices import lowering_target
from jaxquant.contraction import Contraction
from jaxquant.replace.primitive.call import SiteConfig
from jaxquant.replace.primitive.lowering import scheme_settings
from jaxquant.schemes import keys

# Rounds the rhs of a backward product. Like `dot_p`, it is expanded once its target is known.
round_p = core.Primitive("jaxquant_round")
round_p.multiple_results = True
_ANYWHERE = Target("", partitioned=True, portable=True)


def _rounded(
    target: Target, x: jax.Array, *key: jax.Array, c: Contraction, config: SiteConfig
) -> Any:
    scheme: Any = config.scheme(target.platform)
    scheme = scheme.keyed(*key) if key else scheme
    return scheme.residual(c, x, Selector(config.backend if target.platform else "xla", target))


def _leaves(target: Target, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    return jax.tree.leaves(_rounded(target, *operands, **params))


@functools.lru_cache(256)
def _result(c: Contraction, config: SiteConfig, dtype: Any) -> Any:
    x = jax.ShapeDtypeStruct(c.rhs_shape, dtype)
    return jax.eval_shape(functools.partial(_rounded, _ANYWHERE, c=c, config=config), x)


@round_p.def_abstract_eval
def _abstract_eval(x: Any, *key: Any, c: Contraction, config: SiteConfig) -> list[Any]:
    leaves = jax.tree.leaves(_result(c, config, x.dtype))
    return [jax.core.ShapedArray(leaf.shape, leaf.dtype) for leaf in leaves]


def lower(platform: str, ctx: Any, *operands: Any, **params: Any) -> Any:
    expand = functools.partial(_leaves, lowering_target(ctx, platform), **params)
    with scheme_settings():
        return mlir.lower_fun(expand)(ctx, *operands)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple[Any, Any]:
    results = jax.vmap(functools.partial(_leaves, _ANYWHERE, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


@functools.partial(jax.jit, static_argnames=("c", "config"))
def _compiled(*operands: Any, c: Contraction, config: SiteConfig) -> Any:
    return round_p.bind(*operands, c=c, config=config)


def _execute(*operands: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, **params)


def _no_second_derivative(primals: Any, tangents: Any, **params: Any) -> Any:
    raise NotImplementedError(
        "This gradient was traced with its activations kept as codes, so it cannot be "
        "differentiated again. Take both derivatives with no jit, scan or other staging between "
        "them and the decorated function, or use backward='native'."
    )


round_p.def_impl(_execute)
batching.primitive_batchers[round_p] = _batch
ad.primitive_jvps[round_p] = _no_second_derivative


def kept_rounded(
    term: Callable[..., jax.Array],
    tangent: jax.Array,
    x: jax.Array,
    key: Any,
    c: Contraction,
    config: SiteConfig,
) -> jax.Array:
    """Returns `term(tangent, x, key)`, such that reverse mode saves `x` rounded if it can.

    Args:
        term: Also takes the rounded `x`, as its fourth argument.
        tangent: The operand in which `term` is linear.
        x: The other operand.
        key: For stochastic rounding, or None.
        c: The backward product, of which `x` is the rhs.
        config: The backward product's.
    """
    scheme, mesh = config.nominal, jax.typeof(x).sharding.mesh
    # Merging axes into a matrix has no rule under explicit or manual sharding.
    plain = not (mesh.explicit_axes or mesh.manual_axes)
    if not (config.keeps_codes and plain and scheme and scheme.has_residual(c)):
        return term(tangent, x, key)

    # Under a checkpoint, the arguments are all that is saved.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def from_codes(tangent: jax.Array, codes: Any, key: Any) -> jax.Array:
        return term(tangent, c.from_matrix(codes.dequantize(), 1), key, codes)

    own_key = [keys.fold(key, 0)] if config.forward.stochastic and key is not None else []
    leaves = round_p.bind(x, *own_key, c=c, config=config)
    codes = jax.tree.unflatten(jax.tree.structure(_result(c, config, x.dtype)), leaves)
    return from_codes(tangent, codes, key)
