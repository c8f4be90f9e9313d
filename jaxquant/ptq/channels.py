"""Finds the channels of a function that can be rescaled through its parameters alone.

A *channel* starts where a parameter multiplies an activation: at an entry of a gain, or at a row
of a weight. Dividing that parameter by a factor divides everything downstream by it, for as long as
each step is linear in the channel, or is a ReLU. A bias on the way is divided too. If every path
ends in a product with a weight, multiplying those weights' columns restores the result. Any other
step, such as a residual sum, a softmax or the output, *pins* the channel.

The traced function is run on labels in place of values. They are NumPy arrays that broadcast to
the value's shape, so they stay small.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.interpreter.products import axis_names
from jaxquant.jaxprs import compat, primitives
from jaxquant.jaxprs.bodies import call_of, loop_of
from jaxquant.jaxprs.compat import Equation, Program


class Entries(NamedTuple):
    """Labels a rearrangement of the parameter `leaf`. `at` has each entry's index in it."""

    leaf: int
    at: tuple[np.ndarray, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*(i.shape for i in self.at))


class Fold(NamedTuple):
    """Entries to scale by their `channels`' factors: `power` is −1 at a start, 1 at an end."""

    entries: Entries
    channels: np.ndarray
    power: int


# What a value is: a parameter's entries, an activation's channel numbers, 0, or None if unknown.
Label = Entries | np.ndarray | int | None


def _compact(x: np.ndarray) -> np.ndarray:
    for axis in range(x.ndim):
        first = x[(slice(None),) * axis + (slice(1),)]
        x = first if (x == first).all() else x
    return x.copy()


def _axes(eqn: Equation) -> list[list[Any]]:
    """Names for the axes of a product's lhs, rhs and result, as in an einsum."""
    if eqn.primitive.name == "dot_general":
        return axis_names(eqn)
    roles, names = [("batch", "in"), ("out", "in"), ("batch", "out")], []
    for side, spec in enumerate(eqn.params["dimension_numbers"]):
        channels = dict(zip(spec[:2], roles[side], strict=True))
        names.append([channels.get(axis, (side, axis)) for axis in range(len(spec))])
    return names


def _aligned(x: np.ndarray, axes: list[Any], wanted: list[Any]) -> np.ndarray | None:
    """Rearranges labels from `axes` to `wanted`; None if they vary along a dropped axis."""
    sizes = {name: size for name, size in zip(axes, x.shape, strict=True) if size > 1}
    if not sizes.keys() <= set(wanted):
        return None
    order = [list(sizes).index(name) for name in wanted if name in sizes]
    return x.squeeze().transpose(order).reshape([sizes.get(name, 1) for name in wanted])


