"""Attention as one kernel, whose temporaries are linear in the length.

This plans the call. `bands` is its main loop, `softmax` the work on a row of scores, `heads` reads
the operands, and `tiles` and `gemv` multiply them, for many queries and for a few.
"""

import functools
import math
from typing import Any

import jax

from jaxquant.backends.base import TOO_SMALL, Declined, Kernel
from jaxquant.backends.common.attention import Attention
from jaxquant.backends.cpu.attention import bands, heads, tiles
from jaxquant.backends.cpu.attention.softmax import Softmax
from jaxquant.backends.cpu.attention.tiles import BAND, HEIGHT, TILE, Form
from jaxquant.backends.cpu.ir import F32
from jaxquant.backends.cpu.isa import Isa
from jaxquant.backends.cpu.launch import LINE, Phase, Scratch, launch, round_up
from jaxquant.backends.cpu.views import kind_of, values_of
from jaxquant.contraction import MAX_EXACT_TERMS
from jaxquant.formats import Format

# A tile of wider heads would not stay in any cache.
_WIDEST = 1024
# "auto" leaves less work than this unfused: the values read, plus 1/16 for each multiplication.
_LEAST_WORK = 2**14


def _group(job: Attention) -> int:
    """How many consecutive queries read the same keys and values."""
    lasts = [x.view.batch[-1:] for each in (job.keys, job.values) for x in each.arrays.values()]
    return math.gcd(*(last[0][0] if last and not last[0][1] else 1 for last in lasts))


def _work(job: Attention) -> float:
    widths = job.keys.width + job.values.width
    return job.length * widths * job.rows * (1 / 16 + 1 / _group(job))


def _is_bytes(format: Format | None, length: int) -> bool:
    """Whether a format's levels are integers within ±127, with one scale for `length` terms."""
    if not (format and format.scale and format.integer) or format.offset:
        return False
    small = max(map(abs, format.element.range)) <= tiles.LEVELS.other
    whole = not (format.integer.point or format.integer.shift)
    return small and whole and (format.scale.block[-1] or length) >= length


def kernel_for(isa: Isa, job: Attention) -> Kernel | Declined:
    if max(job.keys.width, job.values.width) > _WIDEST:
        return Declined(f"its heads are over {_WIDEST} wide")
    if "codes" in job.queries.arrays:
        return Declined("its queries are stored as codes")
    sides, group = (job.queries, job.keys, job.values), _group(job)
    parts: Any = *map(heads.reading_of, sides), heads.rounding_of(job.format, job.length)
    if declined := next((x for x in parts if isinstance(x, Declined)), None):
        return declined
    inputs = tuple((kind_of(x.view), x.view.rows == ((job.length, 1),)) for x in job.inputs)
    small = _is_bytes(job.format, job.length) and all(_is_bytes(x.format, x.width) for x in sides)
    ways = group <= HEIGHT, group > BAND, group > BAND and small and job.length <= MAX_EXACT_TERMS
    form = Form._make((*parts, Softmax(job.steps, job.results, inputs), min(group, HEIGHT), *ways))
    slower = TOO_SMALL if _work(job) < _LEAST_WORK else None
    return Kernel(functools.partial(_run, isa, form), slower=slower)


def _operands(job: Attention) -> dict[str, Any]:
    """Each array and its strides, under the names that the routines ask for."""
    arrays, values = {f"input{i}": x for i, x in enumerate(job.inputs)}, dict[str, Any]()
    for name in ("queries", "keys", "values"):
        arrays |= {f"{name}.{part}": x for part, x in getattr(job, name).arrays.items()}
    for name, (view, start) in arrays.items():
        term = view.terms[-1][1] * view.array.dtype.itemsize if view.terms else 0
        own = values_of(view) | {"start": start, "term": term}
        values |= {f"{name}.{key}": value for key, value in own.items()}
    return values


def _run(isa: Isa, form: Form, job: Attention) -> list[jax.Array]:
    group, count, (_, fold, columns) = _group(job), -(-job.length // TILE), form.columns(isa)
    entries, padded = job.rows // group, round_up(job.keys.width, isa.lanes)
    # An odd number of lines keeps neighbouring rows out of each other's cache sets.
    stride, rows = 4 * count * TILE + LINE, round_up(min(group, BAND), form.height)
    values = _operands(job) | {"length": job.length, "end": round_up(job.length, isa.lanes)}
    values |= {"group": group, "tiles": count, "stride": stride, "query_stride": 4 * padded}
    values["grain"] = max(TILE, getattr(form.rounding, "block", None) or 0)
    for name, words in {"queries": padded, "keys": padded, "values": columns}.items():
        values |= {f"{name}.padded": words, f"{name}.stride": stride}
    # A buffer of lines has spare room, since a vector may be written past its last line.
    own = {"queries": 4 * padded * rows + LINE, "lines": 4 * padded * isa.lanes + LINE}
    own |= {"scores": rows * stride, "weights": rows * stride, "sums": 4 * columns * BAND}
    own |= dict.fromkeys(("span", "harmed", "ceiling", "steps", "excess"), 4 * BAND)
    own["spare"] = sum(step.keyed and step.scored for step in job.steps) * stride
    values |= {name: Scratch(size) for name, size in own.items()}
    each_tile = {"key_tiles": 4 * padded * TILE + LINE, "value_tiles": 4 * columns * TILE + LINE}
    each_entry = {"key_scales": stride, "value_scales": stride * (columns // fold)}
    for sizes, number in (each_tile | {"peaks": 4}, entries * count), (each_entry, entries):
        for name, size in sizes.items():
            room = Scratch(size * number, own=False) if form.shared else Scratch(size)
            values |= {name: room, f"{name}_bytes": size}
    results = {"out": jax.ShapeDtypeStruct((job.rows, job.values.width), F32)}
    for n in range(len(job.results) - 1):
        results[f"statistic{n}"] = jax.ShapeDtypeStruct((job.rows,), F32)
    phases = [Phase(tiles.make_all(isa, form), entries * count)] if form.shared else []
    phases.append(Phase(bands.attend(isa, form), entries * -(-group // BAND)))
    found = launch(phases, values | results, _work(job))
    return [found[name] for name in results]
