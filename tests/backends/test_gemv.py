"""The GPU's few-row kernel, in the emulator or, under `--device`, on the GPU itself."""

import contextlib
import dataclasses
import math
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.backends import Target
from jaxquant.backends.devices import default_target
from jaxquant.backends.pallas import Gpu
from jaxquant.backends.pallas.gemv import decode
from jaxquant.backends.pallas.gemv.config import GemvConfig, GemvTiles, StoredParameter
from jaxquant.backends.pallas.gemv.kernel import assembly
from jaxquant.backends.tuning import trials
from jaxquant.backends.tuning.cases import catalogue
from jaxquant.formats import Format, Grid, codec, packing
from jaxquant.formats.rows import by_row
from tests.backends import test_sharded
from tests.backends.programs import dense
from tests.formats.common import assert_is_product, normal, same_bits

if jax.__version_info__ < (0, 11, 2):
    pytest.skip("the GPU kernels need jax 0.11.2", allow_module_level=True)

from tests.backends import emulator

REAL = jax.default_backend() != "cpu"
if REAL and (reason := Gpu().unavailable(default_target())):
    pytest.skip(reason, allow_module_level=True)
emulated = pytest.mark.skipif(REAL, reason="it tests the emulator, or needs several devices")
slow = pytest.mark.slow
BYTES = np.arange(256, dtype=np.uint8)


def launch(format, rows, codes, scale=None, tiles=(1, 1, 4), edit=lambda text: text, **options):
    """One float32 product of whole numbers or bfloat16 rows with unpacked codes."""
    (m, k), n, arrays = rows.shape, len(codes), {"rows": rows.astype(jnp.bfloat16)}
    nibbles = codes[:, ::2] & 15 | codes[:, 1::2] << 4
    arrays["codes"] = (nibbles if format.bits == 4 else codes).astype(np.uint8)
    stored = []
    if scale is not None:
        arrays["scale"], block = scale, (1, 1, format.scale.block[-1])
        stored.append(StoredParameter("scale", scale.dtype, (1, *scale.shape), block))
    config = GemvConfig(format, 1, m, n, k, tuple(stored), np.dtype("f4"), **options)
    config = dataclasses.replace(config, tiles=GemvTiles(*tiles))
    if decode.by_table(format.element):
        arrays["table"] = config.tables
    if REAL:
        return np.asarray(emulator.call.run(config, {k: x[None] for k, x in arrays.items()}))[0]
    text, result = edit(assembly(config, [*arrays, "result"])), np.zeros((m, n), np.float32)
    emulator.run(text, [*arrays.values(), result], math.prod(config.grid), 32 * tiles[2])
    return result


def table(count):
    levels = np.sort(np.random.default_rng(count).normal(size=count)).astype(np.float32)
    return f"lut({';'.join(map(str, levels))})", levels


LEVELS = dict(
    [
        ("s4", [*range(8), *range(-8, 0)]),
        ("u4", range(16)),
        ("s8", BYTES.view(np.int8)),
        ("u8:point(3)", BYTES / 8),
        ("e2m1", BYTES[:16].view(ml_dtypes.float4_e2m1fn)),
        ("e2m1fn", [0, 0.5, 1, 1.5, 2, 3, 4, np.nan, 0, -0.5, -1, -1.5, -2, -3, -4, np.nan]),
        ("e4m3", BYTES.view(ml_dtypes.float8_e4m3fn)),
        ("e5m2", BYTES.view(ml_dtypes.float8_e5m2)),
        ("e4m3fnuz", BYTES.view(ml_dtypes.float8_e4m3fnuz)),
        ("e3m4ieee", BYTES.view(ml_dtypes.float8_e3m4)),
        table(16),
        table(256),
    ]
)


