"""Recognizes attention in a jaxpr, and describes it as an `Attention` over the jaxpr's `Node`s.

It walks from the second product's softmax weights back to the first product's scores, and tracks
which entry each query and key reads. So it holds for any order of axes and any form of softmax.
Masks are traced back too, so that one made from positions is never written out as a square.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant.backends.common import attention
from jaxquant.backends.common.attention import Attention, Heads, Located, RowStep
from jaxquant.formats import QArray
from jaxquant.formats.layout import merged
from jaxquant.jaxprs.compat import Program, excerpt
from jaxquant.jaxprs.primitives import REPLACEMENT
from jaxquant.replace.fusion import addresses
from jaxquant.replace.fusion.addresses import (
    Axes,
    Node,
    broadcast_back,
    graph_of,
    locate,
    restrided,
)
from jaxquant.schemes.causal import FoldedScheme
from jaxquant.schemes.quantized import QuantizedScheme
from jaxquant.strided import strides_of

_FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))


class NotAttention(Exception):
    """Says why a region cannot be one job."""


def _needed(axes: Axes | None) -> Axes:
    if axes is None:
        raise NotAttention("a reshape mixes its rows with its positions")
    return axes


def _varies(digits: Any) -> bool:
    return any(stride for _, stride in digits)


def _is_elementwise(node: Node) -> bool:
    types = [x.dtype for x in (node, *node.operands)]
    if not all(t in _FLOATS or getattr(t, "kind", "V") in "biu" for t in types):
        return False
    if node.op == "convert_element_type":  # Floats saturate on their way to integers.
        return types[0] in _FLOATS or types[1] not in _FLOATS
    if node.op == "select_n":
        return len(types) == 4 and types[1].kind == "b"
    if node.op in attention.ON_FLOATS:
        return types[1] in _FLOATS
    return node.op in attention.ELEMENTWISE and (node.op != "abs" or types[0].kind != "u")


class _Steps:
    """Collects the steps between the products, each once. `axes` are those of the scores."""

    def __init__(self, scores: Node, length: int) -> None:
        self.steps: dict[RowStep, int] = {}
        self.inputs: list[Located] = []
        self.axes: Axes | None = None
        self._scores, self._length = scores, length
        self.scored = functools.cache(lambda x: x is scores or any(map(self.scored, x.operands)))
        self.read = functools.cache(self._read)

    def _add(self, step: RowStep) -> int:
        return self.steps.setdefault(step, len(self.steps))

    def _read(self, node: Node, axes: Axes) -> int:
        """The number of the step that gives the entries of `node` at these (rows, keys)."""
        scored, keyed = self.scored(node), _varies(axes[1])
        if node is self._scores:
            if self.axes not in (None, axes):
                raise NotAttention("its scores are not read one row at a time")
            self.axes = axes
            step = RowStep("scores", _FLOATS[0], keyed=True, scored=True)
            if node.dtype != step.dtype:  # Their maximum is rounded, so they must be too.
                step = RowStep("convert_element_type", node.dtype, (self._add(step),), *step[3:])
            return self._add(step)
        if node.op == "constant" and not node.shape:
            return self._add(RowStep("constant", node.dtype, value=np.asarray(node.value).item()))
        if not addresses.is_shifted(node) and (back := addresses.moved_back(node, axes)):
            return self.read(node.operands[0], back)
        if scored and node.op in attention.REDUCTIONS:
            operands = [self._reduced(node, axes)]
        elif _is_elementwise(node) and (scored or (keyed and _varies(axes[0]))):
            backs = [broadcast_back(axes, node.shape, x, range(x.aval.ndim)) for x in node.operands]
            if not scored and None in backs:
                return self._input(node, axes)
            operands = [self.read(x, _needed(b)) for x, b in zip(node.operands, backs, strict=True)]
        elif scored:
            raise NotAttention(f"its scores pass through {node.op} in {node.dtype}")
        else:
            return self._input(node, axes)
        own = [step for step, number in self.steps.items() if number in operands]
        keyed = any(step.keyed for step in own)
        if node.op in attention.REDUCTIONS and not keyed:
            raise NotAttention("it reduces what is the same for all positions")
        keyed &= node.op not in attention.REDUCTIONS
        return self._add(RowStep(node.op, node.dtype, tuple(operands), None, keyed, scored))

    def _reduced(self, node: Node, axes: Axes) -> int:
        (x,), over = node.operands, node.params["axes"]
        strides = strides_of(x.shape)
        whole = math.prod(x.shape[a] for a in over) == self._length
        if not whole or _varies(axes[1]) or x.dtype not in _FLOATS:
            raise NotAttention("its scores are reduced along another axis than the positions")
        kept = [stride for a, stride in enumerate(strides) if a not in over]
        rows, _ = _needed(restrided(axes, node.shape, kept))
        return self.read(x, (rows, merged((x.shape[a], strides[a]) for a in over)))

    def _input(self, node: Node, axes: Axes) -> int:
        if node.op == "iota":  # Only one line of it is needed.
            axis = node.params["dimension"]
            strides = [int(a == axis) for a in range(len(node.shape))]
            if line := restrided(axes, node.shape, strides):
                aval = node.aval.update(shape=node.shape[axis : axis + 1], sharding=None)
                node, axes = Node("constant", aval, np.arange(aval.size).astype(aval.dtype)), line
        self.inputs.append(locate(node, (*axes, ()), lambda _: True))
        return self._add(RowStep("input", node.dtype, (), len(self.inputs) - 1, _varies(axes[1])))


def _operands(product: Node) -> tuple[Any, QuantizedScheme]:
    """A replaced product's `Operands`, as nodes, and its scheme."""
    call = product.params["call"]
    given, scheme = call.tree.unflatten(product.operands), call.config.nominal
    if not isinstance(scheme, QuantizedScheme):
        raise NotAttention("one of its products is not rounded to formats")
    if scheme.smooth or scheme.rotate or call.config.forward.random or given.static is not None:
        raise NotAttention("it has static scales, +smooth, +rotate or stochastic rounding")
    if any(x.dtype not in _FLOATS for x in (product, *given[:2]) if isinstance(x, Node)):
        raise NotAttention("its types are not float32, bfloat16 or float16")
    return given, scheme


