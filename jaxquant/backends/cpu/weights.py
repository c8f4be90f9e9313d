"""The steps on a weight that the GEMM and GEMV kernels share."""

import operator

from jaxquant.backends.cpu import lookahead
from jaxquant.backends.cpu.config import KernelConfig
from jaxquant.backends.cpu.ir import I32, I64, U8, Function, routine
from jaxquant.backends.cpu.isa import Sum
from jaxquant.backends.cpu.matrix import SUM
from jaxquant.backends.cpu.vectors import fold


@routine
def sum_bytes(f: Function, form: KernelConfig) -> None:
    """Adds up each row of the `group`, bias and all, for its `terms`."""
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
def announce(f: Function, form: KernelConfig) -> None:
    """A phase of one unit, which tells `lookahead` of the weight's first entry."""
    entry = form.entry(f, f.constant(0, I64))
    for p in form.w.parameters:
        size = f.size(f"{p.name}_entry_size") * p.dtype.itemsize
        at = f.buffer(p.name) + entry * f.size(f"{p.name}_entry") * p.dtype.itemsize
        f.call(lookahead.announce, at=at, size=size)
    size = f.size("rows") * f.size("row_bytes")
    f.call(lookahead.announce, at=f.buffer("codes") + entry * size, size=size)
