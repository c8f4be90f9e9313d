"""Packs a product's activations: loads and quantizes them, and orders them as the weight is."""

import functools
import operator
from collections.abc import Iterator

import numpy as np

from jaxquant.backends.cpu import config as layout
from jaxquant.backends.cpu.config import LEVELS, KernelConfig
from jaxquant.backends.cpu.ir import F32, I8, I16, I32, I64, U8, Function, IrValue, Pointer, routine
from jaxquant.backends.cpu.isa import sums_of_four
from jaxquant.backends.cpu.matrix import COARSE, FINE, ZERO, parameters
from jaxquant.backends.cpu.rounding import round_rows
from jaxquant.backends.cpu.tracing import traced
from jaxquant.backends.cpu.vectors import fold, joined, peak_of, pieces
from jaxquant.backends.cpu.views import load, row_groups
from jaxquant.backends.cpu.windows import gather
from jaxquant.formats.rounding import invert, split_step


def _byte_order(form: KernelConfig, lanes: int) -> list[int]:
    """The order of a span's bytes. For a panel, a lane's phases are adjacent, as blocks need."""
    order = form.w.codes.order(lanes)
    if form.few:
        return order
    return np.reshape(order, (-1, lanes, 4)).swapaxes(0, 1).ravel().tolist()


def _spans(f: Function, form: KernelConfig) -> Iterator[list[IrValue]]:
    """Loops over the weight's spans, and yields the first term of each vector of bytes in one."""
    for term in f.loop(f.size("padded"), form.w.codes.span(f.lanes)):
        yield [term + 4 * f.lanes * phase for phase in range(form.w.codes.phases)]


def _run_sums(f: Function, size: int, count: IrValue) -> Iterator[tuple[IrValue, IrValue]]:
    """Yields vectors of the sums of each `size` bytes of a row, and their offsets in bytes."""
    quads, parts = f.buffer("quads"), size // 4
    for at in f.loop(4 * count, 4 * f.lanes):
        vectors = [
            (quads + (at * parts + 4 * f.lanes * i)).load(I32, f.lanes) for i in range(parts)
        ]
        yield at, fold(vectors, operator.add)


def _pair_sizes(x: IrValue) -> IrValue:
    sums = x.f.isa.pairs(x.f.constant(1, U8, x.lanes), x)
    return sums.max(0 - sums)


def _halve(f: Function, to: Pointer) -> None:
    """Halves each four bytes in which a pair could saturate, and lists the remainders (*rests*).

    Invariant: the bytes of a pair then add up to at most 128 in magnitude, so their products with
    any unsigned bytes fit 16 bits. Real activations are seldom that large.
    """
    count, size, kept = f.variable(f.constant(0, I64)), 4 * f.lanes, f.local(8 * f.lanes)
    for term in f.loop(f.size("padded"), size):
        x = (to + LEVELS + term).load(I8, size)
        large = (_pair_sizes(x) > 128).cast(I16).view(I32).differs(0)
        with f.when(large.reduce("or")):
            (to + LEVELS + term).store(large.where((x >> 1).view(I32), x.view(I32)))
            kept.store(joined([(x - (x >> 1)).view(I32), large.cast(I32)]))
            for i in f.loop(size, 4):
                rest = to + f.size("rests_at") + 8 * count.get()
                rest.store((term + i).cast(I32))
                (rest + 4).store((kept + i).load(I32))
                count.set(count.get() + (kept + size + i).load(I32).cast(I64))
    (to + layout.ROW_RESTS).store(count.get())


