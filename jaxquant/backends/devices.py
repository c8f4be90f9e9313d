"""Finds the `Target` (platform, device kind, sharding) of a lowering or of the default device."""

import contextlib
from typing import Any

import jax
from jax.sharding import AbstractMesh

from jaxquant.backends.base import Target

# The platforms that JAX lowers for, and what `jax.Device.platform` calls each.
FAMILIES = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu", "tpu": "tpu"}


def default_platform() -> str:
    """The name under which the default device's programs are lowered."""
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def default_target(partitioned: bool = False) -> Target:
    """The `Target` of a program that runs on the default device."""
    return Target(default_platform(), jax.local_devices()[0].device_kind, partitioned)


def local_device(target: Target) -> Any:
    """One of this process's devices that is of the target's kind, or None."""
    if target.platform == "cpu":
        with contextlib.suppress(RuntimeError):  # JAX was told to use other platforms only.
            return jax.local_devices(backend="cpu")[0]
    own = jax.local_devices() if target.platform == default_platform() else ()
    return next((device for device in own if device.device_kind == target.device_kind), None)


def multiprocessors(device_kind: str) -> int:
    """The multiprocessors of an NVIDIA GPU of this kind, or an H100's if none is present."""
    return getattr(local_device(Target("cuda", device_kind)), "core_count", 132)


def mesh_of(ctx: Any) -> AbstractMesh | None:
    """A mesh on which every sharding of the program that is being lowered can be written."""
    count = getattr(ctx.module_context.axis_context, "num_devices", 1)  # Not in a shard_map.
    if count == 1 or not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return None
    if count.bit_count() == 1:  # Any mesh of that size is made of these axes.
        sizes = (2,) * (count.bit_length() - 1)
    else:
        meshes = jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in ctx.avals_in)
        sizes = next((mesh.axis_sizes for mesh in meshes if mesh.size == count), ())
    return AbstractMesh(sizes, tuple(f"axis{i}" for i in range(len(sizes)))) if sizes else None


def lowering_target(ctx: Any, platform: str) -> Target:
    """The `Target`, read from the context of a lowering rule registered for `platform`."""
    module, axes = ctx.module_context, ctx.module_context.axis_context
    portable = module.lowering_parameters.for_export or len(module.platforms) > 1
    if hasattr(axes, "manual_axes"):
        mesh, devices = axes.mesh, ()
        partitioned = any(n > 1 for name, n in mesh.shape.items() if name not in axes.manual_axes)
    else:
        mesh, devices = getattr(axes, "abstract_mesh", None), getattr(axes, "device_assignment", ())
        partitioned = getattr(axes, "num_devices", 1) > 1
    facts = partitioned, portable, partitioned and mesh_of(ctx) is None
    meshes = (getattr(mesh, "abstract_mesh", mesh), jax.sharding.get_abstract_mesh())
    described = [getattr(m, "abstract_device", None) for m in meshes]
    names = platform, FAMILIES.get(platform)
    for device in (*described, *(devices or ()), *jax.local_devices()[:1]):
        if device is not None and getattr(device, "platform", platform) in names:
            return Target(platform, device.device_kind, *facts)
    return Target(platform, "", *facts)
