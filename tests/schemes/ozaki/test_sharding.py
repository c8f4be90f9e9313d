"""Sharded operands give the bits of one device, and stay where they are."""

import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from jaxquant.backends.traits import TRAITS
from jaxquant.schemes.ozaki import tiles
from tests.pairs import slow
from tests.schemes.ozaki.common import assert_bounded, assert_same_bits, matmul, operands

FIXED = ["int8", "ozaki1:3", "ozaki2:6"]
M, K, N = 16, 160, 24


def mesh_of(kind):
    return jax.make_mesh((2, 2, 2), ("m", "k", "n"), axis_types=(kind,) * 3)


def place(mesh, x, *axes):
    return jax.device_put(x, NamedSharding(mesh, P(*axes)))


def moved(compiled):
    """The entries that a program moves between devices, other than by summing them."""
    pattern = r"= (.*?) (?:all-gather|all-to-all|collective-permute)(?:-start)?\("
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(pattern, compiled.as_text())))
    return sum(math.prod(int(n) for n in shape.split(",") if n) for shape in shapes)


def check(spec, result, lhs, rhs):
    if spec == "ozaki":
        assert_bounded(result[:3], lhs[:3], rhs)
    else:
        assert_same_bits(result, matmul(spec)(lhs, rhs))


@pytest.mark.parametrize(
    ("spec", "kind"),
    [
        ("int8", AxisType.Explicit),
        ("ozaki2:6", AxisType.Auto),
        *slow(
            ("ozaki1:3", AxisType.Explicit), ("ozaki", AxisType.Auto), ("ozaki", AxisType.Explicit)
        ),
    ],
)
def test_every_axis_sharded_at_once(spec, kind):
    lhs, rhs = operands(2.0, M, K, N, np.float32)
    mesh = mesh_of(kind)
    out = NamedSharding(mesh, P("m", "n"))

    def product(a, b):
        return jnp.einsum("mk,kn", a, b, out_sharding=out if kind is AxisType.Explicit else None)

    args = place(mesh, lhs, "m", "k"), place(mesh, rhs, "k", "n")
    with jax.set_mesh(mesh):
        function = jax.jit(jq.with_precision(spec)(product), out_shardings=out)
        compiled = function.lower(*args).compile()
    assert moved(compiled) == 0 and "all-reduce" in compiled.as_text()
    check(spec, np.asarray(compiled(*args)), lhs, rhs)


@pytest.mark.parametrize("spec", ["int8", *slow("ozaki")])
def test_inner_axes_of_several_are_not_merged(spec):
    lhs, rhs = operands(2.0, M, K, N, np.float32)
    mesh = mesh_of(AxisType.Auto)
    a = place(mesh, lhs.reshape(2, 8, 5, 32), None, "m", None, "k")
    b = place(mesh, rhs.reshape(5, 32, 3, 8), None, "k", None, "n")
    function = jq.with_precision(spec)(lambda a, b: jnp.einsum("abij,ijcd->abcd", a, b))
    compiled = jax.jit(function).lower(a, b).compile()
    assert moved(compiled) == 0
    check(spec, np.asarray(compiled(a, b)).reshape(M, N), lhs, rhs)


@pytest.mark.parametrize("spec", ["int8", "ozaki2:6"])
def test_no_more_is_gathered_than_native_gathers(spec):
    lhs, rhs = operands(2.0, M, K, N, np.float32)
    mesh = mesh_of(AxisType.Auto)
    # The rows of one side and the terms of the other share a mesh axis, as in FSDP.
    args = place(mesh, lhs, "m"), place(mesh, rhs, "m")
    out = NamedSharding(mesh, P("m"))
    ours, native = (
        jax.jit(f, out_shardings=out).lower(*args).compile() for f in (matmul(spec), jnp.matmul)
    )
    assert 0 < moved(ours) <= moved(native)
    check(spec, ours(*args), lhs, rhs)


@pytest.mark.parametrize("spec", [*FIXED, "ozaki"])
def test_inside_shard_map(spec):
    lhs, rhs = operands(2.0, M, K, N, np.float32)
    mesh = mesh_of(AxisType.Auto)
    blocks = jax.shard_map(
        jnp.matmul, mesh=mesh, in_specs=(P("m"), P(None, "n")), out_specs=P("m", "n")
    )
    args = place(mesh, lhs, "m"), place(mesh, rhs, None, "n")
    compiled = jax.jit(jq.with_precision(spec)(blocks)).lower(*args).compile()
    assert moved(compiled) == 0
    check(spec, np.asarray(compiled(*args)), lhs, rhs)


def test_tiles_of_complex_slices_inside_shard_map(monkeypatch):
    monkeypatch.setitem(TRAITS, "cpu", TRAITS["cpu"]._replace(workspace=1))
    monkeypatch.setattr(tiles, "_FEWEST_ROWS", 4)
    lhs, rhs = operands("normal", M, 7, N, np.complex64)
    blocks = jax.shard_map(
        jnp.matmul, mesh=mesh_of(AxisType.Auto), in_specs=(P("m"), P()), out_specs=P("m")
    )
    assert_bounded(jq.with_precision("ozaki1")(blocks)(lhs, rhs), lhs, rhs)


@pytest.mark.parametrize(
    ("spec", "repeats"), [("int8", 70_000), ("ozaki2:3", 1), *slow(("ozaki2:3", 70_000))]
)
def test_a_split_row_is_scaled_as_a_whole(spec, repeats):
    row = np.repeat(np.array([1, 1, 60, 60], np.float32), repeats)
    mesh = jax.make_mesh((2,), ("k",), axis_types=(AxisType.Auto,))
    args = place(mesh, row, "k"), place(mesh, np.ones_like(row), "k")
    compiled = jax.jit(matmul(spec)).lower(*args).compile()
    assert moved(compiled) == 0
    assert_same_bits(compiled(*args), matmul(spec)(row, np.ones_like(row)))


@pytest.mark.slow
def test_two_processes_give_the_bits_of_one(tmp_path):
    lhs, rhs = operands(2.0, M, K, N, np.float32)
    lhs[3, K - 1] = np.nan
    np.savez(tmp_path / "operands.npz", lhs=lhs, rhs=rhs)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    specs = ["int8", "ozaki2:6", "ozaki"]
    # gRPC would send even a loopback connection to a proxy.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [sys.executable, Path(__file__).with_name("worker.py"), tmp_path, str(port)]
    workers = [subprocess.Popen([*command, str(rank), *specs], env=env) for rank in range(2)]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for rank in range(2):
        for spec, result in zip(specs, np.load(tmp_path / f"{rank}.npy"), strict=True):
            assert np.isnan(result[3]).all()
            result[3], clean = 0, np.where(np.arange(M)[:, None] == 3, np.float32(0), lhs)
            check(spec, result, clean, rhs)
