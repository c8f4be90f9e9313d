"""Finds the codes behind the operands of a product, and the scheme that reads them as they are."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.backends.base import Lines, Quantized, Stacked
from jaxquant.formats import QArray
from jaxquant.formats.layout import Layout
from jaxquant.formats.prepared import Prepared
from jaxquant.interpreter import Access, Product
from jaxquant.jaxprs.compat import vary
from jaxquant.schemes import Scheme
from jaxquant.schemes.causal import FoldedScheme, is_transposed
from jaxquant.schemes.quantized import QuantizedScheme
from jaxquant.tracking.codes import rows_of


def _in_place(access: Access) -> Prepared | None:
    """The matrices of a source that is stored in the order in which the product reads it."""
    source, wanted = access.source, access.layout
    same_order = not access.cut and source.layout.reshape(wanted.storage_shape) == wanted
    if not same_order or source.layout.storage_shape[-1:] != wanted.storage_shape[-1:]:
        return None
    part = source.regroup(wanted.storage_shape)
    for index in access.indices:
        part = part and part.take(index)
    return part


def stored_part(product: Product, side: int, transposed: bool = False) -> Prepared | None:
    """An operand that is a part of a prepared argument, as (batch, rows, K), if it can be read.

    Its scales must run along K; or, if `transposed`, along its rows, and it is then stored so.
    """
    access = product.part_access(side)
    if access is None:
        return None
    shape, access = access.shape, access.transpose((0, 2, 1)) if transposed else access
    part = _in_place(access) or ((rows := rows_of(access)) and rows.packed())
    if part and transposed:
        part = part.with_layout(Layout.identity(shape).transpose((0, 2, 1)))
    varying = jax.typeof(product.arrays[side]).manual_axis_type.varying
    return jax.tree.map(lambda x: vary(x, varying), part)


def _stack(access: Access, part: QArray) -> Stacked | None:
    """Where `part` lies, if it is a layer of a prepared stack, or some experts of one."""
    cut, (batch, *matrix) = access.cut, access.shape
    if cut and (cut.kind != "take" or cut.missing is not None or cut.parent.cut):
        return None
    rooted = access.rooted()
    if not rooted or not rooted.indices or not all(isinstance(n, int) for n in access.shape):
        return None
    taken = len(rooted.indices) - len(access.indices) - (len(cut.parent.indices) if cut else 0)
    if cut and (not taken or rooted.shape != (1, *matrix)):
        return None
    whole = _in_place(dataclasses.replace(rooted, indices=()))
    whole = whole and whole.regroup((math.prod(rooted.layout.storage_shape[:-2]), *matrix))
    if not isinstance(whole, QArray) or whole.format != part.format:
        return None
    index = jnp.zeros(batch, jnp.int32)
    for size, each in zip(rooted.layout.storage_shape, rooted.indices, strict=False):
        index = index * size + jnp.clip(each, 0, size - 1).astype(jnp.int32)
    index = index * rooted.shape[0] + jnp.arange(batch, dtype=jnp.int32) % rooted.shape[0]
    stack = Stacked(Quantized(whole.format, whole.codes, whole.grid, packed=True), index)
    return jax.lax.stop_gradient(stack)


def _lines(access: Access, part: QArray) -> Lines | None:
    """Where the rows of `part` lie, if they are evenly spaced rows of a larger array."""
    access = access.transpose((0, 2, 1)) if is_transposed(part) else access
    batch, cut = access.shape[0], access.cut
    is_prefix = cut and cut.kind == "slice" and isinstance(cut.at, int) and cut.at == 0
    whole = access.uncut() if is_prefix else access
    if whole is None or whole.cut or whole.shape[0] != batch or part.format.bits > 8:
        return None
    source = whole.source
    layout, k = source.layout.undone().then(whole.layout), source.layout.storage_shape[-1]
    if layout is None or layout.axes[-1] != ((k, 1),) or len(layout.axes[-2]) != 1:
        return None
    codes = source.codes
    if jax.typeof(codes).sharding.mesh.explicit_axes or not isinstance(codes.size, int):
        return None
    first = jnp.zeros(batch, jnp.int32)
    for index, digits in zip((*whole.indices, jnp.arange(batch)), layout.axes, strict=False):
        index = jnp.clip(index, 0, math.prod(size for size, _ in digits) - 1).astype(jnp.int32)
        for size, stride in reversed(digits):
            first, index = first + index % size * (stride // k), index // size
    return Lines(codes, first, layout.axes[-2][0][1] // k)


def with_stacks(product: Product, parts: Sequence[Any], cached: Sequence[bool]) -> Product:
    """`product`, with `sources` that let a kernel read these parts in their stack or cache."""

    def source(side: int) -> Any:
        access, part = product.part_access(side), parts[side]
        if access is None or not isinstance(part, QArray):
            return product.sources[side]
        # A cache that was just written is passed in its own shape: XLA would fuse a reshape with
        # the write, and so repeat that on a copy.
        if not (cached[side] or is_transposed(part)) and (stack := _stack(access, part)):
            return stack
        scattered = product.contraction.is_concrete and (cached[side] or not _in_place(access))
        return (scattered and _lines(access, part)) or product.sources[side]

    return dataclasses.replace(product, sources=(source(0), source(1)))


def read(
    product: Product, scheme: Scheme, as_stored: tuple[bool, bool], attends: bool
) -> tuple[Scheme | None, list[Any]]:
    """Adapts the plan's scheme for a site to the way in which its operands are stored.

    Gives the scheme, None if native, and the stored parts that replace the operands. The sides that
    are `as_stored` are not rounded again, even if their codes cannot be read. `attends` is whether
    one side is softmax weights.
    """
    if not isinstance(scheme, QuantizedScheme):
        return scheme, [prepared_operand(product, side, scheme) for side in (0, 1)]
    values = (product.lhs, product.rhs)
    plain = scheme
    if isinstance(scheme, FoldedScheme):
        plain = QuantizedScheme(scheme.formats, draws=scheme.draws)
    wanted = [bool(x.access and plain.accepts(x.access.source, s)) for s, x in enumerate(values)]
    parts: list[Any] = [stored_part(product, s) if wanted[s] else None for s in (0, 1)]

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
        return None, parts
    if folded is not None:
        return FoldedScheme(formats, draws=plain.draws, side=folded, cancels=attends), parts
    if any(as_stored) and not any(parts):  # Its transforms were undone as it was decoded.
        return QuantizedScheme(formats, draws=plain.draws), parts
    return dataclasses.replace(plain, formats=formats), parts


def prepared_operand(product: Product, side: int, scheme: Scheme) -> Prepared | None:
    """The part of a prepared argument that one operand is, if the scheme can use it as it is."""
    access = (product.lhs, product.rhs)[side].access
    part = stored_part(product, side) if access and scheme.accepts(access.source, side) else None
    return part if part and scheme.accepts(part, side) else None
