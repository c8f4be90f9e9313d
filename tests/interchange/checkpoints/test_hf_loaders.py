"""What transformers and vLLM need of a folder, without them. `test_architectures.py` has them."""

import functools
import json
import re
import warnings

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


def test_a_quantized_head_is_named_since_it_is_no_linear_in_vllm(tmp_path, q):
    hf.write(tmp_path, dict.fromkeys(["layers.0.up.weight", "lm_head.weight"], q["int8"]), {})
    (group,) = hf.read(tmp_path).config["quantization_config"]["config_groups"].values()
    assert {"Linear", "lm_head"} <= {*group["targets"]}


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
    with pytest.raises(ValueError, match="cannot load this module in nvfp4"):
        hf.write(tmp_path, {"embed_tokens.weight": fp4}, config)


@functools.cache
def quantized(format):
    return jq.quantize(normal(256, 256), format) if format else normal(256, 256)


def written(folder, formats, config=None, plan=None):
    """Writes modules in these formats. Gives each group's layout, and what is said of vLLM."""
    tensors = {f"{name}.weight": quantized(format) for name, format in formats.items()}
    with warnings.catch_warnings(record=True, action="always") as caught:
        hf.write(folder, tensors, config or {}, plan=plan)
    groups = hf.read(folder).config["quantization_config"]["config_groups"].values()
    return [group["format"] for group in groups], " ".join(str(w.message) for w in caught)


SIGLIP = {"model_type": "gemma3", "vision_config": {"model_type": "siglip_vision_model"}}


@pytest.mark.parametrize(
    ("config", "module", "packed"),
    [
        ({"model_type": "t5"}, "encoder.block.0.layer.0.SelfAttention.q", False),
        ({"model_type": "falcon"}, "transformer.h.0.mlp.dense_h_to_4h", False),
        ({"model_type": "falcon_h1"}, "model.layers.0.feed_forward.up_proj", True),
        ({"model_type": "gpt_bigcode"}, "transformer.h.0.mlp.c_proj", False),
        ({"model_type": "gpt_bigcode"}, "transformer.h.0.mlp.c_fc", True),
        (SIGLIP, "vision_tower.encoder.layers.0.mlp.fc1", False),
        (SIGLIP, "language_model.layers.0.mlp.up_proj", True),
        ({}, "embed_tokens", False),
    ],
)
def test_layers_that_transformers_initializes_are_not_packed(tmp_path, config, module, packed):
    layouts, said = written(tmp_path, {module: "int4/32"}, config)
    assert layouts == ["pack-quantized" if packed else "naive-quantized"]
    assert ("for transformers alone" in said) != packed
    assert_array_equal(hf.read(tmp_path)[f"{module}.weight"], quantized("int4/32"))


@pytest.mark.parametrize(
    ("attention", "experts", "plan", "message"),
    [
        ("int8", (None, None), None, "is float among"),
        ("fp8", (None, None), None, None),
        ("fp8", ("int4/32", "int4/32"), None, None),
        (None, ("fp8", "fp8"), None, None),
        ("fp8", ("fp8", None), None, "differs in format"),
        (None, ("uint4/32", "uint4/32"), None, "cannot stack"),
        (None, ("fp8/128x128", "fp8/128x128"), None, "cannot stack"),
        (None, ("nvfp4", "nvfp4"), None, "cannot stack"),
        (None, ("int8", "int8"), "int8", "cannot stack"),
        (None, ("fp8", "fp8"), "fp8", "has rounded inputs"),
    ],
)
def test_experts_must_be_such_as_transformers_stacks(tmp_path, attention, experts, plan, message):
    formats = {"o_proj": attention} | {f"mlp.experts.{i}.w2": x for i, x in enumerate(experts)}
    if message:
        with pytest.raises(ValueError, match=rf"'mlp\.experts\.\d\.w2' .*{message}.*Give all"):
            written(tmp_path, formats, plan=plan)
        assert not list(tmp_path.iterdir())
    # Llama 4's experts stay linear layers.
    assert written(tmp_path, formats, {"model_type": "llama4" if message else "mixtral"}, plan)[0]


@pytest.mark.parametrize(
    ("weights", "inputs", "layout", "message"),
    [
        ("int4/32", None, "pack", None),
        ("int4/32", "int8", "pack", None),
        ("int8", "int8", "int", None),
        ("int8/tensor", "uint8", "int", None),
        ("int8/128", "int8", "pack", None),
        ("uint8", "int8", "pack", None),
        ("int8", "int8/128", "pack", None),
        ("fp8", None, "float", None),
        ("fp8", "fp8", "float", None),
        ("fp8/128x128", "fp8/128", "float", None),
        ("nvfp4", None, "nvfp4-pack", None),
        ("mxfp4", "mxfp4:even", "mxfp4-pack", None),
        ("int8/tensor", None, "pack", "a scale for each row"),
        ("int8/128x128", None, "pack", "a scale for each row"),
        ("int8/128x128", "int8", "int", "needs w=int8 or"),
        ("int4/32", "uint8", "pack", "dynamic ones in int8"),
        ("fp8/128", None, "float", "needs w=fp8 or"),
        ("fp8", "fp8/tensor", "float", "by row or static"),
        ("fp8", "int8", "float", "inputs in fp8"),
        ("fp8/128x128", "fp8", "float", "a=fp8/128"),
        ("nvfp4", "int8", "nvfp4-pack", "a=nvfp4"),
        ("mxfp4", None, "mxfp4-pack", "rounds the inputs to mxfp4"),
    ],
)
def test_what_vllm_would_refuse_or_change_is_said(tmp_path, weights, inputs, layout, message):
    plan = inputs and f"w=stored,a={inputs}"
    layouts, said = written(tmp_path, {"up": weights}, plan=plan)
    assert layouts == [f"{layout}-quantized"]
    assert re.search(f"transformers alone.*'up'.*{message}", said) if message else not said


@pytest.mark.parametrize("other", ["int8", None])
def test_siblings_that_vllm_joins_need_one_format(tmp_path, other):
    formats = {"a.q_proj": "int4/32", "a.k_proj": "int4/32", "b.v_proj": other}
    assert not written(tmp_path, formats)[1]
    assert "one format" in written(tmp_path, formats | {"a.v_proj": other})[1]


def test_scales_that_vllm_would_not_keep(tmp_path):
    params = {"a.q_proj.weight": W, "a.k_proj.weight": W}

    def apart(params, x):
        return [(i + 1) * x @ w.T for i, w in enumerate(params.values())]

    plan = jq.calibrate(apart, "w=int8,a=int8/tensor", params, [(W,)])
    with pytest.warns(UserWarning, match="under one input_scale"):
        hf.write(tmp_path, dict.fromkeys(params, jq.quantize(W, "int8")), {}, plan=plan)
    with pytest.warns(UserWarning, match="float inputs, or dynamic ones"):
        hf.write(tmp_path, dict.fromkeys(params, jq.quantize(W, "int4/32")), {}, plan=plan)
    tensors = {name: jq.quantize((i + 1) * W, "fp8/tensor") for i, name in enumerate(params)}
    with pytest.warns(UserWarning, match="under one weight_scale"):
        hf.write(tmp_path, tensors, {}, plan="fp8")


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
