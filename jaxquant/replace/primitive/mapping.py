"""The primitive under `vmap`: each entry of the batch gets what it would get alone."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.formats.prepared import Prepared
from jaxquant.interpreter import Product
from jaxquant.replace.primitive.call import Call, dot_p, multiply, replacing


def batch(operands: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[Any, int]:
    given = call.tree.unflatten(operands)
    sides = [None if call.stand_ins[side] else axes[call.position(side)] for side in (0, 1)]
    batched = [side for side in (0, 1) if sides[side] is not None]
    # `rounded`, `residual` and `sources` only save work, so they may be dropped.
    needed = len(jax.tree.leaves(given._replace(rounded=None, residual=None, sources=None)))
    scheme = call.config.nominal
    # The new axis adds rows, unless rows share scales, or come with their own ahead of time.
    adds_rows = (
        len(batched) == sum(axis is not None for axis in axes[:needed]) > 0
        and (scheme is None or scheme.row_local)
        and (given.static is None or (len(batched) == 1 and not call.config.weights[batched[0]]))
    )
    if adds_rows:
        prepared = [x if isinstance(x, Prepared) else None for x in given[:2]]
        rounded = given.rounded if batched == [0] else None

        sources = tuple(None if side in batched else given.sources[side] for side in (0, 1))

        def how(product: Product) -> jax.Array:
            extras = {"key": given.key, "rounded": rounded, "sources": sources}
            return multiply(product, call.config, prepared, given.static, **extras)

        arrays = [call.array(operands, side) for side in (0, 1)]
        return replacing(jax.vmap(call.native, sides), arrays, how), 0

    def one(mapped: dict[int, Any]) -> jax.Array:
        return dot_p.bind(*(mapped.get(i, x) for i, x in enumerate(operands)), call=call)

    moved = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    return lax.map(one, moved), 0
