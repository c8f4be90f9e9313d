"""GGUF files, against the `gguf` package's own writer, reader and decoder."""

import contextlib
import struct
import subprocess
import sys
import tracemalloc

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxquant as jq
from jaxquant.__main__ import main
from jaxquant.interchange import checkpoint
from jaxquant.interchange.gguf import read, write
from tests.formats.common import normal

Types, Values = gguf.GGMLQuantizationType, gguf.GGUFValueType
NAMES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS TQ2_0 MXFP4 NVFP4".split()  # noqa: SIM905
W = normal(3, 256)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def random_blocks(name, shape=(2, 3, 512)):
    """Every bit is random, so scales have both signs. Blocks of extreme size are left out."""
    length, size = gguf.GGML_QUANT_SIZES[Types[name]]
    blocks = np.random.default_rng(0).integers(0, 256, (4000, size), np.uint8)
    if name == "NVFP4":
        blocks[:, :4] &= 0x7F
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, Types[name])).max(1)
    count = np.prod(shape) // length
    return blocks[(peaks > 1e-30) & (peaks < 1e30)][:count].reshape(*shape[:-1], -1)


def save(path, tensors, prepare=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if prepare:
        prepare(writer)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=Types[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def decoded(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", NAMES)
def test_each_type_reads_exactly_and_writes_back(path, name):
    blocks = random_blocks(name)
    save(path, {"w": (blocks, name)})
    file, expected = read(path), gguf.dequantize(blocks, Types[name])
    q = file["w"]
    assert_array_equal(q, expected, strict=True)
    assert q.nbytes <= 1.1 * blocks.nbytes and (name == "NVFP4" or str(q.format) == name.lower())
    before = path.read_bytes()
    write(path, file, file.metadata)
    assert_array_equal(decoded(path)["w"], expected)
    assert name == "NVFP4" or path.read_bytes() == before  # Its NaN scale is written as 0.


@pytest.mark.parametrize(
    "format",
    [
        "q4_0",
        "int4/32:scale(f16)",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("q2_k", "q6_k", "tq2_0", "mxfp4")),
        pytest.param("e2m1/16:scale(e4m3)", marks=pytest.mark.slow),
    ],
)
def test_what_quantize_makes_is_written_unrounded(path, format):
    q = jq.quantize(W, format)
    write(path, {"w": q}, {})
    assert_array_equal(decoded(path)["w"], q)


def test_plain_tensors_and_every_kind_of_metadata_come_back_byte_for_byte(path):
    def prepare(writer):
        writer.add_custom_alignment(64)
        for kind in set(Values) - {Values.ARRAY}:
            value = {Values.STRING: "é", Values.BOOL: True}.get(kind, 3)
            writer.add_key_value(kind.name, value, kind)
            writer.add_key_value(f"{kind.name}s", [value] * 2, Values.ARRAY, kind)
        writer.add_key_value("tokens", [b"a", b"\xff"], Values.ARRAY, Values.STRING)

    tensors = {"BF16": (gguf.quantize(W, Types.BF16), "BF16")}
    tensors["F16"] = (W.astype("f2"), "F16")
    for kind, dtype in {"F32": "f4", "F64": "f8", "I8": "i1", "I64": "i8"}.items():
        tensors[kind] = (W[0, :5].astype(dtype), kind)
    save(path, tensors | {"vector": (random_blocks("Q8_0", (32,)), "Q8_0")}, prepare)
    file, before = read(path), path.read_bytes()
    assert_array_equal(file["BF16"], W.astype(jnp.bfloat16), strict=True)
    assert_array_equal(file["F64"], tensors["F64"][0], strict=True)
    assert file["vector"].shape == (32,)
    assert [file.metadata[key] for key in ("UINT8", "STRINGs", "tokens")] == [
        3,
        ["é", "é"],
        ["a", b"\xff"],
    ]
    write(path, dict(file), {**file.metadata})
    assert path.read_bytes() == before


def test_python_values_get_the_types_that_llama_cpp_expects(path):
    values = {"n": 30, "eps": 0.5, "minus": -1, "big": 2**40, "ids": (1, 2), "x": jnp.ones(2)}
    write(path, {}, values)
    fields = gguf.GGUFReader(path).fields
    kinds = [fields[key].types[-1].name for key in values]
    assert kinds == ["UINT32", "FLOAT32", "INT32", "INT64", "INT32", "FLOAT32"]
    with pytest.raises(ValueError, match=r"model\.gguf.*'bad' is \{\}"):
        write(path, {}, {"bad": {}})


def test_split_files(path):
    tensors = {name: (random_blocks(name), name) for name in NAMES[:3]}
    save(path, tensors, split_max_tensors=2, small_first_shard=True)
    parts = sorted(path.parent.iterdir())
    file = read(parts[-1])
    assert list(file) == NAMES[:3] and file.metadata == {"general.architecture": "llama"}
    write(path.with_name("ours.gguf"), file, file.metadata, max_shard_bytes=4000)
    ours = sorted(path.parent.glob("ours-*"))
    assert [list(decoded(part)) for part in ours] == [NAMES[:2], NAMES[2:3]]
    assert_array_equal(read(ours[0])["Q5_0"], decoded(parts[-1])["Q5_0"])
    with pytest.raises(ValueError, match="one of 3 parts, but has been renamed"):
        read(parts[1].rename(path))
    with pytest.raises(ValueError, match=r"model-00002-of-00003\.gguf is missing"):
        read(parts[0])


def test_empty_lists_keep_their_types(path):
    write(path, {"w": W}, {"merges": [], "scores": np.zeros(0, "f4"), "last": 1})
    before, fields = path.read_bytes(), gguf.GGUFReader(path).fields
    heads = [[part[0] for part in fields[key].parts[2:]] for key in ("merges", "scores")]
    assert heads == [[Values.ARRAY, Values.STRING, 0], [Values.ARRAY, Values.FLOAT32, 0]]
    file = read(path)
    write(path, file, file.metadata)
    assert path.read_bytes() == before and file.metadata["last"] == 1


def test_what_llama_cpp_adds_or_scales_by_is_widened_to_float32(path):
    tensors = {
        "output_norm.weight": W[0].astype(jnp.bfloat16),
        "rope_freqs.weight": W[0].astype("f2"),
        "blk.0.attn_q_norm.weight": W.astype("f2"),
        "blk.0.attn_q.bias": jq.quantize(W[0], "q4_0"),
        "blk.0.attn_q.weight": W.astype("f2"),
    }
    write(path, tensors, {})
    assert [t.tensor_type.name for t in gguf.GGUFReader(path).tensors] == ["F32"] * 4 + ["F16"]
    for name, x in decoded(path).items():
        assert_array_equal(x, np.asarray(tensors[name], "f4"))


@pytest.mark.parametrize("alignment", [64, 256])
def test_every_part_of_a_split_file_has_its_alignment(path, alignment):
    # Names of many lengths, so that headers end on either side of a multiple of 32.
    tensors = {"w" * length: W[0, :length] for length in range(1, 60, 6)}
    write(path, tensors, {"general.alignment": alignment}, max_shard_bytes=1)
    ours = {name: x for part in path.parent.iterdir() for name, x in decoded(part).items()}
    save(
        theirs := path.with_name("theirs.gguf"),
        {name: (x, "F32") for name, x in tensors.items()},
        lambda writer: writer.add_custom_alignment(alignment),
        split_max_tensors=1,
    )
    for found in (ours, read(path), read(theirs)):
        np.testing.assert_equal({name: np.asarray(x) for name, x in found.items()}, tensors)


def test_a_path_never_stands_for_two_models(path):
    for n, (limit, count) in enumerate([(np.inf, 1), (1, 3), (8000, 2), (1e9, 1), (1, 3)]):
        write(path, dict.fromkeys("abc", W + n), {}, max_shard_bytes=limit)
        assert len(list(path.parent.iterdir())) == count
        assert_array_equal(read(path)["c"], W + n)
    with pytest.raises(FileExistsError, match=r"model-00001-of-00003\.gguf.*max_shard_bytes"):
        write(path, {"c": W}, {})


def test_bad_files_are_named_with_their_tensor(path):
    save(path, {"first": (W, "F32"), "other": (W, "F32")})
    whole = path.read_bytes()
    kind = whole.index(b"other") + 5 + 4 + 16
    for content, message in [
        (whole[:-1], "'other' of .*truncated"),
        *((whole[:length], "truncated") for length in range(0, 170, 3)),
        (whole[:kind] + b"\xc8" + whole[kind + 1 :], "'other' of .*type, 200, is unknown"),
        (whole[:kind] + b"\x10" + whole[kind + 1 :], "'other' of .*IQ2_XXS, is not supported"),
        (whole.replace(b"other", b"first"), "two tensors"),
        (whole[:4] + b"\0\0\0\3" + whole[8:], "big-endian"),
        (whole[:4] + b"\1" + whole[5:], "version 1"),
        (whole[: kind - 16] + struct.pack("<QQI", 33, 3, 2) + whole[kind + 4 :], "blocks of 32"),
        (b"PK\x03\x04", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message) as caught:
            read(path)
        assert "model.gguf" in str(caught.value)


def test_an_absurd_length_is_refused_at_once(path):
    save(path, {}, lambda writer: writer.add_array("ids", [1, 2]))
    whole = path.read_bytes()
    at = whole.index(b"ids") + 3 + 8
    path.write_bytes(whole[:at] + (2**62).to_bytes(8, "little") + whole[at + 8 :])
    with pytest.raises(ValueError, match="truncated or damaged"):
        read(path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jq.quantize(W, "int4/128"), "no type for int4/128.*nearest.* q4_0"),
        (lambda: jq.quantize(W, "nvfp4"), r"nearest.* e2m1/16:scale\(e4m3\)"),
        (lambda: jq.quantize(W[:, :40], "q4_0"), "multiple of 32.* f16"),
        (lambda: jq.quantize(np.ones((32, 32), "f4"), "q4_0", axis=0), r"pass its \.T"),
        (lambda: W > 0, "no type for bool"),
        (lambda: {"nested": W}, "flat mapping"),
    ],
)
def test_a_refused_write_leaves_the_old_file(path, make, message):
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match=f"'bad' of .*{message}"):
        write(path, {"good": W, "bad": make()}, {})
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"old"


