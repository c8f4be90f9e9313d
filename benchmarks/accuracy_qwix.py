"""Qwix on a plain JAX model.

Qwix's own entry point takes only Flax modules. So our interpreter finds the sites, and hands each
to Qwix's public `quantize` and `dot_general`, with a scale for each row as its rules would give.
"""

import fnmatch
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.interpreter import Multiply, Product, SiteInfo, interpret, staged, trace_only


def _multiply(types: list[str | None], tile: int | None, product: Product) -> jax.Array:
    import qwix

    c, operands = product.contraction, []
    for side, (x, name) in enumerate(zip(product.arrays, types, strict=True)):
        x = c.matrix(x, side)
        if name is not None:
            tiles = {2: tile} if tile else None
            x = qwix.quantize(
                x, getattr(jnp, name, name), channelwise_axes=[0, 1], tiled_axes=tiles
            )
        # With tiles its product is slow on a CPU, and only accuracy is compared here.
        operands.append(qwix.dequantize(x) if name and tile else x)
    return qwix.dot_general(*operands, c.as_matrices().dimension_numbers).reshape(c.out_shape)


def wrap(
    fn: Callable[..., Any],
    pattern: str,
    weights: str,
    activations: str | None,
    tile: int | None = None,
) -> Any:
    """`fn`, with the sites that match `pattern` computed by Qwix."""

    def handler(info: SiteInfo) -> Multiply | None:
        if not fnmatch.fnmatchcase(info.path, pattern):
            return None
        types = [weights if is_weight else activations for is_weight in info.weights]
        return functools.partial(_multiply, types, tile)

    return staged(fn, lambda *call: interpret(*call, handler))


def can_tile(fn: Callable[..., Any], pattern: str, tile: int, *args: Any) -> bool:
    """Qwix takes only tiles that divide the contracted length."""
    lengths = []

    def measure(product: Product) -> jax.Array:
        lengths.append(product.contraction.k)
        return product.native()

    def handler(info: SiteInfo) -> Multiply | None:
        return measure if fnmatch.fnmatchcase(info.path, pattern) else None

    trace_only(fn, lambda *call: interpret(*call, handler), *args)
    return all(k % tile == 0 for k in lengths)
