"""A dataflow analysis that tells weights from activations: which values derive from weights alone.

Origins are ordered so that a result's origin is the largest among its operands': a constant,
then the weight leaves from small to large, then an activation, then a derivative.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxquant.jaxprs.bodies import LOOPS, branches_of, call_of, loop_of
from jaxquant.jaxprs.compat import Atom, Equation, Program
from jaxquant.jaxprs.primitives import CONTRACTIONS, FUSED, data_operands


class Origin(NamedTuple):
    """`key` is the key path of the largest weight leaf that a value derives from.

    `prepared` says whether that leaf was prepared ahead of time, and `adapter` whether it is a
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
        """The origins of a loop's operands, over all iterations."""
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
    """Whether it takes experts from a stack. They are weights, whatever chooses them."""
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
    # What is broadcast is a factor, such as a learned temperature, and not the weights themselves.
    whole = math.prod(eqn.outvars[0].aval.shape)
    return whole in sizes if name in ("mul", "div", "broadcast_in_dim") else bool(sizes)
