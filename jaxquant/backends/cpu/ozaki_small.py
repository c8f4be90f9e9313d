"""A whole small Ozaki II product, the guard's second attempt included, as one call.

A small product runs in microseconds, but its passes take far longer to compile. These routines
serve every shape, so a further product adds nothing to compile. They round rows and results as
the passes do, and give the same bits. In between they multiply the integers' limbs, which for so
few terms is no slower than finding residues.

Both operands are copied into `floats`, the lhs's rows first. A complex row is two real ones.
"""

import functools
import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.backends.cpu.ir import F32, F64, I32, I64, U8, Function, IrValue, Pointer, routine
from jaxquant.backends.cpu.isa import Isa
from jaxquant.backends.cpu.launch import Phase, Scratch, launch, round_up
from jaxquant.backends.cpu.ozaki_passes import OzakiRow, joined_entry
from jaxquant.backends.cpu.tracing import traced
from jaxquant.backends.cpu.vectors import across
from jaxquant.contraction import Contraction
from jaxquant.multiword import Moduli, OzakiConfig, balance, rows
from jaxquant.multiword.exact import FAR
from jaxquant.multiword.guard import Attempts, Stage
from jaxquant.multiword.limbs import limb_count
from jaxquant.strided import Strided

# Past about this many cycles, the passes repay their compilation within a few thousand calls.
_CYCLES = 2**20
# Limbs are at most 2**16, so sums of this many of their products are exact in float64.
_TERMS = 2**13
_SLOT, _RECORD = 8, 64


def _cycles(c: Contraction) -> int:
    (batch, m, k), n, parts = c.matrix_shape(0), c.matrix_shape(1)[1], _parts(c.dtype)
    return batch * parts * (m * n * (150 + parts * k) + 5 * (m + n) * k)


def _parts(dtype: np.dtype) -> int:
    return 2 if dtype.kind == "c" else 1


def _word(dtype: np.dtype) -> np.dtype:
    return np.dtype(jnp.finfo(dtype).dtype)


def applies(c: Contraction, config: OzakiConfig, *dtypes: np.dtype) -> bool:
    plain = isinstance(config.code, Moduli) and {*dtypes} == {c.dtype}
    return plain and _word(c.dtype) in (F32, F64) and c.k <= _TERMS and _cycles(c) <= _CYCLES


def _row(f: Function, dtype: np.dtype, row: IrValue) -> OzakiRow:
    word, parts = _word(dtype), _parts(dtype)
    starts = ((row * parts + i) * f.size("padded") for i in range(parts))
    return OzakiRow(word, *(f.buffer("floats") + word.itemsize * start for start in starts))


@routine
def _gather(f: Function, dtype: np.dtype) -> None:
    """Copies `count` rows, from `first` on, and pads them with zeros."""
    word, k = _word(dtype), f.size("k")
    for i in f.loop(f.size("count")):
        start = f.size("entry") * f.size("batch_step") + i * f.size("row_step")
        for term in f.loop(f.size("padded")):
            source = f.buffer("source") + (start + term.min(k - 1) * f.size("term_step"))
            for part, to in enumerate(_row(f, dtype, f.size("first") + i).places(term)):
                to.store((term < k).where((source + part * word.itemsize).load(word), 0))


def _limbs_at(f: Function, count: int, row: IrValue, term: IrValue) -> list[Pointer]:
    start = f.buffer("limbs") + 8 * count * (row * f.size("padded") + term)
    return [start + 8 * f.lanes * i for i in range(count)]


def _sizes_at(f: Function, row: IrValue, term: IrValue) -> Pointer:
    return f.buffer("sizes") + 4 * (row * f.size("padded") + term)


