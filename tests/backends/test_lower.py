"""What lowering alone shows of TPUs and AMD's GPUs: what their compilers are given."""

import re

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

import jaxquant as jq
from tests.backends.programs import arguments, dense
from tests.backends.test_compile import AWKWARD, decorated
from tests.backends.test_compile_xla import SPECS

pytestmark = pytest.mark.compile

KINDS = ["TPU v4", "TPU v5 lite", "TPU v5", "TPU v6 lite", "TPU7x"]
PRODUCT = r"dot_general.*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)"


def lowered(kind, model, *shapes):
    platform = "tpu" if kind in KINDS else "rocm"
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(kind, 1, platform))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(model).trace(*shapes).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(("i", "spec"), list(enumerate(SPECS)))
def test_xla_is_given_one_narrow_product(i, spec):
    model = jq.with_precision(spec, backend="xla")(dense)
    program = lowered(KINDS[i % len(KINDS)], model, *arguments(spec, 2048, 8192, 4096))
    [types] = re.findall(PRODUCT, program)
    own = {"s8": "i8", "f8e4m3fn": "f8E4M3FN"}.get(SPECS[spec], "bf16")
    assert set(types) == {"f8E5M2" if spec == "fp8_e5m2" else own}
    assert "stablehlo.while" not in program


@pytest.mark.parametrize(
    ("kind", "spec", "operands"),
    [
        ("MI250X", "fp8", "bf16"),
        ("MI300X", "fp8", "f8E4M3FNUZ"),
        ("MI355X", "fp8", "f8E4M3FN"),
        *(("MI300X", s, {"s8": "i8"}.get(own, own)) for s, own in SPECS.items() if s != "fp8"),
    ],
)
def test_amd_is_given_one_narrow_product(kind, spec, operands):
    model = jq.with_precision(spec)(dense)
    program = lowered(f"AMD Instinct {kind}", model, *arguments(spec, 2048, 8192, 4096))
    assert re.findall(PRODUCT, program) == [(operands, operands)]
    assert "stablehlo.while" not in program


@pytest.mark.parametrize(("i", "case"), list(enumerate(AWKWARD)), ids=lambda x: str(x)[:24])
def test_kernels_lower_with_their_cost(i, case):
    with jax.enable_x64(case[1] == "float64"):
        program = lowered(KINDS[1 + i % 3], *decorated(case))
    calls = [line for line in program.splitlines() if "@tpu_custom_call" in line]
    assert calls and all("cost_estimate" in line for line in calls)


@pytest.mark.parametrize("spec", ["w=uint4/32", "w=int4/128,a=int8", "int8", "fp8"])
def test_a_prepared_weight_reaches_the_kernel_as_it_is(spec):
    w, x = arguments(spec, 1, 4160, 1000)
    model = jq.with_precision(spec, backend="pallas")(dense)
    program = lowered("TPU v5 lite", model, w, x)
    size = f"1000x{w.codes.shape[-1]}x"
    assert any(size in line for line in program.splitlines() if "@tpu_custom_call" in line)
    assert not re.search(rf"stablehlo\.(pad|xor).*{size}", program)
