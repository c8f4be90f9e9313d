"""Every kernel is really compiled for its GPUs, and for TPUs v5e, v5p and v6e, with no device."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from jaxquant.backends import Target, select
from jaxquant.backends.base import Declined, Floats
from jaxquant.backends.tuning import trials, trust
from jaxquant.backends.tuning.cases import catalogue
from jaxquant.backends.tuning.records import Verdict
from tests.backends import offline
from tests.backends.programs import arguments, dense

pytestmark = pytest.mark.compile

SIZE = 8192
SHARED_MEMORY = 232448
VMEM = 64 * 2**20  # The least since v5e.

# Shapes that take the narrowest tiles, ragged edges, batches, split sums and both orientations.
AWKWARD = [
    ("int8", "float16", "mk,kn->mn", (1, 1), (1, 1)),
    ("int8", "float32", "bmk,bkn->bmn", (3, 77, 13), (3, 13, 20)),
    ("int8", "bfloat16", "mk,kn->mn", (9, 28672), (28672, 8200)),
    ("int8", "float32", "mk,nk->mn", (40, 200_000), (50, 200_000)),
    ("fp8_e5m2", "float16", "mk,nk->mn", (1000, 700), (50257, 700)),
    ("int8/64", "bfloat16", "mk,kn->mn", (3, 4096), (4096, 1000)),
    ("mxfp8", "float32", "mk,kn->mn", (300, 72), (72, 40)),
    ("w=int4/32", "float32", "mk,kn->mn", (5, 96), (96, 170)),
    ("w=int4/64", "float16", "mk,kn->mn", (70, 4096), (4096, 4096)),
    ("w=int4/128,a=int8", "bfloat16", "mk,kn->mn", (64, 4096), (4096, 11008)),
    ("w=int4/128,a=int8", "bfloat16", "mk,kn->mn", (512, 768), (768, 3072)),
    ("ozaki2:4", "float32", "mk,k->m", (2003, 2003), (2003,)),
    ("ozaki1:3", "float32", "bmk,bkn->bmn", (2, 5, 300), (2, 300, 7)),
    ("ozaki", "float64", "mk,kn->mn", (30, 300), (300, 70)),
]
awkward = pytest.mark.parametrize("case", AWKWARD, ids=lambda case: f"{case[0]} {case[3]}")
REPEATS = (
    "^(uint|int4/64|mxfp4 product, many|nvfp4|fp8 product, 1 row)|with int8|2 to 16"
    "|(product, many rows|^ozaki1.*), float32"
)


def each_case(size, platform, products_only=False):
    """Those of `tune` that the platform's kernels take, less any that repeat another's kernel."""
    target, found = Target(platform), []
    [backend] = select.candidates("pallas", target)
    for case, _ in catalogue(size, target):
        if re.search(REPEATS, case.family):
            continue
        if case.job == "product":
            if platform == "cuda" and case.m <= 32:  # `test_the_few_row_kernel` has these.
                continue
            formats = (Floats(format, None) for format in case.formats)
            if isinstance(backend.matmul(case.contraction, *formats, target), Declined):
                continue
        if not (products_only and case.job == "quantizer"):
            # The compiler would reuse a product's quantizer of this size, and report nothing.
            found.append(case.ragged() if case.job == "quantizer" else case)
    return pytest.mark.parametrize("case", found, ids=[case.family for case in found])


def compile_case(device, platform, case, tiles=()):
    target = Target(platform, device.device_kind)
    [backend] = select.candidates("pallas", target)
    with jax.enable_x64(True):
        run = functools.partial(trials.run, case, backend.tiled(tiles), target)
        return offline.compile_for(device, run, *trials.operand_types(case))


def decorated(case):
    """A model, and the shapes of its arguments."""
    spec, dtype, subscripts, *shapes = case
    model = jq.with_precision(spec, backend="pallas")(lambda w, x: jnp.einsum(subscripts, x, w))
    return model, *(jax.ShapeDtypeStruct(shape, dtype) for shape in reversed(shapes))


def compile_decorated(device, case):
    with jax.enable_x64(case[1] == "float64"):
        return offline.compile_for(device, *decorated(case))


def compile_on_mesh(devices, spec, rows, split, manual=False):
    """A product with a prepared weight, whose rows, columns or K are split over devices."""
    mesh, (w, x) = Mesh(devices, ("x",)), arguments(spec, (4, rows // 4), 2048, 1024)
    weight, vectors = {
        "rows": (P(), P(None, "x")),
        "columns": (P("x"), P()),
        "K": (P(None, "x"), P(None, None, "x")),
    }[split]

    def placed(x, spec):
        spec = P(*(name if size > 1 else None for name, size in zip(spec, x.shape, strict=False)))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    function = dense
    if manual:
        function = jax.shard_map(dense, mesh=mesh, in_specs=(weight, vectors), out_specs=vectors)
    shapes = jax.tree.map(lambda x: placed(x, weight), w), placed(x, vectors)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(jq.with_precision(spec)(function)).lower(*shapes).compile().as_text()


def operand_kind(case):
    """The type of the matrix instructions' operands."""
    rows, weight = map(str, case.formats)
    if case.job == "product" and rows == "None":
        return "bf16"
    return "e4m3" if "fp8" in weight else "s8"


