"""Which backend computes a product, seen through the decorator."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from jaxquant.backends import Selector, Target, select
from jaxquant.backends.base import Floats
from jaxquant.backends.pallas.tpu import grid
from jaxquant.backends.tuning import trust
from jaxquant.backends.tuning.cases import Case, catalogue
from jaxquant.backends.tuning.records import Verdict
from jaxquant.backends.tuning.trials import operand_types
from jaxquant.cli import check
from tests.backends import offline

needs_gpu_kernels = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")
H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    monkeypatch.setattr(trust, "record_for", lambda *_, **__: Verdict())


def traced(choice, target, size=128, formats=("int8", "int8"), rows=None, k=512):
    pair = tuple(name and jq.Format.parse(name) for name in formats)
    c = Case("product", pair, np.dtype(jnp.bfloat16), rows or size, size, k).contraction
    operands = [Floats(f, jax.ShapeDtypeStruct(c.shape(i), c.dtype)) for i, f in enumerate(pair)]
    backend = Selector(choice, target)
    jax.eval_shape(functools.partial(backend.matmul, c), *operands)
    return backend


INT4 = {"formats": (None, "int4/128"), "rows": 1, "size": 512}


@pytest.mark.parametrize(
    ("choice", "target", "job", "name"),
    [
        pytest.param("auto", Target("cuda", H100), {}, "gpu", marks=needs_gpu_kernels),
        pytest.param("auto", Target("cuda", "NVIDIA GH200"), INT4, "gpu", marks=needs_gpu_kernels),
        *(
            pytest.param(
                "auto", Target("cuda", f"NVIDIA {kind}"), job, "gpu", marks=needs_gpu_kernels
            )
            for kind, job in [
                ("A100-SXM4-80GB", INT4),
                ("L4", INT4 | {"formats": ("int8", "int8"), "rows": 32}),
                ("GeForce RTX 5090", INT4 | {"formats": (None, "nf4"), "k": 1001}),
            ]
        ),
        ("auto", Target("tpu", "TPU7x"), {}, "tpu"),
        pytest.param("pallas", Target("cuda"), {}, "gpu", marks=needs_gpu_kernels),
        ("auto", Target("tpu", "TPU v5 lite"), INT4, "tpu"),
        ("pallas", Target("tpu", "TPU7x"), {}, "tpu"),
        ("pallas", Target("tpu"), {}, "tpu"),
    ],
)
def test_a_kernel_is_chosen(choice, target, job, name):
    with offline.present((8, 0)):
        assert traced(choice, target, **job).name == name


@pytest.mark.parametrize(
    ("choice", "target", "reason"),
    [
        ("pallas", Target("cpu", "cpu"), "no kernels for cpu"),
        ("pallas", Target("rocm", "AMD Instinct MI300X"), "no kernels for rocm"),
        ("auto", Target("cuda", "NVIDIA A100-SXM4-80GB"), "need a Hopper GPU"),
        ("pallas", Target("cuda", "NVIDIA GB200"), "need a Hopper GPU"),
        ("auto", Target("tpu", "TPU v4"), "v5e or later"),
        ("auto", Target("tpu", "TPU v5 lite", portable=True), "another kind of device"),
        ("auto", Target("tpu"), "generation is unknown"),
        ("auto", Target("tpu", "TPU v6 lite", partitioned=True), "shard_map"),
        ("pallas", Target("tpu", partitioned=True, portable=True), "exported"),
        ("pallas", Target("tpu", partitioned=True, indivisible=True), "partly manual"),
    ],
)
def test_xla_is_chosen_with_a_reason(choice, target, reason):
    backend = traced(choice, target)
    assert backend.name == "xla" and reason in backend.reason


@needs_gpu_kernels
def test_a_gpu_that_is_too_old_or_absent_is_left_to_xla():
    with offline.present((7, 5)):
        assert "A100 or a later" in traced("pallas", Target("cuda", "Tesla T4"), **INT4).reason
    assert "one is present" in traced("pallas", Target("cuda", "NVIDIA L4"), **INT4).reason


@needs_gpu_kernels
def test_auto_leaves_a_head_of_attention_to_xla():
    assert "too small" in traced("auto", Target("cuda", H100), k=128, **INT4).reason


@needs_gpu_kernels
@pytest.mark.parametrize("tiles", [(), (2, 1, 4)])
def test_the_few_row_kernels_verdict_stands_for_no_other(monkeypatch, tiles):
    """It takes exact sums of up to 33,025 terms. Hopper's product would refuse its tiles."""
    monkeypatch.setattr(trust, "record_for", lambda *_: Verdict(None, 2**24, 2.0, tiles))
    job = {"target": Target("cuda", H100), "size": 512, "rows": 1}
    assert [traced("auto", k=k, **job).name for k in (33025, 33026)] == ["gpu", "xla"]


