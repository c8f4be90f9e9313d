"""Counts the entries for which Ozaki's guard takes the native result."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant import primitive, tables
from jaxquant.contraction import Contraction
from jaxquant.interpreter import REPLACEMENT, Found, Multiply, Product, interpret, staged
from jaxquant.plan import Plan, Precision
from jaxquant.replacer import Replacer, decide, where
from jaxquant.schemes import Scheme
from jaxquant.schemes.ozaki import OzakiScheme
from jaxquant.transform import plan_for


@dataclasses.dataclass(frozen=True)
class Fallback:
    """What the guard did at one site, summed over loops and over the shards of a shard_map.

    Attributes:
        name: The site's name, as in `contractions`.
        source: The user's file and line.
        products: How often the site ran.
        fell_back: How many of those runs needed a native product as well.
        entries: The entries of all of its results.
        native: How many of them are the native result.
    """

    name: str
    source: str
    products: int
    fell_back: int
    entries: int
    native: int


class Fallbacks(tuple[Fallback, ...]):
    """Guarded sites in program order. Prints as a table, and as HTML in a notebook."""

    _HEADER = ("path", "source", "products that fell back", "native entries")

    @property
    def native(self) -> int:
        """The entries, at all sites, that are the native result."""
        return sum(site.native for site in self)

    def _rows(self) -> list[list[str]]:
        return [
            [
                site.name or "(unnamed)",
                tables.place(site.source),
                f"{site.fell_back} of {site.products}",
                f"{site.native} of {site.entries}",
            ]
            for site in self
        ]

    def __repr__(self) -> str:
        return tables.as_text(self._HEADER, self._rows())

    def _repr_html_(self) -> str:
        return tables.as_html(self._HEADER, self._rows())


class _Attempt(OzakiScheme):
    """Leaves NaN wherever the guard refuses."""

    def multiply(
        self, c: Contraction, lhs: Any, rhs: Any, backend: Any, static: Any = None
    ) -> jax.Array:
        return self.attempt(c, lhs, rhs, backend)


class _AttemptRecipe(primitive.Recipe):
    def scheme(self, platform: str) -> Scheme | None:
        scheme = super().scheme(platform)
        assert isinstance(scheme, OzakiScheme)
        return _Attempt(scheme.modular, scheme.count, scheme.direct)


def _is_guarded(recipe: primitive.Recipe) -> bool:
    return isinstance(recipe.nominal, OzakiScheme) and not recipe.forward.parameter


class _Counter:
    """A `Handler` that replaces as the plan says, and sends each refusal count to the host."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.replacer = plan, Replacer(plan)
        # Each site, with the native entries and all entries of each of its runs.
        self.runs: list[tuple[Found, list[tuple[int, int]]]] = []

    def __call__(self, found: Found) -> Multiply | None:
        if found.primitive == REPLACEMENT and _is_guarded(found.params["call"].recipe):
            raise ValueError(
                f"fallbacks cannot look into {where(found)}, which a decorator has already "
                "replaced. Pass the function without with_precision."
            )
        replace = self.replacer(found)
        recipe, _ = decide(self.plan, found)
        if recipe is None or not _is_guarded(recipe):
            return replace
        self.runs.append((found, []))
        attempt = _AttemptRecipe(**vars(recipe))
        return functools.partial(self._multiply, attempt, self.runs[-1][1])

    def _multiply(
        self, attempt: primitive.Recipe, runs: list[tuple[int, int]], product: Product
    ) -> jax.Array:
        emulated = primitive.multiply(product, attempt)
        refused = jnp.isnan(emulated)
        entries = refused.size
        jax.debug.callback(lambda count: runs.append((int(count), entries)), refused.sum())
        params = {**product.params, "precision": (lax.Precision.HIGHEST,) * 2}
        return jnp.where(refused, dataclasses.replace(product, params=params).native(), emulated)


def fallbacks(
    fn: Callable[..., Any], precision: Precision, /, *args: Any, **kwargs: Any
) -> Fallbacks:
    """Runs `fn` as `with_precision(precision)` does, and counts where Ozaki's guard falls back.

    The decorated function itself decides on the device and tells the host nothing. To count
    backward products too, pass `jax.grad(fn)`.

    Args:
        fn: The undecorated function.
        precision: What it is decorated with. Only Ozaki with no count has a guard.
        *args: Its arguments, as real arrays.
        **kwargs: The same.

    Raises:
        ValueError: If no site is guarded, or `fn` is already decorated.

    Example:
        >>> lhs = jnp.array([[2.0**90, 3.0, 0.0], [1.0, 2.0, 3.0]])
        >>> rhs = jnp.array([0.0, 5.0, 2.0**90])
        >>> (site,) = fallbacks(jnp.matmul, "ozaki", lhs, rhs)
        >>> site.native, site.entries
        (1, 2)
    """
    plan = plan_for(fn, precision)
    counter = _Counter(plan)

    def body(traced: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = interpret(traced, args, kwargs, counter, plan.weights)
        counter.replacer.warn_of_idle_patterns()
        if not counter.runs:
            raise ValueError(
                "No site is guarded, so none can fall back. The guard belongs to 'ozaki', 'ozaki1' "
                "and 'ozaki2' with no count. jq.contractions lists every site."
            )
        return result

    jax.block_until_ready(staged(fn, body)(*args, **kwargs))
    jax.effects_barrier()
    return Fallbacks(
        Fallback(
            name=found.name,
            source=found.source,
            products=len(runs),
            fell_back=sum(native > 0 for native, _ in runs),
            entries=sum(entries for _, entries in runs),
            native=sum(native for native, _ in runs),
        )
        for found, runs in counter.runs
    )
