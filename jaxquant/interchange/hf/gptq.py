"""GPTQ's layout, and AWQ's GEMM layout. Both hold a weight as (in, out), in 32-bit words."""

import numpy as np

from jaxquant.formats import Format, Integer, Offset, Scale
from jaxquant.interchange import bits
from jaxquant.interchange.checkpoint import Entry
from jaxquant.interchange.hf.settings import FLOATS, Record, matches, setting
from jaxquant.interchange.hf.weights import PackedWeight
from jaxquant.interchange.tensors import scale_type_of

_WORDS = ("int32", "uint32")
# Which nibble of an AWQ word holds each of its eight columns.
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def for_module(config: Record, module: str) -> Record:
    """The config with the first of its `dynamic` overrides that matches."""
    for pattern in (overrides := setting(config, "dynamic", {}, dict)):
        if matches(pattern.removeprefix("+:").removeprefix("-:"), module):
            if pattern.startswith("-:"):
                raise ValueError(f"it is quantized, but the config's {pattern!r} leaves it out")
            return {**config, **setting(overrides, pattern, {}, dict)}
    return config


def _parameters(
    weight: PackedWeight, config: Record, width: int, n: int, k: int
) -> tuple[Scale, Entry, Entry]:
    """How the weight is scaled, with its raw scales and zero points, which have a row a group."""
    size = setting(config, "group_size", config.get("q_group_size", 128), int)
    if size <= 0 and size != -1:
        raise ValueError(f"the config's group_size is {size}")
    count = 1 if size == -1 else -(-k // size)
    scales = weight.take(".scales", FLOATS, (count, n))
    zeros = weight.take(".qzeros", _WORDS, (count, -(-n * width // 32)))
    return Scale((1, size if count > 1 else None), scale_type_of(scales.dtype)), scales, zeros


def column_order(groups: np.ndarray, size: int) -> np.ndarray:
    """The order of columns that puts each one's group in its place."""
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if (groups[order] != np.arange(len(groups)) // size).any():
        raise ValueError(f"its g_idx does not deal the columns into groups of {size}")
    return order


def _zero_points(words: np.ndarray, width: int, count: int, less_one: bool) -> np.ndarray:
    """Version 1 subtracts 1 from all the fields of a word at once, so a zero borrows from its
    neighbour. Only fields of 3 bits, which straddle words, wrap round each by itself."""
    words = words.view(np.uint32)
    if less_one and width != 3:
        words = words + np.uint32(0xFFFFFFFF // (2**width - 1))
    zeros = bits.unpack(words.view(np.uint8), width, count)
    return (zeros + 1) & 7 if less_one and width == 3 else zeros


def describe_gptq(weight: PackedWeight, config: Record) -> Entry:
    config = for_module(config, weight.module)
    width = setting(config, "bits", 4, 2, 3, 4, 8)
    key = "checkpoint_format" if config.get("checkpoint_format") else "format"
    less_one = setting(config, key, "gptq", "gptq", "gptq_v2") == "gptq"
    setting(config, "is_marlin_format", False, False)
    codes = weight.take_matrix(".qweight", _WORDS)
    n, k = codes.shape[1], codes.shape[0] * 32 // width
    ordered, groups = config.get("desc_act") and not config.get("static_groups"), None
    if ordered or weight.has(".g_idx"):
        lengths = [(length,) for length in range(k, (codes.shape[0] - 1) * 32 // width, -1)]
        groups = weight.take(".g_idx", ("int32", "int64"), *lengths)
        k = groups.shape[0]
    scale, scales, zeros = _parameters(weight, config, width, n, k)
    size = scale.block[-1] or k
    # All of a model's weights get one format, so that its layers can be stacked.
    permuted = bool(ordered) and size < k
    permuted |= groups is not None and bool((groups.load() != np.arange(k) // size).any())
    order = (lambda: column_order(groups.load(), size)) if groups and permuted else None

    def offset() -> np.ndarray:
        return _zero_points(zeros.load(), width, n, less_one).T

    symmetric = setting(config, "sym", True, bool) and bool((offset() == 2 ** (width - 1)).all())

    def packed() -> np.ndarray:
        words, columns = codes.load(), order() if order else np.arange(k)

        def convert(rows: slice) -> np.ndarray:
            stream = np.ascontiguousarray(words[:, rows].T).view(np.uint8)
            if permuted or k * width % 32:
                stream = bits.gathered(stream, width, columns)
            return bits.toggle_sign(stream, width, k) if symmetric else stream

        return bits.by_rows(convert, n, k)

    element = Integer(width, signed=symmetric, narrow=symmetric)
    format = Format(element, scale, None if symmetric else Offset(), permuted=permuted)
    parts = {"codes": packed, "scale": lambda: scales.load().T, "offset": offset, "order": order}
    return weight.entry(format, (n, k), scales.dtype, **parts)


def _awq_columns(words: np.ndarray) -> np.ndarray:
    """Words of shape (K, out / 8), as codes of shape (out, K)."""
    nibbles = bits.unpack(np.ascontiguousarray(words).view(np.uint8), 4, 8 * words.shape[1])
    return nibbles.reshape(len(words), -1, 8)[..., _NIBBLES].reshape(len(words), -1).T


def describe_awq(weight: PackedWeight, config: Record) -> Entry:
    config = for_module(config, weight.module)
    setting(config, "bits", config.get("w_bit", 4), 4)
    for key in ("version", "format", "checkpoint_format"):
        setting(config, key, "gemm", "gemm")
    codes = weight.take_matrix(".qweight", _WORDS)
    k, n = codes.shape[0], 8 * codes.shape[1]
    scale, scales, zeros = _parameters(weight, config, 4, n, k)

    def packed() -> np.ndarray:
        words = codes.load()

        def convert(rows: slice) -> np.ndarray:
            return bits.pack(_awq_columns(words[:, rows.start // 8 : rows.stop // 8]), 4)

        return bits.by_rows(convert, n, k)

    format = Format(Integer(4, signed=False), scale, Offset())
    parts = {"scale": lambda: scales.load().T, "offset": lambda: _awq_columns(zeros.load())}
    return weight.entry(format, (n, k), scales.dtype, codes=packed, **parts)