def _heads(product: Node, side: int, lines: Axes, summed: bool) -> Heads:
    """One operand, as vectors along the axis that is `summed`, or else along its free one.

    `lines` say which of those vectors each row and key reads.
    """
    (given, scheme), c = _operands(product), product.params["call"].contraction
    x, (batch, free, contracted) = given[side], c.groups(side)
    entries, *sizes = c.matrix_shape(side)
    count, width = sizes if summed else sizes[::-1]

    def runs(axes: Axes) -> bool:
        return all(stride == 1 for _, stride in axes[2])

    if isinstance(x, Node):
        order = batch + (free + contracted if summed else contracted + free)
        axes = (*_needed(restrided(lines, [entries * count], [width])), merged([(width, 1)]))
        strides = strides_of(x.shape)
        axes = _needed(restrided(axes, [x.shape[a] for a in order], [strides[a] for a in order]))
        floats = locate(x, axes, lambda a: runs(a) or [s for _, s in a[1]] == [1], widened=True)
        return Heads(scheme.formats[side], width, {"floats": floats})
    assert isinstance(x, QArray)
    arrays = {}
    for name, array in {"codes": x.codes, **x.grid.arrays()}.items():
        shape = (1,) * (3 - array.aval.ndim) + array.shape
        if shape[1] not in (1, count) or len(shape) > 3:
            raise NotAttention(f"the blocks of {x.format} span positions")
        strides = [stride * (n > 1) for n, stride in zip(shape, strides_of(shape), strict=True)]
        axes = _needed(restrided(lines, (entries, count), strides[:2]))
        arrays[name] = locate(array, (*axes, merged([(shape[2], 1)])), runs)
    return Heads(x.format, width, arrays)


def attention_in(jaxpr: Any) -> Attention:
    """The job of a region with two replaced products, whose first result is the second's."""
    scores = next(e for e in jaxpr.eqns if e.primitive.name == REPLACEMENT).outvars
    ends = excerpt(jaxpr.eqns, [*scores, *jaxpr.outvars], like=jaxpr)
    first, second, *statistics = graph_of(Program(ends))
    (given, scheme), c = _operands(second), second.params["call"].contraction
    assert isinstance(scheme, FoldedScheme)
    if isinstance(_operands(first)[1], FoldedScheme):
        raise NotAttention("its keys have scales along their positions")
    side = 1 - scheme.side
    (batch, m, length), order, shape = c.matrix_shape(side), c.order(side), c.shape(side)
    rows, strides = batch * m, strides_of(shape)
    axes: Axes = merged([(rows, length)]), ((length, 1),)
    axes = _needed(restrided(axes, [shape[a] for a in order], [strides[a] for a in order]))
    steps = _Steps(first, length)
    results = [steps.read(given[side], axes)]
    for x in statistics:
        if x.aval.size != rows or x.dtype not in _FLOATS:
            raise NotAttention("its scores have another use")
        results.append(steps.read(x, (merged([(rows, 1)]), ((length, 0),))))
    if any(steps.scored(x) for x in second.operands if x is not given[side]):
        raise NotAttention("its values depend on its scores")

    # The scores are (batch, lhs rows, rhs rows). The keys are the side that the positions run over.
    before = first.params["call"].contraction
    entries, counts = before.matrix_shape(0)[0], [before.matrix_shape(s)[1] for s in (0, 1)]
    lines = [
        _needed(restrided(_needed(steps.axes), (entries, *counts), (counts[s], 1 - s, s)))
        for s in (0, 1)
    ]
    k = int(_varies(lines[1][1]))
    if _varies(lines[1 - k][1]):
        raise NotAttention("its softmax does not run over the rows of one operand")
    queries, keys = (_heads(first, s, lines[s], summed=True) for s in (1 - k, k))
    own = merged([(batch, length), (m, 0)]), ((length, 1),)
    values = _heads(second, scheme.side, own, summed=False)
    program = tuple(steps.inputs), tuple(steps.steps), tuple(results)
    return Attention(rows, length, queries, keys, values, *program, scheme.formats[side])
