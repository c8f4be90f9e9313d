"""Codebooks of vectors: fitting one to each tile by k-means, and looking entries up.

A *tile* is a block of rows and columns that share a codebook. Codebooks have shape (..., tile rows,
tile columns, entries, dimension). Fitting starts from farthest points, so it needs no seed, and a
tile that has no more distinct tuples than entries is kept exactly.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.formats import blocks
from jaxquant.formats.elements import Vectors

_ITERATIONS = 20
# Tiles or codebooks with more entries than this, and far more than the data, are a mistake.
_MANY = 2**26


def _tiles(y: jax.Array, element: Vectors) -> jax.Array:
    """(..., rows, K) as (tiles, points, dimension), with infinity past the edges."""
    (rows, columns), (down, across) = element.tile, blocks.counts(y.shape[-2:], element.tile)
    edges = [(0, -y.shape[-2] % rows), (0, -y.shape[-1] % columns)]
    y = jnp.pad(y, [(0, 0)] * (y.ndim - 2) + edges, constant_values=jnp.inf)
    y = y.reshape(-1, down, rows, across, columns).swapaxes(2, 3)
    return y.reshape(-1, rows * columns // element.dimension, element.dimension)


def _distances(points: jax.Array, centres: jax.Array) -> jax.Array:
    """Squared distances of shape (points, centres), over the coordinates that are finite."""
    total = jnp.zeros((len(points), len(centres)), points.dtype)
    for axis in range(points.shape[1]):
        column = points[:, axis, None]
        total += jnp.where(jnp.isfinite(column), jnp.square(column - centres[None, :, axis]), 0)
    return total


def _nearest(points: jax.Array, centres: jax.Array) -> jax.Array:
    return lax.argmin(_distances(points, centres), 1, jnp.int32)


def _k_means(points: jax.Array, count: int) -> jax.Array:
    present = jnp.isfinite(points)
    filled = jnp.where(present, points, 0)

    def farthest(gaps: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        # Whole tuples go first: one cut short by the edge may match one of them.
        whole = jnp.where(present.all(1), gaps, 0)
        centre = filled[lax.argmax(jnp.where(whole.max() > 0, whole, gaps), 0, jnp.int32)]
        return jnp.minimum(gaps, _distances(points, centre[None])[:, 0]), centre

    def improve(centres: jax.Array, _: None) -> tuple[jax.Array, None]:
        owner = _nearest(points, centres)
        sums = jnp.zeros_like(centres).at[owner].add(filled)
        members = jnp.zeros_like(centres).at[owner].add(present.astype(points.dtype))
        return jnp.where(members > 0, sums / jnp.maximum(members, 1), centres), None

    _, centres = lax.scan(farthest, jnp.full_like(filled[:, 0], jnp.inf), length=count)
    return lax.scan(improve, centres, length=_ITERATIONS)[0]


def fit(codes: jax.Array, element: Vectors) -> jax.Array:
    """A codebook for integer codes of shape (..., rows, K)."""
    shape = (*blocks.counts(codes.shape, element.tile), 2**element.index_bits, element.dimension)
    if codes.size == 0:
        return jnp.zeros(shape, element.entry.dtype)
    entries = math.prod(shape[:-2]) * max(math.prod(shape[-2:]), math.prod(element.tile))
    if entries > max(_MANY, 4 * codes.size):
        raise ValueError(
            f"Tiles of {element.tile} with codebooks of {shape[-2]} tuples take {entries} entries, "
            f"for data of {codes.size}. Use tiles that fit the matrix, and fewer index bits."
        )
    tiles = _tiles(codes.astype(jnp.float32), element)
    centres = lax.map(lambda points: _k_means(points, shape[-2]), tiles)
    return jnp.rint(centres).astype(element.entry.dtype).reshape(shape)


def assign(codes: jax.Array, codebook: jax.Array, element: Vectors) -> jax.Array:
    """The index of the entry nearest to each tuple, of shape (..., rows, K / dimension)."""
    *lead, length, k = codes.shape
    count = -(-k // element.dimension)
    if codes.size == 0:
        return jnp.zeros((*lead, length, count), element.dtype)
    rows, columns = element.tile[0], element.tile[1] // element.dimension
    *_, down, across = shape = blocks.counts(codes.shape, element.tile)
    books = jnp.broadcast_to(codebook, shape + codebook.shape[-2:]).astype(jnp.float32)
    tiles = _tiles(codes.astype(jnp.float32), element)
    index = lax.map(lambda pair: _nearest(*pair), (tiles, books.reshape(-1, *books.shape[-2:])))
    index = index.reshape(-1, down, across, rows, columns).swapaxes(2, 3)
    index = index.reshape(*lead, down * rows, across * columns)
    return index[..., :length, :count].astype(element.dtype)


def look_up(index: jax.Array, codebook: jax.Array, element: Vectors, k: int) -> jax.Array:
    """The integer codes, of shape (..., rows, k), that indices stand for."""
    if index.size == 0:
        return jnp.zeros((*index.shape[:-1], k), codebook.dtype)
    entries = codebook.reshape(-1, element.dimension)
    first = jnp.arange(0, len(entries), codebook.shape[-2], dtype=jnp.int32)
    block = (element.tile[0], element.tile[1] // element.dimension)
    first = blocks.expand(first.reshape(codebook.shape[:-2]), block, index.shape)
    places = first + index.astype(jnp.int32)
    tuples = entries.at[places].get(mode="clip", wrap_negative_indices=False)
    return tuples.reshape(*index.shape[:-1], -1)[..., :k]
