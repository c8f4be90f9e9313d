"""Files mean what their specifications say, however they were saved."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxquant as jq
from jaxquant.interchange import qnn
from jaxquant.interchange.qnn import records
from tests.interchange.files import (
    DOCUMENTS,
    X,
    context,
    item,
    net,
    read,
    rounded,
    v061,
    v100,
    v200,
)

ROWS = np.float32([[0.1], [0.2], [0.3], [0.4]])
BLOCKS = np.arange(1, 9, dtype=np.float32).reshape(4, 2)
EACH = np.repeat(BLOCKS, 3, 1)
PER_ROW = {"scale": ROWS.ravel().tolist(), "offset": [-128] * 4}
PER_BLOCK = {"enc_type": "PER_BLOCK", "block_size": 3, "scale": BLOCKS.ravel().tolist()}
ONNX_BLOCKS = {"output_dtype": "int4", "axis": 1, "block_size": 3}
PAIRS = [{"scale": s, "offset": -3, "bitwidth": 8} for s in ROWS.ravel().tolist()]

MEANINGS = {
    "asymmetric": (v061(w=[item()]), "SCALE_OFFSET", rounded(X, 0.25, -33, 222)),
    "symmetric": (v061(w=[item(4, -8, 4, True)]), "BW_SCALE_OFFSET", rounded(X, 4, -8, 7)),
    "strict": (v061(w=[item(4, -7, 4, True)]), "BW_SCALE_OFFSET", rounded(X, 4, -7, 7)),
    "32 bits": (v061(w=[item(0.5, -(2**31), 32, True)]), "SCALE_OFFSET", np.rint(X * 2) / 2),
    "zero point for offset": (
        v061(w=[item() | {"offset": 33}]),
        "SCALE_OFFSET",
        rounded(X, 0.25, -33, 222),
    ),
    "range above 0": (v061(w=[item(0.125, 9)]), "SCALE_OFFSET", rounded(X, 0.125, 9, 264)),
    "range only": (
        v061(w=[{"bitwidth": 8, "min": -8.25, "max": 55.5}]),
        "SCALE_OFFSET",
        rounded(X, 0.25, -33, 222),
    ),
    "symmetric range only": (
        v061(w=[{"bitwidth": 4, "min": -1, "max": 14, "is_symmetric": "True"}]),
        "BW_SCALE_OFFSET",
        rounded(X, 2, -8, 7),
    ),
    "channels": (v100(**PER_ROW), "AXIS_SCALE_OFFSET", rounded(X, ROWS, -128, 127)),
    "shifted": (
        v100(bw=2, scale=[9], offset=[-2], zero_point_shift=[0.5]),
        "BW_BLOCK_MAPPED",
        rounded(X, 9, -2, 1, 0.5),
    ),
    "LPBQ": (
        v100(
            enc_type="LPBQ",
            compressed_bw=4,
            block_size=3,
            per_block_int_scale=(2 * BLOCKS).tolist(),
            **PER_ROW,
        ),
        "BLOCKWISE_EXPANSION",
        rounded(X, 2 * EACH * ROWS, -8, 7),
    ),
    "ONNX's sign": (
        v200(output_dtype="uint8", y_scale=0.25, y_zero_point=33),
        "SCALE_OFFSET",
        rounded(X, 0.25, -33, 222),
    ),
    "halves": (
        v200(output_dtype="int2", y_scale=[9] * 6, y_zero_point=[-0.5] * 6, axis=-1),
        "BW_AXIS_SCALE_OFFSET_MAPPED",
        rounded(X, 9, -2, 1, 0.5),
    ),
    "blocks": (v200(y_scale=BLOCKS.tolist(), **ONNX_BLOCKS), "BLOCK", rounded(X, EACH, -8, 7)),
    "LPBQ 2.0.0": (
        v200(
            per_block_int_scale=BLOCKS.tolist(),
            per_channel_float_scale=ROWS.tolist(),
            **ONNX_BLOCKS,
        ),
        "BLOCKWISE_EXPANSION",
        rounded(X, EACH * ROWS, -8, 7),
    ),
    "LPBQ 2.1.0": (
        v200(
            y_scale={"x": (BLOCKS + 3).tolist(), "x_zero_point": 3, "x_scale": PER_ROW["scale"]}
            | {"axis": 0},
            **ONNX_BLOCKS,
        ),
        "BLOCKWISE_EXPANSION",
        rounded(X, EACH * ROWS, -8, 7),
    ),
    "NVFP4": (
        v200(
            y_scale={"x": BLOCKS.tolist(), "x_scale": 2},
            **ONNX_BLOCKS | {"output_dtype": "float4e2m1"},
        ),
        "MICROSCALING",
        np.clip(X / (2 * EACH), -6, 6).astype(ml_dtypes.float4_e2m1fn).astype("f4") * 2 * EACH,
    ),
    "fnuz": (
        v200(output_dtype="float8e4m3fnuz", y_scale=0.125),
        "MICROSCALING",
        np.clip(X * 8, -240, 240).astype(ml_dtypes.float8_e4m3fnuz).astype("f4") / 8,
    ),
    "net": (DOCUMENTS["net"], "SCALE_OFFSET", rounded(X, 0.25, -33, 222)),
    "net by axis": (
        net(0x308, 1, axis_scale_offset={"axis": 0, "scale_offsets": PAIRS}),
        "AXIS_SCALE_OFFSET",
        rounded(X, ROWS, -131, 124),
    ),
    "LiteRT's BW": (
        net(0x308, 2, scale_offset={"bitwidth": 4, "scale": 4, "offset": 0}),
        "BW_SCALE_OFFSET",
        rounded(X, 4, -8, 7),
    ),
    "context": (DOCUMENTS["context"], "SCALE_OFFSET", rounded(X, 0.25, -33, 222)),
}


@pytest.mark.parametrize("case", MEANINGS)
def test_entries_round_as_their_specification_says(tmp_path, case):
    document, encoding, expected = MEANINGS[case]
    params = read(tmp_path, document)["w"]
    assert params.encoding is jq.QuantizationEncoding[encoding]
    assert_array_equal(params.quantize(X).dequantize(), expected)


def test_float_entries_are_casts(tmp_path):
    params = read(tmp_path, v061(w=[{"dtype": "float", "bitwidth": 16}]))["w"]
    assert params.encoding is None
    assert_array_equal(params.quantize(X), X.astype(np.float16))


def test_blocks_are_ordered_by_output_channel_even_in_a_transposed_weight(tmp_path):
    params = read(tmp_path, v100(bw=4, offset=[-8] * 8, **PER_BLOCK))["w"]
    assert_array_equal(params.quantize(X, axis=0), rounded(X, EACH, -8, 7))
    assert_array_equal(params.quantize(X.T, axis=1), rounded(X, EACH, -8, 7).T)
    stated = read(tmp_path, MEANINGS["blocks"][0])["w"]
    assert_array_equal(stated.quantize(X.T, block_axis=0), rounded(X, EACH, -8, 7).T)
    with pytest.raises(ValueError, match=r"'w'.*block_axis="):
        stated.quantize(X.T)


def test_an_axis_is_never_guessed(tmp_path):
    params, square = read(tmp_path, v100(**PER_ROW))["w"], X[:, :4]
    with pytest.raises(ValueError, match=r"'w'.*axes \[0, 1\].*Pass axis="):
        params.quantize(square)
    assert_array_equal(params.quantize(square, axis=1), rounded(square, ROWS.T, -128, 127))
    with pytest.raises(ValueError, match=r"'w'.*4 scales do not fit"):
        params.quantize(X[:3])


def test_symmetric_with_offset_zero_needs_an_argument(tmp_path):
    document = v061(w=[item(4, 0, 4, True)])
    with pytest.raises(ValueError, match=r"'w'.*symmetric_zero="):
        read(tmp_path, document)
    for reading, bounds in (("signed", (-8, 7)), ("unsigned", (0, 15))):
        params = read(tmp_path, document, symmetric_zero=reading)["w"]
        assert_array_equal(params.quantize(X), rounded(X, 4, *bounds))


def test_a_positive_offset_without_bounds_needs_an_argument(tmp_path):
    document = v061(w=[{"bitwidth": 8, "scale": 1, "offset": 9}])
    with pytest.raises(ValueError, match=r"'w'.*positive_offset="):
        read(tmp_path, document)
    assert read(tmp_path, document, positive_offset="zero_point")["w"].offsets == -9
    assert read(tmp_path, document, positive_offset="offset")["w"].offsets == 9


def test_one_name_twice_needs_an_argument_only_if_the_values_differ(tmp_path):
    def twice(scale):
        return f'{{"w": [{json.dumps(item(1))}], "w": [{json.dumps(item(scale))}]}}'

    assert len(read(tmp_path, twice(1.0))) == 1
    with pytest.raises(ValueError, match=r"'w' appears twice.*duplicates="):
        read(tmp_path, twice(2))
    assert read(tmp_path, twice(2), duplicates="first")["w"].scales == 1
    assert read(tmp_path, twice(2), duplicates="last")["w"].scales == 2
    with pytest.raises(ValueError, match=r"'w' appears twice.*graph='g1'"):
        read(tmp_path, context(1, 2))
    assert read(tmp_path, context(1, 2), graph="g1")["w"].scales == 2


def test_a_signed_tensor_with_unsigned_offsets_is_converted_aloud(tmp_path):
    document = net(0x308, scale_offset={"scale": 0.25, "offset": -128})
    with pytest.warns(UserWarning, match="'w'.*unsigned"):
        assert_array_equal(read(tmp_path, document)["w"].quantize(X), rounded(X, 0.25, -128, 127))


def edited(value, key=lambda k: k, leaf=lambda x: x, extra=None, names=False):
    """A copy in which fields and values, but not tensors' names, are spelled another way."""
    if isinstance(value, list):
        return [edited(x, key, leaf, extra) for x in value]
    if not isinstance(value, dict):
        return leaf(value)
    names = names or "w" in value or "fc" in value or "0" in value
    fields = {
        k if names else key(k): x if k in ("name", "graphName") else edited(x, key, leaf, extra)
        for k, x in value.items()
    }
    return {k: x for k, x in fields.items() if k} | ({} if names or not value else extra or {})


