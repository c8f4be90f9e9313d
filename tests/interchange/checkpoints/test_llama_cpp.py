"""A tiny random model through llama.cpp's own programs. `.ci/checkpoints` runs these."""

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxquant as jq
from jaxquant.interchange.gguf import read, write
from jaxquant.interchange.gguf.types import TYPES
from jaxquant.models import llama_cpp as layout
from jaxquant.models.config import parse
from tests.interchange.checkpoints.common import llama_cpp
from tests.models.tiny import CONFIGS

pytestmark = pytest.mark.vendor
WIDTH, DEPTH = 256, 3
# llama-quantize makes the other two only for experts, or not at all.
MADE_BY_LLAMA_CPP = [name for name in TYPES if "FP4" not in name]


@pytest.fixture(scope="module")
def model():
    """Its tensors, and its metadata."""
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], WIDTH)
    sizes |= {"num_hidden_layers": DEPTH, "num_key_value_heads": 4}
    config, rng = parse(CONFIGS["llama-smol"] | sizes), np.random.default_rng(0)
    params = {
        name: rng.standard_t(5, shape).astype("f4") / 50 if shape[1:] else np.ones(shape, "f4")
        for name, shape in config.shapes().items()
    }
    return layout.tensors(config, params), layout.metadata(config)


def decoded_by_llama_cpp(path):
    floats = path.with_name("decoded.gguf")
    llama_cpp("quantize", "--allow-requantize", "--pure", path, floats, "F32", 1)
    # It copies its input's alignment into the header, but aligns its output to the usual 32.
    floats.write_bytes(floats.read_bytes().replace(b"general.alignment", b"ignored.alignment", 1))
    tensors = gguf.GGUFReader(floats).tensors
    assert {tensor.tensor_type.name for tensor in tensors} == {"F32"}
    return {tensor.name: np.array(tensor.data) for tensor in tensors}


@pytest.mark.parametrize("alignment", [32, 64])
def test_it_decodes_every_type_that_we_write_from_a_split_file(alignment, model, tmp_path):
    tensors = dict(model[0])
    matrices = [name for name, x in tensors.items() if name.startswith("blk") and x.ndim == 2]
    for name, kind in zip(matrices[: len(TYPES)], TYPES.values(), strict=True):
        tensors[name] = jq.quantize(tensors[name], kind.format)
    metadata = model[1] | {"general.alignment": alignment}
    write(tmp_path / "ours.gguf", tensors, metadata, max_shard_bytes=1e5)
    first, _, *_ = sorted(tmp_path.iterdir())
    theirs = decoded_by_llama_cpp(first)
    assert theirs.keys() == tensors.keys()
    for name, ours in tensors.items():
        assert_array_equal(theirs[name], ours, err_msg=repr(ours))


@pytest.mark.parametrize("kind", MADE_BY_LLAMA_CPP)
def test_we_read_what_it_quantizes_and_round_about_as_well(kind, model, tmp_path):
    (tensors, metadata), name = model, "blk.0.ffn_up.weight"
    write(floats := tmp_path / "floats.gguf", tensors, metadata)
    llama_cpp("quantize", "--pure", floats, path := tmp_path / "theirs.gguf", kind, 1)
    theirs, w = read(path)[name], tensors[name]
    assert str(theirs.format) == kind.lower()
    assert_array_equal(theirs, decoded_by_llama_cpp(path)[name])
    errors = [np.linalg.norm(np.asarray(q) - w) for q in (jq.quantize(w, theirs.format), theirs)]
    print(f"{kind}: our error over llama.cpp's is {errors[0] / errors[1]:.3f}")
    assert errors[0] < 1.1 * errors[1]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_it_runs_a_model_of_16_bit_norms_and_an_empty_list(dtype, model, tmp_path):
    tensors = {name: x.astype(dtype) for name, x in model[0].items()}
    write(path := tmp_path / "half.gguf", tensors, model[1] | {"general.tags": []})
    llama_cpp("bench", "--model", path, "-p", 4, "-n", 1, "-r", 1, "--threads", 1)


def test_we_read_what_it_splits(model, tmp_path):
    write(whole := tmp_path / "whole.gguf", *model)
    options = ("--split-max-tensors", 12, "--no-tensor-first-split")
    llama_cpp("gguf-split", *options, whole, tmp_path / "part")
    _, second, *_ = sorted(tmp_path.glob("part-*"))
    file = read(second)
    assert file.metadata == read(whole).metadata and file.keys() == model[0].keys()
    for name, x in model[0].items():
        assert_array_equal(file[name], x)
