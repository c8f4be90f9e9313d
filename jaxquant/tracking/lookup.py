"""Looks rows up in a prepared table, such as a tied embedding, decoding only those rows."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.formats.layout import Layout
from jaxquant.formats.prepared import Prepared
from jaxquant.jaxprs.compat import Equation
from jaxquant.tracking.access import Access, Value
from jaxquant.tracking.access_rules import clamped
from jaxquant.tracking.codes import held


def look_up(
    eqn: Equation, operands: Sequence[Value], accesses: Sequence[Access | None]
) -> jax.Array | None:
    """The result of a gather or a slice from a prepared array, if only its rows need decoding."""
    name = eqn.primitive.name
    if name not in ("gather", "dynamic_slice") or eqn.outvars[0].aval.sharding.mesh.explicit_axes:
        return None
    if name == "gather" and (rows := _by_index(eqn, operands)) is not None:
        return rows
    access = accesses[0]
    if not (access and access.cut and (q := held(dataclasses.replace(access, casts=())))):
        return None
    return functools.reduce(lax.convert_element_type, access.casts, q.dequantize())


def _by_index(eqn: Equation, operands: Sequence[Value]) -> jax.Array | None:
    """The result of a `gather` that takes whole rows of a prepared matrix; else None."""
    access, result, p = operands[0].access, eqn.outvars[0].aval, eqn.params
    if access is None or access.cut or not isinstance(access.source, Prepared):
        return None
    table, shape = access.source, eqn.invars[0].aval.shape
    if len(shape) != 2 or not table.layout == access.layout == Layout.identity(shape):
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
    found = functools.reduce(jnp.astype, access.casts, found)
    if p["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        inside = wanted == taken.astype(wanted.dtype)
        found = jnp.where(inside[:, None], found, p["fill_value"]).astype(result.dtype)
    return found.reshape(result.shape)
