"""Recognizes low-rank adapters, which are trained and so must not be rounded or frozen."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxquant.contraction import Contraction
from jaxquant.interpreter.origins import Origin, Origins
from jaxquant.jaxprs.bodies import call_of
from jaxquant.jaxprs.compat import Atom, Equation, Program
from jaxquant.jaxprs.primitives import RESHAPING
from jaxquant.tracking.leaves import is_prepared


def declared(tree: Any) -> list[bool]:
    """For each leaf, whether it lies in a `LoRAParam` of Flax NNX. A `Prepared` is one leaf."""

    def is_adapter(node: Any) -> bool:
        return any(cls.__name__ == "LoRAParam" for cls in type(node).__mro__)

    nodes = jax.tree.leaves(tree, lambda node: is_prepared(node) or is_adapter(node))
    return [is_adapter(node) for node in nodes for _ in jax.tree.leaves(node, is_prepared)]


def applied_values(
    program: Program, origins: Origins, inputs: Sequence[Origin], results: Sequence[bool] = ()
) -> set[int]:
    """The ids of the variables that are multiplied by an activation, perhaps inside a call.

    `results` says which of the program's own are, by its caller.
    """
    origin_of = origins.of(program, inputs)
    applied = set(map(id, itertools.compress(program.jaxpr.outvars, results)))
    for eqn in reversed(program.jaxpr.eqns):
        name, wanted = eqn.primitive.name, [id(var) in applied for var in eqn.outvars]
        if name == "dot_general" and not origin_of(eqn.outvars[0]).is_weight:
            applied.update(map(id, eqn.invars))
        elif name in RESHAPING and wanted[0]:
            applied.add(id(eqn.invars[0]))
        elif name in ("jit", "remat2") and (body := call_of(eqn)):
            inner = applied_values(body, origins, list(map(origin_of, eqn.invars)), wanted)
            pairs = zip(eqn.invars, body.binders[len(body.consts) :], strict=True)
            applied.update(id(atom) for atom, var in pairs if id(var) in inner)
    return applied


def low_rank_sums(
    program: Program, origin_of: Callable[[Atom], Origin], applied: set[int]
) -> tuple[dict[Atom, int], set[Atom]]:
    """Finds each `W ± A @ B` of weights in which W is prepared, or which is `applied`.

    Returns which operand is W, by each sum's variable; and the variables of the `A @ B`.
    """
    makers = {eqn.outvars[0]: eqn for eqn in program.jaxpr.eqns if len(eqn.outvars) == 1}
    sums, products = {}, set()
    for var, eqn in makers.items():
        if eqn.primitive.name not in ("add", "sub") or not origin_of(var).is_weight:
            continue
        whole = all(atom.aval.shape == var.aval.shape for atom in eqn.invars)
        for side in (0, 1) if eqn.primitive.name == "add" else (0,):
            is_base = whole and (origin_of(eqn.invars[side]).prepared or id(var) in applied)
            if is_base and (product := _low_rank(makers, eqn.invars[1 - side])):
                sums[var] = side
                products.add(product)
    return sums, products


def _low_rank(makers: Mapping[Atom, Equation], atom: Atom) -> Atom | None:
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
