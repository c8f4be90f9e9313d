"""Chooses the batch axes of a product so that a stored operand is read where it lies.

Gathered experts become batch entries, since each is a matrix of its own. Keys and values that
were repeated for grouped-query attention are not: the queries of a group become rows instead.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.interpreter.handlers import Multiply, Product
from jaxquant.jaxprs.compat import Equation
from jaxquant.tracking.access import Access, Cut, Value

Labels = list[list[Any]]


def dot(eqn: Equation, operands: Sequence[Value], multiply: Multiply) -> jax.Array:
    """Computes a `dot_general` equation with one call of `multiply`."""
    product = Product(operands[0], operands[1], eqn.params)
    # Explicit sharding has no rule for splitting or adding a batch axis.
    if not eqn.outvars[0].aval.sharding.mesh.explicit_axes:
        for side, x in enumerate(operands):
            cut = x.access and x.access.cut
            rule = {"take": _by_expert, "repeat": _by_group}.get(cut.kind if cut else "")
            if rule and (result := rule(product, side, multiply)) is not None:
                return result
    return multiply(product)


def _labels(product: Product) -> tuple[Labels, list[Any]]:
    """A name for each axis of both operands, and of the result, as in an einsum."""
    c = product.contraction
    labels: Labels = [[(side, a) for a in range(len(c.shape(side)))] for side in (0, 1)]
    for left, right in zip(c.batch(0) + c.contracted(0), c.batch(1) + c.contracted(1), strict=True):
        labels[1][right] = labels[0][left]
    result = [labels[0][a] for a in c.batch(0) + c.free(0)] + [labels[1][a] for a in c.free(1)]
    return labels, result


def _einsum(
    product: Product, values: Sequence[Value], labels: Labels, wanted: list[Any], multiply: Multiply
) -> jax.Array:
    summed = [(0, a) for a in product.contraction.contracted(0) if (0, a) not in wanted]
    batch = [name for name in wanted if name in labels[0] and name in labels[1]]
    dims = tuple(tuple(tuple(map(own.index, x)) for own in labels) for x in (summed, batch))
    params = {**product.params, "dimension_numbers": dims, "out_sharding": None}
    made = batch + [name for own in labels for name in own if name not in batch + summed]
    return multiply(Product(values[0], values[1], params)).transpose(list(map(made.index, wanted)))


def _axes(access: Access) -> tuple[Cut, list[Any]]:
    """The last cut, and the separated digits of each of the value's axes."""
    assert access.cut is not None
    return access.cut, [access.cut.separated(d) for d in access.layout.axes[len(access.indices) :]]


def _by_expert(product: Product, side: int, multiply: Multiply) -> jax.Array | None:
    values, c = [product.lhs, product.rhs], product.contraction
    cut, axes = _axes(values[side].access)  # type: ignore[arg-type]
    if None in axes:
        return None
    own = [a for a, digits in enumerate(axes) if any(map(cut.owns, digits))]
    digits = tuple(digit for a in own for digit in axes[a])
    rows = math.prod(c.shape(side)[a] for a in c.free(side) if a not in own)
    whole = all(map(cut.owns, digits)) and math.prod(size for size, _ in digits) == cut.size
    if not whole or rows == 1 or set(own) >= set(c.contracted(side)):
        return None
    labels, wanted = _labels(product)
    # A sum over the experts is taken afterwards, since each has scales of its own.
    later = [labels[side][a] for a in own if a in c.contracted(side)]
    wanted, axes_later = later + wanted, tuple(range(len(later)))
    if added := [a for a in own if a in c.free(side)]:
        other = values[1 - side].array
        values[1 - side] = Value(lax.broadcast(other, [c.shape(side)[a] for a in added]))
        labels[1 - side] = [labels[side][a] for a in added] + labels[1 - side]
    result = _einsum(product, values, labels, wanted, multiply)
    if cut.missing is not None:
        missing = cut.per_entry(cut.missing, digits).reshape([c.shape(side)[a] for a in own])
        places = [wanted.index(labels[side][a]) for a in own]
        missing = missing.transpose(sorted(range(len(own)), key=places.__getitem__))
        missing = lax.broadcast_in_dim(missing, result.shape, sorted(places))
        result = jnp.where(missing, jnp.nan, result)
    return result.sum(axes_later) if later else result


def _by_group(product: Product, side: int, multiply: Multiply) -> jax.Array | None:
    values, c = [product.lhs, product.rhs], product.contraction
    if values[side].qarray is None:
        return None
    cut, axes = _axes(values[side].access)  # type: ignore[arg-type]
    digit = (cut.size, cut.stride)
    axis = next((a for a in c.batch(side) if digit in (axes[a] or ())), None)
    if axis is None:
        return None
    labels, wanted = _labels(product)
    name, at = labels[side][axis], axes[axis].index(digit)
    sizes = [size for size, _ in axes[axis]]
    split = [math.prod(sizes[:at]), cut.size, math.prod(sizes[at + 1 :])]
    names = [(name, "before"), (name, "group"), (name, "after")]
    for i, x in enumerate(values):
        a = labels[i].index(name)
        values[i] = x.reshape([*c.shape(i)[:a], *split, *c.shape(i)[a + 1 :]])
        labels[i][a : a + 1] = names
    repeated = values[side]
    access = repeated.access and repeated.access.pick(axis + 1, 0).uncut()
    if access is None:
        return None
    # The index is that of an axis with one entry.
    n = len(access.indices) - 1
    layout = dataclasses.replace(
        access.layout, axes=access.layout.axes[:n] + access.layout.axes[n + 1 :]
    )
    access = dataclasses.replace(access, layout=layout, indices=access.indices[:n])
    values[side] = Value(lax.index_in_dim(repeated.array, 0, axis + 1, keepdims=False), access)
    del labels[side][axis + 1]
    wanted[wanted.index(name) : wanted.index(name) + 1] = names
    return _einsum(product, values, labels, wanted, multiply).reshape(c.out_shape)
