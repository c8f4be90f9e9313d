"""The routines of Ozaki's split and join, with the guard's error check fused in.

The mathematics is traced from `multiword`, so the bits are XLA's. Only residues are computed
another way, with byte dot products. A *plane* is one int8 slice or residue of a whole operand.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxquant.backends.cpu.config import ROW_FINE
from jaxquant.backends.cpu.floats import MAGIC
from jaxquant.backends.cpu.ir import F32, I8, I32, I64, U8, Function, IrValue, Pointer, routine
from jaxquant.backends.cpu.isa import Range, Sum
from jaxquant.backends.cpu.matrix import FINE
from jaxquant.backends.cpu.tracing import traced
from jaxquant.backends.cpu.vectors import across, peak_of
from jaxquant.backends.cpu.views import ViewKind, load, row_groups
from jaxquant.multiword import Moduli, OzakiConfig, exact, guard, rows
from jaxquant.multiword.limbs import LIMB_BITS, limb_count, to_limbs


def _residue(small: IrValue, modulus: Any, inverse: Any) -> IrValue:
    """`moduli.reduce` of an int32 below 2**20, as a byte.

    An odd modulus leaves the quotient at least 1/510 from a tie, and the estimate errs by under
    2**-11. At 256 both neighbours of a tie give the same byte.
    """
    x = small.cast(F32)
    quotient = x.fma(inverse, MAGIC) - MAGIC
    return quotient.fma(0 - modulus, x + MAGIC).view(I32).cast(I8)


def _residues(limbs: Sequence[IrValue], code: Moduli) -> Iterator[IrValue]:
    """Yields an integer's residues, each from its bytes' dot product with `256**i` mod `m`."""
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


def reduced(total: IrValue, row: Pointer, terms: Pointer) -> IrValue:
    """An epilogue that takes residues. The row's scale is the modulus, the weight's its inverse."""
    modulus, inverse = (row + ROW_FINE).load(F32), (terms + FINE).load(F32, total.lanes)
    return _residue(
        total - (total.cast(F32) * inverse).cast(I32) * modulus.cast(I32), modulus, inverse
    )


def unchanged(total: IrValue, row: Pointer, terms: Pointer) -> IrValue:
    return total


def _measured(peak: jax.Array, sums: Sequence[jax.Array], config: OzakiConfig, parts: int) -> Any:
    found = rows.measured(peak, sums, config, parts, 1)
    return found, found.inward(config, peak.dtype), found.unit(config, peak.dtype)


def _split_entry(parts: Any, inward: Any, unit: Any, bounds: Any, config: OzakiConfig) -> Any:
    code = config.code
    if isinstance(code, Moduli):
        limbs = [x for words in parts for x in to_limbs(words, inward, limb_count(code.bits))]
    else:
        limbs = code.split(parts[0], inward)
    size = guard.size_of(parts, unit, config)
    return limbs, guard.magnitudes(size, bounds.step, config) if bounds else None


class OzakiRow:
    """One row of `padded` floats in memory. `starts` point to its real and any imaginary part.

    The zeros that pad it add nothing to any of its sums.
    """

    def __init__(self, word: np.dtype, *starts: Pointer) -> None:
        self._f, self._word, self._starts = starts[0].f, word, starts

    def places(self, term: IrValue | int) -> list[Pointer]:
        return [start + self._word.itemsize * term for start in self._starts]

    def parts(self, term: IrValue | int) -> list[tuple[IrValue]]:
        """Loads a vector of the row from `term` on, in the form that `multiword` takes."""
        return [(at.load(self._word, self._f.lanes),) for at in self.places(term)]

    def terms(self) -> Iterator[IrValue]:
        return self._f.loop(self._f.size("padded"), self._f.lanes)

    def peak(self) -> IrValue:
        sizes = (traced(rows.peak_term, self.parts(term)) for term in self.terms())
        return peak_of(self._f, self._word, sizes)

    def _sums(self, fn: Callable[..., Any], scale: Any, config: OzakiConfig) -> list[IrValue]:
        f, example = self._f, traced(fn, self.parts(0), scale, config=config)
        totals = [f.variable(f.constant(0, x.dtype, f.lanes)) for x in example]
        for term in self.terms():
            found = traced(fn, self.parts(term), scale, config=config)
            for total, x in zip(totals, found, strict=True):
                total.set(total.get() + x)
        return [across(total.get(), operator.add) for total in totals]

    def measure(self, config: OzakiConfig) -> tuple[Any, Any, Callable[[IrValue], Any]]:
        """Returns its scaling, any guard's bounds, and a function to split it at a term."""
        peak, bounds, facts = self.peak(), None, {"config": config, "parts": len(self._starts)}
        sums = self._sums(rows.square_terms, traced(rows.peak_scale, peak, config=config), config)
        found, inward, unit = traced(_measured, peak, sums, **facts)
        if config.precision:
            sums = self._sums(guard.survey_terms, unit, config)
            bounds = traced(guard.surveyed, sums, found, words=1, dtype=self._word, **facts)

        def split_at(term: IrValue) -> Any:
            return traced(_split_entry, self.parts(term), inward, unit, bounds, config=config)

        return found, bounds, split_at


