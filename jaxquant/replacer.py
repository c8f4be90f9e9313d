"""The handler that replaces each contraction as a plan says, and records what it did."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant import factorizations, linalg, primitive, thresholds
from jaxquant.backends import Target
from jaxquant.formats.prepared import Prepared
from jaxquant.interpreter import (
    REPLACEMENT,
    SUBSTITUTED,
    Found,
    Product,
    Substitute,
    Value,
    compat,
    keep,
)
from jaxquant.notices import warn
from jaxquant.operands import read, stored_part, with_stacks
from jaxquant.plan import Plan, SiteStatic, is_cache, matches
from jaxquant.precision import NATIVE, ContractionPrecision
from jaxquant.primitive import Recipe
from jaxquant.schemes import Scheme, family, keys
from jaxquant.schemes.causal import FoldedScheme, remarks
from jaxquant.sites import Site

_ASKED = "the plan says native"
_ADAPTER = "a low-rank adapter, which stays in floats"
# The reasons for staying native that need no warning.
MEANT = (_ASKED, _ADAPTER)
_UNREAD = "its QArray is dequantized: the product cannot read the codes as they are stored"
_STORED = ContractionPrecision.parse("w=stored")
_SHOWN = 12


def where(found: Found) -> str:
    """Names a site in a message."""
    return f"site {found.name!r} ({found.source})" if found.name else f"the site at {found.source}"


def decide(plan: Plan, found: Found) -> tuple[Recipe | None, str | None]:
    """A site's recipe (None if nothing about it changes), and why its product stays native."""
    if found.obstacle:
        return None, found.obstacle
    precision, unasked = plan.precision_at(found.path, found.name), None
    if precision is None:
        precision, unasked = NATIVE, "no pattern matches its path"
    elif small := _too_small(plan, precision, found):
        precision, unasked = NATIVE, small
    elif found.adapter and family(precision).rounds:
        precision, unasked = NATIVE, _ADAPTER
    weights = found.weights
    if any(own := _as_stored(plan, found)):
        stored = [q if keeps else None for q, keeps in zip(found.qarrays, own, strict=True)]
        precision, weights = in_own_formats(precision, stored, weights)
    elif unasked:
        return None, unasked
    elif precision.stored and (any(weights) or not precision.activations):
        return None, "w=stored, and no operand is a stored QArray"
    backward = plan.backward_at(found.path, found.name, precision)
    dtypes = [aval.dtype for aval in (*found.operands, found.result)]
    for p in (precision, *backward):
        if reason := family(p).declines(dtypes):
            return None, reason
    site = "" if plan.backend in ("auto", "xla") else where(found)
    recipe = Recipe(precision, backward, weights, plan.backend, plan.rescaling, site)
    if (side := _attended(found)) is not None and (
        fold := FoldedScheme.instead_of(recipe.nominal, side)
    ):
        forward = dataclasses.replace(precision, smooth=False, rotate=False)
        recipe = dataclasses.replace(recipe, forward=forward, adapted=fold)
    if recipe.nominal is not None:
        return recipe, None
    reason = (
        f"no weight, and {precision} rounds only weights" if family(precision).rounds else _ASKED
    )
    return (None if backward == (NATIVE, NATIVE) else recipe), reason


def _too_small(plan: Plan, precision: ContractionPrecision, found: Found) -> str | None:
    avals = (*found.operands, found.result)
    if family(precision).declines([aval.dtype for aval in avals]):
        return thresholds.under_count(plan, found.flops)
    return thresholds.under_count(plan, found.flops) or thresholds.slower(
        plan, precision, found.flops, [aval.shape for aval in avals], found.result.dtype
    )


def _decide_blocks(plan: Plan, found: Found) -> tuple[Recipe | None, str | None]:
    """As `decide`, for the updates of a factorization or a triangular solve."""
    precision = plan.precision_at(found.path, found.name)
    if precision is None or precision == NATIVE:
        return None, _ASKED if precision else "no pattern matches its path"
    if reason := factorizations.obstacle(plan, precision, found):
        return None, reason
    site = "" if plan.backend in ("auto", "xla") else where(found)
    options = plan.backend, plan.rescaling, site
    return Recipe(precision, (precision, precision), (False, False), *options), None


def _attended(found: Found) -> int | None:
    """The side that softmax weights meet, unless it is a float weight of the model."""
    if sum(found.softmax) != 1:
        return None
    side = found.softmax.index(False)
    q = found.qarrays[side]
    if q is not None:
        return None if q.rotated or q.balance is not None else side
    return None if found.named[side] and not found.weights[1 - side] else side


