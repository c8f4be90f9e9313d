"""Readers for the quantization methods that we never write. `describe_*` gives a weight's `Entry`.

GPTQ's layout and AWQ's GEMM layout hold a weight as (in, out), in 32-bit words. The methods "fp8"
(DeepSeek, Qwen) and "mxfp4" (gpt-oss) store their codes as we do. bitsandbytes has NF4, FP4 and
int8.
"""

import json
import math

import numpy as np

from jaxquant.formats import Codebook, Float, Format, Grid, Integer, Offset, Scale
from jaxquant.formats.format import ROW, TENSOR
from jaxquant.formats.scales import scale_type_of
from jaxquant.interchange import bits
from jaxquant.interchange.checkpoint import Entry
from jaxquant.interchange.hf.settings import FLOATS, Record, matches, positive, setting, tile
from jaxquant.interchange.hf.weights import PackedWeight

_WORDS = ("int32", "uint32")
# Which nibble of an AWQ word holds each of its eight columns.
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
E8M0 = ("uint8", "float8_e8m0fnu")
# What follows a module's name in that of its scales, and of its inputs' static scale.
FP8_SCALES = (".weight_scale_inv", ".weight_scale", ".scale", ".qscale_weight", "_scale_inv")
_INPUT_SCALES = (".input_scale", ".activation_scale", "_activation_scale")
BNB_STATES = {kind: f".quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")}


