"""Chooses the kernel, tiles and buffers of a quantized product, and runs it as one custom call."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.backends.base import Declined, Floats, Job, Lines, Operand, Quantized, Stacked
from jaxquant.backends.common import int8_form
from jaxquant.backends.cpu import depthwise, gemm, lookahead, operands, windows
from jaxquant.backends.cpu.codes import bytes_of
from jaxquant.backends.cpu.config import LEVELS, KernelConfig
from jaxquant.backends.cpu.gemv import multiply_few
from jaxquant.backends.cpu.ir import F32, F64, Routine
from jaxquant.backends.cpu.isa import Isa
from jaxquant.backends.cpu.launch import LINE, Phase, Scratch, cores, launch, round_up
from jaxquant.backends.cpu.matrix import TERMS_BYTES
from jaxquant.backends.cpu.operands import FloatRows, Values, block_of
from jaxquant.backends.cpu.rows import arrange_all
from jaxquant.backends.cpu.views import FLOATS, kind_of
from jaxquant.contraction import Contraction, Shape
from jaxquant.formats import Format, Vectors, packing

_SHORTEST_BLOCK = 8
# Up to this many rows, decoding the weight into panels costs more than it saves.
_ROWS_WITHOUT_PANELS = 12
# The arranged rows that should stay in L2 beside a panel.
_BAND_BYTES = 2**18
# Packing a panel takes about a fifth as long as multiplying it by this many rows.
_SHORT_BAND = 128


class Arithmetic(NamedTuple):
    """How the operands are multiplied, given their formats and K: as bytes if `integer`.

    Otherwise it is in float32. `blocks` are the weight's and the rows' block lengths, or None.
    """

    integer: bool
    blocks: tuple[int | None, int | None]

    @property
    def exact(self) -> bool:
        return self.integer and not self.blocks[0]


def _reach(format: Format) -> float:
    """A bound on the magnitude of a level as a byte, once its zero point is subtracted."""
    form: Any = bytes_of(format.scalar)
    low, high = min(form.table) + form.excess, max(form.table) + form.excess
    if not format.offset:
        return max(-low, high)
    if format.offset.dtype == "s32":
        return math.inf
    return high - low + max(-low, high) * (form.times - 1) + 1


@functools.cache
def arithmetic_for(w: Format, x: Format | None, k: int) -> Arithmetic | Declined:
    formats = [format for format in (w, x) if format is not None]
    for format in formats:
        if format.bits > 8 or isinstance(format.element, Vectors):
            return Declined(f"{format} is no scalar format of up to 8 bits")
        if (block_of(format, k) or _SHORTEST_BLOCK) < _SHORTEST_BLOCK:
            return Declined(f"the blocks of {format} are no multiple of {_SHORTEST_BLOCK}")
    blocks = block_of(w, k), block_of(x, k) if x else None
    forms = [bytes_of(format.scalar) for format in formats]
    integer = x is not None and None not in forms
    if integer and x and blocks == (None, None) and _reach(w) * _reach(x) * k < 2**31:
        return Arithmetic(True, (None, None))
    if x and all(_is_exact_in_xla(format, k) for format in formats):
        return Declined("its exact sums are more than one int8 product")
    if integer and x and any(blocks) and not x.offset and not forms[1].excess:  # type: ignore[union-attr]
        common = min(filter(None, blocks))
        return Arithmetic(True, (common, blocks[1] and common))
    return Arithmetic(False, blocks)


def _is_exact_in_xla(format: Format, k: int) -> bool:
    floats = format.offset and not format.offset.is_zero_point
    as_int8 = int8_form.runs_as_int8(format) and not floats
    return as_int8 and not int8_form.block_length(format, k, "int8")


def weight_side(c: Contraction, lhs: Operand, rhs: Operand) -> int:
    """Which side is the weight. It ignores which is prepared, so that preparing changes no bit."""
    if lhs.format is None or rhs.format is None:
        return int(lhs.format is None)
    m, n = (c.matrix_shape(side)[1] for side in (0, 1))
    windows = isinstance(lhs, Floats) and lhs.source is not None
    return int(windows or not (n < m and n <= _ROWS_WITHOUT_PANELS))


def _tile(isa: Isa, arithmetic: Arithmetic, few: bool, m: int, n: int) -> tuple[int, int]:
    large = isa.registers == 32
    if few:
        height = -(-m // -(-m // (6 if large and arithmetic.exact else 4)))
        return height, 4 if height == 1 or (large and (arithmetic.exact or height == 2)) else 2
    if not large:
        return min(4 if arithmetic.integer else 6, m), 2
    if arithmetic.integer and not arithmetic.exact:  # Each result needs two registers.
        return min(6, m), 2
    width = min(-(-n // isa.lanes), 4)
    return min(6 if width == 4 else 8, m), width


def _by_columns(arithmetic: Arithmetic, x: FloatRows | Quantized, w: Quantized) -> bool:
    """Whether to read the weight's transposed codes, where that saves transposing them."""
    formats: Any = [w.format, x.format] if arithmetic.integer else [w.format]
    forms: Any = [bytes_of(f.element) for f in formats if arithmetic.integer]
    plain = not any(f.offset for f in formats) and not any(form.excess for form in forms)
    return w.columns is not None and plain and not arithmetic.blocks[0]


