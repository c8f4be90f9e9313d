"""Codes, their packing and the names of formats."""

import re

import gfloat
import gfloat.formats as known
import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxquant.backends.xla.decoding import decode_through_float16
from jaxquant.formats import (
    NAMES,
    Codebook,
    Float,
    Format,
    Integer,
    Mapping,
    Offset,
    Scale,
    Vectors,
    packing,
)

FLOATS = [
    (Float(2, 1), ml_dtypes.float4_e2m1fn, known.format_info_ocp_e2m1),
    (Float(2, 3), ml_dtypes.float6_e2m3fn, known.format_info_ocp_e2m3),
    (Float(3, 2), ml_dtypes.float6_e3m2fn, known.format_info_ocp_e3m2),
    (Float(4, 3), ml_dtypes.float8_e4m3fn, known.format_info_ocp_e4m3),
    (Float(5, 2), ml_dtypes.float8_e5m2, known.format_info_ocp_e5m2),
    (Float(4, 3, "fnuz"), ml_dtypes.float8_e4m3fnuz, None),
    (Float(5, 2, "fnuz"), ml_dtypes.float8_e5m2fnuz, None),
    (Float(4, 3, "ieee"), ml_dtypes.float8_e4m3, None),
    (Float(3, 4, "ieee"), ml_dtypes.float8_e3m4, None),
]


@pytest.mark.parametrize(("element", "dtype", "info"), FLOATS, ids=lambda x: getattr(x, "name", ""))
def test_every_code_and_every_tie_of_a_small_float(element, dtype, info):
    codes = np.arange(2**element.bits, dtype=np.uint8)
    values = codes.view(dtype).astype(np.float32)
    decoded = np.asarray(jax.jit(lambda c: element.decode(c, np.float32))(codes))
    np.testing.assert_array_equal(decoded, values)
    assert (np.signbit(decoded) == np.signbit(values))[~np.isnan(values)].all()

    levels = np.unique(values[np.isfinite(values)])
    ties = (levels[1:] + levels[:-1]) / 2
    beyond = np.float32([-np.inf, -1e30, -0.0, 1e-30, 1e30, np.inf])
    x = np.concatenate([levels, ties, *(np.nextafter(ties, to) for to in beyond[[0, -1]]), beyond])
    encoded = jax.jit(element.encode)(x)
    expected = np.clip(x, levels[0], levels[-1]).astype(dtype)
    np.testing.assert_array_equal(encoded, expected.view(np.uint8))
    assert element.range == (levels[0], levels[-1])
    if info:
        np.testing.assert_array_equal(decoded, gfloat.decode_ndarray(info, codes.astype(int)))
        rounded = [gfloat.round_float(info, float(v), sat=True) for v in x]
        np.testing.assert_array_equal(encoded, [gfloat.encode_float(info, v) for v in rounded])


def test_e3m0_is_powers_of_two_with_ties_to_the_even_code():
    element = Float(3, 0)
    levels = element.decode(np.arange(8, dtype=np.uint8), np.float32)
    assert levels.tolist() == [0, 0.25, 0.5, 1, 2, 4, 8, 16]
    ties = np.float32([0.125, 0.375, 0.75, 1.5, 3, 6, 12, 99])
    assert element.encode(ties).tolist() == [0, 2, 2, 4, 4, 6, 6, 7]


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5, 6, 7, 12, 23])
def test_codes_take_exactly_their_bits(bits):
    codes = np.random.default_rng(bits).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (2, 13))
    streams = [sum(int(c) % 2**bits << bits * i for i, c in enumerate(row)) for row in codes]
    packed = jax.jit(packing.pack, static_argnums=1)(codes.astype(np.int32), bits)
    assert [bytes(row) for row in np.asarray(packed)] == [
        stream.to_bytes(-(-13 * bits // 8), "little") for stream in streams
    ]
    unpacked = jax.jit(packing.unpack, static_argnums=(1, 2, 3))(packed, bits, 13, True)
    np.testing.assert_array_equal(unpacked, codes)


def maybe(build):
    def attempt(*args):
        try:
            return build(*args)
        except ValueError:
            return None

    return attempt


def valid(build, *parts):
    return st.builds(maybe(build), *parts).filter(bool)


blocks = st.lists(st.sampled_from([1, 16, 32, None]), min_size=1, max_size=4).map(tuple)
integers = valid(
    Integer,
    st.sampled_from([1, 2, 4, 8, 9, 16, 32]),
    st.booleans(),
    st.booleans(),
    st.sampled_from(Mapping),
    st.sampled_from([0, 6]),
)
elements = st.one_of(
    integers,
    valid(Float, st.integers(2, 5), st.integers(0, 4), st.sampled_from(["", "fnuz", "finite"])),
    st.sampled_from([Format.parse(name).element for name in NAMES]),
    valid(Codebook, st.sets(st.floats(width=32, allow_nan=False), min_size=2).map(sorted)),
    valid(Vectors, st.integers(1, 4), st.integers(1, 8), st.just((8, 12)), integers),
)
scales = valid(
    Scale,
    blocks,
    st.sampled_from(["f32", "bf16", "e4m3", "e8m0", "u4"]),
    st.sampled_from(["", "", "rceil"]),
    st.sampled_from([0, 2**-6, 1e30]),
)
offsets = st.builds(Offset, st.sampled_from(["code", "s32", "f32", "f16"]), st.none() | blocks)


@pytest.mark.slow
@settings(max_examples=200)
@given(valid(Format, elements, scales | st.none(), st.none() | offsets, st.none() | blocks))
def test_every_format_has_a_name_that_fits_in_a_spec(format):
    assert Format.parse(f" {str(format).upper()} ") == format
    assert not re.search(r"[,+=\sA-Z]", str(format))


@pytest.mark.parametrize(
    "name", [*NAMES, "int4/128", "fp8/128x128", "mxfp8:rceil", "uint8/tensor", "nf4/32", "s8"]
)
def test_usual_names_are_canonical(name):
    assert str(Format.parse(name)) == name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mxint4", r"named 'mxint4'\.\n"),
        ("mx-fp4", "Try 'mxfp4'"),
        ("int8:3", "no option '3'"),
        ("int4/0", "block's size"),
        ("int4/", "not a whole number"),
        ("int8:ceil", "round by one of"),
        ("fp8:zp", "Only integers"),
        ("fp8:half", "only to integers"),
        ("s4/32:scale(u4)", "need an outer scale"),
        ("nvfp4:outer(24)", "whole blocks"),
        ("lut(1;0)", "rise strictly"),
        ("bf16/32", "range of a scale"),
        ("", "No format is named"),
    ],
)
def test_a_bad_name_says_why_and_shows_the_grammar(text, message):
    with pytest.raises(ValueError, match=f"(?s){message}.*NAME"):
        Format.parse(text)


@pytest.mark.parametrize(
    "name", ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e4m3fn", "float8_e5m2"]
)
def test_decoding_by_way_of_float16_is_exact(name):
    dtype = getattr(ml_dtypes, name)
    element = Float(ml_dtypes.finfo(dtype).nexp, ml_dtypes.finfo(dtype).nmant)
    codes = np.arange(2**element.bits, dtype=np.uint8)
    expected = codes.view(dtype).astype(np.float32)
    np.testing.assert_array_equal(
        jax.jit(decode_through_float16, static_argnums=0)(element, codes), expected
    )
