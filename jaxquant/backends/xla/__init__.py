"""The reference backend: every call, on every platform, in plain XLA operations."""

import functools
from typing import Any

import jax

from jaxquant.backends.base import Floats, Kernel, Operand, Quantized, Target
from jaxquant.backends.common.operands import Side
from jaxquant.backends.common.ozaki import Passes
from jaxquant.backends.common.routes import choose_route
from jaxquant.backends.xla import dequantized_gemm
from jaxquant.backends.xla.matmul import multiply, note_on
from jaxquant.backends.xla.products import XlaProducts
from jaxquant.contraction import Contraction
from jaxquant.multiword import OzakiConfig


class XlaPasses(Passes):
    """Ozaki's passes, with XLA's own int8 product."""

    def dot(self, c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return XlaProducts(self.target).dot(c, lhs, rhs)


class Xla:
    """A `Backend` that declines nothing."""

    name = "xla"

    def quantizer(self, c: Contraction, side: int, x: Floats, target: Target) -> Kernel:
        return Kernel(lambda x: Side(c, side, x, XlaProducts(target)).quantized())

    def draw(self, c: Contraction, side: int, x: Floats, key: Any, target: Target) -> Quantized:
        """As a quantizer's `run`, but stochastically."""
        return Side(c, side, x, XlaProducts(target)).drawn(key)

    def matmul(self, c: Contraction, lhs: Operand, rhs: Operand, target: Target) -> Kernel:
        products, formats = XlaProducts(target), (lhs.format, rhs.format)
        route = choose_route(c, formats)
        if target.platform != "cpu" and (
            route.kind != "rows" or dequantized_gemm.sums_exactly(c, formats, target)
        ):
            run = functools.partial(dequantized_gemm.multiply, products, c)
            return Kernel(run, dequantized_gemm.note_on(c, formats, target))
        run = functools.partial(multiply, products, c, route)
        return Kernel(run, note_on(products, c, route, formats))

    def ozaki(self, c: Contraction, config: OzakiConfig, target: Target) -> Passes:
        return XlaPasses(c, config, target)