def _bytes(f: Function, form: KernelConfig, codes: Pointer, i: IrValue, to: Pointer) -> None:
    x, size, block = form.x, 4 * f.lanes, form.w.block
    assert x
    total, peak = (f.variable(f.constant(0, t, size // t.itemsize)) for t in (I32, I16))
    for starts in _spans(f, form):
        parts = []
        for term in starts:
            [levels] = x.codes.integers(codes + term * x.codes.width // 8)
            part, left = f.variable(levels.view(I8)), f.size("k") - term
            with f.when(left < size, rarely=True):
                part.set((f.constant(range(size), U8) < left.max(0).cast(U8)).where(part.get(), 0))
            parts.append(part.get())
            quads = sums_of_four(parts[-1])
            (f.buffer("quads") + term).store(quads) if block else total.set(total.get() + quads)
        ordered = joined(parts).shuffle(_byte_order(form, f.lanes))
        (to + LEVELS + starts[0]).store(ordered)
        for piece in pieces(ordered, size) if form.halves else ():
            peak.set(peak.get().max(_pair_sizes(piece)))
    if not block:
        (to + layout.ROW_SUM).store(total.get().reduce("add"))
        if form.halves:
            (to + layout.ROW_RESTS).store(f.constant(0, I64))
            with f.when((peak.get() > 128).reduce("or")):
                _halve(f, to)
        return
    # Each block's sum starts from `-bias · Σx`, which cancels the bias of the weight's bytes.
    if bias := f.isa.bias(form.range):
        cell = 4 * form.w.codes.phases if form.few else block
        for at, sums in _run_sums(f, cell, f.size("padded") // cell):
            (to + f.size("starts_at") + at).store(sums * -bias)
    scales = f.buffer("x.scales") + i * f.size("x.block_bytes") if x.block else None
    if scales is not None:
        f.copy(to + f.size("scales_at"), scales, f.size("x.block_bytes"))
    if form.w.has_offset:
        for at, sums in _run_sums(f, block, f.size("padded") // block):
            sums = f.first_lanes(f.size("blocks") - at // 4, f.lanes).where(sums.cast(F32), 0)
            sums = sums if scales is None else sums * (scales + at).load(F32, f.lanes)
            (to + f.size("sums_at") + at).store(sums)


def _loaded(f: Function, i: IrValue) -> Pointer:
    """Points to the floats of row `i` of the loaded group."""
    return f.buffer("x.floats") + 4 * i * f.size("padded")


def _floats(f: Function, form: KernelConfig, row: Pointer, i: IrValue, to: Pointer) -> None:
    """Arranges one row as float32. `row` holds codes, or floats if it is not rounded."""
    lanes, phases = f.lanes, form.w.codes.phases
    for starts in _spans(f, form):
        vectors = []
        for term in starts:
            if form.x is None:
                vectors += [(row + 4 * term + 4 * lanes * v).load(F32, lanes) for v in range(4)]
                continue
            at, left = row + term * form.x.codes.width // 8, (f.size("k") - term).min(4 * lanes)
            for v, values in enumerate(form.x.floats(at, i, term, masked=False, of="x.")):
                exists = f.constant(range(v * lanes, (v + 1) * lanes), I32) < left.cast(I32)
                vectors.append(exists.where(values, 0))
        if form.nibbles:
            vectors = [joined(vectors).shuffle(range(j, 8 * lanes, 8)) for j in range(8)]
            (to + LEVELS + 4 * starts[0]).store(joined(vectors))
            if form.w.has_offset:
                sums = functools.reduce(operator.add, vectors)
                (to + f.size("sums_at") + starts[0] // 2).store(sums)
            continue
        for v, places in enumerate(form.w.codes.float_order(lanes)):
            first = v // phases * phases
            both, order = vectors[first : first + phases], (p - first * lanes for p in places)
            (to + LEVELS + 4 * (starts[0] + v * lanes)).store(joined(both).shuffle(order))


def _peak(f: Function, row: Pointer) -> IrValue:
    vectors = ((row + 4 * term).load(F32, f.lanes) for term in f.loop(f.size("k"), f.lanes))
    return peak_of(f, F32, vectors)


def _to_middle_range(f: Function, row: Pointer) -> IrValue:
    """Divides very large or small floats, in place, by a power of two, and returns that.

    4-bit codes, and weights with one scale to a row, are multiplied unscaled. Without this,
    their sums with the floats could overflow or underflow where the scaled result does not.
    """
    power = traced(split_step, _peak(f, row)).coarse
    with f.when(power.differs(1), rarely=True):
        inverse = traced(invert, power)
        for term in f.loop(f.size("k"), f.lanes):
            (row + 4 * term).store((row + 4 * term).load(F32, f.lanes) * inverse)
    return power


@routine
def arrange(f: Function, form: KernelConfig) -> None:
    """Arranges `count` rows, a group at most, from `row` of `entry` on, `stride` bytes apart."""
    x, count, real = form.x, f.size("count"), form.w.real
    place = {"entry": f.size("entry"), "row": f.size("row"), "count": count}
    sizes = {"k": f.size("k"), "padded": f.size("padded")}
    nans = f.local(f.lanes)
    if form.image:
        f.call(gather, form.view, of="x.", nans=nans, **place, **sizes)
    elif form.view:
        f.call(load, form.view, of="x.", **place, **sizes)
    if form.rounding and not form.image:
        f.call(round_rows, form.rounding, of="x.", **place, **sizes)
    if x:
        codes = f.buffer("x.codes") if form.rounding else x.rows(f, **place, of="x.")
        f.call(parameters, x, of="x.", **place | ({"row": 0} if form.rounding else {}))
    for i in f.loop(count):
        to = f.buffer("to") + i * f.size("stride")
        for own, term in (layout.ROW_FINE, FINE), (layout.ROW_COARSE, COARSE):
            found = x and (f.buffer("x.terms") + (term + real.itemsize * i)).load(real)
            (to + own).store(f.constant(1, real) if found is None else found)
        if not x and (form.nibbles or not form.w.block):
            (to + layout.ROW_COARSE).store(_to_middle_range(f, _loaded(f, i)))
        if form.rounding and not form.rounding.inside:  # No fitted scale is there to show a NaN.
            peak = (nans + i).load(U8) if form.image else _peak(f, _loaded(f, i))
            with f.when(peak.differs(0 if form.image else peak), rarely=True):
                (to + layout.ROW_FINE).store(f.constant(np.nan, real))
        if form.sums_weights:
            (to + layout.ROW_ZERO).store((f.buffer("x.terms") + (ZERO + 4 * i)).load(I32))
        row = codes + i * f.size("x.row_bytes") if x else _loaded(f, i)
        (_bytes if form.w.integer else _floats)(f, form, row, i, to)


@routine
def arrange_all(f: Function, form: KernelConfig) -> None:
    """The phase that writes every row to `arranged`. A unit is `height` rows of one entry."""
    for first, place in row_groups(f):
        f.call(arrange, form, to=f.buffer("arranged") + first * f.size("stride"), **place)
