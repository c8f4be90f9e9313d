"""Products of one input with several prepared weights, such as the query, key and value layers.

A backend may round that input once, and compute them all in one call. No bit of a result changes.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxquant.backends import Selector
from jaxquant.backends.base import Job
from jaxquant.formats import QArray, ranges
from jaxquant.jaxprs.compat import Equation
from jaxquant.schemes.quantized import QuantizedScheme

# Their results are all alive at once, so more would cost memory.
MOST = 4


def family_of(eqn: Equation) -> Hashable | None:
    """What a replaced product has in common with its siblings. None if it must stand alone."""
    call = eqn.params["call"]
    c, scheme, given = call.contraction, call.config.nominal, call.tree.unflatten(eqn.invars)
    side = int(isinstance(given.lhs, QArray))
    x, w = given[side], given[1 - side]
    if type(scheme) is not QuantizedScheme or not scheme.accepts(w, 1 - side) or w.format.permuted:
        return None
    # Any of these makes the rounded input a product's own.
    format, extras = scheme.formats[side], (given.static, given.rounded, given.sources[side])
    if scheme.smooth or scheme.rotate or any(scheme.draws) or jax.tree.leaves(extras):
        return None
    if isinstance(x, QArray) or not all(isinstance(each, core.Var) for each in eqn.invars):
        return None
    if format and (not format.scale or ranges.least_peak(format, x.aval.dtype)):
        return None
    if not c.is_concrete or not c.flops or c.batch(side) or x.aval.sharding.mesh.explicit_axes:
        return None
    return x, format, side, c.contracted(side), call.config.backend


def together(jaxpr: Any, backend: Selector, *inputs: jax.Array) -> list[jax.Array] | None:
    """The results of a jaxpr that holds only siblings, or None if they are to run apart."""
    arrays, jobs = dict(zip(jaxpr.invars, inputs, strict=True)), []
    for eqn in jaxpr.eqns:
        call = eqn.params["call"]
        given = call.tree.unflatten([arrays[x] for x in eqn.invars])
        both = jnp.promote_types(given.lhs.dtype, given.rhs.dtype)
        c = dataclasses.replace(call.contraction, operand_dtype=both)
        scheme = call.config.nominal.located(given.sources)
        jobs.append(Job(c, *scheme.operands(c, given.lhs, given.rhs, None)))
    return backend.matmuls(jobs)
