"""The products of plain arrays, on XLA and both interpreters.

The oracles are NumPy's int64 and float64, and fractions.
"""

from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant.backends.common.products import Scaled
from jaxquant.contraction import MAX_EXACT_TERMS, Contraction
from jaxquant.formats.rounding import Step
from tests.backends.programs import CHOICES
from tests.pairs import pairwise

EPS = 2.0**-24
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


def matrices(batch, m, n, k, dtype=np.float32):
    return Contraction((batch, m, k), (batch, n, k), (((2,), (2,)), ((0,), (0,))), np.dtype(dtype))


def codes(rng, shape, dtype=np.int8):
    if dtype == np.int8:
        return rng.integers(-128, 128, shape, np.int8)
    return (rng.normal(size=shape) * 50).astype(dtype)


def product(lhs, rhs):
    """In float64, which is exact for sums of int8 products."""
    return lhs.astype(np.float64) @ rhs.astype(np.float64).swapaxes(-1, -2)


def small_tiles(choice, rows=128, columns=128):
    """Tiles that make a small product take several, with a ragged last one."""
    return (rows, columns, 2, 2) if choice == "interpret:gpu" else (rows, columns, 128)


def assert_close(got, lhs, rhs, roundings):
    """Each rounding of a float32 partial sum is at most EPS of the sum of magnitudes."""
    error = np.abs(got.astype(np.float64) - product(lhs, rhs))
    assert np.all(error <= roundings * EPS * product(np.abs(lhs), np.abs(rhs)))


@pairwise(choice=CHOICES, shape=[(1, 1, 1, 1), (2, 70, 300, 200), (1, 3, 100, 2048)])
def test_dot_is_exact(call, shape):
    c, rng = matrices(*shape), np.random.default_rng(0)
    lhs, rhs = codes(rng, c.lhs_shape), codes(rng, c.rhs_shape)
    got = call("dot", c, lhs, rhs)
    assert got.dtype == np.int32
    np.testing.assert_array_equal(got, product(lhs, rhs))


@pytest.mark.slow
@pytest.mark.parametrize("tiles", [(128, 64, 2, 2, 1, True), (64, 64, 2, 2, 2, False)])
def test_hoppers_other_schedules(call, choice, tiles):
    if choice != "interpret:gpu":
        pytest.skip("only Hopper has them")
    # Five tiles for two blocks, and a last step of 32 terms.
    c, rng = matrices(1, 64 * (9 if tiles[5] else 5), 64, 288), np.random.default_rng(1)
    lhs, rhs = codes(rng, c.lhs_shape), codes(rng, c.rhs_shape)
    np.testing.assert_array_equal(call("dot", c, lhs, rhs, tiles=tiles), product(lhs, rhs))


def test_every_tile_is_visited(call, choice):
    # Three tiles down in bands of two, and three steps in a ring of two stages.
    c, rng = matrices(1, 260, 130, 384), np.random.default_rng(1)
    lhs, rhs = codes(rng, c.lhs_shape), codes(rng, c.rhs_shape)
    got = call("dot", c, lhs, rhs, tiles=small_tiles(choice))
    np.testing.assert_array_equal(got, product(lhs, rhs))


@pairwise(choice=CHOICES, case=[(33, jnp.bfloat16), (2, np.float16), (2, np.float64)])
def test_scaled_dot_rounds_as_stated_for_any_axes(call, case):
    m, dtype = case
    rng = np.random.default_rng(2)
    dims = ((3, 0), (0, 2)), ((2,), (1,))
    c = Contraction((5, m, 2, 7, 2), (7, 2, 5, 90), dims, np.dtype(dtype))
    lhs, rhs = codes(rng, c.lhs_shape), codes(rng, c.rhs_shape)
    real = np.float64 if dtype == np.float64 else np.float32
    left, right = (
        Step(
            rng.uniform(1, 2, shape).astype(real), (2.0 ** rng.integers(-7, -3, shape)).astype(real)
        )
        for shape in [(1, m, 2, 1, 2), (1, 2, 1, 90)]
    )
    total = np.einsum("kmblp,lbkn->bmpn", lhs.astype(np.int64), rhs.astype(np.int64))
    fine, coarse = (np.einsum("kmblp,lbkn->bmpn", a, b) for a, b in zip(left, right, strict=True))

    got = call("scaled_dot", c, lhs, rhs, left, right)

    assert got.dtype == dtype
    np.testing.assert_array_equal(got, (total.astype(real) * fine * coarse).astype(dtype))


def test_a_long_sum_does_not_wrap(call, choice):
    if choice == "interpret:gpu":
        pytest.skip("a thousand interpreted steps; the cutting is the same code as for a TPU")
    c = matrices(1, 1, 1, MAX_EXACT_TERMS + 1)
    x, one = np.full(c.lhs_shape, -128, np.int8), np.ones((1, 1, 1), np.float32)
    assert call("scaled_dot", c, x, x, Step(one, one), Step(one, one)).item() == 2.0**31


@pairwise(choice=CHOICES, case=[(70, (E4M3, E4M3)), (5, (E5M2, E4M3))])
def test_fp8_scaled_dot(call, case):
    m, types = case
    c, rng = matrices(1, m, 72, 700), np.random.default_rng(3)
    lhs, rhs = codes(rng, c.lhs_shape, types[0]), codes(rng, c.rhs_shape, types[1])
    left, right = (rng.uniform(1, 2, (1, rows, 1)).astype(np.float32) for rows in (m, 72))
    steps = Step(left, np.ones_like(left)), Step(right, np.ones_like(right))
    got = call("scaled_dot", c, lhs, rhs, *steps)
    assert_close(got, lhs * left.astype(np.float64), rhs * right.astype(np.float64), c.k + 2)


