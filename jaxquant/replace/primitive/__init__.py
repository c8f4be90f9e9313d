"""The primitive that stands for a replaced contraction.

It has the type of the `dot_general` that it replaces, and is expanded into a scheme's operations
only when it is lowered and its platform is known. Derivatives and batching are defined here, once
for all schemes, by transforming the native product and replacing the result again.
"""

import functools

from jax.interpreters import ad, batching, mlir

from jaxquant.backends.devices import FAMILIES
from jaxquant.jaxprs import compat
from jaxquant.replace.primitive import derivatives, lowering, mapping, residuals
from jaxquant.replace.primitive.call import Call, SiteConfig, describe, dot_p, multiply, replacing
from jaxquant.replace.primitive.lowering import BackendRefusal, inline, rehearse
from jaxquant.replace.primitive.remat import split_by_policy

__all__ = [
    "BackendRefusal",
    "Call",
    "SiteConfig",
    "describe",
    "dot_p",
    "inline",
    "multiply",
    "rehearse",
    "replacing",
]

ad.primitive_jvps[dot_p] = derivatives.jvp
ad.primitive_transposes[dot_p] = derivatives.transpose
batching.primitive_batchers[dot_p] = mapping.batch
compat.register_remat_rule(dot_p, split_by_policy)
for _primitive, _rule in (dot_p, lowering.lower), (residuals.round_p, residuals.lower):
    _primitive.def_impl(functools.partial(lowering.execute, _primitive))
    mlir.register_lowering(_primitive, functools.partial(_rule, "other"))
    for _platform in FAMILIES:
        mlir.register_lowering(_primitive, functools.partial(_rule, _platform), platform=_platform)
