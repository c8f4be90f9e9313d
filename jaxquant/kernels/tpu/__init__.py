"""Pallas kernels for TPU v5e and later. `kernels.pallas` lists what such a package provides."""

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from jaxquant.kernels.launch import Launcher
from jaxquant.kernels.tpu.grid import Tiles
from jaxquant.kernels.tpu.ozaki import elementwise, slice_product
from jaxquant.kernels.tpu.packed import packed_product
from jaxquant.kernels.tpu.products import block_product, product
from jaxquant.kernels.tpu.quantize import can_quantize, quantize

__all__ = [
    "FLOATS",
    "Tiles",
    "block_product",
    "can_quantize",
    "elementwise",
    "launcher",
    "packed_product",
    "product",
    "quantize",
    "slice_product",
]

FLOATS = jnp.bfloat16, jnp.float32


def launcher(device_kind: str, interpret: bool) -> Launcher:
    return Launcher(pltpu.InterpretParams(detect_races=True) if interpret else None)
