"""`exact_matmul`: the correctly rounded `a @ b + add`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxquant._util.types import PyTree
from jaxquant.precision import ContractionPrecision
from jaxquant.replace import primitive
from jaxquant.replace.x64 import check_arguments
from jaxquant.schemes.ozaki import ExactScheme

Addends = tuple[jax.Array, ...]
_EXACT = ContractionPrecision.parse("exact")


def _matmul(a: jax.Array, b: jax.Array, dtype: np.dtype, addends: Addends = ()) -> jax.Array:
    """Unlike `jnp.matmul`, this never transposes its result, so addends line up with it."""
    batch: tuple[int, ...] = ()
    if a.ndim > 1 and b.ndim > 2:
        shape = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (jnp.broadcast_to(x, shape + x.shape[-2:]) for x in (a, b))
        batch = tuple(range(len(shape)))
    dims = (((a.ndim - 1,), (max(b.ndim - 2, 0),)), (batch, batch))
    if a.shape[-1] == 0:  # An empty product is skipped, and its addends would be too.
        a = jnp.zeros((*a.shape[:-1], 1), a.dtype)
        b = jnp.zeros([1 if i == dims[0][1][0] else n for i, n in enumerate(b.shape)], b.dtype)
    adding = ExactScheme(adds=True) if addends else None
    config = primitive.SiteConfig(_EXACT, (_EXACT, _EXACT), adapted=adding)
    product = partial(lax.dot_general, dimension_numbers=dims, preferred_element_type=dtype)
    return primitive.replacing(product, (a, b), config, static=addends or None)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _words(
    dtype: np.dtype, count: int, a: jax.Array, b: jax.Array, addends: Addends
) -> list[jax.Array]:
    high = _matmul(a, b, dtype, addends)
    if count == 1:
        return [high]
    low = _matmul(a, b, dtype, (*addends, -high))
    return [high, jnp.where(jnp.isfinite(high), low, jnp.zeros_like(low))]


@_words.defjvp
def _words_jvp(dtype: np.dtype, count: int, primals: PyTree, tangents: PyTree) -> PyTree:
    def total(a: jax.Array, b: jax.Array, addends: Addends) -> jax.Array:
        return sum((x.astype(dtype) for x in addends), _matmul(a, b, dtype))

    words = _words(dtype, count, *primals)
    return words, [jax.jvp(total, primals, tangents)[1], *map(jnp.zeros_like, words[1:])]


@partial(jax.jit, static_argnums=0)
def _exact_matmul(words: int, a: jax.Array, b: jax.Array, *addends: jax.Array) -> list[jax.Array]:
    with jax.numpy_dtype_promotion("standard"):
        shape, dtype = jax.eval_shape(jnp.matmul, a, b).shape, jnp.result_type(a, b, *addends)
    if dtype.kind == "c" and not (jnp.iscomplexobj(a) or jnp.iscomplexobj(b)):
        a = a.astype(dtype)
    try:
        addends = tuple(jnp.broadcast_to(x, shape) for x in addends)
    except ValueError:
        raise ValueError(
            f"exact_matmul's add has shape {addends[0].shape}, which does not broadcast to the "
            f"shape of a @ b, {shape}."
        ) from None
    return _words(dtype, words, a, b, addends)


def exact_matmul(a: ArrayLike, b: ArrayLike, add: ArrayLike | None = None, words: int = 1) -> Any:
    """`a @ b + add`, with each entry the exact sum, rounded once to nearest even.

    The bits are the same on any device and mesh, and for any order of the terms. Derivatives are
    those of `a @ b + add`, with exact products.

    Args:
        a: Floats or complex numbers, shaped as for `jnp.matmul`.
        b: The same.
        add: Broadcasts to the shape of `a @ b`.
        words: With 2, returns `(hi, lo)`, where `lo` is the exact sum minus `hi`, rounded once.
            `lo` is 0 where `hi` is not finite.

    Example:
        >>> a, ones = jnp.array([1e30, 1.0, -1e30]), jnp.ones(3)
        >>> float(exact_matmul(a, ones))
        1.0
        >>> [float(word) for word in exact_matmul(a, ones, add=2.0**-40, words=2)] == [1, 2**-40]
        True
    """
    if words not in (1, 2):
        raise ValueError(f"exact_matmul gives 1 word, or 2 as (hi, lo), but got words={words!r}.")
    given = {"a": a, "b": b} | ({} if add is None else {"add": add})
    check_arguments(given)
    arrays = [jnp.asarray(float(x) if type(x) is int else x) for x in given.values()]
    for name, x in zip(given, arrays, strict=True):
        if not jnp.issubdtype(x.dtype, jnp.inexact) or x.dtype.itemsize == 1:
            raise TypeError(
                f"exact_matmul takes floats of 16 bits or more, or complex numbers, but {name} is "
                f"{x.dtype}. Cast it to a float type that holds its values."
            )
    result = _exact_matmul(words, *arrays)
    return result[0] if words == 1 else tuple(result)
