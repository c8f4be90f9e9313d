"""`Layout`: any chain of reshapes and transposes, in a form that can be compared and undone.

The original's row-major index is read as a mixed-radix number, whose *digits* are (size, stride)
pairs. Each axis of the rearranged array is a list of digits, most significant first. Neighbours are
merged where they can be, so two chains that move elements in the same way give equal layouts.

    >>> layout = Layout.identity((4, 2, 8)).reshape((4, 16)).transpose((1, 0))
    >>> layout.storage_shape, layout.axes
    ((16, 4), (((16, 1),), ((4, 16),)))
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

Digits = tuple[tuple[int, int], ...]


def precedes(a: Any, b: Any) -> bool:
    """`a < b`, for strides of one array. Symbolic ones are ordered by which divides the other."""
    if isinstance(a, int) and isinstance(b, int):
        return a < b
    return a != b and b % a == 0


by_stride = functools.cmp_to_key(lambda a, b: precedes(b, a) - precedes(a, b))


def merged(digits: Iterable[tuple[int, int]]) -> Digits:
    result: list[tuple[int, int]] = []
    for size, stride in digits:
        if result and result[-1][1] == size * stride:
            result[-1] = (result[-1][0] * size, stride)
        elif size != 1:
            result.append((size, stride))
    return tuple(result)


@dataclasses.dataclass(frozen=True)
class Layout:
    """How an array of `shape` is rearranged into one of `storage_shape`."""

    shape: tuple[int, ...]
    axes: tuple[Digits, ...]

    @classmethod
    def identity(cls, shape: Sequence[int]) -> "Layout":
        axes = (merged([(size, math.prod(shape[i + 1 :]))]) for i, size in enumerate(shape))
        return cls(tuple(shape), tuple(axes))

    @functools.cached_property
    def is_identity(self) -> bool:
        return self == Layout.identity(self.shape)

    @property
    def storage_shape(self) -> tuple[int, ...]:
        return tuple(math.prod(size for size, _ in digits) for digits in self.axes)

    def transpose(self, order: Sequence[int]) -> "Layout":
        return Layout(self.shape, tuple(self.axes[a] for a in order))

    def reshape(self, stored: Sequence[int]) -> "Layout | None":
        """This layout followed by a reshape, or None if that splits a transposed axis unevenly."""
        if math.prod(stored) != math.prod(self.shape):
            return None
        if 0 in stored:
            return Layout(self.shape, Layout.identity(stored).axes)
        pending = list(merged(digit for digits in self.axes for digit in digits))
        axes = []
        for wanted in stored:
            digits = []
            while wanted != 1:
                size, stride = pending.pop(0)
                if size != wanted and size % wanted == 0:
                    pending.insert(0, (size // wanted, stride))
                    size, stride = wanted, stride * (size // wanted)
                if wanted % size != 0:
                    return None
                digits.append((size, stride))
                wanted //= size
            axes.append(tuple(digits))
        return Layout(self.shape, tuple(axes))

    def then(self, other: "Layout") -> "Layout | None":
        """This layout followed by `other`, or None if `other` splits a transposed axis unevenly."""
        sizes, order = other._digits()
        moved = self.reshape([sizes[i] for i in order])
        inverse = [order.index(i) for i in range(len(order))]
        return moved and moved.transpose(inverse).reshape(other.storage_shape)

    def undone(self) -> "Layout":
        """The inverse layout: from the stored array to a flat one in the original's order."""
        sizes, order = self._digits()
        flat = Layout.identity(sizes).transpose(order).reshape([math.prod(sizes)])
        assert flat is not None
        return Layout(self.storage_shape, flat.axes)

    def following(self, stored: object) -> "Layout":
        """This layout, with the leading axes that `vmap` or `scan` added or removed.

        `stored` is the stored array's shape, or anything else while a pytree holds placeholders.
        """
        if not isinstance(stored, tuple) or len(stored) < 2 or len(stored) == len(self.axes):
            return self
        extra = len(stored) - len(self.axes)
        if extra > 0:
            whole = Layout.identity(stored[:extra] + self.shape)
            return Layout(whole.shape, whole.axes[:extra] + self.axes)
        if self.axes[:-extra] == Layout.identity(self.shape).axes[:-extra]:
            return Layout(self.shape[-extra:], self.axes[-extra:])
        return self

    def _digits(self) -> tuple[list[int], list[int]]:
        """The digits' sizes in stored order, and their positions in the original's order."""
        digits = [digit for axis in self.axes for digit in axis]
        order = sorted(range(len(digits)), key=lambda i: by_stride(digits[i][1]), reverse=True)
        return [size for size, _ in digits], order

    def arrange(self, x: Any) -> Any:
        """Takes a JAX or NumPy array from `shape` to `storage_shape`."""
        sizes, order = self._digits()
        inverse = [order.index(i) for i in range(len(order))]
        return x.reshape([sizes[i] for i in order]).transpose(inverse).reshape(self.storage_shape)

    def restore(self, x: Any) -> Any:
        """The inverse of `arrange`."""
        sizes, order = self._digits()
        return x.reshape(sizes).transpose(order).reshape(self.shape)


@dataclasses.dataclass(unsafe_hash=True)
class LayoutKey:
    """A layout as a part of a pytree's structure.

    An array with the identity layout takes its leading sizes from its codes, so those sizes are no
    part of the key. `jax.tree.map` can then slice, gather or join its rows, and their number may
    be symbolic.
    """

    layout: Layout = dataclasses.field(compare=False)
    _key: object = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        shape = self.layout.shape
        self._key = (len(shape), shape[-1]) if self.layout.is_identity else self.layout

    def following(self, stored: object) -> Layout:
        """The layout for codes of the shape `stored`, as in `Layout.following`."""
        layout = self.layout
        if not (layout.is_identity and isinstance(stored, tuple) and len(stored) > 1):
            return layout.following(stored)
        shape = (*stored[:-1], layout.shape[-1])
        return layout if shape == layout.shape else Layout.identity(shape)
