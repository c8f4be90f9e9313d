"""Factorizations under the decorator: what is emulated, and what the listing says of it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.scipy.linalg import expm, solve_triangular
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from jaxquant.backends import Target
from tests.partners import partner

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow
N, EPS = 160, 2.0**-52
# Its products keep about 28 bits, so a result shows whether it was emulated.
COARSE = "ozaki2:8"
RNG = np.random.default_rng(0)
GENERAL = RNG.normal(size=(N, N)) / (4 * N**0.5) + np.eye(N)
DEFINITE, B = GENERAL @ GENERAL.T, RNG.normal(size=(N, 16))


def square(n, dtype="float64"):
    return jax.ShapeDtypeStruct((n, n), dtype)


def share(sites):
    return float(re.search(r"([\d.]+)% of FLOPs", repr(sites))[1])


def assert_coarse(result, expected):
    """The matrices' condition numbers are below 5."""
    error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    assert N * EPS < error < N * 2.0**-28


@pytest.mark.parametrize("factorize", [jnp.linalg.cholesky, jax.lax.linalg.lu, jnp.linalg.qr])
def test_nine_tenths_are_emulated_by_a_program_that_does_not_grow(factorize):
    sites = jq.contractions(factorize, {"*": "ozaki2:16"}, square(4096))
    assert 90 <= share(sites) < 100 and "native panels of 256" in sites[0].note
    small, large = (
        len(str(jq.with_precision("ozaki")(factorize).trace(square(n)).jaxpr).splitlines())
        for n in (1024, 8192)
    )
    assert large < 1.1 * small


def test_the_share_counts_what_stays_native():
    sites = jq.contractions(jnp.linalg.solve, COARSE, square(64), square(64))
    assert share(sites) == 0 and "too small" in sites[0].reason
    assert sites[0].flops == round(2 / 3 * 64**3)
    with pytest.warns(UserWarning, match="Nothing was replaced.*too small"):
        jq.with_precision("ozaki")(jnp.linalg.solve).trace(square(64), square(64))
    sites = jq.contractions(lambda a: jnp.linalg.eigh(a @ a), "ozaki2:8", square(64))
    assert share(sites) == 18.2, "2n³ of 2n³ + 9n³"


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        ({"kept*": "native", "*": "ozaki"}, "the plan says native"),
        ("int8", "opaque"),
        (jq.Plan("ozaki", min_flops=N**3), "under min_flops"),
        (jq.Plan("ozaki", min_flops="auto"), "times as long"),
    ],
)
def test_a_factorization_may_stay_native(plan, reason):
    kept = jax.named_scope("kept")(jnp.linalg.cholesky)
    (site,) = jq.contractions(kept, plan, DEFINITE)
    assert reason in site.reason
    with pytest.warns(UserWarning, match="Nothing was replaced"):
        np.testing.assert_array_equal(jq.with_precision(plan)(kept)(DEFINITE), kept(DEFINITE))


@pytest.mark.filterwarnings("ignore:Nothing was replaced")
def test_an_outer_decorator_respects_an_inner_one():
    for inner, reason in ("ozaki1:8", None), ("native", "an inner decorator keeps it native"):
        decorated = jq.with_precision(inner)(jnp.linalg.cholesky)
        (site,) = jq.contractions(decorated, "ozaki", DEFINITE)
        assert (str(site.precision), site.reason) == (inner, reason)


def test_cholesky_is_as_accurate_as_lapack_and_reports_its_fallbacks():
    decorated = jq.with_precision("ozaki")(jnp.linalg.cholesky)
    wide = (np.asarray(f(DEFINITE), np.longdouble) for f in (decorated, np.linalg.cholesky))
    ours, theirs = (np.linalg.norm(x @ x.T - DEFINITE) for x in wide)
    assert ours <= 2 * theirs
    (site,) = jq.fallbacks(jnp.linalg.cholesky, "ozaki", DEFINITE - 0.9 * np.eye(N))
    assert site.redone == 1 and site.products > 1


def test_solve_follows():
    result = jq.with_precision(COARSE)(jnp.linalg.solve)(GENERAL, B)
    assert_coarse(result, np.linalg.solve(GENERAL, B))


