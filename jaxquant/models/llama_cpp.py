"""A model as llama.cpp expects it in a GGUF file: tensors' names, row order, sizes and tokenizer.

llama.cpp does not run a tokenizer.json. It has tokenizers of its own, chosen by name, so the one
that splits text in the same way must be recognized. Any other is refused.
"""

import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxquant._util.extras import optional
from jaxquant.interchange.hf.settings import Record
from jaxquant.models.config import Config
from jaxquant.models.source import Source

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*|\p{{N}}" + _REST.replace("n]*", "n/]*")
# llama.cpp's name for each way to split text before bytes are merged.
_SPLITS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + "{1,3}" + _REST, "bytes"): "llama-bpe",
    (_WORDS + _REST, "bytes"): "qwen2",
    (_CASED, "bytes"): "tekken",
}


def _architecture(config: Config) -> str:
    return "llama" if config.family == "mistral" else config.family


def names(config: Config) -> dict[str, str]:
    """Each tensor's name in the file, by its Hugging Face name."""
    gguf = optional("gguf")
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[_architecture(config).upper()], config.depth)
    return {name: table.get_name(name, (".weight", ".bias")) for name in config.shapes()}


def reordered(config: Config, name: str, x: Any, back: bool = False) -> Any:
    """An array or `QArray` with its rows in the file's order, or `back` in the decoder's.

    llama.cpp's Llama rotates neighbouring rows of a head, and the decoder those half a head apart.
    """
    if _architecture(config) != "llama" or not (".q_proj." in name or ".k_proj." in name):
        return x
    pairs = (config.head_width // 2, 2) if back else (2, config.head_width // 2)
    rows = np.arange(x.shape[0]).reshape(-1, *pairs).swapaxes(1, 2).ravel()
    return jax.tree.map(lambda part: np.asarray(part)[rows], x)


def tensors(config: Config, params: Mapping[str, Any]) -> dict[str, Any]:
    """The decoder's weights, quantized or not, for `interchange.gguf.write`."""
    own = {new: reordered(config, name, params[name]) for name, new in names(config).items()}
    if config.rope.kind == "llama3":
        own["rope_freqs.weight"] = config.rope.stretch(config.head_width).astype(np.float32)
    return own


def context(config: Config) -> int:
    """The context length, capped at any sliding window, which llama.cpp does not apply here."""
    return min([config.context, *filter(None, config.windows)])


def metadata(config: Config) -> dict[str, Any]:
    """The model's sizes, with no tokenizer. Raises for what llama.cpp would compute differently."""
    rope, architecture = config.rope, _architecture(config)
    lacking = {
        "attention_bias": architecture == "qwen3" and config.biased,
        "head_dim": architecture == "qwen2" and config.heads * config.head_width != config.width,
        "beta_fast or beta_slow": (rope.beta_fast, rope.beta_slow) != (32, 1),
    }
    for key in filter(lacking.get, lacking):
        raise ValueError(f"llama.cpp's {architecture} has no such {key}. Write a folder instead.")
    sizes: dict[str, Any] = {
        "vocab_size": config.vocabulary,
        "context_length": context(config),
        "embedding_length": config.width,
        "block_count": config.depth,
        "feed_forward_length": config.inner,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_width,
        "attention.value_length": config.head_width,
        "attention.layer_norm_rms_epsilon": config.epsilon,
        "rope.dimension_count": config.head_width,
        "rope.freq_base": rope.base,
    }
    if rope.kind in ("linear", "yarn"):
        sizes |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": float(rope.factor)}
        sizes["rope.scaling.original_context_length"] = rope.original
    general = {"general.architecture": architecture, "general.quantization_version": 2}
    own = {f"{architecture}.{key}": value for key, value in sizes.items()}
    return general | own | {"tokenizer.ggml.model": "none"}


def _steps(stage: Record | None) -> list[Record]:
    """A normalizer or pre-tokenizer, as the list of those that it chains."""
    stage = stage or {"normalizers": []}
    return stage.get("normalizers", stage.get("pretokenizers", [stage]))


def _split(step: Record) -> str:
    """A pre-tokenizer step's name in `_SPLITS`: its regex or type, unless an option alters it."""
    if not step.get("use_regex", True):
        return "bytes"
    if step["type"] == "Digits" and not step.get("individual_digits"):
        return "numbers"
    return step.get("pattern", {}).get("Regex", step["type"])


def _algorithm(record: Record, tokens: list[str]) -> dict[str, Any]:
    model, steps = record["model"], _steps(record.get("pre_tokenizer"))
    merges = [m if isinstance(m, str) else " ".join(m) for m in model.get("merges", ())]
    splits = tuple(map(_split, steps))
    # llama.cpp leaves out NFC, which changes only text that is not composed already.
    steps = steps + [step for step in _steps(record.get("normalizer")) if step["type"] != "NFC"]
    kinds = {step["type"] for step in steps}
    if merges and model.get("byte_fallback") and kinds <= {"Prepend", "Replace", "Metaspace"}:
        # SentencePiece first joins the pair whose token has the highest score.
        ranks = {merge.replace(" ", ""): i for i, merge in reversed(list(enumerate(merges)))}
        scores = [-float(ranks.get(token, len(merges))) for token in tokens]
        never = any(step.get("prepend_scheme") == "never" for step in steps)
        spaced = "Prepend" in kinds or ("Metaspace" in kinds and not never)
        return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": spaced}
    plain = len(steps) == len(splits) and not any(step.get("add_prefix_space") for step in steps)
    if merges and plain and splits in _SPLITS:
        return {"model": "gpt2", "pre": _SPLITS[splits], "merges": merges}
    raise ValueError(
        "The model's tokenizer.json is none that llama.cpp is known to match: those of GPT-2, "
        "Llama, Mistral, Qwen and SmolLM. Write a folder instead, which keeps any tokenizer."
    )


def vocabulary(source: Source) -> dict[str, Any]:
    """The keys under `tokenizer.`, or `ValueError` if llama.cpp would tokenize differently."""
    opening, record = source.opening, source.tokenizer_record
    settings = source.read("special_tokens_map.json", needed=False)
    settings |= source.read("tokenizer_config.json", needed=False)
    kind, size = optional("gguf").TokenType, source.config.vocabulary
    ids = record["model"]["vocab"] if isinstance(record["model"]["vocab"], dict) else {}
    byte = re.compile("<0x[0-9A-F]{2}>").fullmatch
    entries = {i: (token, kind.BYTE if byte(token) else kind.NORMAL) for token, i in ids.items()}
    for added in record.get("added_tokens") or ():
        token_type = kind.CONTROL if added["special"] else kind.USER_DEFINED
        entries[added["id"]] = added["content"], token_type
    # An embedding often has more rows than there are tokens.
    rows = [entries.get(i, (f"[PAD{i}]", kind.UNUSED)) for i in range(size)]
    tokens = [token for token, _ in rows]
    own = _algorithm(record, tokens) | {"tokens": tokens, "token_type": [int(k) for _, k in rows]}
    for role, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        token, number = settings.get(f"{role}_token"), source.record.get(f"{role}_token_id")
        token = token.get("content") if isinstance(token, dict) else token
        number = tokens.index(token) if token in tokens else number
        number = number[0] if number and isinstance(number, list) else number
        if isinstance(number, int) and 0 <= number < size:
            own[f"{key}_token_id"] = number
    own |= {"add_bos_token": bool(opening)} | ({"bos_token_id": opening[0]} if opening else {})
    # A chat model may end its turn with other tokens than `eos`. llama.cpp has room for two.
    ends = (source.record | source.read("generation_config.json", False)).get("eos_token_id")
    ends = [i for i in (ends if isinstance(ends, list) else [ends]) if i in range(size)]
    others = [i for i in reversed(ends) if i != own.get("eos_token_id")]
    own |= dict(zip(["eot_token_id", "eom_token_id"], others, strict=False))
    return {f"tokenizer.ggml.{key}": x for key, x in own.items()} | {
        f"tokenizer.chat_template.{name}".removesuffix(".default"): template
        for name, template in source.templates().items()
    }