class _Call(NamedTuple):
    """What is launched for a product, and about how many cycles it takes.

    `arranging` is the routine of the phase that arranges all rows at once, if there is one.
    """

    phases: list[Phase]
    values: Values
    cycles: float
    arranging: Routine | None = None


def multiply(isa: Isa, jobs: Sequence[Job], epilogue: Any = None) -> list[jax.Array]:
    """Runs products of one input. Those that arrange all its rows alike share that, in one call."""
    calls, orders = zip(*(_call(isa, job, epilogue) for job in jobs), strict=True)
    groups, found = collections.defaultdict[Any, dict[str, _Call]](dict), Values()
    for i, call in enumerate(calls):
        groups[call.arranging or i][f"{i}:"] = call
    for group in groups.values():
        phases, values = list[Phase](), Values()
        for of, call in group.items():
            own = [p for p in call.phases if not phases or p.routine is not call.arranging]
            phases += [p._replace(of=of) for p in own]
            values |= {n if n == "arranged" else of + n: x for n, x in call.values.items()}
        found |= launch(phases, values, sum(call.cycles for call in group.values()))
    return [_in_order(job.c, found[f"{i}:out"], orders[i]) for i, job in enumerate(jobs)]


def _in_order(c: Contraction, result: jax.Array, groups: tuple[int, ...]) -> jax.Array:
    """Transposes a result to `c.out_shape`, from the order of axes that `groups` gives.

    0 is the batch, 1 the lhs's rows and 2 the rhs's. Each is first split into its own axes, so that
    XLA can cancel the transposition against the caller's.
    """
    edges = np.cumsum([0, len(c.batch(0)), len(c.free(0)), len(c.free(1))])
    axes = [axis for group in groups for axis in range(edges[group], edges[group + 1])]
    result = result.reshape([c.out_shape[axis] for axis in axes])
    return result.transpose(np.argsort(axes).tolist()).astype(c.dtype)


def _call(isa: Isa, job: Job, epilogue: Any) -> tuple[_Call, tuple[int, int, int]]:
    """Plans one product. Also returns the order of its result's axes, for `_in_order`."""
    c, side, sides = job.c, weight_side(*job), job[1:]
    x = operands.as_rows(isa, c, 1 - side, sides[1 - side])
    w = operands.quantized(isa, c, side, sides[side])
    if not w.packed:
        w = dataclasses.replace(w, codes=packing.pack(w.codes, w.format.bits), packed=True)
    shape, dtype = c.matrix_shape(1 - side), c.dtype if c.dtype in FLOATS or epilogue else F32
    narrow = dtype != F64 and not is_wide(sides)
    if narrow and isinstance(x, FloatRows) and depthwise.applies(isa, shape, x, w):
        return _Call(*depthwise.plan(isa, shape, x, w, dtype)), (1 + side, 2 - side, 0)
    return _plan(isa, shape, x, w, dtype, epilogue), (0, 2 - side, 1 + side)


