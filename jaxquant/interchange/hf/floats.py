"""The methods "fp8" (DeepSeek, Qwen) and "mxfp4" (gpt-oss), whose codes are stored as ours are."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant.formats import Float, Format, Grid, Scale
from jaxquant.formats.format import ROW, TENSOR
from jaxquant.formats.layout import Layout
from jaxquant.interchange.checkpoint import Entry
from jaxquant.interchange.hf.gptq import for_module
from jaxquant.interchange.hf.weights import FLOATS, Arrays, PackedWeight, setting, tile
from jaxquant.interchange.tensors import scale_type_of

E8M0 = ("uint8", "float8_e8m0fnu")
# What follows a module's name in that of its scales, and of its inputs' static scale.
_SCALES = (".weight_scale_inv", ".weight_scale", ".scale", ".qscale_weight", "_scale_inv")
_INPUT_SCALES = (".input_scale", ".activation_scale", "_activation_scale")


def fp8_name(name: str) -> str | None:
    """The weight that a scale of this name belongs to."""
    suffix = next((suffix for suffix in _SCALES if name.endswith(suffix)), None)
    return suffix and name.removesuffix(suffix) + ".weight" * suffix.startswith(".")


def fp8_inputs(config: Mapping[str, Any]) -> tuple[Format, bool]:
    """The format of the inputs, and whether their scales are static."""
    static = setting(config, "activation_scheme", "dynamic", "dynamic", "static") == "static"
    if static or (sizes := config.get("weight_block_size")) is None:
        return Format.parse("fp8/tensor"), static
    powers = setting(config, "scale_fmt", "float", "float", "ue8m0") == "ue8m0"
    length = tile(sizes, "weight_block_size")[1]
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
        weight.shards.free[weight.module + suffix] = None
    return np.asarray(scales.max())


def _divided(weight: PackedWeight, config: Mapping[str, Any]) -> Entry:
    """GPTQModel's fp8, which divides by its scales and leaves the inputs as they are."""
    config = for_module(config, weight.module)
    setting(config, "weight_scale_semantics", None, "inverse")
    elements = {"float8_e4m3fn": Float(4, 3), "float8_e5m2": Float(5, 2)}
    kind = setting(config, "format", "float8_e4m3fn", *elements)
    method = setting(config, "weight_scale_method", "row", "row", "tensor", "block")
    sizes = config.get("weight_block_size")
    block = tile(sizes, "weight_block_size") if sizes else ROW if method == "row" else TENSOR
    codes = weight.take_matrix(".weight", (kind,))
    divisors = weight.take_blocks(".weight_scale_inv", FLOATS, codes.shape, block)

    def arrays() -> Arrays:
        return {"codes": codes.load(), "scale": 1 / divisors.load().astype(np.float32)}

    format = Format(elements[kind], Scale(block))
    return weight.entry(format, weight.linear_layout(codes.shape), weight.model_dtype, arrays)


def describe_fp8(weight: PackedWeight, config: Mapping[str, Any]) -> Entry:
    if "weight_scale_semantics" in config:
        return _divided(weight, config)
    setting(config, "fmt", "e4m3", "e4m3")
    own, sizes = weight.name.removeprefix(weight.module), config.get("weight_block_size")
    codes = weight.take_matrix(own, ("float8_e4m3fn", "int8"), most=3)
    element, shape = Float(4, 3), codes.shape
    block = TENSOR if sizes is None else tile(sizes, "weight_block_size")
    if codes.dtype == np.int8:  # DeepSeek-V4's experts are MXFP4, two codes to a byte.
        element, shape, block = Float(2, 1), (*shape[:-1], 2 * shape[-1]), (1, 32)
    # Despite its name, scale_inv is what the codes are multiplied by.
    suffix = next(filter(weight.has, _SCALES))
    if block == TENSOR and weight.shards[weight.module + suffix].shape[1:] == (2, 1):
        block = (-(-shape[-2] // 2), None)  # An expert's gate and its up projection have one each.
    scales = weight.take_blocks(suffix, FLOATS + E8M0, shape, Scale(block).block)
    powers = scales.dtype.name in E8M0
    weight.activations, static = fp8_inputs(config)
    if static:
        weight.static = Grid(_static_scale(weight, shape[:-2]))

    def arrays() -> Arrays:
        scale = scales.load()
        return {"codes": codes.load(), "scale": scale.view(jnp.float8_e8m0fnu) if powers else scale}

    format = Format(element, Scale(block, "e8m0" if powers else scale_type_of(scales.dtype)))
    return weight.entry(format, Layout.identity(shape), weight.model_dtype, arrays)


def mxfp4_name(name: str) -> str | None:
    """The weight whose codes have this name."""
    return name.removesuffix("_blocks") if name.endswith("_blocks") else None


def describe_mxfp4(weight: PackedWeight, config: Mapping[str, Any]) -> Entry:
    """The float checkpoint holds experts as (experts, in, out), so the layout transposes them."""
    own = weight.name.removeprefix(weight.module)
    codes = weight.take(own + "_blocks", ("uint8",))
    if len(codes.shape) != 4 or codes.shape[-1] != 16:
        raise ValueError(f"its codes have shape {codes.shape}, not (experts, out, in / 32, 16)")
    experts, n, count, _ = codes.shape
    scales = weight.take(own + "_scales", E8M0, (experts, n, count))

    def arrays() -> Arrays:
        return {"codes": codes.load(), "scale": scales.load().view(jnp.float8_e8m0fnu)}

    layout = Layout.identity((experts, 32 * count, n)).transpose((0, 2, 1))
    return weight.entry(Format.parse("mxfp4"), layout, jnp.bfloat16, arrays)
