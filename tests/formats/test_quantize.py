"""`quantize` and `QArray` against gfloat, ONNX Runtime and the makers' formulas."""

import gfloat
import gfloat.formats as known
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from jaxquant import DataType, Format, QArray, QuantizationEncoding, QuantizationMode, quantize
from jaxquant.formats import Grid, Mapping, codec, transforms
from jaxquant.formats.codec import grid_for_range
from jaxquant.formats.static import Static
from tests.formats.common import normal, repeated, same_bits
from tests.pairs import slow

X = normal(12, 64)
E = QuantizationEncoding


def cast(x, dtype):
    limit = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -limit, limit).astype(dtype).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "info"),
    [
        ("mxfp8", known.format_info_mxfp8_e4m3),
        ("mxfp8_e5m2", known.format_info_mxfp8_e5m2),
        ("mxfp6", known.format_info_mxfp6_e2m3),
        ("mxfp6_e3m2", known.format_info_mxfp6_e3m2),
        ("mxfp4", known.format_info_mxfp4_e2m1),
        ("s8/32:point(6):scale(e8m0)", known.format_info_mxint8),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_mx_matches_gfloat(name, info):
    x = X * np.float32([0, 1e-30, 1e30, *[1] * 9])[:, None]
    x[3, 0] = np.nextafter(np.float32(256), np.float32(0))
    rows = x.reshape(-1, 32).astype(np.float64)
    q = quantize(x, name)
    expected = [gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in rows]
    np.testing.assert_array_equal(q, np.reshape(expected, x.shape))
    scales = [gfloat.compute_scale_amax(info.etype.emax, row) for row in rows]
    np.testing.assert_array_equal(np.asarray(q.scale).astype(np.float64).ravel(), scales)


@pytest.mark.parametrize(
    ("rule", "exponents"),
    [
        ("floor", [0, 0, 0, 0]),
        ("ceil", [0, 1, 1, 1]),
        ("rceil", [0, 0, 1, 1]),
        ("even", [0, 0, 0, 1]),
    ],
)
def test_mx_scale_rules(rule, exponents):
    q = quantize(np.float32([[256], [300], [460], [500]]), f"mxfp8:{rule}")
    assert np.log2(np.asarray(q.scale).astype(float)).ravel().tolist() == exponents


def test_nvfp4_follows_its_recipe():
    blocks = X.reshape(12, 4, 16)
    outer = np.abs(X).max() / np.float32(448 * 6)
    inner = np.abs(blocks).max(2, keepdims=True) / np.float32(6) / outer
    scale = cast(np.maximum(inner, 2**-6), ml_dtypes.float8_e4m3fn) * outer
    expected = cast(blocks / scale, ml_dtypes.float4_e2m1fn) * scale
    np.testing.assert_array_equal(quantize(X, "nvfp4"), expected.reshape(X.shape))


@pytest.mark.parametrize("k", [64, 53])
def test_mse_scales_have_the_least_error_of_their_five(k):
    x = X[:, :k] * np.float32([0, 1e-6, *[1] * 10])[:, None]
    q, nearest = quantize(x, "nvfp4:mse"), quantize(x, "nvfp4")
    blocks = np.pad(x, [(0, 0), (0, 64 - k)]).reshape(12, 4, 16) / float(nearest.outer.item())

    def error(codes):
        scale = codes.view(ml_dtypes.float8_e4m3fn).astype(float)[..., None]
        rounded = cast(np.clip(blocks / scale, -6, 6), ml_dtypes.float4_e2m1fn) * scale
        # Each of 16 errors is counted to within half of 6 / 2048 levels.
        return np.linalg.norm(rounded - blocks, axis=-1), 4 * 3 / 2048 * scale[..., 0]

    first, chosen = (np.asarray(a.scale).view(np.uint8) for a in (nearest, q))
    tried = [np.clip(first.astype(int) + d, 8, 126).astype(np.uint8) for d in (-1, 0, 1, 4, 5)]
    own, slack = error(chosen)
    assert (
        np.equal(tried, chosen).any(0) & (own - slack <= np.min([sum(error(c)) for c in tried], 0))
    ).all()
    assert np.linalg.norm(q.dequantize() - x) < np.linalg.norm(nearest.dequantize() - x)


def test_mse_scales_keep_a_nan_to_its_block():
    q = quantize(np.where(np.arange(64) == 20, np.nan, X), "nvfp4:mse")
    np.testing.assert_array_equal(
        np.isnan(q.dequantize()), np.tile(np.arange(64) // 16 == 1, (12, 1))
    )


@pytest.mark.parametrize("name", ["mxfp4:mse", "uint4/16:scale(e4m3):mse"])
def test_mse_takes_no_power_of_two_and_no_offset(name):
    with pytest.raises(ValueError, match="mse"):
        quantize(X, name)


def test_nf4_takes_the_nearest_level():
    levels, peak = np.float32(Format.parse("nf4").element.levels), np.abs(X).max(1, keepdims=True)
    nearest = np.abs((X / peak)[..., None] - levels).argmin(-1)
    np.testing.assert_array_equal(quantize(X, "nf4"), levels[nearest] * peak)


def test_square_blocks_may_be_short_at_the_edges():
    x = normal(130, 200)
    peaks = [[np.abs(x[i : i + 128, j : j + 128]).max() for j in (0, 128)] for i in (0, 128)]
    q = quantize(x, "fp8/128x128")
    np.testing.assert_array_equal(q.scale, np.float32(peaks) / np.float32(448))
    exact = x * 448 / repeated(peaks, (128, 128), x.shape)
    codes = np.asarray(q.unpacked()).view(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(codes.astype(np.float32), cast(exact, ml_dtypes.float8_e4m3fn))


def test_dynamic_fp_has_a_floor_under_its_scales():
    x = X * np.float32([0, 0.01, 1e4, *[1] * 9])[:, None]
    q = quantize(x, QuantizationMode.DYNAMIC_FP.format(DataType.F4_E2M1))
    blocks = x.reshape(12, 4, 16)
    ideal = np.abs(blocks).max(2, keepdims=True) / np.float32(6)
    scale = cast(np.maximum(ideal, 0.125), ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(np.asarray(q.scale).astype(np.float32), scale[..., 0])
    expected = cast(blocks / scale, ml_dtypes.float4_e2m1fn) * scale
    np.testing.assert_array_equal(q, expected.reshape(x.shape))


def onnx_round_trip(x, scale, zero, **attributes):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **attributes),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], **attributes),
    ]
    ends = [[helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, x.shape)] for n in "xy"]
    constants = [numpy_helper.from_array(scale, "s"), numpy_helper.from_array(zero, "z")]
    graph = helper.make_graph(nodes, "round_trip", *ends, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"x": x})[0]


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "attributes"),
    [
        ("uint8/tensor", np.uint8, (), {}),
        ("s8:zp", np.int8, (12,), {"axis": 0}),
        ("uint8/allx1", np.uint8, (64,), {"axis": 1}),
        ("uint16", np.uint16, (12,), {"axis": 0}),
        ("s4/24:zp", ml_dtypes.int4, (12, 3), {"axis": 1, "block_size": 24}),
        ("uint4/16", ml_dtypes.uint4, (12, 4), {"axis": 1, "block_size": 16}),
    ],
)
def test_static_scales_and_zero_points_match_onnx_runtime(name, dtype, shape, attributes):
    rng = np.random.default_rng(1)
    scale = np.asarray(rng.uniform(0.01, 0.2, shape), np.float32)
    zero = np.asarray(rng.integers(1, 8, shape))
    x = X.copy()
    x[0] = (np.arange(64, dtype=np.float32) - 7.5) * scale.flat[0]  # On or next to ties.
    expected = onnx_round_trip(x, scale, zero.astype(dtype), **attributes)
    np.testing.assert_array_equal(quantize(x, name, scale=scale, offset=zero), expected)
    assert np.abs(expected - x).max() > scale.max(), "nothing saturates"


