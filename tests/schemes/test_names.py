"""llm-compressor's names, against the arguments that compressed-tensors' presets have."""

import pytest

import jaxquant as jq
from jaxquant.interchange.hf.compressed import arguments_of


def described(format, inputs):
    """Type, bits, strategy and block, as a checkpoint's config would have them."""
    if format is None:
        return None
    args = arguments_of(format, 256, inputs)
    words = [f"{args['type']}{args['num_bits']}", args["strategy"]]
    words += [str(args[key]) for key in ("group_size", "block_structure") if key in args]
    return " ".join(words + ["asymmetric"] * (not args["symmetric"]))


@pytest.mark.parametrize(
    ("name", "weights", "inputs"),
    [
        ("W4A16_ASYM", "int4 group 128 asymmetric", None),
        ("W3A16", "int3 group 128", None),
        ("W2A4", "int2 group 128", "int4 token"),
        ("W7A8", "int7 group 128", "int8 token"),
        ("W8A8", "int8 channel", "int8 token"),
        ("W4AFP8", "int4 group 128", "float8 token"),
        ("FP8_DYNAMIC", "float8 channel", "float8 token"),
        ("FP8_BLOCK", "float8 block [128, 128]", "float8 group 128"),
        ("NVFP4A16", "float4 tensor_group 16", None),
        ("MXFP4A16", "float4 group 32", None),
        ("MXFP8A16", "float8 group 32", None),
    ],
)
def test_a_name_means_its_preset(name, weights, inputs):
    formats = jq.ContractionPrecision.parse(name).formats
    assert (described(formats[0], False), described(formats[1], True)) == (weights, inputs)


def test_unquantized_is_native():
    assert str(jq.ContractionPrecision.parse("UNQUANTIZED")) == "native"
