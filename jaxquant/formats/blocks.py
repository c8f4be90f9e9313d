"""Moving between an array and one value for each of its blocks. Edge blocks may be short.

>>> reduce(jnp.max, jnp.arange(5).reshape(1, 5), (1, 2)).tolist()
[[1, 3, 4]]
>>> expand(jnp.array([[1, 3, 4]]), (1, 2), (1, 5)).tolist()
[[1, 1, 3, 3, 4]]
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxquant.formats.format import Block, aligned

Shape = tuple[int, ...]

# With up to this many rows on one side, reading the other side costs more than multiplying.
FEW_ROWS = 32
# XLA gives each block an 8-bit product of its own only from this length up.
LONG_BLOCK = 128
# The entries that are decoded at a time: for a CPU's cache, and for an accelerator's many cores.
_CPU_TILE, _DEVICE_TILE = 2**20, 2**24


def pad_last(x: jax.Array, multiple: int) -> jax.Array:
    """Pads the last axis with zeros to a multiple."""
    extra = -x.shape[-1] % multiple
    return x if extra == 0 else jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)])


def counts(shape: Shape, block: Block) -> Shape:
    """The number of blocks along each axis."""
    sizes = aligned(block, len(shape))
    return tuple(1 if b is None else -(-n // b) for n, b in zip(shape, sizes, strict=True))


def reduce(extreme: Callable[..., jax.Array], x: jax.Array, block: Block) -> jax.Array:
    """`jnp.max` or `jnp.min` of each block, and 0 for an empty one."""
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
        x = jnp.pad(x, padding, mode="edge")
    return extreme(x.reshape(shape), tuple(axes)).reshape(result)


def expand(values: jax.Array, block: Block, shape: Shape) -> jax.Array:
    """Repeats each block's value, so that the result broadcasts against `shape`."""
    for axis, size in enumerate(aligned(block, len(shape))):
        if size is not None and size != 1 and values.shape[axis] != 1:
            values = jnp.repeat(values, size, axis)
            values = jax.lax.slice_in_dim(values, 0, shape[axis], axis=axis)
    return values


def refine(values: jax.Array, block: Block, finer: Block, shape: Shape) -> jax.Array:
    """As `expand`, to one value for each of the `finer` blocks that `block` is made of."""
    pairs = zip(aligned(block, len(shape)), aligned(finer, len(shape)), strict=True)
    ratio = tuple(None if big is None or small is None else big // small for big, small in pairs)
    return expand(values, ratio, counts(shape, finer))


def map_row_tiles(
    fn: Callable[..., jax.Array], arrays: Sequence[jax.Array], k: int, on_cpu: bool = True
) -> jax.Array:
    """`fn(*arrays)`, some rows at a time, so that no more than a tile is ever decoded.

    The arrays and the result have shape (batch, rows, ...), and a row stands for `k` entries.
    """
    entries = _CPU_TILE if on_cpu else _DEVICE_TILE
    return map_rows(fn, arrays, max(entries // (len(arrays[0]) * k), 1))


def map_rows(fn: Callable[..., jax.Array], arrays: Sequence[jax.Array], most: int) -> jax.Array:
    """`fn(*arrays)`, at most `most` rows at a time. All have shape (batch, rows, ...)."""
    batch, rows = arrays[0].shape[:2]
    if rows <= most:
        return fn(*arrays)
    count = -(-rows // most)
    size = -(-rows // count)

    def tile(start: jax.Array | int) -> jax.Array:
        return fn(*(jax.lax.dynamic_slice_in_dim(x, start, size, 1) for x in arrays))

    def step(index: jax.Array, result: jax.Array) -> jax.Array:
        start = jnp.minimum(index * size, rows - size)  # The last tile may overlap.
        return jax.lax.dynamic_update_slice_in_dim(result, tile(start), start, 1)

    one = jax.eval_shape(lambda: tile(0))
    empty = jnp.zeros((batch, rows, *one.shape[2:]), one.dtype)
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(count), step, empty)
