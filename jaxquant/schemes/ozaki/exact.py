"""The spec `exact`: each entry is the exact sum, rounded once.

From its largest entry down, each row is cut into *bands* of bits, as many as its smallest bit
needs. Moduli multiply two bands exactly. *Level* `l` holds the products of bands `p` and `l - p`,
which share a place value. Levels are added from the lowest up, and the digits that no later level
reaches go into a `Leading`. The loops' lengths come from the data.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._util.types import PyTree
from jaxquant.backends import Selector
from jaxquant.backends.common.ozaki import Passes
from jaxquant.backends.common.tiles import zeros_like_all
from jaxquant.backends.traits import traits
from jaxquant.contraction import Contraction
from jaxquant.multiword import Moduli, OzakiConfig
from jaxquant.multiword.config import real_parts
from jaxquant.multiword.counts import moduli_for
from jaxquant.multiword.exact import DIGIT_BITS, FAR, Binary, Leading, stand_in
from jaxquant.multiword.limbs import carry
from jaxquant.schemes.base import Fields, Scheme
from jaxquant.schemes.ozaki.product import digits_of
from jaxquant.schemes.ozaki.scheme import OzakiScheme, is_wide, terms_of
from jaxquant.schemes.ozaki.tiles import by_tiles, choose_tile


def _band_bits(wide: bool) -> int:
    """A band's width: enough for a row of normal deviates, with room for its small entries."""
    return DIGIT_BITS * (2 if wide else 1)


def _code(c: Contraction, wide: bool) -> Moduli:
    parts = 2 if c.dtype.kind == "c" else 1
    return moduli_for(2.0 ** _band_bits(wide) * math.sqrt(parts * terms_of(c.k)))


@dataclasses.dataclass(frozen=True)
class ExactScheme(Scheme):
    """Correctly rounded products. With `adds`, `multiply` sums the arrays in `static` in too."""

    adds: bool = False

    kind = "exact"
    emulates = True

    @classmethod
    def nearest(cls, text: str) -> str | None:
        return "exact" if text.startswith("exa") else None

    @classmethod
    def price(cls, p: Fields) -> float:
        return 27  # The moduli of one band of float64.

    @classmethod
    def declines(cls, dtypes: Sequence[np.dtype]) -> str | None:
        return OzakiScheme.declines(dtypes)

    @property
    def row_local(self) -> bool:
        return not self.adds

    def check(self, c: Contraction) -> None:
        terms_of(c.k)

    def note(self, c: Contraction) -> str:
        wide = is_wide(c)
        return f"{_code(c, wide).count} moduli for each pair of {_band_bits(wide)}-bit bands"

    def products(self, c: Contraction) -> int:
        return _code(c, is_wide(c)).count

    def multiply(
        self, c: Contraction, lhs: jax.Array, rhs: jax.Array, backend: Selector, static: Any = None
    ) -> jax.Array:
        device, wide = traits(backend.target.platform), is_wide(c, lhs, rhs)
        if wide and device.pairs_float64:
            raise ValueError(
                f"exact needs IEEE float64, which a {backend.target.platform} does not have. Use "
                "float32 operands, or 'ozaki'."
            )
        code = _code(c, wide)
        config = OzakiConfig(code, terms_of(c.k), 0, False, False, wide)

        def product(
            c: Contraction, lhs: jax.Array, rhs: jax.Array, *addends: jax.Array
        ) -> jax.Array:
            parts = _finite_sums(backend.ozaki(c, config), _band_bits(wide), lhs, rhs, addends)
            finite = jnp.stack([jnp.isfinite(x).all() for x in (lhs, rhs, *addends)]).all()
            special = functools.partial(_with_specials, c, lhs, rhs, addends)
            parts = lax.cond(finite, lambda parts: parts, special, parts)
            return lax.complex(*parts) if len(parts) == 2 else parts[0]

        # An entry of the result also holds its accumulator, twice over.
        size = 2 * code.count * (3 if c.dtype.kind == "c" else 1)
        tile = choose_tile(c, backend.target, size, device.workspace)
        return by_tiles(product, c, lhs, rhs, tile, static if self.adds else ())