SAVINGS = {
    "BOM": lambda d: json.dumps(d).encode("utf-8-sig"),
    "UTF-16": lambda d: json.dumps(d).encode("utf-16"),
    "UTF-16 without a BOM": lambda d: json.dumps(d).encode("utf-16-be"),
    "CRLF": lambda d: "\r\n" + json.dumps(d, indent=2).replace("\n", "\r\n"),
    "upper case": lambda d: edited(d, str.upper, lambda x: x.upper() if type(x) is str else x),
    "lower case": lambda d: edited(d, str.lower, lambda x: x.lower() if type(x) is str else x),
    "booleans": lambda d: edited(d, leaf=lambda x: {"True": True, "False": False}.get(x, x)),
    "floats": lambda d: edited(d, leaf=lambda x: float(x) if type(x) is int else x),
    "strings": lambda d: edited(d, leaf=lambda x: f" {x} "),
    "extra keys": lambda d: edited(d, extra={"note": "x", "history": [1, {"by": None}]}),
    "no bounds": lambda d: edited(d, key=lambda k: "" if k in ("min", "max") else k),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_saved_or_edited_file_reads_as_the_clean_one(tmp_path, saving):
    for document in DOCUMENTS.values():
        clean = read(tmp_path, document)
        assert len(clean) > 0
        assert read(tmp_path, SAVINGS[saving](document)) == clean


@pytest.mark.parametrize(
    ("document", "field"),
    [
        (v061(w=[item() | {"scale": "big"}]), "scale"),
        (v061(w=[item() | {"scale": -1}]), "scale"),
        (v061(w=[item() | {"scale": float("nan")}]), "scale"),
        (v061(w=[item() | {"scale": 1e300}]), "scale"),
        (v061(w=[item() | {"scale": True}]), "scale"),
        (v061(w=[item() | {"Scale": 3}]), "scale"),
        (v061(w=[item() | {"offset": -1.5}]), "offset"),
        (v061(w=[item() | {"bitwidth": 10**400}]), "bitwidth"),
        (v061(w=[item(), item(bitwidth=4)]), "bitwidth"),
        (v061(w=[item() | {"is_symmetric": "maybe"}]), "is_symmetric"),
        (v100(scale=[1, 2, 3], offset=[-128] * 2), "offset"),
        (v100(enc_type="PER_ROW", **PER_ROW), "enc_type"),
        (v100(enc_type="PER_BLOCK", **PER_ROW), "block_size"),
        (v200(y_scale=[[1, 2], [3]], **ONNX_BLOCKS), "y_scale"),
        (v200(y_scale=1, output_dtype="int5"), "output_dtype"),
        (v200(y_scale=1, output_dtype="uint8", y_zero_point=-128), "y_zero_point"),
        (net(encoding=77), "encoding"),
        (net(scale_offset={"scale": 1}), "offset"),
    ],
)
def test_malformed_entries_name_the_file_tensor_and_field(tmp_path, document, field):
    with pytest.raises(ValueError, match=rf"model\.encodings.*'w'.*{field}"):
        read(tmp_path, document)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "empty"),
        ("[1]", "must be an object"),
        ('{"a": 1}', "none of"),
        ('{"a":\n 1,,}', "line 2, column 4"),
        (b'{"\xe9": 1}', "UTF-8"),
        ('{"version": "3.0.0", "encodings": []}', "newest"),
        ('{"a":' + "[" * 10**6, "nests too deeply"),
    ],
    ids=lambda x: str(x)[:16],
)
def test_other_files_are_refused(tmp_path, data, message):
    with pytest.raises(ValueError, match=rf"model\.encodings.*{message}"):
        read(tmp_path, data)


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(records.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="larger than the limit"):
        qnn.read(tmp_path / "sparse")


