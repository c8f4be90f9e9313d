"""Codes unpacked and decoded in the forms that XLA vectorizes on a CPU."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxquant.backends.common.int8_form import Rounded, block_length
from jaxquant.backends.common.tiles import materialize
from jaxquant.formats import Format, codec
from jaxquant.formats.elements import Float, container
from jaxquant.formats.packing import unpack


def unpack_on_cpu(packed: jax.Array, bits: int, count: int, signed: bool = False) -> jax.Array:
    """`unpack` as a pass of its own, for one CPU: fused, it keeps a loop from being vectorized."""
    if bits not in (1, 2, 4):
        codes = unpack(packed, bits, count, signed)
        return codes if codes is packed else materialize(codes)
    # Bytes, constant masks and a reshape outside the loop are what LLVM turns into shuffles.
    x = lax.bitcast_convert_type(packed, container(8, signed))[..., None]
    each = [(x << shift) >> (8 - bits) for shift in range(8 - bits, -1, -bits)]
    codes = each[0]
    for phase, other in enumerate(each[1:], 1):
        codes = jnp.where(np.eye(len(each), dtype=bool)[phase], other, codes)
    codes = materialize(codes)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * len(each))[..., :count]


def aliased(codes: jax.Array, alias: int) -> jax.Array:
    """`codes`, disguised so that XLA shares no work between aliases. LLVM removes the disguise."""
    return codes ^ alias ^ alias if alias else codes


def phases(packed: jax.Array, bits: int, signed: bool = False, alias: int = 0) -> list[jax.Array]:
    """The codes of whole groups of bytes, as int32: the first of each group, the second, ...

    >>> [phase.tolist() for phase in phases(jnp.array([225, 7], jnp.uint8), 4, signed=True)]
    [[1, 7], [-2, 0]]
    """
    if bits in (8, 16, 32):
        return [aliased(packed, alias)]
    if bits == 4 and signed:  # Read as signed, a byte gives its high nibble in one shift.
        pairs = lax.bitcast_convert_type(aliased(packed, alias), jnp.int8).astype(jnp.int32)
        return [(pairs << 28) >> 28, pairs >> 4]
    width = math.lcm(bits, 8) // 8
    columns = [aliased(packed[..., i::width], alias).astype(jnp.int32) for i in range(width)]
    result = []
    for start in range(0, 8 * width, bits):
        word = columns[start // 8] >> start % 8
        for i in range(start // 8 + 1, (start + bits - 1) // 8 + 1):
            word |= columns[i] << (8 * i - start)
        result.append((word << (32 - bits)) >> (32 - bits) if signed else word & (2**bits - 1))
    return result


def decode_through_float16(element: Float, codes: jax.Array) -> jax.Array:
    """`Float.decode` to float32 by way of float16, which hardware converts."""
    spare = 5 - element.exponent
    if (
        element.wide
        or element.bits > 8
        or element.specials not in (("finite", "fn") if spare else ("ieee",))
    ):
        return element.decode(codes, jnp.float32)
    # The shift that aligns the significands leaves copies of the sign, which are cleared.
    top = codes.astype(jnp.int16) << (16 - element.bits)
    half = (top >> spare) & (-0x8000 | 0x7FFF >> spare)
    y = lax.bitcast_convert_type(half, jnp.float16).astype(jnp.float32)
    y = y * 2.0 ** (element.min_exponent + 14) if spare else y
    if element.specials == "fn":
        return jnp.where(jnp.abs(y) > element.range[1], jnp.nan, y)
    return y


def levels(format: Format, codes: jax.Array, dtype: DTypeLike, *zero: jax.Array) -> jax.Array:
    """What scalar codes stand for before they are scaled, less an integer's `zero` point."""
    if isinstance(format.scalar, Float):
        return decode_through_float16(format.scalar, codes)
    return format.scalar.decode(codes, dtype, *zero)


def lift_of(x: Rounded) -> jax.Array:
    """A power of two for each row, by which its values are multiplied as they are decoded.

    XLA flushes subnormal floats. A row whose values are all under 2**-63 is lifted clear of those.
    In any other row they are too small to count.
    """
    format, length = x.format, block_length(x.format, x.shape[-1], "floats")
    fine, coarse = codec.steps(format, x.grid, x.shape)
    size = x.per_block(
        jnp.abs(fine * max(map(abs, format.element.range)) * coarse), "scale", length
    )
    if format.offset and not format.offset.is_zero_point:
        size += jnp.abs(x.offsets(length))
    return jnp.where(size.max(-1, keepdims=True) < 2.0**-63, 2.0**40, 1).astype(fine.dtype)
