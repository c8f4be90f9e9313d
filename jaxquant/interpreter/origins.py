"""A dataflow analysis that tells weights from activations: which values derive from weights alone.

Origins are ordered so that a result's origin is the largest among its operands': a constant,
then the weight leaves from small to large, then an activation, then a derivative.
It also recognizes low-rank adapters, which are trained and so must not be rounded or frozen.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxquant.contraction import Contraction
from jaxquant.jaxprs.bodies import LOOPS, branches_of, call_of, loop_of
from jaxquant.jaxprs.compat import Atom, Equation, Program
from jaxquant.jaxprs.primitives import CONTRACTIONS, FUSED, RESHAPING, data_operands
from jaxquant.tracking.leaves import is_prepared


class Origin(NamedTuple):
    """Where a value comes from. `rank` and `key` are the size and path of its largest weight.

    `prepared` says whether that weight was prepared ahead of time, and `adapter` whether it is a
    low-rank adapter. `softmax` is about the value itself: see `SiteInfo`.
    """

    rank: float
    key: str = ""
    prepared: bool = False
    adapter: bool = False
    softmax: bool = False

    @property
    def is_weight(self) -> bool:
        return self < ACTIVATION

    @property
    def is_leaf_weight(self) -> bool:
        """Whether it is a weight that derives from an argument, and not from constants alone."""
        return CONSTANT.rank < self.rank < ACTIVATION.rank


CONSTANT = Origin(-1)
ACTIVATION = Origin(math.inf)
DERIVATIVE = Origin(math.inf, "derivative")


class Origins:
    """Propagates origins through programs, with a cache. Closed-over arrays count as `constants`.

    `products` collects the origins of the operands of each contraction that it meets, and
    `attends` says whether any multiplies softmax weights.
    """

    def __init__(self, constants: Origin = CONSTANT) -> None:
        self._constants = constants
        self.products: dict[Any, list[Origin]] = {}
        self.attends = False
        self._known: dict[tuple[Any, ...], Callable[[Atom], Origin]] = {}

    def of(self, program: Program, inputs: Sequence[Origin]) -> Callable[[Atom], Origin]:
        """The origin of each variable of a program."""
        key = (program.jaxpr, *inputs)
        if key not in self._known:
            self._known[key] = program.propagate(
                inputs, self._results, lambda x, _: self._constants if np.ndim(x) else CONSTANT
            )
        return self._known[key]

    def outputs(self, program: Program, inputs: Sequence[Origin]) -> list[Origin]:
        return list(map(self.of(program, inputs), program.jaxpr.outvars))

    def of_loop(self, eqn: Equation, operands: Sequence[Origin]) -> list[Origin]:
        """The origins of a loop's operands that hold in every iteration."""
        return loop_of(eqn).settled(operands, self.outputs, max)

    def _results(self, eqn: Equation, operands: list[Origin]) -> list[Origin]:
        name = eqn.primitive.name
        if name in LOOPS:
            loop, inputs = loop_of(eqn), self.of_loop(eqn, operands)
            if loop.test:  # The results depend on whatever decides the number of trips.
                (trips,) = self.outputs(loop.test, loop.test_inputs(inputs))
                return [max(trips, origin) for origin in inputs[loop.carry]]
            return inputs[loop.carry] + self.outputs(loop.body, inputs)[loop.carried :]
        if name == "cond":
            branches = [self.outputs(branch, operands[1:]) for branch in branches_of(eqn)]
            return [max(operands[0], *results) for results in zip(*branches, strict=True)]
        if body := call_of(eqn):
            return self.outputs(body, operands)
        if name in CONTRACTIONS:
            self.products[eqn] = operands
        self.attends |= name == FUSED or (name in CONTRACTIONS and any(x.softmax for x in operands))
        if name == "optimization_barrier":
            return operands
        # An effect may bring in anything: a reference's contents, a callback's answer.
        floor = ACTIVATION if name in ("get", "swap", "freeze", "io_callback") else CONSTANT
        origin = operands[0] if _picks_matrices(eqn, operands) else max([floor, *operands])
        softmax = origin != DERIVATIVE and _is_softmax(eqn, operands)
        origin = origin if origin.softmax == softmax else origin._replace(softmax=softmax)
        return [origin] * len(eqn.outvars)


def _picks_matrices(eqn: Equation, operands: Sequence[Origin]) -> bool:
    """Whether `eqn` takes whole experts from a stack. They stay weights, whatever picks them."""
    if eqn.primitive.name not in ("gather", "dynamic_slice") or not operands[0].is_leaf_weight:
        return False
    pairs = zip(eqn.params["slice_sizes"], eqn.invars[0].aval.shape, strict=True)
    return sum(size == whole != 1 for size, whole in pairs) >= 2


def _is_softmax(eqn: Equation, operands: Sequence[Origin]) -> bool:
    name = eqn.primitive.name
    if name in ("exp", "exp2"):
        return True
    scaling = {"mul": slice(2), "div": slice(1), "reduce_precision": slice(1)}
    if not (data := scaling.get(name) or data_operands(name)):
        return False
    pairs = list(zip(operands, eqn.invars, strict=True))[data]
    sizes = [math.prod(atom.aval.shape) for origin, atom in pairs if origin.softmax]
    # A broadcast `exp` is a factor, such as a learned temperature, and not the softmax weights.
    whole = math.prod(eqn.outvars[0].aval.shape)
    return whole in sizes if name in ("mul", "div", "broadcast_in_dim") else bool(sizes)


def declared_adapters(tree: Any) -> list[bool]:
    """For each leaf, whether it lies in a `LoRAParam` of Flax NNX. A `Prepared` is one leaf."""

    def is_adapter(node: Any) -> bool:
        return any(cls.__name__ == "LoRAParam" for cls in type(node).__mro__)

    nodes = jax.tree.leaves(tree, lambda node: is_prepared(node) or is_adapter(node))
    return [is_adapter(node) for node in nodes for _ in jax.tree.leaves(node, is_prepared)]


def applied_values(
    program: Program, origins: Origins, inputs: Sequence[Origin], results: Sequence[bool] = ()
) -> set[int]:
    """The ids of the variables that are multiplied by an activation, perhaps inside a call.

    `results` flags the program's outputs that its caller multiplies by an activation.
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
    """Finds each sum `W ± A @ B` of weights whose W is prepared, or whose result is `applied`.

    Returns a map from each sum's variable to the position of W, and the variables of the `A @ B`.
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
