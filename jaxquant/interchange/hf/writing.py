"""Writes a compressed-tensors checkpoint, or a plain one, one shard at a time."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant import files, progress
from jaxquant.formats import Float, Format, Grid, QArray, tensorfile
from jaxquant.interchange.checkpoint import as_array, as_matrix, blaming, check_arguments
from jaxquant.interchange.hf import compressed
from jaxquant.interchange.hf.arguments import arguments_of, group_for, input_format, is_embedding
from jaxquant.interchange.hf.plans import Inputs
from jaxquant.interchange.hf.reading import OWN_CONFIGS, Folder
from jaxquant.interchange.hf.shards import INDEX, SINGLE
from jaxquant.interchange.hf.weights import Arrays
from jaxquant.notices import warn
from jaxquant.plan import Plan, Precision

_FP8_CACHE = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}


class _Converter:
    """Turns tensors into raw ones, and gathers the config that describes them."""

    def __init__(self, config: Mapping[str, Any], plan: Plan | None) -> None:
        self.config, self.inputs = config, plan and Inputs(plan)
        self.old = config.get("quantization_config") or {}
        self.groups: dict[str, list[str]] = {}
        self.floats: list[str] = []
        self.cache: dict[str, Any] | None = None

    def _inputs_of(self, module: str) -> tuple[Format | None, Grid | None]:
        if self.inputs:
            return self.inputs.of(f"{module}.weight")
        args = (group_for(self.old, module) or {}).get("input_activations")
        if args and args.get("dynamic") is not True:
            raise ValueError(
                "the config gives it static input scales, which a plan holds. Pass plan=, or drop "
                "the config's quantization_config."
            )
        return input_format(args) if args else None, None

    def _quantized(self, name: str, q: QArray) -> Arrays:
        if not name.endswith(".weight") or q.ndim != 2:
            raise ValueError(
                f"it is {q}, but only matrices named MODULE.weight can be quantized. Give each "
                "layer or expert its own name, or dequantize it."
            )
        module, k = name.removesuffix(".weight"), q.shape[1]
        q = as_matrix(q)
        weights, inputs, parts = arguments_of(q.format, k), None, Arrays()
        format, static = (None, None) if is_embedding(module) else self._inputs_of(module)
        if format:
            inputs = arguments_of(format, k, inputs=True) | {"dynamic": True}
            if static and any(np.size(x) != 1 for x in static.arrays().values()):
                raise ValueError("its inputs have static scales for each block, not one in all.")
            if static:
                parts |= compressed.input_tensors(format, static)
                whole = {"dynamic": False, "strategy": "tensor", "group_size": None}
                inputs |= {"dynamic": "local"} if format.outer else whole
            elif format.outer:
                raise ValueError(f"its inputs in {format} need a static outer scale: calibrate.")
        layout = compressed.layout_name(weights, inputs)
        group = {"weights": weights, "input_activations": inputs, "format": layout}
        self.groups.setdefault(json.dumps(group), []).append(module)
        parts |= compressed.weight_tensors(q, weights, layout)
        return {f"{module}.{part}": x for part, x in parts.items()}

    def raw(self, name: str, x: Any) -> Arrays:
        if isinstance(x, QArray):
            element = x.format.element
            if x.format.scale or not (isinstance(element, Float) and element.wide):
                return self._quantized(name, x)
            x = np.asarray(x).astype(element.wide)
        x = as_array(x)
        if x.dtype not in tensorfile.CODES:
            raise ValueError(f"safetensors has no type for {x.dtype}. Cast it.")
        if name.endswith(".weight") and x.ndim == 2:
            self.floats.append(name.removesuffix(".weight"))
        if name.endswith(".k_scale"):
            usual = _FP8_CACHE | {"strategy": "tensor" if x.size == 1 else "attn_head"}
            self.cache = self.old.get("kv_cache_scheme") or usual
        return {name: x}

    def finished_config(self) -> dict[str, Any]:
        if self.inputs and self.inputs.unused:
            raise ValueError(
                f"the plan's static scales for {min(self.inputs.unused)!r} belong to no quantized "
                "weight. Calibrate with the weights under the names that they are written by."
            )
        old = ("quantization_config", "compression_config")
        config = {key: value for key, value in self.config.items() if key not in old}
        if not self.groups and not self.cache:
            return config
        groups: list[dict[str, Any]] = []
        for text, modules in sorted(self.groups.items(), key=lambda item: -len(item[1])):
            # Names are matched before classes, so the largest group can take all that are left.
            named = modules if groups else [m for m in modules if is_embedding(m)]
            groups.append({"targets": ["Linear"] * (named != modules) + named} | json.loads(text))
        if any("actorder" in group["weights"] for group in groups):
            warn("Recent releases of compressed-tensors refuse permuted weights, as 0.21 does.")
        layouts = {group["format"] for group in groups} or {"dense"}
        # A head that is tied to the embedding has no tensor, but is a Linear all the same.
        head = [] if any("lm_head" in modules for modules in self.groups.values()) else ["lm_head"]
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
            "ignore": sorted({*self.floats, *head}),
            "kv_cache_scheme": self.cache,
        }
        return config


def _write_shards(draft: Path, weights: Iterator[Arrays], limit: float) -> None:
    shards: list[list[str]] = []
    held: Arrays = {}
    size = total = 0

    def flush() -> None:
        tensorfile.write(draft / str(len(shards)), held, {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for parts in weights:
        more = sum(x.nbytes for x in parts.values())
        if held and size + more > limit:
            flush()
            size = 0
        held |= parts
        size, total = size + more, total + more
    flush()
    places: dict[str, str] = {}
    for i, names in enumerate(shards):
        name = f"model-{i + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE
        (draft / str(i)).rename(draft / name)
        places |= dict.fromkeys(names, name)
    if len(shards) > 1:
        _write_json(draft / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _write_json(path: Path, record: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def _is_stale(name: str) -> bool:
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
    """
    check_arguments(folder, tensors, config, "config", max_shard_bytes)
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
    with files.replacing_in(folder.resolve(), _is_stale) as draft:
        _write_shards(draft, converted(), max_shard_bytes)
        with blaming("write", folder):
            _write_json(draft / "config.json", converter.finished_config())
