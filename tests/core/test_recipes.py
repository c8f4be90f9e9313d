"""The recipes and the frameworks' examples run as printed, and do what their titles say."""

import re
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxquant as jq
from tests.partners import partner, partners_of

DOCS = Path(__file__).resolve().parents[2] / "docs" / "guide"


def sections(page):
    """The code under each title."""
    parts = re.split(r"^#+ (.*)\n", (DOCS / page).read_text(encoding="utf-8"), flags=re.M)
    code = ("".join(re.findall(r"^```python\n(.*?)^```", x, re.S | re.M)) for x in parts[2::2])
    return {title: text for title, text in zip(parts[1::2], code, strict=True) if text}


RECIPES, FRAMEWORKS = sections("recipes.md"), sections("frameworks.md")
SETUP = RECIPES.pop("Recipes")


def run(code):
    names = {}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        exec(code, names)
    return names


def error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def noise(bits, operands):
    """Normal values within 4 deviations, on 2**bits levels, and twice that for the activation."""
    return 2 * operands**0.5 * (8 / 2**bits) / 12**0.5


def quantized(tree):
    leaves = jax.tree.leaves(tree, lambda x: isinstance(x, jq.QArray))
    return [x.format.bits for x in leaves if isinstance(x, jq.QArray)]


@pytest.mark.slow
@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    v = run(SETUP + RECIPES[title])
    params, x = v["params"], np.asarray(v["x"])
    if title in ("QAT", "FP8 training"):
        assert v["loss"](v["trained"], x) < 0.9 * v["loss"](params, x)
    elif title == "QLoRA":
        assert quantized(v["frozen"]) == [4, 4] and v["value"] < 0.99 * v["loss"](params, x)
    elif title == "KV cache":
        weights = np.exp(x[:4] @ params["up"] @ x[3] / 128**0.5)
        assert quantized(v["cache"]) == [8, 8]
        assert error(v["y"], weights / weights.sum() @ x[:4] @ params["down"]) < noise(8, 4)
    elif title == "FP64 emulation":
        assert error(v["y"], np.asarray(v["a"]) @ np.asarray(v["b"])) < 64 * 2.0**-53
    else:
        bits = 8 if title in ("W8A8", "SmoothQuant") else 4
        assert quantized(v["weights"]) == [bits, bits]
        assert 1e-4 < error(v["y"], v["model"](params, x)) < noise(bits, bits // 2)


# Each framework's own float result.
NATIVE = {
    "Flax Linen": "model.apply(params, x)",
    "Flax NNX": "model(x)",
    "Equinox": "jax.vmap(model)(x)",
    "Haiku": "model.apply(params, None, x)",
    "Keras": "model(x)",
    "PyTorch, through torchax": "model(torch.tensor(x.tolist())).detach().numpy()",
}


def import_torchax(monkeypatch):
    """torchax 0.0.13 lists operators on named tensors, which PyTorch 2.13 no longer has."""
    packet = type(partner("torch").ops.aten.add)
    find = packet.__getattr__
    with monkeypatch.context() as patch:

        def or_any_overload(self, name):
            gone = "name" in name.lower() and name not in self.overloads()
            return find(self, self.overloads()[0] if gone else name)

        patch.setattr(packet, "__getattr__", or_any_overload)
        partner("torchax").default_env()


@pytest.mark.vendor
@pytest.mark.parametrize("title", FRAMEWORKS)
def test_a_framework(title, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    if "torchax" in title:
        import_torchax(monkeypatch)
    partners_of(FRAMEWORKS[title])
    v = run(FRAMEWORKS[title])
    assert quantized(v["weights"]) == [8]
    assert 1e-4 < error(v["y"], np.asarray(eval(NATIVE[title], v))) < noise(8, 2)
