"""Differentiates a `Dataflow` one layer at a time, in little more memory than running it takes.

Only what passes between layers is kept on the way forward, and each layer is computed again on
the way back. Where even that exceeds a budget, the layers are halved, and halved again.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.ptq.segments import Dataflow

# A cut is made where it keeps at most this much more than the best of its neighbours on each side.
_SLACK, _NEIGHBOURS = 1.5, 3


def _narrows(graph: Dataflow, result: int) -> list[int]:
    """The positions between layers: those between two weights at which least is alive."""
    held = graph.held_bytes([result])
    uses = [n for n, step in enumerate(graph.steps) if graph.reads_weights(step)]
    # Of equal positions the last is taken, so that one layer's last steps stay with it.
    gaps = [b - int(np.argmin(held[b:a:-1])) for a, b in itertools.pairwise(uses)]
    sizes = held[gaps]
    least = (sizes[max(i - _NEIGHBOURS, 0) : i + _NEIGHBOURS + 1].min() for i in range(len(gaps)))
    triples = zip(gaps, sizes, least, strict=True)
    return [gap for gap, size, best in triples if size < math.inf and size <= _SLACK * best]


def _merged(chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    return [x if y is None else y for x, y in zip(chosen, others, strict=True)]


@functools.partial(jax.jit, static_argnums=0)
def _pulled(run: Any, varied: Any, fixed: Any, constants: Any, cotangents: list[Any]) -> Any:
    """The cotangents of the `varied` inputs of a segment. None stands where something is absent."""

    def outputs(varied: Any) -> list[Any]:
        results = run(*map(_merged, varied, fixed), constants)
        return [y for y, c in zip(results, cotangents, strict=True) if c is not None]

    results, pull = jax.vjp(outputs, varied)
    given = (c for c in cotangents if c is not None)
    return pull([c.astype(y.dtype) for y, c in zip(results, given, strict=True)])[0]


@jax.jit
def _sum(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


class Gradient:
    """The gradient of a graph's scalar `result` with respect to its watched values.

    It keeps at most `budget` bytes between layers. `compiled` is as in `Dataflow.cut`.
    """

    def __init__(
        self, graph: Dataflow, result: int, budget: float, compiled: dict[Any, Any]
    ) -> None:
        ends = [*((position, ()) for position in _narrows(graph, result))]
        self._segments = graph.cut([*ends, (len(graph.steps), [result])], compiled)
        self._result, self._budget, self._varies = result, budget, graph.weighted
        self._sizes = [sum(graph.sizes.get(i, 0) for i in s.outputs) for s in self._segments]

    def __call__(self, arguments: Mapping[int, Any], given: Callable[[int], Any]) -> dict[int, Any]:
        """The gradient of each watched value that the result depends on."""
        cotangents: dict[int, Any] = {self._result: np.float32(1)}
        self._pull(0, len(self._segments), dict(arguments), given, cotangents)
        return cotangents

    def _forward(self, number: int, state: dict[int, Any], given: Any) -> dict[int, Any]:
        segment = self._segments[number]
        return jax.block_until_ready(segment(state, list(map(given, segment.given))))

    def _pull(self, start: int, end: int, state: Any, given: Any, cotangents: Any) -> None:
        if end - start > 2 and sum(self._sizes[start : end - 1]) > self._budget:
            middle, later = (start + end) // 2, [state]
            for number in range(start, middle):
                later.append(self._forward(number, later.pop(), given))
            self._pull(middle, end, later.pop(), given, cotangents)
            return self._pull(start, middle, state, given, cotangents)
        states = [state]
        for number in range(start, end - 1):
            states.append(self._forward(number, states[-1], given))
        for number in reversed(range(start, end)):
            self._backward(number, states.pop(), given, cotangents)

    def _backward(self, number: int, state: Any, given: Any, cotangents: dict[int, Any]) -> None:
        segment = self._segments[number]
        arriving = [cotangents.pop(i, None) for i in segment.outputs]
        if all(c is None for c in arriving):
            return
        groups = [{i: state[i] for i in segment.arguments}, {i: given(i) for i in segment.given}]

        def varies(value: int, x: Any) -> bool:
            floats = (jnp.issubdtype(a.dtype, jnp.inexact) for a in jax.tree.leaves(x))
            return value in self._varies and all(floats)

        varied, fixed = (
            [[x if varies(i, x) == wanted else None for i, x in group.items()] for group in groups]
            for wanted in (True, False)
        )
        pulled = _pulled(segment.run, varied, fixed, segment.constants, arriving)
        for i, x in zip(itertools.chain(*groups), itertools.chain(*pulled), strict=True):
            if x is not None:
                cotangents[i] = _sum(cotangents[i], x) if i in cotangents else x
        jax.block_until_ready(pulled)
