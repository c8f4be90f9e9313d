"""The quick form of `tests.backends.differential`, and each fault that its long form has found."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant.backends.xla import few_rows
from tests.backends import attention, drawing
from tests.backends.cpu import hosts
from tests.backends.differential import TARGETS, backends, check
from tests.backends.drawing import OPERATIONS, Case, draw
from tests.backends.operations import operation_of

OTHERS = ["interpret:gpu", "interpret:tpu", "cpu:avx2", "cpu:avxvnni", "cpu:dotprod", "cpu:neon"]
OTHERS += [f"xla:{name}" for name in TARGETS]
slow = pytest.mark.slow


def run(case, *given):
    if not any(name.startswith(case.backend) for name in backends()):
        pytest.skip(f"{case.backend} does not run on this machine, or on this jax")
    check(case, given)


def name_of(case):
    return f"{case.backend} {case.operation} {case.spec}"


def drawn(seeds, emulated):
    """Each operation on the CPU's two backends, and a turn of them on the others."""
    pairs = [(backend, operation) for backend in ("cpu", "xla") for operation in OPERATIONS]
    pairs += [(backend, OPERATIONS[i % len(OPERATIONS)]) for i, backend in enumerate(OTHERS)]
    return [draw(seeds + i, *pair, emulated) for i, pair in enumerate(pairs)]


@pytest.mark.parametrize("case", drawn(0, emulated=False), ids=name_of)
def test_drawn_products(case):
    run(case)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(draw(200 + i, "emulate:gpu", OPERATIONS[i % 7]), marks=[slow] * (i > 1))
        for i in range(12)
    ],
    ids=name_of,
)
def test_drawn_products_on_the_gpus_few_row_kernel(case):
    run(case)


def pytest_generate_tests(metafunc):
    if "own" in metafunc.fixturenames:
        # With no accelerator there is only one, to keep this test itself working.
        names = [name for name in backends() if name == "auto" or name.startswith("pallas")]
        seeds = range(300, 301 if jax.default_backend() == "cpu" else 340)
        metafunc.parametrize("own", [draw(s, name) for name in names for s in seeds], ids=name_of)


def test_drawn_products_on_the_default_device(own):
    run(own)


@slow
@pytest.mark.parametrize("case", drawn(100, emulated=True)[::3], ids=name_of)
def test_drawn_emulated_products(case):
    run(case)


@slow
@pytest.mark.parametrize("name", drawing.ONLY_XLA)
def test_formats_that_only_xla_takes(name):
    run(Case("xla", f"w={name},a=int8", prepared=True))


@pytest.mark.parametrize(
    ("spec", "rows", "layout"),
    [
        ("w=uint4/64,a=int8", 3, "mk,kn"),
        ("w=int3/128,a=int8/32", 2, "nk,km"),
        pytest.param("w=q4_k,a=q8_0", 1, "mk,nk", marks=slow),
        pytest.param("w=u8/128:offset,a=int4", 7, "kn,mk", marks=slow),
        pytest.param("w=s1/64,a=s4:half", 4, "mk,kn", marks=slow),
    ],
)
def test_a_few_rows_by_blocks_that_xla_sums_as_integers(spec, rows, layout):
    case = Case("xla", spec, sizes=(1, rows, 300, 37), prepared=True, layout=layout)
    with mock.patch.object(few_rows, "block_product", wraps=few_rows.block_product) as product:
        run(case)
    assert product.called or jax.default_backend() != "cpu"


# Each way of multiplying, and then some of everything on each instruction set.
ATTENTIONS = [
    attention.Attention(spec="int8", layout="library"),
    attention.Attention(hiding="added", softmax="logsumexp", window=30, extras=("bias", "cap")),
    attention.Attention(spec="int8", sizes=(2, 1, 150, 2, 3, 64, 64), cache="int4/32"),
    attention.Attention(spec="fp8", sizes=(1, 5, 99, 1, 2, 8, 80), layout="transposed keys"),
    attention.Attention("avx2", "int8", layout="keys first", softmax="by hand"),
    *(
        pytest.param(attention.draw(seed, isa), marks=slow)
        for seed, isa in enumerate([None, None, "avx2", "avxvnni", "dotprod", "neon"] * 2)
    ),
]


@pytest.mark.parametrize("case", ATTENTIONS, ids=lambda c: f"{c.isa} {c.spec} {c.cache} {c.layout}")
def test_attention(case):
    if not hosts.instruction_sets() or case.isa not in (None, *hosts.instruction_sets()):
        pytest.skip("its kernel does not run on this machine")
    attention.check(case)


