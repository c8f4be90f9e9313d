"""Decorated functions export with `QArray` arguments and symbolic lengths."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import jaxquant as jq
from tests.core.oracle import assert_close, int_matmul, normal

slow = pytest.mark.slow
W, X = normal(0, 16, 16), normal(1, 5, 16)


def shaped(text, *constraints):
    return jax.ShapeDtypeStruct(export.symbolic_shape(text, constraints=constraints), jnp.float32)


def dense(w, x):
    return x @ w


def attention(x):
    return jax.nn.dot_product_attention(x, x, x, is_causal=True)


def test_qarrays_with_a_symbolic_length_serialize():
    @jq.with_precision("w=int4", keep_quantized=True)
    def step(w, cache, x, at):
        cache = lax.dynamic_update_slice(cache, (x @ w).reshape(1, 2, 8), (at, 0, 0))
        scores = jax.nn.softmax(jnp.einsum("hd,thd->ht", x.reshape(2, 8), cache))
        return jnp.einsum("ht,thd->hd", scores, cache), cache

    w, cache = jq.quantize(W, "int4", 0), jq.quantize(X.reshape(5, 2, 8), "int8")
    like = export.symbolic_args_specs(cache, "t, _, _", constraints=["t <= 1000"])
    program = export.export(jax.jit(step))(w, like, X[0], 3)
    y, written = export.deserialize(program.serialize()).call(w, cache, X[0], 3)
    expected, kept = step(w, cache, X[0], 3)
    assert written.shape == cache.shape
    assert_close(y, expected)
    assert_close(written.dequantize(), kept.dequantize(), roundings=4)


@slow
def test_attention_with_a_symbolic_length():
    run, x = jq.with_precision("int8", weights=None)(attention), X.reshape(1, 5, 2, 8)
    program = export.export(jax.jit(run))(shaped("b, t, 2, 8", "t <= 1000"))
    assert_close(program.call(x), run(x))


def test_a_missing_bound_is_named():
    run = jq.with_precision("int8", weights=None)(attention)
    with pytest.raises(ValueError, match=r"constraint.*t <= 131071"):
        export.export(jax.jit(run))(shaped("1, t, 2, 8"))


@slow
@pytest.mark.parametrize("spec", ["int8", "w=int8", "uint8"])
def test_a_symbolic_contracted_length(spec):
    k, n = export.symbolic_shape("k, n", constraints=["k <= 1000"])
    run = jq.with_precision(spec)(dense)
    shapes = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((k, 16), (n, k)))
    assert_close(export.export(jax.jit(run))(*shapes).call(W, X), run(W, X))


@pytest.mark.parametrize("prepared", [False, pytest.param(True, marks=slow)])
def test_a_symbolic_scan_length(prepared):
    run = jq.with_precision("int8")(lambda w, x: lax.map(lambda x: x @ w, x))
    w = jq.quantize(W, "int8", 0) if prepared else W
    assert_close(export.export(jax.jit(run))(w, shaped("t, 16")).call(w, X), int_matmul(X, W, 8))


ELSEWHERE = """
import sys
sys.modules["jaxquant"] = None
import jax, numpy as np, pathlib
folder = pathlib.Path(sys.argv[1])
load = lambda name: jax.export.deserialize(bytearray((folder / name).read_bytes()))
*leaves, x = np.load(folder / "arguments.npz").values()
np.save(folder / "result", load("flat").call(leaves, x))
try:
    load("tree")
except ValueError as error:
    print(error)
"""


@slow
def test_a_program_runs_without_jaxquant_or_names_it(tmp_path):
    run, w = jq.with_precision("int4")(dense), jq.quantize(W, "int4", 0)
    leaves, tree = jax.tree.flatten(w)
    flat = jax.jit(lambda leaves, x: run(tree.unflatten(leaves), x))
    for name, f, first in (("flat", flat, leaves), ("tree", jax.jit(run), w)):
        (tmp_path / name).write_bytes(export.export(f)(first, shaped("t, 16")).serialize())
    np.savez(tmp_path / "arguments", *leaves, X)
    command = [sys.executable, "-c", ELSEWHERE, tmp_path]
    assert "jaxquant.QArray" in subprocess.check_output(command, text=True)
    assert_close(np.load(tmp_path / "result.npy"), int_matmul(X, W))
