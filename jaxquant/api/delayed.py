"""Delayed scaling: each tensor is rounded with a scale from its maxima in earlier steps.

This is the usual recipe for training in fp8. A site has three tensors: its lhs, its rhs and the
gradient of its result. Each is rounded once, with one scale, and the three products share them.
The gradient's maximum exists only in the backward pass, so all three leave as the gradient of an
extra argument, which the caller never sees.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._util.types import PyTree, Shape
from jaxquant._util.warnings import brief, some, warn
from jaxquant.formats import Format, Grid, Scale, Vectors, codec
from jaxquant.formats.grid import checked
from jaxquant.formats.static import Static
from jaxquant.interpreter import Multiply, Product, SiteInfo, Value, interpret, staged, trace_only
from jaxquant.plan import Plan, Precision
from jaxquant.precision import NATIVE, ContractionPrecision
from jaxquant.replace import primitive
from jaxquant.replace.diagnostics import warn_of_idle_patterns
from jaxquant.replace.policy import decide, where
from jaxquant.replace.replacer import Replacer
from jaxquant.schemes import family
from jaxquant.schemes.quantized import QuantizedScheme
from jaxquant.transform import plan_for, undecorated

History = dict[str, jax.Array]

_PER_TENSOR = Scale((None, None))
_GRADIENT = 2  # The lhs is tensor 0, and the rhs tensor 1.


class _Scaled(NamedTuple):
    """A tensor's codes and scale; or the tensor itself and 1, if it has no format."""

    codes: jax.Array
    scale: jax.Array


@dataclasses.dataclass(frozen=True)
class _Scaling:
    """What is fixed about one site. `config` gives its backend, and `margin` is `DelayedScaling`'s.

    `formats` are those of the lhs and the rhs, and then of the gradient where it gives each one's.
    """

    config: primitive.SiteConfig
    formats: tuple[Format | None, ...]
    margin: float

    def round(self, x: jax.Array, format: Format | None, past: jax.Array) -> _Scaled:
        if format is None:
            return _Scaled(x, jnp.float32(1))
        # Only a tensor with no history waits for its own maximum.
        size = lax.cond(past > 0, lambda: past, lambda: _maximum(x)) * 2.0**self.margin
        scale = codec.grid_for_range(format, -size, size).scale
        matrix = x[None, None]
        codes = codec.encode(matrix, format, checked(Grid(scale), format, matrix.shape))[0, 0]
        # Saturation must not hide an overflow from a check of the gradients.
        return _Scaled(codes, jnp.where(jnp.isfinite(_maximum(x)), scale, jnp.nan))

    def multiply(
        self, fn: Callable[..., jax.Array], pair: Sequence[tuple[_Scaled, Format | None]]
    ) -> jax.Array:
        """`fn` holds one product, whose lhs and rhs are its two arguments."""
        formats = pair[0][1], pair[1][1]
        levels = [
            f.scalar.decode(x.codes, jnp.float32) if f else x.codes.astype(jnp.float32)
            for x, f in pair
        ]
        config = dataclasses.replace(self.config, adapted=QuantizedScheme(formats))
        units = Static(*(Grid(jnp.float32(1)) if f else None for f in formats))
        y = primitive.replacing(fn, levels, config, static=units) if any(formats) else fn(*levels)
        return y * pair[0][0].scale * pair[1][0].scale


def _maximum(x: jax.Array) -> jax.Array:
    # A float maximum may drop a NaN, but not an infinity.
    return jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)).max(initial=0).astype(jnp.float32)


