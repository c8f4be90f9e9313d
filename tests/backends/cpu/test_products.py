"""The kernels' products, against NumPy in float64 and against XLA's bits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.backends.cpu import compiler
from jaxquant.formats import Grid
from tests.backends.cpu import cases
from tests.backends.cpu.cases import BLOCKED, EXACT, FLOATS, check, dense, on
from tests.formats.common import assert_is_product, normal, same_bits

# A few rows, more columns than rows, and more rows than columns.
SHAPES = [(3, 333, 21), (14, 520, 70), (50, 45, 19)]
QUICK = ["int8", "uint8", "w=int4/128,a=int8", "nvfp4", "w=q4_k,a=int8", "w=int4/128", "fp8"]
QUICK += ["uint4/64"]


@pytest.mark.parametrize(
    ("index", "spec"),
    [
        pytest.param(index, spec, marks=() if spec in QUICK else pytest.mark.slow)
        for index, spec in enumerate(EXACT + BLOCKED + FLOATS)
    ],
)
def test_every_kind_of_format(index, spec):
    result, x, w = check(spec, *SHAPES[index % 3])
    assert same_bits(result, on("cpu", spec)(w, x)), "preparing the weight changed a bit"


@pytest.mark.parametrize("name", cases.EVERY_ISA)
def test_every_instruction_set(run_on, name):
    run_on(name)
    if name == compiler.host_isas()[0].name:
        pytest.skip("the other tests run this one")
    # One of each way in which the instruction sets differ: products, tables and conversions.
    specs = ["int8", "uint8", "w=int4/128,a=int8", "mxfp6", "nvfp4", "nf4", "fp8", "w=e4m3fnuz"]
    for index, spec in enumerate(specs):
        for shape in SHAPES[:2] if index < 3 else [SHAPES[index % 3]]:
            check(spec, *shape)
    for spec in "w=nf4", "w=uint4/64", "w=q4_1":
        check(spec, *SHAPES[0])
    cases.check_convolution("depthwise")
    cases.check_static_convolution("plain")
    cases.check_ozaki("ozaki2:15", np.float64, 18, 140, 17)


@pytest.mark.parametrize("name", cases.EVERY_ISA)
def test_no_sum_of_extreme_codes_saturates(run_on, name):
    """AVX2 adds pairs of products in 16 bits."""
    run_on(name)
    pairs = [("s8", "s8"), ("u8", "s8"), ("s8", "int8"), ("s4", "int8"), ("s6", "s8")]
    for w_format, x_format in pairs[: None if name == "avx2" else 1]:
        ends = [jq.Format.parse(f).element.code_range for f in (w_format, x_format)]
        for m in (2, 14):
            w, x = (
                np.resize(e, rows)[:, None].repeat(512, 1)
                for e, rows in zip(ends, (17, m), strict=True)
            )
            small = jq.QArray.from_codes(w, w_format, Grid(1.0))
            spec = f"w={w_format},a={x_format}"
            result = on("cpu", spec, lambda w, x: x @ w.T)(small, x.astype(np.float32))
            np.testing.assert_array_equal(result, (x @ w.T).astype(np.float32))


def test_no_sum_with_a_table_of_large_nibbles_saturates(run_on):
    """Nibbles pair each term with the next but one."""
    run_on("avx2")
    table = "lut(-127;-104;-83;-65;-49;-35;-22;-10;1;13;25;38;53;69;89;113)"
    x, w = np.tile(np.float32([127, 0]), (14, 32)), np.full((17, 64), 15)
    small = jq.QArray.from_codes(w, table, Grid(1.0))
    result = on("cpu", f"w={table},a=int8", lambda w, x: x @ w.T)(small, x)
    np.testing.assert_array_equal(result, np.full((14, 17), 32 * 127 * 113))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float64])
def test_other_float_types_have_xlas_bits(dtype, x64):
    x, w = (jnp.asarray(normal(*shape), dtype) for shape in ((15, 37), (37, 19)))
    assert same_bits(on("cpu", "int8")(w, x), on("xla", "int8")(w, x))


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("bqhd,bkhd->bhqk", [(2, 5, 3, 20), (2, 33, 3, 20)]),
        ("ka,kb->ab", [(37, 18), (37, 40)]),
        ("akj,jbk->ab", [(40, 5, 6), (6, 2, 5)]),
    ],
)
def test_operands_in_any_order(spec, shapes):
    a, b = (normal(*shape) for shape in shapes)
    ours, theirs = (
        on(name, "int8", lambda a, b: jnp.einsum(spec, a, b))(a, b) for name in ("cpu", "xla")
    )
    assert same_bits(ours, theirs)


@pytest.mark.parametrize("spec", ["mxfp4", "w=int4/32,a=int8", "fp8/32"])
def test_scales_of_any_size(spec):
    sizes = np.float32([2.0**-120, 1, 2.0**100])
    w, x = normal(64, 3) * sizes, normal(3, 64, seed=1) * np.float32(2.0**20)
    w[:, 0] = np.sign(w[:, 0]) * np.maximum(np.abs(w[:, 0]), 2.0**-122)
    w[:, 2] /= 2**20
    formats = jq.ContractionPrecision.parse(spec).formats
    small = jq.quantize(w, formats[0], axis=0)
    exact = np.asarray(jq.quantize(w / sizes, formats[0], axis=0), np.float64) * sizes
    assert_is_product(on("cpu", spec)(small, x), jq.quantize(x, formats[1]), exact)


@pytest.mark.parametrize("spec", ["int8", "uint4", "mxfp4", "nvfp4", "fp8", "w=int4/32,a=int8"])
def test_zero_rows_bad_rows_and_scales_that_cancel(spec):
    x = jnp.array([[0.0, 0.0], [2.0, 2.0], [jnp.inf, 2.0], [1.0, jnp.nan]])
    model, w = on("cpu", spec), jnp.ones((2, 20))
    zero, four, infinite, nan = model(w, x)[:, 0].tolist()
    assert zero == 0 and four == pytest.approx(4, rel=2**-7)
    assert not np.isfinite(infinite) and np.isnan(nan)
    for size in (2.0**-120, 2.0**120):
        result = model(w * size, jnp.ones_like(x) / size)
        np.testing.assert_allclose(result, 2, rtol=2**-7)


@pytest.mark.parametrize("m", [2, 14])
def test_a_nan_code_spoils_only_its_own_column(m):
    codes = np.full((3, 70), 0x38)
    codes[1, 0] = 0x7F
    small = jq.QArray.from_codes(codes, "fp8", Grid(1.0))
    result = on("cpu", "w=fp8", lambda w, x: x @ w.T)(small, jnp.ones((m, 70)))
    np.testing.assert_array_equal(result, [[70, np.nan, 70]] * m)


@pytest.mark.parametrize("spec", ["w=s4/32:scale(f16),a=int8", "w=s4/32:scale(f16)"])
def test_a_bad_scale_spoils_only_its_own_column(spec):
    """A row of five blocks ends within a vector, where the next row's scales follow its own."""
    scales = np.ones((40, 5), np.float16)
    scales[1, 0], scales[20, 1] = np.nan, np.inf
    small = jq.QArray.from_codes(np.ones((40, 160), int), "s4/32:scale(f16)", Grid(1.0))
    small = dataclasses.replace(small, scale=jnp.asarray(scales))
    result = on("cpu", spec, lambda w, x: x @ w.T)(small, jnp.full((1, 160), 127.0))[0]
    expected = np.where(np.isfinite(scales).all(1), 127 * 160, np.nan)
    np.testing.assert_array_equal(np.where(np.isfinite(result), result, np.nan), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.CONVOLUTIONS)
