"""JAX's primitives by what they do to data, as every pass over a program needs to know."""

CONTRACTIONS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})
# The primitive that a contraction becomes once it has been replaced.
REPLACEMENT = "jaxquant_dot"
# The primitive for a group of products that may run as one kernel, such as attention.
FUSED = "jaxquant_fused"  # Its parameters hold the group's jaxpr.
# The primitive that wraps another library's expanded primitive, or a handler's `Substitute`.
SUBSTITUTED = "jaxquant_substituted"

# Each result is the operand in the same place.
FORWARDING = frozenset({"optimization_barrier", "device_put"})
# The result is the first operand.
UNCHANGING = frozenset({"copy", "stop_gradient", "name", "sharding_constraint", "reshard", "pvary"})
# The result holds each entry of the only operand once, perhaps in another type.
RESHAPING = frozenset({"convert_element_type", "transpose", "reshape"})
# The results hold entries of the first operand, perhaps in another type, and nothing else.
MOVING = (
    UNCHANGING
    | RESHAPING
    | {"squeeze", "broadcast_in_dim"}
    | {"slice", "dynamic_slice", "split", "unstack", "gather", "tile", "rev"}
)
# The result is the first operand, with some entries overwritten.
UPDATES = frozenset({"dynamic_update_slice", "scatter"})
# The result holds entries of several operands.
JOINS = frozenset({"concatenate", "stack", "select_n", "pad"})

_DATA = dict.fromkeys(MOVING, slice(0, 1)) | dict.fromkeys(JOINS | FORWARDING, slice(None))
_DATA |= {"select_n": slice(1, None), "dynamic_update_slice": slice(2), "scatter": slice(0, 3, 2)}


def data_operands(name: str) -> slice | None:
    """The operands whose entries a primitive moves (the rest are indices). None if it computes."""
    return _DATA.get(name)
