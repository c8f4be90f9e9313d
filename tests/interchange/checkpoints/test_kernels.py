"""What files hold reaches the CPU kernels as it is stored."""

import dataclasses

import gguf
import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.interchange import hf
from tests.interchange.checkpoints.common import check_output
from tests.interchange.checkpoints.test_gguf import NAMES, Types, random_blocks, read, save
from tests.interchange.checkpoints.tools import FIXTURES

pytestmark = pytest.mark.slow
# Each fixture whose format is in no other, nor among GGUF's.
FOLDERS = ["ct-w3-zp", "ct-w8a8-static", "ct-nvfp4", "ct-mxfp8", "gptq-2", "gptq-3-ordered"]
FOLDERS += ["gptq-8-rows", "awq", "bnb-nf4-nested", "bnb-fp4", "fp8"]
# The two kernels, for a few rows and for many, and the two kinds of arithmetic.
ROUTES = [[(1, "w=stored,a=int8"), (40, "w=stored")], [(1, "w=stored"), (40, "w=stored,a=int8")]]


def dense(w, x):
    return x @ w.T


def check(q, values, routes):
    w, k = np.asarray(values, np.float64), q.shape[1]
    for rows, spec in routes:
        # int8 holds these exactly.
        x = np.random.default_rng(0).integers(-127, 128, (rows, k)).astype(np.float32)
        x[:, 0] = 127
        (site,) = jq.contractions(dense, spec, q, jax.ShapeDtypeStruct((4096, k), x.dtype))
        assert site.backend == "cpu"
        result = jq.with_precision(jq.Plan(spec, backend="cpu"))(dense)(q, x)
        # K roundings. An offset may be added apart, so a term is bounded by its row's range.
        bound = (k + 8) * 2.0**-24 * np.abs(x).sum(1)[:, None] * 2 * np.abs(w).max(1)
        assert (np.abs(result - x @ w.T) <= bound).all(), (rows, spec)


@pytest.mark.parametrize("name", NAMES)
def test_gguf(name, tmp_path):
    blocks = random_blocks(name, (19, 512))
    save(path := tmp_path / "model.gguf", {"w": (blocks, name)})
    check(read(path)["w"], gguf.dequantize(blocks, Types[name]), ROUTES[NAMES.index(name) % 2])


@pytest.mark.parametrize("case", FOLDERS)
def test_hugging_face(case):
    """In float32, since the kernels do not round a decoded weight to the model's type."""
    q = dataclasses.replace(hf.read(FIXTURES / case)["proj.weight"], dtype=np.dtype("float32"))
    check(q, q.dequantize(), ROUTES[FOLDERS.index(case) % 2])


@pytest.mark.parametrize("case", ["ct-nvfp4-inputs", "ct-w8a8-static-zp", "ct-fp8-block"])
def test_the_kernels_round_inputs_as_the_tool_does(case):
    check_output(FIXTURES / case, backend="cpu")
