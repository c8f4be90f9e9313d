"""`Contraction`: the shapes and axes of one `dot_general`, as schemes and backends see it.

Convolutions and ragged products are rearranged into a `dot_general` before they get here, so
schemes and backends see nothing else. Side 0 is the lhs and side 1 the rhs. A *row* of either
side is one vector along its contracted axes.

    >>> c = Contraction((5, 3), (3, 2), (((1,), (0,)), ((), ())), jnp.dtype("float32"))
    >>> c.k, c.out_shape, c.matrix_shape(1)
    (3, (5, 2), (1, 2, 3))
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

Axes = tuple[int, ...]
Shape = tuple[int, ...]
DimensionNumbers = tuple[tuple[Axes, Axes], tuple[Axes, Axes]]

# Invariant: every partial sum fits in int32. A product of two int8 values is at most 2**14 in
# magnitude, so this many of them stay below 2**31. Longer contractions are cut into chunks.
MAX_EXACT_TERMS = 2**17 - 1


@dataclasses.dataclass(frozen=True)
class Contraction:
    """The shapes of a `dot_general`, and the dtype of its result.

    Under `jax.export`, sizes may be symbolic: test `isinstance(size, int)` before comparing.
    `operand_dtype` is the operands' common type before a scheme changed them, if that is known.
    """

    lhs_shape: Shape
    rhs_shape: Shape
    dimension_numbers: DimensionNumbers
    dtype: np.dtype
    operand_dtype: np.dtype | None = None

    def shape(self, side: int) -> Shape:
        return (self.lhs_shape, self.rhs_shape)[side]

    def contracted(self, side: int) -> Axes:
        return self.dimension_numbers[0][side]

    def batch(self, side: int) -> Axes:
        return self.dimension_numbers[1][side]

    def free(self, side: int) -> Axes:
        taken = self.contracted(side) + self.batch(side)
        return tuple(a for a in range(len(self.shape(side))) if a not in taken)

    def groups(self, side: int) -> tuple[Axes, Axes, Axes]:
        """The batch, free and contracted axes of one side."""
        return self.batch(side), self.free(side), self.contracted(side)

    def order(self, side: int) -> Axes:
        """The transposition that puts one side's axes in the order of `groups`."""
        return sum(self.groups(side), ())

    def matrix_shape(self, side: int) -> Shape:
        """(batch, rows, K) of one side."""
        return tuple(math.prod(self.shape(side)[a] for a in axes) for axes in self.groups(side))

    @property
    def k(self) -> int:
        """The number of terms in each sum."""
        return self.matrix_shape(0)[2]

    @property
    def is_concrete(self) -> bool:
        """Whether no size is symbolic."""
        return all(isinstance(size, int) for size in self.lhs_shape + self.rhs_shape)

    @property
    def fits_int32(self) -> bool:
        """Whether K is known to be at most `MAX_EXACT_TERMS`."""
        return jax.core.max_dim(self.k, MAX_EXACT_TERMS) == MAX_EXACT_TERMS

    @property
    def out_shape(self) -> Shape:
        lhs = tuple(self.lhs_shape[a] for a in self.batch(0) + self.free(0))
        return lhs + tuple(self.rhs_shape[a] for a in self.free(1))

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.out_shape) * self.k

    def spread(self, per_row: jax.Array, side: int) -> jax.Array:
        """Makes one value per row (contracted axes of size 1) broadcast against the result."""
        batch, free = ([per_row.shape[a] for a in axes] for axes in self.groups(side)[:2])
        other = [1] * len(self.free(1 - side))
        shape = batch + (other + free if side else free + other)
        return per_row.transpose(self.order(side)).reshape(shape)

    def matrix(self, x: jax.Array, side: int) -> jax.Array:
        """Merges an operand, or one value per row, into (batch, rows, K or 1).

        Merging sharded axes can force communication, so do it as late as possible.
        """
        shape = [math.prod(x.shape[a] for a in axes) for axes in self.groups(side)]
        return x.transpose(self.order(side)).reshape(shape)

    def from_matrix(self, x: jax.Array, side: int) -> jax.Array:
        """The inverse of `matrix` and of `view`."""
        batch, free, contracted = self.groups(side)
        shape = [self.shape(side)[a] for a in batch + free]
        shape += [1 if x.shape[-1] == 1 else self.shape(side)[a] for a in contracted]
        return x.reshape(shape).transpose(np.argsort(self.order(side)).tolist())

    def view(self, x: jax.Array, side: int) -> jax.Array:
        """An operand as (batch..., free..., K). Only contracted axes merge, so shardings last."""
        lead = [self.shape(side)[a] for a in self.batch(side) + self.free(side)]
        return x.transpose(self.order(side)).reshape(*(lead or [1]), self.k)

    def grouped(self, side: int) -> "Contraction":
        """The same product, with one side's axes in the order of `groups`, as if prepared."""
        order, shapes = self.order(side), [self.lhs_shape, self.rhs_shape]
        shapes[side] = tuple(self.shape(side)[a] for a in order)
        contracted, batch = (list(axes) for axes in self.dimension_numbers)
        for axes in (contracted, batch):
            axes[side] = tuple(map(order.index, axes[side]))
        dims = ((contracted[0], contracted[1]), (batch[0], batch[1]))
        return Contraction(shapes[0], shapes[1], dims, self.dtype, self.operand_dtype)

    def as_matrices(self) -> "Contraction":
        """The same product of operands merged by `matrix`; its result is (batch, M, N)."""
        dims = (((2,), (2,)), ((0,), (0,)))
        return Contraction(self.matrix_shape(0), self.matrix_shape(1), dims, self.dtype)

    def chunks(self, lhs: jax.Array, rhs: jax.Array) -> tuple["Contraction", jax.Array, jax.Array]:
        """Cuts the sums into pieces of at most `MAX_EXACT_TERMS` terms, padded with zeros.

        The product of what is returned has extra leading axes, one or more, to be summed.
        Piece counts are powers of two, so that a sharded contracted axis stays where it is.
        """
        if not isinstance(self.k, int):
            raise ValueError(
                f"An int8 product needs a bound on its symbolic number of terms, {self.k}. Add the "
                f"constraint '{self.k} <= {MAX_EXACT_TERMS}' to the symbolic shape."
            )
        result, operands = self, [lhs, rhs]
        while result is self or result.k > MAX_EXACT_TERMS:
            sizes = [result.lhs_shape[a] for a in result.contracted(0)]
            length = max(sizes)
            which = sizes.index(length)
            pieces = min(1 << (-(-result.k // MAX_EXACT_TERMS) - 1).bit_length(), length)
            contracted, batch = [], []
            for side, x in enumerate(operands):
                axis = result.contracted(side)[which]
                padding = [(0, -length % pieces if a == axis else 0) for a in range(x.ndim)]
                shape = (*x.shape[:axis], pieces, -(-length // pieces), *x.shape[axis + 1 :])
                operands[side] = jnp.pad(x, padding).reshape(shape)
                contracted.append(tuple(a + (a >= axis) for a in result.contracted(side)))
                batch.append((axis, *(a + (a > axis) for a in result.batch(side))))
            dims = ((contracted[0], contracted[1]), (batch[0], batch[1]))
            result = Contraction(operands[0].shape, operands[1].shape, dims, self.dtype)
        return result, operands[0], operands[1]
