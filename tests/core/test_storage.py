"""`save`, `load` and Orbax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from jaxquant._util import files
from jaxquant.formats import Grid
from jaxquant.formats.static import Static
from jaxquant.plan import SiteStatic
from tests.formats.common import normal, same_bits
from tests.partners import partner

X = normal(12, 64)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    assert all(map(same_bits, jax.tree.leaves(a), jax.tree.leaves(b)))


def prepared(spec):
    return jq.quantize_weights(lambda w, x: x @ w.T, spec, X, X)


def test_every_encoding_and_prepared_operand_comes_back_bit_for_bit(path):
    tree = {
        encoding.name: jq.quantize(X, encoding.format()) for encoding in jq.QuantizationEncoding
    }
    tree["others"] = [
        jq.quantize(X, "nvfp4"),
        (prepared("int8+smooth+rotate"), prepared("ozaki2:4")),
    ]
    jq.save(path, tree)
    assert_same(jq.load(path), tree)


def test_plain_leaves_keep_their_types(path):
    types = ["bfloat16", "float64", "int64", "bool", "complex64", "int4", "float4_e2m1fn"]
    tree = {
        "arrays": [np.abs(X[:2, ::-3]).clip(0, 6).astype(jnp.dtype(t)) for t in types],
        "odd": {3: np.complex64(1j), 4: np.zeros((0, 2), np.int8), 5: None, 6: {}},
        "a/b": np.int8(1),
        "a": {"b": np.int8(2), "text": "é", "rate": float("inf"), "steps": 2**70},
    }
    jq.save(path, tree | {"key": jax.random.key(7)})
    loaded = jq.load(path)
    assert loaded.pop("key") == jax.random.key(7)
    assert loaded["a"].pop("steps") == tree["a"].pop("steps")
    assert_same(loaded, tree)


def test_references_and_complex_numbers_are_stored(path):
    ref = jax.new_ref(jnp.asarray(X))
    tree = {"a": ref, "b": ref, "z": complex(-0.0, float("inf"))}
    jq.save(path, tree)
    ref[...] = -X
    for loaded in (jq.load(path), jq.load(path, like=tree)):
        assert isinstance(loaded["a"], jax.Ref) and loaded["a"] is loaded["b"]
        assert same_bits(loaded["a"][...], X) and repr(loaded["z"]) == repr(tree["z"])


def test_data_that_would_be_left_out_is_refused_by_name(path):
    class Plain:
        pass

    model, settings = Plain(), Plain()
    model.layers, settings.depth = [{"w": X}], 3
    jq.save(path, {"settings": settings, "activation": jax.nn.relu, "type": jnp.float32})
    before = path.read_bytes()
    with pytest.raises(TypeError, match=r"save state/0, text, fn: .*register_dataclass"):
        jq.save(path, {"state": [model], "text": b"ab", "fn": functools.partial(jnp.dot, X)})
    with pytest.raises(TypeError, match="register_dataclass"):
        jq.save(path, model)
    assert path.read_bytes() == before


def test_plans_come_back_with_their_scales(path):
    static = Static(Grid(np.float32([1, 2]), np.uint8([3, 4])))
    plan = jq.Plan({"*head*": "native", "*": "uint8"}).with_statics({"a": SiteStatic(static, (2,))})
    jq.save(path, plan)
    assert jq.load(path) == plan
    tree = {
        "plan": plan,
        "spec": jq.ContractionPrecision.parse("ozaki1:3"),
        "f": jq.Format.parse("nf4"),
    }
    jq.save(path, tree)
    assert jq.load(path) == tree == jq.load(path, like=tree)


@pytest.mark.parametrize(("name", "limit"), [("int8", 70_000), ("int4", 36_000)])
def test_files_are_small_and_safetensors_reads_them(path, name, limit):
    q = jq.quantize(normal(256, 256), name)
    jq.save(path, {"w": q})
    assert path.stat().st_size < limit
    tensors = safetensors.numpy.load_file(path)
    assert same_bits(tensors["w/codes"], q.codes) and same_bits(tensors["w/scale"], q.scale)


def test_like_restores_classes_and_functions(path):
    eqx = partner("equinox")
    model, x = eqx.nn.MLP(8, 2, 8, 1, key=jax.random.key(0)), jnp.ones(8)
    small = jq.quantize_weights(lambda model, x: model(x), "int8", model, x)
    jq.save(path, small)
    loaded = jq.load(path, like=model)
    assert loaded.activation is model.activation
    assert_same(loaded.layers, small.layers)
    with pytest.raises(ValueError, match=r"without activation.*like"):
        jq.load(path)
    with pytest.raises(ValueError, match=r"layers/0/weight of shape \(8, 8\), but like has \(8, 4"):
        jq.load(path, like=eqx.nn.MLP(4, 2, 8, 1, key=jax.random.key(0)))
    with pytest.raises(ValueError, match="lacks w; it also has layers/0/weight"):
        jq.load(path, like={"w": x})


def test_like_gives_its_shardings(path):
    sharding = NamedSharding(Mesh(jax.devices()[:2], ("x",)), P("x"))
    like = jax.device_put([X, jq.quantize(X, "uint8")], sharding)
    jq.save(path, like)
    assert {x.sharding for x in jax.tree.leaves(jq.load(path, like))} == {sharding}


def test_no_truncation_or_changed_byte_goes_unnoticed(path):
    q = jq.quantize(X[:1, :4], "uint8")
    jq.save(path, q)
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"model\.safetensors.*truncated"):
            jq.load(path)
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(ValueError, match=r"model\.safetensors"):
            jq.load(path)


def test_trailing_bytes_and_a_huge_header_are_refused(path):
    jq.save(path, X)
    whole = path.read_bytes()
    path.write_bytes(whole + b"\0")
    with pytest.raises(ValueError, match=r"model\.safetensors.*after its last tensor"):
        jq.load(path)
    path.write_bytes((2**60).to_bytes(8, "little") + whole[8:])
    with pytest.raises(ValueError, match=r"model\.safetensors is not a safetensors file"):
        jq.load(path)


def test_a_save_clears_what_a_killed_one_left_but_not_what_another_is_writing(path):
    litter = path.with_name(".jaxquant-draft-old")
    (litter / "draft").mkdir(parents=True)
    with files.replacing(other := path.with_name("other")) as draft:
        draft.write_text("whole")
        jq.save(path, X)
    assert sorted(path.parent.iterdir()) == [path, other] and other.read_text() == "whole"
    assert path.stat().st_mode == other.stat().st_mode


def test_every_file_has_the_newest_version(path):
    jq.save(path, X)
    assert safetensors.safe_open(path, "numpy").metadata()["jaxquant.version"] == "3"


def test_foreign_and_newer_files_say_what_they_are(path):
    safetensors.numpy.save_file({"w": X}, path)
    with pytest.raises(ValueError, match="jaxquant did not write"):
        jq.load(path)
    path.write_bytes(b"PK\x03\x04" + bytes(100))
    with pytest.raises(ValueError, match="not a safetensors file"):
        jq.load(path)
    safetensors.numpy.save_file({"w": X}, path, {"jaxquant.version": "99"})
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        jq.load(path)


def test_what_cannot_be_saved_is_refused(path):
    with pytest.raises(TypeError, match="path first"):
        jq.save({"w": X}, path)
    with pytest.raises(TypeError, match="w: it holds object"):
        jq.save(path, {"w": np.array([None])})
    with pytest.raises(FileNotFoundError, match="no folder"):
        jq.save(path / "w", X)
    assert not list(path.parent.iterdir())


def test_qarrays_survive_orbax(tmp_path):
    ocp = partner("orbax.checkpoint")
    tree = {name: jq.quantize(X, name) for name in ("mxfp4", "nvfp4", "uint8", "vq")}
    tree["smooth"] = prepared("int8+smooth+rotate")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "checkpoint", tree)
        checkpointer.wait_until_finished()
        like = jax.tree.map(ocp.utils.to_shape_dtype_struct, tree)
        assert_same(checkpointer.restore(tmp_path / "checkpoint", like), tree)