class Channels:
    """The channels of a program whose arguments are the parameters, numbered as `leaves`.

    Attributes:
        folds: The parameter entries that each channel's factor divides or multiplies.
        pinned: For each channel, whether its factor must be 1.
        narrow: Whether the program has floats of under 32 bits.
    """

    def __init__(self, program: Program, leaves: Sequence[int]) -> None:
        self.folds: list[Fold] = []
        self.pinned, self.narrow = np.zeros(0, bool), False
        shapes = {leaf: aval.shape for leaf, aval in zip(leaves, program.in_avals, strict=True)}
        self._uses = {leaf: np.zeros(shape, np.uint16) for leaf, shape in shapes.items()}
        labels = [Entries(i, np.indices(x, sparse=True)) if x else None for i, x in shapes.items()]
        self._pin(*map(self._used, self._run(program, labels)))
        # An entry that is used twice, as in a tied embedding, cannot be rescaled for one use.
        # Unused entries, as in a table of positions, may join a channel when the input is longer.
        partial = {leaf: not uses.all() for leaf, uses in self._uses.items()}
        for entries, channels, _ in self.folds:
            shared = (self._uses[entries.leaf][entries.at] > 1) | partial[entries.leaf]
            self._pin(np.broadcast_to(channels, shared.shape)[shared])

    def _run(self, program: Program, labels: Sequence[Label]) -> list[Label]:
        def constant(x: Any) -> Label:
            known = np.ndim(x) == 0 and not isinstance(x, jax.Array)
            return 0 if known and x == 0 else None

        return program.evaluate(labels, self._apply, constant)

    def _used(self, x: Label) -> Label:
        if isinstance(x, Entries):
            uses = self._uses[x.leaf]
            np.add.at(uses.ravel(), np.ravel_multi_index(x.at, uses.shape).ravel(), np.uint16(1))
        return x

    def _pin(self, *labels: Label) -> None:
        for x in labels:
            if isinstance(x, np.ndarray):
                self.pinned[x] = True

    def _start(self, entries: Entries, shape: Sequence[int]) -> np.ndarray:
        channels = len(self.pinned) + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        self.pinned = np.append(self.pinned, np.zeros(channels.size, bool))
        self.folds.append(Fold(entries, channels, -1))
        return channels

    def _fold(self, entries: Entries, channels: np.ndarray, power: int) -> None:
        """Records a `Fold`, or pins the channels if some entry meets more than one of them."""
        if np.broadcast_shapes(entries.shape, channels.shape) == entries.shape:
            self.folds.append(Fold(entries, channels, power))
        else:
            self._pin(channels)

    def _product(self, *factors: Label) -> Label:
        """The label of a product: the factor with the most free channels. The rest are pinned."""
        own = [x for x in factors if isinstance(x, np.ndarray)]
        own.sort(key=lambda x: (~self.pinned[x]).sum())
        self._pin(*own[:-1])
        return own[-1] if own else None

    def _contraction(self, eqn: Equation, labels: list[Label]) -> Label:
        axes, carried = _axes(eqn), list[Label]()
        for side, x in enumerate(labels):
            own, other = axes[side], labels[1 - side]
            if isinstance(x, Entries):
                rows = [n if name in axes[2] else 1 for name, n in zip(own, x.shape, strict=True)]
                carried.append(_aligned(self._start(x, rows), own, axes[2]))
            elif isinstance(x, np.ndarray):
                moved = _aligned(x, own, axes[1 - side if isinstance(other, Entries) else 2])
                if moved is None:
                    self._pin(x)
                elif isinstance(other, Entries):
                    self._fold(other, moved, 1)
                else:  # The channels pass through, as those of attention's values do.
                    carried.append(moved)
        return self._product(*carried)

    def _moved(self, eqn: Equation, x: Label) -> list[Label]:
        def move(part: np.ndarray) -> list[np.ndarray]:
            whole = np.broadcast_to(part.astype(np.int32), eqn.invars[0].aval.shape)
            return [_compact(np.asarray(y)) for y in compat.bind(eqn, [whole])]

        if isinstance(x, Entries):
            return [Entries(x.leaf, index) for index in zip(*map(move, x.at), strict=True)]
        return [*move(x)] if isinstance(x, np.ndarray) else [x] * len(eqn.outvars)

    def _layers(self, eqn: Equation, labels: list[Label]) -> list[Label]:
        """Propagates labels through a scan over stacked parameters, by unrolling it."""
        loop, steps = loop_of(eqn), range(eqn.params["length"])
        carry = labels[loop.carry]
        self._pin(*labels[loop.xs])
        for step in reversed(steps) if eqn.params["reverse"] else steps:
            xs = [
                Entries(x.leaf, tuple(i[step % len(i), ...] for i in x.at))
                if isinstance(x, Entries)
                else None
                for x in labels[loop.xs]
            ]
            results = self._run(loop.body, [*labels[loop.consts], *carry, *xs])
            carry = results[: loop.carried]
            self._pin(*map(self._used, results[loop.carried :]))
        return carry + [None] * (len(eqn.outvars) - loop.carried)

    def _apply(self, eqn: Equation, labels: list[Label]) -> list[Label]:
        name, p = eqn.primitive.name, eqn.params
        dtypes: list[Any] = [getattr(v.aval, "dtype", bool) for v in (*eqn.invars, *eqn.outvars)]
        floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
        self.narrow |= any(dtype.itemsize < 4 for dtype in floats)
        if name != "shard_map" and (body := call_of(eqn)):
            return self._run(body, labels)
        if name == "scan" and any(isinstance(x, Entries) for x in labels[loop_of(eqn).xs]):
            return self._layers(eqn, labels)
        if name in primitives.MOVING and len(labels) == 1 and len(floats) == len(dtypes):
            same = name in primitives.UNCHANGING or name == "convert_element_type"
            return labels if same else self._moved(eqn, labels[0])
        entries = [x for x in map(self._used, labels) if isinstance(x, Entries)]
        channels = [x for x in labels if isinstance(x, np.ndarray)]
        grouped = p.get("feature_group_count", 1) * p.get("batch_group_count", 1) > 1
        if name in ("dot_general", "conv_general_dilated") and not grouped:
            return [self._contraction(eqn, labels)]
        if name == "mul":
            result = self._product(*channels, *(self._start(x, x.shape) for x in entries))
        elif name == "div" and isinstance(labels[0], np.ndarray):
            result = labels[0]
            self._pin(labels[1])
        elif name in ("add", "sub") and entries and channels:
            result = channels[0]
            self._fold(entries[0], result, -1)
        elif name == "max" and channels and any(isinstance(x, int) for x in labels):
            result = channels[0]
        else:
            self._pin(*channels)
            return [None] * len(eqn.outvars)
        # An operand may be a scalar, but the result's labels need all of its axes.
        axes = np.zeros((1,) * eqn.outvars[0].aval.ndim, int)
        return [result + axes if isinstance(result, np.ndarray) else None]
