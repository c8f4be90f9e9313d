"""A prepared weight reaches its product as it is stored, and gives what rounding there gives."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.scipy.sparse.linalg import cg

import jaxquant as jq
from jaxquant.formats.layout import Layout
from tests.core.oracle import assert_close, assert_product, int_matmul, normal, round_rows
from tests.pairs import slow

X = normal(0, 3, 16)


def layers(p, x):
    return lax.scan(lambda x, w: (jax.jit(jnp.matmul)(x, w), None), x, p["w"])[0]


def nested_layers(p, x):
    return lax.scan(lambda x, w: (layers({"w": w}, x), None), x, p["w"], reverse=True)[0]


def in_while(p, x):
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] @ p["w"][s[0]]), (0, x))[1]


def conv(p, x):
    dims = ("NHWC", "HWIO", "NHWC")
    image = x.reshape(1, 3, 4, 4)
    return lax.conv_general_dilated(
        image, p["w"], (1, 1), "SAME", dimension_numbers=dims, feature_group_count=2
    )


WAYS = {
    "rhs": ((16, 5), lambda p, x: x @ p["w"]),
    "lhs under vmap": ((5, 16), lambda p, x: jax.vmap(lambda v: p["w"] @ v)(x)),
    "reshaped": ((4, 2, 8), lambda p, x: x @ p["w"].reshape(4, 16).T),
    "reshaped rows": ((4, 2, 8), lambda p, x: x[:, :4] @ p["w"].reshape(4, 16)),
    "two axes": ((4, 5, 4), lambda p, x: jnp.einsum("mab,bna->mn", x.reshape(3, 4, 4), p["w"])),
    "batched": ((16, 3, 5), lambda p, x: jnp.einsum("bk,kbn->bn", x, p["w"])),
    "cast": ((16, 5), lambda p, x: x.astype(jnp.bfloat16) @ p["w"].astype(jnp.bfloat16)),
    "jitted helper": ((5, 16), lambda p, x: x @ jax.jit(jnp.transpose)(p["w"])),
    "scan": ((3, 16, 16), layers),
    "nested scans": ((2, 2, 16, 16), nested_layers),
    "unrolled": ((16, 2, 16), lambda p, x: x @ p["w"][:, 0] @ p["w"][:, 1]),
    "while": ((2, 16, 16), in_while),
    "computed index": ((2, 16, 5), lambda p, x: x @ jax.jit(lambda w, i: w[i - 1])(p["w"], 0)),
    "cond": ((16, 16), lambda p, x: lax.cond(x[0, 0] > 0, lambda: x @ p["w"], lambda: -x)),
    "solver": ((16, 16), lambda p, x: cg(lambda v: 9 * v + p["w"] @ v, x[0], maxiter=2)[0]),
    "remat": ((16, 5), jax.checkpoint(lambda p, x: x @ p["w"])),
    "convolution": ((2, 2, 2, 6), conv),
    "experts": ((2, 16, 5), lambda p, x: lax.ragged_dot(x, p["w"], jnp.array([1, 2]))),
}
SPECS = {
    "rhs": "w=int4/128",
    "scan": "nvfp4",
    "nested scans": "w=uint4/8,a=int8",
    "unrolled": "ozaki2:8",
}
QUICK = ("rhs", "scan", "while", "remat", "convolution")


@pytest.mark.parametrize("way", [*QUICK, *slow(*(way for way in WAYS if way not in QUICK))])
def test_same_output_as_on_the_fly(way):
    (shape, f), spec = WAYS[way], SPECS.get(way, "int4")
    params = {"w": normal(1, *shape), "unused": np.ones(3)}
    small = jq.quantize_weights(f, spec, params, X)
    assert (small["w"].shape, small["w"].dtype) == (shape, jnp.float32)
    assert small["unused"] is params["unused"]
    notes = [site.note for site in jq.contractions(f, spec, small, X) if any(site.weights)]
    assert notes and all(note.endswith("prepared weight") for note in notes)
    decorated = jq.with_precision(spec)(f)
    np.testing.assert_array_equal(decorated(small, X), decorated(params, X))


@pytest.mark.slow
def test_the_stored_codes_are_used_and_no_float_matrix_is_made():
    # With a scale twice too large, rounding again would give other codes.
    w = jq.quantize(normal(1, 16, 40), "int4", axis=0, scale=1.0)
    f = jq.with_precision("int4")(lambda w, x: x @ w)
    assert_product(f(w, X), round_rows(X, [1], 4) @ np.rint(normal(1, 16, 40)))
    stack = jq.quantize_weights(layers, "int8", {"w": normal(1, 3, 16, 16)}, X)
    text = jq.with_precision("int8")(layers).lower(stack, X).compile().as_text()
    assert "s8[3,16,16]" in text or "u8[3,16,16]" in text
    assert "f32[3,16,16]" not in text and "f32[16,16]" not in text


def test_tied_embeddings():
    def f(p, tokens):
        return p["wte"][tokens] @ p["wte"].T

    wte, tokens = normal(1, 512, 64), np.array([3, 1])
    small = jq.quantize_weights(f, "int4", {"wte": wte}, tokens)
    rounded = round_rows(wte, [1], 4)
    assert_close(small["wte"].dequantize(), rounded, roundings=3)
    decorated = jq.with_precision("int4")(f)
    assert_product(decorated(small, tokens), int_matmul(rounded[tokens], wte.T), roundings=9)
    assert "f32[512,64]" not in decorated.lower(small, tokens).compile().as_text().split("ENTRY")[1]


@pytest.mark.parametrize("spec", ["int8+smooth+rotate", "w=uint4/32"])
def test_a_lookup_decodes_only_its_rows(spec):
    def f(p, tokens):
        return jnp.take(p["wte"], tokens, axis=0), jnp.full(64, 1.0 * tokens[0, 0]) @ p["wte"].T

    tokens = np.array([[3, -1], [4096, 0]])
    small = jq.quantize_weights(f, spec, {"wte": normal(1, 4096, 64)}, tokens)
    lookup = jax.jit(lambda *args: jq.with_precision(spec)(f)(*args)[0])
    expected = np.asarray(small["wte"])[tokens % 4096]
    expected[1, 0] = np.nan
    # A rotation sums 64 terms, in an order that may depend on the number of rows.
    np.testing.assert_allclose(lookup(small, tokens), expected, rtol=0, atol=64 * 2.0**-24 * 5)
    assert lookup.lower(small, tokens).compile().memory_analysis().temp_size_in_bytes < 4096 * 64


def test_gradients_flow_beside_frozen_weights():
    def f(frozen, adapter, x):
        return (x @ frozen["w"] + x @ adapter).sum()

    w, adapter = normal(1, 16, 5), normal(2, 16, 5)
    small = jq.quantize_weights(f, {":w": "int4"}, {"w": w}, adapter, X)
    da, dx = jax.grad(jq.with_precision({":w": "int4"})(f), (1, 2))(small, adapter, X)
    assert_close(da, X.T @ np.ones((3, 5)))
    assert_close(dx, np.ones((3, 5)) @ (round_rows(w, [0], 4) + adapter).T)


def test_vmap_over_prepared_models():
    ws, f = normal(1, 2, 16, 5), jq.with_precision("int4")(lambda w, x: x @ w)
    result = jax.vmap(f, (0, None))(jq.quantize(ws, "int4", axis=1), X)
    assert_product(result, np.stack([int_matmul(X, w) for w in ws]))


@pytest.mark.parametrize(
    ("f", "plan", "message"),
    [
        (lambda p, x: x @ p["w"] @ p["w"].T, "int4", "'w' .its sites differ in their contracted"),
        (lambda p, x: x @ p["w"] @ p["w"], {"*#2": "int8", "*": "int4"}, "in their precisions"),
        (lambda p, x: x @ p["w"] @ p["w"], {"*#2": "native", "*": "int4"}, "sites stays native"),
        (lambda p, x: x @ jnp.tanh(p["w"]), "int4", "'w' .it goes into tanh at test_prepared"),
        (lambda p, x: x[:, :8] @ p["w"][:8], "int4", "sliced along the contracted axis"),
        (lambda p, x: x @ lax.cond(True, lambda: p["w"], lambda: p["w"].T), "int4", "into cond"),
        (lambda p, x: x @ x.T, "int4", "No weight was prepared: no product outside"),
        (lambda p, x: x @ X.T, "int4", "No weight was prepared: the function closes over them"),
        (lambda p, x: x @ p["w"], "native", "No weight was prepared: .*the plan says native"),
    ],
)
def test_what_cannot_be_prepared_is_reported_with_its_cause(f, plan, message):
    params = {"w": normal(1, 16, 16)}
    with pytest.warns(UserWarning, match=message):
        assert jq.quantize_weights(f, plan, params, X)["w"] is params["w"]


class Plain:
    """Holds its weight as a Keras model does: it is no pytree."""

    def __init__(self, w):
        self.layers = [types.SimpleNamespace(w=w)]

    def __call__(self, x):
        return x @ self.layers[0].w


@pytest.mark.parametrize(
    "workflow",
    [
        lambda m: jq.quantize_weights(Plain.__call__, "w4a16", m, X),
        lambda m: jq.quantize_weights(m, "int8", X),
        lambda m: jq.gptq(lambda p, x: p["m"](x) @ p["w"], "int8", {"m": m, "w": X.T}, [(X,)]),
        lambda m: jq.distill(Plain.__call__, "int8", m, [(X,)], steps=1),
        lambda m: jq.search_precision(Plain.__call__, m, [(X,)], candidates="int8", max_bytes=9),
        jq.sizes,
        lambda m: jq.dequantize(Plain(jq.quantize(X, "int8"))),
    ],
)
def test_weights_in_a_plain_object_are_refused(workflow):
    with pytest.raises(TypeError, match=r"Plain.layers\[0\].w is an array inside.*stateless_call"):
        workflow(Plain(normal(1, 16, 16)))


def test_a_plain_object_that_holds_no_weight_passes():
    params = {"w": X.T, "bias": Plain(np.ones(3))}
    small = jq.quantize_weights(lambda p, x: x @ p["w"] + p["bias"].layers[0].w, "int8", params, X)
    assert isinstance(small["w"], jq.QArray) and jq.dequantize(small)["bias"] is params["bias"]


def test_weights_must_come_first():
    with pytest.raises(ValueError, match="first argument"):
        jq.quantize_weights(jnp.matmul, jq.Plan("int8", weights=1), X, X.T)


@settings(max_examples=200)
@given(st.data())
def test_a_layout_follows_numpy(data):
    shapes = st.sampled_from([(24,), (2, 12), (6, 4), (4, 1, 6), (2, 3, 4), (3, 2, 2, 2), (8, 3)])
    original = moved = np.arange(24).reshape(data.draw(shapes))
    layout = Layout.identity(original.shape)
    for _ in range(3):
        order, shape = data.draw(st.permutations(range(moved.ndim))), data.draw(shapes)
        layout, moved = layout.transpose(order), moved.transpose(order)
        if followed := layout.reshape(shape):
            layout, moved = followed, moved.reshape(shape)
        np.testing.assert_array_equal(layout.arrange(original), moved)
        np.testing.assert_array_equal(layout.restore(moved), original)