def test_fitted_zero_points_follow_the_min_max_rule():
    x = np.float32([X[0], np.abs(X[1]) + 1, -np.abs(X[2]) - 1])
    low, high = np.minimum(x.min(1), 0), np.maximum(x.max(1), 0)
    scale = (high - low) / np.float32(255)
    zero = np.rint(-low / scale).astype(np.uint8)
    np.testing.assert_array_equal(quantize(x, "uint8"), onnx_round_trip(x, scale, zero, axis=0))
    grid = grid_for_range("uint8", x.min(1), x.max(1))
    assert same_bits(grid.scale, scale) and same_bits(grid.offset, zero)


def test_lpbq_follows_aimets_rule():
    blocks = X.reshape(12, 4, 16)
    ideal = np.maximum(-blocks.min(2) / np.float32(8), blocks.max(2) / np.float32(7))
    outer = ideal.max(1, keepdims=True) / np.float32(16)
    multiplier = np.clip(np.rint(ideal / outer), 1, 16)
    q = quantize(X, E.BLOCKWISE_EXPANSION.format(block=16))
    assert same_bits(q.outer, outer) and same_bits(q.scale, multiplier.astype(np.uint8))
    codes = np.clip(np.rint(blocks / (outer * multiplier)[..., None]), -8, 7)
    np.testing.assert_array_equal(q.unpacked(), codes.reshape(X.shape))


