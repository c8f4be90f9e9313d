"""Defines the primitive `jaxquant_dot`: its parameter, its operands, and how to bind it."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
from jax import lax
from jax.extend import core

from jaxquant.backends.base import Source
from jaxquant.contraction import Contraction
from jaxquant.formats.prepared import Prepared
from jaxquant.formats.static import Static
from jaxquant.interpreter import Product, interpret
from jaxquant.jaxprs.primitives import REPLACEMENT
from jaxquant.precision import NATIVE, ContractionPrecision, Rescaling
from jaxquant.schemes import Scheme, family

dot_p = core.Primitive(REPLACEMENT)


@dataclasses.dataclass(frozen=True)
class SiteConfig:
    """Everything that a plan says about one site.

    Attributes:
        forward: The precision of the product itself.
        backward: The precisions of the gradients of an input and of a weight.
        weights: Whether the lhs and the rhs are weights.
        backend: One of `backends.choices()`.
        rescaling: Overrides the target's choice.
        site: Names the site in errors. Left empty where lowering cannot fail, so that like
            sites share one lowering.
        keeps_codes: Whether activations may be saved for the backward pass as codes, through
            which no second derivative can pass.
        adapted: The scheme of this site, where it is not simply that of `forward`.
    """

    forward: ContractionPrecision
    backward: tuple[ContractionPrecision, ContractionPrecision] = (NATIVE, NATIVE)
    weights: tuple[bool, bool] = (False, False)
    backend: str = "auto"
    rescaling: Rescaling | None = None
    site: str = ""
    keeps_codes: bool = False
    adapted: Scheme | None = None

    def precision(self, platform: str) -> ContractionPrecision:
        return family(self.forward).for_target(self.forward, platform, self.rescaling)

    def scheme(self, platform: str) -> Scheme | None:
        return self.adapted or family(self.forward).of(self.precision(platform), self.weights)

    @property
    def nominal(self) -> Scheme | None:
        """The scheme before the platform is known, for what does not depend on that."""
        return self.scheme("")

    def without_shrinking(self) -> "SiteConfig":
        """The config for a stored "absmean" weight, which that rule would shrink once more."""

        def by_peak(p: ContractionPrecision) -> ContractionPrecision:
            if not p.weights or not p.weights.scale or p.weights.scale.rule != "absmean":
                return p
            scale = dataclasses.replace(p.weights.scale, rule="nearest")
            return dataclasses.replace(p, weights=dataclasses.replace(p.weights, scale=scale))

        if by_peak(self.forward) is self.forward:
            return self
        return dataclasses.replace(self, backward=(by_peak(self.backward[0]), self.backward[1]))

    def derivative(self, side: int) -> "SiteConfig":
        """The config of the product with one side's tangent, and of its transpose."""
        precision = self.backward[self.weights[side]]
        weights = (self.weights[0] and side == 1, self.weights[1] and side == 0)
        if precision.gradients:  # The gradient then counts as the activation of its product.
            other = precision.weights if any(weights) else precision.activations
            formats: Any = {"weights": other, "activations": precision.gradients, "gradients": None}
            precision, weights = dataclasses.replace(precision, **formats), (side == 1, side == 0)
        elif precision.product:
            weights = (side == 1, side == 0)
        return dataclasses.replace(
            self, forward=precision, backward=(precision,) * 2, weights=weights, adapted=None
        )


