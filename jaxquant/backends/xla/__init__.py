"""The reference backend: every call, on every platform, in plain XLA operations."""

import functools
from typing import Any

from jaxquant.backends.base import Floats, Kernel, Operand, Quantized, Target
from jaxquant.backends.xla import matrix_unit
from jaxquant.backends.xla.blocks import Products
from jaxquant.backends.xla.matmul import multiply, note_on
from jaxquant.backends.xla.operands import Side
from jaxquant.backends.xla.ozaki import Passes
from jaxquant.backends.xla.routes import choose_route
from jaxquant.contraction import Contraction
from jaxquant.multiword import Recipe


class Xla:
    """A `Backend` that declines nothing."""

    name = "xla"

    def quantizer(self, c: Contraction, side: int, x: Floats, target: Target) -> Kernel:
        return Kernel(lambda x: Side(c, side, x, Products(target)).quantized())

    def draw(self, c: Contraction, side: int, x: Floats, key: Any, target: Target) -> Quantized:
        """As a quantizer's `run`, but stochastically."""
        return Side(c, side, x, Products(target)).drawn(key)

    def matmul(self, c: Contraction, lhs: Operand, rhs: Operand, target: Target) -> Kernel:
        products, formats = Products(target), (lhs.format, rhs.format)
        route = choose_route(c, formats)
        if target.platform != "cpu" and (
            route.kind != "rows" or matrix_unit.sums_exactly(c, formats, target)
        ):
            run = functools.partial(matrix_unit.multiply, products, c)
            return Kernel(run, matrix_unit.note_on(c, formats, target))
        run = functools.partial(multiply, products, c, route)
        return Kernel(run, note_on(products, c, route, formats))

    def ozaki(self, c: Contraction, recipe: Recipe, target: Target) -> Passes:
        return Passes(c, recipe, target)
