"""Finds the *regions* of a program that may be one kernel, and puts one equation for each.

Attention's region is its two products and all between them. It also copies the equations that
only rearrange its operands or build its masks, so that a kernel can look through those. The
originals are then dead code, unless something else uses them.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxquant.backends.common.attention import ELEMENTWISE, ON_FLOATS, Attention
from jaxquant.formats import QArray
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Equation, Program, excerpt, variables
from jaxquant.jaxprs.fingerprints import fingerprint
from jaxquant.jaxprs.primitives import CONTRACTIONS, REPLACEMENT
from jaxquant.replace.fusion.addresses import MOVES, body_of
from jaxquant.replace.fusion.pattern import NotAttention, attention_in
from jaxquant.replace.fusion.primitive import attention_p, siblings_p
from jaxquant.replace.primitive.call import refuse_others
from jaxquant.schemes.causal import FoldedScheme
from jaxquant.schemes.quantized import QuantizedScheme

# Is told of the products of each attention, and of its job or why it has none.
Report = Callable[[Sequence[Equation], Attention | NotAttention], None]

_PRODUCTS = CONTRACTIONS | {REPLACEMENT}
_REARRANGING = MOVES | {"convert_element_type"}
_MASKING = MOVES | ELEMENTWISE | ON_FLOATS | {"iota"}
# Their results are all alive at once, so more would cost memory.
_MOST_SIBLINGS = 4


def _is_only(eqn: Equation, names: frozenset[str]) -> bool:
    """Whether an equation, or all but the scalar work in its body, has one of these names."""
    if body := body_of(eqn):
        return all(
            _is_only(e, names) for e in body.jaxpr.eqns if any(x.aval.ndim for x in e.outvars)
        )
    return eqn.primitive.name in names


def _is_index(eqn: Equation) -> bool:
    """Whether an equation gives only single integers, such as the layer that a scan is at."""
    return all(x.aval.size == 1 and x.aval.dtype in ("bool", "int32", "int64") for x in eqn.outvars)


def _family_of(eqn: Equation) -> Hashable | None:
    """What a replaced product has in common with its siblings. None if it must stand alone."""
    call = eqn.params["call"]
    c, scheme, given = call.contraction, call.config.nominal, call.tree.unflatten(eqn.invars)
    side = int(isinstance(given.lhs, QArray))
    x, extras = given[side], jax.tree.leaves((given.static, given.rounded, given.sources[side]))
    if extras or not all(isinstance(each, core.Var) for each in (x, *eqn.invars)):
        return None
    if not c.is_concrete or not c.flops or c.batch(side) or x.aval.sharding.mesh.explicit_axes:
        return None
    if not isinstance(scheme, QuantizedScheme):
        return None
    key = x, scheme.formats[side], scheme.rotate, side, c.contracted(side), call.config.backend
    return key if scheme.shares_input(x.aval, side, given[1 - side]) else None


class _Flow:
    """The dataflow graph of one jaxpr's live equations: each variable's maker and users.

    Among the `users`, None is the caller. `changed` has what stands for an equation in the new
    jaxpr: None if a region took it.
    """

    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr, self.eqns = jaxpr, compat.live(jaxpr.eqns, jaxpr.outvars)
        self.users = collections.defaultdict[Any, list[Any]](list)
        for eqn in (*self.eqns, None):
            for x in variables(eqn.invars if eqn else jaxpr.outvars):
                self.users[x].append(eqn)
        self.place = {eqn: i for i, eqn in enumerate(self.eqns)}
        self.maker = {x: eqn for eqn in self.eqns for x in eqn.outvars}
        self.changed: dict[Equation, Equation | None] = {}

    def ancestors(self, atoms: Iterable[Any], through: Callable[[Any], bool]) -> set[Equation]:
        """The equations that lead to these atoms, by way of variables that pass `through`."""
        found, waiting = set(), variables(atoms)
        while waiting:
            eqn = self.maker.get(x := waiting.pop())
            if eqn and eqn not in found and through(x):
                found.add(eqn)
                waiting += variables(eqn.invars)
        return found

    def first_product(self, weights: Any) -> Equation:
        """The nearest product whose result is as large as the softmax weights."""
        products = []

        def through(x: Any) -> bool:
            if x.aval.size == weights.aval.size and self.maker[x].primitive.name in _PRODUCTS:
                products.append(self.maker[x])
            return x.aval.size == weights.aval.size and self.maker[x] not in products

        self.ancestors([weights], through)
        if replaced := [eqn for eqn in products if eqn.primitive.name == REPLACEMENT]:
            return min(replaced, key=self.place.__getitem__)
        if products:
            raise NotAttention("its first product is native")
        raise NotAttention("its scores are joined, cut, broadcast or made in another body")

    def between(self, first: Equation, second: Equation) -> set[Equation]:
        """The equations that read whole rows of scores, and those that lead to them."""
        size, full, derived = first.outvars[0].aval.size, {first}, set()
        waiting = list(first.outvars)
        while waiting:
            derived.add(x := waiting.pop())
            for eqn in self.users[x]:
                product = eqn is not None and eqn.primitive.name in _PRODUCTS
                if x.aval.size >= size:
                    if eqn is None or (product and eqn is not second):
                        raise NotAttention("its scores have another use")
                    full.add(eqn)
                # Past the last use of the scores, a statistic of theirs is none of our business.
                if eqn and not product and (eqn in full or self.place[eqn] < self.place[second]):
                    waiting += set(eqn.outvars) - derived
        return full | self.ancestors((x for e in full for x in e.invars), derived.__contains__)

    def region(self, first: Equation, second: Equation) -> tuple[set[Equation], Any]:
        """The equations that attention replaces, and the jaxpr that stands for them."""
        own = self.between(first, second)
        if any(eqn.effects or eqn in self.changed for eqn in own):
            raise NotAttention("its scores have another use")

        def repeats(x: Any, names: frozenset[str]) -> bool:
            """Whether `x`'s maker may be copied in: it has no effect, and no region took it."""
            eqn = self.maker[x]
            return not eqn.effects and eqn not in self.changed and _is_only(eqn, names)

        side = 1 - second.params["call"].config.nominal.side
        weights = second.invars[second.params["call"].position(side)]
        operands = [x for x in (*first.invars, *second.invars) if x is not weights]
        masks = (x for eqn in own - {first, second} for x in eqn.invars)
        eqns = own | self.ancestors(operands, lambda x: repeats(x, _REARRANGING))
        eqns |= self.ancestors(masks, lambda x: x.aval.ndim and repeats(x, _MASKING))
        ordered = sorted(eqns, key=self.place.__getitem__)
        made = (x for eqn in ordered if eqn in own and eqn is not second for x in eqn.outvars)
        outputs = [*second.outvars, *(x for x in made if set(self.users[x]) - own)]
        return own, excerpt(ordered, outputs, like=self.jaxpr)

    def families(self) -> list[list[Equation]]:
        """Each group of siblings. None of them waits for a result that comes after the first."""
        found, growing = list[list[Equation]](), dict[Hashable, list[Equation]]()
        for eqn in self.eqns:
            if eqn.effects:  # No product is moved across it.
                growing.clear()
            free = eqn.primitive.name == REPLACEMENT and eqn not in self.changed
            if not free or not (key := _family_of(eqn)):
                continue
            family = growing.get(key, [])
            if not 0 < len(family) < _MOST_SIBLINGS or self._waits(eqn, self.place[family[0]]):
                found.append(family := [])
            growing[key] = family
            family.append(eqn)
        return [family for family in found if len(family) > 1]

    def _waits(self, eqn: Equation, since: int) -> bool:
        """Whether `eqn` depends on real work, not indexing or reshaping, from `since` on."""
        later = self.ancestors(eqn.invars, lambda x: self.place[self.maker[x]] >= since)
        return any(e in self.changed or not (_is_only(e, MOVES) or _is_index(e)) for e in later)


