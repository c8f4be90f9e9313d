"""Finds the contractions of any function, and hands each to a handler.

The interpreter never rounds or decodes. Replacing, listing, calibrating and measuring are
all handlers. This one doubles every product:

    >>> import jax.numpy as jnp
    >>> def doubling(info):
    ...     return lambda product: 2 * product.native()
    >>> f = lambda w, x: jnp.dot(w, x) + 1
    >>> run = staged(f, lambda fn, args, kwargs: interpret(fn, args, kwargs, doubling))
    >>> float(run(jnp.ones(3), jnp.ones(3)))
    7.0
"""

from jaxquant.interpreter.function import interpret
from jaxquant.interpreter.handlers import Handler, Multiply, Product, SiteInfo, Substitute, keep
from jaxquant.interpreter.staging.jit import staged, trace_only
from jaxquant.jaxprs.primitives import SUBSTITUTED
from jaxquant.tracking.access import Access, Value