def _for_module(config: Record, module: str) -> Record:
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
    """A GPTQ or AWQ weight's `Scale`, and its raw scales and zero points, one row per group."""
    size = setting(config, "group_size", config.get("q_group_size", 128), int)
    if size <= 0 and size != -1:
        raise ValueError(f"the config's group_size is {size}")
    count = 1 if size == -1 else -(-k // size)
    scales = weight.take(".scales", FLOATS, (count, n))
    zeros = weight.take(".qzeros", _WORDS, (count, -(-n * width // 32)))
    return Scale((1, size if count > 1 else None), scale_type_of(scales.dtype)), scales, zeros


def column_order(groups: np.ndarray, size: int) -> np.ndarray:
    """The permutation that sorts columns by their `g_idx` into contiguous groups of `size`."""
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if (groups[order] != np.arange(len(groups)) // size).any():
        raise ValueError(f"its g_idx does not deal the columns into groups of {size}")
    return order


def _zero_points(words: np.ndarray, width: int, count: int, less_one: bool) -> np.ndarray:
    """Unpacks GPTQ's zero points. Version 1 (`less_one`) subtracted 1 from all of a word's fields
    at once, so a zero borrows from its neighbour. 3-bit fields straddle words, and wrap singly.
    """
    words = words.view(np.uint32)
    if less_one and width != 3:
        words = words + np.uint32(0xFFFFFFFF // (2**width - 1))
    zeros = bits.unpack(words.view(np.uint8), width, count)
    return (zeros + 1) & 7 if less_one and width == 3 else zeros


def describe_gptq(weight: PackedWeight, config: Record) -> Entry:
    config = _for_module(config, weight.module)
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
    config = _for_module(config, weight.module)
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


def fp8_inputs(config: Record) -> tuple[Format, bool]:
    """The format of the inputs, and whether their scales are static."""
    static = setting(config, "activation_scheme", "dynamic", "dynamic", "static") == "static"
    if static or config.get("weight_block_size") is None:
        return Format.parse("fp8/tensor"), static
    powers = setting(config, "scale_fmt", "float", "float", "ue8m0") == "ue8m0"
    length = tile(config, "weight_block_size")[1]
    return Format.parse(f"fp8/{length}" + ":scale(e8m0):rceil" * powers), False


def _static_scale(weight: PackedWeight, experts: tuple[int, ...]) -> np.ndarray:
    suffix = next(filter(weight.has, _INPUT_SCALES), _INPUT_SCALES[0])
    if not experts:
        return weight.take_scalar(suffix)
    scales = weight.take(suffix, FLOATS, experts, (*experts, 1), (1,), ()).load().astype(np.float32)
    if not (np.isfinite(scales) & (scales > 0)).all():
        raise ValueError(f"{weight.module + suffix!r} holds a value that is no scale")
    # A site has one static scale: the largest, as in vLLM. Unequal ones also stay as a tensor.
    if scales.min() != scales.max():
        weight.taken.remove(weight.module + suffix)
    return np.asarray(scales.max())


def _divided(weight: PackedWeight, config: Record) -> Entry:
    """Describes a weight in GPTQModel's fp8, which divides by its scales and rounds no inputs."""
    config = _for_module(config, weight.module)
    setting(config, "weight_scale_semantics", None, "inverse")
    elements = {"float8_e4m3fn": Float(4, 3), "float8_e5m2": Float(5, 2)}
    kind = setting(config, "format", "float8_e4m3fn", *elements)
    method = setting(config, "weight_scale_method", "row", "row", "tensor", "block")
    sizes = config.get("weight_block_size")
    block = tile(config, "weight_block_size") if sizes else ROW if method == "row" else TENSOR
    codes = weight.take_matrix(".weight", (kind,))
    divisors = weight.take_blocks(".weight_scale_inv", FLOATS, codes.shape, block)

    def scale() -> np.ndarray:
        return 1 / divisors.load().astype(np.float32)

    format = Format(elements[kind], Scale(block))
    return weight.entry(format, codes.shape, codes=codes.load, scale=scale)


def describe_fp8(weight: PackedWeight, config: Record) -> Entry:
    if "weight_scale_semantics" in config:
        return _divided(weight, config)
    setting(config, "fmt", "e4m3", "e4m3")
    codes = weight.take_matrix(weight.ending, ("float8_e4m3fn", "int8"), most=3)
    element, shape = Float(4, 3), codes.shape
    block = TENSOR if config.get("weight_block_size") is None else tile(config, "weight_block_size")
    if codes.dtype == np.int8:  # DeepSeek-V4's experts are MXFP4, two codes to a byte.
        element, shape, block = Float(2, 1), (*shape[:-1], 2 * shape[-1]), (1, 32)
    # Despite its name, scale_inv is what the codes are multiplied by.
    suffix = next(filter(weight.has, FP8_SCALES))
    if block == TENSOR and weight.raw[weight.module + suffix].shape[1:] == (2, 1):
        block = (-(-shape[-2] // 2), None)  # An expert's gate and its up projection have one each.
    scale, scales = weight.take_scales(suffix, FLOATS + E8M0, shape, block)
    weight.activations, static = fp8_inputs(config)
    if static:
        weight.static = Grid(_static_scale(weight, shape[:-2]))
    weight.transposed = False  # This method makes no linear layer of a `Conv1D`.
    return weight.entry(Format(element, scale), shape, codes=codes.load, scale=scales)


def describe_mxfp4(weight: PackedWeight, config: Record) -> Entry:
    codes = weight.take(weight.ending + "_blocks", ("uint8",))
    if len(codes.shape) != 4 or codes.shape[-1] != 16:
        raise ValueError(f"its codes have shape {codes.shape}, not (experts, out, in / 32, 16)")
    shape = (*codes.shape[:2], 32 * codes.shape[2])
    _, scales = weight.take_scales(weight.ending + "_scales", E8M0, shape, (1, 32))
    weight.transposed = True  # The float checkpoint holds experts as (experts, in, out).
    return weight.entry(Format.parse("mxfp4"), shape, "bfloat16", codes=codes.load, scale=scales)


def _bnb_int8(weight: PackedWeight, config: Record) -> Entry:
    codes = weight.take_matrix(".weight", ("int8",))
    peaks = weight.take(".SCB", FLOATS, codes.shape[:1])
    if weight.has(".weight_format") and weight.take(".weight_format", ("uint8",)).load().any():
        raise ValueError("its codes are tiled for a GPU. Save it again with a newer bitsandbytes")
    # With a threshold, outliers are multiplied as floats, so rounding every input would be worse.
    if not setting(config, "llm_int8_threshold", 6.0, float, int):
        weight.activations = Format.parse("int8")

    def scale() -> np.ndarray:
        return peaks.load().astype(np.float32) / np.float32(127)

    return weight.entry(Format.parse("int8"), codes.shape, "f4", codes=codes.load, scale=scale)


def _bnb_four_bits(weight: PackedWeight, config: Record) -> Entry:
    own = weight.ending
    kind = "fp4" if weight.has(own + BNB_STATES["fp4"]) else "nf4"
    setting(config, "bnb_4bit_quant_type", kind, kind)
    state = json.loads(weight.take(own + BNB_STATES[kind], ("uint8",)).load().tobytes())
    shape = tuple(setting(state, "shape", None, list))
    if len(shape) < 2 or not all(isinstance(n, int) and n > 0 for n in shape):
        raise ValueError(f"its shape, {shape}, is no matrix's")
    size, total, k = positive(state, "blocksize"), math.prod(shape), shape[-1]
    codes, count = weight.take(own, ()), -(-total // size)
    if math.prod(codes.shape) != -(-total // (2 * codes.dtype.itemsize)):
        raise ValueError(f"its codes, {codes.dtype}{list(codes.shape)}, do not fill {shape}")
    nested = "nested_blocksize" in state
    peaks = weight.take(f"{own}.absmax", ("uint8",) if nested else ("float32",), (count,))
    if nested:
        span = positive(state, "nested_blocksize")
        offset = np.float32(setting(state, "nested_offset", None, float, int))
        outer = weight.take(f"{own}.nested_absmax", ("float32",), (-(-count // span),))
        table = weight.take(f"{own}.nested_quant_map", ("float32",), (256,))
    # FP4's levels are not in order and have two zeros, so its codes are renumbered.
    listed = weight.take(f"{own}.quant_map", ("float32",), (16,)).load()
    levels, renumbered = np.unique(listed + np.float32(0), return_inverse=True)
    # The first of a byte's two codes is in its high half.
    swapped = (renumbered[:, None] | renumbered << 4).astype(np.uint8).ravel()
    # Blocks run on from one row into the next, so they are cut where rows may end.
    block = math.gcd(size, k)

    def scale() -> np.ndarray:
        scale = peaks.load()
        if nested:
            scale = table.load()[scale] * np.repeat(outer.load(), span)[:count] + offset
        return np.repeat(scale, size // block)[: total // block]

    def packed() -> np.ndarray:
        stream = codes.load().reshape(-1).view(np.uint8)[: -(-total // 2)]
        for start in range(0, len(stream), 2**20):
            stream[start : start + 2**20] = swapped[stream[start : start + 2**20]]
        return bits.pack(bits.unpack(stream, 4, total).reshape(shape), 4) if k % 2 else stream

    format = Format(Codebook(tuple(levels)), Scale((1, block)))
    dtype = setting(state, "dtype", None, *FLOATS)
    return weight.entry(format, shape, dtype, codes=packed, scale=scale)


def describe_bitsandbytes(weight: PackedWeight, config: Record) -> Entry:
    eight = weight.has(".SCB")
    setting(config, "load_in_4bit" if eight else "load_in_8bit", False, False)
    return (_bnb_int8 if eight else _bnb_four_bits)(weight, config)
