"""Runs a function natively over batches, and lets a caller look at each site's operands."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._util import progress
from jaxquant.backends.devices import default_platform
from jaxquant.interpreter import (
    Access,
    Handler,
    Multiply,
    Product,
    SiteInfo,
    Value,
    interpret,
    staged,
    trace_only,
)
from jaxquant.plan import Plan, Precision, SiteStatic
from jaxquant.ptq import masks
from jaxquant.replace.diagnostics import warn_of_idle_patterns
from jaxquant.replace.layers import by_layer
from jaxquant.replace.policy import decide, where
from jaxquant.replace.replacer import Replacer
from jaxquant.schemes.quantized import QuantizedScheme
from jaxquant.tracking.leaves import is_array
from jaxquant.transform import plan_for, undecorated

Batch = tuple[Any, ...]
Layer = tuple[int, ...]
# A hook traced at each quantized site. It may `send` statistics, and returns whether it did.
Look = Callable[[SiteInfo, Product, QuantizedScheme], bool]

# Devices, and independent sites on one device, may call back at the same time.
_RECEIVING = threading.Lock()


class Model(NamedTuple):
    """What a workflow runs: a function with no decorator, and the plan that it will be given.

    `mask` is as in `calibrate`. If `shown`, each pass over batches has a progress bar.
    """

    fn: Callable[..., Any]
    plan: Plan
    mask: masks.Mask | None = None
    shown: bool = False

    @classmethod
    def of(cls, fn: Callable[..., Any], precision: Precision, *options: Any, on: Any = ()) -> Self:
        """Builds a model from a workflow's arguments. `on` is data that Ozaki needs unrounded."""
        return cls(undecorated(fn), plan_for(fn, precision, on), *options)

    def with_statics(self, statics: Mapping[str, SiteStatic]) -> Self:
        return self._replace(plan=self.plan.with_statics(statics))

    def run(self, handler: Handler, args: Sequence[Any], kwargs: Any = None, **options: Any) -> Any:
        """`interpret`, with a site of its own for each layer that the plan singles out."""
        handler = by_layer(self.plan, handler)
        return interpret(self.fn, args, kwargs or {}, handler, self.plan.weights, **options)

    def native(self, *args: Any) -> Any:
        return self.run(lambda _: None, args)

    def replaced(self, *args: Any) -> Any:
        """Runs `fn` under the plan, as the decorator would."""
        return self.run(seeded_replacer(self.plan), args)

    def survey(
        self, args: Sequence[Any], kwargs: Any = None, see: Any = None, **options: Any
    ) -> list[SiteInfo]:
        """Lists the sites by tracing. Calls any `see(info, product)` at each, with access paths."""
        sites: list[SiteInfo] = []

        def multiply(info: SiteInfo, product: Product) -> jax.Array:
            see(info, product)
            return product.native()

        def handler(info: SiteInfo) -> Multiply | None:
            sites.append(info)
            return see and functools.partial(multiply, info)

        def body(fn: Callable[..., Any], *call: Any) -> Any:
            return self._replace(fn=fn).run(handler, *call, follow_weights=bool(see), **options)

        trace_only(self.fn, body, *args, **kwargs or {})
        return sites

    def calls(self, batches: Iterable[Batch], title: str = "") -> Iterator[tuple[Any, Batch]]:
        """Yields `(mask(*batch) or None, batch)`. A progress bar is shown only with a `title`."""
        total = len(batches) if isinstance(batches, Sized) else None
        with progress.bar(title, total, self.shown and bool(title)) as done:
            for batch in each_batch(batches):
                yield masks.mask_of(self.mask, batch), batch
                done()


def compiled(fn: Callable[..., Any]) -> Any:
    """`jax.jit`, with all but arrays static. A function that `fn` interprets donates nothing."""
    return staged(fn, lambda traced, args, kwargs: traced(*args, **kwargs))


def seeded_replacer(plan: Plan, seed: int = 0) -> Replacer:
    """The decorator's handler, with a fixed key if the plan rounds stochastically."""
    return Replacer(plan, key=jax.random.key(seed) if plan.stochastic else None)


def signature(tree: Any) -> Any:
    """A cache key for a trace of `tree`. It holds ids, so the leaves must be kept alive."""
    leaves, structure = jax.tree.flatten(tree)
    plain = (bool, int, float, str)
    return structure, *(
        jax.typeof(x) if is_array(x) else repr(x) if type(x) in plain else id(x) for x in leaves
    )


