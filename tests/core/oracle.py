"""The intN spec in Python's own integers and fractions."""

import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def round_rows(x, axes, bits):
    """`x` with each row on its intN grid, in float64. Codes are found in exact arithmetic."""
    x, q = np.asarray(x, np.float64), 2 ** (bits - 1) - 1
    size = np.abs(x).max(tuple(axes), keepdims=True, initial=0)
    code = np.vectorize(lambda v, s: round(q * Fraction(v) / Fraction(s)) if s else 0, [float])
    return code(x, size) * size / q


def dot_general(lhs, rhs, dims):
    (lhs_k, rhs_k), (lhs_b, rhs_b) = dims
    left, right = list(range(lhs.ndim)), list(range(lhs.ndim, lhs.ndim + rhs.ndim))
    for i, j in zip((*lhs_k, *lhs_b), (*rhs_k, *rhs_b), strict=True):
        right[j] = i
    free = [i for i in left + right if (left + right).count(i) == 1]
    return np.einsum(lhs, left, rhs, right, [*lhs_b, *free])


def int_dot(lhs, rhs, dims, bits):
    return dot_general(round_rows(lhs, dims[0][0], bits), round_rows(rhs, dims[0][1], bits), dims)


def int_matmul(lhs, rhs, bits=4):
    return int_dot(lhs, rhs, (((np.ndim(lhs) - 1,), (0,)), ((), ())), bits)


def int_conv2d(x, kernel, bits=4):
    """A valid NHWC by HWIO convolution, each window rounded as one row."""
    (n, h, w, _), (kh, kw, _, features) = x.shape, kernel.shape
    out = np.zeros((n, h - kh + 1, w - kw + 1, features))
    for i, j in itertools.product(*map(range, out.shape[1:3])):
        rows = x[:, i : i + kh, j : j + kw].reshape(n, -1)
        out[:, i, j] = int_matmul(rows, kernel.reshape(-1, features), bits)
    return out


def assert_product(actual, expected, roundings=6):
    """A product is rounded five times: both steps, their product, the sum and the result.

    Each costs half an eps of the entry; the oracle's own sum errs far less, against the largest.
    """
    eps = max(float(np.finfo(np.float32).eps), float(ml_dtypes.finfo(actual.dtype).eps))
    np.testing.assert_allclose(
        np.asarray(actual, np.float64),
        expected,
        rtol=roundings * eps / 2,
        atol=1e-13 * np.abs(expected).max(initial=0),
    )


def assert_close(actual, expected, roundings=64):
    """For results that take further float32 sums: half an eps of the largest entry for each."""
    atol = roundings * np.finfo(np.float32).eps / 2 * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=atol)
