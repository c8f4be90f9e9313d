"""Reads and writes the config groups and the weights of compressed-tensors checkpoints.

*Arguments* are a group's settings for its weights or inputs. Packed integers are our bit stream in
32-bit words, plus 2**(bits − 1). Zero points are signed, and packed likewise down the rows.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant._util.types import Shape
from jaxquant.formats import Codebook, Float, Format, Grid, Integer, Offset, QArray, Scale, blocks
from jaxquant.formats.format import ROW, TENSOR, Block
from jaxquant.formats.scales import FLOAT_TYPES
from jaxquant.interchange import bits
from jaxquant.interchange.checkpoint import Entry
from jaxquant.interchange.hf.methods import E8M0, column_order
from jaxquant.interchange.hf.modules import is_embedding, unwrapped
from jaxquant.interchange.hf.settings import FLOATS, Record, matches, setting, tile
from jaxquant.interchange.hf.weights import Arrays, PackedWeight, Read, rescaled

_LAYOUTS = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "mxfp8")),
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)
_STRATEGIES = ("tensor", "channel", "token", "group", "tensor_group", "block")
# compressed-tensors has no minimum for NVFP4's scales. Ours affects only fitting, not decoding.
NVFP4 = Format.parse("nvfp4:divided")


def check(config: Record) -> None:
    """Raises `ValueError` for sparse storage, or for transforms that must run with the model."""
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
    """Describes any rounding in the config that a plan cannot follow, such as that of outputs."""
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


def _names(target: Any, module: str) -> bool:
    target = str(target)
    return matches(target[3:], module) if target.startswith("re:") else target == module


def group_for(config: Record, module: str) -> Record | None:
    """The group that targets a module: by its name, else by a pattern, else by its class."""
    if any(_names(target, module) for target in setting(config, "ignore", [], list)):
        return None
    groups = setting(config, "config_groups", {}, dict)
    targets = {
        str(target): groups[key]
        for key in groups
        for target in setting(setting(groups, key, None, dict), "targets", [], list)
    }
    if module in targets:
        return targets[module]
    patterns = sorted(target for target in targets if target.startswith("re:"))
    found = [target for target in patterns if _names(target, module)]
    own = unwrapped(module)
    named = (target for target in targets if target.endswith(own[-1]))
    found += [target for target in named if unwrapped(target) == own]
    classes = [target for target in targets if target.isidentifier() and target[0].isupper()]
    usual = "Embedding" if is_embedding(module) else "Linear"
    found += [usual] if usual in classes else classes
    return targets[found[0]] if found else None


def _block(args: Record) -> tuple[str, Block]:
    size = setting(args, "group_size", 0, int)
    usual = "group" if size > 0 else "channel" if size else "tensor"
    strategy = setting(args, "strategy", usual, *_STRATEGIES)
    if strategy == "block":
        return strategy, tile(args, "block_structure")
    return strategy, (1, size) if "group" in strategy else TENSOR if strategy == "tensor" else ROW


def format_of(args: Record) -> Format:
    """The format that a group's arguments describe. Its scales are float32 unless 8 bits wide."""
    strategy, block = _block(args)
    if setting(args, "type", "int", "int", "float") == "int":
        width = setting(args, "num_bits", 8, *range(2, 9))
        if setting(args, "symmetric", True, bool):
            return Format(Integer(width, narrow=True), Scale(block))
        return Format(Integer(width), Scale(block), Offset())
    setting(args, "symmetric", True, True)
    element = Float(2, 1) if setting(args, "num_bits", 8, 4, 8) == 4 else Float(4, 3)
    if strategy == "tensor_group":
        return dataclasses.replace(rescaled(NVFP4, block=block), element=element)
    powers = element.bits == 4 or args.get("scale_dtype") == "torch.uint8"
    return Format(element, Scale(block, "e8m0" if powers else "f32"))


def input_format(args: Record) -> Format:
    """As `format_of`, with the scale rule and code range that compressed-tensors gives inputs."""
    format = rescaled(format_of(args), minimum=0)
    if format.scale and format.scale.dtype == "e8m0":
        return rescaled(format, rule="even" if format.bits == 4 else "rceil")
    if format.integer and not args.get("dynamic"):
        # A static scale lets values reach the lowest code.
        return dataclasses.replace(format, element=Integer(format.bits))
    return format


def with_tools_rule(format: Format, k: int) -> Format:
    """`format` with the scale rule that compressed-tensors uses for inputs. Configs state none."""
    theirs = input_format(arguments_of(format, k, inputs=True)).scale or Scale()
    return rescaled(format, rule=theirs.rule, dtype=theirs.dtype)


def _nearest(format: Format, k: int | None) -> str:
    size = format.blocks.get("scale", ROW)[-1]
    size = size and math.gcd(size, k or size)
    block = f"/{size}" if size and size >= 16 else ""
    if isinstance(format.element, Float) and format.bits <= 8:
        blocked = format.bits <= 4 and not (k or 16) % 16
        return ("mxfp4" if size == 32 else "nvfp4") if blocked else "fp8"
    kind = "uint" if format.offset or isinstance(format.element, Codebook) else "int"
    return f"{kind}{min(max(format.bits, 2), 8)}{block}"