@pytest.mark.parametrize("name", LEVELS, ids=lambda name: name[:12])
def test_every_code_decodes_exactly_at_every_place_in_a_word(name):
    format, levels = Format.parse(f"{name}:unscaled"), np.array(LEVELS[name]).astype(np.float32)
    # Weight row 8·code + place has that code there, among finite ones. Row i picks out place i.
    codes = np.ones((len(levels), 8, 8), int)
    codes[:, range(8), range(8)] = np.arange(len(levels))[:, None]
    result = launch(format, np.eye(8), codes.reshape(-1, 8), tiles=(2, 1, 4))
    found = result.reshape(8, -1, 8)[range(8), :, range(8)]
    np.testing.assert_array_equal(found, [np.where(np.isfinite(levels), levels, np.nan)] * 8)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("e8m0", "float8_e8m0fnu"), ("e4m3", "float8_e4m3fn"), ("e5m2", "float8_e5m2")],
)
def test_every_scale_of_one_byte_is_read(name, dtype):
    scale = BYTES.view(getattr(ml_dtypes, dtype))[:, None]
    format, codes = Format.parse(f"s4/32:scale({name})"), np.ones((256, 2), int)
    result = launch(format, np.array([[1, 0]]), codes, scale)
    values = scale[:, 0].astype(np.float32)
    np.testing.assert_array_equal(result[0], np.where(np.isfinite(values), values, np.nan))


