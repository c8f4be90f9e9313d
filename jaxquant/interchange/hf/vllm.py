"""What vLLM would not load, or would run in another way than we do.

The rules follow the source of vLLM 0.33: its choice of a scheme for each group of the config, and
its joining of siblings such as q, k and v into one matrix. A kernel may ask more of shapes or GPUs.
"""

from collections.abc import Iterator, Mapping

from jaxquant.interchange.hf import modules
from jaxquant.interchange.hf.settings import Record


def _kind(args: Record) -> str:
    """A short name for the numbers that arguments describe, whatever their blocks."""
    if args["type"] == "int":
        return f"{'' if args['symmetric'] else 'u'}int{args['num_bits']}"
    if args["strategy"] == "tensor_group":
        return "nvfp4"
    return f"{'mx' * ('scale_dtype' in args)}fp{args['num_bits']}"


def _scheme_problem(group: Record) -> str | None:
    weights, inputs = group["weights"], group["input_activations"]
    kind, strategy = _kind(weights), weights["strategy"]
    taken = inputs and _kind(inputs)
    scaling = inputs and (inputs["strategy"] if inputs["dynamic"] else "static")
    if group["format"] == "naive-quantized":
        return "it needs these integers packed, and transformers needs them unpacked. Keep floats"
    if kind == "nvfp4":
        return None if taken in (None, kind) else "it needs a=nvfp4, or float inputs"
    if kind.startswith("mx"):
        return None if taken == kind else f"it rounds the inputs to {kind} where the GPU can"
    if kind == "fp8" and strategy == "block":
        sizes = taken == kind and (*weights["block_structure"], inputs.get("group_size"))
        return None if sizes == (128, 128, 128) else "its tiles need w=fp8/128x128,a=fp8/128"
    if group["format"] != "pack-quantized":
        usual = taken is None or (taken.lstrip("u") == kind and scaling in ("token", "static"))
        if usual and strategy in ("channel", "tensor"):
            return None
        kind = kind.lstrip("u")
        return f"it needs w={kind} or {kind}/tensor, with inputs in {kind} by row or static"
    if strategy not in ("channel", "group"):
        return "it needs a scale for each row, or for each group within a row"
    if taken is None or (taken in ("int4", "int8") and scaling in ("token", "group")):
        return None
    return "it needs float inputs, or dynamic ones in int8 or int4 by row or group"


def problems(
    groups: Mapping[str, Record | None], scales: Mapping[str, Mapping[str, float]]
) -> Iterator[tuple[str, str]]:
    """Yields modules, each with what vLLM needs of it or does to it.

    Args:
        groups: Each module's group of the config. Float modules have None.
        scales: Each quantized module's tensors that have a single value, by their names within it.
    """
    firsts: dict[str, str] = {}
    for module, group in groups.items():
        if group and modules.is_embedding(module):
            yield module, "it loads no embedding that transformers loads quantized. Keep floats"
        elif group and (problem := _scheme_problem(group)):
            yield module, problem
        first = firsts.setdefault(modules.fused_name(module), module)
        if groups[first] != group:
            yield module, "it joins q, k and v, or gate and up, and needs one format for them"
        elif group and group["input_activations"]:
            # With fp8 inputs it rounds the weights again, to the largest of their scales.
            shared = ["weight_scale"] * (group["format"] == "float-quantized")
            for part in ("input_scale", "input_zero_point", *shared):
                if scales[first].get(part) != scales[module].get(part):
                    yield module, f"it joins q, k and v, or gate and up, under one {part}"
