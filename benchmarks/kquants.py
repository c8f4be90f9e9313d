"""GGUF's K-quants beside its plain 4-bit blocks, each multiplied as it is stored.

One row is bound by memory, so a format's bits limit how near to q4_0 it can come. Errors are from
the float64 product with the decoded weights: they are those of the product, and not of the format.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.comparison import Candidate, backends, product_error
from benchmarks.prepared import scaled
from benchmarks.timing import Row, race, spread

PLAIN = "q4_0"
FORMATS = (PLAIN, "q2_k", "q3_k", "q4_k", "q5_k", "q6_k")
SPECS = ("w=stored", "w=stored,a=int8")
# The lengths of the inputs, and the shape (out, in) of the weight.
WORK = (((1, 8), (11008, 4096)), ((512,), (3072, 1024)))
_SUPERBLOCK = 256


def dense(w: jax.Array, x: jax.Array) -> jax.Array:
    return x @ w.T


def _weights(n: int, k: int, formats: Sequence[str]) -> dict[str, jq.QArray]:
    """Fitting K-quants is slow, and a product's time does not depend on it, so rows repeat."""
    w, rows = np.random.default_rng(0).standard_normal((64, k), np.float32), np.arange(n) % 64
    return {name: jax.tree.map(lambda x: x[rows], jq.quantize(w, name)) for name in formats}


def _beside_plain(weights: dict[str, jq.QArray], spec: str, m: int, rounds: int) -> list[Row]:
    n, k = weights[PLAIN].shape
    x = jnp.asarray(np.random.default_rng(1).standard_normal((m, k), np.float32))
    fast = jq.with_precision(spec)(dense)
    runs = {name: Candidate.compiled(fast, w, x).run for name, w in weights.items()}
    times = race(runs, rounds, 0.1)
    return [
        {
            "work": f"{m}×{k}×{n}, {spec}",
            "candidate": name,
            "ms": times[name].median * 1e3,
            "spread": spread(times[name]),
            f"time over {PLAIN}": 1 / times[name].speedup_over(times[PLAIN]),
            "bits": 8 * w.nbytes / (n * k),
            "backend": backends(dense, spec, w, x),
            "product's error": product_error(x, np.asarray(w).T)(runs[name]()),
        }
        for name, w in weights.items()
    ]


def measure(size: int, rounds: int, formats: Sequence[str] = FORMATS) -> list[Row]:
    rows = []
    for lengths, shape in WORK:
        n, k = scaled(shape, size)
        weights = _weights(n, -(-k // _SUPERBLOCK) * _SUPERBLOCK, formats)
        for m in scaled(lengths, size):
            rows += [row for spec in SPECS for row in _beside_plain(weights, spec, m, rounds)]
    return rows
