"""Against the tools themselves, at sizes past the stored folders'. `.ci/checkpoints` runs these."""

import numpy as np
import pytest

import jaxquant as jq
from jaxquant.interchange import hf
from tests.formats.common import normal
from tests.interchange.checkpoints import tools
from tests.interchange.checkpoints.common import check_output, check_values
from tests.partners import partner

pytestmark = pytest.mark.vendor
TOKENS = [[3, 1, 4, 1, 5, 9, 2, 6]]


@pytest.fixture(autouse=True)
def torch():
    return partner("torch")


@pytest.mark.parametrize("case", tools.CASES)
def test_what_the_tools_write_is_read(case, tmp_path):
    tools.CASES[case](tmp_path, 128, 384)
    check_values(tmp_path, case)
    if case in ("ct-w8a8-static-zp", "ct-fp8-static", "ct-mxfp4"):
        check_output(tmp_path)


@pytest.mark.parametrize(
    "preset",
    "W2A16 W3A8 W4A4 W4A16 W4A16_ASYM W4AFP8 W5A16 W6A8 W7A16 W8A8 W8A16 FP8 FP8_DYNAMIC "  # noqa: SIM905
    "FP8_BLOCK MXFP4A16 MXFP4XFP8 MXFP8".split(),
)
def test_the_presets_of_compressed_tensors(preset, tmp_path):
    tools.compressed(tmp_path, 128, 256, preset)
    check_values(tmp_path, preset)


def test_a_preset_that_we_lack_is_refused(tmp_path):
    tools.compressed(tmp_path, 128, 256, "MXFP6A16")
    with pytest.raises(ValueError, match=r"'proj\.weight' of .*format is 'mxfp6-pack-quantized'"):
        hf.read(tmp_path)


@pytest.mark.parametrize("k", [96, 33])
def test_bitsandbytes_blocks_that_run_on_into_the_next_row(k, tmp_path):
    tools.four_bits(tmp_path, 201, k, "nf4", nested=True)
    values = np.asarray(hf.read(tmp_path)["proj.weight"], np.float32)
    np.testing.assert_array_equal(values, np.load(tmp_path / "expected.npz")["weight"])


