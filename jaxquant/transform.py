"""The decorator, and the listing of what it does."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from jaxquant.backends.devices import default_target
from jaxquant.formats.qarray import QArray, with_static
from jaxquant.interpreter import compat, interpret, staged, trace_only
from jaxquant.interpreter.function import Argument
from jaxquant.interpreter.leaves import is_array, is_prepared
from jaxquant.layers import by_layer
from jaxquant.narrowing import Watched
from jaxquant.notices import brief, warn
from jaxquant.plan import CACHE, Plan, Precision
from jaxquant.replacer import Replacer
from jaxquant.schemes import family
from jaxquant.sites import Site, Sites

F = TypeVar("F", bound=Callable[..., Any])

_KEY = "rounding_key"
# Holds a decorated function's id and its original. `functools.wraps` copies attributes to further
# wrappers, which the id tells uneven.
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

    backward = [p for _, pair in plan.backward for p in pair]
    stochastic = any(p.stochastic for p in (*dict(plan.rules).values(), *backward))

    def decorator(fn: F) -> F:
        if not callable(fn):
            raise TypeError(
                f"Expected a function to decorate, but got {brief(fn)}. Decorate first, and then "
                "call: jq.with_precision('int8')(fn)(params, x)."
            )
        decorated = decorate(fn)
        if any(family(p).emulates for _, p in plan.rules):
            decorated = cast(F, Watched(decorated))
        setattr(decorated, _ORIGINAL, (id(decorated), fn))
        return decorated

    def decorate(fn: F) -> F:
        plain = _replacing(fn, plan, stochastic, keeps_codes=False)
        if not any(family(p).rounds for p in backward):
            return plain
        lean = _replacing(fn, plan, stochastic, keeps_codes=True)

        @functools.wraps(fn, updated=())
        def either(*args: Any, **kwargs: Any) -> Any:
            return (plain if compat.derivatives_being_taken() > 1 else lean)(*args, **kwargs)

        vars(either).update(trace=lean.trace, lower=lean.lower)
        return cast(F, either)

    return decorator


def _interpret(plan: Plan, replacer: Replacer, fn: Any, args: Any, kwargs: Any) -> Any:
    def entering(argument: Argument) -> QArray:
        q, entry = argument.leaf, plan.statics.get(CACHE + argument.key)
        fitted = entry and not q.given and not q.format.row_local
        return with_static(q, entry.static.lhs) if entry and fitted else q

    options: dict[str, Any] = {"keep_quantized": plan.keep_quantized, "entering": entering}
    return interpret(fn, args, kwargs, by_layer(plan, replacer), plan.weights, **options)


def _replacing(fn: Callable[..., Any], plan: Plan, stochastic: bool, keeps_codes: bool) -> Any:
    def body(traced: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs)
        if stochastic and _KEY not in kwargs:
            raise TypeError(
                f"Stochastic rounding needs a random key: pass {_KEY}=key to the decorated "
                "function, with a new key on each call."
            )
        key = kwargs.pop(_KEY) if stochastic else None
        if stochastic and key is None:
            warn(f"{_KEY} is None, so this call rounds to nearest. Pass a jax.random.key.")
        replacer = Replacer(plan, key=key, keeps_codes=keeps_codes)
        result = _interpret(plan, replacer, traced, args, kwargs)
        replacer.warn_of_rounding_again()
        replacer.warn_of_idle_patterns()
        replacer.warn_if_idle(fn)
        warn_of_mistaken_weights(plan, replacer.sites, args, kwargs)
        return result

    return staged(fn, body)


def plan_for(fn: Any, precision: Any) -> Plan:
    """The plan of a call such as `contractions(fn, precision, ...)`, if its order is right."""
    order = "The function comes first, then the precision, then the function's own arguments"
    if not callable(fn):
        raise TypeError(f"Expected a function, but got {brief(fn)}. {order}.")
    if any(is_array(leaf) for leaf in jax.tree.leaves(precision)):
        raise TypeError(f"Expected a precision such as 'int8', but got arrays. {order}.")
    return Plan(precision)


def undecorated(fn: F) -> F:
    """What `with_precision` was applied to, if `fn` is its result, and else `fn`."""
    owner, original = getattr(fn, _ORIGINAL, (None, None))
    return cast(F, original) if owner == id(fn) else fn


def warn_of_mistaken_weights(
    plan: Plan, sites: Sequence[Site], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Warns where `plan.weights` seems to miss the weights, or to name the input."""
    uneven = [site for site in sites if len(set(site.precision.formats)) > 1]
    passed = {*range(-len(args), len(args)), *kwargs}
    absent = [name for name in plan.weights if name not in passed]
    # The default also serves a function with no arguments, or with weights in its closure.
    by_default = plan.weights == (0,) and not (uneven and not any(any(s.weights) for s in sites))
    if absent and not by_default:
        warn(
            f"The plan's weights are in argument {absent[0]!r}, but this call has {len(args)} "
            f"positional arguments and the keywords {list(kwargs)}, so they count as activations. "
            "Set weights= to the position or the keyword by which they are passed."
        )
    elif uneven and plan.weights == (0,) and args and all(all(s.weights) for s in uneven):
        warn(
            f"Both operands count as weights at every site of {uneven[0].precision}, so both get "
            "the weights' format. If the function holds its weights and takes its input first, as "
            "an Equinox or NNX model does, decorate `lambda model, x: model(x)` or pass "
            "weights=None."
        )
    elif uneven and plan.weights == (0,) and (model := _likelier_weights(uneven, args, kwargs)):
        warn(
            f"Argument 0 is taken for the weights, but it looks like an input, and argument "
            f"{model} like the model. So {uneven[0].precision} rounds the wrong operands. Pass "
            f"weights={model}."
        )


def _likelier_weights(sites: Sequence[Site], args: Any, kwargs: Any) -> str | None:
    """An argument that is a tree of matrices, if argument 0 is an array that is used as inputs are.

    That is, it is multiplied only from the left or as a vector, if at all.
    """

    def is_matrix(x: Any) -> bool:
        floats = is_prepared(x) or (is_array(x) and jnp.issubdtype(x.dtype, jnp.floating))
        return floats and len(x.shape) > 1

    if not args or not is_array(args[0]):
        return None
    if any(s.weights == (False, True) and len(s.rhs_shape or ()) > 1 for s in sites):
        return None
    for name, tree in (*enumerate(args), *kwargs.items()):
        leaves = jax.tree.leaves(tree, is_prepared)
        if any(is_matrix(x) and x is not tree for x in leaves):
            return None if any(map(is_prepared, leaves)) else repr(name)
    return None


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
    replacer.warn_of_idle_patterns()
    warn_of_mistaken_weights(plan, replacer.sites, args, kwargs)
    return Sites(replacer.sites)
