"""The manual's code runs as it is printed."""

import functools
import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxquant as jq
from tests.partners import partners_of

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(p.relative_to(ROOT).as_posix() for p in ROOT.glob("docs/**/*.md"))]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


# A page that starts by importing JAX is a whole program. The others show fragments.
PROGRAMS = [p for p in PAGES if re.match(r"import jax\b", "".join(blocks(p)))]
PROGRAMS.remove("docs/guide/recipes.md")  # test_recipes.py runs each recipe on its own.


@pytest.mark.parametrize("page", PROGRAMS)
def test_a_page_runs_without_warnings(page, tmp_path, monkeypatch):
    partners_of("".join(blocks(page)))
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        exec(compile("".join(blocks(page)), page, "exec"), {})


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", read(page)):
            target = (ROOT / page).parent / file
            assert target.exists(), f"{page} links to {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", read(target).lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, f"{page} links to {file}#{anchor}"


def test_the_table_spells_every_mode_and_encoding():
    table = (
        read("docs/reference/formats.md").partition("| oneDNN mode or QNN")[2].partition("\n\n")[0]
    )
    members = {*jq.QuantizationMode.__members__, *jq.QuantizationEncoding.__members__}
    assert members - set(re.findall(r"\w+", table.upper())) == {"UNDEF"}
    x = jax.ShapeDtypeStruct((32, 256), jnp.float32)
    for name in re.findall(r"`([^`\s=]+)`", table):
        assert jax.eval_shape(functools.partial(jq.quantize, format=name), x).shape == x.shape
        assert jq.ContractionPrecision.parse(name).kind is jq.Kind.QUANTIZE
