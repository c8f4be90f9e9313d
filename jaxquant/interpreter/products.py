"""Turns each kind of contraction into one `dot_general`, which is all that a handler multiplies."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from jaxquant.contraction import Contraction
from jaxquant.formats.layout import merged
from jaxquant.interpreter.handlers import Multiply, Product
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Equation
from jaxquant.strided import Strided, strides_of
from jaxquant.tracking.access import Access, Cut, Value, arrays_of

Labels = list[list[Any]]
# Slices compile to faster code than a gather, but each one is an operation to compile.
_MAX_SLICES = 16


def flops_of(eqn: Equation, lhs: ShapedArray, rhs: ShapedArray) -> int:
    if eqn.primitive.name == "conv_general_dilated":
        kernel = (rhs.shape[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[1:])
        return 2 * eqn.outvars[0].aval.size * math.prod(kernel)
    groups = eqn.params.get("ragged_dot_dimension_numbers")
    dims = groups.dot_dimension_numbers if groups else eqn.params["dimension_numbers"]
    # Each entry of the lhs meets one entry of each of the rhs's rows, in its own batch and group.
    paired = (*dims[0][1], *dims[1][1], *(groups.rhs_group_dimensions if groups else ()))
    return 2 * lhs.size * math.prod(n for a, n in enumerate(rhs.shape) if a not in paired)


def obstacle_of(eqn: Equation, lhs: ShapedArray, rhs: ShapedArray) -> str | None:
    """Why a contraction cannot be replaced, or None."""
    result = eqn.outvars[0].aval
    inexact = [jnp.issubdtype(aval.dtype, jnp.inexact) for aval in (lhs, rhs, result)]
    if not (any(inexact[:2]) and inexact[2]):
        return "integer product: it is already exact"
    if result.dtype.kind != "c" and "c" in (lhs.dtype.kind, rhs.dtype.kind):
        return "complex product with a real result"
    if eqn.primitive.name == "dot_general" and not eqn.params["dimension_numbers"][0][0]:
        return "outer product: nothing is summed"
    if eqn.params.get("group_offset") is not None:
        return "ragged product with a group offset"
    if getattr(result.sharding.spec, "unreduced", None):
        return "the result is left unreduced over devices"
    return None


def replaced(eqn: Equation, operands: list[Value], multiply: Multiply) -> jax.Array:
    """Computes a contraction's equation with one call of `multiply`."""
    name, result = eqn.primitive.name, eqn.outvars[0].aval
    operands = [
        Value(jnp.asarray(x.array, result.dtype))
        if side < 2 and not jnp.issubdtype(jax.typeof(x.array).dtype, jnp.inexact)
        else dataclasses.replace(x, array=jnp.asarray(x.array))
        for side, x in enumerate(operands)
    ]
    if name == "dot_general":
        return _dot(eqn, operands, multiply)
    if any(math.prod(aval.shape) == 0 for aval in (result, *arrays_of(operands))):
        return compat.bind(eqn, arrays_of(operands))[0]

    def rearranged(*arrays: jax.Array) -> jax.Array:
        compute = _convolve if name == "conv_general_dilated" else _ragged_dot
        return compute(eqn, [Value(a, x.access) for a, x in zip(arrays, operands)], multiply)  # noqa: B905

    # Explicit sharding has no rule for windows or tiles: let the compiler place them.
    return compat.with_auto_axes(rearranged, result.sharding)(*arrays_of(operands))


def _dot(eqn: Equation, operands: Sequence[Value], multiply: Multiply) -> jax.Array:
    """Multiplies a `dot_general`, with batch axes that let a stored operand be read in place.

    Gathered experts become batch entries, since each is a matrix of its own. Keys and values that
    were repeated for grouped-query attention are not copied: a group's queries become rows instead.
    """
    product = Product(operands[0], operands[1], eqn.params)
    # Explicit sharding has no rule for splitting or adding a batch axis.
    if not eqn.outvars[0].aval.sharding.mesh.explicit_axes:
        for side, x in enumerate(operands):
            cut = x.access and x.access.cut
            rule = {"take": _by_expert, "repeat": _by_group}.get(cut.kind if cut else "")
            if rule and (result := rule(eqn, product, side, multiply)) is not None:
                return result
    return multiply(product)


def axis_names(eqn: Equation) -> Labels:
    """A name for each axis of a `dot_general`'s lhs, rhs and result, as in an einsum."""
    lhs, rhs = ([(side, a) for a in range(x.aval.ndim)] for side, x in enumerate(eqn.invars))
    (summed, other), (batch, paired) = eqn.params["dimension_numbers"]
    for left, right in zip((*summed, *batch), (*other, *paired), strict=True):
        rhs[right] = lhs[left]
    free = [name for name in lhs + rhs if (name in lhs) != (name in rhs)]
    return [lhs, rhs, [lhs[a] for a in batch] + free]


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
    """A path's last cut, and the digits of each of the value's axes, split at the cut axis."""
    assert access.cut is not None
    return access.cut, [access.cut.separated(d) for d in access.layout.axes[len(access.indices) :]]


