"""Looks rows up in a prepared table, such as a tied embedding, decoding only those rows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.formats.layout import Layout
from jaxquant.formats.prepared import Prepared
from jaxquant.interpreter.trail import Value, clamped


def look_up(eqn: Any, operands: Sequence[Value]) -> jax.Array | None:
    """The result of a `gather` that takes whole rows of a prepared matrix; else None."""
    trail, result, p = operands[0].trail, eqn.outvars[0].aval, eqn.params
    if trail is None or not isinstance(trail.source, Prepared) or result.sharding.mesh.axis_names:
        return None
    table, shape = trail.source, eqn.invars[0].aval.shape
    if len(shape) != 2 or not table.layout == trail.layout == Layout.identity(shape):
        return None
    by_rows = lax.GatherDimensionNumbers((len(result.shape) - 1,), (0,), (0,))
    if p["dimension_numbers"] != by_rows or tuple(p["slice_sizes"]) != (1, shape[1]):
        return None
    rows = table.regroup((shape[0], 1, shape[1]))
    if rows is None:
        return None
    wanted = jnp.asarray(operands[1].array).reshape(-1)
    taken = clamped(wanted, shape[0])
    found = jax.vmap(lambda i: rows.take(i).dequantize()[0])(taken)
    for dtype in trail.casts:
        found = found.astype(dtype)
    if p["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        inside = wanted == taken.astype(wanted.dtype)
        found = jnp.where(inside[:, None], found, p["fill_value"]).astype(result.dtype)
    return found.reshape(result.shape)
