"""Codes unpacked in the forms that XLA vectorizes on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.backends.xla.tiles import stored
from jaxquant.formats.elements import container
from jaxquant.formats.packing import unpack


def unpack_on_cpu(packed: jax.Array, bits: int, count: int, signed: bool = False) -> jax.Array:
    """`unpack` as a pass of its own, for one CPU: fused, it keeps a loop from being vectorized."""
    if bits not in (1, 2, 4):
        codes = unpack(packed, bits, count, signed)
        return codes if codes is packed else stored(codes)
    # Bytes, constant masks and a reshape outside the loop are what LLVM turns into shuffles.
    x = lax.bitcast_convert_type(packed, container(8, signed))[..., None]
    each = [(x << shift) >> (8 - bits) for shift in range(8 - bits, -1, -bits)]
    codes = each[0]
    for phase, other in enumerate(each[1:], 1):
        codes = jnp.where(np.eye(len(each), dtype=bool)[phase], other, codes)
    codes = stored(codes)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * len(each))[..., :count]