def whole_numbers(m, n, k, block):
    """Data with which nothing is rounded, and its product by NumPy's integers."""
    rng = np.random.default_rng(0)
    rows, codes = rng.integers(-9, 9, (m, k)), rng.integers(-8, 8, (n, k))
    scale = 2 ** rng.integers(0, 4, (n, -(-k // block)))
    exact = rows @ (codes * np.repeat(scale, block, 1)[:, :k]).T
    return (Format.parse(f"s4/{block}"), rows, codes, scale.astype(np.float32)), exact


@pytest.mark.parametrize(("i", "tiles"), list(enumerate(Gpu().tilings(1))), ids=str)
def test_every_tiling_takes_whole_and_ragged_shapes(i, tiles):
    for m, n, k, block, early in [
        (1, 128, 2048, 128, False),
        [(3, 70, 1100, 16, False), (13, 64, 1090, 32, True), (7, 33, 2120, 64, False)][i % 3],
    ]:
        arguments, exact = whole_numbers(m, n, k, block)
        np.testing.assert_array_equal(launch(*arguments, tiles, rounds_weights=early), exact)


@emulated
@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("min.u32", "max.u32", "out of bounds"),
        ("+16]", "+8]", "misaligned"),
        ("bar.sync 0;", "HERE:", "race"),
        ("st.global", "@0 st.global", "exactly once"),
    ],
)
def test_the_emulator_finds_a_planted_fault(old, new, fault):
    def edit(text):
        assert old in text
        lines = (
            line.partition(" ")[2] if "st.global" in line else line for line in text.split("\n")
        )
        return ("\n".join(lines) if "global" in old else text).replace(old, new)

    with pytest.raises(AssertionError, match=fault):
        launch(*whole_numbers(1, 16, 96, 32)[0], edit=edit)


def on_a_gpu(spec, fn, *arguments):
    """The result, and the config of each launch."""
    with (
        contextlib.nullcontext() if REAL else emulator.emulating(),
        mock.patch.object(emulator.call, "run", wraps=emulator.call.run) as run,
    ):
        result = jax.jit(jq.with_precision(spec, backend="pallas")(fn))(*arguments)
    return np.asarray(result), [call.args[0] for call in run.call_args_list]


@pytest.mark.parametrize("spec", ["int8", pytest.param("w=uint4,a=uint8", marks=slow)])
def test_whole_rows_of_integers_give_xlas_bits(spec):
    w, x = np.abs(normal(3001, 20, seed=1)) + 3, np.abs(normal(3, 3001)) + 3  # Sums pass 2**24.
    expected = jq.with_precision(spec, backend="xla")(dense)(w, x)
    assert same_bits(on_a_gpu(spec, dense, w, x)[0], expected)


@pytest.mark.parametrize("format", ["uint4/64", pytest.param("nvfp4", marks=slow)])
def test_a_layer_of_a_stack_is_read_in_place(format):
    w, x = jq.quantize(normal(3, 128, 24, seed=1), format, axis=1), normal(2, 128)

    def layers(w, x):
        return jax.lax.scan(lambda _, layer: (None, x @ layer), None, w)[1]

    result, [config] = on_a_gpu(f"w={format}", layers, w, x)
    assert config.indexed and config.parameters[0].shape[0] == 3
    for layer, weight in zip(result, w.dequantize(), strict=True):
        assert_is_product(layer, x, weight)


@slow
def test_float64_scales_of_a_float32_weight_are_read_as_numbers(x64):
    w, x = jq.quantize(normal(64, 24, seed=1), "int4/32", axis=0), normal(2, 64)
    wide = dataclasses.replace(w, scale=w.scale.astype(np.float64))
    assert_is_product(on_a_gpu("w=int4/32", dense, wide, x)[0], x, w)


@slow
def test_chosen_experts_are_read_in_place():
    w, x = jq.quantize(normal(5, 64, 24, seed=1), "q4_0", axis=1), normal(2, 64)

    def experts(w, x, chosen):
        return jnp.einsum("ek,ekn->en", x, w[chosen], precision="highest")

    result, [config] = on_a_gpu("w=q4_0", experts, w, x, np.array([4, 1]))
    assert config.indexed and config.batch == 2
    for row, i, expert in zip(result, (0, 1), (4, 1), strict=True):
        assert_is_product(row[None], x[i : i + 1], w.dequantize()[expert])


@slow
@pytest.mark.parametrize(
    ("spec", "rows"),
    [("w=int4/128", 70), ("w=int4/128,a=int16", 3), ("w=nf4,a=int3/20", 2), ("fp8/256", 9)],
)
def test_other_rows(spec, rows):
    weights, activations = jq.ContractionPrecision.parse(spec).formats
    w, x = jq.quantize(normal(300, 72, seed=1), weights, axis=0), normal(rows, 300)
    result, [_] = on_a_gpu(spec, dense, w, x)
    assert_is_product(result, jq.quantize(x, activations) if activations else x, w)


@slow
@emulated
@pytest.mark.parametrize("family", ["int4/128 product with floats, 2 to 16", "mxfp4 product with"])
def test_the_kernel_passes_the_check_at_first_use(monkeypatch, family):
    monkeypatch.setattr(trials, "_ROUNDS", 1)
    monkeypatch.setattr(trials, "_MOST_COPIES", 1)
    case = next(case for case, _ in catalogue(128, emulator.A100) if case.family.startswith(family))
    with emulator.emulating(None) as launches:
        assert trials.check(case, Gpu(), emulator.A100) is None
        # It raises if the two disagree.
        assert trials.speedup(case, Gpu(), emulator.A100) > 0
    assert launches


def by_the_codec(config, arrays):
    """In place of the kernel, since the program of one device cannot call back to the host."""
    format = by_row(config.format)
    grid = Grid(**{x.name: arrays[x.name] for x in config.parameters})
    codes = packing.unpack(arrays["codes"], format.bits, config.k, format.element.dtype.kind == "i")
    values = codec.decode(codes, format, grid) if grid.arrays() else codes
    return jnp.einsum("bmk,bnk->bmn", arrays["rows"].astype("f4"), values).astype(config.dtype)


@slow
@emulated
@pytest.mark.parametrize(
    ("spec", "layout"),
    [("w=uint4/64", "K"), ("w=nvfp4", "columns"), ("w=q4_0", "rows"), ("int8", "K")],
)
def test_each_of_several_devices_multiplies_its_own_part(monkeypatch, spec, layout):
    weights, activations = jq.ContractionPrecision.parse(spec).formats
    w, x = jq.quantize(test_sharded.W, weights, axis=0), test_sharded.X
    with (
        emulator.emulating(Target("cuda", "NVIDIA L4", partitioned=True)),
        monkeypatch.context() as m,
    ):
        m.setattr(emulator.call, "run", by_the_codec)
        model = jax.jit(jq.with_precision(spec, backend="pallas")(dense))
        arguments = test_sharded.placed(layout, w, x)
        compiled = model.lower(*arguments).compile()
    assert_is_product(compiled(*arguments), jq.quantize(x, activations) if activations else x, w)
    assert not test_sharded.collectives(compiled)
    assert ("all-reduce" in compiled.as_text()) == (layout == "K")
