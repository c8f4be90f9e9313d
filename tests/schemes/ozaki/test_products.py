"""Ozaki's results on every type, count and arrangement of axes."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import lax

import jaxquant as jq
from benchmarks.ozaki_oracle import Exact, sample
from jaxquant.multiword import Moduli
from jaxquant.multiword.counts import slices_like
from tests.pairs import slow
from tests.schemes.ozaki.common import assert_bounded, assert_same_bits, bound, matmul, operands


@pytest.mark.parametrize("spec", ["ozaki1:4", "ozaki2"])
def test_long_sums_never_wrap(spec):
    # -0.98 has the largest slices, whose products would wrap first.
    lhs = np.stack([np.ones(200_000, np.float32), np.full(200_000, -126 / 128, np.float32)])
    expected = 200_000 * np.outer([1, -126 / 128], [1, -126 / 128])
    np.testing.assert_array_equal(matmul(spec)(lhs, lhs.T), expected.astype(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["ozaki1", "ozaki2"])
def test_float64_keeps_its_last_bits(x64, spec):
    lhs = np.array([[1 + 2**-40, -1, 0], [2.0**54, 1, -(2.0**54)]])
    assert matmul(spec)(lhs, np.ones(3)).tolist() == [2**-40, 1]


def test_float32_survives_cancellation_without_x64():
    rng = np.random.default_rng(0)
    u, v = rng.integers(-(2**20), 2**20, (4, 8)), rng.integers(-(2**20), 2**20, (8, 3))
    lhs, rhs = np.hstack([u, u]), np.vstack([v, 1 - v])
    # Terms near 2**40 cancel to a sum of at most 2**23, which float32 holds exactly.
    exact, lhs, rhs = (x.astype(np.float32) for x in (lhs @ rhs, lhs, rhs))
    assert not jax.config.jax_enable_x64
    assert not np.array_equal(lhs @ rhs, exact), "inputs are too easy"
    for spec in ("ozaki", "ozaki1:6"):
        np.testing.assert_array_equal(matmul(spec)(lhs, rhs), exact, strict=True)


def test_one_complex_term():
    assert matmul("ozaki")(jnp.array([2 + 3j]), jnp.array([4 - 1j])) == 11 + 10j


@pytest.mark.parametrize("spec", ["ozaki1:5", "ozaki2:8"])
def test_a_small_complex_part_is_not_lost_beside_a_large_one(spec):
    # Karatsuba's trick in float32 would round the imaginary part, 2**-20, away.
    lhs = np.array([[1 + 2**-20 * 1j, 3], [-127 - 127j, 127 + 127j]], np.complex64)
    rhs = np.array([[1, 127 + 127j], [1024, -127 - 127j]], np.complex64)
    exact = lhs.astype(np.complex128) @ rhs.astype(np.complex128)
    np.testing.assert_array_equal(matmul(spec)(lhs, rhs), exact.astype(np.complex64))


@pytest.mark.parametrize(
    ("lhs", "rhs", "products"), [("complex64", "complex64", 3), ("float32", "complex64", 2)]
)
def test_complex_products_take_few_real_ones(lhs, rhs, products):
    rng = np.random.default_rng(0)
    lhs, rhs = sample(rng, "normal", (3, 9), lhs), sample(rng, "normal", (9, 4), rhs)
    decorate = jq.with_precision("ozaki2:8", backend="xla")
    dot = decorate(lambda a, b: lax.dot(a, b, preferred_element_type=b.dtype))
    assert dot.lower(lhs, rhs).as_text().count("stablehlo.while") == products
    assert_bounded(dot(lhs, rhs), lhs, rhs)


@pytest.mark.parametrize(
    ("lhs", "rhs", "result"),
    [
        ("bfloat16", "bfloat16", "float32"),
        *slow(("float32", "float32", "float64"), ("float64", "complex64", "complex128")),
    ],
)
def test_mixed_types_reach_the_precision_of_the_result(x64, lhs, rhs, result):
    rng = np.random.default_rng(0)
    lhs, rhs = sample(rng, 1.0, (3, 20), jnp.dtype(lhs)), sample(rng, 1.0, (20, 4), jnp.dtype(rhs))
    lhs[0, 0] = 2.0**-14
    dot = jq.with_precision("ozaki")(lambda a, b: lax.dot(a, b, preferred_element_type=result))
    assert dot(lhs, rhs).dtype == result
    assert_bounded(dot(lhs, rhs), lhs, rhs)


@pytest.mark.parametrize("count", [2, 14])
def test_moduli_keep_the_bits_that_their_product_allows(x64, count):
    lhs, rhs = operands(0.5, 4, 64, 4, np.float64)
    # Each entry moves by half a unit, and a unit is under 2 / radius of the row's 2-norm.
    a, b = (
        np.linalg.norm(x, axis=axis, keepdims=True) / Moduli(count).radius * 1.05
        for x, axis in ((lhs, 1), (rhs, 0))
    )
    worst = a * abs(rhs).sum(0) + abs(lhs).sum(1, keepdims=True) * b + 64 * a * b
    worst /= abs(lhs) @ abs(rhs)
    exact = Exact(lhs, rhs)
    errors = exact.error(matmul(f"ozaki2:{count}")(lhs, rhs))
    assert np.all(errors <= worst + 2**-53)
    assert errors.max() > worst.min() / 1000, "more work was done than was asked for"
    sliced = exact.error(matmul(f"ozaki1:{slices_like(count)}")(lhs, rhs))
    assert sliced.max() <= errors.max()


def test_a_slice_holds_all_eight_bits():
    lhs, rhs = np.random.default_rng(0).integers(-126, 127, (2, 5, 5)).astype(np.float32)
    np.testing.assert_array_equal(matmul("ozaki1:1")(lhs, rhs), lhs @ rhs)


@pytest.mark.parametrize("spec", ["ozaki1:3", "ozaki2:6"])
def test_a_fixed_count_gives_no_finite_garbage(spec):
    lhs, rhs = operands("normal", 5, 40, 4, np.float32)
    clean = np.array(matmul(spec)(lhs, rhs))
    lhs[0, 3], lhs[1, 39], rhs[17, 2] = np.inf, np.nan, -np.inf
    result = np.asarray(matmul(spec)(lhs, rhs))
    spoiled = ~np.isfinite(jnp.matmul(lhs, rhs))
    assert np.isnan(result[spoiled]).all()
    assert_same_bits(result[~spoiled], clean[~spoiled])


@pytest.mark.parametrize("spec", ["ozaki1:3", "ozaki2:6"])
def test_scaling_rows_by_powers_of_two_changes_only_exponents(spec):
    lhs, rhs = operands("normal", 5, 40, 4, np.float32)
    for shift in (-110, 0, 110):
        rows, columns = shift + np.arange(5)[:, None] * 3, -shift + np.arange(4)
        result = matmul(spec)(np.ldexp(lhs, rows), np.ldexp(rhs, columns))
        assert_same_bits(result, np.ldexp(np.asarray(matmul(spec)(lhs, rhs)), rows + columns))


def test_empty_operands():
    assert matmul("ozaki")(jnp.ones((2, 0)), jnp.ones((0, 3))).tolist() == [[0] * 3] * 2
    assert matmul("ozaki1")(jnp.ones((2, 4)), jnp.ones((4, 0))).shape == (2, 0)


@pytest.mark.slow
@hypothesis.settings(max_examples=5, phases=[hypothesis.Phase.generate])
@hypothesis.given(
    seed=st.integers(0, 2**32),
    spec=st.sampled_from(["ozaki1", "ozaki2", "ozaki2:10"]),
    dtype=st.sampled_from([jnp.bfloat16, jnp.float16, jnp.float32, jnp.complex64]),
)
def test_any_dimension_numbers(seed, spec, dtype):
    rng = np.random.default_rng(seed)
    batch, m, n = (rng.integers(1, 4, rng.integers(3)).tolist() for _ in range(3))
    k = rng.integers(2, 14, rng.integers(1, 3)).tolist()
    lhs, rhs = (sample(rng, "normal", (*batch, *free, *k), dtype) for free in (m, n))
    sides, axes = [], []
    for x, free in ((lhs, m), (rhs, n)):
        places = rng.permutation(x.ndim).tolist()
        # Free axes keep their order, so that the result's axes do.
        rest = len(batch) + len(free)
        places[len(batch) : rest] = sorted(places[len(batch) : rest])
        sides.append(np.moveaxis(x, range(x.ndim), places))
        axes.append((places[rest:], places[: len(batch)]))
    dims = tuple(zip(*axes, strict=True))
    result = jq.with_precision(spec)(lambda a, b: lax.dot_general(a, b, dims))(*sides)
    assert result.shape == (*batch, *m, *n) and result.dtype == dtype
    a, b = (x.reshape(np.prod(batch, dtype=int), -1, np.prod(k)) for x in (lhs, rhs))
    errors = Exact(a, b.swapaxes(1, 2)).error(result.reshape(len(a), a.shape[1], -1))
    assert errors.max() <= bound(np.prod(k), dtype)


def test_too_few_moduli_for_k_are_refused_with_the_site_and_the_remedy():
    def layer(w, x):
        with jax.named_scope("solve"):
            return x @ w

    x = jnp.ones(10_000)
    with pytest.raises(ValueError, match=r"solve.*too few moduli for K = 10000.*ozaki2:3"):
        jax.eval_shape(jq.with_precision("ozaki2:2")(layer), x, x)


@pytest.mark.parametrize(("spec", "most"), [("ozaki1:17", 16), ("ozaki2:21", 20)])
def test_too_many_planes_are_refused(spec, most):
    with pytest.raises(ValueError, match=f"1 to {most}"):
        jq.with_precision(spec)


@pytest.mark.slow
def test_symbolic_sizes_are_exported():
    lhs, rhs = operands("normal", 3, 150, 4, np.float32)

    def export(constraints):
        m, k = jax.export.symbolic_shape("m, k", constraints=constraints)
        shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((m, k), (k, 4))]
        return jax.export.export(jax.jit(matmul("ozaki")))(*shapes)

    result = export(["k <= 1000"]).call(lhs, rhs)
    assert_bounded(result, lhs, rhs)
    assert not np.array_equal(result, jnp.matmul(lhs, rhs))
    with pytest.raises(ValueError, match="k <= 131071"):
        export([])


def test_a_large_transposed_operand_is_exact():
    rng = np.random.default_rng(0)
    lhs, rhs = rng.integers(-100, 100, (2, 300)), rng.integers(-100, 100, (300, 257))
    result = matmul("ozaki2:4")(lhs.astype(np.float32), rhs.astype(np.float32))
    np.testing.assert_array_equal(result, lhs @ rhs)
