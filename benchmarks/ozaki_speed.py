"""Ozaki's time and workspace, beside its bare int8 products, native and ozaki-jax.

python -m benchmarks.ozaki_speed overhead|guard|guarded|peer|exact|scale [--n N] [--json FILE]
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxquant as jq
from benchmarks.comparison import Candidate, backends, compare, relative_error
from benchmarks.timing import Row, cores, installed, publish
from jaxquant.multiword.counts import automatic

_SPEC, _MODULI = "ozaki2:16", 16


def _operands(n: int, dtype: str = "float64") -> list[jax.Array]:
    return [jnp.asarray(x, dtype) for x in np.random.default_rng(0).normal(size=(2, n, n))]


def _ozaki(spec: str) -> Any:
    return jq.with_precision(spec)(jnp.matmul)


def _error(a: jax.Array, b: jax.Array) -> Callable[[Any], float]:
    """Against two rows in NumPy's long double, which on x86 has 11 more bits than float64."""
    return relative_error(np.asarray(a[:2], np.longdouble) @ np.asarray(b, np.longdouble))


def _candidate(spec: str, a: Any, b: jax.Array) -> Candidate:
    return Candidate.compiled(_ozaki(spec), a, b)


def overhead(n: int, rounds: int) -> list[Row]:
    """What splitting and joining add to the products."""
    a, b = _operands(n)
    codes = jnp.asarray(np.random.default_rng(0).integers(-128, 128, (n, n)), jnp.int8)
    dims = (((1,), (1,)), ((), ()))
    bare = jax.jit(
        functools.partial(lax.dot_general, dimension_numbers=dims, preferred_element_type=jnp.int32)
    )

    def products() -> None:
        for _ in range(_MODULI):
            bare(codes, codes).block_until_ready()

    prepared = jq.quantize_weights(jnp.matmul, _SPEC, a, b)
    candidates = {
        "native": Candidate.compiled(functools.partial(jnp.matmul, precision="highest"), a, b),
        f"{_MODULI} bare int8 products": Candidate(products, comparable=False),
        _SPEC: _candidate(_SPEC, a, b),
        f"{_SPEC}, lhs prepared": _candidate(_SPEC, prepared, b),
    }
    return compare(f"{n}³ in float64", candidates, _error(a, b), rounds)


def guard(n: int, rounds: int) -> list[Row]:
    """What the guard adds to the same number of moduli."""
    rows: list[Row] = []
    for dtype in ("float64", "float32"):
        count = automatic(True, np.finfo(dtype).nmant + 1, n).count
        a, b = _operands(n, dtype)
        candidates = {spec: _candidate(spec, a, b) for spec in (f"ozaki2:{count}", "ozaki2")}
        rows += compare(f"the guard, {n}³ in {dtype}", candidates, _error(a, b), rounds)
    return rows


def guarded(n: int, rounds: int) -> list[Row]:
    """Plain `ozaki`, guard included, beside one int8 product for each of its moduli.

    The products are timed in XLA and as our own product of two `QArray`s, and the faster counts.
    """
    (a, b), count = _operands(n), automatic(True, 53, n).count
    codes = (
        jq.quantize(a.astype("float32"), "int8"),
        jq.quantize(b.astype("float32"), "int8", axis=0),
    )
    dims = (((1,), (1,)), ((), ()))
    plain = functools.partial(lax.dot_general, dimension_numbers=dims, preferred_element_type="i4")
    once = {
        "in XLA": Candidate.compiled(plain, *(q.codes for q in codes)),
        "of QArrays": Candidate.compiled(_ozaki("int8"), *codes),
    }

    def repeated(run: Callable[[], Any]) -> Any:
        for _ in range(count - 1):
            run()
        return run()

    bare = {
        f"{count} int8 products {how}": Candidate(
            functools.partial(repeated, c.run), comparable=False
        )
        for how, c in once.items()
    }
    ours = _candidate("ozaki", a, b)
    candidates = {
        "native": Candidate.compiled(functools.partial(jnp.matmul, precision="highest"), a, b),
        **bare,
        "ozaki": Candidate(
            ours.run, {"backend": backends(jnp.matmul, "ozaki", a, b), **ours.facts}
        ),
        "ozaki on xla": Candidate.compiled(
            jq.with_precision("ozaki", backend="xla")(jnp.matmul), a, b
        ),
    }
    rows = compare(f"{n}³ in float64", candidates, _error(a, b), rounds)
    least = min(row["ms"] for row in rows if row["candidate"] in bare)
    return [{**row, "time over the products'": row["ms"] / least} for row in rows]


def peer(n: int, rounds: int) -> list[Row]:
    """ozaki-jax at its defaults, which reach float64's accuracy."""
    if not installed("ozaki_jax"):
        raise SystemExit("This comparison needs ozaki-jax: install jaxquant[peers].")
    import ozaki_jax

    a, b = _operands(n)
    theirs = functools.partial(ozaki_jax.matmul, np.asarray(a), np.asarray(b))
    candidates = {"ozaki-jax": Candidate(theirs), _SPEC: _candidate(_SPEC, a, b)}
    return compare(f"beside ozaki-jax, {n}³ in float64", candidates, _error(a, b), rounds)


def exact(n: int, rounds: int) -> list[Row]:
    """`exact` beside `ozaki`, and beside one product of python-flint's ball matrices.

    Flint gets 128 bits, with which its midpoints round to the same floats. Converting is not timed.
    """
    a, b = _operands(n)
    candidates = {spec: _candidate(spec, a, b) for spec in ("ozaki", "exact")}
    rows = compare(f"{n}³ in float64", candidates, _error(a, b), rounds)
    if not installed("flint"):
        return rows
    import flint

    flint.ctx.prec, flint.ctx.threads = 128, cores()
    left, right = (flint.arb_mat(x.tolist()) for x in (a, b))
    start = time.perf_counter()
    product = left * right
    ms = (time.perf_counter() - start) * 1e3
    same = [float(product[0, j]) for j in range(n)] == candidates["exact"].run()[0].tolist()
    theirs = {"work": rows[0]["work"], "candidate": "python-flint", "ms": ms}
    return [*rows, {**theirs, "speed-up": rows[0]["ms"] / ms, "first row as exact's": same}]


def scale(n: int, rounds: int) -> list[Row]:
    """One call at `n`, and one at ten times its work."""
    rows: list[Row] = []
    for size in (n, round(n * 10 ** (1 / 3))):
        operands = jax.block_until_ready(_operands(size))
        compiled = _ozaki(_SPEC).lower(*operands).compile()
        start = time.perf_counter()
        compiled(*operands).block_until_ready()
        seconds = time.perf_counter() - start
        workspace = compiled.memory_analysis().temp_size_in_bytes
        rows.append(
            {
                "n": size,
                "seconds": seconds,
                "workspace, MB": workspace // 10**6,
                "over operands and result": workspace / (3 * 8 * size**2),
            }
        )
    return rows


def main() -> None:
    studies = {study.__name__: study for study in (overhead, guard, guarded, peer, exact, scale)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=list(studies))
    parser.add_argument("--n", type=int, help="the matrices' size: 2048, or 1024 for peer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", help="also write the figures to this file")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    n = options.n or (1024 if options.study == "peer" else 2048)
    publish(studies[options.study](n, options.rounds), options.json)


if __name__ == "__main__":
    main()
