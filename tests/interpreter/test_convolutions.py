"""Convolutions and ragged products, in all their forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from jax import lax

import jaxquant as jq
from tests.core.oracle import assert_close, assert_product, int_conv2d, int_matmul, normal

int4 = jq.with_precision("int4")
NHWC = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def signs(seed, shape):
    """Every row of these is on the grid of any intN, so the native result is the oracle."""
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(np.float32)


def assert_as_native(f, *args):
    (site,) = jq.contractions(f, "int2", *args)
    assert site.reason is None
    decorated = jq.with_precision("int2")(f)
    assert "xi8>" in decorated.lower(*args).as_text()
    np.testing.assert_array_equal(decorated(*args), f(*args))


def test_each_window_is_one_row():
    x, kernel = normal(0, 2, 5, 4, 3), normal(1, 3, 2, 3, 4)
    result = int4(lambda k, x: NHWC(x, k, (1, 1), "VALID"))(kernel, x)
    assert_product(result, int_conv2d(x, kernel))


@pytest.mark.slow
@given(st.data())
def test_any_convolution(data):
    rank = data.draw(st.integers(0, 2))

    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    feature_groups, batch_groups = data.draw(st.sampled_from([(1, 1), (2, 1), (1, 2)]))
    specs = [tuple(data.draw(st.permutations(range(rank + 2)))) for _ in range(3)]
    lhs = signs(0, (4, 3 * feature_groups, *each(3, 6))).transpose(np.argsort(specs[0]))
    rhs = signs(1, (6, 3, *each(1, 3))).transpose(np.argsort(specs[1]))
    conv = functools.partial(
        lax.conv_general_dilated,
        window_strides=each(1, 2),
        padding=list(zip(each(-1, 2), each(0, 2), strict=True)),
        lhs_dilation=each(1, 2),
        rhs_dilation=each(1, 2),
        dimension_numbers=lax.ConvDimensionNumbers(*specs),
        feature_group_count=feature_groups,
        batch_group_count=batch_groups,
    )
    assume(jax.eval_shape(conv, lhs, rhs).size)
    assert_as_native(conv, lhs, rhs)


def test_a_long_kernel():
    assert_as_native(jnp.convolve, signs(0, 100), signs(1, 40))


def test_convolution_derivatives():
    x, kernel = signs(0, (2, 5, 5, 3)), signs(1, (3, 3, 3, 4))

    def f(k, x):
        return NHWC(x, k, (2, 1), "SAME")

    cotangent, int2 = signs(2, f(kernel, x).shape), jq.with_precision("int2")

    def gradients(f):
        return lambda k, x: jax.vjp(f, k, x)[1](cotangent)

    expected = gradients(f)(kernel, x)
    for ours in (gradients(int2(f)), int2(gradients(f))):
        jax.tree.map(np.testing.assert_array_equal, ours(kernel, x), expected)


@pytest.mark.parametrize("sizes", [[3, 4, 3], [0, 10, 0], [1, 0, 5], [0, 0, 0]])
def test_each_ragged_group_keeps_its_scales(sizes):
    x, w = normal(0, 10, 6), normal(1, 3, 6, 4) * np.float32([1, 100, 0.01])[:, None, None]
    expected, ends = np.zeros((10, 4)), np.cumsum(sizes)
    for g, end in enumerate(ends):
        rows = slice(end - sizes[g], end)
        expected[rows] = int_matmul(x[rows], w[g])
    assert_product(RAGGED(w, x, np.int32(sizes)), expected)


RAGGED = int4(jax.jit(lambda w, x, sizes: lax.ragged_dot(x, w, sizes)))


@pytest.mark.parametrize(
    ("lhs", "rhs", "dims", "ragged", "group", "sizes"),
    [
        ((5, 7), (4, 5, 2), (([0], [1]), ([], [])), 1, [2], [3, 4]),
        ((2, 7, 5), (3, 2, 5, 4), (([2], [2]), ([0], [1])), 1, [0], [[2, 0, 4], [1, 5, 1]]),
        ((2, 7, 5), (3, 5, 4), (([2], [1]), ([], [])), 1, [0], [[2, 0, 4], [1, 5, 1]]),
        ((7, 5), (7, 4), (([0], [0]), ([], [])), 0, [], [2, 0, 4]),
        ((2, 5, 7), (2, 7, 4), (([2], [1]), ([0], [0])), 2, [], [[2, 5], [6, 1]]),
        ((4, 3, 5), (4, 5, 2), (([2], [1]), ([0], [0])), 0, [], [1, 3]),
    ],
)
def test_every_ragged_mode(lhs, rhs, dims, ragged, group, sizes):
    numbers = lax.RaggedDotDimensionNumbers(dims, [ragged], group)
    f = functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)
    assert_as_native(f, signs(0, lhs), signs(1, rhs), np.int32(sizes))


def test_ragged_gradient():
    x, w, g, sizes = normal(0, 10, 6), normal(1, 3, 6, 4), normal(2, 10, 4), np.int32([3, 0, 6])
    ours = jax.vjp(lambda w, x: RAGGED(w, x, sizes), w, x)[1](g)
    native = jax.vjp(lambda w, x: lax.ragged_dot(x, w, sizes), w, x)[1](g)
    jax.tree.map(assert_close, ours, native)
