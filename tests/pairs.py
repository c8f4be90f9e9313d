"""Few cases that cover every pair of options, in place of a full grid."""

import itertools

import pytest


def covering(*options):
    """Rows of indices into `options` in which each two values of different options meet.

    It is greedy: the next row is the one that covers the most pairs that are still open.
    """
    rows = {
        row: set(itertools.combinations(enumerate(row), 2)) or {row}
        for row in itertools.product(*(range(len(values)) for values in options))
    }
    uncovered = set().union(*rows.values())
    while uncovered:
        best = max(rows, key=lambda row: len(rows[row] & uncovered))
        uncovered -= rows[best]
        yield best


def pairwise(**options):
    """Parametrizes a test over the pairs of `options`, each a list of an argument's values.

    The first cases that between them hold every value run in the README's tests. The others are
    marked `slow`, so CI runs them.
    """
    lists = [list(values) for values in options.values()]
    rows, unseen = (
        list(covering(*lists)),
        {(i, j) for i, v in enumerate(lists) for j in range(len(v))},
    )
    quick = set()
    while unseen:
        best = max(rows, key=lambda row: len(unseen & set(enumerate(row))))
        unseen -= set(enumerate(best))
        quick.add(best)
    cases = [
        pytest.param(
            *(values[i] for values, i in zip(lists, row, strict=True)),
            marks=() if row in quick else pytest.mark.slow,
        )
        for row in rows
    ]
    return pytest.mark.parametrize(tuple(options), cases)


def slow(*cases):
    """Cases that CI runs and the README's tests do not. A tuple is one case's arguments."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.slow) for row in rows]
