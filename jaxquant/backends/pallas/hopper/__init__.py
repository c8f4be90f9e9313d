"""Mosaic GPU kernels for Hopper. `pallas.kernels` lists what such a package provides."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxquant.backends.pallas.hopper.levels import can_decode
from jaxquant.backends.pallas.hopper.ozaki import elementwise, slice_product
from jaxquant.backends.pallas.hopper.packed import weight_product
from jaxquant.backends.pallas.hopper.pipeline import Tiles
from jaxquant.backends.pallas.hopper.products import block_product, product
from jaxquant.backends.pallas.hopper.quantize import can_quantize, quantize
from jaxquant.backends.pallas.launch import Launcher

FLOATS = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64
_H100_CORES = 132


def launcher(device_kind: str, interpret: bool) -> Launcher:
    if interpret:
        # So few blocks that small products still take turns and split their sums.
        return Launcher(plgpu.InterpretGPUParams(detect_races=True), cores=2)
    present = (
        d.core_count for d in jax.devices() if d.platform == "gpu" and d.device_kind == device_kind
    )
    return Launcher(cores=next(present, _H100_CORES))
