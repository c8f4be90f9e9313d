"""`exact` and `exact_matmul` give the sum that Python's fractions give, rounded once."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from tests.schemes.ozaki.common import assert_same_bits, matmul, operands

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow
M, K, N = 12, 6, 5


def nearest(x, dtype):
    """A fraction, rounded to nearest even."""
    info = jnp.finfo(dtype)
    if x == 0:
        return 0.0
    exponent = abs(x.numerator).bit_length() - x.denominator.bit_length()
    exponent -= abs(x) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = round(abs(x) / unit) * unit
    return (np.inf if size >= 2**info.maxexp else float(size)) * (1 if x > 0 else -1)


def expected(a, b, *addends):
    exactly = np.vectorize(Fraction, otypes=[object])
    dtype = np.result_type(a, b, *addends)
    (p, q), (r, s), *more = (
        (exactly(x.real), exactly(x.imag)) for x in (y.astype(complex) for y in (a, b, *addends))
    )
    result = np.zeros(np.shape(p @ r), complex)
    result.real, result.imag = (
        np.vectorize(nearest, otypes=[float])(total + sum(x[i] for x in more), dtype)
        for i, total in enumerate((p @ r - q @ s, p @ s + q @ r))
    )
    return (result if dtype.kind == "c" else result.real).astype(dtype)


def scattered(rng, shape, dtype, spread):
    """Entries whose exponents cover a share of the type's range, subnormals included."""
    info = jnp.finfo(dtype)
    low, high = int((info.minexp - info.nmant) * spread), int((info.maxexp - 1) * spread)
    real, imaginary = np.ldexp(rng.uniform(-1, 1, (2, *shape)), rng.integers(low, high + 1, shape))
    x = real + 1j * imaginary if np.dtype(dtype).kind == "c" else real
    return (x * (rng.random(shape) < 0.9)).astype(dtype)


@pytest.mark.parametrize(
    "dtype",
    ["float32", "float64"]
    + [pytest.param(name, marks=slow) for name in ("complex64", "complex128", "bfloat16")],
)
def test_any_exponents_and_cancellation(dtype):
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    for spread in (0, 0.02, 0.1, 0.5, 1):
        a, b = scattered(rng, (M, K), dtype, spread), scattered(rng, (K, N), dtype, spread)
        a[::2, :2], b[:2] = a[::2, 2:4], -b[2:4]
        assert_same_bits(matmul("exact")(a, b), expected(a, b))
        order = rng.permutation(K)
        assert_same_bits(matmul("exact")(a[:, order], b[order]), expected(a, b))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ties_overflow_and_underflow(dtype):
    info = np.finfo(dtype)
    half, least, most = info.eps / 2, info.smallest_subnormal, info.max
    last_half = np.ldexp(half, info.maxexp - 1)
    rows = [
        ([1, half], 1),
        ([1 + info.eps, half], 1 + 2 * info.eps),
        ([1, half, least], 1 + info.eps),
        ([1 + info.eps, half, -least], 1 + info.eps),
        ([-1, -half, -least], -1 - info.eps),
        ([1, -half / 2, -least], 1 - half),
        ([1e30, 1, -1e30], 1),
        ([most, most, -most, least, -most], least),
        ([most, last_half], np.inf),
        ([-most, -last_half, least], -most),
        ([3 * least], 3 * least),
        ([least, -least], 0),
    ]
    a = np.array([[*row, *[0] * (K - len(row))] for row, _ in rows], dtype)
    b = np.ones((K, N), dtype) * np.array([1, 0.5, -0.25, most, least], dtype)
    result = np.asarray(matmul("exact")(a, b))
    assert result[:, 0].tolist() == [value for _, value in rows]
    assert_same_bits(result, expected(a, b))


def test_infinities_and_nan_follow_ieee():
    a, b = np.ones((M, K)), np.ones((K, N))
    a[0, 0], a[1, :2], a[2, 0], a[3, :3] = (
        np.inf,
        (np.inf, -np.inf),
        np.nan,
        (-np.inf, 1e308, 1e308),
    )
    b[0, 1:4], b[5, 4] = (0, -5e-324, 2), -np.inf
    result, inf, nan = np.asarray(matmul("exact")(a, b)), np.inf, np.nan
    want = [[inf, nan, -inf, inf, nan], [nan, nan, -inf, nan, nan], [nan] * 5]
    want += [[-inf, nan, inf, -inf, -inf], [6, 5, 5, 7, -inf]]
    assert_same_bits(result[:5], np.array(want))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.complex64, marks=slow)])
