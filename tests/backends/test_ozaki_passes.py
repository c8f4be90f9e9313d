"""Ozaki's three passes on all three backends, against Python's integers."""

import math

import jax
import numpy as np
import pytest

from jaxquant.backends import Target
from jaxquant.backends.pallas import Gpu, Tpu
from jaxquant.backends.xla import Xla
from jaxquant.multiword import Moduli, OzakiConfig, PowerOfTwo, Slices
from jaxquant.multiword.limbs import HEADROOM, LIMB_BITS, limb_count
from tests.backends.programs import CHOICES
from tests.backends.test_backends import codes, matrices, product, small_tiles
from tests.pairs import pairwise


@pytest.fixture
def call(choice, capfd):
    """Makes one step of the passes as a lowering rule would, and insists on a kernel."""

    def make(name, c, code, *args, kernel=True, tiles=None):
        kind = {"interpret:gpu": Gpu, "interpret:tpu": Tpu}.get(choice)
        backend = kind(interpret=True, tiles=tiles) if kind else Xla()
        config = OzakiConfig(code, c.k, 0, False, False, c.dtype == np.float64)
        with jax.enable_x64(True):
            step = getattr(backend.ozaki(c, config, Target("cpu")), name)
            traced = jax.jit(lambda: step(*args)).trace()
            result = jax.device_get(traced.lower().compile()())
        assert ("callback" in str(traced.jaxpr)) == (kernel and choice != "xla")
        assert "RACE DETECTED" not in "".join(capfd.readouterr())
        return result

    return make


def signed(x, modulus):
    return (x + modulus // 2) % modulus - modulus // 2


def planes_of(x, code, count):
    """Residues or signed bytes of an array of Python integers."""
    if isinstance(code, Moduli):
        return np.array([signed(x, modulus) for modulus in code.moduli], np.int8)
    planes = []
    for _ in range(count):
        planes.append(signed(x, 256))
        x = (x - planes[-1]) // 256
    return np.array(planes, np.int8)


def power_of_two(exponents, dtype):
    return PowerOfTwo((2.0**exponents).astype(dtype), np.ones(exponents.shape, dtype))


CODES = [(Moduli(7), np.float32), (Slices(7, 100), np.float64)]


@pairwise(choice=CHOICES, case=CODES)
def test_split(call, choice, case):
    code, dtype = case
    c, rng = matrices(2, 3, 1, 260, dtype), np.random.default_rng(0)
    x = rng.integers(-(2**23), 2**23, c.lhs_shape) << rng.integers(0, code.bits - 24, c.lhs_shape)
    shift = rng.integers(-20, 20, (2, 3, 1))
    scale = power_of_two(shift - LIMB_BITS * (limb_count(code.bits) - 1), dtype)
    kernel = dtype == np.float32 or choice != "interpret:tpu"
    got = call("planes", c, code, [(x * 2.0**-shift).astype(dtype)], scale, 0, kernel=kernel)
    np.testing.assert_array_equal(got, planes_of(x.astype(object), code, code.count))


@pairwise(choice=CHOICES, m=[3, 70])
def test_multiply_residues(call, m):
    c, code, rng = matrices(2, m, 20, 200), Moduli(3), np.random.default_rng(1)
    lhs, rhs = (codes(rng, (3, *c.shape(side))) for side in (0, 1))
    exact = product(lhs, rhs).astype(np.int64)
    expected = [signed(x, modulus) for x, modulus in zip(exact, code.moduli, strict=True)]
    np.testing.assert_array_equal(call("multiply", c, code, lhs, rhs), expected)


def digits_of_slices(lhs, rhs, code):
    exact = sum(
        product(lhs[i], rhs[j]).astype(np.int64).astype(object) * 256 ** (i + j - code.count + 1)
        for i in range(code.count)
        for j in range(code.count - 1 - i, code.count)
    )
    return planes_of(exact, code, code.digits)


@pytest.mark.parametrize(
    "choice", ["xla", *(pytest.param(name, marks=pytest.mark.slow) for name in CHOICES[1:])]
)
def test_multiply_slices(call, choice):
    c, code, rng = matrices(2, 70, 130, 200), Slices(3, 200), np.random.default_rng(2)
    lhs, rhs = (codes(rng, (3, *c.shape(side))) for side in (0, 1))
    got = call("multiply", c, code, lhs, rhs, tiles=small_tiles(choice))
    np.testing.assert_array_equal(got, digits_of_slices(lhs, rhs, code))


def test_a_level_too_long_for_one_accumulator(call, choice, monkeypatch):
    if choice != "interpret:gpu":
        pytest.skip("only the GPU lets products share an accumulator")
    # As if two products fitted, so that the first level's three take two turns.
    monkeypatch.setattr("jaxquant.backends.pallas.hopper.ozaki.MAX_EXACT_TERMS", 200)
    c, code, rng = matrices(1, 4, 4, 100), Slices(3, 100), np.random.default_rng(3)
    lhs, rhs = (codes(rng, (3, *c.shape(side))) for side in (0, 1))
    got = call("multiply", c, code, lhs, rhs)
    np.testing.assert_array_equal(got, digits_of_slices(lhs, rhs, code))


@pytest.mark.parametrize(("code", "dtype"), CODES, ids=str)
def test_join(call, choice, code, dtype):
    c, rng = matrices(2, 3, 130, 100, dtype), np.random.default_rng(4)
    # Integers that the result's type holds exactly.
    x = rng.integers(-(2**23), 2**23, c.out_shape) << rng.integers(0, 28, c.out_shape)
    left, right = rng.integers(-9, 9, (2, 3, 1)), rng.integers(-9, 9, (2, 130, 1))
    scales = power_of_two(left, dtype), power_of_two(right, dtype)
    digits = planes_of(x.astype(object), code, code.digits)
    kernel = dtype == np.float32 or choice != "interpret:tpu"

    [got] = call("words", c, code, digits, *scales, kernel=kernel)

    dropped = 8 * (code.count - 1) if isinstance(code, Slices) else 0
    unit = math.ldexp(1, dropped + 2 * (HEADROOM - code.bits))
    np.testing.assert_array_equal(got, x * unit * 2.0 ** (left + right.swapaxes(1, 2)))
