"""What the Ozaki tests share. Functions are cached, so that like shapes compile once."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.ozaki_oracle import Exact, sample
from jaxquant.backends import Selector, Target
from jaxquant.contraction import Contraction

MATMUL = (((1,), (0,)), ((), ()))


@functools.cache
def matmul(spec, **options):
    return jq.with_precision(spec, **options)(jnp.matmul)


@functools.cache
def scheme_matmul(scheme, method, platform="cpu"):
    """A scheme's `multiply` or `attempt`, with XLA's code for `platform` run on this CPU."""

    @jax.jit
    def run(lhs, rhs):
        c = Contraction(lhs.shape, rhs.shape, MATMUL, np.dtype(jnp.result_type(lhs, rhs)))
        return getattr(scheme, method)(c, lhs, rhs, Selector("xla", Target(platform)))

    return run


def operands(kind, m, k, n, dtype, seed=0):
    rng = np.random.default_rng(seed)
    return sample(rng, kind, (m, k), dtype), sample(rng, kind, (k, n), dtype)


def bound(k, dtype):
    return max(4, math.sqrt(k)) * float(jnp.finfo(dtype).eps)


def assert_bounded(result, lhs, rhs):
    errors = Exact(lhs, rhs).error(result)
    assert errors.max() <= bound(lhs.shape[-1], result.dtype)


def assert_bounded_or_native(result, lhs, rhs):
    """The guard's promise, for finite operands."""
    native = np.asarray(jnp.matmul(lhs, rhs))
    same = (result == native) | (np.isnan(result) & np.isnan(native))
    assert np.all((Exact(lhs, rhs).error(result) <= bound(lhs.shape[-1], result.dtype)) | same)


def assert_same_bits(result, expected):
    result, expected = np.asarray(result), np.asarray(expected)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert result.tobytes() == expected.tobytes()
