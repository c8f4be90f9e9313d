"""Per-site sensitivity, or *harm*: the output's error when one site alone is replaced.

`Switchboard` measures it: one program in which every site takes its precision at run time.
`Sensitivities` estimates it for all sites at once, to first order, from one backward pass.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._util.types import PyTree
from jaxquant.analysis.distance import centred, hidden_spread, norm, numeric_leaves, wide
from jaxquant.interpreter import Handler, Multiply, Product, SiteInfo, interpret, trace_only
from jaxquant.plan import Plan
from jaxquant.ptq.running import Layer, compiled, seeded_replacer
from jaxquant.replace.layers import by_layer
from jaxquant.replace.policy import decide

# A site in one layer: its name, and an iteration of the scans over layers around it.
Spot = tuple[str, Layer]

# Up to this many operations, measuring every spot is about as quick as compiling an estimate.
_CHEAP = 1e11
# What one run costs besides its products, counted as operations.
_OVERHEAD = 1e8
# A sum of n squares of normal terms is off by √(2/n), and its root by half of that: 9% here.
_TERMS = 64
_MAX_PROBES = 16


class Invocation(NamedTuple):
    args: Sequence[PyTree]
    kwargs: Mapping[str, PyTree]


def survey(
    fn: Callable[..., Any], plan: Plan, call: Invocation, handler: Handler | None = None
) -> list[SiteInfo]:
    """The sites whose sizes are known, by tracing alone. `handler` is shown all of them."""
    sites = []

    def record(info: SiteInfo) -> None:
        sites.extend([info] if info.flops is not None else [])
        if handler:
            handler(info)

    body = functools.partial(interpret, handler=by_layer(plan, record), weights=plan.weights)
    trace_only(fn, body, *call.args, **call.kwargs)
    return sites


def replaces(plan: Plan, info: SiteInfo) -> bool:
    return decide(plan, info)[1] is None


def spots_of(info: SiteInfo) -> list[Spot]:
    return [(info.name, layer) for layer in info.iterations]


def flops_of(info: SiteInfo) -> int:
    return (info.flops or 0) * info.repeats


def is_cheap(sites: Sequence[SiteInfo], runs: int) -> bool:
    """Whether to measure rather than estimate, if that takes `runs` runs."""
    return (sum(map(flops_of, sites)) + _OVERHEAD) * runs <= _CHEAP


def _multiplies(plans: Sequence[Plan], info: SiteInfo) -> list[Multiply]:
    """How each plan computes a site; nothing if all leave it native."""
    if not any(replaces(plan, info) for plan in plans):
        return []
    seed = zlib.crc32(info.name.encode()) >> 1
    return [seeded_replacer(plan, seed)(info) or Product.native for plan in plans]


# Is given a site, its native operands, and its replaced and native results. It may `send`.
Inspect = Callable[[SiteInfo, Product, jax.Array, jax.Array], None]
_INSPECT = -1


class Switchboard:
    """`fn`, compiled once, with a run-time switch at each `Spot` between native and `plans`."""

    def __init__(
        self, fn: Callable[..., Any], plans: Sequence[Plan], inspect: Inspect | None = None
    ) -> None:
        self._plans, self._inspect = plans, inspect
        self._modes: dict[str, np.ndarray] = {}

        def run(modes: dict[str, jax.Array], call: Invocation) -> PyTree:
            handler = functools.partial(self._handle, modes)
            return interpret(fn, *call, by_layer(plans[0], handler), plans[0].weights)

        self._run = compiled(run)

    def run(self, sites: Sequence[SiteInfo], call: Invocation, on: Mapping[Spot, int]) -> PyTree:
        """The output when each spot in `on` follows the plan of that index. Others are native."""
        modes = {found.name: np.zeros(found.layers, np.int32) for found in sites}
        for (name, layer), position in on.items():
            modes[name][layer] = position + 1
        return self._finished(modes, call)

    def inspect(self, sites: Sequence[SiteInfo], call: Invocation) -> PyTree:
        """The native output. On the way, each site is inspected as the first plan computes it."""
        return self._finished({f.name: np.full(f.layers, _INSPECT, np.int32) for f in sites}, call)

    def _finished(self, modes: dict[str, np.ndarray], call: Invocation) -> PyTree:
        self._modes = modes
        output = jax.block_until_ready(self._run(modes, call))
        jax.effects_barrier()
        return output

    def _handle(self, modes: dict[str, jax.Array], info: SiteInfo) -> Multiply | None:
        multiplies = _multiplies(self._plans, info) if info.name in modes else []

        def multiply(product: Product) -> jax.Array:
            if info.in_custom_rule:  # No traced value can get in there, so the site asks the host.
                shape = jax.ShapeDtypeStruct((), np.int32)
                mode = jax.pure_callback(lambda: self._modes[info.name], shape)
            else:
                mode = modes[info.name][info.layer]
            branches = [functools.partial(f, product) for f in (Product.native, *multiplies)]
            result = lax.switch(jnp.abs(mode), branches)
            if (inspect := self._inspect) is None:
                return result

            def inspected() -> jax.Array:
                native = product.native()
                inspect(info, product, result, native)
                return native

            return lax.cond(mode == _INSPECT, inspected, lambda: result)

        return multiply if multiplies else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(
    axes: tuple[int, ...], y: jax.Array, errors: list[jax.Array], slot: jax.Array
) -> jax.Array:
    """`y` itself. The cotangent of `slot` carries out the squared effect of each of `errors`."""
    return y


def _tap_backward(axes: tuple[int, ...], errors: list[jax.Array], cotangent: jax.Array) -> PyTree:
    # Rows are rounded apart, so their effects add in squares. Summing the squares, and not
    # squaring the sum, gives the same expectation with a term for each row, and far less noise.
    effects = [jnp.square(jnp.real(wide(cotangent) * e).sum(axes)).sum() for e in errors]
    return cotangent, None, jnp.stack(effects)


_tap.defvjp(lambda axes, y, errors, slot: (y, errors), _tap_backward)


def _row_axes(info: SiteInfo, product: Product) -> tuple[int, ...]:
    """The axes of the result that one row of the activations gives."""
    c = product.contraction
    start, middle = len(c.batch(0)), len(c.batch(0) + c.free(0))
    on_left = info.weights == (True, False)
    return tuple(range(start, middle) if on_left else range(middle, len(c.out_shape)))


def _signs(key: jax.Array, y: jax.Array) -> jax.Array:
    if not jnp.issubdtype(y.dtype, jnp.complexfloating):
        return jax.random.rademacher(key, y.shape, wide(y).dtype)
    return lax.complex(*jax.random.rademacher(key, (2, *y.shape), jnp.real(y).dtype))


def _direction(key: jax.Array, y: jax.Array, with_spread: bool) -> jax.Array:
    """A random cotangent. Its product with a change of `y` has the mean square of `distances`."""
    first, second = (_signs(part, y) for part in jax.random.split(key))
    size = norm(y).astype(first.dtype)
    direction = first / size
    if with_spread and y.ndim:
        direction += centred(second) * (1 / hidden_spread(y)).astype(first.dtype)
    return jnp.where(jnp.isfinite(y) & (size != 0), direction, 0).astype(y.dtype)


@dataclasses.dataclass
class Sensitivities:
    """Estimates the output's `distances`, added in squares, when one spot follows a plan."""

    fn: Callable[..., Any]
    plans: Sequence[Plan]
    with_spread: bool
    stage: Callable[..., Any] = compiled

    def __post_init__(self) -> None:
        self._gradient = self.stage(self._squares)
        self._rows: dict[str, int] = {}

    def estimate(
        self, sites: Sequence[SiteInfo], call: Invocation, seed: int = 0
    ) -> dict[Spot, np.ndarray]:
        """One error for each plan. Spots that no gradient reaches are left out."""
        slots = {
            found.name: np.zeros(
                (*found.layers, len(self.plans)),
                f"float{max(jnp.finfo(found.result.dtype).bits, 32)}",
            )
            for found in sites
            if not (found.in_custom_rule or found.manual)
            and any(replaces(p, found) for p in self.plans)
        }
        try:
            probes = [self._gradient(slots, np.array([seed, 0]), call)]
        except (ValueError, TypeError, NotImplementedError):
            return {}  # Such as a while loop or a callback, which have no reverse derivative.
        count = min(-(-_TERMS // min(self._rows.values(), default=_TERMS)), _MAX_PROBES)
        probes += [self._gradient(slots, np.array([seed, i]), call) for i in range(1, count)]
        harms = {name: np.sqrt(np.mean([p[name] for p in probes], 0, float)) for name in slots}
        return {
            (name, layer): harm[layer]
            for name, harm in harms.items()
            for layer in np.ndindex(*harm.shape[:-1])
            if harm[layer].any() and np.isfinite(harm[layer]).all()
        }

    def _squares(self, slots: dict[str, jax.Array], seed: jax.Array, call: Invocation) -> PyTree:
        def tapped(slots: dict[str, jax.Array]) -> list[jax.Array]:
            handler = by_layer(self.plans[0], functools.partial(self._handle, slots))
            leaves = numeric_leaves(interpret(self.fn, *call, handler, self.plans[0].weights))
            return [y for y in leaves if jnp.issubdtype(y.dtype, jnp.inexact)]

        outputs, pull = jax.vjp(tapped, slots)
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed[0]), seed[1]), len(outputs))
        pairs = zip(keys, outputs, strict=True)
        return pull([_direction(key, y, self.with_spread) for key, y in pairs])[0]

    def _handle(self, slots: dict[str, jax.Array], info: SiteInfo) -> Multiply | None:
        if info.in_custom_rule or info.name not in slots:
            return None
        multiplies = _multiplies(self.plans, info)

        def multiply(product: Product) -> jax.Array:
            axes, shape = _row_axes(info, product), product.contraction.out_shape
            rows = math.prod(n for axis, n in enumerate(shape) if axis not in axes)
            self._rows[info.name] = max(rows, 1)

            # The errors are worked out on the way back, so that they are never all in memory.
            @jax.checkpoint
            def tap(y: jax.Array, slot: jax.Array) -> jax.Array:
                errors = [lax.stop_gradient(wide(f(product)) - wide(y)) for f in multiplies]
                return _tap(axes, y, errors, slot)

            return tap(product.native(), slots[info.name][info.layer])

        return multiply
