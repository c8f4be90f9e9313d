"""Writes a compressed-tensors checkpoint, or a plain one, one shard at a time."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant._util import files, progress
from jaxquant._util.warnings import warn
from jaxquant.formats import Format, Grid, QArray, tensorfile
from jaxquant.interchange import checkpoint
from jaxquant.interchange.checkpoint import as_matrix, as_tensor, blaming, in_shards
from jaxquant.interchange.hf import compressed, methods, modules
from jaxquant.interchange.hf.reading import OWN_CONFIGS, Folder, pattern_for
from jaxquant.interchange.hf.settings import SETTINGS, Record, settings_in
from jaxquant.interchange.hf.weights import INDEX, SINGLE, Arrays
from jaxquant.plan import Plan, Precision

_FP8_CACHE = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
_WHOLE_ROWS = ("channel", "tensor")


def _without_settings(config: Record) -> dict[str, Any]:
    return {
        key: _without_settings(x) if key.endswith("_config") and isinstance(x, Mapping) else x
        for key, x in config.items()
        if not (key in SETTINGS and isinstance(x, Mapping | None))
    }


def _input_arguments(format: Format, static: Grid | None, k: int) -> Record:
    args = compressed.arguments_of(format, k, inputs=True)
    if static and any(np.size(x) != 1 for x in static.arrays().values()):
        raise ValueError("its inputs have static scales for each block, not one in all.")
    if static and not format.outer:
        return args | {"strategy": "tensor", "group_size": None}
    if format.outer and not static:
        raise ValueError(f"its inputs in {format} need a static outer scale: calibrate.")
    if (theirs := compressed.with_tools_rule(format, k)) != format:
        raise ValueError(
            f"compressed-tensors cannot record how {format} chooses the scales of its inputs, and "
            f"would run another rule. Give the plan a={theirs}."
        )
    return args | {"dynamic": "local" if static else True}


class _Converter:
    """Turns tensors into raw ones, and gathers the config that describes them.

    Attributes:
        groups: Each matrix's module, with its group of the config, or None if it holds floats.
        scalars: Each quantized module's tensors that have a single value.
        unused: The plan's static scales that no weight has taken yet.
    """

    def __init__(self, config: Record, plan: Plan | None) -> None:
        self.config, self.plan, self.old = config, plan, settings_in(config)
        self.unused = dict(plan.statics) if plan else {}
        self.sites = {site.rpartition(":")[2].replace("/", "."): site for site in self.unused}
        self.groups: dict[str, Record | None] = {}
        self.scalars: dict[str, dict[str, float]] = {}
        self.global_scales: dict[tuple[str, str], tuple[str, float]] = {}
        self.cache: Record | None = None

    def _planned_inputs(self, plan: Plan, name: str) -> tuple[Format | None, Grid | None]:
        site = self.sites.get(name, f":{name}")
        entry = self.unused.pop(site if site in self.unused else pattern_for(name), None)
        if (precision := plan.precision_at(site)) is None:
            return None, None
        if precision.smooth or precision.rotate:
            raise ValueError(
                "the plan smooths or rotates its inputs, which a checkpoint cannot record. Drop "
                "+smooth and +rotate."
            )
        format = precision.activations if precision.stored else precision.formats[1]
        return format, (entry.static.lhs or entry.static.rhs) if entry else None

    def _inputs_of(self, module: str) -> tuple[Format | None, Grid | None]:
        if self.plan:
            return self._planned_inputs(self.plan, f"{module}.weight")
        format, static = None, False
        if args := (compressed.group_for(self.old, module) or {}).get("input_activations"):
            format, static = compressed.input_format(args), args.get("dynamic") is not True
        elif self.old.get("quant_method") == "fp8" and "weight_scale_semantics" not in self.old:
            format, static = methods.fp8_inputs(self.old)
        if static:
            raise ValueError(
                "the config gives it static input scales, which a plan holds. Pass plan=, or drop "
                "the config's quantization_config."
            )
        if beyond := compressed.beyond_plan(self.old):
            raise ValueError(f"{beyond}, which would be lost. To leave that out, pass plan=.")
        return format, None

    def _check_loadable(self, module: str) -> None:
        if modules.is_conv1d(self.config, module):
            raise ValueError(
                "its module is a Conv1D, which compressed-tensors cannot load quantized. Keep it "
                "as floats, or store the model with jq.save."
            )
        if modules.is_tied(self.config, module):
            raise ValueError(
                "transformers cannot tie an embedding to a head if either is quantized. Keep it as "
                "floats, or set the config's tie_word_embeddings to False and give each its own "
                "tensor."
            )

    def _check_shared(self, module: str, parts: Arrays) -> None:
        for part in sorted(parts.keys() & {"weight_global_scale", "input_global_scale"}):
            key, value = (modules.fused_name(module), part), parts[part].item()
            other, theirs = self.global_scales.setdefault(key, (module, value))
            if theirs != value:
                raise ValueError(
                    f"its {part} is {value:.9g}, and that of {other!r} is {theirs:.9g}. vLLM joins "
                    "them and takes the larger for both, which ruins the model. Prepare them "
                    "together, with quantize_weights or gptq, so that they share one."
                )

    def _quantized(self, name: str, q: QArray) -> Arrays:
        if not name.endswith(".weight") or q.ndim != 2:
            raise ValueError(
                f"it is {q}, but only matrices named MODULE.weight can be quantized. Give each "
                "layer or expert its own name, or dequantize it."
            )
        module, k = name.removesuffix(".weight"), q.shape[1]
        self._check_loadable(module)
        q = as_matrix(q)
        weights = compressed.arguments_of(q.format, k)
        format, static = (None, None) if modules.is_embedding(module) else self._inputs_of(module)
        inputs = _input_arguments(format, static, k) if format else None
        layout = compressed.layout_name(weights, inputs)
        if "pack" in layout and modules.needs_weight(self.config, module):
            if not q.format.integer:
                raise ValueError(
                    f"transformers cannot load this module in {q.format}, since it looks for a "
                    "weight that is not packed. Use an integer format or fp8."
                )
            layout = "naive-quantized"
        self.groups[module] = {"weights": weights, "input_activations": inputs, "format": layout}
        parts = compressed.input_tensors(format, static) if format and static else {}
        parts |= compressed.weight_tensors(q, weights, layout)
        self._check_shared(module, parts)
        self.scalars[module] = {part: x.item() for part, x in parts.items() if x.size == 1}
        return {f"{module}.{part}": x for part, x in parts.items()}

    def raw(self, name: str, tensor: object) -> Arrays:
        if isinstance(x := as_tensor(tensor), QArray):
            return self._quantized(name, x)
        if x.dtype not in tensorfile.CODES:
            raise ValueError(f"safetensors has no type for {x.dtype}. Cast it.")
        if name.endswith(".weight") and x.ndim == 2:
            self.groups[name.removesuffix(".weight")] = None
        if name.endswith(".k_scale"):
            usual = _FP8_CACHE | {"strategy": "tensor" if x.size == 1 else "attn_head"}
            self.cache = self.old.get("kv_cache_scheme") or usual
        return {name: np.asarray(x)}

    def _check_experts(self, largest: Record) -> None:
        """Refuses experts that transformers would misread: it decodes them all by one group."""
        experts = [module for module in self.groups if modules.is_stacked(self.config, module)]
        if not experts:
            return
        module, own = experts[0], self.groups[experts[0]]
        # That group is their own, or the largest one if they hold floats.
        weights, layout = (own or largest).get("weights", {}), (own or largest).get("format")
        fp8 = layout == "float-quantized" and (not own or weights["strategy"] in _WHOLE_ROWS)
        packed = own and layout in ("pack-quantized", "mxfp4-pack-quantized")
        if others := [other for other in experts if self.groups[other] != own]:
            cause = f"differs in format from {others[0]!r}"
        elif not (fp8 or (packed and weights["symmetric"])):
            cause = (
                "has a format that it cannot stack" if own else "is float among quantized layers"
            )
        elif own and own["input_activations"]:
            cause = "has rounded inputs, which it would leave as floats"
        else:
            return
        raise ValueError(
            f"transformers stacks the experts as it loads them, and {module!r} {cause}. Give all "
            "experts one format, with float inputs: integers with no zero point, as int4/32, or "
            "fp8 by row or tensor, or mxfp4."
        )

    def finished_config(self) -> dict[str, Any]:
        if self.unused:
            raise ValueError(
                f"the plan's static scales for {min(self.unused)!r} belong to no quantized "
                "weight. Calibrate with the weights under the names that they are written by."
            )
        config = _without_settings(self.config)
        if not self.scalars and not self.cache:
            return config
        members: dict[str, list[str]] = {}
        for module in self.scalars:
            # transformers renames GPT-NeoX's head.
            names = [module, "lm_head"] if module == "embed_out" else [module]
            members.setdefault(json.dumps(self.groups[module]), []).extend(names)
        quantized = [module for own in members.values() for module in own]
        every = {*quantized, *self.groups}
        if router := next((m for m in quantized if modules.is_router(m, every)), None):
            raise ValueError(
                f"{router!r} is a router, which is no linear layer in transformers and cannot be "
                "loaded quantized. Keep it as floats."
            )
        groups: list[dict[str, Any]] = []
        for text, own in sorted(members.items(), key=lambda item: -len(item[1])):
            # Names are matched before classes, so the largest group can take all that are left.
            named = own if groups else [m for m in own if modules.needs_name(m)]
            targets = modules.targets(named, every - {*named})
            groups.append({"targets": ["Linear"] * (named != own) + targets} | json.loads(text))
        self._check_experts(groups[0] if groups else {})
        if found := {why: m for m, why in modules.vllm_problems(self.groups, self.scalars)}:
            reasons = "".join(f" For {module!r}, {problem}." for problem, module in found.items())
            warn(f"This folder is for transformers alone: vLLM would refuse or change it.{reasons}")
        if any("actorder" in group["weights"] for group in groups):
            warn("Recent releases of compressed-tensors refuse permuted weights, as 0.21 does.")
        plain = self.groups.keys() - self.scalars
        layouts = {group["format"] for group in groups} or {"dense"}
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
            "ignore": modules.ignore(plain, quantized, self.old.get("ignore") or ()),
            "kv_cache_scheme": self.cache,
        }
        return config


def _write_shards(draft: Path, weights: Iterator[Arrays], limit: float) -> None:
    shards: list[dict[str, int]] = []
    for held in in_shards(weights, lambda parts: sum(x.nbytes for x in parts.values()), limit):
        tensors = {name: x for parts in held for name, x in parts.items()}
        tensorfile.write(draft / str(len(shards)), tensors, {"format": "pt"})
        shards.append({name: x.nbytes for name, x in tensors.items()})
        del held, tensors  # Before the next shard is gathered.
    places: dict[str, str] = {}
    for i, names in enumerate(shards):
        name = f"model-{i + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE
        (draft / str(i)).rename(draft / name)
        places |= dict.fromkeys(names, name)
    if len(shards) > 1:
        total = sum(sum(sizes.values()) for sizes in shards)
        _write_json(draft / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _write_json(path: Path, record: Record) -> None:
    path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def is_stale(name: str) -> bool:
    """Whether a file belongs to the model that is replaced. Variants, as `model.fp16…`, do not."""
    shard = re.fullmatch(r"model-\d{5}-of-\d{5}\.safetensors", name)
    return bool(shard) or name in (SINGLE, INDEX, *OWN_CONFIGS)


def write(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    config: Mapping[str, Any],
    *,
    plan: "Precision | None" = None,
    max_shard_bytes: float = 5e9,
) -> None:
    """Writes tensors as they are, with no rounding, as a compressed-tensors checkpoint.

    With no `QArray` among them it is a plain one. Nothing in `folder` changes until all is written.

    Args:
        folder: Where to write. Other files in it, such as a tokenizer's, stay.
        tensors: `QArray`s of shape (out, in) and plain arrays, under the float checkpoint's names.
        config: The model's config.json. Its `quantization_config` is made anew.
        plan: How each weight's inputs are rounded, with any static scales. By default that of a
            folder that `read` gave as `tensors`, else what `config` says, else not at all.
        max_shard_bytes: The size of a shard, which is also how much is held in memory.

    Raises:
        ValueError: If the format cannot hold a tensor. It names the nearest that it can hold.
            Also if transformers would not load the folder with these values.

    Warns:
        UserWarning: If transformers loads the folder, but vLLM would refuse it or change it.
    """
    checkpoint.check_arguments(folder, tensors, config, "config", max_shard_bytes)
    json.dumps(dict(config))  # Fails before the long part.
    plan = tensors.plan if plan is None and isinstance(tensors, Folder) else plan
    converter, folder = _Converter(config, None if plan is None else Plan(plan)), Path(folder)

    def converted() -> Iterator[Arrays]:
        seen: set[str] = set()
        with progress.bar(f"writing {folder.name}", len(tensors)) as advance:
            for name, x in tensors.items():
                with blaming("write", folder, name):
                    parts = converter.raw(name, x)
                    if clash := seen & parts.keys():
                        raise ValueError(f"it needs the name {min(clash)!r}, which is taken.")
                seen |= parts.keys()
                yield parts
                advance()

    folder.resolve().parent.mkdir(parents=True, exist_ok=True)
    with files.replacing_in(folder.resolve(), is_stale) as draft:
        _write_shards(draft, converted(), max_shard_bytes)
        with blaming("write", folder):
            _write_json(draft / "config.json", converter.finished_config())
