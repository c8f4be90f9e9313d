"""A library that lags behind jax skips its tests, and cannot do so where CI forbids it."""

import sys

import pytest

from tests import partners


@pytest.fixture
def lagging(tmp_path, monkeypatch):
    (tmp_path / "lagging").mkdir()
    (tmp_path / "lagging/__init__.py").write_text("")
    (tmp_path / "lagging/old.py").write_text("")
    (tmp_path / "lagging/new.py").write_text("import jax; jax.removed_long_ago")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(partners, "PARTNERS", ("lagging",))
    yield
    for name in ("lagging", "lagging.old"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("needed", ["", "1"])
@pytest.mark.parametrize("code", ["from lagging import old, new", "import os, lagging.new as n"])
def test_a_lagging_partner_gives_its_reason(lagging, monkeypatch, needed, code):
    monkeypatch.setenv("JAXQUANT_NEED_PARTNERS", needed)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as caught:
        partners.partners_of(f"import jax\n{code}\n")
    assert caught.type is (pytest.fail.Exception if needed else pytest.skip.Exception)
    caught.match(r"lagging\.new does not import.*removed_long_ago")


def test_only_partners_are_excused(lagging, monkeypatch):
    monkeypatch.setenv("JAXQUANT_NEED_PARTNERS", "1")
    partners.partners_of("import jaxquant.no_such_module\nfrom lagging import old  # , new")
    assert "lagging.old" in sys.modules
