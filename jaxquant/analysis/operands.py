"""Outlier, clipping and underflow statistics of a site's operands, for `error_report`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.formats import Format, Grid, QArray, codec, transforms
from jaxquant.formats.rounding import widen
from jaxquant.formats.static import Static
from jaxquant.interpreter import Product
from jaxquant.replace.operands import prepared_operand
from jaxquant.schemes import Scheme
from jaxquant.schemes.quantized import QuantizedScheme

Figures = dict[str, jax.Array]


def _outliers(x: jax.Array) -> jax.Array:
    """The largest column's peak over that of the median column, of those that are not zero."""
    peaks = jnp.sort(transforms.column_peaks(jnp.abs(x), (0, 1)).ravel())
    median = peaks[len(peaks) - 1 - jnp.count_nonzero(peaks) // 2]
    return jnp.where(median > 0, peaks[-1] / median, 1)


@functools.partial(jax.jit, static_argnums=1)
def _statistics(x: jax.Array, format: Format | None, given: Grid | None) -> Figures:
    if format is None:
        return {"outliers": _outliers(x)}
    x, k = widen(x), x.shape[-1]
    codes, grid = codec.fit_and_encode(x, format, given)
    rounded = codec.decode(codes, format, grid, k)
    # An entry is clipped if it lies beyond its level, and no level lies further out. The margin
    # passes over the rounding of a scale that was fitted to that very entry.
    beyond = jnp.abs(x) > jnp.abs(rounded) * (1 + 2.0**-20)
    last = codec.decode(codec.encode(4 * x, format, grid), format, grid, k) == rounded
    return {
        "outliers": _outliers(x),
        "entries": (x != 0).sum(dtype=jnp.float32),
        "clipped": (beyond & last & (rounded != 0)).sum(dtype=jnp.float32),
        "underflow": ((x != 0) & (rounded == 0)).sum(dtype=jnp.float32),
    }


def statistics(product: Product, scheme: Scheme, static: Static | None) -> list[Figures]:
    """For each side as it is rounded: its outliers and, if it is rounded here, some counts."""
    c = product.contraction
    operands: Sequence[Any] = product.arrays
    formats: Sequence[Format | None] = (None, None)
    if not (operands[0].size and operands[1].size):
        return [{}, {}]
    if isinstance(scheme, QuantizedScheme):
        given: Any = [prepared_operand(product, i, scheme) or x for i, x in enumerate(operands)]
        operands, formats = scheme.transform(c, given[0], given[1], static), scheme.formats
    return [
        {}
        if isinstance(x, QArray)
        else _statistics(c.matrix(x, side), formats[side], static and static.grid(side))
        for side, x in enumerate(operands)
    ]