MAPPED = [encoding for encoding in E if "MAPPED" in encoding.name]
QNN = [(encoding, Mapping(0)) for encoding in E if encoding not in (*MAPPED, E.VECTOR)]
QNN += zip(MAPPED, map(Mapping, (1, 2, 0)), strict=True)


@pytest.mark.parametrize(
    ("encoding", "mapping"), [*QNN[1::2], *slow(*QNN[::2])], ids=lambda x: x.name
)
def test_qnn_encodings_from_given_parameters_and_fitted(encoding, mapping):
    format, rng, name = encoding.format(mapping=mapping), np.random.default_rng(2), encoding.name
    blocked = "BLOCK" in name or encoding is E.MICROSCALING
    block = (1, 32) if blocked else (1, 64) if "AXIS" in name else (12, 64)
    counts = (12 // block[0], 64 // block[1])
    # Few significant bits everywhere, so that float32 is exact.
    scale, offset, outer = 2.0 ** rng.integers(0, 4, counts), None, None
    signed = "MAPPED" in name or "EXPANSION" in name
    codes = rng.integers(0, 16, X.shape) - 8 * signed
    levels = codes + (0, 1, 0.5)[mapping]
    if encoding is E.MICROSCALING:
        levels = codes.astype(np.uint8).view(ml_dtypes.float8_e4m3fn).astype(float)
    elif not signed:
        offset = rng.integers(0, 16, counts)
    expected = levels * repeated(scale, block, X.shape)
    if "EXPANSION" in name:
        outer = rng.integers(1, 9, (12, 1)) / 8
        expected *= outer
    if offset is not None:
        expected += repeated(offset if "FLOAT" in name else -offset * scale, block, X.shape)
    built = QArray.from_codes(codes, format, Grid(scale, offset, outer))
    np.testing.assert_array_equal(built, expected)

    fitted = quantize(X, format)
    step = repeated(fitted.scale, block, X.shape) * (1 if outer is None else fitted.outer)
    # Half a step, and as much again where a rounded zero point shifts the range. A multiplier
    # rounded down by a half clips 8 half units; the OCP rule clips 512 to 448.
    bound = 64 * step if encoding is E.MICROSCALING else step
    bound = bound if outer is None else np.maximum(step, 4 * fitted.outer)
    assert (np.abs(np.asarray(fitted) - X) <= bound).all()


def test_vectors_are_fitted_by_k_means():
    x, format = normal(10, 51), Format.parse("vq(2;3;8x32;s8)")
    q = quantize(x, format)
    assert q.codebook.shape == (2, 2, 8, 2) and q.codes.shape == (10, 10)
    codes = np.rint(x[:8, :32] / np.asarray(q.scale)[0]).reshape(-1, 2)
    book, index = np.asarray(q.codebook, float)[0, 0], np.asarray(q.unpacked())[:8, :16].ravel()
    distances = np.square(codes[:, None] - book).sum(2)
    np.testing.assert_array_equal(distances[np.arange(128), index], distances.min(1))
    # Lloyd's fixed point, but for rounding the centres and the few points that this moves.
    assert max(np.abs(codes[index == i].mean(0) - book[i]).max() for i in range(8)) <= 1
    expected = book[index].reshape(8, 32).astype(np.float32) * np.asarray(q.scale)[0]
    np.testing.assert_array_equal(np.asarray(q)[:8, :32], expected)

    # QNN stores no codebook, so values that obey the constraint must be found again exactly.
    np.testing.assert_array_equal(quantize(q, format, scale=q.scale), q)
    rebuilt = QArray.from_codes(q.unpacked(), format, q.grid, layout=q.layout)
    np.testing.assert_array_equal(rebuilt, q)


def test_blocks_over_any_axes():
    x = normal(4, 5, 6)
    q = quantize(x, "int8/2x3x4")
    assert q.scale.shape == (2, 2, 2)
    assert q.scale[1, 1, 0] == np.abs(x[2:, 3:, :4]).max() / np.float32(127)
    np.testing.assert_array_equal(q.take(3), np.asarray(q)[3])
    per_channel = quantize(x, "int8", axis=(0, 2))
    np.testing.assert_array_equal(per_channel.scale[:, 0], np.abs(x).max((0, 2)) / np.float32(127))
    assert np.abs(np.asarray(per_channel) - x).max() <= per_channel.scale.max() / 2
    assert quantize(x, "int8/tensor").scale.size == 1


@pytest.mark.parametrize(
    "name", ["uint4/16:zp(s32;row)", "uint4:zp(code;16)", "u4/16:offset(f32;row)"]
)
def test_offsets_may_have_blocks_of_their_own(name):
    q = quantize(X, name)
    scale, offset = (repeated(p, (1, 64 // p.shape[1]), X.shape) for p in (q.scale, q.offset))
    codes = np.asarray(q.unpacked())
    expected = codes * scale + offset if "offset" in name else (codes - offset) * scale
    assert q.scale.shape != q.offset.shape
    assert (np.abs(expected - X) <= scale).all()
    assert (np.abs(np.asarray(q) - expected) <= 2**-22 * (15 * scale + np.abs(offset))).all()


def test_sizes_are_those_of_the_bits():
    x = jax.ShapeDtypeStruct((64, 256), jnp.float32)
    sizes = {"int3": 3 + 32 / 256, "mxfp6": 6.25, "int4/128": 4.25, "uint4/32": 4 + 40 / 32}
    for name, bits in sizes.items():
        assert jax.eval_shape(lambda x, name=name: quantize(x, name), x).nbytes == bits * x.size / 8


def test_a_qarray_follows_vmap_and_scan():
    x = normal(3, 64, 12)
    stacked = jax.vmap(lambda w: quantize(w, "int4/16", axis=0))(x)
    assert stacked.shape == x.shape
    np.testing.assert_array_equal(stacked, quantize(x, "int4/16", axis=1))
    _, layers = jax.lax.scan(lambda _, q: (None, q.dequantize()), None, stacked)
    np.testing.assert_array_equal(layers, stacked)
    names = jax.tree.map_with_path(lambda path, _: jax.tree_util.keystr(path), stacked)
    assert (names.codes, names.scale, names.offset) == (".codes", ".scale", None)


def test_regrouping_keeps_values_or_declines():
    for name, stored, possible in [
        ("uint4/16", (3, 4, 64), True),
        ("nvfp4", (3, 4, 64), True),
        ("fp8/4x32", (3, 4, 64), True),
        ("fp8/4x32", (4, 3, 64), False),
        ("uint4/16", (24, 32), False),
    ]:
        q = quantize(X, name)
        part = q.regroup(stored)
        assert (part is not None) == possible
        if possible:
            np.testing.assert_array_equal(part.take(2), np.asarray(q)[8:])
    assert quantize(X, "nvfp4").regroup((3, 4, 64)).regroup((12, 64)) is None


def test_columns_can_be_rounded_one_at_a_time():
    format = Format.parse("uint4/16")
    grid = jax.jit(codec.fit, static_argnums=1)(X, format)
    own = jax.tree.map(lambda p: p[:, 2:3], grid)
    column = codec.decode(codec.encode(jnp.asarray(X[:, 40:41]), format, own), format, own)
    np.testing.assert_array_equal(column, np.asarray(quantize(X, format))[:, 40:41])


@pytest.mark.parametrize("name", ["int4", "uint8/tensor", "nvfp4", "vq"])
@pytest.mark.parametrize("shape", [(0, 4), (3, 0), ()])
def test_empty_arrays_and_scalars(name, shape):
    q = jax.eval_shape(lambda x: quantize(x, name).dequantize(), jnp.ones(shape, jnp.bfloat16))
    assert (q.shape, q.dtype) == (shape, jnp.bfloat16)


@pytest.mark.parametrize(
    "name",
    [
        "int3/8",
        "uint4/8:zp(s32;row)",
        "mxfp4:even",
        "nvfp4",
        "nf4:offset",
        "vq",
        "s4/8:scale(u4):outer(row)",
    ],
)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float64])
def test_no_type_or_rank_is_promoted_implicitly(name, dtype, x64):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        x = jax.ShapeDtypeStruct((3, 5, 20), dtype)
        assert jax.eval_shape(lambda x: quantize(x, name).dequantize(), x).dtype == dtype


def test_float64_keeps_its_range(x64):
    x = np.array([[1e-200, -127e-200], [1e200, 127e200]])
    np.testing.assert_allclose(quantize(x, "int8"), x, rtol=2**-51)


@pytest.mark.parametrize("k", [1, 13, 64, 200])
def test_rotation_is_orthogonal_for_any_length(k):
    matrix = np.asarray(jax.jit(transforms.rotate)(jnp.eye(k)), np.float64)
    assert np.abs(matrix @ matrix.T - np.eye(k)).max() <= 2**-22
    if k >= 64:
        assert np.abs(matrix[0]).max() == 1 / 8, "an outlier is spread"
        assert np.abs(matrix[:64].sum(0)).max() == 1, "a mean is not gathered"


def test_a_static_survives_a_dict():
    static = Static(rhs=Grid(np.ones((3, 1)), np.zeros(())), balance=np.ones(4))
    assert sorted(static.to_dict()) == ["balance", "rhs.offset", "rhs.scale"]
    assert jax.tree.structure(Static.from_dict(static.to_dict())) == jax.tree.structure(static)
    with pytest.raises(ValueError, match=r"rhs\.scael"):
        Static.from_dict({"rhs.scael": 1.0})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("int8", {"scale": np.ones(5)}, r"broadcasts to \(12, 1\)"),
        ("int8", {"scale": -1.0}, "not negative"),
        ("int8", {"scale": np.nan}, "finite"),
        ("int8", {"offset": 3}, ":zp"),
        ("uint4", {"scale": 1, "offset": 16}, r"from 0 to 15.*zp\(s32\)"),
        ("mxfp4", {"scale": 3.0}, "powers of two"),
        ("int4:scale(f16)", {"scale": 1e-9}, "range of f16"),
        ("int8", {"axis": 2}, "axis=2"),
        ("int8/2x2x2", {}, "more axes"),
    ],
)
def test_bad_parameters_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        quantize(X, name, **options)


