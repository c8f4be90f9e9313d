"""A convolution as one `dot_general` of its windows with its kernel.

Each row of the lhs is then one window, so a scale or a NaN reaches only the outputs that the
window does. XLA copies the input for each position in the kernel. A backend that reads the
windows where they lie leaves that copy unused, and so it is never made.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.layout import merged
from jaxquant.interpreter.handlers import Multiply, Product
from jaxquant.jaxprs.compat import Equation
from jaxquant.strided import Strided, strides_of
from jaxquant.tracking.access import Value

# Slices compile to faster code than a gather, but each one is an operation to compile.
_MAX_SLICES = 16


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
    """The windows of a padded input, given how many there are and their size along each axis."""
    if not all(isinstance(size, int) for size in x.shape):
        return None
    image, *places, _ = strides_of(x.shape)
    windows, taps = (
        [(n, step * place) for n, step, place in zip(shape, p[name], places, strict=True)]
        for shape, name in zip(shapes, ("window_strides", "rhs_dilation"), strict=True)
    )
    groups = (p["batch_group_count"], batch * image), (p["feature_group_count"], channels)
    return Strided(x, *map(merged, (groups, [(batch, image), *windows], [*taps, (channels, 1)])))


def convolve(eqn: Equation, operands: Sequence[Value], multiply: Multiply) -> jax.Array:
    """Computes a `conv_general_dilated` equation with one call of `multiply`."""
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
    product = Product.within(eqn, Value(x), kernel, (contracted, ((0,), (0,))))
    y = jnp.moveaxis(multiply(dataclasses.replace(product, sources=(source, None))), 0, -2)
    y = jnp.moveaxis(y.reshape(batch, *counts, features), -1, 1)
    return y.transpose(np.argsort(out_spec).tolist())
