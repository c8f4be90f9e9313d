"""The pretrained examples are what they claim to be, and the report finds GPT-2's fault."""

import numpy as np
import pytest

import jaxquant as jq

pytestmark = pytest.mark.model

TEXT = "The Seine flows through the middle of the city. The capital of France is"


def test_the_head_is_the_most_harmful_site_of_gpt2(tmp_path):
    from examples.gpt2 import measure, model

    params, tokenizer = model.load()
    (tmp_path / "text").write_text(TEXT)
    (tokens,) = measure.read_windows(tmp_path / "text", tokenizer, 64, 1)
    first, second = jq.error_report(model.logits, "int8", params, tokens)[:2]
    assert first.path == "head:wte" and first.harm > 2 * second.harm


def test_smollm_completes_a_sentence():
    from examples.smollm.chat import REPOSITORY
    from jaxquant.models import decoder, source

    config, params, tokenizer = source.load(REPOSITORY)
    tokens = np.array(tokenizer.encode("The days are Monday, Tuesday, Wednesday,").ids)
    logits = decoder.logits(config, params, tokens)
    assert tokenizer.decode([int(logits[-1].argmax())]) == " Thursday"


def test_resnet_knows_a_cat_and_an_espresso():
    data, image = pytest.importorskip("skimage.data"), pytest.importorskip("PIL.Image")
    from examples.resnet import model

    photos = [image.fromarray(x).resize((288, 224)) for x in (data.chelsea(), data.coffee())]
    cat, coffee = model.logits(model.load(), np.stack(photos)).argmax(1)
    assert cat in range(281, 286) and coffee == 967