def _type_of(format: Format) -> dict[str, Any] | None:
    element, scale, offset = format.element, format.scale, format.offset
    if scale is None or len(scale.block) > 2:
        return None
    args: dict[str, Any] = {"num_bits": format.bits, "type": "float", "symmetric": not offset}
    plain = scale.dtype in ("f32", "f16", "bf16") and not format.outer
    if isinstance(element, Integer):
        whole = plain and 2 <= element.bits <= 8 and not (element.mapping or element.point)
        held = offset == Offset() or (offset is None and element.signed)
        return args | {"type": "int"} if whole and held else None
    if offset or element not in (Float(2, 1), Float(4, 3)):
        return None
    if (scale.dtype, scale.block) == ("e8m0", (1, 32)):
        return args | {"scale_dtype": "torch.uint8"}
    if (format.bits, scale.dtype, scale.block, format.outer) == (4, "e4m3", (1, 16), TENSOR):
        return args | {"scale_dtype": "torch.float8_e4m3fn"}
    return args if plain and format.bits == 8 else None


def arguments_of(format: Format, k: int, inputs: bool = False) -> dict[str, Any]:
    """The inverse of `format_of`, or `ValueError` with the nearest format that has one."""
    args, (rows, size) = _type_of(format), format.blocks.get("scale", ROW)[-2:]
    if args and rows == 1 and (size is None or (size >= k and "scale_dtype" not in args)):
        args |= {"strategy": "token" if inputs else "channel"}
    elif args and rows == 1 and size and k % size == 0:
        args |= {"strategy": "tensor_group" if format.outer else "group", "group_size": size}
    elif args and (rows, size) == TENSOR:
        args |= {"strategy": "tensor"}
    elif args and rows and rows > 1 and size and not inputs:
        args |= {"strategy": "block", "block_structure": [rows, size]}
    if args and format.permuted:
        grouped = args.get("strategy") == "group" and args["type"] == "int" and not inputs
        args = args | {"actorder": "group"} if grouped else None
    if not args or "strategy" not in args:
        what = "its inputs in " * inputs + str(format) + f" for rows of {k}" * bool(args)
        raise ValueError(
            f"compressed-tensors cannot hold {what}. The nearest format that it can hold is "
            f"{_nearest(format, k)}."
        )
    return args | {"dynamic": False}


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


def _codes(weight: PackedWeight, format: Format) -> tuple[Shape, Read]:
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


def _zero_points(weight: PackedWeight, format: Format, shape: Shape) -> Read:
    block, suffix = format.blocks["scale"], ".weight_zero_point"
    if not weight.has(suffix) or weight.raw[weight.module + suffix].dtype != np.int32:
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
    parts, block = {"codes": codes}, format.scale.block
    types = {"e8m0": E8M0, "e4m3": ("float8_e4m3fn",)}.get(format.scale.dtype, FLOATS)
    scale, parts["scale"] = weight.take_scales(".weight_scale", types, shape, block)
    dtype = FLOAT_TYPES[scale.dtype] if types == FLOATS else jnp.bfloat16
    format = dataclasses.replace(format, scale=scale) if types == FLOATS else format
    if format.outer:
        outer = weight.take_blocks(".weight_global_scale", FLOATS, shape, format.outer)
        parts["outer"] = lambda: outer.load().astype(np.float32)
    if format.offset:
        parts["offset"] = _zero_points(weight, format, shape)
    else:
        _no_zero_point(weight, ".weight_zero_point")
    if weight.has(".weight_g_idx") or args.get("actorder") in (True, "group", "dynamic"):
        groups = weight.take(".weight_g_idx", ("int32", "int64"), shape[-1:])
        if (groups.load() != -1).any():
            format = dataclasses.replace(format, permuted=True)
            parts["order"] = lambda: column_order(groups.load(), block[-1] or shape[-1])
            parts["codes"] = lambda: bits.gathered(codes(), format.bits, parts["order"]())
    if group.get("input_activations"):
        _inputs(weight, setting(group, "input_activations", None, dict))
    weight.transposed = False  # This method makes no linear layer of a `Conv1D`.
    return weight.entry(format, shape, dtype, **parts)


def _words(stream: np.ndarray) -> np.ndarray:
    return np.pad(stream, [(0, 0), (0, -stream.shape[1] % 4)]).copy().view("<i4")


def layout_name(weights: Record, inputs: Record | None) -> str:
    """The config's "format" for weights and inputs with these arguments, as "pack-quantized"."""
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
        codes = bits.gathered(codes, width, back)
        parts["weight_g_idx"] = (back // args["group_size"]).astype(np.int32)
    # Unsigned codes are offset binary already.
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


def input_tensors(format: Format, static: Grid) -> Arrays:
    """The raw tensors of a module's static input scales."""
    if static.outer is not None:
        return {"input_global_scale": _divisor(static.outer, format)}
    parts = {"input_scale": np.asarray(static.scale, np.float32).reshape(1)}
    if format.offset and format.integer:
        zero = np.asarray(0 if static.offset is None else static.offset, np.int32).reshape(1)
        zero -= 0 if format.integer.signed else 2 ** (format.bits - 1)
        parts["input_zero_point"] = zero.astype(np.int8)
    return parts
