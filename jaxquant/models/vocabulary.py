"""A model's tokenizer and chat template, as the metadata of a GGUF file.

llama.cpp does not run a tokenizer.json. It has tokenizers of its own, chosen by name, so the one
that splits text in the same way must be recognized. Any other is refused.
"""

import re
from collections.abc import Mapping
from typing import Any

from jaxquant.interchange.gguf.package import import_gguf
from jaxquant.models.source import Source

Record = Mapping[str, Any]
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


def _steps(stage: Record | None) -> list[Record]:
    """A normalizer or pre-tokenizer, as the list of those that it chains."""
    stage = stage or {"normalizers": []}
    return stage.get("normalizers", stage.get("pretokenizers", [stage]))


def _split(step: Record) -> str:
    """A pre-tokenizer's pattern or type. Two types have an option that makes them another."""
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


def metadata(source: Source) -> dict[str, Any]:
    """The keys under `tokenizer.`, or `ValueError` if llama.cpp would tokenize differently."""
    opening, record = source.opening, source.read("tokenizer.json")
    settings = source.read("special_tokens_map.json", False) | source.read(
        "tokenizer_config.json", False
    )
    kind, size = import_gguf().TokenType, source.config.vocabulary
    ids = record["model"]["vocab"] if isinstance(record["model"]["vocab"], dict) else {}
    byte = re.compile("<0x[0-9A-F]{2}>").fullmatch
    entries = {i: (token, kind.BYTE if byte(token) else kind.NORMAL) for token, i in ids.items()}
    for added in record.get("added_tokens") or ():
        entries[added["id"]] = (
            added["content"],
            kind.CONTROL if added["special"] else kind.USER_DEFINED,
        )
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