def test_names_are_text(tmp_path):
    name = '<img src=x>\\"' + "[" * 200 + "\x1b"
    found = read(tmp_path, {name: [item()]})
    assert list(found) == [name]
    assert "<img" not in found._repr_html_() and "&lt;img" in found._repr_html_()
    assert "\x1b" not in repr(found)
    with pytest.raises(KeyError, match="no tensor 'w'"):
        found["w"]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


JUNK = [None, True, 0, -1, 0.5, 2**31, 1e308, 10**400, "", "x", [], [[]], [1, [2]], {}, {"x": 1}]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("layout", DOCUMENTS)
def test_a_mutated_file_is_read_or_refused_by_name(tmp_path, layout):
    text = json.dumps(DOCUMENTS[layout])
    for index in range(len(list(places(DOCUMENTS[layout])))):
        for junk in JUNK:
            document = json.loads(text)
            owner, key = list(places(document))[index]
            owner[key] = junk
            try:
                found = read(tmp_path, document)
                repr(found)
                for params in found.values():
                    params.resolve(X.shape)
            except ValueError as error:
                assert re.match(r"Cannot read .*model\.encodings|Cannot apply tensor", str(error))


@settings(max_examples=200)
@given(layout=st.sampled_from(list(DOCUMENTS)), at=st.floats(0, 1), new=st.binary(max_size=3))
def test_mutated_bytes_are_read_or_refused_by_name(tmp_path, layout, at, new):
    data = json.dumps(DOCUMENTS[layout]).encode()
    cut = int(at * len(data))
    try:
        read(tmp_path, data[:cut] + new + data[cut + 1 :])
    except ValueError as error:
        assert "model.encodings" in str(error)
