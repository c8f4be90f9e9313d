"""The product with many rows. Vectors run along the weight's rows.

A few groups of weight rows are decoded into a *panel*, which stays in the cache while a *band* of
activation rows sweeps past it. A panel holds the groups' `terms` records (see `matrix`), their
blocks' scales and offsets, and then their levels: a line for each float, or four bytes, along K.
"""

from collections.abc import Callable, Sequence

from jaxquant.backends.cpu.config import LEVELS, ROW_RESTS, KernelConfig
from jaxquant.backends.cpu.gemv import sum_bytes
from jaxquant.backends.cpu.ir import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Function,
    IrValue,
    Pointer,
    Variable,
    routine,
)
from jaxquant.backends.cpu.isa import Sum
from jaxquant.backends.cpu.matrix import TERMS_BYTES, parameters
from jaxquant.backends.cpu.rows import arrange
from jaxquant.backends.cpu.vectors import pieces, transpose

Cells = dict[tuple[int, int], Variable]


@routine
def _pack(f: Function, form: KernelConfig) -> None:
    """Decodes the weight's rows from `row` of `entry` on into `panel`."""
    lanes, codes, panel = f.lanes, form.w.codes, f.buffer("panel")
    span, vector, line = codes.span(lanes), 4 * lanes, 4 * lanes * form.tile[1]
    count = codes.phases * (1 if form.w.integer else 4)
    tile, levels_at = f.local(lanes * count * vector), panel + f.size("levels_at")
    for g in f.loop(((f.size("rows") - f.size("row") + (lanes - 1)) // lanes).min(form.tile[1])):
        terms = panel + TERMS_BYTES * g
        row = f.size("row") + lanes * g
        f.call(parameters, form.w, row=row, count=(f.size("rows") - row).min(lanes), terms=terms)
        group = form.w.rows(f, f.size("entry"), row, lanes)
        if not form.w.integer and form.w.has_offset:  # Decoding looks for zero points here.
            f.copy(f.buffer("terms"), terms, f.constant(TERMS_BYTES, g.dtype))
        for term in f.loop(f.size("padded"), span):
            for r in f.loop(lanes):
                at = group + (r * f.size("row_bytes") + term * codes.width // 8)
                (at + f.size("row_bytes") * lanes).prefetch()
                if form.w.integer:
                    vectors = codes.integers(at, f.isa.bias(form.range))
                else:
                    vectors = form.w.floats(at, r, term, form.masked)
                for j, levels in enumerate(vectors):
                    (tile + vector * (r * count + j)).store(levels)
            to = levels_at + (line * (term // 4 if form.w.integer else term) + vector * g)
            # The phases of bytes alternate line by line.
            step, stride = (line, line * count) if form.w.integer else (line * lanes, line)
            for v in f.loop(count):
                source = {"source": tile + vector * v, "source_stride": vector * count}
                f.call(transpose, **source, to=to + step * v, to_stride=stride)
        if form.sums_weights:
            f.call(sum_bytes, form, group=group, terms=terms)
        names = ["scales"] + ["offsets"] * form.w.has_offset
        for name in names if form.w.integer and form.w.block else ():
            for at in f.loop(f.size("block_bytes"), vector):
                to = panel + f.size(f"panel_{name}_at") + (at // 4 * line + vector * g)
                source = {"source": f.buffer(name) + at, "source_stride": f.size("block_bytes")}
                f.call(transpose, **source, to=to, to_stride=line)


def _interleaved(a: IrValue, b: IrValue) -> IrValue:
    return a.shuffle((i // 2 + i % 2 * a.lanes for i in range(2 * a.lanes)), b)


def _column(form: KernelConfig, term: IrValue) -> Pointer:
    """Points to one term's codes for the rows from `row` of `entry` on. `term` is clamped to K."""
    f = term.f
    k, stride = f.size("k"), f.size("row_bytes")
    offset = form.w.start(f, f.size("entry"), k * stride) + term.min(k - 1) * stride
    offset += f.size("row") * form.w.codes.width // 8
    at, left = f.variable(f.buffer("codes") + offset), f.size("codes_bytes") - offset
    (at.get() + 32 * stride).prefetch()
    spare = f.local(64)
    with f.when(left < 4 * f.lanes, rarely=True):
        f.copy(spare, at.get(), left)
        at.set(spare)
    return at.get()


@routine
def _pack_columns(f: Function, form: KernelConfig) -> None:
    """As `_pack`, for `codes` that lie as columns, `row_bytes` apart, with no blocks or offsets."""
    lanes, codes, panel = f.lanes, form.w.codes, f.buffer("panel")
    width, row, steps = form.tile[1], f.size("row"), 4 if form.w.integer else 1
    for g in f.loop(((f.size("rows") - row + (lanes - 1)) // lanes).min(width)):
        count = (f.size("rows") - row - lanes * g).min(lanes)
        f.call(parameters, form.w, row=row + lanes * g, count=count, terms=panel + TERMS_BYTES * g)

    if form.streams:
        return
    for term in f.loop(f.size("used"), steps):
        if form.w.integer:
            places = (_column(form, term + i) for i in range(4))
            a, b, c, d = (codes.integers(at, f.isa.bias(form.range))[0].frozen() for at in places)
            line = _interleaved(_interleaved(a, b).view(I16), _interleaved(c, d).view(I16))
            vectors = pieces(line.view(I32), lanes)
        else:
            vectors = codes.floats(_column(form, term))
        for j, vector in enumerate(vectors[:width]):
            (panel + f.size("levels_at") + 4 * lanes * (term // steps * width + j)).store(vector)


def _add_bytes(
    form: KernelConfig, rows: Sequence[Pointer], levels: Pointer, b: IrValue | int, sums: Cells
) -> None:
    """Adds block `b`'s byte products to `sums`. Without blocks, the whole row is block 0."""
    f, width, block = levels.f, form.tile[1], form.w.block
    vector, unroll = 4 * f.lanes, min(block // 4, 8) if block else f.isa.unroll
    unroll = 2 if form.halves else unroll  # No sums wait in 16 bits.
    first, steps = (b * (block // 4), block // 4) if block else (0, f.size("used") // 4)
    for step in f.loop(first + steps, unroll, start=first):
        running = {cell: Sum(total.get(), form.range) for cell, total in sums.items()}
        for u in range(unroll):
            places = (levels + vector * (step * width + (u * width + j)) for j in range(width))
            ws = [at.load(I8, vector) for at in places]
            for i, row in enumerate(rows):
                x = (row + (LEVELS + 4 * u) + 4 * step).load(I32).splat(f.lanes).view(I8)
                for j, w in enumerate(ws):
                    running[i, j].add(w, x)
        for cell, total in sums.items():
            total.set(running[cell].total())


def _add_rests(form: KernelConfig, rows: Sequence[Pointer], levels: Pointer, sums: Cells) -> None:
    """Adds the products of the remainders that `rows._halve` took out of the rows' bytes."""
    f, width = levels.f, form.tile[1]
    for i, row in enumerate(rows):
        # Rows past the last hold anything.
        for at in f.loop((f.size("left") > i).where(8 * (row + ROW_RESTS).load(I64), 0), 8):
            term, x = ((row + f.size("rests_at") + (at + part)).load(I32) for part in (0, 4))
            for j in range(width):
                w = (levels + f.lanes * (term.cast(I64) * width + 4 * j)).load(I8, 4 * f.lanes)
                pairs = f.isa.pairs(w, x.splat(f.lanes).view(I8))
                sums[i, j].set(sums[i, j].get() + f.isa.widened(pairs))


def _add_floats(form: KernelConfig, rows: Sequence[Pointer], levels: Pointer, sums: Cells) -> None:
    """Adds the float products over K to `sums`. If the weight `streams`, it is decoded here."""
    f, width, careful = levels.f, form.tile[1], form.streams and form.masked
    for term in f.loop(f.size("k" if form.streams else "used")):
        places = (levels + 4 * f.lanes * (term * width + j) for j in range(width))
        if form.streams:
            ws = form.w.codes.floats(_column(form, term))[:width]
        else:
            ws = [at.load(F32, f.lanes) for at in places]
        for i, row in enumerate(rows):
            x = (row + LEVELS + 4 * term).load(F32).splat(f.lanes)
            for j, w in enumerate(ws):
                new = w.fma(x, old := sums[i, j].get())
                sums[i, j].set(x.equals(0).where(old, new) if careful else new)


def _add_blocks(
    form: KernelConfig, rows: Sequence[Pointer], panel: Pointer, cell: Callable[[int, int], Pointer]
) -> None:
    """Adds up each block's integer sums times its scales, in registers if there is room."""
    f, (height, width) = panel.f, form.tile
    assert form.x
    cells = [(i, j) for i in range(height) for j in range(width)]
    zero, roomy = f.constant(0, F32, f.lanes), 2 * len(cells) + 8 <= f.isa.registers
    totals = {at: f.variable(zero) if roomy else Variable(cell(*at), F32, f.lanes) for at in cells}
    for total in totals.values():
        total.set(zero)
    for b in f.loop(f.size("blocks")):

        def own(name: str, dtype: object = F32, b: IrValue = b) -> list[IrValue]:
            return [(row + f.size(name) + 4 * b).load(dtype) for row in rows]  # type: ignore[arg-type]

        def shared(name: str, b: IrValue = b) -> list[IrValue]:
            line = panel + f.size(name) + 4 * f.lanes * width * b
            return [(line + 4 * f.lanes * j).load(F32, f.lanes) for j in range(width)]

        starts = own("starts_at", I32) if f.isa.bias(form.range) else [f.constant(0, I32)] * height
        sums = {(i, j): f.variable(starts[i].splat(f.lanes)) for i, j in cells}
        _add_bytes(form, rows, panel + f.size("levels_at"), b, sums)
        scales, row_scales = shared("panel_scales_at"), own("scales_at") if form.x.block else []
        offsets = shared("panel_offsets_at") if form.w.has_offset else []
        row_sums = own("sums_at") if form.w.has_offset else []
        for i, j in cells:
            scale = scales[j] * row_scales[i] if row_scales else scales[j]
            added = sums[i, j].get().cast(F32).fma(scale, totals[i, j].get())
            totals[i, j].set(offsets[j].fma(row_sums[i], added) if offsets else added)
    for at in cells if roomy else ():
        cell(*at).store(totals[at].get())


@routine
def _tile(f: Function, form: KernelConfig) -> None:
    """Leaves in `totals` the sums of a tile of `arranged` rows with the `panel`."""
    (height, width), panel = form.tile, f.buffer("panel")
    rows = [f.buffer("arranged") + f.size("stride") * i for i in range(height)]

    def cell(i: int, j: int) -> Pointer:
        return f.buffer("totals") + 4 * f.lanes * (i * width + j)

    if form.w.integer and not form.exact:
        return _add_blocks(form, rows, panel, cell)
    zero, levels = f.constant(0, form.total, f.lanes), panel + f.size("levels_at")
    sums = {(i, j): f.variable(zero) for i in range(height) for j in range(width)}
    if form.exact:
        _add_bytes(form, rows, levels, 0, sums)
        if form.halves:
            _add_rests(form, rows, levels, sums)
    else:
        _add_floats(form, rows, levels, sums)
    for (i, j), total in sums.items():
        cell(i, j).store(total.get())


@routine
def _sweep(f: Function, form: KernelConfig) -> None:
    """Multiplies `count` `arranged` rows by the `panel`, which holds the weight from `row` on."""
    (height, width), lanes, size = form.tile, f.lanes, form.dtype.itemsize
    totals, n = f.local(4 * lanes * height * width), f.size("rows")
    for top in f.loop(f.size("count"), height):
        rows = f.buffer("arranged") + top * f.size("stride")
        outs = f.buffer("to") + (top * n + f.size("row")) * size
        for i in f.loop(height):
            for line in range(0, width * lanes * size, 64):
                (outs + (i * n * size + line)).prefetch()
        f.call(_tile, form, arranged=rows, totals=totals, left=f.size("count") - top)
        for j in f.loop(width):
            left, terms = n - f.size("row") - lanes * j, f.buffer("panel") + TERMS_BYTES * j
            for i in f.loop((f.size("count") - top).min(height)):
                total = (totals + 4 * lanes * (i * width + j)).load(form.total, lanes)
                result = form.finish(total, rows + i * f.size("stride"), terms)
                (outs + (i * n + lanes * j) * size).store_first(left, result)


def _counts(f: Function, form: KernelConfig) -> tuple[int, IrValue, IrValue]:
    """The weight rows in a panel, and the numbers of panels and of bands in each entry."""
    width, band = f.lanes * form.tile[1], f.size("band")
    return width, (f.size("rows") + (width - 1)) // width, (f.size("m") + band - 1) // band


def _results(f: Function, form: KernelConfig, batch: IrValue, top: IrValue) -> Pointer:
    return f.buffer("out") + (batch * f.size("m") + top) * f.size("rows") * form.dtype.itemsize


@routine
def multiply_by_panels(f: Function, form: KernelConfig) -> None:
    """The phase that multiplies rows already arranged. A unit is one panel by one band."""
    (width, panels, bands), m, band = _counts(f, form), f.size("m"), f.size("band")
    for unit in f.loop(f.size("stop"), start=f.size("start")):
        top, batch = unit % bands * band, unit // bands // panels
        row, entry = unit // bands % panels * width, form.entry(f, batch)
        with f.when(top.equals(0) | unit.equals(f.size("start"))):
            f.call(_pack_columns if form.columns else _pack, form, entry=entry, row=row)
        rows = f.buffer("arranged") + (batch * m + top) * f.size("stride")
        place = {"entry": entry, "row": row, "to": _results(f, form, batch, top)}
        f.call(_sweep, form, arranged=rows, count=(m - top).min(band), **place)


@routine
def pack_all(f: Function, form: KernelConfig) -> None:
    """The phase that packs the whole weight into `panels`. A unit is one panel."""
    width, panels, _ = _counts(f, form)
    for unit in f.loop(f.size("stop"), start=f.size("start")):
        panel = f.buffer("panels") + unit * f.size("panel_bytes")
        entry, row = form.entry(f, unit // panels), unit % panels * width
        f.call(_pack_columns if form.columns else _pack, form, entry=entry, row=row, panel=panel)


@routine
def multiply_by_bands(f: Function, form: KernelConfig) -> None:
    """The phase that follows `pack_all`. A unit arranges one band, and multiplies all panels."""
    (width, panels, bands), m, band = _counts(f, form), f.size("m"), f.size("band")
    for unit in f.loop(f.size("stop"), start=f.size("start")):
        batch, top = unit // bands, unit % bands * band
        count = (m - top).min(band)
        for row in f.loop(top + count, f.size("height"), start=top):
            place = {"entry": batch, "row": row, "count": (top + count - row).min(f.size("height"))}
            f.call(arrange, form, to=f.buffer("arranged") + (row - top) * f.size("stride"), **place)
        for p in f.loop(panels):
            panel = f.buffer("panels") + (batch * panels + p) * f.size("panel_bytes")
            to = _results(f, form, batch, top)
            f.call(_sweep, form, panel=panel, count=count, row=p * width, to=to)
