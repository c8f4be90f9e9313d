"""Ozaki's split, multiply and join as CPU kernels, with the guard's error check fused in.

The mathematics is traced from `multiword`, so the bits are XLA's. Only residues are found
otherwise, with products of bytes.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.backends.base import Quantized
from jaxquant.backends.common.ozaki import Split
from jaxquant.backends.cpu import operands, ozaki_exact, ozaki_small, product
from jaxquant.backends.cpu.config import ROW_FINE
from jaxquant.backends.cpu.floats import MAGIC
from jaxquant.backends.cpu.ir import (
    BOOL,
    F32,
    F64,
    I8,
    I32,
    U8,
    Function,
    IrValue,
    Pointer,
    routine,
)
from jaxquant.backends.cpu.isa import Isa, Range, Sum
from jaxquant.backends.cpu.launch import Phase, launch, round_up
from jaxquant.backends.cpu.matrix import FINE
from jaxquant.backends.cpu.tracing import traced
from jaxquant.backends.cpu.views import FLOATS, ViewKind, kind_of, load, view_of
from jaxquant.backends.xla import XlaPasses
from jaxquant.contraction import MAX_EXACT_TERMS, Contraction
from jaxquant.formats import Format, Grid, Integer
from jaxquant.multiword import Moduli, OzakiConfig, PowerOfTwo, guard, rows
from jaxquant.multiword.limbs import LIMB_BITS, limb_count, to_limbs

_BYTES = Format(Integer(8))


def _residue(small: IrValue, modulus: Any, inverse: Any) -> IrValue:
    """`moduli.reduce` of an int32 below 2**20, as a byte.

    An odd modulus leaves the quotient at least 1/510 from a tie, and the estimate errs by under
    2**-11. At 256 both neighbours of a tie give the same byte.
    """
    x = small.cast(F32)
    quotient = x.fma(inverse, MAGIC) - MAGIC
    return quotient.fma(0 - modulus, x + MAGIC).view(I32).cast(I8)


def _residues(limbs: Sequence[IrValue], code: Moduli) -> Iterator[IrValue]:
    """A residue is that of the integer's bytes times those of their place values."""
    f, words = limbs[0].f, []
    # With 2**bits added, the integer's bytes are unsigned.
    place, bit = divmod(code.bits, LIMB_BITS)
    limbs = [*limbs, *[f.constant(0, I32, f.lanes)] * 2][: place // 2 * 2 + 2]
    limbs[place] += 1 << bit
    for i in range(len(limbs) - 1):
        limbs[i + 1] += limbs[i] >> LIMB_BITS
    bounds = Range(-128, 127, 128)
    less = 128 - f.isa.bias(bounds)
    for low, high in zip(limbs[::2], limbs[1::2], strict=True):
        words.append(((low & 0xFFFF) | (high << LIMB_BITS)).view(I8) ^ less)
    for m in code.moduli:
        weights = [(256**i + m // 2) % m - m // 2 for i in range(4 * len(words))]
        total = Sum(f.constant((less * sum(weights) - 2**code.bits) % m, I32, f.lanes), bounds)
        for i, word in enumerate(words):
            total.add(word, f.constant(weights[4 * i : 4 * i + 4] * f.lanes, I8))
        yield _residue(total.total(), m, 1 / m)


def _peak_term(x: jax.Array) -> jax.Array:
    return rows.peak_term([(x,)])


def _square_terms(x: jax.Array, scale: PowerOfTwo, config: OzakiConfig) -> Any:
    return rows.square_terms([(x,)], scale, config)


def _measured(peak: jax.Array, sums: Sequence[jax.Array], config: OzakiConfig) -> Any:
    found = rows.measured(peak, sums, config, 1, 1)
    return found, found.inward(config, peak.dtype), found.unit(config, peak.dtype)


def _survey_terms(x: jax.Array, unit: PowerOfTwo, config: OzakiConfig) -> Any:
    return guard.survey_terms([(x,)], unit, config)


def _magnitude(x: jax.Array, unit: PowerOfTwo, step: jax.Array, config: OzakiConfig) -> jax.Array:
    return guard.magnitudes(guard.size_of([(x,)], unit, config), step, config)


def _limbs(x: jax.Array, scale: PowerOfTwo, config: OzakiConfig) -> list[jax.Array]:
    code = config.code
    return (
        to_limbs([x], scale, limb_count(code.bits))
        if isinstance(code, Moduli)
        else code.split([x], scale)
    )


def _row_sums(
    row: Pointer, word: np.dtype, terms: Callable[[IrValue], Sequence[IrValue]]
) -> list[IrValue]:
    """The zeros that pad a row add nothing to any of these sums."""
    f = row.f
    zeros = [f.constant(0, x.dtype, f.lanes) for x in terms(f.constant(0, word, f.lanes))]
    totals = list(map(f.variable, zeros))
    for term in f.loop(f.size("padded"), f.lanes):
        for total, x in zip(
            totals, terms((row + word.itemsize * term).load(word, f.lanes)), strict=True
        ):
            total.set(total.get() + x)
    return [functools.reduce(operator.add, map(x.get().lane, range(f.lanes))) for x in totals]


def _split_row(
    f: Function, config: OzakiConfig, word: np.dtype, row: Pointer, number: IrValue
) -> None:
    lanes, k, bits = f.lanes, f.size("k"), np.dtype(f"i{word.itemsize}")
    peak = f.variable(f.constant(0, bits, lanes))
    for term in f.loop(f.size("padded"), lanes):
        size = traced(_peak_term, (row + word.itemsize * term).load(word, lanes))
        peak.set(peak.get().max(size.view(bits)))
    largest = peak.get().reduce("smax").view(word)
    scale = traced(rows.peak_scale, largest, config=config)
    sums = _row_sums(row, word, lambda x: traced(_square_terms, x, scale, config=config))
    found, inward, unit = traced(_measured, largest, sums, config=config)
    results = {"exponent": found.exponent, "finite": found.finite.cast(U8)}
    if config.precision:
        sums = _row_sums(row, word, lambda x: traced(_survey_terms, x, unit, config=config))
        bounds = traced(guard.surveyed, sums, found, config=config, parts=1, words=1, dtype=word)
        results |= bounds._asdict()
    for name, value in results.items():
        (f.buffer(name) + value.dtype.itemsize * number).store(value)
    for term in f.whole_vectors(k):
        x, at = (row + word.itemsize * term).load(word, lanes), number * k + term
        limbs = traced(_limbs, x, inward, config=config)
        planes = _residues(limbs, config.code) if isinstance(config.code, Moduli) else limbs
        for i, plane in enumerate(planes):
            (f.buffer("planes") + (f.size("plane_bytes") * i + at)).store(plane.cast(I8))
        if config.precision:
            size = traced(_magnitude, x, unit, bounds.step, config=config)
            (f.buffer("magnitudes") + size.dtype.itemsize * at).store(size)


@routine
def _split(f: Function, view: ViewKind, config: OzakiConfig) -> None:
    """A phase, whose units are `height` rows of one entry."""
    m, height = f.size("m"), f.size("height")
    groups = (m + height - 1) // height
    for unit in f.loop(f.size("stop"), start=f.size("start")):
        entry, row = unit // groups, unit % groups * height
        count = (m - row).min(height)
        f.call(load, view, entry=entry, row=row, count=count)
        for i in f.loop(count):
            floats = f.buffer("floats") + view.word.itemsize * i * f.size("padded")
            _split_row(f, config, view.word, floats, entry * m + row + i)


def _joined(
    digits: Any, lhs: Any, rhs: Any, magnitude: Any, config: OzakiConfig, dtype: Any
) -> jax.Array:
    """Each side is its scale, its exponent and its bounds."""
    scale = lhs[0].times(rhs[0])
    result = config.code.join(digits, scale, 1)[0].astype(dtype)
    if not config.precision:
        return result
    verdict = guard.accepted([result], lhs[2], rhs[2], magnitude, lhs[1] + rhs[1], scale, config)
    return jnp.where(verdict, result, jnp.full_like(result, np.nan))


@routine
def _join(
    f: Function, config: OzakiConfig, dtype: np.dtype, tree: Any, types: tuple[np.dtype, ...]
) -> None:
    """A phase, whose units are the rows of the result."""
    n, lanes = f.size("n"), f.lanes

    def side(name: str, index: IrValue, lanes: int) -> Any:
        return tree.unflatten(
            [
                (f.buffer(f"{name}{i}") + t.itemsize * index).load(t, lanes)
                for i, t in enumerate(types)
            ]
        )

    for row in f.loop(f.size("stop"), start=f.size("start")):
        lhs, first = side("lhs", row, 0), row // f.size("m") * n
        for column in f.whole_vectors(n):
            at = row * n + column
            planes = (
                f.buffer("digits") + (f.size("plane_bytes") * i + at)
                for i in range(config.code.digits)
            )
            digits = [plane.load(I8, lanes) for plane in planes]
            magnitude = (
                (f.buffer("magnitude") + 4 * at).load(F32, lanes) if config.precision else None
            )
            result = traced(
                _joined,
                digits,
                lhs,
                side("rhs", first + column, lanes),
                magnitude,
                config=config,
                dtype=dtype,
            )
            (f.buffer("out") + dtype.itemsize * at).store(result)


def _reduced(total: IrValue, row: Pointer, terms: Pointer) -> IrValue:
    """The rows' scale is their modulus, and the weight's its inverse."""
    modulus, inverse = (row + ROW_FINE).load(F32), (terms + FINE).load(F32, total.lanes)
    return _residue(
        total - (total.cast(F32) * inverse).cast(I32) * modulus.cast(I32), modulus, inverse
    )


def _unchanged(total: IrValue, row: Pointer, terms: Pointer) -> IrValue:
    return total


@dataclasses.dataclass(frozen=True)
class CpuPasses(XlaPasses):
    """XLA does the rest: complex operands' splits, and rows shorter than a vector."""

    isa: Isa

    def whole(
        self, lhs: jax.Array, rhs: jax.Array, second: OzakiConfig | None
    ) -> guard.Attempts | None:
        if not ozaki_small.applies(self.c, self.config, lhs.dtype, rhs.dtype):
            return None
        return ozaki_small.multiply(self.isa, self.c, self.config, second, lhs, rhs)

    def split(self, values: jax.Array, side: int) -> Split:
        isa, config, (batch, m, k) = self.isa, self.config, self.inner.shape(side)
        if values.dtype not in FLOATS or k < isa.lanes:
            return super().split(values, side)
        view, padded = view_of(self.c, values, side), round_up(k, isa.lanes)
        height, one = operands.height_for(isa, view, padded), jax.ShapeDtypeStruct((), F32)
        sizes = jax.eval_shape(functools.partial(guard.magnitudes, config=config), one, one).dtype
        types = {"exponent": I32, "finite": BOOL} | dict.fromkeys(guard.Bounds._fields, F32)
        given = {name: jax.ShapeDtypeStruct((batch, m, 1), dtype) for name, dtype in types.items()}
        given["planes"] = jax.ShapeDtypeStruct((config.code.count, batch, m, k), I8)
        given["magnitudes"] = jax.ShapeDtypeStruct((batch, m, k), sizes)
        numbers = {"m": m, "k": k, "padded": padded, "height": height, "plane_bytes": values.size}
        phase = Phase(_split(isa, kind_of(view), config), batch * -(-m // height))
        found = launch(
            [phase],
            given | numbers | operands.loaded(isa, view, padded),
            config.code.count * values.size,
        )
        bounds = guard.Bounds(*map(found.get, guard.Bounds._fields)) if config.precision else None  # type: ignore[arg-type]
        measured = rows.RowScaling(found["exponent"], found["finite"])
        return Split((found["planes"],), measured, bounds, found.get("magnitudes"))

    def multiply(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        code, c = self.config.code, self.inner
        if not isinstance(code, Moduli) or c.k > MAX_EXACT_TERMS:
            return super().multiply(lhs, rhs)
        moduli = np.repeat(np.array(code.moduli, F32), len(lhs[0])).reshape(-1, 1, 1)
        lhs, rhs = (x.reshape(len(moduli), -1, c.k) for x in (lhs, rhs))
        return self._product(lhs, rhs, (moduli, 1 / moduli), I8, _reduced).reshape(-1, *c.out_shape)

    def band(self, values: jax.Array, start: jax.Array, width: int) -> list[jax.Array]:
        if values.dtype not in (F32, F64) or self.c.k < self.isa.lanes:
            return super().band(values, start, width)
        code: Any = self.config.code
        return [ozaki_exact.band(self.isa, _residues, code, values, start, width)]

    def accumulate(self, total: Sequence[jax.Array], digits: jax.Array) -> list[jax.Array]:
        if digits.shape[-1] < self.isa.lanes:
            return super().accumulate(total, digits)
        code: Any = self.config.code
        return ozaki_exact.accumulate(self.isa, code, total, digits)

    def dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        ones = (np.ones((1, 1, 1), F32),) * 2
        return self._product(c.matrix(lhs, 0), c.matrix(rhs, 1), ones, I32, _unchanged).reshape(
            c.out_shape
        )

    def magnitude(self, lhs: Any, rhs: Any) -> jax.Array:
        if lhs.dtype != I8 or self.c.k > MAX_EXACT_TERMS:
            return super().magnitude(lhs, rhs)
        return self._product(lhs, rhs, (np.ones((1, 1, 1), F32),) * 2, F32, None)

    def _product(
        self, lhs: jax.Array, rhs: jax.Array, scales: Any, dtype: np.dtype, epilogue: Any
    ) -> jax.Array:
        if rhs.shape[1] < min(lhs.shape[1], product.ROWS_WITHOUT_PANELS + 1):
            return self._product(rhs, lhs, scales, dtype, epilogue).swapaxes(1, 2)
        x, w = (
            Quantized(_BYTES, a, Grid(jnp.asarray(s)), True)
            for a, s in zip((lhs, rhs), scales, strict=True)
        )
        exact = product.Arithmetic(True, (None, None))
        return product.multiply(self.isa, exact, lhs.shape, x, w, dtype, epilogue=epilogue)

    def join(self, digits: Sequence[jax.Array], lhs: Split, rhs: Split) -> jax.Array:
        config, dtype, (batch, m, n) = self.config, np.dtype(self.c.dtype), self.inner.out_shape
        if dtype.kind == "c" or dtype.itemsize < 4 or n < self.isa.lanes:
            return super().join(digits, lhs, rhs)
        given = {"m": m, "n": n, "plane_bytes": batch * m * n, "digits": digits[0]}
        given["out"] = jax.ShapeDtypeStruct(self.c.out_shape, dtype)
        given["magnitude"] = (
            self.magnitude(lhs.magnitudes, rhs.magnitudes) if config.precision else None
        )
        for name, x in ("lhs", lhs), ("rhs", rhs):
            arrays, tree = jax.tree.flatten((x.rows.outward(config), x.rows.exponent, x.bounds))
            given |= {f"{name}{i}": array for i, array in enumerate(arrays)}
        phase = Phase(
            _join(self.isa, config, dtype, tree, tuple(np.dtype(x.dtype) for x in arrays)),
            batch * m,
        )
        return launch([phase], given, config.code.digits * batch * m * n)["out"]
