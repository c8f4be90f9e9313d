"""The handler that replaces each contraction as a plan says, and records what it did."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant import linalg
from jaxquant._util.warnings import explained
from jaxquant.backends import Selector, Target
from jaxquant.backends.base import Declined
from jaxquant.backends.common.attention import Attention
from jaxquant.backends.devices import default_platform
from jaxquant.interpreter import Product, SiteInfo, Substitute, Value, keep
from jaxquant.jaxprs.compat import Equation, programs_in, scopes_of
from jaxquant.jaxprs.primitives import REPLACEMENT
from jaxquant.plan import Plan
from jaxquant.replace import policy, primitive
from jaxquant.replace.diagnostics import in_attention, preparation_notes, site_of
from jaxquant.replace.fusion import NotAttention
from jaxquant.replace.operands import read, with_stacks
from jaxquant.replace.policy import static_at, where
from jaxquant.replace.primitive import SiteConfig
from jaxquant.schemes import keys
from jaxquant.schemes.causal import FoldedScheme, remarks
from jaxquant.sites import Site

_UNREAD = "its QArray is dequantized: the product cannot read the codes as they are stored"
# In a listing, each replaced product lies in a scope of this name and its site's number.
_SITE = "jaxquant.site"


def _replaced_in(site: Any, avals: Sequence[Any]) -> Iterator[tuple[primitive.Call, list[Any]]]:
    """The products that an inner decorator replaced, in a `SiteInfo` or an equation."""
    if isinstance(call := site.params.get("call"), primitive.Call):
        yield call, [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    for eqn in (eqn for program in programs_in(site) for eqn in program.jaxpr.eqns):
        yield from _replaced_in(eqn, [x.aval for x in eqn.invars])


class Replacer:
    """The decorator's `Handler` for one trace. `key` is a JAX key for stochastic rounding.

    It records its `sites`, and whether it has `replaced` a product that runs. With a `listing`
    target, it also traces each site's lowering, to name its backend.
    """

    def __init__(
        self, plan: Plan, listing: Target | None = None, key: Any = None, keeps_codes: bool = False
    ) -> None:
        self.plan, self.listing, self.keeps_codes = plan, listing, keeps_codes
        self._key = None if key is None else jax.random.bits(key, (2,), jnp.uint32)
        self.platform = default_platform()
        self.sites: list[Site] = []
        self.replaced = False
        # A backend that refuses a product may yet take it as a part of attention.
        self.refusals: dict[int, ValueError] = {}
        # For each product in a listing: its description, and the notes that no backend changes.
        self._listed: dict[int, tuple[SiteInfo, list[str]]] = {}

    def __call__(self, info: SiteInfo) -> Any:
        blocks = info.primitive in linalg.ALGORITHMS
        config, reason = (policy.decide_blocks if blocks else policy.decide)(self.plan, info)
        config = config or policy.redecide(self.plan, info)
        index, site = len(self.sites), site_of(info, config, reason, self.platform)
        self.sites.append(site)
        inner = self.listing and not config and list(_replaced_in(info, info.operands))
        if inner and site.note:
            self._listed[index] = info, [site.note]
            note = "; ".join([site.note, *self._rehearse(info, index, *inner[-1])])
            self.sites[index] = dataclasses.replace(self.sites[index], note=note)
        if config is None:
            return keep if reason in policy.MEANT else None
        self.replaced |= info.repeats != 0
        if blocks:
            return Substitute(functools.partial(self._factorize, info, config, index), site)
        if info.primitive == REPLACEMENT:
            return Substitute(functools.partial(self._redo, info, config, index))
        config = dataclasses.replace(config, keeps_codes=self.keeps_codes)
        return functools.partial(self._multiply, info, config, index)

    def _redo(self, info: SiteInfo, config: SiteConfig, index: int, *operands: Value) -> jax.Array:
        """Computes an inner decorator's product from the codes of its `QArray` operands."""
        call = info.params["call"]
        given = call.tree.unflatten([x.array for x in operands])
        if policy.transforms_of(call.config.forward) != policy.transforms_of(config.forward):
            given = given._replace(static=None)
        product = Product(operands[0], operands[1], dict(call.params), given.sources)
        attends = isinstance(config.adapted, FoldedScheme)
        info = dataclasses.replace(info, weights=call.config.weights, softmax=(attends, attends))
        return self._multiply(info, config, index, product, inner=given)

    def _factorize(
        self, info: SiteInfo, config: SiteConfig, index: int, native: Any, *operands: jax.Array
    ) -> list[jax.Array]:
        def dot(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
            params = jax.make_jaxpr(jax.lax.dot)(lhs, rhs).eqns[-1].params
            return self._update(info, config, index, Product(Value(lhs), Value(rhs), params))

        return linalg.blocked(info.primitive, operands, info.params, dot, native)

    def _update(
        self, info: SiteInfo, config: SiteConfig, index: int, product: Product
    ) -> jax.Array:
        """Computes one of a factorization's products."""
        call, operands = primitive.describe(product, config)
        with explained(f"Cannot compute {where(info)} in {config.forward}: "):
            config.scheme(self.platform).check(call.contraction)  # type: ignore[union-attr]
        if self.listing:
            self._rehearse(info, index, call, operands)
        return primitive.dot_p.bind(*operands, call=call)

    def _multiply(
        self, info: SiteInfo, config: SiteConfig, index: int, product: Product, *, inner: Any = None
    ) -> jax.Array:
        """Replaces one product. The `Operands` of an `inner` decorator give its key and scales."""
        scheme = config.scheme(self.platform)
        key = inner.key if inner else self._key_at(info, config, index)
        if scheme is None:
            return primitive.multiply(product, config, key=key)
        if scheme.rounds and (product.lhs.terms or product.rhs.terms):
            base = functools.partial(self._multiply, info, config, index, inner=inner)
            return product.with_native_update(base)
        own = policy.unrounded_sides(self.plan, info, product) if scheme.rounds else (False, False)
        adapted, prepared = read(product, scheme, own, any(info.softmax))
        if adapted is None:
            self.sites[index] = site_of(info, None, _UNREAD, self.platform)
            return product.native()
        if any(own) or any(x is not None for x in prepared):
            config = config.without_shrinking()
        # Static scales hold only under the transforms that they were measured with.
        measured = scheme.rounds and policy.transforms_of(adapted) == policy.transforms_of(scheme)
        if adapted != scheme:
            scheme, config = adapted, dataclasses.replace(config, adapted=adapted)
        try:
            static = (inner.static if inner else static_at(self.plan, info)) if measured else None
            product = with_stacks(product, prepared, info.cached)
            call, operands = primitive.describe(product, config, prepared, static, key=key)
            scheme.check(call.contraction)
            rehearsed = self.listing or static is not None
            of_backend = self._rehearse(info, index, call, operands) if rehearsed else []
        except ValueError as error:
            raise ValueError(f"Cannot compute {where(info)} in {config.forward}: {error}") from None
        except TypeError as error:  # Such as one of a custom function's own.
            error.add_note(f"While computing {where(info)} in {config.forward}.")
            raise
        if self.listing:
            notes = ["replaced by an inner decorator"] if inner else []
            notes += remarks(scheme, prepared, info.weights, static)
            notes += preparation_notes(product, info, prepared, own)
            notes += ["static scales"] if static is not None else []
            self._listed[index] = info, notes
            note = "; ".join(filter(None, [scheme.note(call.contraction), *of_backend, *notes]))
            self.sites[index] = dataclasses.replace(self.sites[index], note=note or None)
        if config.forward.differentiated:
            return primitive.inline(call, operands)
        with jax.named_scope(f"{_SITE}{index}") if self.listing else contextlib.nullcontext():
            return primitive.dot_p.bind(*operands, call=call)

    def attended(self, products: Sequence[Equation], job: Attention | NotAttention) -> None:
        """Notes in the listing whether these replaced products are one kernel, or why not."""
        scopes = [scope for eqn in products for scope in scopes_of(eqn)[-1:]]
        indices = [int(scope.removeprefix(_SITE)) for scope in scopes if scope.startswith(_SITE)]
        calls = [eqn.params["call"] for eqn in products]
        for index, (info, _) in self._listed.items():  # An inner decorator's lie in no such scope.
            indices += [index for call in calls if call is info.params.get("call")]
        last = self._listed[indices[-1]][0] if indices else None
        if last is None or not (isinstance(job, Attention) or any(last.softmax)):
            return
        backend = Selector(calls[-1].config.backend, self._target(last))
        answer = Declined(str(job)) if isinstance(job, NotAttention) else backend.attention(job)
        for index in indices:
            own = self._listed[index][1]
            if not isinstance(answer, Declined):
                self.refusals.pop(index, None)
            self.sites[index] = in_attention(self.sites[index], own, backend.name, answer)

    def _key_at(self, info: SiteInfo, config: SiteConfig, index: int) -> jax.Array | None:
        """A key of its own for each site, and for each iteration of the scans around it."""
        if self._key is None or not any(p.random for p in (config.forward, *config.backward)):
            return None
        if info.in_custom_rule:
            raise ValueError(
                f"Cannot round {where(info)} stochastically: no key can be passed into a function "
                "with custom rules. Give that site a rule without +stochastic."
            )
        key = keys.fold(self._key, index)
        for loop in info.loops:
            key = keys.fold(key, loop.index)
        return key

    def _target(self, info: SiteInfo) -> Target:
        target = self.listing or Target(self.platform)
        return dataclasses.replace(target, partitioned=target.partitioned and not info.manual)

    def _rehearse(
        self, info: SiteInfo, index: int, call: primitive.Call, operands: list[Any]
    ) -> list[str]:
        """Traces a site's lowering and records its backend. Returns the backends' remarks."""
        if self.listing is None:  # Only the scales are being checked, which any backend can do.
            call = dataclasses.replace(call, config=dataclasses.replace(call.config, backend="xla"))
        try:
            backend = primitive.rehearse(call, operands, self._target(info))
        except primitive.BackendRefusal as error:
            self.refusals[index] = error
            return []
        self.sites[index] = dataclasses.replace(self.sites[index], backend=backend.name)
        return list(backend.remarks)
