"""Tiny random models against transformers and llama.cpp. `.ci/checkpoints` runs these."""

import inspect
import json

import gguf
import jax
import numpy as np
import pytest

from benchmarks.served import as_transformers_decodes, transformers_logits
from jaxquant.__main__ import main
from jaxquant.interchange import hf
from jaxquant.models import decoder
from jaxquant.models.source import Source, load
from tests.interchange.checkpoints.common import llama_cpp
from tests.models.tiny import CONFIGS, TEMPLATE, TEXT, write_model
from tests.partners import partner

pytestmark = pytest.mark.vendor
logits = jax.jit(decoder.logits, static_argnums=0)
PROMPT = "In the end, the 12 men  ate at the inn's table."


@pytest.mark.parametrize("name", CONFIGS)
def test_the_logits_are_those_of_transformers(name, tmp_path):
    torch, transformers = map(partner, ("torch", "transformers"))
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_config(theirs).eval()
    torch.manual_seed(0)
    tokens = np.random.default_rng(0).integers(320, size=48)
    with torch.no_grad():
        for key, x in model.named_parameters():  # Its own biases are 0, and its gains 1.
            x.normal_(float("norm" in key), 0.15)
        expected = model(torch.tensor(tokens)[None]).logits[0].numpy()
    as_published = Source(tmp_path).config
    model.save_pretrained(tmp_path)  # In the spelling of its own release.
    source = Source(tmp_path)

    got = logits(source.config, dict(source.tensors), tokens)

    assert source.config == as_published
    # A dozen float32 products of up to 128 terms, each off by about √128 ulps of its largest.
    np.testing.assert_allclose(got, expected, atol=12 * 128**0.5 * 2**-23 * np.abs(expected).max())


def quantize(*arguments):
    assert main(["quantize", *map(str, arguments)]) == 0


def results(path, prompt):
    """llama.cpp's tokens and logits."""
    options = "--prompt", prompt, "--ctx-size", 512, "--threads", 1, "--flash-attn", "off"
    llama_cpp("results", "--model", path, "--output", output := path.with_suffix(".out"), *options)
    found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(output).tensors}
    return found["tokens"], found["logits"].reshape(len(found["tokens"]), -1)


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "qwen3-sliding"])
def test_llama_cpp_gives_our_logits(name, tmp_path):
    config, params, tokenizer = load(write_model(tmp_path / "model", CONFIGS[name], "float16"))
    quantize(tmp_path / "model", path := tmp_path / "model.gguf", "--format", "f16")
    tokens, theirs = results(path, PROMPT)
    ours = logits(config, params, tokens)[: min(window or 99 for window in config.windows)]

    assert tokens.tolist() == list(tokenizer.encode(PROMPT).ids)
    # It rounds the inputs of each of 13 products in turn to float16.
    np.testing.assert_allclose(theirs[: len(ours)], ours, atol=13**0.5 * 2**-11 * abs(ours).max())


def trained(family):
    """A tokenizer.json with that family's steps, as transformers has them, and our own merges."""
    transformers, tokenizers = map(partner, ("transformers", "tokenizers"))
    splits = tokenizers.pre_tokenizers
    if family == "llama-2":
        own = tokenizers.Tokenizer(tokenizers.models.BPE())
        own.pre_tokenizer, first = splits.Metaspace(), ["<unk>", "<s>", "</s>"]
        first += [f"<0x{i:02X}>" for i in range(256)]
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=500, special_tokens=first)
    else:  # Merges are learned across all splits, so that a wrong split shows.
        own = tokenizers.Tokenizer(tokenizers.models.BPE())
        own.pre_tokenizer = splits.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": splits.ByteLevel.alphabet(), "max_token_length": 6}
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=500, **options)
    own.train_from_iterator([*TEXT.splitlines(), *[MIXED] * 40 * (family != "llama-2")], trainer)
    model = json.loads(own.to_str())["model"]
    pieces = {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}
    kind = {"llama-2": "Llama", "gpt-2": "GPT2"}.get(family, "Qwen2")
    options = {"add_bos_token": True} if family == "llama-2" else {}
    result = getattr(transformers, f"{kind}Tokenizer")(**pieces, **options).backend_tokenizer
    if family == "llama-3":
        converter = partner("transformers.convert_slow_tokenizer").TikTokenConverter
        pattern = inspect.signature(converter).parameters["pattern"].default
        result.pre_tokenizer[0] = splits.Split(tokenizers.Regex(pattern), "isolated")
    if family == "tekken":
        result.pre_tokenizer[0] = splits.Split(tokenizers.Regex(TEKKEN), "isolated")
    return json.loads(result.to_str())


TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MIXED = "He's got 1234567 camelCase a/b (café);\n\n  naïve 日本 DON'T x=1.5"


@pytest.mark.parametrize("family", ["llama-2", "llama-3", "qwen", "gpt-2", "tekken"])
def test_llama_cpp_gives_the_tokenizers_tokens(family, tmp_path):
    record = CONFIGS["llama-smol"] | {"vocab_size": 512}
    source = Source(write_model(tmp_path / "model", record, tokenizer=trained(family)))
    quantize(source.folder, path := tmp_path / "model.gguf", "--format", "f16")
    prompt = MIXED + TEXT[:300].replace("\\", "")
    assert results(path, prompt)[0].tolist() == list(source.tokenizer.encode(prompt).ids)


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "TQ2_0"])
def test_short_rows_fall_back_as_llama_cpps_do(kind, tmp_path):
    record = CONFIGS["llama-smol"] | {"intermediate_size": 48, "num_hidden_layers": 1}
    model, paths = write_model(tmp_path / "model", record), [tmp_path / f"{x}.gguf" for x in "abc"]
    quantize(model, paths[0], "--format", "f16")
    quantize(model, paths[1], "--format", kind)
    llama_cpp("quantize", paths[0], paths[2], kind, 1)
    # Its mixes give finer types to some of the others.
    plain = [f"blk.0.{name}.weight" for name in ("attn_q", "ffn_up", "ffn_down")]
    ours, theirs = (
        {t.name: t.tensor_type for t in gguf.GGUFReader(path).tensors if t.name in plain}
        for path in paths[1:]
    )
    assert ours == theirs and len(ours) == 3


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "NVFP4A16", "W8A8", "FP8_DYNAMIC"])
def test_transformers_generates_from_a_folder(scheme, tmp_path):
    model = write_model(tmp_path / "model", CONFIGS["qwen2"], "bfloat16")
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("tools")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    quantize(model, path := tmp_path / "small", "--format", scheme)
    writer = partner("transformers").pipeline("text-generation", str(path))
    (answer,) = writer([{"role": "user", "content": "Hi"}], min_new_tokens=3, max_new_tokens=3)
    assert answer["generated_text"][-1]["role"] == "assistant"
    assert writer.tokenizer.chat_template == {"default": TEMPLATE, "tool_use": "tools"}

    config, native, tokenizer = load(model)
    tokens = np.array(tokenizer.encode(PROMPT).ids)
    (theirs,) = transformers_logits(path, tokens[None])
    params = {name: as_transformers_decodes(x) for name, x in hf.read(path).items()}
    ours, floats = (logits(config, own, tokens) for own in (params, native))
    bound = 12 * 128**0.5 * 2**-23 * abs(ours).max()  # As for the float models.
    if "A16" in scheme:
        assert abs(ours - theirs).max() < bound < abs(ours - floats).max()
    else:  # Its inputs have as many bits as its weights, so they add about as much error again.
        assert bound < np.linalg.norm(ours - theirs) < 2 * np.linalg.norm(ours - floats)
