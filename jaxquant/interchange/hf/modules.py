"""What transformers and vLLM make of a module, given its name and the config.

A file records no classes, and a module's name there need not be its tensor's: loaders add, drop and
reorder wrappers, so `language_model.model.layers.0` runs as `model.language_model.layers.0`. A
config must name modules as they run, so its patterns leave the wrappers open.

    >>> pattern = pattern_for(["language_model.model.layers.0.up"])
    >>> bool(re.match(pattern.removeprefix("re:"), "model.language_model.layers.0.up"))
    True
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from jaxquant.interchange.hf.settings import Record, matches

_WRAPPER = r"\w*model|transformer"
_WRAPPERS = rf"(?:(?:{_WRAPPER})\.)*"
# The model types whose layers are `Conv1D`s, which hold a weight as (in, out).
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "btlm", "jais")
_HEAD = re.compile(
    r"(^|\.)(\w*lm_head|embed_out|proj_out|output_projection|(predictions|lm_head)\.decoder)$"
)
# The `_init_weights` of these model types, in transformers 5.27, looks up the `weight` of linear
# layers even after they are loaded. Each pattern is for the names of those layers.
_INITIALIZED = {
    "": """altclip bit blt bridgetower chinese_clip chmv2 clap clipseg clvp conditional_detr cvt
        d_fine dab-detr deformable_detr deimv2 detr dinov2 dinov2_with_registers dinov3_vit
        efficientnet eomt esmfold2 falcon falcon_mamba fastspeech2_conformer grounding-dino groupvit
        hiera higgs_audio_v2_tokenizer ijepa kosmos-2 longt5 lw_detr mamba mask2former maskformer
        mgp-str mlcd_vision_model mm-grounding-dino modernbert modernbert-decoder modernvbert mt5
        musicgen_melody omdet-turbo oneformer owlv2 owlvit phi4_multimodal_vision pix2struct
        pop2piano pp_doclayout_v2 pp_doclayout_v3 pp_doclayout_v4 pvt pvt_v2 radio recurrent_gemma
        regnet resnet rf_detr rt_detr rt_detr_v2 rwkv sapiens2 seggpt siglip siglip2
        siglip2_vision_model siglip_vision_model slanet slanext swiftformer swin2sr
        switch_transformers t5 timesformer tipsv2 tipsv2_dpt udop ultravbert umt5 videomt videoprism
        vitdet vitpose vitpose_backbone vjepa2 xclip xcodec xlstm""",
    r"(c|o|out)_proj$": "gpt_bigcode mamba2 nanochat t5gemma t5gemma2",
    r"(o_proj|down_proj|lm_head)$": "neomme",
    r"(projection|weight_proj)$": """align data2vec-audio sam3_lite_text seamless_m4t
        seamless_m4t_v2 speecht5 unispeech unispeech-sat wav2vec2 wav2vec2-bert wav2vec2-conformer
        wavlm""",
    r"linear_[12]$": "minicpm_ocr minicpmv4_6 minicpmv4_7",
    r"router\.": "afmoe longcat_flash",
    r"vqmodel|vision_tokenizer": "apertus1p5 emu3",
    r"^(?!esm\.|encoder\.|lm_head\.)": "esm",
}
# Modules under one parent whose weights vLLM joins into one matrix.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)


def is_embedding(module: str) -> bool:
    last = module.rpartition(".")[2]
    usual = last in ("wte", "wpe", "shared") or last.endswith(("_emb", "relative_attention_bias"))
    return usual or ("embed" in last and "proj" not in last and last != "embed_out")


def needs_name(module: str) -> bool:
    """Whether the target "Linear" misses a module: an embedding, or a head (one in vLLM)."""
    return is_embedding(module) or bool(_HEAD.search(module))


def is_conv1d(config: Record, module: str) -> bool:
    layer = module.rpartition(".")[2] in ("c_attn", "q_attn", "c_fc", "c_proj")
    towers = (part for part in config.values() if isinstance(part, Mapping))
    return layer and any(part.get("model_type") in _CONV1D_MODELS for part in (config, *towers))


def needs_weight(config: Record, module: str) -> bool:
    """Whether transformers fails to load `module` unless it has a tensor named "weight"."""
    in_vision = re.search("vis(ion|ual)|image", module)
    # A tower is initialized by the rules of its own type.
    tower = config.get("vision_config" if in_vision else "text_config") or {}
    own = {config.get("model_type"), tower.get("model_type")}
    listed = (pattern for pattern, types in _INITIALIZED.items() if own & {*types.split()})
    return is_embedding(module) or any(re.search(pattern, module) for pattern in listed)


def is_stacked(config: Record, module: str) -> bool:
    """Whether `module` is one of the routed experts that transformers stacks as it loads them."""
    apart = str(config.get("model_type")).startswith("llama4") or module.startswith("mtp.")
    return not apart and bool(re.search(r"(^|\.)experts\.\d+\.", module))


def is_tied(config: Record, module: str) -> bool:
    """Whether `module` is a token embedding or a head that transformers may tie to the other."""
    last = module.rpartition(".")[2]
    tokens = is_embedding(module) and not re.search("pos|wpe|type|bias|patch", last)
    parts = (config, config.get("text_config") or {})
    stated = [part["tie_word_embeddings"] for part in parts if "tie_word_embeddings" in part]
    # Configs leave out what is the default of their class, and many classes tie.
    tied = any(stated) if stated else "model_type" in config
    return tied and (tokens or bool(_HEAD.search(module)))


def is_router(module: str, modules: Iterable[str]) -> bool:
    parent, _, last = module.rpartition(".")
    return last in ("gate", "router") and any(m.startswith(f"{parent}.experts.") for m in modules)


def fused_name(module: str) -> str:
    """A name that the modules which vLLM joins have in common."""
    parent, _, last = module.rpartition(".")
    group = next((group for group in _FUSED if last in group), (last,))
    # In cross-attention the queries have another input, and stay apart.
    apart = last == group[0] and re.search("cross_?att|encoder_attn", parent)
    return module if apart else f"{parent}.{'+'.join(group)}"


def unwrapped(module: str) -> tuple[str, ...]:
    """The parts of a module's name, without wrappers such as `model` that loaders add or drop."""
    *parents, last = module.split(".")
    return (*(part for part in parents if not re.fullmatch(_WRAPPER, part)), last)


