"""A small product on a CPU is one call, with the bits of the three passes and the guard's bound."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from benchmarks.ozaki_oracle import sample
from jaxquant.backends.cpu import compiler
from tests.schemes.ozaki.common import assert_bounded_or_native, assert_same_bits, matmul
from tests.schemes.ozaki.test_guard import hostile

pytestmark = [
    pytest.mark.usefixtures("x64"),
    pytest.mark.skipif(not isinstance(compiler.host_isas(), tuple), reason="needs the CPU kernels"),
]
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("dtype", "spec"), [("float64", "ozaki2:16"), pytest.param("complex64", "ozaki2:7", marks=slow)]
)
def test_the_bits_are_those_of_the_passes(dtype, spec):
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    lhs, rhs = hostile(rng, dtype, (2 * 7, 19), 1), sample(rng, 2.0, (19, 3, 2, 2), dtype)
    lhs[3, 0] = np.inf
    product = functools.partial(jnp.einsum, "bik,kjbl->bijl")
    small, passes = (jq.with_precision(spec, backend=name)(product) for name in ("auto", "xla"))
    operands = lhs.reshape(2, 7, 19), rhs
    assert small.lower(*operands).as_text().count("custom_call @jaxquant") == 1
    ours, theirs = (np.asarray(f(*operands)) for f in (small, passes))
    assert np.array_equal(np.isnan(ours), np.isnan(theirs))
    assert_same_bits(ours[~np.isnan(ours)], theirs[~np.isnan(ours)])


@pytest.mark.parametrize(
    ("dtype", "k"),
    [
        ("float64", 12),
        pytest.param("complex64", 140, marks=slow),
        pytest.param("float32", 2, marks=slow),
    ],
)
def test_every_stage_keeps_the_bound(dtype, k):
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    for _ in range(3):
        lhs, rhs = hostile(rng, dtype, (9, k), 1), hostile(rng, dtype, (k, 8), 0)
        assert_bounded_or_native(np.asarray(matmul("ozaki")(lhs, rhs)), lhs, rhs)


def test_each_stage_settles_its_own_kind():
    a, b = np.random.default_rng(0).normal(size=(2, 12, 12))
    d, spoiled = 2.0 ** np.linspace(-40, 40, 12).round(), a.copy()
    tiny = a.copy()
    spoiled[0, 0], tiny[0, 0] = np.nan, a[0, 0] * 2.0**-20
    pairs = [(a, b), (tiny, np.diag(b[0])), (a * d, b / d[:, None]), (spoiled, b)]

    def products(pairs):
        return [lhs @ rhs for lhs, rhs in pairs]

    normal, diagonal, scaled, native = jq.fallbacks(products, "ozaki", pairs)
    assert (normal.widened, normal.balanced, normal.native) == (0, 0, 0)
    assert diagonal.widened > 0 == diagonal.native
    assert (scaled.balanced, native.native) == (144, 12)


def test_a_new_shape_compiles_no_new_kernel():
    def targets(m, k):
        shapes = (jax.ShapeDtypeStruct(shape, "float64") for shape in ((m, k), (k,)))
        lines = matmul("ozaki").lower(*shapes).as_text().splitlines()
        return [line.split("@")[1].split("(")[0] for line in lines if "custom_call @" in line]

    assert targets(5, 12) == targets(33, 40) != []
