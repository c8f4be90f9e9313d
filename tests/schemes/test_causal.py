"""A token's output has the same bits whatever follows it, is masked, or shares its batch."""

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
slow = pytest.mark.slow

X, MASK = normal(0, 2, 8, 32), np.tri(8, dtype=bool)
PARAMS = {name: normal(i, 32, 32) / 6 for i, name in enumerate("qkv", 1)}


def by_hand(p, x):
    q, k, v = (x @ p[name] for name in "qkv")
    return jax.nn.softmax(jnp.where(MASK, q @ k.mT, -1e30)) @ v


def by_jax(p, x):
    q, k, v = ((x @ p[name]).reshape(2, 8, 4, 8) for name in "qkv")
    return jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], is_causal=True)


def by_flax():
    nnx = partner("flax.nnx")
    model = nnx.MultiHeadAttention(2, 32, decode=False, rngs=nnx.Rngs(0))
    return lambda model, x: model(x, mask=MASK[None, None]), model


def by_equinox():
    model = partner("equinox").nn.MultiheadAttention(2, 32, key=jax.random.key(0))
    return lambda model, x: jax.vmap(lambda x: model(x, x, x, MASK))(x), model


MODELS = {
    "hand": lambda: (by_hand, PARAMS),
    "jax": lambda: (by_jax, PARAMS),
    "flax": by_flax,
    "equinox": by_equinox,
}
MORE = [("equinox", "int8"), ("hand", "mxfp4"), ("jax", "int8")]
MORE += [("hand", "uint8/16"), ("hand", "int8+rotate"), ("hand", "int8+smooth")]


@pytest.mark.parametrize(
    ("name", "spec"), [("flax", "int8"), *(pytest.param(*case, marks=slow) for case in MORE)]
)
def test_later_tokens_and_other_sequences_change_no_bit(name, spec):
    f, params = MODELS[name]()
    plan = jq.calibrate(f, spec, params, [(X,)], method="dynamic") if "smooth" in spec else spec
    run, other = jq.with_precision(plan)(f), X.copy()
    other[0, 5:] *= 1000
    other[1] = 50 * normal(9, 8, 32)
    first, second = run(params, X), run(params, other)
    assert_array_equal(first[0, :5], second[0, :5])
    assert not np.array_equal(first[0, 5], second[0, 5])
    assert not np.array_equal(first, f(params, X))


def test_the_values_are_rounded_by_position():
    scores, values = normal(1, 4, 8), normal(2, 8, 16) * 3.0 ** np.arange(8, dtype="f4")[:, None]
    run = jq.with_precision("int8", weights=None)(lambda s, v: jnp.exp(s) @ v)
    peaks = np.abs(values).max(1)
    weights = round_rows(np.exp(scores) * peaks, [1], 8) / peaks
    assert_close(run(scores, values), weights @ round_rows(values, [1], 8))


def attend(cache, q, k, v, at):
    """One position for each sequence, and two queries for each head of keys."""
    rows = jnp.arange(len(at))
    keys, values = cache["k"].at[rows, at].set(k), cache["v"].at[rows, at].set(v)
    wide = [jnp.repeat(x, 2, 2) for x in (keys, values)]
    scores = jnp.einsum("bhd,bthd->bht", q, wide[0])
    scores = jnp.where(jnp.arange(keys.shape[1]) <= at[:, None, None], scores, -jnp.inf)
    return jnp.einsum("bht,bthd->bhd", jax.nn.softmax(scores), wide[1]), {"k": keys, "v": values}


OLD, AT = {"k": normal(1, 2, 40, 2, 32), "v": normal(2, 2, 40, 2, 32)}, np.array([3, 25])
NEW = normal(3, 2, 4, 32) / 4, normal(4, 2, 2, 32), normal(5, 2, 2, 32)


@pytest.mark.parametrize(
    ("format", "spec"),
    [
        ("int8", "native"),
        *(pytest.param(f, "native", marks=slow) for f in ("int4/16", "uint4")),
        pytest.param("int8", "int8", marks=slow),
    ],
)
def test_attention_reads_the_codes_of_a_cache_and_not_its_masked_slots(format, spec):
    plan = jq.Plan(spec, keep_quantized=True, weights=None)
    run, visible = jq.with_precision(plan)(attend), (np.arange(40) < AT[:, None])[..., None, None]

    def cache(filler):
        return {n: jq.quantize(np.where(visible, x, x * filler), format) for n, x in OLD.items()}

    y, written = run(cache(0), *NEW, AT)
    for filler in (1000, np.nan):
        assert_array_equal(run(cache(filler), *NEW, AT)[0], y)
    sites = jq.contractions(attend, plan, written, *NEW, AT)
    assert [site.note.endswith("quantized cache") for site in sites] == [True, True]
    rounded = [jq.quantize(x, format).dequantize() for x in NEW[1:]]
    expected = attend(jq.dequantize(cache(0)), NEW[0], *rounded, AT)[0]
    # Under int8, queries and softmax weights are rounded too: 2**-8 of their rows' peaks each.
    assert_close(y, expected, roundings=64 if spec == "native" else 2**19)


def test_coupled_rows_are_listed():
    for spec, word in (("int8/tensor", "scale"), ("int8+smooth", "balance")):
        note = jq.contractions(by_hand, spec, PARAMS, X)[0].note
        assert f"rows are coupled by a dynamic {word}" in note
    assert "coupled" not in str(jq.contractions(by_hand, "int8", PARAMS, X))


def test_calibrate_gives_a_cache_static_scales():
    def write(_, cache, new, at):
        return lax.dynamic_update_slice(cache, new, (at, 0))

    empty, new = jq.quantize(np.zeros((4, 32), "f4"), "int8/tensor"), X[0, :2]
    plan = jq.Plan("native", keep_quantized=True)
    with pytest.raises(ValueError, match="by calibrate"):
        jq.with_precision(plan)(write)(None, empty, new, 0)
    run = jq.with_precision(jq.calibrate(write, plan, None, [(empty, new, 0)]))(write)
    cache = run(None, run(None, empty, new, 0), 2 * new, 2)
    step = np.abs(new).max() / 127
    codes = np.clip(np.rint(np.concatenate([new, 2 * new]) / step), -127, 127)
    assert_array_equal(cache.unpacked(), codes)
    assert_close(cache.scale, step, roundings=2)
