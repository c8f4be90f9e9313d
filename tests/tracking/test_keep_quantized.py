"""Under `keep_quantized`, a `QArray` that goes in comes out, and only new entries are rounded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxquant as jq
from tests.core.oracle import assert_close, normal, round_rows
from tests.partners import partner

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CACHE, NEW, AT = normal(0, 2, 6, 3, 16), normal(1, 2, 1, 3, 16), np.array([4, 1], np.int32)


def keeping(f, spec="native", **options):
    return jq.with_precision(spec, weights=None, **options)(f)


def put(cache, new, at):
    return lax.dynamic_update_slice(cache, new, (0, at[0], 0, 0))


def by_layer(cache, new, at):
    def layer(_, x):
        return None, x[0].at[at[0]].set(x[1][0])

    return lax.scan(layer, None, (cache, new))[1]


def carried(cache, new, at):
    def layer(cache, i):
        return cache.at[i].set(cache[i].at[at[0]].set(new[i, 0])), None

    return lax.scan(layer, cache, jnp.arange(2))[0]


def sharded(cache, new, at):
    mesh, rows = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x")
    return jax.shard_map(put, mesh=mesh, in_specs=(rows, rows, jax.P()), out_specs=rows)(
        cache, new, at
    )


UPDATES = {
    "slice": put,
    "set": lambda c, new, at: c.at[:, at[0]].set(new[:, 0]),
    "own positions": lambda c, new, at: c.at[jnp.arange(2), at].set(new[:, 0]),
    "vmap": jax.vmap(lambda c, new, at: lax.dynamic_update_slice(c, new, (at, 0, 0))),
    "dropped": lambda c, new, at: c.at[jnp.arange(2), at + 2].set(new[:, 0], mode="drop"),
    "where": lambda c, new, at: jnp.where((jnp.arange(6) == at[0])[:, None, None], new, c),
    "grown": lambda c, new, at: jnp.concatenate([c[:, 1:], new], 1),
    "restacked": lambda c, new, at: jnp.stack([c[i].at[at[i]].set(new[i, 0]) for i in (0, 1)]),
    "transposed": lambda c, new, at: c.T.at[:, :, at[0]].set(new.T[:, :, 0]).T,
    "beams": lambda c, new, at: put(c[at % 2], new, at),
    "flipped": lambda c, new, at: put(c[:, ::-1], new, at),
    "jit": jax.jit(put),
    "remat": jax.checkpoint(put),
    "cond": lambda c, new, at: lax.cond(at[0] > 0, put, lambda c, *_: c, c, new, at),
    "while": lambda c, new, at: lax.fori_loop(0, at[1] + 1, lambda i, c: put(c, new, at - i), c),
    "scan over layers": by_layer,
    "scan that carries": carried,
    "shard_map": sharded,
}
CASES = [(way, "int4", -1) for way in UPDATES]
CASES += [("own positions", f, -1) for f in ("int8", "fp8", "mxfp4", "uint4/8")]
CASES += [("vmap", "int8", (2, 3)), ("set", "int8", 2), ("slice", "int8", 2)]
QUICK = [("own positions", "int4", -1), ("scan that carries", "int4", -1), ("slice", "int8", 2)]
CASES = [pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in CASES]


@pytest.mark.parametrize(("way", "format", "axis"), CASES)
def test_an_update_rounds_only_the_new_entries(way, format, axis):
    # Fitted to twice the range, so that rounding the old entries again would change their codes.
    cache = jq.quantize(CACHE, format, axis)
    if format == "int4":
        wide = jq.quantize(CACHE, format, scale=2 * cache.scale)
        cache = jq.QArray.from_codes(wide.unpacked(), format, wide.grid)
    result = keeping(UPDATES[way])(cache, NEW, AT)
    assert jax.tree.structure(result) == jax.tree.structure(cache)
    expected = UPDATES[way](cache.dequantize(), jq.quantize(NEW, format, axis).dequantize(), AT)
    assert_array_equal(result.dequantize(), expected)


MOVES = {
    "pad": lambda c, at: jnp.pad(c, ((0, 0), (1, 3), (0, 0), (0, 0))),
    "pad with a value": lambda c, at: jnp.pad(c, [(0, 1)] * 3 + [(0, 0)], constant_values=-7),
    "drop": lambda c, at: c[at[1:]],
    "repeat": lambda c, at: jnp.take(c, jnp.array([1, 1, 0]), 0),
    "within each prompt": lambda c, at: c[jnp.arange(2)[:, None], jnp.stack([at, at + 1])],
    "take along": lambda c, at: jnp.take_along_axis(c, at.reshape(2, 1, 1, 1) + 2, 1),
    "vmapped": jax.vmap(lambda c, at: c[jnp.stack([at, 0, at])]),
}


@pytest.mark.parametrize("way", MOVES)
def test_moved_rows_keep_their_codes(way):
    cache = jq.quantize(CACHE, "int4")
    result, _ = jq.with_precision("native")(lambda p, at: (MOVES[way](p["c"], at), 0))(
        {"c": cache}, AT
    )
    assert isinstance(result, jq.QArray)
    assert_array_equal(result.dequantize(), MOVES[way](cache.dequantize(), AT))


def test_a_cache_beside_the_weights_grows_but_a_weight_is_not_written_to():
    def step(model, new):
        model["cache"] = jnp.concatenate([model["cache"], new], 1)
        return jnp.concatenate([model["w"], new[0, 0]]).at[0, 0].set(0.123) @ new[0, 0, 0]

    old, w = jq.quantize(CACHE, "int4"), jq.quantize(CACHE[0, 0], "int4")
    model, floats = {"cache": old, "w": w}, {"cache": old.dequantize(), "w": w.dequantize()}
    assert_close(jq.with_precision("native")(step)(model, NEW), step(floats, NEW))
    assert model["w"] is w
    assert_array_equal(model["cache"].codes[:, :6], old.codes)
    assert_close(model["cache"].dequantize()[:, 6:], round_rows(NEW, [3], 4), roundings=3)


ACTIVATIONS = {
    "a prefix": lambda p, x, i: jnp.concatenate([p["table"], x]),
    "a mask": lambda p, x, i: jnp.where(x[:, :1] > 0, p["table"][:3], x),
    "one token": lambda p, x, i: p["table"][i],
    "a loop over tokens": lambda p, x, i: lax.map(lambda i: p["table"][i], AT),
    "positions": lambda p, x, i: p["table"][:3],
    "an argument that does not leave": lambda p, x, i: jnp.concatenate([x, p["table"]]) @ x.T,
}


@pytest.mark.parametrize("way", ACTIVATIONS)
def test_what_is_made_of_a_weight_is_floats_and_rounds_nothing(way):
    p, x = {"table": jq.quantize(CACHE[0, :, 0], "int4")}, NEW[0, 0]
    run = jq.with_precision("native", weights=None if "argument" in way else 0)(ACTIVATIONS[way])
    result = run(p, x, AT[1])
    assert isinstance(result, jax.Array)
    assert_close(result, ACTIVATIONS[way](jq.dequantize(p), x, AT[1]))


def test_a_donated_cache_is_updated_in_place_with_no_float_copy():
    cache = jax.eval_shape(lambda: jq.quantize(jnp.zeros((2, 4096, 3, 16)), "int8"))
    step = keeping(jax.jit(UPDATES["own positions"], donate_argnums=0))
    memory = step.lower(cache, NEW, AT).compile().memory_analysis()
    assert memory.alias_size_in_bytes == cache.nbytes
    assert memory.temp_size_in_bytes < 4096


@pytest.mark.parametrize(
    ("format", "axis", "message"),
    [
        ("int8", 1, r"argument 0 .*test_keep_quantized.py:\d+.*axis 1 .*axis=3"),
        ("int8/tensor", -1, "share one fitted scale.*axis=-1"),
        ("nvfp4", -1, "share one fitted outer"),
    ],
)
def test_an_update_through_a_fitted_scale_is_refused(format, axis, message):
    with pytest.raises(ValueError, match=message):
        keeping(put)(jq.quantize(CACHE, format, axis), NEW, AT)


@pytest.mark.parametrize(
    ("format", "axis", "scale"),
    [("int8/tensor", -1, 2**-6), ("int8/tensor", 1, 2**-6), ("int8", -1, [[2**-6], [1], [2]])],
)
def test_static_scales_are_kept(format, axis, scale, tmp_path):
    jq.save(tmp_path / "cache", jq.quantize(CACHE, format, axis, scale=np.float32(scale)))
    update = UPDATES["own positions"]
    result = keeping(update)(jq.load(tmp_path / "cache"), NEW, AT)
    floats = np.asarray(update(jnp.asarray(CACHE), NEW, AT))
    assert_array_equal(result.dequantize(), np.clip(np.rint(floats / scale), -127, 127) * scale)


def test_a_returned_weight_is_kept_unless_floats_are_asked_for():
    w, x = jq.quantize(normal(1, 16, 5), "int4", 0), normal(2, 3, 16)

    def f(w, x):
        return x @ w, w

    kept = jq.with_precision("int4")(f)(w, x)[1]
    assert (kept.format, kept.layout) == (w.format, w.layout)
    assert_array_equal(kept.codes, w.codes)
    assert_array_equal(jq.with_precision("int4", keep_quantized=False)(f)(w, x)[1], w.dequantize())


@pytest.mark.parametrize(
    ("f", "why"),
    [
        (lambda c: 2 * c, r"mul at .*test_keep_quantized.py:\d+"),
        (lambda c: c[..., :5], r"slice at .*test_keep_quantized.py:\d+.* cuts through"),
        (
            lambda c: lax.fori_loop(0, 2, lambda i, c: c + 1, c),
            r"add at .*test_keep_quantized.py:\d+",
        ),
    ],
)
def test_what_cannot_be_kept_is_named_with_its_line(f, why):
    cache = jq.quantize(CACHE, "int8")
    with pytest.warns(UserWarning, match=why):
        assert_close(keeping(f)(cache), f(cache.dequantize()), roundings=4)


def test_a_loop_whose_entries_stop_apart_gives_floats():
    @jax.vmap
    def fill(cache, new, count):
        return lax.fori_loop(0, count, lambda i, c: c.at[i].set(new[0]), cache)

    cache = jq.quantize(CACHE, "int8")
    with pytest.warns(UserWarning, match=r"comes out as floats.* at .*test_keep_quantized.py:\d+"):
        assert_close(keeping(fill)(cache, NEW, AT), fill(cache.dequantize(), NEW, AT))


@pytest.mark.parametrize(("transform", "keep"), [("jit", False), ("jit", True), ("remat", True)])
def test_an_nnx_model_is_not_dequantized_in_place(transform, keep):
    nnx = partner("flax.nnx")
    x, forward = normal(0, 3, 16), getattr(nnx, transform)(lambda model, x: model(x))
    floats = nnx.Linear(16, 5, rngs=nnx.Rngs(0))
    model = jq.quantize_weights(forward, "w=int4", floats, x)
    kernel, bias = model.kernel.get_value(), model.bias.get_value()
    y = jq.with_precision("w=int4", keep_quantized=keep)(forward)(model, x)
    assert "QArray" in repr(model)
    assert model.kernel.get_value().codes is kernel.codes and model.bias.get_value() is bias
    assert_close(y, x @ round_rows(floats.kernel[...], [0], 4))


def test_the_cache_of_nnx_attention_is_written_back_as_codes():
    nnx = partner("flax.nnx")
    x = normal(0, 1, 3, 16)

    def build():
        model = nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0))
        model.init_cache(x.shape)
        return model

    model, floats = build(), build()
    for cache in (model.cached_key, model.cached_value):
        cache.set_raw_value(jq.quantize(cache[...], "int8"))
    step = jq.with_precision("native")(lambda model, x: model(x))
    for i in range(3):
        step(model, x[:, i : i + 1])
        floats(x[:, i : i + 1])
    keys = floats.cached_key[...]
    assert isinstance(model.cached_key.get_value(), jq.QArray)
    # Half a step of int8, since the two programs may round a key to either side of a tie.
    assert np.abs(np.asarray(model.cached_key.get_value()) - keys).max() <= abs(keys).max() / 253
