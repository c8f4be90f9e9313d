"""A few rows times weights that are decoded in registers, in both interpreters."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from tests.backends.programs import dense
from tests.formats.common import assert_is_product, normal, same_bits

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("device", "spec", "rows", "k"),
    [
        pytest.param("gpu", "w=uint4/64", 3, 320, marks=slow),
        ("tpu", "w=uint4/64", 1, 330),
        pytest.param("gpu", "nvfp4", 2, 288, marks=slow),
        pytest.param("gpu", "w=mxfp4", 1, 576, marks=slow),
        pytest.param("gpu", "w=uint8", 2, 100, marks=slow),
        pytest.param("gpu", "fp8/256", 9, 512, marks=slow),
        pytest.param("gpu", "w=s4/12:half:offset", 2, 30, marks=slow),
        pytest.param("tpu", "w=u4:offset,a=int8", 20, 70, marks=slow),
    ],
)
def test_the_product_is_that_of_the_rounded_operands(capfd, device, spec, rows, k):
    weights, activations = jq.ContractionPrecision.parse(spec).formats
    small, x = jq.quantize(normal(k, 72, seed=1), weights, axis=0), normal(rows, k)
    plan = jq.Plan(spec, backend=f"interpret:{device}")
    result = jq.with_precision(plan)(dense)(small, x)
    assert_is_product(result, jq.quantize(x, activations) if activations else x, small)
    assert "in registers" in jq.contractions(dense, plan, small, x)[0].note
    assert "RACE DETECTED" not in "".join(capfd.readouterr())


@slow
def test_whole_rows_of_int4_by_int8_give_xlas_bits():
    w, x = normal(300, 40, seed=1), normal(3, 300)
    got, expected = (
        jq.with_precision("w=int4,a=int8", backend=name)(dense)(w, x)
        for name in ("interpret:gpu", "xla")
    )
    assert same_bits(got, expected)


def permute_bytes(a, b, selector):
    """`prmt.b32`, from the PTX manual. A nibble's top bit would spread the byte's sign."""
    assert not np.any(selector & 0x8888)
    pool = a | b << 32
    return sum((pool >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i for i in range(4))


def run_assembly(text, codes):
    def lop3(a, b, c, table):
        return sum(
            (table >> ((a >> i & 1) << 2 | (b >> i & 1) << 1 | c >> i & 1) & 1) << i
            for i in range(32)
        )

    operations = {
        "cvt.u32.u16": lambda x: x,
        "and.b32": np.bitwise_and,
        "shr.u32": np.right_shift,
        "lop3.b32": lop3,
        "prmt.b32": permute_bytes,
    }
    values = {"$2": codes}
    for name, arguments in re.findall(r"^([a-z]\S+) (.*);", text, re.MULTILINE):
        result, *inputs = arguments.split(", ")
        values[result] = operations[name](
            *(values[x] if x in values else np.uint64(int(x, 0)) for x in inputs)
        )
    return values["$0"], values["$1"]


def test_the_assembly_looks_up_every_pair_of_bytes():
    from jaxquant.backends.pallas.hopper.levels import lookup_assembly

    table = np.random.default_rng(0).normal(size=16).astype(jnp.bfloat16)
    codes, bits = np.arange(2**16, dtype=np.uint64), table.view(np.uint16).astype(np.uint64)
    for nibble, got in enumerate(run_assembly(lookup_assembly(table), codes)):
        first, second = (bits[codes >> (8 * byte + 4 * nibble) & 15] for byte in (0, 1))
        np.testing.assert_array_equal(got, first | second << 16)
