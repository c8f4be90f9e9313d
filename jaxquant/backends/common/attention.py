"""`Attention`: a product, a softmax and a second product, as one job for a backend.

Each of `rows` queries is multiplied by `length` keys. That row of scores goes through `steps`,
which give a weight for each position, and the weights are multiplied by the values. Rows are
numbered through all heads and sequences, so grouped queries and broadcast masks are strides of 0.
"""

import dataclasses
import math
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from jaxquant.backends.base import Declined, Kernel, Target
from jaxquant.formats import Format
from jaxquant.strided import Strided

_STATIC = {"static": True}

# The JAX primitives that a `RowStep` may be: on any type, on floats alone, and along the keys.
ELEMENTWISE = frozenset(
    {"add", "sub", "mul", "max", "min", "neg", "abs", "clamp", "square", "select_n"}
    | {"lt", "le", "gt", "ge", "eq", "ne", "and", "or", "xor", "not", "convert_element_type"}
)
ON_FLOATS = frozenset({"div", "exp", "exp2", "log", "tanh", "logistic", "sqrt", "is_finite"})
REDUCTIONS = frozenset({"reduce_max", "reduce_sum"})


def gain_of(format: Format | None) -> float:
    """The power of two to move from a format's levels into its scale, leaving levels under 4.

    The scale is then nearly as large as the values, so it underflows little sooner than they do.
    One that was rounded up to a power of two is still no larger than they are.
    """
    if format is None or not format.scale or format.offset:
        return 1
    top = max(map(abs, format.element.range))
    return 2.0 ** max(math.frexp(top)[1] - 2, 0)


class RowStep(NamedTuple):
    """One operation on a row of scores. `operands` are the numbers of earlier steps.

    Attributes:
        op: A primitive's name, "scores" (in float32), "constant" (of this `value`), or "input" (of
            this number).
        keyed: Whether it differs from key to key. If not, a row has one value of it.
        scored: Whether it depends on the scores.
    """

    op: str
    dtype: np.dtype
    operands: tuple[int, ...] = ()
    value: Any = None
    keyed: bool = False
    scored: bool = False


class Located(NamedTuple):
    """An array in place. From entry `start` on, its view is of shape (rows, keys, width)."""

    view: Strided
    start: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Heads:
    """The queries, the keys or the values.

    `arrays` has either "floats", which are to be rounded to `format` along their `width`, or
    the packed "codes" and the parameters of an array that is stored in that format.
    """

    format: Format | None = dataclasses.field(metadata=_STATIC)
    width: int = dataclasses.field(metadata=_STATIC)
    arrays: dict[str, Located]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Attention:
    """One attention. Each product rounds as it would alone: `schemes/causal.py` has the second.

    Attributes:
        inputs: The masks and biases that `steps` read.
        results: The step that gives the weights, and then any statistics of a row that are wanted.
        format: That of the weights.
    """

    rows: int = dataclasses.field(metadata=_STATIC)
    length: int = dataclasses.field(metadata=_STATIC)
    queries: Heads
    keys: Heads
    values: Heads
    inputs: tuple[Located, ...]
    steps: tuple[RowStep, ...] = dataclasses.field(metadata=_STATIC)
    results: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    format: Format | None = dataclasses.field(metadata=_STATIC)


@runtime_checkable
class Attends(Protocol):
    """A backend that has a kernel for all of attention."""

    def attention(self, job: Attention, target: Target) -> Kernel | Declined:
        """`run(job)` returns float32: the result as (rows, width), then each statistic."""
