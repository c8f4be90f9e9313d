"""Opens a Hugging Face folder, however it was quantized."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxquant.interchange.checkpoint import Checkpoint, Entry, blaming
from jaxquant.interchange.hf import bitsandbytes, compressed, floats, gptq
from jaxquant.interchange.hf.plans import plan_of
from jaxquant.interchange.hf.shards import Shards, read_json
from jaxquant.interchange.hf.weights import Weight, float_dtype, setting
from jaxquant.notices import brief
from jaxquant.plan import Plan

Record = Mapping[str, Any]
# For each method: the weight that a raw tensor's name shows to be quantized, and its reader.
_METHODS: dict[str, tuple[Callable[[str], str | None], Callable[[Weight, Record], Entry]]] = {
    "compressed-tensors": (compressed.weight_name, compressed.describe),
    "gptq": (gptq.weight_name, gptq.describe_gptq),
    "awq": (gptq.weight_name, gptq.describe_awq),
    "bitsandbytes": (bitsandbytes.weight_name, bitsandbytes.describe),
    "fp8": (floats.fp8_name, floats.describe_fp8),
    "mxfp4": (floats.mxfp4_name, floats.describe_mxfp4),
}
# Older tools kept their settings beside config.json.
OWN_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# Names that mean nothing but as parts of a quantized weight.
_PARTS = (
    *(".qweight", ".qzeros", ".g_idx", ".SCB", ".absmax", "_scale_inv", "_proj_blocks"),
    *(f".weight_{part}" for part in ("packed", "scale", "zero_point", "global_scale", "g_idx")),
)


class Folder(Checkpoint):
    """A folder's tensors.

    Attributes:
        config: Its config.json.
        plan: Multiplies each weight as it is stored, and rounds its inputs as the config says.
    """

    def __init__(
        self, path: Path, entries: Mapping[str, Entry], config: dict[str, Any], plan: Plan
    ) -> None:
        super().__init__(path, entries)
        self.config, self.plan = config, plan


def _quantization(folder: Path, config: Record) -> tuple[Path, Record]:
    """The settings of the quantization method, if any, and the file that they are from."""
    with blaming("read", folder / "config.json"):
        for part in (config, setting(config, "text_config", {}, dict)):
            for key in ("quantization_config", "compression_config"):
                if found := setting(part, key, {}, dict):
                    old = found.get("load_in_4bit") or found.get("load_in_8bit")
                    method = {"quant_method": "bitsandbytes"} if old else {}
                    return folder / "config.json", method | found
    for name, usual in OWN_CONFIGS.items():
        if (folder / name).is_file():
            return folder / name, {"quant_method": usual} | read_json(folder / name)
    return folder / "config.json", {}


def _plain(shards: Shards, name: str, source: Path, quantized: bool) -> Entry:
    _, dtype, shape = shards.entry(name)
    codes = name.endswith(".weight") and dtype.name.startswith(("int8", "uint8", "float8"))
    if name.endswith(_PARTS) or (codes and quantized):
        raise ValueError(f"it is part of a quantized weight that {source} does not describe")
    load = functools.partial(shards.read, name)
    return Entry(shards.file(name), shape, dtype, None, shards.nbytes(name), load)


def read(folder: str | os.PathLike[str]) -> Folder:
    """Opens a folder as a mapping with the float checkpoint's names and shapes.

    A quantized weight is a `QArray` with the values that its method's own tool decodes. A tensor
    is read each time that it is looked up. The result's `config` is config.json, and its `plan`
    rounds each weight's inputs as the checkpoint prescribes.

    Args:
        folder: Safetensors, sharded or not: plain, or quantized by compressed-tensors, GPTQ, AWQ,
            bitsandbytes, or the methods "fp8" and "mxfp4".

    Raises:
        ValueError: If a file is missing, truncated or pickled, the method is unknown, or the
            config disagrees with the tensors.
    """
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"read takes the path of a folder, but got {brief(folder)}.")
    folder = Path(folder)
    shards = Shards(folder)
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    source, settings = _quantization(folder, config)
    entries, weights, names = {}, [], list(shards.free)
    if settings:
        with blaming("read", source):
            method = setting(settings, "quant_method", None, *_METHODS)
            if method == "compressed-tensors":
                compressed.check(settings)
        weight_name, describe = _METHODS[method]
        for raw in names:
            if (name := weight_name(raw)) and name not in entries:
                weights.append(Weight(shards, shards.file(raw), name, float_dtype(config)))
                with blaming("read", shards.file(raw), name):
                    entries[name] = describe(weights[-1], settings)
    for name in shards.free:
        with blaming("read", shards.file(name), name):
            if name in entries:
                raise ValueError("it is there both as floats and quantized")
            entries[name] = _plain(shards, name, source, bool(settings))
    if settings and not weights and not settings.get("kv_cache_scheme"):
        raise ValueError(f"Cannot read {folder}: {source.name} says {method}, but no tensor is so.")
    return Folder(folder, dict(sorted(entries.items())), config, plan_of(weights))
