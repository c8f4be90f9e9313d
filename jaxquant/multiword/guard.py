"""Proves, entry by entry, that an emulated product is within `T · |A||B|` of the exact one.

`T` is at most `max(4, √K) · eps`. Rows are measured in units of `2**exponent`. Rounding the rows
to integers, and leaving out products of low slices, changes entry (i, j) by at most

    loss[i] * mass[j] + mass[i] * loss[j] + dropped[i] * dropped[j].

The entry is accepted if that is at most `3T/4` of a lower bound on `|A||B|`, which costs one more
product. Rounding the result takes under `T/7`, and underflow under `T/14`.

A backend does the reductions: `surveyed` takes a row's sums of `survey_terms`, and `checked`
takes the product of both sides' `magnitudes`.
"""

import enum
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant.formats.rounding import magnitude_bits
from jaxquant.multiword.config import OzakiConfig, Parts
from jaxquant.multiword.limbs import HEADROOM, nearest
from jaxquant.multiword.rows import RowScaling
from jaxquant.multiword.scales import PowerOfTwo, flush
from jaxquant.multiword.slices import Slices

# Up to this K, magnitudes are float32. In a short sum every term may be small by chance, which
# seven bits cannot resolve, and the product costs little beside the other passes.
_SHORT_TERMS = 128
# Longer rows count magnitudes in steps of 1/16 of their mean, rounded down and clipped to int8.
_STEPS_PER_MEAN = 16
# A float32 product may round both factors to bfloat16, each by up to 2**-7.
_PRODUCT_SLACK = 0.98
# Under `sharp`, sizes are 0 or at least this, so that their product is 0 only if every term is.
_FLOOR = 2.0**-60


class Stage(enum.IntEnum):
    """Where an entry's value comes from."""

    FIRST = 0
    WIDENED = 1
    BALANCED = 2
    NATIVE = 3


class Attempts(NamedTuple):
    """A product after the guard's attempts, with each entry's `Stage` in `stages`.

    `result` is NaN where both attempts failed the check. The int32 `refused` is 1 if any entry did.
    """

    result: jax.Array
    stages: jax.Array
    refused: jax.Array


class Bounds(NamedTuple):
    """What the guard knows of each row of one operand, as float32.

    Attributes:
        loss: The most that rounding moves an entry: 0 if it moves none.
        mass: At least the 1-norm, before or after rounding. 0 only for a row of zeros.
        dropped: This side's factor of the bound on the products of slices left out.
        tolerance: `T` for this row. An entry takes the smaller of its two.
        step: The value of one unit of the row's magnitudes.
    """

    loss: jax.Array
    mass: jax.Array
    dropped: jax.Array
    tolerance: jax.Array
    step: jax.Array


def _tolerance(precision: int, count: jax.Array) -> jax.Array:
    """`T` for rows with `count` nonzero entries. Zeros add no error to a native sum."""
    eps = 2.0 ** (1 - precision)
    tolerance = jnp.minimum(jnp.maximum(jnp.sqrt(count), 4) * eps, 1 / 8)
    # Native rounds a lone term correctly, so that `A @ I` is `A`. Match that, or fall back.
    return jnp.where(count > 1, tolerance, jnp.zeros_like(tolerance))


def _dropped(config: OzakiConfig, count: jax.Array, complex_: bool) -> jax.Array:
    """`Bounds.dropped` of rows with `count` entries that are not zero."""
    code = config.code
    if not isinstance(code, Slices):
        return jnp.zeros_like(count)
    # The top level left out has count - 1 products of at most 2**14, and the levels below add
    # under 1%. Karatsuba's real and imaginary parts take 2 and 3 such errors: √13 < 1.9².
    per_term = 1.01 * (code.count - 1) * 2.0**14 * 256.0 ** (code.count - 2) * 4.0**-code.bits
    return jnp.sqrt(count) * (math.sqrt(per_term) * (1.9 if complex_ else 1))


def present(word: jax.Array, direct: bool) -> jax.Array:
    """Whether a float is not zero."""
    if direct:
        return word != 0
    # Where a comparison takes subnormals for zero, only their bits give them away. A test
    # of all the bits would be compiled back into that comparison.
    return (word != 0) | ((magnitude_bits(word) & (2 ** jnp.finfo(word.dtype).nmant - 1)) != 0)


def _occupied(parts: Parts, config: OzakiConfig) -> jax.Array:
    return functools.reduce(operator.or_, (present(words[0], config.direct) for words in parts))


def size_of(parts: Parts, unit: PowerOfTwo, config: OzakiConfig) -> jax.Array:
    """An entry's magnitude in its row's units, as float32. Under `sharp`, only 0 gives 0."""
    sizes = [jnp.abs(unit.apply(words[0])).astype(jnp.float32) for words in parts]
    size = sizes[0] if len(parts) == 1 else jnp.sqrt(sizes[0] ** 2 + sizes[1] ** 2)
    if not config.sharp:
        return size
    return jnp.maximum(size, _occupied(parts, config).astype(jnp.float32) * _FLOOR)


