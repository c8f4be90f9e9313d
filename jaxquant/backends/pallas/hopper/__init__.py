"""Mosaic GPU kernels for Hopper. `pallas.kernels` lists what such a package provides."""

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxquant.backends.devices import multiprocessors
from jaxquant.backends.pallas.hopper.ozaki import elementwise, slice_product
from jaxquant.backends.pallas.hopper.pipeline import Tiles
from jaxquant.backends.pallas.hopper.products import block_product, product
from jaxquant.backends.pallas.hopper.quantize import can_quantize, quantize
from jaxquant.backends.pallas.launch import Launcher

FLOATS = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64


def launcher(device_kind: str, interpret: bool) -> Launcher:
    if interpret:
        # So few blocks that small products still take turns and split their sums.
        return Launcher(plgpu.InterpretGPUParams(detect_races=True), cores=2)
    return Launcher(cores=multiprocessors(device_kind))
