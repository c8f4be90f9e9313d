"""Signed scales, two levels of offset and permuted columns."""

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxquant as jq
from jaxquant.formats import Format, Grid, QArray
from tests.formats.common import MATMUL, assert_is_product, normal
from tests.pairs import slow

W = np.random.default_rng(0).normal(0, 0.02, (40, 512)).astype(np.float32)
PERMUTED = "uint4/32:scale(f16):permuted"


def error(q, w=W):
    return np.linalg.norm(np.asarray(q) - w) / np.linalg.norm(w)


def test_spellings_of_other_formats_do_not_pass_through_ggufs_names():
    for name in (
        "int8/32:scale(f16)",
        "uint4/32:scale(f16):offset(f16)",
        "sint4/128",
        PERMUTED,
    ):
        assert str(Format.parse(name)) == name
    assert Format.parse("Q4_0/128:scale(f32)") == Format.parse("s4/128:signed")
    assert str(Format.parse("u4/32:scale(n6):outer(256):offset(n6)")) == "q4_k"


@pytest.mark.parametrize(
    "name", ["q4_k:offset", "u4:offset(n4)", "s4/16:scale(s6)", "mxfp4:signed", "f16:permuted"]
)
def test_parts_that_do_not_go_together_are_refused(name):
    with pytest.raises(ValueError, match="Cannot read the format"):
        Format.parse(name)


@pytest.mark.parametrize("name", ["q4_0", "q5_1", "q8_0"])
def test_scales_are_those_of_ggufs_own_quantizer(name):
    theirs = gguf.quantize(W, gguf.GGMLQuantizationType[name.upper()]).reshape(40, 16, -1)
    assert_array_equal(jq.quantize(W, name).scale, theirs[..., :2].copy().view(np.float16)[..., 0])


@pytest.mark.parametrize("size", [2.0**-100, 1, 2.0**100])
def test_a_signed_scale_uses_all_sixteen_levels(size):
    x = np.float32([np.arange(-8, 8), -np.arange(-8, 8)]) * np.float32(size)
    q = jq.quantize(x, "s4:signed")
    assert q.scale.ravel().tolist() == [size, -size]
    assert_array_equal(q, x)


def test_two_levels_of_offset():
    codes, halves = np.arange(32).reshape(1, 32) % 4, {"outer": -0.5, "outer_offset": 0.25}
    expected = codes * np.repeat([-1.5, -7.5], 16) - np.repeat([0.5, 3.5], 16)
    apart = QArray.from_codes(codes, "q4_k/16", Grid([[3, 15]], [[2, 14]], **halves))
    shared = QArray.from_codes(codes, "q2_k", Grid([[0x23, 0xEF]], **halves))
    assert_array_equal(apart, expected)
    assert_array_equal(shared, expected)


@pytest.mark.parametrize(
    ("name", "rival"), [("q2_k", "u2/16:offset"), ("q4_k", "q4_1"), ("q6_k", "s6/16:signed")]
)
def test_superblocks_are_fitted_better_than_by_their_ranges(name, rival):
    assert error(jq.quantize(W, name)) < error(jq.quantize(W, rival))


def test_every_entry_of_a_short_last_block_counts_alike():
    x = np.asarray(normal(8, 40))
    turned = np.hstack([x[:, :32], x[:, :31:-1]])
    ours, theirs = (np.asarray(jq.quantize(a, "q6_k")) for a in (x, turned))
    assert_array_equal(ours[:, 32:], theirs[:, :31:-1])


def test_a_bad_value_spoils_only_its_superblock():
    w = W.copy()
    w[0, 3], w[1, 300], w[2] = np.nan, -np.inf, 0
    x = np.asarray(jq.quantize(w, "q4_k"))
    assert np.isnan(x).reshape(-1, 256).mean(1).tolist() == [1, 0, 0, 1] + [0] * 76
    assert not x[2].any()


def permuted(w):
    order = np.random.default_rng(1).permutation(w.shape[1])
    plain = jq.quantize(w[:, order], PERMUTED.removesuffix(":permuted"))
    q = QArray.from_codes(plain.unpacked(), PERMUTED, Grid(plain.scale, plain.offset, order=order))
    assert_array_equal(np.asarray(q)[:, order], plain)
    return q


def test_an_order_must_be_a_permutation():
    with pytest.raises(ValueError, match="permutation"):
        QArray.from_codes([[1, 2]], PERMUTED, Grid(1.0, order=[0, 0]))


def test_arrays_of_other_formats_keep_the_children_that_orbax_stored():
    q = jq.quantize(W, "q8_0")
    paths = [path[0].name for path, _ in jax.tree.flatten_with_path(q, lambda x: x is not q)[0]]
    assert paths == ["codes", "scale", "offset", "outer", "codebook", "balance"]


def check_product(name, rows, activations):
    w, x = normal(40, 512), normal(rows, 512, seed=1)
    q = permuted(w) if name == PERMUTED else jq.quantize(w, name)
    spec = f"w={name}" + f",a={activations}" * bool(activations)
    result = jq.with_precision(spec, backend="xla")(lambda w, x: x @ w.T)(q, x)
    assert_is_product(
        result,
        jq.quantize(x, activations) if activations else x,
        np.asarray(q).T,
        bool(q.format.offset),
    )


@pytest.mark.parametrize(
    ("name", "rows", "activations"),
    [("q2_k", 1, ""), (PERMUTED, 2, "int8"), *slow(("q4_0", 1, "int8"))],
)
def test_products(name, rows, activations):
    check_product(name, rows, activations)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["q2_k", "q3_k", "q4_k", "q5_0", "iq4_xs", "tq2_0", PERMUTED])
def test_products_by_every_route(name):
    for rows, activations in [(1, "int8"), (40, ""), (40, "int8")]:
        check_product(name, rows, activations)


def test_two_permuted_operands_and_gradients():
    a, b = permuted(normal(3, 64)), jq.quantize(normal(64, 5, seed=1), PERMUTED, axis=0)
    assert_is_product(jq.dot_general(a, b, MATMUL), a, b)
    layer = jq.with_precision(f"w={PERMUTED}")(lambda w, x: (x @ w.T).sum())
    gradient = jax.grad(layer, 1)(a, jnp.ones((1, 64)))
    assert_is_product(gradient, np.ones((1, 3)), a)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["q4_0", "q2_k", "q4_k", PERMUTED])
def test_gptq_produces_them(name):
    x = normal(600, 32, seed=2) @ normal(32, 512, seed=3) + normal(600, 512, seed=4)
    q = jq.gptq(lambda w, x: x @ w.T, f"w={name}", W, [(x,)])
    assert q.format == Format.parse(name)
    nearest = np.asarray(jq.quantize(W, name))
    assert error(np.asarray(q) @ x.T, W @ x.T) < error(nearest @ x.T, W @ x.T) / 2
