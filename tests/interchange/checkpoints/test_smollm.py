"""SmolLM2 both ways, through llama.cpp's programs and transformers. `.ci/checkpoints` runs these.

The text is Python's language reference, which comes with the interpreter.
"""

from pydoc_data.topics import topics

import gguf
import jax
import numpy as np
import pytest

import jaxquant as jq
from examples.smollm import cached, chat, export, files, model
from tests.interchange.checkpoints.common import llama_cpp
from tests.partners import partner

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
    params, tokenizer = model.load()
    return params, tokenizer, np.int32(tokenizer.encode(HELD_OUT).ids)


@pytest.fixture(scope="module")
def quantized_by_llama_cpp(smollm, tmp_path_factory):
    floats = tmp_path_factory.mktemp("llama") / "floats.gguf"
    export.write(floats, smollm[0])

    def quantized(kind):
        llama_cpp("quantize", floats, path := floats.with_stem(kind), kind, 1)
        return path

    return quantized


def test_llama_cpp_runs_our_q4_0_closer_to_the_floats(smollm, quantized_by_llama_cpp, tmp_path):
    (params, tokenizer, tokens), ours = smollm, tmp_path / "ours.gguf"
    theirs = quantized_by_llama_cpp("Q4_0")
    export.write(ours, export.quantized(params, "q4_0", tokenizer.encode(CALIBRATION).ids[:4096]))
    assert abs(ours.stat().st_size - theirs.stat().st_size) < 1000  # A few keys of metadata.
    floats = model.logits(params, tokens)
    found = [divergence(floats, llama_logits(path, tokens)) for path in (ours, theirs)]
    print(f"Q4_0: KL from floats over {len(tokens)} tokens: {found[0]:.4f} against {found[1]:.4f}")
    assert found[0] < 0.75 * found[1]


def test_we_run_llama_cpps_q4_k_m(smollm, quantized_by_llama_cpp):
    path, tokens = quantized_by_llama_cpp("Q4_K_M"), smollm[2]
    params, theirs = files.from_gguf(path), llama_logits(path, tokens)
    size = sum(x.nbytes for x in jax.tree.leaves(params))
    assert size <= 1.1 * path.stat().st_size

    @jq.with_precision(dict.fromkeys(chat.DENSE, chat.STORED))
    def each_position(params, tokens):
        def advance(cache, at):
            return cached.step(params, tokens[at][None], cache, at)[::-1]

        cache = cached.empty_cache(params, len(tokens))
        return jax.lax.scan(advance, cache, np.arange(len(tokens)))[1]

    found = divergence(theirs, each_position(params, tokens))
    print(f"Q4_K_M: KL from llama.cpp {found:.4f}, {size} bytes of {path.stat().st_size}")
    assert found < 0.01


def test_transformers_gives_our_logits_for_w4a16(smollm, tmp_path):
    torch, transformers = map(partner, ("torch", "transformers"))
    params, tokens, plan = smollm[0], smollm[2][:64], {"*_proj": "w=int4/64:scale(bf16)"}
    small = jq.quantize_weights(model.logits, plan, params, tokens)
    export.write(tmp_path, small)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    theirs = loaded(torch.tensor(tokens[None]).long()).logits[0].detach().numpy()
    ours = np.asarray(jq.with_precision(plan)(model.logits)(small, tokens))
    gap, rounding = (np.abs(ours - x).max() for x in (theirs, model.logits(params, tokens)))
    print(f"W4A16: logits differ by at most {gap:.1e}; from the floats' by {rounding:.1f}")
    # 120 float32 sums in turn, of at most 1536 terms whose errors add as a random walk's steps do.
    assert gap < 120 * 1536**0.5 * 2.0**-24 * np.abs(ours).max() < rounding
