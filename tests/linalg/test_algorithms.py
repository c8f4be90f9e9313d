"""The blocked algorithms, with native updates, give what LAPACK gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

from jaxquant import linalg

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow
# Neither is a whole number of panels.
N, LONG = 135, 200
EPS = 2.0**-52


def normal(*shape, dtype=complex, seed=0):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return real + 1j * imaginary if dtype is complex else real


@functools.cache
def blocked(fn, **options):
    """`fn`, which calls one of the primitives, and whether that ran natively."""

    @jax.jit
    def run(*operands):
        eqns = jax.make_jaxpr(functools.partial(fn, **options))(*operands).eqns
        (eqn,) = (eqn for eqn in eqns if eqn.primitive.name in linalg.ALGORITHMS)

        def native(*operands):
            jax.debug.callback(lambda: redone.append(True))
            return jax.tree.leaves(eqn.primitive.bind(*operands, **eqn.params))

        return linalg.blocked(eqn.primitive.name, operands, eqn.params, jnp.matmul, native)

    def call(*operands):
        redone.clear()
        results = list(map(np.asarray, run(*operands)))
        jax.effects_barrier()
        return results, bool(redone)

    redone = []
    return call


def assert_small(residual, sizes):
    """The classical bound on each algorithm's backward error."""
    assert np.linalg.norm(residual) <= max(residual.shape) * EPS * np.linalg.norm(sizes)


def test_cholesky_of_a_batch_with_an_indefinite_matrix():
    a = normal(2, N, 2 * N)
    a, cholesky = a @ a.conj().mT, blocked(lax.linalg.cholesky, symmetrize_input=False)
    (factors,), redone = cholesky(a)
    assert not redone and not np.triu(factors, 1).any()
    assert_small(factors @ factors.conj().mT - a, a)
    a[1, -1, -1] = -1
    (mixed,), redone = cholesky(a)
    assert redone and np.array_equal(mixed[0], factors[0])
    assert np.isnan(mixed[1]).all()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((N, N), float),
        pytest.param((LONG, N), complex, marks=slow),
        pytest.param((N, LONG), float, marks=slow),
    ],
)
def test_lu_has_lapacks_pivots_and_its_singular_results(shape, dtype):
    a, k = normal(*shape, dtype=dtype), min(shape)
    (x, pivots, order), redone = blocked(lax.linalg.lu)(a)
    lower, upper = np.tril(x, -1)[:, :k] + np.eye(len(a), k), np.triu(x)[:k]
    assert not redone and np.array_equal(pivots, lax.linalg.lu(a)[1])
    assert_small(lower @ upper - a[order], abs(lower) @ abs(upper))
    twins, empty, spoiled = a.copy(), a.copy(), a.copy()
    twins[:, 100], twins[100], empty[:, 70], spoiled[5, 90] = a[:, 3], twins[3], 0, np.nan
    for bad in twins, empty, spoiled:
        results, redone = blocked(lax.linalg.lu)(bad)
        for ours, theirs in zip(results, lax.linalg.lu(bad), strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("shape", "full"),
    [
        ((LONG, N), False),
        pytest.param((LONG, N), True, marks=slow),
        pytest.param((N, LONG), False, marks=slow),
    ],
)
def test_qr(shape, full):
    a = normal(*shape)
    a[:, 40] = 0
    (q, r), redone = blocked(lax.linalg.qr, full_matrices=full)(a)
    assert (
        not redone and q.shape == scipy.linalg.qr(a, mode="full" if full else "economic")[0].shape
    )
    assert not np.tril(r, -1).any()
    assert_small(q @ r - a, a)
    assert_small(q.conj().T @ q - np.eye(len(q.T)), q)


@pytest.mark.parametrize("every", [1, 2], ids=["all columns", "every other"])
def test_columns_near_underflow_lose_no_accuracy(every):
    """XLA flushes subnormal terms, which here are 2**-26 of the entries."""
    sizes = np.where(np.arange(N) % every, 1, 2.0**-996)
    a = normal(LONG, N)
    (q, r), _ = blocked(lax.linalg.qr, full_matrices=False)(a * sizes)
    assert_small(q @ (r / sizes) - a, a)
    a, roots = normal(2, N, 2 * N), np.sqrt(sizes)[:, None]
    a = a @ a.conj().mT / N
    (x,), _ = blocked(lax.linalg.cholesky, symmetrize_input=False)(a * roots * roots.T)
    assert_small((x / roots) @ (x / roots).conj().mT - a, a)
    a = normal(N, N, dtype=float)
    (x, _, order), _ = blocked(lax.linalg.lu)(a * sizes)
    lower, upper = np.tril(x, -1) + np.eye(N), np.triu(x) / sizes
    assert_small(lower @ upper - a[order], abs(lower) @ abs(upper))
    a, b = np.tril(normal(N, N) / N + np.eye(N)), normal(N, 3, seed=1)
    (x,), _ = blocked(lax.linalg.triangular_solve, left_side=True, lower=True)(a, b * sizes[:3])
    assert_small(a @ (x / sizes[:3]) - b, b)


@slow
@pytest.mark.parametrize(("left", "transpose"), [(True, True), (False, True)])
def test_ormqr(left, transpose):
    (x, taus), _ = scipy.linalg.qr(normal(LONG, N), mode="raw")
    q = scipy.linalg.qr(normal(LONG, N))[0].conj().T
    c = normal(*((LONG, 3) if left else (3, LONG)), seed=1)
    (result,), redone = blocked(lax.linalg.ormqr, left=left, transpose=transpose)(x, taus, c)
    assert not redone
    assert_small(result - (q @ c if left else c @ q), c)


@pytest.mark.parametrize(
    "flags", ["11000", "00111", *(pytest.param(x, marks=slow) for x in ("10100", "01010"))]
)
def test_triangular_solves_read_only_their_triangle(flags):
    names = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"
    options = {name: flag == "1" for name, flag in zip(names, flags, strict=True)}
    left, lower, transposed, conjugated, unit = options.values()
    a, b = normal(N, N) / N + np.eye(N), normal(*((N, 3) if left else (3, N)), seed=1)
    used = np.tri(N, k=-unit, dtype=bool) if lower else np.tri(N, k=-unit, dtype=bool).T
    (x,), redone = blocked(lax.linalg.triangular_solve, **options)(np.where(used, a, np.nan), b)
    a = np.where(used, a, np.eye(N))
    a = a.conj() if conjugated else a
    a = a.T if transposed else a
    assert not redone
    assert_small((a @ x if left else x @ a) - b, b)
