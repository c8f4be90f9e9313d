"""What XLA's own path compiles to on five GPUs, with default flags and no device."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from tests.backends import offline
from tests.backends.programs import arguments, dense, products

pytestmark = pytest.mark.compile

K, N = 8192, 28672
BLACKWELL = ("B200", "5090")
# The type of the operands with many rows. Where that is fp8, an A100 has bfloat16.
SPECS = {
    "int8": "s8",
    "uint8": "s8",
    "int4": "s8",
    "fp8": "f8e4m3fn",
    "fp8_e5m2": "bf16",
    "int8/128": "bf16",
    "fp8/128": "bf16",
    "mxfp8": "bf16",
    "mxfp6": "bf16",
    "mxfp4": "bf16",
    "nvfp4": "bf16",
    "w=int8": "bf16",
    "w=uint8": "bf16",
    "w=fp8": "bf16",
    "w=int16": "bf16",
    "w=int4/128": "bf16",
    "w=uint4/32": "bf16",
    "w=int3/64": "bf16",
    "w=int4/128,a=int8": "bf16",
    "w=mxfp4": "bf16",
    "w=nf4": "bf16",
    "w=nl3": "bf16",
    "w=q4_k": "bf16",
    "w=vq": "bf16",
}
# Their decoding is the longest, and so the first that XLA would not fuse. It is least willing on a
# B200, which has the fastest memory.
COSTLY = {"mxfp6", "mxfp4", "nvfp4", "w=int3/64", "w=nf4", "w=nl3", "w=q4_k", "w=vq"}
NATIVE = {"mxfp8": "f8e4m3fn", "mxfp4": "f4e2m1fn", "nvfp4": "f4e2m1fn"}


def cases(shift, everywhere):
    """Formats whose program depends on the device go to all. The others go to each in turn."""
    return [
        (gpu, spec)
        for i, spec in enumerate(SPECS)
        for j, gpu in enumerate(offline.GPUS)
        if spec in everywhere or (i + j + shift) % len(offline.GPUS) == 0
    ]


def compiled(gpu, spec, *shapes):
    model = jq.with_precision(spec, backend="xla")(dense)
    return offline.compile_for(offline.gpu_devices(gpu)[0], model, *shapes)


@pytest.mark.parametrize(("gpu", "spec"), cases(0, {"fp8", *NATIVE}))
def test_many_rows_take_one_product(gpu, spec):
    program = compiled(gpu, spec, *arguments(spec, 2048, K, 4096)).as_text()
    [(types, line)] = products(program)
    native = gpu in BLACKWELL and spec in NATIVE and jax.__version_info__ >= (0, 12, 1)
    kind = NATIVE[spec] if native else "bf16" if (gpu, spec) == ("A100", "fp8") else SPECS[spec]
    assert types == f"{kind} {kind}" and " while(" not in program
    assert ("scaled-dot(" in line) == native
    assert native or not kind.startswith("f8") or sums_in_float32(line)


def sums_in_float32(line):
    return "any_f8_any_f8_f32" in line.lower() and "fast_accum" not in line.lower()


@pytest.mark.parametrize(
    ("gpu", "spec", "rows"),
    sorted(
        {(*case, (1, 3, 16)[i % 3]) for i, case in enumerate(cases(1, {"w=fp8", "w=int8"}))}
        | {("B200", spec, 16) for spec in COSTLY}
    ),
)
def test_few_rows_write_no_float_copy_of_the_weight(gpu, spec, rows):
    program = compiled(gpu, spec, *arguments(spec, rows, K, N))
    # Bytes a weight that XLA may write: a float32 scale for each 32, and a little for the rows.
    # Then vectors' indices as bytes; an offset for each 32; one of the three bytes of eight codes.
    allowed = 0.15 + {"w=vq": 0.4, "w=q4_k": 4 / 32, "w=nl3": 1 / 8}.get(spec, 0)
    assert program.memory_analysis().temp_size_in_bytes < allowed * K * N
    assert " while(" not in program.as_text()
    assert not any("f8" in types for types, _ in products(program.as_text()))


def test_exact_formats_take_bfloat16_in_a_float32_model():
    for spec in ("mxfp8", "nvfp4"):
        program = compiled("A100", spec, *arguments(spec, 512, 512, 512, jnp.float32)).as_text()
        assert [types for types, _ in products(program)] == ["bf16 bf16"]


@pytest.mark.parametrize("shapes", [((1001, 510), (250, 1001)), ((33, 33), (33, 33))])
def test_fp8_of_any_size_sums_in_float32(shapes):
    program = compiled("L4", "fp8", *(jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in shapes))
    [(_, line)] = products(program.as_text())
    assert sums_in_float32(line)


@pytest.mark.parametrize("rows", [4, 1024])
@pytest.mark.parametrize(
    "specs", [(P(), P("x")), (P(None, "x"), P()), (P("x"), P(None, None, "x"))], ids=["M", "N", "K"]
)
def test_fp8_on_several_gpus_sums_in_float32(specs, rows):
    mesh = Mesh(offline.gpu_devices("H100"), ("x",))
    shapes = [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))
        for shape, spec in zip([(1024, 1024), (4, rows // 4, 1024)], specs, strict=True)
    ]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        model = jax.jit(jq.with_precision("fp8", backend="xla")(dense))
        program = model.lower(*shapes).compile().as_text()
    found = products(program)
    assert all("f8" not in types or sums_in_float32(line) for types, line in found)
    assert "all-gather" not in program and (rows == 4 or "f8" in found[0][0])
