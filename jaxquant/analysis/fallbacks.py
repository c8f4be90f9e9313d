"""`fallbacks`: counts the entries that failed Ozaki's error check and were computed again."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._util import tables
from jaxquant._util.types import PyTree
from jaxquant.interpreter import SUBSTITUTED, Product, SiteInfo, interpret, staged
from jaxquant.jaxprs.primitives import REPLACEMENT
from jaxquant.multiword.guard import Stage
from jaxquant.plan import Plan, Precision
from jaxquant.replace.diagnostics import warn_of_idle_patterns
from jaxquant.replace.layers import by_layer
from jaxquant.replace.policy import where
from jaxquant.replace.primitive import SiteConfig, multiply
from jaxquant.replace.replacer import Replacer
from jaxquant.schemes import Scheme
from jaxquant.schemes.ozaki import OzakiScheme
from jaxquant.transform import plan_for, undecorated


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
        widened: How many were refused at first, and accepted with more moduli or slices.
        balanced: How many were accepted so in a tile that was also balanced along K.
        redone: How often a factorization or solve was run again natively, for a matrix that was
            singular, indefinite or not finite. Its products are the updates of its tiles.
    """

    name: str
    source: str
    products: int
    fell_back: int
    entries: int
    native: int
    widened: int = 0
    balanced: int = 0
    redone: int = 0


class Fallbacks(tables.Table[Fallback]):
    """Guarded sites in program order. Prints as a table, and as HTML in a notebook."""

    _HEADER = ("path", "source", "products that fell back", "widened", "balanced", "native entries")

    @property
    def native(self) -> int:
        """The entries, at all sites, that are the native result."""
        return sum(site.native for site in self)

    def _row(self, site: Fallback) -> list[object]:
        return [
            site.name or "(unnamed)",
            tables.place(site.source),
            f"{site.fell_back} of {site.products}",
            site.widened,
            site.balanced,
            f"{site.native} of {site.entries}"
            + f", and {site.redone} whole calls" * bool(site.redone),
        ]


class _Marking(SiteConfig):
    """A site's config whose product returns each entry's `Stage` in place of its value."""

    def scheme(self, platform: str) -> Scheme | None:
        scheme = super().scheme(platform)
        assert isinstance(scheme, OzakiScheme)
        return dataclasses.replace(scheme, marks=True)


def _is_guarded(config: SiteConfig) -> bool:
    return isinstance(config.nominal, OzakiScheme) and config.nominal.guarded


class _Counter(Replacer):
    """Replaces as the plan says, and sends the count of each stage's entries to the host."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        # Each site, with the counts of each of its runs.
        self.runs: dict[SiteInfo, list[list[int]]] = {}
        self.redone: collections.Counter[SiteInfo] = collections.Counter()

    def __call__(self, info: SiteInfo) -> Any:
        replaced = info.primitive == REPLACEMENT and _is_guarded(info.params["call"].config)
        if replaced or info.primitive == SUBSTITUTED:
            raise ValueError(
                f"fallbacks cannot look into {where(info)}, which an inner decorator has already "
                "replaced. Call that function without with_precision."
            )
        return super().__call__(info)

    def _count(self, info: SiteInfo, config: SiteConfig, product: Product) -> None:
        if _is_guarded(config):
            runs = self.runs.setdefault(info, [])
            marks = multiply(product, _Marking(**vars(config)))
            counts = jnp.stack([(marks == stage).sum() for stage in Stage])
            jax.debug.callback(lambda counts: runs.append(counts.tolist()), counts)

    def _multiply(
        self, info: SiteInfo, config: SiteConfig, index: int, product: Product, **inner: Any
    ) -> jax.Array:
        self._count(info, config, product)
        return super()._multiply(info, config, index, product, **inner)

    def _update(
        self, info: SiteInfo, config: SiteConfig, index: int, product: Product
    ) -> jax.Array:
        self._count(info, config, product)
        return super()._update(info, config, index, product)

    def _factorize(
        self,
        info: SiteInfo,
        config: SiteConfig,
        index: int,
        native: Callable[..., list[jax.Array]],
        *operands: jax.Array,
    ) -> list[jax.Array]:
        def counted(*operands: jax.Array) -> list[jax.Array]:
            jax.debug.callback(lambda: self.redone.update([info]))
            return native(*operands)

        return super()._factorize(info, config, index, counted, *operands)


def fallbacks(
    fn: Callable[..., Any], precision: Precision, /, *args: Any, **kwargs: Any
) -> Fallbacks:
    """Runs `fn` as `with_precision(precision)` does, and counts where Ozaki's guard falls back.

    The decorated function itself decides on the device and tells the host nothing. To count
    backward products too, pass `jax.grad(fn)`.

    Args:
        fn: The function, with or without its decorator.
        precision: What it is decorated with. Ozaki has a guard with no count, or with +guard.
        *args: Its arguments, as real arrays.
        **kwargs: The same.

    Raises:
        ValueError: If no site is guarded, or `fn` calls a decorated function.

    Example:
        >>> lhs = jnp.array([[2.0**80, 3.0, 0.0], [1.0, 2.0, 3.0]])
        >>> rhs = jnp.array([0.0, 5.0, 2.0**80])
        >>> (site,) = fallbacks(jnp.matmul, "ozaki", lhs, rhs)
        >>> site.native, site.entries
        (1, 2)
    """
    plan, fn = plan_for(fn, precision, args, kwargs), undecorated(fn)
    counter = _Counter(plan)

    def body(traced: Callable[..., Any], args: PyTree, kwargs: PyTree) -> PyTree:
        result = interpret(traced, args, kwargs, by_layer(plan, counter), plan.weights)
        warn_of_idle_patterns(counter.plan, counter.sites)
        if not counter.runs:
            raise ValueError(
                "No site is guarded, so none can fall back. The guard belongs to 'ozaki', 'ozaki1' "
                "and 'ozaki2' with no count, and to +guard. jq.contractions lists every site."
            )
        return result

    jax.block_until_ready(staged(fn, body)(*args, **kwargs))
    jax.effects_barrier()
    return Fallbacks(
        Fallback(
            name=found.name,
            source=found.source,
            products=len(runs),
            fell_back=sum(run[Stage.NATIVE] > 0 for run in runs),
            entries=sum(map(sum, runs)),
            native=sum(run[Stage.NATIVE] for run in runs),
            widened=sum(run[Stage.WIDENED] for run in runs),
            balanced=sum(run[Stage.BALANCED] for run in runs),
            redone=counter.redone[found],
        )
        for found, runs in counter.runs.items()
    )
