"""Attention's main loop, over *bands*: runs of up to `BAND` queries that share their keys.

A band is `rows` queries from `first` on, and `entry` numbers its keys and values. Its scores stay
in the cache between the two products, so a row's maximum is known before its weights are rounded.
Only the keys in `span`, a range that leaves out masked ones, are computed. For int8 products,
`steps` holds each row's scale, and `excess` the bias to subtract from its sums.
"""

import functools
from collections.abc import Iterator
from typing import Any

from jaxquant.backends.cpu.attention import gemv, softmax, tiles
from jaxquant.backends.cpu.attention.heads import read_lines, round_run
from jaxquant.backends.cpu.attention.tiles import BAND, TILE, Form, positions, scales_of, tile_of
from jaxquant.backends.cpu.ir import BOOL, F32, I32, I64, U8, Function, IrValue, Pointer, routine
from jaxquant.backends.cpu.vectors import across

_NAN_BITS = 0x7FC00000


def _set_span(f: Function, low: IrValue, high: IrValue) -> None:
    f.buffer("span").store(low)
    (f.buffer("span") + 8).store(high)


def _span(f: Function) -> tuple[IrValue, IrValue]:
    """The range of keys in `span`, widened to whole tiles and to whole blocks of weights."""
    (low, high), grain = ((f.buffer("span") + i).load(I64) for i in (0, 8)), f.size("grain")
    return low // grain * grain, ((high + grain - 1) // grain * grain).min(f.size("end"))


def _tiles(f: Function) -> Iterator[IrValue]:
    low, high = _span(f)
    return f.loop(high, TILE, low)


def _rows(f: Function, name: str, stride: str = "stride") -> Iterator[tuple[IrValue, Pointer]]:
    for i in f.loop(f.size("rows")):
        yield i, f.buffer(name) + i * f.size(stride)


def _floats(form: Form, sums: Pointer, row: IrValue, scale: Any, gain: float) -> IrValue:
    """Loads a vector of sums as floats. Integer sums are scaled, and divided by `gain`."""
    f = sums.f
    if not form.integer:
        return sums.load(F32, f.lanes)
    exact = sums.load(I32, f.lanes) - (f.buffer("excess") + 4 * row).load(I32)
    return exact.cast(F32) * (1 / gain) * ((f.buffer("steps") + 4 * row).load(F32) * scale)


@routine
def _read_queries(f: Function, form: Form) -> None:
    """Reads the band's queries, and sets `span` to the keys that they can see.

    An additive mask hides a key only if its score is bounded. The bound needs the largest magnitude
    of all keys, which is known only if a first phase has read them.
    """
    skips = softmax.can_skip(f.isa, form.softmax)
    peak = f.variable(f.constant(0 if form.shared else _NAN_BITS, I32))
    for key in f.loop(f.size("end"), TILE) if form.shared else ():
        peak.set(peak.get().max(tile_of(f, form, "peaks", key).load(I32)))
    _set_span(f, *(f.size("end"), f.constant(0, I64))[:: 1 if skips else -1])
    for i, query in _rows(f, "queries", "query_stride"):
        row, step, count = f.size("first") + i, f.buffer("steps") + 4 * i, f.size("queries.padded")
        one = {"entry": row, "key": 0, "count": 1, "floats": query, "factors": step}
        f.call(read_lines, form.queries, form.integer, of="queries.", **one)
        if skips:
            size = f.variable(f.constant(0, F32, f.lanes))
            for at in f.loop(4 * count, 4 * f.lanes):
                size.set(size.get() + (query + at).load(F32, f.lanes).apply("fabs"))
            most = across(size.get(), IrValue.__add__) * peak.get().view(F32) * 2
            most *= step.load(F32) * 4 if form.integer else 1  # Factored levels are under 4.
            f.buffer("ceiling").store(most + most * 0)  # A score that may overflow may be NaN.
            f.call(softmax.find_unmasked, form.softmax, row=row)
        if form.integer:
            run = {"levels": query, "count": count, "excess": f.buffer("excess") + 4 * i}
            f.call(tiles.to_bytes, False, form.queries.gain, **run)


@routine
def _weigh(f: Function, form: Form) -> None:
    """Multiplies the queries by the keys of the span, and turns those `scores` into weights."""
    a = {"a": f.buffer("queries"), "a_stride": f.size("query_stride"), "c_stride": f.size("stride")}
    for key in _tiles(f):
        given: dict[str, Any] = a | {"c": f.buffer("scores") + 4 * key}
        if form.few and form.keys.direct:
            f.call(gemv.score, form.keys, form.height, of="keys.", **given, **positions(f, key))
            continue
        if not form.shared:
            f.call(tiles.make_keys, form, key=key)
        static = form.height, f.isa.registers // 8, False, "bytes" if form.integer else "floats"
        given |= {"b_stride": 4 * TILE, "columns": TILE, "terms": form.keys.width}
        f.call(tiles.multiply, *static, b=tile_of(f, form, "key_tiles", key), **given)
    (low, high), gain = _span(f), form.queries.gain * form.keys.gain
    for i, scores in _rows(f, "scores"):
        for at in f.loop(4 * high, 4 * f.lanes, 4 * low) if form.integer else ():
            scale = (scales_of(f, form, "key_scales") + at).load(F32, f.lanes)
            (scores + at).store(_floats(form, scores + at, i, scale, gain))
        row = f.size("first") + i
        f.call(softmax.weigh, form.softmax, row=row, scores=scores, low=low, high=high)


