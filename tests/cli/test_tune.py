"""`tune` on this CPU, with planted kernels that hang, crash and answer wrongly."""

import re

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.__main__ import main
from jaxquant.backends import select
from jaxquant.backends.devices import default_target
from jaxquant.backends.tuning import records, worker
from tests.backends.planted import Planted, Tunable

FAMILY = "int8 product, 1 row, float32"
TUNE = ["tune", "--size", "128", "--only", FAMILY]


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXQUANT_CACHE", str(tmp_path))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    yield
    jax.clear_caches()


def record(name):
    return records.read(records.path_of(records.folder(default_target()), name, FAMILY))


@pytest.mark.slow
def test_tune_survives_every_fault_keeps_the_winner_and_resumes(monkeypatch, capsys):
    planted = [*map(Planted, ("crashes", "hangs", "wrong")), Tunable("tunable")]
    monkeypatch.setattr(select, "BACKENDS", (*planted, select.BACKENDS[-1]))
    call = worker.Worker.call

    def impatient(self, seconds, fn, *args):
        return call(self, 1 if args[0] == "hangs" else seconds, fn, *args)

    monkeypatch.setattr(worker.Worker, "call", impatient)
    assert main(TUNE) == 1
    first = capsys.readouterr()
    for cause in ("crashes.*status 11", "hangs.*not finish", "wrong.*differ", "tunable.*tiles.*1"):
        assert re.search(f"FAILED {cause}", first.out), first.out
    assert record("tunable").tiles == (2,) and record("tunable").fault is None
    assert first.err.count(FAMILY) == 6

    w, x = np.ones((16, 32), np.float32), np.ones((1, 16), np.float32)
    with pytest.warns(UserWarning, match="failed their check") as caught:
        [site] = jq.contractions(lambda w, x: x @ w, "int8", w, x)
    assert site.backend == "tunable" and len(caught) == 3

    assert main(TUNE) == 1
    assert capsys.readouterr() == (first.out, "")


@pytest.mark.slow
def test_tune_keeps_no_failure_that_is_not_the_kernels(monkeypatch):
    planted = map(Planted, ("killed", "sound"))
    monkeypatch.setattr(select, "BACKENDS", (*planted, select.BACKENDS[-1]))
    monkeypatch.setenv("JAX_DISABLE_JIT", "1")
    assert main(TUNE) == 1
    assert record("killed") is None and record("sound").fault is None


def test_tune_stops_at_its_deadline(monkeypatch, capsys):
    monkeypatch.setattr(select, "BACKENDS", (Planted("hangs"), select.BACKENDS[-1]))
    assert main([*TUNE, "--minutes", "1e-9"]) == 0
    assert "Run it again" in capsys.readouterr().out and record("hangs") is None


@pytest.mark.parametrize("minutes", ["0", "-1", "nan", "soon"])
def test_tune_refuses_bad_minutes(minutes, capsys):
    with pytest.raises(SystemExit):
        main(["tune", f"--minutes={minutes}"])
    assert "not a positive number" in capsys.readouterr().err
