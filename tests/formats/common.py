"""Data and bounds that the format tests share."""

import numpy as np

from jaxquant import QArray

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


def _magnitudes(x, axis, offsets):
    """The size of each entry as it is summed. A folded offset adds up to a row's whole range."""
    format, size = getattr(x, "format", None), np.abs(np.asarray(x, np.float64))
    if offsets or (
        isinstance(x, QArray) and (format.offset or (format.integer and format.integer.shift))
    ):
        shared = isinstance(x, QArray) and not format.row_local
        return size + size.max(None if shared else axis, keepdims=True)
    return size


def assert_is_product(result, a, b, offsets=False):
    """`result` is `a @ b` but for float32's rounding.

    `offsets` says that an operand had a zero point or an offset, which a `QArray` shows by itself.
    """
    size = _magnitudes(a, -1, offsets) @ _magnitudes(b, -2, offsets)
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    # Each of K additions errs by at most 2**-24 of the sum of magnitudes, and the scalings by a few
    # more. The additions' errors have either sign, so they grow no faster than the root of K.
    bound = (np.sqrt(a.shape[-1]) + 8) * 2.0**-24 * size
    assert result.shape == size.shape
    error = np.abs(np.asarray(result, np.float64) - a @ b)
    assert (error <= bound).all(), np.nanmax(error / bound)


def same_bits(a, b):
    a, b = np.asarray(a), np.asarray(b)
    return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