@pytest.fixture
def checked(monkeypatch):
    """No kernel can be checked on a stand-in, so "auto" is told that all have passed."""
    monkeypatch.setattr(trust, "record_for", lambda *_, **__: Verdict())


# At 3 TB/s, an H100's multiprocessor can issue 40 instructions while 16×16 nibbles arrive.
MOST_INSTRUCTIONS = 24
INTEGERS = [f"w={name} {m} 8192 28672" for name in ("int4/128", "q4_0", "int8") for m in (1, 16)]
OTHERS = ["w=uint4/128 4 4096 14336", "w=nf4 16 8192 28672", "w=mxfp4 1 8192 28672"]
OTHERS += ["w=q4_k 32 4096 4096", "w=nvfp4 16 11008 4096", "w=fp8/128x128 9 7168 18432"]
OTHERS += ["w=int4/128 32 8192 28672", "w=iq4_xs 8 14336 4096", "w=u8/48:offset 3 1001 50257"]


@pytest.mark.parametrize(("i", "gpu"), list(enumerate(offline.GPUS)), ids=list(offline.GPUS))
def test_the_few_row_kernel(i, gpu):
    """It is one launch that copies nothing, spills nothing, and can keep up with the memory."""
    offline.gpu_devices(gpu)
    products = INTEGERS + OTHERS[i :: len(offline.GPUS)]
    command = sys.executable, "-m", "tests.backends.machine_code", gpu, *products
    ran = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert ran.returncode == 0, ran.stderr
    for product, found in zip(products, map(json.loads, ran.stdout.splitlines()), strict=True):
        assert found["target"].rstrip("a") == "sm_{}{}".format(*offline.GPUS[gpu][1])
        counts = [found[name] for name in ("launches", "temporary bytes", "spilled bytes")]
        assert counts == [1, 0, 0], product
        # No loop can be shorter than the four masks, four subtractions and one product of a tile.
        assert product not in INTEGERS or 9 <= found["instructions for 16×16"] <= MOST_INSTRUCTIONS


