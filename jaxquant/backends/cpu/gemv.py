"""The product with a few rows. Vectors run along K, and each code is read once from memory."""

import operator
from collections.abc import Sequence
from typing import Any

from jaxquant.backends.cpu.config import LEVELS, KernelConfig
from jaxquant.backends.cpu.floats import F16, convert
from jaxquant.backends.cpu.ir import F32, I8, I32, U8, Function, IrValue, Pointer, Variable, routine
from jaxquant.backends.cpu.isa import Sum
from jaxquant.backends.cpu.matrix import SUM, ZERO, dense_parameters, scales_in_place
from jaxquant.backends.cpu.vectors import fold, spread

# The least that prefetching runs ahead, in bytes. It targets L2, which allows more outstanding
# misses than L1.
_AHEAD = 8192

# Arranged rows, each with its running sum.
RowSums = Sequence[tuple[Pointer, Variable]]


def _blocks(form: KernelConfig, term: IrValue) -> tuple[IrValue, list[int]]:
    """The block in which a span starts, and relative to it, the block of each lane's terms."""
    block, phases = form.w.block, form.w.codes.phases
    assert block
    return term >> block.bit_length() - 1, [4 * phases * i // block for i in range(term.f.lanes)]


def _by_lane(form: KernelConfig, array: Pointer, term: IrValue) -> IrValue:
    """Loads from a per-block float `array` the value for each lane of the span at `term`."""
    first, order = _blocks(form, term)
    return spread(array + 4 * first, order)


def _of_weight(form: KernelConfig, name: str, r: IrValue, term: IrValue) -> IrValue:
    f = r.f
    if not form.w.scales_in_place:
        return _by_lane(form, f.buffer(name) + r * f.size("block_bytes"), term)
    (first, order), blocks = _blocks(form, term), f.size("scale_row")
    at = f.buffer("stored") + 2 * (r.min(f.size("count") - 1) * blocks + first)
    count = order[-1] + 1
    halves = at.load_first(blocks - first, F16, count) if form.ragged else at.load(F16, count)
    return convert(halves.shuffle(order), F32)


def _add_bytes(form: KernelConfig, at: Pointer, r: IrValue, term: IrValue, sums: RowSums) -> None:
    f, block, phases = at.f, form.w.block, form.w.codes.phases
    lanes, bias = f.lanes, f.isa.bias(form.range)
    levels = form.w.codes.integers(at, bias)
    scale = _of_weight(form, "scales", r, term) if block else None
    for row, total in sums:
        start = f.constant(0, I32, lanes) if block else total.get()
        if block and bias:
            start = (row + f.size("starts_at") + term // phases).load(I32, lanes)
        running = Sum(start, form.range)
        for phase, w in enumerate(levels):
            running.add(w, (row + (LEVELS + 4 * lanes * phase) + term).load(I8, 4 * lanes))
        if scale is None:
            total.set(running.total())
            continue
        both = scale
        if form.x and form.x.block:
            both *= _by_lane(form, row + f.size("scales_at"), term)
        total.set(running.total().cast(F32).fma(both, total.get()))


def _add_floats(form: KernelConfig, at: Pointer, r: IrValue, term: IrValue, sums: RowSums) -> None:
    lanes = at.f.lanes
    for v, w in enumerate(form.w.floats(at, r, term, form.masked)):
        for row, total in sums:
            x = (row + (LEVELS + 4 * lanes * v) + 4 * term).load(F32, lanes)
            total.set(w.fma(x, total.get()))


def _add_nibbles(form: KernelConfig, at: Pointer, r: IrValue, term: IrValue, sums: RowSums) -> None:
    """Adds a span of 4-bit codes times floats. A lane's 8 terms share one scale and offset."""
    f, w = at.f, form.w
    levels = w.codes.by_words(at)
    scale = _of_weight(form, "scales", r, term) if w.block else f.constant(1, F32, f.lanes)
    if w.has_offset and w.block:
        offset = _of_weight(form, "offsets", r, term)
    elif w.has_offset:
        offset = (f.buffer("terms") + (ZERO + 4 * r)).load(I32).cast(F32)
    for row, total in sums:
        xs = [(row + (LEVELS + 4 * f.lanes * j) + 4 * term).load(F32, f.lanes) for j in range(8)]
        part, before = levels[0] * xs[0], total.get()
        for level, x in zip(levels[1:], xs[1:], strict=True):
            part = level.fma(x, part)
        if w.has_offset:
            eight = (row + f.size("sums_at") + term // 2).load(F32, f.lanes)
            if w.has_zero_point:
                part = eight.fma(offset * -1, part)
            else:
                before = eight.fma(offset, before)
        total.set(part.fma(scale, before))


def _prefetch(form: KernelConfig, done: IrValue, size: int) -> None:
    """Prefetches the next weight rows in memory order, whatever their length.

    A group is read once for each tile of rows. Each such *pass* fetches a share of the next group,
    so that memory is never idle.
    """
    f, passes = done.f, form.passes
    group, row_bytes = f.buffer("group"), f.size("row_bytes")
    if passes == 1:
        at = group + (row_bytes * form.tile[1]).max(_AHEAD) + done
    else:
        at = group + (row_bytes * f.lanes * (f.size("turn") + passes) + done) // passes
    for line in range(0, -(-size // passes), 64):
        (at + line).prefetch(2)


@routine
def _tile(f: Function, form: KernelConfig) -> None:
    """Writes to `totals` a vector of partial sums for each `arranged` row by each weight row."""
    lanes, codes, (height, width) = f.lanes, form.w.codes, form.tile
    span, row_bytes = codes.span(lanes), f.size("row_bytes")
    rows = [f.buffer("arranged") + f.size("stride") * i for i in range(height)]
    zero = f.constant(0, form.total, lanes)
    add = _add_bytes if form.w.integer else _add_nibbles if form.nibbles else _add_floats
    for first in f.loop(lanes, width):
        sums = [[(row, f.variable(zero)) for row in rows] for _ in range(width)]
        start = f.buffer("group") + first * row_bytes
        for step in f.loop((f.size("k") + (span - 1)) // span):
            read = span * codes.width // 8
            _prefetch(form, first * row_bytes + step * (read * width), read * width)
            for r in range(width):
                at = start + row_bytes * r + step * read
                add(form, at, first + r, step * span, sums[r])
        if form.w.integer and form.w.block and form.w.has_offset:
            for at in f.loop(f.size("block_bytes"), 4 * lanes):
                for r in range(width):
                    offsets = f.buffer("offsets") + ((first + r) * f.size("block_bytes") + at)
                    for row, total in sums[r]:
                        own = (row + f.size("sums_at") + at).load(F32, lanes)
                        total.set(offsets.load(F32, lanes).fma(own, total.get()))
        for r in range(width):
            for i, (_, total) in enumerate(sums[r]):
                (f.buffer("totals") + 4 * lanes * (first + (i * lanes + r))).store(total.get())


@routine
def sum_bytes(f: Function, form: KernelConfig) -> None:
    """Sums the bytes of each weight row of `group`, bias included, into `SUM` of its `terms`."""
    codes, lanes = form.w.codes, f.lanes
    order, span, tile = codes.order(lanes), codes.span(lanes), f.local(4 * lanes * lanes)
    for r in f.loop(lanes):
        total = f.variable(f.constant(0, I32, lanes))
        for term in f.loop(f.size("k"), span):
            at = f.buffer("group") + (r * f.size("row_bytes") + term * codes.width // 8)
            count, running = (f.size("k") - term).min(span).cast(U8), Sum(total.get(), form.range)
            for phase, levels in enumerate(codes.integers(at, f.isa.bias(form.range))):
                places = f.constant(order[4 * lanes * phase : 4 * lanes * (phase + 1)], U8)
                running.add(levels, (places < count).cast(U8))
            total.set(running.total())
        (tile + 4 * lanes * r).store(total.get())
    rows = [(tile + 4 * lanes * r).load(I32, lanes) for r in range(lanes)]
    (f.buffer("terms") + SUM).store(fold(rows, operator.add))


@routine
def multiply_few(f: Function, form: KernelConfig) -> None:
    """The phase that multiplies a few arranged rows. A unit is one group of weight rows."""
    lanes, m, n, height = f.lanes, f.size("m"), f.size("rows"), form.tile[0]
    groups, terms = (n + (lanes - 1)) // lanes, f.buffer("terms")
    totals = f.local(4 * height * lanes**2)
    for unit in f.loop(f.size("stop"), start=f.size("start")):
        batch, first = unit // groups, unit % groups * lanes
        entry = form.entry(f, batch)
        rest: Any = {"totals": totals, "count": (count := (n - first).min(lanes))}
        if form.w.scales_in_place:
            rest["stored"] = scales_in_place(f, entry, first)
        else:
            rest["block_bytes"] = dense_parameters(f, form.w, entry=entry, row=first, count=count)
        group = form.w.rows(f, entry, first, lanes)
        for top in f.loop(m, height):
            rows = f.buffer("arranged") + (batch * m + top) * f.size("stride")
            f.call(_tile, form, arranged=rows, group=group, turn=top // height, **rest)
            if form.sums_weights:
                with f.when(top.equals(0)):
                    f.call(sum_bytes, form, group=group)
            for i in f.loop((m - top).min(height)):
                own = totals + 4 * lanes**2 * i
                each = [(own + 4 * lanes * r).load(form.total, lanes) for r in range(lanes)]
                total = fold(each, operator.add)
                out = f.buffer("out") + ((batch * m + top + i) * n + first) * form.dtype.itemsize
                out.store_first(n - first, form.finish(total, rows + i * f.size("stride"), terms))