def test_weights_prepared_as_in_by_out_are_written_transposed(path):
    q = jq.quantize_weights(lambda w, x: x @ w, "w=q4_0", W.T, W)
    write(path, {"w": q.T}, {})
    assert_array_equal(decoded(path)["w"], np.asarray(q).T)


def test_a_read_holds_little_beside_its_one_tensor(path):
    blocks = np.tile(random_blocks("Q4_K", (1, 4096)), (8192, 1))
    save(path, {"a": (blocks, "Q4_K"), "b": (blocks, "Q4_K")})
    tracemalloc.start()
    try:
        file = read(path)
        opened = tracemalloc.get_traced_memory()[1]
        q = file["b"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert opened < blocks.nbytes / 10 and peak < 1.5 * blocks.nbytes
    assert (q.codes == q.codes[:1]).all()
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("out",))
    placed = jax.device_put(q, jax.NamedSharding(mesh, jax.P("out")))
    assert placed.codes.addressable_shards[0].data.shape == (2048, 2048)


def test_long_reads_show_progress(path, monkeypatch):

    steps = []

    @contextlib.contextmanager
    def bar(title, total):
        steps.append((title, total))
        yield lambda: steps.append("step")
        steps.append("closed")

    save(path, {"a": (W, "F32"), "b": (W, "F32")})
    monkeypatch.setattr(checkpoint.progress, "bar", bar)
    monkeypatch.setattr(checkpoint, "_LONG", -1)
    file = read(path)
    dict(file)
    assert steps == [("reading model.gguf", 2), "step", "step", "closed"]


def test_inspect(path, capsys):
    save(path, {"<b>": (random_blocks("Q4_K"), "Q4_K")})
    main(["inspect", str(path)])
    assert "<b> 2x3x512 float32 q4_k 1728 4.50" in " ".join(capsys.readouterr().out.split())
    main(["inspect", str(path), "--html"])
    assert "&lt;b&gt;" in capsys.readouterr().out


@pytest.mark.slow
def test_importing_jaxquant_imports_no_extra_and_no_pytorch():
    code = "import sys, jaxquant.interchange; assert not {'gguf', 'onnx', 'torch'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