def _product(site: _Scaling, product: Product, past: jax.Array, probe: jax.Array) -> jax.Array:
    """A product with delayed scales. Its gradient for `probe` is the three tensors' maxima."""
    params = {**product.params, "precision": None, "preferred_element_type": jnp.dtype("float32")}
    types, dtype = [jax.typeof(x) for x in product.arrays], product.contraction.dtype
    wide = [aval.update(dtype=jnp.dtype("float32"), weak_type=False) for aval in types]

    def native(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return Product(Value(lhs), Value(rhs), params).native()

    def forward(arrays: Sequence[jax.Array], past: jax.Array, probe: jax.Array) -> PyTree:
        rounded = [site.round(x, site.formats[i], past[i]) for i, x in enumerate(arrays)]
        result = site.multiply(native, list(zip(rounded, site.formats, strict=False)))
        return result.astype(dtype), (rounded, past, [*map(_maximum, arrays)])

    def backward(saved: PyTree, gradient: jax.Array) -> tuple[PyTree, None, jax.Array]:
        rounded, past, maxima = saved
        formats = site.formats[_GRADIENT:]
        own = {f: site.round(gradient, f, past[_GRADIENT]) for f in dict.fromkeys(formats)}
        gradients = tuple(
            site.multiply(
                functools.partial(primitive.rules.pulled_back, native, side, wide[side]),
                [(own[f], f), (rounded[1 - side], site.formats[1 - side])],
            ).astype(types[side].dtype)
            for side, f in enumerate(formats)
        )
        return gradients, None, jnp.stack([*maxima, _maximum(gradient)])

    function = jax.custom_vjp(lambda *args: forward(*args)[0])
    function.defvjp(forward, backward)
    return function(product.arrays, past, probe)


def _per_tensor(format: Format | None, p: ContractionPrecision, info: SiteInfo) -> Format | None:
    if p == NATIVE or (format is None and family(p).rounds):
        return None
    if (
        format is None
        or format.scale not in (Scale(), _PER_TENSOR)
        or len(format.blocks) > 1
        or isinstance(format.element, Vectors)
        or (p.smooth or p.rotate or p.random)
    ):
        raise ValueError(
            f"Delayed scaling gives each tensor one scale and nothing else, but {where(info)} "
            f"has {p}. Use a spec such as fp8, fp8_e5m2 or int8, or with_precision."
        )
    return dataclasses.replace(format, scale=_PER_TENSOR)


def _is_rounded(plan: Plan, info: SiteInfo) -> bool:
    config, _ = decide(plan, info)
    return config is not None and family(config.forward).rounds


def _scaling(plan: Plan, info: SiteInfo, margin: float) -> _Scaling | None:
    """A site's `_Scaling`; None if it is not rounded, or if no history can reach it."""
    closed = info.in_custom_rule or info.manual or any(info.prepared) or "ragged" in info.primitive
    if closed or not _is_rounded(plan, info):
        return None
    config: Any = decide(plan, info)[0]
    forward = [(config.forward.formats[not w], config.forward) for w in info.weights]
    pulls = [config.backward[w] for w in info.weights]
    backward = [(p.gradients or p.formats[1], p) for p in pulls]
    reused = tuple(format or Format.parse("f32") for format in config.forward.formats)
    if any(p.gradients and p.formats != reused for p in pulls):
        raise ValueError(
            f"Delayed scaling reuses the forward codes, so the backward spec of {where(info)} "
            "can name only g=FORMAT. Drop its w= and a=, or use with_precision."
        )
    formats = tuple(_per_tensor(format, p, info) for format, p in forward + backward)
    return _Scaling(dataclasses.replace(config, backward=(NATIVE, NATIVE)), formats, margin)


class DelayedScaling:
    """`jax.value_and_grad` of a loss whose products take their scales from earlier steps.

    Each tensor's scale comes from the largest magnitude that it had in the last `length` steps,
    and values beyond it saturate. In its first step, a tensor uses its own maximum.

    Args:
        loss: The function, decorated or not.
        precision: As for `with_precision`. Each format gets one scale for the whole tensor.
            `backward` names the format of the gradients; the usual recipe is
            `Plan("fp8", backward="g=fp8_e5m2")`.
        length: How many steps the history holds.
        margin: Scales are 2**margin times what the history needs, which leaves room to grow.
        argnums: As for `jax.value_and_grad`.
        has_aux: The same.

    Example:
        >>> loss = lambda params, x: (x @ params["w"]).sum()
        >>> params, x = {"w": jnp.full((4, 2), 0.5)}, jnp.full((3, 4), 2.0)
        >>> scaling = DelayedScaling(loss, Plan("fp8", backward="fp8_e5m2"), length=2)
        >>> history = scaling.init(params, x)
        >>> (value, gradient), history = scaling.value_and_grad(history, params, x)
        >>> history[":w"].tolist()  # newest first: the maxima of the lhs, the rhs and the gradient
        [[2.0, 0.5, 1.0], [0.0, 0.0, 0.0]]
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        precision: Precision,
        *,
        length: int = 16,
        margin: float = 0,
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
    ) -> None:
        self._plan, self._loss = plan_for(loss, precision), undecorated(loss)
        if not isinstance(length, numbers.Integral) or length < 1:
            raise ValueError(f"length must be a number of steps, 1 or more, but got {length!r}.")
        if not isinstance(margin, numbers.Real) or not 0 <= margin <= 32:
            raise ValueError(f"margin is a number of bits, from 0 to 32, but got {margin!r}.")
        if self._plan.statics:
            raise ValueError(
                "This plan has static scales, which delayed scaling would replace. Pass the plan "
                "as it was before calibration."
            )
        self._length: int = int(length)
        self._margin: float = float(margin)
        self._argnums: int | Sequence[int] = argnums
        self._has_aux: bool = has_aux
        self._compiled: Any = staged(self._step, lambda fn, args, kwargs: fn(*args, **kwargs))

    def _survey(self, args: PyTree, kwargs: PyTree) -> tuple[list[Any], dict[str, SiteInfo]]:
        """All sites, and by name those that have a history."""
        sites: list[SiteInfo] = []
        body = functools.partial(interpret, handler=sites.append, weights=self._plan.weights)
        trace_only(self._loss, body, *args, **kwargs)
        return sites, {s.name: s for s in sites if _scaling(self._plan, s, self._margin)}

    def init(self, /, *args: Any, **kwargs: Any) -> History:
        """An empty history for a loss with these arguments, which may be `ShapeDtypeStruct`s.

        It is a dict from site names to arrays of shape (length, ..., 3), with one more axis for
        each scan over layers. Keep it with the optimizer's state.
        """
        sites, delayed = self._survey(args, kwargs)
        warn_of_idle_patterns(self._plan, sites)
        if rest := [s.name for s in sites if s.name not in delayed and _is_rounded(self._plan, s)]:
            warn(
                f"The sites {some(rest)} fit their scales at each step. No history "
                "reaches a ragged product, a prepared weight, a shard_map or a function with "
                "custom derivative rules."
            )
        elif not delayed:
            warn("No site is quantized, so the history is empty. jq.contractions lists every site.")
        return {n: jnp.zeros((self._length, *s.layers, 3), jnp.float32) for n, s in delayed.items()}

    def value_and_grad(
        self, history: History, /, *args: Any, **kwargs: Any
    ) -> tuple[PyTree, History]:
        """Returns what `jax.value_and_grad(loss)` does, and the history with this step in it.

        A maximum that is not finite makes the gradients NaN, and is left out of the history.
        """
        return self._compiled(history, *args, **kwargs)

    def _step(self, history: History, /, *args: Any, **kwargs: Any) -> tuple[PyTree, History]:
        _, delayed = self._survey(args, kwargs)
        _check(history, {name: (self._length, *found.layers, 3) for name, found in delayed.items()})
        probes = {
            name: jnp.zeros((*(loop.length for loop in found.loops), 3), jnp.float32)
            for name, found in delayed.items()
        }

        def loss(probes: History, *args: PyTree) -> PyTree:
            def handler(info: SiteInfo) -> Multiply | None:
                if (site := _scaling(self._plan, info, self._margin)) is None:
                    return Replacer(self._plan)(info)
                past = history[info.name].max(0)[info.layer]
                probe = probes[info.name][tuple(loop.index for loop in info.loops)]
                multiply = functools.partial(_product, site, past=past, probe=probe)
                return functools.partial(Product.with_native_update, multiply=multiply)

            return interpret(self._loss, args, kwargs, handler, self._plan.weights)

        single = isinstance(self._argnums, int)
        chosen: Any = (self._argnums,) if single else self._argnums
        argnums = (0, *(n + 1 if n >= 0 else n for n in chosen))
        differentiated = jax.value_and_grad(loss, argnums, self._has_aux)
        value, (maxima, *gradients) = differentiated(probes, *args)
        new = {}
        for name, found in delayed.items():
            pooled = tuple(i for i, loop in enumerate(found.loops) if not loop.over_weights)
            newest = maxima[name].max(pooled, initial=0)
            rolled = jnp.concatenate([newest[None], history[name][:-1]])
            new[name] = jnp.where(jnp.isfinite(newest), rolled, history[name])
        return (value, gradients[0] if single else tuple(gradients)), new


def _check(history: object, shapes: dict[str, Shape]) -> None:
    remedy = "Pass what init gave for this loss first, and then the loss's own arguments."
    if not isinstance(history, Mapping):
        raise TypeError(f"Expected a history, but got {brief(history)}. {remedy}")
    given = {name: getattr(x, "shape", None) for name, x in history.items()}
    if wrong := sorted(n for n in given.keys() | shapes if given.get(n) != shapes.get(n)):
        raise ValueError(f"The history does not fit the loss at {some(wrong)}. {remedy}")
