"""GPTQ's layout, and AWQ's GEMM layout. Both hold a weight as (in, out), in 32-bit words."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxquant.formats import Format, Integer, Offset, Scale
from jaxquant.interchange import bits
from jaxquant.interchange.checkpoint import Entry
from jaxquant.interchange.hf.weights import (
    FLOATS,
    Arrays,
    PackedWeight,
    column_order,
    matches,
    setting,
)
from jaxquant.interchange.tensors import scale_type_of

_WORDS = ("int32", "uint32")
# Which nibble of an AWQ word holds each of its eight columns.
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def weight_name(name: str) -> str | None:
    """The float checkpoint's name for the weight whose codes have this name."""
    return name.removesuffix("qweight") + "weight" if name.endswith(".qweight") else None


def for_module(config: Mapping[str, Any], module: str) -> Mapping[str, Any]:
    """The config with the first of its `dynamic` overrides that matches."""
    for pattern in (overrides := setting(config, "dynamic", {}, dict)):
        if matches(pattern.removeprefix("+:").removeprefix("-:"), module):
            if pattern.startswith("-:"):
                raise ValueError(f"it is quantized, but the config's {pattern!r} leaves it out")
            return {**config, **setting(overrides, pattern, {}, dict)}
    return config


def _group_size(config: Mapping[str, Any], k: int) -> int:
    size = setting(config, "group_size", config.get("q_group_size", 128), int)
    if size <= 0 and size != -1:
        raise ValueError(f"the config's group_size is {size}")
    return k if size == -1 else min(size, k)


def _zero_points(words: np.ndarray, width: int, count: int, less_one: bool) -> np.ndarray:
    """Version 1 subtracts 1 from all the fields of a word at once, so a zero borrows from its
    neighbour. Only fields of 3 bits, which straddle words, wrap round each by itself."""
    words = words.view(np.uint32)
    if less_one and width != 3:
        words = words + np.uint32(0xFFFFFFFF // (2**width - 1))
    zeros = bits.unpack(words.view(np.uint8), width, count)
    return (zeros + 1) & 7 if less_one and width == 3 else zeros


def describe_gptq(weight: PackedWeight, config: Mapping[str, Any]) -> Entry:
    config = for_module(config, weight.module)
    width = setting(config, "bits", 4, 2, 3, 4, 8)
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    less_one = setting(config, key, "gptq", "gptq", "gptq_v2") == "gptq"
    setting(config, "is_marlin_format", False, False)
    codes = weight.take_matrix(".qweight", _WORDS)
    n, k = codes.shape[1], codes.shape[0] * 32 // width
    groups = None
    if weight.has(".g_idx"):
        lengths = [(length,) for length in range(k, (codes.shape[0] - 1) * 32 // width, -1)]
        groups = weight.take(".g_idx", ("int32", "int64"), *lengths)
        k = groups.shape[0]
    elif config.get("desc_act") and not config.get("static_groups"):
        weight.take(".g_idx", ())
    size = _group_size(config, k)
    count = -(-k // size)
    scales = weight.take(".scales", FLOATS, (count, n))
    zeros = weight.take(".qzeros", _WORDS, (count, -(-n * width // 32)))
    # All of a model's weights get one format, so that its layers can be stacked.
    permuted = bool(config.get("desc_act")) and not config.get("static_groups") and count > 1
    permuted |= groups is not None and bool((groups.load() != np.arange(k) // size).any())
    symmetric = setting(config, "sym", True, bool)
    if symmetric:
        middle = _zero_points(zeros.load(), width, n, less_one) == 2 ** (width - 1)
        symmetric = bool(middle.all())
    scale = Scale((1, size if count > 1 else None), scale_type_of(scales.dtype))
    element = Integer(width, signed=symmetric, narrow=symmetric)
    format = Format(element, scale, None if symmetric else Offset(), permuted=permuted)

    def arrays() -> Arrays:
        words, parts = codes.load(), {"scale": scales.load().T}
        if permuted:
            assert groups is not None
            parts["order"] = column_order(groups.load(), size)
        if not symmetric:
            parts["offset"] = _zero_points(zeros.load(), width, n, less_one).T

        def convert(rows: slice) -> Arrays:
            stream = np.ascontiguousarray(words[:, rows].T).view(np.uint8)
            if permuted or k * width % 32:
                columns = bits.unpack(stream, width, k)
                stream = bits.pack(columns[:, parts["order"]] if permuted else columns, width)
            return {"codes": bits.toggle_sign(stream, width, k) if symmetric else stream}

        return parts | bits.by_rows(convert, n, k)

    return weight.entry(format, weight.linear_layout((n, k)), scales.dtype, arrays)


def _awq_columns(words: np.ndarray) -> np.ndarray:
    """Words of shape (K, out / 8), as codes of shape (out, K)."""
    nibbles = bits.unpack(np.ascontiguousarray(words).view(np.uint8), 4, 8 * words.shape[1])
    return nibbles.reshape(len(words), -1, 8)[..., _NIBBLES].reshape(len(words), -1).T


def describe_awq(weight: PackedWeight, config: Mapping[str, Any]) -> Entry:
    config = for_module(config, weight.module)
    setting(config, "bits", config.get("w_bit", 4), 4)
    for key in ("version", "format", "checkpoint_format"):
        setting(config, key, "gemm", "gemm")
    codes = weight.take_matrix(".qweight", _WORDS)
    k, n = codes.shape[0], 8 * codes.shape[1]
    size = _group_size(config, k)
    count = -(-k // size)
    scales = weight.take(".scales", FLOATS, (count, n))
    zeros = weight.take(".qzeros", _WORDS, (count, n // 8))
    scale = Scale((1, size if count > 1 else None), scale_type_of(scales.dtype))

    def arrays() -> Arrays:
        words = codes.load()

        def convert(rows: slice) -> Arrays:
            return {"codes": bits.pack(_awq_columns(words[:, rows.start // 8 : rows.stop // 8]), 4)}

        parts = {"scale": scales.load().T, "offset": _awq_columns(zeros.load())}
        return parts | bits.by_rows(convert, n, k)

    format = Format(Integer(4, signed=False), scale, Offset())
    return weight.entry(format, weight.linear_layout((n, k)), scales.dtype, arrays)
