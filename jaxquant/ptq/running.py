"""Runs a function natively over batches, and lets a caller look at each site's operands."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._util import progress
from jaxquant.backends.devices import default_platform
from jaxquant.interpreter import Multiply, Product, SiteInfo, Value, interpret, staged
from jaxquant.plan import Plan
from jaxquant.ptq import masks
from jaxquant.replace.diagnostics import warn_of_idle_patterns
from jaxquant.replace.layers import by_layer
from jaxquant.replace.policy import decide, where
from jaxquant.replace.replacer import Replacer
from jaxquant.schemes.quantized import QuantizedScheme
from jaxquant.tracking.arguments import Keeping
from jaxquant.tracking.leaves import is_array

Batch = tuple[Any, ...]
Layer = tuple[int, ...]

# Devices, and independent sites on one device, may call back at the same time.
_RECEIVING = threading.Lock()


def compiled(fn: Callable[..., Any]) -> Any:
    """`jax.jit`, with all but arrays static. A function that `fn` interprets donates nothing."""
    return staged(fn, lambda traced, args, kwargs: traced(*args, **kwargs))


def seeded_replacer(plan: Plan, seed: int = 0) -> Replacer:
    """The decorator's handler, with a fixed key if the plan rounds stochastically."""
    return Replacer(plan, key=jax.random.key(seed) if plan.stochastic else None)


def signature(tree: Any) -> Any:
    """What must be equal for one trace to serve two calls whose leaves are all still alive."""
    leaves, structure = jax.tree.flatten(tree)
    plain = (bool, int, float, str)
    return structure, *(
        jax.typeof(x) if is_array(x) else repr(x) if type(x) in plain else id(x) for x in leaves
    )


def each_batch(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, checked as they come."""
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


def gathered(x: jax.Array) -> jax.Array:
    """`x` with no explicit sharding."""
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


# Is traced at each quantized site. It may `send` statistics, and says whether it did.
Look = Callable[[SiteInfo, Product, QuantizedScheme], bool]


class _Observer:
    """A `Handler` that changes no result, and notes where operands are not finite."""

    def __init__(self, plan: Plan, look: Look, masked: bool) -> None:
        self.plan, self.look, self.masked = plan, look, masked
        self.positions: dict[Any, int] = {}
        self.spoiled: dict[tuple[Any, ...], str] = {}

    def __call__(self, info: SiteInfo) -> Multiply | None:
        config, _ = decide(self.plan, info)
        scheme = config and config.scheme(default_platform())
        if not isinstance(scheme, QuantizedScheme):
            return None
        return functools.partial(self._multiply, info, scheme)

    def _multiply(self, info: SiteInfo, scheme: QuantizedScheme, product: Product) -> jax.Array:
        product = masks.by_whole_windows(info, product) if self.masked else product
        base = product.base
        whole = unsharded(masks.without_padding(info, base) if self.masked else base)
        if all(x.size for x in whole.arrays) and self.look(info, whole, scheme):
            own = self.positions.setdefault(info.name, len(self.positions))
            outer = self.positions.setdefault(id(info.loops[0]), own) if info.loops else own
            finite = [jnp.isfinite(x).all() for x in whole.arrays]
            send(functools.partial(self._check, info, outer, own), info.layer, *finite)
        return product.native()

    def _check(self, info: SiteInfo, outer: int, own: int, layer: Layer, *finite: Any) -> None:
        if not all(finite):
            side = 1 if finite[0] else 0
            operand = "weight" if info.weights[side] else ("lhs", "rhs")[side]
            within = f", in layer {', '.join(map(str, layer))}" if layer else ""
            self.spoiled[outer, layer, own] = f"the {operand} of {where(info)}{within}"


def observing(
    fn: Callable[..., Any],
    plan: Plan,
    look: Look,
    title: str,
    shown: bool,
    warn: bool = False,
    leaving: Any = None,
    mask: masks.Mask | None = None,
) -> Callable[[Any, Iterable[Batch]], None]:
    """Gives a function that runs `fn` natively on params and batches, and shows `look` the sites.

    Weights come with their access paths, and activations are zero where `mask` is false. `leaving`
    is shown the caches that `fn` writes, as in `Keeping`. The progress bar has a `title`, if it is
    `shown`. With `warn`, patterns that match nothing are warned of.

    It raises `ValueError`, naming the first site whose operand is not finite.
    """
    observer = _Observer(plan, look, mask is not None)

    def run(*args: Any) -> None:
        listing = Replacer(plan)

        def handler(info: SiteInfo) -> Multiply | None:
            listing(info)
            return observer(info)

        layered, keeping = by_layer(plan, handler), Keeping(leaving=leaving)
        interpret(fn, args, {}, layered, plan.weights, follow_weights=True, keeping=keeping)
        if warn:
            warn_of_idle_patterns(listing.plan, listing.sites)

    step = compiled(
        lambda params, keep, batch: masks.following(functools.partial(run, params), keep, batch)
    )

    def observe(params: Any, batches: Iterable[Batch]) -> None:
        total = len(batches) if isinstance(batches, Sized) else None
        with progress.bar(title, total, shown) as done:
            for number, batch in enumerate(each_batch(batches)):
                keep = masks.mask_of(mask, batch)
                try:
                    step(params, keep, batch)
                except (TypeError, ValueError) as error:
                    error.add_note(f"This was in fn(params, *batch), for batch {number}.")
                    raise
                jax.effects_barrier()
                if observer.spoiled:
                    raise ValueError(
                        f"Batch {number} gives NaN or infinity in "
                        f"{observer.spoiled[min(observer.spoiled)]}. Statistics need finite "
                        "values: fix the data or the model, or leave that batch out."
                    )
                done()

    return observe
