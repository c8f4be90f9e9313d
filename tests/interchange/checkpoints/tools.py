"""Has each method's own tool quantize one random layer, save it as a folder, and decode it.

A folder also gets `expected.npz`: the tool's `weight`, and for some its `output` for inputs `x`.
`python -m tests.interchange.checkpoints.tools` writes the small ones in `fixtures/` again.
"""

import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parent / "fixtures"


def layer(n, k, dtype):
    import torch

    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"proj": torch.nn.Linear(k, n, bias=False)})
    model.proj.weight.data = torch.randn(n, k) * torch.rand(n, 1) * torch.rand(k) / 8
    return model.to(getattr(torch, dtype)).requires_grad_(False)


def save(folder, state, dtype, config, **expected):
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: x.contiguous() for name, x in state.items()}, folder / "model.safetensors")
    record = {"dtype": dtype, "quantization_config": config}
    (folder / "config.json").write_text(json.dumps(record) + "\n")
    arrays = {name: x.detach().float().numpy() for name, x in expected.items()}
    np.savez_compressed(folder / "expected.npz", **arrays)


def _observe(module, base, x, args):
    """Sets a module's scales from the ranges of `x`, by the package's own formulas."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    outer = None
    if args.strategy == "tensor_group":
        outer = generate_gparam(x.min(), x.max())
        getattr(module, f"{base}_global_scale").data.copy_(outer)
    if args.dynamic:
        return
    whole = {"tensor": x.shape, "channel": (1, x.shape[1]), "block": args.block_structure}
    rows, size = whole.get(args.strategy, (1, args.group_size))
    tiles = x.reshape(x.shape[0] // rows, rows, -1, size)
    scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args, outer)
    for name, value in (("scale", scale), ("zero_point", zero)):
        own = getattr(module, f"{base}_{name}")
        own.data.copy_(value.reshape(own.shape))


def compressed(folder, n, k, preset=None, dtype="bfloat16", **scheme):
    import compressed_tensors as ct
    import torch

    model, x = layer(n, k, dtype), torch.randn(4, k).to(getattr(torch, dtype))
    group = ct.quantization.preset_name_to_scheme(preset, ["Linear"]) if preset else None
    group = group or ct.quantization.QuantizationScheme(targets=["Linear"], **scheme)
    config = ct.quantization.QuantizationConfig(config_groups={"group_0": group})
    ct.quantization.apply_quantization_config(model, config)
    w = model.proj.weight
    if hasattr(model.proj, "weight_g_idx"):
        order = torch.randperm(k)
        model.proj.weight_g_idx.data.copy_(order.argsort() // group.weights.group_size)
        w = w[:, order]
    _observe(model.proj, "weight", w, group.weights)
    if group.input_activations:  # A narrower range than the inputs', so that some are clipped.
        _observe(model.proj, "input", x * 0.75, group.input_activations)
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    state = {name: value.clone() for name, value in model.state_dict().items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text("{}")
    compressor.update_config(folder)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    compressor.decompress_model(model)
    expected = {"weight": model.proj.weight}
    if group.input_activations and dtype == "float32":
        expected |= {"x": x, "output": model.proj.float()(x)}
    save(folder, state, dtype, config, **expected)


def group_order(folder, n, k):
    """Only older releases write this, so it runs on the one in $OLD_COMPRESSED_TENSORS."""
    weights = {"num_bits": 4, "group_size": 32, "actorder": "group"}
    with_old_release(f"tools.compressed(Path({str(folder)!r}), {n}, {k}, weights={weights})")


def with_old_release(code):
    start = "import os, sys; sys.path.insert(0, os.environ['OLD_COMPRESSED_TENSORS'])\n"
    start += "from pathlib import Path; from tests.interchange.checkpoints import tools\n"
    subprocess.run([sys.executable, "-c", start + code], check=True)


def _ranges(w, bits, sym, size):
    """gptqmodel's scales and zero points, as (out, groups)."""
    import torch
    from gptqmodel import QuantizeConfig
    from gptqmodel.quantization.quantizer import Quantizer

    quantizer = Quantizer(QuantizeConfig(bits=bits, sym=sym))
    quantizer.configure(perchannel=True)
    found = []
    for part in w.float().split(size, 1):
        quantizer.find_params(part, weight=True)
        found.append((quantizer.scale.clone(), quantizer.zero.clone()))
    return [torch.cat(parts, 1) for parts in zip(*found, strict=True)]