def _in_order(eqns: Sequence[Equation]) -> list[Equation] | None:
    """The equations, each delayed until its operands are made. None if that moves an effect."""
    missing = {x for eqn in eqns for x in eqn.outvars}
    done: list[Equation] = []
    waiting: list[Equation] = []
    for eqn in eqns:
        waiting.append(eqn)
        while ready := next((e for e in waiting if missing.isdisjoint(variables(e.invars))), None):
            waiting.remove(ready)
            done.append(ready)
            missing.difference_update(ready.outvars)
        if waiting and eqn.effects:
            return None
    return None if waiting else done


@dataclasses.dataclass
class _Fuser:
    """Remembers the bodies and the regions that it has seen, so that like ones are lowered once."""

    report: Report
    bodies: dict[Any, Any] = dataclasses.field(default_factory=dict)
    regions: dict[Hashable, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def parameter(self, value: Any) -> Any:
        """An equation's parameter with any body in it rewritten; the same object if none is."""
        if compat.is_jaxpr(value):
            if value not in self.bodies:
                old = Program.of(value)
                new = Program(self.jaxpr(old.jaxpr), old.consts)
                self.bodies[value] = value if new.jaxpr is old.jaxpr else new.as_param(value)
            return self.bodies[value]
        if type(value) is tuple and any(map(compat.is_jaxpr, value)):
            items = tuple(map(self.parameter, value))
            return value if items == value else items
        return value

    def jaxpr(self, jaxpr: Any) -> Any:
        flow, taken = _Flow(jaxpr), []
        for eqn in flow.eqns:
            params = {name: self.parameter(value) for name, value in eqn.params.items()}
            if any(params[name] is not value for name, value in eqn.params.items()):
                flow.changed[eqn] = eqn.replace(params=params)
            elif eqn.primitive.name == REPLACEMENT:
                taken += self._attention(flow, eqn)
        for family in flow.families():
            body = excerpt(family, [eqn.outvars[0] for eqn in family], like=jaxpr)
            self._join(flow, family, body, family[0], siblings_p)
        if not flow.changed:
            return jaxpr
        eqns = _in_order([new for eqn in flow.eqns if (new := flow.changed.get(eqn, eqn))])
        for products, job in taken:
            self.report(products, job if eqns else NotAttention("its scores have another use"))
        return jaxpr.replace(eqns=eqns) if eqns else jaxpr

    def _attention(self, flow: _Flow, second: Equation) -> list[tuple[list[Equation], Attention]]:
        """Notes in `flow` what becomes of the attention that ends in `second`, if one does."""
        call, products = second.params["call"], [second]
        if not (isinstance(scheme := call.config.nominal, FoldedScheme) and scheme.cancels):
            if isinstance(scheme, QuantizedScheme) and not any(call.config.weights):
                self.report(products, NotAttention("its values have no scale for each position"))
            return []
        try:
            weights, c = second.invars[call.position(1 - scheme.side)], call.contraction
            if not c.is_concrete or c.k < 2 or not c.flops:
                raise NotAttention("it has fewer than two positions, or symbolic shapes")
            if weights.aval.sharding.mesh.explicit_axes:
                raise NotAttention("it is on an explicit mesh")
            products.insert(0, flow.first_product(weights))
            own, body = flow.region(*products)
            if not products[0].params["call"].contraction.flops:
                raise NotAttention("its heads are empty")
            return [(products, self._join(flow, own, body, second, attention_p)["job"])]
        except NotAttention as reason:
            self.report(products, reason)
            return []

    def _join(
        self, flow: _Flow, own: Iterable[Equation], body: Any, last: Equation, primitive: Any
    ) -> dict[str, Any]:
        """Puts one equation for `own`, where `last` of them stood. Returns its parameters."""
        if (key := fingerprint(Program(body), scopes=False)) not in self.regions:
            job = {"job": attention_in(body)} if primitive is attention_p else {}
            self.regions[key] = {"jaxpr": body, "call": last.params["call"], **job}
        new = {"invars": body.invars, "outvars": body.outvars, "params": self.regions[key]}
        flow.changed |= dict.fromkeys(own) | {last: last.replace(primitive=primitive, **new)}
        for x in body.invars:  # A later region must still give whatever this one reads.
            flow.users[x].append(last)
        return self.regions[key]


def fused(compute: Callable[[], Any], report: Report) -> Any:
    """`compute()`, which gives a pytree of arrays, with one primitive for each region."""
    refuse_others(attention_p, siblings_p)
    closed, shapes = jax.make_jaxpr(compute, return_shape=True)()
    program = Program.of(_Fuser(report).parameter(closed))
    return jax.tree.unflatten(jax.tree.structure(shapes), program())
