"""The two things that `quantize` writes: a GGUF file, and a compressed-tensors folder.

Each picks a format for every matrix, and refuses what it cannot hold before a weight is fetched.
"""

import abc
import collections
import dataclasses
import json
import math
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from jaxquant._util import files
from jaxquant._util.extras import optional
from jaxquant.formats import Float, Format
from jaxquant.formats.format import TENSOR
from jaxquant.formats.scales import scale_type_of
from jaxquant.interchange import gguf, hf
from jaxquant.interchange.checkpoint import Entry
from jaxquant.interchange.gguf.types import TYPES, type_for
from jaxquant.interchange.hf.compressed import arguments_of, with_tools_rule
from jaxquant.interchange.hf.reading import pattern_for, stored_spec
from jaxquant.interchange.hf.settings import float_dtype, read_json, settings_in
from jaxquant.interchange.hf.weights import rescaled
from jaxquant.interchange.hf.writing import is_stale
from jaxquant.models import llama_cpp
from jaxquant.models.config import EMBEDDING
from jaxquant.models.source import COMPANIONS, LICENCES, MORE_TEMPLATES, Source
from jaxquant.plan import Plan, SiteStatic
from jaxquant.precision import ContractionPrecision
from jaxquant.schemes import family

Statics = Mapping[str, SiteStatic]
# What llama.cpp takes for rows that are no multiple of 256: these, q4_0, or f16 if 32 fails too.
_FALLBACKS = {"Q4_K": "q5_0", "Q5_K": "q5_1", "Q6_K": "q8_0", "IQ4_XS": "iq4_nl"}
_TYPES = f"{', '.join(name.lower() for name in TYPES if name != 'NVFP4')}, f16 and bf16"
_SCHEMES = "a scheme such as W8A8, W4A16, FP8_DYNAMIC or NVFP4A16, or a spec such as w=int4/32"


class Output(abc.ABC):
    """Where the model goes, and in which formats.

    Attributes:
        weights: The format that was asked for, and `inputs` that of the layers' inputs, if any.
        equalized: Whether smoothing factors are folded in. Under GPTQ, float inputs gain nothing.
        formats: Each quantized matrix's own format, by its name.
        statics: The static input scales that `read` found, by their weight's name.
        notes: What the report should say of these choices.
        draft: A context manager for a temporary path, which replaces the output on success.
    """

    draft: AbstractContextManager[Path]

    def __init__(
        self, source: Source, path: Path, weights: Format, inputs: Format | None, **tables: Format
    ) -> None:
        self.source, self.path, self.weights, self.inputs = source, path, weights, inputs
        self.equalized = inputs is not None
        self.static = bool(inputs and (inputs.outer or inputs.blocks.get("scale") == TENSOR))
        self.statics: Statics = {}
        shapes = source.config.shapes()
        wanted = {name: weights for name in shapes if name.endswith("_proj.weight")} | tables
        self.formats = {name: self._held(x, shapes[name][1]) for name, x in wanted.items()}
        choices = ((wanted[name], shapes[name][1], held) for name, held in self.formats.items())
        self.notes: list[str] = []
        for (format, k, held), count in collections.Counter(choices).items():
            if held != format:
                which = f"{count} matrices fall" if count > 1 else "1 matrix falls"
                old, new = (str(x).partition(":")[0] for x in (format, held))
                self.notes.append(f"{old} cannot hold rows of {k}, so {which} back to {new}.")

    @abc.abstractmethod
    def _held(self, format: Format, k: int) -> Format:
        """The format, or its stand-in for rows of `k` entries. Raises if there is none."""

    @abc.abstractmethod
    def write(self, draft: Path, params: Mapping[str, Any], statics: Statics) -> None: ...

    @abc.abstractmethod
    def read(self) -> dict[str, Entry]:
        """The written tensors, as the decoder takes them. It also reads `inputs` and `statics`."""


class GgufOutput(Output):
    def __init__(self, source: Source, path: Path, format: Format) -> None:
        config, cast = source.config, isinstance(format.element, Float) and not format.scale
        kind = str(format).upper() if cast else type_for(format, 256).name
        if cast and kind not in ("F16", "BF16"):
            raise ValueError(f"GGUF has no type for {format}. Its types are {_TYPES}.")
        # As in llama.cpp, the head is kept finer than the layers.
        table = format if format.bits >= 4 else Format.parse("q4_k")
        head = format if format.bits >= 8 else Format.parse("q6_k")
        super().__init__(source, path, format, None, **{EMBEDDING: table, config.head: head})
        self.draft = files.replacing(path)
        known = optional("gguf").LlamaFileType.__members__
        self._metadata = llama_cpp.metadata(config) | llama_cpp.vocabulary(source)
        self._metadata["general.name"] = Path(source.name).resolve().name
        for end in ("", "_S", "_MOE"):
            if (label := f"MOSTLY_{kind}{end}") in known:
                self._metadata["general.file_type"] = int(known[label])
        if (context := llama_cpp.context(config)) < config.context:
            self.notes.append(f"llama.cpp slides no window here, so the context is {context}.")

    def _held(self, format: Format, k: int) -> Format:
        if not format.scale or k % (kind := type_for(format, 256)).length == 0:
            return format
        return Format.parse("f16" if k % 32 else _FALLBACKS.get(kind.name, "q4_0"))

    def write(self, draft: Path, params: Mapping[str, Any], statics: Statics) -> None:
        gguf.write(draft, llama_cpp.tensors(self.source.config, params), self._metadata)

    def read(self) -> dict[str, Entry]:
        config, entries = self.source.config, gguf.read(self.path).entries

        def restored(name: str, entry: Entry) -> Entry:
            return dataclasses.replace(
                entry, load=lambda: llama_cpp.reordered(config, name, entry.load(), back=True)
            )

        return {name: restored(name, entries[own]) for name, own in llama_cpp.names(config).items()}


