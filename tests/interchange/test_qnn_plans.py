"""Writing a model's parameters, and computing with a file's."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxquant as jq
from jaxquant.interchange import qnn
from tests.interchange.cases import quick
from tests.interchange.files import item, read, rounded, v061, v100, v200

RNG = np.random.default_rng(1)
W = RNG.normal(size=(64, 64)).astype(np.float32)
X = 2 * RNG.normal(size=(5, 64)).astype(np.float32)
VERSIONS = ("0.6.1", "1.0.0", "2.0.0")
LPBQ = "s4/16:scale(u4):outer(row)"


def dense(params, x):
    return x @ params["fc"]["kernel"]


PARAMS = {"fc": {"kernel": W}}


@pytest.mark.parametrize(
    ("format", "versions"),
    quick(
        [
            ("int8", VERSIONS),
            ("uint4/tensor", VERSIONS),
            ("s4:plus1", VERSIONS),
            ("int3", VERSIONS[:2]),
            ("f16", VERSIONS[:2]),
            ("uint4/16", VERSIONS[1:]),
            ("s2:half", VERSIONS[1:]),
            (LPBQ, VERSIONS[1:]),
            ("vq", VERSIONS[1:2]),
            ("fp8", VERSIONS[2:]),
            ("nvfp4", VERSIONS[2:]),
            ("int8/16x16", VERSIONS[2:]),
            ("int8/allx1", VERSIONS[2:]),
            ("u4/16:offset", ()),
        ],
        "int8",
        "uint4/16",
        LPBQ,
        "fp8",
    ),
)
def test_a_version_keeps_a_weight_or_refuses_it_by_name(tmp_path, format, versions):
    q = jq.quantize(W[:, :48], format, axis=0)
    for version in VERSIONS:
        path = tmp_path / version
        if version not in versions:
            with pytest.raises(ValueError, match=f"{version} cannot express 'fc/kernel'"):
                qnn.write(path, {"fc": {"kernel": q}}, version=version)
            assert not path.exists()
            continue
        qnn.write(path, {"fc": {"kernel": q}}, names={"fc/kernel": "fc.weight"}, version=version)
        axis = {} if version == "2.0.0" else {"axis": 1}
        assert_array_equal(qnn.read(path)["fc.weight"].quantize(q.dequantize(), **axis), q)


def test_written_fields_have_each_versions_sign(tmp_path):
    weights = {"w": jq.quantize(W, "uint8/tensor", scale=0.25, offset=33)}
    expected = {
        "0.6.1": v061(w=[item()]),
        "1.0.0": v100(enc_type="PER_TENSOR", is_sym=False, scale=[0.25], offset=[-33]),
        "2.0.0": v200(output_dtype="uint8", y_scale=0.25, y_zero_point=33),
    }
    for version, document in expected.items():
        qnn.write(tmp_path / "out", weights, version=version)
        assert json.loads((tmp_path / "out").read_text()) == document


@given(
    bits=st.sampled_from([2, 4, 8, 16]),
    signed=st.booleans(),
    version=st.sampled_from(VERSIONS),
    channels=st.lists(st.tuples(st.floats(2**-99, 2**99, width=32), st.floats(0, 1)), min_size=2),
)
def test_any_levels_survive_a_file(tmp_path, bits, signed, version, channels):
    scales, fractions = np.array(channels).T
    lowest = -np.rint(fractions * (2**bits - 1))
    params = qnn.QuantizeParams(
        jq.QuantizationEncoding.BW_AXIS_SCALE_OFFSET,
        qnn.TensorType["SFIXED_POINT_16" if signed else "UFIXED_POINT_16"],
        scales,
        lowest + signed * 2 ** (bits - 1),
        bitwidth=bits,
        axis=0,
    )
    qnn.write(tmp_path / "out", {"w": params}, version=version)
    back = qnn.read(tmp_path / "out")["w"]
    assert back.element.bits == bits
    assert_array_equal(back.scales, scales)
    assert_array_equal(back.offsets + back.element.code_range[0], lowest)


def test_a_plan_computes_with_the_files_scales(tmp_path):
    # Powers of two keep every product and sum exact. Both sides saturate.
    scales = 2.0 ** -RNG.integers(1, 4, 64)
    document = {
        "activation_encodings": {"fc": {"input": {"0": item(2**-6, -100)}}},
        "param_encodings": {"fc.weight": [item(s, -8, 4, True) for s in scales]},
    }
    found = read(tmp_path, document)
    expected = rounded(X, 2**-6, -100, 155) @ rounded(W, scales, -8, 7)
    plan = qnn.plan(found, dense, PARAMS, X)
    assert_array_equal(jq.with_precision(plan)(dense)(PARAMS, X), expected)
    prepared = jq.quantize_weights(dense, plan, PARAMS, X)
    assert_array_equal(jq.with_precision(plan)(dense)(prepared, X), expected)

    def transposed(params, x):
        return (params["fc"]["weight"] @ x.T).T

    params = {"fc": {"weight": W.T}}
    plan = qnn.plan(found, transposed, params, X)
    assert_array_equal(jq.with_precision(plan)(transposed)(params, X), expected)


@pytest.mark.parametrize("layout", ["1.0.0", "out, in", "in, out"])
def test_blocks_find_the_input_channels_of_a_square_weight(tmp_path, layout):
    scales = 2.0 ** -RNG.integers(1, 4, (64, 4))
    blocks = {"output_dtype": "int4", "block_size": 16}
    document = {
        "1.0.0": v100(bw=4, enc_type="PER_BLOCK", block_size=16, scale=scales.ravel().tolist()),
        "out, in": v200(y_scale=scales.tolist(), axis=1, **blocks),
        "in, out": v200(y_scale=scales.T.tolist(), axis=0, **blocks),
    }[layout]
    names = {"fc/kernel": "w", ":fc/kernel": None}
    plan = qnn.plan(read(tmp_path, document), dense, PARAMS, X, names=names, by_input=())
    prepared = jq.quantize_weights(dense, plan, PARAMS, X)["fc"]["kernel"]
    assert_array_equal(prepared, rounded(W, np.repeat(scales, 16, 1).T, -8, 7))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("block", [0, 16])
def test_scales_by_input_channel_are_not_misread_in_silence(tmp_path, axis, block):
    scales = 2.0 ** -RNG.integers(1, 4, (64, 4 if block else 1))
    stated = (scales.T if axis else scales) if block else scales.ravel()
    fields = {"axis": 1 - axis if block else axis, "block_size": block}
    found = read(tmp_path, v200(output_dtype="int4", y_scale=stated.tolist(), **fields))
    names, x = {"fc/kernel": "w", ":fc/kernel": None}, np.eye(64, dtype=np.float32)
    with pytest.raises(ValueError, match=r"'w'.*by_input="):
        qnn.plan(found, dense, PARAMS, x, names=names)
    plan = qnn.plan(found, dense, PARAMS, x, names=names, by_input=["w"])
    expected = rounded(W, np.repeat(scales, block or 64, 1), -8, 7)
    assert_array_equal(jq.with_precision(plan)(dense)(PARAMS, x), expected)


@pytest.mark.filterwarnings("error")
def test_oblong_weights_show_which_axis_holds_the_output_channels(tmp_path):
    def plan(square, *oblong, **options):
        tensors = {"a": (64, square)} | dict(zip("bc", oblong, strict=False))
        entries = [
            {"name": name, "output_dtype": "int8", "y_scale": [0.5] * count, "axis": axis}
            for name, (count, axis) in tensors.items()
        ]
        params = {name: W if name == "a" else W[:, :8] for name in tensors}
        found = read(tmp_path, {"version": "2.0.0", "encodings": entries})
        names = {f":{name}": None for name in params}
        qnn.plan(found, lambda p, x: [x @ w for w in p.values()], params, X, names=names, **options)

    plan(0, (8, 0))
    plan(1, (8, 1))
    for oblong in ([(8, 1)], [(8, 0), (8, 1)]):
        with pytest.raises(ValueError, match="weights 'a' have"):
            plan(0, *oblong)
    with pytest.raises(ValueError, match=r"fits its input channels.*by_input=\['b'\]"):
        plan(1, (64, 0))
    with pytest.raises(ValueError, match="by_input= names 'typo'"):
        plan(1, by_input=["typo"])
    with pytest.raises(TypeError, match="list of"):
        plan(1, by_input="a")


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_takes_blocks_of_its_input_channels(tmp_path, groups):
    def conv(params, x):
        numbers = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, params["w"], (1, 1), "VALID", dimension_numbers=numbers, feature_group_count=groups
        )

    w, x = W.ravel()[:192].reshape(2, 2, 8, 6), jnp.ones((1, 2, 2, 8 * groups))
    scales = 2.0 ** -RNG.integers(1, 4, (6, 2))
    document = v100(bw=4, enc_type="PER_BLOCK", block_size=4, scale=scales.ravel().tolist())
    plan = qnn.plan(read(tmp_path, document), conv, {"w": w}, x, names={":w": None})
    expected = rounded(w, np.repeat(scales, 4, 1).T, -8, 7)
    assert_array_equal(jq.with_precision(plan)(conv)({"w": w}, x), conv({"w": expected}, x))


def test_two_activations_may_differ_in_sign_and_in_width(tmp_path):
    def scores(_, a, b):
        with jax.named_scope("qk"):
            return a @ b.T

    tensors = {"qk.lhs": [item(0.25, -3, 4)], "qk.rhs": [item(0.5, -8, 4, True)]}
    plan = qnn.plan(read(tmp_path, tensors), scores, {}, X, X)
    expected = rounded(X, 0.25, -3, 12) @ rounded(X, 0.5, -8, 7).T
    assert_array_equal(jq.with_precision(plan)(scores)({}, X, X), expected)

    plan = qnn.plan(read(tmp_path, tensors | {"qk.lhs": [item(2**-6, -300, 16)]}), scores, {}, X, X)
    lhs, rhs = rounded(X, 2**-6, -300, 65235), rounded(X, 0.5, -8, 7)
    decorated = jq.with_precision(plan)(scores)
    assert_array_equal(decorated({}, X, X), lhs @ rhs.T)
    gradient = jax.grad(lambda b: decorated({}, X, b).sum())(X)
    assert_array_equal(gradient == 0, abs(X - rhs) > 0.25)
    assert (X > 3.75).any(), "nothing reaches the narrower range's end"

    with pytest.raises(ValueError, match=r"site 'qk'.*'qk.lhs' is f16.*one format"):
        half = {"qk.lhs": [{"bitwidth": 16, "dtype": "float"}]}
        qnn.plan(read(tmp_path, tensors | half), scores, {}, X, X)


def test_the_layers_of_a_scan_may_have_activations_of_several_widths(tmp_path):
    def layers(params, x):
        return jax.lax.scan(lambda _, w: (None, x @ w), None, params["w"])[1]

    params = {"w": np.stack([np.eye(64, dtype="f4")] * 3)}
    tensors = {":w[0]": [item(2**-6, -128, 8, True)], ":w[1]": [item(2**-13, -9000, 16)]}
    found = read(tmp_path, tensors | {":w[2]": [item(0.25, -3, 4)]})
    expected = [rounded(X, 2**-6, -128, 127), rounded(X, 2**-13, -9000, 56535)]
    expected += [rounded(X, 0.25, -3, 12)]
    jq.save(tmp_path / "plan", qnn.plan(found, layers, params, X, names={"w": None}))
    plan = jq.load(tmp_path / "plan")
    assert_array_equal(jq.with_precision(plan)(layers)(params, X), expected)

    qnn.write(tmp_path / "out", {}, plan)
    written = json.loads((tmp_path / "out").read_text())["activation_encodings"]
    assert [(x["bw"], *x["offset"]) for x in written] == [(8, -128), (16, -9000), (4, -3)]


MAPPED = [encoding for encoding in jq.QuantizationEncoding if "MAPPED" in encoding.name]


@pytest.mark.parametrize("mapping", list(jq.formats.Mapping))
@pytest.mark.parametrize("encoding", MAPPED, ids=lambda encoding: encoding.name)
def test_mapped_encodings_come_back_as_they_were(tmp_path, encoding, mapping):
    sizes = {"axis": 0} if "AXIS" in encoding.name else {"block_size": (1, 32)}
    scales = np.float32([0.5, 0.25, 0.125, 1]).reshape(2, 2)
    if "EXPANSION" in encoding.name:
        sizes |= {"axis": 0, "block_scales": [[1, 2], [3, 16]], "block_scale_bitwidth": 4}
    scales = scales[0] if "axis" in sizes else scales
    signed = qnn.TensorType.SFIXED_POINT_8
    p = qnn.QuantizeParams(encoding, signed, scales, bitwidth=4, mapping=mapping, **sizes)
    written = 0
    for version in VERSIONS:
        try:
            qnn.write(tmp_path / "out", {"w": p}, version=version)
        except ValueError as error:
            assert "cannot express" in str(error)
            continue
        back, written = qnn.read(tmp_path / "out")["w"], written + 1
        assert back.resolve((2, 64), axis=0) == p.resolve((2, 64), axis=0)
    assert written or (mapping and "EXPANSION" in encoding.name)


def test_a_label_never_changes_an_edited_entrys_levels(tmp_path):
    qnn.write(tmp_path / "out", {"w": jq.quantize(X, "s4/tensor:half")})
    document = json.loads((tmp_path / "out").read_text())
    assert document["jaxquant"]["mapped"]["w"]["encoding"] == "BW_BLOCK_MAPPED"
    document["param_encodings"] = v100(scale=[0.5], offset=[-3], is_sym=False)["param_encodings"]
    assert_array_equal(read(tmp_path, document)["w"].quantize(X), rounded(X, 0.5, -3, 252))


def test_a_write_that_fails_halfway_leaves_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    weights, path = {"w": jq.quantize(W, "int8")}, tmp_path / "out"
    path.write_text("old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        with pytest.raises(OSError):
            qnn.write(path, weights)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_weight_with_an_axis_of_heads_comes_back(tmp_path, version):
    def heads(params, x):
        return jnp.einsum("bd,dhf->bhf", x, params["w"])

    params = {"w": W.reshape(64, 4, 16)}
    prepared = jq.quantize_weights(heads, "w=int4", params, X)
    qnn.write(tmp_path / "out", prepared, version=version)
    with pytest.warns(UserWarning, match="not rounded"):
        plan = qnn.plan(qnn.read(tmp_path / "out"), heads, params, X)
    assert_array_equal(jq.quantize_weights(heads, plan, params, X)["w"], prepared["w"])


def stack(params, x):
    x = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])[0]
    return x @ params["head"] + 2 * x @ params["head"]


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("version", "weights"), [("0.6.1", "s8"), ("2.0.0", LPBQ)])
def test_a_calibrated_model_comes_back_from_its_file(tmp_path, version, weights):
    params = {"layers": np.stack([W, W.T / 9]) / 4, "head": W[:, :8]}
    plan = jq.calibrate(stack, f"w={weights},a=uint8", params, [(X,)], progress=False)
    prepared = jq.quantize_weights(stack, plan, params, X)
    qnn.write(tmp_path / "out", prepared, plan, names=str.upper, version=version)
    found = qnn.read(tmp_path / "out")
    operands = ["LAYERS[0]", "LAYERS[1]", "HEAD"]
    assert set(found) == {*operands, *(f":{name}" for name in operands), ":HEAD#2"}

    back = qnn.plan(found, stack, params, X, names=str.upper)
    expected = jq.with_precision(plan)(stack)(prepared, 2 * X)
    again = jq.quantize_weights(stack, back, params, X)
    assert_array_equal(jq.with_precision(back)(stack)(again, 2 * X), expected)
    qnn.write(tmp_path / "again", prepared, back, names=str.upper, version=version)
    assert qnn.read(tmp_path / "again") == found


def test_all_layers_of_a_stack_are_declined_by_one_name():
    params = {"layers": np.stack([W, W]), "head": W}
    missing = qnn.match({}, stack, params, X, names={":layers": None, "layers[0]": None}).missing
    assert [name for name in missing if "layers" in name] == ["layers[1]"]


def test_names_that_match_nothing_are_reported_on_both_sides(tmp_path):
    found = read(tmp_path, v061(**{"fc.weight": [item()], "<b>bias": [item()]}))
    with pytest.raises(ValueError, match=r"not rounded: ':fc/kernel'.*'<b>bias'"):
        qnn.plan(found, dense, PARAMS, X)
    with pytest.raises(ValueError, match="'typo'"):
        qnn.plan(found, dense, PARAMS, X, names={":fc/kernel": None, "typo": "x"})
    with pytest.warns(UserWarning, match="match no operand: '<b>bias'"):
        qnn.plan(found, dense, PARAMS, X, names={":fc/kernel": None})
    match = qnn.match(found, dense, PARAMS, X)
    assert match.pairs == {"fc/kernel": "fc.weight"}
    assert (match.missing, match.unused) == ((":fc/kernel",), ("<b>bias",))
    assert "<b>" not in match._repr_html_()
    with pytest.raises(ValueError, match="No name in the file matches"):
        qnn.plan(read(tmp_path, v061(other=[item()])), dense, PARAMS, X)
    with pytest.raises(ValueError, match=r"'fc' for 'fc/kernel'.*64 output channels"):
        qnn.plan(read(tmp_path, v061(fc=[item()] * 3)), dense, PARAMS, X)


def test_writing_reports_what_a_device_would_miss(tmp_path):
    path, weights = tmp_path / "out", {"a": jq.quantize(W, "int8"), "b": jq.quantize(W.T, "int8")}
    with pytest.raises(ValueError, match="match no tensor: 'c'"):
        qnn.write(path, weights, names={"a": "x", "c": "y"})
    assert not path.exists()
    with pytest.warns(UserWarning, match="keep our names: 'b'"):
        qnn.write(path, weights, names={"a": "x"})
    with pytest.raises(ValueError, match="both named 'x'"):
        qnn.write(path, weights, names=lambda _: "x")
    with pytest.raises(ValueError, match="calibrate"):
        qnn.write(path, weights, jq.Plan("int8"))
    with pytest.raises(ValueError, match="nothing to write"):
        qnn.write(path, PARAMS)
    smooth = jq.calibrate(dense, "int8+smooth", PARAMS, [(X,)], progress=False)
    with pytest.raises(ValueError, match=r"':fc/kernel'.*smooth"):
        qnn.write(path, weights, smooth)


def test_static_activations_with_a_table_of_levels_are_refused_by_name(tmp_path):
    plan = jq.calibrate(dense, "w=int8,a=nf4/row", PARAMS, [(X,)], progress=False)
    with pytest.raises(ValueError, match=r"':fc/kernel'.*table"):
        qnn.write(tmp_path / "out", {}, plan)


def test_lpbq_is_written_with_a_negative_axis_and_refused_with_none(tmp_path):
    def entry(axis):
        fields = {"block_size": (3, 1), "block_scales": [1, 2, 3, 16], "block_scale_bitwidth": 4}
        encoding = jq.QuantizationEncoding.BLOCKWISE_EXPANSION
        p = qnn.QuantizeParams(encoding, qnn.TensorType.SFIXED_POINT_4, [2, 8], axis=axis, **fields)
        qnn.write(tmp_path / "out", {"w": p}, version="2.0.0")
        return json.loads((tmp_path / "out").read_text())["encodings"][0]

    assert entry(-1)["per_block_int_scale"] == [[1, 3], [2, 16]]
    assert entry(-1)["per_channel_float_scale"] == [[2, 8]]
    with pytest.raises(ValueError, match=r"'w'.*resolve\(shape\)"):
        entry(None)


def test_one_array_under_two_keys_keeps_the_scales_of_each(tmp_path):
    def twice(p, x):
        return x @ p["a"], x @ p["b"]

    params, scales = {"a": W, "b": W}, {"a": 0.25, "b": 1.0}
    found = read(tmp_path, v061(**{k: [item(s, -128, symmetric=True)] for k, s in scales.items()}))
    plan = qnn.plan(found, twice, params, X, names={":a": None, ":b": None})
    small = jq.quantize_weights(twice, plan, params, X)
    for key, scale in scales.items():
        assert_array_equal(small[key], rounded(W, scale, -128, 127))
