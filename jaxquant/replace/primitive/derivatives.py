"""Straight-through derivatives: those of the exact product, in the backward precisions.

The product with a tangent already has the backward precision, so that `jvp` and `grad` agree on
which products are rounded. Each is rounded along the axis that it contracts itself.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import ad

from jaxquant.contraction import Contraction
from jaxquant.formats import QArray
from jaxquant.interpreter import Product, Value
from jaxquant.replace.primitive import residuals
from jaxquant.replace.primitive.call import Call, SiteConfig, dot_p, multiply, replacing
from jaxquant.schemes import keys


def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    given = call.tree.unflatten(primals)
    forward, backward = residuals.for_both_passes(call, given) or (None, None)
    operands, tree = jax.tree.flatten(given._replace(rounded=forward) if forward else given)
    result = dot_p.bind(*operands, call=dataclasses.replace(call, tree=tree))
    terms = [
        _term(call, primals, side, tangents[call.position(side)], None if side else backward)
        for side in (0, 1)
        if call.stand_ins[side] is None and type(tangents[call.position(side)]) is not ad.Zero
    ]
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(lax.add, terms)


def _term(
    call: Call, primals: Sequence[Any], side: int, tangent: jax.Array, rounded: QArray | None
) -> jax.Array:
    """The product of one side's tangent with the other side, which may be `rounded` already."""
    given, c, config = call.tree.unflatten(primals), call.contraction, call.config.derivative(side)
    if given.static is not None and (scheme := call.config.nominal):
        tangent = scheme.mask(c, given.lhs, given.rhs, given.static, side, tangent)
    key = keys.fold(given.key, side + 1)

    def term(tangent: jax.Array, other: jax.Array, key: Any, residual: Any = None) -> jax.Array:
        pair = (Value(tangent), Value(other))
        product = Product(pair[side], pair[1 - side], dict(call.params))
        return multiply(product, config, key=key, residual=residual)

    other = call.array(primals, 1 - side)
    # A weight is alive anyway, so keeping it rounded as well would only add memory.
    if call.config.weights[1 - side] or call.stand_ins[1 - side] is not None:
        return term(tangent, other, key, rounded)
    backward = _transposed(config)
    return residuals.kept_rounded(term, tangent, other, key, _pulling(c, side), backward)


def _transposed(config: SiteConfig) -> SiteConfig:
    """JAX's transposed product has the cotangent as its lhs."""
    return dataclasses.replace(config, weights=(False, any(config.weights)))


def _pulling(c: Contraction, side: int) -> Contraction:
    """The backward contraction that gives one side's gradient: the cotangent by the other side."""
    batch, first = len(c.batch(0)), len(c.free(0))
    rank = len(c.out_shape)
    summed = range(batch, batch + first) if side else range(batch + first, rank)
    dims = ((tuple(summed), c.free(1 - side)), (tuple(range(batch)), c.batch(1 - side)))
    return Contraction(c.out_shape, c.shape(1 - side), dims, c.dtype)


def transpose(cotangent: Any, *operands: Any, call: Call) -> list[Any]:
    side = 0 if ad.is_undefined_primal(operands[0]) else 1
    results: list[Any] = [None] * len(operands)
    if type(cotangent) is ad.Zero:
        return results
    given, aval = call.tree.unflatten(operands), operands[call.position(side)].aval
    config = _transposed(call.config.derivative(side))

    def pull(known: jax.Array, cotangent: jax.Array) -> jax.Array:
        def linear(x: jax.Array) -> jax.Array:
            return call.native(known, x) if side else call.native(x, known)

        return jax.linear_transpose(linear, aval)(cotangent)[0]

    def how(product: Product) -> jax.Array:
        expected = _pulling(call.contraction, side).dimension_numbers
        fits = product.contraction.dimension_numbers == expected
        return multiply(product, config, key=given.key, rounded=given.residual if fits else None)

    results[call.position(side)] = replacing(pull, (call.array(operands, 1 - side), cotangent), how)
    return results