def gptq(folder, n, k, bits, sym=False, desc_act=False, group_size=32, format="gptq"):
    import torch
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model as convert

    linear, size = layer(n, k, "float16").proj, k if group_size == -1 else group_size
    linear.weight[:2] = linear.weight[:2].abs()  # Their zero point of 0 is version 1's hard case.
    order = torch.randperm(k) if desc_act else torch.arange(k)
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    module = TorchLinear(**settings, in_features=k, out_features=n)
    ranges = _ranges(linear.weight[:, order], bits, sym, size)
    module.pack_original(linear, *ranges, (order.argsort() // size).int())
    weight, config = module.dequantize_weight().T, QuantizeConfig(**settings, format=format)
    if format == "gptq":
        convert.convert_gptq_v2_to_v1_format_module(module, config)
    state = {f"proj.{name}": x for name, x in module.state_dict().items()}
    record = {key: value for key, value in config.to_dict().items() if key != "meta"}
    save(folder, state, "float16", record, weight=weight)


def awq(folder, n, k):
    from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
    from transformers import AwqConfig

    linear = layer(n, k, "float16").proj
    module = AwqTorchLinear(4, 32, False, False, k, n)
    module.pack(linear, *_ranges(linear.weight, 4, False, 32))
    weight = dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, 32).T
    state = {f"proj.{name}": x for name, x in module.state_dict().items()}
    save(folder, state, "float16", AwqConfig(group_size=32).to_dict(), weight=weight)


def four_bits(folder, n, k, kind, nested, dtype="bfloat16", storage="uint8"):
    import bitsandbytes.functional as bnb
    import torch
    from transformers import BitsAndBytesConfig

    codes, state = bnb.quantize_4bit(
        layer(n, k, dtype).proj.weight,
        quant_type=kind,
        compress_statistics=nested,
        quant_storage=getattr(torch, storage),
    )
    tensors = {f"proj.weight.{name}": x for name, x in state.as_dict(packed=True).items()}
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
    )
    weight = bnb.dequantize_4bit(codes, state)
    save(folder, tensors | {"proj.weight": codes}, dtype, config.to_dict(), weight=weight)


def eight_bits(folder, n, k):
    import bitsandbytes as bnb
    from transformers import BitsAndBytesConfig

    module = bnb.nn.Linear8bitLt(k, n, bias=False, has_fp16_weights=False)
    module.load_state_dict(layer(n, k, "float16").proj.state_dict())
    state = {f"proj.{name}": x for name, x in module.to("cpu").state_dict().items()}
    weight = bnb.functional.int8_vectorwise_dequant(state["proj.weight"], state["proj.SCB"])
    save(folder, state, "float16", BitsAndBytesConfig(load_in_8bit=True).to_dict(), weight=weight)


def fp8(folder, n, k):
    import types

    import torch
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(128, 128) if n % 128 == 0 else (16, 32))
    owner = types.SimpleNamespace(quantization_config=config)
    state = Fp8Quantize(owner).convert({"proj.weight": [layer(n, k, "bfloat16").proj.weight]})
    parts = state["proj.weight"], state["proj.weight_scale_inv"]
    weight = Fp8Dequantize(owner)._dequantize_one(*parts, torch.bfloat16)
    save(folder, state, "bfloat16", config.to_dict(), weight=weight)


def divided_fp8(folder, n, k, **settings):
    """GPTQModel's fp8. It decodes in float32 here, as a float32 model does."""
    import torch
    from gptqmodel.nn_modules.qlinear.fp8 import TorchFP8Linear
    from gptqmodel.quantization.config import FP8Config

    config = FP8Config(**settings)
    module = TorchFP8Linear(8, -1, True, False, k, n, **config.quant_linear_init_kwargs())
    module.pack_original(layer(n, k, "float32").proj, None, None)
    state = {f"proj.{name}": x for name, x in module.state_dict().items()}
    record = {key: value for key, value in config.to_dict().items() if key != "meta"}
    save(folder, state, "float32", record, weight=module.dequantize_weight(dtype=torch.float32).T)


