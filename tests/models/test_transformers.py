"""Each family's logits are those of transformers, on tiny random models that it saves itself."""

import functools
import json

import jax
import numpy as np
import pytest

from jaxquant.models import decoder
from jaxquant.models.source import Source
from tests.models.tiny import CONFIGS

pytestmark = pytest.mark.vendor


@pytest.mark.parametrize("name", CONFIGS)
def test_the_logits_are_those_of_transformers(name, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_config(theirs).eval()
    torch.manual_seed(0)
    tokens = np.random.default_rng(0).integers(320, size=48)
    with torch.no_grad():
        for key, x in model.named_parameters():  # Its own biases are 0, and its gains 1.
            x.normal_(float("norm" in key), 0.15)
        expected = model(torch.tensor(tokens)[None]).logits[0].numpy()
    as_published = Source(tmp_path).config
    model.save_pretrained(tmp_path)  # In the spelling of its own release.
    source = Source(tmp_path)

    got = jax.jit(functools.partial(decoder.logits, source.config))(dict(source.tensors), tokens)

    assert source.config == as_published
    # A dozen float32 products of up to 128 terms, each off by about √128 ulps of its largest.
    np.testing.assert_allclose(got, expected, atol=12 * 128**0.5 * 2**-23 * np.abs(expected).max())
