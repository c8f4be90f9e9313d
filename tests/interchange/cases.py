"""Keeps the README's tests short where each case compiles a format of its own."""

import pytest


def quick(cases, *firsts):
    """Marks `slow`, for CI to run, each case whose first argument is none of these."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    assert set(firsts) <= {row[0] for row in rows}
    return [pytest.param(*row, marks=() if row[0] in firsts else pytest.mark.slow) for row in rows]
