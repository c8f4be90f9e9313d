"""Hugging Face folders, against small ones that each method's own tool wrote and decoded."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import jaxquant as jq
from jaxquant.__main__ import main
from jaxquant.formats import tensorfile
from jaxquant.interchange import bits, hf
from tests.formats.common import normal, same_bits
from tests.interchange.checkpoints.common import check_output, check_values, layer
from tests.interchange.checkpoints.tools import CASES, FIXTURES

W = normal(32, 64)
WITH_INPUTS = [case for case in CASES if "x" in np.load(FIXTURES / case / "expected.npz")]


def raw(folder):
    reader = tensorfile.Reader(folder / "model.safetensors")
    return {name: reader.read(name) for name in reader.entries}


def edited(case, folder, settings=None, tensors=None):
    """A fixture with other settings or tensors. None takes a tensor out."""
    shutil.copytree(FIXTURES / case, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings or {}
    (folder / "config.json").write_text(json.dumps(config))
    kept = {name: x for name, x in (raw(folder) | (tensors or {})).items() if x is not None}
    safetensors.numpy.save_file(kept, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("width", range(1, 9))
def test_packing_on_the_host(width):
    codes = np.random.default_rng(0).integers(0, 2**width, (2, 21), np.uint8)
    each = np.unpackbits(codes[..., None], axis=-1, count=width, bitorder="little")
    stream = np.packbits(each.reshape(2, -1), axis=-1, bitorder="little")
    assert_array_equal(bits.pack(codes, width), stream)
    assert_array_equal(bits.unpack(stream, width, 21), codes)


@pytest.mark.parametrize("case", CASES)
def test_values_are_the_tools_own(case):
    check_values(FIXTURES / case, case)


@pytest.mark.parametrize(
    "case",
    [c if "zp" in c else pytest.param(c, marks=pytest.mark.slow) for c in WITH_INPUTS],
)
def test_the_plan_rounds_inputs_as_the_tool_does(case):
    check_output(FIXTURES / case)


def test_static_scales_follow_nested_keys_scopes_and_sides_and_leave_attention():
    checkpoint = hf.read(FIXTURES / "ct-w8a8-static-zp")
    x = np.load(FIXTURES / "ct-w8a8-static-zp" / "expected.npz")["x"]

    def model(params, x):
        with jax.named_scope("block"):
            return (params["proj"]["weight"] @ x.T).T, x @ x.T

    nested = {"proj": {"weight": checkpoint["proj.weight"]}}
    result, scores = jq.with_precision(checkpoint.plan)(model)(nested, x)
    assert_array_equal(result, jq.with_precision(checkpoint.plan)(layer)(checkpoint, x))
    assert_array_equal(scores, jax.jit(lambda x: x @ x.T)(x))


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("ct-")])
@pytest.mark.filterwarnings("ignore:Recent releases")
def test_what_compressed_tensors_wrote_is_written_back_bit_for_bit(case, tmp_path):
    checkpoint = hf.read(FIXTURES / case)
    hf.write(tmp_path, checkpoint, checkpoint.config)
    ours, theirs = raw(tmp_path), raw(FIXTURES / case)
    assert ours.keys() == theirs.keys()
    assert all(same_bits(ours[name], theirs[name]) for name in ours)
    again = hf.read(tmp_path)
    assert again.plan == checkpoint.plan
    assert again.entries["proj.weight"].format == checkpoint.entries["proj.weight"].format


@pytest.mark.parametrize("case", ["gptq-3-ordered", "gptq-8-rows", "awq", "fp8"])
@pytest.mark.filterwarnings("ignore:Recent releases")
def test_other_methods_convert_with_no_rounding(case, tmp_path):
    checkpoint = hf.read(FIXTURES / case)
    hf.write(tmp_path, checkpoint, checkpoint.config)
    values = np.asarray(hf.read(tmp_path)["proj.weight"])
    assert same_bits(values.astype(checkpoint["proj.weight"].dtype), checkpoint["proj.weight"])


def test_mixed_formats_shards_and_cache_scales(tmp_path):
    tensors = {
        "a.weight": jq.quantize(W, "int4/32"),
        "b.weight": jq.quantize(W, "fp8"),
        "c.weight": jq.quantize(-W, "int4/32"),
        "router.weight": W,
        "self_attn.k_scale": np.float32([0.5]),
    }
    (tmp_path / "tokenizer.json").write_text("{}")
    hf.write(tmp_path, {"old": W}, {})
    assert hf.read(tmp_path).config == {}
    plan = {"*b.weight": "w=fp8,a=fp8", "*": "w=stored"}
    hf.write(tmp_path, tensors, {"model_type": "é"}, plan=plan, max_shard_bytes=5000)
    checkpoint = hf.read(tmp_path)
    assert len(list(tmp_path.iterdir())) == 6 and (tmp_path / "tokenizer.json").exists()
    assert checkpoint.keys() == tensors.keys() and checkpoint.config["model_type"] == "é"
    assert all(same_bits(checkpoint[name], x) for name, x in tensors.items())
    specs = [str(checkpoint.plan.precision_at(f"mlp:{name}.weight")) for name in "ab"]
    assert specs == ["w=stored", "w=stored,a=fp8"]
    settings = checkpoint.config["quantization_config"]
    assert {*settings["ignore"]} >= {"lm_head", "router"} and settings["kv_cache_scheme"]


def test_calibrated_scales_are_written(tmp_path):
    x, params = normal(8, 64, seed=1), {"proj.weight": W}
    plan = jq.calibrate(layer, "w=int8,a=uint8/tensor", params, [(x,)])
    small = jq.quantize_weights(layer, plan, params, x)
    hf.write(tmp_path, small, {}, plan=plan)
    checkpoint = hf.read(tmp_path)
    result = jq.with_precision(checkpoint.plan)(layer)(checkpoint, 2 * x)
    assert_array_equal(result, jq.with_precision(plan)(layer)(small, 2 * x))
    with pytest.raises(ValueError, match=r"static input scales.*plan="):
        hf.write(tmp_path, small, checkpoint.config)
    with pytest.raises(ValueError, match=r"':proj\.weight' belong to no quantized weight"):
        hf.write(tmp_path, {"other.weight": small["proj.weight"]}, {}, plan=plan)


@pytest.mark.parametrize(
    ("name", "format", "message"),
    [
        ("a.weight", "q4_1", "cannot hold q4_1.* nearest .* uint4/32"),
        ("a.weight", "int4/48", "for rows of 64.* nearest .* int4/16"),
        ("a.weight", "fp8_e5m2", "nearest .* fp8"),
        ("a", "int4/32", "MODULE.weight"),
    ],
)
def test_a_refused_write_changes_nothing(tmp_path, name, format, message):
    hf.write(tmp_path / "old", {"w": W}, {})
    for folder in ("old", "new"):
        with pytest.raises(ValueError, match=f"'{name}' of .*{folder}.*{message}"):
            tensors = {"w": -W, "v": W, name: jq.quantize(W, format)}
            hf.write(tmp_path / folder, tensors, {}, max_shard_bytes=1)
    assert len(list(tmp_path.rglob("*"))) == 3 and same_bits(hf.read(tmp_path / "old")["w"], W)


@pytest.mark.parametrize(
    ("case", "settings", "tensors", "message"),
    [
        ("awq", {"quant_method": "hqq"}, {}, r"config\.json.*quant_method is 'hqq'"),
        ("awq", {"version": "gemv"}, {}, "'proj.weight'.*version is 'gemv'"),
        ("awq", {"quant_method": "fp8"}, {}, "'proj.qweight'.*does not describe"),
        ("awq", {"quant_method": "gptq"}, {}, "'proj.weight'.*format is 'gemm'"),
        ("gptq-4", {"bits": 8}, {}, "'proj.g_idx' of shape"),
        ("gptq-4", {"group_size": 16}, {}, r"'proj.scales' of shape \(4, 32\), but it has \(2, 32"),
        ("gptq-4", {"dynamic": {"-:pro.": {}}}, {}, "leaves it out"),
        ("gptq-4", {"checkpoint_format": "marlin"}, {}, "'marlin'"),
        ("gptq-4", {}, {"proj.qzeros": None}, "'proj.qzeros', which is missing"),
        ("gptq-4", {}, {"proj.weight": W}, "both as floats and quantized"),
        ("gptq-4", {}, {"proj.g_idx": np.zeros(64, "i4")}, "g_idx does not deal"),
        ("gptq-3-ordered", {}, {"proj.g_idx": None}, "'proj.g_idx', which is missing"),
        ("ct-w4", {"ignore": ["re:pr"]}, {}, "ignores it"),
        ("ct-w4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24"),
        ("ct-w4", {}, {"proj.weight_zero_point": np.ones(1, "i1")}, "says symmetric"),
        ("ct-fp8-static", {}, {"proj.input_scale": None}, "'proj.input_scale', which is missing"),
        ("ct-fp8-static", {}, {"proj.weight_scale": None}, "'proj.weight'.*does not describe"),
        ("fp8", {"weight_block_size": [128, 128]}, {}, "'proj.weight_scale_inv' of shape"),
        ("gptq-4", {"rotation": "hadamard"}, {}, "its rotation, 'hadamard', runs with the model"),
        ("awq", {}, {"mlp.act.scales": W[0]}, "'mlp.act.scales'.*AWQ divides"),
        ("awq", {"quant_method": "modelopt"}, {}, "by NVIDIA's ModelOpt"),
        ("fp8-divided", {"format": "float8_e4m3fnuz"}, {}, "format is 'float8_e4m3fnuz'"),
        ("fp8-divided", {"weight_block_size": [0, 16]}, {}, "A block's size"),
        ("bnb-fp4", {"bnb_4bit_quant_type": "nf4"}, {}, "bnb_4bit_quant_type is 'nf4'"),
        ("bnb-int8", {}, {"proj.weight_format": np.array(2, "u1")}, "tiled for a GPU"),
    ],
)
def test_a_config_that_disagrees_with_its_tensors(tmp_path, case, settings, tensors, message):
    with pytest.raises(ValueError, match=message) as caught:
        dict(hf.read(edited(case, tmp_path, settings, tensors)))
    assert str(tmp_path) in str(caught.value)


@pytest.mark.parametrize("side", ["input", "output"])
def test_rounding_that_the_plan_cannot_follow_is_refused(tmp_path, side):
    groups = hf.read(FIXTURES / "ct-w4").config["quantization_config"]["config_groups"]
    groups["attention"] = {"targets": ["LlamaAttention"], f"{side}_activations": {"num_bits": 8}}
    folder = hf.read(edited("ct-w4", tmp_path, {"config_groups": groups}))
    with pytest.raises(ValueError, match=f"'attention' rounds .* {side}s.*partial_plan"):
        _ = folder.plan
    for tensors in (folder, dict(folder)):
        with pytest.raises(ValueError, match="'attention' rounds"):
            hf.write(tmp_path / "out", tensors, folder.config)
    assert folder.partial_plan == hf.read(FIXTURES / "ct-w4").plan


@pytest.mark.parametrize(
    ("file", "tool"), [("config.json", "MLX"), ("hf_quant_config.json", "NVIDIA's ModelOpt")]
)
def test_layouts_of_other_tools_are_refused_by_name(tmp_path, file, tool):
    hf.write(tmp_path, {"proj.weight": W.view("u4"), "proj.scales": W[:, :1]}, {})
    (tmp_path / file).write_text('{"quantization": {"group_size": 64, "bits": 4}}')
    with pytest.raises(ValueError, match=f"{file}: it was quantized by {tool}"):
        hf.read(tmp_path)


@pytest.mark.parametrize(
    "case", ["gptq-4-sym-ordered", "awq", "bnb-fp4", "bnb-int8", "fp8-divided"]
)
def test_a_conv1d_is_read_as_in_by_out(tmp_path, case):
    config = hf.read(FIXTURES / case).config | {"model_type": "gpt2"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = {f"h.0.attn.c_{name}": x for name, x in raw(FIXTURES / case).items()}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    folder, name = hf.read(tmp_path), "h.0.attn.c_proj.weight"
    assert folder.entries[name].shape == (64, 32)
    assert_array_equal(folder[name], np.asarray(hf.read(FIXTURES / case)["proj.weight"]).T)


@pytest.mark.parametrize("suffix", ["scale", "qscale_weight"])
def test_fp8_scales_under_other_names(tmp_path, suffix):
    scales = raw(FIXTURES / "fp8")["proj.weight_scale_inv"]
    tensors = {"proj.weight_scale_inv": None, f"proj.{suffix}": scales}
    check_values(edited("fp8", tmp_path, {}, tensors), "fp8")
    assert same_bits(hf.read(edited("fp8", tmp_path, {}, {"norm.scale": W}))["norm.scale"], W)


def test_fp8_experts_round_their_inputs_by_the_largest_static_scale(tmp_path):
    codes, x = W.reshape(2, 16, 64).astype(jnp.float8_e4m3fn), 100 * normal(2, 3, 64, seed=1)
    scales, inputs = np.float32([1, 2, 4, 8]).reshape(2, 2, 1), np.float32([0.125, 0.25])
    tensors = {"up": codes, "up_scale_inv": scales, "up_activation_scale": inputs}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    settings = {"quant_method": "fp8", "activation_scheme": "static"}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    folder, w = hf.read(tmp_path), codes.astype("f8") * scales.repeat(8, 1)
    assert_array_equal(folder["up"], w)
    assert_array_equal(folder["up_activation_scale"], inputs)
    product = jq.with_precision(folder.plan)(lambda p, x: x @ p["up"].swapaxes(1, 2))
    rounded = (4 * x).clip(-448, 448).astype(jnp.float8_e4m3fn).astype("f8") / 4
    bound = 72 * 2.0**-24 * np.abs(rounded) @ np.abs(w).swapaxes(1, 2)
    assert (np.abs(product(folder, x) - rounded @ w.swapaxes(1, 2)) <= bound).all()


def test_settings_as_other_releases_keep_them(tmp_path):
    overrides = {"bits": 8, "group_size": 32.0, "dynamic": {"+:p": {"bits": 4.0}}}
    check_values(edited("gptq-4", tmp_path, overrides, {"proj.g_idx": None}), "gptq-4")
    config = json.loads((tmp_path / "config.json").read_text())
    own = json.dumps(config.pop("quantization_config"))
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    with pytest.raises(ValueError, match="does not describe"):
        hf.read(tmp_path)
    (tmp_path / "quantize_config.json").write_text(own, "utf-16")
    check_values(tmp_path, "gptq-4")


def test_shards_that_are_missing_truncated_or_elsewhere(tmp_path):
    folder = tmp_path / "model"
    hf.write(folder, {"a": W, "b": -W}, {}, max_shard_bytes=1)
    index, shard = folder / "model.safetensors.index.json", "model-00002-of-00002.safetensors"
    (folder / shard).rename(tmp_path / "blob")
    with pytest.raises(ValueError, match=f"'b' of .*index.json: its shard {shard} is missing"):
        hf.read(folder)
    (folder / shard).symlink_to("../blob")
    assert same_bits(hf.read(folder)["b"], -W)
    text = index.read_text()
    for name, message in [
        ("../blob", "outside the folder"),
        (str(tmp_path / "blob"), "outside the folder"),
        ("model-00001-of-00002.safetensors", "does not hold it"),
        ("pytorch_model.bin", "pickled"),
    ]:
        index.write_text(text.replace(shard, name))
        with pytest.raises(ValueError, match=f"'b' of .*{message}"):
            hf.read(folder)
    index.write_text(text)
    (tmp_path / "blob").write_bytes((tmp_path / "blob").read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"'b' of .*{shard}: it is truncated"):
        hf.read(folder)
    index.unlink()
    with pytest.raises(ValueError, match="neither"):
        hf.read(folder)


def test_pickles_are_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"\x80")
    for path in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(ValueError, match=r"pytorch_model\.bin.* is pickled"):
            hf.read(path)


def test_inspect(capsys):
    for path in (FIXTURES / "ct-fp8-static", FIXTURES / "ct-fp8-static" / "model.safetensors"):
        main(["inspect", str(path)])
        text = " ".join(capsys.readouterr().out.split())
        assert "proj.weight 32x64 float32 fp8/tensor 2056" in text and "a=fp8/tensor" in text
