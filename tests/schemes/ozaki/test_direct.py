"""`Rescaling.DIRECT`, and float64 as the pair of float32 that a TPU has."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from benchmarks.ozaki_oracle import Exact
from jaxquant.schemes.ozaki import OzakiScheme
from tests.schemes.ozaki.common import (
    assert_bounded,
    assert_same_bits,
    matmul,
    operands,
    scheme_matmul,
)

DIRECT = jq.Rescaling.DIRECT
# Float64, floor, and every way to make a power of two or to take a float apart.
FORBIDDEN = re.compile(
    r"f64>|stablehlo\.(floor|ceil|exponential|power|log|shift_left|bitcast_convert)"
)


def lowered(function, platform, dtype=np.float32, k=200):
    x = jax.ShapeDtypeStruct((k, k), dtype)
    return jax.jit(function).trace(x, x).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("spec", ["ozaki", "ozaki1:4", "ozaki2:8"])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_the_float32_program_has_no_float64_floor_or_built_power_of_two(spec, dtype):
    assert not FORBIDDEN.search(lowered(matmul(spec, rescaling=DIRECT), "cpu", dtype))


def test_a_tpu_gets_direct_and_a_cpu_does_not():
    function = matmul("ozaki", backend="xla")
    assert not FORBIDDEN.search(lowered(function, "tpu"))
    assert FORBIDDEN.search(lowered(function, "cpu"))


def test_the_listing_shows_that_direct_slices():
    x = jax.ShapeDtypeStruct((8, 8), np.float32)
    (site,) = jq.contractions(jnp.matmul, jq.Plan("ozaki2", rescaling=DIRECT), x, x)
    assert site.precision.variant is jq.OzakiVariant.SLICING
    assert site.precision.rescaling is DIRECT and site.note == "5 slices, guarded"


def test_direct_slices_give_the_same_bits_over_the_whole_range():
    lhs, rhs = operands("normal", 5, 40, 4, np.float32)
    for shift in (-120, -60, 0, 60, 120):
        a, b = np.ldexp(lhs, shift + np.arange(5)[:, None]), np.ldexp(rhs, -shift)
        assert_same_bits(matmul("ozaki1:3", rescaling=DIRECT)(a, b), matmul("ozaki1:3")(a, b))


@pytest.mark.slow
def test_direct_is_guarded_and_keeps_float64_where_it_is_real(x64):
    lhs, rhs = operands("normal", 4, 3, 4, np.float64)
    lhs[0], rhs[:, 0] = [2.0**90, 3, 0], [0, 5, 2.0**90]
    lhs[1], rhs[:, 1] = [2.0**54, 1, -(2.0**54)], 1
    result = matmul("ozaki", rescaling=DIRECT)(lhs, rhs)
    assert result[0, 0] == 15 and result[1, 1] == 1
    assert_bounded(result, lhs, rhs)


@pytest.mark.parametrize(("modular", "dtype"), [(False, np.float64), (True, np.complex128)])
def test_float64_as_a_pair_meets_its_own_bound(x64, modular, dtype):
    attempt = scheme_matmul(OzakiScheme(modular, 0, not modular), "attempt", "tpu")
    for kind, size in (("normal", 1), (1.0, 1e-12), ("uniform", 1e15)):
        lhs, rhs = operands(kind, 6, 16, 6, dtype)
        lhs, rhs = lhs * size, rhs * size**0.5
        assert Exact(lhs, rhs).error(attempt(lhs, rhs)).max() <= 4 * 2.0**-44
    assert np.isnan(attempt(lhs * 1e-50, rhs)).all(), "a pair has only float32's range"
