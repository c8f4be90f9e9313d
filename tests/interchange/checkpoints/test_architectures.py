"""Tiny random models of several architectures, through transformers. `.ci/checkpoints` runs these.

A folder that we write must load with no missing tensor, and give the logits of the float folder
that holds the dequantized values.
"""

import json
import re

import numpy as np
import pytest

import jaxquant as jq
from jaxquant.interchange import hf
from tests.interchange.checkpoints import tools
from tests.partners import partner

pytestmark = pytest.mark.vendor
TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 40,
}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"), 0)
MODELS = {
    "LlamaForCausalLM": TEXT | {"tie_word_embeddings": True},
    "GPTNeoXForCausalLM": TEXT | {"tie_word_embeddings": False},
    "GPT2LMHeadModel": {"n_embd": 64, "n_head": 2, "n_layer": 1, "vocab_size": 40} | IDS,
    "BertForMaskedLM": TEXT,
    "FalconForCausalLM": {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    | {"vocab_size": 40},
    "MixtralForCausalLM": TEXT | {"num_local_experts": 2},
    "WhisperForConditionalGeneration": IDS
    | {"d_model": 64, "vocab_size": 40, "num_mel_bins": 4, "max_source_positions": 4}
    | {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 96}.items()
    },
    "LlavaForConditionalGeneration": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": VISION | {"num_hidden_layers": 2, "image_size": 8, "patch_size": 4},
        "image_token_index": 39,
    },
    "Qwen2VLForConditionalGeneration": {
        "text_config": TEXT
        | IDS
        | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
        "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2},
    },
}


@pytest.fixture(autouse=True)
def torch():
    return partner("torch")


def saved(name, folder):
    """The class, and the float folder that transformers writes for it."""
    import torch
    import transformers

    torch.manual_seed(0)
    cls = getattr(transformers, name)
    cls(cls.config_class(**json.loads(json.dumps(MODELS[name])))).save_pretrained(folder)
    return cls, hf.read(folder)


def logits(cls, folder):
    import torch

    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    tokens = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])
    inputs = {"input_ids": tokens}
    if "Whisper" in cls.__name__:
        inputs = {"input_features": torch.ones(1, 4, 8), "decoder_input_ids": tokens}
    if "Llava" in cls.__name__:
        tokens[0, :4], inputs["pixel_values"] = 39, torch.ones(1, 3, 8, 8)
    return model(**inputs).logits.detach().numpy()


def quantized(floats, formats):
    """Each matrix takes the format of the first pattern that is found in its name."""
    tensors = dict(floats)
    for name, x in tensors.items():
        format = next((f for pattern, f in formats.items() if re.search(pattern, name)), None)
        if format and x.ndim == 2:
            tensors[name] = jq.quantize(x, format)
    assert any(isinstance(x, jq.QArray) for x in tensors.values())
    return tensors


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("LlamaForCausalLM", {"1.mlp": "int8", "_proj": "int4/32"}),
        ("GPTNeoXForCausalLM", {"layers": "int4/32"}),
        ("GPTNeoXForCausalLM", {"embed_in|embed_out": "int8", "layers": "int4/32"}),
        ("BertForMaskedLM", {r"layer\.": "int4/32"}),
        ("FalconForCausalLM", {"mlp": "int8", "attention": "int4/32"}),
        ("MixtralForCausalLM", {"experts|_proj": "int4/32"}),
        ("MixtralForCausalLM", {"_proj": "fp8"}),
        ("WhisperForConditionalGeneration", {"layers": "int4/32"}),
        ("WhisperForConditionalGeneration", {"decoder.layers": "int4/32"}),
        ("LlavaForConditionalGeneration", {"language.*layers": "int4/32"}),
        ("LlavaForConditionalGeneration", {"vision.*layers": "int8"}),
        ("LlavaForConditionalGeneration", {"lm_head|down|linear_1": "int8", "0.self": "int4/32"}),
        ("Qwen2VLForConditionalGeneration", {"layers": "int4/32"}),
        ("Qwen2VLForConditionalGeneration", {"embed_tok|down": "uint3/32", "layers.0": "int4/32"}),
    ],
    ids=str,
)
def test_transformers_loads_our_folder_with_our_values(name, formats, tmp_path):
    cls, floats = saved(name, tmp_path / "floats")
    tensors = quantized(floats, formats)
    hf.write(tmp_path / "ours", tensors, floats.config)
    again = hf.read(tmp_path / "ours")
    hf.write(tmp_path / "again", again, again.config)
    assert hf.read(tmp_path / "again").config == again.config
    hf.write(tmp_path / "plain", {n: np.asarray(x) for n, x in again.items()}, again.config)
    expected = logits(cls, tmp_path / "plain")
    np.testing.assert_array_equal(logits(cls, tmp_path / "ours"), expected)
    assert not np.array_equal(logits(cls, tmp_path / "floats"), expected)


