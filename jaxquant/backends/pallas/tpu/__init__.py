"""Pallas kernels for TPU v5e and later. `pallas.kernels` lists what such a package provides."""

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from jaxquant.backends.pallas.tpu.grid import Tiles
from jaxquant.backends.pallas.tpu.ozaki import elementwise, slice_product
from jaxquant.backends.pallas.tpu.packed import multiply, side_for
from jaxquant.backends.pallas.tpu.products import block_product, product
from jaxquant.backends.pallas.tpu.quantize import can_quantize, quantize

FLOATS = jnp.bfloat16, jnp.float32


def interpreter() -> object:
    return pltpu.InterpretParams(detect_races=True)