class TestHopper:
    @pytest.fixture
    def device(self):
        return offline.gpu_devices("H100")[0]

    @pytest.fixture
    def assembly(self, tmp_path, monkeypatch):
        """Returns the PTX of what was compiled, having checked the assembler's reports."""
        monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
        jax.clear_caches()

        def read():
            reports = {path: path.read_text() for path in tmp_path.glob("*.ptxas")}
            assert reports
            for path, report in reports.items():
                assert " 0 bytes spill stores, 0 bytes spill loads" in report
                # The assembler says so if it serializes wgmma or ignores a register budget.
                assert "Performance Loss" not in report
                # Warpgroups that trade registers hang unless the block starts with all of them.
                assert (
                    "setmaxnreg" not in path.with_suffix(".ptx").read_text()
                    or "Used 168 " in report
                )
            return "".join(path.read_text() for path in tmp_path.glob("*.ptx"))

        return read

    @each_case(SIZE, "cuda")
    def test_kernel(self, device, assembly, case):
        compile_case(device, "cuda", case)
        ptx = assembly()
        assert ".target sm_90a" in ptx
        types = set(re.findall(r"wgmma\.mma_async\S*\.(\w+\.\w+)\s", ptx))
        kind = operand_kind(case)
        assert types == (set() if case.job == "quantizer" else {f"{kind}.{kind}"})

    def test_the_compiler_enforces_shared_memory(self, device, monkeypatch):
        """So the kernels that compile do fit."""
        monkeypatch.setattr(
            "jaxquant.backends.pallas.hopper.pipeline._SHARED_BYTES", 2 * SHARED_MEMORY
        )
        case = next(catalogue(SIZE, Target("cuda")))[0]
        with pytest.raises(ValueError, match=f"shared memory.*{SHARED_MEMORY}"):
            compile_case(device, "cuda", case)

    @awkward
    def test_decorated(self, device, assembly, case):
        compile_decorated(device, case)
        assert re.search(r"wgmma\.mma_async|mma\.sync", assembly())

    @pytest.mark.parametrize(
        ("family", "tiles"),
        [
            ("int8 product", (128, 128, 8, 16, 1, True)),
            ("int8 product", (64, 256, 8, 8, 2, True)),
            ("fp8 product", (128, 192, 8, 8, 2, False)),
            ("fp8/128 product", (128, 128, 8, 8, 2, False)),
        ],
    )
    def test_other_schedules(self, device, assembly, family, tiles):
        cases = (case for case, _ in catalogue(SIZE, Target("cuda")))
        compile_case(device, "cuda", next(c for c in cases if c.family.startswith(family)), tiles)
        assert ("multicast::cluster" in assembly()) == (tiles[4] > 1)

    @pytest.mark.parametrize(
        ("spec", "k"),
        [
            ("w=uint4/128", 8192),
            ("w=int4/32:scale(f16)", 2816),
            ("w=nvfp4", 4096),
            ("w=uint8", 4128),
            ("w=fp8", 4096),
            ("w=q4_k", 4096),
            ("int8", 4128),
        ],
    )
    def test_a_prepared_weight_is_read_where_it_lies(self, device, assembly, spec, k):
        w, x = arguments(spec, 8, k, 28672)
        model = jq.with_precision(spec, backend="pallas")(dense)
        program = offline.compile_for(device, model, w, x)
        assert "mma.sync" in assembly()
        # Rows that are rounded take some room, and so do their sums before they are scaled.
        room = 8 * (28672 + k) * 4 * 2 if spec == "int8" else 0
        assert program.memory_analysis().temp_size_in_bytes <= room

    def test_a_stack_is_read_where_it_lies(self, device):
        floats = jax.ShapeDtypeStruct((8, 4096, 4096), jnp.bfloat16)
        w = jax.eval_shape(lambda w: jq.quantize(w, "uint4/128", axis=1), floats)

        @jq.with_precision("w=uint4/128", backend="pallas")
        def layers(w, x):
            return jax.lax.scan(lambda x, layer: (x @ layer, None), x, w)[0]

        program = offline.compile_for(device, layers, w, arguments("w4a16", 1, 4096, 4096)[1])
        assert program.memory_analysis().temp_size_in_bytes < w.offset.size // 8

    @pytest.mark.parametrize(
        ("spec", "rows", "split", "manual"),
        [
            *(("int8", 1024, split, False) for split in ("rows", "columns", "K")),
            *(("w=int4/128", 16, split, False) for split in ("columns", "K")),
            ("fp8/128", 1024, "K", False),
            ("int8", 1024, "rows", True),
        ],
    )
    def test_auto_on_a_mesh(self, checked, spec, rows, split, manual):
        program = compile_on_mesh(offline.gpu_devices("H100"), spec, rows, split, manual)
        assert "mosaic_gpu" in program and ("all-reduce" in program) == (split == "K")
        assert not re.search("all-gather|all-to-all|collective-permute", program)

    def test_xla_reaches_cublas_with_k_innermost(self, device):
        model = jq.with_precision("int8", backend="xla")(jnp.matmul)
        shapes = [jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(250, 1001), (1001, 510)]]
        # With no device there is no autotuning, which would choose between Triton and cuBLAS.
        compiled = offline.compile_for(device, model, *shapes, xla_gpu_enable_triton_gemm=False)
        [call] = [line for line in compiled.as_text().splitlines() if '"__cublas' in line]
        assert '"lhs_contracting_dimensions":["1"],"rhs_contracting_dimensions":["1"]' in call
        for name, rows in zip(re.findall(r"%[\w.-]+", call)[1:3], (256, 512), strict=True):
            assert f"{name} = s8[{rows},1008]{{1,0}}" in compiled.as_text()


@pytest.mark.parametrize("generation", ["v5e", "v5p", "v6e"])
class TestTpu:
    @pytest.fixture
    def device(self, generation):
        return offline.tpu_devices(generation)[0]

    @each_case(SIZE, "tpu")
    def test_kernel_fits(self, device, case):
        program = compile_case(device, "tpu", case).as_text()
        kernels = "".join(line for line in program.splitlines() if '"tpu_custom_call"' in line)
        used = re.findall(r'"used_scoped_memory_configs":\[\{[^}]*"size":"(\d+)"', kernels)
        assert used and max(map(int, used)) <= VMEM

    @each_case(256, "tpu", products_only=True)
    def test_instructions(self, device, case):
        """Small, and in a run of their own, since libtpu then writes out every pass of all code."""
        folder = re.search(r"--xla_jf_dump_to=(\S+)", os.environ.get("LIBTPU_INIT_ARGS", ""))
        if folder is None:
            pytest.skip("needs libtpu to dump its code")
        earlier = set(Path(folder[1]).iterdir())
        compile_case(device, "tpu", case)
        written = set(Path(folder[1]).glob("*product*final_bundles.txt")) - earlier
        code = "".join(path.read_text() for path in written)
        instructions = re.findall(r"vmatmul\S*", code)
        assert instructions and all(operand_kind(case) in name for name in instructions)

    @awkward
    def test_decorated(self, device, case):
        assert "tpu_custom_call" in compile_decorated(device, case).as_text()

    @pytest.mark.parametrize("manual", [False, True], ids=["jit", "shard_map"])
    def test_auto_on_a_mesh(self, checked, generation, manual):
        program = compile_on_mesh(offline.tpu_devices(generation), "w=int4/128", 16, "rows", manual)
        assert ("tpu_custom_call" in program) == manual


def test_auto_leaves_tpu_v4_to_xla():
    shape = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)
    model = jq.with_precision("int8")(jnp.matmul)
    program = offline.compile_for(offline.tpu_devices("v4")[0], model, shape, shape).as_text()
    assert "s8[512,512]" in program and "tpu_custom_call" not in program