def fp4_in_fp8(folder, n, k):
    """DeepSeek-V4's experts, with its name for the scales. transformers decodes random codes."""
    import types

    import torch
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    torch.manual_seed(0)
    config = FineGrainedFP8Config(scale_fmt="ue8m0")
    codes = torch.randint(-128, 128, (n, k // 2), dtype=torch.int8)
    scales = torch.randint(118, 126, (n, k // 32), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    decoder = Fp8Dequantize(types.SimpleNamespace(quantization_config=config))
    weight = decoder._dequantize_one(codes, scales, torch.bfloat16)
    state = {"proj.weight": codes, "proj.scale": scales}
    save(folder, state, "bfloat16", config.to_dict(), weight=weight)


def experts(folder, n, k):
    """transformers needs a GPU to quantize these, so it decodes random codes."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    codes = torch.randint(256, (2, n // 2, k // 32, 16), dtype=torch.uint8)
    scales = torch.randint(118, 126, codes.shape[:-1], dtype=torch.uint8)
    state = {"experts.down_proj_blocks": codes, "experts.down_proj_scales": scales}
    weight = convert_moe_packed_tensors(codes, scales)
    save(folder, state, "bfloat16", {"quant_method": "mxfp4"}, weight=weight)


def _ct(weights, inputs=None, **options):
    dtype = "float32" if inputs else "bfloat16"
    return functools.partial(
        compressed, weights=weights, input_activations=inputs, dtype=dtype, **options
    )


_FP8, _CHANNEL = {"type": "float"}, {"strategy": "channel"}
_DYNAMIC = {"dynamic": True, "strategy": "token"}
CASES = {
    "ct-w4": _ct({"num_bits": 4, "group_size": 32}),
    "ct-w3-zp": _ct({"num_bits": 3, "group_size": 32, "symmetric": False}),
    "ct-w8-packed": _ct(_CHANNEL | {"symmetric": False}),
    "ct-w8a8-static-zp": _ct(_CHANNEL, {"symmetric": False}),
    "ct-w8a8-static": _ct({"symmetric": False}, {"symmetric": True}),
    "ct-fp8-static": _ct(_FP8, _FP8),
    "ct-fp8-channel": _ct(_FP8 | _CHANNEL, _FP8 | _DYNAMIC),
    "ct-fp8-block": _ct(
        _FP8 | {"strategy": "block", "block_structure": [16, 32]},
        _FP8 | {"dynamic": True, "group_size": 32},
    ),
    "ct-nvfp4": functools.partial(compressed, preset="NVFP4A16"),
    "ct-nvfp4-inputs": functools.partial(compressed, preset="NVFP4", dtype="float32"),
    "ct-mxfp4": functools.partial(compressed, preset="MXFP4", dtype="float32"),
    "ct-mxfp8": functools.partial(compressed, preset="MXFP8A16"),
    "ct-group-order": group_order,
    "gptq-2": functools.partial(gptq, bits=2),
    "gptq-3-ordered": functools.partial(gptq, bits=3, desc_act=True),
    "gptq-4": functools.partial(gptq, bits=4),
    "gptq-4-sym-ordered": functools.partial(gptq, bits=4, sym=True, desc_act=True),
    "gptq-4-v2": functools.partial(gptq, bits=4, format="gptq_v2"),
    "gptq-8-rows": functools.partial(gptq, bits=8, group_size=-1),
    "awq": awq,
    "bnb-nf4-nested": functools.partial(four_bits, kind="nf4", nested=True),
    "bnb-fp4": functools.partial(four_bits, kind="fp4", nested=False, storage="bfloat16"),
    "bnb-int8": eight_bits,
    "fp8": fp8,
    "fp8-divided": divided_fp8,
    "fp8-divided-e5m2-block": functools.partial(
        divided_fp8, format="float8_e5m2", weight_scale_method="block", weight_block_size=[16, 32]
    ),
    "fp8-fp4": fp4_in_fp8,
    "mxfp4": experts,
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        CASES[case](FIXTURES / case, 32, 64)
