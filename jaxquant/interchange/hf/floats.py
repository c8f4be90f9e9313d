"""The methods "fp8" (DeepSeek, Qwen) and "mxfp4" (gpt-oss), whose codes are stored as ours are."""

import numpy as np

from jaxquant.formats import Float, Format, Grid, Scale
from jaxquant.formats.format import ROW, TENSOR
from jaxquant.interchange.checkpoint import Entry
from jaxquant.interchange.hf.gptq import for_module
from jaxquant.interchange.hf.settings import FLOATS, Record, setting, tile
from jaxquant.interchange.hf.weights import PackedWeight

E8M0 = ("uint8", "float8_e8m0fnu")
# What follows a module's name in that of its scales, and of its inputs' static scale.
SCALES = (".weight_scale_inv", ".weight_scale", ".scale", ".qscale_weight", "_scale_inv")
_INPUT_SCALES = (".input_scale", ".activation_scale", "_activation_scale")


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
    # A site has one static scale: as in vLLM, the largest. If they differ, they stay a tensor too.
    if scales.min() != scales.max():
        weight.taken.remove(weight.module + suffix)
    return np.asarray(scales.max())


def _divided(weight: PackedWeight, config: Record) -> Entry:
    """GPTQModel's fp8, which divides by its scales and leaves the inputs as they are."""
    config = for_module(config, weight.module)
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
    suffix = next(filter(weight.has, SCALES))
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
