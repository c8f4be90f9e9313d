"""`python -m jaxquant quantize` on tiny models. `tests/models/test_servers.py` runs its outputs."""

import functools
import json
import re
import shutil
import weakref

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.__main__ import main
from jaxquant.cli import quantize
from jaxquant.interchange import gguf, hf
from jaxquant.models import decoder, llama_cpp
from jaxquant.models.source import Source, load
from tests.models import tiny

RECORD = tiny.CONFIGS["llama-biases"] | {"intermediate_size": 64, "num_key_value_heads": 4}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(tiny.TEXT, encoding="utf-8")
    return tiny.write_model(tmp_path / "model", RECORD, "bfloat16")


def command(line):
    return main(["quantize", *line.split()])


def reported(text):
    """Each row's KL and perplexity."""
    rows = re.findall(r"^(float|this file|to nearest) +(\S+) +(\S+)$", text, re.MULTILINE)
    return {name: (float(kl), float(perplexity)) for name, kl, perplexity in rows}


def assert_scores(row, config, params, native, tokens, fn=lambda fn: fn):
    run = jax.jit(functools.partial(decoder.logits, config))
    p, q = (
        np.float64([jax.nn.log_softmax(f(own, window)) for window in tokens])
        for f, own in ((run, native), (fn(run), params))
    )
    surprise = -np.take_along_axis(q[:, :-1], tokens[:, 1:, None], 2).mean()
    # The last digits that are printed.
    assert row[0] == pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), abs=1e-4)
    assert row[1] == pytest.approx(np.exp(surprise), abs=0.01, rel=1e-4)


def test_it_reports_on_the_file_as_it_is_read_back(model, capsys, monkeypatch):
    monkeypatch.setattr(quantize.layers, "_ROWS", 160)
    assert command("model out.gguf --format Q3_K --test text --test-tokens 64") == 0
    printed, file = capsys.readouterr().out, gguf.read("out.gguf")
    config, native, tokenizer = load(model)
    params = {
        name: llama_cpp.reordered(config, name, np.asarray(file[own]), back=True)
        for name, own in llama_cpp.names(config).items()
    }
    tokens = np.array([tokenizer.encode(tiny.TEXT).ids[:64]])

    assert "q3_k cannot hold rows of 64, so 14 matrices fall back to q4_0." in printed
    assert "4.50 bits a weight in the layers" in printed
    assert file.metadata["tokenizer.chat_template"] == tiny.TEMPLATE
    name = "model.layers.1.self_attn.k_proj.weight"
    np.testing.assert_array_equal(params[name], jq.quantize(native[name], "q4_0"))
    assert reported(printed)["this file"][0] > 1e-3
    assert_scores(reported(printed)["this file"], config, params, native, tokens)
    assert_scores(reported(printed)["float"], config, native, native, tokens)


@pytest.mark.slow
def test_layer_by_layer_is_sequential_gptq_of_the_whole_model(model, capsys, monkeypatch):
    read, alive, most = Source.weight, weakref.WeakValueDictionary(), [0]

    def counted(source, name):
        alive[name] = x = read(source, name)
        most.append(sum("_proj.weight" in key for key in alive))
        return x

    monkeypatch.setattr(Source, "weight", counted)
    line = "model out --format w=int3/32 --text text --tokens 512 --test text --test-tokens 128"
    assert command(line) == 0
    assert 0 < max(most) <= 7
    scores, (config, native, _) = reported(capsys.readouterr().out), load(model)
    batches = [(w,) for w in quantize.windows(Source(model), model.parent / "text", 512, True)]
    plan, fn = {"*_proj*": "w=int3/32:scale(bf16)"}, functools.partial(decoder.logits, config)
    whole, folder = jq.gptq(fn, plan, native, batches, sequential=True), hf.read("out")

    for name in (name for name in whole if "_proj.weight" in name):
        # Sums in another order may tip a tie, and the rest of that row follows it.
        assert np.mean(whole[name].unpacked() == folder[name].unpacked()) > 0.95, name
    assert scores["this file"][0] < 0.75 * scores["to nearest"][0]


