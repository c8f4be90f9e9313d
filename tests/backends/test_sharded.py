"""Kernels under a jit over several devices: the TPU's, interpreted on this machine's CPUs."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from tests.backends.programs import dense
from tests.formats.common import assert_is_product, normal, same_bits

W, X = normal(256, 24, seed=1), normal(2, 6, 256, seed=2)
# Of the weight as (K, N), and of the rows as (batch, time, K).
LAYOUTS = {
    "rows": (P(), P("a", "b")),
    "columns": (P(None, "b"), P("a")),
    "K": (P("b"), P(None, "a", "b")),
    "gathered": (P("a"), P("a")),
}
slow = pytest.mark.slow


def collectives(compiled):
    return set(re.findall(r" (all-gather|all-to-all|collective-permute)", compiled.as_text()))


def placed(layout, w, x, shape=(2, 2), kind=AxisType.Auto):
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    mesh = Mesh(devices, ("a", "b"), axis_types=(kind,) * 2)
    weight, rows = LAYOUTS[layout]

    def put(leaf):
        """A prepared weight's arrays are (N, K or blocks)."""
        spec = weight if leaf is w else P(*(*weight, None, None)[1::-1])
        spec = P(
            *(name if size > 1 else None for name, size in zip(spec, leaf.shape, strict=False))
        )
        return jax.device_put(leaf, NamedSharding(mesh, spec))

    return jax.tree.map(put, w), jax.device_put(x, NamedSharding(mesh, rows))


def run(spec, *arguments):
    model = jax.jit(jq.with_precision(spec, backend="interpret:tpu")(dense))
    lowered = model.lower(*arguments)
    assert "CustomSPMDPartitioning" in lowered.as_text()
    compiled = lowered.compile()
    return compiled(*arguments), collectives(compiled)


@pytest.mark.parametrize(
    ("spec", "layout", "options"),
    [
        ("int8", "K", {}),
        pytest.param("int8", "rows", {"shape": (2, 3)}, marks=slow),
        pytest.param("int8", "columns", {"kind": AxisType.Explicit}, marks=slow),
        pytest.param("int8", "gathered", {}, marks=slow),
        pytest.param("ozaki2:3", "K", {}, marks=slow),
        pytest.param("ozaki1:2", "columns", {}, marks=slow),
    ],
)
def test_exact_products_keep_their_bits_and_move_no_more_than_native(spec, layout, options):
    arguments = placed(layout, W, X, **options)
    result, moves = run(spec, *arguments)
    assert same_bits(result, jq.with_precision(spec, backend="xla")(dense)(W, X))
    assert moves <= collectives(jax.jit(dense).lower(*arguments).compile())


@pytest.mark.parametrize(
    ("spec", "layout"),
    [
        pytest.param("w=uint4/64", "K", marks=slow),
        pytest.param("int8/128", "K", marks=slow),
        pytest.param("int8/128", "rows", marks=slow),
    ],
)
def test_products_with_blocks_gather_nothing(spec, layout):
    weights, activations = jq.ContractionPrecision.parse(spec).formats
    small = jq.quantize(W, weights, axis=0)
    result, moves = run(spec, *placed(layout, small, X))
    assert_is_product(result, jq.quantize(X, activations) if activations else X, small)
    assert not moves