def _by_expert(eqn: Equation, product: Product, side: int, multiply: Multiply) -> jax.Array | None:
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
    *labels, wanted = axis_names(eqn)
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


def _by_group(eqn: Equation, product: Product, side: int, multiply: Multiply) -> jax.Array | None:
    values, c = [product.lhs, product.rhs], product.contraction
    if values[side].qarray is None:
        return None
    cut, axes = _axes(values[side].access)  # type: ignore[arg-type]
    digit = (cut.size, cut.stride)
    axis = next((a for a in c.batch(side) if digit in (axes[a] or ())), None)
    if axis is None:
        return None
    *labels, wanted = axis_names(eqn)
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
    # The last index now picks from an axis of length 1, so both are dropped.
    n = len(access.indices) - 1
    layout = dataclasses.replace(
        access.layout, axes=access.layout.axes[:n] + access.layout.axes[n + 1 :]
    )
    access = dataclasses.replace(access, layout=layout, indices=access.indices[:n])
    values[side] = Value(lax.index_in_dim(repeated.array, 0, axis + 1, keepdims=False), access)
    del labels[side][axis + 1]
    wanted[wanted.index(name) : wanted.index(name) + 1] = names
    return _einsum(product, values, labels, wanted, multiply).reshape(c.out_shape)


def _product(eqn: Equation, lhs: Value, rhs: Value, dims: Any, source: Any = None) -> Product:
    """A `Product` with the precision and result type of `eqn`, a convolution or ragged product."""
    params = {"dimension_numbers": dims, "precision": eqn.params["precision"]}
    params |= {"preferred_element_type": eqn.outvars[0].aval.dtype, "out_sharding": None}
    return Product(lhs, rhs, params, (source, None))


def _windows(x: jax.Array, axis: int, count: int, size: int, stride: int, gap: int) -> jax.Array:
    """Replaces `axis` by two: `count` windows, and `size` positions in each."""
    if size > _MAX_SLICES:
        index = np.arange(count)[:, None] * stride + np.arange(size) * gap
        return jnp.take(x, index.astype(np.int32), axis, mode="clip")
    span = (count - 1) * stride + 1
    taps = [lax.slice_in_dim(x, i * gap, i * gap + span, stride, axis) for i in range(size)]
    return jnp.stack(taps, axis + 1)


def _in_place(
    x: jax.Array, p: Mapping[str, Any], batch: int, channels: int, *shapes: Sequence[int]
) -> Strided | None:
    """A strided view of a padded input's windows. `shapes` are their counts, then their sizes."""
    if not all(isinstance(size, int) for size in x.shape):
        return None
    image, *places, _ = strides_of(x.shape)
    windows, taps = (
        [(n, step * place) for n, step, place in zip(shape, p[name], places, strict=True)]
        for shape, name in zip(shapes, ("window_strides", "rhs_dilation"), strict=True)
    )
    groups = (p["batch_group_count"], batch * image), (p["feature_group_count"], channels)
    return Strided(x, *map(merged, (groups, [(batch, image), *windows], [*taps, (channels, 1)])))


