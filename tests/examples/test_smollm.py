"""The SmolLM2 example against the decoder with no cache and no plan, on tiny random weights."""

import re

import jax
import numpy as np
import pytest

import jaxquant as jq
from examples.smollm import __main__ as command
from examples.smollm import chat
from jaxquant.models import decoder, llama_cpp, source
from jaxquant.models.config import parse
from tests.models import tiny

RECORD = tiny.CONFIGS["llama-smol"]
CONFIG, PARAMS = parse(RECORD), jax.device_put(tiny.random_weights(RECORD))
PROMPT = np.random.default_rng(1).integers(CONFIG.vocabulary, size=70, dtype=np.int32)
# Logits of about 1 pass through some ten float32 sums of at most 96 terms.
CLOSE = {"rtol": 0, "atol": 10 * 96 * 2.0**-24}
logits = jax.jit(decoder.logits, static_argnums=0)
pytestmark = pytest.mark.slow


def test_the_cache_and_the_kernels_change_no_logit_and_no_token():
    writer = chat.Writer(CONFIG, PARAMS, chat.plan_of("f32"), len(PROMPT) + 8)
    first = writer.read(PROMPT)
    tokens = [int(first.argmax()), *writer.write(int(first.argmax()), len(PROMPT))]
    text = np.concatenate([PROMPT, np.int32(tokens)])
    expected = np.asarray(logits(CONFIG, PARAMS, text))
    np.testing.assert_allclose(first, expected[len(PROMPT) - 1], **CLOSE)
    assert len(tokens) == 9 and tokens == expected[len(PROMPT) - 1 : -1].argmax(-1).tolist()

    # Several tokens at once, before later ones that the cache still holds.
    cache = writer.cache
    np.testing.assert_allclose(writer.read(text[66:69], 66), expected[68], **CLOSE)
    assert all(x.is_deleted() for x in jax.tree.leaves(cache))
    with pytest.raises(ValueError, match="room for 2 tokens, not 3"):
        writer.read(text[:3], 76)


@pytest.mark.parametrize("cache", chat.CACHES)
def test_prepared_weights_generate_with_no_copy_of_the_cache(cache):
    writer = chat.Writer(CONFIG, PARAMS, chat.plan_of(chat.FOUR_BITS, cache), 77, cache)
    assert all(isinstance(x, jq.QArray) == (x.ndim == 2) for x in writer.params.values())
    program = writer.step.lower(writer.params, PROMPT[:1], writer.cache, np.int32(3)).compile()
    whole = r"\w+\[2,(?:16,77|77,16)\]\S* "
    assert re.search(whole + "dynamic-update-slice", program.as_text())
    assert not re.search(whole + "(copy|transpose)", program.as_text())


def test_the_command_stops_at_the_end_of_a_turn(tmp_path, monkeypatch, capsys):
    folder = tiny.write_model(tmp_path / "model", tiny.CONFIGS["llama-biases"])
    config, params, tokenizer = source.load(folder)
    text = list(tokenizer.encode("Hello").ids)
    asked = len(text)
    for _ in range(12):
        text.append(int(logits(config, params, np.resize(text, 20))[len(text) - 1].argmax()))
    answer = text[asked:]
    # The end of a turn is here the last new token that a text can spell.
    spelled = [
        t for t in dict.fromkeys(answer) if tokenizer.encode(tokenizer.decode([t])).ids == [t]
    ]
    end = spelled[-1]
    assert answer.index(end) > 2
    monkeypatch.setattr(chat, "template", str)
    monkeypatch.setattr(chat, "END", tokenizer.decode([end]))
    for limit in (2, 30):
        command.main(["Hello", "--model", str(folder), "--plan", "native", "--tokens", str(limit)])
        printed, expected = capsys.readouterr().out, answer[: answer.index(end)][:limit]
        assert printed.startswith(tokenizer.decode(expected).rstrip("\N{REPLACEMENT CHARACTER}"))
        assert f"Wrote {len(expected)} tokens" in printed


def test_a_gguf_file_of_mixed_types_is_served_as_it_is_stored(tmp_path):
    formats = {"q_proj": "q4_0", "k_proj": "q5_1", "v_proj": "q8_0", "up_proj": "iq4_nl"}
    small = {
        name: jq.quantize(x, formats[kind]) if (kind := name.split(".")[-2]) in formats else x
        for name, x in PARAMS.items()
    }
    path = tmp_path / "model.gguf"
    jq.interchange.gguf.write(path, llama_cpp.tensors(CONFIG, small), llama_cpp.metadata(CONFIG))
    writer = chat.Writer(CONFIG, chat.from_gguf(path, CONFIG), chat.plan_of("w=stored"), 8)
    assert str(writer.params["model.layers.0.self_attn.k_proj.weight"].format) == "q5_1"
    expected = logits(CONFIG, jq.dequantize(small), PROMPT[:8])[-1]
    np.testing.assert_allclose(writer.read(PROMPT[:8]), expected, **CLOSE)
    with pytest.raises(ValueError, match="other tensors than the model has"):
        chat.from_gguf(path, parse(tiny.CONFIGS["llama-3"]))
