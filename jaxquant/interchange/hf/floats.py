"""The methods "fp8" (DeepSeek, Qwen) and "mxfp4" (gpt-oss), whose codes are stored as ours are."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from jaxquant.formats import Float, Format, Grid, Scale
from jaxquant.formats.format import TENSOR
from jaxquant.formats.layout import Layout
from jaxquant.interchange.checkpoint import Entry
from jaxquant.interchange.hf.weights import FLOATS, Arrays, Weight, setting, tile
from jaxquant.interchange.tensors import scale_type_of

E8M0 = ("uint8", "float8_e8m0fnu")


def fp8_name(name: str) -> str | None:
    """The weight that a scale of this name belongs to."""
    return name.rpartition("_scale")[0] if name.endswith(("_scale_inv", ".weight_scale")) else None


def _fp8_inputs(weight: Weight, config: Mapping[str, Any], length: int | None) -> None:
    if setting(config, "activation_scheme", "dynamic", "dynamic", "static") == "static":
        own = ".activation_scale" if weight.has(".activation_scale") else ".input_scale"
        weight.activations = Format.parse("fp8/tensor")
        weight.static = Grid(weight.take_scalar(own))
    elif length is None:
        weight.activations = Format.parse("fp8/tensor")
    else:
        powers = setting(config, "scale_fmt", "float", "float", "ue8m0") == "ue8m0"
        weight.activations = Format.parse(f"fp8/{length}" + ":scale(e8m0):rceil" * powers)


def describe_fp8(weight: Weight, config: Mapping[str, Any]) -> Entry:
    setting(config, "fmt", "e4m3", "e4m3")
    own, sizes = weight.name.removeprefix(weight.module), config.get("weight_block_size")
    block = TENSOR if sizes is None else tile(sizes, "weight_block_size")
    codes = weight.take_matrix(own, ("float8_e4m3fn",), most=3)
    # Despite its name, scale_inv is what the codes are multiplied by.
    suffix = own + ("_scale_inv" if weight.has(own + "_scale_inv") else "_scale")
    scales = weight.take_blocks(suffix, FLOATS + E8M0, codes.shape, Scale(block).block)
    powers = scales.dtype.name in E8M0
    _fp8_inputs(weight, config, block[1])

    def arrays() -> Arrays:
        scale = scales.read()
        return {"codes": codes.read(), "scale": scale.view(jnp.float8_e8m0fnu) if powers else scale}

    format = Format(Float(4, 3), Scale(block, "e8m0" if powers else scale_type_of(scales.dtype)))
    return weight.entry(format, Layout.identity(codes.shape), weight.model_dtype, arrays)


def mxfp4_name(name: str) -> str | None:
    """The weight whose codes have this name."""
    return name.removesuffix("_blocks") if name.endswith("_blocks") else None


def describe_mxfp4(weight: Weight, config: Mapping[str, Any]) -> Entry:
    """The float checkpoint holds experts as (experts, in, out), so the layout transposes them."""
    own = weight.name.removeprefix(weight.module)
    codes = weight.take(own + "_blocks", ("uint8",))
    if len(codes.shape) != 4 or codes.shape[-1] != 16:
        raise ValueError(f"its codes have shape {codes.shape}, not (experts, out, in / 32, 16)")
    experts, n, count, _ = codes.shape
    scales = weight.take(own + "_scales", E8M0, (experts, n, count))

    def arrays() -> Arrays:
        return {"codes": codes.read(), "scale": scales.read().view(jnp.float8_e8m0fnu)}

    layout = Layout.identity((experts, 32 * count, n)).transpose((0, 2, 1))
    return weight.entry(Format.parse("mxfp4"), layout, jnp.bfloat16, arrays)