class _Bands:
    """One operand, in the axes of `passes.inner`, cut into the `count` bands its widest row needs.

    `top` is, for each row, the position above its highest bit.
    """

    def __init__(self, passes: Passes, width: int, values: jax.Array, side: int) -> None:
        self._passes, self._width = passes, width
        self._values, axes = passes.arranged(values, side), passes.inner.contracted(side)
        parts = list(map(Binary.of, real_parts(self._values)))
        top = functools.reduce(jnp.maximum, (x.top for x in parts)).max(axes, keepdims=True)
        bottom = functools.reduce(jnp.minimum, (x.bottom for x in parts)).min(axes, keepdims=True)
        self.top = jnp.where(top > -FAR, top, np.int32(0))
        self.count = jnp.maximum(-((bottom - self.top).min() // width), 1)

    def planes(self, band: jax.Array) -> list[jax.Array]:
        return self._passes.band(self._values, self.top - (band + 1) * self._width, self._width)


def _finite_sums(
    passes: Passes, width: int, lhs: jax.Array, rhs: jax.Array, addends: Sequence[jax.Array]
) -> list[jax.Array]:
    """The correctly rounded real and any imaginary part, with infinities and NaN read as zero."""
    c, inner, code = passes.c, passes.inner, passes.config.code
    assert isinstance(code, Moduli)
    left, right = _Bands(passes, width, lhs, 0), _Bands(passes, width, rhs, 1)
    top = inner.spread(left.top, 0) + inner.spread(right.top, 1)
    held, popped = code.wide_digits(DIGIT_BITS), width // DIGIT_BITS
    parts = range(2 if c.dtype.kind == "c" else 1)
    extras = [list(map(Binary.of, real_parts(x.reshape(inner.out_shape)))) for x in addends]

    # Level l starts at bit `top - (l + 2) * width`. Addends may reach below or above all products.
    lowest, highest = left.count + right.count - 2, jnp.int32(0)
    for x in (part for extra in extras for part in extra):
        lowest = jnp.maximum(lowest, -((x.bottom - top).min() // width) - 2)
        highest = jnp.minimum(highest, (top + held * DIGIT_BITS - x.top).min() // width - 2)

    def pop(
        part: int, total: list[jax.Array], leading: Leading, start: jax.Array, count: int
    ) -> PyTree:
        rest = jnp.zeros_like(total[0])
        for i in range(count):
            position = start + i * DIGIT_BITS
            rest += total[i]
            rest += sum(x[part].window(position, DIGIT_BITS) for x in extras if part < len(x))
            digit, rest = carry(rest, DIGIT_BITS)
            leading = leading.push(digit, position)
        return rest, leading

    def add_level(step: jax.Array, state: PyTree) -> PyTree:
        level = lowest - step

        def add_pair(band: jax.Array, totals: list[list[jax.Array]]) -> list[list[jax.Array]]:
            digits = digits_of(passes, left.planes(band), right.planes(level - band))
            return list(map(passes.accumulate, totals, digits))

        first, end = jnp.maximum(level - right.count + 1, 0), jnp.minimum(level + 1, left.count)
        totals, leadings = lax.fori_loop(first, end, add_pair, state[0]), list(state[1])
        for i in parts:
            start = top - (level + 2) * width
            rest, leadings[i] = pop(i, totals[i], leadings[i], start, popped)
            above = [totals[i][popped] + rest, *totals[i][popped + 1 :]]
            totals[i] = above + [jnp.zeros_like(rest)] * popped
        return totals, leadings

    zeros = functools.partial(zeros_like_all, (lhs, rhs, *addends))
    empty = Leading(zeros(np.int64, inner.out_shape), zeros(np.int32, inner.out_shape))
    state = [[empty.bits] * held for _ in parts], [empty for _ in parts]
    totals, leadings = lax.fori_loop(jnp.int32(0), lowest - highest + 1, add_level, state)
    results = []
    for i in parts:
        start = top - (highest + 1) * width
        rest, leading = pop(i, totals[i], leadings[i], start, held - popped)
        leading = leading.push(rest, start + (held - popped) * DIGIT_BITS)
        results.append(leading.rounded(jnp.finfo(c.dtype).dtype).reshape(c.out_shape))
    return results


def _with_specials(
    c: Contraction,
    lhs: jax.Array,
    rhs: jax.Array,
    addends: Sequence[jax.Array],
    parts: list[jax.Array],
) -> list[jax.Array]:
    """Puts in the infinities and NaN that IEEE arithmetic gives in any order, barring overflow."""
    totals = [jnp.zeros(c.out_shape, jnp.float32) for _ in parts]
    for i, a in enumerate(map(stand_in, real_parts(lhs))):
        for j, b in enumerate(map(stand_in, real_parts(rhs))):
            term = lax.dot_general(a, b, c.dimension_numbers, lax.Precision.DEFAULT)
            totals[(i + j) % 2] += -term if i + j == 2 else term
    for addend in addends:
        for i, x in enumerate(real_parts(addend)):
            totals[i] += stand_in(x)
    # A NaN's sign and payload would depend on the device.
    totals = [jnp.where(jnp.isnan(x), np.float32(np.nan), x) for x in totals]
    pairs = zip(parts, totals, strict=True)
    return [jnp.where(jnp.isfinite(x), part, x.astype(part.dtype)) for part, x in pairs]
