"""Removes a weight's column permutation (act-order) from a product, so that no backend sees one.

A sum does not depend on the order of its terms. So a weight keeps its stored order, and the other
operand's columns are gathered into it before they are rounded.
"""

import dataclasses

from jaxquant.backends.base import Floats, Operand, Quantized
from jaxquant.contraction import Contraction
from jaxquant.formats import codec, packing


def _rounded_if_permuted(c: Contraction, side: int, x: Operand) -> Operand:
    if isinstance(x, Quantized) or x.format is None or not x.format.permuted:
        return x
    if x.given.order is None:
        return dataclasses.replace(x, format=dataclasses.replace(x.format, permuted=False))
    codes, grid = codec.fit_and_encode(c.matrix(x.values, side), x.format, x.given)
    return Quantized(x.format, codes, grid, packed=False)


def _as_floats(c: Contraction, side: int, x: Operand) -> Floats:
    if isinstance(x, Floats):
        return x
    codes = packing.codes_of(x.codes, x.format.element, c.k) if x.packed else x.codes
    return Floats(None, c.from_matrix(codec.decode(codes, x.format, x.params, c.k), side))


def unpermuted(c: Contraction, operands: list[Operand]) -> list[Operand]:
    """Operands with the same product, neither of a permuted format."""
    operands = [_rounded_if_permuted(c, side, x) for side, x in enumerate(operands)]
    for side in (1, 0):
        x = operands[side]
        if isinstance(x, Quantized) and x.format.permuted:
            other = _as_floats(c, 1 - side, operands[1 - side])
            gathered = codec.permute(c.matrix(other.values, 1 - side), x.params.order)
            values = c.from_matrix(gathered, 1 - side)
            operands[1 - side] = dataclasses.replace(other, values=values, source=None)
            format = dataclasses.replace(x.format, permuted=False)
            params = dataclasses.replace(x.params, order=None)
            operands[side] = Quantized(format, x.codes, params, x.packed)
    return operands
