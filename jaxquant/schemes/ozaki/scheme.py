"""The `Scheme` of the specs `ozaki1[:s]` and `ozaki2[:L]`."""

import copy
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxquant.backends import Selector
from jaxquant.backends.devices import default_platform
from jaxquant.backends.traits import traits
from jaxquant.contraction import MAX_EXACT_TERMS, Contraction
from jaxquant.formats.ozaki import OzakiOperand
from jaxquant.formats.prepared import Prepared
from jaxquant.formats.static import Static
from jaxquant.multiword import Code, Moduli, OzakiConfig, Slices
from jaxquant.multiword.config import PAIR_PRECISION
from jaxquant.multiword.counts import MAX_TERMS, automatic, fewest_moduli, widened
from jaxquant.schemes.base import Fields, OzakiVariant, Rescaling
from jaxquant.schemes.ozaki.operands import SplitOperand, load, store
from jaxquant.schemes.ozaki.product import emulate
from jaxquant.schemes.ozaki.spec import OzakiSpec
from jaxquant.schemes.ozaki.stages import LaterStages
from jaxquant.schemes.ozaki.tiles import by_tiles, choose_tile

_store = jax.jit(store, static_argnums=(1, 2))
# K is rounded up to one of these, so that products share their kernels. Past so many bits, that
# changes no row's scale.
_BOUNDS, _UNMOVED_BITS = (128, 2**13), 40


def is_wide(*typed: Contraction | jax.Array | Prepared) -> bool:
    """Whether a contraction's result, or any operand, has 64-bit parts."""
    return any(jnp.finfo(x.dtype).bits == 64 for x in typed)


def terms_of(k: int) -> int:
    """K, or a bound on it if it is symbolic."""
    if isinstance(k, int) and k > MAX_TERMS:
        raise ValueError(
            f"Ozaki sums at most {MAX_TERMS} terms exactly, but K = {k}. Cut the "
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
class OzakiScheme(OzakiSpec):
    """Emulates a float or complex product with exact int8 products.

    Attributes:
        modular: Ozaki II, with moduli, or else Ozaki I, with slices.
        count: The number of moduli or slices. 0 takes what the result's type needs, and guards
            every entry.
        direct: Whether to scale without building floats from bits (`Rescaling.DIRECT`).
        guard: Whether to guard every entry although there is a count.
        marks: Whether a guarded product gives each entry's `Stage` in place of its value.
    """

    modular: bool
    count: int
    direct: bool
    guard: bool = False
    marks: bool = False

    @classmethod
    def of(cls, p: Fields, weights: tuple[bool, bool]) -> "OzakiScheme":
        direct = p.rescaling is Rescaling.DIRECT
        return cls(p.variant is OzakiVariant.MODULAR, p.parameter, direct, p.guard)

    @property
    def guarded(self) -> bool:
        return self.guard or not self.count

    def check(self, c: Contraction) -> None:
        self._check_terms(terms_of(c.k))

    def note(self, c: Contraction) -> str | None:
        code = self._config(c.k, c.dtype, paired=False).code
        unit = "moduli" if self.modular else "slices"
        return f"{code.count} {unit}, guarded" if self.guarded else None

    def products(self, c: Contraction) -> int:
        return self._config(c.k, c.dtype, paired=False).code.products + self.guarded

    def prepare(self, matrix: jax.Array, side: int, static: Static | None = None) -> OzakiOperand:
        platform = default_platform()
        config = self._config(matrix.shape[-1], matrix.dtype, traits(platform).pairs_float64)
        return _store(matrix, config, platform)

    def accepts(self, prepared: object, side: int) -> bool:
        return isinstance(prepared, OzakiOperand)

    def multiply(
        self, c: Contraction, lhs: Any, rhs: Any, backend: Selector, static: Static | None = None
    ) -> jax.Array:
        first = self._config_on(backend, c, lhs, rhs)
        second = _second(first, c.k) if self.guarded else None
        plain, operands = _operands(c, lhs, rhs, first)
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
        """The three passes, with NaN in the entries that the guard refuses at first."""
        config, target = self._config_on(backend, c, lhs, rhs), backend.target
        c, operands = _operands(c, lhs, rhs, config)

        def product(c: Contraction, lhs: SplitOperand, rhs: SplitOperand) -> jax.Array:
            return emulate(backend.ozaki(c, config), lhs, rhs)

        planes = config.code.digits * (3 if c.dtype.kind == "c" else 1)
        tile = choose_tile(c, target, planes, traits(target.platform).workspace)
        return by_tiles(product, c, operands[0], operands[1], tile)

    def _check_terms(self, terms: int) -> None:
        if self.modular and 0 < self.count < (fewest := fewest_moduli(terms)):
            raise ValueError(
                f"ozaki2:{self.count} has too few moduli for K = {terms}: their product leaves "
                f"no bit for an entry. Use at least ozaki2:{fewest}, or ozaki2 to have the "
                "count chosen."
            )

    def _config(self, k: int, dtype: DTypeLike, paired: bool) -> OzakiConfig:
        terms = terms_of(k)
        self._check_terms(terms)
        precision = jnp.finfo(dtype).nmant + 1
        precision = min(precision, PAIR_PRECISION) if paired else precision
        code: Code = Moduli(self.count) if self.modular else Slices(self.count, terms)
        code = code if self.count else automatic(self.modular, precision, terms)
        if self.guarded or code.bits > _UNMOVED_BITS:
            terms = next((bound for bound in _BOUNDS if terms <= bound), terms)
        return OzakiConfig(code, terms, precision * self.guarded, self.direct, paired)

    def _config_on(self, backend: Selector, c: Contraction, lhs: Any, rhs: Any) -> OzakiConfig:
        config = self._config(c.k, c.dtype, traits(backend.target.platform).pairs_float64)
        return dataclasses.replace(config, wide=is_wide(c, lhs, rhs))


def _second(first: OzakiConfig, k: int) -> OzakiConfig:
    """The config of the guard's second attempt."""
    code = widened(first.code, first.precision, terms_of(k), first.direct)
    return dataclasses.replace(first, code=code, terms=max(first.terms, _BOUNDS[-1]), sharp=True)


def _operands(
    c: Contraction, lhs: Any, rhs: Any, config: OzakiConfig
) -> tuple[Contraction, list[SplitOperand]]:
    """Both sides, and the product with the axes that they then have."""
    operands = []
    for side, x in enumerate((lhs, rhs)):
        stored = isinstance(x, OzakiOperand)
        c = c.grouped(side) if stored else c
        operands.append(load(x, c, side, config) if stored else SplitOperand(x))
    return c, operands
