"""The `Scheme` of the specs `ozaki1[:s]` and `ozaki2[:L]`."""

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
from jaxquant.multiword import MAX_MODULI, MAX_SLICES, Code, Moduli, Recipe, Slices
from jaxquant.multiword.counts import MAX_TERMS, automatic, fewest_moduli
from jaxquant.multiword.recipe import PAIR_PRECISION
from jaxquant.schemes.base import Fields, OzakiVariant, Rescaling
from jaxquant.schemes.ozaki.operands import Operand, load, store
from jaxquant.schemes.ozaki.product import emulate, mend
from jaxquant.schemes.ozaki.spec import OzakiSpec
from jaxquant.schemes.ozaki.tiles import by_tiles, choose_tile

_store = jax.jit(store, static_argnums=(1, 2))


def _terms(k: Any) -> int:
    """K, or a bound on it if it is symbolic."""
    if isinstance(k, int):
        return k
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
    """

    modular: bool
    count: int
    direct: bool

    @classmethod
    def of(cls, p: Fields, weights: tuple[bool, bool]) -> "OzakiScheme":
        return cls(p.variant is OzakiVariant.MODULAR, p.parameter, p.rescaling is Rescaling.DIRECT)

    def check(self, c: Contraction) -> None:
        self._check_terms(_terms(c.k))

    def note(self, c: Contraction) -> str | None:
        code = self._recipe(c.k, c.dtype, paired=False).code
        if self.count:
            return None
        return f"{code.count} {'moduli' if self.modular else 'slices'}, guarded"

    def prepare(self, matrix: jax.Array, side: int, static: Any = None) -> OzakiOperand:
        platform = default_platform()
        recipe = self._recipe(matrix.shape[-1], matrix.dtype, traits(platform).pairs_float64)
        return _store(matrix, recipe, platform)

    def accepts(self, prepared: Any, side: int) -> bool:
        return isinstance(prepared, OzakiOperand)

    def multiply(
        self, c: Contraction, lhs: Any, rhs: Any, backend: Selector, static: Any = None
    ) -> jax.Array:
        return self._run(c, lhs, rhs, backend, fall_back=not self.count)

    def attempt(self, c: Contraction, lhs: Any, rhs: Any, backend: Selector) -> jax.Array:
        """As `multiply`, but with NaN in the entries for which it would fall back to native."""
        return self._run(c, lhs, rhs, backend, fall_back=False)

    def _check_terms(self, terms: int) -> None:
        spec, unit = ("ozaki2", "moduli") if self.modular else ("ozaki1", "slices")
        most = MAX_MODULI if self.modular else MAX_SLICES
        if not 0 <= self.count <= most:
            raise ValueError(
                f"{spec}:{self.count} asks for {self.count} {unit}, but it takes 1 to {most}. "
                f"Use at most {spec}:{most}, or {spec} to have the count chosen."
            )
        if terms > MAX_TERMS:
            raise ValueError(
                f"Ozaki sums at most {MAX_TERMS} terms exactly, but K = {terms}. Cut the "
                "contracted axis into pieces and add their products, or leave this site native."
            )
        if self.modular and 0 < self.count < (fewest := fewest_moduli(terms)):
            raise ValueError(
                f"ozaki2:{self.count} has too few moduli for K = {terms}: their product leaves "
                f"no bit for an entry. Use at least ozaki2:{fewest}, or ozaki2 to have the "
                "count chosen."
            )

    def _recipe(self, k: Any, dtype: DTypeLike, paired: bool) -> Recipe:
        terms = max(_terms(k), 1)
        self._check_terms(terms)
        if self.count:
            code: Code = Moduli(self.count) if self.modular else Slices(self.count, terms)
            return Recipe(code, terms, 0, self.direct, paired)
        precision = jnp.finfo(dtype).nmant + 1
        precision = min(precision, PAIR_PRECISION) if paired else precision
        code = automatic(self.modular, precision, terms)
        return Recipe(code, terms, precision, self.direct, paired)

    def _run(
        self, c: Contraction, lhs: Any, rhs: Any, backend: Selector, fall_back: bool
    ) -> jax.Array:
        target, device = backend.target, traits(backend.target.platform)
        wide = any(jnp.finfo(x.dtype).bits == 64 for x in (c, lhs, rhs))
        recipe = dataclasses.replace(self._recipe(c.k, c.dtype, device.pairs_float64), wide=wide)
        operands = []
        for side, x in enumerate((lhs, rhs)):
            if isinstance(x, OzakiOperand):
                c = c.grouped(side)
                operands.append(load(x, c, side, recipe))
            else:
                operands.append(Operand(x))

        def product(c: Contraction, lhs: Operand, rhs: Operand) -> jax.Array:
            result = emulate(backend.ozaki(c, recipe), lhs, rhs)
            return mend(c, lhs.values, rhs.values, result) if fall_back else result

        tile = c.out_shape
        if not target.partitioned and c.is_concrete:
            planes = recipe.code.digits * (3 if c.dtype.kind == "c" else 1)
            tile = choose_tile(c, planes, device.workspace)
        return by_tiles(product, c, operands[0], operands[1], tile)