def test_convolutions_have_xlas_bits(name):
    cases.check_convolution(name)


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("plain", "uint8"),
        *(pytest.param(name, "int8", marks=pytest.mark.slow) for name in cases.CONVOLUTIONS),
    ],
)
def test_convolutions_under_static_scales(name, spec):
    cases.check_static_convolution(name, spec)


def test_a_depthwise_convolution_with_zero_points():
    cases.check_convolution("depthwise", "uint8")


@pytest.mark.parametrize("groups", [1, 64])
def test_a_convolution_makes_no_copy_of_its_windows(groups):
    x, w = jnp.ones((4, 56, 56, 64)), jnp.ones((3, 3, 64 // groups, 64))
    options = {"window_strides": (1, 1), "padding": "SAME", "feature_group_count": groups}
    ours, theirs = (
        on(name, "int8", cases.convolution(options)).lower(w, x).compile().memory_analysis()
        for name in ("cpu", "xla")
    )
    assert ours.temp_size_in_bytes <= 2 * x.nbytes < theirs.temp_size_in_bytes


def test_a_layer_of_a_stack_is_read_in_place():
    def model(ws, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, ws)[0]

    ws, x = normal(3, 512, 512), normal(1, 512)
    small = jq.quantize_weights(model, "int8", ws, x)
    ours = on("cpu", "int8", model).lower(small, x).compile()
    assert same_bits(ours(small, x), on("xla", "int8", model)(small, x))
    assert ours.memory_analysis().temp_size_in_bytes < 512 * 512


@pytest.mark.parametrize("spec", ["int8", "w=int4/128"])
def test_experts_of_a_stack_are_read_in_place(spec):
    def model(ws, x, chosen):
        def layer(x, w):
            return jnp.einsum("tek,tekn->ten", x[:, None].repeat(2, 1), w[chosen]).sum(1), None

        return jax.lax.scan(layer, x, ws)[0]

    ws, x, chosen = normal(2, 5, 512, 512), normal(2, 512), jnp.array([[4, 0], [9, -2]])
    small = jq.quantize_weights(model, spec, ws, x, chosen)
    ours = on("cpu", spec, model).lower(small, x, chosen).compile()
    one_by_one = on("cpu", spec, lambda w, x: x @ w)
    expected = x
    for w in ws:
        rows = zip(expected, ([4, 0], [4, 3]), strict=True)
        expected = jnp.stack([sum(one_by_one(w[e], row) for e in picks) for row, picks in rows])
    assert same_bits(ours(small, x, chosen), expected)
    assert ours.memory_analysis().temp_size_in_bytes < 512 * 512


@pytest.mark.slow
def test_backward_and_ragged_products_reach_the_kernels():
    x, w, sizes = normal(20, 24), normal(3, 24, 17), jnp.array([5, 0, 15])

    def gradients(backend):
        fn = jq.with_precision("int8", backend=backend, backward="int8")
        ragged = fn(lambda w, x: jax.lax.ragged_dot(x, w, sizes))
        return ragged(w, x), *jax.grad(lambda *a: (fn(dense)(*a) ** 2).sum(), (0, 1))(w[0], x)

    assert all(map(same_bits, gradients("cpu"), gradients("xla")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "dtype", "shape"),
    [("ozaki", np.float64, (19, 150, 21)), ("ozaki1:3", np.float32, (17, 40, 33))],
)
def test_ozaki_has_xlas_bits(spec, dtype, shape):
    cases.check_ozaki(spec, dtype, *shape)


def test_a_scale_that_is_not_finite_spoils_only_its_column():
    """The last span of a row runs on into the next row's scales."""
    w = normal(96, 9)
    w[0, 4] = np.nan
    small = jq.quantize(w, "s4/32:scale(f16)", axis=0)
    found = cases.on("cpu", "w=s4/32:scale(f16),a=int8")(small, normal(1, 96))
    assert np.isnan(found)[0].tolist() == [i == 4 for i in range(9)]
