"""The handler interface: a callback is told of each contraction, and may replace it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxquant.contraction import Contraction
from jaxquant.jaxprs.compat import Equation
from jaxquant.tracking.access import Access, Value

# The name scope of products that outer transformations must leave as they are.
KEPT = "jaxquant.native"


class Loop(NamedTuple):
    """A scan around a site, with its traced int32 counter and whether it scans stacked weights."""

    length: int
    index: jax.Array  # type: ignore[assignment]
    over_weights: bool


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SiteInfo:
    """One contraction of a traced function, or one call that may hide some.

    Attributes:
        path: The name scopes joined by "/", then ":" and the key path of its weight.
        name: The path, made unique by "#2", "#3" and so on where it repeats.
        primitive: The primitive's name.
        params: The primitive's parameters.
        operands: The abstract values of the two operands; of all operands, for an opaque call.
        result: The abstract value of the first result, if there is one.
        weights: Whether the lhs and the rhs are weights.
        named: Whether they derive from an argument, and not from constants alone.
        keys: The key paths of the weights that they derive from; "" where there is none.
        prepared: Whether those weights are prepared ones.
        sources: For each operand that has an access path, the argument whose entries it holds.
        cached: Whether that argument is a cache: one held as codes, which the function writes to.
        softmax: Whether each side comes from `exp`, through scaling, masks, casts and reshapes.
        adapter: Whether an operand is a low-rank adapter.
        flops: Operations in one run of it; None for an opaque call.
        loops: The scans around it, outermost first. Empty inside a call with custom rules.
        repeats: How often it runs: the product of the lengths of all scans around it.
        in_custom_rule: Whether it is inside such a call, where a handler may close over no tracer.
        manual: Whether it is inside a shard_map.
        source: The user's file and line.
        obstacle: Why no `Multiply` can replace it, or None.
        kept: Whether an inner decorator keeps it native.
        only: The iterations of the scans over layers that it stands for, or None for all.
    """

    path: str
    name: str
    primitive: str
    params: Mapping[str, Any]
    operands: tuple[Any, ...]
    result: Any
    weights: tuple[bool, bool] = (False, False)
    named: tuple[bool, bool] = (False, False)
    keys: tuple[str, str] = ("", "")
    prepared: tuple[bool, ...] = (False, False)
    sources: tuple[object, ...] = (None, None)
    cached: tuple[bool, bool] = (False, False)
    softmax: tuple[bool, bool] = (False, False)
    adapter: bool = False
    flops: int | None = None
    loops: tuple[Loop, ...]
    repeats: int
    in_custom_rule: bool
    manual: bool
    source: str
    obstacle: str | None
    kept: bool = False
    only: tuple[tuple[int, ...], ...] | None = None

    @property
    def iterations(self) -> tuple[tuple[int, ...], ...]:
        """The iterations of the scans over layers that it stands for."""
        return self.only or tuple(itertools.product(*map(range, self.layers)))

    @property
    def layers(self) -> tuple[int, ...]:
        """The lengths of the scans over stacked weights around it."""
        return tuple(loop.length for loop in self.loops if loop.over_weights)

    @property
    def layer(self) -> tuple[jax.Array, ...]:
        """The traced counters of the scans over stacked weights around it."""
        return tuple(loop.index for loop in self.loops if loop.over_weights)


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """A `dot_general` with traced operands.

    For a convolution, `sources` holds a `Strided` view of the windows that the lhs is a copy of.
    """

    lhs: Value
    rhs: Value
    params: Mapping[str, Any]
    sources: tuple[Any, Any] = (None, None)

    @property
    def arrays(self) -> tuple[jax.Array, jax.Array]:
        return self.lhs.array, self.rhs.array

    @functools.cached_property
    def contraction(self) -> Contraction:
        lhs, rhs = map(jax.typeof, self.arrays)
        result, _ = lax.dot_general_p.abstract_eval(lhs, rhs, **self.params)
        contracted, batch = (tuple(map(tuple, p)) for p in self.params["dimension_numbers"])
        dims: Any = (contracted, batch)
        return Contraction(lhs.shape, rhs.shape, dims, result.dtype)

    def native(self) -> jax.Array:
        return lax.dot_general_p.bind(*self.arrays, **self.params)

    @property
    def base(self) -> "Product":
        """This product without any low-rank update of its weight: the part that is rounded."""
        updated = self.lhs.terms or self.rhs.terms
        return dataclasses.replace(self, lhs=self.lhs.base, rhs=self.rhs.base) if updated else self

    def with_native_update(self, multiply: "Multiply") -> jax.Array:
        """`x @ (W + A @ B)` as `multiply` of `x @ W`, plus the native `x @ (A @ B)`."""
        for side, x in enumerate((self.lhs, self.rhs)):
            if x.terms:
                pairs = ((self.lhs, term) if side else (term, self.rhs) for term in x.terms)
                base, update = (Product(*pair, self.params) for pair in pairs)
                return base.with_native_update(multiply) + update.native()
        return multiply(self)

    def part_access(self, side: int) -> Access | None:
        """The access path of one operand once it is merged into (batch, rows, K)."""
        access, c = (self.lhs, self.rhs)[side].access, self.contraction
        return access and access.transpose(c.order(side)).reshape(c.matrix_shape(side))

    def matrix_access(self, side: int) -> Access | None:
        """As `part_access`, but None if the operand is only some rows or experts of its source."""
        access = self.part_access(side)
        return None if access and access.cut else access

    def weight_access(self, side: int) -> Access | None:
        """The path of the whole matrices that an operand is cut from, without any LoRA update."""
        access = self.base.part_access(side)
        return access and access.rooted()


Multiply = Callable[[Product], jax.Array]


class Substitute(NamedTuple):
    """A handler's answer that computes an opaque call in another way.

    `compute` takes a function that runs the call itself, and then the operands. It may close over
    no tracer. Outer handlers find `facts` under `params["original"].answer`. For a product that an
    inner decorator replaced, it takes only the operands, as `Value`s, and returns the one result.
    """

    compute: Callable[..., Any]
    facts: Any = None


def keep(product: Product) -> jax.Array:
    """The handler's answer that leaves a site native, and makes outer decorators leave it too."""
    return product.native()


# Called once for each site, in program order, while tracing. None leaves the site as it is;
# otherwise the answer is called once, and its result stands for the product. Sites in derivative
# rules are handed over later, when JAX traces the rule.
Handler = Callable[[SiteInfo], Multiply | Substitute | None]

# Called for equations that are not products, with the access paths of their operands and results.
Watcher = Callable[[Equation, Sequence[Access | None], Sequence[Access | None]], None]
