"""Looks into the primitives of other libraries, which keep their products out of any jaxpr."""

import functools
import re
import sys
from collections.abc import Callable

import jax
from jax.extend import core

from jaxquant.jaxprs import compat
from jaxquant.jaxprs.compat import Equation, Program

_PRODUCT = re.compile(
    r"stablehlo\.(dot|convolution|cholesky|triangular_solve|custom_call)|chlo\.ragged_dot"
)

_own: set[core.Primitive] = set()


@functools.cache
def is_external(primitive: core.Primitive) -> bool:
    """Whether a primitive belongs neither to JAX nor to this package."""
    if primitive not in _own:  # Its module may have been imported since the last look.
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in ("jax", "jaxquant"):
                values = list(getattr(module, "__dict__", {}).values())
                _own.update(x for x in values if issubclass(type(x), core.Primitive))
    return primitive not in _own


def traced(eqn: Equation, implementation: Callable[..., object]) -> Program | None:
    """One of a primitive's implementations, traced on an equation's types, if it can be."""
    try:
        trace = jax.make_jaxpr(functools.partial(implementation, **eqn.params))
        return Program.of(trace(*(var.aval for var in eqn.invars)))
    except Exception:  # It may need values, or not exist. The call is then left as it is.
        return None


def expansion(eqn: Equation) -> Program | None:
    """The traced `impl` of an equation's primitive, if it is JAX code with the right types."""
    plain = all(isinstance(var.aval, jax.core.ShapedArray) for var in (*eqn.invars, *eqn.outvars))
    if not plain or (program := traced(eqn, eqn.primitive.impl)) is None:
        return None
    types = [[(x.aval.shape, x.aval.dtype) for x in y.outvars] for y in (program.jaxpr, eqn)]
    return program if types[0] == types[1] and not _only_binds(program, eqn.primitive) else None


def _only_binds(program: Program, primitive: core.Primitive) -> bool:
    """Whether a traced `impl` only binds the primitive again, as JAX's default `impl` does."""
    eqns = program.jaxpr.eqns
    if len(eqns) != 1:
        return False
    inner = compat.programs_in(eqns[0]) if eqns[0].primitive.name == "jit" else ()
    return eqns[0].primitive is primitive or any(_only_binds(x, primitive) for x in inner)


def may_multiply(eqn: Equation) -> bool:
    """Whether `eqn` lowers to a product or a custom call. True too if it cannot be lowered."""
    try:
        shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.invars]
        lowered = jax.jit(lambda *args: compat.bind(eqn, args)).lower(*shapes)
    except Exception:  # It may be for another platform, or need the axes around it.
        return True
    return bool(_PRODUCT.search(lowered.as_text()))
