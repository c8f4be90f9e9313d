"""Each operation of the differential test: in JAX, and as a batch of matrix products in NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.backends.drawing import pick


class Operation(NamedTuple):
    """A function of a weight `w` and of `x`.

    Attributes:
        shapes: Those of w and x.
        fn: The function.
        matrices: Takes w and x to (batch, N, K) and (batch, M, K), in the rows that are rounded.
        place: Takes (batch, M, N) to the function's result.
    """

    shapes: tuple
    fn: Callable
    matrices: Callable
    place: Callable


def _dot(case):
    size, (lhs, rhs) = dict(zip("bmkn", case.sizes, strict=True)), case.layout.split(",")
    w, x = (lhs, rhs) if "n" in lhs else (rhs, lhs)
    batch = "b" * ("b" in lhs)
    dims = [[[axes.index(a) for a in group] for axes in (lhs, rhs)] for group in ("k", batch)]

    def matrices(*arrays):
        pairs = zip(arrays, (f"{w}->{batch}nk", f"{x}->{batch}mk"), strict=True)
        return [np.einsum(how, a).reshape(size["b"], -1, size["k"]) for a, how in pairs]

    def place(y):
        y = y.swapaxes(1, 2) if w == lhs else y
        return y if batch else y[0]

    def fn(*arrays):
        return lax.dot_general(*(arrays if w == lhs else arrays[::-1]), dims)

    return Operation([[size[a] for a in axes] for axes in (w, x)], fn, matrices, place)


def _ragged(case):
    groups, m, k, n = case.sizes
    owner = np.sort(np.random.default_rng(case.seed).integers(groups, size=m))
    counts = np.bincount(owner, minlength=groups).astype(np.int32)
    return Operation(
        [(groups, k, n), (m, k)],
        lambda w, x: lax.ragged_dot(x, w, counts),
        lambda w, x: (w.swapaxes(1, 2), x[None]),
        lambda y: y[owner, np.arange(m)],
    )


def _convolution(case):
    (groups, m, k, n), rng = case.sizes, np.random.default_rng(case.seed)
    window = (3, 3) if case.operation == "depthwise" else pick(rng, [(1, 1), (2, 3), (3, 3)])
    channels, images = -(-k // np.prod(window)), 1 + (m > 8)
    stride, gap, edge = (int(rng.integers(low, low + 2)) for low in (1, 1, 0))
    counts, reach = (min(m, 2), -(-m // (2 * images))), [(t - 1) * gap + 1 for t in window]
    sizes = [max((c - 1) * stride + r - 2 * edge, 1) for c, r in zip(counts, reach, strict=True)]
    counts = [(s + 2 * edge - r) // stride + 1 for s, r in zip(sizes, reach, strict=True)]
    names = pick(rng, ["NHWC", "NHWC", "NCHW"])
    order = ["NHWC".index(name) for name in names]

    def fn(w, x):
        options = {"dimension_numbers": (names, "HWIO", "NHWC"), "feature_group_count": groups}
        return lax.conv_general_dilated(
            x, w, (stride,) * 2, [(edge, edge)] * 2, rhs_dilation=(gap, gap), **options
        )

    def matrices(w, x):
        x = np.pad(x.transpose(np.argsort(order)), [(0, 0), (edge, edge), (edge, edge), (0, 0)])
        x = np.lib.stride_tricks.sliding_window_view(x, reach, (1, 2))
        x = x[:, ::stride, ::stride, :, ::gap, ::gap].reshape(-1, groups, channels, np.prod(window))
        w = w.reshape(-1, groups, n).transpose(1, 2, 0)
        return w, x.transpose(1, 0, 3, 2).reshape(groups, len(x), -1)

    shape = images, *sizes, groups * channels
    shapes = (*window, channels, groups * n), [shape[axis] for axis in order]
    return Operation(shapes, fn, matrices, lambda y: y.swapaxes(0, 1).reshape(images, *counts, -1))


def _backward(case, decorate):
    """`x` is the cotangent. For the weight's gradient, `w` is the forward product's activation."""
    (_, m, k, n), dense = case.sizes, decorate(lambda w, x: x @ w)

    def dx(w, x):
        return jax.vjp(lambda a: dense(w, a), jnp.zeros((m, n), x.dtype))[1](x)[0]

    def dw(w, x):
        return jax.vjp(lambda a: dense(a, w), jnp.zeros((n, m), x.dtype))[1](x)[0]

    if case.operation == "dx":
        return Operation([(n, k), (m, k)], dx, lambda w, x: (w[None], x[None]), lambda y: y[0])
    return Operation([(k, n), (k, m)], dw, lambda w, x: (w.T[None], x.T[None]), lambda y: y[0].T)


def operation_of(case, decorate):
    """The case's operation, and its function under `decorate`."""
    if case.operation in ("dx", "dw"):
        operation = _backward(case, decorate)
        return operation, operation.fn
    make = {"dot": _dot, "batched": _dot, "ragged": _ragged}.get(case.operation, _convolution)
    operation = make(case)
    return operation, decorate(operation.fn)