def _plan(
    isa: Isa, shape: Shape, x: FloatRows | Quantized, w: Quantized, dtype: np.dtype, epilogue: Any
) -> _Call:
    """Plans rows of `shape` (batch, M, K) times a packed (batch, N, K) weight, as (batch, M, N)."""
    arithmetic = arithmetic_for(w.format, x.format, shape[2])
    assert isinstance(arithmetic, Arithmetic)
    w, index = w.source if isinstance(w.source, Stacked) else (w, None)
    (batch, m, k), n, columns = shape, w.codes.shape[1], _by_columns(arithmetic, x, w)
    phases = 2 if w.format.bits == 4 and not columns else 1
    span = 4 * isa.lanes * phases
    view, rounding = (x.view, x.rounding) if isinstance(x, FloatRows) else (None, None)
    blocks = *arithmetic.blocks, rounding and rounding.block
    padded = round_up(k, max(span, *(block or 1 for block in blocks)))
    real = F64 if is_wide([w.params, x.params if isinstance(x, Quantized) else None]) else F32
    w_rest, x_rest = ((block, arithmetic.integer, real) for block in arithmetic.blocks)

    weight, values = operands.from_codes(isa, w, k, padded, phases, *w_rest)
    rows, own = operands.of_rows(isa, x, k, padded, *x_rest)
    values |= {f"x.{name}": value for name, value in own.items()}
    values |= {"m": m, "k": k, "padded": padded, "index": index, "entries": len(w.codes)}
    image = isinstance(x, FloatRows) and x.one_grid and batch * m * k > x.view.array.size
    values |= {"height": isa.lanes if image else own.get("height", isa.lanes)}
    values["out"] = jax.ShapeDtypeStruct((batch, m, n), dtype)

    single, finite = m <= _ROWS_WITHOUT_PANELS, weight.codes.finite
    few, streams = single and not columns, single and columns and not arithmetic.integer
    masked = (streams or bool(k % span)) and not finite
    if isinstance(w.source, Lines) and (w.columns is None or (columns and finite) or streams):
        weight = dataclasses.replace(weight, scattered=True)
        values |= _in_place(isa, w.source, values["reach"])
    elif columns and (codes := w.columns) is not None:
        values |= {"codes": codes, "codes_bytes": codes.size, "row_bytes": codes.shape[2]}
    # Where one vector holds a table of 16 floats, scaling that table is as fast.
    nibbles = few and not arithmetic.integer and phases == 2 and finite and isa.lanes < 16
    tile = _tile(isa, arithmetic, few, m, n)
    tile = (tile[0], 1) if nibbles else tile  # Its levels and tables fill the registers.
    options = tile, -(-m // tile[0]) if few else 1, masked, index is not None, columns, epilogue
    kind, ragged = kind_of(view) if view else None, weight.scales_in_place and bool(k % span)
    ways = streams, nibbles, image, few and ragged
    form = KernelConfig(weight, rows, kind, rounding, dtype, few, *options, *ways)
    if form.exact and not few and form.range.other < 128:
        halved = dataclasses.replace(form, halves=True)
        helps = isa.terms_in_16_bits(halved.range) > isa.terms_in_16_bits(form.range) == 0
        form = halved if helps else form
    values |= _arranged_row(isa, form, padded, values["block_bytes"])
    cycles = batch * k * (n * (m + 4) / (isa.lanes * (4 if form.w.integer else 1)) + m)
    steps = [] if weight.scattered or columns else [Phase(lookahead.announce(isa, form), 1)]
    if image:
        size = values["x.image_size"] = values["x.source"].size
        values |= dict.fromkeys(("x.image", "x.image_nans"), Scratch(size + LINE, own=False))
        steps.append(Phase(windows.round_image(isa, kind, rounding), -(-size // windows.UNIT)))
    arranging = arrange_all(isa, form) if few or m <= n or streams else None
    if arranging:
        values["arranged"] = Scratch((batch * m + tile[0]) * values["stride"], own=False)
        steps.append(Phase(arranging, batch * -(-m // values["height"])))
    if few:
        steps.append(Phase(multiply_few(isa, form), batch * -(-n // isa.lanes)))
    else:
        steps += _many(isa, form, values, batch, by_panels=bool(arranging))
    return _Call(steps, values, cycles, arranging)


def _in_place(isa: Isa, lines: Lines, reach: int) -> Values:
    """The arguments with which a kernel reads a cache's rows or columns of codes in place."""
    codes, length = lines.codes, lines.codes.shape[-1]
    stride = lines.step * length
    values = {"codes": codes, "codes_bytes": codes.size, "row_bytes": stride}
    starts = lines.first.astype(np.int64) * length + lines.skip
    return values | {"starts": starts, "spare": Scratch(stride * isa.lanes + reach)}


def _arranged_row(isa: Isa, form: KernelConfig, padded: int, block_bytes: int) -> Values:
    """The byte offsets of the parts of an arranged row, and the stride between rows."""
    starts = LEVELS + padded * (1 if form.w.integer else 4)
    if not form.w.integer or form.exact:
        more = 2 * padded if form.halves else padded // 2 * (form.nibbles and form.w.has_offset)
        stride = round_up(starts + more, 2 * LINE) + LINE
        return {"sums_at": starts, "rests_at": starts, "stride": stride}
    scales = starts + (padded // form.w.codes.phases if form.few else block_bytes)
    sums = scales + block_bytes * bool(form.x and form.x.block)
    # An odd number of lines keeps neighbouring rows out of each other's cache sets.
    stride = round_up(sums + block_bytes * form.w.has_offset, 2 * LINE) + LINE
    quads = Scratch(block_bytes // 4 * (form.w.block or 0))
    places = {"starts_at": starts, "scales_at": scales, "sums_at": sums}
    return places | {"stride": stride, "quads": quads}


def _many(isa: Isa, form: KernelConfig, values: Values, batch: int, by_panels: bool) -> list[Phase]:
    """Plans `gemm`'s phases. The smaller operand is packed whole, and the other piece by piece."""
    (height, width), m, n, k = form.tile, values["m"], values["rows"], values["k"]
    line, count = 4 * isa.lanes * width, -(-n // (isa.lanes * width))
    per_block = values["block_bytes"] // 4 * line if form.w.integer and form.w.block else 0
    scales = TERMS_BYTES * width
    levels = scales + per_block * (1 + form.w.has_offset)
    kept = 0 if form.streams else values["padded"] * line // (4 if form.w.integer else 1)
    size = round_up(levels + kept, LINE)
    values |= {"panel_scales_at": scales, "panel_offsets_at": scales + per_block}
    values["levels_at"] = levels
    # Lines past this hold only padding.
    phases = form.w.codes.phases
    grain = max(4 * isa.unroll, 8) if form.w.integer else isa.lanes * phases if phases > 1 else 1
    values["used"] = round_up(k, grain)
    wanted = 8 * cores()  # Units, so that the threads finish together.
    if by_panels:
        # Each thread repacks the panels that it meets, so bands are short only to fill the cores.
        most = max(m // _SHORT_BAND, -(-2 * cores() // (batch * count)))
        band = round_up(-(-m // min(-(-wanted // (batch * count)), most)), 4 * height)
        values |= {"band": band, "panel": Scratch(size)}
        return [Phase(gemm.multiply_by_panels(isa, form), batch * count * -(-m // band))]
    unit = math.lcm(height, values["height"]) if values["height"] == isa.lanes else 4 * height
    most = _BAND_BYTES * (3 if form.halves else 1) // values["stride"] if count > 1 else 0
    band = max(min(most, batch * m // wanted) // unit, 1) * unit
    values |= {"band": band, "arranged": Scratch(band * values["stride"]), "panel_bytes": size}
    values["panels"] = Scratch(batch * count * size, own=False)
    packing = Phase(gemm.pack_all(isa, form), batch * count)
    return [packing, Phase(gemm.multiply_by_bands(isa, form), batch * -(-m // band))]


def is_wide(x: Any) -> bool:
    """Whether any array of this pytree is float64."""
    return any(leaf.dtype == jnp.float64 for leaf in jax.tree.leaves(x))