def test_only_auto_leaves_tiny_products_to_xla():
    target = Target("tpu", "TPU v5 lite")
    names = [traced(choice, target, **INT4 | {"size": 8}).name for choice in ("auto", "pallas")]
    assert names == ["xla", "tpu"]


def test_a_quantizer_alone_does_not_name_the_backend():
    backend, case = Selector("pallas", Target("tpu")), catalogue(512, Target("tpu"))
    case = next(case for case, _ in case if case.job == "quantizer")
    quantize = functools.partial(backend.quantize, case.contraction, 0)
    assert "pallas_call" in str(jax.make_jaxpr(quantize)(operand_types(case)[0]))
    assert backend.name == "xla"


def test_an_export_is_a_portable_target(monkeypatch):
    seen = []
    monkeypatch.setattr(select, "candidates", lambda _, target: seen.append(target.portable) or [])
    model, x = jax.jit(jq.with_precision("int8")(jnp.inner)), jnp.ones((2, 3))
    model.lower(x, x)
    jax.export.export(model)(x, x)
    assert seen[-2:] == [False, True]


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match=r"no backend 'triton'.*pallas"):
        Selector("triton", Target("cuda"))


def test_pallas_raises_where_no_kernel_applies():
    x = jnp.ones((4, 4))
    with pytest.raises(ValueError, match="no kernels for cpu"):
        jq.with_precision("int8", backend="pallas")(jnp.matmul)(x, x)
    with pytest.raises(ValueError, match="no kernel decodes it"):
        jq.with_precision("w=nf4", backend="interpret:tpu", weights=1)(jnp.matmul)(x, x)


@pytest.mark.parametrize(
    ("platform", "call"),
    [pytest.param("cuda", "mosaic_gpu", marks=needs_gpu_kernels), ("tpu", "tpu_custom_call")],
)
def test_pallas_lowers_for_an_absent_device(platform, call):
    x = jax.ShapeDtypeStruct((64, 128), jnp.float32)

    def lowered(backend):
        model = jax.jit(jq.with_precision("int8", backend=backend)(jnp.inner))
        return model.trace(x, x).lower(lowering_platforms=(platform,)).as_text()

    assert call in lowered("pallas") and call not in lowered("auto")


@pytest.fixture
def kernels(choice):
    if choice == "xla":
        pytest.skip("XLA is what the others are compared with")
    return choice


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["int8", "ozaki2:5", "ozaki1:2"])
def test_the_decorator_gives_xlas_bits(kernels, spec):
    rng = np.random.default_rng(0)
    w, x = (rng.normal(size=shape).astype(np.float32) for shape in [(40, 6), (5, 40)])

    def model(w, x):
        return x @ w

    got, expected = (jq.with_precision(spec, backend=b)(model)(w, x) for b in (kernels, "xla"))
    np.testing.assert_array_equal(got, expected)
    assert not np.array_equal(got, model(w, x))
    [site] = jq.contractions(model, jq.Plan(spec, backend=kernels), w, x)
    assert site.backend == kernels[-3:]


@pytest.mark.slow
def test_kernels_run_inside_shard_map(kernels):
    x = np.random.default_rng(1).normal(size=(4, 8)).astype(np.float32)
    mesh = Mesh(jax.devices()[:2], ("k",))
    specs = {"in_specs": (P(None, "k"), P()), "out_specs": P()}
    model = jax.shard_map(lambda a, b: jax.lax.psum(a @ b, "k"), mesh=mesh, **specs)
    got, expected = (
        jax.jit(jq.with_precision("int8", backend=b)(model))(x, x[:, :4]) for b in (kernels, "xla")
    )
    np.testing.assert_array_equal(got, expected)


def run_check(*words):
    parser = argparse.ArgumentParser()
    check.add_arguments(parser)
    return check.run(parser.parse_args(words))


def test_check_says_when_there_is_no_kernel(capsys, monkeypatch):
    monkeypatch.setattr(select, "BACKENDS", select.BACKENDS[-1:])
    assert run_check() == 2
    assert "No kernel was checked" in capsys.readouterr().out


@pytest.mark.slow
def test_check_passes_a_sound_kernel_and_fails_a_broken_one(capsys, monkeypatch):
    assert run_check("--interpret", "tpu", "--only", "int8 product, many") == 0
    assert "1 of 1 kernels agree" in capsys.readouterr().out
    monkeypatch.setattr(grid, "dot", lambda *args, dot=grid.dot: dot(*args) | 1)
    assert run_check("--interpret", "tpu", "--only", "int8 product, many") == 1
    assert "entries differ" in capsys.readouterr().out


def test_check_refuses_bad_arguments(capsys):
    with pytest.raises(SystemExit):
        run_check("--size", "100")
    assert run_check("--interpret", "tpu", "--only", "int3") == 2
    assert "int8 product" in capsys.readouterr().out
