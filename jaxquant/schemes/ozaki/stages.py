"""Recomputes the entries that failed the guard's error check, which the first attempt left NaN.

Each tile with such an entry is balanced along K (`multiword/balance.py`) and multiplied again, with
more slices or moduli and a sharper bound. If an entry still fails, the tile is computed natively.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.backends import Selector
from jaxquant.contraction import Contraction
from jaxquant.formats.rounding import widen
from jaxquant.multiword import OzakiConfig, balance
from jaxquant.multiword.config import parts_of, real_parts
from jaxquant.multiword.guard import Attempts, Stage
from jaxquant.multiword.rows import peak_term
from jaxquant.schemes.ozaki.product import SplitOperand, emulate
from jaxquant.schemes.ozaki.tiles import by_tiles, small_tile


def _balanced(
    c: Contraction, lhs: jax.Array, rhs: jax.Array, config: OzakiConfig
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Equilibrates the operands along K, which keeps their product. Also says if any changed."""
    orders = [np.argsort(c.batch(side) + c.contracted(side)) for side in (0, 1)]

    def levels(x: jax.Array, side: int) -> jax.Array:
        """Each term's largest exponent relative to its row, as (batch..., contracted...)."""
        size = peak_term(parts_of(x, config.paired))
        peak = size.max(c.contracted(side), keepdims=True)
        relative = balance.relative(size, peak, config.direct).max(c.free(side))
        return relative.transpose(np.argsort(orders[side]).tolist())

    def shifted(x: jax.Array, side: int, shift: jax.Array) -> jax.Array:
        shift = jnp.expand_dims(shift.transpose(orders[side].tolist()), c.free(side))
        parts = [balance.shifted(widen(part), shift, config) for part in real_parts(x)]
        return lax.complex(*parts) if len(parts) == 2 else parts[0]

    narrow = config.paired or any(jnp.finfo(x.dtype).bits < 64 for x in (lhs, rhs))
    word = np.dtype(np.float32 if narrow else np.float64)
    shift = balance.shift_between(levels(lhs, 0), levels(rhs, 1), word)
    return shifted(lhs, 0, shift), shifted(rhs, 1, -shift), shift.any()


def _refused(result: jax.Array) -> jax.Array:
    return jnp.isnan(result).any()


def _if_refused(redo: Callable[[jax.Array], jax.Array], result: jax.Array) -> jax.Array:
    # Without the barrier, XLA joins the digits twice: for the test and for the result.
    result = lax.optimization_barrier(result)
    return lax.cond(_refused(result), redo, lambda result: result, result)


def _native(c: Contraction, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    common = np.dtype(jnp.promote_types(lhs.dtype, rhs.dtype))
    return lax.dot_general(
        lhs.astype(common),
        rhs.astype(common),
        c.dimension_numbers,
        precision=lax.Precision.HIGHEST,
        preferred_element_type=c.dtype if c.dtype.itemsize > common.itemsize else None,
    ).astype(c.dtype)


@dataclasses.dataclass(frozen=True)
class LaterStages:
    """The second attempt, under `config`, and then the native product.

    With `marks`, it gives each entry's `Stage` in place of its value.
    """

    config: OzakiConfig
    backend: Selector
    marks: bool = False

    def redo(self, c: Contraction, lhs: jax.Array, rhs: jax.Array, first: jax.Array) -> jax.Array:
        """Fills in the `first` attempt's NaN entries: by a second attempt, or else natively."""
        tile = small_tile(c, self.backend.target)

        def tiles(result: jax.Array) -> jax.Array:
            return by_tiles(self._tile, c, lhs, rhs, tile, (result,), needed=_refused)

        return _if_refused(tiles, self._marked(first, Stage.FIRST))

    def finish(self, c: Contraction, lhs: jax.Array, rhs: jax.Array, made: Attempts) -> jax.Array:
        """Fills in natively the entries that a backend's own two attempts left NaN."""
        fall_back = functools.partial(self._fall_back, c, lhs, rhs)
        result = self._marked(made.result, made.stages)
        return lax.switch(made.refused, [lambda x: x, fall_back], result)

    def _tile(self, c: Contraction, lhs: jax.Array, rhs: jax.Array, first: jax.Array) -> jax.Array:
        *operands, moved = _balanced(c, lhs, rhs, self.config)
        result = emulate(self.backend.ozaki(c, self.config), *map(SplitOperand, operands))
        result = self._marked(result, jnp.where(moved, Stage.BALANCED, Stage.WIDENED))
        result = jnp.where(jnp.isnan(first), result, first)
        return _if_refused(functools.partial(self._fall_back, c, lhs, rhs), result)

    def _fall_back(self, c: Contraction, lhs: jax.Array, rhs: jax.Array, x: jax.Array) -> jax.Array:
        native = jnp.full_like(x, Stage.NATIVE) if self.marks else _native(c, lhs, rhs)
        return jnp.where(jnp.isnan(x), native, x)

    def _marked(self, x: jax.Array, stage: jax.Array | int) -> jax.Array:
        return jnp.where(jnp.isnan(x), x, jnp.asarray(stage, x.dtype)) if self.marks else x