@pairwise(
    choice=CHOICES, case=[(np.float32, 2304, 127), (jnp.bfloat16, 100, 127), (np.float16, 13, 7)]
)
def test_quantize_rows_rounds_exactly(call, case):
    dtype, k, limit = case
    x = np.random.default_rng(4).normal(size=(1, 5, k)).astype(dtype)
    x[0, 0, :4] = 2 * limit, 1, 3, -5  # Ties.
    x[0, 1], x[0, 3, -1], x[0, 4, 0] = 0, np.nan, -np.inf

    got, amax = call("quantize_rows", matrices(1, 5, 1, k), x, 0, limit, jnp.int8)

    largest = np.abs(x.astype(np.float32)).max(2, keepdims=True)
    np.testing.assert_array_equal(amax[0, :3], largest[0, :3])
    assert not np.isfinite(amax[0, 3:]).any()
    for row in range(3):
        size = Fraction(largest[0, row].item() or 1)
        assert got[0, row].tolist() == [round(limit * Fraction(float(v)) / size) for v in x[0, row]]


def test_quantize_strided_rows_to_fp8(call):
    x = np.random.default_rng(5).normal(size=(150, 3)).astype(np.float32)
    expected = (x * np.float32(448) / np.abs(x).max(0)).astype(E4M3)
    c = Contraction((3, 150), (150, 3), (((1,), (0,)), ((), ())), np.dtype("float32"))

    by_rows, _ = call("quantize_rows", c, x.T, 0, 448.0, E4M3)
    by_columns, amax = call("quantize_rows", c, x, 1, 448.0, E4M3)

    np.testing.assert_array_equal(by_rows, expected.T)
    np.testing.assert_array_equal(by_columns, expected)
    np.testing.assert_array_equal(amax, np.abs(x).max(0, keepdims=True))


def block_scales(rng, batch, rows, blocks):
    return (2.0 ** rng.uniform(-6, 6, (batch, rows, blocks))).astype(np.float32)


def scaled(x, scale):
    return x.astype(np.float64) * np.repeat(scale, x.shape[2] // scale.shape[2], 2)


@pairwise(
    choice=CHOICES[1:],  # XLA has no such product.
    case=[(np.int8, 70, 256, 2), (np.int8, 3, 13, 3), (E4M3, 70, 32, 5), (np.int8, 3, 64, 32)],
)
def test_block_scaled_dot(call, case):
    dtype, m, block, blocks = case
    batch = 1 if blocks > 8 else 2
    c, rng = matrices(batch, m, 66, block * blocks), np.random.default_rng(6)
    lhs, rhs = codes(rng, c.lhs_shape, dtype), codes(rng, c.rhs_shape, dtype)
    left, right = block_scales(rng, batch, m, blocks), block_scales(rng, batch, 66, blocks)
    got = call("block_scaled_dot", c, Scaled(lhs, left), Scaled(rhs, right))
    # Sums within an int8 block are exact, and a kernel may cut a block in two.
    roundings = 2 * blocks + 2 + (0 if dtype == np.int8 else block)
    assert_close(got, scaled(lhs, left), scaled(rhs, right), roundings)


# The GPU's kernel for packed weights is in `test_gemv.py`.
NIBBLES = ["interpret:tpu"]


def packed_dot(call, c, lhs, packed, left, right):
    def weight_product(kernels, *args):
        return kernels.device.packed.weight_product(kernels.launch, *args)

    total = call(weight_product, True, c.k // right.shape[2], lhs, packed, right)
    return total if left is None else total * left


@pairwise(
    choice=NIBBLES,
    case=[
        (np.int8, 1, 1, 200, 128, 3),
        (np.int8, 2, 3, 10, 32, 3),
        (np.int8, 1, 70, 10, 128, 2),
        (np.float32, 2, 2, 70, 6, 3),
        (np.float32, 1, 1, 10, 2048, 2),
    ],
)
def test_packed_dot(call, case):
    dtype, batch, m, n, block, blocks = case
    c, rng = matrices(batch, m, n, block * blocks), np.random.default_rng(7)
    weights = rng.integers(-8, 8, c.rhs_shape)
    packed = (weights[..., ::2] % 16 + weights[..., 1::2] % 16 * 16).astype(np.uint8)
    lhs, right = codes(rng, c.lhs_shape, dtype), block_scales(rng, batch, n, blocks)
    left = block_scales(rng, batch, m, 1) if dtype == np.int8 else None
    got = packed_dot(call, c, lhs, packed, left, right)
    if left is None:
        assert_close(got, lhs, scaled(weights, right), c.k + 4)
    else:
        assert_close(got, scaled(lhs, left), scaled(weights, right), blocks + 3)


@pairwise(choice=NIBBLES, dtype=[jnp.bfloat16, np.float16, np.float32])
def test_packed_dot_keeps_every_bit_of_every_code_and_activation(call, dtype):
    # Row i of the weights holds code i alone, once in a low nibble and once in a high one.
    packed = np.zeros((1, 32, 16), np.uint8)
    packed[0, :16, 0], packed[0, 16:, 0] = np.arange(16), np.arange(16) << 4
    # Times any code, this still fits float32.
    value = 1 + 2.0 ** -min(jnp.finfo(dtype).nmant, 20)
    lhs, ones = np.full((1, 1, 32), value, dtype), np.ones((1, 32, 1), np.float32)
    got = packed_dot(call, matrices(1, 1, 32, 32), lhs, packed, None, ones)
    assert got.ravel().tolist() == [value * code for code in [*range(8), *range(-8, 0)] * 2]
