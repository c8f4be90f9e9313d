"""With no count, every entry is within the bound or native, and ordinary data is emulated."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
from hypothesis import strategies as st
from jax import lax

import jaxquant as jq
from benchmarks.ozaki_oracle import Exact, sample
from benchmarks.ozaki_structured import from_files, structured
from jaxquant.multiword.guard import Stage
from jaxquant.schemes.ozaki import OzakiScheme, tiles
from tests.pairs import slow
from tests.schemes.ozaki.common import (
    assert_bounded,
    assert_bounded_or_native,
    bound,
    matmul,
    operands,
    scheme_matmul,
)

pytestmark = pytest.mark.usefixtures("x64")

# Either side of the length at which the guard changes its product of magnitudes.
SHORT, LONG = 12, 160
CASES = [
    (True, "float64", SHORT),
    (True, "float64", LONG),
    (True, "float32", 2),
    (True, "float32", LONG),
    (True, "complex64", SHORT),
    (True, "float16", LONG),
    (True, "bfloat16", SHORT),
    (False, "float32", SHORT),
    (False, "complex128", LONG),
]
ROWS = 64


def attempt(modular, lhs, rhs):
    """The emulated product, with NaN where the guard refuses it."""
    return np.asarray(scheme_matmul(OzakiScheme(modular, 0, False), "attempt")(lhs, rhs))


@pytest.mark.parametrize(
    ("modular", "dtype", "k"),
    [*CASES[::3], *slow(*CASES[2::3], CASES[4], CASES[7], (True, "float64", 4096))],
)
def test_ordinary_data_is_emulated_and_as_accurate_as_native(modular, dtype, k):
    dtype = jnp.dtype(dtype)
    for kind in ("normal", "uniform", 0.5, 1.0):
        lhs, rhs = operands(kind, ROWS, k, ROWS, dtype)
        lhs[-1], rhs[:, -1] = 0, 0
        result = attempt(modular, lhs, rhs)
        assert not np.isnan(result).any()
        few = 2 if k > LONG else 6
        exact = Exact(lhs[:few], rhs[:, :few])
        errors = exact.error(result[:few, :few])
        assert errors.max() <= bound(k, dtype)
        # Native half types are rounded once from float32: only a tie could be resolved better.
        slack = 1.05 if dtype.itemsize == 2 else 1
        assert errors.mean() <= exact.error(jnp.matmul(lhs, rhs)[:few, :few]).mean() * slack


def hostile(rng, dtype, shape, axis):
    """Rows of any size and spread, with zeros, short significands and subnormals among them."""
    info = jnp.finfo(dtype)
    per_row = (shape[0], 1) if axis else (1, shape[1])
    lowest, wide = info.minexp - info.nmant, np.complex128 if dtype.kind == "c" else np.float64
    x = sample(rng, "uniform", shape, wide)
    x = np.where(rng.random(per_row) < 0.3, np.round(x * 8) / 8, x)
    x *= rng.random(shape) < rng.choice([0.05, 0.5, 1, 1], per_row)
    top = np.where(rng.random(per_row) < 0.5, rng.integers(lowest, info.maxexp, per_row), 0)
    spread = rng.choice([0, 4, 8, 12, 16, 24, 60, 2 * info.maxexp], per_row)
    drops = np.round(rng.random(shape) ** rng.choice([0.02, 1], per_row) * spread)
    return (x * 2.0 ** np.maximum(top - drops, lowest)).astype(dtype)


@pytest.mark.parametrize(("modular", "dtype", "k"), CASES)
@hypothesis.settings(max_examples=6, phases=[hypothesis.Phase.generate])
@hypothesis.given(seed=st.integers(0, 2**32), cancel=st.booleans())
def test_whatever_the_guard_accepts_is_within_the_bound(modular, dtype, k, seed, cancel):
    rng, dtype = np.random.default_rng(seed), jnp.dtype(dtype)
    lhs, rhs = hostile(rng, dtype, (ROWS, k), 1), hostile(rng, dtype, (k, ROWS), 0)
    if cancel:
        lhs[:, k // 2 :], rhs[k // 2 :] = lhs[:, : k // 2], -rhs[: k // 2]
    result = attempt(modular, lhs, rhs)
    accepted = ~np.isnan(result)
    assert accepted.any() and not accepted.all()
    few = 32 if k <= SHORT else 10
    errors = Exact(lhs[:few], rhs[:, :few]).error(result[:few, :few])
    assert np.all(errors[accepted[:few, :few]] <= bound(k, dtype))


@pytest.mark.parametrize("modular", [False, True])
def test_the_guard_refuses_as_soon_as_the_worst_rounding_would_break_the_bound(modular):
    # Each row is one large entry that meets a zero, then entries that all round the same way.
    lhs = np.full((ROWS, LONG), 4 / 3, np.float64 if modular else np.complex128)
    lhs[:, 0] = 2.0 ** np.arange(ROWS)
    rhs = np.ones((LONG, ROWS), lhs.dtype) * np.linspace(1, 2, ROWS)
    rhs[0] = 0
    result = attempt(modular, lhs, rhs)[:, :2]
    accepted = ~np.isnan(result)
    assert accepted[:4].all() and not accepted[40:].any()
    assert Exact(lhs, rhs[:, :2]).error(result)[accepted].max() <= bound(LONG, np.float64)


@pytest.mark.parametrize("spec", ["ozaki1", "ozaki2"])
def test_zeros_do_not_fool_the_guard(spec):
    assert matmul(spec)(np.array([2.0**90, 3, 0]), np.array([0, 5, 2.0**90])) == 15


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["normal", 2.0])
def test_the_identity_changes_nothing(kind):
    lhs, _ = operands(kind, ROWS, LONG, 1, np.float64)
    np.testing.assert_array_equal(matmul("ozaki")(lhs, np.eye(LONG, ROWS)), lhs[:, :ROWS])


def test_sparse_rows_that_lose_nothing_are_emulated():
    rng = np.random.default_rng(0)
    lhs, rhs = rng.integers(-999, 999, (2, ROWS, LONG)) * (rng.random((2, ROWS, LONG)) < 0.03)
    np.testing.assert_array_equal(attempt(True, lhs * 1.0, rhs.T * 1.0), lhs @ rhs.T)


def test_scaling_along_the_contracted_axis_does_no_harm():
    lhs, rhs = operands("normal", ROWS, LONG, ROWS, np.float64)
    scales = 2.0 ** np.random.default_rng(0).integers(-40, 41, LONG)
    result = matmul("ozaki")(lhs * scales, rhs / scales[:, None])
    assert_bounded(result[:8, :8], lhs[:8], rhs[:, :8])


@pytest.mark.slow
def test_bcsstk13(shared):
    matrix = scipy.io.mmread(shared / "data/matrices/bcsstk13.mtx", spmatrix=False).toarray()
    lhs, rhs = matrix[-200:], matrix[:, -200:]
    # Sums in long double are within K · 2**-64 of exact, which is small beside the bound.
    exact = lhs.astype(np.longdouble) @ rhs.astype(np.longdouble)
    allowed = bound(len(matrix), np.float64) * (abs(lhs) @ abs(rhs))
    assert np.all(abs(np.asarray(matmul("ozaki")(lhs, rhs)) - exact) <= allowed)
    assert not np.all(abs(np.asarray(matmul("ozaki2:16")(lhs, rhs)) - exact) <= allowed)


def test_nan_and_infinity_appear_where_native_puts_them():
    lhs, rhs = operands("normal", ROWS, LONG, ROWS, np.float64)
    lhs[0, 0], lhs[1, 5], lhs[2, :2], rhs[7, 3] = np.inf, np.nan, (np.inf, -np.inf), -np.inf
    lhs[4], rhs[0, 1] = 0, 0
    # These sums overflow on the way, although their terms cancel.
    lhs[5], rhs[:, 5] = 1e300 * np.repeat([1, -1], LONG // 2), 1e7
    result, native = np.asarray(matmul("ozaki")(lhs, rhs)), np.asarray(jnp.matmul(lhs, rhs))
    finite = np.isfinite(native)
    assert not finite[5, 5]
    np.testing.assert_array_equal(np.isfinite(result), finite)
    np.testing.assert_array_equal(result[~finite], native[~finite])
    assert_bounded(result[8:12, 8:12], lhs[8:12], rhs[:, 8:12])
    assert not np.array_equal(result[8:, 8:], native[8:, 8:]), "other entries are still emulated"


def test_the_guard_works_under_vmap_and_grad():
    hard, easy = np.array([2.0**90, 3, 0]), np.array([2.0**54, 1, -(2.0**54)])
    other = np.array([0, 5, 2.0**90])
    batched = jax.jit(jax.vmap(matmul("ozaki")))
    assert batched(np.stack([hard, easy]), np.stack([other, np.ones(3)])).tolist() == [15, 1]
    # The gradient is x.T @ cotangent, which sums over the three rows.
    x = np.stack([hard, easy], axis=1)
    pull_back = jax.jit(lambda g: jax.vjp(lambda w: matmul("ozaki")(x, w), np.ones(2))[1](g)[0])
    assert pull_back(other)[0] == 15 and pull_back(np.ones(3))[1] == 1


def test_the_native_product_is_behind_a_branch_on_the_device():
    x = jax.ShapeDtypeStruct((4, 8, LONG), np.float64)
    text = jax.jit(jax.vmap(lambda x: matmul("ozaki")(x, x.T))).lower(x).as_text()
    before, branches = text.split("stablehlo.case", 1)
    assert "f64" not in "".join(line for line in before.splitlines() if "dot_general" in line)
    assert "callback" not in text and "dot_general" in branches


def test_extreme_exponents_are_bounded_or_native():
    rng = np.random.default_rng(0)
    lhs, rhs = (
        hostile(rng, np.dtype("float64"), *x) for x in (((ROWS, LONG), 1), ((LONG, ROWS), 0))
    )
    assert_bounded_or_native(np.asarray(matmul("ozaki")(lhs, rhs)), lhs, rhs)


def stages(lhs, rhs, modular=True, count=0, direct=False):
    """The product, and the stage that gave each entry."""
    schemes = (OzakiScheme(modular, count, direct, True, marks) for marks in (False, True))
    return [np.asarray(scheme_matmul(scheme, "multiply")(lhs, rhs)) for scheme in schemes]


@pytest.mark.slow
def test_structured_matrices_are_emulated_within_the_bound():
    for name, lhs, rhs in structured(256):
        result, stage = stages(lhs, rhs)
        assert (stage != Stage.FIRST).any(), f"{name} is too easy"
        assert (stage == Stage.BALANCED).all() == ("D⁻¹" in name)
        assert (stage != Stage.NATIVE).all(), name
        assert_bounded(result[::51, ::51], lhs[::51], rhs[:, ::51])
        if name == "dense × diagonal":
            np.testing.assert_array_equal(result, lhs * np.diag(rhs))


@pytest.mark.slow
def test_bcsstk13_squared_is_emulated(shared):
    (x,) = (x for name, x, _ in from_files(shared / "data/matrices") if "bcsstk13" in name)
    (site,) = jq.fallbacks(matmul("ozaki"), "ozaki", x[::4], x[:, ::4])
    assert site.native < site.entries / 100 < site.widened + site.balanced


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "k", "direct"),
    [
        ("float64", LONG, False),
        pytest.param("complex64", SHORT, False, marks=pytest.mark.slow),
        pytest.param("float32", LONG, True, marks=pytest.mark.slow),
    ],
)
def test_whatever_a_later_stage_accepts_is_within_the_bound(dtype, k, direct):
    dtype, seen = jnp.dtype(dtype), set()
    for seed in range(6):
        rng = np.random.default_rng(seed)
        lhs, rhs = hostile(rng, dtype, (ROWS, k), 1), hostile(rng, dtype, (k, ROWS), 0)
        if seed % 2:
            scales = (2.0 ** rng.integers(-30, 1, (2, k))).astype(dtype)
            lhs, rhs = lhs * scales[0], rhs * scales[1][:, None]
        if direct:  # It takes subnormals for zero, as the device's comparisons do.
            lhs, rhs = (np.where(abs(x) < jnp.finfo(dtype).tiny, 0, x) for x in (lhs, rhs))
        result, stage = (x[:16, :16] for x in stages(lhs, rhs, not direct, 0, direct))
        errors = Exact(lhs[:16], rhs[:, :16]).error(result)
        assert np.all(errors[stage != Stage.NATIVE] <= bound(k, dtype))
        seen |= set(stage.real.flat)
    assert seen == set(Stage)


def test_a_count_may_be_guarded():
    assert str(jq.ContractionPrecision.parse("ozaki1:9+guard")) == "ozaki1:9+guard"
    assert jq.ContractionPrecision.parse("ozaki+guard") == jq.ContractionPrecision.parse("ozaki")
    _, lhs, rhs = next(structured(256))
    (site,) = jq.fallbacks(jnp.matmul, "ozaki2:20+guard", lhs, rhs)
    assert (site.widened, site.balanced, site.native) == (0, 0, 0)


@pytest.mark.slow
def test_only_the_tile_of_a_hard_entry_is_done_again(monkeypatch):
    monkeypatch.setattr(tiles, "_SMALL_TILE", 1)
    monkeypatch.setattr(tiles, "_FEWEST_ROWS", 8)
    lhs, rhs = operands("normal", 40, LONG, 32, np.float32)
    lhs[23, 0], rhs[:, 30] = np.inf, np.nan
    natives, native = [], jq.schemes.ozaki.stages._native

    def counted(c, lhs, rhs):
        jax.debug.callback(lambda: natives.append(c.out_shape))
        return native(c, lhs, rhs)

    monkeypatch.setattr("jaxquant.schemes.ozaki.stages._native", counted)
    result = np.asarray(scheme_matmul(OzakiScheme(True, 0, False), "multiply")(lhs, rhs))
    jax.effects_barrier()
    assert natives == [(10, 8)] * 7, "one row and one column of the sixteen tiles"
    np.testing.assert_array_equal(np.isfinite(result), np.isfinite(jnp.matmul(lhs, rhs)))
    assert_bounded(result[20:23, :30], lhs[20:23], rhs[:, :30])


def test_fallbacks_are_counted_at_each_site_and_step():
    def steps(rows, vector):
        with jax.named_scope("loop"):
            results = lax.map(lambda row: row @ vector, rows)
        with jax.named_scope("fixed"):
            return results @ results.T

    rows = np.ones((3, 2, 3))
    rows[0, 0] = rows[2, 0] = rows[2, 1] = [2.0**200, 3, 0]
    plan = {"fixed*": "native", "*": "ozaki"}
    report = jq.fallbacks(steps, plan, rows, np.array([0, 5, 2.0**200]))
    (site,) = report
    assert (site.products, site.fell_back, site.entries, site.native) == (3, 2, 6, 3)
    assert report.native == 3 and site.name.startswith("loop") and "3 of 6" in repr(report)


@pytest.mark.parametrize(
    ("fn", "spec", "remedy"),
    [
        (jnp.matmul, "ozaki2:8", "with no count"),
        (lambda a, b: matmul("ozaki")(a, b), "ozaki", "without with_precision"),
    ],
)
def test_fallbacks_never_report_none_by_mistake(fn, spec, remedy):
    with pytest.raises(ValueError, match=remedy):
        jq.fallbacks(fn, spec, np.ones(3), np.ones(3))


@pytest.mark.parametrize("hard_rows", [4, 64])
def test_a_first_attempt_is_given_up_only_if_most_parts_are_hard(monkeypatch, hard_rows):
    monkeypatch.setattr("jaxquant.schemes.ozaki.product._LARGE", 64)
    lhs, rhs = operands("normal", 64, 33, 64, np.float32)
    lhs[:hard_rows:2, 0], rhs[0] = 2.0**40, 0
    refused = np.isnan(attempt(True, lhs, rhs)).all(1)
    assert np.flatnonzero(refused).tolist() == ([0, 2] if hard_rows == 4 else list(range(64)))
