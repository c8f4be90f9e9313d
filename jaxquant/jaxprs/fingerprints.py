"""Hashes jaxprs by structure, so that a jitted helper that is called many times is lowered once.

Each call is rewritten, since each has sites of its own. Calls whose sites were all given the same
treatment come out as the same equations, and JAX lowers one jaxpr object only once.
"""

from collections.abc import Hashable

import numpy as np
from jax.extend import core

from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Atom, Equation, Program


def fingerprint(program: Program, scopes: bool = True) -> Hashable:
    """A key that is equal only for the same equations and rules, and name scopes if `scopes`."""
    numbers = {var: i for i, var in enumerate(program.binders)}

    def atom(x: Atom) -> Hashable:
        if isinstance(x, core.Literal):
            return x.aval, np.asarray(x.val).tobytes()
        return numbers.setdefault(x, len(numbers)), x.aval

    def step(eqn: Equation) -> Hashable:
        atoms = tuple(map(atom, (*eqn.invars, *eqn.outvars)))
        return eqn.primitive, atoms, parameters_of(eqn), scopes and compat.scopes_of(eqn)

    equations = tuple(map(step, program.jaxpr.eqns))
    ends = tuple(map(atom, (*program.binders, *program.jaxpr.outvars)))
    return equations, ends, tuple(map(id, program.consts))


def parameters_of(eqn: Equation) -> Hashable:
    """A fingerprint of one equation's parameters, valid for as long as the equation is alive."""
    if compat.is_activation(eqn):  # Its rule is wrapped anew whenever it is bound.
        body = Program.of(eqn.params["call_jaxpr"])
        return body.jaxpr.debug_info.func_src_info, fingerprint(body)
    return tuple((name, _parameter(value)) for name, value in eqn.params.items())


def _parameter(value: object) -> Hashable:
    if compat.is_jaxpr(value):
        return fingerprint(Program.of(value))
    if isinstance(value, tuple | list):
        return tuple(map(_parameter, value))
    return hashable(value)


def hashable(value: object) -> Hashable:
    """`value` as a dict key: itself if it is hashable, a frozenset for a set, else its `id`."""
    if isinstance(value, set):
        return frozenset(value)
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value