def _convolve(eqn: Equation, operands: Sequence[Value], multiply: Multiply) -> jax.Array:
    """A convolution as the product of its windows with its kernel.

    Each row of the lhs is then one window, so a scale or a NaN reaches only the outputs that the
    window does. XLA copies the input for each position in the kernel. A backend that reads the
    windows where they lie leaves that copy unused, and so it is never made.
    """
    p, result = eqn.params, eqn.outvars[0].aval
    lhs_spec, rhs_spec, out_spec = p["dimension_numbers"]
    batch, features, *counts = (result.shape[axis] for axis in out_spec)
    _, channels, *sizes = (operands[1].array.shape[axis] for axis in rhs_spec)
    rank, groups = len(sizes), p["feature_group_count"] * p["batch_group_count"]

    x = operands[0].array.transpose((lhs_spec[0], *lhs_spec[2:], lhs_spec[1]))
    edges = [(lo, hi, d - 1) for (lo, hi), d in zip(p["padding"], p["lhs_dilation"], strict=True)]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    source = _in_place(x, p, batch, channels, counts, sizes)
    for i in reversed(range(rank)):
        x = _windows(x, 1 + i, counts[i], sizes[i], p["window_strides"][i], p["rhs_dilation"][i])
    x = x.transpose((0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1))
    if p["batch_group_count"] > 1:
        x = x.reshape(groups, batch, *x.shape[1:])
    else:
        x = jnp.moveaxis(x.reshape(*x.shape[:-1], groups, channels), -2, 0)

    kernel = operands[1].transpose((rhs_spec[0], *rhs_spec[2:], rhs_spec[1]))
    kernel = kernel.reshape((groups, features // groups, *sizes, channels))
    contracted = (tuple(range(rank + 2, 2 * rank + 3)), tuple(range(2, rank + 3)))
    product = _product(eqn, Value(x), kernel, (contracted, ((0,), (0,))), source)
    y = jnp.moveaxis(multiply(product), 0, -2)
    y = jnp.moveaxis(y.reshape(batch, *counts, features), -1, 1)
    return y.transpose(np.argsort(out_spec).tolist())


def _ragged_dot(eqn: Equation, operands: Sequence[Value], multiply: Multiply) -> jax.Array:
    """A ragged product, in which each group keeps its own scales."""
    lhs, rhs, sizes = operands[0], operands[1], operands[2].array.astype(jnp.int32)
    numbers, result = eqn.params["ragged_dot_dimension_numbers"], eqn.outvars[0].aval
    dims: Any = tuple(tuple(map(tuple, pair)) for pair in numbers.dot_dimension_numbers)
    ragged, group = numbers.lhs_ragged_dimensions[0], tuple(numbers.rhs_group_dimensions)
    c = Contraction(lhs.array.shape, rhs.array.shape, dims, result.dtype)

    def dot(lhs: Value, rhs: Value, dims: Any) -> jax.Array:
        return multiply(_product(eqn, lhs, rhs, dims))

    if ragged in c.batch(0):
        return dot(lhs, rhs, dims)
    # Group sizes may vary along the batch axes, and the axes of the same kind before `ragged`.
    kind = c.contracted(0) if ragged in c.contracted(0) else c.free(0)
    axes = c.batch(0) + kind
    ends = jnp.cumsum(sizes, axis=-1, dtype=jnp.int32)[..., None, :]
    position = jnp.arange(c.lhs_shape[ragged], dtype=jnp.int32)
    owner = (position[:, None] >= ends).sum(-1, dtype=jnp.int32)
    owner = owner.reshape(owner.shape + (1,) * (len(axes) - 1 - axes.index(ragged)))
    owner = jnp.broadcast_to(owner, [c.lhs_shape[axis] for axis in axes])
    owner = owner.reshape(c.matrix_shape(0)[0], -1)
    groups, rows = sizes.shape[-1], c.matrix(lhs.array, 0)
    if not group:
        member = (owner == jnp.arange(groups, dtype=jnp.int32)[:, None, None])[:, :, None, :]
        lhs, rhs = (Value(jnp.where(member, x, 0)) for x in (rows, c.matrix(rhs.array, 1)))
        return dot(lhs, rhs, (((3,), (3,)), ((0, 1), (0, 1)))).reshape(result.shape)
    free = tuple(axis for axis in c.free(1) if axis not in group)
    n = math.prod(c.rhs_shape[axis] for axis in free)
    experts = rhs.transpose(c.batch(1) + group + free + c.contracted(1))
    experts = experts.reshape((len(rows) * groups, n, c.k))
    # Rows past the last group belong to none, and give zeros.
    first = groups * jnp.arange(len(rows), dtype=jnp.int32)[:, None]
    owner = jnp.where(owner < groups, owner + first, len(rows) * groups).reshape(-1)
    return _by_tiles(rows.reshape(-1, c.k), experts, owner, dot).reshape(result.shape)


def _by_tiles(rows: jax.Array, experts: Value, owner: jax.Array, dot: Any) -> jax.Array:
    """Multiplies each row by the expert that owns it.

    Rows are dealt into tiles of one owner each. With tiles of ceil(M / G) rows, 2G tiles always
    suffice, so the work is about twice the least possible, whatever the group sizes.
    """
    m, count = len(rows), len(experts.array)
    height, tiles = -(-m // count), min(2 * count, m)
    members = jnp.zeros(count + 1, jnp.int32).at[owner].add(1)
    order = jnp.argsort(owner, stable=True)
    position = jnp.zeros(m, jnp.int32).at[order].set(np.arange(m, dtype=np.int32))
    rank = position - (jnp.cumsum(members) - members)[owner]
    needed = -(-members // height)
    tile_ends = jnp.cumsum(needed)
    slot = jnp.where(owner < count, (tile_ends - needed)[owner] * height + rank, tiles * height)
    tile_owner = jnp.minimum((jnp.arange(tiles)[:, None] >= tile_ends).sum(-1), count - 1)
    dealt = jnp.zeros_like(rows, shape=(tiles * height, rows.shape[1]))
    dealt = dealt.at[slot].set(rows, mode="drop").reshape(tiles, height, -1)

    access = experts.access
    if access is None:
        weights = Value(experts.array[tile_owner])
        products = dot(Value(dealt), weights, (((2,), (2,)), ((0,), (0,))))
    else:  # Taking one expert at a time keeps the access path, and so a prepared weight.

        def one(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
            weight = Value(experts.array[tile[1]], access.pick(0, tile[1]))
            return dot(Value(tile[0]), weight, (((1,), (1,)), ((), ())))

        products = lax.map(one, (dealt, tile_owner))
    return products.reshape(tiles * height, -1).at[slot].get(mode="fill", fill_value=0)