@routine
def _round_weights(f: Function, form: Form) -> None:
    """Rounds `scores` to `weights`, for the `fold`-th run of value columns that share scales."""
    low, high = _span(f)
    block = getattr(form.rounding, "block", None) or (high - low).max(1)
    for i, scores in _rows(f, "scores"):
        weights, step = f.buffer("weights") + i * f.size("stride"), f.buffer("steps") + 4 * i
        for at in f.loop(4 * high, 4 * f.lanes, 4 * low):
            x = (scores + at).load(F32, f.lanes)
            if form.factored:
                scales = scales_of(f, form, "value_scales") + f.size("fold") * f.size("stride")
                x = x.equals(0).where(x, x * (scales + at).load(F32, f.lanes))
            (weights + at).store(x)
        step.store(f.constant(0, F32))
        for key in f.loop(high, block, low):
            run = {"floats": weights + 4 * key, "count": (high - key).min(block), "factor": step}
            f.call(round_run, form.rounding, form.integer, **run)
        if form.integer:
            run = {"levels": weights + 4 * low, "count": high - low}
            f.call(tiles.to_bytes, False, form.gain, excess=f.buffer("excess") + 4 * i, **run)


@routine
def _mix(f: Function, form: Form, careful: bool) -> None:
    """Multiplies the weights by the values. Sets `harmed` if a result is not finite."""
    (vectors, fold, columns), sums, width = form.columns(f.isa), f.buffer("sums"), form.values.width
    weights, low = f.buffer("scores" if form.rounding is None else "weights"), _span(f)[0]
    kind = "careful" if careful else "bytes" if form.integer else "floats"
    for at in f.loop(4 * columns * (form.height if form.few else BAND), 4 * f.lanes):
        (sums + at).store(f.constant(0, F32, f.lanes))
    for column in range(0, columns, fold):
        if form.rounding is not None:
            f.call(_round_weights, form, fold=column // fold)
        for key in _tiles(f):
            a, tile = weights + (3 * low + key if form.integer else 4 * key), positions(f, key)
            given = {"a": a, "a_stride": f.size("stride"), "c_stride": 4 * columns}
            if form.few and form.values.direct:
                for n in range(column // f.lanes, (column + fold) // f.lanes, vectors):
                    static = form.values, form.factored, form.height, range(n, n + vectors), careful
                    f.call(gemv.mix, *static, of="values.", c=sums, **given, **tile)
                continue
            if not form.shared:
                f.call(tiles.make_values, form, key=key)
            given |= {"b_stride": 4 * columns, "columns": fold, "terms": tile["count"]}
            b, c = tile_of(f, form, "value_tiles", key) + 4 * column, sums + 4 * column
            shape = (1, 1) if careful else (form.height, vectors)
            f.call(tiles.multiply, *shape, True, kind, b=b, c=c, **given)
    for i in f.loop(f.size("rows")):
        for at in f.loop(width, f.lanes):
            x = _floats(form, sums + 4 * (i * columns + at), i, 1, form.gain * form.values.gain)
            (f.buffer("out") + 4 * ((f.size("first") + i) * width + at)).store_first(width - at, x)
            spoiled = f.first_lanes(width - at, f.lanes) & (x * 0).differs(0)
            with f.when(spoiled.reduce("or"), rarely=True):
                f.buffer("harmed").store(f.constant(1, U8))


@routine
def _band(f: Function, form: Form) -> None:
    harmed, zero, again = f.buffer("harmed"), f.constant(0, I64), f.variable(f.constant(1, BOOL))
    f.call(_read_queries, form)
    for _ in f.repeat(again.get):  # A second time with every key, if leaving some out did harm.
        harmed.store(f.constant(0, U8))
        f.call(_weigh, form)
        low, high = _span(f)
        again.set(harmed.load(U8).differs(0) & (high - low < f.size("end")))
        with f.when(again.get()):
            _set_span(f, zero, f.size("end"))
    low, high = _span(f)
    _set_span(f, high, low)  # The values are needed only where there are weights.
    for _, row in _rows(f, "scores"):
        softmax.widen(f.buffer("span"), low, high, functools.partial(_are_zeros, row))
    for key in _tiles(f) if form.factored and not form.shared else ():
        if form.values.stored:
            to = scales_of(f, form, "value_scales") + 4 * key
            f.call(gemv.read_factors, form.values, of="values.", factors=to, **positions(f, key))
        else:
            f.call(tiles.make_values, form, key=key)
    harmed.store(f.constant(0, U8))
    f.call(_mix, form, False)
    if not form.integer:  # Bytes are finite, and their scales have been cancelled already.
        with f.when(harmed.load(U8).differs(0), rarely=True):
            f.call(_mix, form, True)


def _are_zeros(row: Pointer, key: IrValue) -> IrValue:
    return (row + 4 * key).load(F32, row.f.lanes).equals(0).reduce("and")


@routine
def attend(f: Function, form: Form) -> None:
    """The phase that computes attention. A unit is one band."""
    group = f.size("group")
    bands = (group + (BAND - 1)) // BAND
    for unit in f.loop(f.size("stop"), start=f.size("start")):
        entry, row = unit // bands, unit % bands * BAND
        f.call(_band, form, entry=entry, first=entry * group + row, rows=(group - row).min(BAND))
