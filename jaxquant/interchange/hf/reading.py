"""Opens a Hugging Face folder, however it was quantized."""

import collections
import glob
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxquant._util.warnings import brief
from jaxquant.formats import Format
from jaxquant.formats.static import Static
from jaxquant.interchange.checkpoint import Checkpoint, Entry, blaming
from jaxquant.interchange.hf import compressed, methods
from jaxquant.interchange.hf.modules import is_conv1d
from jaxquant.interchange.hf.settings import Record, float_dtype, read_json, setting, settings_in
from jaxquant.interchange.hf.weights import PackedWeight, raw_tensors
from jaxquant.plan import Plan, SiteStatic

# For each method: its reader, and the endings of the raw names that show a weight to be quantized.
_METHODS = {
    "compressed-tensors": (compressed.describe, (".weight_scale", ".weight_packed")),
    "gptq": (methods.describe_gptq, (".qweight",)),
    "awq": (methods.describe_awq, (".qweight",)),
    "bitsandbytes": (methods.describe_bitsandbytes, (".SCB", *methods.BNB_STATES.values())),
    "fp8": (methods.describe_fp8, methods.FP8_SCALES),
    "mxfp4": (methods.describe_mxfp4, ("_blocks",)),
}
# Some tools keep their settings beside config.json.
OWN_CONFIGS = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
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


def pattern_for(name: str) -> str:
    """A glob for the sites of a weight, whether its name is one key or a path of nested ones."""
    return "*[:/]" + glob.escape(name).replace(".", "[./]")


def stored_spec(activations: Format | None) -> str:
    return "w=stored" + (f",a={activations}" if activations else "")


def _plan(weights: Sequence[PackedWeight]) -> Plan:
    """The plan for these weights. The commonest input format takes one catch-all rule."""
    counts = collections.Counter(weight.activations for weight in weights)
    usual = max(counts, key=counts.__getitem__, default=None)
    rules = {pattern_for(w.name): w.activations for w in weights if w.activations != usual}
    rules["*:*" if usual else "*"] = usual  # "*:*" leaves out attention, which has no weight.
    statics = {pattern_for(w.name): SiteStatic(Static(w.static)) for w in weights if w.static}
    return Plan({site: stored_spec(x) for site, x in rules.items()}).with_statics(statics)


def _quantization(folder: Path, config: Record) -> tuple[Path, Record]:
    """The file that holds the folder's quantization settings, and those settings."""
    with blaming("read", folder / "config.json"):
        settings = settings_in(config)
    for name, usual in OWN_CONFIGS.items():
        if not settings and (folder / name).is_file():
            return folder / name, {"quant_method": usual} | read_json(folder / name)
    return folder / "config.json", settings


def _method(settings: Record) -> str:
    """The name of the quantization method. Raises `ValueError` if we cannot reproduce it."""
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


def _weight_name(raw: str, endings: Sequence[str]) -> str:
    """The name of the weight that a raw tensor with one of these endings belongs to, or "".

    Most endings follow a module's name, but for stacked experts and 4-bit states, a weight's name.
    """
    ending = next(filter(raw.endswith, endings), "")
    of_module = ending.startswith(".") and ending not in methods.BNB_STATES.values()
    return ending and raw.removesuffix(ending) + ".weight" * of_module


def _holds_codes(entry: Entry | None) -> bool:
    return entry is not None and entry.dtype.name.startswith(("int8", "uint8", "uint32", "float8"))


def _check_plain(name: str, entry: Entry, source: Path, quantized: bool) -> None:
    if quantized and name.endswith(("act.scales", "gelu_impl.scales")):
        raise ValueError(
            "AWQ divides an activation by these scales, which the float model's code would not. "
            "Use a checkpoint of another method"
        )
    codes = name.endswith(".weight") and _holds_codes(entry)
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
    raw = raw_tensors(folder)
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    source, settings = _quantization(folder, config)
    entries, weights = {}, []
    if settings:
        with blaming("read", source):
            method = _method(settings)
        describe, endings = _METHODS[method]
        for part in sorted(raw):
            if (name := _weight_name(part, endings)) and name not in entries:
                if part.endswith(".scale") and not _holds_codes(raw.get(name)):
                    continue  # A norm's gain may have that name too.
                conv1d = is_conv1d(config, name.removesuffix(".weight"))
                weights.append(PackedWeight(raw, name, float_dtype(config), conv1d))
                with blaming("read", raw[part].file, name):
                    entries[name] = describe(weights[-1], settings)
    for name in sorted(raw.keys() - {name for weight in weights for name in weight.taken}):
        with blaming("read", raw[name].file, name):
            if name in entries:
                raise ValueError("it is there both as floats and quantized")
            _check_plain(name, raw[name], source, bool(settings))
        entries[name] = raw[name]
    if settings and not weights and not settings.get("kv_cache_scheme"):
        raise ValueError(f"Cannot read {folder}: {source.name} says {method}, but no tensor is so.")
    with blaming("read", source):
        return Folder(folder, dict(sorted(entries.items())), config, _plan(weights))
