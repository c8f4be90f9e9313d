"""Which values derive from weights alone.

Origins are ordered so that a result's origin is the largest among its operands': a constant,
then the weight leaves from small to large, then an activation, then a derivative.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from jaxquant.interpreter import compat
from jaxquant.interpreter.compat import Program


class Origin(NamedTuple):
    """`key` is the key path of the largest weight leaf that a value derives from.

    `prepared` says whether that leaf was prepared ahead of time, and `adapter` whether it is a
    low-rank adapter. `softmax` is about the value itself: see `Found`.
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

# Primitives whose one jaxpr takes their operands and gives their results.
CALLS = frozenset(
    {"jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "shard_map", "composite"}
    | {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "linear_call", "remat_opt"}
    | {"compute_on", "run_state"}
)

_KEEPING_SOFTMAX = frozenset(
    {"mul", "div", "select_n", "convert_element_type", "reduce_precision", "stop_gradient"}
    | {"reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "dynamic_slice", "split"}
    | {"concatenate", "stack", "unstack", "pad", "copy", "name", "sharding_constraint", "reshard"}
    | {"pvary"}
)


class Origins:
    """Propagates origins through programs, remembering what it has worked out.

    Args:
        constants: The origin of the arrays that a program closes over.

    Attributes:
        products: The origins of the operands of each contraction that it has met.
    """

    def __init__(self, constants: Origin = CONSTANT) -> None:
        self._constants = constants
        self.products: dict[Any, list[Origin]] = {}
        self._known: dict[tuple[Any, ...], dict[Any, Origin]] = {}

    def of(self, program: Program, inputs: Sequence[Origin]) -> dict[Any, Origin]:
        """The origin of each variable of a program. Read it with `read`."""
        key = (program.jaxpr, *inputs)
        if key not in self._known:
            closure = (self._constants if np.ndim(x) else CONSTANT for x in program.consts)
            origins = [*closure, *inputs]
            table = dict(zip(program.binders, origins, strict=True))
            for eqn in program.jaxpr.eqns:
                results = self._results(eqn, read(table, eqn.invars))
                table.update(zip(eqn.outvars, results, strict=True))
            self._known[key] = table
        return self._known[key]

    def outputs(self, program: Program, inputs: Sequence[Origin]) -> list[Origin]:
        return read(self.of(program, inputs), program.jaxpr.outvars)

    def scan_inputs(self, eqn: Any, operands: Sequence[Origin]) -> list[Origin]:
        """The origins of a scan body's inputs, over all iterations."""
        start, count = compat.scan_counts(eqn)
        return self._settle(Program.of(eqn.params["jaxpr"]), list(operands), start, count)

    def while_inputs(self, eqn: Any, operands: Sequence[Origin]) -> list[Origin]:
        """The origins of a while loop's operands, over all iterations."""
        skip, start = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        body, inputs = Program.of(eqn.params["body_jaxpr"]), list(operands[skip:])
        return [*operands[:skip], *self._settle(body, inputs, start, len(inputs) - start)]

    def _settle(self, body: Program, inputs: list[Origin], start: int, count: int) -> list[Origin]:
        carry = slice(start, start + count)
        while (joined := list(map(max, inputs[carry], self.outputs(body, inputs)))) != inputs[
            carry
        ]:
            inputs[carry] = joined
        return inputs

    def _results(self, eqn: Any, operands: list[Origin]) -> list[Origin]:
        name, programs = eqn.primitive.name, list(compat.programs_in(eqn))
        if name == "scan":
            inputs = self.scan_inputs(eqn, operands)
            start, count = compat.scan_counts(eqn)
            return inputs[start : start + count] + self.outputs(programs[0], inputs)[count:]
        if name == "while":
            inputs = self.while_inputs(eqn, operands)
            carry = inputs[len(inputs) - len(eqn.outvars) :]
            test = Program.of(eqn.params["cond_jaxpr"])
            (trips,) = self.outputs(test, inputs[: eqn.params["cond_nconsts"]] + carry)
            return [max(trips, origin) for origin in carry]
        if name == "cond":
            branches = [self.outputs(branch, operands[1:]) for branch in programs]
            return [max(operands[0], *results) for results in zip(*branches, strict=True)]
        if name in CALLS and len(programs[0].jaxpr.outvars) == len(eqn.outvars):
            return self.outputs(programs[0], operands)
        if name in ("dot_general", "conv_general_dilated", "ragged_dot_general"):
            self.products[eqn] = operands
        if name == "optimization_barrier":
            return operands
        # An effect may bring in anything: a reference's contents, a callback's answer.
        floor = ACTIVATION if name in ("get", "swap", "freeze", "io_callback") else CONSTANT
        origin = operands[0] if _picks_matrices(eqn, operands) else max([floor, *operands])
        softmax = origin != DERIVATIVE and _is_softmax(eqn, operands)
        origin = origin if origin.softmax == softmax else origin._replace(softmax=softmax)
        return [origin] * len(eqn.outvars)


def _picks_matrices(eqn: Any, operands: Sequence[Origin]) -> bool:
    """Whether it takes experts from a stack. They are weights, whatever chooses them."""
    if eqn.primitive.name not in ("gather", "dynamic_slice") or not operands[0].is_leaf_weight:
        return False
    pairs = zip(eqn.params["slice_sizes"], eqn.invars[0].aval.shape, strict=True)
    return sum(size == whole != 1 for size, whole in pairs) >= 2


def _is_softmax(eqn: Any, operands: Sequence[Origin]) -> bool:
    name = eqn.primitive.name
    if name in ("exp", "exp2"):
        return True
    if name not in _KEEPING_SOFTMAX:
        return False
    pairs = list(zip(operands, eqn.invars, strict=True))[: 1 if name == "div" else None]
    sizes = [math.prod(atom.aval.shape) for origin, atom in pairs if origin.softmax]
    # What is broadcast is a factor, such as a learned temperature, and not the weights themselves.
    whole = math.prod(eqn.outvars[0].aval.shape)
    return whole in sizes if name in ("mul", "div", "broadcast_in_dim") else bool(sizes)


def read(table: dict[Any, Origin], atoms: Sequence[Any]) -> list[Origin]:
    return [CONSTANT if isinstance(atom, core.Literal) else table[atom] for atom in atoms]
