"""Follows an array back through reshapes, transpositions, broadcasts and slices, copying nothing.

The program is read as a graph of `Node`s, with its plain calls inlined. *Axes* say which entry of
an array each of a kernel's indices reads. Each is a list of (size, stride) digits of the array's
row-major index. So a reshape changes nothing, and a broadcast is a stride of 0.

    >>> restrided((((6, 1),),), shape=(2, 3), strides=(1, 2))   # undoes a transposition
    (((2, 1), (3, 2)),)
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.backends.common.attention import Located
from jaxquant.formats.layout import Digits, merged
from jaxquant.jaxprs import compat
from jaxquant.jaxprs.bodies import call_of
from jaxquant.jaxprs.compat import Equation, Program
from jaxquant.jaxprs.primitives import UNCHANGING
from jaxquant.strided import Strided, strides_of

Axes = tuple[Digits, ...]

_FLAT = UNCHANGING | {"squeeze", "reshape"}
_SLICES = frozenset({"slice", "dynamic_slice"})
MOVES = _FLAT | _SLICES | {"transpose", "broadcast_in_dim"}
_INLINED = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"})


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """Result number `value` of an equation, "input" number `value`, or a "constant" `value`."""

    op: str
    aval: jax.core.ShapedArray
    value: Any
    eqn: Equation | None = None
    operands: tuple["Node", ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params if self.eqn else {}

    def evaluate(self, inputs: Sequence[Any], known: dict["Node", Any]) -> Any:
        """Computes this node's value, and only what it needs. `known` caches that for others."""
        if self.eqn is None:
            return inputs[self.value] if self.op == "input" else self.value
        if self not in known:
            operands = [x.evaluate(inputs, known) for x in self.operands]
            known[self] = compat.bind(self.eqn, operands)[self.value]
        return known[self]


def body_of(eqn: Equation) -> Program | None:
    """The body of a jit or a custom-derivative call, which may be inlined; else None."""
    return call_of(eqn) if eqn.primitive.name in _INLINED else None


def graph_of(program: Program, inputs: Sequence[Node] | None = None) -> list[Node]:
    """The nodes of a program's results."""
    if inputs is None:
        inputs = [Node("input", aval, i) for i, aval in enumerate(program.in_avals)]

    def apply(eqn: Equation, operands: list[Node]) -> list[Node]:
        if body := body_of(eqn):
            return graph_of(body, operands)
        name = eqn.primitive.name
        return [Node(name, x.aval, i, eqn, tuple(operands)) for i, x in enumerate(eqn.outvars)]

    read = program.propagate(inputs, apply, lambda x, atom: Node("constant", atom.aval, x))
    return list(map(read, program.jaxpr.outvars))


def restrided(axes: Axes, shape: Sequence[int], strides: Sequence[int]) -> Axes | None:
    """Rewrites `axes` for an array of `shape` with other strides. None if no digits can."""
    units, reach = strides_of(shape), [0] * len(shape)

    def split(size: int, stride: int) -> list[tuple[int, int]]:
        if not stride:
            return [(size, 0)]
        axis = next(a for a, unit in enumerate(units) if unit <= stride)
        step, rest = divmod(stride, units[axis])
        inside = size if (size - 1) * step < shape[axis] else math.gcd(size, shape[axis] // step)
        # A digit that straddles axes unevenly makes this one overflow.
        reach[axis] += shape[axis] if rest or inside == 1 else (inside - 1) * step
        above = split(size // inside, stride * inside) if 1 < inside < size else []
        return [*above, (inside, step * strides[axis])]

    result = tuple(merged(d for digit in digits for d in split(*digit)) for digits in axes)
    return result if all(last < size for last, size in zip(reach, shape, strict=True)) else None


def broadcast_back(axes: Axes, shape: Sequence[int], x: Node, dims: Sequence[int]) -> Axes | None:
    """Maps `axes` back through a broadcast of `x` along `dims` to `shape`."""
    if x.shape == shape and list(dims) == sorted(dims):
        return axes
    own = {d: s for d, s, size in zip(dims, strides_of(x.shape), x.shape, strict=True) if size > 1}
    return restrided(axes, shape, [own.get(a, 0) for a in range(len(shape))])


def moved_back(node: Node, axes: Axes) -> Axes | None:
    """Maps `axes` back to the operand of a node that only moves data, less a slice's start."""
    p = node.params
    if node.op not in MOVES or (node.op == "reshape" and p["dimensions"]):
        return None
    x = node.operands[0]
    if node.op in _FLAT:
        return axes
    if node.op == "broadcast_in_dim":
        return broadcast_back(axes, node.shape, x, p["broadcast_dimensions"])
    strides = strides_of(x.shape)
    if node.op == "transpose":
        return restrided(axes, node.shape, [strides[a] for a in p["permutation"]])
    steps = p.get("strides") or [1] * len(strides)
    return restrided(axes, node.shape, [a * b for a, b in zip(strides, steps, strict=True)])


def is_shifted(node: Node) -> bool:
    """Whether a node is a slice that may start past the first entry."""
    return node.op == "dynamic_slice" or (node.op == "slice" and any(node.params["start_indices"]))


@dataclasses.dataclass(frozen=True)
class _Start:
    """The first entry of a slice, if there is one, in the array that it is cut from."""

    cut: Node | None = None

    def evaluate(self, inputs: Sequence[Any], known: dict[Node, Any]) -> Any:
        total = jnp.zeros((), jnp.int64)
        if self.cut:
            (whole, *indices), sizes = self.cut.operands, self.cut.shape
            starts = self.cut.params.get("start_indices") or [
                jnp.clip(jnp.asarray(i.evaluate(inputs, known), jnp.int64), 0, n - size)
                for i, n, size in zip(indices, whole.shape, sizes, strict=True)
            ]
            total += sum(a * b for a, b in zip(starts, strides_of(whole.shape), strict=True))
        return total


def _widens(node: Node) -> bool:
    to_float32 = node.op == "convert_element_type" and node.dtype == jnp.float32
    return to_float32 and node.operands[0].dtype in (jnp.bfloat16, jnp.float16)


def locate(node: Node, axes: Axes, fits: Callable[[Axes], bool], widened: bool = False) -> Located:
    """The earliest array that holds these entries in a way that `fits`, or else `node` itself.

    If the reader `widened` 16-bit floats anyway, it may be one of those.
    """
    best, start = Located(Strided(node, *axes), _Start()), _Start()  # type: ignore[arg-type]
    while back := axes if widened and _widens(node) else moved_back(node, axes):
        # A start is an index into the whole array, which only these leave as it is.
        if start.cut and node.op not in _FLAT | {"convert_element_type"}:
            break
        node, axes, start = node.operands[0], back, _Start(node) if is_shifted(node) else start
        if fits(axes):
            best = Located(Strided(node, *axes), start)  # type: ignore[arg-type]
    return best