class FolderOutput(Output):
    def __init__(self, source: Source, path: Path, weights: Format, inputs: Format | None) -> None:
        # Any block divides this length, so only the kind of format is judged here.
        fine = "scale_dtype" in arguments_of(weights, math.factorial(12) << 10)
        # transformers decodes MX and NVFP4 to bfloat16, and casts other scales to the model's type.
        dtype = "bfloat16" if fine else float_dtype(source.record).name
        self._record = source.record | {"dtype": dtype, "torch_dtype": dtype}
        weights = weights if fine else rescaled(weights, dtype=scale_type_of(dtype))
        for k in {shape[-1] for shape in source.config.layer_shapes().values() if shape[1:]}:
            inputs = inputs and with_tools_rule(inputs, k)
        super().__init__(source, path, weights, inputs)
        settings = settings_in(read_json(own)) if (own := path / "config.json").is_file() else {}
        if any(path.glob("[!.]*")) and settings.get("quant_method") != "compressed-tensors":
            raise ValueError(
                f"{path} holds other files than a compressed-tensors model. Name a new folder."
            )
        if not (path := path.resolve()).parent.is_dir():
            raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
        self.draft = files.replacing_in(path, lambda name: is_stale(name) or name in COMPANIONS)

    def _held(self, format: Format, k: int) -> Format:
        rows, size = format.blocks["scale"][-2:]
        if format.integer and rows == 1 and size and (common := math.gcd(size, k)) >= 32:
            format = rescaled(format, block=(1, common))
        arguments_of(format, k)
        return format

    def write(self, draft: Path, params: Mapping[str, Any], statics: Statics) -> None:
        plan = Plan(stored_spec(self.inputs)).with_statics({f":{n}": statics[n] for n in statics})
        hf.write(draft, params, self._record, plan=plan)
        for pattern in (*COMPANIONS, LICENCES):
            for path in filter(Path.is_file, self.source.folder.glob(pattern)):
                shutil.copyfile(path, draft / path.name)
        if any(self.source.folder.glob(MORE_TEMPLATES)):
            # The draft replaces files, not subfolders, so templates go into the tokenizer's config.
            named = [{"name": name, "template": x} for name, x in self.source.templates().items()]
            record = self.source.read("tokenizer_config.json", False) | {"chat_template": named}
            (draft / "tokenizer_config.json").write_text(json.dumps(record, indent=2))
            (draft / "chat_template.jinja").unlink(missing_ok=True)

    def read(self) -> dict[str, Entry]:
        folder = hf.read(self.path)
        found = folder.plan.statics
        self.statics = {n: found[pattern_for(n)] for n in self.formats if pattern_for(n) in found}
        self.inputs = folder.plan.rules[-1][1].activations  # All layers have the same.
        return folder.entries


def output_for(source: Source, path: Path, spec: str, calibrated: bool) -> Output:
    """The output that a path and a spec name, or `ValueError` if it cannot be written."""
    name = spec.strip().upper().removeprefix("W=").removesuffix("+SMOOTH")
    single = path.suffix.lower() == ".gguf"
    if name[:-2] in TYPES and name[-2:] in ("_S", "_M", "_L"):
        raise ValueError(f"{spec} is a mix of types. Give one type for the layers: {name[:-2]}.")
    try:
        precision = ContractionPrecision.parse(spec)
    except ValueError as error:  # Drop its list of specs, most of which cannot be written.
        known = f"GGUF's types are {_TYPES}" if single else f"A folder takes {_SCHEMES}"
        raise ValueError(f"{str(error).partition(' Specs are')[0]} {known}.") from None
    weights, inputs = precision.formats if family(precision).rounds else (None, None)
    if weights is None or precision.rotate or precision.random or precision.gradients:
        raise ValueError(
            f"No file can hold {spec!r}. Give a format for the weights, such as iq4_nl or W4A16, "
            "with no +rotate and no stochastic rounding."
        )
    _ = source.tokenizer  # One that cannot be read is refused before any weight is fetched.
    if single and inputs not in (None, weights):
        raise ValueError(f"llama.cpp decides how inputs are rounded. Give one of {_TYPES}.")
    if not single and name in TYPES and "FP4" not in name:
        raise ValueError(f"{spec} is one of GGUF's types, so the output's name must end in .gguf.")
    inputs = inputs if inputs and inputs.bits < 16 else None
    output = (
        GgufOutput(source, path, weights) if single else FolderOutput(source, path, weights, inputs)
    )
    output.equalized |= precision.smooth
    if (output.static or precision.smooth) and not calibrated:
        raise ValueError(f"{spec} has static scales or smoothing factors, which need --text.")
    return output