@pytest.mark.slow
def test_static_inputs_are_equalized_calibrated_and_read_back(model, capsys, recwarn):
    line = "--format w=int8,a=int4/tensor --text text --tokens 256 --test text --test-tokens 64"
    assert command(f"model out {line}") == 0
    printed = capsys.readouterr().out
    assert "transformers alone" in printed
    assert printed.count("round most entries") == 1 and "Give a --format with dynamic" in printed
    assert "mask=" not in printed and not [w for w in recwarn if w.category is UserWarning]
    assert "--test is the calibration text" in printed
    (config, native, tokenizer), folder = load(model), hf.read("out")
    params = {n: x if isinstance(x, jq.QArray) else x.astype("f4") for n, x in folder.items()}
    tokens = np.array([tokenizer.encode(tiny.TEXT).ids[:64]])

    assert len(folder.plan.statics) == 14
    gain = "model.layers.1.input_layernorm.weight"
    assert np.ptp(params[gain]) < np.ptp(native[gain]) / 2
    plan = folder.plan.replace(rules={"head:*": "native"} | dict(folder.plan.rules))
    row = reported(printed)["this file"]
    assert_scores(row, config, params, native, tokens, jq.with_precision(plan))


def test_a_folder_is_complete_and_replaced_whole_or_not_at_all(model, monkeypatch, capsys):
    def contents():
        return {path.name: path.read_bytes() for path in (model.parent / "out").iterdir()}

    def full(*args):
        raise OSError("No space left on device")

    (model / "chat_template.jinja").write_text("old")
    assert command("model out --format W4A16") == 0
    assert "int4/128 cannot hold rows of 64, so 14 matrices fall back to int4/64." in (
        capsys.readouterr().out
    )
    before = contents()
    assert before.keys() == {path.name for path in model.iterdir()}
    (model / "chat_template.jinja").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", full)
        assert command("model out --format W4A16") == 2
    assert contents() == before
    users = {"LICENSE-mine", "chat_template.jinja.bak", "tokenizer_config.old.json"}
    for name in users:
        (model.parent / "out" / name).touch()
    assert command("model out --format W4A16") == 0
    assert "will replace the model in out" in capsys.readouterr().out
    assert contents().keys() == before.keys() - {"chat_template.jinja"} | users


def test_another_tools_model_is_not_replaced(model, capsys):
    (folder := model.parent / "awq").mkdir()
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "awq"}}')
    assert command("model awq --format W4A16") == 2
    assert "Name a new folder" in capsys.readouterr().err


def test_all_chat_templates_and_ends_of_a_turn_come_along(model):
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("tools")
    (model / "chat_template.jinja").write_text("chat")
    (model / "generation_config.json").write_text('{"eos_token_id": [1, 7, 9]}')
    found = llama_cpp.vocabulary(Source(model))
    assert [found[f"tokenizer.ggml.{x}_token_id"] for x in ("eos", "eom", "eot")] == [1, 7, 9]
    assert [found[f"tokenizer.chat_template{x}"] for x in ("", ".tool_use")] == ["chat", "tools"]
    assert command("model out --format W4A16") == 0
    named = json.loads((model.parent / "out/tokenizer_config.json").read_text())["chat_template"]
    assert {x["name"]: x["template"] for x in named} == {"default": "chat", "tool_use": "tools"}
    assert not (model.parent / "out/chat_template.jinja").exists()


def test_the_tokenizer_is_parsed_once(model, monkeypatch):
    names, read = [], Source.read

    def counted(source, name, needed=True):
        names.append(name)
        return read(source, name, needed)

    monkeypatch.setattr(Source, "read", counted)
    (model / "model.safetensors").unlink()
    assert command("model out.gguf --format q4_0 --text text --test text") == 2
    assert names.count("tokenizer.json") == 1 and "generation_config.json" in names
    assert (source := Source(model)).tokenizer is source.tokenizer


def test_a_tied_pair_may_be_stored_as_the_head(model):
    tensors = {name: x for name, x in hf.read(model).items() if "embed" not in name}
    hf.write(model, tensors, RECORD | {"tie_word_embeddings": True})
    assert (Source(model).weight("model.embed_tokens.weight") == tensors["lm_head.weight"]).all()


