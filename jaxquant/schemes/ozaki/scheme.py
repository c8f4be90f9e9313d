"""The `Scheme` of the specs `ozaki`, `ozaki1[:slices]` and `ozaki2[:moduli]`."""

import copy
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant.backends import Selector, Target
from jaxquant.backends.devices import default_platform
from jaxquant.backends.traits import traits
from jaxquant.contraction import MAX_EXACT_TERMS, Contraction
from jaxquant.formats.ozaki import OzakiOperand
from jaxquant.formats.prepared import Prepared
from jaxquant.formats.static import Static
from jaxquant.multiword import MAX_MODULI, MAX_SLICES, Code, Moduli, OzakiConfig, Slices, counts
from jaxquant.multiword.config import PAIR_PRECISION
from jaxquant.schemes.base import Fields, Kind, OzakiVariant, P, Rescaling, Scheme
from jaxquant.schemes.ozaki.product import SplitOperand, emulate, load, store
from jaxquant.schemes.ozaki.stages import LaterStages
from jaxquant.schemes.ozaki.tiles import by_tiles, choose_tile

_store = jax.jit(store, static_argnums=(1, 2))
# K is rounded up to one of `_BOUNDS`, so that products share their kernels. With integers of more
# than `_UNMOVED_BITS` bits, that changes no row's scale.
_BOUNDS, _UNMOVED_BITS = (128, 2**13), 40
_COUNTS = {
    OzakiVariant.SLICING: ("slices", MAX_SLICES),
    OzakiVariant.MODULAR: ("moduli", MAX_MODULI),
}
# For `price`: the moduli or slices that guarded float64 takes, plus a share for the guard.
_GUARDED = {OzakiVariant.MODULAR: 16.5, OzakiVariant.SLICING: 9.5}


def is_wide(*typed: Contraction | jax.Array | Prepared) -> bool:
    """Whether a contraction's result, or any operand, has 64-bit parts."""
    return any(jnp.finfo(x.dtype).bits == 64 for x in typed)


def terms_of(k: int) -> int:
    """K, or a bound on it if it is symbolic."""
    if isinstance(k, int) and k > counts.MAX_TERMS:
        raise ValueError(
            f"Ozaki sums at most {counts.MAX_TERMS} terms exactly, but K = {k}. Cut the "
            "contracted axis into pieces and add their products, or leave this site native."
        )
    if isinstance(k, int):
        return max(k, 1)
    if jax.core.max_dim(k, MAX_EXACT_TERMS) != MAX_EXACT_TERMS:
        raise ValueError(
            f"Ozaki needs a bound on the symbolic number of terms, {k}. Add the constraint "
            f"'{k} <= {MAX_EXACT_TERMS}' to the symbolic shape, or give the axis a fixed size."
        )
    return MAX_EXACT_TERMS


