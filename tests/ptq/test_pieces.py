"""A leaf is prepared a piece at a time, with the codes that it has when rounded whole."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxquant as jq
from jaxquant.ptq import pieces
from tests.core.oracle import normal

X = normal(0, 2, 32)
slow = pytest.mark.slow


def stacked(w, x):
    return lax.map(lambda w: x @ w, w)


def heads(w, x):
    return jax.numpy.einsum("bk,hkd->bhd", x, w)


def batched(w, x):
    return jax.numpy.einsum("ek,ekn->en", x[:1].repeat(3, 0), w)


@pytest.mark.parametrize(
    ("f", "format", "host"),
    [
        (stacked, "int4", False),
        (heads, "nvfp4", True),
        pytest.param(batched, "uint4/8", True, marks=slow),
        pytest.param(stacked, "fp8/tensor", False, marks=slow),
    ],
)
def test_pieces_change_no_code(f, format, host, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 3 * 32)  # The last of three pieces overlaps.
    w = normal(1, 3, 32, 7)
    w[0, :, :3] = 0
    q = jq.quantize_weights(f, f"w={format}", w if host else jax.device_put(w), X)
    wholes = [w] if f is heads else w
    expected = [jq.quantize(each, format, -2).dequantize() for each in wholes]
    assert_array_equal(q.dequantize(), np.reshape(expected, w.shape))


PEAK = """
import resource, jax, jaxquant as jq
w = jax.block_until_ready(jax.jit(lambda: jax.lax.iota("float32", 2**26).reshape(8192, -1))())
jq.quantize_weights(jax.numpy.matmul, "w=int4", w[:8, :8], w[:8, 0])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
q = jq.quantize_weights(lambda w, x: x @ w, "w=int4", w, jax.ShapeDtypeStruct((8192,), w.dtype))
print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) - q.nbytes)
"""


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's unit")
def test_a_large_leaf_takes_at_most_a_quarter_more():
    done = subprocess.run([sys.executable, "-c", PEAK], capture_output=True, text=True, check=True)
    print(done.stdout)
    assert int(done.stdout) <= 2**28 // 4
