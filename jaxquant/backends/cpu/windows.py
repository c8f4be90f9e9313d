"""Quantizes a convolution's input once, when all of its windows share one scale and zero point.

Windows overlap, so rounding each would repeat work. A first phase rounds the whole padded input to
an *image* of one code per byte, from which windows are gathered. A byte mask marks the NaNs.
"""

from jaxquant.backends.cpu.floats import convert
from jaxquant.backends.cpu.ir import F32, I32, U8, Function, routine
from jaxquant.backends.cpu.rounding import Rounder, Rounding
from jaxquant.backends.cpu.views import ViewKind, place

# The input values in one unit of work.
UNIT = 4096


@routine
def round_image(f: Function, kind: ViewKind, rounding: Rounding) -> None:
    """The phase that writes the image and its NaN mask. It may write a vector past their ends."""
    lanes, size = f.lanes, f.size("x.image_size")
    given = {name: f.buffer(f"x.{name}").load(t).splat(lanes) for name, t in rounding.outside}
    rounder = Rounder(rounding, [f.constant(0, I32, lanes)], given)
    for at in f.loop((f.size("stop") * UNIT).min(size), lanes, start=f.size("start") * UNIT):
        source = f.buffer("x.source") + kind.dtype.itemsize * at
        x = convert(source.load_first(size - at, kind.dtype, lanes), F32)
        (f.buffer("x.image") + at).store(rounder.code(x))
        (f.buffer("x.image_nans") + at).store(x.differs(x).cast(U8))


@routine
def gather(f: Function, kind: ViewKind) -> None:
    """Copies `count` windows, from `row` of `entry` on, to `codes`, and flags their `nans`.

    Whole vectors are read and written, so each run overwrites what the last one left past its end.
    """
    size, run, word = 4 * f.lanes, f.size("run"), kind.dtype.itemsize
    entry, runs = place(f, "batch", kind.counts[0], f.size("entry")), f.size("k") // run
    for i in f.loop(f.size("count")):
        row = entry + place(f, "row", kind.counts[1], f.size("row") + i)
        to, nans = f.buffer("codes") + i * f.size("row_bytes"), f.buffer("nans") + i
        nans.store(f.constant(0, U8))
        for j in f.loop(runs):
            start = (row + place(f, "run", kind.counts[2], j)) // word
            for term in f.loop(run, size):
                (to + (j * run + term)).store((f.buffer("image") + (start + term)).load(U8, size))
                found = (f.buffer("image_nans") + (start + term)).load(U8, size).differs(0)
                with f.when(found.reduce("or"), rarely=True):
                    inside = f.first_lanes(run - term, size)
                    nans.store(nans.load(U8) | (found & inside).reduce("or").cast(U8))
