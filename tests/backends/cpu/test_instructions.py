"""Each instruction set's kernels hold the instructions that they were written for."""

import re

import jax
import jax.numpy as jnp
import pytest

from jaxquant.backends.cpu import compiler, launch
from jaxquant.backends.cpu.isa import ISAS
from tests.backends.cpu.cases import on

# What the inner loops must hold, and what they must not.
EXPECTED = {
    "avx512vnni": (r"vpdpbusd\s.*zmm", r"vpmaddubsw"),
    "avxvnni": (r"\{vex\}\s+vpdpbusd\s.*ymm", r"zmm|vpmaddubsw"),
    "avx2": (r"vpmaddubsw\s.*ymm", r"zmm|vpdpbusd"),
    "dotprod": (r"sdot\s+v\d+\.4s", r"smull"),
    "neon": (r"smull2?\s+v\d+\.8h", r"sdot"),
}


@pytest.mark.parametrize("name", ISAS)
def test_products_of_bytes(name, monkeypatch):
    kernels = []

    def record(kernel, inputs, outputs, numbers):
        kernels.append(kernel)
        return [jnp.zeros(x.shape, x.dtype) for x in outputs]

    monkeypatch.setattr(compiler, "chosen_isa", lambda: ISAS[name])
    monkeypatch.setattr(launch, "custom_call", record)
    jax.clear_caches()
    for spec, m in ("int8", 1), ("w=int4/128,a=int8", 64):
        on("cpu", spec).lower(jnp.ones((256, 64)), jnp.ones((m, 256)))
    jax.clear_caches()
    tiles = [r for kernel in kernels for r in kernel.with_callees() if "_tile_" in r.name]
    assert len(tiles) == 2
    wanted, unwanted = EXPECTED[name]
    for tile in tiles:
        text = compiler._machine(tile.isa).emit_assembly(compiler._optimized(tile))
        assert re.search(wanted, text) and not re.search(unwanted, text)