def survey_terms(parts: Parts, unit: PowerOfTwo, config: OzakiConfig) -> tuple[jax.Array, ...]:
    """An entry's `size_of`, and as int32 whether it is not zero and whether rounding moves it."""

    def rounded(word: jax.Array) -> jax.Array:
        y = unit.apply(flush(word)) * 2.0**config.code.bits
        return present(word, config.direct) & ((y == 0) | (y != nearest(y)))

    lossy = functools.reduce(operator.or_, (rounded(word) for words in parts for word in words))
    size, occupied = size_of(parts, unit, config), _occupied(parts, config)
    return size, occupied.astype(jnp.int32), lossy.astype(jnp.int32)


def surveyed(
    sums: Sequence[jax.Array],
    rows: RowScaling,
    config: OzakiConfig,
    parts: int,
    words: int,
    dtype: DTypeLike,
) -> Bounds:
    """A row's `Bounds`, from its sums of `survey_terms`. `parts` and `words` count its `Parts`."""
    total, count, lossy = sums[0], sums[1].astype(jnp.float32), sums[2] > 0
    bits = config.code.bits
    loss = words * math.sqrt(parts) * 2.0 ** -(bits + 1)
    # A float32 sum falls short by at most one rounding for each term. Squares that underflow
    # hide at most 2**-62.
    mass = total * math.exp(config.terms * 2.0**-23) + count * (loss + 2.0**-62)
    # Subnormal entries are read as 0, which is only their rounding if the unit is larger still.
    normal = rows.exponent - bits > jnp.finfo(dtype).minexp
    losses = jnp.where(normal, lossy.astype(jnp.float32) * loss, np.float32(np.nan))
    step = jnp.ones_like(total)
    if config.terms > _SHORT_TERMS and not config.sharp:
        step = jnp.maximum(total / (jnp.maximum(count, 1) * _STEPS_PER_MEAN), 2.0**-60)
    dropped = _dropped(config, count, parts == 2)
    return Bounds(losses, mass, dropped, _tolerance(config.precision, count), step)


def magnitudes(size: jax.Array, step: jax.Array, config: OzakiConfig) -> jax.Array:
    """A lower bound on an entry's `size_of`, in its row's steps: int8, or float32 in short rows."""
    if config.terms <= _SHORT_TERMS or config.sharp:
        return size
    return jnp.minimum(size / step, 127).astype(jnp.int32).astype(jnp.int8)


def account(
    lhs: Bounds, rhs: Bounds, magnitude: jax.Array, config: OzakiConfig
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each entry: whether every term is 0, the bound on its error, and the error allowed."""
    lower = magnitude * (lhs.step * rhs.step)
    zero = (lhs.mass == 0) | (rhs.mass == 0)
    if config.sharp:
        # Take off what rounding the sum, and raising sizes to the floor, may have added.
        lower = lower * math.exp(-config.terms * 2.0**-23) - 2 * _FLOOR * (lhs.mass + rhs.mass)
        lower, zero = jnp.maximum(lower, 0), magnitude == 0
    allowed = lower * jnp.minimum(lhs.tolerance, rhs.tolerance) * (_PRODUCT_SLACK * 3 / 4)
    error = lhs.loss * rhs.mass + lhs.mass * rhs.loss + lhs.dropped * rhs.dropped
    return zero, error, allowed


def checked(
    result: Sequence[jax.Array], lhs: Any, rhs: Any, magnitude: jax.Array, config: OzakiConfig
) -> list[jax.Array]:
    """`result`, with NaN in the entries that do not provably meet the bound.

    `result` is the real and any imaginary part, in the final type. `magnitude` is the float32
    product of both sides' `magnitudes`. `lhs` and `rhs` are each the rows' (scale for `code.join`,
    exponent, `Bounds`). All arrays broadcast against the result.
    """
    scale, exponent = lhs[0].times(rhs[0]), lhs[1] + rhs[1]
    zero, error, allowed = account(lhs[2], rhs[2], magnitude, config)
    dtype = result[0].dtype
    info = jnp.finfo(config.word if config.words(dtype) == 2 else dtype)
    # Native sums, which are in float32 at least, might overflow on the way: leave that to them.
    widest = max(info.maxexp, jnp.finfo(jnp.float32).maxexp)
    in_range = exponent < widest - 1 - config.terms.bit_length()
    # Underflow costs at most `tiny`, or in float16 half a subnormal. It is harmless if that is
    # 1/16 of what is allowed, and impossible if the smallest nonzero result is normal.
    underflow = float(info.tiny) * (float(info.eps) / 2 if info.dtype == jnp.float16 else 1)
    spare = scale.apply(allowed.astype(scale.fine.dtype) * 2.0 ** (2 * HEADROOM - 4))
    all_normal = exponent - 2 * config.code.bits >= info.minexp
    verdict = zero | (error <= allowed) & in_range & (all_normal | (spare >= underflow))
    for part in result:
        # Close to the largest float, only native knows whether it overflows.
        verdict &= jnp.abs(part) < float(info.max) / 2
    return [jnp.where(verdict, part, jnp.full_like(part, np.nan)) for part in result]
