"""The three passes of an emulated product, which a backend provides."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax

from jaxquant.multiword.moduli import Moduli
from jaxquant.multiword.scales import Scale
from jaxquant.multiword.slices import Slices

Code = Moduli | Slices


class OzakiBackend(Protocol):
    """Ozaki's calls, beside those of `contraction.Backend`. All backends give the same bits.

    `c` is a `Contraction` whose operands have their axes in the order batch, free, contracted.
    Unless the target is partitioned it is `as_matrices()`: (batch, M, K) by (batch, N, K). Its
    dtype is that of the words that `ozaki_join` returns. A `Scale` holds one value per row, in
    the axes of its operand. Floats are float32 or float64, and only float32 on a TPU.
    """

    def ozaki_split(
        self, c: Any, words: Sequence[jax.Array], side: int, scale: Scale, code: Code
    ) -> jax.Array:
        """`code.split(words, scale)`, stacked as int8 of shape `(code.count, *c.shape(side))`.

        There are one, two or four words, of the dtype of `scale`. The planes of a row that is
        not finite may hold anything.
        """

    def ozaki_multiply(self, c: Any, lhs: jax.Array, rhs: jax.Array, code: Code) -> jax.Array:
        """The digits of the product of two stacks of planes, for any K.

        They are int8 of shape `(code.digits, *c.out_shape)`. For `Moduli`, digit `i` is
        `moduli.reduce_product` of the product of the two planes `i`. For `Slices`, see `slices`.
        """

    def ozaki_join(
        self, c: Any, digits: jax.Array, lhs_scale: Scale, rhs_scale: Scale, code: Code, words: int
    ) -> tuple[jax.Array, ...]:
        """`code.join(digits, lhs_scale.times(rhs_scale), words)`, each of shape `c.out_shape`."""