@pytest.mark.parametrize(
    ("name", "pattern", "message"),
    [
        ("GPT2LMHeadModel", "c_fc", "Conv1D"),
        ("GPT2LMHeadModel", "wte", "tie_word_embeddings"),
        ("LlamaForCausalLM", "embed_tokens", "tie_word_embeddings"),
        ("WhisperForConditionalGeneration", "embed_tokens", "tie_word_embeddings"),
        ("MixtralForCausalLM", "layers", "router"),
        ("MixtralForCausalLM", "_proj", "stacks the experts"),
    ],
)
def test_what_transformers_would_not_load_is_refused(name, pattern, message, tmp_path):
    _, floats = saved(name, tmp_path / "floats")
    with pytest.raises(ValueError, match=message):
        hf.write(tmp_path / "ours", quantized(floats, {pattern: "int8"}), floats.config)


def test_the_remedy_for_a_tied_embedding_loads(tmp_path):
    cls, floats = saved("LlamaForCausalLM", tmp_path / "floats")
    tensors = quantized(floats, {"embed_tokens": "int8"})
    hf.write(tmp_path / "plain", {n: np.asarray(x) for n, x in tensors.items()}, floats.config)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    hf.write(tmp_path / "ours", tensors, floats.config | {"tie_word_embeddings": False})
    np.testing.assert_array_equal(logits(cls, tmp_path / "ours"), logits(cls, tmp_path / "plain"))


def packed_gpt2(cls, source, folder, method):
    """GPT-2 with each `Conv1D` packed by GPTQModel, or quantized by bitsandbytes."""
    import torch
    import transformers
    from gptqmodel.nn_modules.qlinear.fp8 import TorchFP8Linear
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear

    if method.startswith("load_in"):
        settings = transformers.BitsAndBytesConfig(**{method: True}, bnb_4bit_quant_type="nf4")
        model = cls.from_pretrained(source, quantization_config=settings, device_map="cpu")
        return model.save_pretrained(folder)
    model = cls.from_pretrained(source).requires_grad_(False)
    for name, conv in list(model.named_modules()):
        if isinstance(conv, transformers.Conv1D):
            k, n = conv.weight.shape
            ranges = tools._ranges(conv.weight.T, 4, False, 32)
            if method == "awq":
                module = AwqTorchLinear(4, 32, False, False, k, n, bias=True)
                conv.weight.data = conv.weight.T  # It packs only a Linear's (out, in).
                module.pack(conv, *ranges)
            else:
                kind, *sizes = {"gptq": (TorchLinear, 4, 32), "fp8": (TorchFP8Linear, 8, -1)}[
                    method
                ]
                sizes += [method == "fp8", False, k, n]
                module = kind(*sizes, bias=True)
                module.pack_original(conv, *ranges, (torch.arange(k) // 32).int())
            model.set_submodule(name, module)
    model.save_pretrained(folder)
    own = {"gptq": {"format": "gptq_v2"}, "fp8": {"weight_scale_semantics": "inverse"}}
    settings = {"quant_method": method, "group_size": 32, "sym": False} | own.get(method, {})
    (folder / "quantize_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("method", ["gptq", "awq", "fp8", "load_in_4bit", "load_in_8bit"])
def test_gpt2_is_read_in_the_float_checkpoints_shapes(method, tmp_path):
    cls, floats = saved("GPT2LMHeadModel", tmp_path / "floats")
    packed_gpt2(cls, tmp_path / "floats", tmp_path / "small", method)
    small = hf.read(tmp_path / "small")
    assert {n: x.shape for n, x in small.items()} == {n: x.shape for n, x in floats.items()}
    name = "transformer.h.0.attn.c_proj.weight"
    assert isinstance(small[name], jq.QArray) and small[name].shape == (64, 64)
    # No two levels of these formats are further apart than 0.31 of the peak, as NF4's lowest are.
    w = np.asarray(floats[name])
    assert np.abs(np.asarray(small[name], "f4") - w).max() <= 0.31 / 2 * np.abs(w).max()


@pytest.mark.parametrize("block", [None, (16, 32)])
def test_fp8_experts_with_static_input_scales(block, torch, tmp_path):
    import transformers
    from transformers.integrations.finegrained_fp8 import FP8Experts

    config = transformers.MixtralConfig(**MODELS["MixtralForCausalLM"])
    experts = FP8Experts(config, block_size=block, activation_scheme="static")
    torch.manual_seed(0)
    state = {
        f"experts.{name}": (torch.rand(x.shape) + 0.1).to(x.dtype)
        for name, x in experts.state_dict().items()
    }
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block}
    tools.save(tmp_path, state, "float32", settings)
    folder = hf.read(tmp_path)
    for name in ("experts.gate_up_proj", "experts.down_proj"):
        codes, scale = state[name].float(), state[f"{name}_scale_inv"]
        for axis in (1, 2):
            scale = scale.repeat_interleave(codes.shape[axis] // scale.shape[axis], axis)
        np.testing.assert_array_equal(folder[name], codes * scale)
    assert len(folder.plan.statics) == 2
