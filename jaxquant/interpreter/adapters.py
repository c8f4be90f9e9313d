"""Recognizes low-rank adapters, which are trained and so must not be rounded or frozen."""

import math
from collections.abc import Mapping
from typing import Any

import jax
from jax.extend import core

from jaxquant.contraction import Contraction
from jaxquant.interpreter.origins import Origin, read
from jaxquant.jaxprs.compat import Program
from jaxquant.tracking.leaves import is_prepared

# Between `A @ B` and the sum, or between the sum and its product.
RESHAPING = frozenset({"transpose", "reshape", "convert_element_type"})


def declared(tree: Any) -> list[bool]:
    """Whether each leaf lies in a `LoRAParam` of Flax NNX. A `Prepared` is one leaf."""

    def is_adapter(node: Any) -> bool:
        return any(cls.__name__ == "LoRAParam" for cls in type(node).__mro__)

    nodes = jax.tree.leaves(tree, lambda node: is_prepared(node) or is_adapter(node))
    return [is_adapter(node) for node in nodes for _ in jax.tree.leaves(node, is_prepared)]


def low_rank_sums(program: Program, origins: dict[Any, Origin]) -> tuple[dict[Any, int], set[Any]]:
    """Finds each `W + A @ B` of weights in which W is prepared, or which meets an activation.

    Returns:
        For each sum's variable, which of its operands is W; and the variables of the `A @ B`.
    """
    makers = {eqn.outvars[0]: eqn for eqn in program.jaxpr.eqns if len(eqn.outvars) == 1}
    applied: set[int] = set()
    for var, eqn in reversed(makers.items()):
        name = eqn.primitive.name
        if name == "dot_general" and not origins[var].is_weight:
            applied.update(map(id, eqn.invars))
        elif name in RESHAPING and id(var) in applied:
            applied.add(id(eqn.invars[0]))
    sums, products = {}, set()
    for var, eqn in makers.items():
        if eqn.primitive.name != "add" or not origins[var].is_weight:
            continue
        whole = all(atom.aval.shape == var.aval.shape for atom in eqn.invars)
        for side, origin in enumerate(read(origins, eqn.invars)):
            is_base = whole and (origin.prepared or id(var) in applied)
            if is_base and (product := _low_rank(makers, eqn.invars[1 - side])):
                sums[var] = side
                products.add(product)
    return sums, products


def _low_rank(makers: Mapping[Any, Any], atom: Any) -> Any:
    """The variable of the low-rank product that `atom` is a multiple of, or None."""
    while not isinstance(atom, core.Literal) and (eqn := makers.get(atom)):
        name, shapes = eqn.primitive.name, [x.aval.shape for x in eqn.invars]
        if name == "dot_general":
            c = Contraction(*shapes, eqn.params["dimension_numbers"], atom.aval.dtype)  # type: ignore[call-arg]
            low_rank = c.is_concrete and all(c.k < c.matrix_shape(side)[1] for side in (0, 1))
            return atom if low_rank else None
        scalars = [math.prod(shape) == 1 for shape in shapes]
        if name in RESHAPING or (name in ("mul", "div") and scalars[1]):
            atom = eqn.invars[0]
        elif name == "mul" and scalars[0]:
            atom = eqn.invars[1]
        else:
            break
    return None