class Operands(NamedTuple):
    """The primitive's operands are this tree's leaves. Only `lhs` and `rhs` are differentiated.

    Attributes:
        lhs: A float array, or a frozen `Prepared` of shape (batch, rows, K).
        rhs: The same.
        static: The site's scales, if they were given ahead of time.
        key: The data of a random key, for stochastic rounding.
        rounded: The float `rhs` already prepared, to be multiplied in its place.
        residual: In a product with a tangent, what `rounded` will be in its transpose.
        sources: Those of the `Product`. A backend may read them in place of `lhs` and `rhs`.
    """

    lhs: Any
    rhs: Any
    static: Static | tuple[jax.Array, ...] | None = None
    key: jax.Array | None = None
    rounded: Prepared | None = None
    residual: Prepared | None = None
    sources: tuple[Source | None, Source | None] | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """The primitive's one parameter: the `dot_general`'s `params`, and the `tree` of `Operands`.

    For a prepared side, `stand_ins` has the type of the array that it stands for.
    """

    config: SiteConfig
    contraction: Contraction
    params: tuple[tuple[str, Any], ...]
    tree: jax.tree_util.PyTreeDef
    stand_ins: tuple[Any, Any]

    def __repr__(self) -> str:
        return f"{self.config.forward}, {self.contraction.dimension_numbers}"

    def position(self, side: int) -> int:
        """Where a side's first array is among the primitive's operands."""
        return self.tree.children()[0].num_leaves if side else 0

    def avals(self, operands: Sequence[Any]) -> list[Any]:
        """The types of the two operands of the `dot_general`."""
        return [self.stand_ins[side] or operands[self.position(side)] for side in (0, 1)]

    def native(self, lhs: Any, rhs: Any) -> jax.Array:
        return lax.dot_general_p.bind(lhs, rhs, **dict(self.params))

    def array(self, operands: Sequence[Any], side: int) -> Any:
        """One side as a float array. A prepared side is frozen."""
        operand = self.tree.unflatten(operands)[side]
        if not isinstance(operand, Prepared):
            return operand
        matrix = jax.tree.map(lax.stop_gradient, operand).dequantize()
        return self.contraction.from_matrix(matrix, side).astype(self.stand_ins[side].dtype)


@dot_p.def_effectful_abstract_eval
def _abstract_eval(*operands: Any, call: Call) -> Any:
    return lax.dot_general_p.abstract_eval(*call.avals(operands), **dict(call.params))


def describe(
    product: Product,
    config: SiteConfig,
    prepared: Sequence[Prepared | None] = (None, None),
    static: Any = None,
    **extras: Any,
) -> tuple[Call, list[Any]]:
    """The parameter and the operands with which `dot_p` stands for the native `product`.

    A side's entry in `prepared`, of shape (batch, rows, K), is used in its place. `static` and
    `extras` are fields of `Operands`.
    """
    refuse_others(dot_p)
    pairs = list(zip(product.arrays, prepared, strict=True))
    lhs, rhs = (x if p is None else p for x, p in pairs)
    extras = {"sources": product.sources} | extras
    operands, tree = jax.tree.flatten(Operands(lhs, rhs, static, **extras))
    stand_ins: Any = tuple(None if p is None else jax.typeof(x) for x, p in pairs)
    call = Call(config, product.contraction, tuple(product.params.items()), tree, stand_ins)
    return call, operands


def multiply(product: Product, config: SiteConfig, *args: Any, **kwargs: Any) -> jax.Array:
    """Computes `product` as `config` says. The arguments are those of `describe`."""
    if config.nominal is None and config.backward == (NATIVE, NATIVE):
        return product.native()
    call, operands = describe(product, config, *args, **kwargs)
    return dot_p.bind(*operands, call=call)


def replacing(
    fn: Callable[..., Any], args: Sequence[Any], config: SiteConfig, **operands: Any
) -> Any:
    """Calls `fn`, which holds one native product, with `multiply` computing that product."""
    how = functools.partial(multiply, config=config, **operands)
    return interpret(fn, args, {}, lambda _: how, weights=())


def _jet(*args: Any, call: Call, **_: Any) -> NoReturn:
    raise NotImplementedError(
        f"jet cannot expand a product that with_precision has replaced ({call.config.forward}). "
        "Put the decorator outside, so that the products of the series are replaced too: "
        "jq.with_precision(plan)(lambda x, series: jet(fn, (x,), (series,)))."
    )


def _sparsify(*args: Any, call: Call, **_: Any) -> NoReturn:
    raise NotImplementedError(
        f"sparsify reached a product that with_precision has replaced ({call.config.forward}), "
        "which takes dense arrays only. Call todense() on the operand, or put the decorator "
        "outside: jq.with_precision(plan)(sparsify(fn)) keeps the sparse products native."
    )


def refuse_others(*primitives: core.Primitive) -> None:
    """Gives clear errors to the transformations that cannot handle these: jet and sparsify.

    Only those of the two modules that are imported get the rules, since importing them is slow.
    """
    if jet := sys.modules.get("jax.experimental.jet"):
        jet.jet_rules.update(dict.fromkeys(primitives, _jet))
    if sparse := sys.modules.get("jax.experimental.sparse.transform"):
        for rules in (sparse.sparse_rules_bcoo, sparse.sparse_rules_bcsr):
            rules.update(dict.fromkeys(primitives, _sparsify))
