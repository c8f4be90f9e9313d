"""A few rows times a weight in any format on an accelerator, with no decoded copy in memory.

On a GPU, XLA fuses only a plain conversion into a matrix product, but anything into a reduction.
So there the sums are written as reductions, which all share one pass over the codes. Where a byte
holds several codes, they are multiplied by *phase*, as in `few_rows`, and never interleaved.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxquant.backends.base import Target
from jaxquant.backends.common.decoded import block_scales
from jaxquant.backends.common.int8_form import Rounded, block_length
from jaxquant.backends.common.tiles import materialize, matrix_dot
from jaxquant.backends.xla.decoding import aliased, levels, phases
from jaxquant.backends.xla.few_rows import Decode, add_each, as_result, byte_group
from jaxquant.contraction import Contraction
from jaxquant.formats import Codebook, Vectors, blocks, codec, packing, scales

# Rows of the weight that share each load of the other side, and the sums that fit in registers.
_ROWS_AT_ONCE, _SUMS_AT_ONCE = 4, 32
# The products with decoded integers that XLA still fuses. Other codes take longer to decode.
_MOST_TERMS = 64


def _decoder(x: Rounded, total: DTypeLike, target: Target) -> tuple[list[jax.Array], Decode]:
    """The weight's arrays, as (..., rows, any), and a function that decodes rows into phases."""
    format, k = x.format, x.shape[-1]
    element, length = format.element, block_length(format, k, "floats")
    count = byte_group(format)
    if isinstance(element, Vectors) or (length or 0) % count:

        def decode_whole(codes: jax.Array, alias: int = 0) -> list[jax.Array]:
            values = codec.decode(aliased(codes, alias).reshape(x.codes.shape), format, x.grid, k)
            return [values.reshape(*codes.shape[:2], -1)]

        return [x.codes], decode_whole
    packed = blocks.pad_last(x.as_bytes(), packing.packed_length(count, format.bits))

    def decode(packed: jax.Array, *own: jax.Array, alias: int = 0) -> list[jax.Array]:
        each = phases(packed, format.bits, element.signed, alias)
        block = (1, length and length // count)
        own = scales.read(own[0]), *own[1:]
        scale, *offset = (blocks.expand(p.astype(total), block, each[0].shape) for p in own)
        zero = [offset.pop()] if format.offset and format.offset.is_zero_point else []
        if isinstance(element, Codebook) and target.platform != "tpu":
            # One load, where `decode`'s tree of selections is too large to be fused.
            table = jnp.asarray(element.levels, jnp.float32)
            found = [table.at[codes].get(mode="clip") for codes in each]
        else:
            found = [levels(format, codes, total, *zero) for codes in each]
        return [sum(offset, level * scale) for level in found]

    offsets = [x.offsets(length)] if format.offset else []
    return [packed, block_scales(x, length), *offsets], decode


def product(
    c: Contraction, weight: Rounded, side: int, other: jax.Array, dtype: DTypeLike, target: Target
) -> jax.Array:
    """The product with `other`, which is in its own axes and may be held as `dtype`.

    It is float32, unless `dtype` is int32, which integers with a scale of 1 may ask for.
    """
    arrays, decode = _decoder(weight, jnp.int32 if dtype == jnp.int32 else jnp.float32, target)
    arrays = [a.reshape(*c.matrix_shape(side)[:2], -1) for a in arrays]
    count = len(jax.eval_shape(decode, *arrays))
    x = blocks.pad_last(c.matrix(other, 1 - side).astype(dtype), count)
    x = jnp.moveaxis(x.reshape(*x.shape[:2], -1, count), 3, 0)
    if target.platform == "tpu":
        planes = zip(jnp.unstack(x), decode(*arrays), strict=True)
        products = (matrix_dot(v, w.astype(dtype), jnp.float32) for v, w in planes)
        total = functools.reduce(jnp.add, products)
    else:
        # XLA gives up a fusion that grows too large, so the other rows get a pass of their own.
        most = (_MOST_TERMS if weight.format.integer else _MOST_TERMS // 2) // count
        groups = [x[:, :, start : start + most] for start in range(0, x.shape[2], most)]
        # Each is stored whole: a fusion with a buffer for every row would have too many.
        several = (materialize((group, arrays)) for group in groups)
        passes = several if groups[1:] else [(materialize(x), arrays)]
        sums = [_reduce(rows, own, decode, most, target) for rows, own in passes]
        total = jnp.concatenate(sums, 1)
    return as_result(c, total, side)


def _reduce(
    x: jax.Array, arrays: list[jax.Array], decode: Decode, most: int, target: Target
) -> jax.Array:
    """Multiplies (phases, batch, M, any) by the weight, with at most `most` sums at a time."""
    m, n, terms = x.shape[2], arrays[0].shape[1], []
    # Codes that come without their scales cannot be cut up.
    whole = target.partitioned or len(arrays) == 1
    room = min(most, _SUMS_AT_ONCE) // m
    parts = 1 if whole else math.gcd(n, _ROWS_AT_ONCE, 1 << room.bit_length() - 1)
    for part in zip(*(jnp.split(a, parts, 1) for a in arrays), strict=True):
        for first in range(0, m, 2):
            # XLA reckons that each operand of a reduction decodes a shared weight anew, and writes
            # the weight out where that seems cheaper. So no two operands seem to share it.
            planes = list(enumerate(decode(*part, alias=first)))
            pair = (
                functools.reduce(jnp.add, (w * x[i, :, row, None] for i, w in planes))
                for row in range(first, min(first + 2, m))
            )
            terms.append(tuple(pair))
    if target.partitioned:  # Devices add up plain sums, but gather those of a joint reduction.
        sums = [term.sum(2, term.dtype) for pair in terms for term in pair]
    else:
        sums = _joint_sums(terms)
    return jnp.concatenate([jnp.stack(sums[i * m : (i + 1) * m], 1) for i in range(parts)], 2)


def _joint_sums(pairs: list[tuple[jax.Array, ...]]) -> list[jax.Array]:
    """The sum of each term over its last axis, in one reduction.

    Two floats go as one complex number, so that they are one operand and can share an alias.
    """
    operands = []
    for pair in pairs:
        floats = len(pair) == 2 and pair[0].dtype == jnp.float32
        operands += [lax.complex(*pair)] if floats else list(pair)
    sums = lax.reduce(operands, [jnp.zeros((), x.dtype) for x in operands], add_each, (2,))
    return [part for z in sums for part in ((z.real, z.imag) if jnp.iscomplexobj(z) else (z,))]
