"""Weights are followed through gathers, splits and low-rank updates; tied ones are kept once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxquant as jq
from tests.core.oracle import assert_close, normal, round_rows
from tests.partners import partner

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, CHOSEN = normal(0, 2, 16), np.array([[3, 0], [1, 3]])

# Each with the shape of its weight, whose last axis but one is contracted.
MODELS = {
    "experts": (lambda w, x, i: jnp.einsum("tk,tekn->ten", x, w[i]), (4, 16, 6)),
    "split": (lambda w, x, i: [x @ part for part in jnp.split(w, [2, 4], 1)], (16, 8)),
    "one token's experts": (lambda w, x, i: x[0] @ w[i[0]], (4, 16, 6)),
    "vmapped experts": (jax.vmap(lambda w, x, i: x @ w[i[0]], (None, 0, 0)), (4, 16, 6)),
    "taken experts": (lambda w, x, i: x @ jnp.take(w, i[0], axis=0), (4, 16, 6)),
    "summed experts": (
        lambda w, x, i: jnp.einsum("tek,tekn->tn", jnp.stack([x, -x * x], 1), jnp.take(w, i, 0)),
        (4, 16, 6),
    ),
    "scanned experts": (lambda w, x, i: lax.map(lambda w: x[0] @ w[i[0]], w), (2, 4, 16, 6)),
    "unstacked": (lambda w, x, i: [x @ part for part in jnp.unstack(w)], (2, 16, 6)),
    "strided": (lambda w, x, i: [x @ w[:, ::2], x @ w[:, 1::2]], (16, 8)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_weight_is_prepared_through(name):
    f, shape = MODELS[name]
    w = normal(1, *shape)
    q = jq.quantize_weights(f, "w=int4", w, X, CHOSEN)
    assert isinstance(q, jq.QArray)
    expected = f(jnp.asarray(round_rows(w, [w.ndim - 2], 4), jnp.float32), X, CHOSEN)
    actual = jq.with_precision("w=int4")(f)(q, X, CHOSEN)
    jax.tree.map(assert_close, actual, expected)


@pytest.mark.parametrize("name", ["experts", "table"])
def test_only_what_is_chosen_is_decoded(name):
    f = MODELS["experts"][0] if name == "experts" else lambda w, x, i: w[i]
    w = jax.ShapeDtypeStruct((512, 16, 256) if name == "experts" else (2**17, 16), jnp.float32)
    plan = jq.Plan("w=int4", lookups="int4")

    def model(p, x, i):
        return f(p[0], x, i), x @ p[1]

    q = jax.eval_shape(lambda p: jq.quantize_weights(model, plan, p, X, CHOSEN), [w, X.T])
    assert isinstance(q[0], jq.QArray)
    program = jq.with_precision(plan)(model).lower(q, X, CHOSEN).compile()
    assert program.memory_analysis().temp_size_in_bytes < q[0].nbytes / 4


def test_a_tied_table_is_held_and_saved_once(tmp_path):
    def model(p, tokens):
        return p["embed"][tokens] @ p["head"].T

    table = jnp.asarray(normal(0, 256, 256))
    q = jq.quantize_weights(model, "w=int4", {"embed": table, "head": table}, CHOSEN)
    assert q["embed"] is q["head"]
    jq.save(tmp_path / "tied", q)
    assert (tmp_path / "tied").stat().st_size < 40_000
    loaded = jq.load(tmp_path / "tied")
    assert loaded["embed"] is loaded["head"]
    rounded = np.asarray(q["head"], np.float64)
    assert_close(jq.with_precision("w=int4")(model)(loaded, CHOSEN), rounded[CHOSEN] @ rounded.T)


def test_a_large_weight_that_stays_float_is_named():
    def model(p, tokens):
        return (p["table"][tokens] + p["bias"].sum(0)) @ p["w"]

    large = jax.ShapeDtypeStruct((4096, 16), jnp.float32)
    with pytest.warns(UserWarning, match="'bias' .*reduce_sum at .*'table' .*lookups="):
        jq.quantize_weights(model, "w=int4", {"table": large, "bias": large, "w": X.T}, CHOSEN)


def test_a_narrower_cast_is_listed():
    def model(w, x):
        return x @ w.astype(jnp.bfloat16).T

    (site,) = jq.contractions(model, "w=int4", jq.quantize(X, "int4"), X)
    assert "cast to bfloat16 is not applied" in site.note


def test_a_tree_that_was_cast_to_bfloat16():
    def cast(x):
        return x.astype(jnp.bfloat16) if jnp.issubdtype(x.dtype, jnp.floating) else x

    q = jq.quantize(normal(1, 4, 16), "nvfp4")
    y = jq.with_precision("w=nvfp4")(lambda w, x: x @ w.T)(jax.tree.map(cast, q), X)
    # Only the outer scale is rounded, to 8 bits.
    np.testing.assert_allclose(y, X @ np.asarray(q).T, rtol=2**-8, atol=1e-5)


def test_a_low_rank_update_trains_beside_a_prepared_weight():
    def layer(p, x):
        return x @ (p["w"] + 0.5 * (p["a"] @ p["b"]))

    floats = {"w": normal(1, 16, 8), "a": normal(2, 16, 2), "b": normal(3, 2, 8)}
    p = jq.quantize_weights(layer, "w=int4", floats, X)
    assert [isinstance(p[name], jq.QArray) for name in "wab"] == [True, False, False]
    run, rounded = jq.with_precision("w=int4")(layer), round_rows(floats["w"], [0], 4)
    y, slope = jax.value_and_grad(lambda a: run(p | {"a": a}, X).sum())(p["a"])
    assert_close(y, layer(floats | {"w": rounded}, X).sum())
    assert_close(slope, 0.5 * X.T @ np.ones((2, 8)) @ floats["b"].T)


@pytest.mark.parametrize("closed_over", [False, True])
def test_a_low_rank_update_is_not_rounded_on_the_fly(closed_over):
    def layer(p, x):
        return x @ (p["w"] + p["a"] @ p["b"]).T

    p = {"w": normal(1, 8, 16), "a": 30 * normal(2, 8, 2), "b": normal(3, 2, 16)}
    if closed_over:
        arrays = jax.tree.map(jnp.asarray, p)
        y = jq.with_precision("w=int4", weights=None)(lambda x: layer(arrays, x))(X)
    else:
        y = jq.with_precision("w=int4")(layer)(p, X)
    assert_close(y, layer(p | {"w": round_rows(p["w"], [1], 4)}, X))


def merged(p):
    return p["w"] + p["a"] @ p["b"]


@pytest.mark.parametrize(
    "layer",
    [
        lambda p, x: x @ (p["w"] - p["a"] @ p["b"]),
        lambda p, x: x @ jax.jit(merged)(p),
        lambda p, x: jax.checkpoint(jax.jit(lambda w, x: x @ w))(merged(p), x),
    ],
)
def test_a_low_rank_update_is_found_however_it_is_written(layer):
    p = {"w": normal(1, 16, 8), "a": 30 * normal(2, 16, 2), "b": normal(3, 2, 8)}
    small = jq.quantize_weights(layer, "w=int4", p, X)
    assert [isinstance(small[name], jq.QArray) for name in "wab"] == [True, False, False]
    for own in (p, small):
        expected = layer(p | {"w": round_rows(p["w"], [0], 4).astype(np.float32)}, X)
        assert_close(jq.with_precision("w=int4")(layer)(own, X), expected)


def test_scores_with_a_bias_are_no_low_rank_update():
    sites = jq.contractions(lambda p: jnp.exp(p[0] @ p[0].T + p[1]), "int8", [X.T, X.T @ X])
    assert [site.reason for site in sites] == [None]


def test_qlora_with_nnx():
    nnx = partner("flax.nnx")
    model = nnx.LoRALinear(16, 8, lora_rank=2, use_bias=False, rngs=nnx.Rngs(0))
    model.lora.lora_b[...] = normal(1, 2, 8)

    def loss(model, x):
        return jnp.square(model(x)).sum()

    small = jq.quantize_weights(loss, "w=nf4", model, X)
    assert isinstance(small.kernel.get_value(), jq.QArray)
    adapters = nnx.DiffState(0, nnx.LoRAParam)
    slopes = nnx.grad(jq.with_precision("w=nf4")(loss), argnums=adapters)(small, X)
    expected = nnx.grad(loss, argnums=adapters)(jq.dequantize(small), X)
    assert len(jax.tree.leaves(slopes)) == 2
    jax.tree.map(assert_close, slopes, expected)

    merged = jq.dequantize(small)
    merged.kernel[...] += merged.lora.lora_a[...] @ merged.lora.lora_b[...]
    merged.lora.lora_b[...] *= 0
    assert_close(merged(X), jq.dequantize(small)(X))


def test_a_helper_is_lowered_once_for_each_precision():
    @jax.jit
    def helper(w, x):
        return jax.nn.relu(x @ w) + jax.nn.softplus(x)

    def model(w, x):
        for i in range(6):
            with jax.named_scope("odd" if i % 2 else "even"):
                x = helper(w, x)
        return x

    w, plan = normal(1, 16, 16) / 8, {"odd*": "w=int4", "*": "w=int8"}
    run = jq.with_precision(plan)(model)
    assert run.lower(w, X).as_text().count("func.func private @helper") == 2
    assert len(jq.contractions(model, plan, w, X)) == 6
    expected = X
    for bits in (8, 4) * 3:
        expected = helper(round_rows(w, [0], bits), expected)
    assert_close(run(w, X), expected)


def test_rows_of_a_qarray_follow_tree_map():
    q = jq.quantize(normal(0, 3, 4, 16), "int4")
    picked = jax.tree.map(lambda x: x[np.array([2, 0]), :3], q)
    assert_array_equal(picked.dequantize(), np.asarray(q)[[2, 0], :3])


@pytest.mark.parametrize("format", ["int4", "uint4/32", "int8/8"])
def test_rows_that_are_split_into_heads_are_read_as_codes(format):
    def model(w, x):
        return x @ w.reshape(-1, 16).T

    q = jq.quantize(normal(1, 6, 64), format)
    assert "prepared weight" in jq.contractions(model, "w=int4", q, X)[0].note
    assert_close(jq.with_precision("w=int4")(model)(q, X), model(np.asarray(q, np.float64), X))
