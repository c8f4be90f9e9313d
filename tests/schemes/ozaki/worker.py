"""One of two processes that hold half of the contracted axis each: see test_sharding.py."""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib._jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxquant as jq


def main(folder, port, rank, *specs):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    # JAX has no option for the address that its collectives listen on.
    collectives = jaxlib._jax.make_gloo_tcp_collectives
    jaxlib._jax.make_gloo_tcp_collectives = functools.partial(collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=60,
    )
    mesh = jax.make_mesh((2,), ("k",), axis_types=(AxisType.Auto,))
    operands = np.load(Path(folder) / "operands.npz")

    def place(name, *axes):
        x, sharding = operands[name], NamedSharding(mesh, PartitionSpec(*axes))
        return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])

    lhs, rhs = place("lhs", None, "k"), place("rhs", "k")
    assert not lhs.is_fully_addressable
    results = [np.asarray(jq.with_precision(spec)(jnp.matmul)(lhs, rhs)) for spec in specs]
    np.save(Path(folder) / f"{rank}.npy", results)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
