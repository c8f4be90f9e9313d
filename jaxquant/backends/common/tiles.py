"""Tiled loops and fusion barriers for XLA. Arrays have shape (batch, rows, ...)."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxquant.backends.base import Target

Tree = TypeVar("Tree")

# With up to this many rows on one side, reading the other side costs more than multiplying.
FEW_ROWS = 32
# Older versions drop barriers before fusing, but not control flow that depends on one.
_BARRIERS_HOLD = jax.__version_info__ >= (0, 11)


def map_rows(fn: Callable[..., jax.Array], arrays: Sequence[jax.Array], most: int) -> jax.Array:
    """`fn(*arrays)`, at most `most` rows at a time, and at least one."""
    batch, rows = arrays[0].shape[:2]
    if rows <= most:
        return fn(*arrays)
    count = -(-rows // max(most, 1))
    size = -(-rows // count)

    def tile(start: jax.Array | int) -> jax.Array:
        return fn(*(lax.dynamic_slice_in_dim(x, start, size, 1) for x in arrays))

    def step(index: jax.Array, result: jax.Array) -> jax.Array:
        start = jnp.minimum(index * size, rows - size)  # The last tile may overlap.
        return lax.dynamic_update_slice_in_dim(result, tile(start), start, 1)

    one = jax.eval_shape(lambda: tile(0))
    empty = jnp.zeros((batch, rows, *one.shape[2:]), one.dtype)
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), step, empty)


def matrix_dot(
    lhs: jax.Array, rhs: jax.Array, total: DTypeLike, precision: lax.Precision | None = None
) -> jax.Array:
    """(batch, M, K) by (batch, N, K), with no batch axis in the operation if there is one."""
    if lhs.shape[0] == 1:
        return lax.dot_general(lhs[0], rhs[0], (((1,), (1,)), ((), ())), precision, total)[None]
    return lax.dot_general(lhs, rhs, (((2,), (2,)), ((0,), (0,))), precision, total)


def zeros_like_all(
    arrays: Sequence[jax.Array], dtype: DTypeLike, shape: Sequence[int]
) -> jax.Array:
    """Zeros to start a loop's carry: inside a shard_map, they vary as all of `arrays` do."""
    return functools.reduce(jnp.add, (lax.full_like(x, 0, dtype, shape) for x in arrays))


def materialize(tree: Tree) -> Tree:
    """The same arrays, written to memory: no loop that makes them is fused with one that reads."""
    if _BARRIERS_HOLD:
        return lax.optimization_barrier(tree)
    never = lax.optimization_barrier(jnp.int32(0))
    return lax.fori_loop(jnp.int32(0), never, lambda _, t: jax.tree.map(lambda x: x + x, t), tree)


def unfused(fn: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """`fn(*args)`, fused with nothing around it. Unlike `materialize`, it copies no argument."""
    if _BARRIERS_HOLD:
        return materialize(fn(*materialize(args)))
    result, always = jax.eval_shape(fn, *args), lax.optimization_barrier(jnp.bool_(True))
    return lax.cond(always, fn, lambda *_: jnp.zeros(result.shape, result.dtype), *args)


def compiled_once(fn: Callable[..., Any], target: Target) -> Callable[..., Any]:
    """`fn`, with the hint that all sites of one shape may share its compiled code."""
    # XLA's passes over inlined copies would be most of a deep model's compilation on a CPU.
    inline = getattr(jax, "Inline", None)  # From jax 0.11.
    return jax.jit(fn, inline=inline.XLA_LATE) if inline and target.one_cpu else fn
