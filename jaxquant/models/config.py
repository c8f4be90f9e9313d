"""A model's config.json, as the few numbers that the decoder needs.

Defaults are those of transformers. A setting that would change the logits, and that the decoder
does not implement, is refused by name.
"""

import dataclasses
import math

import numpy as np

from jaxquant.interchange.hf.settings import Record, positive, setting

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
Shapes = dict[str, tuple[int, ...]]

_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": _QWEN | {"num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
# Each kind of rope scaling, with its settings and their defaults.
_ROPES: dict[str, dict[str, float | None]] = {
    "default": {},
    "linear": {"factor": None},
    "llama3": {"factor": None, "low_freq_factor": None, "high_freq_factor": None},
    "yarn": {"factor": None, "beta_fast": 32, "beta_slow": 1},
}
_ORIGINAL = "original_max_position_embeddings"


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary embeddings. `original` is the unscaled context; later fields are config.json's."""

    kind: str
    base: float
    original: int
    factor: float = 1
    low_freq_factor: float = 1
    high_freq_factor: float = 4
    beta_fast: float = 32
    beta_slow: float = 1

    def stretch(self, width: int) -> np.ndarray:
        """The divisor that rope scaling applies to each frequency of a head `width` wide."""
        pairs = np.arange(width // 2)
        turns = self.original / (2 * np.pi) * self.base ** (-2 * pairs / width)
        kept = np.zeros(len(pairs))  # Fast pairs keep their speed, and slow ones take the factor.
        if self.kind == "llama3":
            kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        elif self.kind == "yarn":
            betas = np.array([self.beta_fast, self.beta_slow])
            fast, slow = width / 2 * np.log(turns[0] / betas) / np.log(self.base)
            first, last = max(math.floor(fast), 0), min(math.ceil(slow), width - 1)
            kept = 1 - (pairs - first) / (last - first or 1e-3)
        kept = kept.clip(0, 1)
        return 1 / (kept + (1 - kept) / self.factor)

    @property
    def gain(self) -> float:
        """YaRN's attention factor, which multiplies both queries and keys. Otherwise 1."""
        return 1 + 0.1 * math.log(max(self.factor, 1)) * (self.kind == "yarn")


@dataclasses.dataclass(frozen=True)
class Config:
    """A decoder's sizes. It is hashable, so it can be a static argument.

    Attributes:
        family: The config's `model_type`.
        inner: The width inside the MLP.
        context: The most tokens that the model was made for.
        windows: Each layer's sliding window, counting the current token. None is full attention.
        biased: The projections that have a bias, as in `"self_attn.q_proj"`.
        tied: Whether the embedding is the head too.
    """

    family: str
    vocabulary: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    epsilon: float
    rope: Rope
    windows: tuple[int | None, ...]
    biased: tuple[str, ...]
    tied: bool

    @property
    def depth(self) -> int:
        return len(self.windows)

    @property
    def head(self) -> str:
        """The name of the weight that gives the logits."""
        return EMBEDDING if self.tied else HEAD

    def layer_shapes(self) -> Shapes:
        """A layer's tensors, by their names within it."""
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        modules: Shapes = {
            "input_layernorm": (self.width,),
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "post_attention_layernorm": (self.width,),
            "mlp.gate_proj": (self.inner, self.width),
            "mlp.up_proj": (self.inner, self.width),
            "mlp.down_proj": (self.width, self.inner),
        }
        if self.family == "qwen3":
            modules |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (self.head_width,))
        biases = {f"{module}.bias": modules[module][:1] for module in self.biased}
        return {f"{module}.weight": shape for module, shape in modules.items()} | biases

    def shapes(self) -> Shapes:
        """All tensors, by their names in a checkpoint."""
        own, table = self.layer_shapes(), (self.vocabulary, self.width)
        layers = {f"model.layers.{i}.{n}": own[n] for i in range(self.depth) for n in own}
        return {EMBEDDING: table, **layers, NORM: (self.width,), self.head: table}


def _rope(record: Record, context: int) -> Rope:
    own = setting(record, "rope_scaling", {}, dict) or setting(record, "rope_parameters", {}, dict)
    kind = setting(own, "rope_type", own.get("type", "default"), *_ROPES)
    known = {"rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL, *_ROPES[kind]}
    if others := sorted(key for key in own.keys() - known if own[key] is not None):
        raise ValueError(f"the rope setting {others[0]} is not implemented")
    # As in transformers, only the original length is taken from the top level first.
    own = {**record, **own} | {key: record[key] for key in [_ORIGINAL] if record.get(key)}
    setting(own, "partial_rotary_factor", 1, 1)
    setting(own, "rope_interleaved", False, False)
    numbers = {key: positive(own, key, usual, False) for key, usual in _ROPES[kind].items()}
    base = positive(own, "rope_theta", 10000, False)
    return Rope(kind, float(base), positive(own, _ORIGINAL, context), **numbers)


def _windows(record: Record, family: str) -> tuple[int | None, ...]:
    depth = positive(record, "num_hidden_layers")
    sliding = [family == "mistral"] * depth
    if family.startswith("qwen") and setting(record, "use_sliding_window", False, bool):
        sliding = [i >= setting(record, "max_window_layers", 28, int) for i in range(depth)]
    if kinds := setting(record, "layer_types", [], list):
        known = ["full_attention", "sliding_attention"][: 1 + family.startswith("qwen")]
        if len(kinds) != depth or family == "mistral" or any(k not in known for k in kinds):
            raise ValueError(f"these layer_types are not implemented for {family}")
        sliding = [kind == "sliding_attention" for kind in kinds]
    used = any(sliding) and record.get("sliding_window") is not None
    return tuple(positive(record, "sliding_window") if used and s else None for s in sliding)


def parse(record: Record) -> Config:
    """The config that a config.json describes, or `ValueError` with what is not implemented."""
    family = setting(record, "model_type", None, *_DEFAULTS)
    record = {**_DEFAULTS[family], **record}
    usual = [f"{family.capitalize()}ForCausalLM"]
    setting(record, "architectures", usual, usual)
    setting(record, "hidden_act", "silu", "silu", "swish")
    setting(record, "is_causal", True, True)
    if "AutoModelForCausalLM" in setting(record, "auto_map", {}, dict):
        raise ValueError("the config's auto_map gives the model code of its own")
    biased = [f"self_attn.{x}_proj" for x in "qkv" if family == "qwen2"]
    if family in ("llama", "qwen3") and setting(record, "attention_bias", False, bool):
        biased += [f"self_attn.{x}_proj" for x in "qkvo"]
    if family == "llama" and setting(record, "mlp_bias", False, bool):
        biased += [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    width, heads = positive(record, "hidden_size"), positive(record, "num_attention_heads")
    context = positive(record, "max_position_embeddings")
    config = Config(
        family=family,
        vocabulary=positive(record, "vocab_size"),
        width=width,
        inner=positive(record, "intermediate_size"),
        heads=heads,
        kv_heads=positive(record, "num_key_value_heads", heads),
        head_width=positive(record, "head_dim", width // heads),
        context=context,
        epsilon=float(positive(record, "rms_norm_eps", 1e-6, False)),
        rope=_rope(record, context),
        windows=_windows(record, family),
        biased=tuple(biased),
        tied=setting(record, "tie_word_embeddings", False, bool),
    )
    if heads % config.kv_heads or config.head_width % 2:
        raise ValueError("num_key_value_heads must divide num_attention_heads, and 2 head_dim")
    return config