def each_batch(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yields each batch as a tuple. Raises if one is malformed, or if there are none."""
    shape = "an iterable of tuples, each the arguments after params, such as [(x1,), (x2,)]"
    if is_array(batches) or isinstance(batches, Mapping) or not isinstance(batches, Iterable):
        raise TypeError(f"batches must be {shape}, but got {type(batches).__name__}.")
    number = -1
    for number, batch in enumerate(batches):
        if not isinstance(batch, (tuple, list)):
            raise TypeError(
                f"batches must be {shape}, but batch {number} is of type {type(batch).__name__}."
            )
        yield tuple(batch)
    if number < 0:
        raise ValueError("There are no batches. A generator is empty after its first use.")


def replayable(batches: Iterable[Batch]) -> Iterable[Batch]:
    """Batches that can be read several times. Only an iterator has to be kept in memory."""
    if not isinstance(batches, Iterator):
        return batches
    # A loader may fill the same buffer again for its next batch.
    own = functools.partial(jax.tree.map, lambda x: x.copy() if isinstance(x, np.ndarray) else x)
    return [own(batch) for batch in each_batch(batches)]


def send(receive: Callable[..., None], index: Iterable[Any], *values: Any) -> None:
    """Calls `receive(index, *values)` on the host each time this point runs, with NumPy values."""
    # `jax.enable_x64` does not reach the thread that calls back, so float64 travels as its bits.
    leaves, tree = jax.tree.flatten(values)
    double = [x.dtype == np.float64 for x in leaves]

    def arrive(index: Any, leaves: Any) -> None:
        pairs = zip(map(np.asarray, leaves), double, strict=True)
        restored = [x.view(np.float64)[..., 0] if wide else x for x, wide in pairs]
        with _RECEIVING:
            receive(tuple(int(np.asarray(i)) for i in index), *jax.tree.unflatten(tree, restored))

    pairs = zip(leaves, double, strict=True)
    sent = [lax.bitcast_convert_type(x, np.uint32) if wide else x for x, wide in pairs]
    jax.debug.callback(arrive, tuple(index), sent)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def probed(measure: Callable[..., Any], x: jax.Array, context: Any, slot: jax.Array) -> jax.Array:
    """Returns `x`. Backward, `slot` gets the cotangent `measure(context, x's cotangent)`."""
    return x


probed.defvjp(
    lambda measure, x, context, slot: (x, context),
    lambda measure, context, cotangent: (cotangent, None, measure(context, cotangent)),
)


def weight_accesses(product: Product) -> dict[int, Access]:
    """By side, the access paths of the whole matrices that a product's operands are cut from."""
    return {side: access for side in (0, 1) if (access := product.weight_access(side))}


def picks_of(access: Access) -> tuple[int | None, ...]:
    """The index that `access` takes on each stacked axis, or None where it is traced."""
    return tuple(i if isinstance(i, int) else None for i in access.indices)


def gathered(x: jax.Array) -> jax.Array:
    """Replicates `x` if it is sharded explicitly."""
    if not any(jax.typeof(x).sharding.spec):
        return x
    return jax.sharding.reshard(x, jax.typeof(x).sharding.update(spec=jax.P()))


def unsharded(product: Product) -> Product:
    """The same product without explicit shardings, so that its operands' axes can be merged."""
    lhs, rhs = (Value(gathered(x.array), x.access) for x in (product.lhs, product.rhs))
    return Product(lhs, rhs, {**product.params, "out_sharding": None})


def label(name: str, layer: Layer) -> str:
    """A site's name, with the iteration of any scans over layers."""
    return (name or "(unnamed)") + (f"[{','.join(map(str, layer))}]" if layer else "")


def observing(
    model: Model, look: Look, title: str, warn: bool = False, **options: Any
) -> Callable[[Any, Iterable[Batch]], None]:
    """Returns `observe(params, batches)`, which runs natively and calls `look` at quantized sites.

    Weights come with their access paths, and activations are zero where the mask is false. With
    `warn`, it warns of patterns that match no site. `options` are passed to `interpret`.

    It raises `ValueError`, naming the first site whose operand is not finite.
    """
    positions: dict[object, int] = {}
    spoiled: dict[tuple[int, Layer, int], str] = {}

    def check(info: SiteInfo, outer: int, own: int, layer: Layer, *finite: Any) -> None:
        if not all(finite):
            side = 1 if finite[0] else 0
            operand = "weight" if info.weights[side] else ("lhs", "rhs")[side]
            within = f", in layer {', '.join(map(str, layer))}" if layer else ""
            spoiled[outer, layer, own] = f"the {operand} of {where(info)}{within}"

    def multiply(info: SiteInfo, scheme: QuantizedScheme, product: Product) -> jax.Array:
        product = masks.by_whole_windows(info, product) if model.mask else product
        whole = unsharded(masks.without_padding(info, product.base) if model.mask else product.base)
        if all(x.size for x in whole.arrays) and look(info, whole, scheme):
            own = positions.setdefault(info.name, len(positions))
            outer = positions.setdefault(id(info.loops[0]), own) if info.loops else own
            finite = [jnp.isfinite(x).all() for x in whole.arrays]
            send(functools.partial(check, info, outer, own), info.layer, *finite)
        return product.native()

    def run(*args: Any) -> None:
        sites: list[Any] = []

        def handler(info: SiteInfo) -> Multiply | None:
            sites.append(info)
            config, _ = decide(model.plan, info)
            scheme = config and config.scheme(default_platform())
            if not isinstance(scheme, QuantizedScheme):
                return None
            return functools.partial(multiply, info, scheme)

        model.run(handler, args, follow_weights=True, **options)
        if warn:
            warn_of_idle_patterns(model.plan, sites)

    step = compiled(lambda params, *call: masks.following(functools.partial(run, params), *call))

    def observe(params: Any, batches: Iterable[Batch]) -> None:
        for number, call in enumerate(model.calls(batches, title)):
            try:
                step(params, *call)
            except (TypeError, ValueError) as error:
                error.add_note(f"This was in fn(params, *batch), for batch {number}.")
                raise
            jax.effects_barrier()
            if spoiled:
                raise ValueError(
                    f"Batch {number} gives NaN or infinity in {spoiled[min(spoiled)]}. Statistics "
                    "need finite values: fix the data or the model, or leave that batch out."
                )

    return observe
