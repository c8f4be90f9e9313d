"""Decides which arguments of a call hold the weights.

If the caller names them, that is final. Otherwise the first argument is presumed to hold them, and
where the choice changes the result, as under `w4a16`, it is checked against the traced program.
"""

import inspect
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant.interpreter.origins import ACTIVATION, CONSTANT, Origin, Origins
from jaxquant.jaxprs.compat import Program
from jaxquant.tracking.arguments import Argument
from jaxquant.tracking.leaves import is_prepared, key_path

# Positions or keyword names of the arguments that hold weights.
Weights = tuple[int | str, ...]

# `lambda w, x: w @ x` and `lambda x, w: x @ w` are one program. Only their names differ.
_WEIGHTS = re.compile(r"w[qkvo\d]?|p|theta|self|net|.*(weight|param|kernel|model|variable).*")
_INPUT = re.compile(r"xs?|.*(input|token|image|batch|carry|cache).*")


class Presumed(tuple[int | str, ...]):
    """The default `weights=(0,)`, marked as a guess since the caller did not name them."""


class Checked(Presumed):
    """A guess that must be verified, since the plan treats weights and activations differently."""


class Roles(NamedTuple):
    """What counts as a weight in one call.

    `holders` maps each argument that holds weights, as it was passed, to the prefix of its key
    paths. `constants` is the origin of the arrays that the function closes over.
    """

    holders: Mapping[str, str]
    constants: Origin = CONSTANT

    def origin(self, argument: Argument) -> Origin:
        leaf = argument.leaf
        if argument.holder in self.holders or is_prepared(leaf):
            size = math.prod(n if isinstance(n, int) else 1 for n in leaf.shape)
            parts = self.holders.get(argument.holder), key_path(argument.path[2:])
            return Origin(size, "/".join(filter(None, parts)), is_prepared(leaf), argument.adapter)
        # A Python scalar is a constant, also where a jit has made it a tracer.
        aval = jax.typeof(leaf)
        return CONSTANT if getattr(aval, "weak_type", False) and not aval.shape else ACTIVATION


def _parameters(fn: Callable[..., Any]) -> list[str]:
    """The names of a function's parameters, up to any `*args` or `**kwargs`."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # A builtin may have no signature.
        return []
    starred = (i for i, p in enumerate(parameters) if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [p.name for p in parameters[: next(starred, None)]]


def roles_of(
    fn: Callable[..., Any],
    weights: Weights,
    count: int,
    keywords: Collection[str],
    arguments: Sequence[Argument],
    program: Program,
) -> Roles:
    """The roles in a call of `fn` with `count` positional arguments, traced as `program`."""
    names, holders = _parameters(fn) if weights else [], {}
    for name in weights:
        at: int | str | None = names.index(name) if name in names else name
        if isinstance(at, int):
            at = at % count if -count <= at < count else names[at] if 0 <= at < len(names) else None
        if at is not None and (isinstance(at, int) or at in keywords or at in names):
            holders[str(at)] = str(name) * (len(weights) > 1)
        elif not isinstance(weights, Presumed):
            raise ValueError(
                f"The plan has its weights in argument {name!r}, but this call has {count} "
                f"positional arguments and the keywords {list(keywords)}. Set weights= to the "
                "position or the name of the argument that holds them, or to None."
            )
    if not isinstance(weights, Checked):
        return Roles(holders)
    return _checked(Roles(holders), [name.lower() for name in names] or [""], arguments, program)


def _checked(
    presumed: Roles, names: list[str], arguments: Sequence[Argument], program: Program
) -> Roles:
    """Verifies or corrects the guess, from the traced products and the parameters' `names`."""

    def products(roles: Roles) -> list[tuple[Origin, Origin, list[bool]]]:
        """The origins of each product's operands, and which of the two are matrices."""
        origins = Origins(roles.constants)
        origins.of(program, [roles.origin(a) for a in arguments])
        pairs = origins.products.items()
        return [(x[0], x[1], [a.aval.ndim > 1 for a in eqn.invars]) for eqn, x in pairs]

    def has_input(roles: Roles) -> bool:
        return any(not (lhs.is_weight and rhs.is_weight) for lhs, rhs, _ in products(roles))

    found = products(presumed)
    if not found:
        return presumed
    first = [a for a in arguments if a.holder in presumed.holders]
    floats = [a for a in first if jnp.issubdtype(a.leaf.dtype, jnp.inexact)]
    in_tree = any(len(a.path) > 2 and len(a.leaf.shape) > 1 for a in floats)
    on_right = any(
        rhs.is_leaf_weight and not rhs.prepared and matrix[1] and not lhs.is_leaf_weight
        for lhs, rhs, matrix in found
    )
    meets_constants = any(CONSTANT.rank in (lhs.rank, rhs.rank) for lhs, rhs, _ in found)
    # The other arguments that could be the weights, if the first one were the input.
    rivals = [
        holder
        for holder in dict.fromkeys(a.holder for a in arguments if a not in first)
        if any(
            pair[side].is_leaf_weight and matrix[side] and pair[side].key.split("/")[0] == holder
            for *pair, matrix in products(Roles({holder: holder}))
            for side in (0, 1)
            if not pair[1 - side].is_weight
        )
    ]
    fed, named = has_input(presumed), floats and _WEIGHTS.fullmatch(names[0])
    if any(is_prepared(a.leaf) for a in first) or (named and (fed or in_tree or on_right)):
        are_weights = True
    elif not floats or _INPUT.fullmatch(names[0]):
        are_weights = False
    elif fed:
        rivalled = rivals and not any(map(_INPUT.fullmatch, names))
        are_weights = in_tree or on_right or not (rivalled or meets_constants)
    elif in_tree == on_right and not named:
        are_weights = in_tree
    else:
        raise _doubt("it may be the input, with the weights in the closure, or the reverse")

    if are_weights:
        # A function of the weights alone has its input in its closure.
        for roles in (presumed, presumed._replace(constants=ACTIVATION)):
            if has_input(roles):
                return roles
        raise _doubt("both operands of every product would then be weights")
    if stored := [a.holder for a in arguments if is_prepared(a.leaf) and a.holder in rivals]:
        return Roles({stored[0]: ""})
    if rivals:
        raise _doubt(f"the function uses argument {rivals[0]} as weights are used")
    return Roles({})


def _doubt(why: str) -> ValueError:
    return ValueError(
        "This plan treats weights and activations differently, and takes the first argument for "
        f"the weights, but {why}. Pass weights= with the position or the name of the argument that "
        "holds them, or weights=None if the function closes over them."
    )
