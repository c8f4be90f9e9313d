"""`Scheme`: the interface that each kind of precision implements.

Its class methods read, spell and price the precisions of its kind. An instance computes one
site's contractions, by calls to a backend.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import jax
import numpy as np

from jaxquant.backends import Selector
from jaxquant.backends.base import Source
from jaxquant.contraction import Contraction
from jaxquant.formats import Format
from jaxquant.formats.prepared import Prepared
from jaxquant.formats.static import Static


class Kind(enum.Enum):
    """The family of a precision."""

    NATIVE = 0
    QUANTIZE = 1
    OZAKI = 2


class OzakiVariant(enum.Enum):
    """Ozaki I cuts operands into slices; Ozaki II takes their residues."""

    SLICING = 0
    MODULAR = 1


class Rescaling(enum.Enum):
    """How Ozaki scales its operands.

    `EXPONENTS` uses exact powers of two. `DIRECT` is for targets without float64, floor or exact
    powers of two, and uses none of them.
    """

    EXPONENTS = 0
    DIRECT = 1


@functools.cache  # Tracing asks for a precision's formats many times at each site.
def _integers(bits: int) -> Format:
    return Format.parse(f"int{bits}")


@dataclasses.dataclass(frozen=True)
class Fields:
    """The fields of a `ContractionPrecision`, whose docstring describes them."""

    kind: Kind | str = Kind.NATIVE
    variant: OzakiVariant | None = None
    parameter: int = 0
    rescaling: Rescaling = Rescaling.EXPONENTS
    weights: Format | None = None
    activations: Format | None = None
    smooth: bool = False
    rotate: int = False
    stochastic: bool = False
    stored: bool = False
    guard: bool = False
    gradients: Format | None = None
    product: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    differentiated: bool = False

    @property
    def formats(self) -> tuple[Format | None, Format | None]:
        """The formats of weights and of activations; None where they are not rounded."""
        if self.kind is Kind.QUANTIZE and self.weights is None and self.parameter:
            both = _integers(self.parameter)
            return both, both
        return self.weights and self.weights.nearest, self.activations and self.activations.nearest

    @property
    def draws(self) -> tuple[bool, bool]:
        """Whether weights, and whether activations, are rounded stochastically."""
        w, a = (
            self.stochastic or bool(f and f.stochastic) for f in (self.weights, self.activations)
        )
        return w, a

    @property
    def random(self) -> bool:
        """Whether it needs a random key."""
        return any(self.draws) or bool(self.gradients and self.gradients.stochastic)


P = TypeVar("P", bound=Fields)


class Scheme:
    """Subclasses are frozen dataclasses, listed in `schemes.SCHEMES`.

    One needs `kind`, `price` and `multiply`. The defaults suit a scheme whose only spec is its
    `kind`, and which prepares no weights.

    Attributes:
        kind: That of its precisions: a `Kind`, or any other name.
        options: The `Fields` that it uses, beside `kind` and `rescaling`.
        emulates: Whether it stands in for the native product, at no less accuracy. If so, its
            gradients take its precision unless a plan says otherwise.
        rounds: Whether it rounds to formats, and so takes static scales and keeps residuals.
        prepares: Whether it has `prepare`, so that `quantize_weights` replaces its weights.
        runs_users_code: If so, `multiply` is traced with the user's own 64-bit setting.
    """

    kind: ClassVar[Kind | str]
    options: ClassVar[tuple[str, ...]] = ()
    emulates: ClassVar[bool] = False
    rounds: ClassVar[bool] = False
    prepares: ClassVar[bool] = False
    runs_users_code: ClassVar[bool] = False

    @classmethod
    def grammar(cls) -> str:
        """Its specs in a few words, for the message about an invalid one."""
        return cls.spell(Fields())

    @classmethod
    def read(cls, text: str) -> dict[str, Any] | None:
        """The options that a lowercase spec sets, or None if it is another scheme's.

        Raises:
            ValueError: With the cause, if the spec is of this kind but malformed.
        """
        return {} if text == cls.spell(Fields()) else None

    @classmethod
    def nearest(cls, text: str) -> str | None:
        """A corrected spelling of an invalid spec, for the hint "Did you mean"."""
        return None

    @classmethod
    def settle(cls, p: Fields) -> dict[str, Any]:
        """Validates the options, and returns the changes that make them canonical."""
        return {}

    @classmethod
    def spell(cls, p: Fields) -> str:
        """The spec that `read` takes back to `p`."""
        return cls.kind if isinstance(cls.kind, str) else cls.kind.name.lower()

    @classmethod
    def price(cls, p: Fields) -> float:
        """The nominal cost of an operation, in units of an int8 one. Native float32 would be 4."""
        raise NotImplementedError

    @classmethod
    def declines(cls, dtypes: Sequence[np.dtype]) -> str | None:
        """Why a product with operands and a result of these types stays native, if it does."""
        return None

    @classmethod
    def for_target(cls, p: P, platform: str, rescaling: Rescaling | None) -> P:
        """`p` as it is computed on a platform, or with the rescaling that a plan insists on."""
        return dataclasses.replace(p, rescaling=rescaling or p.rescaling)

    @classmethod
    def of(cls, p: Fields, weights: tuple[bool, bool]) -> "Scheme | None":
        """The scheme for operands that are or are not weights; None if it would change nothing."""
        return cls()

    @property
    def row_local(self) -> bool:
        """Whether rounding a row ignores all other rows, so `vmap` may simply add rows."""
        return True

    def check(self, c: Contraction) -> None:
        """Raises `ValueError`, with the cause and the remedy, if this cannot compute `c`."""

    def note(self, c: Contraction) -> str | None:
        """What the listing should say of how `c` is computed, beside what the backend says."""
        return None

    def products(self, c: Contraction) -> int:
        """How many int8 products emulate a real one of this size, on ordinary data."""
        return 1

    def prepare(self, matrix: jax.Array, side: int, static: Static | None = None) -> Any:
        """A weight of shape (..., rows, K) as a `Prepared`."""
        raise NotImplementedError

    def accepts(self, prepared: Any, side: int) -> bool:
        """Whether `multiply` can take `prepared` as it is."""
        return False

    def multiply(
        self, c: Contraction, lhs: Any, rhs: Any, backend: Selector, static: Static | None = None
    ) -> jax.Array:
        """Returns the product, of shape `c.out_shape` and type `c.dtype`.

        Each operand is an array of shape `c.shape(side)`, or a `Prepared` of shape
        `c.matrix_shape(side)`, and none is empty. This is traced inside a lowering rule with
        64-bit types enabled, so it must name every dtype. It is never differentiated or batched.
        """
        raise NotImplementedError

    def located(self, sources: Sequence[Source | None]) -> "Scheme":
        """A copy that tells the backend where each operand can be read in place."""
        return self

    def keyed(self, key: jax.Array | None) -> "Scheme":
        """A copy that uses this key's data for any stochastic rounding."""
        return self

    def mask(
        self, c: Contraction, lhs: Any, rhs: Any, static: Static, side: int, tangent: jax.Array
    ) -> jax.Array:
        """One side's tangent, with zeros where static scales keep that side from mattering."""
        return tangent

    def has_residual(self, c: Contraction) -> bool:
        """Whether the rhs of a backward product can be rounded before its lhs is known."""
        return False

    def residual(self, c: Contraction, rhs: jax.Array, backend: Selector) -> Prepared:
        """Quantizes the rhs of a backward product in advance. It is traced as `multiply` is."""
        raise NotImplementedError


class Native(Scheme):
    """The product as it was written."""

    kind = Kind.NATIVE

    @classmethod
    def for_target(cls, p: P, platform: str, rescaling: Rescaling | None) -> P:
        return p

    @classmethod
    def of(cls, p: Fields, weights: tuple[bool, bool]) -> None:
        return None
