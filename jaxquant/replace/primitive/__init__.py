"""The primitive that stands for a replaced contraction.

It has the type of the `dot_general` that it replaces, and is expanded into a scheme's operations
only when it is lowered and its platform is known. Derivatives and batching are defined here, once
for all schemes, by transforming the native product and replacing the result again.
"""

import functools

from jax.interpreters import ad, batching, mlir, partial_eval, xla

from jaxquant.backends.devices import FAMILIES
from jaxquant.replace.primitive import lowering, rules
from jaxquant.replace.primitive.call import Call, SiteConfig, describe, dot_p, multiply, replacing
from jaxquant.replace.primitive.lowering import BackendRefusal, inline, rehearse

ad.primitive_jvps[dot_p] = rules.jvp
ad.primitive_transposes[dot_p] = rules.transpose
batching.primitive_batchers[dot_p] = rules.batch
partial_eval.partial_eval_jaxpr_custom_rules[dot_p] = rules.split_by_policy
for _primitive, _rule in (dot_p, lowering.lower), (rules.round_p, rules.lower_rounding):
    _primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
    mlir.register_lowering(_primitive, functools.partial(_rule, "other"))
    for _platform in FAMILIES:
        mlir.register_lowering(_primitive, functools.partial(_rule, _platform), platform=_platform)
