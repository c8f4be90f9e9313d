"""Checks that the default tests run on stored folders, and the tools' own tests on fresh ones."""

import os
import shutil
import subprocess
import warnings

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxquant as jq
from jaxquant.interchange import hf


def llama_cpp(program, *args):
    """Runs one of llama.cpp's programs."""
    program = f"llama-{program}"
    if not shutil.which(program) and os.environ.get("JAXQUANT_NEED_PARTNERS") != "1":
        pytest.skip(f"needs {program} on the PATH")
    done = subprocess.run([program, *map(str, args)], capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-2000:].decode(errors="replace")


def layer(params, x):
    return x @ params["proj.weight"].T


def check_values(folder, case):
    checkpoint = hf.read(folder)
    ((name, q),) = checkpoint.items()
    expected, values = np.load(folder / "expected.npz")["weight"], np.asarray(q)
    assert name == ("experts.down_proj" if case == "mxfp4" else "proj.weight")
    entry = checkpoint.entries[name]
    assert (entry.shape, entry.dtype, entry.format) == (expected.shape, q.dtype, q.format)
    assert q.nbytes <= 1.1 * entry.nbytes
    if case == "bnb-int8" or "divided" in case:  # Each side rounds at most twice, in its own order.
        assert_allclose(values, expected, rtol=4 * 2.0**-24, atol=0)
    elif case == "ct-nvfp4-inputs":  # The tool decodes to bfloat16, even for a float32 model.
        assert_array_equal(values.astype(jax.numpy.bfloat16).astype(np.float32), expected)
    else:
        assert_array_equal(values.astype(np.float32), expected, strict=True)


def check_output(folder, backend="auto"):
    checkpoint, expected = hf.read(folder), np.load(folder / "expected.npz")
    x, w = expected["x"], expected["weight"]
    with warnings.catch_warnings(action="error"):
        result = jq.with_precision(checkpoint.plan.replace(backend=backend))(layer)(checkpoint, x)
    # K roundings of the sum; and where the tool has rounded the weights to bfloat16, that too.
    rounded = not np.array_equal(checkpoint["proj.weight"], w)
    bound = (2.0**-8 * rounded + (x.shape[1] + 8) * 2.0**-23) * (np.abs(x) @ np.abs(w).T)
    assert (np.abs(result - expected["output"]) <= bound).all()
    assert (np.abs(x @ w.T - expected["output"]) > bound).any(), "the inputs are not rounded"
