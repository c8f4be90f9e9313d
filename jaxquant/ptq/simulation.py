"""Fake quantization: the quantized function, with floats in place of prepared weights.

Floats can be replaced one layer at a time, and differentiated. The caller gives each such weight
its rounded values. Here the activations that meet it are rounded, and multiplied natively.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats import Format, codec, shards, transforms
from jaxquant.formats.layout import Layout
from jaxquant.formats.static import Static
from jaxquant.interpreter import Handler, Product, SiteInfo, Value
from jaxquant.plan import Plan
from jaxquant.ptq import masks, pieces
from jaxquant.ptq.running import seeded_replacer, weight_accesses
from jaxquant.ptq.uses import Index, Weight
from jaxquant.replace.policy import decide, static_at
from jaxquant.schemes import family


class Basis(NamedTuple):
    """A weight's smoothing factors and rotation, as in `QArray.balance` and `QArray.rotated`."""

    balance: Any
    rotated: int


def without_sharding_rules(fn: Callable[..., Any], like: Any) -> Callable[..., Any]:
    """Wraps `fn` to run with automatic mesh axes. Its results get the shardings of `like`."""
    shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, like)
    axes = jax.sharding.get_abstract_mesh().explicit_axes
    specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
    return jax.sharding.auto_axes(fn, axes=axes, out_sharding=specs) if axes else fn


def layer_layout(layout: Layout, rank: int) -> Layout | None:
    """The layout of `leaf[i]`, or None unless axis 0 is a stack, beyond `rank` stored axes."""
    first = Layout.identity(layout.shape).axes[:1]
    if len(layout.axes) <= rank or layout.axes[:1] != first:
        return None
    return Layout(layout.shape[1:], layout.axes[1:])


def part_of(weight: Weight, leaf: Any, index: Index) -> jax.Array:
    """One (batch, rows, K) part of a weight, cast, on one device. Avoids copying other layers."""
    if layout := layer_layout(weight.layout, 3):
        layer = dataclasses.replace(weight, layout=layout)
        return part_of(layer, entry_of(leaf, index[0]), index[1:])
    whole = np.asarray(leaf) if shards.sharding_of(leaf) else leaf
    return pieces.cast(jnp.asarray(weight.layout.arrange(whole)[index]), weight.casts)


def entry_of(stack: Any, index: int) -> Any:
    """`stack[index]`, also where that axis is sharded explicitly."""
    sharding = jax.typeof(stack).sharding
    if not (sharding.spec and sharding.spec[0]):
        return stack[index]
    return stack.at[index].get(out_sharding=sharding.update(spec=jax.P(*sharding.spec[1:])))


def _rounded(
    product: Product, side: int, format: Format, basis: Basis, static: Static
) -> jax.Array:
    """Fake-quantizes one operand of a product, with a straight-through gradient."""
    c, x = product.contraction, product.arrays[side]

    def rounded(x: jax.Array, balance: Any, static: Static) -> jax.Array:
        factor = None if balance is None else transforms.reciprocal(balance)
        y = static.saturated(transforms.transformed(c.matrix(x, side), factor, basis.rotated), side)
        codes, grid = codec.fit_and_encode(y, format, static.grid(side))
        y = codec.decode(codes, format, grid, c.k)
        y = transforms.rotate(y, basis.rotated, inverse=True)
        return c.from_matrix(y if balance is None else y * balance, side).astype(x.dtype)

    frozen = lax.stop_gradient(x)
    return without_sharding_rules(rounded, x)(frozen, basis.balance, static) + (x - frozen)


def simulating(
    plan: Plan,
    bases: Mapping[int, Basis],
    see: Callable[[SiteInfo, Product], None] | None = None,
    masked: bool = False,
) -> Handler:
    """A fake-quantization handler for `Model.run` with `follow_weights`.

    `bases` has the `Basis` of each leaf that holds rounded values, by position. `see` is called on
    those leaves' products, with the activations rounded. `masked` is true inside `masks.following`.
    """
    replacer = seeded_replacer(plan)

    def handler(info: SiteInfo) -> Any:
        replaced = replacer(info)
        if info.obstacle:
            return replaced
        precision = plan.precision_at(info.path, info.name)
        applies = precision and (precision.stored or not decide(plan, info)[1])
        format = precision.formats[1] if precision and applies else None

        def multiply(product: Product) -> jax.Array:
            product = masks.by_whole_windows(info, product) if masked else product
            accesses = weight_accesses(product)
            side = next((side for side in accesses if accesses[side].leaf in bases), None)
            if side is None:
                return (replaced or Product.native)(product)
            access, other = accesses[side], 1 - side
            if format and not info.weights[other]:
                basis = bases[access.leaf]
                if basis.balance is not None:
                    *lead, _, k = access.layout.storage_shape
                    own = jnp.asarray(basis.balance).reshape(*lead, 1, k)[access.indices]
                    basis = basis._replace(balance=own.reshape(-1, 1, k))
                x = _rounded(product, other, format, basis, static_at(plan, info) or Static())
                product = dataclasses.replace(product, **{("lhs", "rhs")[other]: Value(x)})  # type: ignore[arg-type]
            if see:
                see(info, product)
            return product.native()

        if precision and family(precision).emulates:
            return multiply
        return functools.partial(Product.with_native_update, multiply=multiply)

    return handler