@pytest.fixture
def llama(torch):
    """A small float32 model with a tied head: its tensors and its config."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, vocab_size=40, tie_word_embeddings=True, dtype="float32"
    )
    state = transformers.LlamaForCausalLM(config).model.state_dict(prefix="model.")
    return {name: x.numpy() for name, x in state.items()}, config.to_dict()


@pytest.mark.parametrize("width", [4, 8])
def test_a_whole_model_that_transformers_saves_in_shards(width, llama, tmp_path):
    import bitsandbytes.functional as bnb
    import transformers

    hf.write(tmp_path / "floats", *llama, max_shard_bytes=50_000)
    settings = transformers.BitsAndBytesConfig(**{f"load_in_{width}bit": True})
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "floats", quantization_config=settings, device_map="cpu"
    )
    model.save_pretrained(tmp_path / "small", max_shard_size="20KB")
    checkpoint, name = hf.read(tmp_path / "small"), "model.layers.0.mlp.up_proj.weight"
    assert len({entry.file for entry in checkpoint.entries.values()}) > 1
    assert {n: x.shape for n, x in checkpoint.items()} == {n: x.shape for n, x in llama[0].items()}
    w = model.get_parameter(name)
    if width == 4:
        np.testing.assert_array_equal(checkpoint[name], bnb.dequantize_4bit(w, w.quant_state))
    else:
        np.testing.assert_array_equal(checkpoint[name].unpacked(), w.data)


def test_a_whole_model_with_the_scales_of_its_cache(llama, torch, tmp_path):
    import compressed_tensors as ct

    hf.write(tmp_path, *llama)
    model, cache = loaded(tmp_path, torch), {"type": "float", "strategy": "tensor"}
    config = ct.quantization.QuantizationConfig(
        config_groups={"FP8": ["Linear"]}, ignore=["lm_head"], kv_cache_scheme=cache
    )
    ct.quantization.apply_quantization_config(model, config)
    for i, (name, x) in enumerate(model.named_parameters()):
        if name.endswith(("_scale", "_zero_point")):
            x.data.fill_((i + 1) / 2000 * name.endswith("_scale"))
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(theirs := tmp_path / "theirs")
    compressor.update_config(theirs)
    checkpoint, scales = hf.read(theirs), [f"model.layers.0.self_attn.{x}_scale" for x in "kv"]
    assert checkpoint.keys() == {*llama[0], *scales} and len(checkpoint.plan.statics) == 7
    for name in scales:
        np.testing.assert_array_equal(checkpoint[name], model.get_parameter(name).detach())
    hf.write(ours := tmp_path / "ours", checkpoint, checkpoint.config)
    first, second = (loaded(folder, torch)(torch.tensor(TOKENS)) for folder in (theirs, ours))
    assert torch.equal(first.logits, second.logits)


def loaded(folder, torch):
    """The model as transformers loads it, after its first call has decoded the weights."""
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    assert model(torch.tensor(TOKENS)).logits.isfinite().all()
    return model


@pytest.mark.parametrize(
    "specs",
    [
        ["w=int4/32"],
        ["w=uint3/32", "w=s4/16:zp", "w=uint8/tensor"],
        ["int8", "w=uint8,a=uint8", "w=q4_0"],
        ["fp8", "w=fp8/32x32,a=fp8/32", "fp8/tensor"],
        ["w=mxfp4", "w=mxfp8,a=mxfp8:rceil", "w=nvfp4"],
    ],
)
def test_transformers_loads_what_we_write(specs, llama, torch, tmp_path):
    tensors, config = llama
    if "w=nvfp4" in specs:  # compressed-tensors always decodes these to bfloat16.
        tensors = {name: x.astype("bfloat16").astype("f4") for name, x in tensors.items()}
        config["dtype"] = "bfloat16"
    names = [name for name in tensors if "_proj" in name]
    rules = {f"*{name}": specs[i % len(specs)] for i, name in enumerate(names)}
    for name in names:
        format = jq.ContractionPrecision.parse(rules[f"*{name}"]).formats[0]
        tensors[name] = jq.quantize(tensors[name], format)
    hf.write(tmp_path, tensors, config, plan=rules, max_shard_bytes=10_000)
    model = loaded(tmp_path, torch)
    for name, ours in tensors.items():
        theirs = model.get_parameter(name).detach().float().numpy()
        nvfp4 = getattr(ours, "outer", None) is not None  # It is decoded to bfloat16.
        np.testing.assert_allclose(theirs, ours, rtol=2.0**-8 * nvfp4, atol=0)


def test_transformers_takes_our_static_scales(llama, torch, tmp_path):
    (tensors, config), name = llama, "model.layers.0.mlp.up_proj.weight"
    params, x = {name: tensors[name]}, normal(8, 64)

    def layer(params, x):
        return x @ params[name].T

    plan = jq.calibrate(layer, {f"*{name}": "w=int8,a=uint8/tensor"}, params, [(x,)])
    small = jq.quantize_weights(layer, plan, params, x)
    cache = {f"model.layers.0.self_attn.{part}_scale": np.float32([0.01]) for part in "kv"}
    hf.write(tmp_path, tensors | small | cache, config, plan=plan)
    block = loaded(tmp_path, torch).model.layers[0]
    assert block.self_attn.k_scale.item() == np.float32(0.01)
    theirs = block.mlp.up_proj(torch.tensor(2 * x)).detach().numpy()
    bound = 72 * 2.0**-23 * np.abs(2 * x) @ np.abs(np.asarray(small[name])).T
    assert (np.abs(jq.with_precision(plan)(layer)(small, 2 * x) - theirs) <= bound).all()
