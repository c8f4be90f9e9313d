"""The quantizer gives the bits of `jq.quantize`, which the formats' own tests hold to oracles."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.backends import Target
from jaxquant.backends.base import Floats
from jaxquant.backends.cpu import Cpu
from jaxquant.contraction import Contraction
from tests.formats.common import normal, same_bits


def rounded(x, name):
    c = Contraction(x.shape, x.shape, (((1,), (1,)), ((), ())), x.dtype)

    def run(x):
        floats = Floats(jq.Format.parse(name), x)
        return Cpu().quantizer(c, 0, floats, Target("cpu")).run(floats)

    with jax.enable_x64(True):
        return jax.jit(run)(x)


def awkward():
    x = normal(20, 77)
    x[0], x[1], x[2], x[3] = 0, np.abs(x[1]), x[2] * 1e-36, x[3] / np.abs(x[3]).max() * 3e38
    x[4], x[5] = np.arange(77) / 2 - 19, np.arange(77) * 254 / 76 - 127
    x[6:12] = x[6:12].astype(jnp.bfloat16)
    return x


NAMES = ["int8", "uint4/16", "fp8", "nvfp4", "q4_0"]
MORE = ["int2/32", "uint8", "fp8_e5m2/32", "mxfp4", "mxfp8:rceil", "nf4", "s4/32:scale(f16)"]
MORE += ["s5/48:scale(bf16)", "uint8/tensor"]


@pytest.mark.parametrize("name", NAMES + [pytest.param(x, marks=pytest.mark.slow) for x in MORE])
def test_codes_and_parameters(name):
    x = awkward()[4 * ("tensor" in name or name == "nvfp4") :]
    # Under jit, a block that is too large for its scale gives NaN, and no error.
    ours, theirs = rounded(x, name), jax.jit(jq.quantize, static_argnums=1)(x, name)
    assert same_bits(ours.codes[0], theirs.unpacked())
    for key, value in theirs.grid.arrays().items():
        assert same_bits(getattr(ours.params, key)[0], value)


def test_codes_beside_a_tie_are_those_of_exact_arithmetic():
    peak = np.float32(3.1415927)
    ties = ((np.arange(127) + 0.5) * float(peak) / 127).astype(np.float32)
    x = np.concatenate([[peak], ties, np.nextafter(ties, 0), -np.nextafter(ties, 9)])[None]
    exact = [round(127 * Fraction(float(value)) / Fraction(float(peak))) for value in x[0]]
    assert rounded(x, "int8").codes[0, 0].tolist() == exact


@pytest.mark.parametrize("name", ["int8", "uint8", "mxfp4"])
def test_a_value_that_is_not_finite_makes_its_scale_nan(name):
    x = np.ones((4, 20), np.float32)
    x[:3, 17] = np.nan, -np.nan, -np.inf
    scales = np.asarray(rounded(x, name).params.scale, np.float32)
    assert np.isnan(scales).ravel().tolist() == [True, True, True, False]
