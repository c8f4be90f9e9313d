"""Per-site sensitivity, or *harm*: the output's error when one site alone is replaced.

It is measured by one program in which every site takes its precision at run time. Or it is
estimated for all sites at once, to first order, from one backward pass. Either way, the error is
the `distances` of one output from another, leaf by leaf:

    >>> native = {"scores": jnp.array([3.0, 4.0, -jnp.inf]), "best": jnp.array([0, 1])}
    >>> distances({"scores": jnp.array([3.0, 5.25, -jnp.inf]), "best": jnp.array([0, 0])}, native)
    [0.5, 0.25]
"""

import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._util.types import PyTree
from jaxquant.interpreter import Multiply, Product, SiteInfo
from jaxquant.plan import Plan
from jaxquant.ptq.running import Layer, Model, compiled, probed, seeded_replacer
from jaxquant.replace.policy import decide
from jaxquant.tracking.leaves import is_array

# A site in one layer: its name, and an iteration of the scans over layers around it.
Spot = tuple[str, Layer]
# The positional and the keyword arguments of one call.
Invocation = tuple[Sequence[PyTree], Mapping[str, PyTree]]
# A hook that gets a site, its native operands, and its replaced and native results. It may `send`.
Inspect = Callable[[SiteInfo, Product, jax.Array, jax.Array], None]
INSPECT = -1

# Up to this many operations, measuring every spot is about as quick as compiling an estimate.
_CHEAP = 1e11
# What one run costs besides its products, counted as operations.
_OVERHEAD = 1e8
# Terms wanted in an estimate. A root of n squared normal terms is off by √(2/n) / 2: 9% here.
_TERMS = 64
_MAX_PROBES = 16
# Shorter rows have too little spread to judge by.
_SHORTEST_ROW = 16


def numeric_leaves(tree: PyTree) -> list[Any]:
    arrays = filter(is_array, jax.tree.leaves(tree))
    return [x for x in arrays if x.size and not jnp.issubdtype(x.dtype, jax.dtypes.extended)]


def wide(x: jax.Array) -> jax.Array:
    """Casts a type of under 32 bits to float32, and leaves others as they are."""
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def norm(x: jax.Array) -> jax.Array:
    """The Euclidean norm of the finite entries, without overflow or underflow on the way."""
    size = jnp.abs(wide(x))
    size = jnp.where(size < jnp.inf, size, 0)
    info = jnp.finfo(size.dtype)
    unit = jnp.clip(size.max(initial=0), info.tiny, 1 / info.tiny)
    return jnp.sqrt(jnp.square(size / unit).sum()) * unit


def gap(x: jax.Array, native: jax.Array) -> jax.Array:
    """The norm of the difference. Infinite if they differ in an entry that is not finite."""
    difference = wide(x) - wide(native)
    same = (x == native) | (jnp.isnan(x) & jnp.isnan(native))
    return jnp.where((same | jnp.isfinite(difference)).all(), norm(difference), jnp.inf)


def centred(x: jax.Array) -> jax.Array:
    return wide(x) - wide(x).mean(-1, keepdims=True)


def hidden_spread(x: jax.Array) -> jax.Array:
    """The norm of `centred(x)` if the rows' means dwarf it, and otherwise infinity.

    Logits may lie within 5 of -100. An error of 2 then ruins them, yet is 2% of their norm.
    Rows that are all but constant have no spread to speak of.
    """
    size = norm(x)
    if not x.ndim or x.shape[-1] < _SHORTEST_ROW:
        return jnp.full_like(size, jnp.inf)
    spread = norm(centred(x))
    return jnp.where((size / 1000 < spread) & (spread < size / 4), spread, jnp.inf)


@functools.partial(jax.jit, static_argnums=2)
def _distance(x: jax.Array, native: jax.Array, with_spread: bool) -> jax.Array:
    if not jnp.issubdtype(native.dtype, jnp.inexact):
        return (x != native).mean()
    size = gap(x, native)
    error = jnp.where(size == 0, 0, size / norm(native))
    if with_spread and native.ndim:
        return jnp.hypot(error, norm(centred(wide(x) - wide(native))) / hidden_spread(native))
    return error


def distances(output: PyTree, native: PyTree, with_spread: bool = False) -> list[float]:
    """For each array, the relative Euclidean error; for integers, the share that differ.

    `with_spread` adds, in squares, the relative error of any `hidden_spread`.
    """
    pairs = list(zip(numeric_leaves(output), numeric_leaves(native), strict=True))
    if not pairs:
        raise ValueError("The function returns no numbers, so no error can be measured in them.")
    return [float(_distance(x, y, with_spread)) for x, y in pairs]


