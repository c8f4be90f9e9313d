"""Formats inside a decorated function."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from jaxquant.formats import Codebook, Grid, Scale
from jaxquant.formats.static import Static
from jaxquant.formats.transforms import balance_for
from jaxquant.plan import SiteStatic
from tests.formats.common import assert_is_product, normal, same_bits
from tests.pairs import slow

E = jq.QuantizationEncoding
W, X = normal(72, 40, seed=1), normal(5, 72, seed=2)


def dense(w, x):
    return x @ w


def run(precision, w, x):
    return jq.with_precision(precision)(dense)(w, x)


def static_plan(spec, static):
    return jq.Plan(spec).with_statics(
        {jq.contractions(dense, spec, W, X)[0].name: SiteStatic(static)}
    )


def lowered(spec, w, x):
    return jax.jit(jq.with_precision(spec)(dense)).lower(w, x)


PAIRS = [
    ("int3", "int5"),
    ("int4/128", None),
    ("nvfp4", "nvfp4"),
    ("fp8", "fp8_e5m2"),
    ("mxfp4", "mxfp6"),
    ("uint4/16", "uint16"),
    ("s4/16:scale(u4):outer(row)", "int8/8"),
]
PAIRS += slow(
    ("uint8", "uint8"),
    ("s8/tensor:zp(s32)", "uint4"),
    ("s8:half", "u8:plus1:zp"),
    ("s8", "uint16/tensor"),
    ("s12:half", "int16"),
    ("fp8/32x32", "fp8/32"),
    ("mxfp6_e3m2", "mxfp8"),
    ("mxint8", "mxint8"),
    ("nvfp4:mse", "nvfp4:mse"),
    ("nf4", "nf4"),
    ("int4/32", "fp8"),
    ("uint8/32:offset", "uint8/16"),
    ("s2/32:half", "int8"),
    ("uint8/allx1", "int8"),
    ("vq(2;4;8x32;s8)", "int8"),
    ("bf16", "f16"),
)


@pytest.mark.parametrize(("weights", "activations"), PAIRS)
def test_the_product_is_that_of_the_rounded_operands_prepared_or_not(weights, activations):
    model = jq.with_precision(f"w={weights}" + (f",a={activations}" if activations else ""))(dense)
    small = jq.quantize(W, weights, axis=0)
    result = model(W, X)
    assert_is_product(result, jq.quantize(X, activations) if activations else X, small)
    assert same_bits(model(small, X), result)


# Each encoding is on one side of a product. Vectors, the seventh, serve only as weights.
ENCODINGS = list(itertools.zip_longest(list(E)[:7], list(E)[7:]))


@pytest.mark.parametrize(("first", "second"), [*ENCODINGS[:2], *slow(*ENCODINGS[2:])])
def test_every_qnn_encoding_runs(first, second):
    spec = f"w={first.format()}" + (f",a={second.format()}" if second else "")
    small = jq.quantize(W, first.format(), axis=0)
    assert_is_product(run(spec, small, X), jq.quantize(X, second.format()) if second else X, small)


@pytest.mark.parametrize(
    ("weights", "activations"),
    [("int4/128", None), *slow(("uint4/128", "uint16"), ("uint8", "s8:zp"), ("nf4", None))],
)
def test_batched_products_with_many_rows_and_the_weight_on_the_left(weights, activations):
    w, x = normal(2, 35, 3, 100), normal(2, 100, 34, 3, seed=1)
    spec = f"w={weights}" + (f",a={activations}" if activations else "")
    result = jq.with_precision(spec)(lambda w, x: jnp.einsum("bnij,bjmi->bnm", w, x))(w, x)
    rounded = np.asarray(jq.quantize(x, activations, axis=(3, 1)) if activations else x)
    small = np.asarray(jq.quantize(w, weights, axis=(2, 3)))
    assert_is_product(
        result,
        small.reshape(2, 35, 300),
        rounded.transpose(0, 3, 1, 2).reshape(2, 300, 34),
        "uint" in spec,
    )


@pytest.mark.parametrize(
    ("weights", "activations", "rows", "k"),
    [
        ("uint8", "uint8", 3, 77),
        ("int4/128", "int8", 7, 300),
        ("fp8", "fp8", 1, 704),
        ("nvfp4", None, 1, 77),
        *slow(
            ("int3", "int8", 1, 77),
            ("s2", "int8", 2, 77),
            ("mxint8", "mxint8", 2, 77),
            ("mxfp8_e5m2", "mxfp8_e5m2", 1, 77),
            ("mxfp6", "mxfp6", 1, 340),
            ("mxfp4", "mxfp4", 2, 77),
            ("uint3/16:offset", None, 1, 77),
            ("u5/8x8:zp", None, 1, 77),
            ("s12", None, 1, 77),
        ),
    ],
)
def test_a_few_vectors_on_either_side(weights, activations, rows, k):
    w, x = normal(2, 37, k), normal(2, k, rows, seed=1)
    spec = f"w={weights}" + (f",a={activations}" if activations else "")
    small = jq.quantize(w, weights)

    def both(w, x):
        return jnp.einsum("bnk,bkm->bnm", w, x), lax.dot_general(x, w, (((1,), (2,)), ((0,), (0,))))

    left, right = jq.with_precision(spec)(both)(small, x)
    rounded = np.asarray(jq.quantize(x, activations, axis=1) if activations else x)
    assert_is_product(
        left.swapaxes(1, 2),
        rounded.swapaxes(1, 2),
        np.asarray(small).swapaxes(1, 2),
        bool(small.format.offset),
    )
    assert same_bits(right, left.swapaxes(1, 2))


@pytest.mark.parametrize(("name", "rows"), [("int4/128", 1), ("int4/128", 8), ("mxfp4", 2)])
def test_few_rows_never_hold_the_float_matrix(name, rows):
    w, x = normal(1024, 8201), normal(rows, 1024, seed=1)
    small = jq.quantize(w, name, axis=0)
    compiled = lowered(jq.Plan(f"w={name}", backend="xla"), small, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes / 4
    assert_is_product(compiled(small, x), x, small)


@pytest.mark.parametrize(
    "spec",
    ["uint8", "w=s8,a=uint16", "w=int4,a=int8", "w=s4/32:scale(u4):outer(row),a=uint8/512"],
)
def test_integers_run_as_signed_int8_products(spec):
    w, x = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((512, 64), (64, 512)))
    plan = jq.Plan(spec, backend="xla")
    assert re.search(
        r"dot_general.*xi8>, tensor<\S*xi8>\) -> \S*xi32", lowered(plan, w, x).as_text()
    )
    assert jq.contractions(dense, plan, w, x)[0].note is None


@pytest.mark.parametrize("spec", ["nf4", "w=int8", "w=fp8,a=int8", "int8/2", "mxfp4", "w=int4/32"])
def test_the_listing_says_what_is_dequantized(spec):
    assert "dequantized" in jq.contractions(dense, spec, W, X)[0].note


@pytest.mark.parametrize("spec", ["mxint8", "w=int4/32,a=int8"])
@pytest.mark.parametrize("rows", [2, 3])
def test_the_listing_knows_when_a_few_rows_are_summed_as_integers(spec, rows):
    in_floats = re.search(r"dot_general.*xf32>", lowered(spec, W, X[:rows]).as_text())
    assert bool(in_floats) == bool(jq.contractions(dense, spec, W, X[:rows])[0].note) == (rows == 3)


def test_a_users_own_format_goes_where_a_name_does():
    ternary = jq.Format(Codebook((-1, 0, 1)), Scale(2))
    assert float(run(ternary, jnp.array([4.0, 1.0, -3.0, 2.0]), jnp.ones(4))) == 4 + 0 - 3 + 3


@pytest.mark.parametrize(
    "spec",
    [
        *("uint4", "mxfp4", "nvfp4", "int8+smooth+rotate"),
        *slow("fp8", "mxfp8", "mxint8", "nf4", "int4/32", "s4:half", "uint8/32:offset"),
        *slow("s4/16:scale(u4):outer(row)"),
    ],
)
def test_zeros_stay_zero_and_a_bad_row_spoils_no_other(spec):
    x = jnp.array([[0.0, 0.0], [2.0, 2.0], [jnp.inf, 2.0], [1.0, jnp.nan]])
    model = jq.with_precision(spec)(dense)
    zero, four, infinite, nan = model(jnp.ones(2), x).tolist()
    assert zero == 0 and four == pytest.approx(4, rel=2**-7)
    assert not np.isfinite(infinite) and np.isnan(nan)


@pytest.mark.parametrize("spec", ["w=int8", "int8", *slow("fp8", "w=uint4/32")])
def test_a_zero_does_not_hide_a_nan_in_a_weight_that_is_stored_along_its_outputs(spec):
    format = jq.ContractionPrecision.parse(spec).formats[0]
    w = jq.quantize(jnp.ones((256, 256)).at[3, 5].set(jnp.nan), format, axis=1)
    x = jnp.ones((64, 256)).at[:, 3].set(0)
    # The product before it makes the pair look like attention, but for the softmax.
    model = jq.with_precision(spec)(lambda w, x: x @ x.T @ x @ w)
    assert np.isnan(model(w, x)[:, 5]).all()


@pytest.mark.parametrize("format", ["uint4/32", "bf16", "fp8:unscaled", "int4/32"])
def test_a_nan_in_a_weight_that_is_stored_along_its_outputs_spoils_no_other_output(format):
    w = jq.quantize(jnp.ones((8, 64)).at[3, 5].set(jnp.nan), format, axis=1)
    x = np.ones((2, 8), np.float32)
    x[0, 3] = 0
    assert np.array_equal(np.isnan(run("w=int8", w, x)), np.isnan(x @ np.asarray(w)))


def test_a_static_order_groups_the_columns_of_a_weight_that_is_rounded_on_the_fly():
    order = np.random.default_rng(0).permutation(72)
    statics = {"": SiteStatic(Static(rhs=Grid(order=order[None, None])))}
    y = run(jq.Plan("w=int4/8:permuted").with_statics(statics), W, X)
    assert_is_product(y, X[:, order], jq.quantize(W[order], "int4/8", axis=0))


def test_gradients_at_zero_rows_are_finite():
    x = jnp.array([[0.0, 0.0], [2.0, 2.0]])
    gradient = jax.jit(jax.grad(lambda w: run("nvfp4", w, x).sum()))(jnp.ones(2))
    assert gradient.tolist() == [2, 2]


@pytest.mark.parametrize("spec", ["int8", "nvfp4", *slow("uint8", "int8/32", "mxfp8:rceil")])
def test_no_product_of_scales_overflows_or_vanishes(spec):
    tiny, huge = jnp.array([1e-37]), jnp.array([1e37])
    model, small = jq.with_precision(spec)(dense), jq.quantize_weights(dense, spec, tiny, huge)
    # mxfp8 rounds each side by up to 2**-4. nvfp4's outer scale is subnormal, with 14 bits.
    tolerance = 2**-3 if "mx" in spec else 2**-14
    assert [model(tiny, huge), model(huge, tiny)] == pytest.approx([1, 1], rel=tolerance)
    assert same_bits(model(small, huge), model(tiny, huge))


@pytest.mark.parametrize("rows", [1, 2, 33])
def test_tiny_blocks_keep_their_subnormal_values_for_any_number_of_rows(rows):
    # Each block rounds to one 7e-38 and 31 of 1e-38, which a float32 product would flush.
    w = np.full((64, 40), 1.4e-38, np.float32)
    w[::32] = 7e-38
    result = run("int4/32", w, jnp.full((rows, 64), 1e30))
    np.testing.assert_allclose(result, 2 * 38e-8, rtol=72 * 2.0**-24)


def test_long_sums_with_zero_points_do_not_wrap():
    for k in (40_000, 200_000):
        assert float(run("uint8", jnp.ones(k), jnp.ones(k))) == pytest.approx(k, rel=2**-21)


def test_lengths_that_blocks_do_not_divide():
    assert float(run("int8/32", jnp.ones(72), jnp.ones(72))) == pytest.approx(72, rel=2**-21)
    np.testing.assert_allclose(run("fp8", jnp.ones((13, 5)), jnp.ones((3, 13))), 13, rtol=2**-21)
    # These levels have no zero, so padding with a code would change the sum.
    assert float(run("s8/32:half", jnp.ones(72), jnp.ones(72))) == pytest.approx(72, rel=2**-21)


@pytest.mark.parametrize("spec", ["uint8", "mxfp4", "w=int4/32"])
def test_float16_sums_are_float16(spec):
    ones = jnp.ones(16, jnp.float16)
    assert same_bits(run(spec, ones, ones), np.float16(16))


def test_an_mx_block_clips_or_rounds_up():
    x, w = jnp.zeros(32).at[0].set(500), jnp.ones(32)
    assert (float(run("mxfp8", w, x)), float(run("mxfp8:rceil", w, x))) == (448, 512)


def test_a_static_scale_saturates_and_keeps_nan():
    plan = static_plan("fp8", Static(Grid(1.0), Grid(1.0)))
    assert float(run(plan, jnp.ones(2), jnp.array([900.0, 1.0]))) == 449
    plan = static_plan("uint8", Static(Grid(0.5, 4)))
    x = jnp.array([[900.0, -900.0], [jnp.nan, 1.0]])
    np.testing.assert_allclose(run(plan, jnp.ones(2), x), [(251 - 4) * 0.5, np.nan], rtol=2**-22)


def test_a_traced_zero_point_out_of_range_never_wraps():
    quantize = jax.jit(lambda zero: jq.quantize(X, "uint8", scale=1.0, offset=zero).dequantize())
    assert np.isnan(quantize(300)).all() and np.isfinite(quantize(255)).all()


@pytest.mark.slow
def test_a_devices_scales_are_used_on_both_sides():
    scale = np.abs(W).reshape(3, 24, 40).max(1).T / np.float32(6)
    plan = static_plan("w=s4/24,a=uint16/tensor", Static(Grid(2.0**-12, 9000), Grid(scale)))
    result = run(plan, W, X)
    rounded = (np.clip(np.rint(X * 2**12) + 9000, 0, 65535) - 9000) / 2**12
    assert_is_product(result, rounded, jq.quantize(W, "s4/24", 0, scale=scale), offsets=True)
    assert same_bits(run(plan, jq.quantize_weights(dense, plan, W, X), X), result)


def test_static_arrays_of_another_model_are_refused():
    with pytest.raises(ValueError, match=r"site.*broadcasts to \(1, 40, 1\)"):
        run(static_plan("int8", Static(rhs=Grid(np.ones((7, 1))))), W, X)
    with pytest.raises(ValueError, match=r"site.*balance has shape \(7,\)"):
        run(static_plan("int8+smooth", Static(balance=np.ones(7))), W, X)


def outliers():
    rng = np.random.default_rng(3)
    x, w = rng.normal(size=(64, 200)), rng.normal(size=(200, 48))
    x[:, 5], w[5] = x[:, 5] * 100, w[5] / 100
    return w.astype(np.float32), x.astype(np.float32)


def error(result, w, x):
    return np.linalg.norm(result - x @ w) / np.linalg.norm(x @ w)


def test_transforms_leave_the_exact_product_unchanged():
    assert_is_product(run("f32+smooth+rotate", W[:13], X[:, :13]), X[:, :13], W[:13])


def test_transforms_tame_outliers():
    w, x = outliers()
    plain, smooth, rotate = (error(run(f"int8{t}", w, x), w, x) for t in ("", "+smooth", "+rotate"))
    # The outlier makes steps about 35 times too large. Smoothing undoes that, to the error of
    # normal data. Rotation leaves 100 / 8 in 64 entries, which also meet the weights' error.
    assert smooth < 0.012 and rotate < plain / 2 and plain > 0.1


@pytest.mark.parametrize("model", [dense, lambda w, x: (w.T @ x.T).T], ids=["rhs", "lhs"])
def test_a_calibrated_balance_is_folded_into_the_prepared_weight(model):
    w, x = outliers()
    spec, peaks = "int8+smooth+rotate", [np.abs(x).max(0), np.abs(w).max(1)]
    static = Static(balance=balance_for(*(peaks if model is dense else peaks[::-1])))
    plan = jq.Plan(spec).with_statics(
        {jq.contractions(model, spec, w, x)[0].name: SiteStatic(static)}
    )
    small, quantized = jq.quantize_weights(model, plan, w, x), jq.with_precision(plan)(model)
    result = quantized(small, x)
    assert same_bits(result, quantized(w, x)) and error(result, w, x) < 0.012
    assert np.linalg.norm(np.asarray(small) - w) < 0.01 * np.linalg.norm(w)
    assert same_bits(jq.with_precision(spec)(model)(small, x), result), "the weight remembers"

    # With no calibration the weight evens out its own columns: 100 becomes about 10 on each side.
    alone = jq.quantize_weights(model, spec, w, x)
    assert error(jq.with_precision(spec)(model)(alone, x), w, x) < 0.03
    assert error(quantized(alone, x), w, x) < 0.03


@pytest.mark.parametrize("spec", ["int8", "uint8", "fp8+rotate", "nf4"])
def test_sharded_rows_need_no_communication(spec):
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
    sharding = NamedSharding(mesh, P("a", "b"))
    x = jax.ShapeDtypeStruct((4, 6, 72), jnp.float32, sharding=sharding)
    compiled = lowered(spec, W, x).compile()
    assert compiled.output_shardings.is_equivalent_to(sharding, 3)
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.parametrize("spec", ["uint8", "mxfp4", "w=int4/32", "nf4+smooth+rotate", "nvfp4"])
def test_the_number_of_rows_may_be_symbolic(spec):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 72"), jnp.float32)
    exported = jax.export.export(jax.jit(jq.with_precision(spec)(dense)))(W, x)
    assert str(exported.out_avals[0].shape) == "(rows, 40)"
