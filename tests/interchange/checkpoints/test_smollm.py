"""SmolLM2 both ways, through llama.cpp's programs and transformers. `.ci/checkpoints` runs these.

The text is Python's language reference, which comes with the interpreter.
"""

import functools
from pydoc_data.topics import topics

import gguf
import jax
import numpy as np
import pytest

import jaxquant as jq
from benchmarks.accuracy_tasks import SMOLLM
from benchmarks.served import as_transformers_decodes, made, transformers_logits
from jaxquant.__main__ import main
from jaxquant.models import decoder, source
from jaxquant.models import llama_cpp as layout
from tests.interchange.checkpoints.common import llama_cpp

pytestmark = [pytest.mark.vendor, pytest.mark.model]
CALIBRATION = "\n".join(topics[name][:2000] for name in sorted(topics) if name < "m")
HELD_OUT = " ".join(topics["objects"].split()[:300])


def llama_logits(path, tokens):
    output = path.with_suffix(".results")
    options = ("--prompt", HELD_OUT, "--ctx-size", 512, "--threads", 1)
    llama_cpp("results", "--model", path, "--output", output, *options)
    found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(output).tensors}
    assert found["tokens"].tolist() == tokens.tolist()
    return np.array(found["logits"]).reshape(len(tokens), -1)


def divergence(reference, logits):
    p, q = (np.asarray(jax.nn.log_softmax(x), np.float64) for x in (reference, logits))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


@pytest.fixture(scope="module")
def smollm():
    """Its config, its function, some tokens, and their logits."""
    config, params, tokenizer = source.load(SMOLLM)
    logits, tokens = functools.partial(decoder.logits, config), tokenizer.encode(HELD_OUT).ids
    return config, logits, np.int32(tokens), logits(params, np.int32(tokens))


@pytest.fixture(scope="module")
def quantized_by_llama_cpp(tmp_path_factory):
    floats = made(tmp_path_factory.mktemp("llama") / "floats.gguf", "f16")

    def quantized(kind):
        llama_cpp("quantize", floats, path := floats.with_stem(kind), kind, 1)
        return path

    return quantized


def test_llama_cpp_runs_our_q4_0_closer_to_the_floats(smollm, quantized_by_llama_cpp, tmp_path):
    (*_, tokens, floats), ours, text = smollm, tmp_path / "ours.gguf", tmp_path / "text"
    theirs = quantized_by_llama_cpp("Q4_0")
    text.write_text(CALIBRATION, encoding="utf-8")
    options = "--format", "q4_0", "--text", str(text), "--tokens", "2048"
    assert main(["quantize", SMOLLM, str(ours), *options]) == 0
    assert abs(ours.stat().st_size - theirs.stat().st_size) < 1000  # A few keys of metadata.
    found = [divergence(floats, llama_logits(path, tokens)) for path in (ours, theirs)]
    print(f"Q4_0: KL from floats over {len(tokens)} tokens: {found[0]:.4f} against {found[1]:.4f}")
    assert found[0] < 0.75 * found[1]


def test_we_run_llama_cpps_q4_k_m(smollm, quantized_by_llama_cpp):
    (config, logits, tokens, _), path = smollm, quantized_by_llama_cpp("Q4_K_M")
    file, theirs = jq.interchange.gguf.read(path), llama_logits(path, tokens)
    names = layout.names(config)
    params = {name: layout.reordered(config, name, file[names[name]], back=True) for name in names}
    size = sum(x.nbytes for x in jax.tree.leaves(params))
    assert size <= 1.1 * path.stat().st_size

    run = jq.with_precision({"*:*": "w=stored,a=int8/32"})(logits)
    found = divergence(theirs, run(params, tokens))
    print(f"Q4_K_M: KL from llama.cpp {found:.4f}, {size} bytes of {path.stat().st_size}")
    assert found < 0.01


def test_transformers_gives_our_logits_for_w4a16(smollm, tmp_path):
    (_, logits, tokens, floats), path = smollm, made(tmp_path / "small", "W4A16")
    (theirs,) = transformers_logits(path, tokens[None])
    params = {n: as_transformers_decodes(x) for n, x in jq.interchange.hf.read(path).items()}
    ours = np.asarray(logits(params, tokens))
    gap, rounding = (np.abs(ours - x).max() for x in (theirs, floats))
    print(f"W4A16: logits differ by at most {gap:.1e}; from the floats' by {rounding:.1f}")
    # 120 float32 sums in turn, of at most 1536 terms whose errors add as a random walk's steps do.
    assert gap < 120 * 1536**0.5 * 2.0**-24 * np.abs(ours).max() < rounding
