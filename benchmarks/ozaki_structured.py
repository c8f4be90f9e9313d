"""Structured matrices, whose products the guard's first attempt refuses in part."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

Pairs = Iterator[tuple[str, np.ndarray, np.ndarray]]


def structured(n: int) -> Pairs:
    """Pairs of n×n float64 operands, by name."""
    rng, steps = np.random.default_rng(0), np.arange(n)
    a, b = rng.normal(size=(2, n, n))
    d = 2.0 ** rng.integers(-40, 41, n)
    squared = {
        "(I + 0.001·noise)²": np.eye(n) + 1e-3 * a,
        "diagonally dominant²": a + np.diag(abs(a).sum(1)),
        "triangular²": np.triu(a),
        "2% sparse²": a * (rng.random((n, n)) < 0.02),
        "Gaussian kernel²": np.exp(-50 * ((steps[:, None] - steps) / n) ** 2),
    }
    yield from ((name, x, x) for name, x in squared.items())
    yield "dense × diagonal", a, np.diag(b[0])
    yield "(A D)(D⁻¹ B)", a * d, b / d[:, None]


def from_files(folder: Path) -> Pairs:
    """Each Matrix Market file in a folder, to be squared."""
    import scipy.io

    for path in sorted(folder.glob("*.mtx")):
        x = scipy.io.mmread(path, spmatrix=False).toarray()
        yield f"{path.stem}²", x, x
