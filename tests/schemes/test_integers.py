"""intN is exactly the product that its spec describes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jaxquant as jq
from jaxquant.backends.xla.decoding import decode_through_float16
from jaxquant.formats import Float, rounding
from tests.core.oracle import assert_product, int_dot, int_matmul, normal, round_rows
from tests.pairs import slow

matmul = jq.with_precision("int8")(jnp.matmul)


@st.composite
def contractions(draw):
    """(lhs shape, rhs shape, dimension numbers), with the axes in any order."""
    sizes = st.integers(1, 4)
    k, b = draw(st.lists(sizes, min_size=1, max_size=2)), draw(st.lists(sizes, max_size=2))
    shapes, contracted, batch = [], [], []
    for _ in range(2):
        shape = k + b + draw(st.lists(sizes, max_size=2))
        order = draw(st.permutations(range(len(shape))))
        shapes.append(tuple(shape[i] for i in order))
        contracted.append(tuple(order.index(i) for i in range(len(k))))
        batch.append(tuple(order.index(len(k) + i) for i in range(len(b))))
    return *shapes, (tuple(contracted), tuple(batch))


@pytest.mark.slow
@given(
    contractions(),
    st.integers(2, 8),
    st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64]),
)
def test_any_dot_general(contraction, bits, dtype):
    lhs_shape, rhs_shape, dims = contraction
    lhs, rhs = normal(bits, *lhs_shape, dtype=dtype), normal(9, *rhs_shape, dtype=dtype)
    with jax.enable_x64(dtype == jnp.float64):
        result = jq.with_precision(f"int{bits}")(lambda a, b: lax.dot_general(a, b, dims))(lhs, rhs)
    assert result.dtype == dtype
    assert_product(result, int_dot(lhs, rhs, dims, bits))


@pytest.mark.parametrize("bits", [2, 3, 5, 8])
def test_codes_are_exact_at_and_beside_every_tie(bits):
    q = 2 ** (bits - 1) - 1
    size = np.array([2 * q, 6 * q, 1.7, 3e38, 3e-30, 12345.678], np.float32)[:, None]
    ties = ((np.arange(-q, q) + 0.5) / q * size).astype(np.float32)
    x = np.hstack([size, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    codes = jax.jit(rounding.to_codes, static_argnums=(2, 3))(x, size, q, jnp.int8)
    np.testing.assert_array_equal(codes, np.rint(round_rows(x, [1], bits) / size * q))
    step = jax.jit(rounding.step_of, static_argnums=1)(size, q)
    np.testing.assert_array_equal(np.asarray(step.fine) * np.asarray(step.coarse), size / q)


def test_the_product_is_an_integer_one():
    text = matmul.lower(normal(0, 64, 64), normal(1, 64, 64)).as_text()
    (dot,) = re.findall(r"stablehlo.dot_general.*", text)
    assert dot.count("xi8>") == 2 and "xi32>" in dot


def test_whole_numbers_multiply_exactly():
    rng = np.random.default_rng(0)
    a, b = rng.integers(-127, 128, (5, 300)), rng.integers(-127, 128, (300, 7))
    a[:, 0] = b[0] = 127
    np.testing.assert_array_equal(matmul(a.astype(np.float32), b.astype(np.float32)), a @ b)


def test_the_sum_never_wraps():
    assert matmul(jnp.ones(200_000), jnp.ones(200_000)) == 200_000
    a = np.sign(normal(0, 2, 3, 150_001) + 2)
    both = jq.with_precision("int8")(lambda a: jnp.einsum("bik,bik->b", a, -a))
    assert_product(both(a), np.full(2, -3.0 * 150_001))


@pytest.mark.parametrize("value", [1, 0.01])
def test_float16_stays_float16(value):
    x = np.full(16, value, np.float16)
    assert matmul(x, x).dtype == jnp.float16
    assert matmul(x, x) == np.float16(16 * float(x[0]) ** 2)


@pytest.mark.parametrize(
    ("a", "b"),
    [([1e-37], [1e37]), ([3e38], [1e-37]), ([1e30, 0], [0, 1e30]), ([1e-19] * 99, [1e-18] * 99)],
)
def test_scales_neither_overflow_nor_vanish(a, b):
    a, b = np.float32(a), np.float32(b)
    # A step below 2**-126 is stored as a subnormal, to within 2**-150.
    subnormal = 2.0**-150 / (float(min(a.max(), b.max())) / 127)
    assert_product(matmul(a, b), int_matmul(a, b, 8), roundings=6 + subnormal * 2**24)


@pytest.mark.parametrize("spec", ["int8", "ozaki", *slow("ozaki1", "ozaki2:8")])
def test_zero_rows(spec):
    f, x = jq.with_precision(spec)(jnp.matmul), jnp.array([[0.0, 0], [2, 2]])
    value, pull = jax.vjp(f, x, jnp.ones(2))
    assert_product(value, np.array([0.0, 4]))
    np.testing.assert_array_equal(pull(jnp.ones(2))[1], [2, 2])


@pytest.mark.parametrize("spec", ["int2", "int8", "ozaki", "ozaki1", "ozaki2:8"])
class TestEdges:
    def test_a_bad_row_spoils_only_itself(self, spec):
        x = jnp.array([[jnp.inf, 2], [1, 1], [1, jnp.nan]])
        result = jq.with_precision(spec)(jnp.matmul)(x, jnp.ones(2))
        np.testing.assert_array_equal(np.isfinite(result), [False, True, False])
        assert_product(result[1], 2.0)

    def test_empty_operands(self, spec):
        f = jq.with_precision(spec)(jnp.matmul)
        np.testing.assert_array_equal(f(jnp.ones((2, 0)), jnp.ones((0, 3))), np.zeros((2, 3)))
        assert f(jnp.ones((2, 4)), jnp.ones((4, 0))).shape == (2, 0)


def test_preferred_and_mixed_types():
    a, b = normal(0, 3, 8, dtype=jnp.bfloat16), np.arange(16, dtype=np.int8).reshape(8, 2)
    f = jq.with_precision("int4")(lambda a, b: lax.dot(a, b, preferred_element_type=jnp.float32))
    assert f(a, a.T).dtype == jnp.float32
    assert_product(f(a, a.T), int_matmul(a, a.T))
    assert_product(f(a, b), int_matmul(a, b))


@pytest.mark.parametrize(
    ("element", "dtype"), [(Float(4, 3), jnp.float8_e4m3fn), (Float(5, 2), jnp.float8_e5m2)]
)
def test_every_fp8_code_widens_exactly(element, dtype):
    codes, widen = np.arange(256, dtype=np.uint8), jax.jit(decode_through_float16, static_argnums=0)
    np.testing.assert_array_equal(widen(element, codes), codes.view(dtype).astype(np.float32))
