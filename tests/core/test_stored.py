"""`w=stored`, the spellings of papers, and the functions on trees of prepared weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxquant as jq
from tests.core.oracle import assert_close, assert_product, normal, round_rows

X = normal(0, 3, 16)


@pytest.mark.parametrize(
    ("spelling", "spec"),
    [
        ("w4a16", "w=int4/128"),
        ("W4A8+rotate", "w=int4/128,a=int8+rotate"),
        ("w8a16", "w=int8"),
        ("w8a8", "int8"),
        ("w=stored", "w=stored"),
        ("w=stored,a=fp8", "w=stored,a=fp8"),
    ],
)
def test_spellings(spelling, spec):
    assert str(jq.ContractionPrecision.parse(spelling)) == spec
    assert jq.Plan.from_dict(*jq.Plan(spelling).to_dict()) == jq.Plan(spec)


@pytest.mark.parametrize(
    ("spec", "message"), [("stored", "mean 'w=stored'"), ("w=stored+rotate", "its own format")]
)
def test_a_wrong_stored_spec_says_what_is_right(spec, message):
    with pytest.raises(ValueError, match=message):
        jq.ContractionPrecision.parse(spec)


@pytest.mark.parametrize("bits", [None, 8])
def test_each_weight_keeps_its_own_format(bits):
    def f(p, x):
        return [x @ p["a"], x @ p["b"].T, x @ p["c"]]

    a, b, c = normal(1, 16, 5), normal(2, 5, 16), normal(3, 16, 5)
    params = {"a": jq.quantize(a, "int4", 0), "b": jq.quantize(b, "int3"), "c": c}
    spec, tail = ("w=stored,a=int8", ",a=int8") if bits else ("w=stored", "")
    sites = jq.contractions(f, spec, params, X)
    assert [str(s.precision) for s in sites] == [f"w=int4{tail}", f"w=int3{tail}", "native"]
    x = round_rows(X, [1], bits) if bits else X
    results = jq.with_precision(spec)(f)(params, X)
    assert_close(results[0], x @ round_rows(a, [0], 4))
    assert_close(results[1], x @ round_rows(b, [1], 3).T)
    assert_close(results[2], X @ c)


@pytest.mark.parametrize(
    ("way", "axis"),
    [(lambda w: w, 0), (lambda w: w, 1), (lambda w: 2 * w, 0)],
    ids=["as stored", "along the other axis", "computed with"],
)
@pytest.mark.parametrize("spec", ["w=int3", "w=int3,a=int8"])
def test_a_qarray_is_never_rounded_again(spec, way, axis):
    w = normal(1, 16, 5)
    q, rounded = jq.quantize(w, "int4", axis), way(round_rows(w, [axis], 4))
    x = X if spec == "w=int3" else round_rows(X, [1], 8)
    results = [jq.with_precision(spec)(lambda w, x: x @ way(w))(q, X)]
    if way(1) == 1:
        results.append(jq.dot_general(X, q, (((1,), (0,)), ((), ())), spec))
    for result in results:
        # Scales along the other axis are folded into x, which is then rounded, to half a step.
        steps = np.abs(X).max(1, keepdims=True) / 127 * np.abs(rounded).max() * (x is not X) * axis
        assert (np.abs(result - x @ rounded) <= 16 * steps + 1e-5).all()


def test_the_listing_shows_the_format_of_a_qarray():
    def f(w, cache, x):
        return x @ w, x @ cache.T

    w, cache = jq.quantize(normal(1, 32, 5), "q4_0", 0), jq.quantize(normal(2, 5, 32), "int8")
    sites = jq.contractions(f, "w4a16", w, cache, normal(3, 32))
    assert [str(site.precision) for site in sites] == ["w=q4_0", "w=int8"]


def test_a_transposed_view_shares_its_codes():
    w = normal(1, 5, 16)
    q = jq.quantize(w, "int4")
    assert q.T.codes is q.codes
    assert (q.T.shape, q.T.T.layout) == ((16, 5), q.layout)
    assert_array_equal(q.T.dequantize(), q.dequantize().T)
    result = jq.with_precision("int4")(lambda w, x: x @ w)(q.T, X)
    assert_product(result, round_rows(X, [1], 4) @ round_rows(w, [1], 4).T)
    cube = jq.quantize(normal(2, 2, 3, 4), "int8/tensor", axis=1)
    assert_array_equal(cube.T.dequantize(), cube.dequantize().T)


def test_sizes_and_dequantize_see_tied_weights_once():
    q = jq.quantize(normal(1, 8, 64), "int4")
    tree = {"<a>": q, "b": q, "bias": jnp.zeros(8, jnp.bfloat16), "act": jax.nn.relu}
    table = jq.sizes(tree)
    assert table.nbytes == 8 * 32 + 8 * 4 + 8 * 2
    assert [(s.format, s.bits, s.tied) for s in table] == [
        ("int4", 4.5, None),
        ("int4", 4.5, "<a>"),
        ("bfloat16", 16, None),
    ]
    assert "<a>" not in table._repr_html_()
    floats = jq.dequantize(tree)
    assert floats["<a>"] is floats["b"] and floats["act"] is jax.nn.relu
    assert_close(floats["b"], round_rows(np.asarray(normal(1, 8, 64)), [1], 4), roundings=3)
