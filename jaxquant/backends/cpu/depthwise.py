"""Many tiny products side by side, as in a depthwise convolution. Vectors run along the batch.

Each window of each channel is a row with a scale of its own. Its levels are multiplied as floats,
which is exact for sums this short.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.backends.base import Quantized
from jaxquant.backends.cpu.floats import convert
from jaxquant.backends.cpu.ir import F32, I64, Function, routine
from jaxquant.backends.cpu.isa import Isa
from jaxquant.backends.cpu.launch import Phase
from jaxquant.backends.cpu.matrix import grid_step
from jaxquant.backends.cpu.operands import FloatRows, Values, block_of
from jaxquant.backends.cpu.rounding import Extremes, Rounder, Rounding
from jaxquant.backends.cpu.tracing import traced
from jaxquant.backends.cpu.views import ViewKind, kind_of, place, values_of
from jaxquant.formats import Format, Grid, codec, packing
from jaxquant.formats.rounding import Step, rescale

# Invariant: this many products of two levels within ±255 sum exactly in float32.
_MOST_TERMS = 256
# Each row of the weight rounds the windows again.
_MOST_COLUMNS = 4


def applies(isa: Isa, shape: tuple[int, ...], x: FloatRows, w: Quantized) -> bool:
    (batch, _, k), n = shape, w.codes.shape[1]
    if x.view.batch != ((batch, 1),) or batch < isa.lanes or k > _MOST_TERMS or n > _MOST_COLUMNS:
        return False
    return not (x.rounding and x.rounding.block) and not block_of(w.format, k)


def _levels(codes: jax.Array, grid: Grid, format: Format) -> jax.Array:
    one = jnp.ones((), jnp.float32)
    return codec.entry_value(format, codes, Step(one, one), grid.offset)


@routine
def _multiply(f: Function, view: ViewKind, rounding: Rounding | None, dtype: np.dtype) -> None:
    """The phase that rounds and multiplies windows. A unit is one window, in all channels."""
    batch, k, run, size = f.size("batch"), f.size("k"), f.size("run"), view.dtype.itemsize
    lanes, taps, one = f.lanes, f.local(8 * _MOST_TERMS), f.constant(1, F32, f.lanes)
    for j in f.loop(k):
        (taps + 8 * j).store(place(f, "run", view.counts[2], j // run) + j % run * size)
    for window in f.loop(f.size("stop"), start=f.size("start")):
        start = f.buffer("source") + place(f, "row", view.counts[1], window)
        for first in f.whole_vectors(batch):

            def term(j: Any, at: Any = start + size * first) -> Any:
                return convert((at + (taps + 8 * j).load(I64)).load(view.dtype, lanes), F32)

            step: Any = Step._make((one, one))
            if rounding:
                extremes = Extremes(f, rounding.format)
                for j in f.loop(k if rounding.inside else 0):
                    extremes.add(term(j))
                places = ((n, t, f.buffer(n) + t.itemsize * first) for n, t in rounding.outside)
                given = {name: at.load(t, lanes) for name, t, at in places}
                rounder = Rounder(rounding, extremes.bits(), given)
                if rounding.format.scale:
                    step = traced(grid_step, rounder.grid, format=rounding.format)
            for column in f.loop(f.size("n")):
                total = f.variable(f.constant(0, F32, lanes))
                for j in f.loop(k):
                    x = term(j)
                    if rounding:
                        y = traced(_levels, rounder.code(x), rounder.grid, format=rounding.format)
                        x = y if rounding.inside else x.equals(x).where(y, np.nan)
                    w = f.buffer("levels") + 4 * ((column * k + j) * batch + first)
                    total.set(x.fma(w.load(F32, lanes), total.get()))
                at = 4 * (column * batch + first)
                own = Step(*((f.buffer(n) + at).load(F32, lanes) for n in Step._fields))
                index = (column * f.size("m") + window) * batch + first
                out = f.buffer("out") + dtype.itemsize * index
                out.store(convert(traced(rescale, total.get(), step, own), dtype))


def plan(
    isa: Isa, shape: tuple[int, ...], x: FloatRows, w: Quantized, dtype: np.dtype
) -> tuple[list[Phase], Values, float]:
    """The arguments of `launch`, for a result of shape (N, M, batch). XLA decodes the weight."""
    (batch, m, k), n, format = shape, w.codes.shape[1], w.format
    levels = _levels(packing.codes_of(w.codes, format.element, k), w.params, format)
    step = codec.steps(format, w.params, (batch, n, k))
    if not x.rounding:  # Floats times bare levels could leave float32's range.
        levels, step = levels * step.fine * step.coarse, jax.tree.map(jnp.ones_like, step)
    values = values_of(x.view) | x.outside | {"batch": batch, "m": m, "n": n, "k": k}
    values |= {name: jnp.broadcast_to(s, (batch, n, 1)).T for name, s in step._asdict().items()}
    values["levels"] = levels.transpose(1, 2, 0)
    values["out"] = jax.ShapeDtypeStruct((n, m, batch), dtype)
    phase = Phase(_multiply(isa, kind_of(x.view), x.rounding, dtype), m)
    return [phase], values, batch * m * n * k / 2
