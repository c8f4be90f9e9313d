"""The elementwise mathematics, against Python's integers. Run op by op, as kernels may."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant.backends import Target
from jaxquant.backends.xla import Xla
from jaxquant.contraction import Contraction
from jaxquant.multiword import MAX_MODULI, MAX_SLICES, Moduli, OzakiConfig, PowerOfTwo, Slices
from jaxquant.multiword.counts import automatic
from jaxquant.multiword.limbs import HEADROOM, limb_count
from jaxquant.multiword.moduli import reduce_product
from jaxquant.multiword.scales import bit_length, scale_of
from jaxquant.multiword.slices import Tally

pytestmark = pytest.mark.usefixtures("x64")
SIZE = 512


def signed(value, modulus):
    return (value + modulus // 2) % modulus - modulus // 2


def unit_scale(dtype, fine=1.0):
    return PowerOfTwo(jnp.full(SIZE, fine, dtype), jnp.ones(SIZE, dtype))


def test_moduli_are_coprime():
    moduli = Moduli(MAX_MODULI).moduli
    assert math.lcm(*moduli) == math.prod(moduli)


def test_any_int32_is_reduced_to_its_signed_residue():
    x = np.random.default_rng(0).integers(-(2**31), 2**31, 2**16)
    x[:602] = [-(2**31), 2**31 - 1, *range(-300, 300)]
    code = Moduli(MAX_MODULI)
    for modulus, radix in zip(code.moduli, code.radices, strict=True):
        result = reduce_product(jnp.asarray(x, jnp.int32), modulus, radix)
        np.testing.assert_array_equal(result, signed(x, modulus))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "code",
    [Moduli(1), Moduli(8), Moduli(MAX_MODULI), Slices(1, 1), Slices(4, 1), Slices(MAX_SLICES, 1)],
    ids=repr,
)
def test_planes_hold_the_sum_of_the_rounded_words(code, dtype):
    rng = np.random.default_rng(1)
    words = rng.uniform(-1, 1, (4, SIZE)) * 2.0 ** -rng.integers(0, code.bits + 2, (4, SIZE))
    words[:, :2] = [1, -1]
    words[abs(words) < 2.0**-120] = 0  # Subnormals count as zero.
    words = (words * 0.24).astype(dtype)
    top_bits = code.bits - 16 * (limb_count(code.bits) - 1)
    planes = np.array(code.split(list(jnp.asarray(words)), unit_scale(dtype, 2.0**top_bits)))
    integers = [sum(round(Fraction(x) * 2**code.bits) for x in xs) for xs in words.T.tolist()]
    if isinstance(code, Moduli):
        assert planes.tolist() == [[signed(x, m) for x in integers] for m in code.moduli]
    else:
        assert planes.min() >= -128 and planes.max() <= 127
        assert [sum(b * 256**i for i, b in enumerate(bs)) for bs in planes.T.tolist()] == integers


@pytest.mark.parametrize("count", [1, 2, 7, 16, MAX_MODULI])
def test_residues_are_joined_and_rounded_once(count):
    code, rng = Moduli(count), np.random.default_rng(2)
    most = int(code.radius**2)
    integers = [int.from_bytes(rng.bytes(24)) % most for _ in range(SIZE)]
    integers = [(-1) ** i * (x >> i % most.bit_length()) for i, x in enumerate(integers)]
    integers[:3] = most, -most, 0
    digits = [jnp.array([signed(x, m) for x in integers], jnp.int8) for m in code.moduli]
    (result,) = code.join(digits, unit_scale(np.float64), 1)
    assert result.tolist() == [math.ldexp(x, 2 * (HEADROOM - code.bits)) for x in integers]


def test_a_tally_outgrows_int32():
    products = np.random.default_rng(3).integers(-(2**31), 2**31, (16, SIZE))
    products[:, :2] = [2**31 - 1, -(2**31)]
    tally, total = Tally(*jnp.zeros((2, SIZE), jnp.int32)), 0
    for product in products:
        tally = tally.add(jnp.asarray(product, jnp.int32))
    for place in range(5):
        digit, tally = tally.pop()
        total += np.asarray(digit).astype(np.int8).astype(np.int64) * 256**place
    np.testing.assert_array_equal(total, products.sum(0))


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_exponent_is_found_and_applied(dtype, direct):
    info = np.finfo(dtype)
    exponents = np.arange(info.minexp + 1, info.maxexp + 1, dtype=np.int32)

    @jax.jit
    def take_apart(x):
        exponent = bit_length(x, direct)
        return exponent, scale_of(-exponent, dtype, direct).apply(x)

    for mantissa in (dtype(0.5), 1 - info.epsneg):
        exponent, rest = take_apart(np.ldexp(mantissa, exponents))
        np.testing.assert_array_equal(exponent, exponents)
        np.testing.assert_array_equal(rest, mantissa)


@pytest.mark.parametrize("k", [300, 20_000])
def test_rows_fill_the_range_of_the_moduli_to_within_a_bit(k):
    code = Moduli(14)
    x = np.random.default_rng(4).normal(size=(32, k)) * np.linspace(1, 2, 32)[:, None]
    c = Contraction(x.shape, x.shape, (((1,), (1,)), ((), ())), x.dtype)
    passes = Xla().ozaki(c, OzakiConfig(code, k, 0, False, False), Target("cpu", partitioned=True))
    rows = jax.jit(lambda x: passes.split(x, 0).rows)(x)
    norms = np.linalg.norm(np.ldexp(x, code.bits - np.asarray(rows.exponent)), axis=1)
    assert np.all(norms <= code.radius) and np.all(norms > 0.499 * code.radius)


@pytest.mark.parametrize(
    ("precision", "shortest", "most"), [(53, 4, 16), (24, 8, 8), (11, 8, 6), (8, 8, 5)]
)
def test_automatic_counts_are_no_more_than_gemmul8_takes(precision, shortest, most):
    counts = [automatic(True, precision, k).count for k in (shortest, 64, 2048, 2**16)]
    assert max(counts) <= most