def _as_stored(plan: Plan, found: Found) -> tuple[bool, bool]:
    """The sides that keep their own format: a cache, and any `QArray` at a site that rounds."""
    precision = plan.precision_at(found.path, found.name) or NATIVE
    rounds = family(precision).rounds
    if precision != NATIVE and not rounds:
        return False, False
    every = rounds and not thresholds.under_count(plan, found.flops) and not found.adapter
    lhs, rhs = (
        q is not None and (every or c) for q, c in zip(found.qarrays, found.cached, strict=True)
    )
    return lhs, rhs


def _unrounded(plan: Plan, found: Found, product: Product) -> tuple[bool, bool]:
    """Those sides, and any that the function has computed from a prepared weight."""
    values = product.lhs, product.rhs
    lhs, rhs = (
        kept or (found.prepared[side] and not found.weights[1 - side] and not values[side].access)
        for side, kept in enumerate(_as_stored(plan, found))
    )
    return lhs, rhs


def in_own_formats(
    precision: ContractionPrecision, stored: Sequence[Any], weights: tuple[bool, bool]
) -> tuple[ContractionPrecision, tuple[bool, bool]]:
    """The precision of a site with a `QArray` among `stored`, and which side is then the weight."""
    side = 0 if stored[1] is None or (stored[0] is not None and weights == (True, False)) else 1
    weight, other = stored[side], stored[1 - side]
    rounds_weight = weights[1 - side] and not precision.stored
    result = dataclasses.replace(
        _STORED,
        stored=False,
        weights=weight.format,
        activations=precision.formats[not rounds_weight] if other is None else other.format,
        smooth=weight.balance is not None,
        rotate=weight.rotated,
        stochastic=precision.stochastic and other is None,
    )
    return result, (side == 0, side == 1)


def prepared_operand(product: Product, side: int, scheme: Scheme) -> Prepared | None:
    """The part of a prepared argument that one operand is, if the scheme can use it as it is."""
    access = (product.lhs, product.rhs)[side].access
    part = stored_part(product, side) if access and scheme.accepts(access.source, side) else None
    return part if part and scheme.accepts(part, side) else None


def _globs(plan: Plan) -> list[str]:
    """The names of static scales that are globs, as a checkpoint's are, which knows no scopes."""
    return [name for name in plan.statics if name.startswith("*")]


def _static_by_glob(plan: Plan, found: Found) -> SiteStatic | None:
    """Such scales are written for `x @ w`, and change sides for `w @ x`."""
    name = next((name for name in _globs(plan) if matches(name, found.path, found.name)), None)
    if name is None:
        return None
    static, layers = plan.statics[name]
    if found.weights == (True, False):
        static = dataclasses.replace(static, lhs=static.rhs, rhs=static.lhs)
    return SiteStatic(static, layers)


def _transforms(x: Any) -> tuple[bool, bool]:
    return getattr(x, "smooth", False), getattr(x, "rotate", False)


def static_at(plan: Plan, found: Found) -> Any:
    """A site's static scales for the current layer, or None."""
    entry = plan.statics.get(found.name) or _static_by_glob(plan, found)
    if entry is None:
        return None
    # A stored or folded operand overrides the plan's transforms, under which scales are measured.
    asked, (recipe, _) = plan.precision_at(found.path, found.name) or NATIVE, decide(plan, found)
    used = recipe.forward if recipe and not asked.stored else asked
    if _transforms(asked) != _transforms(used):
        return None
    if entry.layers and entry.layers != found.layers:
        raise ValueError(
            f"its static scales are for scans over {entry.layers} layers, but it is inside scans "
            f"over {found.layers}. Calibrate again with this model."
        )
    index = found.layer if entry.layers else ()
    return jax.tree.map(lambda x: jnp.asarray(x)[index], entry.static)


