"""Measures how much an error in each column of a site's activations would cost at the output.

Near the native output, a loss is `Δᵀ F Δ / 2`. A cotangent drawn with covariance `F` and carried
backward has, at each entry of an operand, a mean square that is the loss's curvature there.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._util import progress
from jaxquant.formats import transforms
from jaxquant.formats.rounding import widen
from jaxquant.interpreter import Multiply, Product, SiteInfo, Value, interpret
from jaxquant.plan import Plan
from jaxquant.ptq import losses, masks
from jaxquant.ptq.running import Batch, Layer, compiled, each_batch, gathered, send

# For each site's name and layer, the sum of the squared gradients in each of its K columns.
Curvatures = dict[str, dict[Layer, Any]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(report: Callable[..., None], x: jax.Array, layer: Any, probe: jax.Array) -> jax.Array:
    """`x`. A derivative with respect to `probe` calls `report(layer, cotangent)`."""
    return x


def _tap_backward(report: Callable[..., None], layer: Any, g: jax.Array) -> tuple[Any, ...]:
    report(layer, g)
    return g, None, None


_tap.defvjp(lambda report, x, layer, probe: (x, layer), _tap_backward)


def _cotangent(loss: str, key: jax.Array, y: jax.Array, keep: Any) -> jax.Array:
    noise = jax.random.normal(key, y.shape, widen(y).dtype)
    if loss == "kl":  # Its covariance is diag(p) − p pᵀ.
        losses.check_logits(y)
        p = jax.nn.softmax(widen(y))
        noise = jnp.sqrt(p) * noise
        noise -= p * noise.sum(-1, keepdims=True)
    return jnp.where(keep, noise, 0).astype(y.dtype)


def _floats(output: Any) -> list[jax.Array]:
    if floats := list(filter(losses.is_float, jax.tree.leaves(output))):
        return floats
    raise ValueError("The function returns no float array for loss= to judge. Leave that out.")


def curvatures(
    fn: Callable[..., Any],
    plan: Plan,
    params: Any,
    batches: Iterable[Batch],
    loss: str,
    shown: bool,
    mask: masks.Mask | None,
) -> Curvatures:
    """Of the sites with one weight, but for those in a custom rule or a `shard_map`."""
    sums: Curvatures = collections.defaultdict(lambda: collections.defaultdict(float))

    def receive(name: str, layer: Layer, norms: np.ndarray) -> None:
        sums[name][layer] += np.square(np.nan_to_num(norms, posinf=0), dtype=np.float64)

    def multiply(probe: jax.Array, info: SiteInfo, product: Product) -> jax.Array:
        side, contraction = info.weights.index(False), product.contraction

        def report(layer: Any, g: jax.Array) -> None:
            g = widen(contraction.matrix(gathered(g), side))
            unit = transforms.column_peaks(g, (0, 1))
            scaled = g / jnp.where(unit > 0, unit, 1)
            norms = unit.ravel() * jnp.sqrt(jnp.square(scaled).sum((0, 1)))
            send(functools.partial(receive, info.name), layer, norms)

        operands = [product.lhs, product.rhs]
        operands[side] = Value(_tap(report, product.arrays[side], info.layer, probe))
        return Product(operands[0], operands[1], product.params).native()

    def outputs(params: Any, batch: Batch, probe: jax.Array) -> list[jax.Array]:
        def handler(info: SiteInfo) -> Multiply | None:
            closed = info.obstacle or info.in_custom_rule or info.manual
            plain = not closed and sum(info.weights) == 1
            return functools.partial(multiply, probe, info) if plain else None

        return _floats(interpret(fn, (params, *batch), {}, handler, plan.weights))

    @compiled
    def step(params: Any, keep: Any, batch: Batch, key: jax.Array) -> None:
        ys, backward = jax.vjp(functools.partial(outputs, params, batch), jnp.zeros(()))
        keeps: Any = [True] * len(ys)
        if keep is not None:
            keeps = masks.following(
                lambda *batch: list(map(masks.kept, _floats(fn(params, *batch)))), keep, batch
            )
        keys = jax.random.split(key, len(ys))
        backward(list(map(functools.partial(_cotangent, loss), keys, ys, keeps)))

    total = len(batches) if isinstance(batches, Sized) else None
    with progress.bar("weighing", total, shown) as done:
        for number, batch in enumerate(each_batch(batches)):
            try:
                step(params, masks.mask_of(mask, batch), batch, jax.random.key(number))
            except (ValueError, NotImplementedError) as error:
                error.add_note("With loss=, calibrate differentiates the function in reverse mode.")
                raise
            jax.effects_barrier()
            done()
    return dict(sums)