@routine
def split(f: Function, view: ViewKind, config: OzakiConfig) -> None:
    """The phase that splits an operand into planes. A unit is `height` rows of one entry."""
    k, code = f.size("k"), config.code
    for first, place in row_groups(f):
        f.call(load, view, **place)
        for i in f.loop(place["count"]):
            floats = f.buffer("floats") + view.word.itemsize * i * f.size("padded")
            found, bounds, split_at = OzakiRow(view.word, floats).measure(config)
            results = {"exponent": found.exponent, "finite": found.finite.cast(U8)}
            for name, value in (results | (bounds._asdict() if bounds else {})).items():
                (f.buffer(name) + value.dtype.itemsize * (first + i)).store(value)
            for term in f.whole_vectors(k):
                (limbs, size), at = split_at(term), (first + i) * k + term
                planes = _residues(limbs, code) if isinstance(code, Moduli) else limbs
                for j, plane in enumerate(planes):
                    (f.buffer("planes") + (f.size("plane_bytes") * j + at)).store(plane.cast(I8))
                if bounds:
                    (f.buffer("magnitudes") + size.dtype.itemsize * at).store(size)


def joined_entry(
    parts: Any, lhs: Any, rhs: Any, magnitude: Any, config: OzakiConfig, dtype: Any, join: Any
) -> list[jax.Array]:
    """Joins and guards each part of a result. `lhs` and `rhs` are (scale, exponent, bounds)."""
    results = [join(part, lhs[0].times(rhs[0]), 1)[0].astype(dtype) for part in parts]
    return guard.checked(results, lhs, rhs, magnitude, config) if config.precision else results


@routine
def join(
    f: Function, config: OzakiConfig, dtype: np.dtype, tree: Any, types: tuple[np.dtype, ...]
) -> None:
    """The phase that joins digits into the result. A unit is one row of the result."""
    n, lanes, code = f.size("n"), f.lanes, config.code

    def side(name: str, index: IrValue, lanes: int) -> Any:
        places = (f.buffer(f"{name}{i}") + t.itemsize * index for i, t in enumerate(types))
        return tree.unflatten([at.load(t, lanes) for at, t in zip(places, types, strict=True)])

    for row in f.loop(f.size("stop"), start=f.size("start")):
        lhs, first = side("lhs", row, 0), row // f.size("m") * n
        for column in f.whole_vectors(n):
            at, stride = row * n + column, f.size("plane_bytes")
            planes = (f.buffer("digits") + (stride * i + at) for i in range(code.digits))
            digits = [plane.load(I8, lanes) for plane in planes]
            size = (f.buffer("magnitude") + 4 * at).load(F32, lanes) if config.precision else None
            given = [digits], lhs, side("rhs", first + column, lanes), size
            [result] = traced(joined_entry, *given, config=config, dtype=dtype, join=code.join)
            (f.buffer("out") + dtype.itemsize * at).store(result)


def _near(f: Function, plane: Any) -> Pointer:
    """Scratch for one row of a plane. Planes a power of two apart would share cache sets."""
    return f.buffer("near") + f.size("near_bytes") * plane


@routine
def band(f: Function, code: Moduli, dtype: np.dtype, width: int) -> None:
    """The phase of `exact` that takes residues of `width` bits of each value. A unit is a row."""
    k, zero = f.size("length"), f.constant(0, I32, f.lanes)
    for row in f.loop(f.size("stop"), start=f.size("start")):
        position = (f.buffer("positions") + 4 * row).load(I32)
        for term in f.whole_vectors(k):
            at = row * k + term
            x = (f.buffer("values") + dtype.itemsize * at).load(dtype, f.lanes)
            limbs = traced(exact.band_limbs, x, position, width=width)
            limbs += [zero] * (limb_count(code.bits) - len(limbs))
            for i, plane in enumerate(_residues(limbs, code)):
                (_near(f, i) + term).store(plane)
        for j in f.loop(code.count):
            f.copy(f.buffer("planes") + (f.size("plane_bytes") * j + row * k), _near(f, j), k)


@routine
def accumulate(f: Function, code: Moduli) -> None:
    """The phase of `exact` that adds digits to wide sums. A unit is one row of the result."""
    n, held = f.size("length"), range(code.wide_digits(exact.DIGIT_BITS))
    for row in f.loop(f.size("stop"), start=f.size("start")):
        for j in f.loop(code.count):
            f.copy(_near(f, j), f.buffer("digits") + (f.size("plane_bytes") * j + row * n), n)
        for column in f.whole_vectors(n):
            at = row * n + column
            digits = [(_near(f, i) + column).load(I8, f.lanes) for i in range(code.count)]
            total = [(f.buffer(f"old{i}") + 8 * at).load(I64, f.lanes) for i in held]
            for i, x in enumerate(traced(exact.accumulated, total, digits, code=code)):
                (f.buffer(f"new{i}") + 8 * at).store(x)