FOUND = [
    # fp8 codes were read as their values.
    Case("cpu", "fp8", "depthwise", (32, 6, 9, 1)),
    # Floats times bare levels left float32's range.
    Case("cpu", "w=uint4", sizes=(1, 14, 128, 37)),
    Case("xla:a100", "w=int8", sizes=(1, 20, 128, 37)),
    Case("xla:mi300", "w=u8:zp(s32)", sizes=(1, 3, 128, 37)),
    Case("xla:a100", "w=int2/48,a=int8", sizes=(1, 20, 128, 9), dtype="bfloat16"),
    # So did the floats' own sums, which meet a weight's offsets.
    Case("xla", "w=s4:half", "ragged", (2, 70, 128, 128), seed=954509687),
    # The power of two that blocks give up was applied before that of the other side's rows.
    Case("cpu", "w=int4/32,a=u8/32:offset", "depthwise", (16, 22, 9, 5), seed=1104059239),
    # A row's power of two is that of the largest scale, which here other rows decide.
    pytest.param(Case("xla", "fp8/128x128", "dw", (1, 9, 1152, 4), seed=2053200334), marks=slow),
]


@pytest.mark.parametrize("case", FOUND, ids=name_of)
def test_what_was_found(case):
    run(case)


@slow
@pytest.mark.parametrize("backend", ["cpu", "cpu:avx2"])
@pytest.mark.parametrize("spec", ["w=nf4", "w=uint4/64", "w=q4_1", "w=uint4", "w=q4_1,a=q8_0"])
def test_a_few_short_rows_against_four_bits(backend, spec):
    run(Case(backend, spec, sizes=(1, 2, 160, 37)))


@slow
@pytest.mark.parametrize("k", [160, 256])
@pytest.mark.parametrize("spec", ["w=q4_0,a=int8", "w=iq4_nl,a=q8_0", "w=q8_0,a=int8/32"])
def test_float16_scales_that_a_few_rows_read_in_place(spec, k):
    run(Case("cpu", spec, sizes=(1, 2, k, 37)))


@slow
def test_many_rows_of_bytes_that_avx2_must_halve():
    run(Case("cpu:avx2", "int8", sizes=(1, 15, 200, 37)))


@pytest.mark.parametrize(
    ("backend", "spec"),
    [("cpu", "w8a16"), ("xla", "w=int4"), ("xla:a100", "w8a16"), ("interpret:tpu", "w=int4")],
)
def test_floats_and_weights_at_the_ends_of_the_range(backend, spec):
    """The first row is too large to meet bare levels, and the last column's scale is subnormal."""
    w = np.full((256, 33), [1e-3, 1e30, 3e-38] * 11)  # Wide enough for XLA's few-row product.
    x = np.full((256, 3), [2.0**120, 2.0**-123, 1]).T
    run(Case(backend, spec, sizes=(1, 3, 256, 33)), w.astype("f"), x.astype("f"))


@pytest.mark.parametrize("spec", ["w8a16", "w=int4/32", pytest.param("w=fp8_e5m2", marks=slow)])
def test_bfloat16_rows_at_the_ends_of_the_range_need_no_pass_of_their_own(spec):
    w, x = np.full((256, 2), [1e-3, 1e30]), np.full((256, 2), [2.0**127, 1.01 * 2.0**-126]).T
    backend = "pallas:gemv" if "pallas:gemv" in backends() else "emulate:gpu"
    case = Case(backend, spec, sizes=(1, 2, 256, 2), dtype="bfloat16")
    run(case, w.astype(jnp.bfloat16), x.astype(jnp.bfloat16))


def test_a_depthwise_convolution_of_floats_too_large_to_meet_bare_levels():
    case = Case("cpu", "w8a16", "depthwise", (21, 6, 9, 1), seed=1)
    shapes = operation_of(case, lambda fn: fn)[0].shapes
    run(case, *(np.full(s, value, "f") for s, value in zip(shapes, (1e-3, 1e37), strict=True)))


@pytest.mark.parametrize(
    ("spec", "dtype", "n"),
    [
        ("ozaki", "float64", 150),
        pytest.param("ozaki", "float32", 150, marks=slow),
        pytest.param("ozaki1", "float64", 40, marks=slow),
    ],
)
def test_an_entry_far_below_the_rest_of_its_column_is_not_taken_for_zero(spec, dtype, n):
    w = np.full((n, n), 1e40 if dtype == "float64" else 1e30, dtype)
    w[0, 0] = 1 if dtype == "float64" else 1e-10
    run(Case("cpu", spec, sizes=(1, n, n, n), dtype=dtype), w, np.eye(n, dtype=dtype))
