"""Lets `jax.export` serialize functions that take or give prepared arrays."""

import json
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._util.types import Json
from jaxquant.formats.format import Format
from jaxquant.formats.layout import Layout, LayoutKey
from jaxquant.formats.ozaki import OzakiOperand
from jaxquant.formats.qarray import QArray

_VERSION = 2


def _dump(layout: Layout, facts: list[Json]) -> bytes:
    if not all(isinstance(size, int) for size in layout.shape):
        raise ValueError(
            f"Cannot serialize a prepared array of shape {layout.shape}. Only the leading axes of "
            "one that is quantized along its last axis, with scales for each row, may be symbolic."
        )
    return json.dumps([_VERSION, layout.shape, layout.axes, *facts]).encode()


def _parse(data: bytes) -> tuple[Any, ...]:
    version, *fields = json.loads(bytes(data))
    if version > _VERSION:
        raise ValueError("This program was exported by a newer jaxquant. Upgrade jaxquant.")
    shape, axes, *facts = fields
    return Layout(tuple(shape), tuple(tuple(map(tuple, axis)) for axis in axes)), *facts


def _dump_qarray(facts: tuple[Any, ...]) -> bytes:
    format, key, dtype, *rest = facts
    layout = key.layout
    if layout.is_identity:  # The arrays give the leading sizes, symbolic ones too.
        *lead, k = layout.shape
        layout = Layout.identity([*(n if isinstance(n, int) else 1 for n in lead), k])
    return _dump(layout, [str(format), dtype.name, *rest])


def _parse_qarray(data: bytes) -> tuple[Any, ...]:
    layout, format, dtype, rotated, provisional, given = _parse(data)
    facts = jnp.dtype(dtype), rotated, provisional, tuple(given)
    return Format.parse(format), LayoutKey(layout), *facts


jax.export.register_pytree_node_serialization(
    QArray,
    serialized_name="jaxquant.QArray",
    serialize_auxdata=_dump_qarray,
    deserialize_auxdata=_parse_qarray,
)
jax.export.register_pytree_node_serialization(
    OzakiOperand,
    serialized_name="jaxquant.OzakiOperand",
    serialize_auxdata=lambda facts: _dump(facts[0], list(facts[1:])),
    deserialize_auxdata=_parse,
)
