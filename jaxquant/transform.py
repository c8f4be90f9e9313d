"""The decorator, and the listing of what it does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax

from jaxquant.contraction import Target
from jaxquant.interpreter import compat, interpret, staged, trace_only
from jaxquant.plan import Plan, Precision
from jaxquant.precision import Kind
from jaxquant.replacer import Replacer
from jaxquant.sites import Sites

F = TypeVar("F", bound=Callable[..., Any])

_KEY = "rounding_key"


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
    if callable(precision):
        raise TypeError(
            "with_precision takes a precision first, and then the function: write "
            "@jq.with_precision('int8'), or jq.with_precision('int8')(fn)."
        )
    plan = Plan(precision).replace(**options)

    backward = [p for _, pair in plan.backward for p in pair]
    stochastic = any(p.stochastic for p in (*dict(plan.rules).values(), *backward))

    def decorator(fn: F) -> F:
        plain = _replacing(fn, plan, stochastic, keeps_codes=False)
        if not any(p.kind is Kind.QUANTIZE for p in backward):
            return plain
        lean = _replacing(fn, plan, stochastic, keeps_codes=True)

        @functools.wraps(fn, updated=())
        def either(*args: Any, **kwargs: Any) -> Any:
            return (plain if compat.derivatives_being_taken() > 1 else lean)(*args, **kwargs)

        vars(either).update(trace=lean.trace, lower=lean.lower)
        return cast(F, either)

    return decorator


def _replacing(fn: Callable[..., Any], plan: Plan, stochastic: bool, keeps_codes: bool) -> Any:
    def body(traced: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs)
        if stochastic and _KEY not in kwargs:
            raise TypeError(
                f"Stochastic rounding needs a random key: pass {_KEY}=key to the decorated "
                "function, with a new key on each call."
            )
        key = kwargs.pop(_KEY) if stochastic else None
        replacer = Replacer(plan, key=key, keeps_codes=keeps_codes)
        result = interpret(traced, args, kwargs, replacer, plan.weights)
        replacer.warn_of_idle_patterns()
        replacer.warn_if_idle(fn)
        return result

    return staged(fn, body)


def contractions(
    fn: Callable[..., Any], precision: Precision, /, *args: Any, **kwargs: Any
) -> Sites:
    """Lists what `with_precision(precision)` does to a call of `fn`, by tracing alone.

    Arrays may be given as `jax.ShapeDtypeStruct`s. To see the sites in derivative rules, list
    `jax.grad(fn)`.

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
    plan = Plan(precision)
    shardings = [getattr(x, "sharding", None) for x in jax.tree.leaves((args, kwargs))]
    partitioned = jax.sharding.get_abstract_mesh().size > 1 or any(
        isinstance(s, jax.sharding.Sharding) and s.num_devices > 1 for s in shardings
    )
    target = Target(compat.default_platform(), jax.local_devices()[0].device_kind, partitioned)
    replacer = Replacer(plan, listing=target)
    body = functools.partial(interpret, handler=replacer, weights=plan.weights)
    trace_only(fn, body, *args, **kwargs)
    replacer.warn_of_idle_patterns()
    return Sites(replacer.sites)