def pattern_for(modules: Iterable[str], end: str = "$") -> str:
    """A regex target for `modules`, which allows any wrappers before the first layer number."""

    def spelled(parts: tuple[str, ...]) -> str:
        first = next((i for i, part in enumerate(parts) if part.isdecimal()), len(parts))
        dots = (r"\." + _WRAPPERS * (i + 1 < first) for i in range(len(parts) - 1))
        return "".join(re.escape(part) + dot for part, dot in zip(parts, [*dots, ""], strict=True))

    # transformers gives routed experts the group that has the word "experts" in a pattern.
    names = "|".join(sorted({spelled(unwrapped(m)) for m in modules}))
    return f"re:{_WRAPPERS}(?:{names.replace('_experts', '_expert[s]')}){end}"


def targets(modules: Collection[str], others: Iterable[str]) -> list[str]:
    """Targets that match `modules`, and none of `others`."""
    taken = set(map(unwrapped, others))
    distinct = [module for module in modules if unwrapped(module) not in taken]
    return [*modules, pattern_for(distinct)] if distinct else list(modules)


def ignore(
    floats: Collection[str], quantized: Collection[str], earlier: Iterable[str]
) -> list[str]:
    """The config's "ignore" list, which keeps the target "Linear" off every float module.

    Args:
        floats: The modules that have a float matrix.
        quantized: Those that have a quantized one.
        earlier: The old config's list. Its entries stay unless they match a quantized module.
    """
    names = set(map(unwrapped, quantized))
    branches = {name[:depth] for name in names for depth in range(1, len(name) + 1)}
    # A whole branch of floats, such as a vision tower, is named by its root, whatever lies below.
    roots = {
        next((name[:n] for n in range(1, len(name) + 1) if name[:n] not in branches), ())
        for name in map(unwrapped, floats)
    }
    patterns = [pattern_for((".".join(r) for r in roots if r), r"(?:\.|$)")] if any(roots) else []
    # A tied head has no tensor, and each architecture has its own name for it. But no head lies in
    # a numbered layer.
    outside = {re.escape(name[-1]) for name in names if not any(map(str.isdecimal, name[:-1]))}
    unless = rf"(?!(?:.*\.)?(?:{'|'.join(sorted(outside))})$)" if outside else ""
    patterns.append(rf"re:(?!(?:.*\.)?\d+\.){unless}.+")
    wrappers = ("", "model.", "model.language_model.")
    spellings = {*quantized, *(w + ".".join(name) for name in names for w in wrappers)}

    def is_harmless(entry: str) -> bool:
        if entry.startswith("re:"):
            return not any(matches(entry[3:], name) for name in spellings)
        return unwrapped(entry) not in names and entry not in ("Linear", "Embedding")

    kept = filter(is_harmless, ["lm_head", *map(str, earlier)])
    return sorted({*floats, *kept, *patterns})


def _kind(args: Record) -> str:
    """A short name for the numbers that arguments describe, whatever their blocks."""
    if args["type"] == "int":
        return f"{'' if args['symmetric'] else 'u'}int{args['num_bits']}"
    if args["strategy"] == "tensor_group":
        return "nvfp4"
    return f"{'mx' * ('scale_dtype' in args)}fp{args['num_bits']}"


def _vllm_problem(group: Record) -> str | None:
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


def vllm_problems(
    groups: Mapping[str, Record | None], scales: Mapping[str, Mapping[str, float]]
) -> Iterator[tuple[str, str]]:
    """Yields (module, reason) for each module that vLLM would refuse or compute differently.

    The rules follow the source of vLLM 0.33: its choice of a scheme for each group of the config,
    and its joining of the `_FUSED` modules. A kernel may ask more of shapes or GPUs.

    Args:
        groups: Each module's group of the config. Float modules have None.
        scales: Each quantized module's tensors that have a single value, by their names within it.
    """
    firsts: dict[str, str] = {}
    for module, group in groups.items():
        if group and is_embedding(module):
            yield module, "it loads no embedding that transformers loads quantized. Keep floats"
        elif group and (problem := _vllm_problem(group)):
            yield module, problem
        first = firsts.setdefault(fused_name(module), module)
        if groups[first] != group:
            yield module, "it joins q, k and v, or gate and up, and needs one format for them"
        elif group and group["input_activations"]:
            # With fp8 inputs it rounds the weights again, to the largest of their scales.
            shared = ["weight_scale"] * (group["format"] == "float-quantized")
            for part in ("input_scale", "input_zero_point", *shared):
                if scales[first].get(part) != scales[module].get(part):
                    yield module, f"it joins q, k and v, or gate and up, under one {part}"
