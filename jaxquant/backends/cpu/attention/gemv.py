"""Attention's two products for a few queries, as in generation.

They are memory-bound, so each key or value is decoded straight into registers, with no tile.
"""

from jaxquant.backends.cpu.attention.heads import LineKind, LineReader
from jaxquant.backends.cpu.ir import F32, Function, IrValue, routine
from jaxquant.backends.cpu.vectors import fold


@routine
def score(f: Function, reading: LineKind, height: int) -> None:
    """Multiplies `height` rows of `a` by `count` keys from `key` on, and writes rows of `c`."""
    lines, line, count = LineReader(f, reading, False), 4 * f.lanes, f.size("count")
    partial = f.local(height * f.lanes * line)
    for first in f.loop(count, f.lanes):
        for i in f.loop((count - first).min(f.lanes)):
            vectors = lines.vectors(f.size("key") + first + i)
            for row in range(height):
                query, total = f.buffer("a") + row * f.size("a_stride"), f.constant(0, F32)
                for n, x in enumerate(vectors):
                    total = x.fma((query + n * line).load(F32, f.lanes), total)
                (partial + (row * f.lanes + i) * line).store(total)
        for r in f.loop(height):
            places = (partial + (r * f.lanes + i) * line for i in range(f.lanes))
            scores = fold([at.load(F32, f.lanes).frozen() for at in places], IrValue.__add__)
            (f.buffer("c") + (r * f.size("c_stride") + 4 * first)).store(scores)


@routine
def read_factors(f: Function, reading: LineKind) -> None:
    """Writes the scales of `count` values from `key` on to `factors`."""
    lines = LineReader(f, reading, True)
    for i in f.loop(f.size("count")):
        lines.store_factors(f.size("key") + i, f.buffer("factors") + 4 * i)


@routine
def mix(
    f: Function, reading: LineKind, factored: bool, height: int, vectors: range, careful: bool
) -> None:
    """Adds rows of `a`, times these `vectors` of `count` values from `key` on, to rows of `c`.

    If `careful`, a weight of 0 contributes 0 even where a value is infinite or NaN.
    """
    lines, zero = LineReader(f, reading, factored), f.constant(0, F32, f.lanes)
    places = {
        (row, n): f.buffer("c") + row * f.size("c_stride") + 4 * f.lanes * n
        for row in range(height)
        for n in vectors
        if n * f.lanes < reading.width
    }
    sums = {place: f.variable(at.load(F32, f.lanes)) for place, at in places.items()}
    for i in f.loop(f.size("count")):
        line = lines.vectors(f.size("key") + i)
        for (row, n), total in sums.items():
            weight = (f.buffer("a") + (row * f.size("a_stride") + 4 * i)).load(F32)
            x = weight.equals(0).where(zero, line[n]) if careful else line[n]
            total.set(weight.fma(x, total.get()))
    for place, at in places.items():
        at.store(sums[place].get())