@dataclasses.dataclass(frozen=True)
class OzakiScheme(Scheme):
    """Emulates a float or complex product with exact int8 products.

    Attributes:
        modular: Ozaki II, with moduli, or else Ozaki I, with slices.
        count: The number of moduli or slices. 0 takes what the result's type needs, and guards
            every entry.
        direct: Whether to scale without building floats from bits (`Rescaling.DIRECT`).
        guard: Whether to guard every entry although there is a count.
        marks: Whether a guarded product gives each entry's `Stage` in place of its value.
    """

    kind = Kind.OZAKI
    options = ("variant", "parameter", "guard")
    emulates = prepares = True

    modular: bool
    count: int
    direct: bool
    guard: bool = False
    marks: bool = False

    @classmethod
    def grammar(cls) -> str:
        return "ozaki | ozaki1[:slices] | ozaki2[:moduli]"

    @classmethod
    def read(cls, text: str) -> dict[str, Any] | None:
        if not text.startswith("ozaki"):
            return None
        text, guard = text.removesuffix("+guard"), text.endswith("+guard")
        if "+" in text:
            raise ValueError("Ozaki rounds to no format, so it takes no suffix but +guard.")
        match = re.fullmatch(r"ozaki(?:([12])(?::([1-9][0-9]{0,8}))?)?", text)
        if not match:
            raise ValueError(
                "A count is positive and follows ozaki1 or ozaki2, with nothing after."
            )
        variant = OzakiVariant.SLICING if match[1] == "1" else OzakiVariant.MODULAR
        return {"variant": variant, "parameter": int(match[2] or 0), "guard": guard}

    @classmethod
    def nearest(cls, text: str) -> str | None:
        match = re.fullmatch(r"ozaki[-_ ]?([12])?(?:[-_:/ ]([0-9]+))?(\+g[a-z]*)?", text)
        if not match:
            return None
        count = f":{match[2]}" if match[2] and match[2] != "0" else ""
        return f"ozaki{match[1] or 2}{count}" + "+guard" * bool(match[3])

    @classmethod
    def settle(cls, p: Fields) -> dict[str, Any]:
        variant = p.variant or OzakiVariant.MODULAR
        unit, most = _COUNTS[variant]
        if not 0 <= p.parameter <= most:
            raise ValueError(
                f"Ozaki takes 1 to {most} {unit}, or 0 to choose, but got {p.parameter}."
            )
        return {"variant": variant, "guard": p.guard and p.parameter > 0}

    @classmethod
    def spell(cls, p: Fields) -> str:
        name = "ozaki1" if p.variant is OzakiVariant.SLICING else "ozaki2"
        return f"{name}:{p.parameter}" + "+guard" * p.guard if p.parameter else name

    @classmethod
    def price(cls, p: Fields) -> float:
        count = p.parameter + p.guard / 2 or _GUARDED[p.variant or OzakiVariant.MODULAR]
        return count if p.variant is OzakiVariant.MODULAR else count * (count + 1) / 2

    @classmethod
    def declines(cls, dtypes: Sequence[np.dtype]) -> str | None:
        narrow = any(t.itemsize == 1 and jnp.issubdtype(t, jnp.floating) for t in dtypes)
        return "8-bit float product: Ozaki has nothing to emulate" if narrow else None

    @classmethod
    def for_target(cls, p: P, platform: str, rescaling: Rescaling | None) -> P:
        default = Rescaling.DIRECT if traits(platform).pairs_float64 else p.rescaling
        rescaling = rescaling or default
        if rescaling is Rescaling.DIRECT and p.variant is OzakiVariant.MODULAR:
            slices = p.parameter and counts.slices_like(p.parameter)
            p = dataclasses.replace(p, variant=OzakiVariant.SLICING, parameter=slices)
        return dataclasses.replace(p, rescaling=rescaling)

    @classmethod
    def of(cls, p: Fields, weights: tuple[bool, bool]) -> "OzakiScheme":
        direct = p.rescaling is Rescaling.DIRECT
        return cls(p.variant is OzakiVariant.MODULAR, p.parameter, direct, p.guard)

    @property
    def guarded(self) -> bool:
        return self.guard or not self.count

    def check(self, c: Contraction) -> None:
        self._config(c.k, c.dtype)

    def note(self, c: Contraction) -> str | None:
        code = self._config(c.k, c.dtype).code
        unit = "moduli" if self.modular else "slices"
        return f"{code.count} {unit}, guarded" if self.guarded else None

    def products(self, c: Contraction) -> int:
        return self._config(c.k, c.dtype).code.products + self.guarded

    def prepare(self, matrix: jax.Array, side: int, static: Static | None = None) -> OzakiOperand:
        platform = default_platform()
        config = self._config(matrix.shape[-1], matrix.dtype, traits(platform).pairs_float64)
        return _store(matrix, config, platform)

    def accepts(self, prepared: object, side: int) -> bool:
        return isinstance(prepared, OzakiOperand)

    def multiply(
        self, c: Contraction, lhs: Any, rhs: Any, backend: Selector, static: Static | None = None
    ) -> jax.Array:
        first, plain, operands = self._operands(c, lhs, rhs, backend.target)
        second = _second(first, c.k) if self.guarded else None
        values = operands[0].values, operands[1].values
        fresh = backend.choice == "auto" and all(x.split is None for x in operands)
        made = backend.ozaki(plain, first).whole(*values, second) if fresh else None
        result = made.result if made else self.attempt(c, lhs, rhs, backend)
        if second is None:
            return result
        # The listing names the backend of the first attempt, so the second asks a copy.
        later = LaterStages(second, copy.copy(backend), self.marks)
        return later.finish(plain, *values, made) if made else later.redo(plain, *values, result)

    def attempt(self, c: Contraction, lhs: Any, rhs: Any, backend: Selector) -> jax.Array:
        """The first attempt: splits, multiplies and joins, with NaN where the guard refuses."""
        config, c, operands = self._operands(c, lhs, rhs, backend.target)

        def product(c: Contraction, lhs: SplitOperand, rhs: SplitOperand) -> jax.Array:
            return emulate(backend.ozaki(c, config), lhs, rhs)

        planes = config.code.digits * (3 if c.dtype.kind == "c" else 1)
        tile = choose_tile(c, backend.target, planes, traits(backend.target.platform).workspace)
        return by_tiles(product, c, operands[0], operands[1], tile)

    def _config(
        self, k: int, dtype: DTypeLike, paired: bool = False, wide: bool = False
    ) -> OzakiConfig:
        terms = terms_of(k)
        if self.modular and 0 < self.count < (fewest := counts.moduli_for(2 * terms**0.5).count):
            raise ValueError(
                f"ozaki2:{self.count} has too few moduli for K = {terms}: their product leaves "
                f"no bit for an entry. Use at least ozaki2:{fewest}, or ozaki2 to have the "
                "count chosen."
            )
        precision = jnp.finfo(dtype).nmant + 1
        precision = min(precision, PAIR_PRECISION) if paired else precision
        code: Code = Moduli(self.count) if self.modular else Slices(self.count, terms)
        code = code if self.count else counts.automatic(self.modular, precision, terms)
        if self.guarded or code.bits > _UNMOVED_BITS:
            terms = next((bound for bound in _BOUNDS if terms <= bound), terms)
        return OzakiConfig(code, terms, precision * self.guarded, self.direct, paired, wide)

    def _operands(
        self, c: Contraction, lhs: Any, rhs: Any, target: Target
    ) -> tuple[OzakiConfig, Contraction, list[SplitOperand]]:
        """The first attempt's config, `c` regrouped for any prepared side, and both operands."""
        paired, operands = traits(target.platform).pairs_float64, []
        config = self._config(c.k, c.dtype, paired, is_wide(c, lhs, rhs))
        for side, x in enumerate((lhs, rhs)):
            stored = isinstance(x, OzakiOperand)
            c = c.grouped(side) if stored else c
            operands.append(load(x, c, side, config) if stored else SplitOperand(x))
        return config, c, operands


def _second(first: OzakiConfig, k: int) -> OzakiConfig:
    """The config of the guard's second attempt."""
    code = counts.widened(first.code, first.precision, terms_of(k), first.direct)
    return dataclasses.replace(first, code=code, terms=max(first.terms, _BOUNDS[-1]), sharp=True)
