"""What transformers and vLLM need of a folder, without them. `test_architectures.py` has them."""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxquant as jq
from jaxquant.interchange import hf
from tests.formats.common import normal
from tests.interchange.checkpoints.tools import FIXTURES

W = normal(32, 64)


@pytest.fixture(scope="module")
def q():
    return {"int8": jq.quantize(W, "int8"), "int4": jq.quantize(W, "int4/32"), None: W}


def bits_at(settings, module):
    """The width that compressed-tensors gives to a Linear: by name, by pattern, then by class."""

    def names(entry):
        return re.match(entry[3:], module) if entry.startswith("re:") else entry == module

    groups = settings["config_groups"].values()
    found = [group for group in groups if any(map(names, group["targets"]))]
    found += [group for group in groups if "Linear" in group["targets"]]
    return None if any(map(names, settings["ignore"])) else found[0]["weights"]["num_bits"]


# The name of each module as it runs in transformers 5.27, its name in the file, and its format.
MODULES = {
    "llava": [
        ("model.language_model.layers.0.q_proj", "language_model.model.layers.0.q_proj", "int4"),
        ("model.language_model.layers.1.q_proj", "language_model.model.layers.1.q_proj", "int8"),
        ("model.language_model.layers.0.k_proj", "language_model.model.layers.0.k_proj", None),
        ("model.vision_tower.layers.0.q_proj", "vision_tower.vision_model.layers.0.q_proj", None),
        ("lm_head", "language_model.lm_head", "int4"),
    ],
    "qwen2_vl": [
        ("model.language_model.layers.0.q_proj", "model.layers.0.q_proj", "int4"),
        ("model.visual.blocks.0.attn.qkv", "visual.blocks.0.attn.qkv", None),
        ("lm_head", None, None),
    ],
    "whisper": [
        ("model.decoder.layers.0.fc1", "model.decoder.layers.0.fc1", "int8"),
        ("model.encoder.layers.0.fc1", "model.encoder.layers.0.fc1", None),
        ("proj_out", None, None),
    ],
    "clip": [
        ("text_model.layers.0.fc1", "text_model.layers.0.fc1", "int8"),
        ("vision_model.layers.0.fc1", "vision_model.layers.0.fc1", None),
    ],
    "gpt_neox": [("lm_head", "embed_out", "int8")],
}


@pytest.mark.parametrize("model", MODULES)
def test_the_config_names_modules_as_they_run(tmp_path, q, model):
    tensors = {f"{name}.weight": q[format] for _, name, format in MODULES[model] if name}
    hf.write(tmp_path, tensors, {})
    folder = hf.read(tmp_path)
    for name, _, format in MODULES[model]:
        assert bits_at(folder.config["quantization_config"], name) == (format and int(format[3:]))
    for name, x in tensors.items():
        assert_array_equal(folder[name], x)


def test_the_sources_ignore_stays_unless_its_module_is_now_quantized(tmp_path, q):
    ignore = ["layers.0.renamed", "re:.*gate$", "model.language_model.layers.0.up", "re:.*up$"]
    config = {"text_config": {"quantization_config": {"ignore": ignore}}}
    hf.write(tmp_path, {"model.layers.0.up.weight": q["int8"]}, config)
    written = hf.read(tmp_path).config["quantization_config"]["ignore"]
    assert [entry in written for entry in ignore] == [True, True, False, False]


@pytest.mark.parametrize(
    ("names", "config", "message"),
    [
        (["model.embed_tokens"], {"tie_word_embeddings": True}, "tie_word_embeddings"),
        (["lm_head"], {"text_config": {"tie_word_embeddings": True}}, "tie_word_embeddings"),
        (["model.embed_tokens"], {"model_type": "gemma"}, "tie_word_embeddings"),
        (["h.0.attn.c_proj"], {"model_type": "gpt2"}, "Conv1D"),
        (["mlp.experts.0.w2", "mlp.gate"], {}, "'mlp.gate' is a router"),
    ],
)
def test_what_transformers_would_not_load_is_refused(tmp_path, q, names, config, message):
    with pytest.raises(ValueError, match=message):
        hf.write(tmp_path, {f"{name}.weight": q["int8"] for name in names}, config)
    assert not list(tmp_path.iterdir())