def _split(f: Function, config: OzakiConfig, dtype: np.dtype, row: IrValue) -> Any:
    """Writes a row's limbs and magnitudes, and returns its scale, exponent and bounds."""
    found, bounds, split_at = _row(f, dtype, row).measure(config)
    for term in f.loop(f.size("padded"), f.lanes):
        limbs, size = split_at(term)
        for at, limb in zip(_limbs_at(f, len(limbs), row, term), limbs, strict=True):
            at.store(limb.cast(F64))
        if bounds:
            _sizes_at(f, row, term).store(size.cast(F32))
    return traced(rows.RowScaling.outward, found, config=config), found.exponent, bounds


def _multiply(config: OzakiConfig, parts: int, i: IrValue, j: IrValue) -> tuple[Any, IrValue]:
    """The integer product of two rows, as limbs for each part, and that of their magnitudes."""
    f, lanes, count = i.f, i.f.lanes, limb_count(config.code.bits)
    zero, magnitude = f.constant(0, F64, lanes), f.variable(f.constant(0, F32, lanes))
    levels = [[f.variable(zero) for _ in range(2 * count - 1)] for _ in range(parts)]
    for term in f.loop(f.size("padded"), lanes):
        places = (_limbs_at(f, parts * count, row, term) for row in (i, j))
        left, right = ([at.load(F64, lanes) for at in each] for each in places)
        for a, b in itertools.product(range(parts * count), repeat=2):
            power = a // count + b // count  # Of the imaginary unit.
            level = levels[power % 2][a % count + b % count]
            level.set((0 - left[a] if power == 2 else left[a]).fma(right[b], level.get()))
        if config.precision:
            p, q = (_sizes_at(f, row, term).load(F32, lanes) for row in (i, j))
            magnitude.set(p.fma(q, magnitude.get()))
    limbs = [[across(x.get(), operator.add).cast(I64) for x in part] for part in levels]
    return limbs, across(magnitude.get(), operator.add)


@routine
def _attempt(f: Function, config: Any, dtype: np.dtype, again: bool) -> None:
    """Computes one matrix of the result, or if `again`, only its entries that are NaN."""
    m, n, word, first = f.size("m"), f.size("n"), _word(dtype), f.size("entry") * f.size("m")
    for row in f.loop(m + n):
        fields, tree = jax.tree.flatten(_split(f, config, dtype, row))
        for slot, value in enumerate(fields):
            (f.buffer("records") + (_RECORD * row + _SLOT * slot)).store(value)

    def record(row: IrValue) -> Any:
        start = f.buffer("records") + _RECORD * row
        loaded = [(start + _SLOT * i).load(x.dtype) for i, x in enumerate(fields)]
        return jax.tree.unflatten(tree, loaded)

    refused = f.variable(f.constant(0, I32))
    for i in f.loop(m):
        for j in f.loop(n):
            at = (first + i) * n + j
            out = f.buffer("out") + dtype.itemsize * at
            old = out.load(word) if again else f.constant(np.nan, word)
            with f.when(old.differs(old)):
                limbs, magnitude = _multiply(config, _parts(dtype), i, m + j)
                given, join = (limbs, record(i), record(m + j), magnitude), config.code.rounded
                parts = traced(joined_entry, *given, config=config, dtype=word, join=join)
                for index, part in enumerate(parts):
                    (out + index * word.itemsize).store(part)
                (f.buffer("stages") + at).store(f.size("stage").cast(U8))
                refused.set(refused.get() | parts[0].differs(parts[0]).cast(I32))
    f.buffer("left").store(refused.get())


def _relative(parts: Any, peak: jax.Array) -> jax.Array:
    return balance.relative(rows.peak_term(parts), peak, direct=False)