class Replacer:
    """A `Handler` for one trace.

    Args:
        plan: What to replace.
        listing: If given, each site is rehearsed for this target, to name its backend.
        key: A JAX random key, for stochastic rounding.
        keeps_codes: As in `Recipe`.

    Attributes:
        sites: What it has been handed so far.
    """

    def __init__(
        self, plan: Plan, listing: Target | None = None, key: Any = None, keeps_codes: bool = False
    ) -> None:
        self.plan, self.listing, self.keeps_codes = plan, listing, keeps_codes
        self._key = None if key is None else jax.random.bits(key, (2,), jnp.uint32)
        self.platform = compat.default_platform()
        self.sites: list[Site] = []
        self._replaced = False

    def __call__(self, found: Found) -> Any:
        blocks = found.primitive in linalg.ALGORITHMS
        recipe, reason = (_decide_blocks if blocks else decide)(self.plan, found)
        self.sites.append(self._site(found, recipe, reason))
        if recipe is None:
            return keep if reason in MEANT else None
        self._replaced |= found.repeats != 0
        if blocks:
            compute = functools.partial(self._factorize, found, recipe, len(self.sites) - 1)
            return Substitute(compute, self.sites[-1])
        recipe = dataclasses.replace(recipe, keeps_codes=self.keeps_codes)
        return functools.partial(self._multiply, found, recipe, len(self.sites) - 1)

    def _site(self, found: Found, recipe: Recipe | None, reason: str | None) -> Site:
        avals, flops, note = (*found.operands, found.result), found.flops, None
        if found.primitive == SUBSTITUTED:
            place: Any = {name: getattr(found, name) for name in ("path", "name", "repeats")}
            inner = found.params["original"].answer.facts
            return dataclasses.replace(inner, **place, note="replaced by an inner decorator")
        if found.primitive == REPLACEMENT:
            call = found.params["call"]
            avals, flops = (*call.avals(found.operands), found.result), call.contraction.flops
            recipe, note = call.recipe, "replaced by an inner decorator"
            reason = None if call.recipe.nominal else "an inner decorator keeps it native"
        shapes: Any = [None] * 3 if flops is None else [aval.shape for aval in avals]
        dtypes: Any = [None] * 3 if flops is None else [aval.dtype for aval in avals]
        site = Site(
            path=found.path,
            name=found.name,
            precision=recipe.precision(self.platform) if recipe and not reason else NATIVE,
            reason=reason,
            note=note,
            flops=0 if flops is None else flops,
            repeats=found.repeats,
            primitive=found.primitive,
            **dict(zip(("lhs_shape", "rhs_shape", "out_shape"), shapes, strict=True)),
            **dict(zip(("lhs_dtype", "rhs_dtype", "out_dtype"), dtypes, strict=True)),
            weights=found.weights,
            source=found.source,
            backend="xla",
        )
        return factorizations.described(site, found)

    def _factorize(
        self, found: Found, recipe: Recipe, index: int, native: Any, *operands: jax.Array
    ) -> list[jax.Array]:
        def dot(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
            params = jax.make_jaxpr(jax.lax.dot)(lhs, rhs).eqns[-1].params
            return self._update(found, recipe, index, Product(Value(lhs), Value(rhs), params))

        return linalg.blocked(found.primitive, operands, found.params, dot, native)

    def _update(self, found: Found, recipe: Recipe, index: int, product: Product) -> jax.Array:
        """One of a factorization's products."""
        call, operands = primitive.describe(product, recipe)
        try:
            recipe.scheme(self.platform).check(call.contraction)  # type: ignore[union-attr]
        except ValueError as error:
            raise ValueError(
                f"Cannot compute {where(found)} in {recipe.forward}: {error}"
            ) from None
        if self.listing:
            site = self.sites[index]
            self._record(found, index, call, operands)
            self.sites[index] = dataclasses.replace(site, backend=self.sites[index].backend)
        return primitive.dot_p.bind(*operands, call=call)

    def _multiply(self, found: Found, recipe: Recipe, index: int, product: Product) -> jax.Array:
        scheme, key = recipe.scheme(self.platform), self._key_at(found, recipe, index)
        if scheme is None:
            return primitive.multiply(product, recipe, key=key)
        if scheme.rounds and (product.lhs.terms or product.rhs.terms):
            return product.with_native_update(
                functools.partial(self._multiply, found, recipe, index)
            )
        own = _unrounded(self.plan, found, product) if scheme.rounds else (False, False)
        adapted, prepared = read(product, scheme, own)
        if adapted is None:
            self.sites[index] = self._site(found, None, _UNREAD)
            return product.native()
        # Static scales hold only under the transforms that they were measured with.
        measured = scheme.rounds and _transforms(adapted) == _transforms(scheme)
        if adapted != scheme:
            scheme, recipe = adapted, dataclasses.replace(recipe, adapted=adapted)
        try:
            static = static_at(self.plan, found) if measured else None
            product = with_stacks(product, prepared, found.cached)
            call, operands = primitive.describe(product, recipe, prepared, static, key=key)
            scheme.check(call.contraction)
            if self.listing or static is not None:
                self._record(found, index, call, operands)
        except ValueError as error:
            raise ValueError(
                f"Cannot compute {where(found)} in {recipe.forward}: {error}"
            ) from None
        if self.listing:
            notes = [scheme.note(call.contraction), self.sites[index].note]
            notes += remarks(scheme, prepared, found.weights, static)
            notes += _preparation(product, found, prepared, own)
            notes += ["static scales"] if static is not None else []
            note = "; ".join(filter(None, notes)) or None
            self.sites[index] = dataclasses.replace(self.sites[index], note=note)
        return primitive.dot_p.bind(*operands, call=call)

    def _key_at(self, found: Found, recipe: Recipe, index: int) -> jax.Array | None:
        """A key of its own for each site, and for each iteration of the scans around it."""
        if self._key is None or not any(p.stochastic for p in (recipe.forward, *recipe.backward)):
            return None
        if found.in_custom_rule:
            raise ValueError(
                f"Cannot round {where(found)} stochastically: no key can be passed into a function "
                "with custom rules. Give that site a rule without +stochastic."
            )
        key = keys.fold(self._key, index)
        for loop in found.loops:
            key = keys.fold(key, loop.index)
        return key

    def _record(self, found: Found, index: int, call: primitive.Call, operands: list[Any]) -> None:
        target = self.listing
        if target is None:  # Only the scales are being checked, which any backend can do.
            target = Target(self.platform)
            call = dataclasses.replace(call, recipe=dataclasses.replace(call.recipe, backend="xla"))
        target = dataclasses.replace(target, partitioned=target.partitioned and not found.manual)
        backend = primitive.rehearse(call, operands, target)
        note = "; ".join(backend.remarks) if self.listing else None
        self.sites[index] = dataclasses.replace(self.sites[index], backend=backend.name, note=note)

    def warn_of_idle_patterns(self) -> None:
        """Warns of each pattern, and of static scales, that had no effect."""
        names = [site.name for site in self.sites]
        for rules in (self.plan.rules, self.plan.backward):
            open_sites = self.sites
            for pattern, _ in rules:
                rest = [s for s in open_sites if not matches(pattern, s.path, s.name)]
                if pattern != "*" and len(rest) == len(open_sites):
                    why = f"matches no site. The paths are: {some(names)}"
                    if any(matches(pattern, s.path, s.name) for s in self.sites):
                        why = "has no effect: earlier patterns take all of its sites. Move it up"
                    warn(f"The pattern {pattern!r} {why}.")
                open_sites = rest
        used = (g for g in _globs(self.plan) if any(matches(g, s.path, s.name) for s in self.sites))
        known = {*names, *used, *filter(is_cache, self.plan.statics)}
        if unused := [name for name in self.plan.statics if name not in known]:
            warn(
                f"The static scales for {some(unused)} match no site, so they are not used. The "
                f"paths are: {some(names)}. Calibrate again with this function."
            )

    def warn_if_idle(self, fn: Any) -> None:
        """Warns if the plan asks for something and nothing was replaced."""
        plan = self.plan
        only_native = plan.rules and not plan.backward and all(p == NATIVE for _, p in plan.rules)
        if not self._replaced and not only_native:
            reasons = dict.fromkeys(filter(None, (s.reason or s.note for s in self.sites)))
            why = "; ".join(reasons) or "it has no dot_general, convolution or ragged dot"
            name = getattr(fn, "__name__", type(fn).__name__)
            warn(f"Nothing was replaced in {name}: {why}. jq.contractions lists every site.")


def _preparation(
    product: Product, found: Found, prepared: Sequence[Any], as_stored: Sequence[bool]
) -> list[str]:
    """Says, for each prepared argument that reaches a site, whether it is used as stored."""
    notes = []
    for side, x in enumerate((product.lhs, product.rhs)):
        name = "quantized cache" if found.cached[side] else "prepared weight"
        if prepared[side] is not None:
            dtype = x.access.source.dtype  # type: ignore[union-attr]
            casts = [t for t in x.access.casts if jnp.promote_types(t, dtype) != t]  # type: ignore[union-attr]
            notes += [f"the cast to {t} is not applied to the stored codes" for t in casts[:1]]
            notes.append(name)
        elif as_stored[side]:
            notes.append(f"its {name} is dequantized")
        elif found.prepared[side] or (x.access and isinstance(x.access.source, Prepared)):
            notes.append("its prepared weight is rounded again")
    return notes


def some(names: Sequence[str]) -> str:
    """Lists the first few of many names."""
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return (", ".join(map(repr, names[:_SHOWN])) or "none") + more
