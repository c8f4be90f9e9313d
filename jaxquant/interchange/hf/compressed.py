"""compressed-tensors' weights, both ways.

Its packed integers are our bit stream in 32-bit words, in excess 2**(bits − 1). Zero points are
signed, and packed in the same way down the rows.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant.formats import Format, Grid, Integer, QArray, blocks
from jaxquant.formats.layout import Layout
from jaxquant.interchange import bits
from jaxquant.interchange.checkpoint import Entry
from jaxquant.interchange.hf.arguments import Record, format_of, group_for, input_format
from jaxquant.interchange.hf.floats import E8M0
from jaxquant.interchange.hf.weights import (
    FLOATS,
    Arrays,
    PackedWeight,
    Shape,
    column_order,
    setting,
)
from jaxquant.interchange.tensors import scale_type_of

_LAYOUTS = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "mxfp8")),
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)


def weight_name(name: str) -> str | None:
    """The weight that a tensor of this name shows to be quantized."""
    return name.rpartition("_")[0] if name.endswith((".weight_scale", ".weight_packed")) else None


def check(config: Record) -> None:
    """Refuses what would change the model beyond its weights and their inputs."""
    sparsity = setting(config, "sparsity_config", {}, dict)
    setting(sparsity, "format", "dense", "dense")
    transforms = setting(setting(config, "transform_config", {}, dict), "config_groups", {}, dict)
    for name in transforms:
        for use in setting(setting(transforms, name, {}, dict), "apply", [], list):
            if not str(use.get("location")).startswith("weight_"):
                raise ValueError(
                    f"its transform {name!r} runs with the model, which ours would not"
                )


def beyond_plan(config: Record) -> str | None:
    """What the config rounds besides quantized weights and their inputs, which no plan follows."""
    if config.get("activation"):
        return "GPTQModel's setting 'activation' rounds inputs by recipes of its own"
    groups = setting(config, "config_groups", {}, dict)
    for name in groups:
        group = setting(groups, name, None, dict)
        weightless = group.get("input_activations") and not group.get("weights")
        if weightless or group.get("output_activations"):
            what = "the inputs of modules with no quantized weight" if weightless else "its outputs"
            return f"the group {name!r} rounds {what}"
    return None


def _inputs(weight: PackedWeight, args: Record) -> None:
    weight.activations = format = input_format(args)
    dynamic = setting(args, "dynamic", False, False, True, "local")
    if format.outer and dynamic is not True:
        weight.static = Grid(outer=weight.take_scalar(".input_global_scale"))
    elif not dynamic:
        zero = None
        if format.offset:
            zero = weight.take_scalar(".input_zero_point", ("int8", "int32"))
        weight.static = Grid(weight.take_scalar(".input_scale"), zero)
    if not format.offset:
        _no_zero_point(weight, ".input_zero_point")


def _no_zero_point(weight: PackedWeight, suffix: str) -> None:
    if weight.has(suffix) and weight.take(suffix, ()).load().astype(np.float32).any():
        raise ValueError(f"the config says symmetric, but {weight.module + suffix!r} is not zero")


def _codes(weight: PackedWeight, format: Format) -> tuple[Shape, Callable[[], np.ndarray]]:
    """The weight's shape, and a function that reads its codes in our packing."""
    width = format.bits
    if not format.integer:
        suffix, dtype = (".weight_packed", "uint8") if width == 4 else (".weight", "float8_e4m3fn")
        raw = weight.take_matrix(suffix, (dtype,), most=3)
        return (*raw.shape[:-1], raw.shape[-1] * 8 // width), raw.load
    if not weight.has(".weight_packed"):
        plain = weight.take_matrix(".weight", ("int8",), most=3)

        def packed() -> np.ndarray:
            codes = plain.load()
            if not -(2 ** (width - 1)) <= int(codes.min()) <= int(codes.max()) < 2 ** (width - 1):
                raise ValueError(f"its codes do not fit in the config's {width} bits")
            return codes if width == 8 else bits.pack(codes, width)

        return plain.shape, packed
    shape = tuple(weight.take(".weight_shape", ("int64", "int32"), (2,), (3,)).load().tolist())
    words = weight.take(".weight_packed", ("int32",), (*shape[:-1], -(-shape[-1] * width // 32)))
    return shape, lambda: bits.toggle_sign(words.load().view(np.uint8), width, shape[-1])


def _zero_points(weight: PackedWeight, format: Format, shape: Shape) -> Callable[[], np.ndarray]:
    block, suffix = format.blocks["scale"], ".weight_zero_point"
    if not weight.has(suffix) or weight.shards[weight.module + suffix].dtype != np.int32:
        return weight.take_blocks(suffix, ("int8",), shape, block).load
    *lead, rows, count = blocks.counts(shape, block)
    words = weight.take(suffix, ("int32",), (*lead, -(-rows * format.bits // 32), count))

    def read() -> np.ndarray:
        stream = np.ascontiguousarray(words.load().swapaxes(-1, -2)).view(np.uint8)
        zeros = bits.unpack(stream, format.bits, rows) - np.uint8(2 ** (format.bits - 1))
        return zeros.view(np.int8).swapaxes(-1, -2)

    return read


def describe(weight: PackedWeight, config: Record) -> Entry:
    group = group_for(config, weight.module)
    if group is None or not group.get("weights"):
        raise ValueError("it is quantized, but the config ignores it or has no group for it")
    setting(group if group.get("format") else config, "format", _LAYOUTS[0], *_LAYOUTS)
    args = setting(group, "weights", None, dict)
    format = format_of(args)
    assert format.scale is not None
    shape, codes = _codes(weight, format)
    readers, block = {"codes": codes}, format.scale.block
    types = {"e8m0": E8M0, "e4m3": ("float8_e4m3fn",)}.get(format.scale.dtype, FLOATS)
    scales = weight.take_blocks(".weight_scale", types, shape, block)
    readers["scale"], dtype = scales.load, scales.dtype if types == FLOATS else jnp.bfloat16
    if types == E8M0:
        readers["scale"] = lambda: scales.load().view(jnp.float8_e8m0fnu)
    elif types == FLOATS:
        scale = dataclasses.replace(format.scale, dtype=scale_type_of(dtype))
        format = dataclasses.replace(format, scale=scale)
    if format.outer:
        outer = weight.take_blocks(".weight_global_scale", FLOATS, shape, format.outer)
        readers["outer"] = lambda: outer.load().astype(np.float32)
    if format.offset:
        readers["offset"] = _zero_points(weight, format, shape)
    else:
        _no_zero_point(weight, ".weight_zero_point")
    if weight.has(".weight_g_idx") or args.get("actorder") in (True, "group", "dynamic"):
        groups = weight.take(".weight_g_idx", ("int32", "int64"), shape[-1:])
        if (groups.load() != -1).any():
            format = dataclasses.replace(format, permuted=True)
            readers["order"] = lambda: column_order(groups.load(), block[-1] or shape[-1])
    if group.get("input_activations"):
        _inputs(weight, setting(group, "input_activations", None, dict))

    def arrays() -> Arrays:
        parts = {name: read() for name, read in readers.items()}
        if format.permuted:
            parts["codes"] = _gathered(parts["codes"], format.bits, parts["order"])
        return parts

    return weight.entry(format, Layout.identity(shape), dtype, arrays)


def _gathered(codes: np.ndarray, width: int, order: np.ndarray) -> np.ndarray:
    def convert(rows: slice) -> Arrays:
        return {"codes": bits.pack(bits.unpack(codes[rows], width, len(order))[:, order], width)}

    return bits.by_rows(convert, len(codes), len(order))["codes"]


def _words(stream: np.ndarray) -> np.ndarray:
    return np.pad(stream, [(0, 0), (0, -stream.shape[1] % 4)]).copy().view("<i4")


def layout_name(weights: Record, inputs: Record | None) -> str:
    """The config's name for the way in which such weights are stored."""
    if weights["type"] == "int":
        if not inputs or (inputs["type"], inputs["num_bits"], weights["num_bits"]) != ("int", 8, 8):
            return "pack-quantized"
        # vLLM's one kernel for groups or the weights' zero points is for packed codes and
        # dynamic inputs.
        special = not weights["symmetric"] or "group" in (weights["strategy"], inputs["strategy"])
        return "pack-quantized" if special and inputs["dynamic"] else "int-quantized"
    if weights["num_bits"] == 4:
        return "nvfp4-pack-quantized" if weights["group_size"] == 16 else "mxfp4-pack-quantized"
    return "mxfp8-quantized" if "scale_dtype" in weights else "float-quantized"


def _integers(q: QArray, integer: Integer, args: Record, packed: bool) -> Arrays:
    width, k, middle = integer.bits, q.shape[1], np.uint8(2 ** (integer.bits - 1))
    codes, parts = q.codes.view(np.uint8), {}
    if q.format.permuted:
        back = np.argsort(q.order.ravel())
        codes = _gathered(codes, width, back)
        parts["weight_g_idx"] = (back // args["group_size"]).astype(np.int32)
    # Unsigned codes are in excess already.
    codes = bits.toggle_sign(codes, width, k) if integer.signed == packed else codes
    if packed:
        parts |= {"weight_packed": _words(codes), "weight_shape": np.array(q.shape, np.int64)}
    else:
        spare = 8 - width
        parts["weight"] = (bits.unpack(codes, width, k) << spare).view(np.int8) >> spare
    if q.format.offset:
        zeros = q.offset.view(np.uint8) + middle * integer.signed
        if packed and args["strategy"] in ("group", "channel"):
            parts["weight_zero_point"] = _words(bits.pack(zeros.T, width)).T
        else:
            parts["weight_zero_point"] = (zeros - middle).view(np.int8)
    return parts


def weight_tensors(q: QArray, args: Record, layout: str) -> Arrays:
    """A matrix's raw tensors, by their names within its module."""
    scale = q.scale.view(np.uint8) if args.get("scale_dtype") == "torch.uint8" else q.scale
    parts = {"weight_scale": scale}
    if q.format.integer:
        parts |= _integers(q, q.format.integer, args, layout == "pack-quantized")
    elif q.format.bits == 4:
        parts["weight_packed"] = q.codes
    else:
        parts["weight"] = q.codes.view(jnp.float8_e4m3fn)
    if q.format.outer:
        parts["weight_global_scale"] = _divisor(q.outer, q.format)
    if args["strategy"] == "tensor":
        shared = parts.keys() & {"weight_scale", "weight_zero_point"}
        parts |= {name: parts[name].reshape(1) for name in shared}
    return parts


def _divisor(outer: np.ndarray, format: Format) -> np.ndarray:
    outer = np.asarray(outer, np.float32).reshape(1)
    return outer if format.divided else 1 / np.maximum(outer, np.finfo(np.float32).tiny)


def input_tensors(format: Format, static: Grid) -> Mapping[str, Any]:
    """The raw tensors of a module's static input scales."""
    if static.outer is not None:
        return {"input_global_scale": _divisor(static.outer, format)}
    parts = {"input_scale": np.asarray(static.scale, np.float32).reshape(1)}
    if format.offset and format.integer:
        zero = np.asarray(0 if static.offset is None else static.offset, np.int32).reshape(1)
        zero -= 0 if format.integer.signed else 2 ** (format.bits - 1)
        parts["input_zero_point"] = zero.astype(np.int8)
    return parts