def test_an_addend_and_a_second_word(dtype):
    rng = np.random.default_rng(1)
    for spread, far in (0, 0), (0, 1), (0.3, 0.3), (0.3, 1):
        a, b = scattered(rng, (M, K), dtype, spread), scattered(rng, (K,), dtype, spread)
        add = scattered(rng, (M,), dtype, far)
        add[::2] = -expected(a, b)[::2]
        high, low = map(np.asarray, jq.exact_matmul(a, b, add, words=2))
        assert_same_bits(high, expected(a, b, add))
        assert_same_bits(low, expected(a, b, add, -high))
    add[:2] = np.inf, np.nan
    high, low = jq.exact_matmul(a, b, add, words=2)
    assert high[0].real == np.inf and np.isnan(high[1]) and not low[:2].any()


@slow
def test_a_complex_addend_to_a_product_of_16_bit_floats():
    a, ones = jnp.array([2.0**40, 1, -(2.0**40)], jnp.bfloat16), jnp.ones(3, jnp.float16)
    assert jq.exact_matmul(a, ones, np.complex64(2 + 3j)) == 3 + 3j


@slow
def test_refinement_reaches_the_last_bits():
    rng, n = np.random.default_rng(0), 24
    u, v = (np.linalg.qr(rng.normal(size=(n, n)))[0] for _ in "uv")
    # Small integers over 2**40, so that the right-hand side, and with it the solution, is exact.
    a = np.round(u * np.logspace(0, -12, n) @ v * 2.0**44) / 2.0**44
    solution = rng.integers(1, 8, n) * 1.0
    b, factors = a @ solution, scipy.linalg.lu_factor(a)

    def error(residual):
        x = np.zeros(n)
        for _ in range(8):
            x -= scipy.linalg.lu_solve(factors, residual(x))
        return abs(x - solution).max() / solution.max()

    assert error(lambda x: jq.exact_matmul(a, x, -b)) < 4 * 2.0**-52
    assert error(lambda x: a @ x - b) > 1e-8


@slow
def test_batches_vmap_and_gradients():
    rng = np.random.default_rng(2)
    a, b, add = (scattered(rng, s, np.float32, 0.2) for s in ((3, 4), (2, 4, 5), (5,)))
    assert_same_bits(jq.exact_matmul(a, b, add), expected(a, b, add))
    mapped = jax.vmap(lambda row: jq.exact_matmul(row, b[0], add))(a)
    assert_same_bits(mapped, expected(a, b[0], add))
    assert_same_bits(jq.exact_matmul(a[:, :0], b[0, :0], add), np.tile(add, (3, 1)))
    a = np.float32([[1e30], [1], [-1e30]])
    total = jax.grad(lambda x, y: jq.exact_matmul(a, x, y).sum(), (0, 1))
    assert [float(g[0]) for g in total(np.ones(1, "f4"), np.ones(1, "f4"))] == [1, 3]


@slow
def test_the_mesh_changes_no_bit():
    a, b = operands(8.0, 8, 16, 4, np.float32)
    mesh = jax.make_mesh((2, 2), ("m", "k"), axis_types=(AxisType.Auto,) * 2)
    placed = jax.device_put((a, b), (NamedSharding(mesh, P("m", "k")), NamedSharding(mesh, P("k"))))
    assert_same_bits(matmul("exact")(*placed), expected(a, b))
    blocks = jax.shard_map(jnp.matmul, mesh=mesh, in_specs=(P("m"), P()), out_specs=P("m"))
    assert_same_bits(jq.with_precision("exact")(blocks)(a, b), expected(a, b))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"words": 3}, ValueError, "words=3"),
        ({"add": np.ones(3)}, ValueError, r"add has shape \(3,\)"),
        ({"add": np.ones(2, int)}, TypeError, "add is int64"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        jq.exact_matmul(np.ones((2, 2)), np.ones(2), **arguments)


def test_float64_is_refused_where_it_is_a_pair():
    x = jax.ShapeDtypeStruct((4, 4), np.float64)
    with pytest.raises(ValueError, match="needs IEEE float64"):
        matmul("exact").trace(x, x).lower(lowering_platforms=("tpu",))


@pytest.mark.parametrize("fn", [jq.with_precision("ozaki2:8")(jnp.dot), jq.exact_matmul])
def test_float64_inputs_are_not_cut_in_silence(fn):
    with jax.enable_x64(False), pytest.raises(ValueError, match="64-bit types are off"):
        jax.eval_shape(lambda: fn(np.full(3, 0.1), np.ones(3)))


@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.float32, marks=slow)])
def test_rows_that_fill_a_cpu_kernels_vectors(dtype):
    rng = np.random.default_rng(3)
    for spread in (0, 0.1, 1):
        a, b = scattered(rng, (3, 21), dtype, spread), scattered(rng, (21, 17), dtype, spread)
        assert_same_bits(matmul("exact")(a, b), expected(a, b))
