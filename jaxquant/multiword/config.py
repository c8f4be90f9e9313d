"""`OzakiConfig`: the slices or moduli, and the precision, with which one product is emulated."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.rounding import widen
from jaxquant.multiword.moduli import Moduli
from jaxquant.multiword.slices import Slices

Code = Moduli | Slices
# The real part and any imaginary part, each as one or two *words*: floats that add up to it.
Parts = list[tuple[jax.Array, ...]]

# A pair of float32 has 48 bits at best. Products are stated to 45, which covers joining them.
PAIR_PRECISION = 45


@dataclasses.dataclass(frozen=True)
class OzakiConfig:
    """Everything that decides the bits of a product.

    Attributes:
        code: The slices or moduli.
        terms: K, or a bound on it.
        precision: The significand bits that the guard (the error check) requires, or 0 for none.
        direct: Whether to avoid building floats from bits.
        paired: Whether the device holds float64 as a pair of float32.
        wide: Whether an operand or the result has 64-bit parts.
        sharp: Whether the guard's magnitudes are float32 at any K, and show which sums are empty.
    """

    code: Code
    terms: int
    precision: int
    direct: bool
    paired: bool
    wide: bool = False
    sharp: bool = False

    @property
    def word(self) -> np.dtype:
        """The float type in which digits are joined."""
        return np.dtype(np.float64 if self.wide and not self.paired else np.float32)

    def words(self, dtype: np.dtype) -> int:
        """The number of floats in each real part of a result: 2 for a paired float64, else 1."""
        return 2 if self.paired and jnp.finfo(dtype).bits == 64 else 1


def real_parts(x: jax.Array) -> list[jax.Array]:
    return [x.real, x.imag] if jnp.iscomplexobj(x) else [x]


def parts_of(x: jax.Array, paired: bool) -> Parts:
    """Takes any float or complex array apart into float32 or float64 words."""

    def words(part: jax.Array) -> tuple[jax.Array, ...]:
        if not (paired and part.dtype == jnp.float64):
            return (widen(part),)
        # Without the barrier, XLA may drop the rounding as a needless loss of precision.
        high = lax.optimization_barrier(part.astype(jnp.float32))
        return high, (part - high.astype(jnp.float64)).astype(jnp.float32)

    return [words(part) for part in real_parts(x)]
