"""Structured matrices, whose products the guard's first attempt refuses in part."""

import functools
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.timing import Row, race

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


def measure(n: int, folder: Path | None, rounds: int) -> list[Row]:
    """The share of entries that each stage settles, and the time over that of normal data."""
    matmul, rows = jq.with_precision("ozaki")(jnp.matmul), []
    a, b = np.random.default_rng(0).normal(size=(2, 2 * n, 2 * n))
    a[0, 0] = b[1, 0] = 2.0**200
    a[0, 1] = b[0, 0] = 0  # So the huge entries do not meet, and their row and column do.
    hard = [("one hard entry", a, b)]
    for name, lhs, rhs in (*structured(n), *(from_files(folder) if folder else ()), *hard):
        (site,) = jq.fallbacks(jnp.matmul, "ozaki", lhs, rhs)
        normal = np.random.default_rng(0).normal(size=(2, *lhs.shape))
        pairs = {"normal": normal, "structured": (lhs, rhs)}
        runs = {key: functools.partial(matmul, *map(jnp.asarray, x)) for key, x in pairs.items()}
        times = race(runs, rounds)
        shares = {
            key: getattr(site, key) / site.entries for key in ("widened", "balanced", "native")
        }
        ratio = times["normal"].speedup_over(times["structured"])
        rows.append({"work": name, "n": len(lhs), **shares, "time over normal data's": ratio})
    return list(rows)