def replaces(info: SiteInfo, *plans: Plan) -> bool:
    """Whether any of the plans replaces a site."""
    return any(decide(plan, info)[1] is None for plan in plans)


def spots_of(info: SiteInfo) -> list[Spot]:
    return [(info.name, layer) for layer in info.iterations]


def flops_of(info: SiteInfo) -> int:
    return (info.flops or 0) * info.repeats


def is_cheap(sites: Sequence[SiteInfo], runs: int) -> bool:
    """Whether `runs` runs of the function cost so little that measuring beats estimating."""
    return (sum(map(flops_of, sites)) + _OVERHEAD) * runs <= _CHEAP


def _multiplies(plans: Sequence[Plan], info: SiteInfo) -> list[Multiply]:
    """How each plan computes a site; nothing if all leave it native."""
    if not replaces(info, *plans):
        return []
    seed = zlib.crc32(info.name.encode()) >> 1
    return [seeded_replacer(plan, seed)(info) or Product.native for plan in plans]


def _effects(axes: tuple[int, ...], errors: list[jax.Array], cotangent: jax.Array) -> jax.Array:
    """For each of a result's `errors`, its squared first-order effect on the output."""
    # Rows round independently, so their effects add in squares. Summing the squares, and not
    # squaring the sum, gives the same expectation with a term for each row, and far less noise.
    return jnp.stack([jnp.square(jnp.real(wide(cotangent) * e).sum(axes)).sum() for e in errors])


def _row_axes(info: SiteInfo, product: Product) -> tuple[int, ...]:
    """The result's axes that come from the weight, along which one activation row spreads."""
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


class Harms:
    """A model with a run-time switch at each `Spot` between native and `plans`, compiled once.

    An estimate is of the output's `distances`, added in squares. `stage` compiles the estimator.
    """

    def __init__(
        self,
        model: Model,
        plans: Sequence[Plan],
        with_spread: bool,
        stage: Callable[..., Any],
        inspect: Inspect | None = None,
    ) -> None:
        self.model, self.plans, self.with_spread, self._inspect = model, plans, with_spread, inspect
        self._modes: dict[str, np.ndarray] = {}
        self._rows: dict[str, int] = {}
        self._gradient = stage(self._squares)
        self._run = compiled(
            lambda modes, call: model.run(functools.partial(self._switched, modes), *call)
        )

    def run(
        self, sites: Sequence[SiteInfo], call: Invocation, on: Mapping[Spot, int], rest: int = 0
    ) -> PyTree:
        """The output when each spot in `on` follows the plan of that index. Others are native.

        If `rest` is `INSPECT`, those others are also inspected as the first plan computes them.
        """
        self._modes = {found.name: np.full(found.layers, rest, np.int32) for found in sites}
        for (name, layer), position in on.items():
            self._modes[name][layer] = position + 1
        output = jax.block_until_ready(self._run(self._modes, call))
        jax.effects_barrier()
        return output

    def _switched(self, modes: dict[str, jax.Array], info: SiteInfo) -> Multiply | None:
        multiplies = _multiplies(self.plans, info) if info.name in modes else []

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

            return lax.cond(mode == INSPECT, inspected, lambda: result)

        return multiply if multiplies else None

    def estimate(
        self, sites: Sequence[SiteInfo], call: Invocation, seed: int = 0
    ) -> dict[Spot, np.ndarray]:
        """Estimates each spot's harm under each plan. Omits spots that no gradient reaches."""
        slots = {}
        for info in sites:
            if not (info.in_custom_rule or info.manual) and replaces(info, *self.plans):
                dtype = np.float64 if jnp.finfo(info.result.dtype).bits == 64 else np.float32
                slots[info.name] = np.zeros((*info.layers, len(self.plans)), dtype)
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
            leaves = numeric_leaves(self.model.run(functools.partial(self._probed, slots), *call))
            return [y for y in leaves if jnp.issubdtype(y.dtype, jnp.inexact)]

        outputs, pull = jax.vjp(tapped, slots)
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed[0]), seed[1]), len(outputs))
        pairs = zip(keys, outputs, strict=True)
        return pull([_direction(key, y, self.with_spread) for key, y in pairs])[0]

    def _probed(self, slots: dict[str, jax.Array], info: SiteInfo) -> Multiply | None:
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
                return probed(functools.partial(_effects, axes), y, errors, slot)

            return tap(product.native(), slots[info.name][info.layer])

        return multiply