@routine
def _balance(f: Function, config: OzakiConfig, dtype: np.dtype) -> None:
    """Equilibrates `floats` along K, in place, and sets `left` if any term was rescaled."""
    m, lanes, padded, word = f.size("m"), f.lanes, f.size("padded"), _word(dtype)

    def levels(side: Any, term: IrValue) -> Pointer:
        return f.buffer("levels") + 4 * (padded * side + term)

    for term in f.loop(2 * padded, lanes):
        levels(0, term).store(f.constant(-FAR, I32, lanes))
    for row in f.loop(m + f.size("n")):
        floats = _row(f, dtype, row)
        peak = floats.peak()
        for term in floats.terms():
            at = levels((row >= m).cast(I64), term)
            at.store(at.load(I32, lanes).max(traced(_relative, floats.parts(term), peak)))
    moved = f.variable(f.constant(0, I32, lanes))
    for term in f.loop(padded, lanes):
        sides = (levels(side, term).load(I32, lanes) for side in (0, 1))
        shift = traced(balance.shift_between, *sides, word=word)
        moved.set(moved.get() | shift)
        for row in f.loop(m + f.size("n")):
            own = (row < m).where(shift, 0 - shift)
            for at in _row(f, dtype, row).places(term):
                at.store(traced(balance.shifted, at.load(word, lanes), own, config=config))
    f.buffer("left").store(moved.get().reduce("or"))


@routine
def _whole(f: Function, first: OzakiConfig, second: OzakiConfig | None, dtype: np.dtype) -> None:
    """The only phase, of one unit: both attempts, for every matrix of the batch."""
    left, refused = f.local(4), f.variable(f.constant(0, I32))
    for entry in f.loop(f.size("batch")):
        for side, start, count in ("lhs.", 0, f.size("m")), ("rhs.", f.size("m"), f.size("n")):
            shared = {"floats": f.buffer("floats"), "k": f.size("k"), "padded": f.size("padded")}
            f.call(_gather, dtype, of=side, entry=entry, first=start, count=count, **shared)
        f.call(_attempt, first, dtype, False, entry=entry, left=left, stage=int(Stage.FIRST))
        if second is None:
            continue
        with f.when(left.load(I32).differs(0)):
            f.call(_balance, second, dtype, left=left)
            stage = left.load(I32).differs(0).cast(I64) + int(Stage.WIDENED)
            f.call(_attempt, second, dtype, True, entry=entry, left=left, stage=stage)
            refused.set(refused.get() | left.load(I32))
    f.buffer("refused").store(refused.get())


def _source(c: Contraction, x: jax.Array, side: int) -> dict[str, Any]:
    """The arguments of `_gather` for one side: its array, and its strides in bytes."""
    view = Strided.of(c, x, side)
    if max(map(len, (view.batch, view.rows, view.terms))) > 1:
        view = Strided.of(c.as_matrices(), c.matrix(x, side), side)
    groups = {"batch_step": view.batch, "row_step": view.rows, "term_step": view.terms}
    steps = {name: x.dtype.itemsize * (g[0][1] if g else 0) for name, g in groups.items()}
    return {f"{('lhs', 'rhs')[side]}.{k}": v for k, v in (steps | {"source": view.array}).items()}


def multiply(
    isa: Isa, c: Contraction, first: OzakiConfig, second: OzakiConfig | None, *sides: jax.Array
) -> Attempts:
    (batch, m, k), n, dtype = c.matrix_shape(0), c.matrix_shape(1)[1], np.dtype(c.dtype)
    padded, shaped = round_up(k, isa.lanes), functools.partial(jax.ShapeDtypeStruct, c.out_shape)
    entries, limbs = (m + n) * padded, max(limb_count(r.code.bits) for r in (first, second) if r)
    values = {"batch": batch, "m": m, "n": n, "k": k, "padded": padded}
    values |= _source(c, sides[0], 0) | _source(c, sides[1], 1)
    sizes = {"floats": dtype.itemsize * entries, "limbs": 8 * _parts(dtype) * limbs * entries}
    sizes |= {"sizes": 4 * entries, "records": _RECORD * (m + n), "levels": 8 * padded}
    outputs = {"out": shaped(dtype), "stages": shaped(U8), "refused": jax.ShapeDtypeStruct((), I32)}
    given = values | outputs | {name: Scratch(size) for name, size in sizes.items()}
    found = launch([Phase(_whole(isa, first, second, dtype), 1)], given, 0)
    return Attempts(*map(found.__getitem__, outputs))
