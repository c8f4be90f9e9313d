"""Opens a Hugging Face folder, however it was quantized."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxquant._util.warnings import brief
from jaxquant.interchange.checkpoint import Checkpoint, Entry, blaming
from jaxquant.interchange.hf import bitsandbytes, compressed, floats, gptq
from jaxquant.interchange.hf.modules import is_conv1d
from jaxquant.interchange.hf.plans import plan_of
from jaxquant.interchange.hf.shards import Shards, read_json
from jaxquant.interchange.hf.weights import PackedWeight, float_dtype, setting
from jaxquant.plan import Plan

Record = Mapping[str, Any]
# For each method: the weight that a raw tensor's name shows to be quantized, and its reader.
_METHODS: dict[str, tuple[Callable[[str], str | None], Callable[[PackedWeight, Record], Entry]]] = {
    "compressed-tensors": (compressed.weight_name, compressed.describe),
    "gptq": (gptq.weight_name, gptq.describe_gptq),
    "awq": (gptq.weight_name, gptq.describe_awq),
    "bitsandbytes": (bitsandbytes.weight_name, bitsandbytes.describe),
    "fp8": (floats.fp8_name, floats.describe_fp8),
    "mxfp4": (floats.mxfp4_name, floats.describe_mxfp4),
}
# Some tools keep their settings beside config.json.
OWN_CONFIGS = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
# The keys of a config, or of its text_config, that hold settings. The last is MLX's.
SETTINGS = ("quantization_config", "compression_config", "quantization")
_REFUSED = {"mlx": "MLX", "modelopt": "NVIDIA's ModelOpt"}
# Names that mean nothing but as parts of a quantized weight.
_PARTS = (
    *(".qweight", ".qzeros", ".g_idx", ".SCB", ".absmax", "_scale_inv", "_proj_blocks"),
    *(f".weight_{part}" for part in ("packed", "scale", "zero_point", "global_scale", "g_idx")),
)


class Folder(Checkpoint):
    """A folder's tensors.

    Attributes:
        config: Its config.json.
        partial_plan: Multiplies each weight as it is stored, and rounds its inputs as the config
            says. It is `plan`, but leaves out whatever else the config rounds.
    """

    def __init__(
        self, path: Path, entries: Mapping[str, Entry], config: dict[str, Any], plan: Plan
    ) -> None:
        super().__init__(path, entries)
        self.config, self.partial_plan = config, plan
        self._beyond = compressed.beyond_plan(_quantization(path, config)[1])

    @property
    def plan(self) -> Plan:
        """Computes as the config says, or raises `ValueError` if no plan can."""
        if self._beyond:
            raise ValueError(
                f"No plan computes as {self._source} says: {self._beyond}. To leave that rounding "
                "out, use the folder's partial_plan."
            )
        return self.partial_plan


def settings_in(config: Record) -> Record:
    """The settings of the quantization method that a config holds, if any."""
    for part in (config, setting(config, "text_config", {}, dict)):
        if isinstance(part.get("quantization"), Mapping) and part["quantization"]:
            return {"quant_method": "mlx"}
        for key in SETTINGS[:2]:
            if found := setting(part, key, {}, dict):
                if found.get("load_in_4bit") or found.get("load_in_8bit"):
                    return {"quant_method": "bitsandbytes"} | found
                return ({"quant_method": "modelopt"} if "quant_algo" in found else {}) | found
    return {}


def _quantization(folder: Path, config: Record) -> tuple[Path, Record]:
    """The folder's settings, and the file that they are from."""
    with blaming("read", folder / "config.json"):
        settings = settings_in(config)
    for name, usual in OWN_CONFIGS.items():
        if not settings and (folder / name).is_file():
            return folder / name, {"quant_method": usual} | read_json(folder / name)
    return folder / "config.json", settings


def _method(settings: Record) -> str:
    """The method, unless its tool's model computes in a way that the weights do not show."""
    if tool := _REFUSED.get(str(settings.get("quant_method")).lower().partition("_")[0]):
        raise ValueError(
            f"it was quantized by {tool}, whose layout is not supported. Use the float model, or "
            f"one whose method is among {', '.join(_METHODS)}"
        )
    if settings.get("rotation"):
        raise ValueError(
            f"its rotation, {settings['rotation']!r}, runs with the model, which ours would not. "
            "Use a checkpoint that was quantized without rotation"
        )
    method = setting(settings, "quant_method", None, *_METHODS)
    if method == "compressed-tensors":
        compressed.check(settings)
    return method


def _holds_codes(shards: Shards, name: str) -> bool:
    kinds = ("int8", "uint8", "uint32", "float8")
    return name in shards and shards[name].dtype.name.startswith(kinds)


def _check_plain(shards: Shards, name: str, source: Path, quantized: bool) -> None:
    if quantized and name.endswith(("act.scales", "gelu_impl.scales")):
        raise ValueError(
            "AWQ divides an activation by these scales, which the float model's code would not. "
            "Use a checkpoint of another method"
        )
    codes = name.endswith(".weight") and _holds_codes(shards, name)
    if name.endswith(_PARTS) or (codes and quantized):
        raise ValueError(f"it is part of a quantized weight that {source} does not describe")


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
            method = _method(settings)
        weight_name, describe = _METHODS[method]
        for raw in names:
            if (name := weight_name(raw)) and name not in entries:
                if raw.endswith(".scale") and not _holds_codes(shards, name):
                    continue  # A norm's gain may have that name too.
                file, conv1d = shards[raw].file, is_conv1d(config, name.removesuffix(".weight"))
                weights.append(PackedWeight(shards, file, name, float_dtype(config), conv1d))
                with blaming("read", file, name):
                    entries[name] = describe(weights[-1], settings)
    for name in shards.free:
        with blaming("read", shards[name].file, name):
            if name in entries:
                raise ValueError("it is there both as floats and quantized")
            _check_plain(shards, name, source, bool(settings))
        entries[name] = shards[name]
    if settings and not weights and not settings.get("kv_cache_scheme"):
        raise ValueError(f"Cannot read {folder}: {source.name} says {method}, but no tensor is so.")
    with blaming("read", source):
        return Folder(folder, dict(sorted(entries.items())), config, plan_of(weights))
