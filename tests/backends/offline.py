"""Compiles for a GPU or TPU that is not present. Run the tests that use it by `.ci/kernels`."""

import contextlib
import functools
import importlib.util
import os
import socket
import types
from unittest import mock

import jax
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# The name, compute capability, bytes of shared memory for a block, and multiprocessors.
GPUS = {
    "A100": ("NVIDIA A100-SXM4-80GB", (8, 0), 166912, 108),
    "L4": ("NVIDIA L4", (8, 9), 101376, 58),
    "H100": ("NVIDIA H100 80GB HBM3", (9, 0), 232448, 132),
    "B200": ("NVIDIA B200", (10, 0), 232448, 148),
    "5090": ("NVIDIA GeForce RTX 5090", (12, 0), 101376, 170),
}
# What XLA weighs when it decides to fuse: GB/s of memory, GHz, and float32 units a multiprocessor.
_RATES = {
    "A100": (2039, 1.41, 64),
    "L4": (300, 2.04, 128),
    "H100": (3352, 1.98, 128),
    "B200": (8000, 1.965, 128),
    "5090": (1792, 2.41, 128),
}
# The rest is an H100's for all.
_GPU = """
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 shared_memory_per_block: 49152
  shared_memory_per_block_optin: {shared} shared_memory_per_core: {per_core}
  threads_per_core_limit: 2048 core_count: {cores} fpus_per_core: {units}
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: {bandwidth}000000000 l2_cache_size: 52428800 clock_rate_ghz: {clock}
  device_memory_size: 84978434048 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
}}
platform_name: "CUDA" device_description_str: "{name}"
runtime_version {{ major: 13 }}
"""


@functools.cache
def gpu_devices(model):
    """Stand-ins for four GPUs of one of `GPUS`."""
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        pytest.skip("needs JAX's CUDA plugin")
    name, (major, minor), shared, cores = GPUS[model]
    bandwidth, clock, units = _RATES[model]
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    config = _GPU.format(per_core=shared + 1024, **locals())
    return topologies.get_topology_desc(
        model, "cuda", target_config=config, topology="1x1x4"
    ).devices


@functools.cache
def tpu_devices(generation):
    """Stand-ins for four TPUs of a generation such as "v5e"."""
    if importlib.util.find_spec("libtpu") is None:
        pytest.skip("needs libtpu")
    # Left to itself, libtpu asks a cloud metadata server what it is running on.
    links = {name for _, name in socket.if_nameindex()}
    if os.environ.get("TPU_SKIP_MDS_QUERY") != "1" or links - {"lo"}:
        pytest.fail("libtpu may run only with no network and TPU_SKIP_MDS_QUERY=1: use .ci/kernels")
    shape = "2x2" if generation.endswith("e") else "2x2x1"
    return topologies.get_topology_desc(f"{generation}:{shape}", "tpu").devices


@contextlib.contextmanager
def present(capability):
    """Answers for an absent GPU of this capability as a real one would answer for itself."""
    device = types.SimpleNamespace(compute_capability="{}.{}".format(*capability))
    with mock.patch("jaxquant.backends.pallas.local_device", lambda _: device):
        yield


def compile_for(device, function, *arguments, **options):
    """Compiles `function` for one device, given shapes and dtypes, and XLA's options."""
    mesh = Mesh([device], ("device",))
    whole = NamedSharding(mesh, PartitionSpec())
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), arguments
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function).lower(*placed).compile(options or None)
