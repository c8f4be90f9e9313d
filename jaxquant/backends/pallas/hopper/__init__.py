"""Mosaic GPU kernels for Hopper. `pallas.kernels` lists what such a package provides."""

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxquant.backends.pallas.hopper.ozaki import elementwise, slice_product
from jaxquant.backends.pallas.hopper.pipeline import Tiles
from jaxquant.backends.pallas.hopper.products import block_product, product
from jaxquant.backends.pallas.hopper.quantize import can_quantize, quantize

FLOATS = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64


def interpreter() -> object:
    """The interpreter's parameters. They are made on request, since jax 0.10 has no such class."""
    return plgpu.InterpretGPUParams(detect_races=True)