def test_an_embedding_keeps_a_tensor_named_weight(tmp_path, q):
    config = {"model_type": "llama", "tie_word_embeddings": False}
    hf.write(tmp_path, {"embed_tokens.weight": q["int4"]}, config)
    assert b'"embed_tokens.weight":{"dtype":"I8"' in (tmp_path / "model.safetensors").read_bytes()
    assert_array_equal(hf.read(tmp_path)["embed_tokens.weight"], q["int4"])
    fp4 = hf.read(FIXTURES / "ct-nvfp4")["proj.weight"]
    with pytest.raises(ValueError, match="cannot load an embedding in nvfp4"):
        hf.write(tmp_path, {"embed_tokens.weight": fp4}, config)


@pytest.mark.parametrize("pair", ["q_proj v_proj", "gate_proj up_proj", "w1 w3"])
def test_siblings_that_vllm_joins_must_share_their_global_scales(tmp_path, pair):
    first, second = (f"layer.{name}.weight" for name in pair.split())
    small, large = (jq.quantize(x, "nvfp4") for x in (W, 2 * W))
    with pytest.raises(ValueError, match=rf"'{second}'.*weight_global_scale.*'{first[:-7]}'"):
        hf.write(tmp_path, {first: small, second: large}, {})
    tensors = {first: small, second: jq.quantize(-W, "nvfp4"), f"other.{second}": large}
    hf.write(tmp_path, tensors, {})

    def apart(params, x):
        return x @ params[first].T, 2 * x @ params[second].T

    plan = jq.calibrate(apart, "w=nvfp4,a=nvfp4", {first: W, second: W}, [(W,)])
    with pytest.raises(ValueError, match="input_global_scale"):
        hf.write(tmp_path, {first: small, second: small}, {}, plan=plan)


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["w=nvfp4,a=nvfp4", "w=mxfp4,a=mxfp4:even"])
def test_what_the_refusals_ask_for_is_written(tmp_path, spec):
    params = {f"attn.{name}_proj.weight": (i + 1) * W for i, name in enumerate("qkv")}

    def attention(params, x):
        return [x @ w.T for w in params.values()]

    plan = jq.calibrate(attention, spec, params, [(W,)]) if "nvfp4" in spec else spec
    small = jq.quantize_weights(attention, plan, params, W)
    hf.write(tmp_path, small, {}, plan=plan)
    folder = hf.read(tmp_path)
    assert folder.plan.precision_at(":attn.q_proj.weight").activations.bits == 4
    for name, x in small.items():  # The global scale is inverted, and then divided by.
        np.testing.assert_allclose(folder[name], x, rtol=6 * 2.0**-24, atol=0)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("w=stored,a=mxfp4", "plan a=mxfp4:even"),
        ("w=stored,a=int8/32:scale(f16)", r"plan a=int8/32\."),
        ("int8+rotate", r"Drop \+smooth and \+rotate"),
    ],
)
def test_a_rule_for_inputs_that_the_config_cannot_record_is_refused(tmp_path, q, plan, message):
    with pytest.raises(ValueError, match=message):
        hf.write(tmp_path, {"a.weight": q["int8"]}, {}, plan=plan)


def test_the_fp8_methods_inputs_survive_a_conversion_from_a_dict(tmp_path):
    folder = hf.read(FIXTURES / "fp8")
    hf.write(tmp_path, dict(folder), folder.config)
    assert hf.read(tmp_path).plan == folder.plan


def test_a_plain_folder_keeps_no_settings_and_spares_other_variants(tmp_path):
    settings = hf.read(FIXTURES / "gptq-4").config["quantization_config"]
    others = {"model.fp16-00001-of-00002.safetensors", "model.safetensors.index.fp16.json"}
    stale = {"quantize_config.json", "hf_quant_config.json", "model-00001-of-00002.safetensors"}
    for name in others | stale:
        (tmp_path / name).write_text(json.dumps(settings))
    hf.write(tmp_path, {"w": W}, {"text_config": {"quantization_config": settings, "depth": 1}})
    folder = hf.read(tmp_path)
    assert folder.config == {"text_config": {"depth": 1}} and np.array_equal(folder["w"], W)
    assert {p.name for p in tmp_path.iterdir()} == others | {"config.json", "model.safetensors"}
