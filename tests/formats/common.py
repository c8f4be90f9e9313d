"""Data and bounds that the format tests share."""

import numpy as np

MATMUL = (((1,), (0,)), ((), ()))


def normal(*shape, seed=0):
    """Normal values whose rows and columns differ in size, so that a misplaced scale shows."""
    rng = np.random.default_rng(seed)
    sizes = np.exp(rng.normal(size=(*shape[:-1], 1))) * np.exp(rng.normal(size=shape[-1]) / 2)
    return (rng.normal(size=shape) * sizes).astype(np.float32)


def repeated(values, block, shape):
    """One value per block, as one per entry."""
    values = np.asarray(values).astype(np.float64)
    return np.kron(values, np.ones(block))[tuple(map(slice, shape))]


def assert_is_product(result, a, b, per_tensor=False):
    """`result` is `a @ b` but for float32's rounding. `per_tensor` says that `b` has one range."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    # A sum of K terms errs by at most K units of 2**-24 of the sum of their magnitudes, and the
    # scalings by a few more. Folded offsets make a term as large as its rows' whole ranges.
    k = a.shape[-1]
    largest = np.abs(a).max(-1, keepdims=True) * np.abs(b).max(
        None if per_tensor else -2, keepdims=True
    )
    error = np.abs(np.asarray(result, np.float64) - a @ b)
    assert result.shape == (a @ b).shape
    assert (error <= (k + 8) * 2.0**-24 * k * largest).all(), error.max()


def same_bits(a, b):
    a, b = np.asarray(a), np.asarray(b)
    return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