def test_bad_values_and_codes_are_refused():
    with pytest.raises(TypeError, match="from_codes"):
        quantize(np.arange(4), "int8")
    with pytest.raises(ValueError, match="from -8 to 7"):
        QArray.from_codes([[8]], "s4", Grid(1.0))
    with pytest.raises(ValueError, match="needs its scale"):
        QArray.from_codes([[1]], "s4", Grid())


def test_data_types_map_to_dtypes_and_back():
    assert (DataType.S8, DataType.F4_E2M1, QuantizationMode.DYNAMIC_MX, E.VECTOR) == (5, 14, 2, 6)
    for member in DataType:
        if member in (DataType.UNDEF, DataType.F4_E3M0):
            with pytest.raises(ValueError, match="no JAX dtype"):
                _ = member.dtype
        else:
            assert DataType.of(member.dtype) is member
    with pytest.raises(ValueError, match="no type for complex64"):
        DataType.of(jnp.complex64)


def test_a_signed_scale_uses_every_level():
    x = np.random.default_rng(0).standard_normal((64, 128)).astype(np.float32)
    step = np.take_along_axis(x, np.abs(x).argmax(1)[:, None], 1) / -8
    q = quantize(x, "sint4")
    np.testing.assert_array_equal(q.unpacked(), np.minimum(np.rint(x / step), 7))
    even = np.abs(x).max(1, keepdims=True) / 7.5  # The best use of 16 levels with no sign.
    others = np.clip(np.rint(x / even), -8, 7) * even
    errors = [
        np.square(y - x).mean() for y in (quantize(x, "nl4").dequantize(), q.dequantize(), others)
    ]
    assert errors == sorted(errors)


def test_given_codes_are_in_no_stochastic_format_and_cannot_be_indexed():
    q = QArray.from_codes([[1, 2]], "int8:stochastic", Grid(0.5))
    assert str(q.format) == "int8"
    with pytest.raises(TypeError, match="Decorate the function"):
        q[0]
