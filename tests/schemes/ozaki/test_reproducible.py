"""With a fixed count, and with intN, a row's bits depend on nothing but the row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from jaxquant.backends import Target
from jaxquant.backends.traits import TRAITS
from jaxquant.contraction import Contraction
from jaxquant.schemes.ozaki import OzakiScheme, tiles
from tests.schemes.ozaki.common import assert_same_bits, matmul, operands, scheme_matmul


@pytest.mark.parametrize("spec", ["int3", "ozaki1:3", "ozaki2:6"])
def test_a_row_ignores_the_batch_around_it(spec):
    lhs, rhs = operands(2.0, 70, 150, 9, np.float32)
    lhs[1] *= 1e20
    lhs[2, 0] = np.nan
    whole = np.asarray(matmul(spec)(lhs, rhs))
    assert_same_bits(matmul(spec)(lhs[0], rhs), whole[0])
    mapped = jax.vmap(matmul(spec))(lhs[3:69].reshape(3, 22, -1), np.stack([rhs] * 3))
    assert_same_bits(mapped.reshape(66, -1), whole[3:69])


@pytest.mark.parametrize("spec", ["int8", "ozaki1:3", "ozaki2:6"])
def test_the_order_of_the_terms_changes_no_bit(spec):
    lhs, rhs = operands(2.0, 70, 150, 9, np.float32)
    order = np.random.default_rng(0).permutation(150)
    assert_same_bits(matmul(spec)(lhs[:, order], rhs[order]), matmul(spec)(lhs, rhs))
    assert not np.array_equal(jnp.matmul(lhs[:, order], rhs[order]), jnp.matmul(lhs, rhs))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_platforms_program_gives_the_same_bits(platform):
    lhs, rhs = operands(2.0, 70, 150, 9, np.float32)
    other = scheme_matmul(OzakiScheme(True, 6, False), "multiply", platform)
    assert_same_bits(other(lhs, rhs), matmul("ozaki2:6")(lhs, rhs))


def test_large_operands_give_the_bits_of_small_ones():
    lhs, rhs = operands(2.0, 70, 150, 9, np.float32)
    large = matmul("ozaki2:6")(np.tile(lhs, (8, 1)), rhs)
    assert_same_bits(large[:70], matmul("ozaki2:6")(lhs, rhs))


@pytest.mark.parametrize("spec", ["ozaki2:6", "ozaki1"])
def test_tiles_change_no_bit(monkeypatch, spec):
    rng = np.random.default_rng(0)
    lhs, rhs = (rng.normal(size=s).astype(np.float32) for s in ((7, 3, 10, 5), (10, 19, 3)))
    lhs[6, 2, :3, 4], rhs[:3, 18, 2] = [2.0**90, 3, 0], [0, 5, 2.0**30]
    lhs[6, 2, 3:, 4] = 0

    def product(rhs, lhs):
        return lax.dot_general(lhs, rhs, (((2,), (0,)), ((1,), (2,))))

    whole = jq.with_precision(spec)(product)(rhs, lhs)
    monkeypatch.setitem(TRAITS, "cpu", TRAITS["cpu"]._replace(workspace=1))
    monkeypatch.setattr(tiles, "_FEWEST_ROWS", 6)
    # Another backend name keeps the untiled lowering from being reused.
    tiled = jq.with_precision(spec, backend="xla")(product)
    prepared = jq.quantize_weights(product, spec, rhs, lhs)
    assert "tensor<1x10x10xi8>" in tiled.lower(rhs, lhs).as_text(), "the planes of one tile"
    assert_same_bits(tiled(prepared, lhs), whole)
    assert (whole[2, 6, 4, 18] == 15) == (spec == "ozaki1")


def test_workspace_stays_bounded(x64):
    def workspace(n):
        x = jax.ShapeDtypeStruct((n, n), np.float64)
        return matmul("ozaki2:16").lower(x, x).compile().memory_analysis().temp_size_in_bytes

    usual = workspace(2048)
    assert usual <= 3 * (3 * 2048**2 * 8), "three times the operands and the result"
    assert workspace(8192) <= 2 * usual


def test_tiles_take_whole_batches_apart_first():
    dims = (((2,), (1,)), ((0,), (0,)))
    c = Contraction((64, 1024, 512), (64, 512, 1024), dims, np.dtype("float32"))
    assert tiles.choose_tile(c, Target("cpu"), 8, 2**26) == (4, 1024, 1024)
    assert tiles.choose_tile(c, Target("cpu"), 8, 1) == (1, 256, 256)
