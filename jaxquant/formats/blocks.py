"""Moving between an array and one value for each of its blocks. Edge blocks may be short.

>>> reduce(jnp.max, jnp.arange(5).reshape(1, 5), (1, 2)).tolist()
[[1, 3, 4]]
>>> expand(jnp.array([[1, 3, 4]]), (1, 2), (1, 5)).tolist()
[[1, 1, 3, 3, 4]]
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxquant._util.types import Shape
from jaxquant.formats.format import Block, aligned


def pad_last(x: jax.Array, multiple: int) -> jax.Array:
    extra = -x.shape[-1] % multiple
    return x if extra == 0 else jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)])


def counts(shape: Shape, block: Block) -> Shape:
    """The number of blocks along each axis."""
    sizes = aligned(block, len(shape))
    return tuple(1 if b is None else -(-n // b) for n, b in zip(shape, sizes, strict=True))


def reduce(reduction: Callable[..., jax.Array], x: jax.Array, block: Block) -> jax.Array:
    """`jnp.max`, `jnp.min` or `jnp.sum` of each block, and 0 for an empty one."""
    result = counts(x.shape, block)
    if x.size == 0:
        return jnp.zeros(result, x.dtype)
    shape: list[int] = []
    axes, padding = [], []
    for n, count, size in zip(x.shape, result, aligned(block, x.ndim), strict=True):
        size = n if size is None or count == 1 else size
        padding.append((0, count * size - n))
        shape += [count] if size == 1 else [size] if count == 1 else [count, size]
        axes += [len(shape) - 1] * (size != 1)
    if any(extra != 0 for _, extra in padding):
        x = jnp.pad(x, padding, mode="constant" if reduction is jnp.sum else "edge")
    return reduction(x.reshape(shape), tuple(axes)).reshape(result)


def expand(values: jax.Array, block: Block, shape: Shape) -> jax.Array:
    """Repeats each block's value, so that the result broadcasts against `shape`."""
    for axis, size in enumerate(aligned(block, len(shape))):
        if size is not None and size != 1 and values.shape[axis] != 1:
            values = jnp.repeat(values, size, axis)
            values = jax.lax.slice_in_dim(values, 0, shape[axis], axis=axis)
    return values


def ratio(block: Block, finer: Block, rank: int) -> Block:
    """The sizes of `block`, in units of the `finer` blocks that it is made of."""
    pairs = zip(aligned(block, rank), aligned(finer, rank), strict=True)
    return tuple(None if big is None or small is None else big // small for big, small in pairs)


def refine(values: jax.Array, block: Block, finer: Block, shape: Shape) -> jax.Array:
    """Repeats each block's value once for each of the `finer` blocks that it is made of."""
    return expand(values, ratio(block, finer, len(shape)), counts(shape, finer))