@slow
@pytest.mark.parametrize(
    ("ours", "theirs", "a"),
    [
        (expm, scipy.linalg.expm, GENERAL / 4),
        (lambda a: jnp.linalg.qr(a)[1], lambda a: np.linalg.qr(a)[1], GENERAL + 0.5j * GENERAL.T),
    ],
)
def test_other_functions_follow(ours, theirs, a):
    assert_coarse(jq.with_precision(COARSE)(ours)(a), theirs(a))


@slow
def test_vmap_and_grad_outside_the_decorator():
    factor, stack = np.linalg.cholesky(DEFINITE), np.stack([B, 2 * B])
    solve = jq.with_precision(COARSE)(functools.partial(solve_triangular, lower=True))
    assert_coarse(jax.vmap(solve, (None, 0))(factor, stack), np.linalg.solve(factor, stack))
    gradient = jax.grad(lambda b: (solve(factor, b) * B).sum())(B)
    assert_coarse(gradient, np.linalg.solve(factor.T, B))
    logarithm = jq.with_precision(COARSE)(lambda a: jnp.log(jnp.diag(jnp.linalg.cholesky(a))).sum())
    assert_coarse(jax.grad(logarithm)(DEFINITE), np.linalg.inv(DEFINITE) / 2)


@pytest.mark.parametrize("fn", [jnp.linalg.inv, jnp.linalg.qr, jnp.linalg.cholesky])
def test_they_trace_inside_a_shard_map(fn):
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Auto,))
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    stack = jax.ShapeDtypeStruct((2, N, N), "float64")
    assert "jaxquant_dot" in str(jq.with_precision(COARSE)(mapped).trace(stack).jaxpr)


def lineax_solve(solver, a, b):
    lx = partner("lineax")
    operator = lx.MatrixLinearOperator(a, lx.positive_semidefinite_tag)
    options = {"rtol": 1e-7, "atol": 1e-7} if solver in ("CG", "GMRES") else {}
    return lx.linear_solve(operator, b, getattr(lx, solver)(**options)).value


@pytest.mark.parametrize(
    "solver", ["CG", "GMRES", "LU", *(pytest.param(x, marks=slow) for x in ("Cholesky", "QR"))]
)
def test_lineax_is_emulated(solver):
    sites = jq.contractions(functools.partial(lineax_solve, solver), COARSE, DEFINITE, B[:, 0])
    assert share(sites) > 60


@slow
def test_lineax_under_vmap_and_grad():
    solve = jq.with_precision(COARSE)(functools.partial(lineax_solve, "CG"))
    expected = np.linalg.solve(DEFINITE, B[:, :2])
    mapped = jax.vmap(solve, (None, 1), 1)(DEFINITE, B[:, :2])
    gradient = jax.grad(lambda b: (solve(DEFINITE, b) * B[:, 1]).sum())(B[:, 0])
    np.testing.assert_allclose(mapped, expected, atol=N * 1e-7)
    np.testing.assert_allclose(gradient, expected[:, 1], atol=N * 1e-7)
    assert not np.array_equal(solve(DEFINITE, B[:, 0]), lineax_solve("CG", DEFINITE, B[:, 0]))


@pytest.mark.parametrize(
    ("kind", "emulated"), [("NVIDIA GeForce RTX 4090", [True]), ("Tesla V100-SXM2-16GB", [False])]
)
def test_auto_follows_the_device_and_the_shape(monkeypatch, kind, emulated):
    monkeypatch.setattr("jaxquant.replace.policy.default_target", lambda: Target("cuda", kind))

    def products(a):
        return a @ a, a @ a[0], a[:32, :32] @ a[:32, :32]

    plan = jq.Plan("ozaki2:16", min_flops="auto")
    sites = jq.contractions(products, plan, square(4096))
    assert [site.reason is None for site in sites] == [*emulated, False, False]
    assert "min_flops='auto'" in sites[1].reason and jq.Plan.from_dict(*plan.to_dict()) == plan
    assert not any(
        s.reason for s in jq.contractions(products, plan.replace(rules="int8"), square(64))
    )
