"""`with_precision`, the decorator, and `contractions`, which lists what it would replace."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax

from jaxquant._util.warnings import brief
from jaxquant.backends import Selector
from jaxquant.backends.devices import default_target
from jaxquant.formats.qarray import QArray, with_static
from jaxquant.interpreter import interpret, staged, trace_only
from jaxquant.jaxprs import compat
from jaxquant.plan import CACHE, Plan, Precision
from jaxquant.replace import fusion, x64
from jaxquant.replace.diagnostics import warn_if_idle, warn_of_idle_patterns
from jaxquant.replace.layers import by_layer
from jaxquant.replace.replacer import Replacer
from jaxquant.schemes import family
from jaxquant.sites import Sites
from jaxquant.tracking.arguments import Argument, Keeping
from jaxquant.tracking.leaves import is_array

F = TypeVar("F", bound=Callable[..., Any])

_KEY = "rounding_key"
# The attribute that holds a decorated function's id and its original. `functools.wraps` copies it
# to any further wrapper, which is then known by its different id.
_ORIGINAL = "_jaxquant_original"


def with_precision(precision: Precision, **options: Any) -> Callable[[F], F]:
    """Returns a decorator that replaces a function's contractions.

    The decorated function is compiled, as by `jax.jit`: arrays are traced, other arguments are
    static, and what it reads from its closure is fixed when it is traced. If the plan rounds
    stochastically, it takes a JAX random key as the extra keyword argument `rounding_key`.

    Args:
        precision: A spec such as "int8" or "ozaki", a `Format`, a `ContractionPrecision`, a dict
            from globs on a site's path to any of these, or a `Plan`.
        **options: Those of `Plan`.

    Example:
        >>> import jax.numpy as jnp
        >>> @with_precision("int2")
        ... def predict(w, x):
        ...     return x @ w
        >>> float(predict(jnp.array([1.0, 0.75]), jnp.array([2.0, 2.0])))  # 0.75 rounds to 1
        4.0
    """
    if callable(precision) and not isinstance(precision, type):
        raise TypeError(
            "with_precision takes a precision first, and then the function: write "
            "@jq.with_precision('int8'), or jq.with_precision('int8')(fn)."
        )
    plan = Plan(precision).replace(**options)

    emulates = _emulates(plan)
    rounds_backward = any(family(p).rounds for _, pair in plan.backward for p in pair)

    def decorator(fn: F) -> F:
        if not callable(fn):
            raise TypeError(
                f"Expected a function to decorate, but got {brief(fn)}. Decorate first, and then "
                "call: jq.with_precision('int8')(fn)(params, x)."
            )
        decorated = _replacing(fn, plan, keeps_codes=False)
        if emulates or rounds_backward:
            lean = _replacing(fn, plan, keeps_codes=True) if rounds_backward else None
            decorated = _Dispatcher(decorated, lean or decorated, emulates)
        setattr(decorated, _ORIGINAL, (id(decorated), fn))
        return cast(F, decorated)

    return decorator


class _Dispatcher:
    """A decorated function that checks each call, and picks a compiled variant, before JAX sees it.

    `lean` is `plain`, but saves activations for the backward pass as codes. If it `emulates`, it
    refuses float64 data that JAX would cut to float32.

    `trace` and `lower` must stay methods. `jax.grad` and its like copy a function's attributes to
    their results, whose `lower` would then compile this function and not its gradient.
    """

    def __init__(self, plain: Any, lean: Any, emulates: bool) -> None:
        functools.update_wrapper(self, plain, updated=())
        self._plain, self._lean, self._emulates = plain, lean, emulates

    def _chosen(self, arguments: Any) -> Any:
        if self._emulates:
            x64.check_arguments(arguments)
        # Codes are rounded for the backward product, so they serve one reverse pass and no other.
        lean = self._lean is self._plain or compat.derivatives_being_taken() in ([], ["reverse"])
        return self._lean if lean else self._plain

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._chosen((args, kwargs))(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_lean"), name)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._chosen((args, kwargs)).trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).lower()


def _emulates(plan: Plan) -> bool:
    return any(family(p).emulates for _, p in plan.rules)


def _interpret(plan: Plan, replacer: Replacer, fn: Any, args: Any, kwargs: Any) -> Any:
    def entering(argument: Argument) -> QArray:
        q, entry = argument.leaf, plan.statics.get(CACHE + argument.key)
        fitted = entry and not q.given and not q.format.row_local
        return with_static(q, entry.static.lhs) if entry and fitted else q

    options: dict[str, Any] = {"keeping": Keeping(plan.keep_quantized, entering)}
    if Selector(plan.backend, default_target()).attends:
        options["fusing"] = functools.partial(fusion.fused, report=replacer.attended)
    if _emulates(plan):
        options["inspecting"] = x64.check_constants
    return interpret(fn, args, kwargs, by_layer(plan, replacer), plan.weights, **options)


def _replacing(fn: Callable[..., Any], plan: Plan, keeps_codes: bool) -> Any:
    def body(traced: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs)
        if plan.stochastic and kwargs.get(_KEY) is None:
            raise TypeError(
                f"Stochastic rounding needs a random key: pass {_KEY}=key to the decorated "
                "function, with a new key on each call."
            )
        key = kwargs.pop(_KEY) if plan.stochastic else None
        replacer = Replacer(plan, key=key, keeps_codes=keeps_codes)
        result = _interpret(plan, replacer, traced, args, kwargs)
        warn_of_idle_patterns(replacer.plan, replacer.sites)
        warn_if_idle(replacer.plan, replacer.sites, fn, replacer.replaced)
        return result

    return staged(fn, body)


def plan_for(fn: Any, precision: Any, *arguments: Any) -> Plan:
    """The plan of a call such as `contractions(fn, precision, ...)`, if its order is right."""
    order = "The function comes first, then the precision, then the function's own arguments"
    if not callable(fn):
        raise TypeError(f"Expected a function, but got {brief(fn)}. {order}.")
    if any(is_array(leaf) for leaf in jax.tree.leaves(precision)):
        raise TypeError(f"Expected a precision such as 'int8', but got arrays. {order}.")
    plan = Plan(precision)
    if _emulates(plan):
        x64.check_arguments(arguments)
    return plan


def undecorated(fn: F) -> F:
    """What `with_precision` was applied to, if `fn` is its result, and else `fn`."""
    owner, original = getattr(fn, _ORIGINAL, (None, None))
    return cast(F, original) if owner == id(fn) else fn


def contractions(
    fn: Callable[..., Any], precision: Precision, /, *args: Any, **kwargs: Any
) -> Sites:
    """Lists what `with_precision(precision)` does to a call of `fn`, by tracing alone.

    Arrays may be given as `jax.ShapeDtypeStruct`s. To see the sites in derivative rules, list
    `jax.grad(fn)`. Options such as `weights` go in a `Plan`: keywords here are passed to `fn`.

    Example:
        >>> import jax.numpy as jnp
        >>> def model(params, x):
        ...     return x @ params["hidden"] @ params["head"]
        >>> params = {"hidden": jnp.ones((4, 8)), "head": jnp.ones((8, 2))}
        >>> for site in contractions(model, {"*head": "native", "*": "int8"}, params, jnp.ones(4)):
        ...     print(site.path, site.precision, site.flops, site.reason)
        :hidden int8 64 None
        :head native 32 the plan says native
    """
    plan = plan_for(fn, precision)
    shardings = [getattr(x, "sharding", None) for x in jax.tree.leaves((args, kwargs))]
    partitioned = jax.sharding.get_abstract_mesh().size > 1 or any(
        isinstance(s, jax.sharding.Sharding) and s.num_devices > 1 for s in shardings
    )
    target = default_target(partitioned)
    replacer = Replacer(plan, listing=target)
    body = functools.partial(_interpret, plan, replacer)
    trace_only(fn, body, *args, **kwargs)
    for error in replacer.refusals.values():
        raise error
    warn_of_idle_patterns(replacer.plan, replacer.sites)
    return Sites(replacer.sites)
