"""Expands the primitive into its scheme's operations, for the platform being lowered for."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._util.warnings import explained
from jaxquant.backends import Selector, Target
from jaxquant.backends.devices import default_target, lowering_target
from jaxquant.formats.prepared import Prepared
from jaxquant.interpreter.handlers import KEPT
from jaxquant.jaxprs import compat
from jaxquant.replace.primitive.call import Call, SiteConfig, dot_p
from jaxquant.schemes import family


class BackendRefusal(ValueError):
    """The backend that a plan insists on has no kernel for a product."""


def expand(call: Call, backend: Selector, *operands: Any) -> jax.Array:
    """What the primitive computes on `backend`. Trace it with 64-bit types enabled."""
    c, config = call.contraction, call.config
    lhs, rhs, static, key, rounded, _, sources = call.tree.unflatten(operands)
    scheme = config.scheme(backend.target.platform)
    if scheme is None:
        return lax.dot_general_p.bind(lhs, rhs, **dict(call.params) | {"out_sharding": None})
    if any(isinstance(size, int) and size == 0 for size in c.lhs_shape + c.rhs_shape):
        return jnp.zeros(c.out_shape, c.dtype)
    with explained(f"Cannot compute {config.site or 'a site'} in {config.forward}: "):
        scheme.check(c)
    given = lhs, rhs
    # A weight that was prepared for another platform's scheme is prepared again.
    lhs, rhs = (
        call.array(operands, side) if isinstance(x, Prepared) and not scheme.accepts(x, side) else x
        for side, x in enumerate((lhs, rhs))
    )
    rhs = rhs if rounded is None else rounded
    # A source holds only for the very operand that it came with.
    scheme = scheme.located(
        [s if x is y else None for s, x, y in zip(sources, (lhs, rhs), given, strict=True)]
    )
    scheme = scheme.keyed(key) if config.forward.random else scheme
    result = scheme.multiply(c, lhs, rhs, backend, static)
    if config.backend not in ("auto", "xla") and backend.name == "xla":
        raise BackendRefusal(
            f"backend={config.backend!r} was asked for, but no kernel computes {config.forward} "
            f"at {config.site}: {backend.reason}. Use backend='auto' to fall back to XLA."
        )
    return result


@contextlib.contextmanager
def scheme_settings(config: SiteConfig) -> Iterator[None]:
    """The JAX options that schemes assume. Use it only around a whole, final expansion."""
    if family(config.forward).runs_users_code:
        yield
        return
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
    ):
        yield


def rehearse(call: Call, operands: Sequence[Any], target: Target) -> Selector:
    """Traces the expansion, to raise its errors early and to learn its backend."""
    backend, given = Selector(call.config.backend, target), call.tree.unflatten(operands)
    if given.key is None:  # A listing has none, and only its type matters here.
        operands, tree = jax.tree.flatten(given._replace(key=np.zeros(2, np.uint32)))
        call = dataclasses.replace(call, tree=tree)
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in map(jax.typeof, operands)]
    with scheme_settings(call.config):
        jax.eval_shape(functools.partial(expand, call, backend), *shapes)
    return backend


def inline(call: Call, operands: Sequence[Any]) -> jax.Array:
    """Expands a product at once, so that JAX differentiates the expansion itself."""
    run = functools.partial(expand, call, Selector("xla", default_target()))
    result, _ = dot_p.abstract_eval(*map(jax.typeof, operands), call=call)
    with jax.named_scope(KEPT):
        return compat.with_auto_axes(run, result.sharding)(*operands)


def lower(platform: str, ctx: Any, *operands: Any, call: Call) -> Any:
    target = lowering_target(ctx, platform)
    backend = Selector(call.config.backend, target)
    with scheme_settings(call.config):
        return compat.lower_unsharded(functools.partial(expand, call, backend), ctx, operands)
