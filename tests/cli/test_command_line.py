from jaxquant.__main__ import main


def test_the_main_job_prints_errors_and_speeds(capsys):
    assert main(["--size", "32", "--spec", "int4", "--spec", "int4+stochastic"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    native, native64 = (float(row[1]) for row in rows if row[:1] == ["native"])
    int4 = float(next(row[1] for row in rows if row[:1] == ["int4"]))
    # Rows reach about 2.3 deviations, so each operand errs by 2.3 / 7 / sqrt(12), or 0.095.
    assert 0.1 < int4 < 0.2
    # Rounding up or down at random has twice the variance of rounding to nearest.
    assert 1.1 < float(next(r[1] for r in rows if r[:1] == ["int4+stochastic"])) / int4 < 1.8
    assert 0 < native64 < 32 * 2.0**-53 < native < 32 * 2.0**-24
    # On the fly in two dtypes, and prepared at one row and at many. The last has the first's data.
    errors = [row[1] for row in rows if row[:1] == ["int4"] and row[4] in ("cpu", "xla")]
    assert len(errors) == 4 and errors[3] == errors[0]


def test_a_bad_spec_is_one_clear_error(capsys):
    assert main(["--spec", "int9"]) == 2
    assert "No format is named 'int9'" in capsys.readouterr().err
