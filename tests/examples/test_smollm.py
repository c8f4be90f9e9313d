"""The cached SmolLM2 against the uncached one, on tiny random weights."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from examples.plans import read_plan
from examples.smollm import __main__ as command
from examples.smollm import cached, chat, files, model

WORDS, WIDTH, SHARED, INNER = 96, 4 * 64, 2 * 64, 32
PROMPT = np.random.default_rng(1).integers(WORDS, size=70, dtype=np.int32)
# Logits of about 1 pass through some ten float32 sums of at most 256 terms.
CLOSE = {"rtol": 0, "atol": 10 * 256 * 2.0**-24}


@pytest.fixture(scope="module")
def stacked():
    rng = np.random.default_rng(0)
    shapes = dict.fromkeys(("q_proj", "o_proj"), (WIDTH, WIDTH))
    shapes |= dict.fromkeys(("k_proj", "v_proj"), (SHARED, WIDTH))
    shapes |= dict.fromkeys(("gate_proj", "up_proj"), (INNER, WIDTH))
    shapes["down_proj"] = (WIDTH, INNER)
    layers = {name: rng.normal(0, k**-0.5, (2, n, k)) for name, (n, k) in shapes.items()}
    for name in ("input_layernorm", "post_attention_layernorm"):
        layers[name] = rng.uniform(0.5, 1.5, (2, WIDTH))
    params = {
        "embed_tokens": rng.normal(0, WIDTH**-0.5, (WORDS, WIDTH)),
        "layers": layers,
        "norm": rng.uniform(0.5, 1.5, WIDTH),
        "frequencies": 100.0 ** -(np.arange(32) / 32),
    }
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), params)


@pytest.mark.slow
def test_the_cache_changes_no_logit_and_no_token(stacked):
    writer = chat.Writer(cached.arrange(stacked), None, len(PROMPT) + 9, burst=4)
    first = writer.read(PROMPT)
    tokens = [int(np.argmax(first))]
    for burst in writer.write(tokens[0], len(PROMPT)):
        tokens += burst
    assert len(tokens) == 9 and len(set(tokens)) > 2

    text = np.concatenate([PROMPT, np.int32(tokens)])
    expected = np.asarray(model.logits(stacked, text))
    np.testing.assert_allclose(first, expected[len(PROMPT) - 1], **CLOSE)
    assert tokens == expected[len(PROMPT) - 1 : -1].argmax(-1).tolist()

    # Several tokens at once, before later ones that the cache still holds.
    cache = writer.cache
    logits, _ = cached.step(writer.params, text[66:69], cache, 66)
    np.testing.assert_allclose(logits, expected[68], **CLOSE)
    assert all(x.is_deleted() for x in jax.tree.leaves(cache))


@pytest.mark.slow
def test_prepared_weights_generate_with_no_copy_of_the_cache(stacked):
    plan = read_plan(chat.FOUR_BITS, chat.DENSE)
    writer = chat.Writer(cached.arrange(stacked), plan, 77)
    leaves = jax.tree.leaves(writer.params, lambda x: isinstance(x, jq.QArray))
    assert [isinstance(x, jq.QArray) for x in leaves] == [len(x.shape) == 2 for x in leaves]

    args = writer.params, np.int32(0), writer.cache, np.int32(3), 2
    program = jq.with_precision(plan)(cached.generate).lower(*args).compile().as_text()
    cache = r"f32\[2,(?:64,77|77,64)\]\S* "
    assert re.search(cache + "dynamic-update-slice", program)
    assert not re.search(cache + "(copy|transpose)", program)


@pytest.mark.slow
def test_the_command_stops_at_the_end_of_a_turn(stacked, monkeypatch, capsys):
    text = list(PROMPT[:5])
    for _ in range(12):
        text.append(int(model.logits(stacked, np.resize(text, 20))[len(text) - 1].argmax()))
    answer, end = text[5:], text[-1]
    tokenizer = types.SimpleNamespace(
        encode=lambda s: types.SimpleNamespace(ids=[end] if s == chat.END else text[:5]),
        decode=lambda ids: "".join(f"{i} " for i in ids),
    )
    monkeypatch.setattr(model, "load", lambda _: (stacked, tokenizer))
    for limit in (2, 30):
        command.main(["Hello", "--plan", "native", "--tokens", str(limit)])
        printed, expected = capsys.readouterr().out, answer[: answer.index(end)][:limit]
        assert printed.partition("\n")[0] == tokenizer.decode(expected)
        assert f"Wrote {len(expected)} tokens" in printed


@pytest.mark.slow
def test_a_gguf_file_of_mixed_types_is_served_as_it_is_stored(stacked, tmp_path):
    formats = dict.fromkeys(("q_proj", "k_proj", "gate_proj", "up_proj"), "q4_k") | {
        "v_proj": "q8_0"
    }
    layers = {name: jq.quantize(stacked["layers"][name], f) for name, f in formats.items()}
    small = stacked | {"layers": stacked["layers"] | layers}
    path = tmp_path / "model.gguf"
    jq.interchange.gguf.write(path, files.gguf_tensors(small), files.gguf_metadata(small))
    writer = chat.Writer(files.from_gguf(path), jq.Plan("w=stored"), 8)
    assert str(writer.params["layers"][0]["gate_up_proj"].format) == "q4_k"
    expected = model.logits(jq.dequantize(small), PROMPT[:8])[-1]
    np.testing.assert_allclose(writer.read(PROMPT[:8]), expected, **CLOSE)
