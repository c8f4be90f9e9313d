"""compressed-tensors' config: which group a module is in, and its arguments as a `Format`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jaxquant.formats import Codebook, Float, Format, Integer, Offset, Scale
from jaxquant.formats.format import ROW, TENSOR, Block
from jaxquant.interchange.hf.modules import is_embedding, unwrapped
from jaxquant.interchange.hf.weights import matches, setting, tile

Record = Mapping[str, Any]
_STRATEGIES = ("tensor", "channel", "token", "group", "tensor_group", "block")
# The package has no floor under NVFP4's scales, but only rounding would notice ours.
NVFP4 = Format.parse("nvfp4:divided")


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
        return strategy, tile(args.get("block_structure"), "block_structure")
    return strategy, (1, size) if "group" in strategy else TENSOR if strategy == "tensor" else ROW


def format_of(args: Record) -> Format:
    """The format that some arguments describe. Its scales are float32, unless they have 8 bits."""
    strategy, block = _block(args)
    if setting(args, "type", "int", "int", "float") == "int":
        width = setting(args, "num_bits", 8, *range(2, 9))
        if setting(args, "symmetric", True, bool):
            return Format(Integer(width, narrow=True), Scale(block))
        return Format(Integer(width), Scale(block), Offset())
    setting(args, "symmetric", True, True)
    element = Float(2, 1) if setting(args, "num_bits", 8, 4, 8) == 4 else Float(4, 3)
    if strategy == "tensor_group":
        scale = dataclasses.replace(NVFP4.scale or Scale(), block=block)
        return dataclasses.replace(NVFP4, element=element, scale=scale)
    powers = element.bits == 4 or args.get("scale_dtype") == "torch.uint8"
    return Format(element, Scale(block, "e8m0" if powers else "f32"))


def input_format(args: Record) -> Format:
    """As `format_of`, with the rounding that inputs get."""
    format = format_of(args)
    scale, integer = format.scale or Scale(), format.integer
    if scale.dtype == "e8m0":
        scale = dataclasses.replace(scale, rule="even" if format.bits == 4 else "rceil")
    if integer and not args.get("dynamic"):  # A static scale lets values reach the lowest code.
        format = dataclasses.replace(format, element=Integer(integer.bits))
    return dataclasses.replace(format, scale=dataclasses.replace(scale, minimum=0))


def check_input_rule(format: Format, args: Record) -> None:
    """Refuses inputs whose scales the tools would choose in another way: `args` has no rule."""
    ours, theirs = format.scale, input_format(args).scale
    if ours and theirs and (ours.rule, ours.dtype) != (theirs.rule, theirs.dtype):
        scale = dataclasses.replace(ours, rule=theirs.rule, dtype=theirs.dtype)
        raise ValueError(
            f"compressed-tensors cannot record how {format} chooses the scales of its inputs, and "
            f"would run another rule. Give the plan a={dataclasses.replace(format, scale=scale)}."
        )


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
