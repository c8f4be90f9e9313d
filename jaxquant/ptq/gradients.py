"""Reverse-mode differentiation of a `Dataflow`, with gradient checkpointing between layers.

The forward pass keeps only the values that cross a layer boundary, and the backward pass recomputes
each layer. If those values exceed a memory budget, the layers are bisected recursively.
"""

import functools
import itertools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.ptq.segments import Dataflow, Given, Segment, State, bytes_of

# A candidate cut is taken if it keeps at most 1.5 times the bytes of the best within 3 either side.
_SLACK, _NEIGHBOURS = 1.5, 3


def _narrows(graph: Dataflow) -> list[int]:
    """Guesses the layer boundaries: the positions between weights with the fewest live bytes."""
    held = graph.held_bytes()
    uses = [n for n, step in enumerate(graph.steps) if graph.has_weights(step.invars)]
    # Ties go to the last position, so that a layer's final steps stay with that layer.
    gaps = [b - int(np.argmin(held[b:a:-1])) for a, b in itertools.pairwise(uses)]
    sizes = held[gaps]
    least = (sizes[max(i - _NEIGHBOURS, 0) : i + _NEIGHBOURS + 1].min() for i in range(len(gaps)))
    triples = zip(gaps, sizes, least, strict=True)
    return [gap for gap, size, best in triples if size < math.inf and size <= _SLACK * best]


@functools.partial(jax.jit, static_argnums=0)
def _pulled(run: Any, inputs: list[Any], varied: dict[int, Any], cotangents: dict[int, Any]) -> Any:
    """A segment's VJP for its `varied` inputs. Dicts are keyed by input or output position."""

    def outputs(varied: dict[int, Any]) -> dict[int, jax.Array]:
        results = run([varied.get(place, x) for place, x in enumerate(inputs)])
        return {place: results[place] for place in cotangents}

    results, pull = jax.vjp(outputs, varied)
    return pull({place: c.astype(results[place].dtype) for place, c in cotangents.items()})[0]


def _forward(segment: Segment, state: State, given: Given) -> State:
    state = segment(state, given)
    jax.block_until_ready(list(state.values()))
    return state


class Gradient:
    """The gradient of a graph's one scalar result with respect to its watched arrays.

    It keeps at most `budget` bytes between layers. `compiled` is as in `Dataflow.cut`.
    """

    def __init__(self, graph: Dataflow, budget: float, compiled: dict[Hashable, Any]) -> None:
        self._graph, self._budget = graph, budget
        self._segments = graph.cut([(position, ()) for position in _narrows(graph)], compiled)

    def __call__(self, watched: Any, call: Any) -> Any:
        """The gradient as a pytree like `watched`, with None for arrays that have no effect."""
        (leaves, tree), graph = jax.tree.flatten(watched), self._graph
        cotangents = dict.fromkeys(graph.results, np.float32(1))
        self._pull(self._segments, graph.start(call), leaves.__getitem__, cotangents)
        return jax.tree.unflatten(tree, map(cotangents.get, graph.watched))

    def _pull(self, segments: list[Segment], state: State, given: Given, cotangents: State) -> None:
        held = sum(bytes_of(x) for segment in segments[:-1] for x in segment.outputs)
        if len(segments) > 2 and held > self._budget:
            middle, later = len(segments) // 2, [state]
            for segment in segments[:middle]:
                later.append(_forward(segment, later.pop(), given))
            self._pull(segments[middle:], later.pop(), given, cotangents)
            return self._pull(segments[:middle], state, given, cotangents)
        states = [state]
        for segment in segments[:-1]:
            states.append(_forward(segment, states[-1], given))
        for segment in reversed(segments):
            self._backward(segment, states.pop(), given, cotangents)

    def _backward(self, segment: Segment, state: State, given: Given, cotangents: State) -> None:
        arriving = {n: cotangents.pop(i) for n, i in enumerate(segment.outputs) if i in cotangents}
        inputs = segment.arrays(state, given)
        places = (n for n, i in enumerate(segment.inputs) if i in self._graph.weighted)
        varied = {n: inputs[n] for n in places if jnp.issubdtype(inputs[n].dtype, jnp.inexact)}
        pulled = jax.block_until_ready(_pulled(segment.run, inputs, varied, arriving))
        for place, x in pulled.items():
            i = segment.inputs[place]
            cotangents[i] = cotangents[i] + x if i in cotangents else x