def test_a_name_on_the_hub_is_judged_before_its_weights_are_fetched(model, monkeypatch):
    def download(name, allow_patterns):
        for path in (path for pattern in allow_patterns for path in model.glob(pattern)):
            shutil.copy(path, cache)
        return cache

    (cache := model.parent / "cache").mkdir()
    hf.write(model, dict(hf.read(model)), RECORD, max_shard_bytes=1e5)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert command("owner/name out --format q4_0") == 2
    assert not list(cache.glob("*.safetensors"))
    assert Source("owner/name").tensors.keys() == hf.read(model).keys()


REFUSED_LINES = {
    "model o.gguf --format int4/128": "GGUF has no type for int4/128",
    "model o.gguf --format Q4_K_M": "is a mix of types",
    "model o.gguf --format w=q4_0,a=int8": "llama.cpp decides",
    "model o.gguf --format fp8": "GGUF has no type",
    "model o --format q4_0": "must end in .gguf",
    "model o --format q4_0+smooth --text text": "must end in .gguf",
    "model o.gguf --format IQ3_XXS": "GGUF's types are q4_0",
    "model o --format w=nf4": "compressed-tensors cannot hold",
    "model o --format bf16": "compressed-tensors cannot hold",
    "model o --format int8+rotate": "No file can hold",
    "model o --format int8+smooth": "need --text",
    "model o --format ozaki": "No file can hold",
    "model o --format NVFP4": "need --text",
    "model o --format int9": "No format is named",
    "model model --format W8A8": "holds other files",
    "model . --format W8A8": "holds other files",
    "model text --format W8A8": "it is a file",
    "model no/o --format W8A8": "there is no folder",
    "model no/o.gguf --format q4_0": "there is no folder",
    "model o --format W8A8 --text none": "No such file",
    "model o --format W8A8 --test model/config.json --test-tokens 3": "at least 32",
    "none o --format W8A8": "There is no folder none",
    "text o --format W8A8": "Give the folder",
}


@pytest.mark.parametrize("line", REFUSED_LINES)
def test_a_bad_argument_is_refused_before_any_weight_is_read(line, model, capsys):
    (model / "model.safetensors").unlink()
    assert command(line) == 2
    assert REFUSED_LINES[line] in capsys.readouterr().err
    assert {path.name for path in model.parent.iterdir()} == {"model", "text"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gemma2"}, "'gemma2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 3}}, "mscale"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_what_the_decoder_lacks_is_refused_by_name(change, cause, model, capsys):
    (model / "model.safetensors").unlink()
    (model / "config.json").write_text(json.dumps(RECORD | change))
    assert command("model o --format W8A8") == 2
    assert re.search(f"{cause}.*Your own model", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mlp_bias": False}, "the config has no use for it"),
        ({"num_hidden_layers": 3}, "no file holds it"),
        ({"intermediate_size": 128}, "the config needs floats"),
        ({"tie_word_embeddings": True}, "a head of its own"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized already"),
    ],
)
def test_weights_that_the_config_does_not_describe_are_refused(change, cause, model, capsys):
    (model / "config.json").write_text(json.dumps(RECORD | change))
    assert command("model o --format W8A8") == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    [
        ('"version"', '"normalizer": {"type": "Lowercase"}, "version"'),
        ('"use_regex": true', '"use_regex": false'),
        ('"individual_digits": true', '"individual_digits": false'),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(change, model, capsys):
    (model / "tokenizer.json").write_text(json.dumps(tiny.byte_tokenizer()).replace(*change))
    assert command("model o.gguf --format q4_0") == 2
    assert "Write a folder instead" in capsys.readouterr().err


def test_texts_are_read_as_they_are_saved_and_sampled_throughout(model):
    source, path = Source(model), model.parent / "text"
    ids = source.tokenizer.encode(tiny.TEXT).ids
    rows = np.reshape(ids[: len(ids) // 128 * 128], (-1, 128))
    path.write_text(tiny.TEXT, encoding="utf-8-sig", newline="\r\n")
    assert (quantize.windows(source, path, 256, False) == rows[:2]).all()
    assert (quantize.windows(source, path, 256, True) == rows[[0, len(rows) // 2]]).all()
    for data, cause in [(tiny.TEXT.encode(x), "UTF-8") for x in ("utf-16", "utf-16-le")]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=cause):
            quantize.windows(source, path, 256, True)
    path.write_text("Too short.")
    with pytest.raises(ValueError, match="at least 32"):
        quantize.windows(source, path, 256, True)
