"""Finds the codes behind the operands of a product, and the scheme that reads them as they are."""

import dataclasses
from typing import Any, NamedTuple

import jax

from jaxquant.backends.pallas.launch import vary
from jaxquant.formats import QArray
from jaxquant.formats.layout import Layout
from jaxquant.formats.prepared import Prepared
from jaxquant.interpreter import Product, Trail
from jaxquant.interpreter.codes import rows_of
from jaxquant.schemes import Scheme
from jaxquant.schemes.causal import FoldedScheme
from jaxquant.schemes.quantized import QuantizedScheme


def _in_place(trail: Trail) -> Prepared | None:
    """The matrices of a source that is stored in the order in which the product reads it."""
    source, wanted = trail.source, trail.layout
    same_order = not trail.cut and source.layout.reshape(wanted.stored) == wanted
    if not same_order or source.layout.stored[-1:] != wanted.stored[-1:]:
        return None
    part = source.regroup(wanted.stored)
    for index in trail.indices:
        part = part and part.take(index)
    return part


def stored_part(product: Product, side: int, transposed: bool = False) -> Prepared | None:
    """One operand, of shape (batch, rows, K), if it is a part of a prepared argument.

    Its scales must run along K; or, if `transposed`, along its rows, and it is then stored so.
    """
    trail = product.part_trail(side)
    if trail is None or not isinstance(trail.source, Prepared):
        return None
    shape, trail = trail.shape, trail.transpose((0, 2, 1)) if transposed else trail
    part = _in_place(trail) or ((rows := rows_of(trail)) and rows.packed())
    if part and transposed:
        part = part.with_layout(Layout.identity(shape).transpose((0, 2, 1)))
    varying = jax.typeof(product.arrays[side]).manual_axis_type.varying
    return jax.tree.map(lambda x: vary(x, varying), part)


class Reading(NamedTuple):
    """How one product is computed.

    Attributes:
        scheme: None if it is left to the native product.
        parts: For each side, what is multiplied in its place, if anything.
    """

    scheme: Scheme | None
    parts: list[Any]


def read(product: Product, scheme: Scheme, as_stored: tuple[bool, bool]) -> Reading:
    """Adapts a site's scheme to the way in which its operands are stored.

    Args:
        product: The native product.
        scheme: As the plan has it.
        as_stored: The sides that must not be rounded again, even if their codes cannot be read.
    """
    values = (product.lhs, product.rhs)
    plain = scheme
    if isinstance(scheme, FoldedScheme):
        plain = QuantizedScheme(scheme.formats)
    wanted = [bool(x.trail and plain.accepts(x.trail.source, s)) for s, x in enumerate(values)]
    parts: list[Any] = [stored_part(product, s) if wanted[s] else None for s in (0, 1)]
    if not isinstance(plain, QuantizedScheme):
        return Reading(
            scheme, [p if p and scheme.accepts(p, s) else None for s, p in enumerate(parts)]
        )

    folded = scheme.side if isinstance(scheme, FoldedScheme) and not any(parts) else None
    for side in (1, 0) if not any(parts) else ():
        if wanted[side] and (as_stored[side] or side == folded):
            part = stored_part(product, side, transposed=True)
            if isinstance(part, QArray) and FoldedScheme((part.format,) * 2, side=side).accepts(
                part, side
            ):
                parts[side], folded = part, side
                break
    # A part of a matrix may have a scale for each row, where the whole has one for many.
    formats: Any = tuple(
        part.format if part else None if own else format
        for part, own, format in zip(parts, as_stored, plain.formats, strict=True)
    )
    if formats == (None, None):
        return Reading(None, parts)
    if folded is not None:
        return Reading(FoldedScheme(formats, side=folded), parts)
    if any(as_stored) and not any(parts):  # Its transforms were undone as it was decoded.
        return Reading(QuantizedScheme(formats), parts)
    return Reading(dataclasses.replace(plain, formats=formats), parts)
