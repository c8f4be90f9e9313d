"""Codes and scales are sharded as their floats were, whether or not blocks line up with shards."""

import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from numpy.testing import assert_array_equal

import jaxquant as jq
from tests.core.oracle import assert_close, normal, round_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
slow = pytest.mark.slow

W, X = normal(0, 384, 16), normal(1, 2, 384)
ROUNDED = round_rows(W.reshape(3, 128, 16), [1], 4).reshape(W.shape)


def on(kind, x, *spec):
    return jax.device_put(x, jax.NamedSharding(jax.make_mesh((4,), ("x",), (kind,)), P(*spec)))


def share(x):
    return x.addressable_shards[0].data.size / x.size


def dense(w, x):
    explicit = jax.typeof(w).sharding.mesh.explicit_axes
    return jnp.matmul(x, w, out_sharding=P() if explicit else None)


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        (AxisType.Explicit, ("x", None)),
        pytest.param(AxisType.Auto, ("x", None), marks=slow),
        pytest.param(AxisType.Explicit, (None, "x"), marks=slow),
    ],
)
def test_prepared_saved_and_loaded_on_a_mesh(kind, spec, tmp_path):
    w, x = on(kind, W, *spec), on(kind, X, None, spec[0])
    with jax.set_mesh(w.sharding.mesh):
        q = jq.quantize_weights(dense, "w4a16", w, x)
        assert q.codes.sharding.spec == P(*spec[::-1])
        assert share(q.scale) == (1 if spec[0] else 1 / 4)
        jq.save(tmp_path / "w", q)
        like = jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.sharding)
        loaded = jq.load(tmp_path / "w", like=like)
        for made, read in zip(*map(jax.tree.leaves, (q, loaded)), strict=True):
            assert read.sharding.is_equivalent_to(made.sharding, 2)
        for weight in (loaded, w):
            assert_close(jq.with_precision("w4a16")(dense)(weight, x), X @ ROUNDED)
    assert_array_equal(jq.quantize(w, "int4/128", 0).codes, q.codes)


@slow
@pytest.mark.parametrize("spec", [("x",), (None, "x"), (None, None, "x")])
def test_no_device_gathers_a_stack(spec):
    def layers(w, x):
        return lax.map(lambda w: x @ w, w)

    w = on(AxisType.Auto, normal(0, 4, 384, 64), *spec)
    q = jq.quantize_weights(layers, "w4a16", w, X)
    assert share(q.codes) == 1 / 4
    assert_array_equal(q.dequantize(), jq.quantize(np.asarray(w), "int4/128", 1).dequantize())


@pytest.mark.parametrize("kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=slow)])
def test_a_cache_stays_sharded_by_heads(kind):
    def step(cache, new, at):
        cache = lax.dynamic_update_slice(cache, new, (0, at, 0, 0))
        scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", new, cache))
        return jnp.einsum("bhqk,bkhd->bqhd", scores, cache), cache

    floats = normal(0, 1, 6, 4, 16), normal(1, 1, 1, 4, 16)
    old, new = (on(kind, x, None, None, "x") for x in floats)
    with jax.set_mesh(old.sharding.mesh):
        run = jq.with_precision("native", keep_quantized=True, weights=None)(step)
        y, cache = run(jq.quantize(old, "int8"), new, 2)
    assert share(cache.codes) == share(cache.scale) == 1 / 4
    expected = np.array(round_rows(floats[0], [3], 8))
    expected[:, 2:3] = round_rows(floats[1], [3], 8)
    assert_close(cache.dequantize(), expected, roundings=4)
    scores = jax.nn.softmax(np.einsum("bqhd,bkhd->bhqk", floats[1], expected))
    assert_close(y, np.einsum("bhqk,bkhd->bqhd", scores, expected))


PROCESS = """
import sys, jax, numpy as np, jaxquant as jq
port, number, path = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, int(number), cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
host = np.random.default_rng(0).normal(size=(384, 16)).astype("float32")
sharding, x = jax.NamedSharding(mesh, jax.P("x")), np.ones((2, 384), "float32")
w = jax.make_array_from_callback(host.shape, sharding, host.__getitem__)
dense = lambda w, x: x @ w
jq.save(path, jq.quantize_weights(dense, "w4a16", w, x))
q = jq.load(path, like=w)
assert [shard.data.shape for shard in q.codes.addressable_shards] == [(16, 96)]
np.save(f"{path}{number}", jq.with_precision("w4a16")(dense)(q, x).addressable_data(0))
"""


@slow
def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-c", PROCESS, str(port)]
    processes = [subprocess.Popen([*command, i, tmp_path / "w"]) for i in "01"]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for i in "01":
        assert_close(np.load(tmp_path / f"w{i}.npy"), np.ones((2, 384)) @ ROUNDED)
